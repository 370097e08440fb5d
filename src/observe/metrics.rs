//! In-memory metrics that a lane's tasks update at most once per batch, so that HTTP requests never query a server.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use super::LagTracker;
use crate::{
    error::Error,
    model::{Checkpoint, OutputCounters},
};

/// An error that occurs within this time after the previous one was cleared continues the same outage.
const ERROR_DEBOUNCE: Duration = Duration::from_secs(2);

/// A shared handle to one lane's metrics. The metrics persist across reloads.
#[derive(Clone, Default)]
pub struct PipelineMetrics(Arc<Mutex<MetricsState>>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The process has not yet read the lease.
    #[default]
    Starting,
    Leader,
    Standby,
}

#[derive(Default)]
pub struct MetricsState {
    pub role: Role,
    /// The latest error of each operation, keyed by the operation's description.
    active_errors: BTreeMap<&'static str, ActiveError>,
    pub retry_count: u64,
    pub batch_count: u64,
    pub total_batch_duration: Duration,
    /// The counters of each output, keyed by output ID.
    pub output_counters: BTreeMap<String, OutputMetrics>,
    pub leader_metrics: Option<LeaderMetrics>,
    /// The data points for the charts, oldest first.
    pub history: VecDeque<HistoryPoint>,
}

struct ActiveError {
    error: Error,
    started_at: Instant,
    cleared_at: Option<Instant>,
}

/// Metrics that are available only while this process holds the lease.
pub struct LeaderMetrics {
    pub checkpoint: Checkpoint,
    pub dead_letter_counts: BTreeMap<String, u64>,
    /// The time of the last checkpoint commit.
    pub committed_at: Instant,
    /// The time of the last commit that changed the checkpoint's progress or counts.
    pub progressed_at: Instant,
    pub lag: LagTracker,
    /// The error from the last attempt to sample the source's high watermark.
    pub source_error: Option<Error>,
    /// The estimated row count of each warming output, or 0 if the source has no estimate.
    pub estimated_rows: BTreeMap<String, u64>,
}

/// Monotonic counters of this process's work. The counts in a checkpoint are not monotonic, because they decrease when
/// the target is rolled back.
#[derive(Clone, Copy, Default, Serialize)]
pub struct OutputMetrics {
    pub changes_in: u64,
    pub writes_out: u64,
    #[serde(rename = "warms")]
    pub warm_count: u64,
    pub rows_warmed: u64,
    #[serde(rename = "refusals")]
    pub rejected_write_count: u64,
    pub audit_mismatch_count: u64,
}

/// One data point of a lane's charts. The counts are cumulative.
#[derive(Clone, Copy, Serialize)]
pub struct HistoryPoint {
    /// Seconds since the HTTP server started.
    #[serde(rename = "time")]
    pub elapsed_seconds: f64,
    #[serde(rename = "lag")]
    pub lag_seconds: Option<f64>,
    #[serde(rename = "changes")]
    pub changes_in: u64,
    #[serde(rename = "writes")]
    pub writes_out: u64,
    #[serde(rename = "warmed")]
    pub rows_warmed: u64,
}

