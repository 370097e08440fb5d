//! Interleaves source reads with the change stream. A refresh never overwrites a newer value, and never reads data
//! older than what the lane has already applied.
//!
//! Each read is issued at the lane's position, and the reader waits until that position is visible to queries. From
//! then on, a *window* records the key of each entry that a change writes or deletes. The resulting chunk is held until
//! the stream passes the watermark taken after the read, so every change that the chunk reflects, or could have
//! reflected, has been recorded in the window. The recorded entries keep the value from the change, and the others
//! cannot have changed. Reads are applied in the order in which they are issued, so they cannot overtake each other.
//!
//! A sweep has a single long-lived window, which also records the entries that refreshes write.

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroU64,
    ops::Range,
    sync::Arc,
};

use hashbrown::HashSet;

use super::{
    DeadLetterKind, Lane,
    audit::OpenWindow,
    coalescer::SlotContent,
    job_queue::{NextRead, ScheduledJob},
    output_state::OutputState,
    read_failures::ReadFailure,
    sweep::ActiveSweep,
};
use crate::{
    mapping::{Plan, TablePlan},
    model::{
        Chunk, Cursor, Offset, PageQuery, Position, Row, RowFilter, RowId, Selector, TableName, Task, Watermark,
        WriteCause, hash_entry_key,
    },
};

/// The maximum number of open windows. One chunk is applied while the next is being read.
const MAX_OPEN_WINDOWS: usize = 2;
/// A window with more keys than this is reduced to the keys in its chunk. The stream pauses until the chunk arrives.
const MAX_WINDOW_KEYS: usize = 200_000;

pub struct ReadRequest {
    pub id: u64,
    pub query: PageQuery,
    /// The read must wait until this position is visible to queries.
    pub position: Position,
    /// Whether the read is part of a load, and therefore subject to throttling.
    pub is_load: bool,
    /// The rate limit that replaces the configured one for this read.
    pub max_rows_per_second: Option<NonZeroU64>,
}

struct ReadWindow {
    id: u64,
    output: usize,
    job_id: u64,
    plan: Arc<TablePlan>,
    /// The cursor at which the read starts.
    cursor: Cursor,
    /// The cursor at the start of the job's next table, if it has one.
    next_table: Option<Cursor>,
    /// Whether rows that fail the filter may still have entries, which must then be deleted.
    deletes_filtered_rows: bool,
    /// The hashes of the entry keys that changes have written or deleted since the read was issued.
    written_keys: HashSet<u64>,
    chunk: Option<(Chunk, Watermark)>,
    /// The number of the chunk's rows that earlier batches contain. The job's cursor advances only after the last row.
    applied_row_count: usize,
}

#[derive(Default)]
pub struct Refresher {
    windows: VecDeque<ReadWindow>,
    pub(super) active_sweep: Option<ActiveSweep>,
    pub(super) audit_window: Option<OpenWindow>,
    /// Keyed by output index.
    pub(super) read_failures: BTreeMap<usize, ReadFailure>,
    last_id: u64,
    /// Round-robin state: the index of the last output served, for row jobs (0) and for table jobs (1).
    last_served_outputs: [usize; 2],
    /// Whether the last read served a table job. The two kinds of job alternate.
    was_last_read_load: bool,
}

impl Refresher {
    pub fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Records a write to the entry with key `hash` in all open windows of `output`, including a running sweep's.
    pub fn record_write(&mut self, output: usize, hash: u64) {
        for window in self.windows.iter_mut().filter(|window| window.output == output) {
            window.written_keys.insert(hash);
        }
        if let Some(sweep) = &mut self.active_sweep {
            sweep.record_write(output, hash);
        }
    }

    /// Returns the output index and the job id of read `id`, unless it has been abandoned.
    pub fn find_read(&self, id: u64) -> Option<(usize, u64)> {
        self.windows.iter().find(|window| window.id == id).map(|window| (window.output, window.job_id))
    }

    pub fn has_reads_before(&self, id: u64) -> bool {
        self.windows.front().is_some_and(|window| window.id < id)
    }

