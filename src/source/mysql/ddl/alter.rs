//! Parses the clauses of `ALTER TABLE`. Every function returns `None` for syntax that is not on its allow-list.

use super::{ForeignKey, Operation, column::parse_column};
use crate::{
    model::{CascadeAction, TableName},
    source::mysql::tokens::TokenCursor,
};

/// The table options that take one value and affect no row or column.
const HARMLESS_OPTIONS: &[&str] = &[
    "AUTO_INCREMENT",
    "AUTOEXTEND_SIZE",
    "AVG_ROW_LENGTH",
    "CHECKSUM",
    "COMMENT",
    "COMPRESSION",
    "DELAY_KEY_WRITE",
    "ENCRYPTED",
    "ENCRYPTION",
    "ENCRYPTION_KEY_ID",
    "ENGINE_ATTRIBUTE",
    "KEY_BLOCK_SIZE",
    "LOCK",
    "MAX_ROWS",
    "MIN_ROWS",
    "PACK_KEYS",
    "PAGE_CHECKSUM",
    "PAGE_COMPRESSED",
    "PAGE_COMPRESSION_LEVEL",
    "ROW_FORMAT",
    "SECONDARY_ENGINE",
    "SECONDARY_ENGINE_ATTRIBUTE",
    "STATS_AUTO_RECALC",
    "STATS_PERSISTENT",
    "STATS_SAMPLE_PAGES",
    "TABLESPACE",
    "TRANSACTIONAL",
];
/// The engines to which a conversion keeps every row.
const DURABLE_ENGINES: &[&str] = &["InnoDB", "MyISAM", "Aria", "RocksDB"];
const INDEX_KEYWORDS: &[&str] = &["INDEX", "KEY"];
const CONSTRAINT_KEYWORDS: &[&str] = &["PRIMARY", "UNIQUE", "FOREIGN", "CHECK"];

/// Parses everything that follows the table's name.
pub fn parse_operations(mut cursor: TokenCursor<'_>) -> Option<Vec<Operation>> {
    let mut operations = Vec::new();
    // A partition clause is the last one, and has commas of its own.
    let mut partition_clause = cursor;
    if partition_clause.skip_past("PARTITION") {
        cursor = cursor.truncate_at("PARTITION");
        let verb = if partition_clause.starts_with_any_keyword(&["BY"]) { "ADD" } else { cursor.pop_word()? };
        operations.push(classify_partition_verb(verb)?);
    }
    for clause in cursor.split_clauses() {
        parse_clause(clause, &mut operations)?;
    }
    Some(operations)
}

/// Returns the tables that an `ALTER TABLE` names after RENAME or TABLE. No other clause changes a second table.
pub fn list_other_tables(cursor: TokenCursor<'_>) -> Option<Vec<TableName>> {
    let mut tables = Vec::new();
    let mut remaining = cursor;
    while remaining.skip_past("RENAME") {
        if !remaining.starts_with_any_keyword(&["COLUMN", "INDEX", "KEY"]) {
            remaining.consume_any_keyword(&["TO", "AS"]);
            remaining.consume_symbol(b'=');
            tables.push(remaining.parse_table_name()?);
        }
    }
    let mut remaining = cursor;
    while remaining.skip_past("TABLE") {
        tables.push(remaining.parse_table_name()?);
    }
    Some(tables)
}

/// Returns `PossibleRebuild`, unless the last ALGORITHM option in `cursor` rules out a table copy.
pub fn find_possible_rebuild(mut cursor: TokenCursor<'_>) -> Option<Operation> {
    let mut is_in_place = false;
    while cursor.skip_past("ALGORITHM") {
        cursor.consume_symbol(b'=');
        is_in_place = cursor.starts_with_any_keyword(&["INSTANT", "INPLACE", "NOCOPY"]);
    }
    (!is_in_place).then_some(Operation::PossibleRebuild)
}

fn classify_partition_verb(verb: &str) -> Option<Operation> {
    match verb.to_ascii_uppercase().as_str() {
        "ADD" | "COALESCE" | "REBUILD" | "OPTIMIZE" | "ANALYZE" | "CHECK" => Some(Operation::Rebuild),
        // Reorganizing LIST partitions deletes the rows that no new partition accepts.
        "DROP" | "TRUNCATE" | "REORGANIZE" | "REPAIR" | "DISCARD" | "IMPORT" => Some(Operation::ChangeRows),
        _ => None,
    }
}

