//! Typed access to TOML values. An accessor that fails records the error and returns `None`, so that parsing continues
//! and reports all errors of a file.

use std::{
    cell::RefCell,
    collections::{BTreeMap, btree_map::Entry},
    time::Duration,
};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{Name, Span};
use crate::{error::Error, util::find_closest_match};

const MAX_ERRORS: usize = 100;
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);

/// Parses one mapping file and collects its errors.
pub struct MappingReader<'a> {
    start_span: Span,
    pub default_database: Option<&'a str>,
    pub params: &'a BTreeMap<String, String>,
    errors: RefCell<Vec<Error>>,
}

impl<'a> MappingReader<'a> {
    pub fn new(start_span: Span, default_database: Option<&'a str>, params: &'a BTreeMap<String, String>) -> Self {
        Self { start_span, default_database, params, errors: RefCell::default() }
    }

    pub fn parse(&self) -> Option<Spanned<DeValue<'_>>> {
        let table = self.record_result(DeTable::parse(self.start_span.file_text()).map_err(|cause| {
            let offset = cause.span().map_or(0, |span| span.start);
            let (before, after) = self.start_span.file_text().split_at_checked(offset).unwrap_or_default();
            let mut line = before.rsplit('\n').take(1).chain(after.split('\n').take(1)).flat_map(str::chars);
            let help = match line.find(|character| !character.is_ascii() && !character.is_alphanumeric()) {
                Some(invalid_character) => {
                    format!(
                        "the line contains U+{:04X}; TOML requires ASCII spaces and straight quotes",
                        invalid_character as u32
                    )
                }
                None => "strings must be quoted, keys must be unique, and an output starts with [[redis]] or [[mongo]]"
                    .into(),
            };
            self.start_span.with_offset(offset).build_error(format!("invalid TOML: {}", cause.message()), help)
        }))?;
        Some(Spanned::new(0..0, DeValue::Table(table.into_inner())))
    }

    pub fn build_item<'r>(&'r self, key: &'r str, key_span: Span, value: &'r Spanned<DeValue<'r>>) -> Item<'r> {
        Item {
            reader: self,
            key,
            key_span,
            span: self.start_span.with_offset(value.span().start),
            value: value.get_ref(),
        }
    }

    pub fn read_root_section<'r>(&'r self, value: &'r Spanned<DeValue<'r>>) -> Option<Section<'r>> {
        self.build_item("", self.start_span.clone(), value).read_section()
    }

    /// Returns the value of `result`, or records its error and returns `None`.
    pub fn record_result<T>(&self, result: Result<T, Error>) -> Option<T> {
        result.map_err(|error| self.errors.borrow_mut().push(error)).ok()
    }

    /// Records an error at `span`. Always returns `None`.
    pub fn report_error<T>(&self, span: &Span, message: impl Into<String>, help: impl Into<String>) -> Option<T> {
        self.record_result(Err(span.build_error(message, help)))
    }

    pub fn has_errors(&self) -> bool {
        !self.errors.borrow().is_empty()
    }

    fn is_below_error_limit(&self) -> bool {
        self.errors.borrow().len() < MAX_ERRORS
    }

    /// Returns the recorded errors without duplicates, ordered by line and column.
    pub fn into_errors(self) -> Vec<Error> {
        let is_limit_reached = !self.is_below_error_limit();
        let mut errors = self.errors.into_inner();
        errors.sort_by_key(|error| error.location.as_ref().map(|location| (location.line, location.column)));
        errors.dedup();
        if is_limit_reached {
            let message = format!("stopped parsing after {MAX_ERRORS} errors");
            errors.push(self.start_span.build_error(message, "fix these errors, and check again"));
        }
        errors
    }
}

/// A TOML value and its key.
#[derive(Clone)]
pub struct Item<'a> {
    pub reader: &'a MappingReader<'a>,
    pub key: &'a str,
    pub key_span: Span,
    pub span: Span,
    value: &'a DeValue<'a>,
}

impl<'a> Item<'a> {
    pub fn report_error<T>(&self, message: impl Into<String>, help: impl Into<String>) -> Option<T> {
        self.reader.report_error(&self.span, message, help)
    }