    pub fn is_overflowing(&self) -> bool {
        self.windows.iter().any(|window| window.chunk.is_none() && window.written_keys.len() > MAX_WINDOW_KEYS)
    }

    /// Cancels the sweep, the audit's step and all in-flight reads. Each job resumes after its last applied chunk.
    pub fn abandon_all(&mut self, output_states: &mut [OutputState]) {
        self.active_sweep = None;
        self.audit_window = None;
        self.abandon_reads(output_states);
    }

    fn abandon_reads(&mut self, output_states: &mut [OutputState]) {
        for window in std::mem::take(&mut self.windows) {
            for scheduled in output_states[window.output].job_queue.jobs_mut() {
                scheduled.rewind();
            }
        }
    }
}

impl Lane {
    /// Returns the next read to issue, if any. `may_load` is false while loads are throttled.
    pub fn poll_read_request(&mut self, may_load: bool) -> Option<ReadRequest> {
        let windows = &self.refresher.windows;
        if windows.len() >= MAX_OPEN_WINDOWS
            || windows.back().is_some_and(|window| window.chunk.is_none())
            || !self.is_unblocked()
        {
            return None;
        }
        for is_load in [!self.refresher.was_last_read_load, self.refresher.was_last_read_load] {
            for step in 1..=self.output_states.len() {
                let output =
                    (self.refresher.last_served_outputs[usize::from(is_load)] + step) % self.output_states.len();
                if let Some(request) = self.build_read_request(output, is_load, may_load) {
                    self.refresher.last_served_outputs[usize::from(is_load)] = output;
                    self.refresher.was_last_read_load = is_load;
                    return Some(request);
                }
            }
        }
        None
    }

    fn build_read_request(&mut self, output: usize, is_load: bool, may_load: bool) -> Option<ReadRequest> {
        if self.are_reads_paused(output) {
            return None;
        }
        loop {
            let state = &mut self.output_states[output];
            state.confirmed_plan()?;
            state.job_queue.batch_dirty_keys();
            let jobs = if is_load { &state.job_queue.table_jobs } else { &state.job_queue.row_jobs };
            let candidate_count = if is_load { 1 } else { jobs.len() };
            let is_ready = |ScheduledJob { job, next_read, .. }: &ScheduledJob| {
                *next_read != NextRead::Waiting
                    && (may_load || !matches!(job.task, Task::Load { .. }))
                    && (!is_load || self.job_filter.matches(&state.id, &job.task))
            };
            let index = jobs.iter().take(candidate_count).position(is_ready)?;
            let plan = state.plan()?.clone();
            let sends_messages = state.sends_messages();
            let jobs = if is_load { &mut state.job_queue.table_jobs } else { &mut state.job_queue.row_jobs };
            if !is_load {
                jobs.rotate_left(index + 1);
            }
            let scheduled = if is_load { jobs.front_mut() } else { jobs.back_mut() }?;
            let job = *scheduled.id.get_or_insert_with(|| self.refresher.allocate_id());
            let NextRead::Page(cursor) = std::mem::replace(&mut scheduled.next_read, NextRead::Waiting) else {
                return None;
            };
            let Some((root, next_table, filter)) = resolve_page(&plan, &scheduled.job.task, &cursor) else {
                // The job's table no longer exists. Any resulting refresh was scheduled when the table was dropped.
                state.job_queue.finish_job(job);
                self.is_dirty = true;
                continue;
            };
            // From now on the load may skip a row that a change has written, so existing dead letters are superseded.
            // Those of message outputs are not, because a load cannot resend the message of a deleted row.
            if scheduled.job.task.is_full_load() && cursor == Cursor::default() && !sends_messages {
                self.superseded_dead_letters.push((state.id.clone(), DeadLetterKind::Row));
            }
            let is_same_table = cursor.table.as_ref() == Some(&root.selection.table.name);
            let after_key = if is_same_table { cursor.after.clone() } else { None };
            let is_check = matches!(scheduled.job.task, Task::Check { .. });
            let deletes_filtered_rows = match &filter {
                RowFilter::Matching { path, .. } | RowFilter::Joining { path, .. } => {
                    path.is_empty() || !root.key_selection.joins.is_empty()
                }
                RowFilter::All | RowFilter::Where(_) => false,
            };
            let is_load = matches!(filter, RowFilter::All | RowFilter::Where(_));
            let id = self.refresher.allocate_id();
            let written_keys = HashSet::new();
            let selection = if is_check { &root.key_selection } else { &root.selection };
            let query = PageQuery { selection: selection.clone(), filter, after_key };
            let plan = root.clone();
            let window = ReadWindow {
                id,
                output,
                job_id: job,
                plan,
                cursor,
                next_table,
                deletes_filtered_rows,
                written_keys,
                chunk: None,
                applied_row_count: 0,
            };
            self.refresher.windows.push_back(window);
            let max_rows_per_second = self.output_states[output].counters.max_rows_per_second;
            return Some(ReadRequest { id, query, position: self.position.clone(), is_load, max_rows_per_second });
        }
    }

