//! Tests foreign-key cascades, which change child rows without writing row events to the binlog.

use crate::harness::TestHarness;

/// Creates `countries`, `cities` and `shops` with `referential_action` on each foreign key. Maps only `mapped_table`.
async fn set_up_shop_tables(referential_action: &str, mapped_table: &str) -> TestHarness {
    let harness = TestHarness::new().await;
    harness.execute_sql(&format!(
        "CREATE TABLE countries (id INT PRIMARY KEY, name TEXT);
         CREATE TABLE cities (id INT PRIMARY KEY, country INT, FOREIGN KEY (country) REFERENCES countries (id) {referential_action});
         CREATE TABLE shops (id INT PRIMARY KEY, city INT, FOREIGN KEY (city) REFERENCES cities (id) {referential_action});
         INSERT INTO countries (id) VALUES (1), (2), (3);
         INSERT INTO cities VALUES (10, 1), (11, 1), (20, 2), (30, 3);
         INSERT INTO shops VALUES (100, 10), (101, 10), (110, 11), (200, 20), (300, 30)"
    ))
    .await;
    let outputs = "[[redis]]\nkey = 'row:{id}'\n[[mongo]]\ncollection = 'rows'";
    harness.write_mapping(mapped_table, &format!("table = '{mapped_table}'\n{outputs}")).await;
    harness
}

#[tokio::test]
async fn delete_cascades_to_child_and_grandchild_tables() {
    for mapped_table in ["cities", "shops"] {
        let harness = set_up_shop_tables("ON DELETE CASCADE", mapped_table).await;
        let _service = harness.start_service().await;
        harness.execute_sql("DELETE FROM countries WHERE id = 1").await;
        harness.assert_converged().await;
        assert_eq!(harness.list_keys("*").await.len(), 2);
    }
}

#[tokio::test]
async fn set_null_and_update_cascade_update_child_entries_and_keys() {
    let harness = set_up_shop_tables("ON DELETE SET NULL ON UPDATE CASCADE", "cities").await;
    harness.write_mapping("by_country", "table = 'cities'\n[[redis]]\nkey = 'in:{country}:{id}'").await;
    let _service = harness.start_service().await;
    harness.execute_sql("DELETE FROM countries WHERE id = 1; UPDATE countries SET id = 22 WHERE id = 2").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_keys("in:*").await, ["in:22:20", "in:3:30"]);
}

#[tokio::test]
async fn cascade_is_replicated_after_restart_and_parent_reinsert() {
    let harness = set_up_shop_tables("ON DELETE CASCADE", "shops").await;
    harness.run_until_caught_up().await;
    harness.execute_sql("REPLACE INTO countries VALUES (1, 'again'); DELETE FROM countries WHERE id = 1").await;
    harness.execute_sql(
        "INSERT INTO countries (id) VALUES (1); INSERT INTO cities VALUES (10, 1); INSERT INTO shops VALUES (101, 10)",
    )
    .await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn self_referencing_foreign_key_added_at_runtime_cascades() {
    let harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    harness.execute_sql("ALTER TABLE users ADD boss INT; UPDATE users SET boss = id - 1 WHERE id IN (2, 3)").await;
    let _service = harness.start_service().await;
    harness.execute_sql("ALTER TABLE users ADD FOREIGN KEY (boss) REFERENCES users (id) ON DELETE CASCADE").await;
    harness.wait_until_caught_up().await;
    harness.execute_sql("DELETE FROM users WHERE id = 1").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_keys("user:*").await, ["user:4", "user:5"]);
}

#[tokio::test]
async fn non_cascading_parent_change_triggers_no_warm() {
    let harness = set_up_shop_tables("ON DELETE CASCADE ON UPDATE CASCADE", "shops").await;
    let _service = harness.start_service().await;
    harness.execute_sql("UPDATE countries SET name = 'renamed'; INSERT INTO countries (id) VALUES (4)").await;
    harness.assert_converged().await;
    assert_eq!(harness.get_warm_counts("shops").await, [1, 1]);
}

