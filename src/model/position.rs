//! Positions in a source's change log.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use super::ResumeState;

/// An ordered offset in one history. Offsets of different histories are not comparable.
///
/// A log that consists of numbered files uses both parts. A source with a single counter leaves `major` at 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Offset {
    #[serde(rename = "file")]
    pub major: u32,
    #[serde(rename = "byte")]
    pub minor: u64,
}

impl Offset {
    /// An offset that no log reaches.
    pub const MAX: Self = Self { major: u32::MAX, minor: u64::MAX };
}

/// The end offset of a history at the time it was queried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watermark {
    pub history_id: Arc<str>,
    pub offset: Offset,
}

/// A position from which a source can resume. Cloning it does not allocate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Identifies the history in which `offset` is ordered, for example by the identity of a server.
    #[serde(rename = "server")]
    pub history_id: Arc<str>,
    /// The name of the file, table or queue that is being read. It is displayed with the offset.
    #[serde(rename = "file")]
    pub log_name: Arc<str>,
    /// Every transaction before this offset has been delivered.
    pub offset: Offset,
    /// Distinguishes positions that have the same `offset`, such as the parts of a large transaction.
    #[serde(rename = "split_events")]
    pub sequence: u64,
    #[serde(flatten)]
    pub resume_state: ResumeState,
    /// The commit time of the last transaction in Unix seconds, or 0 if it is unknown.
    #[serde(rename = "time")]
    pub commit_time: u32,
}

impl Position {
    pub fn has_reached(&self, watermark: &Watermark) -> bool {
        self.history_id == watermark.history_id && self.offset >= watermark.offset
    }

    /// Returns the watermark that is reached exactly at this position.
    pub fn to_watermark(&self) -> Watermark {
        Watermark { history_id: self.history_id.clone(), offset: self.offset }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.log_name, self.offset.minor)
    }
}
