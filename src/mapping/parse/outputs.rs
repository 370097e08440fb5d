//! Parses the outputs of one mapping file, and computes their configuration hashes.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value as Json;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Item, LoadSettings, MessageOptions, ParsedSection, Projection, SectionParser, Span, Template, ValueExpression,
    projection::TableRef,
    reader::MappingReader,
    unused_keys::{FIELD_KEYS, report_unused_keys, report_unused_query_keys},
};
use crate::{
    mapping::Output,
    model::{EntryFormat, KeyEncoding, ValueEncoding},
};

const MAX_OUTPUTS: usize = 1000;

/// The parsed definition of one output. Its serialized form is hashed into the output's fingerprint, so changing a
/// serialized field or variant name, here or in a nested type, re-warms every deployment.
#[derive(Debug, Serialize)]
pub struct OutputSpec {
    pub table: TableRef,
    #[serde(rename = "shape")]
    pub projection: Projection,
    pub layout: Layout,
    #[serde(skip)]
    pub assume_unique: bool,
    #[serde(skip)]
    pub span: Span,
}

/// The part of an [`OutputSpec`] that depends on the kind of target.
#[derive(Debug, Serialize)]
pub struct Layout {
    /// The name of the output type. It represents `entry_format` in the fingerprint, so formats that produce
    /// different entries must have different names.
    #[serde(rename = "word")]
    pub type_name: &'static str,
    #[serde(skip)]
    pub entry_format: EntryFormat,
    pub address: Address,
    /// The entry's value or score, if the entry does not consist of fields.
    pub value: Option<ValueExpression>,
    pub ttl: Option<Duration>,
    #[serde(rename = "style")]
    pub message_options: Option<MessageOptions>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    Key {
        key: Template,
        member: Option<Template>,
    },
    /// If `id` is empty, the document's `_id` is the table's key.
    Document {
        database: Option<String>,
        collection: String,
        id: Vec<ValueExpression>,
    },
}

impl Layout {
    pub(super) fn has_fields(&self) -> bool {
        self.value.is_none() && self.entry_format.value_encoding() != ValueEncoding::Empty
    }

    /// Returns the expressions that make up the entry's key, including its field or member.
    pub fn list_key_expressions(&self) -> Vec<&ValueExpression> {
        match &self.address {
            Address::Key { key, member } => {
                key.iter_expressions().chain(member.iter().flat_map(Template::iter_expressions)).collect()
            }
            Address::Document { id, .. } => id.iter().collect(),
        }
    }

    fn build_output_id(&self, table: &TableRef) -> String {
        match &self.address {
            Address::Document { database: Some(database), collection, .. } => format!("{database}.{collection}"),
            Address::Document { collection, .. } => collection.clone(),
            Address::Key { key, member: Some(member) } => format_key_with_member(&self.entry_format, key, member),
            Address::Key { key, .. } if self.entry_format.owns_entries() => key.to_string(),
            Address::Key { key, .. } => format!("{} {key} from {}", self.type_name, table.name),
        }
    }
}

/// Formats a key with its member, or a topic with its message key. The result is part of output ids.
pub fn format_key_with_member(
    entry_format: &EntryFormat,
    key: impl std::fmt::Display,
    member: impl std::fmt::Display,
) -> String {
    let label = match entry_format.key_encoding() {
        KeyEncoding::Member { label } => label,
        _ => "key",
    };
    format!("{key} {label} {member}")
}

struct Mapping<'a> {
    name: &'a str,
    table: Option<TableRef>,
    projection: Projection,
}

