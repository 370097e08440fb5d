//! Loads the tables that the outputs depend on, and how the changes of each one are captured.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mysql_async::{Conn, prelude::Queryable};

use super::{
    PollingConfig, StatusTable,
    column_usage::{ColumnUsage, collect_used_columns},
    installation::{CaptureId, Installation},
    names::{ObjectNames, is_status_table_name},
};
use crate::{
    error::{Error, Result},
    model::{Catalog, Table, TableDefinitions, TableName},
    source::mysql::catalog,
};

const INSTALL_HELP: &str = "run `replicate triggers install`; the account needs TRIGGER on the table, \
    and SELECT and DELETE on its status table";
/// The engines that keep a change when its transaction is rolled back.
const NON_TRANSACTIONAL_ENGINES: [&str; 6] = ["MyISAM", "Aria", "MEMORY", "MRG_MYISAM", "CSV", "ARCHIVE"];

#[derive(Default)]
pub struct MonitoredSchema {
    pub catalog: Catalog,
    pub tables: BTreeMap<TableName, Arc<MonitoredTable>>,
    /// `None` if the status table is user-defined.
    pub installation: Option<Installation>,
}

pub struct MonitoredTable {
    pub table: Arc<Table>,
    pub usage: ColumnUsage,
    pub properties: TableProperties,
    pub capture: CaptureState,
}

#[derive(Clone, Default)]
pub struct TableProperties {
    engine: String,
    pub is_partitioned: bool,
    pub estimated_row_count: u64,
}

pub enum CaptureState {
    /// The application records the changes.
    External,
    /// A trigger or the status table is missing.
    Missing,
    Active {
        id: Box<CaptureId>,
        status_table: TableName,
        /// The columns that the triggers omit, or capture as another type. Their captured values must be ignored.
        omitted_columns: BTreeSet<usize>,
    },
}

impl TableProperties {
    /// Returns the engine of the table's status table. A rollback must undo either both of their changes or neither.
    pub fn select_status_engine(&self) -> &'static str {
        let is_non_transactional = NON_TRANSACTIONAL_ENGINES.iter().any(|name| name.eq_ignore_ascii_case(&self.engine));
        if is_non_transactional { "MyISAM" } else { "InnoDB" }
    }
}

impl MonitoredTable {
    /// Returns an error if the table's triggers must be installed again.
    pub fn find_capture_error(&self) -> Option<Error> {
        let reason = match &self.capture {
            CaptureState::External => return None,
            CaptureState::Missing => "a trigger or its status table is missing".to_owned(),
            CaptureState::Active { omitted_columns, .. } => {
                let column = omitted_columns.intersection(&self.usage.captured_columns).next()?;
                format!("they do not record the column `{}` as it is now defined", self.table.columns[*column].name)
            }
        };
        let message = format!("{} lacks the triggers that its mappings need: {reason}", self.table.name);
        Some(Error::configuration(message).with_help(INSTALL_HELP))
    }

    /// Returns the name that the table's status table has in format 2.
    pub fn name_status_table(&self, names: &ObjectNames) -> TableName {
        names.name_status_table(&self.table.name, self.properties.select_status_engine())
    }

    pub fn get_capture_id(&self) -> Option<&CaptureId> {
        if let CaptureState::Active { id, .. } = &self.capture { Some(id) } else { None }
    }

    pub fn get_status_table(&self) -> Option<&TableName> {
        if let CaptureState::Active { status_table, .. } = &self.capture { Some(status_table) } else { None }
    }
}

impl MonitoredSchema {
    /// Loads the current schema. Each table keeps the `provenance` that it has in `previous`, so that only the monitor
    /// decides whether new triggers require a refresh.
    pub async fn fetch(conn: &mut Conn, config: &PollingConfig, previous: &TableDefinitions) -> Result<Self> {
        let mut catalog = catalog::load_with_parents(conn, &config.tables).await?;
        for (name, table) in &mut catalog {
            if let Some(previous_table) = previous.0.get(name).and_then(|definition| definition.table.as_ref()) {
                Arc::make_mut(table).storage.provenance.clone_from(&previous_table.storage.provenance);
            }
        }
        let mut installation = None;
        if let StatusTable::Managed(names) = &config.status_table {
            catalog.retain(|name, _| !is_status_table_name(&name.table, &names.base_table.table));
            installation = Some(Installation::fetch(conn, names).await?);
        }
        let mut properties = fetch_properties(conn, &catalog).await?;
        let mut tables = BTreeMap::new();
        for (name, usage) in collect_used_columns(&config.outputs, &catalog) {
            let table = catalog[&name].clone();
            let properties = properties.remove(&name).unwrap_or_default();
            let capture = match &installation {
                Some(installation) => determine_capture(installation, &table, &properties),
                None => CaptureState::External,
            };
            tables.insert(name, Arc::new(MonitoredTable { table, usage, properties, capture }));
        }
        Ok(Self { catalog, tables, installation })
    }

    pub fn list_capture_errors(&self) -> Vec<Error> {
        self.tables.values().filter_map(|table| table.find_capture_error()).collect()
    }

    /// Returns a warning if any table still has triggers of format 1.
    pub fn find_migration_warning(&self) -> Option<Error> {
        let base_table = &self.installation.as_ref()?.names.base_table;
        let monitored = self.tables.values().find(|monitored| monitored.get_status_table() == Some(base_table))?;
        let message = format!(
            "{} has triggers of format 1, which make writes fail if a column that they read is dropped",
            monitored.table.name
        );
        Some(Error::configuration(message).with_help("run `replicate triggers install`, which migrates them"))
    }
}

fn determine_capture(installation: &Installation, table: &Table, properties: &TableProperties) -> CaptureState {
    let Some(capture) = installation.find_capture(&table.name, properties.select_status_engine()) else {
        return CaptureState::Missing;
    };
    let omitted_columns = (0..table.columns.len()).filter(|column| !capture.includes_column(table, *column)).collect();
    CaptureState::Active {
        id: Box::new(installation.identify_capture(&capture)),
        status_table: capture.status_table,
        omitted_columns,
    }
}

async fn fetch_properties(conn: &mut Conn, catalog: &Catalog) -> Result<BTreeMap<TableName, TableProperties>> {
    let names: Vec<_> = catalog.keys().collect();
    let mut properties = BTreeMap::new();
    for names in names.chunk_by(|left, right| left.database == right.database) {
        let database = &names[0].database;
        let sql = format!(
            "SELECT table_name, IFNULL(engine, ''), IFNULL(create_options, ''), IFNULL(table_rows, 0) \
             FROM information_schema.tables WHERE table_schema = ? AND table_name IN ({})",
            vec!["?"; names.len()].join(", ")
        );
        let params: Vec<_> = std::iter::once(database).chain(names.iter().map(|name| &name.table)).cloned().collect();
        let rows: Vec<(String, String, String, u64)> = conn.exec(sql, params).await?;
        for (table, engine, options, estimated_row_count) in rows {
            let is_partitioned = options.contains("partitioned");
            let table_properties = TableProperties { engine, is_partitioned, estimated_row_count };
            properties.insert(TableName::new(database, table), table_properties);
        }
    }
    Ok(properties)
}
