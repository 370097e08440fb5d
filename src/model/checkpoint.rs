//! The checkpoint that a lane stores in its target.
//!
//! These types are a stored format. Read `docs/architecture.md` before changing them.

use std::{collections::BTreeMap, num::NonZeroU64, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    AuditRecords, Destination, EntryFormat, INDEX_ID_PREFIX, IndexManifest, Key, LINKS_ID_PREFIX, Offset, Position,
    TableDefinitions, TableName, Watermark,
};
use crate::error::Error;

/// The target's entries match the source at `progress.position`, except for those that `progress.pending_jobs` cover.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    pub progress: Progress,
    /// Keyed by output id. Includes retired outputs.
    pub outputs: Arc<BTreeMap<String, OutputRecord>>,
    pub tables: Arc<TableDefinitions>,
    pub counters: BTreeMap<String, OutputCounters>,
    pub audit_records: Arc<AuditRecords>,
}

impl Checkpoint {
    /// Iterates over the outputs that are not retired.
    pub fn active_outputs(&self) -> impl Iterator<Item = (&String, &OutputRecord)> {
        self.outputs.iter().filter(|(_, record)| !record.is_retired)
    }

    pub fn active_destinations(&self) -> Vec<Arc<Destination>> {
        self.active_outputs().map(|(_, record)| record.destination.clone()).collect()
    }
}

/// The part of the checkpoint that changes with every batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub position: Position,
    /// The default database from the source URL, if a mapping depends on it.
    pub database: Option<String>,
    /// Unfinished jobs, keyed by output id.
    #[serde(rename = "owed", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pending_jobs: BTreeMap<String, Vec<Job>>,
    /// Connections of previous writers that were still open and could therefore still apply a write.
    #[serde(rename = "strays", default, skip_serializing_if = "Vec::is_empty")]
    pub unfenced_writers: Vec<String>,
    /// The earliest offset since which an output's pending jobs are unknown, because a table's schema is unconfirmed
    /// or an ownership check is in progress.
    #[serde(rename = "unsure_since")]
    pub unconfirmed_since: Option<Offset>,
    /// `None` if the lane has no local index, or has lost it.
    #[serde(rename = "index", default, skip_serializing_if = "Option::is_none")]
    pub index_manifest: Option<IndexManifest>,
}

impl Progress {
    pub fn has_pending_sweep(&self, output_id: &str) -> bool {
        self.pending_jobs.get(output_id).into_iter().flatten().any(|job| job.task == Task::Sweep)
    }

    /// Returns whether the target contains all changes up to `watermark`, counting only jobs that match `job_filter`.
    pub fn is_caught_up(&self, watermark: &Watermark, job_filter: &JobFilter) -> bool {
        let pending_jobs =
            self.pending_jobs.iter().flat_map(|(id, jobs)| jobs.iter().filter(|job| job_filter.matches(id, &job.task)));
        let mut pending_offsets = pending_jobs.map(|job| job.since_offset).chain(self.unconfirmed_since);
        self.position.has_reached(watermark) && pending_offsets.all(|offset| offset > watermark.offset)
    }
}

/// Selects the jobs that a command runs and waits for. Other sweeps and loads remain pending.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum JobFilter {
    #[default]
    All,
    Outputs(Vec<String>),
    /// Only reads of specific rows: those with dirty keys and those that match a condition.
    SpecificRows,
}

impl JobFilter {
    pub fn matches(&self, output: &str, task: &Task) -> bool {
        match self {
            Self::All => true,
            Self::Outputs(ids) => {
                output.starts_with(INDEX_ID_PREFIX)
                    || output.starts_with(LINKS_ID_PREFIX)
                    || ids.iter().any(|id| id == output || id == strip_field_removal_suffix(output))
            }
            Self::SpecificRows => task.reads_specific_rows(),
        }
    }
}

