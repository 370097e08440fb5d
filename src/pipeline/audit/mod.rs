//! Compares each output with the source in the background, and repairs the differences.
//!
//! A *pass* over one output consists of short steps, each of which handles one page and advances a cursor in the
//! checkpoint. This file schedules the steps, `steps` finds the differences, and `repair` confirms and repairs them.
//! `lane::audit` explains why a concurrent change is never mistaken for a difference.

mod dead_letters;
mod lane_handle;
mod repair;
mod steps;
mod throttle;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

pub use self::lane_handle::{LaneCall, LaneHandle};
use self::steps::Session;
use super::PipelineSpec;
use crate::{
    config::AuditSettings,
    error::Error,
    lane::AuditWindow,
    model::{AuditCursor, AuditRecord, Cursor},
    observe::PipelineMetrics,
    source::Source,
    util::Backoff,
};

/// The maximum interval between two checks for an output that is due.
const MAX_IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MIN_IDLE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The cursor is stored with the lane's batches. If there are none, it gets a checkpoint of its own this often.
const CURSOR_COMMIT_INTERVAL: Duration = Duration::from_millis(500);
/// A step is interrupted if the lane takes longer than this to catch up with its reads.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// A pass is abandoned after this many attempts at `AuditCursor::AllEntries`, so that other passes can run.
const MAX_FULL_SCAN_ATTEMPTS: u8 = 5;

/// The reason why a step must be repeated.
enum AuditError {
    /// The lane is behind, or has other work for the output.
    Interrupted,
    Failed(Error),
}

impl From<Error> for AuditError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Auditor {
    pipeline: Arc<PipelineSpec>,
    settings: AuditSettings,
    lane: LaneHandle,
    /// The connections, which are open only while a pass is in progress.
    session: Option<Session>,
    /// The backoff and the earliest time of the next attempt, for each output whose last step did not finish.
    retries: HashMap<String, (Backoff, Instant)>,
    /// The time of the last check whether the cursor is stored, and the last batch that was known to store it.
    last_commit_check: Option<(Instant, u64)>,
}

impl Auditor {
    /// `source` must be the lane's instance, whose readers share state with its change stream.
    pub fn new(pipeline: &PipelineSpec, source: Arc<dyn Source>, settings: AuditSettings, lane: LaneHandle) -> Self {
        // The audit's errors must not count as stalls of the lane, so it gets separate metrics.
        let pipeline = Arc::new(PipelineSpec { source, metrics: PipelineMetrics::default(), ..pipeline.clone() });
        Self { pipeline, settings, lane, session: None, retries: HashMap::new(), last_commit_check: None }
    }

    /// Runs until the future is dropped. Errors are logged, and the step is repeated with backoff.
    pub async fn run(mut self) {
        let idle_poll_interval = (self.settings.interval / 10).clamp(MIN_IDLE_POLL_INTERVAL, MAX_IDLE_POLL_INTERVAL);
        loop {
            let Some((id, record)) = self.select_due_output().await else {
                self.session = None;
                tokio::time::sleep(idle_poll_interval).await;
                continue;
            };
            let result = self.run_step(&id, record).await;
            self.lane.call(|lane| lane.close_audit_window()).await;
            if let Some(session) = &mut self.session {
                session.throttle.pause().await;
            }
            match result {
                Ok(()) => drop(self.retries.remove(&id)),
                Err(error) => self.postpone_output(id, error),
            }
        }
    }

    /// Returns the output whose pass is in progress, or else the one that has been due for the longest time.
    async fn select_due_output(&mut self) -> Option<(String, AuditRecord)> {
        let postponed = self.retries.iter().filter(|(_, (_, retry_at))| *retry_at > Instant::now());
        let postponed_ids: Vec<_> = postponed.map(|(id, _)| id.clone()).collect();
        let interval = self.settings.interval;
        let now = Timestamp::now();
        // A start in the future, which a wrong clock has recorded, delays the pass by at most two intervals.
        let is_due = move |record: &AuditRecord| {
            record.cursor.is_some() || now.duration_since(record.started_at).unsigned_abs() >= interval
        };
        self.lane
            .call(move |lane| {
                let due_outputs =
                    lane.iter_auditable_outputs().filter(|(id, record)| is_due(record) && !postponed_ids.contains(*id));
                let (id, record) =
                    due_outputs.min_by_key(|(_, record)| (record.cursor.is_none(), record.started_at))?;
                Some((id.clone(), record.clone()))
            })
            .await
    }

