//! Separates the errors of one statement, which concern only its table, from those of the connection.

use mysql_async::Error as ClientError;

use crate::{
    error::{Error, ErrorKind, Result},
    source::mysql::error_code::{LOCK_DEADLOCK, LOCK_WAIT_TIMEOUT, QUERY_TIMEOUT, STATEMENT_TIMEOUT},
};

/// Sets the shortest timeout that MySQL allows. A poll that waits for a metadata lock delays all other tables, and DDL
/// that does so blocks all later queries on its table.
pub const LOCK_TIMEOUT_SQL: &str = "SET lock_wait_timeout = 1";

/// The result of a statement, after which the connection is still usable.
pub enum StatementOutcome<T> {
    Completed(T),
    /// Another session has locked a table.
    Blocked,
    Failed(Error),
}

impl<T> StatementOutcome<T> {
    /// Classifies `result`. Returns an error only if the connection cannot be used any longer.
    pub fn classify(result: Result<T, impl Into<Error>>) -> Result<Self> {
        let error: Error = match result {
            Ok(value) => return Ok(Self::Completed(value)),
            Err(error) => error.into(),
        };
        let is_statement_error = error.kind != ErrorKind::Connection
            && matches!(error.find_source(), Some(ClientError::Server(_) | ClientError::Other(_)));
        if is_lock_timeout(&error) {
            Ok(Self::Blocked)
        } else if is_statement_error {
            Ok(Self::Failed(error))
        } else {
            Err(error)
        }
    }
}

pub fn is_lock_timeout(error: &Error) -> bool {
    matches!(get_error_code(error), Some(LOCK_WAIT_TIMEOUT | LOCK_DEADLOCK | QUERY_TIMEOUT | STATEMENT_TIMEOUT))
}

pub fn get_error_code(error: &Error) -> Option<u16> {
    if let ClientError::Server(server_error) = error.find_source()? { Some(server_error.code) } else { None }
}
