//! The lane's part of the audit (`pipeline::audit`): it records concurrent writes, and applies repairs.
//!
//! While a *window* is open, the lane records the key of every entry of one output that it writes or deletes. The
//! auditor reads both sides after the earlier batches are committed, and then waits until the lane has finished all
//! work up to the watermark of its source read. An entry that the window has not recorded was therefore constant on
//! both sides, so a difference in it is real, and the value that the auditor read is still the newest one.
//!
//! A sweep, a load or a new plan can change what an entry should be without writing it, so each closes the window.

use std::sync::Arc;

use hashbrown::HashSet;
use jiff::Timestamp;

use super::{Lane, coalescer::SlotContent, output_state::OutputState};
use crate::{
    codec::datum,
    mapping::{Output, Plan, TablePlan},
    model::{AuditRecord, Position, Row, RowBlock, RowId, WriteCause, hash_entry_key},
};

/// A window with more keys than this is closed, which bounds its memory. The auditor then repeats its step.
const MAX_WINDOW_KEYS: usize = 500_000;

#[derive(Clone)]
pub struct AuditWindow {
    pub output: Arc<Output>,
    pub output_index: usize,
    pub plan: Arc<Plan>,
    /// Source reads must wait until this position is visible to queries.
    pub position: Position,
    /// Target reads must wait until this batch is committed.
    pub required_batch: u64,
}

pub(super) struct OpenWindow {
    output_index: usize,
    plan: Arc<Plan>,
    written_keys: HashSet<u64>,
}

pub enum Repair {
    /// Writes the entry with each key from the row at the given index in `rows`.
    Write { root: Arc<TablePlan>, rows: Arc<dyn RowBlock>, entries: Vec<(Vec<u8>, usize)> },
    /// Deletes the entries with these keys.
    Delete(Vec<Vec<u8>>),
}

pub struct RepairReceipt {
    /// The keys of the entries that were repaired. The others were written while the window was open.
    pub keys: HashSet<Vec<u8>>,
    /// The batch that contains the repairs.
    pub batch: u64,
}

impl OutputState {
    /// Returns the output if the audit covers it. Each run of a query rewrites its outputs, so those need no audit.
    fn get_audited_output(&self) -> Option<&Arc<Output>> {
        self.output().filter(|output| output.owns_entries() && self.supports_snapshot && !self.is_query())
    }

    fn is_running(&self) -> bool {
        self.confirmed_plan().is_some() && self.record.as_ref().is_some_and(|record| record.stop_reason.is_none())
    }

    /// Returns the plan if the output is running and has no pending sweep or load.
    fn get_settled_plan(&self) -> Option<&Arc<Plan>> {
        if self.is_running() && self.job_queue.table_jobs.is_empty() { self.plan() } else { None }
    }
}

impl Lane {
    /// Gives each output whose warm is complete an audit record that starts at `now`, and drops obsolete records.
    pub fn schedule_first_audits(&mut self, now: Timestamp) {
        let mut record_count = 0;
        for state in self.output_states.iter().filter(|state| state.get_audited_output().is_some()) {
            if self.audit_records.contains_key(&state.id) {
                record_count += 1;
            } else if state.get_settled_plan().is_some() {
                let record = AuditRecord { started_at: now, ..AuditRecord::default() };
                Arc::make_mut(&mut self.audit_records).insert(state.id.clone(), record);
                record_count += 1;
            }
        }
        if self.audit_records.len() > record_count {
            let outputs = self.output_states.iter().filter_map(OutputState::get_audited_output);
            let audited_ids: HashSet<_> = outputs.map(|output| &output.id).collect();
            Arc::make_mut(&mut self.audit_records).retain(|id, _| audited_ids.contains(id));
        }
    }

    /// Iterates over the ids and the records of the outputs that can be audited now. There are none while any output
    /// is being swept or loaded, because that work has priority.
    pub fn iter_auditable_outputs(&self) -> impl Iterator<Item = (&String, &AuditRecord)> {
        let is_loading = |state: &OutputState| state.is_running() && !state.job_queue.table_jobs.is_empty();
        let states = if self.output_states.iter().any(is_loading) { &[][..] } else { &self.output_states[..] };
        let settled_states = states.iter().filter(|state| state.get_settled_plan().is_some());
        settled_states.filter_map(|state| self.audit_records.get_key_value(&state.id))
    }

    /// Applies `update` to the audit record of output `id`. The next batch stores it, but none is sealed for it.
    pub fn update_audit_record(&mut self, id: &str, update: impl FnOnce(&mut AuditRecord)) {
        if let Some(record) = Arc::make_mut(&mut self.audit_records).get_mut(id) {
            update(record);
        }
    }