/// `F` has another type only while a stored record is decoded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputRecord<F = EntryFormat> {
    pub mapping: String,
    pub destination: Arc<Destination<F>>,
    /// The hash of the output's definition in the mapping file.
    #[serde(rename = "config")]
    pub config_hash: u64,
    /// The hash of the plan compiled from that definition.
    pub fingerprint: u64,
    /// Changes when the target loses the output's entries but not the checkpoint, such as when a collection is dropped.
    #[serde(rename = "incarnation")]
    pub generation: Option<String>,
    /// The error that stopped the output, if it is stopped.
    #[serde(rename = "stopped")]
    pub stop_reason: Option<String>,
    /// `stop_reason` without row data. A stopped output's record may lack it.
    #[serde(rename = "stopped_redacted", default, skip_serializing_if = "Option::is_none")]
    pub redacted_stop_reason: Option<String>,
    /// True if no mapping defines the output any more. Its entries remain until they are purged.
    #[serde(rename = "retired")]
    pub is_retired: bool,
}

impl<F: Clone> OutputRecord<F> {
    pub fn set_stop_reason(&mut self, error: &Error) {
        self.stop_reason = Some(error.to_string());
        self.redacted_stop_reason = Some(error.redacted().to_string());
    }

    /// Returns the stop reason for HTTP pages. A reason that was stored without a redacted form is withheld.
    pub fn get_public_stop_reason(&self) -> Option<&str> {
        self.stop_reason.as_ref()?;
        Some(self.redacted_stop_reason.as_deref().unwrap_or("run `replicate status` to see the reason"))
    }

    /// Returns the same record with `convert` applied to the format of its destination.
    pub fn map_format(self, convert: impl FnOnce(F) -> EntryFormat) -> OutputRecord {
        let Self {
            mapping,
            destination,
            config_hash,
            fingerprint,
            generation,
            stop_reason,
            redacted_stop_reason,
            is_retired,
        } = self;
        let Destination { format, scope, ttl } = Arc::unwrap_or_clone(destination);
        let destination = Arc::new(Destination { format: convert(format), scope, ttl });
        OutputRecord {
            mapping,
            destination,
            config_hash,
            fingerprint,
            generation,
            stop_reason,
            redacted_stop_reason,
            is_retired,
        }
    }
}

impl OutputRecord {
    /// The fingerprint of an output that has missed changes.
    pub const INVALID_FINGERPRINT: u64 = 0;

    pub fn new(mapping: &str, config_hash: u64, fingerprint: u64, destination: Arc<Destination>) -> Self {
        let mapping = mapping.to_owned();
        Self {
            mapping,
            destination,
            config_hash,
            fingerprint,
            generation: None,
            stop_reason: None,
            redacted_stop_reason: None,
            is_retired: false,
        }
    }

    pub fn has_missed_changes(&self) -> bool {
        self.stop_reason.is_some() || self.is_retired || self.fingerprint == Self::INVALID_FINGERPRINT
    }

    /// Returns the reason why the entries described by `record` do not match `config_hash` and `fingerprint`,
    /// or `None` if they match.
    pub fn find_outdated_reason(record: Option<&Self>, config_hash: u64, fingerprint: u64) -> Option<&'static str> {
        match record {
            None => Some("it is new"),
            Some(record) if record.has_missed_changes() => Some("it has missed changes"),
            Some(record) if record.config_hash != config_hash => Some("its mapping has changed"),
            Some(record) if record.fingerprint != fingerprint => Some("its table has changed"),
            Some(_) => None,
        }
    }
}

const FIELD_REMOVAL_SUFFIX: &str = " (removed fields)";

/// Returns the id of the retired output that holds the fields which have left the `merge` output `id`, until they are
/// unset in every document.
pub fn build_field_removal_id(id: &str) -> String {
    format!("{id}{FIELD_REMOVAL_SUFFIX}")
}

pub fn is_field_removal(id: &str) -> bool {
    id.ends_with(FIELD_REMOVAL_SUFFIX)
}

fn strip_field_removal_suffix(id: &str) -> &str {
    id.strip_suffix(FIELD_REMOVAL_SUFFIX).unwrap_or(id)
}

