//! Tests reads under server limits, and reads that fail.

use std::fs;

use super::{build_mapping, proxy::SqlProxy};
use crate::harness::{
    TestHarness, USERS_REDIS_MAPPING,
    servers::mysql::{MysqlOptions, USER},
    source::execute_statements,
    wait_until,
};

const JOINED_MAPPING: &str = "table = 'users'\ninclude = ['id']\n[embed.notes]\ntable = 'notes'\n\
    on = { user_id = 'id' }\norder_by = ['priority']\n[[redis]]\nkey = 'joined:{id}'";

async fn set_up_joined_mapping(harness: &TestHarness) {
    harness.create_users_table(1).await;
    harness
        .execute_sql(
            "CREATE TABLE notes (id INT PRIMARY KEY, user_id INT, priority INT, body JSON, KEY (user_id));
             INSERT INTO notes VALUES (1, 1, 0, NULL)",
        )
        .await;
    harness.get_redis().await;
    harness.write_file("mappings/joined.toml", JOINED_MAPPING);
}

async fn assert_priority(harness: &TestHarness, priority: u16) {
    harness.wait_until_caught_up().await;
    let notes = harness.get_hash_field("joined:1", "notes").await.unwrap();
    assert!(notes.contains(&format!(r#""priority":{priority},"#)), "{notes}");
}

#[tokio::test]
async fn failing_read_stops_only_its_output_and_resumes_without_reload() {
    let harness = TestHarness::new().await;
    let proxy = SqlProxy::start(harness.mysql.port()).await;
    harness.mysql_proxy.set_upstream(Some(proxy.port));
    set_up_joined_mapping(&harness).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    let service = harness.start_service().await;
    // Only the join's read names this column. The stream queries the table too, after a GRANT on the shared server.
    for code in [9001, 2013, 1105] {
        proxy.fail_queries("`priority`", code);
        harness.execute_sql(&format!("UPDATE notes SET priority = {code}")).await;
        service.wait_for_log(&format!("MySQL error {code}")).await;
        proxy.clear_failures();
        assert_priority(&harness, code).await;
    }

    proxy.fail_queries("`priority`", 12345);
    harness.execute_sql("UPDATE notes SET priority = 7").await;
    assert!(harness.wait_until_stopped("joined").await.contains("MySQL error 12345"));
    harness.run_cli(&["warm", "users"]).await.assert_success();
    harness.run_cli(&["wait", "--timeout", "2s"]).await.assert_exit_code(1);
    proxy.clear_failures();
    assert_priority(&harness, 7).await;
    assert_eq!(harness.get_warm_counts("joined").await, [1]);
}

#[tokio::test]
async fn damaged_table_stops_only_its_output_until_it_is_repaired() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness
        .execute_sql("CREATE TABLE logs (id INT PRIMARY KEY) ENGINE = MyISAM; INSERT INTO logs VALUES (1), (2)")
        .await;
    harness.write_mapping("logs", &build_mapping("logs")).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.run_until_caught_up().await;
    harness
        .execute_sql("TRUNCATE logs; INSERT INTO logs VALUES (3); FLUSH TABLE logs; UPDATE users SET plan = 'pro'")
        .await;
    fs::write(harness.mysql.dir().join(format!("data/{}/logs.MYI", harness.database)), "damaged").unwrap();

    let _service = harness.spawn_cli(&[]);
    assert!(harness.wait_until_stopped("logs").await.contains("MySQL error"));
    wait_until("the other output is current", async || {
        harness.get_hash_field("user:1", "plan").await.as_deref() == Some("pro")
    })
    .await;
    harness.execute_sql("REPAIR TABLE logs USE_FRM").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_keys("logs:*").await, ["logs:3"]);
}

#[tokio::test]
async fn large_row_in_ordered_embed_is_written() {
    let harness = TestHarness::new().await;
    set_up_joined_mapping(&harness).await;
    harness.execute_sql("INSERT INTO notes VALUES (2, 1, 1, JSON_ARRAY(REPEAT('x', 34000000)))").await;
    harness.run_until_caught_up().await;
    assert!(harness.query_redis::<usize>(&["HSTRLEN", "joined:1", "notes"]).await > 34_000_000);
}

#[tokio::test]
async fn reads_ignore_global_limits_and_idle_anonymous_sessions() {
    let harness = TestHarness::with_mysql_options(MysqlOptions { enable_gtid: false, ..Default::default() }).await;
    set_up_joined_mapping(&harness).await;
    let mut session = harness.open_session().await;
    let mut idle_session = harness.open_session().await;
    let time_limit = if harness.mysql.is_mariadb() { "max_statement_time = 0.2" } else { "max_execution_time = 200" };
    if !harness.mysql.is_mariadb() {
        execute_statements(&mut idle_session, "SET gtid_next = 'ANONYMOUS'").await;
    }
    execute_statements(&mut session, &format!("SET GLOBAL {time_limit}, GLOBAL max_join_size = 1")).await;
    let service = harness.start_service().await;
    // An interrupted SLEEP fails the query or returns 1, and the row would then not be counted.
    let warm_report = harness.run_cli(&["warm", "--json", "--where", "SLEEP(0.3) = 0"]).await.assert_success();
    assert_eq!(warm_report.parse_json()["outputs"][0]["rows"], 1);
    execute_statements(&mut session, "UPDATE notes SET priority = 1").await;
    assert_priority(&harness, 1).await;

    // Without access to the performance schema, the fence cannot tell which sessions are committing.
    drop(service);
    let grants = format!("REVOKE SELECT ON *.* FROM {USER}; GRANT SELECT ON {}.* TO {USER}", harness.database);
    execute_statements(&mut session, &format!("{grants}; UPDATE notes SET priority = 2")).await;
    let _service = harness.start_service().await;
    assert_priority(&harness, 2).await;
}
