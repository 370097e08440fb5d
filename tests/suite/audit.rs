//! Tests that the background audit repairs each kind of difference, leaves valid entries alone, and is resumable.

use std::time::Instant;

use bson::doc;
use serde_json::Value as Json;

use crate::{
    cluster::fixture::{assert_primaries_match_source, set_up_fixture},
    harness::{
        TestHarness, USERS_MONGO_MAPPING, USERS_REDIS_MAPPING, servers::redis::cluster::Cluster, wait_until,
        wait_until_ok,
    },
    http_endpoints::HttpService,
    verify::corrupt_entries,
};

pub const FREQUENT_AUDIT_SETTINGS: &str = "[audit]\ninterval = '200ms'\nmax_rows_per_second = 20000\n";
/// The start of the log line of a repair.
pub const REPAIR_MESSAGE: &str = "the audit found mismatched entries";

/// Returns the id and the `audit` object of each audited output in `status --json`.
async fn fetch_audit_statuses(harness: &TestHarness) -> Vec<(String, Json)> {
    let status = harness.run_cli(&["status", "--json"]).await.parse_json();
    let outputs = status["targets"].as_array().unwrap().iter().flat_map(|target| target["outputs"].as_array().unwrap());
    let audited_outputs = outputs.filter(|output| !output["audit"].is_null());
    audited_outputs.map(|output| (output["output"].as_str().unwrap().to_owned(), output["audit"].clone())).collect()
}

/// Returns the number `field` of the `audit` object of each audited output.
pub async fn fetch_audit_counts(harness: &TestHarness, field: &str) -> Vec<u64> {
    fetch_audit_statuses(harness).await.iter().map(|(_, audit)| audit[field].as_u64().unwrap()).collect()
}

/// Waits until each of the `output_count` audited outputs has completed a pass that started after this call.
pub async fn wait_for_full_passes(harness: &TestHarness, output_count: usize) {
    let initial_counts = fetch_audit_counts(harness, "passes").await;
    assert_eq!(initial_counts.len(), output_count);
    wait_until_ok(async || {
        let counts = fetch_audit_counts(harness, "passes").await;
        let is_done = counts.len() == output_count
            && counts.iter().zip(&initial_counts).all(|(count, initial_count)| *count >= initial_count + 2);
        if is_done { Ok(()) } else { Err(format!("expected two passes after {initial_counts:?}, but got {counts:?}")) }
    })
    .await;
}

#[tokio::test]
async fn edited_deleted_extra_and_unlogged_entries_are_repaired_and_reported() {
    let harness = TestHarness::new().await;
    harness.set_up_users(600).await;
    harness.write_file("replicate.toml", FREQUENT_AUDIT_SETTINGS);
    harness.run_until_caught_up().await;
    corrupt_entries(&harness).await;
    harness.run_until_caught_up().await;
    assert_eq!(harness.find_differences().await.len(), 9, "a one-shot command has audited");

    let server = HttpService::start(&harness, &[]).await;
    harness.wait_until_targets_match().await;
    let unlogged_writes = "UPDATE users SET plan = 'unlogged' WHERE id = 600; UPDATE users SET id = 700 WHERE id = 3";
    harness.execute_sql(&format!("SET sql_log_bin = 0; {unlogged_writes}")).await;
    wait_for_full_passes(&harness, 3).await;
    harness.assert_targets_match_source().await;
    assert_eq!(fetch_audit_counts(&harness, "mismatches").await, [6; 3]);
    assert_eq!(harness.get_warm_counts("users").await, [1; 3]);

    server.wait_for_metric("replicate_audit_mismatches_total", "", |count| count == 18.0).await;
    server.wait_for_metric("replicate_audit_completed_timestamp_seconds", "user:{id}", |time| time > 1e9).await;
    harness
        .run_cli(&["status"])
        .await
        .assert_output_contains("user:{id}: audited 2")
        .assert_output_contains("repaired: 6");
    let log = server.service.read_log();
    for text in [REPAIR_MESSAGE, r#""user:1" (missing)"#, r#""user:2" (different in ["plan"])"#, r#""9999" (extra)"#] {
        assert!(log.contains(text), "expected `{text}` in {log}");
    }
    let page_data = server.get("/status.json").await.body;
    assert!(!log.contains("forged") && !page_data.contains("forged") && !page_data.contains("user:2"), "{page_data}");
}

