//! Classifies a logged statement, and parses DDL into operations on tables.
//!
//! The grammar is an allow-list. An `ALTER TABLE` that it does not parse completely replaces its table, and any other
//! statement that it does not recognize may have changed every table.

mod alter;
mod column;
mod declared_column;
mod impact;
mod names;
mod operation;
mod replay;
#[cfg(test)]
mod tests;

pub use self::operation::{
    ColumnDeclaration, ColumnPosition, Ddl, DeclaredCharset, ForeignKey, Operation, TableEffect,
};
pub(super) use self::{
    declared_column::DeclarationContext,
    impact::{changes_reference, find_affected_columns},
    names::NameComparison,
    replay::Replay,
};
use super::tokens::{Dialect, MAX_TOKENS, Token, TokenCursor, tokenize};
use crate::model::TableName;

/// The words after CREATE, ALTER or DROP that introduce an object other than a persistent table.
const OTHER_OBJECT_KEYWORDS: &[&str] = &[
    "AGGREGATE",
    "ALGORITHM",
    "DATABASE",
    "DEFINER",
    "EVENT",
    "FUNCTION",
    "INSTANCE",
    "JSON",
    "LIBRARY",
    "LOGFILE",
    "PACKAGE",
    "PROCEDURE",
    "REFERENCE",
    "RESOURCE",
    "ROLE",
    "SCHEMA",
    "SEQUENCE",
    "SERVER",
    "SQL",
    "TABLESPACE",
    "TEMPORARY",
    "TRIGGER",
    "UNDO",
    "USER",
    "VIEW",
];
/// The reserved words that occur among the tables of an UPDATE or a DELETE.
const TABLE_LIST_KEYWORDS: &[&str] = &["FROM", "IGNORE", "LOW_PRIORITY", "USING"];

#[derive(Debug, PartialEq)]
pub enum Statement {
    Begin,
    Commit,
    Rollback,
    RollbackToSavepoint,
    XaStart,
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    Ddl(Ddl),
    /// A write that was logged in statement format. `identifiers` are the lowercase names in it that may refer to a
    /// table, a view or a stored function.
    Write {
        tables: Vec<TableName>,
        identifiers: Vec<String>,
    },
    /// A statement that may have written to any table, but that changes no definition.
    UnknownWrite,
    /// A statement that may have changed which tables and columns the account can see.
    GrantChange,
    Ignored,
}

/// Classifies `sql`. `database` is the default database of the session that ran it.
pub fn classify_statement(sql: &str, database: &str, dialect: Dialect) -> Statement {
    let mut tokens = tokenize(sql, dialect);
    let is_truncated = tokens.len() == MAX_TOKENS;
    tokens.pop_if(|token| *token == Token::Symbol(b';'));
    let mut cursor = TokenCursor::new(&tokens, database);
    if cursor.consume_keywords(&["SET", "STATEMENT"]) && !cursor.skip_past("FOR") {
        return Statement::Ddl(Ddl::Unknown);
    }
    match parse_statement(cursor) {
        Some(Statement::Write { .. }) if is_truncated => Statement::UnknownWrite,
        Some(Statement::Ddl(_)) if is_truncated => Statement::Ddl(Ddl::Unknown),
        Some(Statement::Ddl(Ddl::Tables(mut effects))) => {
            add_merged_tables(cursor, &mut effects);
            Statement::Ddl(Ddl::Tables(effects))
        }
        Some(statement) => statement,
        None => Statement::Ddl(Ddl::Unknown),
    }
}

/// Adds the tables in the UNION clause of a MERGE table to `effects`. A write through the MERGE table is logged
/// under its name only, and that table may have been dropped by the time the catalog is read.
fn add_merged_tables(mut cursor: TokenCursor<'_>, effects: &mut Vec<TableEffect>) {
    if !cursor.skip_past("UNION") {
        return;
    }
    cursor.consume_symbol(b'=');
    let Some(list) = cursor.next_group() else { return };
    let is_query = ["SELECT", "TABLE", "VALUES"].iter().any(|keyword| list.contains_keyword(keyword));
    if !is_query {
        effects.extend(list.into_table_names(&[]).map(|table| TableEffect::new(table, Operation::ChangeRows)));
    }
}