    fn postpone_output(&mut self, id: String, error: AuditError) {
        if let AuditError::Failed(error) = error {
            tracing::warn!(output = id, "the audit failed, and will retry: {error}");
            self.session = None;
        }
        let max_delay = self.settings.interval.clamp(MIN_RETRY_DELAY * 5, MAX_RETRY_DELAY);
        let create_retry = || (Backoff::new(MIN_RETRY_DELAY, max_delay), Instant::now());
        let (backoff, retry_at) = self.retries.entry(id).or_insert_with(create_retry);
        *retry_at = Instant::now() + backoff.next_delay();
    }

    /// Runs the step at the cursor of `record`, or the first step of a new pass, and saves the progress.
    async fn run_step(&mut self, id: &str, mut record: AuditRecord) -> Result<(), AuditError> {
        let owned_id = id.to_owned();
        let window = self.lane.call(move |lane| lane.open_audit_window(&owned_id)).await;
        let window = window.ok_or(AuditError::Interrupted)?;
        let required_batch = window.required_batch;
        self.lane.wait_until(move |lane| lane.is_batch_committed(required_batch)).await?;

        let cursor = match record.cursor.take() {
            Some(cursor) if record.fingerprint == window.plan.fingerprint => cursor,
            _ => {
                record.started_at = Timestamp::now();
                record.row_count = 0;
                record.fingerprint = window.plan.fingerprint;
                AuditCursor::Rows(Cursor::default())
            }
        };
        record.cursor = match cursor {
            AuditCursor::Rows(cursor) => {
                let (next_cursor, row_count) = self.get_session()?.audit_rows(&window, cursor).await?;
                record.row_count += row_count as u64;
                Some(next_cursor)
            }
            AuditCursor::Entries(cursor) => self.get_session()?.audit_entries(&window, cursor).await?,
            AuditCursor::AllEntries { attempt_count: MAX_FULL_SCAN_ATTEMPTS.. } => {
                tracing::warn!(
                    output = id,
                    "the audit's search for extra entries was interrupted {MAX_FULL_SCAN_ATTEMPTS} times, and is left \
                     to the next pass; raise `max_rows_per_second` in [audit] to shorten it"
                );
                self.save_progress(&window, record, true).await;
                return Ok(());
            }
            AuditCursor::AllEntries { attempt_count } => {
                let cursor = Some(AuditCursor::AllEntries { attempt_count: attempt_count + 1 });
                self.save_progress(&window, AuditRecord { cursor, ..record.clone() }, true).await;
                self.get_session()?.audit_all_entries(&window).await?;
                None
            }
        };
        let is_complete = record.cursor.is_none();
        if is_complete {
            record.completed_at = Some(Timestamp::now());
            record.pass_count += 1;
            tracing::debug!(mapping = window.output.mapping, output = id, rows = record.row_count, "audited");
        }
        self.save_progress(&window, record, is_complete).await;
        Ok(())
    }

    fn get_session(&mut self) -> Result<&mut Session, Error> {
        let session = match self.session.take() {
            Some(session) => session,
            None => Session::new(self.pipeline.clone(), self.lane.clone(), self.settings.max_rows_per_second)?,
        };
        Ok(self.session.insert(session))
    }

    /// Stores `progress` in the lane. A checkpoint without writes delays the next change, so one is requested only if
    /// `is_urgent`, or if the lane has sealed no batch for `CURSOR_COMMIT_INTERVAL`.
    async fn save_progress(&mut self, window: &AuditWindow, progress: AuditRecord, is_urgent: bool) {
        let id = window.output.id.clone();
        let previous_check = self.last_commit_check;
        let is_check_due = previous_check.is_none_or(|(checked_at, _)| checked_at.elapsed() >= CURSOR_COMMIT_INTERVAL);
        let next_batch = self
            .lane
            .call(move |lane| {
                // The lane counts the mismatches, so that the count is committed with the repairs.
                lane.update_audit_record(&id, |record| {
                    *record = AuditRecord { mismatch_count: record.mismatch_count, ..progress }
                });
                let last_batch = lane.get_last_sealed_batch();
                if is_urgent || is_check_due && previous_check.is_none_or(|(_, batch)| last_batch <= batch) {
                    lane.request_checkpoint();
                }
                last_batch + 1
            })
            .await;
        if is_check_due {
            self.last_commit_check = Some((Instant::now(), next_batch));
        }
    }
}
