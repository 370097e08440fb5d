//! Keeps the rejected writes that can succeed later, so that their dead letters resolve without an operator.
//!
//! A retained write is the latest for its key: it is discarded when the lane writes that key again, or starts a sweep
//! or a load that could make it obsolete. Writing it between two batches is therefore safe. Conflicting writes are
//! retried together, which lets the sink resolve a cycle whose members arrived in different batches.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use super::dead_letter_tracker::build_standalone_batch;
use crate::{
    lane::{DeadLetterKind, SealedBatch},
    model::{Checkpoint, Destination, Offset, RejectedWrite, RetryPolicy},
};

/// Writes beyond this total size are read again from the source once the others have been written.
const MAX_RETAINED_BYTES: usize = 32 << 20;
const MIN_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// The pause after a retry, as a multiple of its duration. It bounds the share of time that retries take.
const PAUSE_FACTOR: u32 = 3;
/// Each write with `RetryPolicy::Periodically` may fail a whole batch, so a retry includes only this many per output.
const MAX_PERIODIC_WRITES: usize = 16;

pub struct RetainedWrites {
    outputs: BTreeMap<String, RetainedOutput>,
    /// The IDs of the outputs that may have retryable dead letters which are not retained.
    incomplete_output_ids: BTreeSet<String>,
    /// The offset of the earliest write since the last retry that may have removed a conflict.
    unsettled_since: Option<Offset>,
    paused_until: Instant,
    retry_interval: Duration,
    last_periodic_retry_at: Instant,
}

struct RetainedOutput {
    destination: Arc<Destination>,
    /// The value, or `None` for a delete, and the retry policy, by key.
    writes: HashMap<Vec<u8>, (Option<Vec<u8>>, RetryPolicy)>,
    byte_count: usize,
    has_conflicts: bool,
    has_overflowed: bool,
}

impl RetainedOutput {
    fn remove_write(&mut self, key: &[u8]) {
        if let Some((value, _)) = self.writes.remove(key) {
            self.byte_count -= key.len() + value.map_or(0, |value| value.len());
        }
    }
}

impl RetainedWrites {
    pub fn new() -> Self {
        Self {
            outputs: BTreeMap::new(),
            incomplete_output_ids: BTreeSet::new(),
            unsettled_since: None,
            paused_until: Instant::now(),
            retry_interval: MIN_RETRY_INTERVAL,
            last_periodic_retry_at: Instant::now(),
        }
    }

    /// Returns the offset from which the target may lack writes that the next retry will store.
    pub fn unsettled_since(&self) -> Option<Offset> {
        self.unsettled_since
    }

    pub fn is_retry_due(&self) -> bool {
        !self.outputs.is_empty()
            && Instant::now() >= self.paused_until
            && (self.unsettled_since.is_some() || self.is_periodic_retry_due())
    }

    fn is_periodic_retry_due(&self) -> bool {
        self.last_periodic_retry_at.elapsed() >= self.retry_interval
    }

    /// Updates the retained writes after `sealed_batch` was written. `get_offset` returns the offset of the earliest
    /// change or job that the batch may belong to.
    pub fn record_batch(
        &mut self,
        sealed_batch: &SealedBatch,
        rejected_writes: &[RejectedWrite],
        get_offset: impl FnOnce() -> Offset,
    ) {
        if !self.outputs.is_empty() {
            self.discard_obsolete_outputs(sealed_batch);
            if self.discard_written_keys(sealed_batch) {
                let offset = get_offset();
                self.unsettled_since = Some(self.unsettled_since.map_or(offset, |since| since.min(offset)));
            }
        }
        self.retain_writes(sealed_batch, rejected_writes);
        self.remove_empty_outputs();
    }

    fn discard_obsolete_outputs(&mut self, SealedBatch { checkpoint, superseded_dead_letters, .. }: &SealedBatch) {
        self.outputs.retain(|id, output| {
            let is_superseded = |kind| superseded_dead_letters.contains(&(id.clone(), kind));
            let record = checkpoint.outputs.get(id);
            let is_live =
                record.is_some_and(|record| !record.has_missed_changes() && record.destination == output.destination);
            if !is_live || is_superseded(DeadLetterKind::Row) {
                return false;
            }
            // A sweep cannot delete an entry that was never stored, so only the source can tell which rows still exist.
            let is_swept = is_superseded(DeadLetterKind::Delete) || checkpoint.progress.has_pending_sweep(id);
            if is_swept {
                self.incomplete_output_ids.insert(id.clone());
            }
            !is_swept
        });
    }

    /// Returns whether `sealed_batch` has written to an output that has conflicts.
    fn discard_written_keys(&mut self, SealedBatch { batch, output_ids, .. }: &SealedBatch) -> bool {
        let written_keys = batch.writes.iter().map(|write| (write.output, write.key.clone()));
        let unrendered_keys = batch.rejected_writes.iter().filter_map(|write| Some((write.output, write.key.clone()?)));
        let mut may_have_freed_values = false;
        for (output_index, key) in written_keys.chain(unrendered_keys) {
            if let Some(output) = self.outputs.get_mut(&output_ids[output_index]) {
                output.remove_write(&batch.keys[key]);
                may_have_freed_values |= output.has_conflicts;
            }
        }
        may_have_freed_values
    }

