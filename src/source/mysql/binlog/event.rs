//! Parses binary log events. Each event type is either handled or explicitly ignored; any other type is unreadable.

use super::{
    gtid::Gtid,
    statement::{EncodedStatement, parse_query_event},
};
use crate::{
    model::ChangeKind,
    source::mysql::{compression::decompress_frame, ddl::Statement, event_types::*},
};

// The lengths of the fixed part of an event's body.
const QUERY_POST_HEADER_BYTES: usize = 13;
const LOAD_QUERY_POST_HEADER_BYTES: usize = 26;
const ROWS_POST_HEADER_BYTES: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The first event of a file.
    NewFile,
    /// The first event of a transaction. On MariaDB it may also imply `BEGIN` or `XA START`.
    Gtid {
        gtid: Option<Gtid>,
        implies_begin: bool,
        is_xa: bool,
    },
    Statement(Statement),
    EncodedStatement(Box<EncodedStatement>),
    TableMap,
    Rows(ChangeKind),
    Commit,
    XaPrepare {
        one_phase: bool,
    },
    /// The server reports that it failed to log some changes.
    Incident,
    /// The event may have changed the rows or the definition of any table.
    Unreadable(ParseError),
    Ignored,
}

#[derive(Debug, PartialEq)]
pub enum ParseError {
    Malformed,
    UnknownType,
}

impl std::fmt::Display for ParseError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Malformed => "it is malformed",
            Self::UnknownType => "this version does not support its type",
        })
    }
}

/// Parses `body`, which is an event of `event_type` without its header and checksum.
pub fn parse_event(event_type: u8, server_id: u32, is_mariadb: bool, body: &[u8]) -> Result<Event, ParseError> {
    let event = match event_type {
        FORMAT_DESCRIPTION => Some(Event::NewFile),
        QUERY => parse_query_event(body, QUERY_POST_HEADER_BYTES, false, is_mariadb),
        // This is LOAD DATA in statement format.
        EXECUTE_LOAD_QUERY => parse_query_event(body, LOAD_QUERY_POST_HEADER_BYTES, false, is_mariadb),
        QUERY_COMPRESSED => parse_query_event(body, QUERY_POST_HEADER_BYTES, true, is_mariadb),
        XID => Some(Event::Commit),
        TABLE_MAP => Some(Event::TableMap),
        WRITE_ROWS_V1 | WRITE_ROWS | WRITE_ROWS_COMPRESSED_V1 | WRITE_ROWS_COMPRESSED => {
            Some(Event::Rows(ChangeKind::Insert))
        }
        UPDATE_ROWS_V1 | UPDATE_ROWS | PARTIAL_UPDATE_ROWS | UPDATE_ROWS_COMPRESSED_V1 | UPDATE_ROWS_COMPRESSED => {
            Some(Event::Rows(ChangeKind::Update))
        }
        DELETE_ROWS_V1 | DELETE_ROWS | DELETE_ROWS_COMPRESSED_V1 | DELETE_ROWS_COMPRESSED => {
            Some(Event::Rows(ChangeKind::Delete))
        }
        INCIDENT => Some(Event::Incident),
        GTID => parse_mysql_gtid(body),
        ANONYMOUS_GTID => Some(Event::Gtid { gtid: None, implies_begin: false, is_xa: false }),
        XA_PREPARE => body.first().map(|one_phase| Event::XaPrepare { one_phase: *one_phase != 0 }),
        MARIADB_GTID => parse_mariadb_gtid(server_id, body),
        // These provide the context of a statement, and the file contents of LOAD DATA.
        INTVAR | RAND | USER_VAR | APPEND_BLOCK | DELETE_FILE | BEGIN_LOAD_QUERY => Some(Event::Ignored),
        // These contain the SQL text of rows events.
        ROWS_QUERY | ANNOTATE_ROWS => Some(Event::Ignored),
        // These belong to Group Replication.
        TRANSACTION_CONTEXT | VIEW_CHANGE => Some(Event::Ignored),
        STOP | IGNORABLE | PREVIOUS_GTIDS | GTID_LIST | BINLOG_CHECKPOINT | START_ENCRYPTION => Some(Event::Ignored),
        _ => return Err(ParseError::UnknownType),
    };
    event.ok_or(ParseError::Malformed)
}

