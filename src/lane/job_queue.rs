//! The queue of pending refresh jobs for one output.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hashbrown::HashSet;

use crate::model::{CascadeEvent, Cursor, Job, Key, Offset, Selector, Task};

/// The maximum number of key values in one query.
const MAX_VALUES_PER_READ: usize = 1_000;
/// Above this many dirty keys, the whole table is read instead, which is cheaper and keeps memory bounded.
pub const MAX_DIRTY_KEYS: usize = 200_000;
/// Above this many keys, the checkpoint stores a full refresh of the output instead of the keys.
pub const MAX_CHECKPOINT_KEYS: usize = 1_000;
/// The maximum number of concurrent `Task::Rows` jobs. A key that matches many rows takes many pages, so later keys
/// are read concurrently with it.
const MAX_CONCURRENT_ROW_JOBS: usize = 8;

pub struct ScheduledJob {
    /// The job's cursor points to the end of the last applied chunk.
    pub job: Job,
    /// An id that is unique within the lane, assigned when the job starts.
    pub id: Option<u64>,
    pub next_read: NextRead,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NextRead {
    Page(Cursor),
    Waiting,
}

impl ScheduledJob {
    fn new(job: Job) -> Self {
        let mut scheduled = Self { job, id: None, next_read: NextRead::Waiting };
        scheduled.rewind();
        scheduled
    }

    pub fn cursor_mut(&mut self) -> Option<&mut Cursor> {
        match &mut self.job.task {
            Task::Load { cursor, .. } | Task::Rows { cursor, .. } => Some(cursor),
            Task::Sweep
            | Task::SweepOrphans
            | Task::Check { .. }
            | Task::Cascade { .. }
            | Task::DelayedDelete { .. } => None,
        }
    }

    /// Resets `next_read` to the job's cursor, so that pages that were read but not applied are read again.
    pub fn rewind(&mut self) {
        let single_page_cursor = matches!(self.job.task, Task::Check { .. }).then(Cursor::default);
        self.next_read = self.cursor_mut().cloned().or(single_page_cursor).map_or(NextRead::Waiting, NextRead::Page);
    }
}

/// The changes to parent rows whose children must still be looked up in a foreign-key index.
#[derive(Default)]
pub struct CascadeQueue {
    /// The events that the current lookup is resolving, sorted by bucket.
    pub in_flight: Vec<CascadeEvent>,
    in_flight_since: Option<Offset>,
    queued: BTreeSet<CascadeEvent>,
    queued_since: Option<Offset>,
    /// The offset since which events have been discarded because there were too many to store, or no usable index.
    pub discarded_since: Option<Offset>,
}

impl CascadeQueue {
    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.queued.is_empty()
    }

    pub fn earliest_offset(&self) -> Option<Offset> {
        [self.in_flight_since, self.queued_since, self.discarded_since].into_iter().flatten().min()
    }

    /// Queues `event`. Returns false if the queue is full.
    #[must_use]
    pub fn push_event(&mut self, event: CascadeEvent, since_offset: Offset) -> bool {
        let has_capacity = self.queued.len() < MAX_DIRTY_KEYS;
        if has_capacity {
            self.queued.insert(event);
            self.queued_since = Some(self.queued_since.map_or(since_offset, |earliest| earliest.min(since_offset)));
        }
        has_capacity
    }

    /// Moves the queued events to `in_flight`, which must be empty.
    pub fn begin_lookup(&mut self) {
        self.in_flight = std::mem::take(&mut self.queued).into_iter().collect();
        self.in_flight_since = self.queued_since.take();
    }

    /// Returns the events in `in_flight` whose parent has `bucket`.
    pub fn find_in_flight_events(&self, bucket: u64) -> impl Iterator<Item = &CascadeEvent> {
        let start = self.in_flight.partition_point(|event| event.bucket < bucket);
        self.in_flight[start..].iter().take_while(move |event| event.bucket == bucket)
    }

    pub fn discard_events(&mut self) {
        *self = Self { discarded_since: self.earliest_offset(), ..Self::default() };
    }

    pub fn finish_lookup(&mut self) {
        self.in_flight = Vec::new();
        self.in_flight_since = None;
    }

    fn build_pending_job(&self) -> Option<Job> {
        let since_offset = self.earliest_offset()?;
        let can_store_events =
            self.discarded_since.is_none() && self.in_flight.len() + self.queued.len() <= MAX_CHECKPOINT_KEYS;
        Some(Job {
            since_offset,
            task: Task::Cascade {
                events: can_store_events.then(|| self.in_flight.iter().chain(&self.queued).cloned().collect()),
            },
        })
    }
}

