//! Tests storage engines, virtual columns and grants on tables.

use super::{build_mapping, use_new_account};
use crate::harness::TestHarness;

#[tokio::test]
async fn tables_that_change_without_being_logged_are_refused() {
    let harness = TestHarness::new().await;
    harness
        .execute_sql(
            "CREATE TABLE part (id INT PRIMARY KEY) ENGINE = MyISAM; CREATE TABLE plain LIKE part;
             CREATE TABLE merged (id INT PRIMARY KEY) ENGINE = MERGE UNION = (part);
             CREATE TABLE memory (id INT PRIMARY KEY) ENGINE = MEMORY; INSERT INTO plain VALUES (1)",
        )
        .await;
    harness.write_mapping("plain", &build_mapping("plain")).await;
    let lookup = "table = 'plain'\n[lookup.row]\ntable = 'memory'\non = { id = 'id' }\n[[redis]]\nkey = 'joined:{id}'";
    for (mapping, expected_error) in [
        (build_mapping("memory"), "storage engine MEMORY"),
        (lookup.to_owned(), "storage engine MEMORY"),
        (build_mapping("merged"), "storage engine MERGE"),
        (build_mapping("part"), "is part of the MERGE table"),
    ] {
        harness.write_file("mappings/other.toml", &mapping);
        harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains(expected_error);
    }

    // Every write to a MEMORY table is logged, which is enough for messages.
    harness.write_file("mappings/other.toml", "table = 'memory'\n[[redis]]\ntype = 'stream'\nkey = 'events'");
    let _service = harness.start_service().await;
    for (sql, undo_sql, expected_reason) in [
        ("ALTER TABLE plain ENGINE = MEMORY", "ALTER TABLE plain ENGINE = MyISAM", "storage engine MEMORY"),
        ("ALTER TABLE merged UNION = (part, plain)", "ALTER TABLE plain ENGINE = InnoDB", "MERGE table"),
    ] {
        harness.execute_sql(&format!("{sql}; UPDATE plain SET id = id + 1")).await;
        harness.run_cli(&["wait"]).await.assert_exit_code(1).assert_output_contains(expected_reason);
        harness.execute_sql(undo_sql).await;
        harness.assert_converged().await;
    }
}

#[tokio::test]
async fn write_through_a_dropped_merge_table_is_followed() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE part (id INT PRIMARY KEY) ENGINE = MyISAM; INSERT INTO part VALUES (1)").await;
    harness.write_mapping("part", &build_mapping("part")).await;
    harness.run_until_caught_up().await;
    harness
        .execute_sql(
            "CREATE TABLE merged (id INT PRIMARY KEY) ENGINE = MERGE UNION = (part);
             UPDATE merged SET id = 2; DROP TABLE merged",
        )
        .await;
    harness.run_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["part:2"]);
}

#[tokio::test]
async fn virtual_columns_do_not_depend_on_the_writer_session() {
    let harness = TestHarness::new().await;
    harness
        .execute_sql(
            "CREATE TABLE visits (id INT PRIMARY KEY, at TIMESTAMP NULL, day DATE AS (DATE(at)) VIRTUAL,
               day_number INT AS (DAYOFMONTH(day)) VIRTUAL, third DECIMAL(12,9) AS (id / 3.0 * 1e0) VIRTUAL)",
        )
        .await;
    harness.write_mapping("visits", &build_mapping("visits")).await;
    harness.write_file("mappings/by_day.toml", "table = 'visits'\n[[redis]]\nkey = 'day:{day}:{id}'");
    harness.write_file(
        "mappings/first.toml",
        "table = 'visits'\nfilter = 'day_number = 1'\n[[redis]]\nkey = 'first:{id}'",
    );
    let _service = harness.start_service().await;
    for (sql, expected_keys) in [
        (
            "INSERT INTO visits (id, at) VALUES (1, '2027-01-02 03:00')",
            &["day:2027-01-01:1", "first:1", "visits:1"][..],
        ),
        ("UPDATE visits SET at = '2027-01-03 03:00'", &["day:2027-01-02:1", "visits:1"]),
        ("DELETE FROM visits", &[]),
    ] {
        harness.execute_sql(&format!("SET time_zone = '+05:45', div_precision_increment = 0; {sql}")).await;
        harness.assert_converged().await;
        assert_eq!(harness.list_keys("*").await, expected_keys, "{sql}");
    }
    assert_eq!(harness.get_warm_counts("visits").await, [1]);
}

#[tokio::test]
async fn column_grant_is_refused_unless_it_covers_every_column() {
    let harness = TestHarness::new().await;
    let account = use_new_account(&harness).await;
    harness
        .execute_sql(&format!(
            "CREATE TABLE items (id INT PRIMARY KEY, n INT, secret INT); GRANT SELECT (id, n) ON items TO {account}"
        ))
        .await;
    harness.write_mapping("items", &build_mapping("items")).await;
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("only some columns");

    // The same applies to a table that is only the parent of a cascade.
    harness
        .execute_sql(&format!(
            "CREATE TABLE notes (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES items (id) ON DELETE CASCADE);
             GRANT SELECT ON notes TO {account}"
        ))
        .await;
    harness.write_mapping("items", &build_mapping("notes")).await;
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("cascade into a mapped table");
    harness.write_mapping("items", &build_mapping("items")).await;
    harness.execute_sql(&format!("GRANT SELECT ON items TO {account}")).await;
    harness.run_cli(&["check"]).await.assert_success();
}

#[tokio::test]
async fn shard_is_loaded_once_it_is_granted() {
    let harness = TestHarness::new().await;
    let account = use_new_account(&harness).await;
    let create_shard = async |id: u32| {
        harness
            .execute_sql(&format!("CREATE TABLE part_{id} (id INT PRIMARY KEY); INSERT INTO part_{id} VALUES ({id})"))
            .await;
    };
    create_shard(1).await;
    harness.execute_sql(&format!("GRANT SELECT ON part_1 TO {account}")).await;
    harness.get_redis().await;
    harness.write_file("mappings/parts.toml", "table = 'part_*'\n[[redis]]\nkey = 'row:{_table}:{id}'");
    let _service = harness.start_service().await;
    create_shard(2).await;
    harness.wait_until_caught_up().await;
    harness.execute_sql(&format!("GRANT SELECT ON part_2 TO {account}")).await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["row:part_1:1", "row:part_2:2"]);
    harness.execute_sql("DELETE FROM part_2").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["row:part_1:1"]);
    assert_eq!(harness.get_warm_counts("parts").await, [1]);
}