fn parse_statement(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    if cursor.is_empty() {
        return Some(Statement::Ignored);
    }
    let arguments = cursor;
    let build_write = |tables| Some(build_write(arguments, tables));
    match cursor.next_word()?.to_ascii_uppercase().as_str() {
        "BEGIN" => Some(Statement::Begin),
        "COMMIT" => Some(Statement::Commit),
        "ROLLBACK" if cursor.contains_keyword("TO") => Some(Statement::RollbackToSavepoint),
        "ROLLBACK" => Some(Statement::Rollback),
        "XA" => parse_xa(cursor),
        "CREATE" => parse_create(cursor),
        "ALTER" if cursor.starts_with_any_keyword(&["USER"]) && cursor.contains_keyword("ROLE") => {
            Some(Statement::GrantChange)
        }
        "ALTER" => parse_alter(cursor),
        "DROP" => parse_drop(cursor),
        "RENAME" if cursor.consume_keyword("USER") => Some(Statement::Ignored),
        "RENAME" if cursor.consume_any_keyword(&["TABLE", "TABLES"]) => parse_rename(cursor),
        "TRUNCATE" => parse_truncate(cursor),
        "REPAIR" => Some(build_ddl(cursor.into_table_names(&["TABLE"]), Operation::ChangeRows)),
        "INSERT" | "REPLACE" => {
            while cursor.consume_any_keyword(&["LOW_PRIORITY", "DELAYED", "HIGH_PRIORITY", "IGNORE", "INTO"]) {}
            build_write(vec![cursor.parse_table_name()?])
        }
        "LOAD" if cursor.skip_past("TABLE") => build_write(vec![cursor.parse_table_name()?]),
        "UPDATE" => build_write(cursor.truncate_at("SET").into_table_names(TABLE_LIST_KEYWORDS).collect()),
        "DELETE" => build_write(cursor.truncate_at("WHERE").into_table_names(TABLE_LIST_KEYWORDS).collect()),
        "WITH" => build_write(cursor.into_table_names(&[]).collect()),
        // MariaDB executes the statement that it analyzes.
        "ANALYZE" if !cursor.starts_with_any_keyword(&["TABLE", "TABLES"]) => {
            build_write(cursor.into_table_names(&[]).collect())
        }
        // The server logs the call of a stored function that writes in this form.
        "SELECT" | "DO" => Some(Statement::UnknownWrite),
        "GRANT" | "REVOKE" => Some(Statement::GrantChange),
        "FLUSH" if cursor.contains_keyword("PRIVILEGES") => Some(Statement::GrantChange),
        "SET" if cursor.contains_keyword("ROLE") => Some(Statement::GrantChange),
        "ANALYZE" | "OPTIMIZE" | "FLUSH" | "SET" | "SAVEPOINT" | "RELEASE" | "INSTALL" | "UNINSTALL" => {
            Some(Statement::Ignored)
        }
        _ => None,
    }
}

/// Builds the write of `tables` by `statement`. Without a query in it, its other names are columns or functions.
fn build_write(statement: TokenCursor<'_>, tables: Vec<TableName>) -> Statement {
    let identifiers = if statement.contains_keyword("SELECT") || statement.contains_keyword("TABLE") {
        statement.into_identifiers().map(str::to_lowercase).collect()
    } else {
        let table_names = tables.iter().map(|name| name.table.to_lowercase());
        statement.into_called_names().map(str::to_lowercase).chain(table_names).collect()
    };
    Statement::Write { tables, identifiers }
}

/// Builds a statement that applies `operation` to each of `tables`.
fn build_ddl(tables: impl IntoIterator<Item = TableName>, operation: Operation) -> Statement {
    Statement::Ddl(Ddl::Tables(tables.into_iter().map(|table| TableEffect::new(table, operation.clone())).collect()))
}

fn parse_xa(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    match cursor.next_word()?.to_ascii_uppercase().as_str() {
        "START" | "BEGIN" => Some(Statement::XaStart),
        "END" => Some(Statement::XaEnd(cursor.into_normalized_text())),
        "COMMIT" => Some(Statement::XaCommit(cursor.into_normalized_text())),
        "ROLLBACK" => Some(Statement::XaRollback(cursor.into_normalized_text())),
        _ => None,
    }
}

fn parse_other_object(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    cursor.consume_keyword("SPATIAL");
    cursor.starts_with_any_keyword(OTHER_OBJECT_KEYWORDS).then_some(Statement::Ignored)
}

