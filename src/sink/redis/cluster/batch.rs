//! Encodes a batch for a cluster, as one group of commands for each key.

use std::ops::Range;

use redis::{RedisResult, Value};

use super::compute_slot;
use crate::sink::redis::commands::{CommandBuffer, CommandGroup, EncodedBatch, StagedBatch};

/// Estimated RESP framing overhead per write.
const WRITE_OVERHEAD_BYTES: usize = 64;

/// The grouping is deterministic, so a retry can identify a group by its index.
#[derive(Default)]
pub struct ClusterBatch {
    encoded: EncodedBatch,
    /// The hash slot, byte range and command index range of each group.
    spans: Vec<(u16, Range<usize>, Range<usize>)>,
}

impl ClusterBatch {
    pub fn new(staged: &StagedBatch, prefix: &str) -> Self {
        let mut writes: Vec<_> = staged.batch.writes.iter().map(|write| staged.redis_key(write)).zip(0..).collect();
        writes.sort_unstable();
        let mut encoded = EncodedBatch::default();
        let mut spans = Vec::with_capacity(writes.len());
        let payload_bytes = staged.batch.keys.len() + staged.batch.values.len();
        encoded.commands.bytes.reserve(payload_bytes + WRITE_OVERHEAD_BYTES * writes.len());
        let mut key = prefix.as_bytes().to_vec();
        for key_writes in writes.chunk_by(|left, right| left.0 == right.0) {
            key.truncate(prefix.len());
            key.extend_from_slice(key_writes[0].0);
            // A server at `maxmemory` rejects a transaction, but accepts deletes that are sent individually.
            let has_only_deletes = key_writes.iter().all(|(_, index)| staged.value(*index).is_none());
            for group in key_writes.chunks(if has_only_deletes { 1 } else { key_writes.len() }) {
                let start_offset = encoded.commands.bytes.len();
                let first_command = encoded.commands.count;
                encoded.add_writes(staged, prefix, group.iter().map(|(_, index)| *index));
                let CommandBuffer { bytes, count } = &encoded.commands;
                if *count > first_command {
                    spans.push((compute_slot(&key), start_offset..bytes.len(), first_command..*count));
                }
            }
        }
        Self { encoded, spans }
    }

    pub fn group_count(&self) -> usize {
        self.spans.len()
    }

    pub fn get_group(&self, index: usize) -> CommandGroup<'_> {
        let (slot, bytes, commands) = &self.spans[index];
        CommandGroup { slot: *slot, bytes: &self.encoded.commands.bytes[bytes.clone()], count: commands.len() }
    }

    /// Returns the indexes of the writes whose messages the group at `index` sends.
    pub fn iter_messages(&self, index: usize) -> impl Iterator<Item = usize> {
        let (_, _, commands) = &self.spans[index];
        self.encoded.get_messages(commands.clone()).iter().map(|(_, write_index)| *write_index)
    }

    /// Returns the indexes of the writes that failed with `WRONGTYPE`, given the `reply` to the group at `index`.
    pub fn find_type_conflicts(&self, index: usize, reply: Value) -> RedisResult<Vec<usize>> {
        let (_, _, commands) = &self.spans[index];
        match reply {
            Value::Array(results) => self.encoded.find_type_conflicts(commands.start, results),
            result => self.encoded.find_type_conflicts(commands.start, [result]),
        }
    }
}