impl PipelineMetrics {
    pub fn lock_state(&self) -> MutexGuard<'_, MetricsState> {
        self.0.lock()
    }

    /// Records that `operation` failed with `error`. Returns `false` if the same error was already active.
    pub fn record_error(&self, operation: &'static str, error: &Error) -> bool {
        let active_errors = &mut self.lock_state().active_errors;
        let previous = active_errors
            .remove(operation)
            .filter(|previous| previous.cleared_at.is_none_or(|cleared_at| cleared_at.elapsed() < ERROR_DEBOUNCE));
        let is_new_error =
            previous.as_ref().is_none_or(|previous| previous.cleared_at.is_some() || previous.error != *error);
        active_errors.insert(
            operation,
            ActiveError {
                error: error.clone(),
                started_at: previous.map_or_else(Instant::now, |previous| previous.started_at),
                cleared_at: None,
            },
        );
        is_new_error
    }

    pub fn clear_error(&self, operation: &'static str) {
        if let Some(active_error) = self.lock_state().active_errors.get_mut(operation) {
            active_error.cleared_at.get_or_insert_with(Instant::now);
        }
    }

    /// Returns all active errors as one line that may contain row data, or `None` if there are none.
    pub fn summarize_errors(&self) -> Option<String> {
        let state = self.lock_state();
        let messages: Vec<_> =
            state.active_errors().map(|(operation, error, _)| format!("{operation}: {error}")).collect();
        (!messages.is_empty()).then(|| messages.join("; "))
    }

    /// Records that the lane has ended, and must read the lease again.
    pub fn set_starting(&self) {
        let mut state = self.lock_state();
        state.role = Role::Starting;
        state.leader_metrics = None;
    }

    pub fn set_standby(&self) {
        let mut state = self.lock_state();
        state.role = Role::Standby;
        state.leader_metrics = None;
    }

    /// Records that this process has acquired the lease by committing `checkpoint`. The counts in `checkpoint` are
    /// earlier work, and are not added to this process's counters.
    pub fn set_leader(&self, checkpoint: Checkpoint, dead_letter_counts: BTreeMap<String, u64>) {
        let mut state = self.lock_state();
        let now = Instant::now();
        let lag = state.leader_metrics.take().map_or_else(
            || LagTracker::from_position(&checkpoint.progress.position),
            |leader_metrics| leader_metrics.lag,
        );
        state.leader_metrics = Some(LeaderMetrics {
            checkpoint,
            dead_letter_counts,
            committed_at: now,
            progressed_at: now,
            lag,
            source_error: None,
            estimated_rows: BTreeMap::new(),
        });
        state.role = Role::Leader;
    }

    pub fn record_checkpoint(&self, checkpoint: Checkpoint, dead_letter_counts: BTreeMap<String, u64>) {
        let MetricsState { leader_metrics: Some(leader_metrics), output_counters, .. } = &mut *self.lock_state() else {
            return;
        };
        let previous = &leader_metrics.checkpoint;
        leader_metrics.committed_at = Instant::now();
        if previous.counters != checkpoint.counters || previous.progress != checkpoint.progress {
            leader_metrics.progressed_at = leader_metrics.committed_at;
        }
        for (id, counts) in &checkpoint.counters {
            let previous_counts = previous.counters.get(id).copied().unwrap_or_default();
            if previous_counts != *counts {
                output_counters.entry(id.clone()).or_default().add_delta(&previous_counts, counts);
            }
        }
        if !Arc::ptr_eq(&previous.audit_records, &checkpoint.audit_records) {
            for (id, record) in checkpoint.audit_records.iter() {
                let previous_count = previous.audit_records.get(id).map_or(0, |record| record.mismatch_count);
                if record.mismatch_count > previous_count {
                    output_counters.entry(id.clone()).or_default().audit_mismatch_count +=
                        record.mismatch_count - previous_count;
                }
            }
        }
        leader_metrics.lag.advance(&checkpoint.progress);
        leader_metrics.checkpoint = checkpoint;
        leader_metrics.dead_letter_counts = dead_letter_counts;
    }

    /// Records a batch that took `duration`. `rejected_outputs` yields the output ID of each rejected write.
    pub fn record_batch<'a>(&self, duration: Duration, rejected_outputs: impl Iterator<Item = &'a String>) {
        let mut state = self.lock_state();
        state.batch_count += 1;
        state.total_batch_duration += duration;
        for id in rejected_outputs {
            state.output_counters.entry(id.clone()).or_default().rejected_write_count += 1;
        }
    }
}

impl MetricsState {
    /// Returns the operation, the error and the duration of each active error.
    pub fn active_errors(&self) -> impl Iterator<Item = (&'static str, &Error, Duration)> {
        let current = self.active_errors.iter().filter(|(_, active_error)| active_error.cleared_at.is_none());
        current.map(|(operation, ActiveError { error, started_at, .. })| (*operation, error, started_at.elapsed()))
    }
}

impl OutputMetrics {
    fn add_delta(&mut self, previous: &OutputCounters, current: &OutputCounters) {
        self.changes_in += current.changes_in.saturating_sub(previous.changes_in);
        self.writes_out += current.writes_out.saturating_sub(previous.writes_out);
        self.warm_count += current.warm_count.saturating_sub(previous.warm_count);
        let is_same_load = current.warm_count == previous.warm_count && current.rows_warmed >= previous.rows_warmed;
        self.rows_warmed += current.rows_warmed - if is_same_load { previous.rows_warmed } else { 0 };
    }
}