/// A pending refresh task and the log offset at which it became necessary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// An offset at or before the change that required this job.
    #[serde(rename = "since")]
    pub since_offset: Offset,
    #[serde(flatten)]
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "task", rename_all = "snake_case")]
pub enum Task {
    /// Deletes the entries that no source row produces, or all entries of an output that is not warmed.
    Sweep,
    /// Deletes the entries that no source row produces, in an output that is not warmed.
    SweepOrphans,
    /// Writes the entry of every row, optionally restricted to one `shard` or to rows that match an SQL `condition`.
    Load {
        #[serde(rename = "only")]
        shard: Option<TableName>,
        condition: Option<String>,
        cursor: Cursor,
        #[serde(rename = "into_empty")]
        is_scope_empty: bool,
    },
    /// Writes the entries of the rows that `selector` finds for `values`.
    Rows { selector: Selector, values: Vec<Key>, cursor: Cursor },
    /// Deletes each of the hex-encoded `entries`, unless a row that `selector` finds for `values` produces it.
    Check { selector: Selector, values: Vec<Key>, entries: Vec<String> },
    /// Looks up the child rows of changed parent rows. `events` is `None` if there were too many to store.
    Cascade {
        #[serde(rename = "orphanings")]
        events: Option<Vec<CascadeEvent>>,
    },
    /// Performs the delayed second delete of an `invalidate` output. The `keys` are hex-encoded.
    #[serde(rename = "remove_again")]
    DelayedDelete { keys: Vec<String> },
}

impl Task {
    pub fn reads_specific_rows(&self) -> bool {
        matches!(
            self,
            Self::Rows { .. } | Self::Check { .. } | Self::Cascade { .. } | Self::Load { condition: Some(_), .. }
        )
    }

    pub fn is_full_load(&self) -> bool {
        matches!(self, Self::Load { shard: None, condition: None, .. })
    }

    pub fn new_load(shard: Option<TableName>, condition: Option<String>) -> Self {
        Self::Load { shard, condition, cursor: Cursor::default(), is_scope_empty: false }
    }
}

/// The effect that a change to a parent row has on its child rows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CascadeEvent {
    /// The hash of the parent's old key.
    pub bucket: u64,
    /// True if the child rows were deleted.
    pub is_deleted: bool,
    /// The packed new values of the children's foreign key, unless they were deleted. Empty for NULL.
    #[serde(with = "hex")]
    pub values: Vec<u8>,
    /// The number of cascade levels that led to the parent's change.
    pub depth: u8,
}

/// The position from which a paginated read resumes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The table being read. Tables whose names sort before it are complete.
    pub table: Option<TableName>,
    pub after: Option<Key>,
}

/// The stored form of `RowFilter::Matching`. Columns are identified by name, because DDL can change their indexes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Selector {
    pub table: TableName,
    pub path: Vec<usize>,
    pub columns: Vec<String>,
    /// If set, the values are those of a row that is joined to `columns` by the join with this index, and have other
    /// types or collations than `columns`. The selector then stands for `RowFilter::Joining`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub join: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputCounters {
    pub changes_in: u64,
    /// The number of entries written or deleted as a result of `changes_in`.
    pub writes_out: u64,
    /// The number of full loads that were started.
    #[serde(rename = "warms")]
    pub warm_count: u64,
    /// The number of rows that the latest load has read.
    pub rows_warmed: u64,
    /// True if the source rejected the SQL condition of the latest conditional load.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub condition_failed: bool,
    /// The rate limit that a command has requested for the pending loads and sweeps. It replaces the service's limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_rows_per_second: Option<NonZeroU64>,
}

/// A request from a CLI command to the process that holds the lane's lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub output: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Warm {
        condition: Option<String>,
    },
    Sweep,
    /// Refreshes the rows of `table` whose primary key is in `keys`.
    Rows {
        table: TableName,
        keys: Vec<Key>,
    },
    Purge,
    /// Sets `OutputCounters::max_rows_per_second` for the jobs that the preceding requests have scheduled.
    LimitRate {
        max_rows_per_second: NonZeroU64,
    },
    /// Replays the writes stored in these dead letters. Used when the source does not support snapshots.
    Rewrite {
        #[serde(rename = "letters")]
        dead_letter_ids: Vec<String>,
    },
}
