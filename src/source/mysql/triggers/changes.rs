//! Converts recorded changes into row images, with the uncaptured columns read from the source table.
//!
//! The row that is read may be newer than the change, and status tables are not read in one order. An image is therefore
//! written to an entry only if it matches the current row. Otherwise the lane reads the row again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mysql_async::Conn;

use super::{
    captured_row::extract_key,
    change_log::{LogEntry, RecordedChange},
    images::{ChangedRow, CurrentRows, RowImage},
    monitor::Monitor,
    schema::{CaptureState, MonitoredTable},
    statement_error::StatementOutcome,
};
use crate::{
    error::{Error, Result},
    model::{Key, PageQuery, RowFilter, Selection, TableName},
    source::mysql::{charset::Charsets, select},
};

/// The current rows of the tables that could be read.
pub type RowsByTable = BTreeMap<TableName, CurrentRows>;

/// Reads the rows that `entries` have written. Returns `None` if they do not fit in one page.
pub async fn fetch_current_rows(
    conn: &mut Conn,
    charsets: &Charsets,
    entries: &[LogEntry],
) -> Result<Option<RowsByTable>> {
    let mut keys_by_table = BTreeMap::<_, (&MonitoredTable, BTreeSet<Key>)>::new();
    for entry in entries {
        let LogEntry::Change(RecordedChange { monitored, new: Some(new), .. }) = entry else { continue };
        let usage = &monitored.usage;
        let is_needed = usage.has_entries
            || matches!(monitored.capture, CaptureState::External)
            || usage.output_columns.iter().any(|column| new[*column].is_none());
        if is_needed && let Some(key) = extract_key(new, &monitored.table) {
            keys_by_table.entry(&monitored.table.name).or_insert((monitored, BTreeSet::new())).1.insert(key);
        }
    }
    let mut rows_by_table = BTreeMap::new();
    for (name, (MonitoredTable { table, usage, capture, .. }, keys)) in keys_by_table {
        let limit = keys.len() + 1;
        let columns = usage.output_columns.iter().copied().collect();
        let selection = Arc::new(Selection { table: table.clone(), columns, joins: Vec::new() });
        let values = keys.into_iter().collect();
        let filter = RowFilter::Matching { path: Vec::new(), columns: table.key.clone(), values };
        let request = PageQuery { selection, filter, after_key: None };
        let result = select::read_page(conn, charsets, &request, limit).await;
        let chunk = match StatementOutcome::classify(result)? {
            StatementOutcome::Completed(chunk) => chunk,
            // Only the table itself shows whether a row in a user-defined status table stands for a delete.
            StatementOutcome::Blocked if matches!(capture, CaptureState::External) => {
                return Err(Error::transient(format!("{name} is locked by another session")));
            }
            // The lane reads the rows later, and a lasting error stops only their outputs.
            StatementOutcome::Blocked | StatementOutcome::Failed(_) => continue,
        };
        if chunk.next_key.is_none() {
            rows_by_table.insert(name.clone(), CurrentRows::new(chunk.rows, table));
        } else if entries.len() > 1 {
            return Ok(None);
        }
    }
    Ok(Some(rows_by_table))
}

/// Builds the images of `entries`, and reports the entries to `monitor`.
pub fn build_changed_rows(
    entries: Vec<LogEntry>,
    mut rows_by_table: RowsByTable,
    monitor: &mut Monitor,
) -> Vec<ChangedRow> {
    let mut changed_rows = Vec::with_capacity(entries.len());
    let mut external_tables = BTreeMap::new();
    let mut cascade_parents = BTreeSet::new();
    for entry in entries {
        let RecordedChange { monitored, old, new } = match entry {
            LogEntry::Change(change) => change,
            LogEntry::Unidentified(table) => {
                monitor.record_unidentified_change(&table);
                continue;
            }
            LogEntry::Ignored => continue,
        };
        let table = &monitored.table;
        let is_external = matches!(monitored.capture, CaptureState::External);
        let [old_key, mut new_key] = [&old, &new].map(|row| extract_key(row.as_ref()?, table));
        let has_new_values = old.is_some() && old != new;
        if (has_new_values || is_external) && !cascade_parents.contains(&table.name) {
            cascade_parents.insert(table.name.clone());
            monitor.record_cascade(&table.name);
        }

        let current_rows = rows_by_table.get_mut(&table.name);
        if is_external && current_rows.is_none() {
            monitor.record_unidentified_change(&table.name);
            continue;
        }
        let current_row = current_rows.zip(new_key.as_ref()).and_then(|(rows, key)| rows.take(key));
        // MariaDB fires a trigger even for a row that UPDATE IGNORE skips.
        let mut is_unconfirmed = has_new_values;
        let new_image = match (new, current_row) {
            (Some(captured), Some(current_row)) if is_external || current_row.matches_captured(&captured) => {
                Some(current_row)
            }
            // A user-defined table does not record the operation, so a missing row is treated as deleted.
            (_, None) if is_external => {
                new_key = None;
                None
            }
            // A message must have the captured values, even if the row has changed again.
            (captured, _) => {
                is_unconfirmed |= monitored.usage.has_entries && !table.key.is_empty();
                captured.map(RowImage::Captured)
            }
        };
        monitor.record_change(&monitored, old_key.as_ref(), new_key.as_ref());
        changed_rows.push((table.clone(), old.map(RowImage::Captured), new_image, is_unconfirmed));
        if is_external {
            external_tables.insert(table.name.clone(), table.clone());
        }
    }
    // Under the server's collation, a key in a user-defined table may match a row whose key has different bytes.
    for (name, table) in external_tables {
        let unmatched_rows = rows_by_table.get(&name).into_iter().flat_map(CurrentRows::iter_unmatched);
        changed_rows.extend(unmatched_rows.map(|row| (table.clone(), None, Some(row), false)));
    }
    changed_rows
}
