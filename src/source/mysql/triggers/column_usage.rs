//! Determines which columns the outputs read, and which of them the triggers must capture.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    mapping::Output,
    model::{Catalog, TableName},
    source::compile_plans,
};

/// The columns of a table that entries depend on.
#[derive(Default)]
pub struct ColumnUsage {
    /// The columns whose current values are needed.
    pub output_columns: BTreeSet<usize>,
    /// The columns whose old values are needed too, and which a trigger must therefore capture.
    pub captured_columns: BTreeSet<usize>,
    /// Whether an output keeps an entry for each of the table's rows.
    pub has_entries: bool,
    /// Whether an output publishes a message for each of the table's changes.
    pub has_messages: bool,
}

/// Returns, for each table, the columns that its triggers must record and the columns that the outputs read.
pub fn collect_used_columns(outputs: &[Arc<Output>], catalog: &Catalog) -> BTreeMap<TableName, ColumnUsage> {
    let mut usage_by_table = BTreeMap::<_, ColumnUsage>::new();
    let mut record_columns = |table: &TableName, columns: &[usize]| {
        usage_by_table.entry(table.clone()).or_default().captured_columns.extend(columns)
    };
    let plans: Vec<_> = compile_plans(outputs, catalog).flatten().collect();
    for (plan, root) in plans.iter().flat_map(|plan| plan.roots.iter().map(move |root| (plan, root))) {
        // A message contains the complete old row, whereas other outputs need only the old key columns.
        let logged_selection =
            if plan.destination.format.sends_messages() { &root.selection } else { &root.key_selection };
        record_columns(&logged_selection.table.name, &logged_selection.columns);
        for parent in root.selection.flatten_joins() {
            for (join, (joined_column, parent_column)) in
                parent.joins.iter().flat_map(|join| join.on.iter().map(move |column_pair| (join, column_pair)))
            {
                record_columns(&join.selection.table.name, &[*joined_column]);
                record_columns(&parent.table.name, &[*parent_column]);
            }
        }
    }
    // Triggers do not fire for rows that a cascade changes, so those rows are derived from their parent's change.
    for (child, cascade) in
        catalog.values().flat_map(|child| child.cascades.iter().map(move |cascade| (child, cascade)))
    {
        record_columns(&child.name, &cascade.columns);
        if let Some(parent) = catalog.get(&cascade.parent) {
            let parent_columns: Vec<_> =
                cascade.parent_columns.iter().filter_map(|name| parent.find_column(name)).collect();
            record_columns(&parent.name, &parent_columns);
        }
    }
    for selection in plans.iter().flat_map(|plan| &plan.roots).flat_map(|root| root.selection.flatten_joins()) {
        usage_by_table.entry(selection.table.name.clone()).or_default().output_columns.extend(&selection.columns);
    }
    for (plan, root) in plans.iter().flat_map(|plan| plan.roots.iter().map(move |root| (plan, root))) {
        let usage = usage_by_table.entry(root.selection.table.name.clone()).or_default();
        usage.has_entries |= plan.destination.format.owns_entries();
        usage.has_messages |= plan.destination.format.sends_messages();
    }
    for (name, column_usage) in &mut usage_by_table {
        column_usage.captured_columns.extend(&catalog[name].key);
        column_usage.output_columns.extend(&column_usage.captured_columns);
    }
    usage_by_table
}
