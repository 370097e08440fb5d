//! Confines a write failure that repeats to one entry or one output, so that the rest of the lane continues.
//!
//! The batch is bisected, and each part is committed with the previous checkpoint. A crash therefore replays the whole
//! batch. Messages are not idempotent, so they are written last, together with the new checkpoint if possible.
//!
//! A failure is attributed to an entry or an output only if it occurs both before and after a lease renewal, which
//! shows that the server accepts other writes. During an outage, that renewal blocks.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Completion, WriterError, WriterTask,
    attempts::{RetryBudget, WriteFailure, WriteOutcome},
    repairs::{ResumeCondition, StoppedOutput},
};
use crate::{
    model::{Batch, RejectedWrite, RejectedWritePolicy, RetryPolicy, Write},
    pipeline::retry::Retry,
    sink::FailureScope,
};

/// The time for which a batch is retried as a whole, so that a brief fault stops no output and splits no transaction.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// The budget of each round of the grace period. The lease is renewed between rounds.
const GRACE_ROUND: RetryBudget = RetryBudget { attempt_count: 3, duration: Duration::from_secs(1) };
const CONFIRMATION: RetryBudget = RetryBudget::from_attempt_count(2);
const SINGLE_ATTEMPT: RetryBudget = RetryBudget::from_attempt_count(1);
/// The time after which an inferred size limit expires, and after which unclassified errors get a grace period again.
const HISTORY_RETENTION: Duration = Duration::from_secs(600);
/// An output is stopped if this many entries of a batch fail with an unclassified error before any succeeds.
const MAX_FAILED_ENTRIES: usize = 32;

/// What recent failures have shown about the target.
#[derive(Default)]
pub struct FailureHistory {
    isolated_at: Option<Instant>,
    /// The largest batch to send in bytes, and the time when it was inferred.
    size_limit: Option<(usize, Instant)>,
}

impl FailureHistory {
    fn get_size_limit(&self) -> Option<usize> {
        let (max_bytes, inferred_at) = self.size_limit?;
        (inferred_at.elapsed() < HISTORY_RETENTION).then_some(max_bytes)
    }

    pub fn exceeds_size_limit(&self, batch: &Batch) -> bool {
        self.get_size_limit().is_some_and(|max_bytes| batch.estimate_bytes() > max_bytes)
    }

    /// Reduces `batch_size` to the number of entries like those of `batch` that fit within the size limit.
    pub fn limit_batch_size(&self, batch_size: usize, batch: &Batch) -> usize {
        let Some(max_bytes) = self.get_size_limit() else { return batch_size };
        let Some(entry_bytes) = batch.estimate_bytes().checked_div(batch.writes.len()) else { return batch_size };
        batch_size.min(max_bytes * 3 / 4 / entry_bytes).max(1)
    }

    fn record_failure(&mut self, failure: &WriteFailure) {
        if failure.scope != FailureScope::Size {
            self.isolated_at = Some(Instant::now());
        } else if failure.remaining.writes.len() > 1 {
            let max_bytes = failure.remaining.estimate_bytes() / 2;
            tracing::warn!("limiting batches to {max_bytes} bytes: {}", failure.error);
            self.size_limit = Some((max_bytes, Instant::now()));
        }
    }

    /// Returns the time for which a batch that fails with `scope` is retried as a whole.
    fn get_grace_period(&self, scope: FailureScope) -> Duration {
        let has_isolated_recently =
            self.isolated_at.is_some_and(|isolated_at| isolated_at.elapsed() < HISTORY_RETENTION);
        match scope {
            FailureScope::Size => Duration::ZERO,
            FailureScope::Entry if has_isolated_recently => Duration::ZERO,
            _ => GRACE_PERIOD,
        }
    }
}

/// The result of writing one entry by itself.
enum Verdict {
    Stored(Vec<RejectedWrite>),
    EntryFailed(RejectedWrite, WriteFailure),
    OutputFailed(WriteFailure, ResumeCondition),
}

impl WriterTask {
    /// Stores `batch` and then the checkpoint of `completion`, if any. Returns the writes that were rejected. The writes
    /// of stopped outputs are skipped.
    pub(super) async fn store_batch(
        &mut self,
        batch: &Arc<Batch>,
        output_ids: &Arc<[String]>,
        completion: Option<&Completion<'_>>,
    ) -> Result<Vec<RejectedWrite>, WriterError> {
        let mut batch = self.repairs.exclude_stopped_outputs(batch, output_ids);
        if !self.failure_history.exceeds_size_limit(&batch) {
            let start = Instant::now();
            let mut budget = CONFIRMATION;
            loop {
                let failure = match self.write_and_commit(batch, output_ids, completion, budget).await? {
                    WriteOutcome::Stored(rejected_writes) => return Ok(rejected_writes),
                    WriteOutcome::Failed(failure) => failure,
                };
                batch = failure.remaining.clone();
                if start.elapsed() >= self.failure_history.get_grace_period(failure.scope) {
                    self.failure_history.record_failure(&failure);
                    break;
                }
                self.renew_lease().await?;
                budget = GRACE_ROUND;
            }
        }
        let Some(completion) = completion else { return self.store_in_parts(&batch, output_ids).await };
        let is_message = |write: &Write| batch.destination(write.output).format.sends_messages();
        let (messages, entries): (Vec<_>, Vec<_>) = batch.writes.iter().cloned().partition(is_message);
        let mut rejected_writes = self.store_in_parts(&batch.with_writes(entries), output_ids).await?;
        let completion = Completion { earlier_rejected_writes: &rejected_writes, ..*completion };
        let messages = Arc::new(batch.with_writes(messages));
        let rejected_messages = self.store_messages(messages, output_ids, &completion).await?;
        rejected_writes.extend(rejected_messages);
        Ok(rejected_writes)
    }

