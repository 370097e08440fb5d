//! Tracks which fields a `merge` output owns in the documents that it shares with the application.
//!
//! A field that joins the output must first be absent from every document, unless the output has `adopt`.
//!
//! A field that leaves the output moves to a *field removal*: a retired output that owns only such fields, and has a
//! pending sweep. That sweep unsets them in every document, whether or not its row still exists. The removal's record
//! is committed together with the output's new record, and is deleted only after a sweep finds no document, so neither
//! a crash nor a rejected write loses anything.

use std::sync::Arc;

use super::{Lane, output_state::OutputState};
use crate::{
    error::{Disposition, Error},
    mapping::{self, Output, Plan},
    model::{Destination, Offset, OutputRecord, Task, build_field_removal_id},
};

impl Lane {
    /// Returns the part of the destination of `plan` that has belonged to the application so far, if the output at
    /// `index` has run with `merge`.
    pub(super) fn find_unowned_fields(&self, index: usize, plan: &Plan) -> Option<Destination> {
        let record = self.output_states[index].record.as_ref()?;
        let added_fields = plan.destination.diff_owned_fields(&record.destination)?;
        match self.find_field_removal(index).and_then(|removal| self.output_states[removal].record.as_ref()) {
            Some(removal_record) => added_fields.diff_owned_fields(&removal_record.destination),
            None => Some(added_fields),
        }
    }

    fn find_field_removal(&self, index: usize) -> Option<usize> {
        let id = build_field_removal_id(&self.output_states[index].id);
        self.output_states.iter().position(|state| state.id == id)
    }

    /// Schedules the removal of the fields that the output at `index` has written, and that `new_record` lacks.
    pub(super) fn schedule_field_removal(&mut self, index: usize, new_record: &mut OutputRecord) {
        let state = &self.output_states[index];
        let Some(old_record) = &state.record else { return };
        let Some(old_fields) = old_record.destination.format.merged_fields() else { return };
        let new_fields = new_record.destination.format.merged_fields().map(<[String]>::to_vec);
        // An output that replaces whole documents needs no removal.
        let has_left = |field: &&String| new_fields.as_ref().is_some_and(|fields| !fields.contains(field));
        let mut removed_fields: Vec<_> = old_fields.iter().filter(has_left).cloned().collect();
        // A message that lacks a column does not prove that the column was dropped, and its values cannot be reloaded.
        if !state.supports_snapshot && old_record.config_hash == new_record.config_hash {
            let retained_fields = std::mem::take(&mut removed_fields);
            let all_fields = new_fields.iter().flatten().cloned().chain(retained_fields).collect();
            new_record.destination = Arc::new(new_record.destination.with_merged_fields(all_fields));
        }

        let removal_index = self.find_field_removal(index);
        let removal_format = removal_index.and_then(|removal_index| self.output_states[removal_index].entry_format());
        let pending_fields = removal_format.and_then(|format| format.merged_fields()).unwrap_or_default();
        removed_fields.extend(pending_fields.iter().filter(has_left).cloned());
        if removed_fields == pending_fields {
            return;
        }
        tracing::info!(mapping = new_record.mapping, output = state.id, "removing the fields {removed_fields:?}");
        let destination = Arc::new(old_record.destination.with_merged_fields(removed_fields));
        let record = OutputRecord { destination, is_retired: true, ..new_record.clone() };
        let mut removal = OutputState::new(build_field_removal_id(&state.id), None, Some(record));
        removal.enqueue_tasks([Task::Sweep], Offset::default());
        self.refresher.abandon_all(&mut self.output_states);
        match removal_index {
            Some(removal_index) => self.output_states[removal_index] = removal,
            None => self.output_states.push(removal),
        }
        self.records_changed = true;
    }
}

/// Builds the error for the document `key`, which has data in `unowned_fields` that `output` would overwrite.
pub fn build_field_conflict_error(output: &Output, unowned_fields: &Destination, key: &[u8]) -> Error {
    let document = mapping::describe_key(&unowned_fields.format, key);
    let build_message = |document: &str| {
        let data_loss = match unowned_fields.format.merged_fields() {
            Some(fields) => {
                format!("overwrite `{}`, which documents such as {document} already have", fields.join("` or `"))
            }
            None => format!("replace whole documents, such as {document}"),
        };
        format!("this output shares its collection, and could now {data_loss}; nothing was changed")
    };
    Error::with_row_data(Disposition::Configuration, &document, build_message)
        .with_location(output.location.clone())
        .with_help(
            "revert the change, `exclude` or `rename` the column, or set `adopt = true` on the output if the \
             application does not need that data",
        )
}
