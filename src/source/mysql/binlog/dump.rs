//! Reads the events of one binlog dump connection, verifies their checksums, and computes their 64-bit offsets.

use std::{
    future::poll_fn,
    io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::StreamExt;
use mysql_async::{
    BinlogStream, BinlogStreamRequest, IoError,
    binlog::{
        BinlogChecksumAlg,
        events::{self, GtidEvent, TransactionPayloadEvent},
    },
    prelude::Queryable,
};

use super::{
    event::{self, Event, ParseError},
    gtid::Gtid,
    resume_state::EventFingerprint,
};
use crate::{
    error::{Error, ErrorKind, Result},
    model::{EventMetadata, Offset},
    source::mysql::{
        error_code, event_types,
        server::{MySql, Session, parse_file_number},
    },
    util::AdaptiveTimeout,
};

const BAD_CHECKSUM: &str = "an event in the binary log has a bad checksum";
/// The offset of the first event in a binary log file, which follows the magic number.
pub const FIRST_EVENT_OFFSET: u64 = 4;

/// An unparsed event, with its position in the binary log.
pub struct Frame {
    /// The event without its header and checksum. The driver's event struct is much larger, so it is not retained.
    body: Box<[u8]>,
    event_type: u8,
    timestamp: u32,
    server_id: u32,
    is_mariadb: bool,
    /// Whether the server has marked the event as one that a replica may skip if it does not know the type.
    is_ignorable: bool,
    /// The GTID of a tagged GTID event, which only the driver can parse.
    tagged_gtid: Option<Box<Gtid>>,
    pub file: Arc<str>,
    /// For an event inside a compressed transaction, `end` and `fingerprint` are those of the whole transaction.
    pub end: Offset,
    pub fingerprint: EventFingerprint,
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl Frame {
    pub fn event_type(&self) -> u8 {
        self.event_type
    }

    pub fn timestamp(&self) -> u32 {
        self.timestamp
    }

    pub fn into_body(self) -> Box<[u8]> {
        self.body
    }

    pub fn parse(&self) -> Event {
        if self.event_type == event_types::TAGGED_GTID {
            return match self.tagged_gtid.as_deref() {
                Some(gtid) => Event::Gtid { gtid: Some(gtid.clone()), implies_begin: false, is_xa: false },
                None => Event::Unreadable(ParseError::Malformed),
            };
        }
        match event::parse_event(self.event_type, self.server_id, self.is_mariadb, &self.body) {
            Ok(event) => event,
            Err(ParseError::UnknownType) if self.is_ignorable => Event::Ignored,
            Err(reason) => Event::Unreadable(reason),
        }
    }

    pub fn metadata(&self) -> EventMetadata {
        EventMetadata { file: self.file.clone(), start_offset: self.fingerprint.start, timestamp: self.timestamp() }
    }
}

pub struct BinlogDump {
    stream: BinlogStream,
    timeout: AdaptiveTimeout,
    file: Arc<str>,
    offset: Offset,
    /// Events that end at or before this offset are skipped.
    skip_to: Offset,
    /// Whether a format description event has arrived. Rotate events before it are ignored: the server starts a dump
    /// with one that names the requested file, in a format that varies.
    has_seen_format_event: bool,
    /// Whether the last file that was opened has not ended with its rotate event yet.
    is_file_open: bool,
    /// The fingerprint of the compressed transaction that is being read, and its remaining uncompressed bytes.
    payload: Option<(EventFingerprint, u64)>,
    is_mariadb: bool,
    /// Whether a heartbeat has arrived, which the server sends only when it has no more events.
    has_reached_end: bool,
}

impl BinlogDump {
    /// Starts a dump of `file` at `start_offset`. The first frame is always the file's `NewFile` event. If `follow` is
    /// false, reading past the end of the log is an error.
    pub async fn open(source: &MySql, session: Session, file: &str, start_offset: u64, follow: bool) -> Result<Self> {
        let is_mariadb = session.is_mariadb;
        let mut conn = session.conn;
        let skip_to = Offset { major: parse_file_number(file), minor: start_offset };
        // The request has a 32-bit offset field. For a larger offset, the file is read from its start up to `skip_to`.
        let start_offset = if start_offset > u32::MAX.into() { FIRST_EVENT_OFFSET } else { start_offset };
        let heartbeat_nanos = (source.stall_timeout / 4).min(Duration::from_secs(1)).as_nanos();
        let mut timeout = source.request_timeout();
        let stream = async {
            conn.query_drop(format!(
                "SET @master_heartbeat_period = {heartbeat_nanos}, @source_heartbeat_period = {heartbeat_nanos}, \
                 @source_binlog_checksum = 'ALL', @mariadb_slave_capability = 4"
            ))
            .await?;
            // The server id is random, because the server terminates any other dump with the same id.
            let request = BinlogStreamRequest::new(fastrand::u32(1 << 31..)).with_filename(file.as_bytes());
            let request = if follow { request } else { request.with_non_blocking() };
            Ok(conn.get_binlog_stream(request.with_pos(start_offset)).await?)
        };
        let stream = timeout.await_response("the source", stream).await?;
        let offset = Offset { minor: start_offset, ..skip_to };
        Ok(Self {
            stream,
            timeout,
            file: file.into(),
            offset,
            skip_to,
            has_seen_format_event: false,
            is_file_open: false,
            payload: None,
            is_mariadb,
            has_reached_end: false,
        })
    }

    /// Lets the caller carry an increased timeout over from an earlier dump, because a large event can arrive slowly.
    pub fn timeout(&mut self) -> &mut AdaptiveTimeout {
        &mut self.timeout
    }

    /// Returns the end offset of the last event that was read.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    pub fn has_reached_end(&self) -> bool {
        self.has_reached_end
    }

    pub fn is_inside_payload(&self) -> bool {
        self.payload.is_some()
    }

    /// Returns the next frame if it has already arrived, without waiting.
    pub fn try_next(&mut self) -> Result<Option<Frame>> {
        while let Poll::Ready(received) = self.poll_event(&mut Context::from_waker(Waker::noop())) {
            if !matches!(received, Ok(None)) {
                return received;
            }
        }
        Ok(None)
    }

    pub async fn next(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.try_next()? {
                return Ok(frame);
            }
            let mut timeout = self.timeout;
            let received =
                timeout.await_response("the source's binary log", poll_fn(|context| self.poll_event(context))).await;
            self.timeout = timeout;
            if let Some(frame) = received? {
                return Ok(frame);
            }
        }
    }

    /// Polls for one event. Yields `Ok(None)` if the event does not produce a frame.
    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Frame>>> {
        // The driver panics on an event that is shorter than the size in its header.
        Poll::Ready(match catch_unwind(AssertUnwindSafe(|| self.stream.poll_next_unpin(context))) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(Poll::Ready(Some(Ok(ref raw)))) => self.process_event(raw),
            Ok(Poll::Ready(Some(Err(error)))) => Err(classify_dump_error(error)),
            Ok(Poll::Ready(None)) => Err(Error::transient("the source closed the binary log stream")),
            Err(_) => Err(Error::transient(format!("{BAD_CHECKSUM} or length")).with_kind(ErrorKind::ChecksumMismatch)),
        })
    }

    /// Verifies `raw` and advances the offset. Returns `None` for control events and for skipped events.
    fn process_event(&mut self, raw: &events::Event) -> Result<Option<Frame>> {
        const ARTIFICIAL: u16 = 0x20;
        let header = raw.header();
        let event_type = header.event_type_raw();
        let size = u64::from(header.event_size());
        if let Some((fingerprint, remaining_bytes)) = self.payload {
            // The driver silently drops a transaction that it cannot decompress.
            if size > remaining_bytes || header.log_pos() != 0 {
                let location = format!("{}:{}", self.file, fingerprint.start);
                return Err(build_unreadable_error(format!(
                    "the compressed transaction at {location} cannot be decompressed"
                )));
            }
            let remaining_bytes = remaining_bytes - size;
            self.payload = (remaining_bytes > 0).then_some((fingerprint, remaining_bytes));
            return Ok(self.build_frame(raw, fingerprint));
        }

        let checksum = raw.calc_checksum(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
        let has_checksum = raw.footer().get_checksum_alg() == Ok(Some(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32));
        if has_checksum && raw.checksum() != Some(checksum.to_le_bytes()) {
            let message = format!("{BAD_CHECKSUM}, after {}:{}", self.file, self.offset.minor);
            return Err(Error::transient(message).with_kind(ErrorKind::ChecksumMismatch));
        }
        if event_type == event_types::ROTATE && self.has_seen_format_event {
            self.file = String::from_utf8_lossy(raw.data().get(8..).unwrap_or_default()).into();
            self.offset = Offset { major: parse_file_number(&self.file), minor: FIRST_EVENT_OFFSET };
        }
        let is_format = event_type == event_types::FORMAT_DESCRIPTION;
        let is_artificial = header.flags_raw() & ARTIFICIAL != 0;
        if is_format {
            // A file lacks its rotate event only if the server stopped while it was the active one.
            if self.is_file_open && !is_server_start(raw.data()) {
                return Err(build_unreadable_error(format!("the binary log file before {} is truncated", self.file)));
            }
            self.is_file_open = true;
        } else if event_type == event_types::ROTATE && !is_artificial {
            self.is_file_open = false;
        }
        let is_heartbeat = matches!(event_type, event_types::HEARTBEAT | event_types::HEARTBEAT_V2);
        self.has_reached_end |= is_heartbeat;
        if event_type == event_types::ROTATE || is_heartbeat || is_artificial && !is_format {
            return Ok(None);
        }
        self.has_seen_format_event |= is_format;
        // A dump that starts in the middle of a file receives that file's format description event out of order.
        if !is_format || self.offset.minor == FIRST_EVENT_OFFSET {
            self.offset.minor = compute_end_offset(self.offset.minor, size, header.log_pos());
        }
        let fingerprint = EventFingerprint { start: self.offset.minor.saturating_sub(size), checksum };
        if event_type == event_types::TRANSACTION_PAYLOAD {
            let payload: TransactionPayloadEvent<'_> =
                raw.read_event().map_err(|_| build_unreadable_error("a compressed transaction is malformed"))?;
            self.payload = Some((fingerprint, payload.uncompressed_size()));
            return Ok(None);
        }
        Ok(self.build_frame(raw, fingerprint))
    }

    fn build_frame(&self, raw: &events::Event, fingerprint: EventFingerprint) -> Option<Frame> {
        const IGNORABLE: u16 = 0x80;
        let header = raw.header();
        let event_type = header.event_type_raw();
        if self.offset <= self.skip_to && event_type != event_types::FORMAT_DESCRIPTION {
            return None;
        }
        let parse_tagged_gtid = || {
            let event: GtidEvent = raw.read_event().ok()?;
            Some(Box::new(Gtid::new_mysql(event.sid(), event.tag().map(|tag| tag.as_str()), event.gno())))
        };
        Some(Frame {
            body: raw.data().into(),
            event_type,
            timestamp: header.timestamp(),
            server_id: header.server_id(),
            is_mariadb: self.is_mariadb,
            is_ignorable: header.flags_raw() & IGNORABLE != 0,
            tagged_gtid: if event_type == event_types::TAGGED_GTID { parse_tagged_gtid() } else { None },
            file: self.file.clone(),
            end: self.offset.max(self.skip_to),
            fingerprint,
        })
    }
}

