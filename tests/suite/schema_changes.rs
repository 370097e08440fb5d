//! Tests DDL statements that are executed while the service is running and while it is stopped.

mod constraints;
mod history;
mod names;

use crate::harness::{
    TestHarness, USERS_REDIS_MAPPING,
    fault_proxy::{Direction, Fault, TriggerCondition},
};

/// Asserts that the targets match the source after each of `steps`, first with the service running and then with it
/// stopped.
async fn assert_ddl_is_replicated(setup: &str, steps: &[&str]) {
    for is_running in [true, false] {
        let harness = TestHarness::new().await;
        harness.set_up_users(30).await;
        harness.execute_sql(setup).await;
        let service = harness.start_service().await;
        if !is_running {
            service.stop().await;
        }
        for step in steps {
            println!("running = {is_running}: {step}");
            harness.execute_sql(step).await;
            if is_running {
                harness.wait_until_caught_up().await;
            } else {
                harness.run_until_caught_up().await;
            }
            harness.assert_targets_match_source().await;
        }
    }
}

#[tokio::test]
async fn truncate_deletes_only_earlier_rows() {
    let step = "INSERT INTO users (id, name) VALUES (55, 'before'); TRUNCATE users;
                INSERT INTO users (id, name) VALUES (2, 'after')";
    assert_ddl_is_replicated("DO 0", &[step]).await;
}

#[tokio::test]
async fn added_dropped_and_modified_columns_update_existing_entries() {
    let steps = [
        "ALTER TABLE users ADD tier INT NOT NULL DEFAULT 6",
        "UPDATE users SET tier = 7 WHERE id = 1; ALTER TABLE users DROP plan; UPDATE users SET tier = 8 WHERE id = 2",
        "ALTER TABLE users CHANGE name label VARCHAR(40) NOT NULL",
        "ALTER TABLE users MODIFY visits DECIMAL(8,2) NOT NULL, MODIFY id BIGINT",
        "ALTER TABLE users DROP tier, ADD tier INT NOT NULL DEFAULT 6",
        "ALTER TABLE users DROP tier; ALTER TABLE users ADD tier INT NOT NULL DEFAULT 9",
        "ALTER TABLE users DROP PRIMARY KEY, ADD PRIMARY KEY (id, tier), ADD UNIQUE (id)",
    ];
    assert_ddl_is_replicated("DO 0", &steps).await;
}

#[tokio::test]
async fn events_are_decoded_with_labels_signedness_and_charsets_at_their_position() {
    let setup =
        "ALTER TABLE users ADD size ENUM('s', 'm') DEFAULT 's', ADD n TINYINT, MODIFY plan VARCHAR(20) CHARSET latin1";
    let steps = [
        "UPDATE users SET size = 'm' WHERE id = 1; ALTER TABLE users MODIFY size ENUM('xs', 's', 'm');
         UPDATE users SET size = 'xs' WHERE id = 2",
        "UPDATE users SET n = 5; ALTER TABLE users MODIFY n TINYINT UNSIGNED; UPDATE users SET n = 200 WHERE id = 1",
        "UPDATE users SET plan = 'crème'; ALTER TABLE users CONVERT TO CHARACTER SET utf8mb4;
         UPDATE users SET plan = '🚀' WHERE id = 1",
    ];
    assert_ddl_is_replicated(setup, &steps).await;
}

#[tokio::test]
async fn reordered_columns_never_swap_values() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE pets (id INT PRIMARY KEY, cat VARCHAR(9), dog VARCHAR(9))").await;
    harness.write_mapping("pets", "table = 'pets'\n[[redis]]\nkey = 'pet:{id}'\ntype = 'json'").await;
    harness.run_until_caught_up().await;
    harness
        .execute_sql(
            "INSERT INTO pets (id, cat, dog) VALUES (1, 'meow', 'woof');
         ALTER TABLE pets MODIFY cat VARCHAR(9) AFTER dog; INSERT INTO pets (id, cat, dog) VALUES (2, 'meow', 'woof');
         ALTER TABLE pets MODIFY dog VARCHAR(9) AFTER cat; INSERT INTO pets (id, cat, dog) VALUES (3, 'meow', 'woof')",
        )
        .await;
    let swapped_value_trigger = harness.redis_proxy.inject_fault(
        Direction::Requests,
        TriggerCondition::Contains(r#""dog":"meow""#),
        Fault::Disconnect,
    );
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert!(!swapped_value_trigger.is_triggered());
}