    /// Stores `messages` and the checkpoint of `completion`, and returns the messages that were rejected. They share one
    /// commit unless they exceed the size limit, or one of them must be isolated.
    async fn store_messages(
        &mut self,
        mut messages: Arc<Batch>,
        output_ids: &Arc<[String]>,
        completion: &Completion<'_>,
    ) -> Result<Vec<RejectedWrite>, WriterError> {
        let mut retry = Retry::new("writing to the target", &self.writer.metrics);
        while !messages.writes.is_empty() && !self.failure_history.exceeds_size_limit(&messages) {
            let failure = match self.write_and_commit(messages, output_ids, Some(completion), CONFIRMATION).await? {
                WriteOutcome::Stored(rejected_writes) => return Ok(rejected_writes),
                WriteOutcome::Failed(failure) => failure,
            };
            messages = failure.remaining.clone();
            if failure.scope != FailureScope::Output {
                self.failure_history.record_failure(&failure);
                break;
            }
            // A message output cannot be stopped, so the lane would wait for it after a bisection too.
            let outputs: BTreeSet<_> = messages.writes.iter().map(|write| write.output).collect();
            let labels: Vec<_> = outputs.into_iter().map(|output| format!("output `{}`", output_ids[output])).collect();
            retry.handle_failure(failure.error.with_context(labels.join(" or "))).await?;
            self.renew_lease().await?;
        }
        let rejected_writes = self.store_in_parts(&messages, output_ids).await?;
        let commit = self.prepare_completion(completion, &rejected_writes).await?;
        self.commit_without_batch(commit).await?;
        Ok(rejected_writes)
    }

    async fn store_in_parts(
        &mut self,
        batch: &Batch,
        output_ids: &Arc<[String]>,
    ) -> Result<Vec<RejectedWrite>, WriterError> {
        let mut writes_by_output = BTreeMap::<usize, Vec<Write>>::new();
        for write in &batch.writes {
            // A failed attempt may have created the entry.
            writes_by_output.entry(write.output).or_default().push(Write { is_new: false, ..write.clone() });
        }
        let mut rejected_writes = Vec::new();
        for (output, writes) in writes_by_output {
            let part = Arc::new(batch.with_writes(writes));
            rejected_writes.extend(self.bisect_output(part, &output_ids[output], output_ids).await?);
        }
        Ok(rejected_writes)
    }

    /// Stores `batch`, whose writes all belong to the output `output_id`, in order and in parts as large as possible.
    async fn bisect_output(
        &mut self,
        batch: Arc<Batch>,
        output_id: &str,
        output_ids: &Arc<[String]>,
    ) -> Result<Vec<RejectedWrite>, WriterError> {
        let mut retry = Retry::new("writing to the target", &self.writer.metrics);
        let mut rejected_writes = Vec::new();
        let mut has_stored_part = false;
        let mut parts = vec![batch];
        while let Some(part) = parts.pop() {
            let verdict = if part.writes.len() == 1 {
                self.judge_entry(&part, output_ids).await?
            } else if self.failure_history.exceeds_size_limit(&part) {
                push_halves(&part, &mut parts);
                continue;
            } else {
                match self.write_and_commit(part.clone(), output_ids, None, SINGLE_ATTEMPT).await? {
                    WriteOutcome::Stored(rejected_in_part) => Verdict::Stored(rejected_in_part),
                    WriteOutcome::Failed(failure) => {
                        self.failure_history.record_failure(&failure);
                        push_halves(&failure.remaining, &mut parts);
                        continue;
                    }
                }
            };
            let (failure, resume_condition) = match verdict {
                Verdict::Stored(rejected_in_part) => {
                    has_stored_part = true;
                    rejected_writes.extend(rejected_in_part);
                    continue;
                }
                Verdict::EntryFailed(rejected_write, failure) => {
                    let fails_every_entry = failure.scope == FailureScope::Entry
                        && !has_stored_part
                        && rejected_writes.len() >= MAX_FAILED_ENTRIES;
                    if !fails_every_entry {
                        rejected_writes.push(rejected_write);
                        continue;
                    }
                    (failure, ResumeCondition::WriteSucceeds)
                }
                Verdict::OutputFailed(failure, resume_condition) => (failure, resume_condition),
            };
            if self.can_reload(output_id) {
                let stopped =
                    StoppedOutput::new(failure.error, failure.remaining, output_ids.clone(), resume_condition);
                self.repairs.stop_output(output_id, stopped);
                return Ok(Vec::new());
            }
            let error = failure.error.with_context(format_args!("output `{output_id}`"));
            retry.handle_failure(error).await?;
            parts.push(part);
        }
        Ok(rejected_writes)
    }

