//! The data that a lane exchanges with its local index.
//!
//! The local index is one ordered set of keys, which is read by prefix. It holds any number of indexes. The keys of
//! each start with a prefix that is derived from its id, and the index defines the rest: first the value to search
//! for, and then the result.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Destination, EntryFormat, EntryRole, FormatProperties, KeyEncoding, Scope, SinkFormat, ValueEncoding};

/// The id prefix of the internal outputs that write to the local index. No mapping's output id can start with it.
pub const INDEX_ID_PREFIX: &str = "replicate:index ";
/// The id prefix of the records of links, which are foreign-key indexes that version 0.1 stored in the target.
pub const LINKS_ID_PREFIX: &str = "replicate:links ";

pub type IndexKeyPrefix = [u8; 8];

/// The part of a checkpoint that identifies the contents of the local index on which the checkpoint relies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexManifest {
    /// The `IndexBatch::revision` of the last batch. No two runs of a lane use the same revision.
    pub revision: u64,
    /// The fingerprint of each index by id. It is `OutputRecord::INVALID_FINGERPRINT` if the index has missed changes.
    pub fingerprints: Arc<BTreeMap<String, u64>>,
}

/// The changes to the local index that belong to one checkpoint. Each key appears at most once.
#[derive(Debug, Default)]
pub struct IndexBatch {
    pub revision: u64,
    /// These keys must be stored before the checkpoint is committed.
    pub additions: Vec<Vec<u8>>,
    /// These keys must not be removed until the checkpoint is committed.
    pub removals: Vec<Vec<u8>>,
}

/// Returns the prefix of all keys of the index `id`.
pub fn build_index_key_prefix(id: &str) -> IndexKeyPrefix {
    xxhash_rust::xxh3::xxh3_64(id.as_bytes()).to_be_bytes()
}

/// Returns the destination of the index `id`. It is neither stored in a checkpoint nor passed to a sink.
pub fn build_index_destination(id: &str) -> Arc<Destination> {
    let scope = Scope::Collection { database: None, name: id.to_owned() };
    Arc::new(Destination { format: EntryFormat::new(IndexFormat::LocalIndex), scope, ttl: None })
}

#[derive(Serialize)]
enum IndexFormat {
    LocalIndex,
}

impl SinkFormat for IndexFormat {
    fn declare_properties(&self) -> FormatProperties {
        FormatProperties::new(EntryRole::Mirror, KeyEncoding::Plain, ValueEncoding::Empty)
    }
}
