//! Manages the internal outputs that write to the local index.
//!
//! An index is planned, loaded, swept and retired like any other output. It differs in where it is stored: its writes
//! leave the lane as an `IndexBatch`, and its record as part of the checkpoint's `IndexManifest`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Lane,
    cascade_fallback::ChildChange,
    output_state::{OutputDefinition, OutputState, OutputStatus},
};
use crate::model::{
    Batch, INDEX_ID_PREFIX, IndexBatch, IndexManifest, Job, Offset, OutputRecord, Row, SchemaChange, TableName, Task,
    build_index_destination,
};

/// The mapping name under which indexes are logged.
pub const INDEX_MAPPING_NAME: &str = "(cascades)";

/// Returns the state of each index in `manifest` or in `pending_jobs`. An index that `manifest` lacks was lost, so its
/// jobs are dropped, and its cascade events are marked as discarded.
pub fn restore_index_states(
    manifest: Option<&IndexManifest>,
    pending_jobs: &mut BTreeMap<String, Vec<Job>>,
) -> Vec<OutputState> {
    let fingerprints = manifest.map(|manifest| manifest.fingerprints.clone()).unwrap_or_default();
    let pending_ids = pending_jobs.keys().filter(|id| id.starts_with(INDEX_ID_PREFIX));
    let ids: BTreeSet<_> = fingerprints.keys().chain(pending_ids).cloned().collect();
    let mut states = Vec::new();
    for id in ids {
        let build_record =
            |fingerprint: &u64| OutputRecord::new(INDEX_MAPPING_NAME, 0, *fingerprint, build_index_destination(&id));
        let record = fingerprints.get(&id).map(build_record);
        let mut state = OutputState::new(id, None, record);
        if state.record.is_none() {
            let jobs = pending_jobs.remove(&state.id).unwrap_or_default();
            let cascade_jobs = jobs.iter().filter(|job| matches!(job.task, Task::Cascade { .. }));
            state.job_queue.cascade_queue.discarded_since = cascade_jobs.map(|job| job.since_offset).min();
        }
        states.push(state);
    }
    states
}

impl Lane {
    /// Creates or replans the foreign-key indexes that the outputs require, and retires the others.
    pub(super) fn update_fk_indexes(&mut self, changes: &[SchemaChange]) {
        self.rebuild_dispatch_table();
        let required_indexes = self.dispatch_table.cascades().filter_map(|route| route.fk_index.clone());
        let mut required_indexes: BTreeMap<_, _> =
            required_indexes.map(|fk_index| (fk_index.id.clone(), fk_index)).collect();
        for id in required_indexes.keys() {
            if self.output_states.iter().all(|state| state.id != *id) {
                self.output_states.push(OutputState::new(id.clone(), None, None));
            }
        }
        let has_pending_events =
            self.output_states.iter().any(|state| state.job_queue.cascade_queue.earliest_offset().is_some());
        let mut has_retired_index = false;
        for output in 0..self.output_states.len() {
            let state = &mut self.output_states[output];
            if let Some(fk_index) = required_indexes.remove(&state.id) {
                if state.definition.replace(OutputDefinition::ForeignKeyIndex(fk_index.clone())).is_none() {
                    state.status = OutputStatus::Unplanned;
                }
                self.plan_output(output, changes, || Ok(fk_index.build_plan()));
            } else if state.is_fk_index() {
                has_retired_index |= self.retire_index(output);
            }
        }
        self.rebuild_dispatch_table();
        self.retire_links();
        self.repair_discarded_events();
        if has_retired_index && has_pending_events {
            // The foreign key may no longer exist, so it is unknown which outputs the events could have reached.
            for output in 0..self.output_states.len() {
                self.schedule_refresh(
                    output,
                    "pending cascade events can no longer be resolved",
                    None,
                    Offset::default(),
                );
            }
        }
    }

    /// Returns the live indexes whose child table is `table`.
    pub(super) fn list_table_indexes(&self, table: &TableName) -> Vec<usize> {
        let roots = self.dispatch_table.get(table).into_iter().flat_map(|routes| &routes.roots);
        roots.filter(|root| root.is_fk_index).map(|root| root.output).collect()
    }

    /// Returns the live indexes of the tables that `output` reads, and of the tables whose changes cascade to those.
    pub(super) fn list_required_indexes(&self, output: usize) -> Vec<usize> {
        let patterns = self.output_states[output].output().map(|output| output.list_tables()).unwrap_or_default();
        let child_tables = self.dispatch_table.cascades().map(|route| &route.child.name);
        let mut pending_tables: Vec<_> =
            child_tables.filter(|table| patterns.iter().any(|pattern| pattern.matches(table))).collect();
        let mut tables = BTreeSet::new();
        while let Some(table) = pending_tables.pop() {
            if tables.insert(table) {
                let routes = self.dispatch_table.cascades().filter(|route| route.child.name == *table);
                pending_tables.extend(routes.map(|route| &route.cascade.parent));
            }
        }
        tables.into_iter().flat_map(|table| self.list_table_indexes(table)).collect()
    }

