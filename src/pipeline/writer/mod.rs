//! The lease holder's task that writes each batch to the target and commits its checkpoint.

mod attempts;
mod batch_sizer;
mod claim_keeper;
mod commits;
mod dead_letter_retries;
mod dead_letter_tracker;
mod isolation;
mod maintenance;
mod repairs;
mod retained_writes;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use self::{batch_sizer::BatchSizer, claim_keeper::ClaimKeeper, dead_letter_tracker::DeadLetterTracker};
use self::{
    commits::{BaseCheckpoint, Completion},
    isolation::FailureHistory,
    repairs::PendingRepairs,
    retained_writes::RetainedWrites,
};
use super::{
    driver::{WriteRequest, WriterEvent},
    retry::{Retry, retry_until_ok},
};
use crate::{
    error::{Error, Result},
    lane::SealedBatch,
    model::{Batch, Checkpoint, RejectedWritePolicy},
    observe::PipelineMetrics,
    sink::Sink,
    source::SnapshotReader,
    state::{LEASE_TIMEOUT, LaneFiles, Lease, LeaseGuard, LocalIndex, LocalState, RENEWAL_INTERVAL, StoredCheckpoint},
};

const REQUEST_POLL_INTERVAL: Duration = Duration::from_millis(200);
const INSPECTION_INTERVAL: Duration = Duration::from_secs(1);
const SETTINGS_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// Number of accepted request IDs that the lease retains. A command that does not find its ID resubmits the request.
const MAX_ACCEPTED_REQUEST_IDS: usize = 8;

pub struct Writer {
    pub sink: Box<dyn Sink>,
    pub lease_guard: LeaseGuard,
    pub claim_keeper: ClaimKeeper,
    pub dead_letters: DeadLetterTracker,
    pub files: LaneFiles,
    pub local_state: LocalState,
    pub local_index: LocalIndex,
    /// Delays an invalidation until its commit is visible. Otherwise the application could cache the old row again.
    /// `None` if the source has no snapshots.
    pub fence_reader: Option<Box<dyn SnapshotReader>>,
    pub batch_sizer: Option<BatchSizer>,
    pub rejected_write_policy: RejectedWritePolicy,
    pub metrics: PipelineMetrics,
    /// Cancelled if the lane stops only to restart. The lease is then retained, so that no standby can acquire it.
    pub restart_token: CancellationToken,
    pub events: mpsc::UnboundedSender<WriterEvent>,
}

/// The reason why the writer exited without an error.
#[derive(Debug, PartialEq)]
pub enum WriterExit {
    Released,
    /// The checkpoint in the target is no longer the one that this writer committed.
    Superseded,
}

enum WriterError {
    Superseded,
    Failed(Error),
}

impl From<Error> for WriterError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct WriterTask {
    writer: Writer,
    retry: Retry,
    /// IDs of the requests that were forwarded to the lane and are still stored in the target.
    forwarded_request_ids: HashSet<String>,
    unfenced_writers: Vec<String>,
    /// Whether a write has failed since `unfenced_writers` was last updated.
    has_write_failed: bool,
    /// The last committed checkpoint, as the lane sealed it.
    base: BaseCheckpoint,
    repairs: PendingRepairs,
    retained_writes: RetainedWrites,
    failure_history: FailureHistory,
    /// Whether a batch has completed well within the base lease timeout, or the lane has been idle for a long time.
    fits_base_timeout: bool,
    last_batch_at: Instant,
}

impl Writer {
    /// Runs until `write_requests` is closed, the lease is lost or a fatal error occurs.
    pub async fn run(self, write_requests: mpsc::Receiver<WriteRequest>) -> Result<WriterExit> {
        let StoredCheckpoint { checkpoint, lease, .. } = self.lease_guard.committed.clone();
        self.metrics.set_leader(checkpoint.clone(), lease.dead_letter_counts);
        let retry = Retry::new("writing to the target", &self.metrics);
        let mut task = WriterTask {
            writer: self,
            retry,
            forwarded_request_ids: HashSet::new(),
            unfenced_writers: Vec::new(),
            has_write_failed: false,
            base: BaseCheckpoint { checkpoint, scheduled_repair_count: 0 },
            repairs: PendingRepairs::default(),
            retained_writes: RetainedWrites::new(),
            failure_history: FailureHistory::default(),
            fits_base_timeout: false,
            last_batch_at: Instant::now(),
        };
        match task.run(write_requests).await {
            Ok(()) => Ok(WriterExit::Released),
            Err(WriterError::Superseded) => Ok(WriterExit::Superseded),
            Err(WriterError::Failed(error)) => Err(error),
        }
    }
}

