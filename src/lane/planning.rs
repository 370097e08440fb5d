//! Recompiles each output's plan when its tables change, and determines when its entries must be reloaded.

use std::sync::Arc;

use super::{
    Lane,
    dispatch_table::DispatchTable,
    merged_fields::build_field_conflict_error,
    output_state::{OutputDefinition, OutputState, OutputStatus},
    schema_impact::{find_selections, rewrites_observed_values},
};
use crate::{
    error::{Disposition, Error},
    mapping,
    mapping::{Output, Plan},
    model::{AffectedColumns, Destination, Offset, OutputRecord, SchemaChange, Scope, Selection, TablePattern, Task},
};

/// A request to scan the scopes of `outputs` for entries that an external writer created.
pub struct OwnershipCheck {
    pub outputs: Vec<(usize, Arc<Destination>)>,
    /// Entries in these scopes are known to be managed by this lane. For an output in such a scope, the destination has
    /// only the fields that the output does not own yet.
    pub owned_scopes: Vec<Scope>,
}

impl Lane {
    pub(super) fn apply_schema_changes(&mut self, changes: &[SchemaChange]) {
        if !changes.is_empty() {
            Arc::make_mut(&mut self.table_definitions).apply_changes(changes);
        }
        let catalog = self.table_definitions.to_catalog();
        let collations = self.collations.clone();
        for index in 0..self.output_states.len() {
            if let Some(output) = self.output_states[index].output().cloned() {
                self.plan_output(index, changes, || output.compile(&catalog, &[], &collations));
            }
        }
        self.update_fk_indexes(changes);
        self.has_definitions = true;
    }

    fn is_schema_unconfirmed(&self, patterns: &[TablePattern]) -> bool {
        let mut unconfirmed = self.table_definitions.0.iter().filter(|(_, definition)| !definition.is_confirmed);
        unconfirmed.any(|(name, _)| patterns.iter().any(|pattern| pattern.matches(name)))
    }

    pub(super) fn plan_output(
        &mut self,
        index: usize,
        changes: &[SchemaChange],
        compile: impl FnOnce() -> Result<Plan, Error>,
    ) {
        let patterns =
            self.output_states[index].definition.as_ref().map(OutputDefinition::table_patterns).unwrap_or_default();
        let is_used = |change: &&SchemaChange| patterns.iter().any(|pattern| pattern.matches(&change.name));
        let changes: Vec<_> = changes.iter().filter(is_used).collect();
        if changes.is_empty() && !matches!(self.output_states[index].status, OutputStatus::Unplanned) {
            return;
        }
        self.clear_read_failure(index);
        let is_unconfirmed = self.is_schema_unconfirmed(&patterns);
        let state = &mut self.output_states[index];
        // Without snapshot support, the table's schema is unknown until its first message arrives.
        if !state.supports_snapshot
            && !self.table_definitions.0.keys().any(|name| patterns.iter().any(|pattern| pattern.matches(name)))
        {
            state.unconfirmed_since = None;
            return;
        }
        state.unconfirmed_since = is_unconfirmed.then_some(state.unconfirmed_since.unwrap_or(self.position.offset));
        if is_unconfirmed {
            self.refresher.abandon_all(&mut self.output_states);
        }
        match compile().and_then(|plan| self.check_scope_conflicts(index, plan)) {
            Ok(plan) => self.install_plan(index, Arc::new(plan), &changes),
            Err(error) => self.stop_output(index, (!is_unconfirmed).then_some(error)),
        }
    }

    /// Returns `plan`, or an error if its scope overlaps another output's. DDL can cause this by widening the scope.
    fn check_scope_conflicts(&self, index: usize, plan: Plan) -> Result<Plan, Error> {
        let state = &self.output_states[index];
        if let (Some(output), Some(record)) = (state.output(), &state.record)
            && record.destination.scope != plan.destination.scope
        {
            let other_states = self.output_states.iter().filter(|other| other.id != state.id);
            for (other, other_record) in other_states.filter_map(|other| other.output().zip(other.record.as_ref())) {
                if let Some(conflict) =
                    mapping::find_conflicts(&[(other, &other_record.destination), (output, &plan.destination)]).pop()
                {
                    return Err(conflict);
                }
            }
        }
        Ok(plan)
    }

