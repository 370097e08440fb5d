//! Tests a broker's queue as the source.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use bson::doc;
use serde_json::json;

use crate::harness::{
    TestHarness, USERS_MAPPING, USERS_REDIS_MAPPING, binary::Service, servers::brokers::Broker, wait_until,
};

/// Creates a queue, configures it as the source, and returns its name. `extra_settings` is appended to `[source]`.
async fn set_up_queue_source(harness: &TestHarness, broker: &Broker, format: &str, extra_settings: &str) -> String {
    let queue = format!("in-{}", harness.database);
    broker.create_queue(&queue).await;
    harness.set_env("REPLICATE_SOURCE", &broker.url());
    let database = &harness.database;
    let source_settings = format!("queue = '{queue}'\nformat = '{format}'\ndatabase = '{database}'\n{extra_settings}");
    harness.write_file("replicate.toml", &format!("name = '{database}'\n[source]\n{source_settings}"));
    queue
}

/// Runs `args` as the upstream deployment, which publishes the table `users` to the queue.
fn spawn_upstream(harness: &TestHarness, args: &[&str]) -> Service {
    let upstream_args = [
        "--source",
        &harness.source_url(),
        "--config",
        "out/settings",
        "--mappings",
        "out",
        "--state-dir",
        "out/state",
    ];
    harness.spawn_cli(&[&upstream_args, args].concat())
}

async fn set_up_chained_deployments(harness: &TestHarness, broker: &Broker, format: &str) {
    let queue = set_up_queue_source(harness, broker, format, "").await;
    fs::create_dir(harness.resolve_path("out")).unwrap();
    harness.write_file("out/settings", &format!("[targets.queue]\nurl = '{}'", broker.url()));
    harness
        .write_file("out/users.toml", &format!("table = 'users'\n[[queue]]\ntopic = '{queue}'\nformat = '{format}'"));
    let typed_table_settings = "table = \"users\"\nprimary_key = 'id'\ncolumns = { id = 'int', visits = 'int' }";
    let has_column_types = ["canal", "debezium"].contains(&format);
    harness
        .write_mapping(
            "users",
            &if has_column_types {
                USERS_MAPPING.into()
            } else {
                USERS_MAPPING.replace("table = \"users\"", typed_table_settings)
            },
        )
        .await;
}

#[tokio::test]
async fn every_format_replicates_warm_and_changes_between_deployments() {
    for format in ["canal", "debezium", "maxwell", "json"] {
        let harness = TestHarness::new().await;
        harness.create_users_table(300).await;
        set_up_chained_deployments(&harness, Broker::get_shared().await, format).await;
        let _service = harness.spawn_cli(&[]);
        let _upstream = spawn_upstream(&harness, &[]);
        let writer = harness.spawn_users_workload(1, 300);
        spawn_upstream(&harness, &["warm"]).wait_for_output().await.assert_success();
        writer.wait_for_commits(30).await;
        writer.stop().await;
        spawn_upstream(&harness, &["wait"]).wait_for_output().await.assert_success();
        harness.assert_converged().await;
        assert!(harness.list_dead_letters().await.is_empty(), "{format}");
    }
}

/// On a partitioned broker, the consumers share the partitions. On any other broker, one consumer is a standby.
#[tokio::test]
async fn consumer_and_broker_kills_lose_no_changes() {
    let harness = TestHarness::new().await;
    let broker = Broker::start().await;
    harness.create_users_table(500).await;
    set_up_chained_deployments(&harness, &broker, "canal").await;
    spawn_upstream(&harness, &["warm"]).wait_for_output().await.assert_success();
    let writer = harness.spawn_users_workload(5, 500);
    let mut rng = fastrand::Rng::with_seed(5);
    let spawn_service = |service_index: usize| match service_index {
        0 => spawn_upstream(&harness, &[]),
        1 => harness.spawn_cli(&[]),
        _ => harness.spawn_cli(&["--state-dir", "second"]),
    };
    let mut services = [0, 1].map(spawn_service).into_iter().collect::<Vec<_>>();
    wait_until("the first entries arrive", async || !harness.list_keys("user:*").await.is_empty()).await;
    services.push(spawn_service(2));
    for service in &services {
        wait_until("the service has started", async || {
            ["following", "standing by"].iter().any(|text| service.read_log().contains(text))
        })
        .await;
    }
    for round in 0..9 {
        writer.wait_for_commits(rng.u64(20..120)).await;
        let service_index = rng.usize(..3);
        services[service_index].kill();
        services[service_index] = spawn_service(service_index);
        if round == 4 {
            broker.restart().await;
        }
    }
    writer.stop().await;
    spawn_upstream(&harness, &["wait", "--timeout", "60s"]).wait_for_output().await.assert_success();
    harness.assert_converged().await;
}

