//! Determines whether a schema change concerns an output that stores no rows: one that invalidates or sends messages.

use crate::{
    mapping::Plan,
    model::{AffectedColumns, Column, SchemaChange, Selection, TableName},
};

/// Returns the selections of `plan` that read the table `name`.
pub fn find_selections<'a>(plan: &'a Plan, name: &TableName) -> impl Iterator<Item = &'a Selection> {
    let selections = plan.roots.iter().flat_map(|root| root.selection.flatten_joins());
    selections.filter(move |selection| selection.table.name == *name)
}

/// Returns whether `change` may have rewritten values that the output's consumers have seen. A column that was only
/// added, dropped or renamed does not count.
pub fn rewrites_observed_values(change: &SchemaChange, old_plan: Option<&Plan>, plan: &Plan) -> bool {
    if change.affected_columns == AffectedColumns::All {
        return true;
    }
    let Some(old_selection) = old_plan.and_then(|old_plan| find_selections(old_plan, &change.name).next()) else {
        return false;
    };
    let is_rewritten = |column: &Column| {
        change.affected_columns.contains(&column.name) && old_selection.table.find_column(&column.name).is_some()
    };
    find_selections(plan, &change.name).any(|selection| {
        let columns = &selection.table.columns;
        // The application may have cached any column under an invalidated key.
        if plan.destination.format.invalidates() {
            return columns.iter().any(is_rewritten);
        }
        selection.columns.iter().any(|index| is_rewritten(&columns[*index]))
    })
}