fn parse_clause(mut cursor: TokenCursor<'_>, operations: &mut Vec<Operation>) -> Option<()> {
    if cursor.consume_keyword("ADD") {
        return parse_add(cursor, operations);
    }
    if cursor.consume_keyword("DROP") {
        return parse_drop(cursor, operations);
    }
    if cursor.consume_keyword("MODIFY") {
        skip_column_prefix(&mut cursor);
        let declaration = parse_column(cursor, operations)?;
        operations.push(Operation::ModifyColumn { old_name: declaration.name.clone(), declaration });
        return Some(());
    }
    if cursor.consume_keyword("CHANGE") {
        skip_column_prefix(&mut cursor);
        let old_name = cursor.next_identifier()?.to_owned();
        let declaration = parse_column(cursor, operations)?;
        operations.push(Operation::ModifyColumn { old_name, declaration });
        return Some(());
    }
    if cursor.consume_keyword("RENAME") {
        return parse_rename(cursor, operations);
    }
    if cursor.consume_keyword("ALTER") {
        return parse_attribute_change(cursor);
    }
    if cursor.consume_keywords(&["CONVERT", "TO"]) {
        operations.push(Operation::ConvertCharset);
    }
    while !cursor.is_empty() {
        parse_table_option(&mut cursor, operations)?;
    }
    Some(())
}

fn skip_column_prefix(cursor: &mut TokenCursor<'_>) {
    cursor.consume_keyword("COLUMN");
    cursor.consume_keywords(&["IF", "EXISTS"]);
}

fn parse_add(mut cursor: TokenCursor<'_>, operations: &mut Vec<Operation>) -> Option<()> {
    cursor.consume_keyword("COLUMN");
    cursor.consume_keywords(&["IF", "NOT", "EXISTS"]);
    let Some(list) = cursor.next_group() else { return parse_table_element(cursor, operations) };
    for element in list.split_clauses() {
        parse_table_element(element, operations)?;
    }
    cursor.finish(())
}

/// Parses the definition of a column, an index or a constraint.
fn parse_table_element(mut cursor: TokenCursor<'_>, operations: &mut Vec<Operation>) -> Option<()> {
    if cursor.consume_keyword("CONSTRAINT") {
        cursor.consume_keywords(&["IF", "NOT", "EXISTS"]);
        if !cursor.starts_with_any_keyword(CONSTRAINT_KEYWORDS) {
            cursor.next_identifier()?;
        }
    }
    // A statement that adds one of these fails if any row violates it, and changes no row otherwise.
    if cursor.consume_any_keyword(&["INDEX", "KEY", "FULLTEXT", "SPATIAL", "CHECK"])
        || cursor.consume_keywords(&["VECTOR", "INDEX"])
        || cursor.consume_keywords(&["VECTOR", "KEY"])
    {
        return Some(());
    }
    if cursor.starts_with_any_keyword(&["PRIMARY", "UNIQUE"]) {
        let is_primary = cursor.consume_keyword("PRIMARY");
        operations.extend(parse_unique_key(cursor, is_primary)?);
    } else if cursor.consume_keywords(&["FOREIGN", "KEY"]) {
        let columns = parse_column_list(find_group(&mut cursor)?)?;
        cursor.require_keyword("REFERENCES")?;
        operations.extend(parse_reference(&mut cursor, columns)?);
        cursor.finish(())?;
    } else {
        let declaration = parse_column(cursor, operations)?;
        operations.push(Operation::AddColumn(declaration));
    }
    Some(())
}

/// Skips the name and type of an index, and consumes its list of key parts.
fn find_group<'a>(cursor: &mut TokenCursor<'a>) -> Option<TokenCursor<'a>> {
    while cursor.next_identifier().is_some() {}
    cursor.next_group()
}

fn parse_column_list(list: TokenCursor<'_>) -> Option<Vec<String>> {
    list.split_clauses().map(|mut part| part.next_identifier().map(str::to_owned)).collect()
}

/// Parses a unique key from any point before its key parts. A key with an expression or a period has no operation.
pub fn parse_unique_key(mut cursor: TokenCursor<'_>, is_primary: bool) -> Option<Vec<Operation>> {
    let parts = find_group(&mut cursor)?;
    let columns = if parts.contains_keyword("OVERLAPS") { None } else { parse_column_list(parts) };
    Some(Vec::from_iter(columns.map(|columns| Operation::AddUniqueKey { columns, is_primary })))
}

/// Parses what follows REFERENCES. A foreign key that never changes the child's rows has no operation.
pub fn parse_reference(cursor: &mut TokenCursor<'_>, columns: Vec<String>) -> Option<Vec<Operation>> {
    let parent = cursor.parse_table_name()?;
    let parent_columns = parse_column_list(cursor.next_group()?)?;
    let mut foreign_key = ForeignKey { columns, parent, parent_columns, on_delete: None, on_update: None };
    if cursor.consume_keyword("MATCH") {
        cursor.next_word()?;
    }
    loop {
        let action = if cursor.consume_keywords(&["ON", "DELETE"]) {
            &mut foreign_key.on_delete
        } else if cursor.consume_keywords(&["ON", "UPDATE"]) {
            &mut foreign_key.on_update
        } else {
            break;
        };
        if cursor.consume_keyword("CASCADE") {
            *action = Some(CascadeAction::Cascade);
        } else if cursor.consume_keywords(&["SET", "NULL"]) {
            *action = Some(CascadeAction::SetNull);
        } else if !cursor.consume_keywords(&["NO", "ACTION"]) {
            cursor.require_keyword("RESTRICT")?;
        }
    }
    let has_action = foreign_key.on_delete.is_some() || foreign_key.on_update.is_some();
    Some(Vec::from_iter(has_action.then_some(Operation::AddForeignKey(foreign_key))))
}