    fn report_type_mismatch<T>(&self, expected_type: &str, example: &str) -> Option<T> {
        let message = format!("`{}` must be {expected_type}, not this {}", self.key, self.value.type_str());
        self.report_error(message, format!("write it like {example}"))
    }

    pub fn is_table(&self) -> bool {
        self.value.is_table()
    }

    pub fn read_string(&self) -> Option<&'a str> {
        self.value.as_str().or_else(|| self.report_type_mismatch("a string", "\"this\", in quotes"))
    }

    pub fn read_name(&self) -> Option<Name> {
        self.reader.record_result(Name::new(self.read_string()?, self.span.clone()))
    }

    pub fn read_key_name(&self) -> Option<Name> {
        self.reader.record_result(Name::new(self.key, self.key_span.clone()))
    }

    pub fn read_bool(&self) -> Option<bool> {
        self.value.as_bool().or_else(|| self.report_type_mismatch("true or false", "true, without quotes"))
    }

    pub fn as_integer(&self) -> Option<i64> {
        self.value.as_integer().and_then(|number| i64::from_str_radix(number.as_str(), number.radix()).ok())
    }

    /// Returns a float, boolean, datetime or string as the content of an SQL string literal.
    pub fn read_scalar(&self) -> Option<String> {
        match self.value {
            DeValue::Float(number) => Some(number.as_str().to_owned()),
            DeValue::Boolean(boolean) => Some(u8::from(*boolean).to_string()),
            DeValue::Datetime(datetime) => Some(datetime.to_string()),
            _ => self.read_string().map(str::to_owned),
        }
    }

    pub fn read_positive_integer(&self) -> Option<u64> {
        let count = self.as_integer().and_then(|number| u64::try_from(number).ok()).filter(|count| *count > 0);
        count.or_else(|| self.report_type_mismatch("a positive integer", "100, without quotes"))
    }

    /// Parses a duration such as `"15m"`. A number without a unit is in seconds.
    pub fn read_duration(&self) -> Option<Duration> {
        let text = self.value.as_str().map(|text| text.trim().to_owned());
        let text = text.or_else(|| Some(self.as_integer()?.to_string())).unwrap_or_default();
        // `humantime` parses the unit `M` as months, although the author may have meant minutes.
        let has_ambiguous_unit = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
        let duration = text.parse().map(Duration::from_secs).or(humantime::parse_duration(&text.to_lowercase()));
        match duration {
            Ok(duration) if !has_ambiguous_unit && (Duration::from_millis(1)..=MAX_DURATION).contains(&duration) => {
                Some(duration)
            }
            _ => {
                let message = format!("`{}` must be a duration between a millisecond and 100 years", self.key);
                self.report_error(message, "write it like \"500ms\", \"90s\", \"15m\", \"24h\" or \"7d\"")
            }
        }
    }

    /// Returns the value of the matching entry in `keywords`, ignoring case, whitespace, hyphens and underscores.
    pub fn read_keyword<T: Clone>(&self, keywords: &[(&str, T)]) -> Option<T> {
        let text = self.read_string()?;
        let matching_entry = keywords.iter().find(|(keyword, _)| normalize_keyword(keyword) == normalize_keyword(text));
        matching_entry.map(|(_, value)| value.clone()).or_else(|| {
            let keywords: Vec<_> = keywords.iter().map(|(keyword, _)| *keyword).collect();
            let help = build_keyword_help(text, &keywords);
            self.report_error(format!("unknown {} `{text}`", self.key), help)
        })
    }

    /// Iterates over the elements of an array. Any other value is treated as an array with one element.
    pub fn iter_elements(&self) -> impl Iterator<Item = Item<'a>> + use<'a> {
        let reader = self.reader;
        let items = match self.value.as_array() {
            Some(array) => {
                array.iter().map(|value| reader.build_item(self.key, self.key_span.clone(), value)).collect()
            }
            None => vec![self.clone()],
        };
        items.into_iter().take_while(move |_| reader.is_below_error_limit())
    }

    /// Iterates over the entries of a table in file order.
    pub fn read_entries(&self) -> Option<impl Iterator<Item = Item<'a>> + use<'a>> {
        let reader = self.reader;
        let table = self.value.as_table().or_else(|| self.report_type_mismatch("a table", "{ name = \"value\" }"))?;
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let build_item = move |(key, value): (&'a Spanned<_>, _)| {
            reader.build_item(
                AsRef::<str>::as_ref(key.get_ref()),
                reader.start_span.with_offset(key.span().start),
                value,
            )
        };
        Some(entries.into_iter().map(build_item).take_while(move |_| reader.is_below_error_limit()))
    }

    pub fn read_section(&self) -> Option<Section<'a>> {
        let mut items = BTreeMap::new();
        for item in self.read_entries()? {
            self.reader.insert_unique(&mut items, normalize_keyword(item.key), item.clone(), &item);
        }
        Some(Section { reader: self.reader, span: self.span.clone(), items, valid_keys: Vec::new() })
    }
}