/// Pauses a consumer while its batch is in flight to both targets, lets a second consumer take over and write newer
/// values, then delivers the stale batch. With `start_second_early`, the second consumer starts before the pause.
async fn take_over_from_paused_consumer(start_second_early: bool) -> (TestHarness, Service, [Service; 2]) {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let mongo_url = harness.start_dedicated_mongo().await.url(&harness.database);
    harness.create_users_table(40).await;
    set_up_chained_deployments(&harness, broker, "canal").await;
    spawn_upstream(&harness, &["warm"]).wait_for_output().await.assert_success();
    let upstream = spawn_upstream(&harness, &[]);
    let redis_url = harness.get_redis().await.url();
    let mut first_consumer = harness.spawn_cli(&["--stall-timeout", "5s"]);
    harness.wait_until_targets_match().await;
    let spawn_second_consumer =
        || harness.spawn_cli(&["--state-dir", "second", "--redis", &redis_url, "--mongo", &mongo_url]);
    let second_consumer = start_second_early.then(spawn_second_consumer);
    if let Some(second_consumer) = &second_consumer {
        let has_started =
            async || ["following", "standing by"].iter().any(|text| second_consumer.read_log().contains(text));
        wait_until("the second consumer has started", has_started).await;
    }

    let held_requests = [&harness.redis_proxy, &harness.mongo_proxy].map(|proxy| proxy.hold_request("outdated"));
    harness.execute_sql("UPDATE users SET name = 'outdated'").await;
    for request in &held_requests {
        request.wait_until_triggered().await;
    }
    first_consumer.send_signal(libc::SIGSTOP);
    let second_consumer = second_consumer.unwrap_or_else(spawn_second_consumer);
    harness.execute_sql("UPDATE users SET name = 'current'").await;
    harness.wait_until_targets_match().await;
    harness.assert_not_caught_up().await;
    for request in &held_requests {
        request.release_and_wait().await;
    }
    assert_eq!(harness.find_differences_in("redis").await, [""; 0]);
    assert!(
        !harness.find_differences_in("mongo").await.is_empty(),
        "expected the stale batch to be applied to MongoDB"
    );
    (harness, first_consumer, [upstream, second_consumer])
}

#[tokio::test]
async fn resumed_consumer_leaves_no_stale_values() {
    let (harness, mut paused_consumer, _other_services) = take_over_from_paused_consumer(true).await;
    paused_consumer.send_signal(libc::SIGCONT);
    harness.assert_converged().await;
}

#[tokio::test]
async fn replaced_consumer_leaves_no_stale_values_when_both_are_killed() {
    let (harness, mut paused_consumer, [_upstream, mut second_consumer]) = take_over_from_paused_consumer(false).await;
    second_consumer.kill();
    paused_consumer.kill();
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn wait_does_not_trust_checkpoint_with_future_timestamp() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "canal", "").await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.run_until_caught_up().await;
    let key = format!("replicate:{}:redis", harness.database);
    let mut progress: serde_json::Value = harness.get_hash_field(&key, "progress").await.unwrap().parse().unwrap();
    progress["position"]["offset"]["byte"] = (jiff::Timestamp::now().as_microsecond() + 3_600_000_000).into();
    harness.query_redis::<()>(&["HSET", &key, "progress", &progress.to_string()]).await;
    broker.publish(&queue, &[build_canal_message(&harness, "INSERT", json!([{ "id": "1", "name": "a" }]))]).await;
    harness.assert_not_caught_up().await;
}

fn build_canal_message(harness: &TestHarness, event_type: &str, rows: serde_json::Value) -> String {
    let column_types = json!({ "id": "int", "name": "varchar(40)" });
    let database = &harness.database;
    let is_ddl = rows.is_null();
    json!({ "database": database, "table": "users", "type": event_type, "isDdl": is_ddl, "pkNames": ["id"], "mysqlType": column_types, "data": rows })
        .to_string()
}

#[tokio::test]
async fn malformed_message_is_dead_lettered_without_blocking_queue() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "canal", "").await;
    harness.write_file("mappings/users.toml", "table = 'users'\n[[redis]]\nkey = 'user:{upper(name)}:{id}'");
    harness.get_redis().await;
    harness.run_cli(&["check"]).await.assert_success();
    harness.run_until_caught_up().await;
    let build_insert = |id: &str| build_canal_message(&harness, "INSERT", json!([{ "id": id, "name": "é" }]));
    broker
        .publish(
            &queue,
            &[
                build_insert("1"),
                "{\"not".into(),
                build_canal_message(&harness, "TRUNCATE", json!(null)),
                build_insert("x"),
                build_insert("2"),
            ],
        )
        .await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1).assert_output_contains("dead letters: 2");
    assert_eq!(harness.list_keys("*").await, ["user:É:2"]);
    assert_eq!(
        BASE64_STANDARD.decode(harness.list_dead_letters().await[0]["message"].as_str().unwrap()).unwrap(),
        b"{\"not"
    );
    for command in ["warm", "verify"] {
        harness.run_cli(&[command]).await.assert_exit_code(2).assert_output_contains("no rows to read");
    }
}

