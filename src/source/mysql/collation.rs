//! Loads from the server the collation tables that compiled expressions have requested.

use mysql_async::{Conn, prelude::Queryable};

use super::{error_code, select::apply_collation};
use crate::{
    error::{Error, Result},
    model::{
        Collation,
        collation::{CaseMapping, CollationMethod, CollationRegistry, Weights},
    },
};

/// Separates the characters in one query. It has a single weight, which no other character shares.
const SEPARATOR: char = '\t';
/// Keeps a query and its result well below the smallest default `max_allowed_packet`.
const CHARACTERS_PER_QUERY: usize = 16 * 1024;

/// Loads every requested collation table. Call it after compiling expressions and before evaluating them. It sends no
/// query if no table is pending.
///
/// A configuration error means that the server lacks a collation. Each call returns that error while an expression
/// that needs the collation exists. The other collations are still loaded.
pub async fn load_requested_collations(conn: &mut Conn, collations: &CollationRegistry) -> Result<()> {
    let mut result = Ok(());
    for requested in collations.weights.list_unloaded() {
        let loaded = fetch_weights(conn, &requested.collation).await;
        result = result.and(loaded.map(|table| _ = requested.table.set(table)));
    }
    for requested in collations.case_mappings.list_unloaded() {
        let loaded = fetch_case_mappings(conn, &requested.collation).await;
        result = result.and(loaded.map(|table| _ = requested.table.set(table)));
    }
    result
}

async fn fetch_weights(conn: &mut Conn, collation: &Collation) -> Result<Weights> {
    let method = CollationMethod::from_collation(collation).ok_or_else(|| build_incompatible_error(collation))?;
    if matches!(method, CollationMethod::Uca1400 { .. }) {
        return fetch_levels(conn, collation, method).await;
    }
    let code_points: Vec<u32> = method.code_points().collect();
    let mut table = Weights::new(method, 1);
    for code_points in code_points.chunks(CHARACTERS_PER_QUERY) {
        let mut text = String::from(SEPARATOR);
        for &code_point in code_points {
            text.extend([
                char::from_u32(code_point).filter(|&character| character != SEPARATOR).unwrap_or('?'),
                SEPARATOR,
            ]);
        }
        let text = apply_collation(&format!("_utf8mb4 x'{}'", hex::encode(text)), collation);
        let response = conn.query_first(format!("SELECT WEIGHT_STRING({text})")).await;
        let response: Option<Option<Vec<u8>>> = response.map_err(|error| map_query_error(error, collation))?;
        let response = response.flatten().unwrap_or_default();
        let weights: Vec<u16> = match method {
            CollationMethod::SingleByte => response.into_iter().map(u16::from).collect(),
            _ => decode_weights(&response),
        };
        let (separator, weights) = weights.split_first().ok_or_else(|| build_incompatible_error(collation))?;
        let weights_per_character: Vec<_> = weights.split(|weight| weight == separator).collect();
        if weights_per_character.len() != code_points.len() + 1 {
            return Err(build_incompatible_error(collation));
        }
        for (&code_point, weights) in code_points.iter().zip(weights_per_character) {
            table.push(if code_point == u32::from(SEPARATOR) { std::slice::from_ref(separator) } else { weights });
        }
    }
    Ok(table)
}

/// Loads each level of a MariaDB collation that has contractions and up to three levels.
async fn fetch_levels(conn: &mut Conn, collation: &Collation, method: CollationMethod) -> Result<Weights> {
    // A server without the collation also lacks the syntax of the other queries, so this one reports the cause.
    let probe = format!("SELECT {}", apply_collation("''", collation));
    conn.query_drop(probe).await.map_err(|error| map_query_error(error, collation))?;
    let characters: Vec<_> =
        method.code_points().map(|code_point| char::from_u32(code_point).unwrap_or('?').to_string()).collect();
    let contractions = method.list_contractions();
    let mut next_level = None;
    for &level in method.list_levels().iter().rev() {
        let mut table = Weights::new(method, level);
        for characters in characters.chunks(CHARACTERS_PER_QUERY) {
            for weights in fetch_level_weights(conn, collation, level, characters).await? {
                table.push(&weights);
            }
        }
        for (text, weights) in
            contractions.iter().zip(fetch_level_weights(conn, collation, level, &contractions).await?)
        {
            table.add_contraction(text.clone(), weights);
        }
        table.next_level = next_level.map(Box::new);
        next_level = Some(table);
    }
    next_level.ok_or_else(|| build_incompatible_error(collation))
}

