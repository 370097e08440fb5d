//! Test helpers that compile mapping text against in-memory tables and rows.

mod allocations;
mod entries;
mod files;
mod fingerprints;
mod joins;
mod keys;
mod messages;

use std::{ops::Range, sync::Arc};

use super::{Output, Plan, describe_key};
use crate::{
    connectors::list_section_parsers,
    error::{Disposition, Error},
    model::*,
};

fn build_int_type() -> ColumnType {
    ColumnType::Int { bytes: 4, unsigned: false }
}

fn build_text_type_with_collation(collation: &str) -> ColumnType {
    let collation = Collation { charset: "utf8mb4".into(), name: collation.into() };
    ColumnType::Text { collation, max_chars: 100, fixed: false }
}

fn build_text_type() -> ColumnType {
    build_text_type_with_collation("utf8mb4_0900_ai_ci")
}

/// Builds a table definition. The first of `unique_keys` is the primary key.
fn build_table(name: &str, columns: &[(&str, ColumnType)], unique_keys: &[&[usize]]) -> Table {
    let (database, name) = name.split_once('.').unwrap();
    let unique_keys: Vec<_> = unique_keys.iter().map(|key| key.to_vec()).collect();
    let key = unique_keys.first().cloned().unwrap_or_default();
    let build_column = |(index, (name, kind)): (usize, &(&str, ColumnType))| Column {
        name: (*name).into(),
        kind: kind.clone(),
        nullable: !key.contains(&index),
        generated: None,
        style: None,
        limits: None,
    };
    Table {
        name: TableName::new(database, name),
        is_view: false,
        columns: columns.iter().enumerate().map(build_column).collect(),
        indexes: unique_keys.clone(),
        key,
        unique_keys,
        cascades: Vec::new(),
        storage: Default::default(),
    }
}

fn build_users_table() -> Table {
    build_table(
        "shop.users",
        &[
            ("id", build_int_type()),
            ("email", build_text_type()),
            ("first_name", build_text_type()),
            ("city_id", build_int_type()),
        ],
        &[&[0], &[1]],
    )
}

fn build_user_row() -> TestRows {
    build_row([Value::Int(7), build_text_value("Ada@example.com"), build_text_value("Ada"), Value::Null])
}

fn build_text_value(text: &str) -> Value<'static> {
    Value::Text(text.to_owned().into())
}

/// In-memory row images, each with the rows of its joins.
#[derive(Clone, Default)]
struct TestRows(Vec<(Vec<Option<Value<'static>>>, Vec<TestRows>)>);

fn build_row(values: impl IntoIterator<Item = Value<'static>>) -> TestRows {
    TestRows(vec![(values.into_iter().map(Some).collect(), Vec::new())])
}

impl FromIterator<TestRows> for TestRows {
    fn from_iter<T: IntoIterator<Item = TestRows>>(rows: T) -> Self {
        Self(rows.into_iter().flat_map(|rows| rows.0).collect())
    }
}

impl TestRows {
    /// Adds `joined` to the first row as the result of its next join.
    fn with_join(mut self, joined_rows: impl IntoIterator<Item = TestRows>) -> Self {
        self.0[0].1.push(joined_rows.into_iter().collect());
        self
    }

    fn without_column(mut self, column: usize) -> Self {
        self.0[0].0[column] = None;
        self
    }

    fn first_row(&self) -> Row<'_> {
        Row::new(self, 0)
    }
}

impl RowBlock for TestRows {
    fn image_count(&self) -> usize {
        self.0.len()
    }

    fn size_in_bytes(&self) -> usize {
        0
    }

    fn value(&self, image: usize, column: usize) -> Result<Value<'_>, Unavailable> {
        self.0[image].0[column].clone().ok_or(Unavailable::Absent)
    }

    fn has_column(&self, image: usize, column: usize) -> bool {
        self.0[image].0[column].is_some()
    }

    fn joined_rows(&self, image: usize, join: usize) -> Result<(&dyn RowBlock, Range<usize>), Unavailable> {
        let rows = self.0[image].1.get(join).ok_or(Unavailable::Absent)?;
        Ok((rows, 0..rows.image_count()))
    }
}

fn parse_mapping(text: &str) -> Result<Vec<Arc<Output>>, Vec<Error>> {
    super::parse::parse_mappings(vec![("test.toml".into(), text.to_owned())], &list_section_parsers(), Some("shop"))
}

fn build_catalog(tables: &[Table]) -> Catalog {
    tables.iter().map(|table| (table.name.clone(), Arc::new(table.clone()))).collect()
}

/// Returns the plan of the first output in `mapping`, or the first error.
fn compile_mapping(mapping: &str, tables: &[Table]) -> Result<Plan, Error> {
    parse_mapping(mapping).map_err(|mut errors| errors.remove(0))?[0].compile(
        &build_catalog(tables),
        &[],
        &Default::default(),
    )
}

/// Renders the key and value of the first row as text, using the plan of the first shard.
fn render_entry(plan: &Plan, rows: &TestRows) -> Option<(String, String)> {
    let root = &plan.roots[0];
    let entry_format = &plan.destination.format;
    let mut key = Vec::new();
    let mut value = Vec::new();
    if !root.passes_filters(rows.first_row()).unwrap() || !root.write_key(rows.first_row(), &mut key).unwrap() {
        return None;
    }
    root.write_value(rows.first_row(), &mut value).unwrap();
    let decode_utf8 = |bytes| str::from_utf8(bytes).unwrap();
    let value = match entry_format.value_encoding() {
        ValueEncoding::FieldList => iter_hash_fields(&value)
            .map(|(name, field_value)| format!("{}={}", decode_utf8(name), decode_utf8(field_value)))
            .collect::<Vec<_>>()
            .join(" "),
        ValueEncoding::Bson => bson::Document::from_reader(&*value).unwrap().to_string(),
        _ => decode_utf8(&value).to_owned(),
    };
    Some((describe_key(entry_format, &key), value))
}

#[track_caller]
fn assert_entry(mapping: &str, tables: &[Table], rows: &TestRows, key: &str, value: &str) {
    assert_eq!(
        render_entry(&compile_mapping(mapping, tables).unwrap(), rows),
        Some((key.to_owned(), value.to_owned()))
    );
}

/// Asserts that `mapping` fails with a configuration error whose one-line form contains all `expected_fragments`.
#[track_caller]
fn assert_rejected(mapping: &str, tables: &[Table], expected_fragments: &[&str]) {
    let error = compile_mapping(mapping, tables).expect_err(mapping);
    assert!(
        error.disposition == Disposition::Configuration && error.help.is_some() && error.location.is_some(),
        "{error:?}"
    );
    assert!(
        expected_fragments.iter().all(|fragment| error.to_string().contains(fragment)),
        "{mapping}\nactual error: {error}"
    );
}
