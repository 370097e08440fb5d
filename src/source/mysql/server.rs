//! Opens connections to the source.

mod jdbc;
mod tls;

use std::{sync::Arc, time::Duration};

use mysql_async::{Conn, Opts, OptsBuilder, Row, prelude::Queryable};

use self::tls::TlsPolicy;
use super::select;
use crate::{
    error::{Error, ErrorKind, Result},
    model::{Offset, Watermark, collation::CollationRegistry},
    util::{AdaptiveTimeout, ConnectionUrl, Tls},
};

/// Lifts the server's default limits on statements. Reads are bounded by their page size and by the client's timeout.
const LIMIT_OVERRIDES_SQL: &str = "SET max_join_size = 18446744073709551615, sql_safe_updates = 0, sql_auto_is_null = 0 \
    /*!50708 , max_execution_time = 0 */ /*M!100101 , max_statement_time = 0 */";
const MAX_PACKET_BYTES: usize = 1 << 30;
/// The multiple of `stall_timeout` that is allowed for loading schema metadata or collation tables.
const METADATA_TIMEOUT_FACTOR: u32 = 6;

/// The connection settings of a MySQL or MariaDB source.
#[derive(Clone)]
pub struct MySql {
    options: Opts,
    tls_policy: TlsPolicy,
    pub stall_timeout: Duration,
    pub collations: CollationRegistry,
}

fn build_url_error(reason: impl std::fmt::Display) -> Error {
    Error::configuration(format!("the source's URL is not valid: {reason}"))
        .with_help("write it as mysql://user:password@host:3306/database")
}

impl MySql {
    pub fn new(url: &str, stall_timeout: Duration) -> Result<Self> {
        let mut url = ConnectionUrl::parse(url).map_err(build_url_error)?;
        let tls_policy = TlsPolicy::extract_from_url(&mut url)?;
        if url.scheme.starts_with("jdbc:") {
            jdbc::convert_properties(&mut url)?;
        }
        url.scheme = "mysql".into();
        let options = Opts::from_url(&url.format_with_secrets()).map_err(build_url_error)?;
        if matches!(tls_policy, TlsPolicy::Required(_)) && options.socket().is_some() {
            return Err(Error::configuration("the source's URL enables TLS over a Unix socket")
                .with_help("remove either the `socket` option or the TLS options"));
        }
        let options = OptsBuilder::from_opts(options)
            // The socket path that a server reports may belong to another server on this machine.
            .prefer_socket(false)
            .max_allowed_packet(Some(MAX_PACKET_BYTES))
            // Only the driver's pool uses this value. If it is unset, the driver queries the server for it.
            .wait_timeout(Some(0))
            .stmt_cache_size(0)
            .tcp_nodelay(true)
            .init(vec![format!("{LIMIT_OVERRIDES_SQL}; {}", select::SESSION_INIT_SQL)]);
        Ok(Self { options: options.into(), tls_policy, stall_timeout, collations: CollationRegistry::default() })
    }

    pub fn database(&self) -> Option<&str> {
        self.options.db_name()
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.options.ip_or_hostname(), self.options.tcp_port())
    }

    pub fn request_timeout(&self) -> AdaptiveTimeout {
        AdaptiveTimeout::new(self.stall_timeout)
    }

    /// Returns a longer timeout for loading metadata, which is slow with many tables and is not retried.
    pub(super) fn metadata_timeout(&self) -> AdaptiveTimeout {
        AdaptiveTimeout::new(METADATA_TIMEOUT_FACTOR * self.stall_timeout)
    }

    pub async fn connect(&self) -> Result<Session> {
        // No default database is set: all generated SQL uses qualified names, and the URL's database may be dropped.
        let options = OptsBuilder::from_opts(self.options.clone()).db_name(None::<String>);
        let session = async { Session::from_connection(self.tls_policy.connect(options).await?).await };
        let result = self.request_timeout().await_response("the source", session).await;
        let context = format!("cannot connect to MySQL at {}", self.address());
        result.map_err(|error| classify_connection_error(error).with_context(context))
    }
}

/// Classifies an error that occurred before the session was ready, and that therefore concerns no particular query.
fn classify_connection_error(error: Error) -> Error {
    match error.kind {
        ErrorKind::Query | ErrorKind::Unavailable => error.with_kind(ErrorKind::Connection),
        _ => Tls::classify_error(error),
    }
}

