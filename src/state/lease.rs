//! Acquires and holds a lane's lease. Every commit is a compare-and-swap, so the process that committed the last
//! checkpoint is the lane's only writer.
//!
//! The lease only prevents writers from alternating, and needs no shared clock. A candidate acquires it after observing
//! an unchanged checkpoint for `LEASE_TIMEOUT`, and the holder commits more often than that. Time during which the
//! candidate could not poll does not count: while the target elects a primary, the holder cannot commit either.

use std::time::{Duration, Instant};

use super::checkpoint::{FORMAT_VERSION, Lease, StoredCheckpoint};
use crate::{
    error::Result,
    model::Checkpoint,
    sink::{CommitOutcome, Sink},
};

pub const LEASE_TIMEOUT: Duration = Duration::from_secs(5);
pub const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Decides when this process may acquire one lane's lease.
pub struct LeaseCandidate {
    pub instance_id: String,
    /// `instance_id/process_id` of this process.
    pub holder_id: String,
    /// Whether this process has ever held the lease. Until then, a holder with the same `instance_id` must be a dead
    /// process, because this process holds the state directory's lock.
    has_held_lease: bool,
    observation: Option<TokenObservation>,
}

/// Measures how long the checkpoint's CAS token has been observed unchanged.
struct TokenObservation {
    cas_token: String,
    unchanged_duration: Duration,
    polled_at: Instant,
}

impl LeaseCandidate {
    pub fn new(instance_id: String, process_id: &str) -> Self {
        Self { holder_id: format!("{instance_id}/{process_id}"), instance_id, has_held_lease: false, observation: None }
    }

    pub fn can_acquire(&mut self, stored: Option<&StoredCheckpoint>) -> bool {
        let Some((stored, holder)) = stored.and_then(|stored| Some((stored, stored.lease.holder.as_ref()?))) else {
            return true;
        };
        if *holder == self.holder_id || !self.has_held_lease && holder.split('/').next() == Some(&self.instance_id) {
            return true;
        }
        if self.observation.is_none() {
            tracing::info!("another process holds the lease; standing by");
        }
        self.observation.take_if(|observation| observation.cas_token != stored.cas_token);
        let polled_at = Instant::now();
        let observation = self.observation.get_or_insert_with(|| TokenObservation {
            cas_token: stored.cas_token.clone(),
            unchanged_duration: Duration::ZERO,
            polled_at,
        });
        observation.unchanged_duration += (polled_at - observation.polled_at).min(RENEWAL_INTERVAL);
        observation.polled_at = polled_at;
        observation.unchanged_duration >= stored.lease.timeout()
    }

    pub fn record_acquisition(&mut self) {
        self.has_held_lease = true;
        self.observation = None;
    }
}

/// A held lease, with the checkpoint that this writer last committed.
pub struct LeaseGuard {
    pub committed: StoredCheckpoint,
    /// The time when the last successful commit was sent.
    pub renewed_at: Instant,
    /// The CAS token that the target is expected to have.
    expected_cas_token: Option<String>,
    /// Whether the target has every part of `committed`, so that unchanged parts can be omitted.
    has_all_parts: bool,
}

impl LeaseGuard {
    /// Prepares to replace `existing`. The lease is not held until the first `commit` succeeds.
    pub fn new(existing: Option<&StoredCheckpoint>, checkpoint: Checkpoint, lease: Lease) -> Self {
        let stored = StoredCheckpoint {
            cas_token: String::new(),
            lease: Lease { version: FORMAT_VERSION, ..lease },
            checkpoint,
        };
        Self {
            committed: stored,
            renewed_at: Instant::now(),
            expected_cas_token: existing.map(|existing| existing.cas_token.clone()),
            has_all_parts: false,
        }
    }

    /// Builds the next checkpoint to commit, with a new CAS token. Every retry of `commit` must pass the same value.
    pub fn prepare_commit(&self, checkpoint: Checkpoint, lease: Lease) -> StoredCheckpoint {
        let lease = Lease { renewed_at: jiff::Timestamp::now(), ..lease };
        StoredCheckpoint { cas_token: format!("{:032x}", fastrand::u128(..)), lease, checkpoint }
    }

    /// Commits `next`. Never returns `CommitOutcome::Evicted` for a checkpoint that it can store again.
    pub async fn commit(&mut self, sink: &mut dyn Sink, next: &StoredCheckpoint) -> Result<CommitOutcome> {
        loop {
            let record = next.encode(self.has_all_parts.then_some(&self.committed.checkpoint));
            // An unsuccessful commit may store its parts, so the next one must replace all of them.
            self.has_all_parts = false;
            let sent_at = Instant::now();
            match sink.commit_checkpoint(self.expected_cas_token.as_deref(), &record).await? {
                CommitOutcome::Stored => {
                    *self = Self {
                        committed: next.clone(),
                        renewed_at: sent_at,
                        expected_cas_token: Some(record.cas_token),
                        has_all_parts: true,
                    };
                    return Ok(CommitOutcome::Stored);
                }
                CommitOutcome::Evicted if self.expected_cas_token.is_some() => self.expected_cas_token = None,
                outcome => return Ok(outcome),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_observed_time_counts_toward_lease_expiry() {
        let lease = Lease { holder: Some("other/1".into()), ..Lease::default() };
        let stored = StoredCheckpoint { cas_token: "a".into(), lease, checkpoint: Checkpoint::default() };
        let mut candidate = LeaseCandidate::new("own".into(), "1");
        assert!(!candidate.can_acquire(Some(&stored)));
        let mut poll_after = |delay| {
            candidate.observation.as_mut().unwrap().polled_at -= delay;
            candidate.can_acquire(Some(&stored))
        };
        assert!(!poll_after(2 * LEASE_TIMEOUT));
        assert_eq!([(); 4].map(|()| poll_after(RENEWAL_INTERVAL)), [false, false, false, true]);
    }

    #[test]
    fn consecutive_takeovers_double_lease_timeout() {
        let timeout_seconds =
            [0, 1, 2, 3, 255].map(|takeover_count| Lease { takeover_count, ..Lease::default() }.timeout().as_secs());
        assert_eq!(timeout_seconds, [5, 5, 10, 20, 320]);
    }
}
