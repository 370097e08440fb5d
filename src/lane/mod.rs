//! The replication logic for one target, implemented as a state machine that performs no I/O and reads no clock.
//!
//! Its inputs are log segments and chunks of rows. Its outputs are read requests, and batches with their checkpoints.

mod audit;
mod cascade_fallback;
mod cascades;
mod changes;
mod coalescer;
mod delayed_deletes;
mod dispatch_table;
mod indexes;
mod job_queue;
mod link_migration;
mod merged_fields;
mod output_state;
mod planning;
mod read_failures;
mod refresh;
mod repairs;
mod schema_impact;
mod sealing;
mod session_columns;
#[cfg(test)]
mod simulation;
mod sweep;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

pub use self::{
    audit::{AuditWindow, Repair},
    merged_fields::build_field_conflict_error,
    planning::{OwnershipCheck, build_external_entry_error},
    read_failures::MAX_READ_RETRY_DELAY,
    refresh::ReadRequest,
    sealing::{DeadLetterKind, MAX_BATCHES_IN_FLIGHT, SealedBatch},
    sweep::{SweepRequest, SweptStore},
};
use self::{
    cascades::ActiveLookup,
    coalescer::Coalescer,
    delayed_deletes::DelayedDeletes,
    dispatch_table::DispatchTable,
    output_state::{OutputDefinition, OutputState, OutputStatus},
    refresh::Refresher,
};
use crate::{
    mapping::Output,
    model::{
        AuditRecords, Change, Checkpoint, Destination, IndexManifest, Job, JobFilter, LINKS_ID_PREFIX, Offset,
        OutputRecord, Position, Progress, RejectedWritePolicy, RowChanges, Scope, TableDefinitions, Task, Watermark,
        collation::CollationRegistry, is_field_removal,
    },
};

pub struct LaneConfig {
    pub outputs: Vec<Arc<Output>>,
    pub checkpoint: Checkpoint,
    /// Scopes, in addition to those in `checkpoint`, that are known to contain only entries managed by this lane.
    pub claimed_scopes: Vec<Scope>,
    /// Scopes that are known to contain no entries.
    pub empty_scopes: Vec<Scope>,
    pub max_batch_entries: usize,
    /// Whether up to two full batches, instead of one, may be sealed while another is being committed.
    pub is_pipelined: bool,
    pub rejected_write_policy: RejectedWritePolicy,
    pub job_filter: JobFilter,
    /// The base of the revisions that this run gives to the local index, which must be random. The index must be
    /// complete for the manifest in `checkpoint`. If it is `None`, the lane uses no index, and a cascade requires a scan.
    pub first_index_revision: Option<u64>,
    /// Whether the source's rows can be read. If not, a change that is not applied is lost permanently.
    pub supports_snapshot: bool,
    /// The source's collation tables. The caller loads those that a new plan requests before it gives the lane rows.
    pub collations: CollationRegistry,
}

pub struct Lane {
    output_states: Vec<OutputState>,
    dispatch_table: Arc<DispatchTable>,
    destinations: Arc<[Option<Arc<Destination>>]>,
    output_ids: Arc<[String]>,
    table_definitions: Arc<TableDefinitions>,
    position: Position,
    database: Option<String>,
    owned_scopes: Vec<Scope>,
    empty_scopes: Vec<Scope>,
    unfenced_writers: Vec<String>,
    job_filter: JobFilter,
    first_index_revision: Option<u64>,
    index_manifest: Option<IndexManifest>,
    collations: CollationRegistry,
    lookup: Option<ActiveLookup>,
    has_definitions: bool,
    coalescer: Coalescer,
    is_pipelined: bool,
    rejected_write_policy: RejectedWritePolicy,
    refresher: Refresher,
    delayed_deletes: DelayedDeletes,
    superseded_dead_letters: Vec<(String, DeadLetterKind)>,
    records: Arc<BTreeMap<String, OutputRecord>>,
    records_changed: bool,
    audit_records: Arc<AuditRecords>,
    /// Whether any state other than the position has changed since the last batch was sealed.
    is_dirty: bool,
    sealed_position: Position,
    /// The sequence number of the last sealed batch. Batches are numbered from 1.
    last_sealed_batch: u64,
    last_committed_batch: u64,
    /// No input is accepted until this batch is committed, because later writes depend on its records or jobs.
    barrier_batch: u64,
}

