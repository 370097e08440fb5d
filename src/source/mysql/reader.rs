//! Reads snapshots that include at least every commit that the change stream has delivered.
//!
//! A commit is written to the binary log before it is visible to queries, so each read first waits at a fence:
//!
//! - With GTIDs, `gtid_executed` grows only once a commit is visible.
//! - MariaDB publishes the position of its last visible commit.
//! - Otherwise the server counts its `c` logged but unfinished transactions. They finish in log order, so they are
//!   the last `c` in the log. A position with at least `c` transactions after it is therefore visible. That
//!   count also includes idle sessions with `gtid_next = 'ANONYMOUS'`, so a fence that it does not clear counts the
//!   threads that are committing instead.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use mysql_async::{Conn, prelude::Queryable};

use super::{
    binlog::{BinlogResumeState, Continuity},
    charset::Charsets,
    server::{MySql, Session, parse_file_number, require_row},
    sort_buffer,
};
use crate::{
    error::{Error, ErrorKind, Result},
    model::{Chunk, Offset, PageQuery, Position, Selection, TableName, Watermark},
    source::SnapshotReader,
    util::AdaptiveTimeout,
};

const INITIAL_FENCE_DELAY: Duration = Duration::from_millis(1);
const MAX_FENCE_DELAY: Duration = Duration::from_millis(50);
/// How long a fence relies on the server's count of anonymous transactions alone.
const THREAD_COUNT_DELAY: Duration = Duration::from_millis(5);
/// Without the performance schema, a logged commit that awaits no replica is taken as visible after this time. It is
/// twice the maximum of `binlog_group_commit_sync_delay`.
const MAX_LOCAL_COMMIT_TIME: Duration = Duration::from_secs(2);
/// The read timeout of interactive commands, which is long enough to be effectively disabled.
const INTERACTIVE_READ_TIMEOUT: Duration = Duration::from_secs(3600);

/// The number of transactions without a GTID that the stream has read, as in `BinlogResumeState::anonymous_commits`.
pub type CommitCounter = Arc<AtomicU64>;

/// A function that fetches the source's high watermark over a session.
pub type WatermarkQuery = for<'a> fn(&'a mut Session) -> BoxFuture<'a, Result<Watermark>>;

/// Reads pages over one connection, and reconnects after any error.
pub struct PageReader {
    source: MySql,
    session: Option<Session>,
    timeout: AdaptiveTimeout,
    charsets: Charsets,
    visible_position: Option<Position>,
    /// The selection of the last page, and the average size of its rows in bytes.
    last_page: Option<(Arc<Selection>, usize)>,
    /// The minimum latency of a watermark query so far.
    round_trip_time: Option<Duration>,
}

impl PageReader {
    pub fn new(source: MySql) -> Self {
        Self {
            timeout: source.request_timeout(),
            source,
            session: None,
            charsets: Charsets::default(),
            visible_position: None,
            last_page: None,
            round_trip_time: None,
        }
    }

    pub async fn read_page(
        &mut self,
        request: &PageQuery,
        limit: usize,
        watermark_query: WatermarkQuery,
    ) -> Result<(Chunk, Watermark)> {
        let mut session = self.take_session().await?;
        let page = async {
            load_charsets(&mut self.charsets, &mut session, &request.selection).await?;
            let previous_page =
                self.last_page.take().filter(|(selection, _)| Arc::ptr_eq(selection, &request.selection));
            let chunk = sort_buffer::read_page(
                &mut session.conn,
                &self.charsets,
                request,
                limit,
                previous_page.map(|(_, bytes)| bytes),
            )
            .await?;
            self.last_page = chunk
                .rows
                .size_in_bytes()
                .checked_div(chunk.rows.image_count())
                .map(|bytes| (request.selection.clone(), bytes));
            let start_time = Instant::now();
            let watermark = watermark_query(&mut session).await?;
            let latency = start_time.elapsed();
            self.round_trip_time = Some(self.round_trip_time.map_or(latency, |minimum| minimum.min(latency)));
            Ok((chunk, watermark))
        };
        let page = self.timeout.await_response("the source", page).await?;
        self.session = Some(session);
        Ok(page)
    }