fn parse_create(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    let has_or_replace = cursor.consume_keywords(&["OR", "REPLACE"]);
    cursor.consume_any_keyword(&["ONLINE", "OFFLINE"]);
    let is_unique = cursor.consume_keyword("UNIQUE");
    cursor.consume_any_keyword(&["FULLTEXT", "SPATIAL", "VECTOR"]);
    if cursor.consume_any_keyword(&["TABLE", "SEQUENCE"]) {
        let has_if_not_exists = cursor.consume_keywords(&["IF", "NOT", "EXISTS"]);
        let operation = if has_if_not_exists { Operation::CreateIfMissing } else { Operation::Replace };
        return Some(build_ddl([cursor.parse_table_name()?], operation));
    }
    if cursor.consume_keyword("INDEX") {
        let table = parse_indexed_table(&mut cursor)?;
        let mut operations = Vec::from_iter(has_or_replace.then_some(Operation::DropIndex));
        if is_unique {
            operations.extend(alter::parse_unique_key(cursor, false)?);
        }
        operations.extend(alter::find_possible_rebuild(cursor));
        return Some(Statement::Ddl(Ddl::Tables(vec![TableEffect { table, operations }])));
    }
    if has_or_replace && cursor.consume_any_keyword(&["DATABASE", "SCHEMA"]) {
        return Some(Statement::Ddl(Ddl::DropDatabase(cursor.next_identifier()?.to_owned())));
    }
    parse_other_object(cursor)
}

fn parse_indexed_table(cursor: &mut TokenCursor<'_>) -> Option<TableName> {
    if !cursor.skip_past("ON") {
        return None;
    }
    cursor.parse_table_name()
}

fn parse_drop(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    cursor.consume_any_keyword(&["ONLINE", "OFFLINE"]);
    if cursor.consume_any_keyword(&["TABLE", "TABLES", "SEQUENCE"]) {
        cursor.consume_keywords(&["IF", "EXISTS"]);
        let mut tables = vec![cursor.parse_table_name()?];
        while cursor.consume_symbol(b',') {
            tables.push(cursor.parse_table_name()?);
        }
        skip_lock_timeout(&mut cursor);
        cursor.consume_any_keyword(&["RESTRICT", "CASCADE"]);
        return cursor.finish(build_ddl(tables, Operation::Replace));
    }
    if cursor.consume_any_keyword(&["DATABASE", "SCHEMA"]) {
        cursor.consume_keywords(&["IF", "EXISTS"]);
        let database = cursor.next_identifier()?.to_owned();
        return cursor.finish(Statement::Ddl(Ddl::DropDatabase(database)));
    }
    if cursor.consume_keyword("INDEX") {
        let table = parse_indexed_table(&mut cursor)?;
        let mut operations = vec![Operation::DropIndex];
        operations.extend(alter::find_possible_rebuild(cursor));
        return Some(Statement::Ddl(Ddl::Tables(vec![TableEffect { table, operations }])));
    }
    parse_other_object(cursor)
}

fn parse_rename(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    cursor.consume_keywords(&["IF", "EXISTS"]);
    let mut tables = Vec::new();
    loop {
        tables.push(cursor.parse_table_name()?);
        skip_lock_timeout(&mut cursor);
        cursor.require_keyword("TO")?;
        tables.push(cursor.parse_table_name()?);
        if !cursor.consume_symbol(b',') {
            return cursor.finish(build_ddl(tables, Operation::Replace));
        }
    }
}

fn parse_truncate(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    cursor.consume_keyword("TABLE");
    let table = cursor.parse_table_name()?;
    skip_lock_timeout(&mut cursor);
    cursor.finish(build_ddl([table], Operation::ChangeRows))
}

fn parse_alter(mut cursor: TokenCursor<'_>) -> Option<Statement> {
    cursor.consume_keyword("ONLINE");
    // ALTER IGNORE deletes the rows that are duplicates under a new unique key.
    let deletes_rows = cursor.consume_keyword("IGNORE");
    cursor.consume_keyword("ONLINE");
    if !cursor.consume_keyword("TABLE") {
        return parse_other_object(cursor);
    }
    cursor.consume_keywords(&["IF", "EXISTS"]);
    let table = cursor.parse_table_name()?;
    skip_lock_timeout(&mut cursor);
    let Some(mut operations) = alter::parse_operations(cursor.with_default_database(&table.database)) else {
        let other_tables = alter::list_other_tables(cursor)?;
        return Some(build_ddl([table].into_iter().chain(other_tables), Operation::Replace));
    };
    operations.extend(deletes_rows.then_some(Operation::ChangeRows));
    operations.extend(alter::find_possible_rebuild(cursor));
    Some(Statement::Ddl(Ddl::Tables(vec![TableEffect { table, operations }])))
}

/// Skips MariaDB's `WAIT n` or `NOWAIT`.
fn skip_lock_timeout(cursor: &mut TokenCursor<'_>) {
    if cursor.consume_keyword("WAIT") {
        cursor.next_word();
    }
    cursor.consume_keyword("NOWAIT");
}