#[tokio::test]
async fn mapping_tracks_table_name_across_table_swap() {
    let steps = [
        "CREATE TABLE _users_gho LIKE users; ALTER TABLE _users_gho ADD tier INT DEFAULT 6 AFTER id;
         INSERT INTO _users_gho (id, name) SELECT id, 'copied' FROM users WHERE id > 3;
         RENAME TABLE users TO _users_del, _users_gho TO users; UPDATE users SET tier = 7 WHERE id = 9",
        "DELETE FROM _users_del WHERE id = 9; DROP TABLE _users_del",
        "CREATE TABLE twin LIKE users; INSERT INTO twin (id, name) VALUES (77, 'the same definition');
         RENAME TABLE users TO spare, twin TO users, spare TO twin",
    ];
    assert_ddl_is_replicated("DO 0", &steps).await;
}

#[tokio::test]
async fn partition_ddl_is_replicated() {
    let setup = "CREATE TABLE spare LIKE users; INSERT INTO spare (id, name) VALUES (25, 'swapped in');
        ALTER TABLE users PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (10),
        PARTITION b VALUES LESS THAN (20), PARTITION c VALUES LESS THAN MAXVALUE)";
    let steps = [
        "UPDATE users SET plan = 'pro'",
        "ALTER TABLE users TRUNCATE PARTITION a",
        "ALTER TABLE users DROP PARTITION b",
        "ALTER TABLE users EXCHANGE PARTITION c WITH TABLE spare",
    ];
    assert_ddl_is_replicated(setup, &steps).await;
}

#[tokio::test]
async fn partition_exchange_from_unmapped_table_is_replicated() {
    let setup = "CREATE TABLE archive LIKE users; ALTER TABLE archive PARTITION BY HASH (id) PARTITIONS 1";
    assert_ddl_is_replicated(setup, &["ALTER TABLE archive EXCHANGE PARTITION p0 WITH TABLE users"]).await;
}

#[tokio::test]
async fn ddl_syntax_variants_are_recognized() {
    let harness = TestHarness::new().await;
    harness.set_up_users(0).await;
    let _service = harness.start_service().await;
    let mut steps = vec![
        "/* deploy 7 */ ALTER TABLE users ADD a INT DEFAULT 1".to_owned(),
        "/*!50700 TRUNCATE users */".to_owned(),
        "-- tidy\n# up\ntruncate\ttable `users`".to_owned(),
        format!("USE mysql; TRUNCATE `{}` . users", harness.database),
        "SET sql_mode = 'ANSI_QUOTES'; ALTER TABLE \"users\" ADD b INT DEFAULT 2".to_owned(),
        "SET NAMES latin1; ALTER TABLE users ADD c INT DEFAULT 3 COMMENT 'it\\'s é', ADD INDEX (c)".to_owned(),
    ];
    if harness.mysql.is_mariadb() {
        steps.push("SET STATEMENT max_statement_time = 60 FOR ALTER TABLE users ADD d INT DEFAULT 4".to_owned());
        steps.push("/*M!100100 ALTER ONLINE TABLE IF EXISTS users ADD e INT DEFAULT 5 */".to_owned());
        steps.push("CREATE OR REPLACE TABLE users (id INT PRIMARY KEY, name TEXT)".to_owned());
    }
    for step in steps {
        println!("{step}");
        harness.execute_sql("REPLACE INTO users (id, name) VALUES (1, 'one')").await;
        harness.wait_until_caught_up().await;
        harness.execute_sql(&step).await;
        harness.assert_converged().await;
    }
}

