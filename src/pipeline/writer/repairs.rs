//! Tracks the work that the writer knows of before the lane does: stopped outputs and requested repairs.
//!
//! The lane seals checkpoints ahead of the writer, so they do not include this work. The writer adds it to each
//! checkpoint that it commits. After a crash the affected outputs are therefore reloaded, and `wait` does not return.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    error::Error,
    model::{Batch, Checkpoint, Offset, OutputRecord},
};

#[derive(Default)]
pub struct PendingRepairs {
    stopped_outputs: BTreeMap<String, StoppedOutput>,
    /// The number of repairs that the writer has requested from the lane.
    requested_count: u64,
    /// For each output that was asked to refresh, the value of `requested_count` after its latest request.
    requested_refreshes: BTreeMap<String, u64>,
}

/// An output whose writes are skipped, because the target refuses them.
#[derive(Clone)]
pub struct StoppedOutput {
    error: Error,
    /// A batch with one write, which is the latest for the key that the target refused.
    pub failed_write: Arc<Batch>,
    /// The output IDs of `failed_write`, by output index.
    pub output_ids: Arc<[String]>,
    pub resume_condition: ResumeCondition,
}

#[derive(Clone, Copy)]
pub enum ResumeCondition {
    /// `StoppedOutput::failed_write` is stored.
    WriteSucceeds,
    /// `Sink::probe_destination` succeeds.
    DestinationRecovers,
}

impl StoppedOutput {
    pub fn new(
        error: Error,
        failed_write: Arc<Batch>,
        output_ids: Arc<[String]>,
        resume_condition: ResumeCondition,
    ) -> Self {
        let error = error.with_context("the target refuses its writes");
        Self { error, failed_write, output_ids, resume_condition }
    }
}

impl PendingRepairs {
    pub fn stop_output(&mut self, output_id: &str, stopped: StoppedOutput) {
        tracing::error!(output = output_id, "stopped: {}", stopped.error);
        self.stopped_outputs.insert(output_id.to_owned(), stopped);
    }

    /// Stops skipping the writes of `output_id`. The caller must request its refresh before the next commit.
    pub fn resume_output(&mut self, output_id: &str) {
        self.stopped_outputs.remove(output_id);
    }

    pub fn has_stopped_outputs(&self) -> bool {
        !self.stopped_outputs.is_empty()
    }

    pub fn list_stopped_outputs(&self) -> BTreeMap<String, StoppedOutput> {
        self.stopped_outputs.clone()
    }

    /// Records that a repair was sent to the lane. `refreshed_output_id` is set if it refreshes a whole output.
    pub fn record_request(&mut self, refreshed_output_id: Option<&str>) {
        self.requested_count += 1;
        if let Some(output_id) = refreshed_output_id {
            self.requested_refreshes.insert(output_id.to_owned(), self.requested_count);
        }
    }

    /// Returns `batch` without the writes of stopped outputs.
    pub fn exclude_stopped_outputs(&mut self, batch: &Arc<Batch>, output_ids: &Arc<[String]>) -> Arc<Batch> {
        if self.stopped_outputs.is_empty() {
            return batch.clone();
        }
        let mut remaining_writes = Vec::new();
        for write in &batch.writes {
            let Some(stopped) = self.stopped_outputs.get_mut(&output_ids[write.output]) else {
                remaining_writes.push(write.clone());
                continue;
            };
            if batch.key(write) == stopped.failed_write.key(&stopped.failed_write.writes[0]) {
                stopped.failed_write = Arc::new(batch.with_writes([write.clone()]));
                stopped.output_ids = output_ids.clone();
            }
        }
        Arc::new(batch.with_writes(remaining_writes))
    }

    /// Adds the pending work to `checkpoint`, which the lane sealed after it had scheduled `scheduled_count` repairs.
    pub fn annotate_checkpoint(&self, checkpoint: &mut Checkpoint, scheduled_count: u64) {
        for (output_id, stopped) in &self.stopped_outputs {
            if let Some(record) = Arc::make_mut(&mut checkpoint.outputs).get_mut(output_id) {
                record.set_stop_reason(&stopped.error);
            }
        }
        if scheduled_count == self.requested_count {
            return;
        }
        checkpoint.progress.unconfirmed_since = Some(Offset::default());
        for (output_id, _) in self.requested_refreshes.iter().filter(|(_, count)| **count > scheduled_count) {
            if let Some(record) = Arc::make_mut(&mut checkpoint.outputs).get_mut(output_id) {
                record.fingerprint = OutputRecord::INVALID_FINGERPRINT;
            }
        }
    }
}
