//! Repairs the outputs that a cascade may have affected, when no index can name the child rows.
//!
//! Each output gets the least work that is correct for any set of child rows. In particular, a cascade that only
//! deletes rows needs a sweep but no load, so the other entries are neither deleted nor written.

use super::{
    Lane,
    dispatch_table::{CascadeRoute, DispatchTable, RootRoute},
};
use crate::model::{CascadeAction, Offset, TableName, Task};

/// What a cascade has done to the child rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChildChange {
    Deleted,
    /// At least one column of their foreign key was set to NULL.
    SetNull,
    /// They reference a new parent key, which is unknown.
    Reassigned,
    /// They reference a new parent key, under which they have been marked dirty.
    ReassignedAndMarked,
}

impl ChildChange {
    pub fn from_parent_delete(route: &CascadeRoute) -> Option<Self> {
        Some(if route.cascade.on_delete? == CascadeAction::Cascade { Self::Deleted } else { Self::SetNull })
    }

    pub fn from_parent_update(route: &CascadeRoute) -> Option<Self> {
        Some(if route.cascade.on_update? == CascadeAction::Cascade { Self::Reassigned } else { Self::SetNull })
    }
}

/// How the entries of an output may differ from the source.
#[derive(Clone, Copy, PartialEq)]
pub enum Staleness {
    /// Some entries have no row any more. All others are correct.
    OrphanEntries,
    AnyEntry,
}

pub struct StaleOutput {
    pub output: usize,
    pub staleness: Staleness,
    /// The table whose rows the cascade has changed.
    table: TableName,
    /// Whether the output reads `table` through a join.
    is_joined: bool,
}

impl Lane {
    /// Repairs every output that `change` to unknown child rows of `route` may have affected.
    pub(super) fn repair_after_cascade(&mut self, route: &CascadeRoute, change: ChildChange, since_offset: Offset) {
        for stale_output in list_stale_outputs(&self.dispatch_table, route, change) {
            self.repair_stale_output(&stale_output, since_offset);
        }
    }

    pub(super) fn repair_stale_output(&mut self, stale_output: &StaleOutput, since_offset: Offset) {
        let StaleOutput { output, staleness, table, is_joined } = stale_output;
        let state = &mut self.output_states[*output];
        match staleness {
            Staleness::OrphanEntries if state.is_warmed() => state.enqueue_tasks([Task::Sweep], since_offset),
            Staleness::OrphanEntries => state.enqueue_tasks([Task::SweepOrphans], since_offset),
            Staleness::AnyEntry => {
                let is_shard = !is_joined && state.plan().is_some_and(|plan| plan.roots.len() > 1);
                let reason = format!("rows of {table} changed with no row events");
                self.schedule_refresh(*output, &reason, is_shard.then(|| table.clone()), since_offset);
            }
        }
    }
}

/// Lists the outputs that `change` to the child rows of `route` can affect, directly or through further cascades.
pub fn list_stale_outputs<'a>(
    dispatch_table: &'a DispatchTable,
    route: &'a CascadeRoute,
    change: ChildChange,
) -> Vec<StaleOutput> {
    let mut stale_outputs = Vec::new();
    let mut cascades = vec![(route, change)];
    let mut next_index = 0;
    while let Some(&(route, change)) = cascades.get(next_index) {
        next_index += 1;
        let Some(child_routes) = dispatch_table.get(&route.child.name) else { continue };
        let changed_columns = route.child.with_generated(&route.cascade.columns);
        let is_changed = |columns: &[usize]| columns.iter().any(|column| changed_columns.contains(column));
        let mut add_output = |output, staleness, is_joined| {
            stale_outputs.push(StaleOutput { output, staleness, table: route.child.name.clone(), is_joined });
        };
        for root in &child_routes.roots {
            if let Some(staleness) = assess_root(root, change, is_changed) {
                add_output(root.output, staleness, false);
            }
        }
        for join in child_routes.joins.iter().filter(|join| !join.matches_foreign_key(&route.cascade)) {
            if change == ChildChange::Deleted || is_changed(&join.used_columns) {
                add_output(join.output, Staleness::AnyEntry, true);
            }
        }
        for next_route in &child_routes.cascades {
            let next_change = if change == ChildChange::Deleted {
                ChildChange::from_parent_delete(next_route)
            } else if next_route.referenced_columns.is_empty() || is_changed(&next_route.referenced_columns) {
                ChildChange::from_parent_update(next_route)
            } else {
                None
            };
            let Some(next_change) = next_change else { continue };
            if !cascades.iter().any(|&(route, change)| std::ptr::eq(route, next_route) && change == next_change) {
                cascades.push((next_route, next_change));
            }
        }
    }
    stale_outputs
}

/// Returns how `change` affects the entries of `root`. `is_changed` tests whether an update changes any given column.
fn assess_root(root: &RootRoute, change: ChildChange, is_changed: impl Fn(&[usize]) -> bool) -> Option<Staleness> {
    let selection = &root.plan.selection;
    match change {
        ChildChange::Reassigned if root.is_fk_index => Some(Staleness::AnyEntry),
        // The sweep of an index checks the row of each orphan entry, and adds the entry that replaces it.
        _ if root.is_fk_index => Some(Staleness::OrphanEntries),
        ChildChange::Deleted if root.plan.has_unique_key => Some(Staleness::OrphanEntries),
        ChildChange::Deleted => Some(Staleness::AnyEntry),
        _ if !root.owns_entries => Some(Staleness::AnyEntry),
        ChildChange::ReassignedAndMarked => is_changed(&root.plan.key_columns).then_some(Staleness::OrphanEntries),
        ChildChange::SetNull | ChildChange::Reassigned => {
            let join_columns: Vec<_> =
                selection.joins.iter().flat_map(|join| &join.on).map(|(_, parent_column)| *parent_column).collect();
            let is_read =
                is_changed(&selection.columns) || is_changed(&selection.table.key) || is_changed(&join_columns);
            is_read.then_some(Staleness::AnyEntry)
        }
    }
}
