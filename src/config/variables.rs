//! Expands `${NAME}`, `${NAME:-default}` and `${file:PATH}` references in the settings.

use std::sync::LazyLock;

use regex::Regex;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::read_text;
use crate::error::{Error, Location, Result};

/// Matches a reference, and captures the text between its braces.
pub static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{(\w+(?::-[^{}]*)?|file:[^}]+)\}").expect("a valid pattern"));

/// Returns the value of the text between a reference's braces.
pub fn resolve_reference(reference: &str) -> Result<String> {
    if let Some(path) = reference.strip_prefix("file:").map(str::trim) {
        return read_text(path.as_ref()).map(|text| text.trim_end_matches(['\r', '\n']).to_owned()).map_err(|error| {
            Error::configuration(format!("cannot read the secret in {path}: {error}"))
                .with_help("${file:PATH} names a text file that this user can read")
        });
    }
    match reference.split_once(":-") {
        Some((name, default)) => {
            Ok(std::env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| default.to_owned()))
        }
        None => std::env::var(reference).map_err(|_| {
            Error::configuration(format!("the environment variable {reference} is not set"))
                .with_help(format!("export {reference}, or give it a default as in ${{{reference}:-value}}"))
        }),
    }
}

/// Expands the references in every string of `table`. URLs are skipped, because their values must be percent-encoded
/// and are resolved only if a command needs them. `locate` converts a byte offset in the file into a location.
pub fn expand_table(table: &mut DeTable<'_>, locate: &dyn Fn(usize) -> Location) -> Result<()> {
    for (key, value) in table.iter_mut() {
        let is_url = key.get_ref() == "url" && value.get_ref().is_str();
        if !is_url {
            expand_value(value, locate)?;
        }
    }
    Ok(())
}

fn expand_value(value: &mut Spanned<DeValue<'_>>, locate: &dyn Fn(usize) -> Location) -> Result<()> {
    let offset = value.span().start;
    match value.get_mut() {
        DeValue::String(text) => {
            *text = expand_text(text, resolve_reference).map_err(|error| error.with_location(locate(offset)))?.into();
            Ok(())
        }
        DeValue::Array(elements) => elements.iter_mut().try_for_each(|element| expand_value(element, locate)),
        DeValue::Table(table) => expand_table(table, locate),
        _ => Ok(()),
    }
}

/// Replaces each reference in `text` with its value, which is not expanded again, and each `$${` with `${`.
fn expand_text(mut text: &str, resolve: impl Fn(&str) -> Result<String>) -> Result<String> {
    let mut expanded = String::new();
    while let Some(start) = text.find("${") {
        let (literal, remainder) = text.split_at(start);
        expanded += literal;
        if literal.ends_with('$') {
            text = &remainder[1..];
            continue;
        }
        let Some(captures) = REFERENCE.captures(remainder).filter(|captures| captures.get_match().start() == 0) else {
            return Err(Error::configuration("`${` does not start a valid reference")
                .with_help("write ${NAME}, ${NAME:-default} or ${file:PATH}; write $${ for a literal ${"));
        };
        expanded += &resolve(&captures[1])?;
        text = &remainder[captures.get_match().end()..];
    }
    Ok(expanded + text)
}
