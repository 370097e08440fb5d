//! Plans and executes the statements that install, migrate or remove the status tables and the triggers.
//!
//! The application keeps writing meanwhile, so every change must be recorded at every step:
//!
//! 1. The new triggers are created beside the old ones. They record nothing while their status table is missing.
//! 2. The status table is created, which enables all three of them at once.
//! 3. The old triggers are dropped. The changes since step 2 were recorded twice, and are delivered again in order.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use mysql_async::prelude::Queryable;

use super::{
    PollingConfig, StatusTable,
    ddl::{self, PlannedTrigger, TRIGGER_EVENTS},
    installation::{Installation, InstalledTrigger},
    schema::{MonitoredSchema, MonitoredTable},
    statement_error::{LOCK_TIMEOUT_SQL, get_error_code, is_lock_timeout},
};
use crate::{
    error::{Disposition, Error, ErrorKind, Result},
    model::{TableDefinitions, TableName},
    source::{
        CaptureInstaller,
        mysql::{error_code::TABLEACCESS_DENIED, select::quote_table, server::Session},
    },
};

const MAX_ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Collects the statements of an installation.
struct InstallationPlan<'a> {
    installation: &'a Installation,
    is_mariadb: bool,
    statements: Vec<String>,
    /// The installed triggers that are up to date, or that `statements` already drops.
    handled_triggers: BTreeSet<&'a TableName>,
}

impl<'a> InstallationPlan<'a> {
    fn add_table(&mut self, monitored: &MonitoredTable) {
        let installation = self.installation;
        let names = &installation.names;
        let table = &monitored.table.name;
        let engine = monitored.properties.select_status_engine();
        let status_table = monitored.name_status_table(names);
        let capture = installation.find_capture(table, engine);
        let columns: Vec<_> =
            monitored.usage.captured_columns.iter().map(|column| &monitored.table.columns[*column]).collect();

        let installed_triggers = installation.get_table_triggers(table);
        for (index, event) in TRIGGER_EVENTS.iter().enumerate() {
            // An entry is corrected by reading its row again, but a message cannot be withdrawn.
            let skip_condition = if self.is_mariadb && monitored.usage.has_messages && event.name == "UPDATE" {
                ddl::build_ignored_update_condition(&monitored.table)
            } else {
                None
            };
            let body = ddl::build_trigger_body(event, &columns, &status_table, skip_condition);
            let mut name = names.name_trigger(event.name, &body);
            if let Some(trigger) = installed_triggers.iter().find(|trigger| trigger.name.table.starts_with(&name)) {
                self.handled_triggers.insert(&trigger.name);
                continue;
            }
            if let Some(capture) = &capture {
                name += &format!("_{}", capture.triggers[index].id());
            }
            let name = TableName::new(&table.database, name);
            // A trigger that has moved with a renamed table keeps its name.
            self.drop_triggers(installation.iter_triggers().filter(|trigger| trigger.name == name));
            self.statements.push(ddl::build_create_trigger(&name, event, table, &body));
        }
        if !installation.status_tables.contains_key(&status_table) {
            let comment = names.build_status_comment(capture.is_some());
            self.statements.push(ddl::build_create_status_table(&status_table, engine, &comment));
        }
        self.drop_triggers(installed_triggers.iter());
    }

    fn drop_triggers(&mut self, triggers: impl Iterator<Item = &'a InstalledTrigger>) {
        for trigger in triggers {
            if self.handled_triggers.insert(&trigger.name) {
                self.statements.push(ddl::build_drop_trigger(&trigger.name));
            }
        }
    }
}

impl PollingConfig {
    async fn fetch_installation(&self, session: &mut Session) -> Result<(Vec<Arc<MonitoredTable>>, Installation)> {
        let build_external_error = || {
            Error::configuration("the status table and its triggers are user-defined")
                .with_help("remove `select` and `acknowledge` from [source] to use a managed status table")
        };
        if let StatusTable::External { .. } = self.status_table {
            return Err(build_external_error());
        }
        let schema = MonitoredSchema::fetch(&mut session.conn, self, &TableDefinitions::default()).await?;
        Ok((schema.tables.into_values().collect(), schema.installation.ok_or_else(build_external_error)?))
    }
}

