//! The status of the service, its lanes and their outputs. These types serialize to `/status.json`.

use jiff::Timestamp;
use serde::Serialize;
use strum::IntoStaticStr;

use super::{HistoryPoint, OutputMetrics, Role};
use crate::model::OutputCounters;

#[derive(Serialize)]
pub struct StatusSnapshot {
    pub version: &'static str,
    /// The deployment name. `None` until the first preflight has passed.
    pub name: Option<String>,
    #[serde(rename = "started")]
    pub started_at: Timestamp,
    #[serde(rename = "mapping_faults")]
    pub mapping_errors: Vec<String>,
    pub targets: Vec<LaneView>,
}

#[derive(Serialize)]
pub struct LaneView {
    pub name: String,
    pub role: Role,
    /// `false` for a leader that has not renewed its lease in time, because another process may have taken over.
    pub holds_lease: bool,
    pub position: Option<String>,
    pub lag_seconds: Option<f64>,
    /// The reasons why the lane is not making progress.
    pub stalls: Vec<String>,
    /// Errors that are being retried and have not lasted long enough to count as stalls.
    #[serde(rename = "retrying")]
    pub transient_errors: Vec<String>,
    #[serde(rename = "retries")]
    pub retry_count: u64,
    #[serde(rename = "batches")]
    pub batch_count: u64,
    pub batch_seconds: f64,
    pub outputs: Vec<OutputView>,
    pub history: Vec<HistoryPoint>,
}

#[derive(Serialize)]
pub struct OutputView {
    #[serde(flatten)]
    pub status: OutputStatus,
    pub estimated_rows: Option<u64>,
    #[serde(skip)]
    pub counters: OutputMetrics,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "lowercase")]
pub enum OutputState {
    /// No checkpoint is available.
    Unknown,
    Cold,
    Warming,
    Live,
    Stopped,
    Retired,
}

#[derive(Serialize)]
pub struct OutputStatus {
    pub mapping: String,
    pub output: String,
    pub state: OutputState,
    pub reason: Option<String>,
    #[serde(flatten)]
    pub counts: OutputCounters,
    #[serde(rename = "dead_letters")]
    pub dead_letter_count: u64,
    /// Start time of the query's last successful run.
    pub last_run: Option<Timestamp>,
    /// Scheduled time of the query's next run. It is in the past while a run is in progress or overdue.
    pub next_run: Option<Timestamp>,
    /// `None` if the output is not audited, or its first warm is not complete.
    pub audit: Option<AuditStatus>,
}

#[derive(Serialize)]
pub struct AuditStatus {
    /// The number of entries that the audit has repaired.
    #[serde(rename = "mismatches")]
    pub mismatch_count: u64,
    #[serde(rename = "passes")]
    pub pass_count: u64,
    /// The number of rows that the current or last pass has compared.
    #[serde(rename = "rows")]
    pub row_count: u64,
    /// The end of the last complete pass.
    #[serde(rename = "completed")]
    pub completed_at: Option<Timestamp>,
    /// `None` while a pass is in progress.
    pub next_pass: Option<Timestamp>,
}
