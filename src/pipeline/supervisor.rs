//! Supervises one lane in this process: acquires the lease, resumes from the target's checkpoint, and restarts whenever
//! that checkpoint is superseded.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use super::{
    ChangeFeed, PipelineSpec, consumer_slot,
    driver::{Driver, DriverConfig, WriterEvent},
    ownership::check_project,
    recovery::{PreflightCache, archive_previous_prefix, build_initial_checkpoint},
    retry::{Retry, retry_until_ok},
    writer::{BatchSizer, ClaimKeeper, DeadLetterTracker, Writer, WriterExit},
};
use crate::{
    error::{Error, ErrorKind, Result},
    model::{JobFilter, Watermark},
    sink::{CommitOutcome, Sink},
    source::SnapshotSource,
    state::{Lease, LeaseCandidate, LeaseGuard, LocalIndex, LocalState, StoredCheckpoint},
};

/// The operation under which the metrics and the lease report an error that has ended a lane.
pub const LANE_OPERATION: &str = "running the lane";

/// Maximum time that a lane may take to commit its last batch after shutdown is requested.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(8);
const STANDBY_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Maximum time that the writer may take to finish after the driver has failed.
const WRITER_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

pub struct PipelineSupervisor {
    pipeline: Arc<PipelineSpec>,
    /// Receives a new pipeline whenever its mappings change.
    reloads: watch::Receiver<Arc<PipelineSpec>>,
    /// Distinguishes this process from others that use the same state directory.
    pub process_id: String,
    preflight_cache: PreflightCache,
    pub job_filter: JobFilter,
    pub stop_watermark: watch::Sender<Option<Watermark>>,
    pub accept_source: bool,
    pub runs_audit: bool,
}

struct AcquiredLease {
    sink: Box<dyn Sink>,
    lease_guard: LeaseGuard,
    local_state: LocalState,
    /// Whether the checkpoint was unchanged since the preflight, so that the preflight cache is still valid.
    is_preflight_current: bool,
    /// It is complete for the checkpoint in `lease_guard`.
    local_index: LocalIndex,
    slot: u32,
}

impl PipelineSupervisor {
    /// Creates a supervisor that runs every job of the current pipeline in `reloads`, with no stop watermark.
    pub fn new(reloads: watch::Receiver<Arc<PipelineSpec>>, preflight_cache: PreflightCache) -> Self {
        let pipeline = reloads.borrow().clone();
        Self {
            pipeline,
            reloads,
            process_id: format!("{:016x}", fastrand::u64(..)),
            preflight_cache,
            job_filter: JobFilter::default(),
            stop_watermark: watch::Sender::new(None),
            accept_source: false,
            runs_audit: false,
        }
    }

