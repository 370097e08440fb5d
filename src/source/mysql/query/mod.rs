//! Implements a source in which each query is a virtual table that contains the result of its latest run.
//!
//! A run is buffered in a temporary file and is passed to the lane only when complete. The lane then refreshes the
//! table, like any table that changed without row events. A failed run therefore deletes nothing, and the sweep and
//! the load use the same result.

mod describe;
mod resume_state;
mod run;
mod scheduler;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};

use self::{resume_state::QueryResumeState, run::QueryRun, scheduler::Scheduler};
use super::{MySql, select};
use crate::{
    error::{Disposition, Error, ErrorKind, Result},
    model::{
        Chunk, DeclaredTable, Offset, PageQuery, Position, ResumeState, RowFilter, TableName, TablePattern, Watermark,
        collation::CollationRegistry,
    },
    source::{
        ChangeStream, DurableChangeLog, DurableSubscription, PositionStatus, Retention, SchemaDiscovery, SchemaOrigin,
        SnapshotReader, SnapshotSource, Snapshots, Source, SourceCapabilities, WatermarkOrigin,
    },
    util::Backoff,
};

/// The history id of query positions. There is no log, so every position is at the high watermark, and
/// `Position::log_name` holds the identity of the real server.
const QUERY_HISTORY_ID: &str = "queries";
/// How often a command repeats a query that fails with an unclassified error, before it exits.
const MAX_COMMAND_RETRIES: u32 = 3;
const MIN_ATTEMPT_DELAY: Duration = Duration::from_millis(100);
const MAX_ATTEMPT_DELAY: Duration = Duration::from_secs(1);

/// A query definition, with the lock that serializes its runs.
type QueryEntry = (Arc<DeclaredTable>, Mutex<()>);

#[derive(Clone)]
pub struct QuerySource {
    server: MySql,
    queries: Arc<BTreeMap<TableName, QueryEntry>>,
    /// Whether the process runs as a service. If false, schedules are ignored and a failed query is fatal.
    is_service: bool,
    /// The latest attempt of each query, retained until the lane has processed it.
    attempts: watch::Sender<BTreeMap<TableName, RunAttempt>>,
    /// Runs that started before this time must not be reused.
    invalidation_time: watch::Sender<Timestamp>,
}

#[derive(Clone)]
struct RunAttempt {
    start_time: Timestamp,
    /// True if the scheduler started the attempt, false if a reader did.
    is_scheduled: bool,
    result: Result<Arc<QueryRun>>,
}

impl QuerySource {
    pub fn new(server: MySql, queries: impl Iterator<Item = Arc<DeclaredTable>>, is_service: bool) -> Self {
        let queries = Arc::new(queries.map(|query| (query.table.0.clone(), (query, Mutex::default()))).collect());
        Self {
            server,
            queries,
            is_service,
            attempts: watch::Sender::default(),
            invalidation_time: watch::Sender::default(),
        }
    }

    fn build_high_watermark() -> Watermark {
        Watermark { history_id: QUERY_HISTORY_ID.into(), offset: Offset::default() }
    }

    /// Runs the query `name` with `condition`. `origin` is the server that the targets were loaded from, or is empty.
    async fn execute_query(&self, name: &TableName, condition: &str, origin: &str) -> Result<QueryRun> {
        let declared_table = &self.queries[name].0;
        let mut backoff = Backoff::new(MIN_ATTEMPT_DELAY, MAX_ATTEMPT_DELAY);
        // The scheduler repeats the failed runs of a service.
        let mut remaining_retries = if self.is_service { 0 } else { MAX_COMMAND_RETRIES };
        let error = loop {
            let mut session = self.server.connect_to_database().await?;
            if let Some(source_error) = self.server.check_source_identity(&mut session, origin).await?
                && !origin.is_empty()
            {
                return Err(source_error);
            }
            match QueryRun::execute(&self.server, session, declared_table, condition).await {
                Ok(run) => return Ok(run),
                Err(error) if error.kind == ErrorKind::Query && remaining_retries > 0 => remaining_retries -= 1,
                Err(error) => break error,
            }
            tokio::time::sleep(backoff.next_delay()).await;
        };
        let is_outage = error.disposition == Disposition::Transient && error.kind != ErrorKind::Query;
        let disposition = if self.is_service || is_outage { Disposition::Transient } else { Disposition::Fatal };
        let error = error.with_context(format_args!("the query of `{}` has failed", name.table));
        Err(error.with_disposition(disposition).with_location(declared_table.location.clone()))
    }

    /// Returns an unfiltered run of the query `name`. Unless `is_scheduled`, it reuses the run that the lane is
    /// processing, if there is one.
    async fn get_or_execute_full_run(
        &self,
        name: &TableName,
        origin: &str,
        is_scheduled: bool,
    ) -> Result<Arc<QueryRun>> {
        let _run_guard = self.queries[name].1.lock().await;
        let is_usable = |attempt: &&RunAttempt| !is_scheduled && attempt.start_time >= *self.invalidation_time.borrow();
        if let Some(RunAttempt { result: Ok(run), .. }) = self.attempts.borrow().get(name).filter(is_usable) {
            return Ok(run.clone());
        }
        let start_time = Timestamp::now();
        let run = self.execute_query(name, "TRUE", origin).await.map(Arc::new);
        self.attempts.send_modify(|attempts| {
            attempts.insert(name.clone(), RunAttempt { start_time, is_scheduled, result: run.clone() });
        });
        run
    }
}

