//! Finds the tables whose changes cannot be followed, because of their storage engine, the account's grants or damage.

use std::collections::BTreeMap;

use mysql_async::{Conn, Error, prelude::Queryable};

use super::{TableDefinitions, fetch_create_statements};
use crate::{
    model::{Limitation, TableName},
    source::mysql::{
        error_code::{COLUMNACCESS_DENIED, TABLEACCESS_DENIED},
        select::quote_table,
    },
    util::quote_identifier,
};

/// The engines that store their own rows durably, so that only logged statements change them.
const SUPPORTED_ENGINES: [&str; 8] = ["innodb", "myisam", "aria", "rocksdb", "tokudb", "xengine", "archive", "csv"];
/// The engines that log every write, but do not keep the rows.
const VOLATILE_ENGINES: [&str; 2] = ["memory", "blackhole"];

/// Sets the limitation of each of `tables` that has one. `engines` has the lower-case engine of each base table.
pub async fn load_limitations(
    conn: &mut Conn,
    tables: &mut TableDefinitions,
    engines: &BTreeMap<TableName, String>,
) -> Result<(), Error> {
    let mut limitations = BTreeMap::new();
    limitations.extend(find_merged_tables(conn, engines).await?);
    limitations.extend(find_tables_with_hidden_columns(conn, engines.keys().cloned().collect()).await?);
    limitations.extend(find_damaged_tables(conn, tables, engines).await?);
    for (name, engine) in engines {
        if let Some(table) = tables.get_mut(name) {
            table.storage.limitation = limitations.remove(name).or_else(|| check_engine(name, engine));
        }
    }
    Ok(())
}

pub async fn fetch_grants(conn: &mut Conn) -> Result<Vec<String>, Error> {
    let mut grants: Vec<Vec<u8>> = conn.query("SHOW GRANTS").await?;
    grants.sort();
    Ok(grants.iter().map(|grant| String::from_utf8_lossy(grant).into_owned()).collect())
}

fn build_limitation(reason: String, help: String) -> Limitation {
    Limitation { reason, help, allows_messages: false }
}

fn check_engine(name: &TableName, engine: &str) -> Option<Limitation> {
    if SUPPORTED_ENGINES.contains(&engine) {
        return None;
    }
    let engine_name = if engine == "mrg_myisam" { "MERGE (MRG_MyISAM)".into() } else { engine.to_uppercase() };
    Some(Limitation {
        reason: format!("{name} has the storage engine {engine_name}, whose rows can change without being logged"),
        help: "convert it to InnoDB, or read it on a schedule, with `query` instead of `table`".into(),
        allows_messages: VOLATILE_ENGINES.contains(&engine),
    })
}

/// Finds the MyISAM tables that are part of a MERGE table. A write through that table is logged under its name only.
async fn find_merged_tables(
    conn: &mut Conn,
    engines: &BTreeMap<TableName, String>,
) -> Result<Vec<(TableName, Limitation)>, Error> {
    const MERGE_TABLES_SQL: &str = "SELECT table_schema, table_name FROM information_schema.tables \
        WHERE table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys') \
        AND engine = 'MRG_MYISAM'";
    let candidates: Vec<_> = engines.keys().filter(|name| engines[*name] == "myisam").collect();
    if candidates.is_empty() {
        return Ok(Vec::new());
    }
    let to_name = |(database, table): (String, String)| TableName::new(database, table);
    let merge_tables = conn.query_map(MERGE_TABLES_SQL, to_name).await?;
    let mut limitations = Vec::new();
    for (merge_table, definition) in fetch_create_statements(conn, &merge_tables).await? {
        for &name in candidates.iter().filter(|name| is_in_union(name, &merge_table, &definition)) {
            let reason = format!("{name} is part of the MERGE table {merge_table}, whose writes do not name it");
            let help = format!("replace {merge_table} with a view, or read the table with `query` instead of `table`");
            limitations.push((name.clone(), build_limitation(reason, help)));
        }
    }
    Ok(limitations)
}

/// Returns whether the clause ``UNION=(`a`,`other`.`b`)`` in the `definition` of `merge_table` lists `name`.
fn is_in_union(name: &TableName, merge_table: &TableName, definition: &str) -> bool {
    let Some((_, parts)) = definition.rsplit_once(" UNION=(") else { return false };
    let part = if name.database == merge_table.database { quote_identifier(&name.table) } else { quote_table(name) };
    let parts = format!(",{parts}");
    parts.contains(&format!(",{part},")) || parts.contains(&format!(",{part})"))
}

/// Finds the tables on which the account has privileges for only some columns. The catalog omits the other columns.
pub async fn find_tables_with_hidden_columns(
    conn: &mut Conn,
    names: Vec<TableName>,
) -> Result<Vec<(TableName, Limitation)>, Error> {
    let is_column_grant = |grant: &String| grant.split_once(" ON ").is_some_and(|(list, _)| list.contains('('));
    if names.is_empty() || !fetch_grants(conn).await?.iter().any(is_column_grant) {
        return Ok(Vec::new());
    }
    // Any privilege on the whole table reveals its definition.
    let definitions = fetch_create_statements(conn, &names).await?;
    let mut limitations = Vec::new();
    for name in names.into_iter().filter(|name| !definitions.contains_key(name)) {
        match conn.query_drop(format!("SELECT * FROM {} LIMIT 0", quote_table(&name))).await {
            Err(Error::Server(error)) if matches!(error.code, TABLEACCESS_DENIED | COLUMNACCESS_DENIED) => {
                let reason = format!("the account can see only some columns of {name}, so its rows cannot be decoded");
                let help = format!("GRANT SELECT ON {} TO the account, without a column list", quote_table(&name));
                limitations.push((name, build_limitation(reason, help)));
            }
            Err(error) if super::is_table_inaccessible(&error) => {}
            result => result?,
        }
    }
    Ok(limitations)
}

/// Finds the tables that the server cannot open. MariaDB and MySQL 5.7 list no index for them.
async fn find_damaged_tables(
    conn: &mut Conn,
    tables: &TableDefinitions,
    engines: &BTreeMap<TableName, String>,
) -> Result<Vec<(TableName, Limitation)>, Error> {
    let mut limitations = Vec::new();
    for name in engines.keys().filter(|name| tables.get(name).is_some_and(|table| table.indexes.is_empty())) {
        match conn.query_drop(format!("SHOW CREATE TABLE {}", quote_table(name))).await {
            Err(Error::Server(error)) if super::DAMAGED_TABLE_ERRORS.contains(&error.code) => {
                let reason = format!("the source cannot open {name} (MySQL error {})", error.code);
                let help = format!("run CHECK TABLE and REPAIR TABLE on {}", quote_table(name));
                limitations.push((name.clone(), build_limitation(reason, help)));
            }
            Err(error) if super::is_table_inaccessible(&error) => {}
            result => result?,
        }
    }
    Ok(limitations)
}