#[tokio::test]
async fn every_redis_type_is_repaired_on_a_cluster() {
    let cluster = Cluster::start(None).await.unwrap();
    let harness = set_up_fixture(&cluster.nodes[0].url()).await;
    harness.write_file("replicate.toml", "[audit]\ninterval = '200ms'\nmax_rows_per_second = 3000\n");
    let _service = harness.start_service().await;
    harness
        .execute_sql(
            "SET sql_log_bin = 0; DELETE FROM users WHERE id % 10 = 0;
             UPDATE users SET name = 'unlogged', plan = 'pro', visits = 5 WHERE id = 1",
        )
        .await;
    wait_for_full_passes(&harness, 6).await;
    // The row with id 1 moves to another set, which is one missing and one extra member.
    assert_eq!(fetch_audit_counts(&harness, "mismatches").await, [31, 31, 31, 31, 32, 31]);
    assert_primaries_match_source(&harness, &cluster.list_primaries().await, "").await;
    assert_eq!(harness.query_redis::<u64>(&["XLEN", "changes"]).await, 0);
}

/// Each output has keys of another form. A valid key that the audit could not trace to its row would be deleted.
#[tokio::test]
async fn only_extra_entries_are_deleted_for_every_form_of_key() {
    let harness = TestHarness::new().await;
    let columns = "id BIGINT UNSIGNED PRIMARY KEY, name VARCHAR(20) NOT NULL UNIQUE, token BINARY(2) NOT NULL UNIQUE,
        day DATE NOT NULL, kind ENUM('a', 'b:c') NOT NULL, price DECIMAL(5, 2) NOT NULL UNIQUE, UNIQUE (day, kind)";
    let rows = "(1, 'a:b%3A%25', X'00ff', '2024-02-29', 'a', 1.5), (2, 'É 🚀', X'3a00', '2024-02-29', 'b:c', -2),
        (18446744073709551615, '', X'0001', '2025-01-01', 'a', 0), (4, 'deleted', X'0002', '2025-01-02', 'a', 4)";
    for table in ["items_1", "items_2"] {
        let create_table = format!("CREATE TABLE {table} ({columns}) CHARSET utf8mb4");
        harness.execute_sql(&format!("{create_table}; INSERT INTO {table} VALUES {rows}")).await;
    }
    let keys =
        ["id:{id}", "name:{name}:{kind}", "token:{token}", "day:{kind}:{day}", "price:{price}", "hex:{HEX(name)}"];
    let ids = ["['id']", "['name']", "['token']", "['kind', 'name']", "['day', 'kind']"];
    let mut mapping = "table = 'items_1'\ninclude = ['name']\n".to_owned();
    mapping.extend(keys.map(|key| format!("[[redis]]\nkey = '{key}'\n")));
    mapping.extend(ids.iter().zip(0..).map(|(id, index)| format!("[[mongo]]\ncollection = 'c{index}'\nid = {id}\n")));
    mapping += "[[mongo]]\ncollection = 'shared'\nwrite = 'merge'\n";
    harness.write_mapping("items", &mapping).await;
    let outputs = "[[redis]]\nkey = 'shard:{_table}:{id}'\n[[mongo]]\ncollection = 'shards'\nid = ['_table', 'id']";
    harness.write_mapping("shards", &format!("table = 'items_*'\n{outputs}")).await;
    harness.write_file("replicate.toml", FREQUENT_AUDIT_SETTINGS);
    let _service = harness.start_service().await;

    let shared = harness.get_collection("shared").await;
    shared.update_many(doc! {}, doc! { "$set": { "own": true } }).await.unwrap();
    shared.insert_one(doc! { "_id": "application", "own": true }).await.unwrap();
    harness.execute_sql("SET sql_log_bin = 0; DELETE FROM items_1 WHERE id = 4").await;
    let output_count = keys.len() + ids.len() + 3;
    wait_for_full_passes(&harness, output_count).await;
    for (output, audit) in fetch_audit_statuses(&harness).await {
        assert_eq!(audit["mismatches"], 1, "{output}");
    }
    harness.run_cli(&["verify"]).await.assert_success();
    assert_eq!(shared.count_documents(doc! { "own": true }).await.unwrap(), 5);
}

