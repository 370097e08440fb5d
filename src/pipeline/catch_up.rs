//! Waits for a lane to catch up by polling its checkpoint. The lane may run in another process.

use std::{
    collections::BTreeSet,
    ops::ControlFlow,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    PipelineSpec, consumer_slot,
    retry::{Retry, retry_until_ok},
};
use crate::{
    error::{Error, Result},
    mapping::Output,
    model::{JobFilter, LINKS_ID_PREFIX, Watermark},
    sink::Sink,
    source::{PositionStatus, SchemaOrigin, WatermarkOrigin},
    state::{RENEWAL_INTERVAL, StoredCheckpoint},
};

/// Maximum time that a service may take to reload changed mapping files.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(15);
/// Minimum time that a service is given to follow its source's address to another server.
const FAILOVER_GRACE_PERIOD: Duration = Duration::from_secs(2);
const WATERMARK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The poll interval grows with the time already waited, between these bounds.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Bounds of the poll interval if this process may run the lane itself.
const MIN_LOCAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_LOCAL_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Number of distinct checkpoints of one holder that prove that it has committed since a wait began.
const REQUIRED_CHECKPOINT_COUNT: usize = 3;

pub struct CatchUpWaiter {
    pub pipeline: Arc<PipelineSpec>,
    sink: Box<dyn Sink>,
    watermark: Watermark,
    watermark_checked_at: Instant,
    slot_selected_at: Instant,
    job_filter: JobFilter,
    /// The ID and JSON body of a request that the holder must accept before the wait can end.
    pub request: Option<(String, Vec<u8>)>,
    /// The time when the holder was first observed to run different mappings than this process has.
    mappings_differ_since: Option<Instant>,
    /// The ID of this process if it may run the lane itself. The wait then applies only to another holder's work.
    pub local_process_id: Option<String>,
    /// Whether to stop waiting if no process holds the lease.
    pub requires_holder: bool,
    initial_cas_token: Option<String>,
    /// For a broker source: the current lease holder, and the first CAS tokens observed from it.
    holder_cas_tokens: (Option<String>, Vec<String>),
    /// The most recent reason why the lane has not caught up.
    pub blocking_reason: String,
}

impl CatchUpWaiter {
    pub fn new(pipeline: Arc<PipelineSpec>, watermark: Watermark, job_filter: JobFilter) -> Self {
        Self {
            sink: pipeline.target.create_sink(),
            pipeline,
            watermark,
            watermark_checked_at: Instant::now(),
            slot_selected_at: Instant::now(),
            job_filter,
            request: None,
            mappings_differ_since: None,
            local_process_id: None,
            requires_holder: false,
            initial_cas_token: None,
            holder_cas_tokens: Default::default(),
            blocking_reason: "the target has not responded".into(),
        }
    }

    /// Returns the first checkpoint that contains everything up to `watermark`. Returns `None` if `requires_holder` is
    /// set and no process holds the lease.
    pub async fn wait(&mut self, on_progress: impl Fn(&StoredCheckpoint)) -> Result<Option<StoredCheckpoint>> {
        if self.requires_holder {
            self.require_same_server().await?;
        }
        let mut retry = Retry::new("polling the target's checkpoint", &self.pipeline.metrics);
        let start = Instant::now();
        loop {
            let poll_start = Instant::now();
            let poll_result =
                self.poll_checkpoint(&on_progress).await.inspect_err(|error| self.blocking_reason = error.to_string());
            if let Some(ControlFlow::Break(checkpoint)) = retry.handle_result(poll_result).await? {
                return Ok(checkpoint);
            }
            let min_interval = match self.local_process_id {
                // A checkpoint with many outputs is expensive to read, and polling competes with the local lane.
                Some(_) => (20 * poll_start.elapsed()).clamp(MIN_LOCAL_POLL_INTERVAL, MAX_LOCAL_POLL_INTERVAL),
                None => MIN_POLL_INTERVAL,
            };
            tokio::time::sleep((start.elapsed() / 10).min(MAX_POLL_INTERVAL).max(min_interval)).await;
        }
    }

