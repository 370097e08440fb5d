//! The fast path, which converts row images to entries without querying the source.
//!
//! If an image determines an entry's complete value, the entry is written from the image. If it only identifies the
//! entry, the row's key is marked dirty so that a refresh reads it. If it does neither, the output is swept.

use super::{
    Lane,
    coalescer::{EntryKey, SlotContent},
    dispatch_table::{JoinRoute, RootRoute},
    session_columns::mask_session_dependent_columns,
};
use crate::{
    codec::datum,
    mapping::TablePlan,
    model::{EventMetadata, Offset, Row, RowChanges, RowId, Table, TableName, Task, Unavailable, WriteCause},
};

type EntryKeyResult = Result<Option<EntryKey>, Unavailable>;

impl Lane {
    /// Dispatches `rows` to all dependent outputs. Outputs that own entries receive `mirrored_rows` instead, which is
    /// the same event but may have `requires_reread` set.
    pub(super) fn dispatch_row_changes(&mut self, rows: &RowChanges, mirrored_rows: &RowChanges) {
        let routes = self.dispatch_table.clone();
        let Some(routes) = routes.get(&rows.table.name) else { return };
        let masked_rows = mask_session_dependent_columns(mirrored_rows);
        let mirrored_rows = masked_rows.as_ref().unwrap_or(mirrored_rows);
        for route in &routes.roots {
            let state = &mut self.output_states[route.output];
            state.counters.changes_in += rows.row_count() as u64;
            if state.sends_messages() {
                self.emit_messages(route, rows);
            } else if route.owns_entries {
                // Keep the old index entry while a lookup is pending. The lookup must still find a row that was deleted
                // by a cascade and then reinserted, in order to reach that row's own children.
                let keep_old_entry =
                    route.is_fk_index && !routes.cascades.is_empty() && self.has_pending_lookup(route.output);
                self.mirror_rows(route, mirrored_rows, keep_old_entry);
            } else {
                self.invalidate_rows(route, rows);
            }
        }
        for route in &routes.joins {
            self.mark_parents_dirty(route, mirrored_rows, self.position.offset);
        }
        self.propagate_cascades(routes, rows, 0, self.position.offset);
    }

    /// Returns the entry key of `row` and the result of its filter. If the image is insufficient to evaluate the
    /// filter, the key is the one that the row would have if it passed.
    fn render_entry_key(
        &mut self,
        output: usize,
        plan: &TablePlan,
        row: Option<Row<'_>>,
    ) -> (EntryKeyResult, Result<bool, Unavailable>) {
        let filter_result = row.map_or(Ok(false), |row| plan.passes_filters(row));
        match row {
            Some(row) if filter_result != Ok(false) => {
                (self.coalescer.render_key(output, |out| plan.write_key(row, out)), filter_result)
            }
            _ => (Ok(None), filter_result),
        }
    }

    /// Returns the key of the entry that the row image `old` has, or may still have, in the target.
    fn render_old_entry_key(&mut self, output: usize, plan: &TablePlan, old: Row<'_>) -> EntryKeyResult {
        let state = &mut self.output_states[output];
        match plan.passes_filters(old) {
            Ok(true) => {}
            // A dirty row that no longer passes the filter keeps its entry until the row is read again.
            Ok(false) if !state.job_queue.has_pending_row_reads() => return Ok(None),
            _ if state.assumes_unique() => {
                state.enqueue_entry_checks(plan, [old], self.position.offset);
                return Ok(None);
            }
            _ => {}
        }
        self.coalescer.render_key(output, |out| plan.write_key(old, out))
    }

    pub(super) fn write_change(&mut self, key: EntryKey, content: SlotContent, is_new: bool) {
        self.refresher.record_write(key.output, key.hash);
        self.coalescer.set_entry(key, content, WriteCause::Change, is_new);
    }

