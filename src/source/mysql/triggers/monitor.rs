//! Finds the tables that may have changed without a status row, and that must therefore be refreshed.
//!
//! That is so if a table's triggers or status table were missing at any time, if a status row does not identify its
//! row, or if the table's sample shows a change, as after a TRUNCATE.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::{Duration, Instant},
};

use mysql_async::Conn;

use super::{
    captured_row::extract_key,
    change_log::{ChangeLog, LogEntry},
    counters::RemovalCounters,
    installation::CaptureId,
    sample::{Reading, RowEvent},
    sample_query::{build_empty_sample, fetch_reading, has_row_in_small_partition},
    schema::{CaptureState, MonitoredSchema, MonitoredTable},
    statement_error::StatementOutcome,
    table_states::{RefreshState, TableState, TableStates},
};
use crate::{
    error::{Error, Result},
    model::{Key, TableName},
};

/// The minimum interval between two deferred refreshes of a table is the sum of this and a delay for each row.
const BASE_REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const REFRESH_MILLIS_PER_ROW: u64 = 1;

pub struct Monitor {
    states: TableStates,
    /// The results of the check in progress. A table that was locked has none.
    readings: BTreeMap<TableName, Result<Reading>>,
    refresh_times: BTreeMap<TableName, Instant>,
    /// For each table, the tables in which its changes can cause a cascade.
    cascade_children: BTreeMap<TableName, Vec<TableName>>,
    /// The tables in which the current page may have inserted rows that their samples must follow.
    tables_with_tracked_inserts: BTreeSet<TableName>,
}

