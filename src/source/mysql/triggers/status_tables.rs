//! Reads and deletes the rows of the managed status tables.
//!
//! No statement waits for a locked table while it holds a lock that a write needs, and no transaction stays open between
//! two round trips. A table that is locked or that fails is skipped, so it does not delay the others.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use mysql_async::{Conn, Row as DriverRow, prelude::Queryable};

use super::statement_error::{StatementOutcome, get_error_code};
use crate::{
    error::{Error, Result},
    model::TableName,
    source::mysql::select::quote_table,
};

/// The maximum number of SELECTs in one UNION.
const MAX_UNION_SIZE: usize = 250;
/// The time after which a probe gives up waiting for a lock. MySQL's `lock_wait_timeout` is at least a second.
const PROBE_TIMEOUT_MILLIS: u32 = 100;
/// The interval at which one skipped table is probed although it is still in use, because it may be merely busy.
const BLOCKED_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum number of consecutive ids that are deleted as a range.
const MIN_RANGE_LENGTH: usize = 8;
/// The errors of a server that is read-only.
const READ_ONLY_CODES: [u16; 2] = [1290, 1836];

pub struct StatusRow {
    /// An index into `StatusTables::names`.
    pub table_index: usize,
    pub id: u64,
    /// The id, the old image and the new image. In the base table, the database and the table follow.
    pub columns: DriverRow,
}

/// The lowest and the highest id in a status table.
struct IdRange {
    table_index: usize,
    first: u64,
    last: u64,
}

pub struct StatusTables {
    base_table: TableName,
    /// The base table is last, if it exists.
    pub names: Vec<TableName>,
    /// The tables that another session has locked, in the order in which they are probed again.
    blocked_tables: VecDeque<TableName>,
    blocked_probe_time: Instant,
    /// The tables that are skipped until the next call of `set_tables`.
    failed_tables: BTreeMap<TableName, Error>,
    /// The ids that were acknowledged, but could not be deleted yet.
    undeleted_ids: BTreeMap<TableName, Vec<u64>>,
}

impl StatusTables {
    pub fn new(base_table: TableName) -> Self {
        Self {
            base_table,
            names: Vec::new(),
            blocked_tables: VecDeque::new(),
            blocked_probe_time: Instant::now(),
            failed_tables: BTreeMap::new(),
            undeleted_ids: BTreeMap::new(),
        }
    }

    pub fn set_tables(&mut self, names: Vec<TableName>) {
        self.blocked_tables.retain(|name| names.contains(name));
        self.undeleted_ids.retain(|name, _| names.contains(name));
        self.failed_tables.clear();
        self.names = names;
    }

    /// Returns whether the last read has skipped `name` because of a lock.
    pub fn is_blocked(&self, name: &TableName) -> bool {
        self.blocked_tables.contains(name) || self.blocked_tables.contains(&self.base_table)
    }

    pub fn get_failure(&self, name: &TableName) -> Option<&Error> {
        self.failed_tables.get(name)
    }

    pub fn is_base_table(&self, table_index: usize) -> bool {
        self.names[table_index] == self.base_table
    }

    /// Returns the oldest rows of all readable tables, at most `limit`. Those of the base table are first, because
    /// they precede a migration.
    pub async fn read_rows(&mut self, conn: &mut Conn, limit: usize) -> Result<Vec<StatusRow>> {
        let mut ranges = self.probe_tables(conn).await?;
        if self.blocked_tables.contains(&self.base_table) {
            return Ok(Vec::new());
        }
        ranges.sort_by_key(|range| (!self.is_base_table(range.table_index), range.first));
        let mut rows: Vec<StatusRow> = Vec::new();
        for IdRange { table_index, first, mut last } in ranges {
            if let Some(last_row) = rows.get(limit - 1) {
                if self.is_base_table(last_row.table_index) || last_row.id < first {
                    break;
                }
                last = last.min(last_row.id);
            }
            let name = self.names[table_index].clone();
            let name_columns = if self.is_base_table(table_index) { ", db, tbl" } else { "" };
            let sql = format!(
                "SELECT id, old_row, new_row{name_columns} FROM {} WHERE id BETWEEN {first} AND {last} \
                 ORDER BY id LIMIT {limit}",
                quote_table(&name)
            );
            let table_rows: Option<Vec<DriverRow>> = self.record_outcome(&name, conn.query(sql).await)?;
            let build_row =
                |columns: DriverRow| Some(StatusRow { table_index, id: columns.get_opt(0)?.ok()?, columns });
            rows.extend(table_rows.into_iter().flatten().filter_map(build_row));
            let base_index = self.names.iter().rposition(|name| *name == self.base_table);
            rows.sort_by_key(|row| (Some(row.table_index) != base_index, row.id));
            rows.truncate(limit);
        }
        Ok(rows)
    }

