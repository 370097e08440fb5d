//! Determines when a batch is sealed, and builds the checkpoint that is committed with it.

use std::{sync::Arc, time::Instant};

use super::{
    Lane,
    coalescer::RenderOutcome,
    output_state::{OutputState, build_key_selector},
};
use crate::model::{Batch, Checkpoint, EntryFormat, IndexBatch, Offset, Progress, WriteCause};

pub const MAX_BATCHES_IN_FLIGHT: usize = 3;

/// A batch and the checkpoint that becomes valid once the batch is committed.
pub struct SealedBatch {
    pub batch: Arc<Batch>,
    pub checkpoint: Checkpoint,
    /// `None` if the local index is unchanged.
    pub index_batch: Option<Arc<IndexBatch>>,
    /// The output ids, indexed by `Write::output`.
    pub output_ids: Arc<[String]>,
    /// Pairs of an output id and a kind of dead letter that a refresh starting with this batch supersedes.
    /// The refresh recreates those that still apply.
    pub superseded_dead_letters: Vec<(String, DeadLetterKind)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DeadLetterKind {
    Row,
    Delete,
}

impl Lane {
    pub fn batches_in_flight(&self) -> u64 {
        self.last_sealed_batch - self.last_committed_batch
    }

    /// Returns whether the current batch should be sealed now. A batch normally contains whatever arrived while the
    /// previous one was in flight, but a full batch is sealed without waiting.
    pub fn should_seal(&self) -> bool {
        match self.batches_in_flight() {
            0 => self.is_dirty || self.records_changed || !self.coalescer.is_empty(),
            1 => self.coalescer.is_full(),
            2 => self.coalescer.is_full() && self.is_pipelined && !self.coalescer.is_at_byte_limit(),
            _ => false,
        }
    }

    /// Returns whether more segments would probably only overwrite entries that are already in the batch.
    pub fn is_merging(&self) -> bool {
        self.coalescer.is_merging() && self.can_accept_segment()
    }

    /// Returns whether the position has changed since the last batch was sealed.
    pub fn has_position_changed(&self) -> bool {
        self.position != self.sealed_position
    }

    pub fn seal_batch(&mut self) -> SealedBatch {
        self.invalidate_incomplete_indexes();
        self.last_sealed_batch += 1;
        self.update_audit_window();
        let output_states = &mut self.output_states;
        let delayed_deletes = &mut self.delayed_deletes;
        let since_offset = self.sealed_position.offset;
        let mut batch = self.coalescer.render_batch(self.rejected_write_policy, |outcome| match outcome {
            RenderOutcome::Incomplete(output, plan, row) => {
                output_states[output].mark_row_dirty(plan, &build_key_selector(plan), row, since_offset)
            }
            RenderOutcome::Write(slot, key) if slot.cause == WriteCause::Change => {
                let state = &mut output_states[slot.key.output];
                state.counters.writes_out += 1;
                if let Some(delay) = state.entry_format().and_then(EntryFormat::second_delete_delay) {
                    delayed_deletes.schedule_delete(slot.key.output, key, self.last_sealed_batch, delay);
                }
            }
            RenderOutcome::Write(slot, _) => {
                output_states[slot.key.output].counters.writes_out += u64::from(slot.cause == WriteCause::Refresh)
            }
        });
        batch.destinations = self.destinations.clone();
        for state in &mut self.output_states {
            state.clear_finished_rate_limit();
        }
        let index_batch = self.seal_index_batch(&mut batch).map(Arc::new);

        if std::mem::take(&mut self.records_changed) {
            let records =
                self.output_states.iter().filter_map(|state| Some((state.id.clone(), state.target_record()?.clone())));
            self.records = Arc::new(records.collect());
            self.output_ids = self.output_states.iter().map(|state| state.id.clone()).collect();
            self.barrier_batch = self.last_sealed_batch;
        }
        self.is_dirty = false;
        self.sealed_position = self.position.clone();
        let checkpoint = self.build_checkpoint();
        let superseded_dead_letters = std::mem::take(&mut self.superseded_dead_letters);
        SealedBatch {
            batch: Arc::new(batch),
            checkpoint,
            index_batch,
            output_ids: self.output_ids.clone(),
            superseded_dead_letters,
        }
    }

    pub(super) fn build_checkpoint(&self) -> Checkpoint {
        let collect_pending_jobs = |(index, state): (usize, &OutputState)| {
            let mut jobs = state.job_queue.collect_pending_jobs(|| state.build_refresh_tasks(None));
            // Nothing waits for a stopped output, and it is reloaded if the lane restarts from this checkpoint.
            if self.is_stopped_by_read_failure(index) {
                for job in &mut jobs {
                    job.since_offset = Offset::MAX;
                }
            }
            jobs.extend(self.delayed_deletes.build_pending_job(index));
            (!jobs.is_empty()).then(|| (state.id.clone(), jobs))
        };
        let progress = Progress {
            position: self.position.clone(),
            database: self.database.clone(),
            pending_jobs: self.output_states.iter().enumerate().filter_map(collect_pending_jobs).collect(),
            unfenced_writers: self.unfenced_writers.clone(),
            index_manifest: self.index_manifest.clone(),
            unconfirmed_since: self.output_states.iter().filter_map(|state| state.unconfirmed_since).min(),
        };
        let counters = self.output_states.iter().filter(|state| state.target_record().is_some());
        let counters = counters.map(|state| (state.id.clone(), state.counters)).collect();
        Checkpoint {
            progress,
            outputs: self.records.clone(),
            tables: self.table_definitions.clone(),
            counters,
            audit_records: self.audit_records.clone(),
        }
    }

    pub fn set_max_batch_entries(&mut self, max_entries: usize) {
        self.coalescer.max_entries = max_entries;
    }

    /// Records that the oldest in-flight batch was committed at `now`. `recycled_buffer` is its value buffer.
    pub fn acknowledge_batch(&mut self, now: Instant, recycled_buffer: Vec<u8>) {
        self.coalescer.recycle_buffer(recycled_buffer);
        self.last_committed_batch += 1;
        self.delayed_deletes.start_timers(self.last_committed_batch, now);
    }
}
