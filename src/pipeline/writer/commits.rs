//! Prepares and commits checkpoints, to which the writer adds its own pending work.

use std::sync::Arc;

use super::{MAX_ACCEPTED_REQUEST_IDS, WriterError, WriterTask};
use crate::{
    lane::SealedBatch,
    model::{Batch, Checkpoint, Offset, RejectedWrite},
    pipeline::{
        driver::{Repair, WriterEvent},
        retry::retry_until_ok,
    },
    sink::CommitOutcome,
    state::{Lease, StoredCheckpoint},
};

/// A checkpoint of the lane, without the writer's pending work.
#[derive(Clone)]
pub struct BaseCheckpoint {
    pub checkpoint: Checkpoint,
    /// The number of the writer's repairs whose jobs `checkpoint` includes.
    pub scheduled_repair_count: u64,
}

/// The checkpoint of a write request, which is committed once all writes of its batch are stored.
pub struct Completion<'a> {
    pub sealed_batch: &'a SealedBatch,
    pub accepted_request_ids: &'a [String],
    pub scheduled_repair_count: u64,
    /// The batch to pipeline after this one.
    pub next_batch: Option<&'a Arc<Batch>>,
    /// The writes that were rejected in the parts of the batch that are already stored.
    pub earlier_rejected_writes: &'a [RejectedWrite],
}

pub struct PreparedCommit {
    base: BaseCheckpoint,
    pub stored: StoredCheckpoint,
}

impl WriterTask {
    pub(super) fn prepare_commit(&self, mut base: BaseCheckpoint, lease: Lease) -> PreparedCommit {
        let unfenced_writers = &mut base.checkpoint.progress.unfenced_writers;
        for connection_id in &self.unfenced_writers {
            if !unfenced_writers.contains(connection_id) {
                unfenced_writers.push(connection_id.clone());
            }
        }
        let mut checkpoint = base.checkpoint.clone();
        self.repairs.annotate_checkpoint(&mut checkpoint, base.scheduled_repair_count);
        let progress = &mut checkpoint.progress;
        progress.unconfirmed_since =
            progress.unconfirmed_since.into_iter().chain(self.retained_writes.unsettled_since()).min();
        // The records are rewritten unless their pointer is unchanged, and annotating them changes it.
        let committed_outputs = &self.writer.lease_guard.committed.checkpoint.outputs;
        if !Arc::ptr_eq(&checkpoint.outputs, &base.checkpoint.outputs) && checkpoint.outputs == *committed_outputs {
            checkpoint.outputs = committed_outputs.clone();
        }
        PreparedCommit { base, stored: self.writer.lease_guard.prepare_commit(checkpoint, lease) }
    }

    pub(super) fn prepare_renewal(&self) -> PreparedCommit {
        self.prepare_commit(self.base.clone(), self.build_lease())
    }

    /// Records `rejected_writes` as dead letters, and prepares the checkpoint that includes them.
    pub(super) async fn prepare_completion(
        &mut self,
        completion: &Completion<'_>,
        rejected_writes: &[RejectedWrite],
    ) -> Result<PreparedCommit, WriterError> {
        let Completion { sealed_batch, accepted_request_ids, scheduled_repair_count, next_batch, .. } = *completion;
        let rejected_writes = &[completion.earlier_rejected_writes, rejected_writes].concat();
        retry_until_ok!(self.retry, self.writer.dead_letters.record_rejected_writes(sealed_batch, rejected_writes));
        let previous = &self.writer.lease_guard.committed.checkpoint.progress;
        self.retained_writes.record_batch(sealed_batch, rejected_writes, || {
            let job_offsets = previous.pending_jobs.values().flatten().map(|job| job.since_offset);
            let request_offset = (!accepted_request_ids.is_empty()).then(Offset::default);
            job_offsets
                .chain(previous.unconfirmed_since)
                .chain(request_offset)
                .fold(previous.position.offset, Offset::min)
        });
        self.reread_incomplete_outputs(&sealed_batch.checkpoint).await?;

        let mut lease = self.build_lease();
        lease.accepted_request_ids.splice(0..0, accepted_request_ids.iter().cloned());
        lease.accepted_request_ids.truncate(MAX_ACCEPTED_REQUEST_IDS);
        if let Some(next_batch) = next_batch
            && !self.repairs.has_stopped_outputs()
            && !self.failure_history.exceeds_size_limit(next_batch)
        {
            self.writer.sink.hint_next_batch(next_batch);
        }
        Ok(self.prepare_commit(
            BaseCheckpoint { checkpoint: sealed_batch.checkpoint.clone(), scheduled_repair_count },
            lease,
        ))
    }

    pub(super) fn record_commit(&mut self, PreparedCommit { base, stored }: PreparedCommit) {
        self.base = base;
        self.writer.metrics.record_checkpoint(stored.checkpoint, stored.lease.dead_letter_counts);
    }

    /// Commits `commit`. The sink must have no staged batch.
    pub(super) async fn commit_without_batch(&mut self, commit: PreparedCommit) -> Result<(), WriterError> {
        match retry_until_ok!(self.retry, self.writer.lease_guard.commit(&mut *self.writer.sink, &commit.stored).await)
        {
            CommitOutcome::Stored => {
                self.record_commit(commit);
                Ok(())
            }
            _ => Err(WriterError::Superseded),
        }
    }

    pub(super) async fn renew_lease(&mut self) -> Result<(), WriterError> {
        let commit = self.prepare_renewal();
        self.commit_without_batch(commit).await
    }

    /// Asks the lane to refresh `output_id`. Until it has, each checkpoint marks that output as outdated.
    pub(super) fn request_refresh(&mut self, output_id: &str, reason: &'static str) {
        self.repairs.record_request(Some(output_id));
        self.send_event(WriterEvent::RepairRequired(Repair::Refresh { output_id: output_id.to_owned(), reason }));
    }
}
