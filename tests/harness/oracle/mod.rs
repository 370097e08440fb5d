//! Compares `hash`, `json` and MongoDB outputs with `SELECT` results from the source, using no product code.

pub mod cell;
mod expected;

use std::collections::{BTreeSet, HashMap};

use bson::{Bson, Document};
use mysql_async::{Conn, prelude::Queryable};
use serde_json::value::RawValue;

use self::{
    cell::Cell,
    expected::{KeyTemplate, Output, quote_identifier},
};
use super::{TestHarness, wait_until_ok};

impl TestHarness {
    /// Runs `replicate wait`, then asserts that the targets match the source, without retrying.
    pub async fn assert_converged(&self) {
        self.wait_until_caught_up().await;
        self.assert_targets_match_source().await;
    }

    /// Asserts that the targets match the source, without waiting.
    pub async fn assert_targets_match_source(&self) {
        if let Err(message) = check_no_differences(self.find_differences().await) {
            panic!("{message}");
        }
    }

    /// Polls until the targets match the source. Use it after data loss that the service has not detected yet, which
    /// `replicate wait` does not wait for.
    pub async fn wait_until_targets_match(&self) {
        wait_until_ok(async || check_no_differences(self.find_differences().await)).await;
    }

    /// Returns one line for each entry that is missing, different or extra, such as `missing user:7`.
    pub async fn find_differences(&self) -> Vec<String> {
        [self.find_differences_in("redis").await, self.find_differences_in("mongo").await].concat()
    }

    /// Returns the differences of the outputs that use the default `target`, which is `redis` or `mongo`.
    pub async fn find_differences_in(&self, target: &str) -> Vec<String> {
        let mut source = self.open_session().await;
        source.query_drop("SET time_zone = '+00:00'").await.unwrap();
        let mappings = self.mappings.lock().unwrap().clone();
        let mut differences = Vec::new();
        for (text, expected_query) in mappings.values() {
            let mapping: toml::Table = text.parse().unwrap();
            for settings in mapping.get(target).and_then(toml::Value::as_array).into_iter().flatten() {
                let output = Output {
                    mapping: &mapping,
                    settings: settings.as_table().unwrap(),
                    expected_query: expected_query.as_deref(),
                };
                match (target, output.get_string_setting("type").unwrap_or("hash")) {
                    _ if output.get_string_setting("target").is_some() => {}
                    ("mongo", _) => differences.extend(self.compare_collection(&mut source, &output).await),
                    (_, "hash") => differences.extend(self.compare_keys(&mut source, &output, true).await),
                    (_, "json") => differences.extend(self.compare_keys(&mut source, &output, false).await),
                    _ => {}
                }
            }
        }
        source.disconnect().await.unwrap();
        differences
    }