#[tokio::test]
async fn backlog_cascade_is_replicated_after_foreign_key_is_dropped() {
    let harness = set_up_shop_tables("ON DELETE CASCADE", "cities").await;
    harness.run_until_caught_up().await;
    harness.execute_sql("DELETE FROM countries WHERE id = 1; ALTER TABLE cities DROP FOREIGN KEY cities_ibfk_1").await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!(harness.list_keys("*").await, ["row:20", "row:30"]);
}

#[tokio::test]
async fn cascade_updates_key_built_from_generated_column() {
    let harness = TestHarness::new().await;
    harness
        .execute_sql(
            "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1);
         CREATE TABLE c (id INT PRIMARY KEY, pid INT, v INT AS (pid * 10) VIRTUAL,
             FOREIGN KEY (pid) REFERENCES p (id) ON UPDATE CASCADE);
         INSERT INTO c (id, pid) VALUES (1, 1)",
        )
        .await;
    harness.write_mapping("c", "table = 'c'\n[[redis]]\nkey = 'c:{v}:{id}'").await;
    let _service = harness.start_service().await;
    harness.execute_sql("UPDATE p SET id = 2").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["c:20:1"]);
}

#[tokio::test]
async fn parent_key_updated_to_null_updates_child_entries() {
    let harness = TestHarness::new().await;
    harness
        .execute_sql(
            "CREATE TABLE p (id INT PRIMARY KEY, code INT UNIQUE); INSERT INTO p VALUES (1, 7);
             CREATE TABLE c (id INT PRIMARY KEY, code INT, FOREIGN KEY (code) REFERENCES p (code) ON UPDATE CASCADE);
             INSERT INTO c VALUES (1, 7)",
        )
        .await;
    harness.write_mapping("c", "table = 'c'\n[[redis]]\nkey = 'c:{id}'\n[[redis]]\nkey = 'code:{code}:{id}'").await;
    let _service = harness.start_service().await;
    harness.execute_sql("UPDATE p SET code = NULL").await;
    harness.assert_converged().await;
}

#[tokio::test]
async fn cascade_removes_shared_children_from_both_parents() {
    let harness = TestHarness::new().await;
    let allow_non_unique_key_sql =
        if harness.mysql.is_mysql_at_least(8, 4) { "SET restrict_fk_on_non_standard_key = OFF;" } else { "" };
    harness.execute_sql(&format!(
        "{allow_non_unique_key_sql} CREATE TABLE p (id INT PRIMARY KEY, code INT, KEY (code)); INSERT INTO p VALUES (1, 7), (2, 7);
         CREATE TABLE c (id INT PRIMARY KEY, code INT, FOREIGN KEY (code) REFERENCES p (code) ON DELETE CASCADE);
         INSERT INTO c VALUES (1, 7)"
    ))
    .await;
    let embed = "embed.n = { table = 'c', on = { code = 'code' }, aggregate = 'count(*)' }";
    harness.write_mapping("p", &format!("table = 'p'\n{embed}\n[[redis]]\nkey = 'p:{{id}}'")).await;
    let _service = harness.start_service().await;
    harness.execute_sql("DELETE FROM p WHERE id = 1").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.get_hash_field("p:2", "n").await.as_deref(), Some("0"));
}

/// The index of a text foreign key needs the collation's weights, and is planned only after the ownership check.
#[tokio::test]
async fn text_foreign_key_of_mapping_added_by_reload_cascades_after_restart() {
    let harness = TestHarness::new().await;
    harness.set_up_users(1).await;
    harness
        .execute_sql(
            "CREATE TABLE regions (code VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY);
             CREATE TABLE shops (id INT PRIMARY KEY, region VARCHAR(9) COLLATE utf8mb4_general_ci,
                 FOREIGN KEY (region) REFERENCES regions (code) ON DELETE CASCADE);
             INSERT INTO regions VALUES ('north'), ('south');
             INSERT INTO shops VALUES (1, 'NORTH'), (2, 'north'), (3, 'south')",
        )
        .await;
    let service = harness.start_service().await;
    harness.write_mapping("shops", "table = 'shops'\n[[redis]]\nkey = 'shop:{id}'").await;
    harness.assert_converged().await;
    service.stop().await;

    let _service = harness.start_service().await;
    harness.execute_sql("DELETE FROM regions WHERE code = 'north'").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_keys("shop:*").await, ["shop:3"]);
}
