//! The progress and the results of an output's audit. These types are stored in the checkpoint.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Cursor;

/// Keyed by output id. An output has a record once its first warm is complete.
pub type AuditRecords = BTreeMap<String, AuditRecord>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditRecord {
    /// The start of the latest pass or, before the first pass, the end of the warm.
    pub started_at: Timestamp,
    pub completed_at: Option<Timestamp>,
    /// The number of completed passes.
    pub pass_count: u64,
    /// The number of entries that all passes have repaired.
    pub mismatch_count: u64,
    /// The number of source rows that the latest pass has compared.
    pub row_count: u64,
    /// The fingerprint of the plan for which `cursor` is valid.
    pub fingerprint: u64,
    /// `None` unless a pass is in progress.
    pub cursor: Option<AuditCursor>,
}

/// The point from which a pass resumes. A pass starts with `Rows`, and continues with one of the other stages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AuditCursor {
    /// Reads the source's rows, to find missing and different entries.
    Rows(Cursor),
    /// Scans the target page by page, to find extra entries. It holds the scanner's cursor, or `None` at the start.
    Entries(Option<String>),
    /// Finds extra entries in one step, because their keys do not identify the rows to read.
    AllEntries { attempt_count: u8 },
}
