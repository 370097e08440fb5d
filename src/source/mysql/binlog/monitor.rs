//! Watches the properties of the server that can change without an event in its binary log.
//!
//! The monitor only detects that something has changed. The change stream then reconnects, and every connection checks
//! the log's coverage and compares the table definitions with the catalog.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    error::{Error, ErrorKind, Result},
    model::{Catalog, Position, ResumeState, TableDefinitions, TablePattern},
    source::mysql::{
        binlog::{BinlogResumeState, Continuity},
        catalog,
        log_coverage::LogCoverage,
        server::{MySql, Session},
    },
};

const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(40);
/// Within those bounds, the interval is this multiple of the duration of a check.
const INTERVAL_FACTOR: u32 = 200;

pub struct ServerMonitor {
    source: MySql,
    patterns: Arc<[TablePattern]>,
    /// The state from just before the change stream connected.
    baseline: ServerState,
}

struct ServerState {
    server_identity: Arc<str>,
    coverage: LogCoverage,
    grants: Vec<String>,
    /// Empty unless the log has a database filter, which can omit DDL.
    catalog: Catalog,
}

impl ServerState {
    fn is_equivalent(&self, other: &Self) -> bool {
        self.server_identity == other.server_identity
            && self.grants == other.grants
            && self.catalog == other.catalog
            && self.coverage.is_equivalent(&other.coverage)
    }
}

impl ServerMonitor {
    pub async fn start(source: &MySql, patterns: Arc<[TablePattern]>) -> Result<Self> {
        let mut session = source.connect().await?;
        let baseline =
            source.metadata_timeout().await_response("the source", fetch_state(&mut session, &patterns)).await?;
        Ok(Self { source: source.clone(), patterns, baseline })
    }

    /// Returns the reason why the log omits changes at present, if it does.
    pub fn find_coverage_error(&self) -> Option<Error> {
        self.baseline.coverage.find_errors(&self.baseline.catalog).into_iter().next()
    }

    /// Returns `position` with the record that the log after it is incomplete, unless it belongs to another server.
    pub fn mark_incomplete(&self, position: &Position) -> Result<Position> {
        update_resume_state(position, |state| {
            state.is_log_incomplete |= position.history_id == self.baseline.server_identity;
        })
    }

    /// Returns `position` with the replica position that later connections compare with the server's.
    pub fn record_replica_position(&self, position: &Position) -> Result<Position> {
        let replica_position = self.baseline.coverage.unlogged_replica_position().map(str::to_owned);
        update_resume_state(position, |state| state.replica_position = replica_position)
    }

    /// Returns the `continuity` of `position`, or a lost history if changes after it are missing from the log.
    pub fn account_for_gap(&self, continuity: Continuity, position: &Position) -> Result<Continuity> {
        let gap_reason = find_gap(&self.baseline.coverage, &self.baseline.server_identity, position)?;
        Ok(match (continuity, gap_reason) {
            (Continuity::Resumable(..) | Continuity::FailedOver(_), Some(reason)) => {
                Continuity::HistoryLost(reason.into())
            }
            (continuity, _) => continuity,
        })
    }

    /// Returns once the server's state differs from the baseline, or a table in `definitions` has lost its limitation.
    pub async fn wait_for_change(&self, definitions: Arc<TableDefinitions>) {
        let mut limited_tables = definitions.to_catalog();
        limited_tables.retain(|_, table| table.storage.limitation.is_some());
        let mut interval = MIN_CHECK_INTERVAL;
        loop {
            tokio::time::sleep(interval).await;
            let start_time = Instant::now();
            match self.source.metadata_timeout().await_response("the source", self.has_changed(&limited_tables)).await {
                Ok(true) => return,
                Ok(false) => {
                    interval = (INTERVAL_FACTOR * start_time.elapsed()).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
                }
                Err(error) if error.kind == ErrorKind::PermissionDenied => return,
                // The stream has its own timeout, and must not be interrupted because a new connection fails.
                Err(error) => tracing::debug!("cannot check the source's settings, will retry: {error}"),
            }
        }
    }

    async fn has_changed(&self, limited_tables: &Catalog) -> Result<bool> {
        // A session keeps the roles and global privileges that it had at login, so each check needs a new one.
        let mut session = self.source.connect().await?;
        if !fetch_state(&mut session, &self.patterns).await?.is_equivalent(&self.baseline) {
            return Ok(true);
        }
        if limited_tables.is_empty() {
            return Ok(false);
        }
        let patterns: Vec<_> = limited_tables.keys().cloned().map(TablePattern).collect();
        let catalog = catalog::load_tables(&mut session.conn, &patterns).await?;
        Ok(catalog.values().any(|table| table.storage.limitation.is_none()))
    }
}

impl MySql {
    /// Fails if the log omits changes to the tables in `catalog`, or has omitted any since `position`.
    pub(super) async fn check_log_coverage(&self, position: &Position, catalog: &Catalog) -> Result<()> {
        let mut session = self.connect().await?;
        let coverage = self.request_timeout().await_response("the source", LogCoverage::fetch(&mut session)).await?;
        if let Some(error) = coverage.find_errors(catalog).into_iter().next() {
            return Err(error);
        }
        match find_gap(&coverage, &session.server_identity, position)? {
            Some(reason) => Err(Error::transient(format!("{reason}, so the outputs must be reloaded"))),
            None => Ok(()),
        }
    }
}

async fn fetch_state(session: &mut Session, patterns: &[TablePattern]) -> Result<ServerState> {
    let coverage = LogCoverage::fetch(session).await?;
    let grants = catalog::fetch_grants(&mut session.conn).await?;
    let catalog = if coverage.has_filter() {
        catalog::load_with_parents(&mut session.conn, patterns).await?
    } else {
        Catalog::new()
    };
    Ok(ServerState { server_identity: session.server_identity.clone(), coverage, grants, catalog })
}

fn find_gap(coverage: &LogCoverage, server_identity: &str, position: &Position) -> Result<Option<&'static str>> {
    let state = BinlogResumeState::from_position(position)?;
    let has_replicated = *position.history_id == *server_identity
        && state.replica_position.as_ref().is_some_and(|recorded| coverage.has_replicated_since(recorded));
    Ok(if has_replicated {
        Some("the source has acted as a replica without logging the replicated changes")
    } else if state.is_log_incomplete {
        Some("the source's settings have kept changes out of its binary log")
    } else {
        None
    })
}

fn update_resume_state(position: &Position, update: impl FnOnce(&mut BinlogResumeState)) -> Result<Position> {
    let mut state = BinlogResumeState::from_position(position)?.into_owned();
    update(&mut state);
    Ok(Position { resume_state: ResumeState::new(state), ..position.clone() })
}
