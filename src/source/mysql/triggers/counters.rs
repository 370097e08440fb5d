//! Reads the server's statement counters, which show whether DDL has run and whether a command is waiting.

use mysql_async::{Conn, prelude::Queryable};
use serde::{Deserialize, Serialize};

use crate::error::Result;

/// Asks every poller of the server to check its tables. It changes nothing and needs no privilege, but the server
/// counts it, and applications do not use it.
pub const CHECK_REQUEST_SQL: &str = "SHOW PRIVILEGES";
/// The maximum difference between two estimates of the same start time, in seconds.
const START_TIME_TOLERANCE: u64 = 5;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct ServerCounters {
    pub check_request_count: u64,
    /// The number of statements that may have changed a table, a trigger or a status table.
    pub ddl_count: u64,
    pub removals: RemovalCounters,
}

/// Counts the statements that can remove rows and leave the triggers in place. It is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RemovalCounters {
    /// The Unix time from which the server has counted.
    start_time: i64,
    truncate_count: u64,
    pub alter_count: u64,
}

impl RemovalCounters {
    /// Returns whether a statement that empties a table or a partition may have run between `earlier` and `self`.
    pub fn allows_removal_since(&self, earlier: &Self, is_partitioned: bool) -> bool {
        self.start_time.abs_diff(earlier.start_time) > START_TIME_TOLERANCE
            || self.truncate_count != earlier.truncate_count
            || (is_partitioned && self.alter_count != earlier.alter_count)
    }
}

impl ServerCounters {
    /// Reads the current counters. `previous` supplies the start time, unless the server has restarted.
    pub async fn fetch(conn: &mut Conn, previous: &Self) -> Result<Self> {
        const COUNTERS_SQL: &str = "SHOW GLOBAL STATUS WHERE Variable_name IN ('Uptime', 'Com_show_privileges', \
            'Com_truncate', 'Com_alter_table', 'Com_rename_table', 'Com_create_table', 'Com_drop_table', \
            'Com_drop_db', 'Com_create_trigger', 'Com_drop_trigger')";
        let mut counters = Self::default();
        for (name, value) in conn.query::<(String, u64), _>(COUNTERS_SQL).await? {
            match name.to_lowercase().as_str() {
                "uptime" => counters.removals.start_time = jiff::Timestamp::now().as_second() - value.cast_signed(),
                "com_show_privileges" => counters.check_request_count = value,
                name => {
                    counters.ddl_count += value;
                    match name {
                        "com_truncate" => counters.removals.truncate_count = value,
                        "com_alter_table" => counters.removals.alter_count = value,
                        _ => {}
                    }
                }
            }
        }
        if counters.removals.start_time.abs_diff(previous.removals.start_time) <= 1 {
            counters.removals.start_time = previous.removals.start_time;
        }
        Ok(counters)
    }
}