    /// Fails if a running service follows a different server than this process is connected to, such as the primary of
    /// a replica. Its checkpoint would never reach `watermark`.
    pub async fn require_same_server(&mut self) -> Result<()> {
        if self.pipeline.source.capabilities().watermark_origin != WatermarkOrigin::Source {
            return Ok(());
        }
        let mut retry = Retry::new("polling the target's checkpoint", &self.pipeline.metrics);
        let start = Instant::now();
        let mut cas_tokens = BTreeSet::new();
        loop {
            let stored = retry_until_ok!(retry, StoredCheckpoint::load(&mut *self.sink).await);
            let Some(stored) = stored.filter(StoredCheckpoint::has_active_holder) else { return Ok(()) };
            let followed_server = &stored.checkpoint.progress.position.history_id;
            let connected_server = &self.watermark.history_id;
            if followed_server == connected_server {
                return Ok(());
            }
            cas_tokens.insert(stored.cas_token.clone());
            // A holder that reports an error may be in the middle of a failover to this process's server.
            let is_settled = stored.lease.last_error.is_none() || start.elapsed() > self.pipeline.stall_timeout;
            if is_settled && cas_tokens.len() >= REQUIRED_CHECKPOINT_COUNT && start.elapsed() > FAILOVER_GRACE_PERIOD {
                return Err(Error::configuration(format!(
                    "the service of target `{}` follows a different server ({followed_server}) than the source's URL \
                     names ({connected_server})",
                    self.pipeline.id
                ))
                .with_help("use the service's source URL, not a replica's; during a failover, run the command again"));
            }
            tokio::time::sleep(MAX_POLL_INTERVAL).await;
            retry_until_ok!(retry, self.refresh_watermark(followed_server).await);
        }
    }

