//! Checks that the server can evaluate a join, and that it can use indexes to do so.

use super::unique::format_column_list;
use crate::{
    error::Error,
    mapping::parse::{Name, Span},
    model::{ColumnPair, Incomparable, Join, Table},
};

/// Fails if the columns of `pair`, which belong to `joined_table` and `parent_table`, cannot be joined.
pub fn require_comparable(
    pair: ColumnPair,
    joined_table: &Table,
    parent_table: &Table,
    span: &Span,
) -> Result<(), Error> {
    let Err(incomparable) = pair.resolve_comparison() else { return Ok(()) };
    const TYPE_HELP: &str = "give both columns the same type, or join on a generated column that converts one of them";
    let (reason, help) = match (incomparable, pair.parent.kind.collation(), pair.joined.kind.collation()) {
        (Incomparable::Charsets, Some(parent), Some(joined)) => (
            format!("the server cannot compare {} text with {} text", parent.charset, joined.charset),
            "convert one of the columns to utf8mb4, or join on a generated column with that character set",
        ),
        (Incomparable::TimeAndDate, ..) => {
            ("a comparison of a TIME with a date depends on the current date".to_owned(), TYPE_HELP)
        }
        _ => ("the server cannot compare their types".to_owned(), TYPE_HELP),
    };
    let message = format!(
        "{}.{} cannot be joined to {}.{}: {reason}",
        parent_table.name, pair.parent.name, joined_table.name, pair.joined.name
    );
    Err(span.build_error(message, help))
}

/// Returns a warning for each table that the server must scan for the join `name`.
pub fn find_scans(name: &Name, join: &Join, parent: &Table) -> Vec<Error> {
    let joined_table = &*join.selection.table;
    let (joined_columns, parent_columns): (Vec<_>, Vec<_>) = join.on.iter().copied().unzip();
    let change_description = format!("each change to {}", joined_table.name);
    let mut warnings = Vec::new();
    warnings.extend(check_index(name, joined_table, &joined_columns, &format!("each read of `{name}`")));
    warnings.extend(check_index(name, parent, &parent_columns, &change_description));
    if !join.iter_column_pairs(parent).any(ColumnPair::can_use_parent_index) {
        let message = format!(
            "`{name}` converts {} of {} to another type or collation, so {change_description} scans it",
            format_column_list(parent, &parent_columns),
            parent.name
        );
        warnings.push(name.span.build_error(message, "give the columns in `on` the same type and collation"));
    }
    warnings
}

/// Returns a warning that `operation` scans `table`, unless one of its indexes starts with one of `columns`.
fn check_index(name: &Name, table: &Table, columns: &[usize], operation: &str) -> Option<Error> {
    if table.indexes.iter().any(|index| index.first().is_some_and(|first| columns.contains(first))) {
        return None;
    }
    let columns = format_column_list(table, columns);
    let message = format!("{} has no index on {columns}, so {operation} scans it", table.name);
    Some(name.span.build_error(message, format!("ALTER TABLE {} ADD INDEX {columns}", table.name)))
}
