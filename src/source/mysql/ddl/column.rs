//! Parses a column definition. Every function returns `None` for syntax that is not on its allow-list.

use super::{ColumnDeclaration, ColumnPosition, Operation, alter::parse_reference};
use crate::source::mysql::tokens::TokenCursor;

/// The attributes that have no value and affect no stored value.
const HARMLESS_FLAGS: &[&str] = &["VISIBLE", "INVISIBLE", "VIRTUAL", "STORED", "PERSISTENT", "ENFORCED"];
/// The attributes that have one value and affect no stored value.
const HARMLESS_OPTIONS: &[&str] =
    &["COMMENT", "COLUMN_FORMAT", "STORAGE", "SRID", "REF_SYSTEM_ID", "ENGINE_ATTRIBUTE", "SECONDARY_ENGINE_ATTRIBUTE"];

/// Parses all of `cursor` as a column's name and definition. The keys that it declares are added to `operations`.
pub fn parse_column(mut cursor: TokenCursor<'_>, operations: &mut Vec<Operation>) -> Option<ColumnDeclaration> {
    let mut column = ColumnDeclaration { name: cursor.next_identifier()?.to_owned(), ..ColumnDeclaration::default() };
    if cursor.consume_keyword("SERIAL") {
        column.column_type = Some("bigint unsigned".into());
        column.is_auto_increment = true;
        operations.push(Operation::AddUniqueKey { columns: vec![column.name.clone()], is_primary: false });
    } else {
        parse_type(&mut cursor, &mut column)?;
    }
    while !cursor.is_empty() {
        parse_attribute(&mut cursor, &mut column, operations)?;
    }
    Some(column)
}

/// Sets the `column_type` of `column`, and the character set that the type implies.
fn parse_type(cursor: &mut TokenCursor<'_>, column: &mut ColumnDeclaration) -> Option<()> {
    if cursor.consume_keyword("NATIONAL") || cursor.starts_with_any_keyword(&["NCHAR", "NVARCHAR"]) {
        column.charset.name = Some("utf8".into());
    }
    let name = parse_type_name(cursor)?;
    let arguments = match cursor.next_group() {
        Some(list) => list.split_clauses().map(parse_type_argument).collect(),
        None => Some(Vec::new()),
    };
    let mut sign = "";
    while cursor.starts_with_any_keyword(&["SIGNED", "UNSIGNED", "ZEROFILL"]) {
        if cursor.consume_keyword("ZEROFILL") {
            sign = " unsigned zerofill";
        } else if !cursor.next_word()?.eq_ignore_ascii_case("SIGNED") && sign.is_empty() {
            sign = " unsigned";
        }
    }
    column.column_type = arguments.and_then(|arguments| format_type(&name, &arguments)).map(|text| text + sign);
    Some(())
}

/// Returns the name under which `information_schema` lists the type.
fn parse_type_name(cursor: &mut TokenCursor<'_>) -> Option<String> {
    let word = cursor.next_word()?.to_ascii_lowercase();
    let name = match word.as_str() {
        "bool" | "boolean" | "int1" => "tinyint",
        "int2" => "smallint",
        "int3" | "middleint" => "mediumint",
        "integer" | "int4" => "int",
        "int8" => "bigint",
        "dec" | "fixed" | "numeric" => "decimal",
        "float4" => "float",
        "double" | "real" | "float8" => {
            cursor.consume_keyword("PRECISION");
            "double"
        }
        "char" | "character" | "nchar" if cursor.consume_any_keyword(&["VARYING", "VARCHAR"]) => "varchar",
        "character" | "nchar" => "char",
        "nvarchar" => "varchar",
        "long" if cursor.consume_keyword("VARBINARY") => "mediumblob",
        "long" => {
            cursor.consume_keyword("VARCHAR");
            "mediumtext"
        }
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "decimal" | "float" | "bit" | "year" | "date"
        | "time" | "datetime" | "timestamp" | "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext"
        | "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "enum" | "set" | "json"
        | "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
        | "geometrycollection" | "geomcollection" | "vector" | "uuid" | "inet4" | "inet6" => &word,
        _ => return None,
    };
    Some(name.to_owned())
}

