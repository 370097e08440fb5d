//! Locates a stored position in a server's binary log, or determines that the log does not contain it.
//!
//! File names, offsets and GTIDs are all reused after a reset, so none of them identifies a history. A position is
//! resumed only if the file's creation time and the checksum of the last event equal the recorded values.

use mysql_async::{Row, prelude::Queryable};

use super::{
    dump::{BinlogDump, FIRST_EVENT_OFFSET, Frame, is_log_unreadable},
    event::Event,
    gtid::GtidSet,
    resume_state::BinlogResumeState,
};
use crate::{
    error::{Error, Result},
    model::{Offset, Position, ResumeState, TableName},
    source::mysql::server::{MySql, Session, get_column, parse_file_number, parse_server_id, require_row},
};

/// The result of looking up a position on the server at the source's address.
pub enum Continuity {
    /// The server's log contains the position, and the dump continues from it.
    Resumable(Box<BinlogDump>, Position),
    /// The server is a different one. From the given position on, its log has every transaction that is still needed.
    FailedOver(Position),
    /// The server has the replicated data, but not the changes since the position. The string is the reason.
    HistoryLost(String),
    /// There is no evidence that this server is the origin of the replicated data.
    DifferentSource(Error),
}

impl MySql {
    /// Looks up `position` in the server's log. `tables` are the tables in the position's checkpoint.
    pub async fn check_continuity(&self, position: &Position, tables: &[TableName]) -> Result<Continuity> {
        self.locate_position(position, tables, false).await
    }

    /// Like `check_continuity`. If `follow` is true, the returned dump waits for new events at the end of the log.
    pub(super) async fn locate_position(
        &self,
        position: &Position,
        tables: &[TableName],
        follow: bool,
    ) -> Result<Continuity> {
        let state = BinlogResumeState::from_position(position)?;
        let mut session = self.connect().await?;
        let files = self.request_timeout().await_response("the source", session.list_log_files()).await?;
        let server = session.server_identity.clone();
        let is_same_server = server == position.history_id;
        let contains_offset =
            files.iter().any(|(name, size)| **name == *position.log_name && *size >= position.offset.minor);
        // A restored copy of the server has a different identity but the same log.
        if contains_offset && (is_same_server || state.last_event.is_some()) {
            if let Some(dump) = self.resume_dump(session, position, follow).await? {
                return Ok(Continuity::Resumable(Box::new(dump), Position { history_id: server, ..position.clone() }));
            }
            session = self.connect().await?;
            if session.server_identity != server {
                return Err(Error::transient(format!(
                    "consecutive connections to the source reached different servers: {server} and {}",
                    session.server_identity
                )));
            }
        }

        let source_error = self.build_different_source_error(&server, &position.history_id);
        let classification = async {
            let is_purged = files.first().is_some_and(|(name, _)| parse_file_number(name) > position.offset.major);
            // MariaDB's GTIDs are based on server_id, which is often left at 1, and a new server may reuse the old
            // address. A table that already existed at `position.commit_time` is evidence that the server is not unrelated.
            let is_ambiguous = session.is_mariadb
                && parse_server_id(&server) == parse_server_id(&position.history_id)
                && !(is_same_server && is_purged);
            if is_ambiguous && !has_table_older_than(&mut session, tables, position).await? {
                return Ok(Continuity::DifferentSource(source_error));
            }
            if !is_same_server {
                return Ok(locate_by_gtid(&mut session, position, &files)
                    .await?
                    .unwrap_or(Continuity::DifferentSource(source_error)));
            }
            if is_purged {
                return Ok(Continuity::HistoryLost(format!("the source has purged {}", position.log_name)));
            }
            Ok(Continuity::HistoryLost(format!("the source's binary log was reset, and no longer contains {position}")))
        };
        self.request_timeout().await_response("the source", classification).await
    }

