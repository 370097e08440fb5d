//! Tests that rows between DDL statements are decoded, although the catalog has only the last definition.

use serde_json::{Value as Json, json};

use crate::harness::{TestHarness, USERS_REDIS_MAPPING};

const STREAM_MAPPING: &str = "table = 'users'\n[[redis]]\ntype = 'stream'\nkey = 'changes'\nformat = 'maxwell'\n";

/// Each statement is followed by an update that makes the assignment, and whose message must have the value.
const MIGRATION: &[(&str, &str, &str)] = &[
    ("ADD x INT", "x = 1", "1"),
    ("ADD y VARCHAR(10) FIRST, ADD INDEX by_x (x)", "y = 'é🚀'", "\"é🚀\""),
    ("MODIFY y VARCHAR(200) AFTER visits, DROP INDEX by_x", "y = 'wide'", "\"wide\""),
    ("ADD (size ENUM('s', 'it''s'), note TEXT CHARACTER SET latin1)", "size = 2", "\"it's\""),
    ("MODIFY size ENUM('s', 'it''s', 'l') AFTER id", "note = 'crème'", "\"crème\""),
    ("CHANGE x z INT, DROP note", "z = -5", "-5"),
    ("MODIFY z BIGINT COMMENT 'größer', ADD UNIQUE by_name (name)", "size = 'l'", "\"l\""),
    ("ADD n TINYINT UNSIGNED NOT NULL DEFAULT 0 AFTER id, DROP INDEX by_name", "n = 200", "200"),
    ("DROP n, DROP y, DROP z, DROP size", "visits = visits + 1", ""),
];

async fn take_messages(harness: &TestHarness) -> Vec<Json> {
    let entries: Vec<(String, (String, String))> = harness.query_redis(&["XRANGE", "changes", "-", "+"]).await;
    harness.query_redis::<u64>(&["XTRIM", "changes", "MAXLEN", "0"]).await;
    entries.into_iter().map(|(_, (_, message))| message.parse().unwrap()).collect()
}

async fn set_up_outputs(harness: &TestHarness, row_count: u32) {
    harness.create_users_table(row_count).await;
    harness.write_mapping("users", &format!("include = ['id', 'name', 'visits']\n{USERS_REDIS_MAPPING}")).await;
    harness.write_mapping("changes", STREAM_MAPPING).await;
    harness.exclude_from_oracle("changes");
    harness.run_until_caught_up().await;
}

#[tokio::test]
async fn rows_between_alters_are_delivered_without_gap_or_warm() {
    let harness = TestHarness::with_dedicated_mysql().await;
    set_up_outputs(&harness, 1).await;
    let build_step = |(clauses, assignment, _): &(&str, &str, &str)| {
        format!("ALTER TABLE users {clauses}; UPDATE users SET {assignment};")
    };
    let statements: String = MIGRATION.iter().map(build_step).collect();
    for has_full_metadata in [false, true] {
        if has_full_metadata && (harness.mysql.is_mariadb() || harness.mysql.is_mysql_at_least(8, 0)) {
            harness.execute_sql("SET GLOBAL binlog_row_metadata = FULL").await;
        }
        for is_running in [false, true] {
            println!("full metadata = {has_full_metadata}, running = {is_running}");
            if is_running {
                let service = harness.start_service().await;
                harness.execute_sql(&statements).await;
                harness.wait_until_caught_up().await;
                service.stop().await;
            } else {
                harness.execute_sql(&statements).await;
                harness.run_until_caught_up().await;
            }
            let messages = take_messages(&harness).await;
            assert_eq!(messages.len(), MIGRATION.len(), "{messages:#?}");
            for (message, (_, assignment, expected_value)) in messages.iter().zip(MIGRATION) {
                assert_eq!(json!([message["type"], message["data"]["name"]]), json!(["update", "name 1"]), "{message}");
                let (column, _) = assignment.split_once(' ').unwrap();
                let value_json = message["data"][column].to_string();
                assert!(expected_value.is_empty() || value_json == *expected_value, "{message}");
            }
            harness.assert_targets_match_source().await;
            assert_eq!(harness.get_warm_counts("users").await, [1]);
        }
    }
}

#[tokio::test]
async fn intermediate_definition_survives_restart() {
    const ROW_COUNT: u32 = 6000;
    let harness = TestHarness::new().await;
    set_up_outputs(&harness, ROW_COUNT).await;
    harness
        .execute_sql(
            "ALTER TABLE users ADD x INT FIRST; UPDATE users SET x = 1 WHERE id > 1;
             UPDATE users SET plan = 'held' WHERE id = 1; ALTER TABLE users ADD y INT FIRST",
        )
        .await;
    let held_request = harness.redis_proxy.hold_request("\"held\"");
    let mut service = harness.spawn_cli(&[]);
    held_request.wait_until_triggered().await;
    service.kill();
    let delivered_count: u32 = harness.query_redis(&["XLEN", "changes"]).await;
    assert!((1..ROW_COUNT).contains(&delivered_count), "the checkpoint is not between the ALTERs: {delivered_count}");

    harness.run_until_caught_up().await;
    let messages = take_messages(&harness).await;
    assert_eq!(messages.len(), ROW_COUNT as usize);
    assert!(messages.iter().all(|message| message["type"] == "update" && message["data"].get("y").is_none()));
    assert_eq!(harness.get_warm_counts("users").await, [1]);
}

#[tokio::test]
async fn history_that_contradicts_the_catalog_causes_refresh_and_gap() {
    let harness = TestHarness::new().await;
    set_up_outputs(&harness, 2).await;
    harness
        .execute_sql(
            "ALTER TABLE users ADD x INT NOT NULL; SET sql_log_bin = 0; ALTER TABLE users MODIFY visits INT NOT NULL AFTER x;
             SET sql_log_bin = 1; UPDATE users SET x = 1, visits = 2; ALTER TABLE users ADD y INT",
        )
        .await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    let messages = take_messages(&harness).await;
    assert!(!messages.is_empty() && messages.iter().all(|message| message["type"] == "gap"), "{messages:#?}");
}

#[tokio::test]
async fn rewritten_values_cause_gap_and_invalidation() {
    let harness = TestHarness::new().await;
    set_up_outputs(&harness, 1).await;
    harness.write_mapping("cache", "table = 'users'\n[[redis]]\ntype = 'invalidate'\nkey = 'cache:{id}'").await;
    harness.exclude_from_oracle("cache");
    let _service = harness.start_service().await;
    harness.query_redis::<()>(&["SET", "cache:1", "free"]).await;
    for (clause, is_rewritten) in [("MODIFY plan VARCHAR(30)", false), ("MODIFY plan VARCHAR(2)", true)] {
        harness.execute_sql(&format!("SET sql_mode = ''; ALTER TABLE users {clause}")).await;
        harness.wait_until_caught_up().await;
        assert_eq!(harness.list_keys("cache:*").await.is_empty(), is_rewritten, "{clause}");
        assert_eq!(take_messages(&harness).await.len(), usize::from(is_rewritten), "{clause}");
    }
}
