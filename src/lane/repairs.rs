//! Refreshes that are triggered by CLI requests or by problems detected in the target, rather than by the log.

use super::{
    Lane,
    output_state::{OutputStatus, build_key_selector},
};
use crate::model::{Action, EntryFormat, Key, Offset, OutputRecord, Request, TableName, Task, is_field_removal};

impl Lane {
    pub fn handle_request(&mut self, Request { output, action }: Request) {
        self.is_dirty = true;
        let Some(index) = self.output_states.iter().position(|state| state.id == output) else { return };
        self.clear_read_failure(index);
        self.refresh_fk_indexes(index, &action);
        let state = &mut self.output_states[index];
        if matches!(action, Action::Warm { .. }) {
            state.counters.max_rows_per_second = None;
        }
        match (action, &state.status) {
            (Action::Purge, OutputStatus::Retired) if state.record.is_some() => {
                state.enqueue_tasks([Task::Sweep], Offset::default())
            }
            (Action::Sweep, OutputStatus::Retired) if is_field_removal(&state.id) && state.record.is_some() => {
                state.enqueue_tasks([Task::Sweep], Offset::default())
            }
            (Action::Purge, _) | (_, OutputStatus::Retired | OutputStatus::Stopped) => {}
            (Action::Rewrite { .. }, _) => {}
            (Action::LimitRate { max_rows_per_second }, _) => {
                state.counters.max_rows_per_second = Some(max_rows_per_second)
            }
            (Action::Warm { condition: None }, _) if !state.is_warmed() && state.sends_messages() => {
                state.enqueue_tasks([Task::new_load(None, None)], Offset::default());
            }
            (Action::Warm { condition: None }, _) => {
                // If a full load is already pending, it resumes from its cursor instead of restarting.
                if state.is_query()
                    || !state.job_queue.table_jobs.iter().any(|scheduled| scheduled.job.task.is_full_load())
                {
                    state.enqueue_full_refresh(Offset::default());
                }
                state.job_queue.reset_job_offsets();
            }
            (Action::Warm { condition }, _) => {
                state.counters.condition_failed = false;
                state.enqueue_tasks([Task::new_load(None, condition)], Offset::default());
            }
            (Action::Sweep, _) if state.sends_messages() => {}
            (Action::Sweep, _) => state.enqueue_tasks([Task::Sweep], Offset::default()),
            // Without a message key for each row, a reread row could not be ordered after its changes.
            (Action::Rows { .. }, _)
                if state.sends_messages() && !state.entry_format().is_some_and(EntryFormat::has_message_keys) => {}
            (Action::Rows { table, .. }, _)
                if state.find_root_plan(&table).is_some_and(|root| root.selection.table.key.is_empty()) => {}
            (Action::Rows { table, keys }, _) => {
                match state.find_root_plan(&table).map(|root| build_key_selector(root)) {
                    Some(selector) => {
                        for key in keys {
                            state.mark_key_dirty(&selector, key, Offset::default());
                        }
                    }
                    None => state.enqueue_full_refresh(Offset::default()),
                }
            }
        }
    }

    /// Makes the foreign-key indexes read the rows that `action` makes `output` read. Those rows may have been written
    /// without a binlog event, and a cascade would miss a row that its index lacks.
    fn refresh_fk_indexes(&mut self, output: usize, action: &Action) {
        let Some(plan) = self.output_states[output].plan().cloned() else { return };
        match action {
            Action::Warm { condition: None } => {
                for index in self.list_required_indexes(output) {
                    let state = &mut self.output_states[index];
                    state.counters.max_rows_per_second = None;
                    if !state.job_queue.table_jobs.iter().any(|scheduled| scheduled.job.task.is_full_load()) {
                        state.enqueue_tasks([Task::new_load(None, None)], Offset::default());
                    }
                }
            }
            Action::Warm { condition } => {
                for root in &plan.roots {
                    for index in self.list_table_indexes(&root.selection.table.name) {
                        let load = Task::new_load(None, condition.clone());
                        self.output_states[index].enqueue_tasks([load], Offset::default());
                    }
                }
            }
            Action::LimitRate { max_rows_per_second } => {
                for index in self.list_required_indexes(output) {
                    self.output_states[index].counters.max_rows_per_second = Some(*max_rows_per_second);
                }
            }
            Action::Rows { table, keys } => self.mark_index_keys_dirty(table, keys),
            Action::Sweep | Action::Purge | Action::Rewrite { .. } => {}
        }
    }