#[tokio::test]
async fn messages_stay_queued_until_mapping_is_valid_and_all_targets_commit() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "canal", "").await;
    harness.write_mapping("users", &USERS_MAPPING.replace("\"users\"\n\n", "'users'\ninclude = ['nmae']\n")).await;
    broker.publish(&queue, &[build_canal_message(&harness, "INSERT", json!([{ "id": "1", "name": "a" }]))]).await;
    harness
        .run_cli(&["--until-caught-up"])
        .await
        .assert_exit_code(3)
        .assert_output_contains("stay in the queue")
        .assert_output_contains("did you mean `name`");

    let mut service = harness.spawn_cli(&[]);
    service.wait_for_log("stopped until the mappings change").await;
    let wait_output = harness.run_cli(&["wait", "--timeout", "1s"]).await;
    wait_output.assert_exit_code(1).assert_output_contains("did you mean `name`");
    harness.write_mapping("users", USERS_MAPPING).await;
    harness.wait_until_caught_up().await;
    harness.mongo_proxy.hold_request("the second");
    broker
        .publish(&queue, &[build_canal_message(&harness, "INSERT", json!([{ "id": "2", "name": "the second" }]))])
        .await;
    wait_until("Redis has both users", async || harness.list_keys("user:*").await.len() == 2).await;
    harness.assert_not_caught_up().await;
    service.kill();
    harness.mongo_proxy.close_connections();
    harness.run_until_caught_up().await;
    assert_eq!(
        harness.find_documents("users").await,
        [doc! { "_id": 1, "id": 1, "name": "a" }, doc! { "_id": 2, "id": 2, "name": "the second" }]
    );
}

#[tokio::test]
async fn log_lines_are_appended_and_drained_on_schedule() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "json", "schedule = '0 0 1 1 *'").await;
    harness.write_mapping("logs", "table = 'logs'\n[[mongo]]\ncollection = 'logs'").await;
    let lines = [r#"{"level":"info"}"#, r#"{"level":"info"}"#, r#"{"level":"warn","took":{"ms":1.5}}"#];
    broker.publish(&queue, &lines).await;
    let service = harness.spawn_cli(&[]);
    let count_documents = async || harness.find_documents("logs").await.len();
    wait_until("the first run writes 3 documents", async || count_documents().await == 3).await;
    service.wait_for_log("the queue is drained").await;
    broker.publish(&queue, &lines).await;
    harness.assert_not_caught_up().await;
    assert_eq!(count_documents().await, 3);
    service.stop().await;

    harness.write_file(
        "replicate.toml",
        &fs::read_to_string(harness.resolve_path("replicate.toml")).unwrap().replace("0 0 1 1 *", "* * * * * ?"),
    );
    let service = harness.spawn_cli(&[]);
    service.wait_for_log("the queue is drained").await;
    broker.publish(&queue, &lines).await;
    wait_until("a later run brings the total to 9 documents", async || count_documents().await == 9).await;
    assert_eq!(harness.get_collection("logs").await.count_documents(doc! { "took.ms": 1.5 }).await.unwrap(), 3);
}

#[tokio::test]
async fn rejected_write_is_replayed_unless_superseded() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "canal", "").await;
    harness.write_mapping("users", "table = 'users'\n[[mongo]]\ncollection = 'users'").await;
    let mongo = harness.get_mongo_database().await;
    mongo.run_command(doc! { "create": "users", "validator": { "name": "good" } }).await.unwrap();
    let _service = harness.start_service().await;
    let build_insert =
        |id: &str, name: &str| build_canal_message(&harness, "INSERT", json!([{ "id": id, "name": name }]));
    broker.publish(&queue, &[build_insert("1", "bad"), build_insert("2", "bad")]).await;
    harness.wait_until_caught_up().await;
    harness.run_cli(&["dead-letters", "replay"]).await.assert_exit_code(1).assert_output_contains("2 left");
    broker.publish(&queue, &[build_insert("2", "good")]).await;
    harness.wait_until_caught_up().await;
    mongo.run_command(doc! { "collMod": "users", "validator": {} }).await.unwrap();
    harness.run_cli(&["dead-letters", "replay"]).await.assert_success().assert_output_contains("resolved 1");
    assert_eq!(
        harness.find_documents("users").await,
        [doc! { "_id": 1, "id": 1, "name": "bad" }, doc! { "_id": 2, "id": 2, "name": "good" }]
    );
}