fn parse_mysql_gtid(body: &[u8]) -> Option<Event> {
    let (uuid, rest) = body.get(1..)?.split_first_chunk()?;
    let gtid = Gtid::new_mysql(*uuid, None, u64::from_le_bytes(*rest.first_chunk()?));
    Some(Event::Gtid { gtid: Some(gtid), implies_begin: false, is_xa: false })
}

fn parse_mariadb_gtid(server: u32, body: &[u8]) -> Option<Event> {
    const STANDALONE: u8 = 1;
    const PREPARED_XA: u8 = 64;
    let (sequence, rest) = body.split_first_chunk()?;
    let (domain, rest) = rest.split_first_chunk()?;
    let flags = rest.first()?;
    let gtid = Gtid::MariaDb { domain: u32::from_le_bytes(*domain), server, sequence: u64::from_le_bytes(*sequence) };
    Some(Event::Gtid { gtid: Some(gtid), implies_begin: flags & STANDALONE == 0, is_xa: flags & PREPARED_XA != 0 })
}

/// Returns the uncompressed type and body of a MariaDB compressed rows event, or `Ok(None)` for any other event.
pub fn decompress_rows_event(event_type: u8, body: &[u8]) -> Result<Option<(u8, Vec<u8>)>, ParseError> {
    let uncompressed_type = match event_type {
        WRITE_ROWS_COMPRESSED_V1 => WRITE_ROWS_V1,
        UPDATE_ROWS_COMPRESSED_V1 => UPDATE_ROWS_V1,
        DELETE_ROWS_COMPRESSED_V1 => DELETE_ROWS_V1,
        WRITE_ROWS_COMPRESSED => WRITE_ROWS,
        UPDATE_ROWS_COMPRESSED => UPDATE_ROWS,
        DELETE_ROWS_COMPRESSED => DELETE_ROWS,
        _ => return Ok(None),
    };
    let decompress_body = || {
        let rest = body.get(ROWS_POST_HEADER_BYTES..)?;
        let has_extra_data = matches!(uncompressed_type, WRITE_ROWS | UPDATE_ROWS | DELETE_ROWS);
        let extra_length = if has_extra_data { u16::from_le_bytes(*rest.first_chunk()?).into() } else { 0 };
        let (column_count, bitmaps) = match rest.get(extra_length..)? {
            [252, low, high, rest @ ..] => (usize::from(u16::from_le_bytes([*low, *high])), rest),
            [column_count @ ..=250, rest @ ..] => (usize::from(*column_count), rest),
            _ => return None,
        };
        let images_per_row = if matches!(uncompressed_type, UPDATE_ROWS_V1 | UPDATE_ROWS) { 2 } else { 1 };
        let compressed = bitmaps.get(images_per_row * column_count.div_ceil(8)..)?;
        decompress_frame(compressed, body[..body.len() - compressed.len()].to_vec())
    };
    decompress_body().map(|body| Some((uncompressed_type, body))).ok_or(ParseError::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_or_truncated_event_is_rejected() {
        assert_eq!(parse_event(99, 1, false, &[0; 40]), Err(ParseError::UnknownType));
        for event_type in [QUERY, EXECUTE_LOAD_QUERY, GTID, XA_PREPARE, MARIADB_GTID, QUERY_COMPRESSED] {
            assert_eq!(parse_event(event_type, 1, false, &[]), Err(ParseError::Malformed));
        }
        assert_eq!(
            decompress_rows_event(WRITE_ROWS_COMPRESSED_V1, &[0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0x81, 9, 1, 2]),
            Err(ParseError::Malformed)
        );
    }
}
