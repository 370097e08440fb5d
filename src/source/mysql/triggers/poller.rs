//! Polls the status tables, and delivers their rows as batches of changes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use mysql_async::prelude::Queryable;
use tokio::sync::Notify;

use super::{
    PollingConfig,
    change_log::{ChangeLog, LogPage},
    changes::{build_changed_rows, fetch_current_rows},
    check_schedule::{CheckPhase, CheckSchedule},
    fetch_sequence_number,
    identity::{ServerRelation, TriggerResumeState},
    images::{ChangedRow, group_changes},
    monitor::Monitor,
    schema::{CaptureState, MonitoredSchema},
    statement_error::LOCK_TIMEOUT_SQL,
};
use crate::{
    error::{Error, Result},
    model::{Change, EventMetadata, Offset, Position, ResumeState, TableDefinitions},
    source::{
        AckSource, ResumePoint, SourceBatch,
        mysql::{charset::Charsets, server::Session},
    },
    util::AdaptiveTimeout,
};

const MAX_POLL_ROWS: usize = 2_000;
const MAX_POLL_BYTES: usize = 4 << 20;
/// The minimum delay after an empty poll for each monitored table, which limits the load on an idle source.
const POLL_DELAY_PER_TABLE: Duration = Duration::from_millis(2);

pub struct StatusTableConsumer {
    config: PollingConfig,
    timeout: AdaptiveTimeout,
    /// `None` while disconnected.
    poller: Option<Poller>,
    /// The end of the last batch, or else the checkpoint.
    resume_point: ResumePoint,
    /// Ends the current poll delay early.
    poll_request: Arc<Notify>,
}

/// The state of one connection.
struct Poller {
    session: Session,
    /// The history that the server had before it moved to its current address.
    previous_history_id: Option<Arc<str>>,
    charsets: Charsets,
    schema: MonitoredSchema,
    definitions: Arc<TableDefinitions>,
    log: ChangeLog,
    monitor: Monitor,
    schedule: CheckSchedule,
    /// The maximum row count of the next poll. It is reduced when rows are large.
    row_limit: usize,
    /// The number of entries of the last page that the last batch contains.
    delivered_count: usize,
    /// Whether the last poll has left rows in the status tables.
    has_backlog: bool,
    /// Every change before its offset has been acknowledged.
    position: Position,
    /// The offset that `position` takes once the last batch is acknowledged.
    polled_offset: Offset,
    /// The problems with the triggers that have been logged.
    capture_warnings: Vec<Error>,
}

impl StatusTableConsumer {
    pub fn new(config: PollingConfig, start: &ResumePoint, poll_request: Arc<Notify>) -> Self {
        let timeout = AdaptiveTimeout::new(3 * config.server.stall_timeout);
        let resume_point = ResumePoint { position: start.position.clone(), definitions: start.definitions.clone() };
        Self { config, timeout, poller: None, resume_point, poll_request }
    }
}

#[async_trait]
impl AckSource for StatusTableConsumer {
    async fn receive_batch(&mut self) -> Result<SourceBatch> {
        let poller = match &mut self.poller {
            Some(poller) => poller,
            empty_slot => empty_slot.insert(Poller::connect(&self.config, &self.resume_point).await?),
        };
        let batch = self.timeout.await_response("the source", poller.poll(&self.config)).await?;
        self.resume_point =
            ResumePoint { position: batch.end_position.clone(), definitions: poller.definitions.clone() };
        Ok(batch)
    }

    async fn wait_for_next_poll(&mut self, poll_delay: Duration) {
        tokio::time::timeout(poll_delay, self.poll_request.notified()).await.ok();
    }

    fn disconnect(&mut self) {
        self.poller = None;
    }

    async fn acknowledge_batch(&mut self) -> Result<()> {
        let Some(poller) = &mut self.poller else { return Ok(()) };
        poller.monitor.confirm_refreshes();
        poller.monitor.save()?;
        let acknowledge = poller.log.acknowledge_entries(&mut poller.session.conn, poller.delivered_count);
        // Any error is transient, such as a closed connection or a read-only server: the rows are polled again.
        self.timeout.await_response("the source", acknowledge).await.map_err(Error::into_transient)?;
        poller.position.offset = poller.polled_offset;
        Ok(())
    }
}

impl Poller {
    async fn connect(config: &PollingConfig, start: &ResumePoint) -> Result<Self> {
        let mut session = config.server.connect_to_database().await?;
        let previous_history_id = match config.relate_server(&mut session, &start.position).await? {
            ServerRelation::Unrelated(error) => return Err(error),
            ServerRelation::Moved => Some(start.position.history_id.clone()),
            ServerRelation::Same | ServerRelation::Replica => None,
        };
        let set_timeout = async { Ok(session.conn.query_drop(LOCK_TIMEOUT_SQL).await?) };
        config.server.request_timeout().await_response("the source", set_timeout).await?;
        Ok(Self {
            position: config.build_position(&session),
            session,
            previous_history_id,
            charsets: Charsets::default(),
            schema: MonitoredSchema::default(),
            definitions: start.definitions.clone(),
            log: ChangeLog::new(config),
            monitor: Monitor::load(&config.state_path)?,
            schedule: CheckSchedule::new(),
            row_limit: MAX_POLL_ROWS,
            delivered_count: 0,
            has_backlog: false,
            polled_offset: Offset::default(),
            capture_warnings: Vec::new(),
        })
    }