    /// Stops the output at `index`. Without an `error`, it is suspended until its schema or ownership is confirmed.
    fn stop_output(&mut self, index: usize, error: Option<Error>) {
        self.refresher.abandon_all(&mut self.output_states);
        let state = &mut self.output_states[index];
        state.job_queue.clear();
        state.status = OutputStatus::Stopped;
        if error.is_none() || state.record.is_none() {
            state.unconfirmed_since = Some(Offset::default());
        }
        if let (Some(error), Some(output)) = (&error, state.output()) {
            tracing::error!(mapping = output.mapping, output = state.id, "stopped: {error}");
        }
        let config_hash = state.output().map(|output| output.config_hash);
        if let Some(record) = &mut state.record {
            record.config_hash = config_hash.unwrap_or(record.config_hash);
            match error {
                Some(error) => record.set_stop_reason(&error),
                // The output misses changes from this point on, so it must be reloaded when it resumes.
                None => record.fingerprint = OutputRecord::INVALID_FINGERPRINT,
            }
        }
        self.records_changed = true;
    }

    fn install_plan(&mut self, index: usize, plan: Arc<Plan>, changes: &[&SchemaChange]) {
        if self.find_unchecked_destination(index, &plan).is_none() {
            return self.activate_output(index, plan, changes);
        }
        let state = &self.output_states[index];
        // `stop_output` replaces the record's `config_hash`, after which a changed mapping would be mistaken for DDL.
        let config_hash = state.output().map(|output| output.config_hash);
        if state.record.as_ref().map(|record| record.config_hash) != config_hash {
            self.retire_previous_scope(index, &plan);
        }
        let state = &mut self.output_states[index];
        if state.supports_snapshot || !self.owned_scopes.contains(&plan.destination.scope) {
            self.stop_output(index, None);
        } else {
            // The stream pauses while the new fields are checked, so the output misses no change.
            state.unconfirmed_since = Some(Offset::default());
        }
        self.output_states[index].status = OutputStatus::CheckingOwnership(plan);
    }

    /// Returns the part of the destination of `plan` that must be empty before the output at `index` may write it.
    /// That is a new scope, or the fields that a `merge` output gains in a scope that it already owns.
    fn find_unchecked_destination(&self, index: usize, plan: &Plan) -> Option<Arc<Destination>> {
        if !plan.destination.format.owns_entries() || self.output_states[index].output()?.adopt {
            None
        } else if self.owned_scopes.contains(&plan.destination.scope) {
            self.find_unowned_fields(index, plan).map(Arc::new)
        } else {
            Some(plan.destination.clone())
        }
    }

    fn activate_output(&mut self, index: usize, plan: Arc<Plan>, changes: &[&SchemaChange]) {
        let Some(mut new_record) =
            self.output_states[index].definition.as_ref().map(|definition| definition.build_record(&plan))
        else {
            return;
        };
        let scope = &plan.destination.scope;
        self.retire_previous_scope(index, &plan);
        self.schedule_field_removal(index, &mut new_record);
        let state = &mut self.output_states[index];
        let old_plan = state.plan().cloned();
        let old_record = state.record.replace(OutputRecord {
            generation: state.record.as_ref().and_then(|old_record| old_record.generation.clone()),
            ..new_record.clone()
        });
        self.records_changed |= old_record != state.record;
        state.status = OutputStatus::Live(plan.clone());
        if plan.destination.format.owns_entries() && !state.is_fk_index() && !self.owned_scopes.contains(scope) {
            self.owned_scopes.push(scope.clone());
        }

        let outdated_reason =
            OutputRecord::find_outdated_reason(old_record.as_ref(), new_record.config_hash, plan.fingerprint);
        let reason = match &old_record {
            Some(old_record) if old_record.has_missed_changes() => outdated_reason,
            None if state.is_warmed() => outdated_reason,
            // Nothing has invalidated the keys of a new or changed output so far, so any of them may be stale.
            _ if plan.destination.format.invalidates()
                && old_record.as_ref().is_none_or(|old_record| old_record.config_hash != new_record.config_hash) =>
            {
                outdated_reason
            }
            // A change in rendering requires a reload only for outputs whose entries mirror rows.
            _ if !plan.destination.format.owns_entries() => {
                if old_record.is_none()
                    || !changes.iter().any(|change| rewrites_observed_values(change, old_plan.as_deref(), &plan))
                {
                    return;
                }
                Some("rows changed with no row events")
            }
            _ if !state.supports_snapshot
                && old_record.as_ref().is_none_or(|old_record| old_record.config_hash == new_record.config_hash) =>
            {
                return;
            }
            _ => outdated_reason,
        };
        let Some(reason) = reason else {
            return self.refresh_affected_tables(index, old_plan.as_deref(), &plan, changes);
        };
        self.reload_output(index, reason);
        // A scope that is known to be empty has no orphan entries, so the sweep is skipped.
        if self.empty_scopes.contains(scope) && plan.destination.format.owns_entries() {
            self.empty_scopes.retain(|empty_scope| empty_scope != scope);
            let state = &mut self.output_states[index];
            state.job_queue.clear();
            let load = Task::Load { shard: None, condition: None, cursor: Default::default(), is_scope_empty: true };
            state.enqueue_tasks(state.is_warmed().then_some(load), Offset::default());
        }
    }

