//! Event loop that feeds a `Lane` its inputs and performs the I/O that it requests. All decisions about entries are
//! made by the lane.

mod channels;
mod tasks;

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

pub use self::channels::{Repair, WriteRequest, WriterChannels, WriterEvent};
use self::{channels::send_without_waiting, tasks::TaskOutput};
use super::{
    ChangeFeed, PipelineSpec,
    audit::{Auditor, LaneCall, LaneHandle},
    change_feed::follow_stream,
    readers::{ReadResult, Sweep, is_query_failure, serve_reads},
    retry::{Retry, retry_until_ok},
};
use crate::{
    error::{Disposition, Error, Result},
    lane::{Lane, LaneConfig, MAX_BATCHES_IN_FLIGHT, ReadRequest},
    model::{Change, Segment, Watermark},
    source::{CommittedPosition, Source},
    state::{IndexScan, LocalIndex},
};

/// Minimum interval between checkpoints that only advance the position, as changes to unmapped tables do.
const POSITION_COMMIT_INTERVAL: Duration = Duration::from_millis(20);

/// While most incoming changes coalesce, sealing every batch at once would rewrite the same entries repeatedly. The
/// batch is therefore delayed until no segment has arrived for this long, or until `MAX_COALESCING_DELAY` has passed.
const COALESCING_IDLE_TIMEOUT: Duration = Duration::from_millis(5);
const MAX_COALESCING_DELAY: Duration = Duration::from_millis(250);

pub struct Driver {
    pipeline: Arc<PipelineSpec>,
    lane: Lane,
    source: Arc<dyn Source>,
    /// The position of each batch in flight, oldest first.
    in_flight_positions: VecDeque<CommittedPosition>,
    /// `None` if the subscription acknowledges nothing.
    committed_position: Option<watch::Sender<CommittedPosition>>,
    spill_dir: PathBuf,
    write_requests: mpsc::Sender<WriteRequest>,
    writer_events: mpsc::UnboundedReceiver<WriterEvent>,
    segments: mpsc::Receiver<Segment>,
    position_advanced: Arc<Notify>,
    read_requests: mpsc::Sender<ReadRequest>,
    read_results: mpsc::Receiver<ReadResult>,
    tasks: JoinSet<Result<TaskOutput>>,
    /// The auditor's calls. The channel is closed if there is no auditor.
    lane_calls: mpsc::Receiver<LaneCall>,
    /// It is not among `tasks`, because its failure must not end the lane.
    audit_task: Option<AbortOnDropHandle<()>>,
    /// Events that are deferred until the lane has planned its outputs from the first table definitions.
    deferred_events: Vec<WriterEvent>,
    accepted_request_ids: Vec<String>,
    scheduled_repair_count: u64,
    is_reading: bool,
    is_checking_ownership: bool,
    local_index: Option<LocalIndex>,
    /// The remainder of the current lookup. `None` while a background task reads its next page.
    lookup_scan: Option<IndexScan>,
    sweep: Option<(Sweep, tokio::task::AbortHandle)>,
    next_load_at: Instant,
    last_seal_at: Instant,
    last_segment_at: Instant,
    /// If set, the driver exits once the lane has caught up to this watermark.
    stop_watermark: watch::Sender<Option<Watermark>>,
}

pub struct DriverConfig {
    pub pipeline: Arc<PipelineSpec>,
    pub source: Arc<dyn Source>,
    /// Must start at the checkpoint in `lane_config`.
    pub change_feed: ChangeFeed,
    pub lane_config: LaneConfig,
    /// Required if `lane_config` has a `first_index_revision`. The driver only reads it.
    pub local_index: Option<LocalIndex>,
    pub stop_watermark: watch::Sender<Option<Watermark>>,
    pub spill_dir: PathBuf,
    /// Events that the driver handles as if the writer had sent them.
    pub initial_events: Vec<WriterEvent>,
}

