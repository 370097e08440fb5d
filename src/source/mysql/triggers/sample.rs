//! Decides from a sample of a table's rows whether rows were removed or replaced without firing a trigger.
//!
//! A sample has the first and the last rows of each partition. Recorded changes are applied to it, so it predicts what
//! the next reading finds. A row that contradicts the prediction shows an uncaptured change, unless a change that was
//! still unread explains it. Otherwise each partition needs one of three proofs that it was not emptied:
//!
//! - A sampled row has existed throughout.
//! - The sample has followed every row of the partition.
//! - The server has run no statement that could have emptied it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::counters::RemovalCounters;
use crate::model::Key;

/// The maximum number of inserted rows that are added to a sample.
const MAX_INSERTED_ROWS: usize = 16;

/// It is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The names of the key's columns.
    pub key_columns: Vec<String>,
    /// A hash of the columns that the checksums cover.
    pub layout: u64,
    /// The counters from before the sample was read.
    pub counters: RemovalCounters,
    /// An unpartitioned table has one partition, without a name.
    pub partitions: Vec<Partition>,
    #[serde(serialize_with = "serialize_rows", deserialize_with = "deserialize_rows")]
    pub rows: BTreeMap<Key, SampledRow>,
    pub activity: Activity,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub name: Option<String>,
    /// Whether the sample included all of its rows when it was read.
    pub is_complete: bool,
    /// A checksum of many more rows than the sample has, which shows an exchange with a similar table.
    pub checksum: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledRow {
    /// An index into `Sample::partitions`, or `None` for a row that was inserted after the sample was read.
    pub partition: Option<usize>,
    pub state: RowState,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowState {
    Unchanged {
        checksum: u64,
    },
    /// The row has existed ever since it was added to the sample, but its values are unknown.
    Written,
    Deleted,
    /// The row exists, but was absent for some time.
    Reinserted,
}

/// What has happened since a sample was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// Whether any change was recorded. It is maintained only for partitions with a checksum.
    has_changes: bool,
    /// Whether a cascade may have changed rows.
    has_cascades: bool,
    /// Whether a complete partition may have had a row that the sample has not followed.
    has_untracked_rows: bool,
}

/// A recorded change of the row with a given key.
#[derive(Clone, Copy, PartialEq)]
pub enum RowEvent {
    Insert,
    /// An insert into a partition that is known not to be complete.
    InsertIntoLargePartition,
    Update,
    Delete,
}

impl Sample {
    pub fn is_partitioned(&self) -> bool {
        self.partitions.iter().any(|partition| partition.name.is_some())
    }

    /// Applies `event` to the row with `key`. Returns whether the sample has changed.
    pub fn apply_event(&mut self, key: &Key, event: RowEvent) -> bool {
        let previous_activity = self.activity;
        self.activity.has_changes = self.partitions.first().is_some_and(|partition| partition.checksum.is_some());
        let Some(row) = self.rows.get_mut(key) else {
            let is_added = event == RowEvent::Insert && self.add_inserted_row(key);
            return is_added || self.activity != previous_activity;
        };
        let state = match (event, row.state) {
            (RowEvent::Delete, _) => RowState::Deleted,
            (_, RowState::Deleted) | (RowEvent::Update, RowState::Reinserted) => RowState::Reinserted,
            (RowEvent::Update, _) => RowState::Written,
            // Either the row was removed without a trigger, or its insert was unread when the sample was read.
            (RowEvent::Insert | RowEvent::InsertIntoLargePartition, _) => {
                self.activity.has_untracked_rows |= event == RowEvent::Insert;
                RowState::Reinserted
            }
        };
        std::mem::replace(&mut row.state, state) != state || self.activity != previous_activity
    }

    fn add_inserted_row(&mut self, key: &Key) -> bool {
        if self.activity.has_untracked_rows {
            return false;
        }
        if self.rows.values().filter(|row| row.partition.is_none()).count() == MAX_INSERTED_ROWS {
            self.activity.has_untracked_rows = true;
            return false;
        }
        self.rows.insert(key.clone(), SampledRow { partition: None, state: RowState::Written });
        true
    }

    /// Records that a cascade may have changed rows. Returns whether the sample has changed.
    pub fn record_cascade(&mut self) -> bool {
        !std::mem::replace(&mut self.activity.has_cascades, true)
    }

