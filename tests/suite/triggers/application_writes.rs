//! Tests that the triggers neither fail nor block the application's writes, and that no change is lost meanwhile.

use super::{count_pending_changes, create_trigger_harness, find_status_table, install_triggers};
use crate::harness::{TestHarness, source::execute_statements, wait_until};

const ITEMS_MAPPING: &str = "table = 'items'\nfilter = 'stock > 0'\ninclude = ['name']\n[[redis]]\nkey = 'item:{code}'";

/// Inserts, updates and deletes a row in the middle of `items`, which no sample includes.
async fn write_items(harness: &TestHarness, round: usize) {
    let sql_mode = ["TRADITIONAL", "", "ANSI,NO_BACKSLASH_ESCAPES"][round % 3];
    let name = 20 + 2 * round;
    harness
        .execute_sql(&format!(
            "SET sql_mode = '{sql_mode}'; UPDATE items SET code = code + 1000 WHERE name = '{name}';
             DELETE FROM items WHERE name = '{}'; INSERT INTO items (code, name) VALUES ({}, 'new')",
            name + 1,
            500 + round
        ))
        .await;
}

#[tokio::test]
async fn writes_succeed_and_arrive_after_any_schema_change() {
    let harness = create_trigger_harness().await;
    harness.execute_sql(&format!(
        "CREATE TABLE items (id INT AUTO_INCREMENT PRIMARY KEY, code INT UNIQUE, name VARCHAR(9), stock INT DEFAULT 1, note LONGTEXT);
         INSERT INTO items (id, code, name) SELECT n, n, n FROM {}",
        TestHarness::build_sequence_sql(1, 60)
    ))
    .await;
    harness.write_mapping("items", ITEMS_MAPPING).await;
    harness.exclude_from_oracle("items");
    harness.write_mapping("log", "table = 'items'\n[[redis]]\nkey = 'log'\ntype = 'stream'").await;
    install_triggers(&harness).await;
    let mut service = harness.start_service().await;
    let assert_keys_match = async |description: &str| {
        harness.wait_until_caught_up().await;
        let mut expected_keys: Vec<String> =
            harness.query_rows("SELECT CONCAT('item:', code + 0) FROM items WHERE stock > 0").await;
        expected_keys.sort();
        assert_eq!(harness.list_keys("item:*").await, expected_keys, "{description}");
    };

    let status_table = find_status_table(&harness, "items").await;
    let oversized_write = "SET GLOBAL max_allowed_packet = 1048576";
    let cases = [
        (oversized_write.to_owned(), "UPDATE items SET code = 900, note = REPEAT(CHAR(1), 500000) WHERE code = 10"),
        ("ALTER TABLE items MODIFY note LONGBLOB".into(), "UPDATE items SET note = x'FF'"),
        ("ALTER TABLE items DROP note".into(), "DO 0"),
        ("ALTER TABLE items MODIFY code BIT(16)".into(), "DO 0"),
        ("ALTER TABLE items CHANGE id item_id INT AUTO_INCREMENT".into(), "DO 0"),
        (format!("DROP TABLE {status_table}"), "DELETE FROM items WHERE name = '12'"),
    ];
    for (round, (change, write)) in cases.iter().enumerate() {
        harness.execute_sql(change).await;
        harness.execute_sql(write).await;
        write_items(&harness, round).await;
        assert_keys_match(change).await;
    }

    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("triggers install");
    service.stop().await;
    write_items(&harness, 6).await;
    service = harness.start_service().await;
    assert_keys_match("a restart without a status table").await;
    install_triggers(&harness).await;
    assert_keys_match("an installation").await;

    service.stop().await;
    harness.execute_sql(&format!("DROP TABLE {status_table}")).await;
    write_items(&harness, 7).await;
    install_triggers(&harness).await;
    let _service = harness.start_service().await;
    assert_keys_match("a status table that was replaced while the service was stopped").await;

    harness.execute_sql("ALTER TABLE items DROP stock").await;
    write_items(&harness, 8).await;
    harness.wait_until_stopped("items").await;
    harness.execute_sql("ALTER TABLE items ADD stock INT DEFAULT 1").await;
    harness.wait_until_resumed("items").await;
    assert_keys_match("the filter's column was dropped and added").await;
    assert_eq!(count_pending_changes(&harness).await, 0);
}

#[tokio::test]
async fn locks_and_failures_of_one_table_affect_no_other() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(30).await;
    harness
        .execute_sql(
            "CREATE TABLE notes (id INT PRIMARY KEY, text VARCHAR(9)); INSERT INTO notes VALUES (1, 'a'), (2, 'b');
             CREATE TABLE hits (id INT PRIMARY KEY) ENGINE = MyISAM",
        )
        .await;
    harness.write_mapping("notes", "table = 'notes'\n[[redis]]\nkey = 'note:{id}'").await;
    harness.write_mapping("hits", "table = 'hits'\n[[redis]]\nkey = 'hit:{id}'").await;
    install_triggers(&harness).await;
    let _service = harness.start_service().await;

    let mut locking_session = harness.open_session().await;
    // MariaDB 10.11 rejects a write under LOCK TABLES with error 1442 if several triggers share a status table.
    let locked_write = if harness.mysql.is_mariadb() { "" } else { "; UPDATE notes SET text = 'locked'" };
    execute_statements(&mut locking_session, &format!("LOCK TABLES notes WRITE{locked_write}")).await;
    harness.execute_sql("SET lock_wait_timeout = 1; UPDATE users SET id = 77, plan = 'pro' WHERE id = 1").await;
    wait_until("the update of the unlocked table arrives", async || {
        harness.get_hash_field("user:77", "plan").await.as_deref() == Some("pro")
    })
    .await;
    harness.assert_not_caught_up().await;
    execute_statements(&mut locking_session, "UNLOCK TABLES").await;
    harness.assert_converged().await;

    // Interleaved writes give each table ids that are not consecutive. An open transaction has one of the ids between.
    harness.mysql_proxy.pause();
    harness.execute_sql("UPDATE users SET visits = 1 WHERE id = 2; UPDATE notes SET text = 'c' WHERE id = 1").await;
    execute_statements(&mut locking_session, "BEGIN; UPDATE users SET visits = 1 WHERE id = 3").await;
    harness.execute_sql("UPDATE users SET visits = 1 WHERE id = 4; DELETE FROM notes WHERE id = 2").await;
    harness.mysql_proxy.resume();
    harness.assert_converged().await;
    assert_eq!(count_pending_changes(&harness).await, 0);
    execute_statements(&mut locking_session, "COMMIT").await;
    harness.execute_sql("BEGIN; INSERT INTO hits VALUES (1); ROLLBACK").await;
    harness.assert_converged().await;
    for mapping in ["notes", "hits"] {
        assert_eq!(harness.get_warm_counts(mapping).await, [1], "{mapping}");
    }

    let status_table = find_status_table(&harness, "users").await;
    harness.execute_sql(&format!("INSERT INTO {status_table} VALUES (1, 'no JSON', NULL)")).await;
    harness.execute_sql("UPDATE notes SET text = 'd'").await;
    harness.assert_converged().await;
    assert_eq!(count_pending_changes(&harness).await, 0);
}
