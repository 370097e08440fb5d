//! Writes the entries of dead letters again, on request or because the cause of their rejection may have gone.

use std::{collections::BTreeMap, time::Instant};

use super::{WriterError, WriterTask};
use crate::{
    model::{Action, Checkpoint, Offset, Request},
    pipeline::{
        driver::{Repair, WriterEvent},
        retry::retry_until_ok,
    },
    state::dead_letter::DeadLetter,
};

impl WriterTask {
    /// Replays the stored writes of the dead letters `letter_ids`. This is safe between two batches, where each
    /// unresolved dead letter is newer than its entry and older than all future writes.
    pub(super) async fn replay_dead_letters(&mut self, letter_ids: &[String]) -> Result<(), WriterError> {
        let sealed_batch =
            retry_until_ok!(self.retry, self.writer.dead_letters.build_replay_batch(letter_ids, &self.base.checkpoint));
        let rejected_writes = self.store_batch(&sealed_batch.batch, &sealed_batch.output_ids, None).await?;
        retry_until_ok!(self.retry, self.writer.dead_letters.record_rejected_writes(&sealed_batch, &rejected_writes));
        self.retained_writes.record_batch(&sealed_batch, &rejected_writes, Offset::default);
        retry_until_ok!(self.retry, self.writer.dead_letters.resolve_obsolete(&sealed_batch, &rejected_writes));
        Ok(())
    }

    /// Writes the retained writes that are due, and resolves the dead letters of those that succeed.
    pub(super) async fn retry_retained_writes(&mut self) -> Result<(), WriterError> {
        let start = Instant::now();
        let sealed_batch = self.retained_writes.build_retry_batch(&self.base.checkpoint);
        let rejected_writes = self.store_batch(&sealed_batch.batch, &sealed_batch.output_ids, None).await?;
        self.retained_writes.record_retry(&sealed_batch, &rejected_writes, start.elapsed());
        retry_until_ok!(self.retry, self.writer.dead_letters.resolve_obsolete(&sealed_batch, &rejected_writes));
        self.reread_incomplete_outputs(&sealed_batch.checkpoint).await?;
        self.renew_lease().await
    }

    /// Retries the retryable dead letters of earlier processes, whose retained writes are gone.
    pub(super) async fn recover_retryable_dead_letters(&mut self) -> Result<(), WriterError> {
        let dead_letters = retry_until_ok!(self.retry, self.writer.dead_letters.list_retryable());
        if dead_letters.is_empty() {
            return Ok(());
        }
        if self.supports_snapshot() {
            self.request_rereads(dead_letters);
            return Ok(());
        }
        let letter_ids: Vec<_> = dead_letters.into_iter().map(|dead_letter| dead_letter.id).collect();
        self.replay_dead_letters(&letter_ids).await
    }

    /// Rereads the rows of the retryable dead letters whose writes are not retained, as of `checkpoint`.
    pub(super) async fn reread_incomplete_outputs(&mut self, checkpoint: &Checkpoint) -> Result<(), WriterError> {
        let output_ids = self.retained_writes.take_incomplete_outputs(checkpoint);
        if !output_ids.is_empty() && self.supports_snapshot() {
            let mut dead_letters = retry_until_ok!(self.retry, self.writer.dead_letters.list_retryable());
            dead_letters.retain(|dead_letter| output_ids.contains(&dead_letter.output));
            self.request_rereads(dead_letters);
        }
        Ok(())
    }

    fn request_rereads(&mut self, dead_letters: Vec<DeadLetter>) {
        let mut keys_by_table = BTreeMap::<_, Vec<_>>::new();
        for DeadLetter { output, row, .. } in dead_letters {
            if let Some((table, key)) = row {
                keys_by_table.entry((output, table)).or_default().push(key);
            }
        }
        for ((output, table), keys) in keys_by_table {
            self.repairs.record_request(None);
            let request = Request { output, action: Action::Rows { table, keys } };
            self.send_event(WriterEvent::RepairRequired(Repair::Request(request)));
        }
    }
}
