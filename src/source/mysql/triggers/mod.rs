//! Captures changes without the binary log: triggers record changed rows in status tables, which are polled.
//!
//! A poll reads the visible rows and acknowledges exactly those, so a row that commits late is read by a later poll.
//! Row locks ensure that the status rows for one source row have ids in commit order. Changes that fire no trigger are
//! found by `monitor`, and cause a refresh.
//!
//! Offsets are sequence numbers from the server's `UUID_SHORT()` counter. A poll that fetches a sequence number and
//! then reaches the end of the status tables has read every commit that precedes that number. It skips a table that is
//! locked, which is safe for a refresh, because that table's changes are compared with its rows when they arrive.
//! `check_schedule` explains why `wait` covers such a table too.

mod captured_row;
mod change_log;
mod changes;
mod check_schedule;
mod column_usage;
mod counters;
mod ddl;
mod identity;
mod images;
mod installation;
mod installer;
mod monitor;
mod names;
mod poller;
mod sample;
mod sample_query;
mod schema;
mod statement_error;
mod status_tables;
mod table_states;
mod validation;

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use mysql_async::prelude::Queryable;
use tokio::sync::{Mutex, Notify};

pub use self::names::{DEFAULT_STATUS_TABLE, ObjectNames, is_status_table_name};
use self::{
    counters::CHECK_REQUEST_SQL,
    identity::{ServerRelation, TriggerResumeState},
    poller::StatusTableConsumer,
    schema::MonitoredSchema,
};
use super::{
    MySql,
    reader::PageReader,
    server::{Session, require_row},
};
use crate::{
    error::Result,
    mapping::Output,
    model::{
        Chunk, Offset, PageQuery, Position, ResumeState, TableDefinitions, TableName, TablePattern, Watermark,
        collation::CollationRegistry,
    },
    source::{
        AckSource, AckSourceFactory, PositionStatus, ResumePoint, Retention, SchemaDiscovery, SchemaOrigin,
        SnapshotReader, SnapshotSource, Snapshots, Source, SourceCapabilities, WatermarkOrigin,
    },
};

/// The most significant byte is masked because it is derived from `server_id`, which can be changed.
const SEQUENCE_NUMBER_SQL: &str = "UUID_SHORT() & ~(255 << 56)";

#[derive(Clone)]
pub enum StatusTable {
    /// The tables that `replicate triggers install` creates.
    Managed(ObjectNames),
    /// A user-defined table. `select` returns an id, a table name and the key columns. `acknowledge` contains `:ids`.
    External { select: String, acknowledge: String },
}

#[derive(Clone)]
pub struct PollingConfig {
    pub server: MySql,
    pub status_table: StatusTable,
    /// The file in which the samples of the tables are stored.
    pub state_path: PathBuf,
    pub interval: Duration,
    pub tables: Vec<TablePattern>,
    pub outputs: Arc<[Arc<Output>]>,
}

#[derive(Clone)]
pub struct TriggerSource {
    config: PollingConfig,
    poller_factory: Arc<PollerFactory>,
    watermark_sampler: Arc<Mutex<PageReader>>,
}

impl TriggerSource {
    pub fn new(config: PollingConfig) -> Self {
        let poller_factory = Arc::new(PollerFactory { config: config.clone(), poll_request: Arc::default() });
        let watermark_sampler = Arc::new(Mutex::new(PageReader::new(config.server.clone())));
        Self { config, poller_factory, watermark_sampler }
    }
}

impl PollingConfig {
    fn build_position(&self, session: &Session) -> Position {
        let log_name = match &self.status_table {
            StatusTable::Managed(names) => names.base_table.to_string().into(),
            StatusTable::External { .. } => "a status table".into(),
        };
        Position {
            history_id: session.server_identity.clone(),
            log_name,
            resume_state: ResumeState::new(TriggerResumeState::default()),
            ..Position::default()
        }
    }
}

async fn fetch_sequence_number(session: &mut Session) -> Result<Watermark> {
    let sequence_number = require_row(session.conn.query_first(format!("SELECT {SEQUENCE_NUMBER_SQL}")).await?)?;
    Ok(Watermark { history_id: session.server_identity.clone(), offset: Offset { major: 0, minor: sequence_number } })
}

#[async_trait]
impl Source for TriggerSource {
    fn address(&self) -> String {
        self.config.server.address()
    }

