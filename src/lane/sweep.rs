//! Deletes orphan entries, which no source row produces.
//!
//! An entry is an orphan if a scan of the target finds it, a later scan of the source does not produce it, and nothing
//! writes or deletes it between the start of the first scan and the time the stream passes the end of the second. The
//! lane decides when a sweep starts and records the concurrent writes. The driver runs the scans and the comparison.

use std::{num::NonZeroU64, sync::Arc};

use super::{
    DeadLetterKind, Lane,
    coalescer::SlotContent,
    output_state::{OutputState, OutputStatus},
};
use crate::{
    mapping::TablePlan,
    model::{
        Destination, IndexKeyPrefix, Job, Offset, Position, Scope, TableName, Task, WriteCause, build_index_key_prefix,
        is_field_removal,
    },
};

/// A sweep gives no more orphan entries to an index that has this many pending row jobs.
const MAX_PENDING_INDEX_CHECKS: usize = 16;

/// Where the entries of a sweep's outputs are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum SweptStore {
    Target,
    /// The only output is the index whose keys have this prefix.
    LocalIndex(IndexKeyPrefix),
    /// The only output stands for links in the target, which are deleted without a comparison.
    Links,
}

pub struct SweepRequest {
    pub id: u64,
    pub store: SweptStore,
    pub outputs: Vec<SweepOutput>,
    /// The sweep must skip entries in these scopes.
    pub excluded_scopes: Vec<Scope>,
    /// The source scan must wait until this position is visible to queries.
    pub position: Position,
}

#[derive(Clone)]
pub struct SweepOutput {
    pub output: usize,
    pub destination: Arc<Destination>,
    /// The plans of the tables whose rows produce the entries to keep. If empty, all entries are deleted.
    pub roots: Vec<Arc<TablePlan>>,
    /// The rate limit that replaces the configured one for the reads of `roots`.
    pub max_rows_per_second: Option<NonZeroU64>,
}

pub struct ActiveSweep {
    id: u64,
    /// The output indexes, in ascending order.
    outputs: Vec<usize>,
    stage: SweepStage,
    has_orphan_entries: bool,
}

/// Before a sweep runs, all earlier reads must be committed, because they can still write orphan entries.
/// A checkpoint that lists the sweep must be committed too, which stops dead letters from being replayed during it.
enum SweepStage {
    AwaitingReads,
    AwaitingBatch(u64),
    Running { written_keys: Vec<u64> },
}

impl ActiveSweep {
    pub fn record_write(&mut self, output: usize, hash: u64) {
        if let SweepStage::Running { written_keys } = &mut self.stage
            && self.outputs.binary_search(&output).is_ok()
        {
            written_keys.push(hash);
        }
    }
}

impl Lane {
    /// Returns the next sweep to run, if one is ready. A single scan of the target serves all compatible outputs.
    pub fn poll_sweep_request(&mut self) -> Option<SweepRequest> {
        if self.refresher.active_sweep.is_none() && self.is_unblocked() && self.has_definitions {
            let is_retired = |state: &OutputState| matches!(state.status, OutputStatus::Retired);
            let is_ready = |state: &OutputState| {
                state.job_queue.table_jobs.front().is_some_and(|scheduled| matches!(scheduled.job.task, Task::Sweep | Task::SweepOrphans))
                    && (self.job_filter.matches(&state.id, &Task::Sweep) || !state.supports_snapshot)
                    // Pending cascade events must first look up the entries that the sweep would find.
                    && !(state.is_fk_index() && self.has_cascade_events())
                    && (is_retired(state) || state.confirmed_plan().is_some())
            };
            // An output that can share keys with others is swept alone, because a scan assigns each key to one output.
            // So is an index, which is not in the target.
            let is_swept_alone = |state: &OutputState| {
                is_retired(state)
                    || state.is_fk_index()
                    || state.entry_format().is_some_and(|entry_format| !entry_format.owns_entries())
            };
            let iter_ready_outputs = || {
                let states = self.output_states.iter().enumerate();
                states.filter(|(output, state)| is_ready(state) && !self.are_reads_paused(*output))
            };
            // The oldest sweep runs first. Indexes win a tie, because cascades cause sweeps until they are loaded.
            let get_priority = |(_, state): &(usize, &OutputState)| {
                (state.job_queue.table_jobs[0].job.since_offset, !state.is_fk_index())
            };
            let outputs: Vec<_> = match iter_ready_outputs().min_by_key(get_priority)? {
                (first, state) if is_swept_alone(state) => vec![first],
                _ => {
                    iter_ready_outputs().filter(|(_, state)| !is_swept_alone(state)).map(|(output, _)| output).collect()
                }
            };
            let id = self.refresher.allocate_id();
            for output in &outputs {
                self.output_states[*output].job_queue.table_jobs[0].id = Some(id);
            }
            self.refresher.active_sweep =
                Some(ActiveSweep { id, outputs, stage: SweepStage::AwaitingReads, has_orphan_entries: false });
        }
        let has_earlier_reads = self.refresher.has_reads_before(self.sweep_id()?);
        let sweep = self.refresher.active_sweep.as_mut()?;
        if matches!(sweep.stage, SweepStage::AwaitingReads) && !has_earlier_reads {
            sweep.stage = SweepStage::AwaitingBatch(
                self.last_sealed_batch + u64::from(self.is_dirty || !self.coalescer.is_empty()),
            );
        }
        if !matches!(sweep.stage, SweepStage::AwaitingBatch(batch) if batch <= self.last_committed_batch) {
            return None;
        }
        sweep.stage = SweepStage::Running { written_keys: Vec::new() };
        let keeps_entries_of_rows = |state: &OutputState| {
            state.job_queue.table_jobs.front().is_some_and(|scheduled| scheduled.job.task == Task::SweepOrphans)
        };
        for state in sweep.outputs.iter().map(|output| &self.output_states[*output]) {
            if !keeps_entries_of_rows(state) {
                self.superseded_dead_letters.push((state.id.clone(), DeadLetterKind::Delete));
            }
            // Without snapshot support, a sweep deletes all entries, and replaying a dead letter must not restore one.
            if !state.supports_snapshot {
                self.superseded_dead_letters.push((state.id.clone(), DeadLetterKind::Row));
            }
        }

        let build_sweep_output = |&output: &usize| {
            let state = &self.output_states[output];
            let roots = match state.plan() {
                Some(plan) if state.is_warmed() || keeps_entries_of_rows(state) => plan.roots.clone(),
                _ => Vec::new(),
            };
            let destination = state.record.as_ref()?.destination.clone();
            Some(SweepOutput { output, destination, roots, max_rows_per_second: state.counters.max_rows_per_second })
        };
        // A field removal shares its collection with an active output, so that collection must not be excluded.
        let first_state = &self.output_states[sweep.outputs[0]];
        let is_purge = matches!(first_state.status, OutputStatus::Retired) && !is_field_removal(&first_state.id);
        let store = match &self.output_states[sweep.outputs[0]] {
            state if state.is_fk_index() => SweptStore::LocalIndex(build_index_key_prefix(&state.id)),
            state if state.is_links() => SweptStore::Links,
            _ => SweptStore::Target,
        };
        let records = self.output_states.iter().filter_map(OutputState::target_record);
        let active_records =
            records.filter(|record| is_purge && !record.is_retired && record.destination.format.is_persisted());
        Some(SweepRequest {
            id: sweep.id,
            store,
            outputs: sweep.outputs.iter().filter_map(build_sweep_output).collect(),
            excluded_scopes: active_records.map(|record| record.destination.scope.clone()).collect(),
            position: self.position.clone(),
        })
    }

