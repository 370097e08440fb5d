//! Replicates foreign-key cascades, with work proportional to the number of affected rows.
//!
//! The log contains only the parent's change, and by the time it is read the source no longer has the old child rows.
//! The local index therefore holds a *foreign-key index* from each parent to its children (`mapping::ForeignKeyIndex`),
//! which is maintained like any other output. When a parent changes, its index entries are looked up and each child
//! is checked against the source. Index entries are hints: a stale one costs an extra read, and only a missing one can
//! cause an incorrect result. Three rules prevent that:
//!
//! - While index entries are still pending, or if there is no index, `cascade_fallback` repairs the child's outputs.
//! - An index entry is removed only after the checkpoint of the same batch is committed. That checkpoint contains the
//!   jobs derived from the entry, and any index entry that replaces it is stored by then.
//! - If a pending lookup could have found an index entry that is being deleted, that entry's row is checked again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Lane,
    cascade_fallback::ChildChange,
    changes::may_have_changed,
    coalescer::SlotContent,
    dispatch_table::{CascadeRoute, TableRoutes},
    output_state::{OutputDefinition, OutputState},
};
use crate::{
    codec::datum,
    mapping::{ForeignKeyIndex, pack_columns},
    model::{
        CascadeAction, CascadeEvent, ChangeKind, Offset, OutputRecord, Row, RowChanges, Selector, TableName, Task,
        Unavailable, Value,
    },
};

/// InnoDB's limit on cascade depth. It also prevents infinite recursion on rows that reference each other.
const MAX_CASCADE_DEPTH: u8 = 15;
/// The next page of a lookup is not accepted while any running output has this many pending row jobs.
const MAX_PENDING_ROW_JOBS: usize = 16;

pub struct LookupRequest {
    /// The lookup must return all keys of the local index that start with one of these.
    pub prefixes: Vec<Vec<u8>>,
}

/// The lookup in progress, which resolves the output's `CascadeQueue::in_flight` events. At most one runs at a time.
pub struct ActiveLookup {
    output: usize,
    /// The batch that must be committed first, as it has index entries that the lookup must see. `None` once issued.
    required_batch: Option<u64>,
}

impl Lane {
    /// Propagates the changed parent `rows` to their child tables. `depth` is greater than zero for changes that were
    /// inferred from another cascade, and that may therefore not have happened.
    pub(super) fn propagate_cascades(
        &mut self,
        routes: &TableRoutes,
        rows: &RowChanges,
        depth: u8,
        since_offset: Offset,
    ) {
        if rows.kind == ChangeKind::Insert || depth >= MAX_CASCADE_DEPTH {
            return;
        }
        let has_complete_index = |route: &CascadeRoute| depth > 0 || !self.has_incomplete_index(&route.child.name);
        // Evaluate this for all routes first, because propagating a cascade adds pending jobs to the indexes.
        let index_completeness: Vec<_> = routes.cascades.iter().map(has_complete_index).collect();
        for (route, is_index_complete) in routes.cascades.iter().zip(index_completeness) {
            let index_output = route.fk_index.as_ref().and_then(|fk_index| self.find_live_output(&fk_index.id));
            let mut unresolved_changes = BTreeSet::new();
            for (old, new) in rows.image_pairs() {
                let Some(old) = old else { continue };
                let Some(action) = resolve_cascade_action(route, rows, old, new) else { continue };
                let updated_parent = if action == CascadeAction::Cascade { new } else { None };
                let change = match (updated_parent, action) {
                    (Some(new), _) => self.mark_children_dirty(route, new, since_offset),
                    (None, CascadeAction::Cascade) => ChildChange::Deleted,
                    (None, CascadeAction::SetNull) => ChildChange::SetNull,
                };
                // A lookup that no output requires still removes the index entries under the parent's old key.
                let requires_lookup = change != ChildChange::ReassignedAndMarked || route.update_requires_index;
                let is_resolved = match index_output {
                    None => !requires_lookup,
                    Some(_) if change == ChildChange::Reassigned || requires_lookup && !is_index_complete => false,
                    Some(output) => match build_cascade_event(route, old, updated_parent, change, depth) {
                        Ok(Some(event)) => {
                            self.output_states[output].job_queue.cascade_queue.push_event(event, since_offset)
                        }
                        Ok(None) => true,
                        Err(_) => false,
                    },
                };
                if !is_resolved {
                    unresolved_changes.insert(change);
                }
            }
            for change in unresolved_changes {
                self.repair_after_cascade(route, change, since_offset);
            }
        }
    }