impl Driver {
    /// Creates the lane, and starts its change stream. The caller must serve the returned channels while
    /// the driver runs.
    pub fn new(config: DriverConfig) -> (Self, WriterChannels) {
        let DriverConfig {
            pipeline,
            source,
            change_feed,
            lane_config,
            local_index,
            stop_watermark,
            spill_dir,
            initial_events,
        } = config;
        let mut tasks = JoinSet::new();
        let ChangeFeed { stream, segments, committed_position } = change_feed;
        let position_advanced = Arc::new(Notify::new());
        let stream_task = follow_stream(stream, pipeline.metrics.clone(), position_advanced.clone());
        tasks.spawn(stream_task.map(Err).in_current_span());

        let (read_requests, read_request_receiver) = mpsc::channel(1);
        let (read_result_sender, read_results) = mpsc::channel(1);
        let read_task = serve_reads(
            pipeline.create_pager(&*source),
            Retry::new("reading the source", &pipeline.metrics),
            read_request_receiver,
            read_result_sender,
        );
        tasks.spawn(
            read_task.map(|()| Err(Error::fatal("the source reader task exited unexpectedly"))).in_current_span(),
        );

        let (write_requests, write_request_receiver) = mpsc::channel(MAX_BATCHES_IN_FLIGHT);
        let (event_sender, writer_events) = mpsc::unbounded_channel();
        let driver = Self {
            local_index,
            lookup_scan: None,
            pipeline,
            lane: Lane::new(lane_config),
            source,
            in_flight_positions: VecDeque::new(),
            committed_position,
            spill_dir,
            write_requests,
            writer_events,
            segments,
            position_advanced,
            read_requests,
            read_results,
            tasks,
            lane_calls: mpsc::channel(1).1,
            audit_task: None,
            deferred_events: initial_events,
            accepted_request_ids: Vec::new(),
            scheduled_repair_count: 0,
            is_reading: false,
            is_checking_ownership: false,
            sweep: None,
            next_load_at: Instant::now(),
            last_seal_at: Instant::now(),
            last_segment_at: Instant::now(),
            stop_watermark,
        };
        (driver, WriterChannels { write_requests: write_request_receiver, events: event_sender })
    }

    /// Starts the pipeline's audit, if it has one. It runs until the driver is dropped.
    pub(super) fn start_audit(&mut self) {
        let Some(settings) = self.pipeline.audit else { return };
        let (call_sender, lane_calls) = mpsc::channel(1);
        self.lane_calls = lane_calls;
        let auditor = Auditor::new(&self.pipeline, self.source.clone(), settings, LaneHandle(call_sender));
        self.audit_task = Some(AbortOnDropHandle::new(tokio::spawn(auditor.run().in_current_span())));
    }