/// Returns whether `error` may mean that the log is damaged. It can also result from damage in transit.
pub fn is_log_unreadable(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::LogUnreadable | ErrorKind::ChecksumMismatch)
}

/// Returns whether the format description event with this `body` is the first one since the server started.
fn is_server_start(body: &[u8]) -> bool {
    const START_TIME_RANGE: Range<usize> = 52..56;
    body.get(START_TIME_RANGE).is_some_and(|start_time| start_time != [0; 4])
}

fn build_unreadable_error(message: impl Into<String>) -> Error {
    Error::transient(message).with_kind(ErrorKind::LogUnreadable)
}

/// Converts an error from a dump, in which a file error of the server or a parse error of the driver concerns the log.
fn classify_dump_error(error: mysql_async::Error) -> Error {
    let is_unreadable = match &error {
        mysql_async::Error::Server(server_error) => {
            matches!(server_error.code, error_code::FILE_NOT_FOUND | error_code::UNKNOWN_TARGET_BINLOG)
        }
        mysql_async::Error::Io(IoError::Io(io_error)) => {
            matches!(io_error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
                && !is_transport_error(io_error)
        }
        _ => false,
    };
    let error = Error::from(error);
    if is_unreadable { error.with_kind(ErrorKind::LogUnreadable) } else { error }
}

/// Returns whether `error` is from the socket or the TLS layer, which use the same error kinds as the event parser.
fn is_transport_error(error: &io::Error) -> bool {
    /// The prefixes of the EOF messages of `mysql_async` and `rustls`. Neither has an error type for it.
    const EOF_MESSAGE_PREFIXES: [&str; 2] = ["connection closed", "peer closed connection"];
    let message = error.to_string();
    EOF_MESSAGE_PREFIXES.iter().any(|prefix| message.starts_with(prefix))
        || error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
}

/// Returns the 64-bit end offset of an event. Its header stores only the `low_bits`, which MariaDB may set to zero.
fn compute_end_offset(previous_end: u64, size: u64, low_bits: u32) -> u64 {
    match low_bits {
        0 => previous_end + size,
        _ => previous_end + u64::from(low_bits.wrapping_sub(previous_end as u32)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_parse_errors_make_the_log_unreadable() {
        let build_eof_error = |message: &str| io::Error::new(io::ErrorKind::UnexpectedEof, message);
        for (error, expected_kind) in [
            (build_eof_error("connection closed"), ErrorKind::Connection),
            (build_eof_error("peer closed connection without sending TLS close_notify"), ErrorKind::Connection),
            (io::Error::new(io::ErrorKind::InvalidData, rustls::Error::DecryptError), ErrorKind::Connection),
            (build_eof_error("failed to fill whole buffer"), ErrorKind::LogUnreadable),
        ] {
            assert_eq!(classify_dump_error(error.into()).kind, expected_kind);
        }
    }

    #[test]
    fn offsets_continue_past_four_gibibytes() {
        let mut end = 4;
        for _ in 0..20 {
            let next = end + 900_000_000;
            assert_eq!(compute_end_offset(end, 900_000_000, next as u32), next);
            end = next;
        }
    }

    #[test]
    fn end_offset_handles_zero_log_pos_and_omitted_events() {
        assert_eq!(compute_end_offset(500, 40, 0), 540);
        assert_eq!(compute_end_offset(540, 31, 650), 650);
    }
}