    /// Runs until `stop` is cancelled, `stop_watermark` is reached or a fatal error occurs.
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let span = tracing::info_span!("lane", target = self.pipeline.id.name());
        // Rendering is CPU-bound. On a runtime worker thread it would delay the reads and writes that it has started.
        let runtime = tokio::runtime::Handle::current();
        let supervision = self.supervise(stop.clone()).instrument(span);
        // A blocking task cannot be aborted, and would keep the lane's lock after this function has returned.
        let abort = CancellationToken::new();
        let _abort_guard = abort.clone().drop_guard();
        let task = tokio::task::spawn_blocking(move || runtime.block_on(abort.run_until_cancelled(supervision)));
        tokio::select! {
            result = task => result.map_err(|panic| Error::fatal(panic.to_string()))?.unwrap_or(Ok(())),
            () = async { stop.cancelled().await; tokio::time::sleep(SHUTDOWN_TIMEOUT).await } => {
                tracing::warn!(
                    "shutdown timeout of {} s exceeded; the uncommitted batch is replayed at the next start",
                    SHUTDOWN_TIMEOUT.as_secs()
                );
                Ok(())
            }
        }
    }

    async fn supervise(mut self, stop: CancellationToken) -> Result<()> {
        if stop.run_until_cancelled(self.wait_for_primary_lane()).await.is_none() {
            return Ok(());
        }
        let files = self.pipeline.files.clone();
        let lock = async {
            let mut lock = files.try_lock()?;
            if lock.is_none() {
                tracing::info!("another process with this state directory holds the lane's lock; standing by");
            }
            while lock.is_none() {
                self.pipeline.metrics.set_standby();
                tokio::time::sleep(STANDBY_POLL_INTERVAL).await;
                lock = files.try_lock()?;
            }
            Ok::<_, Error>(lock)
        };
        let Some(_lock) = stop.run_until_cancelled(lock).await.transpose()? else { return Ok(()) };
        archive_previous_prefix(&self.pipeline)?;
        let instance_id = files
            .load_state()?
            .map_or_else(|| format!("{:016x}", fastrand::u64(..)), |local_state| local_state.instance_id);
        let mut candidate = LeaseCandidate::new(instance_id, &self.process_id);
        let local_index = files.create_index_handle();
        let mut has_index_failed = false;
        loop {
            let Some(acquired_lease) = stop.run_until_cancelled(self.acquire_lease(&mut candidate, &local_index)).await
            else {
                return Ok(());
            };
            let acquired_lease = acquired_lease?;
            let held_slot = acquired_lease.slot;
            let _peer_slots = consumer_slot::register_peer_slots(&self.pipeline, held_slot);
            let stop_lane = stop.child_token();
            let restart_token = CancellationToken::new();
            let mut reloads = self.reloads.clone();
            let restart_on_reload = async {
                if reloads.changed().await.is_ok() && !stop.is_cancelled() {
                    restart_token.cancel();
                    stop_lane.cancel();
                }
                std::future::pending().await
            };
            let mut slot_receiver =
                self.pipeline.shared_consumer.as_ref().map(|shared_consumer| shared_consumer.primary_slot.subscribe());
            let stop_on_slot_change = async {
                if let Some(slot_receiver) = &mut slot_receiver
                    && slot_receiver.wait_for(|slot| *slot != Some(held_slot)).await.is_ok()
                {
                    stop_lane.cancel();
                }
                std::future::pending().await
            };
            let result = tokio::select! {
                never = stop_on_slot_change => never,
                result = self.run_as_leader(acquired_lease, &stop_lane, restart_token.clone()) => result,
                never = restart_on_reload => never,
            };
            if let Err(error) = &result
                && error.kind == ErrorKind::LocalIndex
            {
                local_index.delete_store().await?;
                // A corrupt index is rebuilt at once. A second failure has another cause, such as a full disk.
                if !std::mem::replace(&mut has_index_failed, true) {
                    tracing::warn!("{error}");
                    self.pipeline.metrics.clear_error(LANE_OPERATION);
                    continue;
                }
            }
            match result? {
                WriterExit::Released if stop.is_cancelled() || !stop_lane.is_cancelled() => return Ok(()),
                WriterExit::Released => {}
                WriterExit::Superseded => tracing::warn!(
                    "the target was flushed or rolled back, or the lease was taken over; \
                     resuming from the target's current state"
                ),
            }
        }
    }

    fn apply_pending_reload(&mut self) {
        if self.reloads.has_changed().unwrap_or(false) {
            self.pipeline = self.reloads.borrow_and_update().clone();
            self.preflight_cache = PreflightCache::default();
        }
    }

    /// Waits until this process holds the shared consumer's primary lane, and returns that lane's consumer slot.
    /// Returns `None` immediately if this is the primary lane or the source has no shared consumer.
    async fn wait_for_primary_lane(&mut self) -> Option<u32> {
        loop {
            self.apply_pending_reload();
            let shared_consumer = self
                .pipeline
                .shared_consumer
                .as_ref()
                .filter(|shared_consumer| !shared_consumer.is_primary_lane(&self.pipeline.id.name()))?;
            let mut slot_receiver = shared_consumer.primary_slot.subscribe();
            if let Ok(Ok(slot)) =
                tokio::time::timeout(STANDBY_POLL_INTERVAL, slot_receiver.wait_for(Option::is_some)).await
            {
                return *slot;
            }
            self.pipeline.metrics.set_standby();
        }
    }

    async fn acquire_lease(
        &mut self,
        candidate: &mut LeaseCandidate,
        local_index: &LocalIndex,
    ) -> Result<AcquiredLease> {
        let mut retry = Retry::new("acquiring the lease", &self.pipeline.metrics);
        let mut sink = self.pipeline.target.create_sink();
        let mut current_slot = None;
        let mut saved_outputs = None;
        loop {
            let primary_slot = self.wait_for_primary_lane().await;
            let slot = match primary_slot {
                Some(slot) => slot,
                None => retry_until_ok!(retry, consumer_slot::select_free_slot(&self.pipeline).await),
            };
            if self.pipeline.is_partitioned() && current_slot.replace(slot) != Some(slot) {
                self.pipeline = self.pipeline.with_slot(slot)?;
                self.preflight_cache = PreflightCache::default();
                sink = self.pipeline.target.create_sink();
            }
            let pipeline = self.pipeline.clone();
            let publish_slot = |slot| {
                if primary_slot.is_none()
                    && let Some(shared_consumer) = &pipeline.shared_consumer
                {
                    shared_consumer.primary_slot.send_replace(slot);
                }
            };
            let stored = retry_until_ok!(retry, StoredCheckpoint::load(&mut *sink).await);
            if let Some(stored) = &stored
                && saved_outputs.as_ref() != Some(&stored.checkpoint.outputs)
            {
                check_project(&pipeline, pipeline.load_local_state()?.as_ref(), stored)?;
            }
            if !candidate.can_acquire(stored.as_ref()) {
                publish_slot(None);
                // A standby also saves the owned outputs, because it needs them if the target loses its checkpoint.
                if let Some(StoredCheckpoint { checkpoint, .. }) =
                    stored.filter(|stored| saved_outputs.as_ref() != Some(&stored.checkpoint.outputs))
                {
                    pipeline.files.save_state(&pipeline.build_local_state(&candidate.instance_id, &checkpoint))?;
                    saved_outputs = Some(checkpoint.outputs);
                }
                pipeline.metrics.set_standby();
                tokio::time::sleep(STANDBY_POLL_INTERVAL).await;
                continue;
            }
            let mut checkpoint =
                retry_until_ok!(retry, build_initial_checkpoint(&pipeline, stored.as_ref(), self.accept_source).await);
            if !retry_until_ok!(retry, local_index.resume(checkpoint.progress.index_manifest.as_ref()).await) {
                checkpoint.progress.index_manifest = None;
            }
            let local_state = pipeline.build_local_state(&candidate.instance_id, &checkpoint);
            pipeline.files.save_state(&local_state)?;
            let lease = stored.as_ref().map(|stored| stored.lease.clone()).unwrap_or_default();
            let has_expired = lease.holder.as_ref().is_some_and(|holder| !holder.starts_with(&candidate.instance_id));
            let takeover_count = lease.takeover_count.saturating_add(has_expired.into());
            let lease = Lease { holder: Some(candidate.holder_id.clone()), last_error: None, takeover_count, ..lease };
            let mut lease_guard = LeaseGuard::new(stored.as_ref(), checkpoint.clone(), lease);
            let first_commit = lease_guard.prepare_commit(checkpoint, lease_guard.committed.lease.clone());
            if retry_until_ok!(retry, lease_guard.commit(&mut *sink, &first_commit).await) == CommitOutcome::Stored {
                let previous_holder = stored.as_ref().and_then(|stored| stored.lease.holder.as_ref());
                if previous_holder.is_some_and(|holder| *holder != candidate.holder_id) {
                    sink.record_unclean_takeover();
                }
                candidate.record_acquisition();
                publish_slot(Some(slot));
                self.accept_source = false;
                let is_preflight_current = self.preflight_cache.cas_token == stored.map(|stored| stored.cas_token);
                let local_index = local_index.clone();
                return Ok(AcquiredLease { sink, lease_guard, local_state, is_preflight_current, local_index, slot });
            }
        }
    }

    /// Runs the lane's driver and writer until they stop or the lease is lost.
    async fn run_as_leader(
        &mut self,
        AcquiredLease { sink, lease_guard, local_state, is_preflight_current, local_index, .. }: AcquiredLease,
        stop: &CancellationToken,
        restart_token: CancellationToken,
    ) -> Result<WriterExit> {
        let pipeline = &self.pipeline;
        let preflight_cache = std::mem::take(&mut self.preflight_cache);
        let StoredCheckpoint { mut checkpoint, lease, .. } = lease_guard.committed.clone();
        let supports_snapshot = pipeline.supports_snapshot();
        // If the source has no snapshots to repair from, the shared consumer handles unfenced writers, not the lane.
        if !supports_snapshot {
            checkpoint.progress.unfenced_writers.clear();
        }
        tracing::info!("following the source from {}", checkpoint.progress.position);
        let mut lane_config = pipeline.build_lane_config(checkpoint, self.job_filter.clone());
        if is_preflight_current {
            lane_config.claimed_scopes = preflight_cache.owned_scopes;
            lane_config.empty_scopes = preflight_cache.empty_scopes;
        }
        let capabilities = pipeline.target.capabilities();
        // A target that cannot be read has only message outputs, for which a cascade is a gap in any case.
        if supports_snapshot && pipeline.target.create_scanner().is_some() {
            lane_config.first_index_revision = Some(fastrand::u64(..));
        }

        let mut dead_letters = DeadLetterTracker::new(&pipeline.state_dir, &pipeline.id, !supports_snapshot)?;
        let is_from_other_instance = lease.dead_letter_instance_id != local_state.instance_id;
        if is_from_other_instance && !supports_snapshot {
            dead_letters.mark_writes_outdated()?;
        }
        let initial_events = if is_from_other_instance {
            lease.dead_letter_counts.into_keys().map(WriterEvent::RemoteDeadLetters).collect()
        } else {
            Vec::new()
        };

        let source = pipeline.source.clone_for_lane();
        let (mut driver, channels) = Driver::new(DriverConfig {
            pipeline: pipeline.clone(),
            source: source.clone(),
            change_feed: ChangeFeed::subscribe_durably(pipeline, &*source, &lane_config.checkpoint),
            lane_config,
            local_index: Some(local_index.clone()),
            stop_watermark: self.stop_watermark.clone(),
            spill_dir: pipeline.state_dir.clone(),
            initial_events,
        });
        let writer = Writer {
            sink,
            lease_guard,
            claim_keeper: ClaimKeeper::new(pipeline),
            dead_letters,
            files: pipeline.files.clone(),
            local_state,
            local_index,
            fence_reader: source.capabilities().snapshots.get().map(SnapshotSource::create_reader),
            batch_sizer: capabilities.blocks_other_clients.then(|| BatchSizer::new(capabilities.max_batch_entries)),
            rejected_write_policy: capabilities.rejected_write_policy,
            restart_token,
            metrics: pipeline.metrics.clone(),
            events: channels.events,
        };
        let writer = AbortOnDropHandle::new(tokio::spawn(writer.run(channels.write_requests).in_current_span()));
        if self.runs_audit {
            driver.start_audit();
        }
        let driver_result = driver.process_events(stop).await;
        if let Err(error) = &driver_result
            && !stop.is_cancelled()
        {
            pipeline.metrics.record_error(LANE_OPERATION, error);
        }
        // The writer now finishes its batch and releases the lease. That blocks while the target is unreachable.
        drop(driver);
        let writer_exit = match &driver_result {
            Ok(()) => writer.await,
            Err(_) => {
                tokio::time::timeout(WRITER_SHUTDOWN_TIMEOUT, writer).await.unwrap_or(Ok(Ok(WriterExit::Released)))
            }
        };
        if let Err(error) = driver_result {
            let is_interrupted_retry = stop.is_cancelled() && error.disposition == crate::error::Disposition::Transient;
            if !is_interrupted_retry {
                return Err(error);
            }
        }
        writer_exit.map_err(|panic| Error::fatal(panic.to_string()))?
    }
}
