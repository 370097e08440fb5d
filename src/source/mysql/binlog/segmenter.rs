//! Groups the events of one connection into segments that end at resumable positions.
//!
//! A transaction's changes are buffered until its commit, unless it is too large. An XA transaction is logged when it
//! is prepared but takes effect when it is committed, so its events are buffered or reread, and interpreted then.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use super::{
    change_stream::BinlogChangeStream,
    dump::{BinlogDump, Frame},
    event::Event,
    gtid::{Gtid, GtidSet},
    history::parse_gtids,
    resume_state::{BinlogResumeState, EventFingerprint},
    transaction::{EventInterpreter, Transaction},
};
use crate::{
    error::Result,
    model::{Change, Offset, Position, ResumeState, TableDefinitions},
    source::mysql::{ddl::Statement, server::parse_file_number},
};

/// A transaction that reaches `SPLIT_ROWS` or `SPLIT_BYTES` is delivered in parts.
const SPLIT_ROWS: usize = 10_000;
const SPLIT_BYTES: usize = 4 << 20;
/// While more events are available, commits are batched into a segment of up to `SEGMENT_ROWS` or `SEGMENT_BYTES`.
const SEGMENT_ROWS: usize = 500;
const SEGMENT_BYTES: usize = 256 << 10;
/// The maximum number of commits per segment, so that commits on unmapped tables still advance the position.
const SEGMENT_COMMITS: usize = 2_000;

/// The buffered events of an XA transaction. `frames` is `None` if they must be reread from the log.
#[derive(Default)]
struct XaTransaction {
    xid: String,
    frames: Option<Vec<(Event, Frame)>>,
    byte_count: usize,
}

pub struct Segmenter<'a> {
    change_stream: &'a mut BinlogChangeStream,
    interpreter: EventInterpreter,
    /// The position of the last commit. Its resume state is replaced on delivery, from the next two fields.
    position: Position,
    /// Its `gtids` field is empty, because `self.gtids` is formatted only on delivery.
    resume_state: BinlogResumeState,
    gtids: GtidSet,
    definitions: Arc<TableDefinitions>,
    /// The changes that are committed but not yet delivered.
    pending_changes: Vec<Change>,
    pending_row_count: usize,
    pending_byte_count: usize,
    pending_commit_count: usize,
    open_transaction: Option<Box<OpenTransaction>>,
    prepared_transactions: HashMap<String, XaTransaction>,
}

#[derive(Default)]
struct OpenTransaction {
    transaction: Transaction,
    gtid: Option<Gtid>,
    /// Whether `BEGIN` was read. Without it, the transaction consists of a single statement.
    has_begun: bool,
    /// Whether the transaction was already delivered from the previous server, before a failover.
    is_duplicate: bool,
    xa: Option<XaTransaction>,
}

impl<'a> Segmenter<'a> {
    pub fn new(change_stream: &'a mut BinlogChangeStream, interpreter: EventInterpreter) -> Result<Self> {
        let crate::source::ResumePoint { position, definitions } = &change_stream.resume_point;
        let mut resume_state = BinlogResumeState::from_position(position)?.into_owned();
        Ok(Self {
            gtids: parse_gtids(&std::mem::take(&mut resume_state.gtids))?,
            resume_state,
            position: position.clone(),
            definitions: definitions.clone(),
            change_stream,
            interpreter,
            pending_changes: Vec::new(),
            pending_row_count: 0,
            pending_byte_count: 0,
            pending_commit_count: 0,
            open_transaction: None,
            prepared_transactions: HashMap::new(),
        })
    }

    pub async fn consume_dump(&mut self, dump: &mut BinlogDump) -> Result<!> {
        loop {
            let frame = match dump.try_next().transpose() {
                Some(frame) => frame,
                None => {
                    self.flush().await?;
                    dump.next().await
                }
            };
            let result = match frame {
                Ok(frame) => self.handle_frame(frame).await,
                Err(error) => Err(error),
            };
            let is_full = self.pending_row_count >= SEGMENT_ROWS
                || self.pending_byte_count >= SEGMENT_BYTES
                || self.pending_commit_count >= SEGMENT_COMMITS;
            if is_full || result.is_err() {
                self.flush().await?;
            }
            result?;
        }
    }

    async fn flush(&mut self) -> Result<()> {
        if self.pending_commit_count == 0 {
            return Ok(());
        }
        self.pending_row_count = 0;
        self.pending_byte_count = 0;
        self.pending_commit_count = 0;
        let resume_state = BinlogResumeState { gtids: self.gtids.to_string(), ..self.resume_state.clone() };
        let end = Position { resume_state: ResumeState::new(resume_state), ..self.position.clone() };
        self.change_stream.send_segment(std::mem::take(&mut self.pending_changes), end, self.definitions.clone()).await
    }

