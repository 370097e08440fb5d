//! Coalesces the writes of a batch, so that each entry has its newest value once the batch is applied.
//!
//! Every write either replaces or deletes a complete value, so only the last write to each key matters. The key is
//! rendered when the change arrives. The row is retained in its original form, and only the last value is rendered.

use std::{
    ops::Range,
    sync::{Arc, LazyLock},
};

use hashbrown::{HashTable, hash_table::Entry};

use crate::{
    mapping::TablePlan,
    model::{
        Batch, RejectedWrite, RejectedWritePolicy, RetryPolicy, Row, RowBlock, RowId, Unavailable, Write, WriteCause,
        hash_entry_key,
    },
};

/// The limit on the row bytes that a batch retains, which also roughly bounds the values rendered from them.
const MAX_BATCH_BYTES: usize = 4 << 20;
/// The minimum number of coalesced writes for `Coalescer::is_merging` to return true.
const MIN_MERGED_WRITES: usize = 5_000;

#[derive(Clone, Debug)]
pub enum SlotContent {
    Row(RowId),
    Delete,
    /// A message already rendered into the batch's values. The row id is used only for dead letters.
    Message(Range<usize>, Option<RowId>),
}

/// An entry key that has been rendered into the coalescer's key buffer.
pub struct EntryKey {
    pub output: usize,
    pub hash: u64,
    range: Range<usize>,
}

pub struct Slot {
    pub key: EntryKey,
    pub content: SlotContent,
    pub cause: WriteCause,
    is_new: bool,
}

struct RetainedBlock {
    plan: Arc<TablePlan>,
    images: Arc<dyn RowBlock>,
    /// The number of slots and rejected writes that reference this block. Its images are released at zero,
    /// so repeated updates of the same rows increase the batch size only marginally.
    reference_count: u32,
}

#[derive(Clone, Copy, Default)]
struct BatchSize {
    /// Counts only the entries written by changes, not by refreshes.
    entry_count: usize,
    byte_count: usize,
}

/// Tracks the batch's growth per segment, in order to estimate what the next segment would add.
#[derive(Default)]
struct BatchGrowth {
    changed_entry_count: usize,
    size_after_last_segment: BatchSize,
    last_segment_size: BatchSize,
}

#[derive(Default)]
pub struct Coalescer {
    pub max_entries: usize,
    growth: BatchGrowth,
    /// The number of writes that replaced an earlier write in this batch.
    merged_count: usize,
    slot_index: HashTable<u32>,
    slots: Vec<Slot>,
    blocks: Vec<RetainedBlock>,
    block_bytes: usize,
    batch: Batch,
    /// The average size of a value in the previous batch.
    average_value_bytes: usize,
}

/// The result of rendering one slot.
pub enum RenderOutcome<'a> {
    Write(&'a Slot, &'a [u8]),
    /// The image lacks a required column, so the row must be read from the source.
    Incomplete(usize, &'a TablePlan, Row<'a>),
}

