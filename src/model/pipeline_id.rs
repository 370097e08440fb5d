//! The identity of a pipeline, and the names under which it stores its state.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a pipeline delivers to its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PipelineKind {
    /// The row changes of tables.
    Changes,
    /// The results of queries. They have a separate pipeline, so that they need no binlog and delay no row change.
    Queries,
}

/// Identifies one pipeline. Its fields, and every name derived from them, are part of a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PipelineId {
    pub deployment: String,
    pub target: String,
    pub kind: PipelineKind,
    /// Distinguishes the processes among which a broker partitions its queue. It is 0 for every other source.
    pub consumer_slot: u32,
}

impl PipelineId {
    /// Returns the ID of consumer slot 0.
    pub fn new(deployment: &str, target: &str, kind: PipelineKind) -> Self {
        Self { deployment: deployment.to_owned(), target: target.to_owned(), kind, consumer_slot: 0 }
    }

    pub fn with_consumer_slot(&self, consumer_slot: u32) -> Self {
        Self { consumer_slot, ..self.clone() }
    }

    /// Returns the name in reports, metrics and dead letters, which all consumer slots share: `redis` or
    /// `redis+queries`. `Display` writes the same name.
    pub fn name(&self) -> String {
        match self.kind {
            PipelineKind::Changes => self.target.clone(),
            PipelineKind::Queries => format!("{}+queries", self.target),
        }
    }

    /// Returns the name under which the target stores this consumer slot's checkpoint, such as `redis` or `redis+2`.
    pub fn storage_name(&self) -> String {
        match self.consumer_slot {
            0 => self.name(),
            consumer_slot => format!("{}+{consumer_slot}", self.name()),
        }
    }

    /// Returns the stem of this consumer slot's files in the state directory, such as `default+redis`.
    pub fn file_stem(&self) -> String {
        format!("{}+{}", self.deployment, self.storage_name())
    }
}

impl fmt::Display for PipelineId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_the_stored_format() {
        let list_names = |kind, consumer_slot| {
            let id = PipelineId::new("shop", "redis", kind).with_consumer_slot(consumer_slot);
            [id.name(), id.storage_name(), id.file_stem()]
        };
        assert_eq!(list_names(PipelineKind::Changes, 0), ["redis", "redis", "shop+redis"]);
        assert_eq!(list_names(PipelineKind::Changes, 2), ["redis", "redis+2", "shop+redis+2"]);
        assert_eq!(list_names(PipelineKind::Queries, 0), ["redis+queries", "redis+queries", "shop+redis+queries"]);
    }
}