    async fn handle_frame(&mut self, frame: Frame) -> Result<()> {
        let event = frame.parse();
        let boundary = EventBoundary::from_frame(&frame);
        match event {
            Event::NewFile => {
                self.abandon_open_transaction();
                self.position.log_name = frame.file.clone();
                self.resume_state.file_created = frame.timestamp();
                self.advance_position(boundary);
                self.resume_state.last_event = None;
                return Ok(());
            }
            Event::Gtid { gtid, implies_begin, is_xa: xa } => {
                // Without a BEGIN, the previous GTID belongs to an event that was ignored.
                self.open_transaction.take_if(|transaction| !transaction.has_begun);
                self.abandon_open_transaction();
                let may_be_duplicate =
                    self.resume_state.repeats_until.is_some_and(|end_offset| frame.end <= end_offset);
                let is_duplicate = may_be_duplicate && gtid.as_ref().is_some_and(|gtid| self.gtids.contains(gtid));
                let mut open_transaction = OpenTransaction {
                    gtid,
                    has_begun: implies_begin,
                    is_duplicate,
                    xa: xa.then(XaTransaction::new),
                    ..OpenTransaction::default()
                };
                open_transaction.transaction.delivered_event_count = self.position.sequence;
                self.open_transaction = Some(Box::new(open_transaction));
                return Ok(());
            }
            Event::Ignored if self.open_transaction.is_none() => {
                self.advance_position(boundary);
                return Ok(());
            }
            _ => {}
        }

        let mut open_transaction = self.open_transaction.take().unwrap_or_default();
        let ends_transaction = match &event {
            Event::Statement(Statement::Begin | Statement::XaStart) => {
                open_transaction.has_begun = true;
                if open_transaction.xa.is_none() && event == Event::Statement(Statement::XaStart) {
                    open_transaction.xa = Some(XaTransaction::new());
                }
                false
            }
            Event::Commit | Event::XaPrepare { .. } | Event::Statement(Statement::Commit | Statement::Rollback) => true,
            Event::Statement(Statement::XaCommit(_) | Statement::XaRollback(_)) => true,
            Event::Statement(_) | Event::EncodedStatement(_) | Event::Incident | Event::Unreadable(_) => {
                !open_transaction.has_begun
            }
            _ => false,
        };
        match (event, &mut open_transaction.xa) {
            (Event::Statement(Statement::XaEnd(xid)), Some(xa)) => xa.xid = xid,
            (Event::XaPrepare { one_phase }, xa) => {
                let prepared = xa.take().unwrap_or_default();
                if !one_phase {
                    self.prepare_xa_transaction(prepared, open_transaction.is_duplicate);
                } else if !open_transaction.is_duplicate {
                    self.replay_xa_transaction(prepared.frames, Some(self.position.offset), &mut open_transaction)
                        .await?;
                }
            }
            _ if open_transaction.is_duplicate => {}
            (Event::Statement(Statement::XaCommit(xid)), _) => {
                let frames = self.prepared_transactions.remove(&xid).and_then(|prepared| prepared.frames);
                self.replay_xa_transaction(
                    frames,
                    self.resume_state.prepared_transactions.get(&xid).copied().flatten(),
                    &mut open_transaction,
                )
                .await?;
                self.resume_state.prepared_transactions.remove(&xid);
            }
            (Event::Statement(Statement::XaRollback(xid)), _) => {
                self.prepared_transactions.remove(&xid);
                self.resume_state.prepared_transactions.remove(&xid);
            }
            (event, Some(xa)) => xa.buffer_event(event, frame),
            (event, None) => self.interpret_event(event, frame, &mut open_transaction).await?,
        }
        if ends_transaction {
            self.commit_transaction(&mut open_transaction, boundary);
        } else {
            self.open_transaction = Some(open_transaction);
        }
        Ok(())
    }

    async fn interpret_event(
        &mut self,
        event: Event,
        frame: Frame,
        open_transaction: &mut OpenTransaction,
    ) -> Result<()> {
        let transaction = &mut open_transaction.transaction;
        // The split happens before a rows event, never after the last one, so the final part always has changes.
        if matches!(event, Event::Rows(_))
            && (transaction.row_count >= SPLIT_ROWS || transaction.byte_count >= SPLIT_BYTES)
        {
            self.pending_changes.append(&mut transaction.take_partial_changes());
            self.definitions = self.interpreter.schema.definitions.clone();
            self.position.sequence = transaction.event_count;
            let mut split_gtids = GtidSet::default();
            if let Some(gtid) = &open_transaction.gtid {
                split_gtids.add(gtid);
            }
            self.resume_state.split_gtid = split_gtids.to_string();
            self.pending_commit_count += 1;
            self.flush().await?;
        }
        self.interpreter.interpret_event(event, frame, transaction).await
    }

