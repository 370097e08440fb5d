//! One output of a mapping, after every validation that does not need the source.

use std::{collections::HashSet, sync::Arc};

use super::{
    Plan,
    parse::{OutputSpec, SectionParser},
};
use crate::{
    error::{Error, Location},
    model::{Catalog, TableName, TablePattern, collation::CollationRegistry},
};

#[derive(Debug)]
pub struct Output {
    /// The key template or the collection name, in canonical form. It is unique within a target.
    pub id: String,
    pub mapping: String,
    pub target: String,
    /// The parser of the section that defines the output. It identifies the kind of target.
    pub section: &'static dyn SectionParser,
    pub table: TablePattern,
    pub uses_default_database: bool,
    /// Whether all rows are loaded when the output is new or has missed changes.
    pub warm: bool,
    /// The location of the `warm` key, if the output has one.
    pub warm_location: Option<Location>,
    /// Whether the output may take ownership of entries that already exist in the target.
    pub adopt: bool,
    /// A stable hash of the mapping settings that affect this output's entries.
    pub config_hash: u64,
    pub location: Location,
    pub(super) spec: OutputSpec,
}

impl Output {
    /// Returns the root table and every joined table, without duplicates.
    pub fn list_tables(&self) -> Vec<TablePattern> {
        let mut seen = HashSet::new();
        self.spec.iter_tables().map(|table| table.to_pattern()).filter(|table| seen.insert(table.clone())).collect()
    }

    /// Returns whether the output's entries mirror rows. See [`crate::model::EntryFormat::owns_entries`].
    pub fn owns_entries(&self) -> bool {
        self.spec.layout.entry_format.owns_entries()
    }

    /// Returns the entry format, including the settings that affect no entry and are therefore not in `config_hash`.
    pub fn format(&self) -> &crate::model::EntryFormat {
        &self.spec.layout.entry_format
    }

    /// Returns whether `assume_unique` is set, in which case nothing proves that two rows have different keys.
    pub fn assumes_unique(&self) -> bool {
        self.spec.assume_unique
    }

    /// Compiles the output against `catalog`. `all_names` is used only to suggest a name for a missing table.
    ///
    /// The plan can render entries only after the source has loaded the tables that it requests from `collations`.
    pub fn compile(
        &self,
        catalog: &Catalog,
        all_names: &[TableName],
        collations: &CollationRegistry,
    ) -> Result<Plan, Error> {
        Plan::compile(self, catalog, all_names, collations)
    }
}

/// Returns the patterns of all tables that `outputs` read, sorted and without duplicates.
pub fn collect_table_patterns(outputs: &[Arc<Output>]) -> Vec<TablePattern> {
    let mut tables: Vec<_> = outputs.iter().flat_map(|output| output.list_tables()).collect();
    tables.sort();
    tables.dedup();
    tables
}
