//! The state of one output in a lane: its compiled plan, the ownership of its entries, and its pending jobs.

use std::sync::Arc;

use super::{indexes::INDEX_MAPPING_NAME, job_queue::JobQueue};
use crate::{
    codec::datum,
    mapping::{ForeignKeyIndex, Output, Plan, TablePlan},
    model::{
        EntryFormat, INDEX_ID_PREFIX, Job, Key, LINKS_ID_PREFIX, Offset, OutputCounters, OutputRecord, Row, Selector,
        Table, TableName, TablePattern, Task, Unavailable,
    },
};

const PARTIAL_ROW_REASON: &str = "a message contains a partial row image";

pub enum OutputStatus {
    /// The definitions of the output's tables have not arrived yet.
    Unplanned,
    /// The plan compiled, but the target must still be scanned for entries that an external writer created.
    CheckingOwnership(Arc<Plan>),
    Live(Arc<Plan>),
    Stopped,
    /// No mapping defines the output any more.
    Retired,
}

/// The definition of an output, which comes either from a mapping or from an internal foreign-key index.
#[derive(Clone)]
pub enum OutputDefinition {
    Mapped(Arc<Output>),
    ForeignKeyIndex(Arc<ForeignKeyIndex>),
}

impl OutputDefinition {
    pub fn table_patterns(&self) -> Vec<TablePattern> {
        match self {
            Self::Mapped(output) => output.list_tables(),
            Self::ForeignKeyIndex(fk_index) => vec![TablePattern(fk_index.table.name.clone())],
        }
    }

    pub fn build_record(&self, plan: &Plan) -> OutputRecord {
        let (mapping, config_hash) = match self {
            Self::Mapped(output) => (output.mapping.as_str(), output.config_hash),
            Self::ForeignKeyIndex(_) => (INDEX_MAPPING_NAME, 0),
        };
        OutputRecord::new(mapping, config_hash, plan.fingerprint, plan.destination.clone())
    }
}

pub struct OutputState {
    pub id: String,
    pub definition: Option<OutputDefinition>,
    /// The output's record in the checkpoint, if it has one.
    pub record: Option<OutputRecord>,
    pub status: OutputStatus,
    /// The offset since which one of its tables has had an unconfirmed schema, or it has been neither live nor stopped.
    pub unconfirmed_since: Option<Offset>,
    pub job_queue: JobQueue,
    pub counters: OutputCounters,
    /// Whether the source's rows can be read for this output.
    pub supports_snapshot: bool,
    /// For a field removal, whether its pending sweep verifies the writes of the previous one.
    pub is_verifying_removal: bool,
}

impl OutputState {
    pub fn new(id: String, definition: Option<OutputDefinition>, record: Option<OutputRecord>) -> Self {
        let status = if definition.is_some() { OutputStatus::Unplanned } else { OutputStatus::Retired };
        let unconfirmed_since = definition.as_ref().map(|_| Offset::default());
        Self {
            id,
            definition,
            record,
            status,
            unconfirmed_since,
            job_queue: JobQueue::default(),
            counters: OutputCounters::default(),
            supports_snapshot: true,
            is_verifying_removal: false,
        }
    }

    pub fn output(&self) -> Option<&Arc<Output>> {
        if let Some(OutputDefinition::Mapped(output)) = &self.definition { Some(output) } else { None }
    }

    pub fn is_fk_index(&self) -> bool {
        self.id.starts_with(INDEX_ID_PREFIX)
    }

    /// Returns whether this stands for links that must be deleted from the target. See `link_migration`.
    pub fn is_links(&self) -> bool {
        self.id.starts_with(LINKS_ID_PREFIX)
    }

    /// Returns the output's record, unless its entries are in the local index.
    pub fn target_record(&self) -> Option<&OutputRecord> {
        if self.is_fk_index() { None } else { self.record.as_ref() }
    }

    pub fn plan(&self) -> Option<&Arc<Plan>> {
        if let OutputStatus::Live(plan) = &self.status { Some(plan) } else { None }
    }

    /// Returns the plan, unless the table definitions that it was compiled from are unconfirmed.
    pub fn confirmed_plan(&self) -> Option<&Arc<Plan>> {
        if self.unconfirmed_since.is_none() { self.plan() } else { None }
    }

    pub fn find_root_plan(&self, table: &TableName) -> Option<&Arc<TablePlan>> {
        let roots = &self.plan()?.roots;
        Some(&roots[roots.binary_search_by_key(&table, |root| &root.selection.table.name).ok()?])
    }

    pub fn entry_format(&self) -> Option<&EntryFormat> {
        self.record.as_ref().map(|record| &record.destination.format)
    }

    pub fn sends_messages(&self) -> bool {
        self.entry_format().is_some_and(EntryFormat::sends_messages)
    }

    /// Returns whether every row must have an entry. If not, missing entries are valid and a sweep deletes all entries.
    pub fn is_warmed(&self) -> bool {
        self.supports_snapshot
            && self.output().map_or(self.definition.is_some(), |output| output.warm)
            && self.record.is_some()
    }

    /// Returns whether the stream must pause because the output is not live or is being swept, and the source does
    /// not support the snapshot that would recover the skipped changes.
    pub fn would_lose_changes(&self) -> bool {
        !self.supports_snapshot
            && match self.status {
                OutputStatus::CheckingOwnership(_) | OutputStatus::Stopped => true,
                OutputStatus::Live(_) => !self.job_queue.table_jobs.is_empty(),
                OutputStatus::Unplanned | OutputStatus::Retired => false,
            }
    }

