//! Classifies MySQL errors as transient or configuration errors.
//!
//! No error of the server is fatal. One that is not listed here has the kind `Query`, and is retried.

use mysql_async::{DriverError, Error as ClientError, IoError, ServerError};

use super::error_code::*;
use crate::error::{Disposition, Error, ErrorKind};

pub const GRANTS_HELP: &str = "GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO the account; \
    if it cannot have access to the binlog, see mode = \"triggers\" in docs/sources.md";
const CREDENTIALS_HELP: &str = "check the user and password in the source's URL, the account's hosts, \
    and whether it requires TLS (`tls_ca`) or a client certificate (`tls_cert`)";

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        let classified_error = match &error {
            ClientError::Server(server_error) => classify_server_error(server_error),
            ClientError::Io(IoError::Io(io_error)) => {
                Self::transient(io_error.to_string()).with_kind(ErrorKind::from_socket_error(io_error))
            }
            ClientError::Io(tls_error) => Self::transient(tls_error.to_string()).with_kind(ErrorKind::Tls),
            ClientError::Driver(DriverError::ConnectionClosed) => {
                Self::transient("the source closed the connection").with_kind(ErrorKind::Connection)
            }
            ClientError::Driver(DriverError::NoClientSslFlagFromServer) => {
                Self::configuration("the URL enables TLS, but the server does not offer it")
                    .with_kind(ErrorKind::Tls)
                    .with_help(
                        "set ssl_cert and ssl_key in the server's configuration, or remove the URL's TLS options",
                    )
            }
            ClientError::Driver(DriverError::UnknownAuthPlugin { name }) => build_login_plugin_error(name).with_help(
                "check the user name; if it is correct, run ALTER USER … IDENTIFIED WITH caching_sha2_password BY '…' \
                 (on MySQL 5.7 and MariaDB, use mysql_native_password)",
            ),
            ClientError::Driver(DriverError::MysqlOldPasswordDisabled) => {
                build_login_plugin_error("mysql_old_password").with_help("set the account's password again")
            }
            ClientError::Driver(DriverError::CleartextPluginDisabled) => {
                Self::configuration("the account's login plugin requires the password in clear text")
                    .with_kind(ErrorKind::Authentication)
                    .with_help("add `enable_cleartext_plugin=true` and `tls=true` to the source's URL")
            }
            // The driver's own message could include the packet's contents, so it is replaced.
            ClientError::Driver(DriverError::UnexpectedPacket { .. } | DriverError::PacketOutOfOrder) => {
                Self::transient("the source sent an unexpected packet").with_kind(ErrorKind::Protocol)
            }
            // The driver's message may quote a row that it could not convert.
            other => Self::transient("the MySQL client has failed")
                .with_kind(ErrorKind::Query)
                .with_unredacted_message(other.to_string()),
        };
        classified_error.with_source(error)
    }
}

impl Error {
    /// Converts an error from user-supplied SQL, in which invalid SQL or an unknown identifier is a configuration error.
    pub(super) fn from_statement(error: ClientError) -> Self {
        /// The SQLSTATE class of syntax errors and access rule violations.
        const INVALID_SQL_CLASS: &str = "42";
        let is_invalid_sql = matches!(&error, ClientError::Server(error) if error.state.starts_with(INVALID_SQL_CLASS));
        let error = Self::from(error);
        match error.kind {
            ErrorKind::Query if is_invalid_sql => error.with_disposition(Disposition::Configuration),
            ErrorKind::NotFound => error.with_disposition(Disposition::Configuration),
            _ => error,
        }
    }
}

fn build_login_plugin_error(plugin: &str) -> Error {
    Error::configuration(format!("the server asks for the login plugin `{plugin}`, which is not supported"))
        .with_kind(ErrorKind::Authentication)
}

