//! Confines a read that keeps failing, such as one of a damaged table, to its output.
//!
//! After each failure, the output's reads and sweeps pause for a growing delay, while those of other outputs continue.
//! If the failure repeats, the output is reported as stopped. It keeps its jobs and still applies changes, so it resumes
//! without a reload as soon as the failed jobs succeed.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{Lane, job_queue::JobQueue};
use crate::{
    error::{Error, ErrorKind},
    model::Task,
};

const MIN_READ_RETRY_DELAY: Duration = Duration::from_millis(50);
pub const MAX_READ_RETRY_DELAY: Duration = Duration::from_secs(4);
/// The number of failures after which an output is stopped. The delays between them add up to about three seconds.
const MAX_FAILURE_COUNT: u32 = 7;

#[derive(Default)]
pub struct ReadFailure {
    /// The jobs whose latest read has failed.
    jobs: BTreeSet<FailedJob>,
    failure_count: u32,
    paused_until: Option<Instant>,
    is_stopped: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FailedJob {
    Read {
        job_id: u64,
    },
    /// A sweep has a new id in each attempt, and an output runs only one at a time.
    Sweep,
}

impl FailedJob {
    fn is_pending(self, job_queue: &JobQueue) -> bool {
        match self {
            Self::Read { job_id } => {
                job_queue.table_jobs.iter().chain(&job_queue.row_jobs).any(|scheduled| scheduled.id == Some(job_id))
            }
            Self::Sweep => job_queue
                .table_jobs
                .front()
                .is_some_and(|scheduled| matches!(scheduled.job.task, Task::Sweep | Task::SweepOrphans)),
        }
    }
}

impl Lane {
    /// Handles the failure of read `id` with an `error` that may not affect other reads.
    pub fn defer_failed_read(&mut self, id: u64, error: &Error, now: Instant) {
        let Some((output, job_id)) = self.refresher.find_read(id) else { return };
        let is_persistent = self.pause_reads(output, FailedJob::Read { job_id }, error, now);
        // Other errors, such as a lock wait timeout, do not show that the condition of a warm is invalid.
        let is_rejected = matches!(error.kind, ErrorKind::Query | ErrorKind::NotFound | ErrorKind::PermissionDenied);
        if self.handle_read_failure(id, is_persistent && is_rejected) {
            tracing::error!("abandoned a warm with --where: {error}");
        } else if is_persistent {
            self.report_read_failure(output, error);
        }
    }

    /// Abandons the current sweep, which has failed to read the rows of `output`. Its other outputs are swept next.
    pub fn defer_failed_sweep(&mut self, output: usize, error: &Error, now: Instant) {
        self.abandon_sweep();
        if self.pause_reads(output, FailedJob::Sweep, error, now) {
            self.report_read_failure(output, error);
        }
    }

    /// Ends the pauses that have elapsed at `now`, and resumes the outputs that have no failed job any more.
    pub fn resume_failed_reads(&mut self, now: Instant) {
        let mut recovered_outputs = Vec::new();
        for (&output, failure) in &mut self.refresher.read_failures {
            failure.paused_until.take_if(|deadline| *deadline <= now);
            failure.jobs.retain(|job| job.is_pending(&self.output_states[output].job_queue));
            if failure.jobs.is_empty() {
                recovered_outputs.push(output);
            }
        }
        for output in recovered_outputs {
            tracing::info!(output = self.output_states[output].id, "no read of the source is failing any more");
            self.clear_read_failure(output);
        }
    }

    /// Returns the time at which the next pause ends.
    pub fn next_read_retry(&self) -> Option<Instant> {
        self.refresher.read_failures.values().filter_map(|failure| failure.paused_until).min()
    }

    pub(super) fn are_reads_paused(&self, output: usize) -> bool {
        self.refresher.read_failures.get(&output).is_some_and(|failure| failure.paused_until.is_some())
    }

    pub(super) fn is_stopped_by_read_failure(&self, output: usize) -> bool {
        self.refresher.read_failures.get(&output).is_some_and(|failure| failure.is_stopped)
    }

    pub(super) fn record_read_success(&mut self, output: usize, job_id: u64) {
        if let Some(failure) = self.refresher.read_failures.get_mut(&output) {
            failure.jobs.remove(&FailedJob::Read { job_id });
        }
    }

    /// Forgets the failures of `output`, so that its jobs are retried at once.
    pub(super) fn clear_read_failure(&mut self, output: usize) {
        if self.refresher.read_failures.remove(&output).is_some_and(|failure| failure.is_stopped)
            && let Some(record) = &mut self.output_states[output].record
        {
            record.stop_reason = None;
            record.redacted_stop_reason = None;
            self.records_changed = true;
        }
    }

    /// Records that `job` has failed, and returns whether `output` has failed often enough to be stopped.
    fn pause_reads(&mut self, output: usize, job: FailedJob, error: &Error, now: Instant) -> bool {
        let failure = self.refresher.read_failures.entry(output).or_default();
        if failure.failure_count == 0 {
            tracing::warn!(output = self.output_states[output].id, "reading the source, will retry: {error}");
        }
        let delay = MIN_READ_RETRY_DELAY.saturating_mul(2_u32.saturating_pow(failure.failure_count));
        failure.paused_until = Some(now + delay.min(MAX_READ_RETRY_DELAY));
        failure.failure_count = failure.failure_count.saturating_add(1);
        failure.jobs.insert(job);
        failure.failure_count >= MAX_FAILURE_COUNT
    }

    fn report_read_failure(&mut self, output: usize, error: &Error) {
        let state = &mut self.output_states[output];
        let (Some(failure), Some(record)) = (self.refresher.read_failures.get_mut(&output), &mut state.record) else {
            return;
        };
        let error = error.clone().with_context("its rows cannot be read, and the read is being retried");
        if !failure.is_stopped {
            tracing::error!(mapping = record.mapping, output = state.id, "stopped: {error}");
        }
        failure.is_stopped = true;
        if record.stop_reason != Some(error.to_string()) {
            record.set_stop_reason(&error);
            self.records_changed = true;
        }
    }
}