#[tokio::test]
async fn entries_that_may_be_absent_stay_absent() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    let caches = "[[redis]]\nkey = 'ttl:{id}'\nttl = '1h'\n[[redis]]\nkey = 'lazy:{id}'\nwarm = false";
    harness.write_mapping("caches", &format!("table = 'users'\n{caches}")).await;
    harness.write_mapping("documents", USERS_MONGO_MAPPING).await;
    harness.write_mapping("hashes", USERS_REDIS_MAPPING).await;
    let validator = doc! { "plan": { "$ne": "banned" } };
    harness.get_mongo_database().await.create_collection("users").validator(validator).await.unwrap();
    harness.write_file("replicate.toml", FREQUENT_AUDIT_SETTINGS);
    let _service = harness.start_service().await;

    harness
        .execute_sql("UPDATE users SET plan = 'banned' WHERE id = 1; INSERT INTO users VALUES (6, '', 'banned', 0)")
        .await;
    harness.wait_until_caught_up().await;
    harness.query_redis::<()>(&["DEL", "ttl:2"]).await;
    harness.query_redis::<()>(&["EXPIRE", "ttl:3", "600"]).await;
    harness.query_redis::<()>(&["HSET", "lazy:1", "plan", "forged"]).await;
    harness.query_redis::<()>(&["CONFIG", "SET", "maxmemory", "1gb"]).await;
    harness.query_redis::<()>(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]).await;
    wait_for_full_passes(&harness, 4).await;
    harness.query_redis::<()>(&["DEL", "user:4"]).await;
    wait_for_full_passes(&harness, 4).await;

    for (output, audit) in fetch_audit_statuses(&harness).await {
        assert_eq!(audit["mismatches"], u64::from(output == "lazy:{id}"), "{output}");
    }
    assert_eq!(harness.list_keys("lazy:*").await, ["lazy:1", "lazy:6"]);
    assert_eq!(harness.get_hash_field("lazy:1", "plan").await.unwrap(), "banned");
    assert_eq!(harness.query_redis::<u64>(&["EXISTS", "ttl:2", "user:4"]).await, 0);
    assert!(harness.query_redis::<u64>(&["TTL", "ttl:3"]).await <= 600);
    assert_eq!(harness.list_dead_letters().await.len(), 2);
}

#[tokio::test]
async fn concurrent_changes_to_joined_rows_are_no_mismatches_with_triggers() {
    let harness = TestHarness::new().await;
    harness.create_users_table(100).await;
    harness.execute_sql("CREATE TABLE plans (name VARCHAR(20) PRIMARY KEY, price INT); INSERT INTO plans VALUES ('free', 0), ('pro', 1)").await;
    let lookup = "[lookup.tier]\ntable = 'plans'\non = { name = 'plan' }";
    let outputs = "[[redis]]\nkey = 'user:{id}'\ntype = 'json'\n[[mongo]]\ncollection = 'users'";
    harness.write_mapping("users", &format!("table = 'users'\n{lookup}\n{outputs}")).await;
    let database = &harness.database;
    harness
        .execute_sql(&format!(
            "CREATE USER audit_{database} IDENTIFIED BY 'secret'; GRANT ALL ON *.* TO audit_{database}"
        ))
        .await;
    let url = format!("mysql://audit_{database}:secret@127.0.0.1:{}/{database}", harness.mysql_proxy.port());
    harness.set_env("REPLICATE_SOURCE", &url);
    harness.write_file(
        "replicate.toml",
        &format!("[source]\nmode = 'triggers'\npoll = '20ms'\n{FREQUENT_AUDIT_SETTINGS}"),
    );
    harness.run_cli(&["triggers", "install"]).await.assert_success();
    let _service = harness.start_service().await;

    let users_writer = harness.spawn_users_workload(7, 100);
    let plans_writer = harness.spawn_workload(8, |_| "UPDATE plans SET price = price + 1 WHERE name = 'pro'".into());
    // The audit is suspended during a backlog, so on a slow machine its passes end only after the writers stop.
    users_writer.wait_for_commits(300).await;
    tokio::join!(users_writer.stop(), plans_writer.stop());
    harness.wait_until_caught_up().await;
    wait_for_full_passes(&harness, 2).await;
    assert_eq!(fetch_audit_counts(&harness, "mismatches").await, [0, 0]);

    harness.query_redis::<()>(&["SET", "user:9999", "{}"]).await;
    harness.get_collection("users").await.delete_one(doc! {}).await.unwrap();
    wait_for_full_passes(&harness, 2).await;
    assert_eq!(fetch_audit_counts(&harness, "mismatches").await, [1, 1]);
    harness.run_cli(&["verify"]).await.assert_success();
}

