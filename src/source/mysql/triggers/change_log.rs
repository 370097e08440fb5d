//! Reads pages of recorded changes from the managed status tables or from a user-defined one, and acknowledges them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mysql_async::{Conn, Row as DriverRow, Value as DriverValue, prelude::Queryable};

use super::{
    PollingConfig, StatusTable,
    captured_row::{CapturedRow, extract_key, parse_captured_row},
    schema::{CaptureState, MonitoredSchema, MonitoredTable},
    status_tables::StatusTables,
};
use crate::{
    error::{Error, Result},
    model::TableName,
    source::mysql::select::parse_text_value,
};

/// The maximum number of tables for which a warning is logged.
const MAX_WARNINGS: usize = 1_000;

/// One change of one row. A user-defined table does not record the operation, so both images have just the key.
pub struct RecordedChange {
    pub monitored: Arc<MonitoredTable>,
    pub old: Option<CapturedRow>,
    pub new: Option<CapturedRow>,
}

/// What one row of a status table contains.
pub enum LogEntry {
    Change(RecordedChange),
    /// A row of this table has changed, but the status row does not identify it.
    Unidentified(TableName),
    /// No output depends on the change, or its table is refreshed anyway.
    Ignored,
}

pub struct LogPage {
    pub entries: Vec<LogEntry>,
    pub size_in_bytes: usize,
    /// Whether no readable status table has any further row.
    pub is_last: bool,
}

pub enum ChangeLog {
    Managed(ManagedLog),
    External(ExternalLog),
}

pub struct ManagedLog {
    status_tables: StatusTables,
    /// For each of `status_tables`, the table whose changes it records. It is `None` for the base table.
    recorded_tables: Vec<Option<Arc<MonitoredTable>>>,
    /// The status table's index and the id of each entry of the last page.
    page_rows: Vec<(usize, u64)>,
}

pub struct ExternalLog {
    select: String,
    acknowledge: String,
    default_database: String,
    /// The highest row count of any poll. A poll that returns fewer rows has not reached the query's LIMIT.
    max_row_count: usize,
    page_ids: Vec<DriverValue>,
    reported_tables: BTreeSet<TableName>,
}

impl ChangeLog {
    pub fn new(config: &PollingConfig) -> Self {
        match &config.status_table {
            StatusTable::Managed(names) => Self::Managed(ManagedLog {
                status_tables: StatusTables::new(names.base_table.clone()),
                recorded_tables: Vec::new(),
                page_rows: Vec::new(),
            }),
            StatusTable::External { select, acknowledge } => Self::External(ExternalLog {
                select: select.clone(),
                acknowledge: acknowledge.clone(),
                default_database: config.server.database().unwrap_or_default().to_owned(),
                max_row_count: 1,
                page_ids: Vec::new(),
                reported_tables: BTreeSet::new(),
            }),
        }
    }

    pub fn set_schema(&mut self, schema: &MonitoredSchema) {
        let (Self::Managed(log), Some(installation)) = (self, &schema.installation) else { return };
        let mut tables_by_status_table = BTreeMap::new();
        for monitored in schema.tables.values() {
            tables_by_status_table.insert(monitored.name_status_table(&installation.names), monitored.clone());
        }
        let names = installation.list_polled_tables();
        log.recorded_tables = names.iter().map(|name| tables_by_status_table.remove(name)).collect();
        log.status_tables.set_tables(names);
    }

    /// Returns whether the last page omits changes of `table` because its status table is locked.
    pub fn is_blocked(&self, table: &MonitoredTable) -> bool {
        let Self::Managed(log) = self else { return false };
        table.get_status_table().is_some_and(|name| log.status_tables.is_blocked(name))
    }

    /// Returns the error that prevents the changes of `table` from being read.
    pub fn get_failure(&self, table: &MonitoredTable) -> Option<&Error> {
        let Self::Managed(log) = self else { return None };
        log.status_tables.get_failure(table.get_status_table()?)
    }

    /// Returns the oldest entries, at most `limit`.
    pub async fn read_page(&mut self, conn: &mut Conn, schema: &MonitoredSchema, limit: usize) -> Result<LogPage> {
        match self {
            Self::Managed(log) => log.read_page(conn, schema, limit).await,
            Self::External(log) => log.read_page(conn, schema, limit).await,
        }
    }

    /// Acknowledges the first `entry_count` entries of the last page.
    pub async fn acknowledge_entries(&mut self, conn: &mut Conn, entry_count: usize) -> Result<()> {
        match self {
            _ if entry_count == 0 => Ok(()),
            Self::Managed(log) => log.status_tables.delete_rows(conn, &log.page_rows[..entry_count]).await,
            Self::External(log) => log.acknowledge_entries(conn, entry_count).await,
        }
    }
}

impl ManagedLog {
    async fn read_page(&mut self, conn: &mut Conn, schema: &MonitoredSchema, limit: usize) -> Result<LogPage> {
        let rows = self.status_tables.read_rows(conn, limit).await?;
        self.page_rows = rows.iter().map(|row| (row.table_index, row.id)).collect();
        let mut entries = Vec::with_capacity(rows.len());
        for row in &rows {
            let monitored = if self.status_tables.is_base_table(row.table_index) {
                schema.tables.get(&TableName::new(get_text(&row.columns, 3), get_text(&row.columns, 4)))
            } else {
                self.recorded_tables[row.table_index].as_ref()
            };
            entries.push(monitored.map_or(LogEntry::Ignored, |monitored| parse_images(&row.columns, monitored)));
        }
        let size_in_bytes = rows.iter().map(|row| count_bytes(&row.columns)).sum();
        Ok(LogPage { entries, size_in_bytes, is_last: rows.len() < limit })
    }
}

