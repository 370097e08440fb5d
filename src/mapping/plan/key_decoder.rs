//! Decodes entry keys, to select the rows that could have produced them without reading a whole table.
//!
//! The selection must include every such row, and may include others. Only the key parts that are plain columns of a
//! type in `is_decodable` are decoded, and they must cover a unique key of the table.

use std::sync::Arc;

use bson::{RawBsonRef, RawDocument};
use regex::bytes::Regex;

use super::{
    EntryKey, Plan, TablePlan,
    key::KeyPattern,
    node::{Node, ValueSource},
};
use crate::{
    mapping::Output,
    model::{ColumnType, Datum, Key, RowFilter, split_member},
};

/// The text of each placeholder of a key, or of each part of an `_id`, as `encode::write_key` writes it.
type KeyParts = Vec<Vec<u8>>;

pub struct KeyDecoder {
    syntax: KeySyntax,
    tables: Vec<TableDecoder>,
}

enum KeySyntax {
    Template { key: TemplateSplitter, member: Option<TemplateSplitter> },
    Id { is_compound: bool },
}

struct TemplateSplitter {
    pattern: Arc<KeyPattern>,
    regex: Regex,
}

struct TableDecoder {
    root: Arc<TablePlan>,
    /// The columns of the unique key, and the index of the key part that holds each of them.
    columns: Vec<(usize, usize)>,
    /// The indexes of the key parts that name the shard, and their text for this table.
    shard_parts: Vec<(usize, String)>,
}

impl KeyDecoder {
    /// Returns `None` if the keys of `plan`, which was compiled from `output`, cannot be decoded.
    pub fn new(output: &Output, plan: &Plan) -> Option<Self> {
        // Nothing proves that such a key has only one parse.
        if output.assumes_unique() {
            return None;
        }
        let syntax = match &plan.roots.first()?.entry_key {
            EntryKey::Template(key, member) => KeySyntax::Template {
                key: TemplateSplitter::new(&key.pattern)?,
                member: match member {
                    Some(member) => Some(TemplateSplitter::new(&member.pattern)?),
                    None => None,
                },
            },
            EntryKey::Id(parts) => KeySyntax::Id { is_compound: parts.len() > 1 },
            EntryKey::ForeignKeyIndex(_) => return None,
        };
        Some(Self { syntax, tables: plan.roots.iter().map(TableDecoder::new).collect::<Option<_>>()? })
    }

    /// Returns whether `key` decodes to values of the key columns of any table.
    pub fn can_decode_key(&self, key: &[u8]) -> bool {
        let Some(parts) = self.syntax.split_key(key) else { return false };
        self.tables.iter().any(|table| table.decode_values(&parts).is_some())
    }

    /// Returns a filter for each table that could have a row with one of the entry `keys`.
    pub fn build_row_filters(&self, keys: &[Vec<u8>]) -> Vec<(Arc<TablePlan>, RowFilter)> {
        let split_keys: Vec<_> = keys.iter().filter_map(|key| self.syntax.split_key(key)).collect();
        let mut filters = Vec::new();
        for table in &self.tables {
            let mut values: Vec<_> = split_keys.iter().filter_map(|parts| table.decode_values(parts)).collect();
            values.sort_unstable();
            values.dedup();
            if !values.is_empty() {
                let columns = table.columns.iter().map(|(column, _)| *column).collect();
                filters.push((table.root.clone(), RowFilter::Matching { path: Vec::new(), columns, values }));
            }
        }
        filters
    }
}

impl KeySyntax {
    /// Returns `None` if no row can produce `entry_key`.
    fn split_key(&self, entry_key: &[u8]) -> Option<KeyParts> {
        match self {
            Self::Template { key, member: None } => key.split_text(entry_key),
            Self::Template { key, member: Some(member) } => {
                let (key_text, member_text) = split_member(entry_key);
                Some([key.split_text(key_text)?, member.split_text(member_text)?].concat())
            }
            Self::Id { is_compound } => {
                let id = RawDocument::from_bytes(entry_key).ok()?.get("_id").ok()??;
                if *is_compound {
                    Some(id.as_document()?.iter().flatten().map(|(_, part)| format_id_part(part)).collect())
                } else {
                    Some(vec![format_id_part(id)])
                }
            }
        }
    }
}

impl TemplateSplitter {
    fn new(pattern: &Arc<KeyPattern>) -> Option<Self> {
        Some(Self { pattern: pattern.clone(), regex: Regex::new(&pattern.build_capturing_regex()).ok()? })
    }