    /// Returns whether the output's rows come from a query. They exist only for one run of the query, so its sweep and
    /// its load cannot be resumed separately.
    pub fn is_query(&self) -> bool {
        self.output().is_some_and(|output| output.query().is_some())
    }

    /// Logs an error with `reason` and returns true if the output needs a refresh that the source cannot provide.
    pub fn report_if_unrecoverable(&self, reason: &str) -> bool {
        let is_unrecoverable = !self.supports_snapshot && self.entry_format().is_some_and(EntryFormat::owns_entries);
        if is_unrecoverable {
            tracing::error!(output = self.id, "entries may be stale until their rows are sent again: {reason}");
        }
        is_unrecoverable
    }

    /// Returns the tasks that make the output correct from any state, with the load optionally limited to one `shard`.
    /// The sweep runs first, so that the load determines the final state.
    pub fn build_refresh_tasks(&self, shard: Option<TableName>) -> Vec<Task> {
        let is_sweepable = self.supports_snapshot || !self.entry_format().is_some_and(EntryFormat::owns_entries);
        let mut tasks = Vec::new();
        if is_sweepable && !self.sends_messages() {
            tasks.push(Task::Sweep);
        }
        if self.is_warmed() {
            tasks.push(Task::new_load(shard, None));
        }
        tasks
    }

    pub fn enqueue_tasks(&mut self, tasks: impl IntoIterator<Item = Task>, since_offset: Offset) {
        for task in tasks {
            if !self.report_if_unrecoverable(PARTIAL_ROW_REASON) {
                self.job_queue.enqueue_job(Job { since_offset, task });
            }
        }
    }

    /// Removes the rate limit that a command has requested, once no load or sweep is pending.
    pub fn clear_finished_rate_limit(&mut self) {
        if self.counters.max_rows_per_second.is_some()
            && !self
                .job_queue
                .jobs_mut()
                .any(|scheduled| matches!(scheduled.job.task, Task::Load { .. } | Task::Sweep | Task::SweepOrphans))
        {
            self.counters.max_rows_per_second = None;
        }
    }

    pub fn enqueue_full_refresh(&mut self, since_offset: Offset) {
        self.enqueue_tasks(self.build_refresh_tasks(None), since_offset);
    }

    pub fn mark_key_dirty(&mut self, selector: &Selector, value: Key, since_offset: Offset) {
        if !self.report_if_unrecoverable(PARTIAL_ROW_REASON)
            && let Some(since_offset) = self.job_queue.mark_key_dirty(selector, value, since_offset)
        {
            // There are too many dirty keys. Rereading a row deletes its entry only if the row is now filtered out, so
            // a load without a sweep is equivalent when the plan filters out no rows.
            let includes_all_rows =
                self.plan().is_some_and(|plan| !plan.roots.iter().any(|root| root.can_filter_rows()));
            let tasks = if includes_all_rows && self.is_warmed() {
                vec![Task::new_load(None, None)]
            } else {
                self.build_refresh_tasks(None)
            };
            self.enqueue_tasks(tasks, since_offset);
        }
    }

    /// Returns whether a filtered-out row may have the same entry key as a row that has an entry.
    pub fn assumes_unique(&self) -> bool {
        self.output().is_some_and(|output| output.assumes_unique())
    }

    /// Schedules a check that deletes the entries of `rows`, unless some source row produces them at that time.
    pub fn enqueue_entry_checks<'a>(
        &mut self,
        root: &TablePlan,
        rows: impl IntoIterator<Item = Row<'a>>,
        since_offset: Offset,
    ) {
        let table = &root.selection.table;
        // If the entry key does not include the table's key, another row may now produce the same entry key.
        let includes_table_key = table.key.iter().all(|column| root.key_columns.contains(column));
        let columns = if includes_table_key { &table.key } else { &root.key_columns };
        let selector = build_selector(table, columns);
        for row in rows {
            let mut entry = Vec::new();
            let is_handled = match (root.write_key(row, &mut entry), datum::extract_key(row, columns)) {
                (Ok(false) | Err(Unavailable::Invalid(_)), _) => true,
                (Ok(true), Ok(Some(value))) => {
                    self.supports_snapshot && self.job_queue.enqueue_check(&selector, value, &entry, since_offset)
                }
                _ => false,
            };
            if !is_handled {
                self.enqueue_tasks([Task::Sweep], since_offset);
            }
        }
    }

    /// Marks `row` as dirty so that it is read again. If it has no usable key, schedules a full refresh instead.
    pub fn mark_row_dirty(&mut self, root: &TablePlan, selector: &Selector, row: Row<'_>, since_offset: Offset) {
        match datum::extract_key(row, &root.selection.table.key) {
            Ok(Some(key)) if !key.is_empty() => self.mark_key_dirty(selector, key, since_offset),
            _ => self.enqueue_full_refresh(since_offset),
        }
    }
}

/// Builds a selector that finds the rows of the table in `root` by primary key.
pub fn build_key_selector(root: &TablePlan) -> Selector {
    build_selector(&root.selection.table, &root.selection.table.key)
}

pub fn build_selector(table: &Table, columns: &[usize]) -> Selector {
    let columns = columns.iter().map(|column| table.columns[*column].name.clone()).collect();
    Selector { table: table.name.clone(), path: Vec::new(), columns, join: None }
}