/// Formats a number or a label. Returns `None` for a label that is not a single literal without escapes.
fn parse_type_argument(mut cursor: TokenCursor<'_>) -> Option<String> {
    let argument = match cursor.next_literal() {
        Some(label) if label.contains('\\') => return None,
        Some(label) => format!("'{}'", label.trim_end_matches(' ').replace('\'', "''")),
        None => cursor.next_word()?.parse::<u32>().ok()?.to_string(),
    };
    cursor.finish(argument)
}

fn format_type(name: &str, arguments: &[String]) -> Option<String> {
    Some(match (name, arguments) {
        // The server selects the type that can hold the given length or precision.
        ("text" | "blob" | "float", [_]) => return None,
        ("decimal", []) => "decimal(10,0)".into(),
        ("char" | "binary" | "bit", []) => format!("{name}(1)"),
        (_, []) => name.into(),
        _ => format!("{name}({})", arguments.join(",")),
    })
}

fn parse_attribute(
    cursor: &mut TokenCursor<'_>,
    column: &mut ColumnDeclaration,
    operations: &mut Vec<Operation>,
) -> Option<()> {
    if cursor.consume_any_keyword(HARMLESS_FLAGS) {
        return Some(());
    }
    if cursor.consume_any_keyword(HARMLESS_OPTIONS) {
        cursor.consume_symbol(b'=');
        return cursor.next_text().map(drop);
    }
    match cursor.next_word()?.to_ascii_uppercase().as_str() {
        "NULL" => column.nullable = Some(true),
        "NOT" if cursor.consume_keyword("NULL") => column.nullable = Some(false),
        "NOT" if cursor.consume_any_keyword(&["SECONDARY", "ENFORCED"]) => {}
        "DEFAULT" => skip_value(cursor)?,
        "ON" if cursor.consume_keyword("UPDATE") => skip_value(cursor)?,
        "AUTO_INCREMENT" => column.is_auto_increment = true,
        "CHARSET" => column.charset.name = Some(cursor.next_text()?.to_lowercase()),
        "CHARACTER" | "CHAR" if cursor.consume_keyword("SET") => {
            column.charset.name = Some(cursor.next_text()?.to_lowercase());
        }
        "COLLATE" => column.charset.collation = Some(cursor.next_text()?.to_lowercase()),
        "BINARY" => column.charset.is_binary = true,
        "GENERATED" => cursor.require_keyword("ALWAYS")?,
        "AS" => column.generated = Some(cursor.next_group()?.into_normalized_text()),
        "COMPRESSED" => {
            if cursor.consume_symbol(b'=') {
                cursor.next_word()?;
            }
        }
        keyword @ ("PRIMARY" | "KEY" | "UNIQUE") => {
            cursor.consume_keyword("KEY");
            let is_primary = keyword != "UNIQUE";
            operations.push(Operation::AddUniqueKey { columns: vec![column.name.clone()], is_primary });
        }
        "CONSTRAINT" if cursor.starts_with_any_keyword(&["CHECK", "REFERENCES"]) => {}
        "CONSTRAINT" => cursor.next_identifier().map(drop)?,
        "CHECK" => cursor.next_group().map(drop)?,
        "REFERENCES" => operations.extend(parse_reference(cursor, vec![column.name.clone()])?),
        "FIRST" => column.position = Some(ColumnPosition::First),
        "AFTER" => column.position = Some(ColumnPosition::After(cursor.next_identifier()?.to_owned())),
        _ => return None,
    }
    Some(())
}

/// Skips a default value: a literal with its prefix, a signed number, a function call or an expression in parentheses.
fn skip_value(cursor: &mut TokenCursor<'_>) -> Option<()> {
    while cursor.consume_symbol(b'-') || cursor.consume_symbol(b'+') || cursor.consume_symbol(b'.') {}
    if !cursor.skip_item() {
        return None;
    }
    // These continue a number with its fraction and exponent.
    while cursor.consume_symbol(b'.') || cursor.consume_symbol(b'-') || cursor.consume_symbol(b'+') {
        cursor.next_identifier()?;
    }
    while cursor.next_literal().is_some() {}
    cursor.next_group();
    Some(())
}