    /// Runs until `stop` is cancelled or `stop_watermark` is reached, and then until all consumed changes are
    /// committed. Returns immediately if the writer exits.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<()> {
        self.process_events(stop).await
    }

    /// Like `run`, but the writer's channel stays open until the driver is dropped.
    pub(super) async fn process_events(&mut self, stop: &CancellationToken) -> Result<()> {
        let mut stop_watermark = self.stop_watermark.subscribe();
        let mut stop_signal = std::pin::pin!(stop.cancelled());
        let mut is_stopping = false;
        loop {
            let now = Instant::now();
            if !is_stopping {
                self.schedule_work(now)?;
            }
            let has_caught_up =
                |watermark: &Watermark| self.deferred_events.is_empty() && self.lane.is_caught_up(watermark);
            let is_draining = is_stopping || stop_watermark.borrow_and_update().as_ref().is_some_and(has_caught_up);
            let needs_position_commit = self.lane.batches_in_flight() == 0 && self.lane.has_position_changed();
            let is_seal_due = self.lane.should_seal()
                || needs_position_commit && (is_draining || now >= self.last_seal_at + POSITION_COMMIT_INTERVAL);
            let delay_deadline =
                (self.last_segment_at + COALESCING_IDLE_TIMEOUT).min(self.last_seal_at + MAX_COALESCING_DELAY);
            let is_delayed = delay_deadline > now && !is_draining && self.lane.is_merging();
            if is_seal_due && !is_delayed {
                self.submit_batch()?;
                self.last_seal_at = now;
                continue;
            }
            if is_draining && self.lane.batches_in_flight() == 0 {
                return Ok(());
            }

            let deadlines = [
                needs_position_commit.then_some(self.last_seal_at + POSITION_COMMIT_INTERVAL),
                Some(self.next_load_at),
                self.lane.next_deadline(),
                self.lane.next_read_retry(),
                is_delayed.then_some(delay_deadline),
            ];
            let deadline = deadlines.into_iter().flatten().filter(|deadline| *deadline > now).min();
            tokio::select! {
                biased;
                event = self.writer_events.recv() => match event {
                    Some(event) => self.handle_writer_event(event),
                    None => return Ok(()),
                },
                () = &mut stop_signal, if !is_stopping => {
                    is_stopping = true;
                    // The audit's latest cursor is not stored until a batch is sealed.
                    if self.lane.has_audit_in_progress() {
                        self.lane.request_checkpoint();
                    }
                }
                Some(task_output) = self.tasks.join_next() => match task_output {
                    Ok(task_output) => self.handle_task_output(task_output?, stop).await?,
                    Err(join_error) if join_error.is_cancelled() => {}
                    Err(panic) => return Err(Error::fatal(panic.to_string())),
                },
                Some(result) = self.read_results.recv() => self.handle_read_result(result)?,
                Some(segment) = self.segments.recv(), if !is_draining && self.lane.can_accept_segment() => {
                    self.apply_segments(segment, stop).await?;
                }
                Some(call) = self.lane_calls.recv(), if !is_draining => call(&mut self.lane),
                _ = stop_watermark.changed() => {}
                () = async { tokio::time::sleep_until(deadline.unwrap_or(now).into()).await }, if deadline.is_some() => {}
            }
        }
    }

    /// Sends the lane's current batch to the writer.
    fn submit_batch(&mut self) -> Result<()> {
        let owns_dead_letters = self.lane.is_planned();
        self.lane.schedule_first_audits(jiff::Timestamp::now());
        let write_request = WriteRequest {
            sealed_batch: self.lane.seal_batch(),
            accepted_request_ids: std::mem::take(&mut self.accepted_request_ids),
            scheduled_repair_count: self.scheduled_repair_count,
            owns_dead_letters,
        };
        self.in_flight_positions
            .push_back(CommittedPosition { position: self.lane.position().clone(), is_idle: self.lane.is_idle() });
        send_without_waiting(&self.write_requests, write_request, "write request")
    }

    fn schedule_work(&mut self, now: Instant) -> Result<()> {
        self.lane.process_due_deletes(now);
        self.lane.resume_failed_reads(now);
        // Requesting a read first lets the source fetch the next page while the current one is rendered.
        self.request_next_read(now)?;
        self.lane.apply_chunks();
        self.request_next_read(now)?;
        self.schedule_ownership_check();
        self.schedule_index_lookup();
        self.schedule_sweep()
    }

    fn request_next_read(&mut self, now: Instant) -> Result<()> {
        if !self.is_reading
            && let Some(request) = self.lane.poll_read_request(now >= self.next_load_at)
        {
            send_without_waiting(&self.read_requests, request, "read request")?;
            self.is_reading = true;
        }
        Ok(())
    }

    async fn apply_segments(&mut self, first_segment: Segment, stop: &CancellationToken) -> Result<()> {
        let start_offset = self.lane.position().offset;
        let mut next_segment = Some(first_segment);
        while let Some(Segment { changes, end_position }) = next_segment {
            for change in changes {
                let is_new_history = matches!(change, Change::LogDiscontinuity { .. });
                let is_schema_change = matches!(change, Change::SchemaChange(_));
                self.lane.apply_change(change);
                if is_schema_change || is_new_history {
                    self.sync_after_replanning(is_new_history, stop).await?;
                }
            }
            self.lane.advance_position(end_position);
            if self.lane.is_planned() {
                for event in std::mem::take(&mut self.deferred_events) {
                    self.handle_writer_event(event);
                }
            }
            next_segment = if self.lane.can_accept_segment() { self.segments.try_recv().ok() } else { None };
        }
        if self.lane.position().offset != start_offset {
            self.position_advanced.notify_waiters();
        }
        self.last_segment_at = Instant::now();
        Ok(())
    }

    /// Loads the collations that new plans need. If `is_new_history`, also replaces `stop_watermark`, because a
    /// watermark of the previous history is unreachable.
    async fn sync_after_replanning(&mut self, is_new_history: bool, stop: &CancellationToken) -> Result<()> {
        let sync = async {
            let source = &self.source;
            let mut retry = Retry::new("querying the source", &self.pipeline.metrics);
            retry_until_ok!(retry, source.load_collations().await);
            if is_new_history && self.stop_watermark.borrow().is_some() {
                self.stop_watermark.send_replace(Some(retry_until_ok!(retry, source.fetch_high_watermark().await)));
            }
            Ok(())
        };
        // The new plans cannot render yet, and a segment may be partly applied, so fail instead of sealing a batch.
        let result = stop.run_until_cancelled(sync).await;
        result.unwrap_or_else(|| Err(Error::transient("shutdown requested while waiting for the source")))
    }

    fn handle_writer_event(&mut self, event: WriterEvent) {
        match event {
            WriterEvent::BatchCommitted { next_batch_size, recycled_buffer } => {
                if let Some(batch_size) = next_batch_size {
                    self.lane.set_max_batch_entries(batch_size);
                }
                self.lane.acknowledge_batch(Instant::now(), recycled_buffer);
                if let Some(position) = self.in_flight_positions.pop_front()
                    && let Some(committed_position) = &self.committed_position
                {
                    committed_position.send_replace(position);
                }
            }
            event if !self.lane.is_planned() => self.deferred_events.push(event),
            WriterEvent::RequestsReceived(id, requests) => {
                if !requests.is_empty()
                    && let Some(snapshots) = self.source.capabilities().snapshots.get()
                {
                    snapshots.invalidate_cached_reads();
                }
                for request in requests {
                    self.lane.handle_request(request);
                }
                self.accepted_request_ids.push(id);
            }
            WriterEvent::RepairRequired(repair) => {
                match repair {
                    Repair::Refresh { output_id, reason } => self.lane.refresh_output(&output_id, reason),
                    Repair::Request(request) => self.lane.handle_request(request),
                }
                self.scheduled_repair_count += 1;
            }
            WriterEvent::RemoteDeadLetters(id) => self.lane.rebuild_dead_letters(&id),
            WriterEvent::GenerationChanged(id, generation) => self.lane.update_generation(&id, generation),
            WriterEvent::UnfencedWriters(connection_ids) => match &self.pipeline.shared_consumer {
                Some(shared_consumer) if !self.pipeline.supports_snapshot() => {
                    shared_consumer.set_unfenced_writers(&self.pipeline.id.name(), !connection_ids.is_empty())
                }
                _ => self.lane.update_unfenced_writers(connection_ids),
            },
        }
    }

    fn handle_read_result(&mut self, ReadResult { id, page, next_load_at }: ReadResult) -> Result<()> {
        self.is_reading = false;
        self.next_load_at = next_load_at;
        match page {
            Ok((chunk, watermark)) => self.lane.complete_read(id, chunk, watermark),
            Err(error) if is_query_failure(&error) => {
                self.pipeline.metrics.lock_state().retry_count += 1;
                self.lane.defer_failed_read(id, &error, Instant::now());
            }
            Err(error) => {
                let is_fatal = error.disposition == Disposition::Fatal;
                let is_load_abandoned = self.lane.handle_read_failure(id, is_fatal);
                if is_load_abandoned {
                    tracing::error!("abandoned a warm with --where: {error}");
                } else if is_fatal {
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