fn classify_server_error(ServerError { code, message, .. }: &ServerError) -> Error {
    let build_message = |message: &str| format!("{message} (MySQL error {code})");
    // For messages that may quote a row value or the account's name.
    let build_redacted = |disposition, kind| Error::with_row_data(disposition, message, build_message).with_kind(kind);
    let build_transient = |kind| Error::transient(build_message(message)).with_kind(kind);
    match *code {
        ACCESS_DENIED
        | HOST_NOT_PRIVILEGED
        | ACCESS_DENIED_NO_PASSWORD
        | MUST_CHANGE_PASSWORD
        | MUST_CHANGE_PASSWORD_LOGIN
        | ACCOUNT_HAS_BEEN_LOCKED
        | ACCOUNT_LOCKED => {
            build_redacted(Disposition::Configuration, ErrorKind::Authentication).with_help(CREDENTIALS_HELP)
        }
        DBACCESS_DENIED | TABLEACCESS_DENIED | COLUMNACCESS_DENIED | SPECIFIC_ACCESS_DENIED => {
            build_redacted(Disposition::Configuration, ErrorKind::PermissionDenied).with_help(GRANTS_HELP)
        }
        SECURE_TRANSPORT_REQUIRED => Error::configuration(build_message(message))
            .with_kind(ErrorKind::Tls)
            .with_help("add `tls=true` to the source's URL, or `tls_ca` for a private CA"),
        NO_BINARY_LOGGING => Error::configuration(build_message(message))
            .with_help("set log_bin in the source's configuration, and restart it"),
        // DDL has just removed or changed a table or column. The change stream will reach that DDL.
        BAD_DB | BAD_FIELD | NO_SUCH_TABLE => build_transient(ErrorKind::NotFound),
        TABLE_DEF_CHANGED | TABLESPACE_DISCARDED => build_transient(ErrorKind::Unavailable),
        // The server has exhausted a resource, such as disk space, memory or connections.
        FILE_WRITE
        | OS_OUT_OF_MEMORY
        | DISK_FULL
        | OUT_OF_MEMORY
        | OUT_OF_SORT_MEMORY
        | CON_COUNT
        | OUT_OF_RESOURCES
        | RECORD_FILE_FULL
        | HOST_IS_BLOCKED
        | CANT_CREATE_THREAD
        | TOO_MANY_USER_CONNECTIONS
        | USER_LIMIT_REACHED
        | MAX_PREPARED_STMT_COUNT_REACHED => build_transient(ErrorKind::Unavailable),
        // The server is starting or stopping, or has closed the connection.
        HANDSHAKE
        | UNKNOWN_COM
        | SERVER_SHUTDOWN
        | ABORTING_CONNECTION..=NET_WRITE_INTERRUPTED
        | NEW_ABORTING_CONNECTION
        | CONNECTION_KILLED
        | SERVER_OFFLINE_MODE
        | SERVER_ISNT_AVAILABLE
        | SESSION_WAS_KILLED
        | CLIENT_INTERACTION_TIMEOUT => build_redacted(Disposition::Transient, ErrorKind::Connection),
        // The statement was killed, timed out, failed to get a lock or must be prepared again.
        LOCK_WAIT_TIMEOUT | LOCK_DEADLOCK | UNKNOWN_STMT_HANDLER | QUERY_INTERRUPTED | NEED_REPREPARE
        | STATEMENT_TIMEOUT | QUERY_TIMEOUT => build_transient(ErrorKind::Unavailable),
        // The binary log changed while it was being read. Reconnecting determines how it changed.
        SOURCE_FATAL_ERROR_READING_BINLOG => build_transient(ErrorKind::LogUnreadable),
        FILE_NOT_FOUND | ERROR_WHEN_EXECUTING_COMMAND | UNKNOWN_TARGET_BINLOG => {
            build_transient(ErrorKind::Unavailable)
        }
        // A proxy has no connection to the server. It reports that with a client's error code or with its own.
        CLIENT_UNKNOWN_ERROR..=CLIENT_MAX_ERROR | PROXY_FIRST_ERROR..=PROXY_LAST_ERROR => {
            build_redacted(Disposition::Transient, ErrorKind::Unavailable)
        }
        _ => build_redacted(Disposition::Transient, ErrorKind::Query),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_server_error(code: u16, message: &str) -> Error {
        ClientError::Server(ServerError { code, message: message.into(), state: "HY000".into() }).into()
    }

    #[test]
    fn message_with_unknown_code_is_row_data() {
        let error = convert_server_error(1292, "Incorrect value: ada@example.com");
        assert_eq!(error.to_string(), "Incorrect value: ada@example.com (MySQL error 1292)");
        assert_eq!(error.redacted().to_string(), "… (MySQL error 1292)");
    }

    #[test]
    fn kind_depends_on_code_and_not_on_message() {
        assert_eq!(convert_server_error(1236, "").kind, ErrorKind::LogUnreadable);
        assert_eq!(convert_server_error(1292, "Incorrect value: 'error 1236'").kind, ErrorKind::Query);
    }

    #[test]
    fn no_code_is_fatal() {
        for code in 0..=u16::MAX {
            assert_ne!(convert_server_error(code, "").disposition, Disposition::Fatal, "{code}");
        }
    }
}