    /// Makes each foreign-key index of `table` read the rows whose primary key is in `keys`.
    pub(super) fn mark_index_keys_dirty(&mut self, table: &TableName, keys: &[Key]) {
        for index in self.list_table_indexes(table) {
            let state = &mut self.output_states[index];
            let Some(selector) = state.find_root_plan(table).map(|root| build_key_selector(root)) else { continue };
            for key in keys {
                state.mark_key_dirty(&selector, key.clone(), Offset::default());
            }
        }
    }

    /// Reloads output `id` to recreate dead letters that are recorded in another state directory.
    /// A load in progress is restarted, because it may already have passed the affected entries.
    pub fn rebuild_dead_letters(&mut self, id: &str) {
        if let Some(index) = self.output_states.iter().position(|state| state.id == id && state.plan().is_some()) {
            self.reload_output(index, "its dead letters are in another state directory");
            self.is_dirty = true;
        }
    }

    /// Refreshes output `id`, some of whose entries the writer knows to be wrong for `reason`.
    pub fn refresh_output(&mut self, id: &str, reason: &str) {
        self.is_dirty = true;
        if let Some(index) = self.output_states.iter().position(|state| state.id == id) {
            self.repair_output(index, reason);
        }
    }

    /// Refreshes `output` after an external writer has overwritten some of its entries.
    fn repair_output(&mut self, output: usize, reason: &str) {
        self.output_states[output].report_if_unrecoverable(reason);
        self.schedule_refresh(output, reason, None, Offset::default());
        self.is_dirty = true;
    }

    /// Records the `generation` that the target reports for output `id`, and reloads the output if it has changed.
    /// See `OutputRecord::generation`.
    pub fn update_generation(&mut self, id: &str, generation: Option<String>) {
        let Some(index) = self.output_states.iter().position(|state| state.id == id) else { return };
        let state = &self.output_states[index];
        // A target may report its first generation for shared keys only when it has evicted some.
        let has_loaded_members =
            state.counters.warm_count > 0 && state.entry_format().is_some_and(EntryFormat::has_members);
        let Some(record) = self.output_states[index]
            .record
            .as_mut()
            .filter(|record| !record.is_retired && record.generation != generation)
        else {
            return;
        };
        self.records_changed = true;
        if std::mem::replace(&mut record.generation, generation).is_some() || has_loaded_members {
            tracing::warn!(
                mapping = record.mapping,
                output = id,
                "the target has lost entries: a collection was dropped, a shard was rolled back, or keys were evicted"
            );
            self.reload_output(index, "the target has lost entries");
            let state = &mut self.output_states[index];
            if state.plan().is_none()
                && let Some(record) = &mut state.record
            {
                record.fingerprint = OutputRecord::INVALID_FINGERPRINT;
            }
        }
    }

    /// Records the `open_connections` of previous writers, which could still apply a write.
    /// When one of them closes, all outputs are refreshed to repair anything that it wrote.
    pub fn update_unfenced_writers(&mut self, open_connections: Vec<String>) {
        if self.unfenced_writers.iter().any(|connection| !open_connections.contains(connection)) {
            for output in 0..self.output_states.len() {
                if !self.output_states[output].is_fk_index() {
                    self.repair_output(output, "a stale connection closed and may have applied a timed-out write");
                }
            }
        }
        self.is_dirty |= self.unfenced_writers != open_connections;
        self.unfenced_writers = open_connections;
    }
}