#[async_trait]
impl Source for QuerySource {
    fn address(&self) -> String {
        self.server.address()
    }

    fn capabilities(&self) -> SourceCapabilities<'_> {
        SourceCapabilities {
            retention: Retention::PerSubscriber { durable: self, temporary: None },
            snapshots: Snapshots::Supported(self),
            schema_origin: SchemaOrigin::Catalog,
            watermark_origin: WatermarkOrigin::Source,
        }
    }

    fn clone_for_lane(&self) -> Arc<dyn Source> {
        Arc::new(Self {
            attempts: watch::Sender::default(),
            invalidation_time: watch::Sender::default(),
            ..self.clone()
        })
    }

    async fn discover_schema(&self, patterns: &[TablePattern]) -> Result<SchemaDiscovery> {
        let mut session = self.server.connect_to_database().await?;
        let mut discovery = SchemaDiscovery::default();
        for (name, (declared_table, _)) in
            self.queries.iter().filter(|(_, (candidate, _))| patterns.contains(&candidate.table))
        {
            match self
                .server
                .request_timeout()
                .await_response("the source", describe::describe_table(&mut session, declared_table))
                .await
            {
                Ok(table) => {
                    discovery.catalog.insert(name.clone(), table);
                }
                Err(error) if error.disposition == Disposition::Transient => return Err(error),
                Err(error) => {
                    discovery.missing_tables.insert(name.clone(), error);
                }
            }
        }
        Ok(discovery)
    }

    fn collations(&self) -> &CollationRegistry {
        &self.server.collations
    }

    async fn load_collations(&self) -> Result<()> {
        self.server.load_collations().await
    }

    async fn fetch_latest_position(&self) -> Result<Position> {
        Ok(Position {
            history_id: QUERY_HISTORY_ID.into(),
            log_name: self.server.connect().await?.server_identity,
            resume_state: ResumeState::new(QueryResumeState::default()),
            ..Position::default()
        })
    }

    async fn fetch_high_watermark(&self) -> Result<Watermark> {
        Ok(Self::build_high_watermark())
    }

    fn get_last_query_run(&self, position: &Position, mapping: &str) -> Option<Timestamp> {
        position.resume_state.decode::<QueryResumeState>().ok()?.get_last_run(mapping)
    }

    async fn check_position(&self, position: &Position, _tables: &[TableName]) -> Result<PositionStatus> {
        let source_error =
            self.server.check_source_identity(&mut self.server.connect().await?, &position.log_name).await?;
        Ok(source_error.map_or(PositionStatus::Resumable, PositionStatus::DifferentSource))
    }
}

impl DurableChangeLog for QuerySource {
    fn subscribe_durably(&self, subscription: DurableSubscription) -> Box<dyn ChangeStream> {
        Box::new(Scheduler::new(self.clone(), subscription))
    }
}

impl SnapshotSource for QuerySource {
    fn create_reader(&self) -> Box<dyn SnapshotReader> {
        Box::new(RunReader { source: self.clone(), origin: "".into(), open_runs: BTreeMap::new() })
    }

    fn invalidate_cached_reads(&self) {
        self.invalidation_time.send_replace(Timestamp::now());
    }
}

struct RunReader {
    source: QuerySource,
    origin: Arc<str>,
    /// The runs that are being paginated, keyed by id.
    open_runs: BTreeMap<i64, Arc<QueryRun>>,
}

#[async_trait]
impl SnapshotReader for RunReader {
    async fn wait_until_visible(&mut self, position: &Position) -> Result<()> {
        self.origin = position.log_name.clone();
        Ok(())
    }

    async fn read_page(
        &mut self,
        PageQuery { selection, filter, after_key: after }: &PageQuery,
        limit: usize,
    ) -> Result<(Chunk, Watermark)> {
        let name = &selection.table.name;
        // If the cursor refers to a run that is no longer open, the read restarts from the first row.
        let run = match after.as_ref().and_then(|after| self.open_runs.remove(&QueryRun::parse_run_id(after)?)) {
            Some(run) => run,
            None if *filter == RowFilter::All => self.source.get_or_execute_full_run(name, &self.origin, false).await?,
            None => Arc::new(
                self.source.execute_query(name, &select::build_condition(selection, filter), &self.origin).await?,
            ),
        };
        if run.table != selection.table {
            return Err(Error::transient(format!("the columns of the query of `{}` have changed", name.table)));
        }
        let chunk = run.read_page(after.as_ref(), limit)?;
        if chunk.next_key.is_some() {
            // The lane does not report abandoned reads, so the oldest runs are evicted.
            while self.open_runs.len() > 2 * self.source.queries.len() + 8 {
                self.open_runs.pop_first();
            }
            self.open_runs.insert(run.id, run);
        }
        Ok((chunk, QuerySource::build_high_watermark()))
    }
}