/// A connection, with the identity and settings of the server that it is connected to.
///
/// Everything is queried, because a proxy sends its own version and connection id in the handshake.
pub struct Session {
    pub conn: Conn,
    /// The id of the connection in the server's process list.
    pub connection_id: u64,
    version: (u16, u16, u16),
    pub server_identity: Arc<str>,
    pub is_mariadb: bool,
    pub has_case_insensitive_names: bool,
    pub commits_in_order: bool,
}

impl Session {
    async fn from_connection(mut conn: Conn) -> Result<Self> {
        // MariaDB ignores versioned comments for MySQL 5.7 and later.
        const SERVER_INFO_SQL: &str = "SELECT @@version, @@lower_case_table_names, CONNECTION_ID() \
            /*M! , CONCAT('server_id ', @@server_id, ' on ', @@hostname, ':', @@port), 1 */ \
            /*!50700 , @@server_uuid, @@binlog_order_commits */";
        let row: Row = require_row(conn.query_first(SERVER_INFO_SQL).await?)?;
        let version: String = get_column(&row, 0)?;
        Ok(Self {
            conn,
            connection_id: get_column(&row, 2)?,
            version: parse_version(&version),
            server_identity: get_column::<String>(&row, 3)?.into(),
            is_mariadb: version.contains("MariaDB"),
            has_case_insensitive_names: get_column::<u8>(&row, 1)? != 0,
            commits_in_order: get_column(&row, 4)?,
        })
    }

    /// Returns whether the server is MySQL, not MariaDB, and has at least `version`.
    pub fn is_mysql_at_least(&self, version: (u16, u16, u16)) -> bool {
        !self.is_mariadb && self.version >= version
    }

    pub async fn fetch_binlog_status(&mut self) -> Result<Row> {
        let uses_new_syntax = self.is_mysql_at_least((8, 2, 0));
        let status =
            self.conn.query_first(if uses_new_syntax { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" });
        status.await?.ok_or_else(|| {
            Error::configuration("the source's binary log is disabled")
                .with_help("set log_bin, server_id and binlog_format=ROW in its configuration, and restart it")
        })
    }

    /// Returns the name and the end offset of the active binary log file.
    pub async fn fetch_active_log_file(&mut self) -> Result<(String, Offset)> {
        let status = self.fetch_binlog_status().await?;
        let file: String = get_column(&status, 0)?;
        let offset = Offset { major: parse_file_number(&file), minor: get_column(&status, 1)? };
        Ok((file, offset))
    }

    pub async fn fetch_high_watermark(&mut self) -> Result<Watermark> {
        Ok(Watermark { history_id: self.server_identity.clone(), offset: self.fetch_active_log_file().await?.1 })
    }

    /// Returns the names and sizes of the binary log files, oldest first.
    pub async fn list_log_files(&mut self) -> Result<Vec<(String, u64)>> {
        let files: Vec<Row> = self.conn.query("SHOW BINARY LOGS").await?;
        files.iter().map(|file| Ok((get_column(file, 0)?, get_column(file, 1)?))).collect()
    }
}

/// Returns the `server_id` in a MariaDB [`Session::server_identity`]. Returns `None` for MySQL, whose identity is a
/// UUID.
pub fn parse_server_id(server_identity: &str) -> Option<&str> {
    server_identity.split(' ').nth(1)
}

/// Parses the start of a version such as `8.0.36-log`. A part that is not a number is 0.
fn parse_version(version: &str) -> (u16, u16, u16) {
    let mut parts = version.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    let mut next_part = || parts.next().unwrap_or(0);
    (next_part(), next_part(), next_part())
}

pub fn parse_file_number(name: &str) -> u32 {
    name.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or(0)
}

pub fn require_row<T>(row: Option<T>) -> Result<T> {
    row.ok_or_else(|| Error::fatal("a query to the source returned no row, but one was expected"))
}

pub fn get_column<T: mysql_async::prelude::FromValue>(row: &Row, index: usize) -> Result<T> {
    row.get_opt(index).and_then(Result::ok).ok_or_else(|| {
        Error::fatal(format!("column {index} of a result from the source is missing or has an unexpected type"))
    })
}
