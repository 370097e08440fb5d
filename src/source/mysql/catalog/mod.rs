//! Loads table definitions from `information_schema`.
//!
//! The server may compare names case-insensitively, so its results are filtered again with the table patterns.
//! The queries do not share a snapshot. Concurrent DDL can produce an inconsistent definition, which the caller
//! detects when it finds that DDL in the binary log.

mod cascades;
mod generated;
mod keys;
mod limitations;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mysql_async::{Conn, Error, Row, prelude::Queryable};

pub use self::limitations::{fetch_grants, find_tables_with_hidden_columns};
use super::{
    error_code,
    select::{join_with_or, quote_table},
};
use crate::{
    codec::column_type,
    model::{Catalog, Column, ColumnType, JsonFormat, Table, TableName, TablePattern},
    util::quote_identifier,
};

/// The errors with which the server reports that a table's files are damaged or missing.
const DAMAGED_TABLE_ERRORS: [u16; 16] = [
    error_code::FILE_NOT_FOUND,
    error_code::INDEX_CRASHED,
    error_code::WRONG_FILE_FORMAT,
    error_code::CRASHED_ON_REPAIR_HANDLER,
    error_code::CRASHED_ON_USAGE_HANDLER,
    error_code::TABLE_FILE_NOT_FOUND,
    error_code::GET_ERRNO,
    error_code::NOT_FORM_FILE,
    error_code::NOT_KEYFILE,
    error_code::WRONG_MRG_TABLE,
    error_code::CRASHED_ON_USAGE,
    error_code::CRASHED_ON_REPAIR,
    error_code::TABLESPACE_MISSING,
    error_code::TABLESPACE_DISCARDED,
    error_code::TABLE_CORRUPT,
    error_code::NO_SUCH_TABLE_IN_ENGINE,
];

type TableDefinitions = BTreeMap<TableName, Table>;

/// Loads the tables and views that match `patterns` and are visible to the account.
pub async fn load_tables(conn: &mut Conn, patterns: &[TablePattern]) -> Result<Catalog, Error> {
    let mut schema = InformationSchema { conn, patterns };
    let table_rows = schema.query_view("tables", "table_schema", ["table_type", "engine", "VERSION()"], "").await?;
    let Some(is_mariadb) = table_rows.values().flatten().next().map(|[.., version]| version.contains("MariaDB")) else {
        return Ok(Catalog::new());
    };
    let column_fields = [
        "ordinal_position",
        "column_name",
        "is_nullable",
        "generation_expression",
        "column_type",
        "character_maximum_length",
        "character_set_name",
        "collation_name",
        "extra",
    ];
    let columns = schema.query_view("columns", "table_schema", column_fields, "").await?;
    let mut indexes = schema.query_view("statistics", "table_schema", keys::STATISTICS_COLUMNS, "").await?;

    let mut tables = TableDefinitions::new();
    let mut engines = BTreeMap::new();
    for (name, mut columns) in columns {
        let Some([[table_type, engine, _], ..]) = table_rows.get(&name).map(Vec::as_slice) else { continue };
        columns.sort_by_key(|[position, ..]| position.parse::<usize>().ok());
        let is_virtual = |index: &usize| matches!(&columns[*index], [.., extra] if extra.contains("VIRTUAL GENERATED"));
        let virtual_columns: Vec<_> = (0..columns.len()).filter(is_virtual).collect();
        let columns = columns.into_iter().map(parse_column).collect();
        let mut table =
            Table { name: name.clone(), is_view: table_type.ends_with("VIEW"), columns, ..Table::default() };
        if table_type == "SYSTEM VERSIONED" {
            add_versioning_columns(&mut table);
        }
        keys::assign_keys(&mut table, indexes.remove(&name).unwrap_or_default(), is_mariadb && engine != "MEMORY");
        generated::classify_virtual_columns(&mut table, &virtual_columns);
        if !table.is_view {
            engines.insert(name.clone(), engine.to_lowercase());
        }
        tables.insert(name, table);
    }
    limitations::load_limitations(schema.conn, &mut tables, &engines).await?;
    if is_mariadb {
        detect_json_aliases(schema.conn, &mut tables).await?;
    } else {
        detect_json_format(schema.conn, &mut tables).await?;
    }
    cascades::load_cascades(&mut schema, &mut tables).await?;
    Ok(tables.into_iter().map(|(name, table)| (name, Arc::new(table))).collect())
}

