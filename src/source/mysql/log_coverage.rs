//! Determines whether the binary log contains every change to the tables that are followed.
//!
//! It does not if a database filter excludes them, or if the server applies another server's changes without logging
//! them. Both can begin at any time, so they are checked at each connection, periodically, and by `wait`.

use std::collections::BTreeSet;

use mysql_async::{Row, prelude::Queryable};

use super::server::{Session, get_column, require_row};
use crate::{
    error::{Error, ErrorKind, Result},
    model::Catalog,
};

pub struct LogCoverage {
    filter: DatabaseFilter,
    has_case_insensitive_filter: bool,
    logs_replicated_changes: bool,
    is_unlogged_replica: bool,
    /// Whether replicated changes are not logged, and the account may not list the stopped replication channels.
    pub may_have_hidden_channel: bool,
    /// A value that changes when the server acts as a replica. On MariaDB, it is `gtid_slave_pos`. MySQL has no such
    /// position without GTIDs, so there it is the number of times that replication was started.
    replica_position: String,
}

/// Each list is separated by commas.
#[derive(PartialEq)]
enum DatabaseFilter {
    None,
    Include(String),
    Exclude(String),
}

impl LogCoverage {
    pub async fn fetch(session: &mut Session) -> Result<Self> {
        let status = session.fetch_binlog_status().await?;
        let included_databases: String = get_column(&status, 2)?;
        let excluded_databases: String = get_column(&status, 3)?;
        let filter = if !included_databases.is_empty() {
            DatabaseFilter::Include(included_databases)
        } else if !excluded_databases.is_empty() {
            DatabaseFilter::Exclude(excluded_databases)
        } else {
            DatabaseFilter::None
        };
        let has_new_name = session.is_mysql_at_least((8, 0, 26));
        let setting_sql = if has_new_name { "SELECT @@log_replica_updates" } else { "SELECT @@log_slave_updates" };
        let logs_replicated_changes: bool = require_row(session.conn.query_first(setting_sql).await?)?;
        let is_unlogged_replica = if logs_replicated_changes { Some(false) } else { is_replica(session).await? };
        Ok(Self {
            filter,
            // MariaDB compares the filter's names byte by byte, whatever `lower_case_table_names` is.
            has_case_insensitive_filter: session.has_case_insensitive_names && !session.is_mariadb,
            logs_replicated_changes,
            is_unlogged_replica: is_unlogged_replica == Some(true),
            may_have_hidden_channel: is_unlogged_replica.is_none(),
            replica_position: fetch_replica_position(session).await?,
        })
    }

    /// Returns `replica_position` if replicated changes are not logged.
    pub fn unlogged_replica_position(&self) -> Option<&str> {
        if self.logs_replicated_changes { None } else { Some(&self.replica_position) }
    }

    /// Returns whether the server has acted as a replica since its `replica_position` was `recorded_position`.
    pub fn has_replicated_since(&self, recorded_position: &str) -> bool {
        // A restart resets MySQL's counter to zero.
        self.replica_position != recorded_position && self.replica_position != "0"
    }

