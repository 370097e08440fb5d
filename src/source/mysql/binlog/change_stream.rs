//! Streams the binary log across reconnects, failovers and lost history.

use std::sync::{Arc, atomic::Ordering};

use async_trait::async_trait;
use tokio::sync::mpsc;

use super::{
    dump::{BinlogDump, is_log_unreadable},
    history::Continuity,
    monitor::ServerMonitor,
    resume_state::BinlogResumeState,
    schema::SchemaTracker,
    segmenter::Segmenter,
    transaction::EventInterpreter,
};
use crate::{
    error::{Error, Result},
    model::{Change, Offset, Position, Segment, TableDefinitions, TableName, TablePattern},
    source::{
        ChangeStream, ResumePoint,
        mysql::{reader::CommitCounter, server::MySql},
    },
    util::AdaptiveTimeout,
};

/// The number of failures at one offset after which the log counts as damaged. A single one may come from the network.
const MAX_READ_FAILURES: u32 = 3;

/// Consecutive failures to read the log at one offset.
struct ReadFailures {
    offset: Offset,
    count: u32,
    message: String,
}

/// The change stream of the binary log. Each call of `run` reconnects and resumes after the last delivered segment.
pub struct BinlogChangeStream {
    pub(super) source: MySql,
    patterns: Arc<[TablePattern]>,
    pub(super) resume_point: ResumePoint,
    segment_sender: mpsc::Sender<Segment>,
    pub(super) commit_counter: CommitCounter,
    timeout: AdaptiveTimeout,
    read_failures: Option<ReadFailures>,
}

impl BinlogChangeStream {
    pub fn new(
        source: MySql,
        patterns: Vec<TablePattern>,
        start: ResumePoint,
        segment_sender: mpsc::Sender<Segment>,
        commit_counter: CommitCounter,
    ) -> Self {
        let timeout = source.request_timeout();
        Self {
            source,
            patterns: patterns.into(),
            resume_point: start,
            segment_sender,
            commit_counter,
            timeout,
            read_failures: None,
        }
    }
}

#[async_trait]
impl ChangeStream for BinlogChangeStream {
    async fn run(&mut self, on_connected: &mut (dyn FnMut() + Send)) -> Error {
        loop {
            match self.follow_until_server_changes(on_connected).await {
                Ok(()) => tracing::info!("the source's settings, grants or tables have changed; reconnecting"),
                Err(error) => return error,
            }
        }
    }
}

impl BinlogChangeStream {
    async fn follow_until_server_changes(&mut self, on_connected: &mut (dyn FnMut() + Send)) -> Result<()> {
        let monitor = ServerMonitor::start(&self.source, self.patterns.clone()).await?;
        if let Some(error) = monitor.find_coverage_error() {
            let position = monitor.mark_incomplete(&self.resume_point.position)?;
            self.send_segment(Vec::new(), position, self.resume_point.definitions.clone()).await?;
            return Err(error);
        }
        let (mut dump, interpreter) = match self.connect(&monitor).await {
            Ok(connection) => connection,
            Err(error) => return Err(self.record_failure(error, self.resume_point.position.offset)),
        };
        on_connected();
        *dump.timeout() = self.timeout;
        let server_change = monitor.wait_for_change(self.resume_point.definitions.clone());
        let mut segmenter = Segmenter::new(self, interpreter)?;
        // Cancelling the segmenter loses nothing, because the resume point advances only with a delivered segment.
        let result = tokio::select! {
            result = segmenter.consume_dump(&mut dump) => Err(result.unwrap_err()),
            () = server_change => Ok(()),
        };
        drop(segmenter);
        self.timeout = *dump.timeout();
        if dump.has_reached_end() {
            self.read_failures = None;
        }
        result.map_err(|error| self.record_failure(error, dump.offset()))
    }

    /// Counts `error` if it is a failure to read the log at `offset`, and returns it.
    fn record_failure(&mut self, error: Error, offset: Offset) -> Error {
        if is_log_unreadable(&error) {
            let previous = self.read_failures.take().filter(|failures| failures.offset == offset);
            let count = previous.map_or(1, |failures| failures.count + 1);
            self.read_failures = Some(ReadFailures { offset, count, message: error.message.clone() });
        }
        error
    }

    /// Like `MySql::locate_position`, except that the history after `position` is lost if it cannot be read.
    async fn locate_readable_position(&mut self, position: &Position, tables: &[TableName]) -> Result<Continuity> {
        let continuity = self.source.locate_position(position, tables, true).await?;
        let failures = self.read_failures.take_if(|failures| failures.count >= MAX_READ_FAILURES);
        Ok(match (continuity, failures) {
            (Continuity::Resumable(..) | Continuity::FailedOver(_), Some(ReadFailures { message, .. })) => {
                Continuity::HistoryLost(format!("the binary log after {position} is unreadable: {message}"))
            }
            (continuity, _) => continuity,
        })
    }

    async fn connect(&mut self, monitor: &ServerMonitor) -> Result<(Box<BinlogDump>, EventInterpreter)> {
        let tables: Vec<_> = self.resume_point.definitions.0.keys().cloned().collect();
        let mut position = self.resume_point.position.clone();
        let mut definitions = self.resume_point.definitions.clone();
        let mut is_new_history = false;
        let mut loss_reason = None;
        let (dump, position) = loop {
            let continuity = self.locate_readable_position(&position, &tables).await?;
            position = match monitor.account_for_gap(continuity, &position)? {
                Continuity::Resumable(dump, position) => break (dump, position),
                Continuity::DifferentSource(error) => return Err(error),
                _ if is_new_history => {
                    return Err(Error::transient(
                        "the source's binary log changed again while the stream was resuming",
                    ));
                }
                Continuity::FailedOver(position) => {
                    tracing::warn!("the source is now {}; resuming by GTID from {position}", position.history_id);
                    position
                }
                Continuity::HistoryLost(reason) => {
                    loss_reason = Some(reason);
                    // The lost events may include DDL.
                    for definition in Arc::make_mut(&mut definitions).0.values_mut() {
                        definition.is_confirmed = false;
                    }
                    self.source.fetch_latest_position().await?
                }
            };
            is_new_history = true;
        };
        let position = monitor.record_replica_position(&position)?;
        let location = (&position.log_name, position.offset);
        let (schema, schema_changes) = SchemaTracker::open(
            &self.source,
            position.history_id.clone(),
            self.patterns.clone(),
            definitions,
            location,
        )
        .await?;

        let mut changes = Vec::new();
        if is_new_history || position.history_id != self.resume_point.position.history_id {
            let anonymous_commits = BinlogResumeState::from_position(&position)?.anonymous_commits;
            self.commit_counter.store(anonymous_commits, Ordering::Release);
            changes.push(Change::LogDiscontinuity { data_loss_reason: loss_reason });
        }
        changes.push(Change::SchemaChange(schema_changes));
        self.send_segment(changes, position, schema.definitions.clone()).await?;
        Ok((dump, EventInterpreter::new(schema)))
    }

    pub(super) async fn send_segment(
        &mut self,
        changes: Vec<Change>,
        end: Position,
        definitions: Arc<TableDefinitions>,
    ) -> Result<()> {
        let send_result = self.segment_sender.send(Segment { changes, end_position: end.clone() }).await;
        self.resume_point = ResumePoint { position: end, definitions };
        send_result.map_err(|_| Error::fatal("the lane has ended"))
    }
}
