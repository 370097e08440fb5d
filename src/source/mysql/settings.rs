//! Checks the server settings and privileges that are required for the binary log to contain every change.

use mysql_async::prelude::Queryable;

use super::{
    binlog::BinlogDump,
    catalog, collation,
    error::GRANTS_HELP,
    log_coverage::{LogCoverage, build_unlogged_replica_error},
    server::{MySql, Session, require_row},
};
use crate::{
    error::{Disposition, Error, Result},
    model::{TableName, TablePattern},
    source::SchemaDiscovery,
};

impl MySql {
    pub async fn discover_schema(&self, patterns: &[TablePattern]) -> Result<SchemaDiscovery> {
        let (mut session, dump_session) = tokio::try_join!(self.connect(), self.connect())?;
        let discovery = async {
            let catalog = catalog::load_with_parents(&mut session.conn, patterns).await?;
            let table_names = catalog::list_table_names(&mut session.conn, patterns).await?;
            let mut discovery = SchemaDiscovery { catalog, table_names, ..SchemaDiscovery::default() };
            match self.check_settings(&mut session, dump_session, &mut discovery).await {
                Err(error) if error.disposition == Disposition::Configuration => discovery.errors.push(error),
                result => result?,
            }
            let is_mapped = |name: &TableName| patterns.iter().any(|pattern| pattern.matches(name));
            let parents = discovery.catalog.keys().filter(|name| !is_mapped(name)).cloned().collect();
            for (_, limitation) in catalog::find_tables_with_hidden_columns(&mut session.conn, parents).await? {
                let message = format!("{}, and its changes cascade into a mapped table", limitation.reason);
                discovery.errors.push(Error::configuration(message).with_help(limitation.help));
            }
            discovery.catalog.retain(|name, _| is_mapped(name));
            Ok(discovery)
        };
        self.metadata_timeout().await_response("the source", discovery).await
    }

    /// Adds the errors and warnings about the server's settings to `discovery`.
    async fn check_settings(
        &self,
        session: &mut Session,
        dump_session: Session,
        discovery: &mut SchemaDiscovery,
    ) -> Result<()> {
        let SchemaDiscovery { catalog, errors, warnings, .. } = discovery;
        let (format, row_image): (String, String) =
            require_row(session.conn.query_first("SELECT @@global.binlog_format, @@global.binlog_row_image").await?)?;
        for (name, value, required) in [("binlog_format", format, "ROW"), ("binlog_row_image", row_image, "FULL")] {
            if value != required {
                errors.push(Error::configuration(format!("the source has {name}={value}")).with_help(format!(
                    "run SET GLOBAL {name} = '{required}', and put {name}={required} in the server's configuration"
                )));
            }
        }

        let coverage = LogCoverage::fetch(session).await?;
        errors.extend(coverage.find_errors(catalog));
        warnings.extend(coverage.build_filter_warning());
        if coverage.may_have_hidden_channel && is_last_transaction_replicated(session).await? {
            errors.push(build_unlogged_replica_error());
        }

        let (file, _) = session.fetch_active_log_file().await?;
        let first_event = async { BinlogDump::open(self, dump_session, &file, 4, false).await?.next().await };
        match first_event.await {
            // The server reports a missing REPLICATION SLAVE privilege as "access denied", like a wrong password.
            Err(error) if error.disposition == Disposition::Configuration => errors
                .push(error.with_context("the account is not permitted to read the binary log").with_help(GRANTS_HELP)),
            other => drop(other?),
        }
        Ok(())
    }

    /// Loads the collation tables that newly compiled expressions need in order to compare text as the server does.
    pub async fn load_collations(&self) -> Result<()> {
        if !self.collations.has_unloaded_tables() {
            return Ok(());
        }
        let mut session = self.connect().await?;
        let load_future = collation::load_requested_collations(&mut session.conn, &self.collations);
        self.metadata_timeout().await_response("the source", load_future).await
    }
}

/// Returns whether MariaDB has applied a replicated transaction since it last logged one, as a stopped replica has.
async fn is_last_transaction_replicated(session: &mut Session) -> Result<bool> {
    const POSITION_SQL: &str = "SELECT @@gtid_slave_pos <> '' AND @@gtid_current_pos <> @@gtid_binlog_pos";
    require_row(session.conn.query_first(POSITION_SQL).await?)
}
