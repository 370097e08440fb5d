//! Builds the condition that finds the parents of changed rows, for a join of different types or collations.
//!
//! A changed row may no longer exist, so its values are sent as literals. The server converts a literal by other rules
//! than a column, so each conversion that the join implies is written out here. The condition must hold for every
//! parent that the join matches. It may hold for others too, whose entries are then rewritten with the same values.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use regex::Regex;

use super::{
    condition::{build_match_condition, join_with_or},
    literal::{apply_collation, format_literal, format_utf8_literal},
};
use crate::{
    model::{Collation, ColumnPair, ColumnType, Comparison, Datum, Join, Key, Table},
    source::mysql::charset::Charsets,
    util::quote_identifier,
};

/// Every integer of a smaller magnitude has its own double.
const MAX_EXACT_INTEGER: f64 = (1u64 << 53) as f64;
/// An upper bound on the tolerance with which the server compares a `FLOAT(M,D)`.
const FIXED_DIGITS_TOLERANCE: f64 = 0.5;
const DATE_LENGTH: usize = "2027-01-02".len();

/// Matches the part of a string that the server reads as a number.
static NUMERIC_PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?").expect("the numeric prefix is a valid regex")
});

/// The parents that one joined value may match.
enum Candidates {
    /// Those whose column equals this value of the column's own type.
    Equal(Datum),
    /// Those for which the expression `operand` equals `literal`.
    Converted {
        operand: String,
        literal: String,
    },
    /// Those that satisfy this range condition.
    Range(String),
    All,
}

/// Builds a condition for the rows of `parent` that `join` would match with a row that has one of `values`.
pub fn build_parent_condition(parent: &Table, join: &Join, values: &[Key], charsets: &Charsets) -> String {
    let mut conditions = Vec::new();
    for (index, pair) in join.iter_column_pairs(parent).enumerate() {
        let datums: BTreeSet<_> = values.iter().filter_map(|key| key.get(index)).collect();
        let candidates = datums.into_iter().map(|datum| find_candidates(pair, datum, charsets));
        let (_, parent_column) = join.on[index];
        conditions.push(build_column_condition(parent, parent_column, candidates, charsets));
    }
    conditions.join(" AND ")
}

fn build_column_condition(
    parent: &Table,
    column: usize,
    candidates: impl Iterator<Item = Candidates>,
    charsets: &Charsets,
) -> String {
    let mut keys = Vec::new();
    let mut literals_by_operand = BTreeMap::<_, Vec<_>>::new();
    let mut terms = Vec::new();
    for candidates in candidates {
        match candidates {
            Candidates::Equal(datum) => keys.push(vec![datum]),
            Candidates::Converted { operand, literal } => literals_by_operand.entry(operand).or_default().push(literal),
            Candidates::Range(condition) => terms.push(condition),
            Candidates::All => return "TRUE".into(),
        }
    }
    if !keys.is_empty() {
        terms.push(build_match_condition(parent, &[column], &keys, charsets));
    }
    for (operand, literals) in literals_by_operand {
        terms.push(format!("{operand} IN ({})", literals.join(", ")));
    }
    join_with_or(&terms)
}

fn find_candidates(pair: ColumnPair, datum: &Datum, charsets: &Charsets) -> Candidates {
    let column = quote_identifier(&pair.parent.name);
    let is_unambiguous = |collation: &Collation, text: &str| !charsets.is_ambiguous(&collation.charset, text);
    match (pair.resolve_comparison(), datum) {
        (Ok(Comparison::Direct), _) => Candidates::Equal(datum.clone()),
        (Ok(Comparison::Text(collation)), Datum::Text(text)) if is_unambiguous(collation, text) => {
            find_text_candidates(pair, collation, text)
        }
        (Ok(Comparison::Bytes(collation)), Datum::Text(text)) if is_unambiguous(collation, text) => {
            let literal = format!("CAST({} AS BINARY)", apply_collation(&format_utf8_literal(text), collation));
            Candidates::Converted { operand: column, literal }
        }
        (Ok(Comparison::Double), _) => match convert_to_double(datum, &pair.joined.kind) {
            Some(number) => find_number_candidates(pair, number),
            None => Candidates::All,
        },
        (Ok(Comparison::ParsedDate), Datum::Text(text)) if is_plain_date(text) => match pair.parent.kind {
            // MySQL discards the time of a text that it compares with a DATE, and may round a fraction of a second.
            ColumnType::Date => Candidates::Equal(Datum::Text(text[..DATE_LENGTH].into())),
            _ if text.contains('.') => Candidates::All,
            _ => Candidates::Equal(datum.clone()),
        },
        (Ok(Comparison::ParsedParent(sql_type)), Datum::Text(text)) if is_plain_date(text) || sql_type != "DATE" => {
            let literal = format!("CAST({} AS {sql_type})", format_utf8_literal(text));
            Candidates::Converted { operand: format!("CAST({column} AS {sql_type})"), literal }
        }
        _ => Candidates::All,
    }
}