    async fn resume_dump(&self, session: Session, position: &Position, follow: bool) -> Result<Option<BinlogDump>> {
        let state = BinlogResumeState::from_position(position)?;
        let start = state.last_event.map_or(position.offset.minor, |event| event.start);
        let mut dump = BinlogDump::open(self, session, &position.log_name, start, follow).await?;
        let matches = async {
            // After a failover, the file's creation time is not recorded yet.
            if state.file_created == 0 {
                return Ok(true);
            }
            if dump.next().await?.timestamp() != state.file_created {
                return Ok(false);
            }
            let Some(fingerprint) = state.last_event else { return Ok(true) };
            let mut frame = dump.next().await?;
            while frame.fingerprint == fingerprint && dump.is_inside_payload() {
                frame = dump.next().await?;
            }
            Ok::<_, Error>(frame.fingerprint == fingerprint && frame.end == position.offset)
        };
        match matches.await {
            Ok(matches) => Ok(matches.then_some(dump)),
            // In a different history, the offset is unlikely to be an event boundary.
            Err(error) if is_log_unreadable(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns the position at the end of the binary log.
    pub async fn fetch_latest_position(&self) -> Result<Position> {
        match self.fetch_end_position(true).await {
            Err(error) if is_log_unreadable(&error) => self.fetch_end_position(false).await,
            result => result,
        }
    }

    /// Without `reads_events`, a damaged active file is accepted, but the position has no GTIDs for a failover.
    async fn fetch_end_position(&self, reads_events: bool) -> Result<Position> {
        /// A file of this size is too old for a reset to reproduce its creation time.
        const LARGE_FILE_BYTES: u64 = 4 << 20;
        let mut session = self.connect().await?;
        let fetch_log_state = async {
            let (file, end) = session.fetch_active_log_file().await?;
            let has_gtids =
                session.is_mariadb || require_row(session.conn.query_first("SELECT @@gtid_mode = 'ON'").await?)?;
            let gtids = if has_gtids && reads_events {
                Some(fetch_previous_gtids(&mut session, &file).await?.union(&fetch_purged_gtids(&mut session).await?))
            } else {
                None
            };
            Ok((file, end, gtids))
        };
        let (file, end, mut gtids) = self.request_timeout().await_response("the source", fetch_log_state).await?;
        let history_id = session.server_identity.clone();

        // The server's GTID set lags behind its log, so the set at an offset must be computed from the log.
        let scans_whole_file = gtids.is_some() || reads_events && end.minor < LARGE_FILE_BYTES;
        let start_offset = if scans_whole_file { FIRST_EVENT_OFFSET } else { end.minor };
        let mut dump = BinlogDump::open(self, session, &file, start_offset, false).await?;
        let mut frame = dump.next().await?;
        let mut state = BinlogResumeState { file_created: frame.timestamp(), ..BinlogResumeState::default() };
        while frame.end < end {
            frame = dump.next().await?;
            state.last_event = Some(frame.fingerprint);
            if let Some(gtids) = &mut gtids {
                record_gtid(gtids, &frame);
            }
        }
        if frame.end != end {
            return Err(Error::transient("the source's binary log changed while its end position was being read"));
        }
        state.gtids = gtids.unwrap_or_default().to_string();
        Ok(Position {
            history_id,
            log_name: file.into(),
            offset: end,
            sequence: 0,
            resume_state: ResumeState::new(state),
            commit_time: jiff::Timestamp::now().as_second() as u32,
        })
    }
}

fn record_gtid(gtids: &mut GtidSet, frame: &Frame) {
    if let Event::Gtid { gtid: Some(gtid), .. } = frame.parse() {
        gtids.add(&gtid);
    }
}

pub fn parse_gtids(text: &str) -> Result<GtidSet> {
    GtidSet::parse(text).ok_or_else(|| Error::fatal(format!("cannot parse the GTID set `{text}`")))
}

async fn fetch_previous_gtids(session: &mut Session, file: &str) -> Result<GtidSet> {
    let query = format!("SHOW BINLOG EVENTS IN {} LIMIT 3", mysql_async::Value::from(file).as_sql(false));
    for event in session.conn.query::<Row, _>(query).await? {
        if matches!(get_column::<String>(&event, 2)?.as_str(), "Previous_gtids" | "Gtid_list") {
            return parse_gtids(&get_column::<String>(&event, 5)?);
        }
    }
    Ok(GtidSet::default())
}

/// Returns the GTIDs that the server has applied but that are not in its log. The list at the start of a log file
/// omits the GTIDs of a restored backup.
async fn fetch_purged_gtids(session: &mut Session) -> Result<GtidSet> {
    if session.is_mariadb {
        return Ok(GtidSet::default());
    }
    parse_gtids(&require_row::<String>(session.conn.query_first("SELECT @@global.gtid_purged").await?)?)
}

/// Translates `position` to this server by GTID. Returns `None` unless the server has every GTID in `position`.
async fn locate_by_gtid(
    session: &mut Session,
    position: &Position,
    files: &[(String, u64)],
) -> Result<Option<Continuity>> {
    let state = BinlogResumeState::from_position(position)?;
    let applied_gtids = parse_gtids(&state.gtids)?;
    let sql = if session.is_mariadb { "SELECT @@gtid_binlog_state" } else { "SELECT @@global.gtid_executed" };
    let server_gtids = parse_gtids(&require_row::<String>(session.conn.query_first(sql).await?)?)?;
    if state.gtids.is_empty() || !applied_gtids.is_subset(&server_gtids) {
        return Ok(None);
    }
    // Part of a split transaction has been applied to the target, and this server may never receive it.
    if !parse_gtids(&state.split_gtid)?.is_subset(&server_gtids) {
        return Ok(Some(Continuity::HistoryLost("the source failed over in the middle of a large transaction".into())));
    }
    let (_, end) = session.fetch_active_log_file().await?;
    let build_history_lost =
        || Continuity::HistoryLost("the source failed over to a server that has purged unreplicated changes".into());
    if !fetch_purged_gtids(session).await?.is_subset(&applied_gtids) {
        return Ok(Some(build_history_lost()));
    }
    for (file, _) in files.iter().rev() {
        if fetch_previous_gtids(session, file).await?.is_subset(&applied_gtids) {
            let new_state = BinlogResumeState {
                gtids: state.gtids.clone(),
                repeats_until: Some(end),
                prepared_transactions: state.prepared_transactions.keys().map(|xid| (xid.clone(), None)).collect(),
                ..BinlogResumeState::default()
            };
            return Ok(Some(Continuity::FailedOver(Position {
                history_id: session.server_identity.clone(),
                log_name: file.as_str().into(),
                offset: Offset { major: parse_file_number(file), minor: FIRST_EVENT_OFFSET },
                sequence: 0,
                resume_state: ResumeState::new(new_state),
                commit_time: position.commit_time,
            })));
        }
    }
    Ok(Some(build_history_lost()))
}

async fn has_table_older_than(session: &mut Session, tables: &[TableName], position: &Position) -> Result<bool> {
    const OLDER_TABLE_SQL: &str = "SELECT COUNT(*) FROM information_schema.tables \
                         WHERE table_schema = ? AND table_name = ? AND UNIX_TIMESTAMP(create_time) <= ?";
    for name in tables {
        if require_row(
            session.conn.exec_first(OLDER_TABLE_SQL, (&name.database, &name.table, position.commit_time)).await?,
        )? {
            return Ok(true);
        }
    }
    Ok(tables.is_empty())
}
