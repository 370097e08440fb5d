//! Confirms that the entries which appear to differ are wrong, has the lane repair them, and logs the repairs.
//!
//! An entry is wrong only if `replicate wait` would have returned, the entry still differs when it is read over a new
//! connection, it has no dead letter, and the lane has not written it in the meantime. A repair is logged after its
//! batch is committed, which fails if the target was flushed or rolled back.

use std::sync::Arc;

use super::{AuditError, CATCH_UP_TIMEOUT, LaneHandle, dead_letters::DeadLetterFilter};
use crate::{
    codec::datum,
    lane::{AuditWindow, Repair},
    mapping::{TablePlan, describe_key},
    model::{JobFilter, Row, RowBlock, Watermark},
    pipeline::{
        CatchUpWaiter, PipelineSpec,
        comparison::{Comparator, ComparedEntry, Mismatch, MismatchKind},
    },
    sink::FetchedValue,
};

/// The maximum number of entries that one log line names.
const MAX_LOGGED_ENTRIES: usize = 5;

pub struct Repairer {
    pipeline: Arc<PipelineSpec>,
    lane: LaneHandle,
    dead_letters: DeadLetterFilter,
}

impl Repairer {
    pub fn new(pipeline: Arc<PipelineSpec>, lane: LaneHandle) -> Self {
        Self { pipeline, lane, dead_letters: DeadLetterFilter::default() }
    }

    /// Repairs those of `suspects` that are wrong. They were rendered from `rows`, which were read before `watermark`.
    pub async fn rewrite_entries(
        &mut self,
        window: &AuditWindow,
        watermark: Watermark,
        root: &Arc<TablePlan>,
        rows: &Arc<dyn RowBlock>,
        suspects: Vec<ComparedEntry>,
    ) -> Result<(), AuditError> {
        if suspects.is_empty() {
            return Ok(());
        }
        self.wait_until_caught_up(window, watermark).await?;
        let mut scanner = self.pipeline.target.require_scanner()?;
        let comparator = Comparator::new(&window.output, &window.plan, scanner.may_evict().await?);
        let table = &root.selection.table;
        let mut mismatches = Vec::new();
        let mut entries = Vec::new();
        for ComparedEntry { row_index, key, mismatch, .. } in
            comparator.compare_rows(&mut *scanner, root, &**rows).await?
        {
            let Some(mismatch) = mismatch else { continue };
            let is_suspect = suspects.binary_search_by_key(&row_index, |suspect| suspect.row_index).is_ok();
            let row_key = datum::extract_key(Row::new(&**rows, row_index), &table.key).ok().flatten();
            let has_dead_letter = self.dead_letters.contains_entry(window, &key)
                || row_key.is_some_and(|row_key| self.dead_letters.contains_row(&table.name, &row_key));
            if is_suspect && !has_dead_letter {
                entries.push((key.clone(), row_index));
                mismatches.push((key, mismatch));
            }
        }
        self.apply_repair(window, Repair::Write { root: root.clone(), rows: rows.clone(), entries }, mismatches).await
    }

    /// Deletes those of the entries with `keys` that are extra. No row that was read before `watermark` produced them.
    pub async fn delete_entries(
        &mut self,
        window: &AuditWindow,
        watermark: Watermark,
        mut keys: Vec<Vec<u8>>,
    ) -> Result<(), AuditError> {
        // No row produces an ObjectId, so in a shared collection such a document belongs to the application.
        if window.plan.destination.format.merged_fields().is_some() {
            keys.retain(|key| !has_object_id(key));
        }
        if keys.is_empty() {
            return Ok(());
        }
        self.wait_until_caught_up(window, watermark).await?;
        let mut scanner = self.pipeline.target.require_scanner()?;
        let values = scanner.fetch_values(&window.plan.destination, keys.clone()).await?;
        let mut mismatches = Vec::new();
        for (key, value) in keys.into_iter().zip(values) {
            if value != FetchedValue::Missing && !self.dead_letters.contains_entry(window, &key) {
                mismatches.push((key, Mismatch { kind: MismatchKind::Extra, fields: Vec::new() }));
            }
        }
        let keys = mismatches.iter().map(|(key, _)| key.clone()).collect();
        self.apply_repair(window, Repair::Delete(keys), mismatches).await
    }

    /// Waits as `replicate wait` does for the window's output, and then loads the output's dead letters.
    async fn wait_until_caught_up(&mut self, window: &AuditWindow, watermark: Watermark) -> Result<(), AuditError> {
        let job_filter = JobFilter::Outputs(vec![window.output.id.clone()]);
        let mut waiter = CatchUpWaiter::new(self.pipeline.clone(), watermark, job_filter);
        tokio::select! {
            result = tokio::time::timeout(CATCH_UP_TIMEOUT, waiter.wait(|_| {})) => {
                let stored = result.map_err(|_| AuditError::Interrupted)??;
                // The writer skips the writes of an output that it has stopped, so nothing would be repaired.
                let record = stored.as_ref().and_then(|stored| stored.checkpoint.outputs.get(&window.output.id));
                if record.is_some_and(|record| record.stop_reason.is_some()) {
                    return Err(AuditError::Interrupted);
                }
            }
            // This ends only if the window closes, after which the wait has no purpose.
            result = self.lane.wait_until(|_| false) => result?,
        }
        Ok(self.dead_letters.load(&self.pipeline, &window.output.id).await?)
    }

    async fn apply_repair(
        &mut self,
        window: &AuditWindow,
        repair: Repair,
        mut mismatches: Vec<(Vec<u8>, Mismatch)>,
    ) -> Result<(), AuditError> {
        if mismatches.is_empty() {
            return Ok(());
        }
        self.lane.wait_until(|lane| lane.has_capacity()).await?;
        let receipt = self.lane.call(|lane| lane.apply_repair(repair)).await.ok_or(AuditError::Interrupted)?;
        self.lane.wait_until_committed(receipt.batch).await;
        mismatches.retain(|(key, _)| receipt.keys.contains(key));
        if !mismatches.is_empty() {
            let samples = mismatches.iter().take(MAX_LOGGED_ENTRIES);
            let samples: Vec<_> = samples.map(|(key, mismatch)| describe_mismatch(window, key, mismatch)).collect();
            tracing::warn!(
                mapping = window.output.mapping,
                output = window.output.id,
                count = receipt.keys.len(),
                "the audit found mismatched entries and repaired them: {}",
                samples.join(", ")
            );
        }
        Ok(())
    }
}

fn has_object_id(key: &[u8]) -> bool {
    bson::RawDocument::from_bytes(key).is_ok_and(|document| document.get_object_id("_id").is_ok())
}

/// Names the entry with `key` and its differing fields, but not their values.
fn describe_mismatch(window: &AuditWindow, key: &[u8], Mismatch { kind, fields }: &Mismatch) -> String {
    let entry = describe_key(&window.plan.destination.format, key);
    let kind = format!("{kind:?}").to_lowercase();
    let field_names: Vec<_> = fields.iter().map(|difference| difference.field.as_str()).collect();
    if field_names.is_empty() {
        format!("{entry:?} ({kind})")
    } else {
        format!("{entry:?} ({kind} in {field_names:?})")
    }
}
