//! The stored format of a dead letter.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::model::{Key, TableName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeadLetter {
    pub version: u32,
    pub id: String,
    pub deployment: String,
    pub target: String,
    pub mapping: String,
    pub output: String,
    /// `None` if the entry's key could not be rendered.
    pub entry: Option<String>,
    /// `None` if the rejected write was a delete.
    pub table: Option<String>,
    pub source_key: Option<serde_json::Map<String, serde_json::Value>>,
    pub position: String,
    pub error: String,
    pub time: jiff::Timestamp,
    /// The same values as `table` and `source_key`, in a lossless encoding for replay.
    pub row: Option<(TableName, Key)>,
    /// Whether the lane retries the write by itself.
    #[serde(rename = "retryable", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retryable: bool,
    /// The base64-encoded body of a malformed broker message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The rejected write. It is stored only if the source cannot reread the row.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub write: Option<StoredWrite>,
}

impl DeadLetter {
    /// Returns `id` as an integer, for compact in-memory sets. A hand-edited ID that is not hexadecimal is hashed.
    pub fn numeric_id(&self) -> u64 {
        u64::from_str_radix(&self.id, 16).unwrap_or_else(|_| xxh3_64(self.id.as_bytes()))
    }
}

pub fn format_id(id: u64) -> String {
    format!("{id:016x}")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredWrite {
    #[serde(with = "hex")]
    pub key: Vec<u8>,
    /// The hex-encoded value, or `None` for a delete.
    pub value: Option<String>,
    /// Whether another process may have written a newer value. An outdated write is never replayed.
    #[serde(rename = "outdated", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
}
