//! Builds WHERE conditions that every supported server executes as index range scans.

use std::collections::BTreeSet;

use super::{
    literal::{apply_collation, format_literal, format_utf8_literal, quote_table},
    parents::build_parent_condition,
};
use crate::{
    model::{Column, ColumnPair, ColumnType, Datum, Join, Key, RowFilter, Selection, Table},
    source::mysql::charset::Charsets,
    util::quote_identifier,
};

/// The maximum number of ENUM or SET values that are enumerated in an `IN` list to express a range.
const MAX_ENUMERATED_VALUES: u64 = 4096;
/// The minimum number of consecutive integers that become a `BETWEEN`. One range is much cheaper than a list of its
/// values, but the server tests each row against every range.
const MIN_RANGE_LENGTH: usize = 32;

pub fn is_integer(column: &Column) -> bool {
    matches!(column.kind, ColumnType::Int { .. })
}

pub fn build_filter_condition(selection: &Selection, filter: &RowFilter, charsets: &Charsets) -> String {
    match filter {
        RowFilter::All => "TRUE".into(),
        // The newline ends a trailing comment.
        RowFilter::Where(sql) => format!("({sql}\n)"),
        RowFilter::Matching { path, columns, values } => {
            build_path_condition(selection, path, &|leaf| build_match_condition(&leaf.table, columns, values, charsets))
        }
        RowFilter::Joining { path, join, values } => build_path_condition(selection, path, &|leaf| {
            build_parent_condition(&leaf.table, &leaf.joins[*join], values, charsets)
        }),
    }
}

/// Builds a condition for the rows that join along `path` to a row that satisfies `build_leaf`. Column names are
/// unqualified, so each resolves to the table of the innermost enclosing subquery.
fn build_path_condition(selection: &Selection, path: &[usize], build_leaf: &dyn Fn(&Selection) -> String) -> String {
    let Some((&join_index, rest)) = path.split_first() else { return build_leaf(selection) };
    let join = &selection.joins[join_index];
    let pairs: Vec<_> = join.iter_column_pairs(&selection.table).collect();
    let joined_columns: Vec<_> = pairs.iter().map(|pair| quote_identifier(&pair.joined.name)).collect();
    let parent_columns: Vec<_> = pairs.iter().map(|pair| quote_identifier(&pair.parent.name)).collect();
    let joined_table = quote_table(&join.selection.table.name);
    let inner_condition = build_path_condition(&join.selection, rest, build_leaf);
    if pairs
        .iter()
        .all(|pair| pair.joined.kind == pair.parent.kind || is_integer(pair.joined) && is_integer(pair.parent))
    {
        let subquery = format!("SELECT {} FROM {joined_table} WHERE {inner_condition}", joined_columns.join(", "));
        return format!("({}) IN ({subquery})", parent_columns.join(", "));
    }
    // `IN` may convert values differently from `=`, so the subquery repeats the join itself.
    let distinct_columns: Vec<_> = BTreeSet::from_iter(joined_columns).into_iter().collect();
    let parent_operands: Vec<_> = parent_columns.iter().map(|column| format!("p.{column}")).collect();
    format!(
        "({}) IN (SELECT {} FROM (SELECT {} FROM {joined_table} WHERE {inner_condition}) AS t JOIN {} AS p ON {})",
        parent_columns.join(", "),
        parent_operands.join(", "),
        distinct_columns.join(", "),
        quote_table(&selection.table.name),
        build_join_condition(join, &selection.table, &parent_operands),
    )
}

/// Builds the equalities of `join` between the joined table, which has the alias `t`, and `parent_operands`.
pub fn build_join_condition(join: &Join, parent: &Table, parent_operands: &[String]) -> String {
    let build_equality = |(pair, parent_operand): (ColumnPair, &String)| {
        let collation = pair.resolve_collation().ok().flatten();
        let convert_operand = |operand: &str, column: &Column| match (collation, column.kind.collation()) {
            // The server applies a `_bin` collation of the same character set itself, and can then still use an index.
            (Some(collation), Some(own))
                if own.charset == collation.charset && collation.is_binary() && !own.is_binary() =>
            {
                operand.to_owned()
            }
            (Some(collation), Some(own)) if own != collation => apply_collation(operand, collation),
            _ => operand.to_owned(),
        };
        let joined_operand = format!("t.{}", quote_identifier(&pair.joined.name));
        format!("{} = {}", convert_operand(&joined_operand, pair.joined), convert_operand(parent_operand, pair.parent))
    };
    join.iter_column_pairs(parent).zip(parent_operands).map(build_equality).collect::<Vec<_>>().join(" AND ")
}