    async fn poll(&mut self, config: &PollingConfig) -> Result<SourceBatch> {
        let sequence_number = fetch_sequence_number(&mut self.session).await?.offset;
        self.schedule.update_counters(&mut self.session.conn, sequence_number).await?;
        if self.schedule.start_check_if_due(self.has_backlog) {
            let start_time = Instant::now();
            self.reload_schema(config).await?;
            self.schedule.add_query_duration(start_time.elapsed());
        }

        let page = self.log.read_page(&mut self.session.conn, &self.schema, self.row_limit).await?;
        let entry_count = page.entries.len();
        let is_last_page = page.is_last;
        let changed_rows = self.convert_page(page).await?;
        self.has_backlog = !is_last_page || self.delivered_count < entry_count;
        if !self.has_backlog {
            self.advance_check().await?;
            self.polled_offset = self.polled_offset.max(self.schedule.get_proven_offset());
        }
        self.monitor.save()?;

        let timestamp = jiff::Timestamp::now().as_second() as u32;
        let metadata =
            EventMetadata { file: self.position.log_name.clone(), start_offset: sequence_number.minor, timestamp };
        let mut changes = group_changes(changed_rows, &metadata);
        changes.extend(self.monitor.list_stale_tables().into_iter().map(Change::Stale));
        let requires_ack = entry_count > 0 || !changes.is_empty();
        if !requires_ack {
            self.position.offset = self.polled_offset;
        }
        self.position.commit_time = timestamp;
        let is_idle = !requires_ack && !self.schedule.has_pending_work();
        Ok(SourceBatch {
            change_groups: vec![(self.definitions.clone(), changes)],
            end_position: self.position.clone(),
            previous_history_id: self.previous_history_id.clone(),
            requires_ack,
            poll_delay: if is_idle { self.compute_poll_delay(config) } else { Duration::ZERO },
        })
    }

    fn compute_poll_delay(&self, config: &PollingConfig) -> Duration {
        let status_table_count = self.schema.installation.as_ref().map_or(0, |installed| installed.status_tables.len());
        config.interval.max(POLL_DELAY_PER_TABLE * status_table_count as u32)
    }

    /// Converts as many entries of `page` as have rows that fit in memory, and adapts `row_limit` to their size.
    async fn convert_page(&mut self, page: LogPage) -> Result<Vec<ChangedRow>> {
        let LogPage { mut entries, size_in_bytes, .. } = page;
        let entry_count = entries.len();
        self.monitor.locate_inserts(&mut self.session.conn, &entries).await?;
        let current_rows = loop {
            match fetch_current_rows(&mut self.session.conn, &self.charsets, &entries).await? {
                Some(current_rows) => break current_rows,
                None => entries.truncate(entries.len().div_ceil(4)),
            }
        };
        self.delivered_count = entries.len();
        let max_rows_by_size = MAX_POLL_BYTES * entry_count.max(1) / size_in_bytes.max(1);
        let base_limit = if entries.len() < entry_count { entries.len() } else { self.row_limit };
        self.row_limit = (2 * base_limit).min(max_rows_by_size).clamp(2, MAX_POLL_ROWS);
        Ok(build_changed_rows(entries, current_rows, &mut self.monitor))
    }

    /// Takes the next step of the check in progress, after a poll that has reached the end of the status tables.
    async fn advance_check(&mut self) -> Result<()> {
        let counters = self.schedule.counters.removals;
        match self.schedule.phase {
            CheckPhase::Idle => {}
            CheckPhase::Draining => {
                let start_time = Instant::now();
                self.monitor.read_samples(&mut self.session.conn, &self.schema, &self.log, counters).await?;
                self.schedule.add_query_duration(start_time.elapsed());
                self.schedule.phase = CheckPhase::Confirming;
            }
            CheckPhase::Confirming => {
                let is_requested = self.schedule.is_current_check_requested();
                let is_complete = self.monitor.finish_check(&self.schema, &self.log, &counters, is_requested);
                self.schedule.finish_check(is_complete);
            }
        }
        Ok(())
    }

    async fn reload_schema(&mut self, config: &PollingConfig) -> Result<()> {
        let schema = MonitoredSchema::fetch(&mut self.session.conn, config, &self.definitions).await?;
        for table in schema.catalog.values() {
            self.charsets.load_for_table(&mut self.session.conn, table).await?;
        }
        if schema.catalog != self.definitions.to_catalog() {
            self.definitions = Arc::new(TableDefinitions::from_catalog(&schema.catalog));
        }
        self.position.resume_state =
            ResumeState::new(TriggerResumeState::fetch(&mut self.session, config, &schema).await?);
        self.monitor.start_check(&mut self.session.conn, &schema, self.schedule.counters.removals).await?;
        self.log.set_schema(&schema);

        // The monitor reports a table that has no triggers whenever it refreshes that table.
        let captured_tables = schema.tables.values().filter(|table| !matches!(table.capture, CaptureState::Missing));
        let mut warnings: Vec<_> = captured_tables.filter_map(|table| table.find_capture_error()).collect();
        warnings.extend(schema.find_migration_warning());
        for warning in warnings.iter().filter(|warning| !self.capture_warnings.contains(warning)) {
            tracing::warn!("{warning}");
        }
        self.capture_warnings = warnings;
        self.schema = schema;
        Ok(())
    }
}