    fn mirror_rows(
        &mut self,
        RootRoute { output, plan, key_selector, .. }: &RootRoute,
        rows: &RowChanges,
        keep_old_entry: bool,
    ) {
        let output = *output;
        let since_offset = self.position.offset;
        let must_read = rows.requires_reread || !plan.selection.joins.is_empty();
        let block = self.coalescer.retain_block(plan, &rows.images);
        for (old, new) in rows.image_pairs() {
            let old_entry = old.map_or(Ok(None), |old| self.render_old_entry_key(output, plan, old));
            let (new_entry, filter_result) = self.render_entry_key(output, plan, new);
            let mut is_new = matches!(old_entry, Ok(None));
            match (old_entry, &new_entry) {
                (Ok(Some(old)), Ok(Some(new))) if self.coalescer.key_bytes(&old) == self.coalescer.key_bytes(new) => {}
                // Neither image has the key columns. An update that changed the key would include them, so it did not.
                (Err(Unavailable::Absent), _)
                    if new.is_some_and(|new| !plan.key_columns.iter().any(|column| new.has_column(*column))) =>
                {
                    if let Some(new) = new {
                        self.output_states[output].mark_row_dirty(plan, key_selector, new, since_offset);
                    }
                    continue;
                }
                (Err(Unavailable::Absent), _) => self.output_states[output].enqueue_tasks([Task::Sweep], since_offset),
                (Ok(Some(_)), _) if keep_old_entry => {
                    self.output_states[output].enqueue_entry_checks(plan, old, since_offset)
                }
                (Ok(Some(old)), _) => {
                    self.write_change(old, SlotContent::Delete, false);
                    is_new = true;
                }
                // A row whose key cannot be rendered had no entry.
                (Ok(None) | Err(Unavailable::Invalid(_)), _) => {}
            }
            if rows.requires_reread
                && let Some(old) = old
            {
                self.output_states[output].mark_row_dirty(plan, key_selector, old, since_offset);
            }
            let Some(new) = new else { continue };
            let row_id = RowId { block, image: new.index as u32 };
            match (new_entry, filter_result) {
                (Ok(None), _) => {}
                (Ok(Some(key)), Ok(_)) if !must_read => self.write_change(key, SlotContent::Row(row_id), is_new),
                (Err(reason @ Unavailable::Invalid(_)), _) if !must_read => {
                    self.coalescer.reject_row(output, row_id, reason)
                }
                _ => self.output_states[output].mark_row_dirty(plan, key_selector, new, since_offset),
            }
        }
    }

    fn invalidate_rows(&mut self, RootRoute { output, plan, .. }: &RootRoute, rows: &RowChanges) {
        for row in rows.image_pairs().flat_map(|(old, new)| [old, new]) {
            match self.render_entry_key(*output, plan, row).0 {
                Ok(Some(key)) => self.write_change(key, SlotContent::Delete, false),
                Ok(None) => {}
                Err(_) => self.output_states[*output].enqueue_tasks([Task::Sweep], self.position.offset),
            }
        }
    }

    fn emit_messages(&mut self, RootRoute { output, plan, .. }: &RootRoute, rows: &RowChanges) {
        let output = *output;
        let since_offset = self.position.offset;
        if rows.requires_reread {
            return self.schedule_refresh(output, "a transaction was partially rolled back", None, since_offset);
        }
        let block = self.coalescer.retain_block(plan, &rows.images);
        let mut has_missed_changes = false;
        for (old, new) in rows.image_pairs() {
            let Some(row_id) = new.or(old).map(|row| RowId { block, image: row.index as u32 }) else { continue };
            match self.emit_row_change(output, plan, [old, new], block, &rows.metadata) {
                Err(Unavailable::Absent) => has_missed_changes = true,
                Err(reason) => self.coalescer.reject_row(output, row_id, reason),
                Ok(()) => {}
            }
        }
        if has_missed_changes {
            self.schedule_refresh(output, "the source provided a partial row image", None, since_offset);
        }
    }