    fn split_text(&self, text: &[u8]) -> Option<KeyParts> {
        let captures = self.regex.captures(text)?;
        let placeholders = captures.iter().skip(1).enumerate();
        placeholders.map(|(index, capture)| Some(self.pattern.unescape_value(index, capture?.as_bytes()))).collect()
    }
}

impl TableDecoder {
    fn new(root: &Arc<TablePlan>) -> Option<Self> {
        let is_template = matches!(root.entry_key, EntryKey::Template(..));
        let nodes: Vec<&Node> = match &root.entry_key {
            EntryKey::Template(key, member) => {
                let member_nodes = member.as_ref().map_or(&[][..], |member| member.nodes.as_slice());
                // A member that fails to parse counts as extra, so its format must be known exactly.
                if member_nodes.iter().any(|node| get_shard_name(node).is_none() && get_column(node).is_none()) {
                    return None;
                }
                key.nodes.iter().chain(member_nodes).collect()
            }
            EntryKey::Id(parts) => parts.iter().map(|part| &part.node).collect(),
            EntryKey::ForeignKeyIndex(_) => return None,
        };
        let table = &root.selection.table;
        let mut key_columns = nodes.iter().filter_map(|node| get_column(node));
        if key_columns.any(|column| has_inexact_labels(&table.columns[column].kind)) {
            return None;
        }
        let find_part = |&column: &usize| {
            let part_index = nodes.iter().position(|node| get_column(node) == Some(column))?;
            is_decodable(&table.columns[column].kind, is_template).then_some((column, part_index))
        };
        let columns =
            table.unique_keys.iter().find_map(|key| key.iter().map(&find_part).collect::<Option<Vec<_>>>())?;
        let shard_parts = nodes.iter().enumerate().filter_map(|(index, node)| Some((index, get_shard_name(node)?)));
        Some(Self { root: root.clone(), columns, shard_parts: shard_parts.collect() })
    }

    /// Returns `None` if no row of this table can produce a key with these `parts`.
    fn decode_values(&self, parts: &KeyParts) -> Option<Key> {
        let has_name = |(index, name): &(usize, String)| parts.get(*index).is_some_and(|part| part == name.as_bytes());
        if !self.shard_parts.iter().all(has_name) {
            return None;
        }
        let table = &self.root.selection.table;
        self.columns
            .iter()
            .map(|&(column, index)| parse_datum(parts.get(index)?, &table.columns[column].kind))
            .collect()
    }
}

fn get_column(node: &Node) -> Option<usize> {
    if let ValueSource::Column(column) = node.source { Some(column) } else { None }
}

fn get_shard_name(node: &Node) -> Option<String> {
    match &node.source {
        ValueSource::Database(name) | ValueSource::Table(name) => Some(name.clone()),
        _ => None,
    }
}

/// Returns whether `kind` may have values that its labels lack. The catalog shows a character outside the BMP as `?`.
fn has_inexact_labels(kind: &ColumnType) -> bool {
    match kind {
        ColumnType::Enum { labels, .. } | ColumnType::Set { labels, .. } => {
            labels.is_empty() || labels.iter().any(|label| label.contains('?'))
        }
        _ => false,
    }
}

/// Returns whether `parse_datum` recovers every value of `kind`. An `_id` holds a date as an instant, not as text.
fn is_decodable(kind: &ColumnType, is_template: bool) -> bool {
    use ColumnType::*;
    match kind {
        Int { .. } | Text { .. } | Enum { .. } | Binary { .. } | Uuid => true,
        Date | DateTime { .. } => is_template,
        _ => false,
    }
}

fn parse_datum(part: &[u8], kind: &ColumnType) -> Option<Datum> {
    let text = str::from_utf8(part).ok()?;
    match kind {
        ColumnType::Int { .. } => text.parse().map(Datum::Int).or_else(|_| text.parse().map(Datum::UInt)).ok(),
        ColumnType::Binary { .. } => Some(Datum::Bytes { hex: hex::decode(text).ok()? }),
        _ => Some(Datum::Text(text.to_owned())),
    }
}

/// Returns empty text for a BSON type that no decodable column produces.
fn format_id_part(part: RawBsonRef<'_>) -> Vec<u8> {
    let text = match part {
        RawBsonRef::Int32(number) => number.to_string(),
        RawBsonRef::Int64(number) => number.to_string(),
        RawBsonRef::Decimal128(number) => number.to_string(),
        RawBsonRef::String(text) => text.to_owned(),
        RawBsonRef::Binary(binary) => hex::encode(binary.bytes),
        _ => String::new(),
    };
    text.into_bytes()
}
