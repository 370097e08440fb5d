//! Reads the current definitions of some tables, together with the part of the log that they reflect.

use std::collections::BTreeMap;

use mysql_async::prelude::Queryable;

use crate::{
    error::{Error, ErrorKind, Result},
    model::{Catalog, Offset, TableName, TablePattern},
    source::mysql::{catalog, ddl::Operation, select::quote_table, server::Session},
};

/// The operations of one statement, by table.
pub type TableOperations = BTreeMap<TableName, Vec<Operation>>;

pub struct CatalogSnapshot {
    pub tables: Catalog,
    /// The default collation of each table in which the statement declares a column.
    pub default_collations: BTreeMap<TableName, String>,
    /// The snapshot reflects all DDL up to this offset.
    pub start: Offset,
    /// The snapshot reflects no DDL after this offset.
    pub end: Offset,
}

impl CatalogSnapshot {
    pub async fn load(session: &mut Session, effects: &TableOperations) -> Result<Self> {
        const COLLATION_SQL: &str =
            "SELECT table_collation FROM information_schema.tables WHERE table_schema = ? AND table_name = ?";
        let start = session.fetch_high_watermark().await?.offset;
        for name in effects.keys() {
            wait_until_visible(session, name).await?;
        }
        let patterns: Vec<_> = effects.keys().cloned().map(TablePattern).collect();
        let tables = catalog::load_tables(&mut session.conn, &patterns).await?;
        let mut default_collations = BTreeMap::new();
        let declares_column =
            |operation: &Operation| matches!(operation, Operation::AddColumn(_) | Operation::ModifyColumn { .. });
        for name in tables.keys().filter(|name| effects.get(name).is_some_and(|list| list.iter().any(declares_column)))
        {
            let collation: Option<Option<String>> =
                session.conn.exec_first(COLLATION_SQL, (&name.database, &name.table)).await?;
            if let Some(collation) = collation.flatten() {
                default_collations.insert(name.clone(), collation);
            }
        }
        Ok(Self { tables, default_collations, start, end: session.fetch_high_watermark().await?.offset })
    }
}

/// Waits until the catalog reflects the logged DDL on the table `name`. DDL is logged before it is visible, but holds
/// its metadata lock until then, so a query on the table acts as a fence. That includes a query that fails because the
/// table is missing, inaccessible or damaged.
async fn wait_until_visible(session: &mut Session, name: &TableName) -> Result<()> {
    let Err(error) = session.conn.query_drop(format!("SELECT 1 FROM {} LIMIT 0", quote_table(name))).await else {
        return Ok(());
    };
    if catalog::is_table_inaccessible(&error) {
        return Ok(());
    }
    let error = Error::from(error);
    // Any other kind of error may have interrupted the query while it waited for the lock.
    if error.kind == ErrorKind::Query { Ok(()) } else { Err(error) }
}