    /// Stores the `chunk` that read `id` returned. It is applied once the stream reaches `watermark`.
    pub fn complete_read(&mut self, id: u64, chunk: Chunk, watermark: Watermark) {
        if let Some((output, job_id)) = self.refresher.find_read(id) {
            self.record_read_success(output, job_id);
        }
        let Some(window) = self.refresher.windows.iter_mut().find(|window| window.id == id) else { return };
        let state = &mut self.output_states[window.output];
        let scheduled = state.job_queue.jobs_mut().find(|scheduled| scheduled.id == Some(window.job_id));
        if let Some((scheduled, next_cursor)) = scheduled.zip(window.compute_next_cursor(&chunk))
            && scheduled.cursor_mut().is_some()
        {
            scheduled.next_read = NextRead::Page(next_cursor);
        }
        let is_same_server = watermark.history_id == self.position.history_id;
        window.chunk = Some((chunk, watermark));
        if !is_same_server {
            self.refresher.abandon_reads(&mut self.output_states);
        }
    }

    /// Handles the failure of read `id`, which is normally retried. If `is_permanent` is set and the read belongs to a
    /// load with an operator's SQL condition, that load is abandoned instead. Returns whether it was abandoned.
    pub fn handle_read_failure(&mut self, id: u64, is_permanent: bool) -> bool {
        let Some(window) = self.refresher.windows.pop_back_if(|window| window.id == id) else { return false };
        let job_queue = &mut self.output_states[window.output].job_queue;
        let has_condition =
            |scheduled: &ScheduledJob| matches!(scheduled.job.task, Task::Load { condition: Some(_), .. });
        let should_abandon =
            is_permanent && job_queue.row_jobs.iter().any(|job| job.id == Some(window.job_id) && has_condition(job));
        if should_abandon {
            job_queue.finish_job(window.job_id);
            self.output_states[window.output].counters.condition_failed = true;
            self.is_dirty = true;
        } else if let Some(scheduled) = job_queue.jobs_mut().find(|scheduled| scheduled.id == Some(window.job_id)) {
            scheduled.next_read = NextRead::Page(window.cursor);
        }
        should_abandon
    }

    /// Moves the chunks whose watermark the stream has reached into the coalescer, while it has capacity.
    pub fn apply_chunks(&mut self) {
        for window in &mut self.refresher.windows {
            window.prune_written_keys();
        }
        while self.has_capacity()
            && let Some(window) = self.refresher.windows.pop_front_if(|window| window.is_ready(&self.position))
        {
            self.apply_chunk(window);
        }
    }