impl WriterTask {
    async fn run(&mut self, mut write_requests: mpsc::Receiver<WriteRequest>) -> Result<(), WriterError> {
        self.wait_for_other_writers().await?;
        self.recover_retryable_dead_letters().await?;
        self.poll_requests().await?;
        let [mut polled_at, mut inspected_at, mut settings_checked_at] = [Instant::now(); 3];
        let mut next_request = None;
        loop {
            let received = match next_request.take() {
                None => {
                    tokio::time::timeout_at((polled_at + REQUEST_POLL_INTERVAL).into(), write_requests.recv()).await
                }
                queued_request => Ok(queued_request),
            };
            let reset_if_due = |last_run_at: &mut Instant, interval| {
                let has_elapsed = last_run_at.elapsed() >= interval;
                if has_elapsed {
                    *last_run_at = Instant::now();
                }
                has_elapsed
            };
            let is_poll_due = reset_if_due(&mut polled_at, REQUEST_POLL_INTERVAL);
            match received {
                Ok(Some(write_request)) => {
                    next_request = write_requests.try_recv().ok();
                    // Do not pipeline the next batch before a poll, which would discard it.
                    let can_pipeline =
                        !is_poll_due && self.writer.batch_sizer.as_ref().is_some_and(BatchSizer::is_only_client);
                    let next_batch = if can_pipeline {
                        next_request.as_ref().map(|next_request| &next_request.sealed_batch.batch)
                    } else {
                        None
                    };
                    self.process_write_request(write_request, next_batch).await?;
                }
                Ok(None) => break,
                Err(_) => {}
            }
            if self.retained_writes.is_retry_due() {
                self.retry_retained_writes().await?;
            }
            let Writer { sink, batch_sizer: sizer, .. } = &mut self.writer;
            if let Some(sizer) = sizer
                && next_request.is_some()
                && sizer.is_sample_due(Instant::now(), is_poll_due)
            {
                let command_count = retry_until_ok!(self.retry, sink.count_other_client_commands().await);
                sizer.record_command_count(Instant::now(), command_count);
            }
            if is_poll_due {
                self.poll_requests().await?;
                retry_until_ok!(self.retry, self.writer.dead_letters.reload_if_modified());
                let lease_guard = &self.writer.lease_guard;
                if lease_guard.renewed_at.elapsed() >= RENEWAL_INTERVAL
                    || self.build_lease() != lease_guard.committed.lease
                {
                    self.renew_lease().await?;
                }
            }
            if reset_if_due(&mut inspected_at, INSPECTION_INTERVAL) {
                if self.repairs.has_stopped_outputs() {
                    self.probe_stopped_outputs().await?;
                }
                self.inspect_target(&self.writer.lease_guard.committed.checkpoint.clone(), false).await?;
                self.verify_claims().await?;
            }
            if reset_if_due(&mut settings_checked_at, SETTINGS_CHECK_INTERVAL) {
                self.check_settings().await;
                self.fits_base_timeout |= self.last_batch_at.elapsed() > SETTINGS_CHECK_INTERVAL / 2;
            }
        }
        if self.retained_writes.unsettled_since().is_some() {
            self.retry_retained_writes().await?;
        }
        let checkpoint = self.base.checkpoint.clone();
        self.save_local_state(&checkpoint).await?;
        let mut lease = self.build_lease();
        if !self.writer.restart_token.is_cancelled() {
            lease.holder = None;
        }
        let commit = self.prepare_commit(self.base.clone(), lease);
        self.commit_without_batch(commit).await
    }

    fn supports_snapshot(&self) -> bool {
        self.writer.fence_reader.is_some()
    }

    fn send_event(&self, event: WriterEvent) {
        // If the driver has exited, `write_requests` is closed too, which ends the writer's loop.
        self.writer.events.send(event).ok();
    }

    fn build_lease(&self) -> Lease {
        let Writer { lease_guard, dead_letters, metrics, local_state, .. } = &self.writer;
        let takeover_count = if self.fits_base_timeout { 0 } else { lease_guard.committed.lease.takeover_count };
        let lease =
            Lease { last_error: metrics.summarize_errors(), takeover_count, ..lease_guard.committed.lease.clone() };
        // Retain the dead letter counts of another instance until the lane has scheduled the jobs to rediscover them.
        if lease.dead_letter_instance_id == local_state.instance_id {
            Lease { dead_letter_counts: dead_letters.count_by_output(), ..lease }
        } else {
            lease
        }
    }

