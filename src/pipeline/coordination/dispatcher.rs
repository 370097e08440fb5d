//! Receives source batches, and acknowledges each one once no older write can be applied on top of it.
//!
//! A process that is suspended or disconnected loses its partitions without being notified. Each process therefore
//! *claims* its partitions in every checkpoint of its consumer slot, revokes the leases of other slots that claim the
//! same partitions, and then has the broker confirm the assignment. It writes only after these steps. The next owner
//! of the partitions thus finds the claim, and revokes this process's lease in the same way.
//!
//! On Redis, revoking the lease fences the writer. On MongoDB, its write can still be applied while its connection is
//! open: it is an *unfenced writer*. While one exists, batches are committed but not acknowledged, and after it
//! disconnects they are all redelivered. The broker stores the resume offset, so this holds even if a process crashes.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::shared_consumer::{SharedConsumer, SlotState};
use crate::{
    error::{Error, Result},
    source::{AckSource, SourceBatch},
};

const UNFENCED_WRITER_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Dispatcher<'a> {
    consumer: &'a SharedConsumer,
    source: &'a mut dyn AckSource,
    /// The sequence number of the last batch.
    sequence: u64,
    /// The shared consumer's term, and the partitions that were claimed in that term.
    claim: (u64, BTreeSet<i32>),
    is_confirmed: bool,
    unfenced_lanes: watch::Receiver<BTreeSet<String>>,
    /// `Some` while acknowledgements are suspended, with the time of the last check for unfenced writers.
    suspension_checked_at: Option<Instant>,
}

/// Clears the current batch however the dispatcher exits, because it may be stale when a lane next reads it.
impl Drop for Dispatcher<'_> {
    fn drop(&mut self) {
        self.consumer.current_batch.send_replace(None);
    }
}

impl<'a> Dispatcher<'a> {
    pub async fn run(
        consumer: &'a SharedConsumer,
        source: &'a mut dyn AckSource,
        on_connected: &mut (dyn FnMut() + Send),
    ) -> Result<()> {
        let sequence = consumer.ack_log.load_sequence()?.max(consumer.commit_status.borrow().0);
        let unfenced_lanes = consumer.unfenced_lanes.subscribe();
        let mut dispatcher = Self {
            consumer,
            source,
            sequence,
            claim: Default::default(),
            is_confirmed: true,
            unfenced_lanes,
            suspension_checked_at: None,
        };
        loop {
            let poll_delay = dispatcher.process_next_batch().await?;
            on_connected();
            if !poll_delay.is_zero() {
                dispatcher.source.wait_for_next_poll(poll_delay).await;
            }
        }
    }

    /// Receives, broadcasts and acknowledges one batch. Returns the delay before the next poll.
    async fn process_next_batch(&mut self) -> Result<Duration> {
        let mut batch = Arc::new(self.source.receive_batch().await?);
        // Repeat both steps if a lane restarts during either of them.
        while !(self.claim_partitions(&batch).await? && self.broadcast_batch(&mut batch).await) {}
        // An unfenced writer that appeared and disconnected since the last check also suspends acknowledgements.
        if self.unfenced_lanes.has_changed().unwrap_or(false) || !self.unfenced_lanes.borrow().is_empty() {
            self.suspend_acknowledgements();
        }
        match self.suspension_checked_at {
            None if batch.requires_ack => {
                self.consumer.ack_log.save_sequence(self.sequence)?;
                self.source.acknowledge_batch().await?;
            }
            Some(checked_at) if checked_at.elapsed() >= UNFENCED_WRITER_POLL_INTERVAL => {
                let has_local_unfenced_writers = !self.unfenced_lanes.borrow().is_empty();
                if !has_local_unfenced_writers && !self.revoke_conflicting_leases(&BTreeSet::new()).await? {
                    return Err(Error::transient("previous writer disconnected; redelivering unacknowledged messages"));
                }
                self.suspension_checked_at = Some(Instant::now());
            }
            _ => {}
        }
        Ok(batch.poll_delay)
    }

