//! A batch of rendered entries, ready to be written to a target.

use std::{ops::Range, sync::Arc};

use super::{Destination, RowBlock, Table};

/// Each entry key appears at most once, so the order of `writes` is significant only for messages.
#[derive(Default)]
pub struct Batch {
    /// Indexed by output. `None` for an output that has never compiled against its table and therefore has no writes.
    pub destinations: Arc<[Option<Arc<Destination>>]>,
    pub writes: Vec<Write>,
    pub keys: Vec<u8>,
    pub values: Vec<u8>,
    /// Entries that could not be rendered.
    pub rejected_writes: Vec<RejectedWrite>,
    /// The source rows that `RowId`s refer to. Dead letters use them to identify the row of a rejected write.
    pub blocks: Vec<(Arc<Table>, Arc<dyn RowBlock>)>,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub output: usize,
    pub key: Range<usize>,
    /// The byte range in `Batch::values`, or `None` to delete the entry.
    pub value: Option<Range<usize>>,
    pub row: Option<RowId>,
    /// A hint that the entry does not exist in the target yet. Correctness must not depend on it.
    pub is_new: bool,
    pub cause: WriteCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteCause {
    /// A row event from the change stream.
    Change,
    /// A refresh of specific rows.
    Refresh,
    /// A bulk load, whose entries must not all expire at the same time.
    Load,
}

#[derive(Clone, Copy, Debug)]
pub struct RowId {
    pub block: u32,
    pub image: u32,
}

/// An entry that could not be rendered or that the target rejected.
#[derive(Clone, Debug)]
pub struct RejectedWrite {
    pub output: usize,
    /// The byte range in `Batch::keys`, or `None` if the key itself could not be rendered.
    pub key: Option<Range<usize>>,
    pub row: Option<RowId>,
    pub reason: String,
    pub retry_policy: RetryPolicy,
}

/// When a rejected write is sent again without an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryPolicy {
    /// The entry itself is invalid.
    Never,
    /// The cause is unknown, and may be temporary.
    Periodically,
    /// The entry conflicts with another one. It is retried after each write to its output, and periodically.
    AfterWrites,
}

/// The policy applied to the existing entry when its new value cannot be rendered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejectedWritePolicy {
    /// For a cache, in which a miss is safer than a stale value.
    DeleteEntry,
    /// For a store that may hold its readers' only copy.
    KeepEntry,
}

impl Write {
    pub fn to_rejected_write(&self, reason: impl Into<String>) -> RejectedWrite {
        RejectedWrite {
            output: self.output,
            key: Some(self.key.clone()),
            row: self.row,
            reason: reason.into(),
            retry_policy: RetryPolicy::Never,
        }
    }
}

impl Batch {
    pub fn key(&self, write: &Write) -> &[u8] {
        &self.keys[write.key.clone()]
    }

    pub fn value(&self, write: &Write) -> Option<&[u8]> {
        Some(&self.values[write.value.clone()?])
    }

    /// Returns a batch of `writes`, whose ranges refer to this batch. Key ranges and row IDs remain valid for both.
    pub fn with_writes(&self, writes: impl IntoIterator<Item = Write>) -> Self {
        let mut values = Vec::new();
        let copy_value = |write: Write| {
            let value = self.value(&write).map(|value| append_bytes(&mut values, value));
            Write { value, ..write }
        };
        let writes = writes.into_iter().map(copy_value).collect();
        Self {
            destinations: self.destinations.clone(),
            writes,
            keys: self.keys.clone(),
            values,
            rejected_writes: Vec::new(),
            blocks: self.blocks.clone(),
        }
    }

    /// Estimates the size of the writes in a request, including the protocol's framing.
    pub fn estimate_bytes(&self) -> usize {
        const FRAMING_BYTES: usize = 64;
        self.writes.iter().map(|write| FRAMING_BYTES + write.key.len() + self.value(write).map_or(0, <[u8]>::len)).sum()
    }

    pub fn destination(&self, output: usize) -> &Destination {
        self.destinations[output].as_ref().expect("only an output with a destination has entries")
    }
}

/// Appends `bytes` to `buffer`, and returns their range in it.
pub fn append_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) -> Range<usize> {
    buffer.extend_from_slice(bytes);
    buffer.len() - bytes.len()..buffer.len()
}

/// Hashes `output` and `key` into a compact identifier for use in large sets. The seed is random for each process.
pub fn hash_entry_key(output: usize, key: &[u8]) -> u64 {
    static SEED: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| fastrand::u64(..));
    xxhash_rust::xxh3::xxh3_64_with_seed(key, SEED.wrapping_add((output as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}
