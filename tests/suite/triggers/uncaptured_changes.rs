//! Tests the statements that remove or replace rows without firing a trigger.

use super::{create_trigger_harness, install_triggers};
use crate::harness::TestHarness;

const COLUMNS: &str = "(id INT PRIMARY KEY, code INT)";
const PARTITIONS: &str = "PARTITION BY RANGE (id) (PARTITION p0 VALUES LESS THAN (31), \
    PARTITION p1 VALUES LESS THAN (61), PARTITION p2 VALUES LESS THAN (100), PARTITION p3 VALUES LESS THAN (200))";

/// Each case has its own table `$t` with the ids 1 to 90, and its own empty, unmapped table `$t_other`.
struct Case {
    is_partitioned: bool,
    sql: &'static str,
}

const fn create_case(sql: &'static str) -> Case {
    Case { is_partitioned: false, sql }
}

const fn create_partitioned_case(sql: &'static str) -> Case {
    Case { is_partitioned: true, sql }
}

const UNCAPTURED_CASES: [Case; 10] = [
    create_case("TRUNCATE $t"),
    create_case(
        "INSERT INTO $t_other SELECT id, code + 100 FROM $t; TRUNCATE $t; INSERT INTO $t SELECT * FROM $t_other",
    ),
    create_case("DELETE FROM $t WHERE id < 20 OR id > 70; TRUNCATE $t"),
    create_case(
        "INSERT INTO $t_other VALUES (5, 500); RENAME TABLE $t TO $t_old, $t_other TO $t; INSERT INTO $t_old VALUES (99, 99)",
    ),
    create_case("DROP TABLE $t; CREATE TABLE $t LIKE $t_other; INSERT INTO $t VALUES (1, 500)"),
    create_case("ALTER TABLE $t DROP code; ALTER TABLE $t ADD code INT; UPDATE $t SET code = 7 WHERE id = 40"),
    create_partitioned_case("ALTER TABLE $t TRUNCATE PARTITION p1"),
    create_partitioned_case("ALTER TABLE $t DROP PARTITION p1"),
    create_partitioned_case(
        "INSERT INTO $t_other VALUES (150, 150); ALTER TABLE $t EXCHANGE PARTITION p3 WITH TABLE $t_other",
    ),
    create_partitioned_case(
        "INSERT INTO $t_other SELECT * FROM $t PARTITION (p1) WHERE id <> 45; \
         ALTER TABLE $t EXCHANGE PARTITION p1 WITH TABLE $t_other",
    ),
];

const HARMLESS_CASES: [Case; 6] = [
    create_case("TRUNCATE $t_other; ALTER TABLE $t ADD INDEX (code); ALTER TABLE $t FORCE"),
    create_case("DELETE FROM $t WHERE id < 20; UPDATE $t SET code = code + 100; REPLACE INTO $t VALUES (90, 0)"),
    create_case("RENAME TABLE $t TO $t_old, $t_old TO $t"),
    create_partitioned_case("ALTER TABLE $t DROP PARTITION p3; UPDATE $t SET code = code + 100"),
    create_partitioned_case(
        "ALTER TABLE $t ADD PARTITION (PARTITION p4 VALUES LESS THAN (300)); INSERT INTO $t VALUES (250, 250)",
    ),
    create_partitioned_case(
        "DELETE FROM $t WHERE id BETWEEN 36 AND 55; INSERT INTO $t SELECT id + 35, id + 500 FROM $t WHERE id <= 20",
    ),
];

async fn set_up_tables(harness: &TestHarness, prefix: &str, cases: &[Case]) {
    let rows = TestHarness::build_sequence_sql(1, 90);
    for (index, case) in cases.iter().enumerate() {
        let table = format!("{prefix}{index}");
        let partitions = if case.is_partitioned { PARTITIONS } else { "" };
        harness
            .execute_sql(&format!(
                "CREATE TABLE {table} {COLUMNS} {partitions}; CREATE TABLE {table}_other {COLUMNS};
                 INSERT INTO {table} SELECT n, n FROM {rows}"
            ))
            .await;
        harness.write_mapping(&table, &format!("table = '{table}'\n[[redis]]\nkey = '{table}:{{id}}:{{code}}'")).await;
    }
}

async fn execute_cases(harness: &TestHarness, prefix: &str, cases: &[Case]) {
    for (index, case) in cases.iter().enumerate() {
        harness.execute_sql(&case.sql.replace("$t", &format!("{prefix}{index}"))).await;
    }
}

#[tokio::test]
async fn uncaptured_changes_arrive_before_wait_returns_and_harmless_ones_refresh_nothing() {
    let harness = create_trigger_harness().await;
    set_up_tables(&harness, "live", &UNCAPTURED_CASES).await;
    set_up_tables(&harness, "stopped", &UNCAPTURED_CASES).await;
    set_up_tables(&harness, "harmless", &HARMLESS_CASES).await;
    harness
        .execute_sql(
            "CREATE TABLE parents (id INT PRIMARY KEY); INSERT INTO parents VALUES (1), (2);
             CREATE TABLE children (id INT PRIMARY KEY, code INT, FOREIGN KEY (code) REFERENCES parents (id) ON DELETE CASCADE);
             INSERT INTO children VALUES (1, 1), (2, 1)",
        )
        .await;
    harness.write_mapping("children", "table = 'children'\n[[redis]]\nkey = 'children:{id}'").await;
    install_triggers(&harness).await;
    let service = harness.start_service().await;
    execute_cases(&harness, "live", &UNCAPTURED_CASES).await;
    harness.assert_converged().await;

    service.stop().await;
    execute_cases(&harness, "stopped", &UNCAPTURED_CASES).await;
    execute_cases(&harness, "harmless", &HARMLESS_CASES).await;
    harness
        .execute_sql("TRUNCATE children; INSERT INTO children VALUES (3, 1); DELETE FROM parents WHERE id = 2")
        .await;
    let service = harness.start_service().await;
    harness.assert_targets_match_source().await;

    // The replaced tables have no triggers until they are installed again.
    harness.execute_sql("INSERT INTO live3 VALUES (6, 6); INSERT INTO stopped4 VALUES (6, 6)").await;
    harness.assert_converged().await;
    install_triggers(&harness).await;
    harness.execute_sql("DELETE FROM live3 WHERE id = 6; INSERT INTO live3_old VALUES (98, 98)").await;
    harness.assert_converged().await;
    harness.run_cli(&["check"]).await.assert_success();

    let log = service.read_log();
    let refreshes: Vec<_> = log.lines().filter(|line| line.contains("refreshing")).collect();
    assert!(refreshes.iter().any(|line| line.contains("stopped0")), "{log}");
    assert!(!refreshes.iter().any(|line| line.contains("harmless")), "{log}");
}