    /// If `plan` changes the output's scope, retires the previous scope. If DDL has changed the type of a key, the
    /// entries outside the new scope are deleted. If the mapping has changed, they remain until `purge`.
    fn retire_previous_scope(&mut self, index: usize, plan: &Plan) {
        let state = &self.output_states[index];
        let Some(old_record) = state.record.as_ref().filter(|old_record| old_record.destination.format.owns_entries())
        else {
            return;
        };
        let old_scope = &old_record.destination.scope;
        let id_prefix = format!("{} as of ", state.id);
        let is_already_retired = self.output_states.iter().any(|other| {
            other.id.starts_with(&id_prefix)
                && other.record.as_ref().is_some_and(|record| record.destination.scope == *old_scope)
        });
        if *old_scope == plan.destination.scope || is_already_retired {
            return;
        }
        let id = format!("{id_prefix}{:x}", old_record.fingerprint ^ old_record.config_hash);
        let mut retired_state =
            OutputState::new(id, None, Some(OutputRecord { is_retired: true, ..old_record.clone() }));
        if state.supports_snapshot && state.output().is_some_and(|output| output.config_hash == old_record.config_hash)
        {
            retired_state.enqueue_tasks([Task::Sweep], Offset::default());
        }
        self.output_states.push(retired_state);
    }

    /// Schedules the refreshes that `changes` require because they may have modified values that `plan` reads.
    fn refresh_affected_tables(
        &mut self,
        index: usize,
        old_plan: Option<&Plan>,
        plan: &Plan,
        changes: &[&SchemaChange],
    ) {
        let get_key_names = |selection: &Selection| {
            selection.table.key.iter().map(|column| selection.table.columns[*column].name.clone()).collect::<Vec<_>>()
        };
        for SchemaChange { name, affected_columns, definition } in changes {
            let old_selection = old_plan.and_then(|old_plan| find_selections(old_plan, name).next());
            let is_affected = |selection: &Selection| {
                // A change to the key columns invalidates read cursors, which are key values.
                old_selection.is_some_and(|old_selection| get_key_names(old_selection) != get_key_names(selection))
                    || selection
                        .columns
                        .iter()
                        .any(|column| affected_columns.contains(&selection.table.columns[*column].name))
            };
            let is_shard = plan.roots.len() > 1 && self.output_states[index].find_root_plan(name).is_some();
            let since_offset = self.position.offset;
            let state = &mut self.output_states[index];
            if *affected_columns != AffectedColumns::All && !find_selections(plan, name).any(is_affected) {
                continue;
            } else if definition.is_none() && plan.roots.iter().all(|root| root.selection.joins.is_empty()) {
                state.enqueue_tasks([Task::Sweep], since_offset);
            } else if is_shard && old_plan.is_some() && old_selection.is_none() {
                state.enqueue_tasks(state.is_warmed().then(|| Task::new_load(Some(name.clone()), None)), since_offset);
            } else if is_shard && state.job_queue.table_jobs.is_empty() {
                state.enqueue_tasks(state.build_refresh_tasks(Some(name.clone())), since_offset);
            } else {
                return self.reload_output(index, &format!("DDL has changed the rows of {name}"));
            }
            self.refresher.abandon_all(&mut self.output_states);
        }
    }