impl Coalescer {
    pub fn new(max_entries: usize) -> Self {
        Self { max_entries, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.batch.rejected_writes.is_empty() && self.blocks.is_empty()
    }

    /// Returns the number of entries that can be added before the batch is full.
    pub fn remaining_capacity(&self) -> usize {
        self.max_entries.saturating_sub(self.slots.len() + self.batch.rejected_writes.len())
    }

    /// Returns whether the batch should be sealed. This is also true if another segment the size of the last one would
    /// overshoot `max_entries` by more than the batch currently falls short of it.
    pub fn is_full(&self) -> bool {
        self.remaining_capacity() == 0
            || self.growth.last_segment_size.entry_count / 2 > self.remaining_capacity()
            || self.is_at_byte_limit()
    }

    fn retained_bytes(&self) -> usize {
        self.block_bytes + self.batch.keys.len() + self.batch.values.len()
    }

    /// Returns whether another segment the size of the last one would reach `MAX_BATCH_BYTES`.
    pub fn is_at_byte_limit(&self) -> bool {
        self.retained_bytes() + self.growth.last_segment_size.byte_count >= MAX_BATCH_BYTES
    }

    /// Returns whether at least `MIN_MERGED_WRITES` writes, and at least half of all writes, were coalesced.
    pub fn is_merging(&self) -> bool {
        self.merged_count >= self.slots.len().max(MIN_MERGED_WRITES)
    }

    pub fn end_segment(&mut self) {
        let current_size =
            BatchSize { entry_count: self.growth.changed_entry_count, byte_count: self.retained_bytes() };
        let previous_size = std::mem::replace(&mut self.growth.size_after_last_segment, current_size);
        self.growth.last_segment_size = BatchSize {
            entry_count: current_size.entry_count - previous_size.entry_count,
            byte_count: current_size.byte_count.saturating_sub(previous_size.byte_count),
        };
    }

    /// Retains `images` until the batch is rendered, and returns the block index to use in `RowId`s.
    pub fn retain_block(&mut self, plan: &Arc<TablePlan>, images: &Arc<dyn RowBlock>) -> u32 {
        if let Some(previous) = self.blocks.len().checked_sub(1) {
            self.release_block(previous as u32);
        }
        self.block_bytes += size_of::<RetainedBlock>() + images.size_in_bytes();
        // The initial reference belongs to the caller, and is released when the next block is retained.
        self.blocks.push(RetainedBlock { plan: plan.clone(), images: images.clone(), reference_count: 1 });
        self.blocks.len() as u32 - 1
    }

    fn release_block(&mut self, block: u32) {
        static EMPTY_BLOCK: LazyLock<Arc<dyn RowBlock>> = LazyLock::new(|| Arc::new(Vec::new()));
        let block = &mut self.blocks[block as usize];
        block.reference_count -= 1;
        if block.reference_count == 0 {
            self.block_bytes -= std::mem::replace(&mut block.images, EMPTY_BLOCK.clone()).size_in_bytes();
        }
    }

    /// Renders a key for `output` into the key buffer. Returns `None` if `render` returns false.
    pub fn render_key<E>(
        &mut self,
        output: usize,
        render: impl FnOnce(&mut Vec<u8>) -> Result<bool, E>,
    ) -> Result<Option<EntryKey>, E> {
        let keys = &mut self.batch.keys;
        let start = keys.len();
        match render(keys) {
            Ok(true) => {
                Ok(Some(EntryKey { output, hash: hash_entry_key(output, &keys[start..]), range: start..keys.len() }))
            }
            result => {
                keys.truncate(start);
                result.map(|_| None)
            }
        }
    }

    pub fn copy_key(&mut self, output: usize, key: &[u8]) -> EntryKey {
        let start = self.batch.keys.len();
        self.batch.keys.extend_from_slice(key);
        EntryKey { output, hash: hash_entry_key(output, key), range: start..self.batch.keys.len() }
    }

    /// Iterates over the keys that the batch writes or deletes.
    pub fn iter_keys(&self) -> impl Iterator<Item = &EntryKey> {
        self.slots.iter().map(|slot| &slot.key)
    }

    pub fn key_bytes(&self, key: &EntryKey) -> &[u8] {
        &self.batch.keys[key.range.clone()]
    }

    /// Sets the pending write for `key`, replacing any earlier one. `is_new` indicates that the target should not have
    /// the entry yet, and is used only for the key's first write in a batch.
    pub fn set_entry(&mut self, key: EntryKey, content: SlotContent, cause: WriteCause, is_new: bool) {
        if let SlotContent::Row(row) = &content {
            self.blocks[row.block as usize].reference_count += 1;
        }
        let slots = &mut self.slots;
        let keys = &self.batch.keys;
        let is_same_key = |slot: &u32| {
            let other = &slots[*slot as usize].key;
            other.hash == key.hash && other.output == key.output && keys[other.range.clone()] == keys[key.range.clone()]
        };
        match self.slot_index.entry(key.hash, is_same_key, |slot| slots[*slot as usize].key.hash) {
            Entry::Occupied(occupied) => {
                let slot = &mut slots[*occupied.get() as usize];
                self.merged_count += 1;
                if slot.cause != WriteCause::Change {
                    slot.cause = cause;
                }
                if let SlotContent::Row(replaced) = std::mem::replace(&mut slot.content, content) {
                    self.release_block(replaced.block);
                }
            }
            Entry::Vacant(vacant) => {
                vacant.insert(slots.len() as u32);
                self.growth.changed_entry_count += usize::from(cause == WriteCause::Change);
                slots.push(Slot { key, content, cause, is_new });
            }
        }
    }

    /// Appends a message, which is never coalesced. `render` returns false if the change produces no message.
    pub fn push_message<E>(
        &mut self,
        key: EntryKey,
        row: Option<RowId>,
        render: impl FnOnce(&mut Vec<u8>) -> Result<bool, E>,
    ) -> Result<(), E> {
        let values = &mut self.batch.values;
        let start = values.len();
        let result = render(values);
        match result {
            Ok(true) => {
                let content = SlotContent::Message(start..values.len(), row);
                if let Some(row) = row {
                    self.blocks[row.block as usize].reference_count += 1;
                }
                self.slots.push(Slot { key, content, cause: WriteCause::Change, is_new: true });
            }
            _ => values.truncate(start),
        }
        result.map(drop)
    }

    /// Records a rejected write for a `row` whose key or filter could not be evaluated.
    pub fn reject_row(&mut self, output: usize, row: RowId, reason: Unavailable) {
        self.blocks[row.block as usize].reference_count += 1;
        self.batch.rejected_writes.push(RejectedWrite {
            output,
            key: None,
            row: Some(row),
            reason: reason.to_string(),
            retry_policy: RetryPolicy::Never,
        });
    }

    /// Removes and returns the rejected writes of the outputs for which `is_selected` returns true.
    pub fn take_rejected_writes(&mut self, is_selected: impl Fn(usize) -> bool) -> Vec<RejectedWrite> {
        self.batch.rejected_writes.extract_if(.., |rejected_write| is_selected(rejected_write.output)).collect()
    }

    /// Reuses the value buffer of a committed batch, unless at least three quarters of its capacity were unused.
    /// Allocating a new buffer of several megabytes for each batch would fragment the heap and raise resident memory.
    pub fn recycle_buffer(&mut self, mut recycled_buffer: Vec<u8>) {
        if self.batch.values.is_empty() && recycled_buffer.len() > recycled_buffer.capacity() / 4 {
            recycled_buffer.clear();
            self.batch.values = recycled_buffer;
        }
    }

    /// Renders the values of all slots, passes each result to `on_rendered`, and resets the coalescer.
    /// `policy` applies to each entry whose value cannot be rendered.
    pub fn render_batch(
        &mut self,
        policy: RejectedWritePolicy,
        mut on_rendered: impl FnMut(RenderOutcome<'_>),
    ) -> Batch {
        let mut batch = std::mem::take(&mut self.batch);
        self.batch.keys.reserve(batch.keys.len());
        // Reserve the estimated size plus one eighth, because growing the buffer copies it and fragments the heap.
        batch.values.reserve_exact((self.average_value_bytes * self.slots.len() / 8 * 9).min(4 * self.block_bytes));
        batch.writes.reserve(self.slots.len());
        for slot in &self.slots {
            let EntryKey { output, range: key, .. } = &slot.key;
            let Slot { is_new, cause, .. } = *slot;
            let mut write = Write { output: *output, key: key.clone(), value: None, row: None, is_new, cause };
            match &slot.content {
                SlotContent::Delete => {}
                SlotContent::Message(value, row) => {
                    write.value = Some(value.clone());
                    write.row = *row;
                }
                SlotContent::Row(id) => {
                    let RetainedBlock { plan, images, .. } = &self.blocks[id.block as usize];
                    let row = Row::new(&**images, id.image as usize);
                    let start = batch.values.len();
                    write.row = Some(*id);
                    match plan.write_value(row, &mut batch.values) {
                        Ok(()) => write.value = Some(start..batch.values.len()),
                        Err(reason) => {
                            batch.values.truncate(start);
                            if reason == Unavailable::Absent && slot.cause == WriteCause::Change {
                                on_rendered(RenderOutcome::Incomplete(*output, plan, row));
                                continue;
                            }
                            batch.rejected_writes.push(write.to_rejected_write(reason.to_string()));
                            if policy == RejectedWritePolicy::KeepEntry {
                                continue;
                            }
                        }
                    }
                }
            }
            on_rendered(RenderOutcome::Write(slot, &batch.keys[key.clone()]));
            batch.writes.push(write);
        }
        self.average_value_bytes = batch.values.len().checked_div(self.slots.len()).unwrap_or(self.average_value_bytes);
        batch.blocks = self.blocks.drain(..).map(|block| (block.plan.selection.table.clone(), block.images)).collect();
        self.slots.clear();
        self.slot_index.clear();
        self.block_bytes = 0;
        self.merged_count = 0;
        self.growth = BatchGrowth::default();
        batch
    }
}
