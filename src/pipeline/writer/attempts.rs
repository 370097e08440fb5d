//! Writes a batch or a part of one, commits a checkpoint with it, and retries failures within a budget.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Completion, WriterError, WriterTask};
use crate::{
    error::Error,
    model::{Batch, RejectedWrite},
    pipeline::retry::Retry,
    sink::{CommitOutcome, FailureScope},
    state::LEASE_TIMEOUT,
};

/// How long to retry failures that may be specific to the batch. Failures of the whole server are retried indefinitely.
#[derive(Clone, Copy)]
pub struct RetryBudget {
    pub attempt_count: u32,
    pub duration: Duration,
}

impl RetryBudget {
    pub const fn from_attempt_count(attempt_count: u32) -> Self {
        Self { attempt_count, duration: Duration::ZERO }
    }
}

pub enum WriteOutcome {
    /// The batch is stored, except for these writes.
    Stored(Vec<RejectedWrite>),
    Failed(WriteFailure),
}

/// A failure that has exhausted its `RetryBudget`.
pub struct WriteFailure {
    /// Never `FailureScope::Server`.
    pub scope: FailureScope,
    pub error: Error,
    /// The batch without the messages that were delivered.
    pub remaining: Arc<Batch>,
}

struct Attempts {
    retry: Retry,
    budget: RetryBudget,
    /// The number of consecutive failures that count against `budget`, and the time of the first one.
    failure_count: u32,
    first_failed_at: Instant,
}

impl WriterTask {
    /// Writes `batch`, and commits the checkpoint of `completion`. Without one, commits the previous checkpoint again.
    pub(super) async fn write_and_commit(
        &mut self,
        mut batch: Arc<Batch>,
        output_ids: &[String],
        completion: Option<&Completion<'_>>,
        budget: RetryBudget,
    ) -> Result<WriteOutcome, WriterError> {
        // Use a separate `Retry`: a successful lease renewal does not show that writes have recovered.
        let retry = Retry::new("writing to the target", &self.writer.metrics);
        let mut attempts = Attempts { retry, budget, failure_count: 0, first_failed_at: Instant::now() };
        loop {
            let rejected_writes = match self.send_writes(&batch, &mut attempts).await? {
                WriteOutcome::Stored(rejected_writes) => rejected_writes,
                failed => return Ok(failed),
            };
            let commit = match completion {
                Some(completion) => self.prepare_completion(completion, &rejected_writes).await?,
                None => self.prepare_renewal(),
            };
            let outcome = loop {
                let error = match self.writer.lease_guard.commit(&mut *self.writer.sink, &commit.stored).await {
                    Ok(outcome) => break outcome,
                    Err(error) => error,
                };
                let cas_token = Some(commit.stored.cas_token.as_str());
                if let Some(failure) = self.handle_failure(error, &batch, cas_token, &mut attempts).await? {
                    return Ok(WriteOutcome::Failed(failure));
                }
            };
            match outcome {
                CommitOutcome::Stored => {
                    attempts.retry.record_success();
                    self.record_commit(commit);
                    return Ok(WriteOutcome::Stored(rejected_writes));
                }
                CommitOutcome::TypeConflict { outputs } => {
                    batch = self.abandon_batch(&batch);
                    for output in outputs {
                        self.request_refresh(&output_ids[output], "one of its keys held a value of another type");
                    }
                    self.renew_lease().await?;
                }
                CommitOutcome::Superseded | CommitOutcome::Evicted => return Err(WriterError::Superseded),
            }
        }
    }

    async fn send_writes(&mut self, batch: &Arc<Batch>, attempts: &mut Attempts) -> Result<WriteOutcome, WriterError> {
        if batch.writes.is_empty() {
            return Ok(WriteOutcome::Stored(Vec::new()));
        }
        loop {
            // Renew the lease first, because not every target can reject the writes of a superseded writer.
            if self.writer.lease_guard.renewed_at.elapsed() >= LEASE_TIMEOUT / 2 {
                self.renew_lease().await?;
            }
            if std::mem::take(&mut self.has_write_failed) {
                self.wait_for_other_writers().await?;
                continue;
            }
            let error = match self.writer.sink.write_batch(batch).await {
                Ok(rejected_writes) => return Ok(WriteOutcome::Stored(rejected_writes)),
                Err(error) => error,
            };
            self.has_write_failed = true;
            if let Some(failure) = self.handle_failure(error, batch, None, attempts).await? {
                return Ok(WriteOutcome::Failed(failure));
            }
        }
    }

    /// Backs off after `error`, or abandons `batch` and returns the failure if the budget is exhausted. `cas_token`
    /// identifies the checkpoint if `error` occurred during a commit.
    async fn handle_failure(
        &mut self,
        error: Error,
        batch: &Arc<Batch>,
        cas_token: Option<&str>,
        attempts: &mut Attempts,
    ) -> Result<Option<WriteFailure>, WriterError> {
        let scope = self.determine_scope(&error, batch, cas_token).await;
        if scope == FailureScope::Server {
            attempts.failure_count = 0;
        } else {
            if attempts.failure_count == 0 {
                attempts.first_failed_at = Instant::now();
            }
            attempts.failure_count += 1;
            let RetryBudget { attempt_count, duration } = attempts.budget;
            if attempts.failure_count >= attempt_count && attempts.first_failed_at.elapsed() >= duration {
                return Ok(Some(WriteFailure { scope, error, remaining: self.abandon_batch(batch) }));
            }
        }
        attempts.retry.handle_failure(error).await?;
        Ok(None)
    }

    async fn determine_scope(&mut self, error: &Error, batch: &Batch, cas_token: Option<&str>) -> FailureScope {
        if batch.writes.is_empty() {
            return FailureScope::Server;
        }
        let scope = self.writer.sink.classify_failure(error, batch);
        if scope != FailureScope::Size {
            return scope;
        }
        // A closed connection implies a size limit only if the server is reachable and has not applied the batch.
        match self.writer.sink.load_checkpoint().await {
            Ok(Some(stored)) if Some(stored.cas_token.as_str()) != cas_token => FailureScope::Size,
            _ => FailureScope::Server,
        }
    }

    /// Makes the sink discard `batch`, and returns the writes that must be sent again.
    fn abandon_batch(&mut self, batch: &Arc<Batch>) -> Arc<Batch> {
        let delivered_indexes: HashSet<_> = self.writer.sink.abandon_batch().into_iter().collect();
        if delivered_indexes.is_empty() {
            return batch.clone();
        }
        let remaining = batch.writes.iter().enumerate().filter(|(index, _)| !delivered_indexes.contains(index));
        Arc::new(batch.with_writes(remaining.map(|(_, write)| write.clone())))
    }
}