    async fn compare_keys(&self, source: &mut Conn, output: &Output<'_>, is_hash: bool) -> Vec<String> {
        let template = KeyTemplate::parse(output.get_string_setting("key").unwrap());
        let expected = output.fetch_expected_entries(source, &template.placeholders).await;
        let key_regex = template.build_key_regex(&expected.is_integer_key_part);
        let mut actual: BTreeSet<_> =
            self.list_keys("*").await.into_iter().filter(|key| key_regex.is_match(key)).collect();
        let mut redis = self.get_redis().await.connect().await.unwrap();
        let mut differences = Vec::new();
        let entries: Vec<_> = expected.rows.iter().filter_map(|row| Some((template.render(&row.key)?, row))).collect();
        for entries in entries.chunks(1000) {
            let mut pipeline = redis::pipe();
            for (key, _) in entries {
                pipeline.cmd(if is_hash { "HGETALL" } else { "GET" }).arg(key);
            }
            let values: Vec<redis::Value> = pipeline.ignore_errors().query_async(&mut redis).await.unwrap();
            for ((key, row), value) in entries.iter().zip(values) {
                let iter_fields = || expected.field_names.iter().zip(&row.fields);
                let iter_non_null_fields = || iter_fields().filter(|(_, cell)| !matches!(cell, Cell::Null));
                let is_absent = value == redis::Value::Nil || value.as_sequence().is_some_and(<[_]>::is_empty);
                actual.remove(key);
                let difference = if is_absent {
                    if !output.may_be_absent() && (!is_hash || iter_non_null_fields().next().is_some()) {
                        differences.push(format!("missing {key}"));
                    }
                    None
                } else if is_hash {
                    let hash: HashMap<String, Vec<u8>> = redis::from_redis_value_ref(&value).unwrap_or_default();
                    find_first_difference(iter_non_null_fields(), hash, |cell, actual| cell.matches_hash_field(actual))
                } else {
                    let text: String = redis::from_redis_value_ref(&value).unwrap_or_default();
                    let object: HashMap<String, &RawValue> = serde_json::from_str(&text).unwrap_or_default();
                    find_first_difference(iter_fields(), object, |cell, actual| cell.matches_json(actual))
                };
                differences
                    .extend(difference.map(|field| format!("different {key}: {field}; actual value: {value:?}")));
            }
        }
        differences.extend(actual.iter().map(|key| format!("extra {key}")));
        differences
    }

    async fn compare_collection(&self, source: &mut Conn, output: &Output<'_>) -> Vec<String> {
        let name = output.get_string_setting("collection").unwrap();
        let key_columns =
            if output.get_string_setting("id").is_some() { Vec::new() } else { output.fetch_primary_key(source).await };
        let key_expressions = match output.get_string_setting("id") {
            Some(expression) => vec![expression.to_owned()],
            None => key_columns.iter().map(|column| quote_identifier(column)).collect(),
        };
        let expected = output.fetch_expected_entries(source, &key_expressions).await;
        let split_id = |mut document: Document| (document.remove("_id").unwrap().to_string(), document);
        let mut actual: HashMap<_, _> = self.find_documents(name).await.into_iter().map(split_id).collect();
        let mut differences = Vec::new();
        for row in &expected.rows {
            let id = match row.key.as_slice() {
                [key_part] => key_part.to_bson(),
                parts => Bson::Document(key_columns.iter().cloned().zip(parts.iter().map(Cell::to_bson)).collect()),
            };
            match actual.remove(&id.to_string()) {
                Some(mut document) => {
                    if output.get_string_setting("write") == Some("merge") {
                        document =
                            document.into_iter().filter(|(name, _)| expected.field_names.contains(name)).collect();
                    }
                    let fields = expected.field_names.iter().zip(&row.fields);
                    let values = document.iter().map(|(name, value)| (name.clone(), value)).collect();
                    let difference = find_first_difference(fields, values, |cell, actual| cell.matches_bson(actual));
                    if let Some(field) = difference {
                        differences.push(format!("different {name}/{id}: {field}; actual value: {document:?}"));
                    }
                }
                None if output.may_be_absent() => {}
                None => differences.push(format!("missing {name}/{id}")),
            }
        }
        differences.extend(actual.keys().map(|id| format!("extra {name}/{id}")));
        differences
    }
}

fn find_first_difference<'a, V>(
    expected: impl Iterator<Item = (&'a String, &'a Cell)>,
    mut actual: HashMap<String, V>,
    is_equal: impl Fn(&Cell, &V) -> bool,
) -> Option<String> {
    for (name, cell) in expected {
        if !actual.remove(name).is_some_and(|value| is_equal(cell, &value)) {
            return Some(format!("`{name}` should be {cell:?}"));
        }
    }
    actual.keys().next().map(|name| format!("unexpected field `{name}`"))
}

fn check_no_differences(differences: Vec<String>) -> Result<(), String> {
    if differences.is_empty() {
        return Ok(());
    }
    let samples: String = differences.iter().take(12).map(|line| format!("\n  {line:.600}")).collect();
    Err(format!("{} entries differ from the source:{samples}", differences.len()))
}