    async fn process_write_request(
        &mut self,
        write_request: WriteRequest,
        next_batch: Option<&Arc<Batch>>,
    ) -> Result<(), WriterError> {
        let WriteRequest { sealed_batch, accepted_request_ids, scheduled_repair_count, owns_dead_letters } =
            write_request;
        let checkpoint = &sealed_batch.checkpoint;
        let previous = &self.base.checkpoint;
        if !Arc::ptr_eq(&checkpoint.outputs, &previous.outputs) {
            self.claim_outputs(&checkpoint.outputs).await?;
            self.save_local_state(checkpoint).await?;
            self.inspect_target(checkpoint, true).await?;
        } else if checkpoint.progress.position.history_id != previous.progress.position.history_id {
            self.save_local_state(checkpoint).await?;
        }
        if owns_dead_letters {
            self.writer
                .lease_guard
                .committed
                .lease
                .dead_letter_instance_id
                .clone_from(&self.writer.local_state.instance_id);
        }
        if let Some(index_batch) = &sealed_batch.index_batch {
            self.writer.local_index.stage_batch(index_batch.clone()).await?;
        }

        let start = Instant::now();
        self.wait_until_visible(&sealed_batch).await?;
        let completion = Completion {
            sealed_batch: &sealed_batch,
            accepted_request_ids: &accepted_request_ids,
            scheduled_repair_count,
            next_batch,
            earlier_rejected_writes: &[],
        };
        let rejected_writes =
            self.store_batch(&sealed_batch.batch, &sealed_batch.output_ids, Some(&completion)).await?;
        let adjustment = self
            .writer
            .batch_sizer
            .as_mut()
            .map(|sizer| sizer.record_batch(sealed_batch.batch.writes.len(), start.elapsed()));
        self.fits_base_timeout |= !sealed_batch.batch.writes.is_empty() && start.elapsed() < LEASE_TIMEOUT / 2;
        let SealedBatch { batch, output_ids, .. } = &sealed_batch;
        if !batch.writes.is_empty() || !batch.rejected_writes.is_empty() {
            self.last_batch_at = Instant::now();
            let rejected_outputs = batch
                .rejected_writes
                .iter()
                .chain(&rejected_writes)
                .map(|rejected_write| &output_ids[rejected_write.output]);
            self.writer.metrics.record_batch(start.elapsed(), rejected_outputs);
        }
        retry_until_ok!(self.retry, self.writer.dead_letters.resolve_obsolete(&sealed_batch, &rejected_writes));
        if let Some(index_batch) = sealed_batch.index_batch {
            let manifest = sealed_batch.checkpoint.progress.index_manifest.as_ref();
            self.writer.local_index.complete_batch(index_batch, manifest).await?;
        }
        let next_batch_size = adjustment
            .map(|adjustment| self.failure_history.limit_batch_size(adjustment.batch_size, &sealed_batch.batch));
        let recycled_buffer = Arc::into_inner(sealed_batch.batch).map(|batch| batch.values).unwrap_or_default();
        self.send_event(WriterEvent::BatchCommitted { next_batch_size, recycled_buffer });
        if let Some(pause) = adjustment.and_then(|adjustment| adjustment.pause) {
            // Sleep on a blocking thread, because Tokio's timer would add 1 to 2 ms.
            tokio::task::spawn_blocking(move || std::thread::sleep(pause)).await.ok();
        }
        if !accepted_request_ids.is_empty() {
            retry_until_ok!(self.retry, self.writer.sink.delete_requests(&accepted_request_ids).await);
            self.forwarded_request_ids.retain(|id| !accepted_request_ids.contains(id));
        }
        Ok(())
    }

    /// If `batch` has an invalidation, waits until the source's readers can see the commits that caused it.
    async fn wait_until_visible(
        &mut self,
        SealedBatch { batch, checkpoint, .. }: &SealedBatch,
    ) -> Result<(), WriterError> {
        if !batch.writes.iter().any(|write| batch.destination(write.output).format.invalidates()) {
            return Ok(());
        }
        let mut retry = Retry::new("waiting for a commit to be visible", &self.writer.metrics);
        while let Some(fence_reader) = &mut self.writer.fence_reader {
            let result = fence_reader.wait_until_visible_or_lost(&checkpoint.progress.position).await;
            if retry.handle_result(result).await?.is_some() {
                break;
            }
            if self.writer.lease_guard.renewed_at.elapsed() >= LEASE_TIMEOUT / 2 {
                self.renew_lease().await?;
            }
        }
        Ok(())
    }

    async fn save_local_state(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let Writer { local_state, files, .. } = &mut self.writer;
        let Checkpoint { progress, outputs, .. } = checkpoint.clone();
        local_state.position = progress.position;
        local_state.database = progress.database;
        local_state.outputs = outputs;
        retry_until_ok!(self.retry, files.save_state(local_state));
        Ok(())
    }
}