/// Loads the tables that match `patterns`, and all tables from which a foreign-key cascade can reach them.
pub async fn load_with_parents(conn: &mut Conn, patterns: &[TablePattern]) -> Result<Catalog, Error> {
    let mut catalog = load_tables(conn, patterns).await?;
    loop {
        let parents = catalog.values().flat_map(|table| &table.cascades).map(|cascade| &cascade.parent);
        let missing: BTreeSet<_> =
            parents.filter(|name| !catalog.contains_key(name)).cloned().map(TablePattern).collect();
        let previous_count = catalog.len();
        if !missing.is_empty() {
            let missing: Vec<_> = missing.into_iter().collect();
            catalog.extend(load_tables(conn, &missing).await?);
        }
        if catalog.len() == previous_count {
            return Ok(catalog);
        }
    }
}

/// Returns the names of all tables in the databases that `patterns` match.
pub async fn list_table_names(conn: &mut Conn, patterns: &[TablePattern]) -> Result<Vec<TableName>, Error> {
    let to_wildcard = |pattern: &TablePattern| TablePattern(TableName::new(&pattern.0.database, "*"));
    let wildcard_patterns: Vec<_> = patterns.iter().map(to_wildcard).collect();
    Ok(InformationSchema { conn, patterns: &wildcard_patterns }
        .query_view("tables", "table_schema", [], "")
        .await?
        .into_keys()
        .collect())
}

fn parse_column([_, name, nullable, generated, declaration, length, charset, collation, extra]: [String; 9]) -> Column {
    let kind = column_type::parse(&declaration, length.parse().unwrap_or(0), charset, collation);
    let style = column_type::parse_number_style(&declaration, &kind);
    let limits = column_type::parse_value_limits(&declaration, &kind, extra.contains("auto_increment"));
    Column {
        name,
        kind,
        style,
        limits,
        nullable: nullable == "YES",
        generated: Some(generated).filter(|sql| !sql.is_empty()),
    }
}

/// Records the system-versioning columns. Unless declared, `row_start` and `row_end` are hidden after the last column.
fn add_versioning_columns(table: &mut Table) {
    let row_end_index = table.columns.iter().position(|column| column.generated.as_deref() == Some("ROW END"));
    table.storage.row_end = row_end_index.or(Some(table.columns.len() + 1));
    table.storage.hidden_columns = if row_end_index.is_some() { 0 } else { 2 };
}

/// Detects MariaDB's JSON columns, which are utf8mb4 LONGTEXT columns with a `json_valid` check. It parses
/// `SHOW CREATE TABLE`, because `check_constraints` is not visible with table-level grants.
async fn detect_json_aliases(conn: &mut Conn, tables: &mut TableDefinitions) -> Result<(), Error> {
    let may_be_json = |column: &Column| match &column.kind {
        ColumnType::Text { collation, max_chars: 0xFFFF_FFFF, .. } => collation.charset == "utf8mb4",
        _ => false,
    };
    let candidates = tables.values().filter(|table| !table.is_view && table.columns.iter().any(may_be_json));
    let candidates: Vec<_> = candidates.map(|table| table.name.clone()).collect();
    for (name, definition) in fetch_create_statements(conn, &candidates).await? {
        let Some(table) = tables.get_mut(&name) else { continue };
        for column in &mut table.columns {
            if may_be_json(column)
                && definition.contains(&format!(" CHECK (json_valid({}))", quote_identifier(&column.name)))
            {
                column.kind = ColumnType::Json;
                table.storage.json = JsonFormat::Text;
            }
        }
    }
    Ok(())
}

/// Runs `SHOW CREATE TABLE` for each of `names`. It takes one round trip, plus one for each inaccessible table.
async fn fetch_create_statements(
    conn: &mut Conn,
    mut names: &[TableName],
) -> Result<BTreeMap<TableName, String>, Error> {
    let mut definitions = BTreeMap::new();
    while !names.is_empty() {
        let statements: Vec<_> = names.iter().map(|name| format!("SHOW CREATE TABLE {}", quote_table(name))).collect();
        let fetch_results = async {
            let mut results = conn.query_iter(statements.join("; ")).await?;
            while !results.is_empty() {
                if let Some(row) = results.next().await?
                    && let Some(name) = names.split_off_first()
                {
                    definitions.insert(name.clone(), get_text(&row, 1));
                }
            }
            Ok(())
        };
        match fetch_results.await {
            Err(error) if is_table_inaccessible(&error) => names = names.get(1..).unwrap_or_default(),
            result => return result.map(|()| definitions),
        }
    }
    Ok(definitions)
}