#[async_trait]
impl CaptureInstaller for PollingConfig {
    async fn plan_installation(&self) -> Result<Vec<String>> {
        let mut session = self.server.connect().await?;
        let (tables, installation) = self.fetch_installation(&mut session).await?;
        let names = &installation.names;
        let mut plan = InstallationPlan {
            installation: &installation,
            is_mariadb: session.is_mariadb,
            statements: Vec::new(),
            handled_triggers: BTreeSet::new(),
        };
        if !installation.has_base_table {
            plan.statements.push(ddl::build_create_base_table(&names.base_table, &names.build_base_comment()));
        }
        let mut unused_tables: BTreeSet<_> = installation.status_tables.keys().collect();
        for monitored in &tables {
            plan.add_table(monitored);
            unused_tables.remove(&monitored.name_status_table(names));
        }
        plan.drop_triggers(installation.iter_triggers());
        plan.statements.extend(unused_tables.into_iter().map(ddl::build_drop_table));
        if !plan.statements.is_empty() {
            plan.statements.splice(..0, [ddl::SESSION_SQL, LOCK_TIMEOUT_SQL].map(String::from));
        }
        Ok(plan.statements)
    }

    async fn plan_removal(&self) -> Result<Vec<String>> {
        let mut session = self.server.connect().await?;
        let (tables, installation) = self.fetch_installation(&mut session).await?;
        let mut statements: Vec<_> =
            installation.iter_triggers().map(|trigger| ddl::build_drop_trigger(&trigger.name)).collect();
        statements.extend(installation.status_tables.keys().map(ddl::build_drop_table));
        let base_table = &installation.names.base_table;
        let mut names = tables.iter().map(|monitored| &monitored.table.name);
        match names.find(|name| installation.get_table_triggers(name).is_empty()) {
            _ if !installation.has_base_table => {}
            // A trigger of format 1 that is invisible to this account would fail without the base table.
            Some(name) => tracing::warn!(
                "no managed trigger on {name} is visible to this account; if none exists, DROP TABLE {}",
                quote_table(base_table)
            ),
            None => statements.push(ddl::build_drop_table(base_table)),
        }
        if !statements.is_empty() {
            statements.insert(0, LOCK_TIMEOUT_SQL.to_owned());
        }
        Ok(statements)
    }

    async fn execute_statements(&self, statements: &[String]) -> Result<()> {
        let mut session = self.server.connect().await?;
        let triggers: Vec<_> = statements.iter().filter_map(|statement| PlannedTrigger::parse(statement)).collect();
        check_insert_privileges(&mut session, &triggers).await?;
        for statement in statements {
            let Err(error) = execute_statement(&mut session, statement).await else { continue };
            // Without their status table, the new triggers would fail every write under `LOCK TABLES`.
            for trigger in triggers.iter().filter(|trigger| trigger.is_status_table_created_by(statement)) {
                if let Err(drop_error) = execute_statement(&mut session, &trigger.build_drop()).await {
                    tracing::warn!("cannot drop a trigger whose status table was not created: {drop_error}");
                }
            }
            return Err(error);
        }
        Ok(())
    }
}

/// Fails if the account may not insert into the status table of one of `triggers`, which would fail every write to the
/// trigger's table. The server checks the privilege before it reports that a status table does not exist yet.
async fn check_insert_privileges(session: &mut Session, triggers: &[PlannedTrigger<'_>]) -> Result<()> {
    let probes: BTreeSet<_> = triggers.iter().map(PlannedTrigger::build_privilege_probe).collect();
    for probe in probes {
        match session.conn.prep(probe.as_str()).await.map_err(Error::from) {
            Ok(prepared) => session.conn.close(prepared).await?,
            Err(error) if get_error_code(&error) == Some(TABLEACCESS_DENIED) => {
                return Err(explain_failure(error, &probe));
            }
            Err(_) => {}
        }
    }
    Ok(())
}

/// Executes `statement`, with up to `MAX_ATTEMPTS` attempts if it times out waiting for a lock.
async fn execute_statement(session: &mut Session, statement: &str) -> Result<()> {
    let mut attempt_count = 1;
    while let Err(error) = session.conn.query_drop(statement).await.map_err(Error::from) {
        if !is_lock_timeout(&error) || attempt_count == MAX_ATTEMPTS {
            return Err(explain_failure(error, statement));
        }
        attempt_count += 1;
        tokio::time::sleep(RETRY_DELAY).await;
    }
    Ok(())
}

fn explain_failure(error: Error, statement: &str) -> Error {
    let first_line = statement.lines().next().unwrap_or_default();
    let error = error.map_message(|message| format!("{message}, at {first_line}"));
    if is_lock_timeout(&error) {
        return error.with_help("a long transaction may be using the table; run the command again");
    }
    if error.kind == ErrorKind::Connection {
        return error.with_help("run the command again");
    }
    error.with_disposition(Disposition::Configuration).with_help(
        "the account needs CREATE, DROP, INSERT and TRIGGER, and with a binary log SUPER or \
         log_bin_trust_function_creators; `replicate triggers print` prints the SQL for a DBA",
    )
}