    /// Fetches only the watermark. The connection is reused as long as it is connected to `expected_server`.
    pub async fn fetch_watermark(
        &mut self,
        expected_server: &str,
        watermark_query: WatermarkQuery,
    ) -> Result<Watermark> {
        self.session.take_if(|session| *session.server_identity != *expected_server);
        let mut session = self.take_session().await?;
        let watermark = self.timeout.await_response("the source", watermark_query(&mut session)).await?;
        self.session = Some(session);
        Ok(watermark)
    }

    pub fn disable_read_timeout(&mut self) {
        self.timeout = AdaptiveTimeout::new(INTERACTIVE_READ_TIMEOUT);
    }

    /// Moves the session out of `self`, or connects. An error or a cancellation during its use then drops it.
    async fn take_session(&mut self) -> Result<Session> {
        match self.session.take() {
            Some(session) => Ok(session),
            None => {
                self.visible_position = None;
                self.source.connect().await
            }
        }
    }
}

pub const BINLOG_WATERMARK_QUERY: WatermarkQuery = |session| Box::pin(session.fetch_high_watermark());

pub struct FencedReader {
    pub page_reader: PageReader,
    pub commit_counter: CommitCounter,
}

#[async_trait]
impl SnapshotReader for FencedReader {
    async fn wait_until_visible(&mut self, position: &Position) -> Result<()> {
        let mut session = self.page_reader.take_session().await?;
        if session.server_identity != position.history_id {
            return Err(Error::transient(format!(
                "the reader connected to server {}, but the change stream follows server {}",
                session.server_identity, position.history_id
            )));
        }
        let start_time = Instant::now();
        let mut delay = INITIAL_FENCE_DELAY;
        while self.page_reader.visible_position.as_ref() != Some(position) {
            let check = is_visible(&mut session, position, &self.commit_counter, start_time.elapsed());
            if self.page_reader.timeout.await_response("the source", check).await? {
                self.page_reader.visible_position = Some(position.clone());
            } else if start_time.elapsed() > self.page_reader.source.stall_timeout.max(2 * MAX_LOCAL_COMMIT_TIME) {
                return Err(Error::transient(format!("the commit at {position} is logged, but not yet visible"))
                    .with_help("check whether the source is waiting for a semi-synchronous replica"));
            } else {
                tokio::time::sleep(delay).await;
                delay = (delay * 2).min(MAX_FENCE_DELAY);
            }
        }
        self.page_reader.session = Some(session);
        Ok(())
    }

    async fn wait_until_visible_or_lost(&mut self, position: &Position) -> Result<()> {
        let Err(error) = self.wait_until_visible(position).await else { return Ok(()) };
        match self.page_reader.source.check_continuity(position, &[]).await? {
            Continuity::Resumable(_, resumed) if resumed.history_id == position.history_id => Err(error),
            _ => Ok(()),
        }
    }

    async fn read_page(&mut self, request: &PageQuery, limit: usize) -> Result<(Chunk, Watermark)> {
        self.page_reader.read_page(request, limit, BINLOG_WATERMARK_QUERY).await
    }

    fn round_trip_time(&self) -> Duration {
        self.page_reader.round_trip_time.unwrap_or_default()
    }

    fn disable_read_timeout(&mut self) {
        self.page_reader.disable_read_timeout();
    }
}

impl MySql {
    pub async fn fetch_high_watermark(&self) -> Result<Watermark> {
        let mut session = self.connect().await?;
        self.request_timeout().await_response("the source", session.fetch_high_watermark()).await
    }