    /// Reads the checkpoint once. `Break` carries the result of `wait`.
    async fn poll_checkpoint(
        &mut self,
        on_progress: impl Fn(&StoredCheckpoint),
    ) -> Result<ControlFlow<Option<StoredCheckpoint>>> {
        self.reselect_slot().await;
        // Read the requests before the checkpoint: a request is deleted only after a checkpoint includes its jobs.
        let is_pending = match &self.request {
            Some((id, _)) => self.sink.list_requests().await?.contains_key(id),
            None => false,
        };
        let stored = StoredCheckpoint::load(&mut *self.sink).await?;
        let is_accepted = |id| stored.as_ref().is_some_and(|stored| stored.lease.accepted_request_ids.contains(id));
        if self.request.as_ref().is_some_and(|(id, _)| !is_pending && !is_accepted(id)) {
            self.submit_request().await?;
            return Ok(ControlFlow::Continue(()));
        }
        if self.requires_holder && !stored.as_ref().is_some_and(StoredCheckpoint::has_active_holder) {
            return Ok(ControlFlow::Break(None));
        }
        let Some(stored) = stored else {
            self.blocking_reason = "the target has no checkpoint: is the service running?".into();
            return Ok(ControlFlow::Continue(()));
        };
        on_progress(&stored);
        let holder = stored.lease.holder.as_deref().unwrap_or_default();
        let is_holder_committing = *self.initial_cas_token.get_or_insert_with(|| stored.cas_token.clone())
            != stored.cas_token
            && !holder.is_empty();
        // A lane of a shared consumer has no stop watermark, so it does not stop by itself.
        let stops_at_watermark =
            |process_id: &String| holder.ends_with(process_id) && self.pipeline.shared_consumer.is_none();
        if self
            .local_process_id
            .as_ref()
            .is_some_and(|process_id| !is_holder_committing || stops_at_watermark(process_id))
        {
            return Ok(ControlFlow::Continue(()));
        }
        match self.find_blocking_reason(&stored, is_pending).await? {
            Some(blocking_reason) => self.blocking_reason = blocking_reason,
            None => return Ok(ControlFlow::Break(Some(stored))),
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Stores `request` in the target. A holder with outdated mappings may accept it before reloading them, so in
    /// that case `mappings_differ_since` is set and the request is submitted again after the reload.
    pub async fn submit_request(&mut self) -> Result<()> {
        let Some((id, json)) = &self.request else { return Ok(()) };
        let held_checkpoint =
            StoredCheckpoint::load(&mut *self.sink).await?.filter(|stored| stored.lease.holder.is_some());
        self.sink.store_request(id, json.clone()).await?;
        self.mappings_differ_since =
            held_checkpoint.and_then(|stored| self.find_mismatched_mapping(&stored).map(|_| Instant::now()));
        Ok(())
    }

    fn find_mismatched_mapping(&self, stored: &StoredCheckpoint) -> Option<String> {
        // If definitions come from messages, an output has no record until the first message for its table arrives.
        let is_record_optional = self.pipeline.source.capabilities().schema_origin == SchemaOrigin::Messages;
        let is_deployed = |output: &Output| {
            let record = stored.checkpoint.outputs.get(&output.id);
            record.map_or(is_record_optional, |record| record.config_hash == output.config_hash && !record.is_retired)
        };
        self.pipeline.outputs.iter().find(|output| !is_deployed(output)).map(|output| output.mapping.clone())
    }

    /// Returns the reason why `stored` has not caught up, or `None` if it has.
    async fn find_blocking_reason(&mut self, stored: &StoredCheckpoint, is_pending: bool) -> Result<Option<String>> {
        let checkpoint = &stored.checkpoint;
        let pipeline = self.pipeline.clone();
        let is_planned = checkpoint.progress.unconfirmed_since.is_none();
        // A caller that only compares entries (`requires_holder`) can proceed although the mappings differ.
        if let Some(mapping) = self.find_mismatched_mapping(stored)
            && !(is_planned && self.requires_holder)
        {
            let blocking_reason =
                format!("the service does not run the current version of mapping `{mapping}` (see `replicate check`)");
            let has_timed_out = self.mappings_differ_since.get_or_insert_with(Instant::now).elapsed() > RELOAD_TIMEOUT;
            if is_planned && has_timed_out && self.local_process_id.is_some() {
                return Err(Error::fatal(blocking_reason).with_help(
                    "use the same mapping files for this command and the service; the service log shows reload errors",
                ));
            }
            return Ok(Some(blocking_reason));
        }
        if self.request.is_some() && self.mappings_differ_since.is_some() {
            self.submit_request().await?;
            return Ok(Some("the service has just reloaded its mappings".into()));
        }
        let position = &checkpoint.progress.position;
        let has_watermark = match pipeline.source.capabilities().watermark_origin {
            WatermarkOrigin::Source => true,
            WatermarkOrigin::ConsumerClock => self.derive_watermark_from_holder(stored),
        };
        if is_pending || !has_watermark || !checkpoint.progress.is_caught_up(&self.watermark, &self.job_filter) {
            self.refresh_watermark(&position.history_id).await?;
            let reason = match &stored.lease.last_error {
                Some(last_error) if stored.has_active_holder() => last_error,
                Some(last_error) => &format!("no service is running the lane; its last error was: {last_error}"),
                None if !stored.has_active_holder() => "no service is running",
                None if position.history_id != self.watermark.history_id => {
                    "the service follows a different server than the source's URL names"
                }
                None if has_watermark && position.has_reached(&self.watermark) => {
                    "a warm or another refresh is in progress"
                }
                None => "the lane is catching up",
            };
            return Ok(Some(format!("the checkpoint is at {position}, and {reason}")));
        }

        // Links may have missed cascades. The repairs are scheduled only when a lane retires them.
        if checkpoint.active_outputs().any(|(id, _)| id.starts_with(LINKS_ID_PREFIX)) {
            return Ok(Some("no service of this version has migrated the cascade links in the target yet".into()));
        }
        // The holder runs the next two checks periodically, but may not have run them yet.
        let generations = self.sink.fetch_generations(&checkpoint.active_destinations(), false).await?;
        if checkpoint.active_outputs().zip(generations).any(|((_, record), generation)| record.generation != generation)
        {
            return Ok(Some("the target has lost entries".into()));
        }
        if !checkpoint.progress.unfenced_writers.is_empty() {
            let open_connections = self.sink.list_unfenced_writers().await?;
            if let Some(connection_id) =
                checkpoint.progress.unfenced_writers.iter().find(|id| !open_connections.contains_key(*id))
            {
                return Ok(Some(format!(
                    "stale connection {connection_id} closed and may have applied a timed-out write"
                )));
            }
        }
        pipeline.source.check_coverage(position, &checkpoint.tables.to_catalog()).await?;
        Ok(match pipeline.source.check_position(position, &[]).await? {
            PositionStatus::Resumable => None,
            _ => Some(format!("the source's log no longer contains {position}")),
        })
    }

    /// Switches to a consumer slot with a running holder, because the current one may have exited or lost its lease.
    /// The slot is not changed if there is a `request`, which is stored in that slot.
    async fn reselect_slot(&mut self) {
        if self.request.is_none() && self.slot_selected_at.elapsed() > RENEWAL_INTERVAL {
            let pipeline = consumer_slot::select_active_slot(&self.pipeline).await;
            if !Arc::ptr_eq(&pipeline, &self.pipeline) {
                self.sink = pipeline.target.create_sink();
                self.pipeline = pipeline;
            }
            self.slot_selected_at = Instant::now();
        }
    }

    /// Derives `watermark` for a source with `WatermarkOrigin::ConsumerClock`, and returns whether it is final.
    ///
    /// Its offsets are timestamps from the holder's clock, which may be ahead of the local clock. The watermark must
    /// be a time that the holder read after this wait began. The renewal time of the third observed checkpoint is the
    /// first such time, because the second checkpoint may already have been in flight.
    fn derive_watermark_from_holder(
        &mut self,
        StoredCheckpoint { cas_token, lease, checkpoint }: &StoredCheckpoint,
    ) -> bool {
        if self.holder_cas_tokens.0 != lease.holder {
            self.holder_cas_tokens = (lease.holder.clone(), Vec::new());
        }
        let cas_tokens = &mut self.holder_cas_tokens.1;
        if cas_tokens.len() < REQUIRED_CHECKPOINT_COUNT && !cas_tokens.contains(cas_token) {
            cas_tokens.push(cas_token.clone());
            // A previous holder whose clock was ahead may have left the position in the future.
            let checkpoint_offset = checkpoint.progress.position.offset.minor;
            self.watermark.offset.minor = lease.renewed_at.as_microsecond().unsigned_abs().max(checkpoint_offset + 1);
        }
        cas_tokens.len() == REQUIRED_CHECKPOINT_COUNT
    }

    /// Replaces `watermark` after a log reset or a failover, which makes the old watermark unreachable.
    /// `followed_history_id` is the history of the checkpoint's position.
    async fn refresh_watermark(&mut self, followed_history_id: &str) -> Result<()> {
        let is_from_source = self.pipeline.source.capabilities().watermark_origin == WatermarkOrigin::Source;
        if is_from_source && self.watermark_checked_at.elapsed() > WATERMARK_CHECK_INTERVAL {
            let current_watermark = if *self.watermark.history_id == *followed_history_id {
                self.pipeline.source.sample_high_watermark(followed_history_id).await?
            } else {
                // A cached connection may lead to a former primary that is still running.
                self.pipeline.source.fetch_high_watermark().await?
            };
            if current_watermark.history_id != self.watermark.history_id
                || current_watermark.offset < self.watermark.offset
            {
                self.watermark = current_watermark;
            }
            self.watermark_checked_at = Instant::now();
        }
        Ok(())
    }
}