fn parse_images(row: &DriverRow, monitored: &Arc<MonitoredTable>) -> LogEntry {
    let CaptureState::Active { omitted_columns, .. } = &monitored.capture else { return LogEntry::Ignored };
    let table = &monitored.table;
    let parse_image = |index| {
        let mut image = parse_captured_row(get_bytes(row, index)?, table);
        for column in omitted_columns {
            image[*column] = None;
        }
        Some(image)
    };
    let change = RecordedChange { monitored: monitored.clone(), old: parse_image(1), new: parse_image(2) };
    let has_key = |image: &CapturedRow| table.key.iter().all(|column| image[*column].is_some());
    let mut images = change.old.iter().chain(&change.new).peekable();
    if images.peek().is_some() && images.all(has_key) {
        LogEntry::Change(change)
    } else {
        LogEntry::Unidentified(table.name.clone())
    }
}

impl ExternalLog {
    async fn read_page(&mut self, conn: &mut Conn, schema: &MonitoredSchema, limit: usize) -> Result<LogPage> {
        let mut rows: Vec<DriverRow> =
            conn.query(&self.select).await.map_err(|error| Error::from(error).into_transient())?;
        let is_last = rows.len() < self.max_row_count && rows.len() <= limit;
        self.max_row_count = self.max_row_count.max(rows.len());
        rows.truncate(limit);
        self.page_ids = rows.iter().map(parse_row_id).collect();
        let entries = rows.iter().map(|row| self.parse_entry(row, schema)).collect();
        Ok(LogPage { entries, size_in_bytes: rows.iter().map(count_bytes).sum(), is_last })
    }

    fn parse_entry(&mut self, row: &DriverRow, schema: &MonitoredSchema) -> LogEntry {
        let text = get_text(row, 1);
        let name = match text.trim().split_once('.') {
            Some((database, table)) => TableName::new(database, table),
            None => TableName::new(&self.default_database, text.trim()),
        };
        let has_same_name = |other: &TableName| other.to_string().eq_ignore_ascii_case(&name.to_string());
        let find_case_insensitive = || schema.tables.values().find(|other| has_same_name(&other.table.name));
        let Some(monitored) = schema.tables.get(&name).or_else(find_case_insensitive) else {
            if self.record_warning(&name) {
                tracing::warn!("the status table has rows for {name}, which no mapping uses; they are acknowledged");
            }
            return LogEntry::Ignored;
        };

        let table = &monitored.table;
        let mut image = vec![None; table.columns.len()];
        for (index, &column) in table.key.iter().enumerate() {
            image[column] = get_bytes(row, 2 + index).and_then(|text| parse_text_value(text.to_vec(), table, column));
        }
        if extract_key(&image, table).is_some() {
            let old = Some(image.clone());
            return LogEntry::Change(RecordedChange { monitored: monitored.clone(), old, new: Some(image) });
        }
        if self.record_warning(&name) {
            let columns: Vec<_> = table.key.iter().map(|column| table.columns[*column].name.as_str()).collect();
            tracing::warn!(
                "a row of the status table does not contain a valid key of {name}, so that table is refreshed; \
                 after the id and the table, `select` must return {}",
                columns.join(", ")
            );
        }
        LogEntry::Unidentified(table.name.clone())
    }

    /// Returns whether a warning about `table` must be logged.
    fn record_warning(&mut self, table: &TableName) -> bool {
        self.reported_tables.len() < MAX_WARNINGS && self.reported_tables.insert(table.clone())
    }

    async fn acknowledge_entries(&mut self, conn: &mut Conn, entry_count: usize) -> Result<()> {
        let statement = conn.prep(self.acknowledge.replace(":ids", &vec!["?"; entry_count].join(","))).await?;
        conn.exec_drop(&statement, self.page_ids[..entry_count].to_vec()).await?;
        let affected_rows = conn.affected_rows();
        conn.close(statement).await?;
        if affected_rows == 0 {
            return Err(Error::transient("`acknowledge` has changed no row of the status table")
                .with_help("check it in [source], and that no other deployment polls this table"));
        }
        Ok(())
    }
}

pub fn get_bytes(row: &DriverRow, index: usize) -> Option<&[u8]> {
    if let Some(DriverValue::Bytes(bytes)) = row.as_ref(index) { Some(bytes) } else { None }
}

fn get_text(row: &DriverRow, index: usize) -> String {
    String::from_utf8_lossy(get_bytes(row, index).unwrap_or_default()).into_owned()
}

fn count_bytes(row: &DriverRow) -> usize {
    (0..row.len()).filter_map(|index| get_bytes(row, index)).map(<[u8]>::len).sum()
}

/// Returns the id of `row`. A numeric id is bound as an integer, because the server would compare its text as a double.
fn parse_row_id(row: &DriverRow) -> DriverValue {
    let parse_number = || str::from_utf8(get_bytes(row, 0)?).ok()?.parse().ok().map(DriverValue::UInt);
    let is_number = row.columns_ref()[0].column_type().is_numeric_type();
    if is_number && let Some(id) = parse_number() { id } else { row[0].clone() }
}