    fn suspend_acknowledgements(&mut self) {
        if self.suspension_checked_at.is_none() {
            tracing::warn!(
                "a previous writer is still connected to a target; acknowledgements are suspended until it disconnects"
            );
            self.suspension_checked_at = Some(Instant::now());
        }
    }

    /// Acquires exclusive ownership of the partitions of `batch`. Returns `false` if a lane restarted meanwhile.
    async fn claim_partitions(&mut self, batch: &SourceBatch) -> Result<bool> {
        let term = *self.consumer.term.borrow();
        let partitions = &self.consumer.source_factory.list_partitions(&batch.end_position)?;
        if (term, partitions) != (self.claim.0, &self.claim.1) {
            self.claim = (term, partitions.clone());
            self.is_confirmed = partitions.is_empty();
            if !partitions.is_empty() {
                let change_groups = batch
                    .change_groups
                    .iter()
                    .take(1)
                    .map(|(definitions, _)| (definitions.clone(), Vec::new()))
                    .collect();
                let claim_batch = SourceBatch {
                    change_groups,
                    end_position: batch.end_position.clone(),
                    previous_history_id: batch.previous_history_id.clone(),
                    requires_ack: true,
                    poll_delay: Duration::ZERO,
                };
                if !self.broadcast_batch(&mut Arc::new(claim_batch)).await {
                    return Ok(false);
                } else if self.revoke_conflicting_leases(partitions).await? {
                    self.suspend_acknowledgements();
                }
            }
        }
        if batch.requires_ack && !self.is_confirmed {
            self.is_confirmed = true;
            self.source.confirm_assignment().await?;
        }
        Ok(true)
    }

    /// Revokes the lease of every other consumer slot that claims any of `partitions`. Returns whether any other slot
    /// has an unfenced writer.
    async fn revoke_conflicting_leases(&mut self, partitions: &BTreeSet<i32>) -> Result<bool> {
        let lanes: Vec<_> = self.consumer.slots_by_lane.lock().values().filter_map(Weak::upgrade).collect();
        let mut has_unfenced_writers = false;
        for slot in 0.. {
            let mut slot_state = SlotState::Missing;
            for lane in &lanes {
                slot_state = slot_state.max(lane.revoke_conflicting_lease(slot, partitions).await?);
            }
            match slot_state {
                SlotState::Missing => break,
                SlotState::Fenced => {}
                SlotState::HasUnfencedWriters => has_unfenced_writers = true,
            }
        }
        Ok(has_unfenced_writers)
    }

    /// Sends `batch` to all lanes. If it requires an acknowledgement, waits until every lane has committed it.
    /// Returns `false` if a lane restarts first.
    async fn broadcast_batch(&mut self, batch: &mut Arc<SourceBatch>) -> bool {
        let consumer = self.consumer;
        let term = self.claim.0;
        // Using the clock as a lower bound keeps sequence numbers unique even if the acknowledgement log is lost.
        self.sequence = (self.sequence + 1).max(jiff::Timestamp::now().as_microsecond().unsigned_abs());
        Arc::make_mut(batch).end_position.sequence = self.sequence;
        consumer.commit_status.send_replace((self.sequence, BTreeSet::new()));
        consumer.current_batch.send_replace(Some((term, batch.clone())));
        if !batch.requires_ack {
            return true;
        }
        let mut commit_status = consumer.commit_status.subscribe();
        let mut terms = consumer.term.subscribe();
        let is_committed = tokio::select! {
            _ = commit_status.wait_for(|(_, lanes)| consumer.lane_names.iter().all(|lane| lanes.contains(lane))) => true,
            _ = terms.wait_for(|current_term| *current_term != term) => false,
        };
        consumer.current_batch.send_replace(None);
        is_committed
    }
}