    fn find_live_output(&self, id: &str) -> Option<usize> {
        self.output_states.iter().position(|state| state.id == id && state.plan().is_some())
    }

    /// Returns whether an index of `table`, or of a table that its cascades can reach, may lack entries.
    fn has_incomplete_index(&self, table: &TableName) -> bool {
        let tables = self
            .dispatch_table
            .collect_cascade_tables(table)
            .into_iter()
            .filter_map(|table| self.dispatch_table.get(table));
        let mut index_routes = tables.flat_map(|routes| &routes.roots).filter(|root| root.is_fk_index);
        index_routes.any(|root| {
            let state = &self.output_states[root.output];
            state.confirmed_plan().is_none()
                || state.job_queue.has_pending_writes()
                || state.record.as_ref().is_none_or(OutputRecord::has_missed_changes)
        })
    }

    /// Marks the entries that depend on the child rows now referencing `parent` as dirty.
    /// Returns what is known about those rows afterwards.
    fn mark_children_dirty(&mut self, route: &CascadeRoute, parent: Row<'_>, since_offset: Offset) -> ChildChange {
        let routes = self.dispatch_table.clone();
        let (Ok(value), Some(child_routes)) =
            (datum::extract_key(parent, &route.referenced_columns), routes.get(&route.child.name))
        else {
            return ChildChange::Reassigned;
        };
        let Some(value) = value else { return ChildChange::SetNull };
        let columns: Vec<_> =
            route.cascade.columns.iter().map(|column| route.child.columns[*column].name.clone()).collect();
        let roots = child_routes
            .roots
            .iter()
            .filter(|root| root.owns_entries)
            .map(|root| (root.output, &root.key_selector, None));
        let joins = child_routes.joins.iter().map(|join| (join.output, &join.selector, Some(join.parent.1)));
        for (output, base_selector, join_index) in roots.chain(joins) {
            let path = base_selector.path.iter().copied().chain(join_index).collect();
            self.output_states[output].mark_key_dirty(
                &Selector { table: base_selector.table.clone(), path, columns: columns.clone(), join: None },
                value.clone(),
                since_offset,
            );
        }
        ChildChange::ReassignedAndMarked
    }

    /// Returns the next foreign-key index lookup to run, once the index entries that it must see are committed.
    pub fn poll_lookup_request(&mut self) -> Option<LookupRequest> {
        if self.lookup.is_none() {
            let is_ready =
                |state: &OutputState| !state.job_queue.cascade_queue.is_empty() && state.confirmed_plan().is_some();
            let get_earliest_offset =
                |(_, state): &(usize, &OutputState)| state.job_queue.cascade_queue.earliest_offset();
            let ready_outputs = self.output_states.iter().enumerate().filter(|(_, state)| is_ready(state));
            let (output, _) = ready_outputs.min_by_key(get_earliest_offset)?;
            self.output_states[output].job_queue.cascade_queue.begin_lookup();
            self.lookup = Some(ActiveLookup {
                output,
                required_batch: Some(self.last_sealed_batch + u64::from(!self.coalescer.is_empty())),
            });
        }
        let lookup = self.lookup.as_mut()?;
        lookup.required_batch.take_if(|batch| *batch <= self.last_committed_batch)?;
        let state = &self.output_states[lookup.output];
        let Some(OutputDefinition::ForeignKeyIndex(fk_index)) = &state.definition else {
            self.lookup = None;
            return None;
        };
        let events_by_bucket =
            state.job_queue.cascade_queue.in_flight.chunk_by(|left, right| left.bucket == right.bucket);
        let prefixes = events_by_bucket.map(|events| fk_index.build_bucket_prefix(events[0].bucket)).collect();
        Some(LookupRequest { prefixes })
    }