#[tokio::test]
async fn throttled_pass_is_completed_by_short_lived_processes() {
    const ROW_COUNT: u64 = 200;
    const ROWS_PER_SECOND: u64 = 200;
    const PAGE_ROWS: u64 = ROWS_PER_SECOND / 10;
    let harness = TestHarness::new().await;
    harness.create_users_table(ROW_COUNT as u32).await;
    harness.write_mapping("hashes", USERS_REDIS_MAPPING).await;
    harness.write_mapping("documents", USERS_MONGO_MAPPING).await;
    harness.run_until_caught_up().await;
    for (_, audit) in fetch_audit_statuses(&harness).await {
        let next_pass: jiff::Timestamp = audit["next_pass"].as_str().unwrap().parse().unwrap();
        let minutes = next_pass.duration_since(jiff::Timestamp::now()).as_mins();
        assert!((350..360).contains(&minutes), "expected the first pass six hours after the warm: {audit}");
    }
    harness.execute_sql(&format!("SET sql_log_bin = 0; UPDATE users SET id = 9999 WHERE id = {ROW_COUNT}")).await;
    harness
        .write_file("replicate.toml", &format!("[audit]\ninterval = '1ms'\nmax_rows_per_second = {ROWS_PER_SECOND}"));

    let mut process_count = 0;
    let mut previous_statuses = fetch_audit_statuses(&harness).await;
    while previous_statuses.iter().any(|(_, audit)| audit["passes"] == 0) {
        process_count += 1;
        assert!(process_count <= 50, "the passes do not finish: {previous_statuses:?}");
        let started_at = Instant::now();
        // Each process has a new state directory, as after a takeover.
        let service = harness.spawn_cli(&["--state-dir", &format!("state{process_count}")]);
        service.wait_for_log("following the source").await;
        let initial_page_count = count_redis_reads(&harness).await;
        let has_advanced = async || count_redis_reads(&harness).await >= initial_page_count + 4;
        wait_until("the audit reads four pages", has_advanced).await;
        service.stop().await;

        let statuses = fetch_audit_statuses(&harness).await;
        let max_row_count = (started_at.elapsed().as_secs_f64() * ROWS_PER_SECOND as f64) as u64 + PAGE_ROWS;
        for ((_, audit), (_, previous)) in statuses.iter().zip(&previous_statuses) {
            let row_count = audit["rows"].as_u64().unwrap().saturating_sub(previous["rows"].as_u64().unwrap());
            assert!(row_count <= max_row_count, "{row_count} rows exceed the limit of {max_row_count}");
        }
        previous_statuses = statuses;
    }
    assert!(process_count > 1, "one process completed the pass, so nothing was resumed");
    harness.assert_targets_match_source().await;
    assert_eq!(fetch_audit_counts(&harness, "mismatches").await, [2, 2]);
}

/// Returns the number of pages that the audit has read from Redis, given pages of 20 hashes.
async fn count_redis_reads(harness: &TestHarness) -> u64 {
    let stats: redis::InfoDict = harness.query_redis(&["INFO", "commandstats"]).await;
    let count_calls = |command: &str| {
        let line: String = stats.get(&format!("cmdstat_{command}"))?;
        line.strip_prefix("calls=")?.split(',').next()?.parse::<u64>().ok()
    };
    count_calls("hgetall").unwrap_or(0) / 20 + count_calls("scan").unwrap_or(0)
}

#[tokio::test]
async fn invalid_settings_are_refused() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    let broker_source = format!("amqp://127.0.0.1:{}", harness.mysql_proxy.port());
    let table_source = harness.source_url();
    for (source, settings, expected_message) in [
        (&table_source, "interval = '0s'", "not a positive duration"),
        (&table_source, "interval = 'never'", "\"off\" to disable"),
        (&table_source, "interval = '60'", "not a positive duration"),
        (&table_source, "max_rows_per_second = 0", "nonzero"),
        (&table_source, "intervall = '1h'", "unknown field"),
        (
            &broker_source,
            "interval = '1h'\n[source]\nqueue = 'changes'\nformat = 'maxwell'\ndatabase = 'shop'",
            "no effect",
        ),
    ] {
        harness.set_env("REPLICATE_SOURCE", source);
        harness.write_file("replicate.toml", &format!("[audit]\n{settings}"));
        let output = harness.run_cli(&["check"]).await.assert_exit_code(2);
        output.assert_output_contains(expected_message).assert_output_contains("replicate.toml:");
    }

    harness.set_env("REPLICATE_SOURCE", &table_source);
    harness.write_file("replicate.toml", "[audit]\ninterval = 'off'");
    harness.run_until_caught_up().await;
    assert_eq!(fetch_audit_statuses(&harness).await.len(), 0);
}