    /// Returns the range of ids of each table that is readable and not empty.
    async fn probe_tables(&mut self, conn: &mut Conn) -> Result<Vec<IdRange>> {
        self.release_blocked_tables(conn).await?;
        for name in self.undeleted_ids.keys().cloned().collect::<Vec<_>>() {
            if !self.is_skipped(&name)
                && let Some(ids) = self.undeleted_ids.remove(&name)
            {
                self.delete_table_rows(conn, name, ids).await?;
            }
        }
        let indexes: Vec<_> = (0..self.names.len()).filter(|index| !self.is_skipped(&self.names[*index])).collect();
        let mut ranges = Vec::new();
        for indexes in indexes.chunks(MAX_UNION_SIZE) {
            let result = fetch_id_ranges(conn, limit_duration(&self.build_probe(indexes))).await;
            if let StatementOutcome::Completed(found_ranges) = StatementOutcome::classify(result)? {
                ranges.extend(found_ranges);
                continue;
            }
            let used_tables = list_tables_in_use(conn).await?;
            for &index in indexes {
                let name = self.names[index].clone();
                if used_tables.contains(&name) && !self.probe_lock(conn, &name).await? {
                    continue;
                }
                let result = fetch_id_ranges(conn, self.build_probe(&[index])).await;
                ranges.extend(self.record_outcome(&name, result)?.into_iter().flatten());
            }
        }
        Ok(ranges)
    }

    async fn release_blocked_tables(&mut self, conn: &mut Conn) -> Result<()> {
        if self.blocked_tables.is_empty() {
            return Ok(());
        }
        let used_tables = list_tables_in_use(conn).await?;
        self.blocked_tables.retain(|name| used_tables.contains(name));
        if self.blocked_probe_time.elapsed() > BLOCKED_PROBE_INTERVAL
            && let Some(name) = self.blocked_tables.pop_front()
        {
            self.probe_lock(conn, &name).await?;
            self.blocked_probe_time = Instant::now();
        }
        Ok(())
    }

    /// Returns whether the table `name` can be opened, and skips it from now on if not. The probe reads no row, so it
    /// succeeds on a table that is only slow to read.
    async fn probe_lock(&mut self, conn: &mut Conn, name: &TableName) -> Result<bool> {
        let sql = limit_duration(&format!("SELECT 1 FROM {} LIMIT 0", quote_table(name)));
        Ok(self.record_outcome(name, conn.query_drop(sql).await)?.is_some())
    }

    fn build_probe(&self, indexes: &[usize]) -> String {
        let build_select =
            |index: &usize| format!("SELECT {index}, MIN(id), MAX(id) FROM {}", quote_table(&self.names[*index]));
        indexes.iter().map(build_select).collect::<Vec<_>>().join(" UNION ALL ")
    }

    fn is_skipped(&self, name: &TableName) -> bool {
        self.blocked_tables.contains(name) || self.failed_tables.contains_key(name)
    }

    /// Returns the value of a statement on the table `name`. If it failed, the table is skipped from now on.
    fn record_outcome<T>(&mut self, name: &TableName, result: mysql_async::Result<T>) -> Result<Option<T>> {
        match StatementOutcome::classify(result)? {
            StatementOutcome::Completed(value) => return Ok(Some(value)),
            StatementOutcome::Blocked => self.blocked_tables.push_back(name.clone()),
            StatementOutcome::Failed(error)
                if get_error_code(&error).is_some_and(|code| READ_ONLY_CODES.contains(&code)) =>
            {
                return Err(error.into_transient());
            }
            StatementOutcome::Failed(error) => {
                self.failed_tables.insert(name.clone(), error);
            }
        }
        Ok(None)
    }

