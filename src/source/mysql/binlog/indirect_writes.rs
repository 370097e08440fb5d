//! Determines whether a write logged in statement format may have changed tables that it does not name.
//!
//! It can do so through a view, a stored function or a trigger. The catalog lists triggers only for an account with the
//! `TRIGGER` privilege. Without it, the performance schema lists every trigger loaded since the server started. If
//! neither can exclude a trigger, one is assumed to exist.

use std::collections::HashSet;

use mysql_async::prelude::Queryable;

use crate::{
    error::{Disposition, Error, Result},
    model::TableName,
    source::mysql::server::{Session, require_row},
};

pub struct IndirectWriteDetector {
    /// The lower-case names of views, stored functions and tables with triggers.
    object_names: HashSet<String>,
    has_trigger_privilege: bool,
}

impl IndirectWriteDetector {
    pub async fn load(session: &mut Session) -> Result<Self> {
        const OBJECT_NAMES_SQL: &str = "SELECT CAST(table_name AS BINARY) FROM information_schema.tables \
              WHERE table_type = 'VIEW' AND table_schema NOT IN ('sys', 'mysql') \
            UNION SELECT CAST(routine_name AS BINARY) FROM information_schema.routines \
              WHERE routine_type = 'FUNCTION' AND routine_schema <> 'sys' \
            UNION SELECT CAST(event_object_table AS BINARY) FROM information_schema.triggers";
        let names =
            session.conn.query_map(OBJECT_NAMES_SQL, |name: String| name.to_lowercase()).await?.into_iter().collect();
        let grants: Vec<String> = session.conn.query("SHOW GRANTS").await?;
        let mut global_grants = grants.iter().filter_map(|grant| Some(grant.split_once(" ON *.* ")?.0));
        Ok(Self {
            object_names: names,
            has_trigger_privilege: global_grants
                .any(|privileges| privileges.contains("TRIGGER") || privileges.contains("ALL PRIVILEGES")),
        })
    }

    /// Returns whether a statement may write indirectly. It contains `identifiers`, writes `tables` and ran at `time`.
    pub async fn may_write_indirectly(
        &self,
        session: &mut Session,
        identifiers: &[String],
        tables: &[TableName],
        time: u32,
    ) -> Result<bool> {
        if identifiers.iter().any(|identifier| self.object_names.contains(identifier)) {
            return Ok(true);
        }
        // The `mysql` database cannot have triggers. Amazon RDS logs its own writes to it in statement format.
        if self.has_trigger_privilege || tables.iter().all(|name| name.database == "mysql") {
            return Ok(false);
        }
        let may_have_triggers = match fetch_databases_with_triggers(session, time).await {
            Err(Error { disposition: Disposition::Configuration, .. }) | Ok(None) => true,
            Ok(Some(databases)) => tables.iter().any(|name| databases.contains(&name.database.to_lowercase())),
            Err(error) => return Err(error),
        };
        if may_have_triggers {
            tracing::warn!(
                "a write was logged as a statement and may have fired a trigger, so all tables are refreshed; \
                 grant the TRIGGER privilege on *.* to limit this to writes on tables that have triggers"
            );
        }
        Ok(may_have_triggers)
    }
}

/// Returns the databases with loaded triggers, or `None` unless the performance schema is complete since `time`.
async fn fetch_databases_with_triggers(session: &mut Session, time: u32) -> Result<Option<Vec<String>>> {
    const STATUS_SQL: &str = "SHOW GLOBAL STATUS WHERE variable_name IN ('Performance_schema_program_lost', 'Uptime')";
    const LOADED_TRIGGERS_SQL: &str = "SELECT DISTINCT object_schema FROM performance_schema.events_statements_summary_by_program \
                          WHERE object_type = 'TRIGGER'";
    let conn = &mut session.conn;
    let (is_enabled, now): (bool, i64) =
        require_row(conn.query_first("SELECT @@performance_schema, UNIX_TIMESTAMP()").await?)?;
    let status: Vec<(String, i64)> = conn.query(STATUS_SQL).await?;
    let is_complete =
        |(name, value): &(String, i64)| if name == "Uptime" { now - value <= time.into() } else { *value == 0 };
    if !is_enabled || !status.iter().all(is_complete) {
        return Ok(None);
    }
    Ok(Some(conn.query_map(LOADED_TRIGGERS_SQL, |database: String| database.to_lowercase()).await?))
}