    fn retain_writes(&mut self, sealed_batch: &SealedBatch, rejected_writes: &[RejectedWrite]) {
        let SealedBatch { batch, checkpoint, output_ids, .. } = sealed_batch;
        let retry_policies: HashMap<_, _> = rejected_writes
            .iter()
            .filter(|rejected_write| rejected_write.retry_policy != RetryPolicy::Never)
            .filter_map(|write| Some(((write.output, write.key.clone()?), write.retry_policy)))
            .collect();
        if retry_policies.is_empty() {
            return;
        }
        if self.outputs.is_empty() {
            self.last_periodic_retry_at = Instant::now();
        }
        let mut total_bytes: usize = self.outputs.values().map(|output| output.byte_count).sum();
        for write in &batch.writes {
            let Some(&retry_policy) = retry_policies.get(&(write.output, write.key.clone())) else { continue };
            let id = &output_ids[write.output];
            let Some(destination) = batch.destinations[write.output].clone() else { continue };
            if checkpoint.progress.has_pending_sweep(id) {
                self.incomplete_output_ids.insert(id.clone());
                continue;
            }
            let output = self.outputs.entry(id.clone()).or_insert_with(|| RetainedOutput {
                destination,
                writes: HashMap::new(),
                byte_count: 0,
                has_conflicts: false,
                has_overflowed: false,
            });
            let key = batch.key(write);
            let value = batch.value(write);
            let byte_count = key.len() + value.map_or(0, <[u8]>::len);
            output.remove_write(key);
            if total_bytes + byte_count > MAX_RETAINED_BYTES {
                output.has_overflowed = true;
                continue;
            }
            total_bytes += byte_count;
            output.byte_count += byte_count;
            output.has_conflicts |= retry_policy == RetryPolicy::AfterWrites;
            output.writes.insert(key.to_vec(), (value.map(<[u8]>::to_vec), retry_policy));
        }
    }

    /// Forgets the outputs that have no retained writes. Those that overflowed now have room for their other writes.
    fn remove_empty_outputs(&mut self) {
        for (id, output) in self.outputs.extract_if(.., |_, output| output.writes.is_empty()) {
            if output.has_overflowed && output.has_conflicts {
                self.incomplete_output_ids.insert(id);
            }
        }
        if self.outputs.is_empty() {
            self.unsettled_since = None;
            self.retry_interval = MIN_RETRY_INTERVAL;
        }
    }

    /// Returns the IDs of the outputs whose retryable dead letters must be read from the source now.
    pub fn take_incomplete_outputs(&mut self, checkpoint: &Checkpoint) -> Vec<String> {
        self.incomplete_output_ids.extract_if(.., |id| !checkpoint.progress.has_pending_sweep(id)).collect()
    }

    /// Builds a batch of the writes that are due. The caller must write it and pass the result to `record_retry`.
    pub fn build_retry_batch(&self, checkpoint: &Checkpoint) -> SealedBatch {
        let mut due_writes = Vec::new();
        for (id, output) in &self.outputs {
            let iter_writes = |policy| {
                let writes = output.writes.iter().filter(move |(_, (_, retry_policy))| *retry_policy == policy);
                writes.map(move |(key, (value, _))| (id.as_str(), key.as_slice(), value.as_deref()))
            };
            due_writes.extend(iter_writes(RetryPolicy::AfterWrites));
            if self.is_periodic_retry_due() {
                due_writes
                    .extend(fastrand::choose_multiple(iter_writes(RetryPolicy::Periodically), MAX_PERIODIC_WRITES));
            }
        }
        build_standalone_batch(checkpoint, due_writes)
    }

    /// Records that writing `sealed_batch`, which `build_retry_batch` returned, took `duration`.
    pub fn record_retry(&mut self, sealed_batch: &SealedBatch, rejected_writes: &[RejectedWrite], duration: Duration) {
        let has_progressed = rejected_writes.len() < sealed_batch.batch.writes.len();
        if self.is_periodic_retry_due() {
            self.last_periodic_retry_at = Instant::now();
            self.retry_interval =
                if has_progressed { MIN_RETRY_INTERVAL } else { MAX_RETRY_INTERVAL.min(2 * self.retry_interval) };
        }
        self.paused_until = Instant::now() + PAUSE_FACTOR * duration;
        self.unsettled_since = None;
        self.discard_written_keys(sealed_batch);
        self.retain_writes(sealed_batch, rejected_writes);
        if has_progressed {
            for (id, output) in &mut self.outputs {
                if std::mem::take(&mut output.has_overflowed) {
                    self.incomplete_output_ids.insert(id.clone());
                }
            }
        }
        self.remove_empty_outputs();
    }
}