impl Lane {
    pub fn new(
        LaneConfig {
            outputs,
            checkpoint,
            claimed_scopes,
            empty_scopes,
            max_batch_entries,
            is_pipelined,
            rejected_write_policy,
            job_filter,
            first_index_revision,
            collations,
            supports_snapshot,
        }: LaneConfig,
    ) -> Self {
        let Checkpoint { progress, outputs: records, tables, counters, audit_records } = checkpoint;
        let Progress { position, database, mut pending_jobs, index_manifest, unfenced_writers, .. } = progress;
        let mut unmapped_records = (*records).clone();
        let mut output_states: Vec<_> = outputs
            .into_iter()
            .map(|output| {
                OutputState::new(
                    output.id.clone(),
                    Some(OutputDefinition::Mapped(output.clone())),
                    unmapped_records.remove(&output.id),
                )
            })
            .collect();
        let owns_entries = |(_, record): &(String, OutputRecord)| record.destination.format.owns_entries();
        for (id, record) in unmapped_records.into_iter().filter(owns_entries) {
            // Links are retired once the outputs are planned, together with the repairs that this requires.
            let should_retire = !record.is_retired && !id.starts_with(LINKS_ID_PREFIX);
            if should_retire {
                pending_jobs.remove(&id);
            }
            output_states.push(OutputState::new(
                id,
                None,
                Some(OutputRecord { is_retired: record.is_retired || should_retire, ..record }),
            ));
        }
        link_migration::replace_link_jobs(&records, &mut pending_jobs);
        output_states.extend(indexes::restore_index_states(index_manifest.as_ref(), &mut pending_jobs));

        let mut delayed_deletes = DelayedDeletes::default();
        for (index, state) in output_states.iter_mut().enumerate() {
            state.supports_snapshot = supports_snapshot || state.definition.is_none();
            state.counters = counters.get(&state.id).copied().unwrap_or_default();
            // A record that was restored from the state directory has no jobs.
            if is_field_removal(&state.id) {
                state.enqueue_tasks([Task::Sweep], Offset::default());
            }
            for Job { since_offset, task } in pending_jobs.remove(&state.id).unwrap_or_default() {
                match (task, state.entry_format()) {
                    (Task::DelayedDelete { keys }, Some(format)) if format.invalidates() => {
                        let delay = format.second_delete_delay().unwrap_or_default();
                        for key in keys.iter().filter_map(|key| hex::decode(key).ok()) {
                            delayed_deletes.schedule_delete(index, &key, 1, delay);
                        }
                    }
                    (Task::DelayedDelete { .. }, _) => {}
                    (task, _) if task.is_full_load() && state.is_query() => state.enqueue_full_refresh(since_offset),
                    (task, _) => {
                        state.job_queue.enqueue_job(Job { since_offset: since_offset.min(position.offset), task })
                    }
                }
            }
        }
        let scopes = records.values().filter(|record| record.destination.format.owns_entries());
        let mut lane = Self {
            output_states,
            dispatch_table: Arc::default(),
            destinations: Arc::default(),
            output_ids: Arc::default(),
            table_definitions: tables,
            sealed_position: position.clone(),
            position,
            database,
            owned_scopes: scopes.map(|record| record.destination.scope.clone()).chain(claimed_scopes).collect(),
            empty_scopes,
            unfenced_writers,
            job_filter,
            first_index_revision,
            index_manifest,
            collations,
            lookup: None,
            has_definitions: false,
            coalescer: Coalescer::new(max_batch_entries),
            rejected_write_policy,
            is_pipelined,
            refresher: Refresher::default(),
            delayed_deletes,
            superseded_dead_letters: Vec::new(),
            records,
            records_changed: true,
            audit_records,
            is_dirty: true,
            last_sealed_batch: 0,
            last_committed_batch: 0,
            barrier_batch: 0,
        };
        lane.rebuild_dispatch_table();
        lane
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    fn is_unblocked(&self) -> bool {
        !self.records_changed && self.last_committed_batch >= self.barrier_batch
    }

    pub fn has_capacity(&self) -> bool {
        self.is_unblocked() && !self.coalescer.is_full()
    }

    pub fn can_accept_segment(&self) -> bool {
        self.has_capacity()
            && !self.refresher.is_overflowing()
            && !self.output_states.iter().any(OutputState::would_lose_changes)
    }

    /// Applies one change of a segment. After the segment's last change, the next call must be `advance_position`.
    pub fn apply_change(&mut self, change: Change) {
        match change {
            Change::Rows(rows) => self.dispatch_row_changes(&rows, &rows),
            Change::Unconfirmed(rows) => {
                self.dispatch_row_changes(&rows, &RowChanges { requires_reread: true, ..rows.clone() })
            }
            Change::Stale(table) => {
                for route in self.dispatch_table.get(&table).into_iter().flat_map(|routes| &routes.roots) {
                    self.output_states[route.output].report_if_unrecoverable("the producer reported missing changes");
                }
                self.refresh_dependents(&table, self.position.offset);
            }
            Change::Truncated(table) => self.handle_truncate(&table),
            Change::SchemaChange(changes) => self.apply_schema_changes(&changes),
            Change::LogDiscontinuity { data_loss_reason } => {
                self.refresher.abandon_all(&mut self.output_states);
                self.position.offset = Offset::default();
                self.sealed_position.offset = Offset::default();
                if let Some(reason) = &data_loss_reason {
                    tracing::warn!("cannot resume from the checkpoint's position: {reason}; reloading all outputs");
                }
                for state in &mut self.output_states {
                    state.job_queue.reset_job_offsets();
                    state.unconfirmed_since = state.unconfirmed_since.map(|_| Offset::default());
                    if data_loss_reason.is_some()
                        && let Some(record) = &mut state.record
                        && !record.is_retired
                    {
                        // The schema change that follows replans the output, and this fingerprint forces a reload.
                        record.fingerprint = OutputRecord::INVALID_FINGERPRINT;
                        if state.definition.is_some() {
                            state.status = OutputStatus::Unplanned;
                            state.unconfirmed_since = Some(Offset::default());
                        }
                        self.records_changed = true;
                    }
                }
            }
        }
        self.is_dirty = true;
    }

    /// Ends the current segment at `end_position`.
    pub fn advance_position(&mut self, end_position: Position) {
        self.position = end_position;
        self.coalescer.end_segment();
        // Changes may write to these scopes from now on, so they can no longer be assumed to be empty.
        self.empty_scopes.clear();
    }

    /// Returns whether the initial table definitions have arrived. Requests must not be submitted before that.
    pub fn is_planned(&self) -> bool {
        self.has_definitions
    }

    /// Returns the time at which the next delayed delete is due.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.delayed_deletes.next_deadline()
    }

