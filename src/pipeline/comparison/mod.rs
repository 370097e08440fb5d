//! Compares a page of source rows with their entries in the target, for both `verify` and the audit.

mod fields;

use serde::{Deserialize, Serialize};

pub use self::fields::FieldDifference;
use crate::{
    error::Result,
    mapping::{Output, Plan, TablePlan},
    model::{EntryFormat, Row, RowBlock, ValueEncoding},
    sink::{FetchedValue, Scanner},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MismatchKind {
    Missing,
    Different,
    Extra,
    Collision,
}

pub struct Mismatch {
    pub kind: MismatchKind,
    pub fields: Vec<FieldDifference>,
}

/// The entry that a source row is expected to have in the target.
pub struct ComparedEntry {
    pub row_index: usize,
    pub key: Vec<u8>,
    /// `None` if the value cannot be rendered.
    pub expected_value: Option<Vec<u8>>,
    pub mismatch: Option<Mismatch>,
}

/// The rules by which the entries of one output are compared.
pub struct Comparator<'a> {
    plan: &'a Plan,
    may_be_absent: bool,
}

impl<'a> Comparator<'a> {
    /// `plan` must be compiled from `output`. `may_evict` is the result of `Scanner::may_evict`.
    pub fn new(output: &Output, plan: &'a Plan, may_evict: bool) -> Self {
        let destination = &plan.destination;
        let may_be_evicted = may_evict && !destination.format.has_members();
        Self { plan, may_be_absent: may_be_evicted || !output.warm || destination.ttl.is_some() }
    }

    /// Returns the result for each of `rows` that produces an entry. `root` is the plan of their table.
    pub async fn compare_rows(
        &self,
        scanner: &mut dyn Scanner,
        root: &TablePlan,
        rows: &dyn RowBlock,
    ) -> Result<Vec<ComparedEntry>> {
        let mut entries = render_expected_entries(root, rows);
        if entries.is_empty() {
            return Ok(entries);
        }
        let destination = &self.plan.destination;
        let keys = entries.iter().map(|entry| entry.key.clone()).collect();
        let fetched_values = scanner.fetch_values(destination, keys).await?;
        for (entry, fetched) in entries.iter_mut().zip(fetched_values) {
            entry.mismatch =
                detect_mismatch(&destination.format, entry.expected_value.as_deref(), fetched, self.may_be_absent);
        }
        Ok(entries)
    }
}

fn render_expected_entries(root: &TablePlan, rows: &dyn RowBlock) -> Vec<ComparedEntry> {
    let mut key = Vec::new();
    let mut value = Vec::new();
    let render_entry = |row_index| {
        let row = Row::new(rows, row_index);
        let passes_filter = root.passes_filters(row);
        key.clear();
        value.clear();
        (passes_filter != Ok(false) && root.write_key(row, &mut key) == Ok(true)).then(|| ComparedEntry {
            row_index,
            key: key.clone(),
            expected_value: passes_filter.and_then(|_| root.write_value(row, &mut value)).ok().map(|()| value.clone()),
            mismatch: None,
        })
    };
    (0..rows.image_count()).filter_map(render_entry).collect()
}

fn detect_mismatch(
    format: &EntryFormat,
    value: Option<&[u8]>,
    fetched: FetchedValue,
    may_be_absent: bool,
) -> Option<Mismatch> {
    match (value, fetched) {
        // A target does not store an empty field list, so a missing entry is correct.
        (Some([]), FetchedValue::Missing) if format.value_encoding() == ValueEncoding::FieldList => None,
        (_, FetchedValue::Missing) if may_be_absent => None,
        (_, FetchedValue::Missing) => Some(Mismatch { kind: MismatchKind::Missing, fields: Vec::new() }),
        (Some(value), FetchedValue::Present(actual)) => {
            let fields = fields::diff_fields(format.value_encoding(), value, &actual);
            if fields.is_empty() { None } else { Some(Mismatch { kind: MismatchKind::Different, fields }) }
        }
        (None, _) | (_, FetchedValue::WrongType) => {
            Some(Mismatch { kind: MismatchKind::Different, fields: Vec::new() })
        }
    }
}
