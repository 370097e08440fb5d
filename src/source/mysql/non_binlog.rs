//! Provides the server operations of the sources that do not read the binary log: triggers and queries.

use mysql_async::prelude::Queryable;

use super::server::{MySql, Session, parse_server_id, require_row};
use crate::{
    error::{Error, ErrorKind, Result},
    util::quote_identifier,
};

impl MySql {
    /// Connects and selects the URL's database, for user-supplied SQL that may contain unqualified names.
    pub(super) async fn connect_to_database(&self) -> Result<Session> {
        let mut session = self.connect().await?;
        if let Some(database) = self.database() {
            let select_database = session.conn.query_drop(format!("USE {}", quote_identifier(database)));
            self.request_timeout()
                .await_response("the source", async { select_database.await.map_err(Error::from_statement) })
                .await?;
        }
        Ok(session)
    }

    /// Returns `Some(error)` unless the session's server is `origin`, or has replicated from `origin` by GTID.
    pub(super) async fn check_source_identity(&self, session: &mut Session, origin: &str) -> Result<Option<Error>> {
        if *session.server_identity == *origin {
            return Ok(None);
        }
        let sql = if session.is_mariadb { "SELECT @@gtid_current_pos" } else { "SELECT @@global.gtid_executed" };
        let gtids: String = self
            .request_timeout()
            .await_response("the source", async { require_row(session.conn.query_first(sql).await?) })
            .await?;
        let has_replicated_from_origin = match parse_server_id(origin) {
            // MariaDB servers often all have server_id 1, so GTIDs count as evidence only if the two ids differ.
            Some(id) => parse_server_id(&session.server_identity) != Some(id) && gtids.contains(&format!("-{id}-")),
            None => gtids.contains(origin),
        };
        if has_replicated_from_origin {
            Ok(None)
        } else {
            Ok(Some(self.build_different_source_error(&session.server_identity, origin)))
        }
    }

    pub(super) fn build_different_source_error(&self, server: &str, origin: &str) -> Error {
        Error::fatal(format!(
            "the server at {} ({server}) is not the server that the targets were loaded from ({origin}), \
             and does not have their position",
            self.address()
        ))
        .with_kind(ErrorKind::DifferentSource)
        .with_help("check the source's URL; `replicate warm --accept-source` reloads the targets from this server")
    }
}
