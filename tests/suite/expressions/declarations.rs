//! Tests that an expression is rejected if its result in MySQL depends on a column's declaration, such as ZEROFILL,
//! and that the suggested fix matches MySQL exactly.

use super::set_up_mysql_8_4;
use crate::harness::TestHarness;

async fn create_parts_table() -> TestHarness {
    let harness = set_up_mysql_8_4().await;
    harness
        .execute_sql(
            "SET sql_mode = '';
         CREATE TABLE parts (id INT(6) ZEROFILL PRIMARY KEY, cost DECIMAL(6,2) ZEROFILL, plain FLOAT ZEROFILL,
             f FLOAT(7,2), d DOUBLE(20,3), day DATE NOT NULL, maybe DATETIME, parent INT UNSIGNED, KEY (parent));
         INSERT INTO parts VALUES (7, 1.5, 0.1, 1.1, 2.675, '0000-00-00', '0000-00-00', 42),
             (42, 0, 3, -12345.67, 1e16, '2020-01-02', NULL, NULL), (1234567, NULL, NULL, NULL, 0, 0, 20200102, 7)",
        )
        .await;
    harness
}

const JOIN_SETTINGS: &str = "
    lookup.up = { table = 'parts', on = { id = 'parent' } }
    embed.most = { table = 'parts', on = { parent = 'id' }, aggregate = 'max(f)' }";

/// Expressions that must match MySQL. Each is compared as text, which exposes padding and rounding.
const SUPPORTED_EXPRESSIONS: &str = "
    id + 1; id * cost; id / 4; -id; id = 7; id = '7'; HEX(id); JSON_ARRAY(id, cost); COALESCE(id, 0); ROUND(cost, 1)
    GREATEST(id, 9); IFNULL(cost, 0); CAST(id AS DECIMAL(9,1)); CONCAT('p', id + 0); LPAD(id + 0, 7, '0'); cost + 0; plain + 0
    CAST(f AS DECIMAL(7,2)); CAST(f AS DECIMAL(20,10)); CAST(d AS DECIMAL(20,3)) * 2; CAST(f AS DOUBLE); CAST(d AS SIGNED)
    CAST(f AS DOUBLE) = 1.1; CAST(f AS DOUBLE) / 3; CAST(f AS DECIMAL(7,2)) = 1.1; f * 1e0; d / 3e0; f = 1.1e0; f + plain
    f IS NULL; NOT d; f AND d; SIGN(f); SQRT(d); POW(f, 2); day IS NULL";

#[tokio::test]
async fn supported_expressions_match_server() {
    let harness = create_parts_table().await;
    let texts = SUPPORTED_EXPRESSIONS.trim().split([';', '\n']).map(|text| format!("CAST({text} AS CHAR)")).enumerate();
    let (fields, columns): (String, String) =
        texts.map(|(index, text)| (format!("e{index} = \"{text}\"\n"), format!(", {text} AS e{index}"))).unzip();
    let mapping = format!("table = 'parts'\ninclude = ['id']\n[fields]\n{fields}[[redis]]\nkey = 'part:{{id}}'");
    harness.write_mapping_with_query("parts", &mapping, &format!("SELECT id + 0 AS id {columns} FROM parts")).await;
    let filters = ["YEAR(day) = 0", "day IS NOT NULL", "NOT (day IS NULL OR id = 42)", "maybe IS NULL", "d"];
    let hidden_lookup = "exclude = ['up']\nlookup.up = { table = 'parts', on = { id = 'parent' } }";
    for (index, filter) in filters.into_iter().chain(["up.day <=> NULL"]).enumerate() {
        let lookup = if index < filters.len() { "" } else { hidden_lookup };
        let mapping = format!("table = 'parts'\ninclude = ['id']\nfilter = '{filter}'\n{lookup}");
        let condition = if index < filters.len() { filter } else { "parent IS NULL" };
        let expected_query = format!("SELECT id + 0 AS id FROM parts WHERE {condition}");
        harness
            .write_mapping_with_query(
                &format!("f{index}"),
                &format!("{mapping}\n[[redis]]\nkey = 'f{index}:{{id}}'"),
                &expected_query,
            )
            .await;
    }
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!(harness.list_keys("part:*").await, ["part:1234567", "part:42", "part:7"]);
}

#[tokio::test]
async fn declaration_dependent_expressions_are_rejected_with_help() {
    let harness = create_parts_table().await;
    let zerofill_filters = "CONCAT(id); CAST(cost AS CHAR); LENGTH(plain); MD5(id); id LIKE '0%'; COALESCE(id, 'none'); \
                  CONCAT(IF(d IS NULL, 1, id)); BINARY id; JSON_OBJECT(id, 1); CONCAT(up.id)";
    let rounding_filters =
        "f = 1.1; d / 3; CONCAT(f); ROUND(d, 1); IFNULL(f, d); f IN (1.1, 2); f + d; up.f * 2; most = 1.1";
    let zero_date_filters = "day IS NULL; ISNULL(day) OR id = 1; NOT (day IS NOT NULL AND id = 7); up.day IS NULL";
    for (filters, expected_help) in
        [(zerofill_filters, "x + 0"), (rounding_filters, "CAST(x AS DECIMAL(M,D))"), (zero_date_filters, "YEAR(x) = 0")]
    {
        for filter in filters.split("; ") {
            let mapping =
                format!("table = 'parts'\nfilter = \"{filter}\"{JOIN_SETTINGS}\n[[redis]]\nkey = 'part:{{id}}'");
            harness.write_file("mappings/parts.toml", &mapping);
            println!("{filter}");
            harness.run_cli(&["preview", "parts"]).await.assert_exit_code(2).assert_output_contains(expected_help);
        }
    }
    let joins_with_sum = JOIN_SETTINGS.replace("max(f)", "sum(f)");
    harness
        .write_file("mappings/parts.toml", &format!("table = 'parts'{joins_with_sum}\n[[redis]]\nkey = 'part:{{id}}'"));
    harness.run_cli(&["preview", "parts"]).await.assert_exit_code(2).assert_output_contains("FLOAT(M,D)");

    let server_behavior_query =
        "SELECT CONCAT_WS(' ', id, f = 1.1, f / 3, day IS NULL) FROM parts WHERE day IS NULL AND f > 0";
    assert_eq!(harness.query_rows::<String>(server_behavior_query).await, ["000007 1 0.366667 0"]);
}