pub fn read_outputs(reader: &MappingReader, parsers: &[&'static dyn SectionParser], name: &str) -> Option<Vec<Output>> {
    let document = reader.parse()?;
    let mut section = reader.read_root_section(&document)?;
    let table = super::root::read_root_table(&mut section, name);
    let field_keys: Vec<_> = FIELD_KEYS.iter().filter_map(|key| Some((*key, section.find_key_span(key)?))).collect();
    let mut projection = Projection::read(&mut section);
    projection.read_joins(&mut section, 0, &mut 0);
    let mapping = Mapping { name, table, projection };

    let mut items = Vec::new();
    for parser in parsers {
        items.extend(section.take(parser.name()).iter().flat_map(Item::iter_elements).map(|item| (*parser, item)));
    }
    if items.is_empty() {
        let sections: Vec<_> =
            parsers.iter().map(|parser| format!("[[{}]] with a `{}`", parser.name(), parser.required_key())).collect();
        let help = format!("add one of these sections: {}", sections.join(", "));
        reader.report_error::<()>(&section.span, "the mapping has no outputs", help);
    }
    section.reject_unknown_keys("a mapping");
    if let Some((_, first_excess_item)) = items.get(MAX_OUTPUTS) {
        let message = format!("the mapping has more than {MAX_OUTPUTS} outputs");
        return first_excess_item.report_error(message, "split them across several files");
    }
    let outputs: Vec<_> = items.iter().filter_map(|(parser, item)| mapping.read_output(*parser, item)).collect();
    // After another error, a key may only appear to be unused.
    if !reader.has_errors() {
        report_unused_keys(reader, &mapping.projection, &field_keys, &outputs);
        for output in &outputs {
            report_unused_query_keys(reader, output);
        }
    }
    Some(outputs)
}

impl Mapping<'_> {
    fn read_output(&self, parser: &'static dyn SectionParser, item: &Item) -> Option<Output> {
        let mut section = item.read_section()?;
        let ParsedSection { display_name, layout, load_settings } = parser.parse_section(&mut section)?;
        let target = section.take("target").and_then(|item| item.read_name());
        let warm_span = section.find_key_span("warm");
        let mut warm = false;
        let mut adopt = false;
        let mut assume_unique = false;
        match load_settings {
            LoadSettings::Mirror => {
                warm = section.take_bool("warm").unwrap_or(true);
                adopt = section.take_bool("adopt").unwrap_or(false);
                assume_unique = section.take_bool("assume_unique").unwrap_or(false);
            }
            LoadSettings::OptionalSnapshot => warm = section.take_bool("warm").unwrap_or(false),
            LoadSettings::ChangesOnly => {}
        }
        let has_fields = layout.as_ref().is_none_or(Layout::has_fields);
        let output_projection =
            if has_fields { Projection::read(&mut section) } else { Projection::read_filter(&mut section) };
        section.reject_unknown_keys(&format!("this {display_name} output"));
        let is_excluded =
            |name: &&_| self.projection.excludes_name(name) && !output_projection.fields.contains_key(*name);
        if let Some(name) = output_projection.include.iter().flatten().find(is_excluded) {
            let help = "an output can only narrow the mapping's `include` and `exclude`; move those into the outputs";
            return item.reader.report_error(&name.span, format!("the mapping excludes `{name}`"), help);
        }

        let layout = layout?;
        let table = self.table.clone()?;
        let expressions: Vec<_> = layout.list_key_expressions().into_iter().chain(&layout.value).collect();
        let projection = self.projection.merge_for_output(output_projection, &expressions, has_fields);
        if !layout.entry_format.owns_entries()
            && let Some(join) = projection.joins.keys().next()
        {
            let help = format!("move the output to a mapping without `{join}`, or exclude `{join}` from this output");
            return item.report_error(format!("{display_name} outputs cannot use lookups or embeds"), help);
        }
        let spec = OutputSpec { table, projection, layout, assume_unique, span: item.span.clone() };
        let uses_default_database = spec.iter_tables().any(|table| table.uses_default_database);
        Some(Output {
            id: spec.layout.build_output_id(&spec.table),
            mapping: self.name.to_owned(),
            target: target.map_or_else(|| parser.name().to_owned(), |name| name.text),
            section: parser,
            table: spec.table.to_pattern(),
            uses_default_database,
            warm,
            warm_location: warm_span.map(|span| span.to_location()),
            adopt,
            config_hash: xxh3_64(canonicalize_json(serde_json::json!([spec, warm])).to_string().as_bytes()),
            location: spec.span.to_location(),
            spec,
        })
    }
}

impl OutputSpec {
    pub fn iter_tables(&self) -> impl Iterator<Item = &TableRef> {
        [&self.table].into_iter().chain(self.projection.list_joined_tables())
    }
}

/// Sorts object keys and removes nulls, so that adding an option does not change the hash of files that omit it.
fn canonicalize_json(json: Json) -> Json {
    match json {
        Json::Object(mut object) => {
            object.sort_keys();
            let non_null_members = object.into_iter().filter(|(_, value)| !value.is_null());
            non_null_members.map(|(key, value)| (key, canonicalize_json(value))).collect()
        }
        Json::Array(array) => array.into_iter().map(canonicalize_json).collect(),
        other => other,
    }
}
