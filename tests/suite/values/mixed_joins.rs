//! Tests joins between columns of different types and collations.

use std::{collections::BTreeSet, sync::Arc};

use mysql_async::prelude::Queryable;
use replicate::internal::{
    codec::datum,
    model::{Datum, Join, RowFilter, Selection, Table},
};

use super::{
    fixture::{SourceFixture, format_rows, format_value, iterate_rows, select_all_columns},
    pagination::{build_text_key, sum_status_counters},
};
use crate::harness::{TestHarness, servers::mysql::Mysql};

const NUMBERS: &str = "0; 1; 2; 27; 2027; -1; 1.1; 20270102; 9007199254740993; 9007199254740992; 18446744073709551615";
const TEXTS: &str = "''; '1'; '01x'; ' 2'; '1.1'; 'a'; 'A'; 'a '; 'ß'; 'ss'; '😀'; 'a,b'; '2027-01-02'; '2027-1-2'; \
    '2027-01-02 03:04:05'; '2027-01-02 03:04:04.9'; '9007199254740993'; '::1'";
const DATES: &str = "'2027-01-02'; '2027-01-02 03:04:05'; '2027-01-02 03:04:05.5'; '2027-02-31'; 0";

/// Returns column types, each with its values.
fn list_column_types(server: &Mysql) -> Vec<(&'static str, &'static str)> {
    let mut types = vec![
        ("BIGINT", NUMBERS),
        ("YEAR", NUMBERS),
        ("BIT(64)", NUMBERS),
        ("DECIMAL(22,2)", NUMBERS),
        ("DOUBLE", NUMBERS),
        ("FLOAT(7,2)", NUMBERS),
        ("VARCHAR(20) COLLATE utf8mb4_unicode_ci", TEXTS),
        ("VARCHAR(20) COLLATE utf8mb4_bin", TEXTS),
        ("CHAR(20) COLLATE utf8_unicode_ci", TEXTS),
        ("VARCHAR(20) COLLATE utf8_bin", TEXTS),
        ("VARCHAR(20) CHARSET latin1", TEXTS),
        ("VARBINARY(20)", TEXTS),
        ("ENUM('A', '1', '2027-01-02') CHARSET latin1", "0; 1; 2; 3"),
        ("SET('a', 'b') COLLATE utf8mb4_unicode_ci", "0; 1; 2; 3"),
        ("DATE", DATES),
        ("DATETIME(1)", DATES),
        ("TIMESTAMP NULL", DATES),
    ];
    if server.is_mariadb() {
        types.push(("INET6", "'::1'; '::2'"));
    } else if server.is_mysql_at_least(8, 0) {
        types.push(("VARCHAR(20) COLLATE utf8mb4_0900_ai_ci", TEXTS));
    }
    types
}

fn build_selection(parent: &Arc<Table>, joined: &Arc<Table>) -> Selection {
    let join = Join { selection: select_all_columns(joined), on: vec![(1, 1)], order_by: Vec::new() };
    Selection { joins: vec![join], ..select_all_columns(parent) }
}