    fn prepare_xa_transaction(&mut self, mut prepared: XaTransaction, is_duplicate: bool) {
        if is_duplicate && !self.resume_state.prepared_transactions.contains_key(&prepared.xid) {
            return;
        }
        if self.prepared_transactions.values().map(|transaction| transaction.byte_count).sum::<usize>() > SPLIT_BYTES
            || is_duplicate
        {
            prepared.discard_frames();
        }
        self.resume_state.prepared_transactions.insert(prepared.xid.clone(), Some(self.position.offset));
        self.prepared_transactions.insert(prepared.xid.clone(), prepared);
    }

    /// Interprets a committed XA transaction from its buffered `frames`, or else from the log at offset `start`.
    async fn replay_xa_transaction(
        &mut self,
        frames: Option<Vec<(Event, Frame)>>,
        start: Option<Offset>,
        open_transaction: &mut OpenTransaction,
    ) -> Result<()> {
        if let Some(frames) = frames {
            for (event, frame) in frames {
                self.interpret_event(event, frame, open_transaction).await?;
            }
            return Ok(());
        }
        let source = self.change_stream.source.clone();
        let mut session = source.connect().await?;
        let files = source.request_timeout().await_response("the source", session.list_log_files()).await?;
        let is_start_file = |name: &str| start.is_some_and(|start| start.major == parse_file_number(name));
        let (Some(start), Some((file, _))) = (start, files.iter().find(|(name, _)| is_start_file(name))) else {
            tracing::warn!("a committed XA transaction was prepared before the available log; refreshing all tables");
            self.interpreter.mark_all_tables_stale(&mut open_transaction.transaction);
            return Ok(());
        };
        let mut dump = BinlogDump::open(&source, session, file, start.minor, false).await?;
        loop {
            let frame = dump.next().await?;
            match frame.parse() {
                Event::XaPrepare { .. } => return Ok(()),
                event => self.interpret_event(event, frame, open_transaction).await?,
            }
        }
    }

    fn commit_transaction(&mut self, open_transaction: &mut OpenTransaction, boundary: EventBoundary) {
        self.pending_row_count += open_transaction.transaction.row_count;
        self.pending_byte_count += open_transaction.transaction.byte_count;
        self.pending_changes.append(&mut open_transaction.transaction.changes);
        match &open_transaction.gtid {
            _ if open_transaction.is_duplicate => {}
            Some(gtid) => self.gtids.add(gtid),
            None => {
                // After a transaction without a GTID, the set no longer describes all delivered transactions.
                self.gtids = GtidSet::default();
                self.resume_state.anonymous_commits += 1;
                self.change_stream.commit_counter.fetch_max(self.resume_state.anonymous_commits, Ordering::Release);
            }
        }
        if !Arc::ptr_eq(&self.definitions, &self.interpreter.schema.definitions) {
            self.definitions = self.interpreter.schema.definitions.clone();
        }
        self.position.sequence = 0;
        self.resume_state.split_gtid.clear();
        self.interpreter.trim_table_map_cache();
        self.advance_position(boundary);
    }

    /// Closes an unterminated transaction, which a server crash or a truncated file can leave in the log. It may have
    /// been committed, and its missing events may have changed any table.
    fn abandon_open_transaction(&mut self) {
        if let Some(mut open_transaction) = self.open_transaction.take() {
            tracing::warn!(
                "the transaction after {} is incomplete in the binary log; refreshing all tables",
                self.position
            );
            open_transaction.transaction.mark_for_reread();
            self.interpreter.mark_all_tables_stale(&mut open_transaction.transaction);
            self.definitions = self.interpreter.schema.definitions.clone();
            self.pending_changes.append(&mut open_transaction.transaction.changes);
            self.position.sequence = 0;
            self.resume_state.split_gtid.clear();
        }
    }

    fn advance_position(&mut self, boundary: EventBoundary) {
        self.position.offset = boundary.end;
        self.position.commit_time = boundary.timestamp;
        self.resume_state.last_event = Some(boundary.fingerprint);
        self.resume_state.repeats_until.take_if(|end_offset| *end_offset <= boundary.end);
        self.pending_commit_count += 1;
    }
}

#[derive(Clone, Copy)]
struct EventBoundary {
    end: Offset,
    fingerprint: EventFingerprint,
    timestamp: u32,
}

impl EventBoundary {
    fn from_frame(frame: &Frame) -> Self {
        Self { end: frame.end, fingerprint: frame.fingerprint, timestamp: frame.timestamp() }
    }
}

impl XaTransaction {
    fn new() -> Self {
        Self { frames: Some(Vec::new()), ..Self::default() }
    }

    fn buffer_event(&mut self, event: Event, frame: Frame) {
        if let Some(frames) = &mut self.frames {
            self.byte_count += frame.as_ref().len();
            frames.push((event, frame));
        }
        if self.byte_count > SPLIT_BYTES {
            self.discard_frames();
        }
    }

    fn discard_frames(&mut self) {
        self.frames = None;
        self.byte_count = 0;
    }
}