    fn capabilities(&self) -> SourceCapabilities<'_> {
        SourceCapabilities {
            retention: Retention::SharedConsumer(self.poller_factory.clone()),
            snapshots: Snapshots::Supported(self),
            schema_origin: SchemaOrigin::Catalog,
            watermark_origin: WatermarkOrigin::Source,
        }
    }

    fn clone_for_lane(&self) -> Arc<dyn Source> {
        Arc::new(self.clone())
    }

    async fn discover_schema(&self, patterns: &[TablePattern]) -> Result<SchemaDiscovery> {
        let config = &self.config;
        let mut session = config.server.connect_to_database().await?;
        let discovery = async {
            let names = super::catalog::list_table_names(&mut session.conn, patterns).await?;
            let schema = MonitoredSchema::fetch(&mut session.conn, config, &TableDefinitions::default()).await?;
            let mut capture_errors = schema.list_capture_errors();
            let mut errors = Vec::new();
            match &config.status_table {
                StatusTable::Managed(_) => {
                    capture_errors.extend(validation::check_grants(&mut session.conn, &schema).await?)
                }
                StatusTable::External { select, acknowledge } => {
                    errors.extend(validation::check_statements(&mut session.conn, select, acknowledge).await?);
                }
            }
            Ok(SchemaDiscovery {
                table_names: names,
                errors,
                capture_errors,
                warnings: schema.find_migration_warning().into_iter().collect(),
                catalog: schema.catalog,
                ..SchemaDiscovery::default()
            })
        };
        config.server.metadata_timeout().await_response("the source", discovery).await
    }

    fn collations(&self) -> &CollationRegistry {
        &self.config.server.collations
    }

    async fn load_collations(&self) -> Result<()> {
        self.config.server.load_collations().await
    }

    async fn fetch_latest_position(&self) -> Result<Position> {
        Ok(self.config.build_position(&self.config.server.connect().await?))
    }

    async fn fetch_high_watermark(&self) -> Result<Watermark> {
        let mut session = self.config.server.connect().await?;
        let fetch_watermark = async {
            session.conn.query_drop(CHECK_REQUEST_SQL).await?;
            fetch_sequence_number(&mut session).await
        };
        self.config.server.request_timeout().await_response("the source", fetch_watermark).await
    }

    async fn sample_high_watermark(&self, expected_history_id: &str) -> Result<Watermark> {
        self.watermark_sampler
            .lock()
            .await
            .fetch_watermark(expected_history_id, |session| Box::pin(fetch_sequence_number(session)))
            .await
    }

    fn poll_interval(&self) -> Duration {
        self.config.interval
    }

    async fn check_position(&self, position: &Position, _tables: &[TableName]) -> Result<PositionStatus> {
        let mut session = self.config.server.connect().await?;
        let has_same_log = self.config.build_position(&session).log_name == position.log_name;
        Ok(match self.config.relate_server(&mut session, position).await? {
            ServerRelation::Same if has_same_log => PositionStatus::Resumable,
            ServerRelation::Same | ServerRelation::Moved | ServerRelation::Replica => PositionStatus::Diverged,
            ServerRelation::Unrelated(error) => PositionStatus::DifferentSource(error),
        })
    }
}

#[async_trait]
impl SnapshotSource for TriggerSource {
    fn create_reader(&self) -> Box<dyn SnapshotReader> {
        Box::new(SequencedReader {
            page_reader: PageReader::new(self.config.server.clone()),
            poll_request: self.poller_factory.poll_request.clone(),
        })
    }

    async fn estimate_row_count(&self, tables: &[&TableName]) -> Result<u64> {
        self.config.server.estimate_row_count(tables).await
    }
}

struct PollerFactory {
    config: PollingConfig,
    poll_request: Arc<Notify>,
}

impl AckSourceFactory for PollerFactory {
    fn create_ack_source(&self, start: &ResumePoint) -> Result<Box<dyn AckSource>> {
        Ok(Box::new(StatusTableConsumer::new(self.config.clone(), start, self.poll_request.clone())))
    }
}

/// Reads pages with a sequence number as the watermark. It needs no fence, because a poll reads only visible commits.
struct SequencedReader {
    page_reader: PageReader,
    poll_request: Arc<Notify>,
}

#[async_trait]
impl SnapshotReader for SequencedReader {
    async fn read_page(&mut self, request: &PageQuery, limit: usize) -> Result<(Chunk, Watermark)> {
        let page =
            self.page_reader.read_page(request, limit, |session| Box::pin(fetch_sequence_number(session))).await?;
        // The page is buffered until a poll passes its watermark, so a poll is requested immediately.
        self.poll_request.notify_one();
        Ok(page)
    }

    fn disable_read_timeout(&mut self) {
        self.page_reader.disable_read_timeout();
    }
}