/// Finds the parents that equal `text` in `collation`. It uses the parent's own collation, and so its index, if that
/// finds at least the same rows.
fn find_text_candidates(pair: ColumnPair, collation: &Collation, text: &str) -> Candidates {
    let column = quote_identifier(&pair.parent.name);
    match pair.parent.kind.collation() {
        Some(parent) if collation.extends(parent) && text.chars().all(|character| character.len_utf8() < 4) => {
            Candidates::Equal(Datum::Text(text.into()))
        }
        Some(parent) if collation.is_binary() && (parent.is_pad_space() || !collation.is_pad_space()) => {
            Candidates::Equal(Datum::Text(text.into()))
        }
        // The join ignores trailing spaces, but the parent's index does not. A space sorts before `!`.
        Some(parent) if collation.is_binary() => {
            let trimmed = text.trim_end_matches(' ');
            let lower_bound = apply_collation(&format_utf8_literal(trimmed), parent);
            let upper_bound = apply_collation(&format_utf8_literal(&format!("{trimmed}!")), parent);
            Candidates::Range(format!("{column} BETWEEN {lower_bound} AND {upper_bound}"))
        }
        _ => Candidates::Converted {
            operand: apply_collation(&column, collation),
            literal: apply_collation(&format_utf8_literal(text), collation),
        },
    }
}

/// Finds the parents that equal `number` when they are converted to doubles.
fn find_number_candidates(pair: ColumnPair, number: f64) -> Candidates {
    let column = quote_identifier(&pair.parent.name);
    let operand = if pair.can_use_parent_index() { column } else { format!("{column} + 0e0") };
    let is_rounded = match pair.parent.kind {
        ColumnType::Int { .. } => number.abs() >= MAX_EXACT_INTEGER,
        ColumnType::Decimal { .. } => true,
        _ => false,
    };
    let tolerance = match pair.has_fixed_digits() {
        true => FIXED_DIGITS_TOLERANCE,
        false if is_rounded => 0.0,
        false => return Candidates::Converted { operand, literal: format!("{number:e}") },
    };
    // An index compares exactly, so the range includes every value that rounds to `number`.
    let lower_bound = (number - tolerance).next_down().max(f64::MIN);
    let upper_bound = (number + tolerance).next_up().min(f64::MAX);
    Candidates::Range(format!("{operand} BETWEEN {lower_bound:e} AND {upper_bound:e}"))
}

/// Converts `datum`, a value of `column_type`, as the server does. Returns `None` if the result is not certain.
fn convert_to_double(datum: &Datum, column_type: &ColumnType) -> Option<f64> {
    let find_label = |labels: &[String], text: &str| labels.iter().position(|label| label == text);
    match (datum, column_type) {
        (Datum::Int(number), _) => Some(*number as f64),
        // Some servers treat a BIT or SET value as signed.
        (Datum::UInt(_), ColumnType::Bit { .. }) => None,
        (_, ColumnType::Set { labels, .. }) if labels.len() == 64 => None,
        (Datum::UInt(number), _) => Some(*number as f64),
        // An empty string is a label or the invalid value, whose number is 0.
        (Datum::Text(text), ColumnType::Enum { labels, .. } | ColumnType::Set { labels, .. }) if text.is_empty() => {
            find_label(labels, text).is_none().then_some(0.0)
        }
        (Datum::Text(text), ColumnType::Enum { labels, .. }) => Some((find_label(labels, text)? + 1) as f64),
        (Datum::Text(text), ColumnType::Set { labels, .. }) => {
            let bits = text.split(',').map(|member| Some(1u64 << find_label(labels, member)?));
            Some(bits.sum::<Option<u64>>()? as f64)
        }
        (Datum::Text(text), _) => parse_numeric_prefix(text),
        (Datum::Bytes { hex: bytes }, _) => parse_numeric_prefix(&String::from_utf8_lossy(bytes)),
    }
}

fn parse_numeric_prefix(text: &str) -> Option<f64> {
    match NUMERIC_PREFIX.find(text) {
        Some(prefix) => prefix.as_str().parse().ok().filter(|number: &f64| number.is_finite()),
        // Servers skip different kinds of leading whitespace.
        None if text.starts_with(char::is_whitespace) => None,
        None => Some(0.0),
    }
}

/// Returns whether every server parses `text` as the same valid date, with or without a time.
fn is_plain_date(text: &str) -> bool {
    format_literal(&Datum::Text(text.into()), &ColumnType::Date).is_some()
        && !text.ends_with('Z')
        && text[..DATE_LENGTH].parse::<jiff::civil::Date>().is_ok()
}