#[derive(Default)]
pub struct JobQueue {
    pub cascade_queue: CascadeQueue,
    /// Sweeps and loads, which run sequentially.
    pub table_jobs: VecDeque<ScheduledJob>,
    /// Reads of specific rows, which run in round-robin order.
    pub row_jobs: VecDeque<ScheduledJob>,
    dirty_keys: BTreeMap<Selector, HashSet<Key>>,
    dirty_key_count: usize,
    dirty_since: Offset,
}

impl JobQueue {
    /// Adds `job`. A sweep or load is merged into a queued job that covers it and has not started, because that job
    /// will read the same data.
    pub fn enqueue_job(&mut self, job: Job) {
        let is_covered_by = |other: &Task| match (&job.task, other) {
            (Task::Load { .. }, Task::Load { shard: None, condition: None, cursor, .. }) => {
                *cursor == Cursor::default()
            }
            (task, other) => task == other,
        };
        if let Task::Cascade { events: cascade_events } = job.task {
            if !cascade_events.is_some_and(|events| {
                events.into_iter().all(|event| self.cascade_queue.push_event(event, job.since_offset))
            }) {
                self.cascade_queue.discarded_since = Some(job.since_offset);
            }
        } else if job.task.reads_specific_rows() {
            self.row_jobs.push_back(ScheduledJob::new(job));
        } else if let Some(scheduled) =
            self.table_jobs.iter_mut().find(|queued| queued.id.is_none() && is_covered_by(&queued.job.task))
        {
            scheduled.job.since_offset = scheduled.job.since_offset.min(job.since_offset);
        } else {
            self.table_jobs.push_back(ScheduledJob::new(job));
        }
    }

    /// Discards all jobs and dirty keys. Use it when a full refresh supersedes them.
    pub fn clear(&mut self) {
        // Cascade events are kept, because they produce jobs for other outputs.
        *self = Self { cascade_queue: std::mem::take(&mut self.cascade_queue), ..Self::default() };
    }

    /// Returns whether any pending job or dirty key could add an entry.
    pub fn has_pending_writes(&self) -> bool {
        let is_check = |scheduled: &ScheduledJob| matches!(scheduled.job.task, Task::Check { .. });
        self.has_pending_load() || self.dirty_key_count > 0 || !self.row_jobs.iter().all(is_check)
    }

    pub fn has_pending_load(&self) -> bool {
        self.table_jobs.iter().any(|scheduled| matches!(scheduled.job.task, Task::Load { .. }))
    }

    /// Returns the earliest offset among the row jobs and the dirty keys.
    fn earliest_row_offset(&self) -> Option<Offset> {
        self.row_jobs
            .iter()
            .map(|scheduled| scheduled.job.since_offset)
            .chain((self.dirty_key_count > 0).then_some(self.dirty_since))
            .min()
    }

    /// Marks `value` as dirty. If that exceeds `MAX_DIRTY_KEYS`, discards all dirty keys and returns their earliest
    /// offset, at which the caller must schedule a refresh of the whole output.
    #[must_use]
    pub fn mark_key_dirty(&mut self, selector: &Selector, value: Key, since_offset: Offset) -> Option<Offset> {
        self.dirty_since = if self.dirty_key_count == 0 { since_offset } else { since_offset.min(self.dirty_since) };
        let values = match self.dirty_keys.get_mut(selector) {
            Some(values) => values,
            None => self.dirty_keys.entry(selector.clone()).or_default(),
        };
        self.dirty_key_count += usize::from(values.insert(value));
        if self.dirty_key_count <= MAX_DIRTY_KEYS {
            return None;
        }
        self.dirty_keys.clear();
        self.dirty_key_count = 0;
        Some(self.dirty_since)
    }

    /// Adds `entry` to the last unstarted `Task::Check`, or to a new one. Returns false if the queue is full.
    #[must_use]
    pub fn enqueue_check(&mut self, selector: &Selector, value: Key, entry: &[u8], since_offset: Offset) -> bool {
        if let Some(ScheduledJob { id: None, job, .. }) = self.row_jobs.back_mut()
            && let Task::Check { selector: check_selector, values, entries } = &mut job.task
            && check_selector == selector
            && values.len() < MAX_VALUES_PER_READ
        {
            values.push(value);
            entries.push(hex::encode(entry));
            job.since_offset = job.since_offset.min(since_offset);
            return true;
        }
        let has_capacity = self.row_jobs.len() < 2 * MAX_DIRTY_KEYS / MAX_VALUES_PER_READ;
        let task = Task::Check { selector: selector.clone(), values: vec![value], entries: vec![hex::encode(entry)] };
        if has_capacity {
            self.row_jobs.push_back(ScheduledJob::new(Job { since_offset, task }));
        }
        has_capacity
    }