/// Builds a condition for the rows of `table` whose `columns` equal one of `values`.
pub fn build_match_condition(table: &Table, columns: &[usize], values: &[Key], charsets: &Charsets) -> String {
    let columns: Vec<_> = columns.iter().map(|&column| &table.columns[column]).collect();
    let mut in_list = Vec::new();
    let mut terms = Vec::new();
    let is_consecutive = |previous: &Key, next: &Key| match (&columns[..], &previous[..], &next[..]) {
        ([column], [Datum::Int(previous)], [Datum::Int(next)]) => {
            is_integer(column) && previous.checked_add(1) == Some(*next)
        }
        _ => false,
    };
    let (runs, short_runs): (Vec<_>, Vec<_>) =
        values.chunk_by(is_consecutive).partition(|run| run.len() >= MIN_RANGE_LENGTH);
    for run in runs {
        terms.push(format!(
            "{} BETWEEN {} AND {}",
            quote_identifier(&columns[0].name),
            run[0][0],
            run[run.len() - 1][0]
        ));
    }
    for key in short_runs.into_iter().flatten().filter(|key| key.len() == columns.len()) {
        let iter_key_parts = || columns.iter().zip(key);
        let Some(literals) =
            iter_key_parts().map(|(column, datum)| format_literal(datum, &column.kind)).collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        let needs_equality = |(column, datum): (&&Column, &Datum)| {
            build_special_equality(column, datum, charsets).is_some()
                || (key.len() > 1 && !supports_row_constructor(&column.kind, datum))
        };
        if iter_key_parts().any(needs_equality) {
            let equalities = iter_key_parts().zip(literals).map(|((column, datum), literal)| {
                build_special_equality(column, datum, charsets)
                    .unwrap_or_else(|| format!("{} = {literal}", quote_identifier(&column.name)))
            });
            terms.push(equalities.collect::<Vec<_>>().join(" AND "));
        } else {
            in_list.push(format!("({})", literals.join(", ")));
        }
    }
    if !in_list.is_empty() {
        let names: Vec<_> = columns.iter().map(|column| quote_identifier(&column.name)).collect();
        terms.push(format!("({}) IN ({})", names.join(", "), in_list.join(", ")));
    }
    join_with_or(&terms)
}

/// Returns whether `datum` can be compared in `(a, b) IN (..)`. Older servers convert other types incorrectly there.
fn supports_row_constructor(column_type: &ColumnType, datum: &Datum) -> bool {
    matches!(
        (column_type, datum),
        (ColumnType::Int { .. }, Datum::Int(_))
            | (ColumnType::Text { .. } | ColumnType::Binary { .. }, Datum::Text(_) | Datum::Bytes { .. })
    )
}

/// Returns a dedicated equality test if a plain `IN` list could fail to match `datum`.
fn build_special_equality(column: &Column, datum: &Datum, charsets: &Charsets) -> Option<String> {
    let quote_column_name = || quote_identifier(&column.name);
    match (&column.kind, datum) {
        // Converting the text back to the column's charset would yield only one of its possible encodings.
        (ColumnType::Text { collation, .. }, Datum::Text(text)) if charsets.is_ambiguous(&collation.charset, text) => {
            Some(format!("CONVERT({} USING utf8mb4) = {}", quote_column_name(), format_utf8_literal(text)))
        }
        // The server compares a SET with a number as a double or a signed integer, which is inexact above 53 bits.
        (ColumnType::Set { labels, .. }, Datum::Int(_) | Datum::UInt(_)) if labels.len() > 53 => {
            Some(format!("CAST({} AS UNSIGNED) = {datum}", quote_column_name()))
        }
        _ => Some(format!("{} = {}", build_unindexed_operand(column, datum)?, format_literal(datum, &column.kind)?)),
    }
}