/// Returns whether `error` means that one table is missing, damaged or hidden from the account.
pub fn is_table_inaccessible(error: &Error) -> bool {
    use error_code::{
        BAD_DB, COLUMNACCESS_DENIED, DBACCESS_DENIED, NO_SUCH_TABLE, TABLEACCESS_DENIED, WRONG_DB_NAME,
        WRONG_TABLE_NAME,
    };
    let Error::Server(error) = error else { return false };
    matches!(error.code, BAD_DB | NO_SUCH_TABLE | WRONG_DB_NAME | WRONG_TABLE_NAME)
        || matches!(error.code, DBACCESS_DENIED | TABLEACCESS_DENIED | COLUMNACCESS_DENIED)
        || DAMAGED_TABLE_ERRORS.contains(&error.code)
}

/// Detects servers that print an integral JSON double without a decimal point, and records that in `tables`.
async fn detect_json_format(conn: &mut Conn, tables: &mut TableDefinitions) -> Result<(), Error> {
    let has_json = |table: &&mut Table| table.columns.iter().any(|column| column.kind == ColumnType::Json);
    let json_tables: Vec<_> = tables.values_mut().filter(has_json).collect();
    if !json_tables.is_empty() && conn.query_first("SELECT CAST(CAST(1e0 AS JSON) AS CHAR) = '1'").await? == Some(true)
    {
        for table in json_tables {
            table.storage.json = JsonFormat::BinaryWithoutPoint;
        }
    }
    Ok(())
}

struct InformationSchema<'a> {
    conn: &'a mut Conn,
    patterns: &'a [TablePattern],
}

impl InformationSchema<'_> {
    /// Returns the rows of `view` for each table that matches `self.patterns`. `database_column` is the view's column
    /// that holds the database name. NULL is returned as an empty string.
    async fn query_view<const N: usize>(
        &mut self,
        view: &str,
        database_column: &str,
        columns: [&str; N],
        condition: &str,
    ) -> Result<BTreeMap<TableName, Vec<[String; N]>>, Error> {
        let sql = format!(
            "SELECT {} FROM information_schema.{view} WHERE {} AND {} {condition}",
            [&[database_column, "table_name"], &columns[..]].concat().join(", "),
            build_name_filter(database_column, self.patterns.iter().map(|pattern| &pattern.0.database)),
            build_name_filter("table_name", self.patterns.iter().map(|pattern| &pattern.0.table)),
        );
        let mut rows_by_table = BTreeMap::<_, Vec<_>>::new();
        let mut result = self.conn.query_iter(sql).await?;
        while let Some(row) = result.next().await? {
            let name = TableName::new(get_text(&row, 0), get_text(&row, 1));
            rows_by_table.entry(name).or_default().push(std::array::from_fn(|index| get_text(&row, index + 2)));
        }
        rows_by_table.retain(|name, _| self.patterns.iter().any(|pattern| pattern.matches(name)));
        Ok(rows_by_table)
    }
}

fn get_text(row: &Row, column: usize) -> String {
    match row.as_ref(column) {
        Some(mysql_async::Value::Bytes(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
        _ => String::new(),
    }
}

/// Builds a condition on `column` that is true for a superset of the names that `patterns` match.
/// A single name becomes a plain equality, for which older servers open only that table.
fn build_name_filter<'a>(column: &str, patterns: impl Iterator<Item = &'a String>) -> String {
    // Identifiers cannot contain characters outside the Basic Multilingual Plane, and comparing with one is an error.
    let patterns: BTreeSet<_> = patterns.filter(|pattern| pattern.chars().all(|c| c.len_utf8() < 4)).collect();
    let (globs, exact_names): (Vec<_>, Vec<_>) = patterns.into_iter().partition(|pattern| pattern.contains('*'));
    let format_literal = |name: &str| format!("_utf8mb3 X'{}'", hex::encode(name));
    let build_like =
        |glob: &&String| format!("{column} LIKE {}", format_literal(&glob.replace('*', "%").replace('\\', "_")));
    let mut terms: Vec<_> = globs.iter().map(build_like).collect();
    match &exact_names.into_iter().map(|name| format_literal(name)).collect::<Vec<_>>()[..] {
        [] => {}
        [name] => terms.push(format!("{column} = {name}")),
        names => terms.push(format!("{column} IN ({})", names.join(", "))),
    }
    join_with_or(&terms)
}
