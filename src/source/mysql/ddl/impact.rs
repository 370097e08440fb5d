//! Determines which stored values the operations of a DDL statement may have changed.

use super::{Operation, names::is_same_ignoring_case};
use crate::model::{AffectedColumns, Column, ColumnType, Table, ValueLimits};

/// Returns the columns whose values may differ after `operations`, which changed the definition from `old` to `new`.
pub fn find_affected_columns(old: &Table, new: &Table, operations: &[Operation]) -> AffectedColumns {
    // If unlogged DDL has dropped a foreign key, it is unknown which of the logged changes cascaded through it.
    if operations.iter().all(|operation| *operation == Operation::PossibleRebuild)
        && new.cascades.len() < old.cascades.len()
    {
        return AffectedColumns::All;
    }
    let mut names = Vec::new();
    for operation in operations {
        match operation {
            Operation::ChangeRows | Operation::Replace => return AffectedColumns::All,
            // The statement may add another column with the same name and type.
            Operation::DropColumn(name) => names.push(name.as_str()),
            Operation::RenameColumn { old_name, new_name } => names.extend([old_name.as_str(), new_name]),
            Operation::ModifyColumn { old_name, declaration } => {
                let old_column = old.find_column(old_name).map(|index| &old.columns[index]);
                let new_column = new.find_column(&declaration.name).map(|index| &new.columns[index]);
                let is_comparable = old_column.zip(new_column).is_some_and(|(old, new)| is_fully_described(old, new));
                let is_renamed = !is_same_ignoring_case(old_name, &declaration.name);
                if is_renamed || !is_comparable {
                    names.extend([old_name.as_str(), &declaration.name]);
                }
            }
            // The effect of these on values is visible in the two definitions.
            Operation::AddColumn(_)
            | Operation::AddUniqueKey { .. }
            | Operation::DropPrimaryKey
            | Operation::DropIndex
            | Operation::AddForeignKey(_)
            | Operation::DropForeignKey
            | Operation::SetDefaultCharset
            | Operation::ConvertCharset
            | Operation::Rebuild
            | Operation::PossibleRebuild
            | Operation::CreateIfMissing => {}
        }
    }
    if operations.iter().any(may_copy_rows) {
        names.extend(list_time_zone_dependent_columns(new));
    }
    AffectedColumns::Columns(names.into_iter().map(str::to_lowercase).collect()).with_changed_columns(old, new)
}

/// Returns whether `operations` on a parent table change the definition of a foreign key to its `parent_columns`.
pub fn changes_reference(operations: &[Operation], parent_columns: &[String]) -> bool {
    operations.iter().any(|operation| match operation.get_column_names() {
        Some((old_name, new_name)) => {
            !is_same_ignoring_case(old_name, new_name)
                && parent_columns.iter().any(|column| is_same_ignoring_case(column, old_name))
        }
        None => *operation == Operation::Replace,
    })
}

/// Returns whether `old` and `new` record every attribute through which a redeclaration can change a value.
fn is_fully_described(old: &Column, new: &Column) -> bool {
    match &old.kind {
        // The catalog omits labels, or replaces their characters with `?`, if it cannot represent them.
        ColumnType::Enum { labels, .. } | ColumnType::Set { labels, .. } => {
            !labels.is_empty() && !labels.iter().any(|label| label.contains('?'))
        }
        ColumnType::Vector | ColumnType::Unsupported { .. } => false,
        _ => old.limits.is_some() || new.limits.unwrap_or_default() == ValueLimits::default(),
    }
}

fn may_copy_rows(operation: &Operation) -> bool {
    match operation {
        Operation::AddColumn(declaration) => declaration.generated.is_some() || declaration.is_auto_increment,
        Operation::DropColumn(_)
        | Operation::RenameColumn { .. }
        | Operation::AddUniqueKey { .. }
        | Operation::DropIndex
        | Operation::DropForeignKey
        | Operation::SetDefaultCharset
        | Operation::CreateIfMissing => false,
        _ => true,
    }
}

/// Lists the stored generated columns that involve a TIMESTAMP. A table copy computes them in its session's time zone.
fn list_time_zone_dependent_columns(table: &Table) -> impl Iterator<Item = &str> {
    let is_timestamp = |index: &usize| matches!(table.columns[*index].kind, ColumnType::Timestamp { .. });
    let timestamps: Vec<_> = (0..table.columns.len()).filter(is_timestamp).collect();
    let columns = table.with_generated(&timestamps).into_iter().map(|index| &table.columns[index]);
    let is_virtual = |column: &Column| table.storage.session_dependent_columns.contains(&column.name);
    columns.filter(move |column| column.generated.is_some() && !is_virtual(column)).map(|column| column.name.as_str())
}
