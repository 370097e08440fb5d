//! Parses mapping files into validated [`Output`]s, and compiles an output against table definitions into a [`Plan`],
//! which renders entries. `docs/mappings.md` describes the mapping language.

mod automaton;
pub mod draft;
pub mod expr;
mod json_schema;
mod output;
mod ownership;
mod parse;
mod plan;

pub use json_schema::build_json_schema;
pub use output::{Output, collect_table_patterns};
pub use ownership::{find_conflicts, scopes_overlap};
pub use plan::{ForeignKeyIndex, KeyDecoder, Plan, TablePlan, describe_key, pack_columns};

pub use self::parse::{list_mapping_files, load_mappings, load_mappings_with_params};

/// The items with which a sink parses its section of a mapping file.
pub mod section {
    pub use crate::mapping::parse::{
        Address, Item, Layout, LoadSettings, MessageOptions, ParsedSection, Section, SectionParser, Template,
        ValueExpression,
    };
}

#[cfg(test)]
mod tests;