#[tokio::test]
async fn ddl_that_changes_no_mapped_value_causes_no_warm() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("users", &format!("include = ['id', 'plan', 'visits']\n{USERS_REDIS_MAPPING}")).await;
    let _service = harness.start_service().await;
    let other_database = format!("{}_other", harness.database);
    for ddl in [
        "CREATE INDEX by_plan ON users (plan)",
        "ALTER TABLE users DROP INDEX by_plan, COMMENT 'TRUNCATE users'",
        "ALTER TABLE users ADD unmapped INT AFTER id",
        "ALTER TABLE users DROP unmapped",
        "ALTER TABLE users ALTER plan SET DEFAULT 'free'",
        "ANALYZE TABLE users; OPTIMIZE TABLE users",
        "CREATE TABLE copy LIKE users; RENAME TABLE copy TO users2; TRUNCATE users2; DROP TABLE users2",
        "CREATE TABLE exotic (g GEOMETRY NOT NULL, `)` INT AS (1 + 1), SPATIAL INDEX (g)) COMMENT 'DROP TABLE users'",
        "CREATE VIEW people AS SELECT * FROM users; CREATE PROCEDURE wipe() BEGIN TRUNCATE users; END",
        &format!(
            "CREATE DATABASE {other_database}; USE {other_database}; CREATE TABLE users (id INT); TRUNCATE users; DROP DATABASE {other_database}"
        ),
    ] {
        harness.execute_sql(ddl).await;
        harness.execute_sql("UPDATE users SET visits = visits + 1").await;
        harness.assert_converged().await;
        assert_eq!(harness.get_warm_counts("users").await, [1], "{ddl}");
    }
}

#[tokio::test]
async fn ddl_during_warm_is_replicated() {
    let harness = TestHarness::new().await;
    harness.set_up_users(4000).await;
    let _service = harness.start_throttled_warm(2000).await;
    harness.execute_sql("ALTER TABLE users ADD tier INT NOT NULL DEFAULT 6 FIRST, DROP plan").await;
    harness.assert_converged().await;
}

#[tokio::test]
async fn incompatible_mapping_stops_in_isolation_and_resumes_after_table_fix() {
    let harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    harness.write_mapping("plans", "table = 'users'\ninclude = ['plan']\n[[redis]]\nkey = 'plan:{id}'").await;
    let service = harness.start_service().await;
    harness.execute_sql("ALTER TABLE users CHANGE plan tariff VARCHAR(20); DELETE FROM users WHERE id = 1").await;
    assert!(harness.wait_until_stopped("plans").await.contains("plan"));
    service.wait_for_log("plans").await;
    harness.run_cli(&["wait"]).await.assert_exit_code(1).assert_output_contains("plans");
    harness.exclude_from_oracle("plans");
    harness.wait_until_targets_match().await;

    harness.execute_sql("UPDATE users SET tariff = 'pro'; ALTER TABLE users CHANGE tariff plan VARCHAR(20)").await;
    harness.wait_until_resumed("plans").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_keys("plan:*").await.len(), 4);
    assert_eq!(harness.get_hash_field("plan:2", "plan").await.as_deref(), Some("pro"));
}

#[tokio::test]
async fn other_mappings_run_after_restart_and_corrected_mapping_catches_up() {
    let harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    let plans_mapping = "table = 'users'\ninclude = ['plan']\n[[redis]]\nkey = 'plan:{id}'";
    harness.write_mapping("plans", plans_mapping).await;
    harness.run_until_caught_up().await;
    harness.execute_sql("ALTER TABLE users CHANGE plan tariff VARCHAR(20); DELETE FROM users WHERE id = 1").await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1).assert_output_contains("plans");
    harness.exclude_from_oracle("plans");
    harness.assert_targets_match_source().await;

    harness.write_mapping("plans", &plans_mapping.replace("'plan'", "'tariff'")).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn dropped_table_stops_mapping_and_retains_data_until_recreated() {
    for drop_statement in ["DROP TABLE users", "RENAME TABLE users TO gone", "DROP DATABASE ?; CREATE DATABASE ?"] {
        let harness = TestHarness::new().await;
        harness.set_up_users(5).await;
        let _service = harness.start_service().await;
        harness.execute_sql(&drop_statement.replace('?', &harness.database)).await;
        assert!(harness.wait_until_stopped("users").await.contains("users"));
        assert_eq!((harness.list_keys("user:*").await.len(), harness.find_documents("users").await.len()), (5, 5));

        harness.create_users_table(2).await;
        harness.wait_until_resumed("users").await;
        harness.assert_converged().await;
    }
}