    /// Deletes `rows`, each of which is a table's index and an id. The rows of a table that is locked are deleted
    /// before that table is read again.
    pub async fn delete_rows(&mut self, conn: &mut Conn, rows: &[(usize, u64)]) -> Result<()> {
        let mut ids_by_table = BTreeMap::<_, Vec<_>>::new();
        for (table_index, id) in rows {
            ids_by_table.entry(*table_index).or_default().push(*id);
        }
        let statements = ids_by_table.iter().flat_map(|(index, ids)| build_deletes(&self.names[*index], ids));
        let result = execute_transaction(conn, statements.collect()).await;
        if let StatementOutcome::Completed(()) = StatementOutcome::classify(result)? {
            return Ok(());
        }
        for (index, ids) in ids_by_table {
            self.delete_table_rows(conn, self.names[index].clone(), ids).await?;
        }
        Ok(())
    }

    async fn delete_table_rows(&mut self, conn: &mut Conn, name: TableName, ids: Vec<u64>) -> Result<()> {
        let result = execute_transaction(conn, build_deletes(&name, &ids)).await;
        if self.record_outcome(&name, result)?.is_none() {
            self.undeleted_ids.insert(name, ids);
        }
        Ok(())
    }
}

/// Makes the SELECT `sql` fail after `PROBE_TIMEOUT_MILLIS`.
fn limit_duration(sql: &str) -> String {
    let seconds = f64::from(PROBE_TIMEOUT_MILLIS) / 1000.0;
    let sql = sql.replacen("SELECT", &format!("SELECT /*+ MAX_EXECUTION_TIME({PROBE_TIMEOUT_MILLIS}) */"), 1);
    format!("/*M! SET STATEMENT max_statement_time = {seconds} FOR */ {sql}")
}

async fn fetch_id_ranges(conn: &mut Conn, sql: String) -> mysql_async::Result<Vec<IdRange>> {
    let rows: Vec<(usize, Option<u64>, Option<u64>)> = conn.query(sql).await?;
    let build_range = |(table_index, first, last): (_, Option<_>, Option<_>)| {
        Some(IdRange { table_index, first: first?, last: last? })
    };
    Ok(rows.into_iter().filter_map(build_range).collect())
}

/// Returns the tables that a session has locked, or that a running statement uses.
async fn list_tables_in_use(conn: &mut Conn) -> Result<BTreeSet<TableName>> {
    let rows: Vec<(String, String, u64, u64)> = conn.query("SHOW OPEN TABLES WHERE In_use > 0").await?;
    Ok(rows.into_iter().map(|(database, table, ..)| TableName::new(database, table)).collect())
}

async fn execute_transaction(conn: &mut Conn, statements: Vec<String>) -> mysql_async::Result<()> {
    let sql = format!("BEGIN; {}; COMMIT", statements.join("; "));
    let result = async { conn.query_iter(sql).await?.drop_result().await }.await;
    if result.is_err() {
        conn.query_drop("ROLLBACK").await?;
    }
    result
}

/// Builds statements that delete `ids`, and that lock neither another row nor a gap. With an `IN` list, the server may
/// scan the table, and lock the gap into which every trigger inserts.
fn build_deletes(status_table: &TableName, ids: &[u64]) -> Vec<String> {
    let table = quote_table(status_table);
    let mut statements = Vec::new();
    let mut single_ids = Vec::new();
    for run in ids.chunk_by(|previous, next| previous + 1 == *next) {
        if run.len() < MIN_RANGE_LENGTH {
            single_ids.extend(run.iter().map(|id| format!("SELECT {id} AS id")));
            continue;
        }
        // The LIMIT prevents the server from reading the row after the range.
        let row_count = run.len();
        let range = format!("id BETWEEN {} AND {}", run[0], run[row_count - 1]);
        statements.push(format!("DELETE FROM {table} WHERE {range} ORDER BY id LIMIT {row_count}"));
    }
    for selects in single_ids.chunks(MAX_UNION_SIZE) {
        statements.push(format!(
            "DELETE {table} FROM ({}) AS ids STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON {table}.id = ids.id",
            selects.join(" UNION ALL ")
        ));
    }
    statements
}