    /// Returns whether a refresh can make up for skipped writes of `output_id`. If not, the lane must wait for them.
    fn can_reload(&self, output_id: &str) -> bool {
        let record = self.base.checkpoint.outputs.get(output_id);
        self.supports_snapshot()
            && record.is_some_and(|record| !record.is_retired && !record.destination.format.sends_messages())
    }

    /// Writes the only entry of `part`, and determines the scope of a failure.
    async fn judge_entry(&mut self, part: &Arc<Batch>, output_ids: &[String]) -> Result<Verdict, WriterError> {
        let failure = match self.write_with_confirmation(part, output_ids).await? {
            WriteOutcome::Stored(rejected_writes) => return Ok(Verdict::Stored(rejected_writes)),
            WriteOutcome::Failed(failure) => failure,
        };
        let write = &part.writes[0];
        let destination = part.destination(write.output);
        if failure.scope == FailureScope::Output {
            return Ok(Verdict::OutputFailed(failure, ResumeCondition::WriteSucceeds));
        }
        if self.writer.sink.probe_destination(destination).await.is_err() {
            // The whole server may have failed since the last renewal.
            self.renew_lease().await?;
            return Ok(Verdict::OutputFailed(failure, ResumeCondition::DestinationRecovers));
        }
        let sends_messages = destination.format.sends_messages();
        if self.writer.rejected_write_policy == RejectedWritePolicy::DeleteEntry && !sends_messages {
            let delete = Arc::new(part.with_writes([Write { value: None, ..write.clone() }]));
            match self.write_with_confirmation(&delete, output_ids).await? {
                WriteOutcome::Stored(_) if write.value.is_none() => return Ok(Verdict::Stored(Vec::new())),
                WriteOutcome::Stored(_) => {}
                WriteOutcome::Failed(failure) => {
                    return Ok(Verdict::OutputFailed(failure, ResumeCondition::WriteSucceeds));
                }
            }
        }
        // A message cannot be retried, because later messages overtake it.
        let retry_policy = if sends_messages { RetryPolicy::Never } else { RetryPolicy::Periodically };
        let rejected_write = RejectedWrite { retry_policy, ..write.to_rejected_write(describe_failure(&failure)) };
        Ok(Verdict::EntryFailed(rejected_write, failure))
    }

    /// Writes `part`. Returns a failure only if it repeats after a lease renewal.
    async fn write_with_confirmation(
        &mut self,
        part: &Arc<Batch>,
        output_ids: &[String],
    ) -> Result<WriteOutcome, WriterError> {
        match self.write_and_commit(part.clone(), output_ids, None, SINGLE_ATTEMPT).await? {
            WriteOutcome::Failed(failure) => {
                self.renew_lease().await?;
                self.write_and_commit(failure.remaining, output_ids, None, CONFIRMATION).await
            }
            stored => Ok(stored),
        }
    }

    /// Retries the failed write of each stopped output, and resumes the outputs for which the cause has gone.
    pub(super) async fn probe_stopped_outputs(&mut self) -> Result<(), WriterError> {
        let active_ids: HashSet<_> = self.base.checkpoint.active_outputs().map(|(id, _)| id.clone()).collect();
        for (output_id, stopped) in self.repairs.list_stopped_outputs() {
            let StoppedOutput { failed_write, output_ids, resume_condition, .. } = stopped;
            let has_recovered = match resume_condition {
                _ if !active_ids.contains(&output_id) => true,
                ResumeCondition::DestinationRecovers => {
                    let destination = failed_write.destination(failed_write.writes[0].output);
                    self.writer.sink.probe_destination(destination).await.is_ok()
                }
                ResumeCondition::WriteSucceeds => {
                    let outcome = self.write_and_commit(failed_write, &output_ids, None, SINGLE_ATTEMPT).await?;
                    matches!(outcome, WriteOutcome::Stored(_))
                }
            };
            if has_recovered {
                self.repairs.resume_output(&output_id);
                self.request_refresh(&output_id, "the target accepts its writes again");
            }
        }
        Ok(())
    }
}

/// Pushes the halves of `part` on the stack `parts`, so that the first half is popped first.
fn push_halves(part: &Batch, parts: &mut Vec<Arc<Batch>>) {
    for half in part.writes.chunks(part.writes.len().div_ceil(2).max(1)).rev() {
        parts.push(Arc::new(part.with_writes(half.iter().cloned())));
    }
}

fn describe_failure(WriteFailure { scope, error, remaining }: &WriteFailure) -> String {
    match scope {
        FailureScope::Size => {
            let context = format!("the target does not accept an entry of {} bytes", remaining.estimate_bytes());
            error.clone().with_context(context).to_string()
        }
        _ => error.to_string(),
    }
}