    fn apply_chunk(&mut self, window: ReadWindow) {
        let Some((chunk, _)) = &window.chunk else { return };
        let output = window.output;
        let row_count = chunk.rows.image_count();
        let state = &mut self.output_states[output];
        let Some(scheduled) = state
            .job_queue
            .table_jobs
            .iter_mut()
            .chain(&mut state.job_queue.row_jobs)
            .find(|job| job.id == Some(window.job_id))
        else {
            return;
        };
        // Only loads are split across batches. Specific rows may be swapping values under a unique index.
        let capacity = if matches!(scheduled.job.task, Task::Load { .. }) {
            self.coalescer.remaining_capacity()
        } else {
            row_count
        };
        let rows = window.applied_row_count..row_count.min(window.applied_row_count.saturating_add(capacity));
        let since_offset = scheduled.job.since_offset;
        let (cause, is_new) = match &mut scheduled.job.task {
            Task::Check { entries, .. } => {
                let entries = std::mem::take(entries);
                self.apply_check(&window, chunk, &entries, since_offset);
                // An index entry that a cascade made stale is replaced in the same step.
                if self.output_states[output].is_fk_index() {
                    self.write_rows(&window, rows, WriteCause::Refresh, false, since_offset);
                }
                return;
            }
            Task::Load { shard, condition, cursor, is_scope_empty } => {
                if *cursor == Cursor::default() && rows.start == 0 {
                    state.counters.rows_warmed = 0;
                    state.counters.warm_count += u64::from(shard.is_none() && condition.is_none());
                }
                state.counters.rows_warmed += if rows.end == row_count { row_count as u64 } else { 0 };
                (WriteCause::Load, *is_scope_empty)
            }
            _ => (WriteCause::Refresh, false),
        };
        match (window.compute_next_cursor(chunk), scheduled.cursor_mut()) {
            _ if rows.end < row_count => {}
            (Some(next_cursor), Some(cursor)) => *cursor = next_cursor,
            _ => {
                state.job_queue.finish_job(window.job_id);
                if cause == WriteCause::Load
                    && let Some(record) = &state.record
                {
                    tracing::info!(
                        mapping = record.mapping,
                        output = state.id,
                        rows = state.counters.rows_warmed,
                        "warmed"
                    );
                }
            }
        }
        self.is_dirty = true;
        self.write_rows(&window, rows.clone(), cause, is_new, since_offset);
        if rows.end < row_count {
            self.refresher.windows.push_front(ReadWindow { applied_row_count: rows.end, ..window });
        }
    }

    fn write_rows(
        &mut self,
        window: &ReadWindow,
        rows: Range<usize>,
        cause: WriteCause,
        is_new: bool,
        since_offset: Offset,
    ) {
        let ReadWindow { output, ref plan, chunk: Some((ref chunk, _)), .. } = *window else { return };
        let block = self.coalescer.retain_block(plan, &chunk.rows);
        for index in rows {
            let row = Row::new(&*chunk.rows, index);
            let id = RowId { block, image: index as u32 };
            let content = match plan.passes_filters(row) {
                Ok(true) => SlotContent::Row(id),
                Ok(false) if window.deletes_filtered_rows => SlotContent::Delete,
                Ok(false) => continue,
                Err(reason) => {
                    self.coalescer.reject_row(output, id, reason);
                    SlotContent::Delete
                }
            };
            if matches!(content, SlotContent::Delete) && self.output_states[output].assumes_unique() {
                self.output_states[output].enqueue_entry_checks(plan, [row], since_offset);
                continue;
            }
            match self.coalescer.render_key(output, |out| plan.write_key(row, out)) {
                Ok(Some(key)) if window.written_keys.is_empty() || !window.written_keys.contains(&key.hash) => {
                    if let Some(sweep) = &mut self.refresher.active_sweep {
                        sweep.record_write(output, key.hash);
                    }
                    self.coalescer.set_entry(key, content, cause, is_new);
                }
                Err(reason) if matches!(content, SlotContent::Row(_)) => self.coalescer.reject_row(output, id, reason),
                _ => {}
            }
        }
    }

