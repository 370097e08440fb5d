//! Decides when the tables are checked for changes that fire no trigger, and how far the offset may advance.
//!
//! `replicate wait` requests a check before it fetches its watermark. A poll reads the counter of requests after it has
//! fetched its sequence number, so it sees the request of every lower watermark. The offset then stays below that
//! watermark until a check that started later is complete.

use std::time::{Duration, Instant};

use mysql_async::Conn;

use super::counters::ServerCounters;
use crate::{error::Result, model::Offset};

/// The interval between periodic checks, as a multiple of the duration of the last check.
const PERIODIC_INTERVAL_FACTOR: u32 = 200;
const MIN_PERIODIC_INTERVAL: Duration = Duration::from_secs(2);
const MAX_PERIODIC_INTERVAL: Duration = Duration::from_secs(600);
/// The same factor for a server that has run DDL since the last check.
const DDL_INTERVAL_FACTOR: u32 = 20;
/// The delay before a requested check is repeated because a table was locked.
const RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_COUNTER_AGE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum CheckPhase {
    Idle,
    /// The schema has been loaded. The samples are read once a poll has reached the end of the status tables.
    Draining,
    /// The samples have been read. They are evaluated once another poll has reached the end.
    Confirming,
}

pub struct CheckSchedule {
    pub phase: CheckPhase,
    pub counters: ServerCounters,
    counters_time: Instant,
    sequence_number: Offset,
    /// The earliest start of a check that was requested, and has not started yet.
    request_due_time: Option<Instant>,
    /// For a requested check that is in progress, the sequence number at its start.
    requested_offset: Option<Offset>,
    /// The sequence number at the start of the last requested check that is complete.
    checked_offset: Offset,
    /// The counters at the start of the last check.
    checked_counters: ServerCounters,
    /// When the last check started or, if it has, ended.
    last_check_time: Instant,
    /// The time that the last check has spent on its own queries.
    query_duration: Duration,
}

impl CheckSchedule {
    /// Creates a schedule with a requested check, which covers the requests that were made before.
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            phase: CheckPhase::Idle,
            counters: ServerCounters::default(),
            counters_time: now,
            sequence_number: Offset::default(),
            request_due_time: Some(now),
            requested_offset: None,
            checked_offset: Offset::default(),
            checked_counters: ServerCounters::default(),
            last_check_time: now,
            query_duration: Duration::ZERO,
        }
    }

    /// Reads the server's counters for the poll that has fetched `sequence_number`.
    pub async fn update_counters(&mut self, conn: &mut Conn, sequence_number: Offset) -> Result<()> {
        // If no number was skipped, nobody has fetched a watermark.
        let is_consecutive = sequence_number.minor == self.sequence_number.minor + 1;
        self.sequence_number = sequence_number;
        if is_consecutive && self.phase == CheckPhase::Idle && self.counters_time.elapsed() < MAX_COUNTER_AGE {
            return Ok(());
        }
        let counters = ServerCounters::fetch(conn, &self.counters).await?;
        if counters.check_request_count != self.counters.check_request_count {
            self.request_due_time.get_or_insert_with(Instant::now);
        }
        self.counters = counters;
        self.counters_time = Instant::now();
        Ok(())
    }

    /// Starts a check if one is due, and returns whether it did. With `has_backlog`, a check in progress cannot finish,
    /// so it starts again periodically to keep the schema current.
    pub fn start_check_if_due(&mut self, has_backlog: bool) -> bool {
        let elapsed = self.last_check_time.elapsed();
        let periodic_interval =
            (self.query_duration * PERIODIC_INTERVAL_FACTOR).clamp(MIN_PERIODIC_INTERVAL, MAX_PERIODIC_INTERVAL);
        let is_request_due = self.request_due_time.is_some_and(|due_time| due_time <= Instant::now());
        let has_ddl = self.counters.ddl_count != self.checked_counters.ddl_count;
        // Other DDL is frequent on some servers, but after an ALTER the next rows may need a new definition.
        let has_alter = self.counters.removals.alter_count != self.checked_counters.removals.alter_count;
        let is_ddl_due = has_alter || (has_ddl && elapsed > self.query_duration * DDL_INTERVAL_FACTOR);
        let is_due = match self.phase {
            CheckPhase::Idle => is_request_due || is_ddl_due || elapsed > periodic_interval,
            CheckPhase::Draining | CheckPhase::Confirming => has_backlog && elapsed > periodic_interval,
        };
        if !is_due {
            return false;
        }
        if self.request_due_time.take().is_some() || self.requested_offset.is_some() {
            self.requested_offset = Some(self.sequence_number);
        }
        self.phase = CheckPhase::Draining;
        self.checked_counters = self.counters;
        self.last_check_time = Instant::now();
        self.query_duration = Duration::ZERO;
        true
    }

    pub fn add_query_duration(&mut self, duration: Duration) {
        self.query_duration += duration;
    }

    pub fn is_current_check_requested(&self) -> bool {
        self.requested_offset.is_some()
    }

    /// Ends the current check. It is not complete if it has skipped a locked table.
    pub fn finish_check(&mut self, is_complete: bool) {
        self.phase = CheckPhase::Idle;
        self.last_check_time = Instant::now();
        match self.requested_offset.take() {
            Some(offset) if is_complete => self.checked_offset = offset,
            Some(_) => self.request_due_time = Some(Instant::now() + RETRY_DELAY),
            None => {}
        }
    }

    /// Returns whether the next poll must start without delay.
    pub fn has_pending_work(&self) -> bool {
        self.phase != CheckPhase::Idle || self.request_due_time.is_some_and(|due_time| due_time <= Instant::now())
    }

    /// Returns the offset that the current poll proves, if it has reached the end of the status tables.
    pub fn get_proven_offset(&self) -> Offset {
        let has_open_request = self.request_due_time.is_some() || self.requested_offset.is_some();
        if has_open_request { self.checked_offset } else { self.sequence_number }
    }
}
