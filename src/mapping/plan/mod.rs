//! A plan is an output compiled against table definitions. It renders entries directly into a buffer.

mod compile;
mod fields;
mod foreign_key_index;
mod join_checks;
mod key;
mod key_decoder;
mod language;
mod message;
mod node;
mod resolver;
mod signature;
mod tables;
mod unique;

use std::{fmt, sync::Arc};

pub use self::foreign_key_index::{ForeignKeyIndex, pack_columns};
pub use self::key_decoder::KeyDecoder;
use self::{
    key::CompiledTemplate,
    message::MessageRenderer,
    node::{Computed, Field, Node, write_bson_document, write_bson_element, write_bson_fields},
};
use super::{expr::Expr, parse::format_key_with_member};
use crate::{
    codec::encode,
    error::Error,
    model::{
        ColumnType, DateTime, Destination, EntryFormat, KeyEncoding, Row, RowBlock, Selection, Unavailable, Value,
        hash_entry_key, join_member, split_member,
    },
};

const MICROS_PER_SECOND: i64 = 1_000_000;

/// A placeholder row for evaluating nodes that read no column.
const EMPTY_ROW: Row = Row { images: &Vec::new(), index: 0 };

#[derive(Clone, Debug)]
pub struct Plan {
    pub destination: Arc<Destination>,
    /// A hash that is stable across releases. It changes when the same rows would produce different entries.
    pub fingerprint: u64,
    /// One plan for each table that matches the mapping's `table`, ordered by table name.
    pub roots: Vec<Arc<TablePlan>>,
    warnings: Vec<Error>,
}

impl Plan {
    /// Returns performance warnings about join columns that have no index.
    pub fn warnings(&self) -> Vec<Error> {
        self.warnings.clone()
    }
}

/// The plan of one output for one root table.
pub struct TablePlan {
    /// All columns and joins that the output reads.
    pub selection: Arc<Selection>,
    /// The columns and joins that `passes_filters` and `write_key` read.
    pub key_selection: Arc<Selection>,
    /// The columns that `write_key` reads.
    pub key_columns: Vec<usize>,
    /// Whether no two rows have the same entry key.
    pub has_unique_key: bool,
    filters: Vec<Computed<Expr>>,
    /// The nullable `value` or `score`. A row for which it is NULL has no entry.
    required_value: Option<Node>,
    /// Conditions that a row must satisfy for its key to be unique.
    key_conditions: Vec<Computed<Expr>>,
    entry_key: EntryKey,
    body: Body,
}

enum EntryKey {
    /// A key or topic template, and the template of the hash field or member.
    Template(CompiledTemplate, Option<CompiledTemplate>),
    /// The `_id`, or the fields of a compound one.
    Id(Vec<Field>),
    ForeignKeyIndex(Box<ForeignKeyIndex>),
}

enum Body {
    Empty,
    Text(Node),
    Score(Node),
    Hash(Vec<Field>),
    Json(Vec<Field>),
    Document(Vec<Field>),
    Messages(MessageRenderer),
}

impl TablePlan {
    /// Returns whether `row` satisfies all filters and its `value` or `score` is not NULL.
    #[inline]
    pub fn passes_filters(&self, row: Row) -> Result<bool, Unavailable> {
        if !self.filters.is_empty() && !node::passes_filters(&self.filters, row)? {
            return Ok(false);
        }
        self.required_value.as_ref().map_or(Ok(true), |node| Ok(!matches!(node.evaluate(row)?, Value::Null)))
    }

    /// Returns whether `passes_filters` can return anything other than `Ok(true)`.
    pub fn can_filter_rows(&self) -> bool {
        !self.filters.is_empty() || self.required_value.is_some()
    }

    /// Appends the entry's key to `out`. Returns false if a key part is NULL. In that case, and after an error, `out`
    /// may end with a partial key.
    pub fn write_key(&self, row: Row, out: &mut Vec<u8>) -> Result<bool, Unavailable> {
        let is_present = self.write_unchecked_key(row, out)?;
        if is_present && !node::passes_filters(&self.key_conditions, row)? {
            return Err(Unavailable::invalid(
                "the key has a character whose case conversion could cause a key collision",
            ));
        }
        Ok(is_present)
    }

    /// Returns the entry hash of each row that has a key. With `apply_filters`, skips rows that fail a filter; a row
    /// whose filter cannot be evaluated is included.
    pub fn hash_entries(
        &self,
        output_index: usize,
        rows: &dyn RowBlock,
        apply_filters: bool,
    ) -> impl Iterator<Item = u64> {
        let mut key = Vec::new();
        (0..rows.image_count()).map(|index| Row::new(rows, index)).filter_map(move |row| {
            key.clear();
            let has_entry =
                !(apply_filters && self.passes_filters(row) == Ok(false)) && self.write_key(row, &mut key) == Ok(true);
            has_entry.then(|| hash_entry_key(output_index, &key))
        })
    }

    fn write_unchecked_key(&self, row: Row, out: &mut Vec<u8>) -> Result<bool, Unavailable> {
        match &self.entry_key {
            EntryKey::Template(key, None) => {
                let start = out.len();
                let is_present = key.write(row, out)?;
                if is_present && let Some(messages) = self.message_renderer() {
                    messages.finish_key(start, Some(row), out)?;
                }
                Ok(is_present)
            }
            EntryKey::Template(key, Some(member)) => {
                let start = out.len();
                if !key.write(row, out)? {
                    return Ok(false);
                }
                let key_length = out.len() - start;
                let is_present = member.write(row, out)?;
                join_member(out, key_length);
                Ok(is_present)
            }
            EntryKey::ForeignKeyIndex(foreign_key_index) => foreign_key_index.write_key(row, out),
            EntryKey::Id(parts) => {
                let mut is_present = true;
                write_bson_document(out, |out| {
                    write_id(parts, true, row, out).map(|is_complete| is_present = is_complete)
                })?;
                Ok(is_present)
            }
        }
    }