    /// Returns whether the partition `name` was complete. A partition that did not exist was empty.
    fn was_complete(&self, name: Option<&str>) -> bool {
        let partition = self.partitions.iter().find(|partition| partition.name.as_deref() == name);
        partition.map_or(name.is_some() && self.is_partitioned(), |partition| partition.is_complete)
    }
}

/// A new reading of a table, to be compared with its previous sample.
pub struct Reading {
    pub next_sample: Sample,
    /// The current checksum of each row of either sample that exists.
    checksums: BTreeMap<Key, u64>,
    /// The rows that contradict the previous sample, and that no change has explained so far.
    unexplained_keys: BTreeSet<Key>,
}

impl Reading {
    pub fn new(previous: &Sample, next_sample: Sample, mut checksums: BTreeMap<Key, u64>) -> Self {
        let mut unexplained_keys = BTreeSet::new();
        if previous.key_columns != next_sample.key_columns {
            checksums.clear();
            return Self { next_sample, checksums, unexplained_keys };
        }
        for (key, row) in &previous.rows {
            let is_expected = match (row.state, checksums.get(key)) {
                (RowState::Deleted, _) => true,
                (RowState::Unchanged { checksum }, Some(found)) => {
                    checksum == *found || previous.layout != next_sample.layout
                }
                (_, found) => found.is_some(),
            };
            if !is_expected {
                unexplained_keys.insert(key.clone());
            }
        }
        if !previous.activity.has_untracked_rows {
            for (key, row) in &next_sample.rows {
                let partition_name = row.partition.and_then(|index| next_sample.partitions[index].name.as_deref());
                if !previous.rows.contains_key(key) && previous.was_complete(partition_name) {
                    unexplained_keys.insert(key.clone());
                }
            }
        }
        Self { next_sample, checksums, unexplained_keys }
    }

    pub fn apply_event(&mut self, key: &Key, event: RowEvent) {
        self.unexplained_keys.remove(key);
        self.next_sample.apply_event(key, event);
    }

    /// Returns whether the table may have changed without a trigger since `previous`. Every change that was committed
    /// before this reading must have been applied to both, and `counters` must be from after it.
    pub fn shows_uncaptured_change(&self, previous: &Sample, counters: &RemovalCounters) -> bool {
        let has_unexplained_rows = !self.unexplained_keys.is_empty();
        if (has_unexplained_rows && !previous.activity.has_cascades) || self.has_exchanged_partition(previous) {
            return true;
        }
        let is_partitioned = previous.is_partitioned() || self.next_sample.is_partitioned();
        if !counters.allows_removal_since(&previous.counters, is_partitioned) {
            return false;
        }
        let has_followed_all_rows = !previous.activity.has_untracked_rows
            && !has_unexplained_rows
            && previous.key_columns == self.next_sample.key_columns;
        // An inserted row may be newer than a TRUNCATE, so it counts only if all earlier rows are accounted for.
        let counts_inserted_rows = !is_partitioned && !has_unexplained_rows && previous.was_complete(None);
        let surviving_partitions: BTreeSet<_> = previous
            .rows
            .iter()
            .filter(|(_, row)| matches!(row.state, RowState::Unchanged { .. } | RowState::Written))
            .filter(|(key, _)| self.checksums.contains_key(*key))
            .filter_map(|(_, row)| row.partition.or(counts_inserted_rows.then_some(0)))
            .collect();
        let is_intact = |(index, partition): (usize, &Partition)| {
            surviving_partitions.contains(&index) || (partition.is_complete && has_followed_all_rows)
        };
        !previous.partitions.iter().enumerate().all(is_intact)
    }

    fn has_exchanged_partition(&self, previous: &Sample) -> bool {
        let next = &self.next_sample;
        let has_same_partitions =
            previous.partitions.iter().map(|old| &old.name).eq(next.partitions.iter().map(|new| &new.name));
        let is_comparable = has_same_partitions && previous.layout == next.layout && !previous.activity.has_changes;
        is_comparable && previous.partitions.iter().zip(&next.partitions).any(|(old, new)| old.checksum != new.checksum)
    }
}

/// Serializes `rows` as a list, because JSON does not allow a list as an object key.
fn serialize_rows<S: Serializer>(rows: &BTreeMap<Key, SampledRow>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(rows)
}

fn deserialize_rows<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Key, SampledRow>, D::Error> {
    Vec::<(Key, SampledRow)>::deserialize(deserializer).map(BTreeMap::from_iter)
}