    /// Handles the truncation of `table` in a source without snapshot support, where a sweep deletes all entries.
    pub(super) fn handle_truncate(&mut self, table: &TableName) {
        let since_offset = self.position.offset;
        let roots = self.dispatch_table.get(table).into_iter().flat_map(|routes| &routes.roots);
        let outputs: Vec<_> = roots.map(|root| root.output).collect();
        for output in outputs {
            let state = &mut self.output_states[output];
            if state.plan().is_some_and(|plan| plan.roots.len() == 1 && plan.destination.format.owns_entries()) {
                state.job_queue.enqueue_job(Job { since_offset, task: Task::Sweep });
            } else if !state.report_if_unrecoverable("one of its shards was truncated") {
                self.schedule_refresh(output, &format!("{table} was truncated"), None, since_offset);
            }
        }
    }

    /// Returns the id of the current sweep. A sweep with any other id has been abandoned.
    pub fn sweep_id(&self) -> Option<u64> {
        self.refresher.active_sweep.as_ref().map(|sweep| sweep.id)
    }

    /// Returns the key hashes of the entries written or deleted since the last call. The sweep must skip them.
    pub fn take_sweep_written_keys(&mut self) -> Vec<u64> {
        match self.refresher.active_sweep.as_mut().map(|sweep| &mut sweep.stage) {
            Some(SweepStage::Running { written_keys }) => std::mem::take(written_keys),
            _ => Vec::new(),
        }
    }

    pub fn can_accept_orphan_entries(&self) -> bool {
        let is_busy_index =
            |state: &OutputState| state.is_fk_index() && state.job_queue.row_jobs.len() >= MAX_PENDING_INDEX_CHECKS;
        let mut swept_outputs = self.refresher.active_sweep.iter().flat_map(|sweep| &sweep.outputs);
        self.has_capacity() && !swept_outputs.any(|output| is_busy_index(&self.output_states[*output]))
    }

    /// Handles an orphan entry that the current sweep has found.
    pub fn handle_orphan_entry(&mut self, output: usize, key: &[u8]) {
        if let Some(sweep) = &mut self.refresher.active_sweep {
            sweep.has_orphan_entries = true;
        }
        if self.output_states[output].is_fk_index() {
            self.handle_orphan_index_entry(output, key);
        } else {
            self.delete_orphan_entry(output, key);
        }
    }

    pub(super) fn delete_orphan_entry(&mut self, output: usize, key: &[u8]) {
        let key = self.coalescer.copy_key(output, key);
        self.coalescer.set_entry(key, SlotContent::Delete, WriteCause::Refresh, false);
    }

    pub fn abandon_sweep(&mut self) {
        self.refresher.active_sweep = None;
    }

    pub fn complete_sweep(&mut self) {
        let Some(ActiveSweep { id, outputs, has_orphan_entries, .. }) = self.refresher.active_sweep.take() else {
            return;
        };
        for output in outputs {
            let state = &mut self.output_states[output];
            state.job_queue.finish_job(id);
            if is_field_removal(&state.id) && has_orphan_entries {
                // The target may reject the writes, so a second sweep verifies them. If that finds documents too, the
                // record and its dead letters remain until a restart or a replay sweeps again.
                state.is_verifying_removal = !state.is_verifying_removal;
                state.enqueue_tasks(state.is_verifying_removal.then_some(Task::Sweep), Offset::default());
            } else if matches!(state.status, OutputStatus::Retired)
                && let Some(purged_record) = state.record.take()
            {
                self.records_changed = true;
                let scope = &purged_record.destination.scope;
                if self
                    .output_states
                    .iter()
                    .flat_map(|state| &state.record)
                    .all(|other| other.destination.scope != *scope)
                {
                    self.owned_scopes.retain(|owned_scope| owned_scope != scope);
                }
            }
        }
        self.is_dirty = true;
    }
}