impl Monitor {
    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self {
            states: TableStates::load(path)?,
            readings: BTreeMap::new(),
            refresh_times: BTreeMap::new(),
            cascade_children: BTreeMap::new(),
            tables_with_tracked_inserts: BTreeSet::new(),
        })
    }

    pub fn save(&mut self) -> Result<()> {
        self.states.save_if_dirty()
    }

    /// Starts a check. It samples each new table, which must happen before any of its rows is read for a target.
    pub async fn start_check(
        &mut self,
        conn: &mut Conn,
        schema: &MonitoredSchema,
        counters: RemovalCounters,
    ) -> Result<()> {
        self.readings.clear();
        self.cascade_children.clear();
        self.states.is_dirty |=
            self.states.tables.extract_if(.., |name, _| !schema.tables.contains_key(name)).count() > 0;
        for (name, monitored) in &schema.tables {
            for cascade in &monitored.table.cascades {
                self.cascade_children.entry(cascade.parent.clone()).or_default().push(name.clone());
            }
            if self.states.tables.contains_key(name) {
                continue;
            }
            let empty_sample = build_empty_sample(monitored, counters);
            let sample =
                match StatementOutcome::classify(fetch_reading(conn, monitored, &empty_sample, counters).await)? {
                    StatementOutcome::Completed(reading) => reading.next_sample,
                    StatementOutcome::Blocked | StatementOutcome::Failed(_) => empty_sample,
                };
            let stored_id = CaptureId::from_provenance(&monitored.table.storage.provenance);
            let capture_id = stored_id.or_else(|| monitored.get_capture_id().cloned());
            let refresh = if self.states.is_damaged { RefreshState::Due } else { RefreshState::NotNeeded };
            self.states.tables.insert(name.clone(), TableState { capture_id, sample, refresh });
            self.states.is_dirty = true;
        }
        self.states.is_damaged = false;
        Ok(())
    }

    /// Prepares for `record_change` on the changes in `entries`. It must be called before their rows are read.
    pub async fn locate_inserts(&mut self, conn: &mut Conn, entries: &[LogEntry]) -> Result<()> {
        let mut keys_by_table = BTreeMap::<_, (&MonitoredTable, Vec<Key>)>::new();
        for entry in entries {
            if let LogEntry::Change(change) = entry
                && let Some(new) = &change.new
            {
                let monitored = &*change.monitored;
                let (_, keys) = keys_by_table.entry(&monitored.table.name).or_insert((monitored, Vec::new()));
                if monitored.properties.is_partitioned {
                    keys.extend(extract_key(new, &monitored.table));
                }
            }
        }
        self.tables_with_tracked_inserts.clear();
        for (name, (monitored, keys)) in keys_by_table {
            let reading = self.readings.get(name).and_then(|reading| reading.as_ref().ok());
            let samples = self.states.tables.get(name).map(|state| &state.sample).into_iter();
            for sample in samples.chain(reading.map(|reading| &reading.next_sample)) {
                let result = has_row_in_small_partition(conn, monitored, sample, keys.clone()).await;
                if !matches!(StatementOutcome::classify(result)?, StatementOutcome::Completed(false)) {
                    self.tables_with_tracked_inserts.insert(name.clone());
                }
            }
        }
        Ok(())
    }

    /// Records the change of a row's key from `old_key` to `new_key`.
    pub fn record_change(&mut self, monitored: &MonitoredTable, old_key: Option<&Key>, new_key: Option<&Key>) {
        let name = &monitored.table.name;
        // An update in a user-defined status table may stand for a delete and an insert.
        if let Some(key) = new_key
            && old_key == new_key
            && !matches!(monitored.capture, CaptureState::External)
        {
            return self.apply_event(name, key, RowEvent::Update);
        }
        if let Some(key) = old_key {
            self.apply_event(name, key, RowEvent::Delete);
        }
        if let Some(key) = new_key {
            let is_tracked = self.tables_with_tracked_inserts.contains(name);
            self.apply_event(name, key, if is_tracked { RowEvent::Insert } else { RowEvent::InsertIntoLargePartition });
        }
    }

    fn apply_event(&mut self, table: &TableName, key: &Key, event: RowEvent) {
        if let Some(state) = self.states.tables.get_mut(table) {
            self.states.is_dirty |= state.sample.apply_event(key, event);
        }
        if let Some(Ok(reading)) = self.readings.get_mut(table) {
            reading.apply_event(key, event);
        }
    }

    /// Records that a change of `parent` may have caused a cascade.
    pub fn record_cascade(&mut self, parent: &TableName) {
        let mut pending_tables: Vec<_> = self.cascade_children.get(parent).into_iter().flatten().collect();
        let mut visited_tables = BTreeSet::new();
        while let Some(table) = pending_tables.pop() {
            if !visited_tables.insert(table) {
                continue;
            }
            pending_tables.extend(self.cascade_children.get(table).into_iter().flatten());
            if let Some(state) = self.states.tables.get_mut(table) {
                self.states.is_dirty |= state.sample.record_cascade();
            }
            if let Some(Ok(reading)) = self.readings.get_mut(table) {
                reading.next_sample.record_cascade();
            }
        }
    }

    pub fn record_unidentified_change(&mut self, table: &TableName) {
        if let Some(state) = self.states.tables.get_mut(table)
            && state.refresh == RefreshState::NotNeeded
        {
            state.refresh = RefreshState::Deferred;
            self.states.is_dirty = true;
        }
    }

    /// Reads a new sample of each table. The last poll must have reached the end of the status tables.
    pub async fn read_samples(
        &mut self,
        conn: &mut Conn,
        schema: &MonitoredSchema,
        log: &ChangeLog,
        counters: RemovalCounters,
    ) -> Result<()> {
        for (name, monitored) in schema.tables.iter().filter(|(_, monitored)| !log.is_blocked(monitored)) {
            let Some(state) = self.states.tables.get(name) else { continue };
            match StatementOutcome::classify(fetch_reading(conn, monitored, &state.sample, counters).await)? {
                StatementOutcome::Completed(reading) => self.readings.insert(name.clone(), Ok(reading)),
                StatementOutcome::Failed(error) => self.readings.insert(name.clone(), Err(error)),
                StatementOutcome::Blocked => None,
            };
        }
        Ok(())
    }

    /// Evaluates the samples, after another poll has reached the end of the status tables. With `is_requested`, no
    /// refresh is deferred. Returns whether every table was checked.
    pub fn finish_check(
        &mut self,
        schema: &MonitoredSchema,
        log: &ChangeLog,
        counters: &RemovalCounters,
        is_requested: bool,
    ) -> bool {
        let mut is_complete = true;
        for (name, monitored) in &schema.tables {
            let reading = self.readings.remove(name);
            let (Some(state), Some(reading), false) =
                (self.states.tables.get_mut(name), reading, log.is_blocked(monitored))
            else {
                is_complete = false;
                continue;
            };
            let previous_state = state.clone();
            let lasting_error =
                evaluate_table(state, monitored, reading, counters).or_else(|| log.get_failure(monitored).cloned());
            if lasting_error.is_some() {
                state.refresh = state.refresh.max(RefreshState::Deferred);
            }
            let row_delay = Duration::from_millis(monitored.properties.estimated_row_count * REFRESH_MILLIS_PER_ROW);
            let is_interval_over = |time: &Instant| time.elapsed() > BASE_REFRESH_INTERVAL + row_delay;
            if state.refresh == RefreshState::Deferred
                && (is_requested || self.refresh_times.get(name).is_none_or(is_interval_over))
            {
                state.refresh = RefreshState::Due;
            }
            if state.refresh == RefreshState::Due {
                self.refresh_times.insert(name.clone(), Instant::now());
                if let Some(error) = lasting_error {
                    tracing::error!("changes of {name} arrive only through periodic refreshes: {error}");
                }
            }
            self.states.is_dirty |= *state != previous_state;
        }
        is_complete
    }

    pub fn list_stale_tables(&self) -> Vec<TableName> {
        let stale_tables = self.states.tables.iter().filter(|(_, state)| state.refresh == RefreshState::Due);
        stale_tables.map(|(name, _)| name.clone()).collect()
    }

    /// Records that every target has committed the refreshes of the tables from `list_stale_tables`.
    pub fn confirm_refreshes(&mut self) {
        for state in self.states.tables.values_mut().filter(|state| state.refresh == RefreshState::Due) {
            state.refresh = RefreshState::NotNeeded;
            self.states.is_dirty = true;
        }
    }
}

/// Updates `state` from `reading`. Returns the error, if any, because of which further changes would be missed.
fn evaluate_table(
    state: &mut TableState,
    monitored: &MonitoredTable,
    reading: Result<Reading>,
    counters: &RemovalCounters,
) -> Option<Error> {
    let capture_id = monitored.get_capture_id();
    let is_continuous = match (&state.capture_id, capture_id) {
        (Some(previous_id), Some(id)) => id.continues(previous_id),
        (previous_id, id) => previous_id.as_ref() == id,
    };
    state.capture_id = capture_id.cloned();
    if !is_continuous {
        state.refresh = RefreshState::Due;
    }
    let reading = match reading {
        Ok(reading) => reading,
        Err(error) => return Some(error),
    };
    let is_captured = !matches!(monitored.capture, CaptureState::Missing);
    // A refresh that is already deferred explains what the sample shows.
    if is_captured
        && state.refresh == RefreshState::NotNeeded
        && reading.shows_uncaptured_change(&state.sample, counters)
    {
        state.refresh = RefreshState::Due;
    }
    state.sample = reading.next_sample;
    if is_captured { None } else { monitored.find_capture_error() }
}
