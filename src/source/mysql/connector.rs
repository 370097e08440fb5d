//! The connector for MySQL and MariaDB.

use std::sync::Arc;

use async_trait::async_trait;

use super::{
    BinlogSource, MySql,
    capture_mode::{CaptureMode, SETTING_NAMES},
    query::QuerySource,
    triggers::{DEFAULT_STATUS_TABLE, PollingConfig, TriggerSource, is_status_table_name},
};
use crate::{
    error::{Error, Result},
    mapping::{Output, collect_table_patterns},
    model::{TableName, TablePattern},
    source::{
        CaptureInstaller, OpenedSource, SchemaDiscovery, Source, SourceCatalog, SourceConfig, SourceConnector,
        SourceContext, SourceSettings,
    },
};

const SYSTEM_DATABASES: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];

pub struct MySqlConnector;

impl SourceConnector for MySqlConnector {
    fn name(&self) -> &'static str {
        "MySQL"
    }

    fn url_schemes(&self) -> &'static [&'static str] {
        &["mysql", "mariadb", "jdbc:mariadb", "jdbc:mysql"]
    }

    fn setting_names(&self) -> &'static [&'static str] {
        SETTING_NAMES
    }

    fn validate_settings(&self, settings: &SourceSettings) -> Result<()> {
        CaptureMode::parse(settings).map(drop)
    }

    fn resolve_default_database(&self, config: &SourceConfig<'_>) -> Result<Option<String>> {
        Ok(MySql::new(&config.url, config.stall_timeout)?.database().map(str::to_owned))
    }

    fn check_output(&self, output: &Output) -> Result<()> {
        match output.declared_table() {
            Some(declared_table) if declared_table.query.is_none() => {
                Err(Error::configuration("`primary_key` and `columns` are for queries and brokers")
                    .with_help("remove them: the key and columns of a MySQL table are read from its schema")
                    .with_location(declared_table.location.clone()))
            }
            _ => Ok(()),
        }
    }

    fn open(&self, config: &SourceConfig<'_>, context: SourceContext<'_>) -> Result<OpenedSource> {
        let SourceContext { deployment_name, state_dir, table_outputs, is_service, .. } = context;
        let server = MySql::new(&config.url, config.stall_timeout)?;
        let mut installer: Option<Arc<dyn CaptureInstaller>> = None;
        let table_source: Arc<dyn Source> = match CaptureMode::parse(config.settings)? {
            CaptureMode::Binlog => Arc::new(BinlogSource::new(server.clone())),
            CaptureMode::Triggers(settings) => {
                let polling_config = PollingConfig {
                    server: server.clone(),
                    status_table: settings.resolve_status_table(deployment_name, server.database())?,
                    state_path: state_dir.join(format!("{deployment_name}.samples")),
                    interval: settings.poll_interval,
                    tables: collect_table_patterns(&table_outputs),
                    outputs: table_outputs.into(),
                };
                installer = Some(Arc::new(polling_config.clone()));
                Arc::new(TriggerSource::new(polling_config))
            }
        };
        let create_query_source = move |outputs: &[Arc<Output>]| -> Arc<dyn Source> {
            let queries = outputs.iter().filter_map(|output| output.declared_table().cloned());
            Arc::new(QuerySource::new(server.clone(), queries, is_service))
        };
        Ok(OpenedSource { table_source, create_query_source: Some(Box::new(create_query_source)), installer })
    }

    fn open_catalog(&self, config: &SourceConfig<'_>) -> Result<Box<dyn SourceCatalog>> {
        let status_table_name = match CaptureMode::parse(config.settings)? {
            CaptureMode::Binlog => None,
            CaptureMode::Triggers(settings) => settings.status_table_name,
        };
        Ok(Box::new(MySqlCatalog { server: MySql::new(&config.url, config.stall_timeout)?, status_table_name }))
    }
}

struct MySqlCatalog {
    server: MySql,
    /// The value of the `status_table` setting, with or without a database.
    status_table_name: Option<String>,
}

#[async_trait]
impl SourceCatalog for MySqlCatalog {
    fn default_database(&self) -> Option<&str> {
        self.server.database()
    }

    fn variable_prefix(&self) -> &'static str {
        "MYSQL"
    }

    async fn discover_schema(&self, patterns: &[TablePattern]) -> Result<SchemaDiscovery> {
        self.server.discover_schema(patterns).await
    }

    fn is_system_database(&self, database: &str) -> bool {
        SYSTEM_DATABASES.contains(&database)
    }

    /// Refuses this deployment's status tables, and any table whose name starts like a default status table's.
    fn check_table(&self, table: &TableName) -> Result<()> {
        let configured_name = self.status_table_name.as_deref().unwrap_or(DEFAULT_STATUS_TABLE);
        let base_name = configured_name.strip_prefix(&format!("{}.", table.database)).unwrap_or(configured_name);
        if is_status_table_name(&table.table, base_name) {
            return Err(Error::configuration(format!("{table} is a status table of replicate's triggers")));
        }
        Ok(())
    }
}