fn parse_drop(mut cursor: TokenCursor<'_>, operations: &mut Vec<Operation>) -> Option<()> {
    if cursor.consume_keywords(&["PRIMARY", "KEY"]) {
        operations.push(Operation::DropPrimaryKey);
        return cursor.finish(());
    }
    let is_foreign_key = cursor.consume_keywords(&["FOREIGN", "KEY"]);
    let is_constraint = cursor.consume_keyword("CONSTRAINT");
    let is_index = cursor.consume_any_keyword(INDEX_KEYWORDS);
    let is_check = cursor.consume_keyword("CHECK");
    skip_column_prefix(&mut cursor);
    let name = cursor.next_identifier()?;
    if is_foreign_key || is_constraint {
        operations.push(Operation::DropForeignKey);
    }
    if is_index || is_constraint {
        operations.push(Operation::DropIndex);
    }
    if !(is_foreign_key || is_constraint || is_index || is_check) {
        operations.push(Operation::DropColumn(name.to_owned()));
    }
    cursor.consume_any_keyword(&["RESTRICT", "CASCADE"]);
    cursor.finish(())
}

fn parse_rename(mut cursor: TokenCursor<'_>, operations: &mut Vec<Operation>) -> Option<()> {
    if cursor.consume_any_keyword(INDEX_KEYWORDS) {
        return Some(());
    }
    cursor.require_keyword("COLUMN")?;
    cursor.consume_keywords(&["IF", "EXISTS"]);
    let old_name = cursor.next_identifier()?.to_owned();
    cursor.require_keyword("TO")?;
    operations.push(Operation::RenameColumn { old_name, new_name: cursor.next_identifier()?.to_owned() });
    cursor.finish(())
}

/// Parses a change to a column's default or visibility, an index's visibility, or a constraint's enforcement.
fn parse_attribute_change(mut cursor: TokenCursor<'_>) -> Option<()> {
    if cursor.consume_any_keyword(&["INDEX", "KEY", "CHECK", "CONSTRAINT"]) {
        return Some(());
    }
    skip_column_prefix(&mut cursor);
    cursor.next_identifier()?;
    let is_allowed = cursor.consume_any_keyword(&["SET", "DROP"])
        && cursor.starts_with_any_keyword(&["DEFAULT", "VISIBLE", "INVISIBLE"]);
    is_allowed.then_some(())
}

fn parse_table_option(cursor: &mut TokenCursor<'_>, operations: &mut Vec<Operation>) -> Option<()> {
    cursor.consume_keyword("DEFAULT");
    if cursor.consume_any_keyword(HARMLESS_OPTIONS) {
        parse_option_value(cursor)?;
    } else if cursor.consume_keyword("ALGORITHM") {
        let copies_rows = parse_option_value(cursor)?.eq_ignore_ascii_case("COPY");
        operations.extend(copies_rows.then_some(Operation::Rebuild));
    } else if cursor.consume_keyword("ENGINE") {
        let engine = parse_option_value(cursor)?;
        DURABLE_ENGINES.iter().find(|name| name.eq_ignore_ascii_case(engine))?;
        operations.push(Operation::Rebuild);
    } else if cursor.consume_any_keyword(&["CHARSET", "COLLATE"]) || cursor.consume_keywords(&["CHARACTER", "SET"]) {
        parse_option_value(cursor)?;
        operations.push(Operation::SetDefaultCharset);
    } else if cursor.consume_keyword("FORCE") || cursor.consume_keywords(&["REMOVE", "PARTITIONING"]) {
        operations.push(Operation::Rebuild);
    } else if cursor.consume_keywords(&["ORDER", "BY"]) {
        cursor.next_identifier()?;
        cursor.consume_any_keyword(&["ASC", "DESC"]);
        operations.push(Operation::Rebuild);
    } else if cursor.consume_any_keyword(&["DISABLE", "ENABLE"]) {
        cursor.require_keyword("KEYS")?;
    } else if cursor.consume_any_keyword(&["WITH", "WITHOUT"]) {
        cursor.require_keyword("VALIDATION")?;
    } else {
        return None;
    }
    Some(())
}

fn parse_option_value<'a>(cursor: &mut TokenCursor<'a>) -> Option<&'a str> {
    cursor.consume_symbol(b'=');
    cursor.next_text()
}