/// Builds an `AND` condition for the rows whose key is greater than `key`, followed by `ORDER BY` the table's key.
///
/// The condition is `a > 1 OR a = 1 AND b > 2`, since servers scan the whole index for `(a, b) > (1, 2)`.
pub fn build_keyset_clause(table: &Table, key: Option<&Key>) -> String {
    let iter_key_columns = || table.key.iter().map(|&column| &table.columns[column]);
    let build_key_comparisons =
        |key: &Key| iter_key_columns().zip(key).map(|(column, datum)| build_comparisons(column, datum)).collect();
    // A key from an earlier table definition may not match the column types. Restarting the scan skips no row.
    let conditions: Vec<_> = key.and_then::<Vec<_>, _>(build_key_comparisons).unwrap_or_default();
    let mut terms = Vec::new();
    let mut equality_prefix = String::new();
    for (equal, greater) in &conditions {
        terms.extend(greater.iter().map(|greater| format!("{equality_prefix}{greater}")));
        equality_prefix += &format!("{equal} AND ");
    }
    // Leading ENUM or SET columns at their maximum value are omitted, because servers would still sort by them.
    let constant_column_count = conditions.iter().take_while(|(_, greater)| greater.is_none()).count();
    let order = iter_key_columns().skip(constant_column_count).map(|column| match &column.kind {
        // An index orders the 64th member highest, whereas a sort treats it as a sign bit.
        ColumnType::Set { labels, .. } if labels.len() == 64 => {
            format!("CAST({} AS UNSIGNED)", quote_identifier(&column.name))
        }
        _ => quote_identifier(&column.name),
    });
    format!(
        "AND {} {}",
        if conditions.is_empty() { "TRUE".into() } else { join_with_or(&terms) },
        build_order_by(order)
    )
}

pub fn build_order_by(terms: impl Iterator<Item = String>) -> String {
    terms.reduce(|list, term| format!("{list}, {term}")).map_or(String::new(), |list| format!("ORDER BY {list}"))
}

/// Returns the conditions "equal to `datum`" and "greater than `datum`", using the order of the column's index. The
/// second is `None` if no greater value exists.
fn build_comparisons(column: &Column, datum: &Datum) -> Option<(String, Option<String>)> {
    let name = quote_identifier(&column.name);
    let build_pair =
        |operand: &str, value: &str| (format!("{operand} = {value}"), Some(format!("{operand} > {value}")));
    let max_ordinal = match &column.kind {
        ColumnType::Enum { labels, .. } => labels.len() as u64,
        ColumnType::Set { labels, .. } => 1u64.unbounded_shl(labels.len() as u32).wrapping_sub(1),
        column_type => {
            return format_literal(datum, column_type)
                .map(|value| build_pair(&build_unindexed_operand(column, datum).unwrap_or(name), &value));
        }
    };
    let ordinal = match *datum {
        Datum::Int(ordinal) => ordinal as u64,
        Datum::UInt(ordinal) => ordinal,
        _ => return None,
    };
    if !(1..=MAX_ENUMERATED_VALUES).contains(&max_ordinal) {
        return Some(build_pair(&format!("CAST({name} AS UNSIGNED)"), &ordinal.to_string()));
    }
    // An index on an ENUM or SET supports only equality lookups, so the greater values are enumerated.
    let greater_ordinals: Vec<_> =
        (ordinal.saturating_add(1)..=max_ordinal).map(|ordinal| ordinal.to_string()).collect();
    Some((
        format!("{name} = {ordinal}"),
        (!greater_ordinals.is_empty()).then(|| format!("{name} IN ({})", greater_ordinals.join(", "))),
    ))
}

/// Returns an operand that bypasses the index if `datum` may be a rounded-up maximum. For example, the maximum
/// FLOAT(12,5) is stored as 1e7, which an index lookup treats as out of range.
fn build_unindexed_operand(column: &Column, datum: &Datum) -> Option<String> {
    let (ColumnType::Float | ColumnType::Double, Datum::Text(text)) = (&column.kind, datum) else { return None };
    let magnitude = text.parse::<f32>().ok()?.abs();
    format!("{magnitude:e}").starts_with("1e").then(|| format!("{} * 1e0", quote_identifier(&column.name)))
}

/// Returns a condition that is true if any of `terms` is true.
pub fn join_with_or(terms: &[String]) -> String {
    if terms.is_empty() { "FALSE".into() } else { format!("({})", terms.join(" OR ")) }
}