/// Creates a dead letter for user 1, then removes the validator that caused it. Returns the harness and the queue name.
async fn set_up_dead_letter() -> (TestHarness, String) {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "canal", "").await;
    harness.write_mapping("users", "table = 'users'\n[[mongo]]\ncollection = 'users'").await;
    let mongo = harness.get_mongo_database().await;
    mongo.run_command(doc! { "create": "users", "validator": { "name": "good" } }).await.unwrap();
    broker.publish(&queue, &[build_canal_message(&harness, "INSERT", json!([{ "id": "1", "name": "old" }]))]).await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1);
    mongo.run_command(doc! { "collMod": "users", "validator": {} }).await.unwrap();
    (harness, queue)
}

#[tokio::test]
async fn replay_does_not_undo_truncate() {
    let (harness, queue) = set_up_dead_letter().await;
    Broker::get_shared().await.publish(&queue, &[build_canal_message(&harness, "TRUNCATE", json!(null))]).await;
    harness.run_until_caught_up().await;
    harness.run_cli(&["dead-letters", "replay"]).await.assert_success();
    assert_eq!(harness.find_documents("users").await, []);
}

#[tokio::test]
async fn replay_does_not_overwrite_writes_of_another_process() {
    let (harness, queue) = set_up_dead_letter().await;
    Broker::get_shared()
        .await
        .publish(&queue, &[build_canal_message(&harness, "INSERT", json!([{ "id": "1", "name": "new" }]))])
        .await;
    harness.run_cli(&["--until-caught-up", "--state-dir", "second"]).await;
    for _ in 0..2 {
        harness
            .run_cli(&["dead-letters", "replay"])
            .await
            .assert_exit_code(1)
            .assert_output_contains("another process");
        assert_eq!(harness.find_documents("users").await, [doc! { "_id": 1, "id": 1, "name": "new" }]);
    }
}

#[tokio::test]
async fn replay_is_blocked_by_active_peer_consumer_but_not_by_standby() {
    let (harness, _) = set_up_dead_letter().await;
    let is_shared = Broker::get_shared().await.url().starts_with("kafka");
    let _first_consumer = harness.start_service().await;
    let second_consumer = harness.spawn_cli(&["--state-dir", "second"]);
    second_consumer.wait_for_log(if is_shared { "following" } else { "standing by" }).await;
    harness.run_cli(&["dead-letters", "replay"]).await.assert_exit_code(i32::from(is_shared));
    assert_eq!(harness.find_documents("users").await.len(), usize::from(!is_shared));
}

#[tokio::test]
async fn switch_from_merge_requires_adoption_while_table_schema_is_unknown() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "canal", "").await;
    let mapping = "table = 'users'\n[[mongo]]\ncollection = 'users'";
    harness.write_mapping("users", &format!("{mapping}\nwrite = 'merge'")).await;
    broker.publish(&queue, &[build_canal_message(&harness, "INSERT", json!([{ "id": "1", "name": "a" }]))]).await;
    harness.run_until_caught_up().await;
    harness.get_collection("_replicate").await.drop().await.unwrap();
    harness.write_mapping("users", mapping).await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(2).assert_output_contains("adopt");
}

#[tokio::test]
async fn lookups_and_invalid_source_settings_are_rejected() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    set_up_queue_source(&harness, broker, "canal", "").await;
    harness
        .write_mapping(
            "users",
            "table = 'users'\nlookup.boss = { table = 'users', on = { id = 'boss' } }\n[[redis]]\nkey = 'u:{id}'",
        )
        .await;
    harness
        .run_cli(&["check"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("users.toml:")
        .assert_output_contains("the source is a broker");
    harness.write_mapping("users", USERS_MAPPING).await;
    for (settings, expected_error) in
        [("", "no queue is named"), ("queue = 'q'", "`format`"), ("queue = 'q'\nformat = 'avro'", "unknown `format`")]
    {
        harness.write_file("replicate.toml", &format!("[source]\n{settings}"));
        harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains(expected_error);
    }
}

#[tokio::test]
async fn interrupted_truncate_completes_after_restart() {
    let harness = TestHarness::new().await;
    let broker = Broker::get_shared().await;
    let queue = set_up_queue_source(&harness, broker, "canal", "").await;
    harness.write_mapping("users", "table = 'users'\n[[redis]]\nkey = 'user:{id}'").await;
    let build_insert = |id: &str| build_canal_message(&harness, "INSERT", json!([{ "id": id, "name": "a" }]));
    broker.publish(&queue, &[build_insert("1")]).await;
    let mut service = harness.start_service().await;
    let held_scan = harness.redis_proxy.hold_request("SCAN");
    broker.publish(&queue, &[build_canal_message(&harness, "TRUNCATE", json!(null)), build_insert("2")]).await;
    held_scan.wait_until_triggered().await;
    wait_until("the sweep is pending", async || harness.get_output_status("users", "state").await == ["warming"]).await;
    service.kill();
    harness.run_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["user:2"]);
}