    /// Schedules the removal of the index at `output`. Returns false if it was already retired.
    fn retire_index(&mut self, output: usize) -> bool {
        let state = &mut self.output_states[output];
        let has_events = state.job_queue.cascade_queue.earliest_offset().is_some();
        if !has_events && state.record.as_ref().is_none_or(|record| record.is_retired) {
            return false;
        }
        self.refresher.abandon_all(&mut self.output_states);
        let state = &mut self.output_states[output];
        let record = state.record.take().map(|record| OutputRecord { is_retired: true, ..record });
        *state = OutputState::new(state.id.clone(), None, record);
        if state.record.is_some() {
            state.enqueue_tasks([Task::Sweep], self.position.offset);
        }
        self.records_changed = true;
        true
    }

    /// Repairs the outputs that discarded cascade events could have reached.
    fn repair_discarded_events(&mut self) {
        let dispatch_table = self.dispatch_table.clone();
        for output in 0..self.output_states.len() {
            let state = &mut self.output_states[output];
            let Some(since_offset) = state.job_queue.cascade_queue.discarded_since.take() else { continue };
            let id = state.id.clone();
            for route in dispatch_table.cascades() {
                if route.fk_index.as_ref().is_some_and(|fk_index| fk_index.id == id) {
                    let changes = [ChildChange::from_parent_delete(route), ChildChange::from_parent_update(route)];
                    for change in changes.into_iter().flatten() {
                        self.repair_after_cascade(route, change, since_offset);
                    }
                }
            }
        }
    }

    /// Stops relying on each index for which a row could not be rendered. It is rebuilt when it is next planned.
    pub(super) fn invalidate_incomplete_indexes(&mut self) {
        let rejected_writes = self.coalescer.take_rejected_writes(|output| self.output_states[output].is_fk_index());
        if rejected_writes.is_empty() {
            return;
        }
        for rejected_write in rejected_writes {
            let state = &mut self.output_states[rejected_write.output];
            if let Some(record) = state.record.as_mut().filter(|record| !record.has_missed_changes()) {
                tracing::warn!(output = state.id, "a row cannot be indexed, so each cascade now requires a table scan");
                record.fingerprint = OutputRecord::INVALID_FINGERPRINT;
                self.records_changed = true;
            }
        }
        for state in &mut self.output_states {
            state.job_queue.cascade_queue.discard_events();
        }
        self.repair_discarded_events();
    }

    /// Moves the index writes out of `batch`, and updates the manifest. Returns `None` if no index has changed.
    pub(super) fn seal_index_batch(&mut self, batch: &mut Batch) -> Option<IndexBatch> {
        let mut fingerprints = self.index_manifest.as_ref().map(|manifest| manifest.fingerprints.clone());
        if self.records_changed {
            fingerprints = self.collect_index_fingerprints();
        }
        if fingerprints.is_none() && self.index_manifest.is_none() {
            return None;
        }
        let mut index_batch = IndexBatch::default();
        for write in batch.writes.extract_if(.., |write| self.output_states[write.output].is_fk_index()) {
            let keys = if write.value.is_some() { &mut index_batch.additions } else { &mut index_batch.removals };
            keys.push(batch.keys[write.key].to_vec());
        }
        let has_writes = !index_batch.additions.is_empty() || !index_batch.removals.is_empty();
        if !has_writes && fingerprints.as_ref() == self.index_manifest.as_ref().map(|manifest| &manifest.fingerprints) {
            return None;
        }
        let revision = self.first_index_revision.unwrap_or_default().wrapping_add(self.last_sealed_batch);
        self.index_manifest = fingerprints.map(|fingerprints| IndexManifest { revision, fingerprints });
        Some(IndexBatch { revision, ..index_batch })
    }

    /// Returns `None` if there is no index.
    fn collect_index_fingerprints(&self) -> Option<Arc<BTreeMap<String, u64>>> {
        let mut fingerprints = BTreeMap::new();
        for state in self.output_states.iter().filter(|state| state.is_fk_index()) {
            let Some(record) = &state.record else { continue };
            let fingerprint =
                if record.has_missed_changes() { OutputRecord::INVALID_FINGERPRINT } else { record.fingerprint };
            fingerprints.insert(state.id.clone(), fingerprint);
        }
        (!fingerprints.is_empty()).then(|| Arc::new(fingerprints))
    }

    /// Handles the entry `key` of the index at `output`, for which a sweep has found no row.
    ///
    /// The entry may stand in for a row that a cascade has changed, or a pending lookup may need it. Unless a load
    /// follows, it is therefore checked like an entry that a lookup has found.
    pub(super) fn handle_orphan_index_entry(&mut self, output: usize, key: &[u8]) {
        let state = &self.output_states[output];
        let is_replaced_by_load = state.job_queue.has_pending_load() && !self.has_cascade_events();
        if !is_replaced_by_load
            && let Some(OutputDefinition::ForeignKeyIndex(fk_index)) = &state.definition
            && let Some((_, row)) = fk_index.decode_key(key)
            && let Some(root) = state.find_root_plan(&fk_index.table.name).cloned()
            && let Some(sweep) = state.job_queue.table_jobs.front()
        {
            let since_offset = sweep.job.since_offset;
            let rows = vec![row];
            self.output_states[output].enqueue_entry_checks(&root, [Row::new(&rows, 0)], since_offset);
            self.is_dirty = true;
        } else {
            self.delete_orphan_entry(output, key);
        }
    }
}