    fn apply_check(
        &mut self,
        ReadWindow { output, job_id: job, plan, written_keys, .. }: &ReadWindow,
        chunk: &Chunk,
        entries: &[String],
        since_offset: Offset,
    ) {
        self.is_dirty = true;
        self.output_states[*output].job_queue.finish_job(*job);
        // A check must fit in one page, because changes between two pages would be missed. Only values that match
        // several rows can overflow a page, and a sweep is used in that case.
        if chunk.next_key.is_some() {
            return self.output_states[*output].enqueue_tasks([Task::Sweep], since_offset);
        }
        let produced_keys: HashSet<_> = plan.hash_entries(*output, &*chunk.rows, true).collect();
        let is_orphan = |entry: &Vec<u8>| {
            let hash = hash_entry_key(*output, entry);
            !produced_keys.contains(&hash) && !written_keys.contains(&hash)
        };
        let orphan_entries = entries.iter().filter_map(|entry| hex::decode(entry).ok()).filter(is_orphan);
        if self.output_states[*output].is_fk_index() {
            self.delete_index_entries(*output, orphan_entries.collect(), since_offset);
        } else {
            for entry in orphan_entries {
                self.delete_orphan_entry(*output, &entry);
            }
        }
    }
}

impl ReadWindow {
    fn is_ready(&self, position: &Position) -> bool {
        self.chunk.as_ref().is_some_and(|(_, watermark)| position.has_reached(watermark))
    }

    fn compute_next_cursor(&self, chunk: &Chunk) -> Option<Cursor> {
        let table = Some(self.plan.selection.table.name.clone());
        chunk
            .next_key
            .clone()
            .map(|after_key| Cursor { table, after: Some(after_key) })
            .or_else(|| self.next_table.clone())
    }

    /// Bounds `written_keys` by keeping only the chunk's keys. A chunk may be held during a backlog of any length.
    fn prune_written_keys(&mut self) {
        if self.written_keys.len() <= MAX_WINDOW_KEYS {
            return;
        }
        let Some((chunk, _)) = &self.chunk else { return };
        self.written_keys = self
            .plan
            .hash_entries(self.output, &*chunk.rows, false)
            .filter(|hash| self.written_keys.contains(hash))
            .collect();
    }
}

/// Returns the plan of the table that `task` reads at `cursor`, the cursor of the next table, and the row filter.
fn resolve_page<'a>(
    plan: &'a Plan,
    task: &Task,
    cursor: &Cursor,
) -> Option<(&'a Arc<TablePlan>, Option<Cursor>, RowFilter)> {
    fn get_table_name(root: &TablePlan) -> &TableName {
        &root.selection.table.name
    }
    let iter_roots_from =
        |table| plan.roots[plan.roots.partition_point(|root| Some(get_table_name(root)) < table)..].iter();
    match task {
        Task::Load { shard, condition, .. } => {
            let mut roots = iter_roots_from(shard.as_ref().or(cursor.table.as_ref()))
                .take_while(|root| shard.as_ref().is_none_or(|shard| shard == get_table_name(root)));
            let root = roots.next()?;
            let next_table =
                roots.next().map(|next_root| Cursor { table: Some(get_table_name(next_root).clone()), after: None });
            Some((root, next_table, condition.clone().map_or(RowFilter::All, RowFilter::Where)))
        }
        Task::Rows { selector, values, .. } | Task::Check { selector, values, .. } => {
            let Selector { table, path, columns, join } = selector;
            let root = iter_roots_from(Some(table)).next().filter(|root| get_table_name(root) == table)?;
            let leaf_selection = path
                .iter()
                .try_fold(&*root.selection, |selection, join| Some(&selection.joins.get(*join)?.selection))?;
            if let Some(join) = join.filter(|join| *join < leaf_selection.joins.len()) {
                return Some((root, None, RowFilter::Joining { path: path.clone(), join, values: values.clone() }));
            }
            let columns = columns.iter().map(|name| leaf_selection.table.find_column(name)).collect::<Option<_>>()?;
            Some((root, None, RowFilter::Matching { path: path.clone(), columns, values: values.clone() }))
        }
        Task::Sweep | Task::SweepOrphans | Task::Cascade { .. } | Task::DelayedDelete { .. } => None,
    }
}
