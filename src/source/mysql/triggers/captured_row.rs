//! Encodes and decodes a row that a trigger captures: one or more JSON objects of strings, keyed by column name.
//! This is a stored format.

use std::collections::HashMap;

use crate::{
    codec::datum,
    model::{Column, ColumnType, Key, Table, Value},
    source::mysql::select::{format_utf8_literal, parse_text_value},
    util::quote_identifier,
};

/// The captured value of each column. It is `None` if the column was not captured, or is invalid for its current type.
pub type CapturedRow = Vec<Option<Value<'static>>>;

/// Builds the two arguments of `JSON_OBJECT` that capture `column`. `row` is `OLD`, `NEW` or a table's alias.
pub fn build_member(row: &str, column: &Column) -> String {
    format!("{}, {}", format_string_literal(&column.name), build_capture_expression(row, column))
}

/// Returns whether a trigger's `body` captures `column` in the encoding of the column's current type.
pub fn is_captured_by(body: &str, row: &str, column: &Column) -> bool {
    let member = build_member(row, column);
    if is_plain_name(&column.name) {
        return body.contains(&member);
    }
    // The server corrupts some quoted names when it reports a body.
    contains_fragment(body, member.split('`').next().unwrap_or_default())
}

/// Returns whether a trigger's `body` contains `fragment`. The server reports a body without charset introducers.
pub fn contains_fragment(body: &str, fragment: &str) -> bool {
    body.contains(fragment.trim_start_matches("_utf8mb4 "))
}

/// Formats `name` as a quoted string if that is safe under every `sql_mode` and charset, and otherwise in hex.
pub fn format_string_literal(name: &str) -> String {
    if is_plain_name(name) { format!("'{name}'") } else { format_utf8_literal(name) }
}

fn is_plain_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-$ ".contains(&byte))
}

/// Builds the SQL that converts `column` to text independently of session settings.
fn build_capture_expression(row: &str, column: &Column) -> String {
    let value = format!("{row}.{}", quote_identifier(&column.name));
    let text = match column.kind {
        ColumnType::Binary { .. } | ColumnType::Geometry | ColumnType::Vector => format!("HEX({value})"),
        ColumnType::Bit { .. } => format!("CAST({value} AS UNSIGNED)"),
        ColumnType::Float | ColumnType::Double => format!("{value} * 1e0"),
        // MariaDB's UNIX_TIMESTAMP returns NULL for the zero timestamp.
        ColumnType::Timestamp { .. } => format!("IF({value} IS NULL, NULL, IFNULL(UNIX_TIMESTAMP({value}), 0))"),
        _ => value,
    };
    format!("CONVERT({text} USING utf8mb4)")
}

/// Parses the values in `json`, and ignores everything from the first syntax error on.
pub fn parse_captured_row(json: &[u8], table: &Table) -> CapturedRow {
    let objects = serde_json::Deserializer::from_slice(json).into_iter::<HashMap<String, Option<String>>>();
    let mut captured = vec![None; table.columns.len()];
    for (name, text) in objects.map_while(Result::ok).flatten() {
        let exact_match = table.columns.iter().position(|column| column.name == name);
        if let Some(column) = exact_match.or_else(|| table.find_column(&name)) {
            captured[column] = text.map_or(Some(Value::Null), |text| parse_captured_value(text, table, column));
        }
    }
    captured
}

/// Returns the key of `captured`, or `None` if `table` has no key or a part of it was not captured.
pub fn extract_key(captured: &CapturedRow, table: &Table) -> Option<Key> {
    let parts = table.key.iter().map(|column| datum::from_value(captured[*column].as_ref()?));
    parts.collect::<Option<Key>>().filter(|key| !key.is_empty())
}

fn parse_captured_value(text: String, table: &Table, column: usize) -> Option<Value<'static>> {
    let bytes = match table.columns[column].kind {
        ColumnType::Binary { .. } | ColumnType::Geometry | ColumnType::Vector => hex::decode(text).ok()?,
        ColumnType::Timestamp { .. } => {
            let (seconds, fraction) = text.split_once('.').unwrap_or((&text, "0"));
            match jiff::Timestamp::from_second(seconds.parse().ok()?).ok()? {
                timestamp if timestamp == jiff::Timestamp::UNIX_EPOCH => "0000-00-00".into(),
                timestamp => format!("{}.{fraction}", timestamp.strftime("%F %T")).into(),
            }
        }
        _ => text.into(),
    };
    parse_text_value(bytes, table, column)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn captured_row_in_format_version_1_is_parsed() {
        let build_column = |name: &str, kind| Column {
            name: name.into(),
            kind,
            nullable: true,
            generated: None,
            style: None,
            limits: None,
        };
        let columns = vec![
            build_column("id", ColumnType::Int { bytes: 4, unsigned: false }),
            build_column("code", ColumnType::Binary { max_bytes: 2, fixed: true }),
            build_column("at", ColumnType::Timestamp { digits: 3 }),
            build_column("unnoted", ColumnType::Date),
        ];
        let json = br#"{"at": "1798859045.120", "id": "-7", "code": "FF00", "dropped": null}"#;
        let captured = parse_captured_row(json, &Table { columns, ..Table::default() });
        let texts: Vec<_> =
            captured.iter().map(|value| Some(datum::from_value(value.as_ref()?)?.to_string())).collect();
        assert_eq!(
            texts,
            [Some("-7"), Some("ff00"), Some("2027-01-02 03:04:05.120"), None].map(|text| text.map(String::from))
        );
    }
}