    pub fn has_audit_in_progress(&self) -> bool {
        self.audit_records.values().any(|record| record.cursor.is_some())
    }

    /// Makes the lane seal a batch even if it has no writes.
    pub fn request_checkpoint(&mut self) {
        self.is_dirty = true;
    }

    pub fn get_last_sealed_batch(&self) -> u64 {
        self.last_sealed_batch
    }

    pub fn is_batch_committed(&self, batch: u64) -> bool {
        self.last_committed_batch >= batch
    }

    /// Opens a window on output `id`, replacing any other. Returns `None` if the output cannot be audited now.
    pub fn open_audit_window(&mut self, id: &str) -> Option<AuditWindow> {
        let (output_index, state) = self.output_states.iter().enumerate().find(|(_, state)| state.id == id)?;
        let output = state.get_audited_output()?.clone();
        let plan = state.get_settled_plan()?.clone();
        self.refresher.audit_window =
            Some(OpenWindow { output_index, plan: plan.clone(), written_keys: HashSet::new() });
        let position = self.position.clone();
        Some(AuditWindow { output, output_index, plan, position, required_batch: self.last_sealed_batch })
    }

    pub fn close_audit_window(&mut self) {
        self.refresher.audit_window = None;
    }

    pub fn has_audit_window(&self) -> bool {
        self.refresher.audit_window.is_some()
    }

    /// Returns the key hashes that the window has recorded since the last call. The caller must not repair them.
    pub fn take_audit_written_keys(&mut self) -> HashSet<u64> {
        let window = self.refresher.audit_window.as_mut();
        window.map(|window| std::mem::take(&mut window.written_keys)).unwrap_or_default()
    }

    /// Records the entries of the current batch in the window, or closes the window if it is no longer valid.
    pub(super) fn update_audit_window(&mut self) {
        let Some(window) = &mut self.refresher.audit_window else { return };
        let plan = self.output_states[window.output_index].get_settled_plan();
        if !plan.is_some_and(|plan| Arc::ptr_eq(plan, &window.plan)) || window.written_keys.len() > MAX_WINDOW_KEYS {
            return self.close_audit_window();
        }
        let output_index = window.output_index;
        let keys = self.coalescer.iter_keys().filter(|key| key.output == output_index);
        window.written_keys.extend(keys.map(|key| key.hash));
    }

    /// Applies `repair` to the entries that the window has not recorded, and counts them as mismatches. Returns `None`
    /// if the window is closed, or if an earlier writer may have caused the differences, which a refresh then repairs.
    pub fn apply_repair(&mut self, repair: Repair) -> Option<RepairReceipt> {
        self.update_audit_window();
        let OpenWindow { output_index, written_keys, .. } = self.refresher.audit_window.as_ref()?;
        let output_index = *output_index;
        let is_unchanged = |key: &[u8]| !written_keys.contains(&hash_entry_key(output_index, key));
        let (source_rows, mut entries): (_, Vec<_>) = match repair {
            Repair::Write { root, rows, entries } => (Some((root, rows)), entries),
            Repair::Delete(keys) => (None, keys.into_iter().map(|key| (key, 0)).collect()),
        };
        entries.retain(|(key, _)| is_unchanged(key));
        if entries.is_empty() {
            return Some(RepairReceipt { keys: HashSet::new(), batch: self.last_committed_batch });
        } else if !self.unfenced_writers.is_empty() {
            return None;
        }

        if let Some((root, rows)) = &source_rows {
            let table = &root.selection.table;
            let row_keys: Vec<_> = entries
                .iter()
                .filter_map(|(_, row_index)| datum::extract_key(Row::new(&**rows, *row_index), &table.key).ok()?)
                .collect();
            self.mark_index_keys_dirty(&table.name, &row_keys);
        }
        let block = source_rows.map(|(root, rows)| self.coalescer.retain_block(&root, &rows));
        for (key, row_index) in &entries {
            let content = match block {
                Some(block) => SlotContent::Row(RowId { block, image: *row_index as u32 }),
                None => SlotContent::Delete,
            };
            let key = self.coalescer.copy_key(output_index, key);
            self.coalescer.set_entry(key, content, WriteCause::Refresh, false);
        }
        let keys: HashSet<_> = entries.into_iter().map(|(key, _)| key).collect();
        let id = self.output_states[output_index].id.clone();
        self.update_audit_record(&id, |record| record.mismatch_count += keys.len() as u64);
        Some(RepairReceipt { keys, batch: self.last_sealed_batch + 1 })
    }
}
