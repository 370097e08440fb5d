//! The resume state of a position in the binary log.
//!
//! In such a position, `history_id` is the server's identity and `log_name` is the log file. `offset` holds the file's
//! numeric suffix and the byte offset of a transaction boundary. If the next transaction was split, `sequence` is the
//! number of its row events that have been delivered.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    model::{Offset, Position},
};

/// The data needed to verify that the log history is unchanged, and to resume on another server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BinlogResumeState {
    /// The GTID of the split transaction, if it has one.
    pub split_gtid: String,
    /// The log file's creation time. A reset server reuses file names, offsets and GTIDs, but not this or `last_event`.
    pub file_created: u32,
    pub last_event: Option<EventFingerprint>,
    /// The set of applied GTIDs. Empty if GTIDs are disabled.
    pub gtids: String,
    /// After a failover, the offset up to which the new server's log repeats transactions that are already in `gtids`.
    pub repeats_until: Option<Offset>,
    /// The start offset of each prepared XA transaction, or `None` if it started in a previous log history.
    #[serde(rename = "prepared")]
    pub prepared_transactions: BTreeMap<String, Option<Offset>>,
    /// Whether the server's settings were found to keep changes after this position out of the log.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_log_incomplete: bool,
    /// The replication position of a MariaDB server that does not log replicated changes. It must not advance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_position: Option<String>,
    /// The number of transactions without a GTID since the stream was opened. The visibility fence uses this count.
    #[serde(skip)]
    pub anonymous_commits: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventFingerprint {
    pub start: u64,
    pub checksum: u32,
}

impl BinlogResumeState {
    pub fn from_position(position: &Position) -> Result<Cow<'_, Self>> {
        position.resume_state.decode()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::ResumeState, source::FormatV1Padding};

    #[test]
    fn version_1_position_is_written_back_unchanged() {
        let json = concat!(
            r#"{"server":"a","file":"binlog.000002","offset":{"file":2,"byte":900},"split_events":3,"#,
            r#""split_gtid":"0-1-8","file_created":17,"last_event":{"start":869,"checksum":5},"gtids":"0-1-7","#,
            r#""repeats_until":{"file":2,"byte":950},"prepared":{"x":{"file":1,"byte":4},"y":null},"time":18}"#
        );
        let mut position: Position = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&position).unwrap(), json);
        position.resume_state = ResumeState::new(BinlogResumeState::from_position(&position).unwrap().into_owned());
        assert_eq!(serde_json::to_string(&position).unwrap(), json);
    }

    #[test]
    fn padding_has_every_field_with_its_default_value() {
        assert_eq!(
            serde_json::to_string(&FormatV1Padding {}).unwrap(),
            serde_json::to_string(&BinlogResumeState::default()).unwrap()
        );
    }
}