    /// Discards the pending jobs and reads of the output at `index` and schedules a full refresh.
    /// Use it when none of the output's entries in the target can be trusted.
    pub(super) fn reload_output(&mut self, index: usize, reason: &str) {
        self.refresher.abandon_all(&mut self.output_states);
        self.output_states[index].job_queue.clear();
        self.output_states[index].report_if_unrecoverable(reason);
        // Missing entries may belong to changes of any age, so the job gets offset zero and every `wait` includes it.
        self.schedule_refresh(index, reason, None, Offset::default());
    }

    pub(super) fn rebuild_dispatch_table(&mut self) {
        self.dispatch_table = Arc::new(DispatchTable::new(
            &self.output_states,
            &self.table_definitions.to_catalog(),
            self.first_index_revision.is_some(),
            &self.collations,
        ));
        self.destinations =
            self.output_states.iter().map(|state| Some(state.target_record()?.destination.clone())).collect();
    }

    /// Returns the ownership check to run, if any output is waiting for one.
    pub fn build_ownership_check(&self) -> Option<OwnershipCheck> {
        let get_unchecked_output = |(index, state): (usize, &OutputState)| match &state.status {
            OutputStatus::CheckingOwnership(plan) => Some((index, self.find_unchecked_destination(index, plan)?)),
            _ => None,
        };
        let outputs: Vec<_> = self.output_states.iter().enumerate().filter_map(get_unchecked_output).collect();
        (!outputs.is_empty()).then(|| OwnershipCheck { outputs, owned_scopes: self.owned_scopes.clone() })
    }

    /// Completes `check`. For each of its outputs, `external_keys` has the key of an externally written entry, if any.
    /// Such an entry stops the output. If the output has never run, the error is returned instead, as it is at startup.
    pub fn finish_ownership_check(
        &mut self,
        check: &OwnershipCheck,
        external_keys: &[Option<Vec<u8>>],
    ) -> Result<(), Error> {
        for ((index, destination), external_key) in check.outputs.iter().zip(external_keys) {
            let state = &self.output_states[*index];
            let (OutputStatus::CheckingOwnership(plan), Some(output)) = (&state.status, state.output().cloned()) else {
                continue;
            };
            if self.find_unchecked_destination(*index, plan).as_ref() != Some(destination) {
                continue;
            }
            let plan = plan.clone();
            let is_unconfirmed = self.is_schema_unconfirmed(&output.list_tables());
            let state = &mut self.output_states[*index];
            if !is_unconfirmed {
                state.unconfirmed_since = None;
            }
            let is_field_check = self.owned_scopes.contains(&destination.scope);
            let build_error = if is_field_check { build_field_conflict_error } else { build_external_entry_error };
            match external_key.as_ref().map(|key| build_error(&output, destination, key)) {
                Some(error) if state.record.is_none() => return Err(error),
                Some(error) => self.stop_output(*index, Some(error)),
                None => self.activate_output(*index, plan, &[]),
            }
        }
        self.update_fk_indexes(&[]);
        Ok(())
    }
}

/// Builds the error for an entry `key` in the scope of `output` that this deployment did not write.
pub fn build_external_entry_error(output: &Output, destination: &Destination, key: &[u8]) -> Error {
    let entry = mapping::describe_key(&destination.format, key);
    Error::with_row_data(Disposition::Configuration, &entry, |entry| {
        format!(
            "`{}` in target `{}` already holds entries that this deployment did not write, such as {entry}; \
             nothing was changed",
            output.id, output.target
        )
    })
    .with_location(output.location.clone())
    .with_help(
        "choose another name, or set a `prefix` for the target; if no other deployment or program uses those \
           entries, set `adopt = true` on the output to replace or remove them",
    )
}