    /// Returns whether no work remains up to `watermark`, assuming that all accepted input gets committed.
    pub fn is_caught_up(&self, watermark: &Watermark) -> bool {
        self.position.has_reached(watermark)
            && (self.delayed_deletes.is_empty() || self.job_filter != JobFilter::All)
            && self.build_checkpoint().progress.is_caught_up(watermark, &self.job_filter)
    }

    /// Adds the delayed deletes that are due at `now` to the current batch, while it has capacity.
    pub fn process_due_deletes(&mut self, now: Instant) {
        while self.has_capacity()
            && let Some((output, keys)) = self.delayed_deletes.pop_due_group(now)
        {
            match keys {
                Some(keys) => {
                    for key in &keys {
                        self.delete_orphan_entry(output, key);
                    }
                }
                None => self.output_states[output].enqueue_tasks([Task::Sweep], self.position.offset),
            }
            self.is_dirty = true;
        }
    }

    /// Returns whether no pending job can run now.
    pub fn is_idle(&self) -> bool {
        let has_pending_jobs =
            |state: &OutputState| !state.job_queue.table_jobs.is_empty() || state.job_queue.has_pending_row_reads();
        !self.output_states.iter().any(|state| state.confirmed_plan().is_some() && has_pending_jobs(state))
    }
}