    pub fn can_accept_lookup_page(&self) -> bool {
        let is_busy = |(output, state): (usize, &OutputState)| {
            state.job_queue.row_jobs.len() >= MAX_PENDING_ROW_JOBS && !self.is_stopped_by_read_failure(output)
        };
        self.has_capacity() && !self.output_states.iter().enumerate().any(is_busy)
    }

    /// Ends the current lookup, after its last page.
    pub fn finish_lookup(&mut self) {
        if let Some(ActiveLookup { output, .. }) = self.lookup.take() {
            self.output_states[output].job_queue.cascade_queue.finish_lookup();
            self.is_dirty = true;
        }
    }

    /// Processes one page of index entry `keys` that the current lookup returned.
    pub fn apply_lookup_page<'a>(&mut self, keys: impl IntoIterator<Item = &'a [u8]>) {
        let Some(ActiveLookup { output, .. }) = self.lookup else { return };
        let Some(OutputDefinition::ForeignKeyIndex(fk_index)) = self.output_states[output].definition.clone() else {
            return;
        };
        let cascade_queue = &self.output_states[output].job_queue.cascade_queue;
        let since_offset = cascade_queue.earliest_offset().unwrap_or_default();
        let mut images_by_effect = BTreeMap::<_, Vec<_>>::new();
        for (bucket, old) in keys.into_iter().filter_map(|key| fk_index.decode_key(key)) {
            for CascadeEvent { is_deleted, values, depth, .. } in cascade_queue.find_in_flight_events(bucket) {
                let mut images = vec![old.clone()];
                let mut effect = CascadeEffect::DeletedOrReassigned;
                if !is_deleted {
                    let mut new = old.clone();
                    fk_index.update_foreign_key(&mut new, values);
                    if fk_index.has_null_foreign_key(&new) {
                        effect = CascadeEffect::SetNull;
                    }
                    images.push(new);
                }
                images_by_effect.entry((*is_deleted, effect, *depth)).or_default().extend(images);
            }
        }
        for ((is_deleted, effect, depth), images) in images_by_effect {
            let kind = if is_deleted { ChangeKind::Delete } else { ChangeKind::Update };
            self.check_children(&build_child_changes(&fk_index, kind, images), effect, depth, since_offset);
            self.is_dirty = true;
        }
    }

    pub(super) fn has_cascade_events(&self) -> bool {
        self.output_states.iter().any(|state| !state.job_queue.cascade_queue.is_empty())
    }

    /// Deletes the index entries `keys`, which no row produces any more.
    pub(super) fn delete_index_entries(&mut self, output: usize, keys: Vec<Vec<u8>>, since_offset: Offset) {
        if keys.is_empty() {
            return;
        }
        if self.has_pending_lookup(output)
            && let Some(OutputDefinition::ForeignKeyIndex(fk_index)) = self.output_states[output].definition.clone()
        {
            let images: Vec<_> = keys.iter().filter_map(|key| Some(fk_index.decode_key(key)?.1)).collect();
            self.check_children(
                &build_child_changes(&fk_index, ChangeKind::Delete, images),
                CascadeEffect::Unknown,
                0,
                since_offset,
            );
        }
        for key in &keys {
            self.delete_orphan_entry(output, key);
        }
    }

    /// Returns whether `output` is a foreign-key index that a pending cascade event could reach.
    pub(super) fn has_pending_lookup(&self, output: usize) -> bool {
        let get_indexed_table = |state: &'_ OutputState| match &state.definition {
            Some(OutputDefinition::ForeignKeyIndex(fk_index)) => Some(fk_index.table.name.clone()),
            _ => None,
        };
        let Some(indexed_table) = get_indexed_table(&self.output_states[output]) else { return false };
        let mut pending_tables = self
            .output_states
            .iter()
            .filter(|state| !state.job_queue.cascade_queue.is_empty())
            .filter_map(get_indexed_table);
        pending_tables.any(|ancestor| self.dispatch_table.collect_cascade_tables(&ancestor).contains(&&indexed_table))
    }

    fn check_children(&mut self, rows: &RowChanges, effect: CascadeEffect, depth: u8, since_offset: Offset) {
        let routes = self.dispatch_table.clone();
        let Some(routes) = routes.get(&rows.table.name) else { return };
        for route in routes.roots.iter().filter(|route| !(route.is_fk_index && effect == CascadeEffect::Unknown)) {
            let state = &mut self.output_states[route.output];
            state.counters.changes_in += if effect == CascadeEffect::Unknown { 0 } else { rows.row_count() as u64 };
            if state.sends_messages() {
                self.emit_gap(route.output, "a foreign key has cascaded");
            } else if route.owns_entries {
                state.enqueue_entry_checks(&route.plan, rows.image_pairs().filter_map(|(old, _)| old), since_offset);
                if effect != CascadeEffect::DeletedOrReassigned && !route.is_fk_index {
                    for old in rows.image_pairs().filter_map(|(old, _)| old) {
                        state.mark_row_dirty(&route.plan, &route.key_selector, old, since_offset);
                    }
                }
            } else {
                for row in rows.image_pairs().flat_map(|(old, new)| old.into_iter().chain(new)) {
                    match self.coalescer.render_key(route.output, |out| route.plan.write_key(row, out)) {
                        Ok(Some(key)) => self.write_change(key, SlotContent::Delete, false),
                        Ok(None) => {}
                        Err(_) => self.output_states[route.output].enqueue_tasks([Task::Sweep], since_offset),
                    }
                }
            }
        }
        for route in &routes.joins {
            self.mark_parents_dirty(route, rows, since_offset);
        }
        self.propagate_cascades(routes, rows, depth + 1, since_offset);
    }
}

