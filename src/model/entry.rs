//! Entries as sinks receive them: a key and a value in bytes, encoded according to the output's `EntryFormat`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::EntryFormat;

/// The properties of an output that a sink needs in order to write its entries. `F` has another type only while a
/// stored destination is decoded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Destination<F = EntryFormat> {
    #[serde(rename = "form")]
    pub format: F,
    pub scope: Scope,
    pub ttl: Option<Duration>,
}

impl Destination {
    /// Returns the same `merge` destination with other `fields`.
    pub fn with_merged_fields(&self, fields: Vec<String>) -> Self {
        Self { format: self.format.with_merged_fields(Some(fields)), ..self.clone() }
    }

    /// Returns the part of `self` that belonged to the application under `previous`, if `previous` used `merge`.
    /// Returns `None` if it did not, or if `self` owns no additional fields.
    pub fn diff_owned_fields(&self, previous: &Self) -> Option<Self> {
        let previous_fields = previous.format.merged_fields()?;
        let find_added_fields = |fields: &[String]| {
            fields.iter().filter(|field| !previous_fields.contains(field)).cloned().collect::<Vec<_>>()
        };
        let merge = self.format.merged_fields().map(find_added_fields);
        if merge.as_ref().is_some_and(Vec::is_empty) {
            return None;
        }
        Some(Self { format: previous.format.with_merged_fields(merge), ..self.clone() })
    }
}

/// The set of keys or the collection in a target that can contain an output's entries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// The keys that `regex` matches, as a `regex::bytes` pattern from `\A` to `\z`.
    /// All of them start with `prefix`.
    Keys { prefix: String, regex: String },
    /// A named collection of documents. If `database` is `None`, the database in the target URL is used.
    Collection { database: Option<String>, name: String },
}

/// Appends the length-prefixed field `name` to `value`. `write` appends the field's content.
pub fn push_field<E>(
    value: &mut Vec<u8>,
    name: &[u8],
    write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
) -> Result<(), E> {
    value.extend_from_slice(&(name.len() as u32).to_le_bytes());
    value.extend_from_slice(name);
    value.extend_from_slice(&[0; 4]);
    let start = value.len();
    write(value)?;
    let length = (value.len() - start) as u32;
    value[start - 4..start].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// Iterates over the field names and contents of a `value` built with [`push_field`].
pub fn iter_hash_fields(mut value: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut next_part = move || {
        let (length, rest) = value.split_first_chunk()?;
        let (part, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        value = rest;
        Some(part)
    };
    std::iter::from_fn(move || Some((next_part()?, next_part()?)))
}

/// Completes an entry key. `out` must end with a key of `key_length` bytes followed by the member.
pub fn join_member(out: &mut Vec<u8>, key_length: usize) {
    out.extend_from_slice(&(key_length as u32).to_le_bytes());
}

/// Splits an entry key built with [`join_member`] into the key and the member.
pub fn split_member(entry: &[u8]) -> (&[u8], &[u8]) {
    entry
        .split_last_chunk()
        .and_then(|(key_and_member, length)| key_and_member.split_at_checked(u32::from_le_bytes(*length) as usize))
        .unwrap_or((entry, &[]))
}

/// Appends the BSON document `{_id: id}`, widening every int32 to int64 because 5 and 5L are the same `_id`.
pub fn write_document_key(id: bson::RawBsonRef<'_>, out: &mut Vec<u8>) {
    fn widen_integers(value: bson::RawBsonRef<'_>) -> bson::RawBson {
        match value {
            bson::RawBsonRef::Int32(number) => bson::RawBson::Int64(number.into()),
            bson::RawBsonRef::Document(parts) => {
                let mut document = bson::RawDocumentBuf::new();
                for (name, part) in parts.iter().flatten() {
                    document.append(name, widen_integers(part));
                }
                bson::RawBson::Document(document)
            }
            other => other.into(),
        }
    }
    match widen_integers(id) {
        // Fast path: encode the common integer key without allocating.
        bson::RawBson::Int64(number) => {
            out.extend_from_slice(b"\x12\0\0\0\x12_id\0");
            out.extend_from_slice(&number.to_le_bytes());
            out.push(0);
        }
        id => out.extend_from_slice(bson::rawdoc! { "_id": id }.as_bytes()),
    }
}
