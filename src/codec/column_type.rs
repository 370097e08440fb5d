//! Parses a MySQL column type in the notation of `information_schema`, such as `decimal(6,2) unsigned zerofill`.

use crate::model::{Collation, ColumnType, NumberStyle, ValueLimits};

/// Splits `declaration` into the type name, and the arguments and attributes that follow it.
pub fn split_type_name(declaration: &str) -> (&str, &str) {
    declaration.split_at(declaration.find(['(', ' ']).unwrap_or(declaration.len()))
}

/// Parses `declaration`. `length` is the maximum length of a text or binary type. An empty `charset` or `collation`
/// means `binary`.
pub fn parse(declaration: &str, length: u64, charset: String, collation: String) -> ColumnType {
    let (name, rest) = split_type_name(declaration);
    let arguments = rest.strip_prefix('(').unwrap_or("");
    let mut numbers = arguments.split([',', ')']).map(|number| number.parse().unwrap_or(0));
    let first_argument = numbers.next().unwrap_or(0);
    let second_argument = numbers.next().unwrap_or(0);
    let build_integer_type = |bytes| ColumnType::Int { bytes, unsigned: rest.contains("unsigned") };
    let default_to_binary = |name: String| if name.is_empty() { "binary".into() } else { name };
    let collation = Collation { charset: default_to_binary(charset), name: default_to_binary(collation) };
    match name {
        "tinyint" => build_integer_type(1),
        "smallint" => build_integer_type(2),
        "mediumint" => build_integer_type(3),
        "int" => build_integer_type(4),
        "bigint" => build_integer_type(8),
        // MariaDB still supports YEAR(2), whose values a query truncates to two digits.
        "year" if first_argument != 2 => ColumnType::Year,
        "bit" => ColumnType::Bit { bits: first_argument },
        "decimal" => ColumnType::Decimal { precision: first_argument, scale: second_argument },
        "float" => ColumnType::Float,
        "double" => ColumnType::Double,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => {
            ColumnType::Text { collation, max_chars: length, fixed: name == "char" }
        }
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => {
            ColumnType::Binary { max_bytes: length, fixed: name == "binary" }
        }
        "enum" => ColumnType::Enum { collation, labels: parse_labels(arguments).unwrap_or_default() },
        "set" => ColumnType::Set { collation, labels: parse_labels(arguments).unwrap_or_default() },
        "date" => ColumnType::Date,
        "datetime" => ColumnType::DateTime { digits: first_argument },
        "timestamp" => ColumnType::Timestamp { digits: first_argument },
        "time" => ColumnType::Time { digits: first_argument },
        "json" => ColumnType::Json,
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
        | "geometrycollection" | "geomcollection" => ColumnType::Geometry,
        "vector" => ColumnType::Vector,
        "uuid" => ColumnType::Uuid,
        "inet4" => ColumnType::Inet4,
        "inet6" => ColumnType::Inet6,
        _ => ColumnType::Unsupported { name: declaration.into() },
    }
}

pub fn parse_number_style(declaration: &str, column_type: &ColumnType) -> Option<NumberStyle> {
    match column_type {
        ColumnType::Float | ColumnType::Double if declaration.contains(',') => Some(NumberStyle::FixedDigits),
        _ => declaration.ends_with(" zerofill").then_some(NumberStyle::Zerofill),
    }
}

/// Returns `None` if `column_type` describes all limits of its values.
pub fn parse_value_limits(declaration: &str, column_type: &ColumnType, is_auto_increment: bool) -> Option<ValueLimits> {
    let (name, rest) = split_type_name(declaration);
    let unsigned = rest.contains("unsigned");
    let parse_digits = || {
        let (precision, scale) = rest.strip_prefix('(')?.split_once(')')?.0.split_once(',')?;
        Some((precision.parse().ok()?, scale.parse().ok()?))
    };
    let limits = ValueLimits { is_auto_increment, ..ValueLimits::default() };
    Some(match column_type {
        ColumnType::Int { .. } => limits,
        ColumnType::Decimal { .. } => ValueLimits { unsigned, ..limits },
        ColumnType::Float | ColumnType::Double => ValueLimits { unsigned, digits: parse_digits(), ..limits },
        ColumnType::Text { .. } => ValueLimits { counts_bytes: name.ends_with("text"), ..limits },
        _ => return None,
    })
}

/// Parses a label list such as `'a','b')`. Returns `None` if the list is truncated, as MySQL 5.7 does at a binary
/// label that is not UTF-8.
fn parse_labels(mut list: &str) -> Option<Vec<String>> {
    let mut labels = Vec::new();
    loop {
        let (label, rest) = match list.strip_prefix("x'") {
            // Later versions print such a label in hex. It becomes `?`, like any label the catalog cannot represent.
            Some(hex) => ("?".into(), hex.split_once('\'')?.1),
            None => unquote_label(list.strip_prefix('\'')?)?,
        };
        labels.push(label);
        match rest.strip_prefix(',') {
            Some(rest) => list = rest,
            None => return rest.starts_with(')').then_some(labels),
        }
    }
}

/// Returns the unescaped text before the closing quote, and the input after that quote.
fn unquote_label(text: &str) -> Option<(String, &str)> {
    let mut label = String::new();
    let mut characters = text.chars();
    loop {
        label.push(match characters.next()? {
            '\'' if characters.as_str().starts_with('\'') => characters.next()?,
            '\'' => return Some((label, characters.as_str())),
            '\\' => match characters.next()? {
                '0' => '\0',
                'n' => '\n',
                'r' => '\r',
                escaped => escaped,
            },
            character => character,
        });
    }
}
