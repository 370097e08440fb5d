//! Migrates a checkpoint of version 0.1, which stored its foreign-key indexes in the target as *links*.
//!
//! The links are never read, because they can be incomplete: Redis may have evicted some, and those of a text foreign
//! key were not written if its mapping was added by a reload. The entries that this has left behind are repaired once.
//! The record of each set of links stays in the checkpoint until they are deleted, so the migration is resumable.

use std::collections::BTreeMap;

use super::{
    Lane,
    cascade_fallback::{ChildChange, Staleness, list_stale_outputs},
};
use crate::model::{INDEX_ID_PREFIX, Job, LINKS_ID_PREFIX, Offset, OutputRecord, Task};

/// Replaces the pending jobs of all links in `records` by the sweep that deletes them. Pending cascade events move to
/// the index that replaces the links.
pub fn replace_link_jobs(records: &BTreeMap<String, OutputRecord>, pending_jobs: &mut BTreeMap<String, Vec<Job>>) {
    for id in records.keys() {
        let Some(name) = id.strip_prefix(LINKS_ID_PREFIX) else { continue };
        let sweep = Job { since_offset: Offset::default(), task: Task::Sweep };
        let mut jobs = pending_jobs.insert(id.clone(), vec![sweep]).unwrap_or_default();
        jobs.retain(|job| matches!(job.task, Task::Cascade { .. }));
        if !jobs.is_empty() {
            pending_jobs.entry(format!("{INDEX_ID_PREFIX}{name}")).or_default().extend(jobs);
        }
    }
}

impl Lane {
    /// Retires all links, and schedules the repairs in the same checkpoint. The outputs must have been planned.
    pub(super) fn retire_links(&mut self) {
        let link_states = self.output_states.iter_mut().filter(|state| state.is_links());
        let mut had_links = false;
        for record in link_states.filter_map(|state| state.record.as_mut()) {
            had_links |= !std::mem::replace(&mut record.is_retired, true);
        }
        if had_links {
            tracing::info!("replacing the cascade links in the target by the local index");
            self.records_changed = true;
            self.repair_missed_cascades();
        }
    }

    /// Deletes the orphan entries of every output that relied on links. Other entries are refreshed only below a text
    /// foreign key, where they can be stale under any Redis or MongoDB settings.
    fn repair_missed_cascades(&mut self) {
        let dispatch_table = self.dispatch_table.clone();
        for route in dispatch_table.cascades() {
            let Some(fk_index) = &route.fk_index else { continue };
            let update = match ChildChange::from_parent_update(route) {
                _ if !route.update_requires_index => None,
                Some(ChildChange::Reassigned) => Some(ChildChange::ReassignedAndMarked),
                update => update,
            };
            for change in ChildChange::from_parent_delete(route).into_iter().chain(update) {
                for stale_output in list_stale_outputs(&dispatch_table, route, change) {
                    let state = &self.output_states[stale_output.output];
                    let is_suspect = stale_output.staleness == Staleness::OrphanEntries || fk_index.uses_collation();
                    if is_suspect && !state.is_fk_index() && !state.sends_messages() {
                        self.repair_stale_output(&stale_output, Offset::default());
                    }
                }
            }
        }
    }
}