/// Returns the weights of each of `texts` on `level`. Above level 1 no character has a weight of its own that could
/// separate the texts, so each text is a row, and the server joins their weights into one list.
async fn fetch_level_weights(
    conn: &mut Conn,
    collation: &Collation,
    level: u8,
    texts: &[String],
) -> Result<Vec<Vec<u16>>> {
    let hex_texts: Vec<_> = texts.iter().map(hex::encode).collect();
    let text = apply_collation("CONVERT(UNHEX(h) USING utf8mb4)", collation);
    let query = format!(
        "SET STATEMENT group_concat_max_len = 4194304 FOR \
         SELECT GROUP_CONCAT(HEX(WEIGHT_STRING({text} LEVEL {level})) ORDER BY n) \
         FROM JSON_TABLE('[\"{}\"]', '$[*]' COLUMNS (n FOR ORDINALITY, h VARCHAR(24) PATH '$')) AS texts",
        hex_texts.join("\",\"")
    );
    let response: Option<Option<String>> =
        conn.query_first(query).await.map_err(|error| map_query_error(error, collation))?;
    let response = response.flatten().unwrap_or_default();
    let weights: Vec<_> = response.split(',').flat_map(hex::decode).map(|bytes| decode_weights(&bytes)).collect();
    if weights.len() == texts.len() { Ok(weights) } else { Err(build_incompatible_error(collation)) }
}

fn decode_weights(bytes: &[u8]) -> Vec<u16> {
    bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes).collect()
}

/// Loads the case mappings of `collation`. The query returns one row per character, because a character whose other
/// case has a longer encoding corrupts the rest of its string.
async fn fetch_case_mappings(conn: &mut Conn, collation: &Collation) -> Result<CaseMapping> {
    let digits = (0..51).map(|digit| format!("SELECT {digit} d")).collect::<Vec<_>>().join(" UNION ALL ");
    // 51³ code points cover planes 0 and 1. No letter in a higher plane has a case mapping.
    let code_points = format!("SELECT (a.d * 51 + b.d) * 51 + c.d n FROM ({digits}) a, ({digits}) b, ({digits}) c");
    let letter = apply_collation("CHAR(n USING utf32)", collation);
    let [lower, upper] =
        ["LOWER", "UPPER"].map(|case| format!("CAST(CONVERT({case}({letter}) USING utf8mb4) AS BINARY)"));
    let query = format!(
        "SELECT n, {lower}, {upper} FROM ({code_points}) p \
         WHERE n NOT BETWEEN 55296 AND 57343 AND CAST(LOWER({letter}) AS BINARY) <> CAST(UPPER({letter}) AS BINARY)"
    );
    type MappedBytes = Option<Vec<u8>>;
    let rows: Vec<(u32, MappedBytes, MappedBytes)> =
        conn.query(query).await.map_err(|error| map_query_error(error, collation))?;
    let mut casing = CaseMapping::default();
    for (code_point, lower, upper) in rows {
        let letter = char::from_u32(code_point).ok_or_else(|| build_incompatible_error(collation))?;
        for (table, mapped) in [(&mut casing.lower, lower), (&mut casing.upper, upper)] {
            let mapped = mapped.and_then(|mapped| String::from_utf8(mapped).ok()?.parse().ok());
            if mapped != Some(letter) {
                table.insert(letter, mapped);
            }
        }
    }
    Ok(casing)
}

fn map_query_error(error: mysql_async::Error, collation: &Collation) -> Error {
    match error {
        mysql_async::Error::Server(error) if error.code == error_code::UNKNOWN_COLLATION => build_collation_error(
            format!("an expression needs the collation {}, which the source does not have", collation.name),
        ),
        error => Error::from(error)
            .into_transient()
            .with_context(format_args!("cannot read the collation {} from the source", collation.name)),
    }
}

fn build_incompatible_error(collation: &Collation) -> Error {
    build_collation_error(format!(
        "the source's collation {} does not behave like the MySQL collation of that name",
        collation.name
    ))
}

fn build_collation_error(message: String) -> Error {
    Error::configuration(message)
        .with_help("specify another collation in the expression, as in `x COLLATE utf8mb4_general_ci`")
}
