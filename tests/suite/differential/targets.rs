//! Compares the entries in Redis and MongoDB with those that the oracle expects.

use std::collections::BTreeMap;

use bigdecimal::BigDecimal;
use bson::{Bson, Document};
use serde_json::value::RawValue;

use super::{
    mapping::Mapping,
    oracle::{Entry, Expected, Fields, RowOutcome},
};
use crate::harness::{TestHarness, oracle::cell::Cell};

/// One encoded value in a target.
#[derive(Debug)]
enum Actual {
    Hash(BTreeMap<String, Vec<u8>>),
    HashField(Vec<u8>),
    Json(Box<RawValue>),
    Bson(Bson),
}

/// Returns one line for each entry of `mapping` that is missing, different or extra.
pub async fn find_differences(harness: &TestHarness, mapping: &Mapping, entries: &[Entry]) -> Vec<String> {
    let build_redis_key = |entry: &Entry| {
        let parts: Vec<_> = entry.key.iter().flat_map(Cell::to_key_text).collect();
        format!("{}:{}", mapping.name, parts.join(":"))
    };
    let build_document_id = |entry: &Entry| {
        let parts: Vec<_> = entry.key.iter().map(|part| format_id(&part.to_bson())).collect();
        format!("{}/{}", mapping.name, parts.join(":"))
    };
    let mut differences = compare_entries(entries, build_redis_key, read_redis(harness, mapping).await);
    differences.extend(compare_entries(entries, build_document_id, read_mongo(harness, mapping).await));
    differences
}

async fn read_redis(harness: &TestHarness, mapping: &Mapping) -> BTreeMap<String, Actual> {
    let mut connection = harness.get_redis().await.connect().await.unwrap();
    let pattern = format!("{}:*", mapping.name);
    let keys: Vec<String> = redis::cmd("KEYS").arg(pattern).query_async(&mut connection).await.unwrap();
    if keys.is_empty() {
        return BTreeMap::new();
    }
    let mut pipeline = redis::pipe();
    for key in &keys {
        pipeline.cmd(if mapping.is_hash { "HGETALL" } else { "GET" }).arg(key);
    }
    let values: Vec<redis::Value> = pipeline.query_async(&mut connection).await.unwrap();
    let parse_value = |value: redis::Value| match mapping.is_hash {
        true => Actual::Hash(redis::from_redis_value(value).unwrap()),
        false => Actual::Json(RawValue::from_string(redis::from_redis_value(value).unwrap()).unwrap()),
    };
    keys.into_iter().zip(values.into_iter().map(parse_value)).collect()
}

async fn read_mongo(harness: &TestHarness, mapping: &Mapping) -> BTreeMap<String, Actual> {
    let split_id = |mut document: Document| {
        let id = format_id(&document.remove("_id").unwrap());
        (format!("{}/{id}", mapping.name), Actual::Bson(document.into()))
    };
    harness.find_documents(&mapping.name).await.into_iter().map(split_id).collect()
}

/// Formats an `_id` so that two are equal if MongoDB treats them as equal.
fn format_id(id: &Bson) -> String {
    match id {
        Bson::Document(parts) => parts.values().map(format_id).collect::<Vec<_>>().join(":"),
        Bson::Decimal128(number) => number.to_string().parse::<BigDecimal>().unwrap().normalized().to_plain_string(),
        _ => id.to_string(),
    }
}

fn compare_entries(
    entries: &[Entry],
    build_key: impl Fn(&Entry) -> String,
    mut actual_entries: BTreeMap<String, Actual>,
) -> Vec<String> {
    let mut differences = Vec::new();
    for entry in entries {
        let key = build_key(entry);
        match &entry.outcome {
            RowOutcome::Filtered => {}
            RowOutcome::Indeterminate => drop(actual_entries.remove(&key)),
            RowOutcome::Present(fields) => match actual_entries.remove(&key) {
                Some(actual) => {
                    differences.extend(compare_object(fields, actual).err().map(|cause| format!("{key}{cause}")))
                }
                None => differences.push(format!("{key} is missing")),
            },
        }
    }
    differences.extend(actual_entries.into_keys().map(|key| format!("{key} is extra")));
    differences
}

/// On a difference, returns the path to it and a description.
fn compare_value(expected: &Expected, actual: Actual) -> Result<(), String> {
    let is_equal = match expected {
        Expected::Object(fields) => return compare_object(fields, actual),
        Expected::Array(items) => return compare_array(items, actual),
        Expected::Cell(cell) => matches_cell(cell, &actual),
        Expected::TextOrJson(text) => {
            text.parse().is_ok_and(|json| matches_cell(&Cell::Json(json), &actual))
                || matches_cell(&Cell::Text(text.clone()), &actual)
        }
    };
    match actual {
        _ if is_equal => Ok(()),
        Actual::HashField(bytes) => Err(format!(" is {:?}, not {expected:?}", String::from_utf8_lossy(&bytes))),
        _ => Err(format!(" is {actual:?}, not {expected:?}")),
    }
}

fn matches_cell(cell: &Cell, actual: &Actual) -> bool {
    match actual {
        Actual::Hash(_) => false,
        Actual::HashField(bytes) => cell.matches_hash_field(bytes),
        Actual::Json(json) => cell.matches_json(json),
        Actual::Bson(bson) => cell.matches_bson(bson),
    }
}

fn compare_object(fields: &Fields, actual: Actual) -> Result<(), String> {
    let omits_nulls = matches!(actual, Actual::Hash(_));
    let mut actual_fields: BTreeMap<_, _> = match actual {
        Actual::Hash(hash) => hash.into_iter().map(|(name, bytes)| (name, Actual::HashField(bytes))).collect(),
        Actual::Bson(Bson::Document(document)) => {
            document.into_iter().map(|(name, value)| (name, Actual::Bson(value))).collect()
        }
        other => {
            let object: BTreeMap<String, _> =
                parse_json(&other).ok_or_else(|| format!(" is {other:?}, not an object"))?;
            object.into_iter().map(|(name, json)| (name, Actual::Json(json))).collect()
        }
    };
    for (name, expected) in fields {
        match actual_fields.remove(name) {
            Some(actual) => compare_value(expected, actual).map_err(|cause| format!(".{name}{cause}"))?,
            None if omits_nulls && matches!(expected, Expected::Cell(Cell::Null)) => {}
            None => return Err(format!(".{name} is missing")),
        }
    }
    actual_fields.into_keys().next().map_or(Ok(()), |name| Err(format!(".{name} is extra")))
}

fn compare_array(items: &[Expected], actual: Actual) -> Result<(), String> {
    let actual_items: Vec<_> = match actual {
        Actual::Bson(Bson::Array(array)) => array.into_iter().map(Actual::Bson).collect(),
        other => {
            let array: Vec<_> = parse_json(&other).ok_or_else(|| format!(" is {other:?}, not an array"))?;
            array.into_iter().map(Actual::Json).collect()
        }
    };
    if actual_items.len() != items.len() {
        return Err(format!(" has {} items, not {}", actual_items.len(), items.len()));
    }
    for (index, (expected, actual)) in items.iter().zip(actual_items).enumerate() {
        compare_value(expected, actual).map_err(|cause| format!("[{index}]{cause}"))?;
    }
    Ok(())
}

fn parse_json<T: serde::de::DeserializeOwned>(actual: &Actual) -> Option<T> {
    match actual {
        Actual::HashField(bytes) => serde_json::from_slice(bytes).ok(),
        Actual::Json(json) => serde_json::from_str(json.get()).ok(),
        Actual::Hash(_) | Actual::Bson(_) => None,
    }
}
