//! Validates the statements that poll and acknowledge changes by preparing them, without executing any.

use std::collections::BTreeSet;

use mysql_async::{Conn, prelude::Queryable};

use super::{
    schema::MonitoredSchema,
    statement_error::{LOCK_TIMEOUT_SQL, StatementOutcome},
};
use crate::{
    error::{Disposition, Error, Result},
    source::mysql::select::quote_table,
};

const STATEMENT_HELP: &str =
    "`select` must return an id, a table name and the row's key; `acknowledge` must contain :ids";
const GRANTS_HELP: &str = "the account needs SELECT and DELETE on each status table";

/// Returns an error for each managed status table that the account cannot poll.
pub async fn check_grants(conn: &mut Conn, schema: &MonitoredSchema) -> Result<Vec<Error>> {
    conn.query_drop(LOCK_TIMEOUT_SQL).await?;
    let status_tables: BTreeSet<_> = schema.tables.values().filter_map(|table| table.get_status_table()).collect();
    let mut errors = Vec::new();
    for name in status_tables {
        let sql = format!("DELETE FROM {} WHERE id = 0 AND old_row = new_row", quote_table(name));
        match StatementOutcome::classify(conn.prep(sql).await)? {
            StatementOutcome::Completed(statement) => conn.close(statement).await?,
            // One lock suggests more, and the poller reports a missing privilege too.
            StatementOutcome::Blocked => break,
            StatementOutcome::Failed(error) => errors.push(explain_failure(error, GRANTS_HELP)),
        }
    }
    Ok(errors)
}

/// Returns the first error in the statements of a user-defined status table.
pub async fn check_statements(conn: &mut Conn, select: &str, acknowledge: &str) -> Result<Option<Error>> {
    for (sql, min_column_count) in [(select.to_owned(), 3), (acknowledge.replace(":ids", "?"), 0)] {
        match StatementOutcome::classify(conn.prep(sql).await)? {
            StatementOutcome::Completed(statement) if statement.num_columns() < min_column_count => {
                let error = Error::configuration("`select` in [source] returns too few columns");
                return Ok(Some(error.with_help(STATEMENT_HELP)));
            }
            StatementOutcome::Failed(error) => return Ok(Some(explain_failure(error, STATEMENT_HELP))),
            StatementOutcome::Completed(_) | StatementOutcome::Blocked => {}
        }
    }
    Ok(None)
}

fn explain_failure(error: Error, help: &str) -> Error {
    error.with_disposition(Disposition::Configuration).with_context("the status table cannot be polled").with_help(help)
}