    /// Emits the messages for one row change. An update that moves the row to another stream, topic or message key
    /// is emitted as a delete from the old one and an insert into the new one.
    fn emit_row_change(
        &mut self,
        output: usize,
        plan: &TablePlan,
        [old, new]: [Option<Row<'_>>; 2],
        block: u32,
        metadata: &EventMetadata,
    ) -> Result<(), Unavailable> {
        let old_keyed_row = self.render_entry_key(output, plan, old).0?.zip(old);
        let new_keyed_row = self.render_entry_key(output, plan, new).0?.zip(new);
        let is_same_key =
            old_keyed_row.as_ref().zip(new_keyed_row.as_ref()).is_some_and(|((old_key, old), (new_key, new))| {
                self.coalescer.key_bytes(old_key) == self.coalescer.key_bytes(new_key)
                    && !plan.splits_update(*old, *new)
            });
        let build_row_id = |row: Row<'_>| RowId { block, image: row.index as u32 };
        if !is_same_key && let Some((key, row)) = old_keyed_row {
            self.emit_message(key, build_row_id(row), |out| plan.write_message(old, None, metadata, out))?;
            if plan.sends_tombstones()
                && let Some(key) = self.render_entry_key(output, plan, old).0?
            {
                self.emit_message(key, build_row_id(row), |_| Ok(true))?;
            }
        }
        let Some((key, row)) = new_keyed_row else { return Ok(()) };
        let previous_row = if is_same_key { old } else { None };
        self.emit_message(key, build_row_id(row), |out| plan.write_message(previous_row, new, metadata, out))
    }

    /// Adds one message to the batch and records its key in the open read windows. A chunk that is being read may
    /// contain an older version of the row, which must not be published after this message.
    fn emit_message(
        &mut self,
        key: EntryKey,
        row: RowId,
        render: impl FnOnce(&mut Vec<u8>) -> Result<bool, Unavailable>,
    ) -> Result<(), Unavailable> {
        self.refresher.record_write(key.output, key.hash);
        self.coalescer.push_message(key, Some(row), render)
    }

    /// Emits a gap message, which notifies consumers that changes are missing.
    pub(super) fn emit_gap(&mut self, output: usize, reason: &str) {
        let Some(plan) = self.output_states[output].plan().cloned() else { return };
        for root in &plan.roots {
            let Ok(Some(key)) = self.coalescer.render_key(output, |out| root.write_gap_key(out)) else { continue };
            let Ok(()) = self.coalescer.push_message(key, None, |out| {
                root.write_gap_message(reason, out);
                Ok::<_, !>(true)
            });
        }
    }

    /// Marks the rows whose entries embed the changed `rows` through the join in `route` as dirty.
    pub(super) fn mark_parents_dirty(&mut self, route: &JoinRoute, rows: &RowChanges, since_offset: Offset) {
        let state = &mut self.output_states[route.output];
        state.counters.changes_in += rows.row_count() as u64;
        for (old, new) in rows.image_pairs() {
            if old.zip(new).is_some_and(|(old, new)| !may_have_changed(&rows.table, old, new, &route.used_columns)) {
                continue;
            }
            for row in old.into_iter().chain(new) {
                match datum::extract_key(row, &route.on) {
                    Ok(Some(value)) => state.mark_key_dirty(&route.selector, value, since_offset),
                    Ok(None) => {}
                    Err(_) => state.enqueue_full_refresh(since_offset),
                }
            }
        }
    }

    /// Refreshes every output that depends on `table` or on a table that cascades from it can reach.
    pub(super) fn refresh_dependents(&mut self, table: &TableName, since_offset: Offset) {
        let routes = self.dispatch_table.clone();
        for table in routes.collect_cascade_tables(table) {
            let Some(routes) = routes.get(table) else { continue };
            let reason = format!("rows of {table} changed with no row events");
            for route in &routes.roots {
                let is_shard = self.output_states[route.output].plan().is_some_and(|plan| plan.roots.len() > 1);
                self.schedule_refresh(route.output, &reason, is_shard.then(|| table.clone()), since_offset);
            }
            for route in &routes.joins {
                self.schedule_refresh(route.output, &reason, None, since_offset);
            }
        }
    }

    /// Schedules a full refresh of `output`, optionally limited to one `shard`. A message output also emits a gap.
    pub(super) fn schedule_refresh(
        &mut self,
        output: usize,
        reason: &str,
        shard: Option<TableName>,
        since_offset: Offset,
    ) {
        let state = &mut self.output_states[output];
        if state.plan().is_none() {
            return;
        }
        let previous_job_count = state.job_queue.table_jobs.len();
        state.enqueue_tasks(state.build_refresh_tasks(shard), since_offset);
        if state.job_queue.table_jobs.len() > previous_job_count
            && !state.is_query()
            && let Some(record) = &state.record
        {
            tracing::info!(mapping = record.mapping, output = state.id, "refreshing: {reason}");
        }
        if state.sends_messages() {
            self.emit_gap(output, reason);
        }
    }
}

/// Returns whether the update from `old` to `new` may have changed any of `columns`.
pub fn may_have_changed(table: &Table, old: Row<'_>, new: Row<'_>, columns: &[usize]) -> bool {
    columns.iter().any(|&column| match (old.value(column), new.value(column)) {
        (Ok(old), Ok(new)) => old != new,
        _ => new.has_column(column) || table.columns[column].generated.is_some(),
    })
}