    /// Estimates the total row count of `tables` from the server's statistics, for progress bars.
    pub async fn estimate_row_count(&self, tables: &[&TableName]) -> Result<u64> {
        const ROW_COUNT_SQL: &str =
            "SELECT table_rows FROM information_schema.tables WHERE table_schema = ? AND table_name = ?";
        let mut session = self.connect().await?;
        let mut total_rows = 0;
        for name in tables {
            let fetch_row_count = async {
                Ok(session.conn.exec_first::<Option<u64>, _, _>(ROW_COUNT_SQL, (&name.database, &name.table)).await?)
            };
            total_rows +=
                self.request_timeout().await_response("the source", fetch_row_count).await?.flatten().unwrap_or(0);
        }
        Ok(total_rows)
    }
}

async fn load_charsets(charsets: &mut Charsets, session: &mut Session, selection: &Selection) -> Result<()> {
    for selection in selection.flatten_joins() {
        charsets.load_for_table(&mut session.conn, &selection.table).await?;
    }
    Ok(())
}

/// Returns whether every commit up to `position` is visible. The fence has been waiting for `wait_time`.
async fn is_visible(
    session: &mut Session,
    position: &Position,
    commit_counter: &CommitCounter,
    wait_time: Duration,
) -> Result<bool> {
    let conn = &mut session.conn;
    let is_mid_transaction = position.sequence > 0;
    if session.is_mariadb {
        let status: Vec<(String, String)> = conn.query("SHOW STATUS LIKE 'binlog_snapshot_%'").await?;
        let get_status_value =
            |name: &str| require_row(status.iter().find(|(key, _)| key.ends_with(name)).map(|(_, value)| value));
        let visible_offset = Offset {
            major: parse_file_number(get_status_value("file")?),
            minor: get_status_value("position")?.parse().unwrap_or(0),
        };
        return Ok(if is_mid_transaction {
            visible_offset > position.offset
        } else {
            visible_offset >= position.offset
        });
    }
    let state = BinlogResumeState::from_position(position)?;
    if !state.gtids.is_empty() || !state.split_gtid.is_empty() {
        let sql = "SELECT GTID_SUBSET(?, @@global.gtid_executed) AND GTID_SUBSET(?, @@global.gtid_executed)";
        return require_row(conn.exec_first(sql, (&state.gtids, &state.split_gtid)).await?);
    }
    // The counter is read before the status query, so every counted commit was already logged when the query ran.
    let later_commit_count =
        commit_counter.load(Ordering::Acquire).saturating_sub(state.anonymous_commits + u64::from(is_mid_transaction));
    let (_, ongoing_count): (String, u64) =
        require_row(conn.query_first("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'").await?)?;
    let max_unfinished_count = if session.commits_in_order { later_commit_count } else { 0 };
    if ongoing_count <= max_unfinished_count {
        return Ok(true);
    }
    if wait_time < THREAD_COUNT_DELAY {
        return Ok(false);
    }
    match count_committing_threads(conn).await? {
        Some(committing_count) => Ok(committing_count <= max_unfinished_count),
        None => Ok(wait_time > MAX_LOCAL_COMMIT_TIME && !is_awaiting_replica(conn).await?),
    }
}

/// Returns an upper bound of the threads that are committing, or `None` if the performance schema is not available.
async fn count_committing_threads(conn: &mut Conn) -> Result<Option<u64>> {
    // MySQL 5.7 has no separate state for a commit. The sum is NULL if the performance schema is disabled.
    const THREAD_COUNT_SQL: &str = "SELECT SUM(IFNULL(processlist_command <> 'Sleep' AND (\
        processlist_state IN ('starting', 'init', 'query end') OR processlist_state LIKE '%commit%' \
        OR processlist_state LIKE '%semi-sync ACK%'), 0)) FROM performance_schema.threads";
    match conn.query_first::<Option<u64>, _>(THREAD_COUNT_SQL).await.map_err(Error::from) {
        Err(error) if error.kind == ErrorKind::PermissionDenied => Ok(None),
        result => Ok(result?.flatten()),
    }
}

/// Returns whether a commit is waiting for the acknowledgement of a semi-synchronous replica.
async fn is_awaiting_replica(conn: &mut Conn) -> Result<bool> {
    let status: Vec<(String, u64)> = conn.query("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_%_wait_sessions'").await?;
    Ok(status.iter().any(|(_, session_count)| *session_count > 0))
}