    /// Returns whether the log omits the same changes in both states.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.filter == other.filter
            && self.is_unlogged_replica == other.is_unlogged_replica
            && self.unlogged_replica_position() == other.unlogged_replica_position()
    }

    pub fn has_filter(&self) -> bool {
        self.filter != DatabaseFilter::None
    }

    /// Returns an error for each reason why the log omits changes to the tables in `catalog` or to their cascade parents.
    pub fn find_errors(&self, catalog: &Catalog) -> Vec<Error> {
        let parents = catalog.values().flat_map(|table| &table.cascades).map(|cascade| &cascade.parent);
        let databases: BTreeSet<_> = catalog.keys().chain(parents).map(|name| name.database.as_str()).collect();
        let mut errors: Vec<_> = databases.into_iter().filter_map(|name| self.find_filter_error(name)).collect();
        if self.is_unlogged_replica {
            errors.push(build_unlogged_replica_error());
        }
        errors
    }

    /// Returns a warning if there is a filter, because it also omits some statements on the databases that it admits.
    pub fn build_filter_warning(&self) -> Option<Error> {
        let (setting, default_database) = match &self.filter {
            DatabaseFilter::None => return None,
            DatabaseFilter::Include(list) => (format!("binlog-do-db={list}"), "is not in that list"),
            DatabaseFilter::Exclude(list) => (format!("binlog-ignore-db={list}"), "is in that list"),
        };
        let message = format!(
            "the source has {setting}, so it does not log TRUNCATE and other DDL from a session whose default \
             database {default_database}"
        );
        Some(Error::configuration(message).with_help("remove the setting, or run USE on a table's database before DDL"))
    }

    fn find_filter_error(&self, database: &str) -> Option<Error> {
        let setting = match &self.filter {
            DatabaseFilter::Include(list) if !self.is_listed(database, list) => format!("binlog-do-db={list}"),
            DatabaseFilter::Exclude(list) if self.is_listed(database, list) => format!("binlog-ignore-db={list}"),
            DatabaseFilter::None | DatabaseFilter::Include(_) | DatabaseFilter::Exclude(_) => return None,
        };
        let message = format!("the source's binary log excludes the database `{database}`, because of {setting}");
        let help = "change that setting, and restart the server; the log must include the mapped tables and every \
                    table from which a foreign key cascades into them";
        Some(Error::configuration(message).with_help(help))
    }

    fn is_listed(&self, database: &str, list: &str) -> bool {
        // A database name may itself contain a comma, so the list is not split.
        let delimit = |text: &str| {
            if self.has_case_insensitive_filter { format!(",{},", text.to_lowercase()) } else { format!(",{text},") }
        };
        delimit(list).contains(&delimit(database))
    }
}

pub fn build_unlogged_replica_error() -> Error {
    Error::configuration("the source is a replica that does not write replicated changes to its binary log")
        .with_help("set log_replica_updates=ON (log_slave_updates on MariaDB and older servers), and restart it")
}

async fn fetch_replica_position(session: &mut Session) -> Result<String> {
    const START_COUNT_SQL: &str = "SHOW GLOBAL STATUS WHERE variable_name IN ('Com_replica_start', 'Com_slave_start')";
    if session.is_mariadb {
        return require_row(session.conn.query_first("SELECT @@gtid_slave_pos").await?);
    }
    let counters: Vec<(String, u64)> = session.conn.query(START_COUNT_SQL).await?;
    Ok(counters.iter().map(|(_, count)| *count).max().unwrap_or(0).to_string())
}

/// Returns whether the server has a replication channel, or is one of several Galera nodes. Returns `None` if no
/// channel is running and the account may not list the others.
async fn is_replica(session: &mut Session) -> Result<Option<bool>> {
    const STATUS_SQL: &str = "SHOW GLOBAL STATUS WHERE variable_name IN ('Slaves_running', 'wsrep_cluster_size')";
    let status: Vec<(String, u64)> = session.conn.query(STATUS_SQL).await?;
    let shows_replication = |(name, count): &(String, u64)| match name.as_str() {
        "wsrep_cluster_size" => *count > 1,
        _ => *count > 0,
    };
    if status.iter().any(shows_replication) {
        return Ok(Some(true));
    }
    let channels_sql = if session.is_mariadb {
        "SHOW ALL SLAVES STATUS"
    } else if session.is_mysql_at_least((8, 0, 22)) {
        "SHOW REPLICA STATUS"
    } else {
        "SHOW SLAVE STATUS"
    };
    match session.conn.query::<Row, _>(channels_sql).await.map_err(Error::from) {
        // MariaDB requires SLAVE MONITOR. Without it, a stopped channel is detected once it applies a transaction.
        Err(error) if error.kind == ErrorKind::PermissionDenied && session.is_mariadb => Ok(None),
        channels => Ok(Some(!channels?.is_empty())),
    }
}
