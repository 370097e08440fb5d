//! Finds the fields in which the source value and the target value of an entry differ.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::model::{ValueEncoding, iter_hash_fields};

const MAX_DISPLAY_CHARS: usize = 80;

/// One differing field. `source` or `target` is `None` if the field is missing on that side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FieldDifference {
    pub field: String,
    pub source: Option<String>,
    pub target: Option<String>,
}

/// Returns the fields that differ between `source` and `target`. The order of top-level fields is ignored.
pub fn diff_fields(encoding: ValueEncoding, source: &[u8], target: &[u8]) -> Vec<FieldDifference> {
    let parse_score = |digits| std::str::from_utf8(digits).ok()?.parse::<f64>().ok();
    if source == target || encoding == ValueEncoding::Score && parse_score(source) == parse_score(target) {
        return Vec::new();
    }
    let as_single_field = |value| BTreeMap::from([("value".to_owned(), Field::from_bytes(value))]);
    let (source_fields, target_fields) = split_fields(encoding, source)
        .zip(split_fields(encoding, target))
        .unwrap_or_else(|| (as_single_field(source), as_single_field(target)));
    let names = source_fields.keys().chain(target_fields.keys().filter(|name| !source_fields.contains_key(*name)));
    let diff_field = |name: &String| {
        let source_field = source_fields.get(name);
        let target_field = target_fields.get(name);
        if source_field.map(|field| &field.raw_bytes) == target_field.map(|field| &field.raw_bytes) {
            return None;
        }
        let truncate_text = |field: &Field| field.display_text.chars().take(MAX_DISPLAY_CHARS).collect();
        Some(FieldDifference {
            field: name.clone(),
            source: source_field.map(truncate_text),
            target: target_field.map(truncate_text),
        })
    };
    names.filter_map(diff_field).collect()
}

struct Field {
    raw_bytes: Vec<u8>,
    display_text: String,
}

impl Field {
    fn from_bytes(bytes: &[u8]) -> Self {
        Self { raw_bytes: bytes.to_vec(), display_text: String::from_utf8_lossy(bytes).into() }
    }
}

fn split_fields(encoding: ValueEncoding, value: &[u8]) -> Option<BTreeMap<String, Field>> {
    match encoding {
        ValueEncoding::FieldList => Some(
            iter_hash_fields(value)
                .map(|(name, content)| (String::from_utf8_lossy(name).into(), Field::from_bytes(content)))
                .collect(),
        ),
        // Field values stay unparsed, so that numbers keep their full precision.
        ValueEncoding::Json => {
            let object: BTreeMap<String, &RawValue> = serde_json::from_slice(value).ok()?;
            Some(
                object.into_iter().map(|(name, content)| (name, Field::from_bytes(content.get().as_bytes()))).collect(),
            )
        }
        ValueEncoding::Bson => {
            // `_id` is skipped, because the two documents were matched by it.
            let elements =
                bson::RawDocument::from_bytes(value).ok()?.iter().flatten().filter(|(name, _)| name.as_str() != "_id");
            let build_field = |content: bson::RawBsonRef<'_>| Field {
                raw_bytes: bson::rawdoc! { "": content }.into_bytes(),
                display_text: bson::Bson::try_from(content)
                    .map(|bson_value| format!("{bson_value} ({:?})", bson_value.element_type()))
                    .unwrap_or_default(),
            };
            Some(elements.map(|(name, content)| (name.to_string(), build_field(content))).collect())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diff_field_names(encoding: ValueEncoding, source: &[u8], target: &[u8]) -> Vec<String> {
        diff_fields(encoding, source, target).into_iter().map(|difference| difference.field).collect()
    }

    #[test]
    fn json_diff_preserves_precision_and_ignores_field_order() {
        let source = br#"{"a":18000000000000000001,"b":1.50}"#;
        assert!(diff_field_names(ValueEncoding::Json, source, br#"{"b": 1.50, "a": 18000000000000000001}"#).is_empty());
        assert_eq!(
            diff_field_names(ValueEncoding::Json, source, br#"{"a":18000000000000000002,"b":1.50,"c":0}"#),
            ["a", "c"]
        );
        assert_eq!(diff_field_names(ValueEncoding::Json, source, b"not json"), ["value"]);
    }

    #[test]
    fn equal_numbers_of_different_bson_types_differ() {
        let source = bson::rawdoc! { "_id": 1, "n": 5_i64 };
        let target = bson::rawdoc! { "_id": 1_i64, "n": 5 };
        assert_eq!(diff_field_names(ValueEncoding::Bson, source.as_bytes(), target.as_bytes()), ["n"]);
    }
}