#[tokio::test]
async fn changed_row_finds_every_parent_that_it_joins() {
    let mut source = SourceFixture::new().await;
    let mut tables = Vec::new();
    for (index, (column_type, values)) in list_column_types(&source.harness.mysql).into_iter().enumerate() {
        let rows: Vec<_> = values.split("; ").enumerate().map(|(id, value)| format!("({id}, {value})")).collect();
        let create_table = format!("CREATE TABLE t{index} (id INT PRIMARY KEY, c {column_type}, KEY (c))");
        source.capture_events(&format!("{create_table}; INSERT IGNORE INTO t{index} VALUES {}", rows.join(", "))).await;
        tables.push((column_type, source.load_table(&format!("t{index}")).await));
    }
    let mut failures = Vec::new();
    for (joined_type, joined) in &tables {
        let joined_pages = source.read_pages(&select_all_columns(joined), RowFilter::All, 99).await;
        let joined_values: Vec<_> =
            iterate_rows(&joined_pages).map(|row| datum::extract_key(row, &[1]).unwrap().unwrap()).collect();
        for (parent_type, parent) in &tables {
            let selection = build_selection(parent, joined);
            // In a select list, the server compares the values without an index.
            let query = format!("SELECT t.id, p.id, t.c = p.c FROM {} t, {} p", joined.name, parent.name);
            let comparisons = source.connection.query::<(usize, String, Option<bool>), _>(query).await;
            if selection.joins[0].iter_column_pairs(parent).any(|pair| pair.resolve_comparison().is_err()) {
                assert!(comparisons.is_err(), "the server can join {parent_type} to {joined_type}");
                continue;
            }
            let mut joined_ids = BTreeSet::new();
            for row in iterate_rows(&source.read_pages(&selection, RowFilter::All, 99).await) {
                for joined_row in row.joined_rows(0).unwrap() {
                    joined_ids.insert((format_value(joined_row.value(0)).parse().unwrap(), format_value(row.value(0))));
                }
            }
            // The server refuses two collations of one character set. Those pairs have only the join's own result.
            if let Ok(comparisons) = comparisons {
                let equal_rows = comparisons.into_iter().filter(|(.., is_equal)| *is_equal == Some(true));
                let equal_ids: BTreeSet<_> = equal_rows.map(|(id, parent_id, _)| (id, parent_id)).collect();
                assert!(joined_ids.is_subset(&equal_ids), "{parent_type} to {joined_type}: {joined_ids:?}");
                joined_ids = equal_ids;
            }
            for group in Vec::from_iter(joined_ids).chunk_by(|left, right| left.0 == right.0) {
                let value = &joined_values[group[0].0];
                let row_filter = RowFilter::Joining { path: Vec::new(), join: 0, values: vec![value.clone()] };
                let found_ids = read_parent_ids(&mut source, &selection, &row_filter).await;
                if let Some((_, id)) = group.iter().find(|(_, id)| !found_ids.contains(id)) {
                    failures.push(format!("{value:?} in {joined_type} does not find row {id} of {parent_type}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

async fn read_parent_ids(source: &mut SourceFixture, selection: &Selection, row_filter: &RowFilter) -> Vec<String> {
    let condition = replicate::internal::source::mysql::select::build_condition(selection, row_filter);
    let query = format!("SELECT id FROM {} WHERE {condition}", selection.table.name);
    source.connection.query(&query).await.unwrap_or_else(|error| panic!("{query}: {error}"))
}

#[tokio::test]
async fn parents_of_ordinary_mixed_joins_are_found_by_index() {
    let mut source = SourceFixture::new().await;
    for (parent_type, joined_type, value) in [
        ("BIGINT", "VARCHAR(9)", build_text_key("7")),
        ("DECIMAL(9,2)", "DOUBLE", build_text_key("7")),
        ("VARCHAR(9) COLLATE utf8mb4_bin", "VARCHAR(9) CHARSET latin1", build_text_key("7")),
        ("VARCHAR(9) CHARSET utf8mb4", "VARCHAR(9) COLLATE utf8mb4_bin", build_text_key("7")),
        ("VARCHAR(9) COLLATE utf8_general_ci", "VARCHAR(9) COLLATE utf8mb4_general_ci", build_text_key("7")),
        ("VARBINARY(9)", "VARCHAR(9)", build_text_key("7")),
        ("VARCHAR(9)", "VARBINARY(9)", vec![Datum::Bytes { hex: b"7".to_vec() }]),
    ] {
        let statements = format!(
            "DROP TABLE IF EXISTS p, t; CREATE TABLE p (id INT PRIMARY KEY, c {parent_type}, KEY (c));
             CREATE TABLE t (id INT PRIMARY KEY, c {joined_type}, KEY (c)); INSERT INTO p SELECT n, n FROM {}",
            TestHarness::build_sequence_sql(1, 1000)
        );
        source.harness.execute_sql(&statements).await;
        let selection = build_selection(&source.load_table("p").await, &source.load_table("t").await);
        let initial_read_count = sum_status_counters(&mut source, "Handler_read%").await;
        let row_filter = RowFilter::Joining { path: Vec::new(), join: 0, values: vec![value] };
        assert_eq!(format_rows(&source.read_pages(&selection, row_filter, 99).await, 1), ["7"]);
        let read_count = sum_status_counters(&mut source, "Handler_read%").await - initial_read_count;
        assert!(read_count < 900, "{parent_type} to {joined_type}: {read_count} rows read");
    }
}

#[tokio::test]
async fn changes_follow_mixed_joins_and_incomparable_columns_stop_only_their_output() {
    let harness = TestHarness::new().await;
    harness.set_up_users(1).await;
    harness
        .execute_sql(
            "CREATE TABLE shops (id INT PRIMARY KEY, region VARCHAR(9) COLLATE utf8_bin);
             CREATE TABLE regions (code VARCHAR(9) CHARSET utf8mb4 PRIMARY KEY, zone VARCHAR(9));
             CREATE TABLE zones (id INT PRIMARY KEY, name VARCHAR(9));
             INSERT INTO shops VALUES (1, 'NORTH'); INSERT INTO regions VALUES ('north', '01');
             INSERT INTO zones VALUES (1, 'cold'), (2, 'warm')",
        )
        .await;
    let mapping = "table = 'shops'\n[[redis]]\nkey = 'shop:{id}'\n\
        [lookup.zone]\ntable = 'regions'\non.code = 'region'\nvalue = 'details.name'\n\
        lookup.details = { table = 'zones', on.id = 'zone' }";
    let query = "SELECT s.*, z.name AS zone FROM shops s \
        LEFT JOIN regions r ON r.code = s.region LEFT JOIN zones z ON z.id = r.zone";
    harness.write_mapping_with_query("shops", mapping, query).await;
    let _service = harness.start_service().await;
    for statement in ["UPDATE regions SET zone = '02'", "UPDATE zones SET name = 'hot'", "DELETE FROM regions"] {
        harness.execute_sql(statement).await;
        harness.assert_converged().await;
    }

    harness
        .execute_sql(
            "ALTER TABLE shops MODIFY region VARCHAR(9) CHARSET latin1;
             ALTER TABLE regions MODIFY code VARCHAR(9) CHARSET gbk NOT NULL; UPDATE users SET plan = 'pro'",
        )
        .await;
    assert!(harness.wait_until_stopped("shops").await.contains("cannot compare latin1 text with gbk text"));
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("convert one of the columns");
    harness.exclude_from_oracle("shops");
    harness.wait_until_targets_match().await;
}