/// The effect of a cascade on a child row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CascadeEffect {
    /// The row was deleted, or it references a new parent key under which it has already been marked dirty.
    DeletedOrReassigned,
    /// The row's foreign key was set to NULL.
    SetNull,
    /// Either of the other effects may apply.
    Unknown,
}

/// Returns the event that looks up the children of `old_parent`, or `None` if it can have none. `updated_parent` is the
/// parent's new image, if its key is copied to the children.
fn build_cascade_event(
    route: &CascadeRoute,
    old_parent: Row<'_>,
    updated_parent: Option<Row<'_>>,
    change: ChildChange,
    depth: u8,
) -> Result<Option<CascadeEvent>, Unavailable> {
    let fk_index = route.fk_index.as_ref().ok_or(Unavailable::Absent)?;
    let Some(bucket) = fk_index.compute_bucket(old_parent, &route.referenced_columns)? else { return Ok(None) };
    let mut values = Vec::new();
    if let Some(updated_parent) = updated_parent {
        pack_columns(updated_parent, &route.referenced_columns, &mut values)?;
    }
    Ok(Some(CascadeEvent { bucket, is_deleted: change == ChildChange::Deleted, values, depth }))
}

fn build_child_changes(
    fk_index: &ForeignKeyIndex,
    kind: ChangeKind,
    images: Vec<Vec<Option<Value<'static>>>>,
) -> RowChanges {
    RowChanges {
        table: fk_index.table.clone(),
        kind,
        images: Arc::new(images),
        metadata: Default::default(),
        requires_reread: true,
    }
}

fn resolve_cascade_action(
    route: &CascadeRoute,
    rows: &RowChanges,
    old: Row<'_>,
    new: Option<Row<'_>>,
) -> Option<CascadeAction> {
    match new {
        None => route.cascade.on_delete,
        Some(new) if may_have_changed(&rows.table, old, new, &route.referenced_columns) => route.cascade.on_update,
        Some(_) => None,
    }
}