    pub fn has_pending_row_reads(&self) -> bool {
        self.dirty_key_count > 0 || !self.row_jobs.is_empty()
    }

    /// Converts the dirty keys to `Task::Rows` jobs once all earlier such jobs have started.
    /// Until then, repeated changes to the same key are deduplicated.
    pub fn batch_dirty_keys(&mut self) {
        let iter_rows_jobs =
            || self.row_jobs.iter().filter(|scheduled| matches!(scheduled.job.task, Task::Rows { .. }));
        if self.dirty_key_count == 0
            || iter_rows_jobs().count() >= MAX_CONCURRENT_ROW_JOBS
            || iter_rows_jobs().any(|scheduled| scheduled.id.is_none())
        {
            return;
        }
        self.dirty_key_count = 0;
        for (selector, values) in std::mem::take(&mut self.dirty_keys) {
            let mut values: Vec<_> = values.into_iter().collect();
            values.sort_unstable();
            for values in values.chunks(MAX_VALUES_PER_READ) {
                self.enqueue_job(build_rows_job(&selector, values.to_vec(), self.dirty_since));
            }
        }
    }

    pub fn jobs_mut(&mut self) -> impl Iterator<Item = &mut ScheduledJob> {
        self.table_jobs.iter_mut().chain(&mut self.row_jobs)
    }

    pub fn finish_job(&mut self, id: u64) {
        self.table_jobs.retain(|scheduled| scheduled.id != Some(id));
        self.row_jobs.retain(|scheduled| scheduled.id != Some(id));
    }

    /// Resets the offset of all pending work to zero. After a log discontinuity, the old offsets are meaningless.
    pub fn reset_job_offsets(&mut self) {
        self.dirty_since = Offset::default();
        let CascadeQueue { in_flight_since, queued_since, discarded_since, .. } = &mut self.cascade_queue;
        for since_offset in [in_flight_since, queued_since, discarded_since].into_iter().flatten() {
            *since_offset = Offset::default();
        }
        for scheduled in self.jobs_mut() {
            scheduled.job.since_offset = Offset::default();
        }
    }

    /// Returns the pending jobs to store in the checkpoint. Above `MAX_CHECKPOINT_KEYS` keys, the tasks that
    /// `full_refresh` returns replace the row jobs, unless it returns none.
    pub fn collect_pending_jobs(&self, full_refresh: impl FnOnce() -> Vec<Task>) -> Vec<Job> {
        let mut jobs: Vec<_> = self.table_jobs.iter().map(|scheduled| scheduled.job.clone()).collect();
        jobs.extend(self.cascade_queue.build_pending_job());
        let Some(since_offset) = self.earliest_row_offset() else { return jobs };
        let count_values = |scheduled: &ScheduledJob| match &scheduled.job.task {
            Task::Rows { values, .. } | Task::Check { values, .. } => values.len(),
            _ => 0,
        };
        let exceeds_limit =
            self.dirty_key_count + self.row_jobs.iter().map(count_values).sum::<usize>() > MAX_CHECKPOINT_KEYS;
        let replacement_tasks = if exceeds_limit { full_refresh() } else { Vec::new() };
        if !replacement_tasks.is_empty() {
            jobs.extend(replacement_tasks.into_iter().map(|task| Job { since_offset, task }));
        } else {
            jobs.extend(self.row_jobs.iter().map(|scheduled| scheduled.job.clone()));
            let dirty_keys = self.dirty_keys.iter();
            jobs.extend(dirty_keys.map(|(selector, values)| {
                build_rows_job(selector, values.iter().cloned().collect(), self.dirty_since)
            }));
        }
        jobs
    }
}

fn build_rows_job(selector: &Selector, values: Vec<Key>, since_offset: Offset) -> Job {
    Job { since_offset, task: Task::Rows { selector: selector.clone(), values, cursor: Cursor::default() } }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Datum, TableName};

    #[test]
    fn excess_dirty_keys_are_checkpointed_as_full_refresh_if_available() {
        let selector =
            Selector { table: TableName::new("shop", "users"), path: Vec::new(), columns: Vec::new(), join: None };
        let mut job_queue = JobQueue::default();
        for id in 0..=MAX_CHECKPOINT_KEYS as i64 {
            _ = job_queue.mark_key_dirty(&selector, vec![Datum::Int(id)], Offset::default());
        }
        assert_eq!(job_queue.collect_pending_jobs(|| vec![Task::Sweep])[0].task, Task::Sweep);
        let jobs = job_queue.collect_pending_jobs(Vec::new);
        std::assert_matches!(&jobs[0].task, Task::Rows { values, .. } if values.len() == MAX_CHECKPOINT_KEYS + 1);
    }
}