impl MappingReader<'_> {
    /// Inserts `key` into `map`, or records an error at `item` if it is a duplicate. The TOML parser rejects only
    /// duplicates with identical spelling.
    pub fn insert_unique<K: Ord, V>(&self, map: &mut BTreeMap<K, V>, key: K, value: V, item: &Item) {
        match map.entry(key) {
            Entry::Vacant(entry) => drop(entry.insert(value)),
            Entry::Occupied(_) => {
                let help = "remove one of them; keys are case-insensitive";
                self.report_error::<()>(&item.key_span, format!("duplicate key `{}`", item.key), help);
            }
        }
    }
}

fn normalize_keyword(keyword: &str) -> String {
    keyword.to_lowercase().replace(|c: char| c.is_whitespace() || c == '_' || c == '-', "")
}

/// A TOML table with a fixed set of keys. The valid keys are those that the caller requests through `take`.
pub struct Section<'a> {
    pub reader: &'a MappingReader<'a>,
    pub span: Span,
    items: BTreeMap<String, Item<'a>>,
    valid_keys: Vec<&'static str>,
}

impl<'a> Section<'a> {
    pub fn take(&mut self, key: &'static str) -> Option<Item<'a>> {
        self.valid_keys.push(key);
        self.take_unlisted(key)
    }

    /// Removes and returns the item under `key`, without listing `key` as valid in this section.
    pub fn take_unlisted(&mut self, key: &str) -> Option<Item<'a>> {
        self.items.remove(&normalize_keyword(key))
    }

    /// Returns the span of `key`, if the section has it and it has not been taken.
    pub fn find_key_span(&self, key: &str) -> Option<Span> {
        Some(self.items.get(&normalize_keyword(key))?.key_span.clone())
    }

    pub fn take_bool(&mut self, key: &'static str) -> Option<bool> {
        self.take(key)?.read_bool()
    }

    pub fn take_required(&mut self, key: &'static str, example: &str) -> Option<Item<'a>> {
        let item = self.take(key);
        item.or_else(|| {
            self.reader.report_error(&self.span, format!("`{key}` is missing"), format!("add {key} = {example}"))
        })
    }

    /// Records an error for each key that was not taken. `description` names this section in the message.
    pub fn reject_unknown_keys(self, description: &str) {
        for item in self.items.values().take_while(|_| self.reader.is_below_error_limit()) {
            let help = build_keyword_help(item.key, &self.valid_keys);
            self.reader.report_error::<()>(
                &item.key_span,
                format!("unknown key `{}` in {description}", item.key),
                help,
            );
        }
    }
}

/// Returns help text that lists all of `keywords`, after the one that is closest to `unknown_keyword`, if any is close.
fn build_keyword_help(unknown_keyword: &str, keywords: &[&str]) -> String {
    let keyword_list = keywords.join(", ");
    match find_closest_match(unknown_keyword, keywords.iter().copied()) {
        Some(closest_keyword) => format!("did you mean `{closest_keyword}`? Here you can use {keyword_list}"),
        None => format!("here you can use {keyword_list}"),
    }
}