    /// Appends the entry's value to `out`. For a message output, the value is the snapshot message of `row`.
    pub fn write_value(&self, row: Row, out: &mut Vec<u8>) -> Result<(), Unavailable> {
        match &self.body {
            Body::Empty => Ok(()),
            Body::Messages(messages) => messages.write_snapshot(row, out),
            Body::Text(node) => node.write_text(row, out).map(drop),
            Body::Score(node) => write_score(node.evaluate(row)?, out),
            Body::Hash(fields) => node::write_hash_fields(fields, row, out),
            Body::Json(fields) => node::write_json_object::<false>(fields, row, out),
            Body::Document(fields) => write_bson_document(out, |out| {
                if let EntryKey::Id(parts) = &self.entry_key {
                    write_id(parts, false, row, out)?;
                }
                write_bson_fields(fields, row, out)
            })
            .map(drop),
        }
    }

    fn fields(&self) -> &[Field] {
        match &self.body {
            Body::Hash(fields) | Body::Json(fields) | Body::Document(fields) => fields,
            Body::Empty | Body::Text(_) | Body::Score(_) | Body::Messages(_) => &[],
        }
    }
}

impl fmt::Debug for TablePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TablePlan").field("table", &self.selection.table.name).finish_non_exhaustive()
    }
}

/// Appends the `_id` element to `out`. With `widen_integers`, encodes integers as int64, as in document keys.
/// Returns false if a part is NULL.
fn write_id(parts: &[Field], widen_integers: bool, row: Row, out: &mut Vec<u8>) -> Result<bool, Unavailable> {
    const INT64_TYPE: &ColumnType = &ColumnType::Int { bytes: 8, unsigned: false };
    let mut is_complete = true;
    let mut write_part = |part: &Field, out: &mut Vec<u8>| {
        let kind = if widen_integers { INT64_TYPE } else { &part.node.kind };
        write_bson_element(&part.name, out, |out| {
            part.node.with_value(row, |value| {
                is_complete &= !matches!(value, Value::Null);
                match value {
                    // An `_id` cannot be an array.
                    Value::Set(labels) => encode::write_bson(&Value::Text(labels.clone()), kind, true, out),
                    value => encode::write_bson(value, kind, true, out),
                }
            })?
        })
    };
    match parts {
        [single_part] => write_part(single_part, out)?,
        _ => write_bson_element("_id", out, |out| {
            write_bson_document(out, |out| parts.iter().try_for_each(|part| write_part(part, out)))
        })?,
    }
    Ok(is_complete)
}

/// Appends `value` as a sorted set score. Dates become Unix seconds, and a TIME becomes seconds.
fn write_score(value: Value, out: &mut Vec<u8>) -> Result<(), Unavailable> {
    let micros = match value {
        Value::Date(date) => DateTime { date, ..DateTime::default() }.to_unix_micros(),
        Value::DateTime(datetime) | Value::Timestamp(datetime) => datetime.to_unix_micros(),
        Value::Time(time) => Some(time.micros),
        number => {
            encode::write_text(&number, out);
            return Ok(());
        }
    };
    let micros = micros.ok_or_else(|| Unavailable::invalid("`score` is a zero or invalid date"))?;
    match micros % MICROS_PER_SECOND {
        0 => encode::write_text(&Value::Int(micros / MICROS_PER_SECOND), out),
        _ => encode::write_text(&Value::Double(micros as f64 / MICROS_PER_SECOND as f64), out),
    }
    Ok(())
}

/// Formats the encoded `key` of an entry for display.
pub fn describe_key(entry_format: &EntryFormat, key: &[u8]) -> String {
    if entry_format.has_members() || entry_format.has_message_keys() {
        let (key, member) = split_member(key);
        return format_key_with_member(entry_format, String::from_utf8_lossy(key), String::from_utf8_lossy(member));
    }
    let id = match entry_format.key_encoding() {
        KeyEncoding::DocumentId => {
            bson::Document::from_reader(key).ok().and_then(|mut document| document.remove("_id"))
        }
        _ => None,
    };
    match id {
        Some(bson::Bson::String(text)) => text,
        Some(id) => describe_id(&id),
        None => String::from_utf8_lossy(key).into_owned(),
    }
}

fn describe_id(id: &bson::Bson) -> String {
    let quote_json = |text: &str| serde_json::Value::from(text).to_string();
    match id {
        bson::Bson::Document(parts) => {
            let parts: Vec<_> = parts.iter().map(|(name, part)| quote_json(name) + ":" + &describe_id(part)).collect();
            format!("{{{}}}", parts.join(","))
        }
        bson::Bson::String(text) => quote_json(text),
        bson::Bson::Binary(binary) => quote_json(&hex::encode(&binary.bytes)),
        bson::Bson::DateTime(datetime) => {
            quote_json(&datetime.try_to_rfc3339_string().unwrap_or_else(|_| datetime.to_string()))
        }
        other => other.to_string(),
    }
}
