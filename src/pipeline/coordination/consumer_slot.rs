//! Consumer slots. If a broker partitions its queue among several processes, each process holds the lease of one slot.
//!
//! Slots are numbered from 0 and the lowest free slot is filled first, so they can be listed by loading each in order
//! until one is missing. Entries that any slot owns are owned by all slots.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;

use super::shared_consumer::{ConsumerSlots, SlotState};
use crate::{
    error::Result,
    model::OutputRecord,
    pipeline::PipelineSpec,
    sink::CommitOutcome,
    source::AckSourceFactory,
    state::{LEASE_TIMEOUT, Lease, LeaseGuard, StoredCheckpoint},
};

/// Interval between checks of whether a running peer has released its partitions.
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Gives the process in `local_slot` access to the lane's other consumer slots.
struct PeerSlots {
    pipeline: Arc<PipelineSpec>,
    source_factory: Arc<dyn AckSourceFactory>,
    local_slot: u32,
}

#[async_trait]
impl ConsumerSlots for PeerSlots {
    async fn revoke_conflicting_lease(&self, slot: u32, partitions: &BTreeSet<i32>) -> Result<SlotState> {
        if slot == self.local_slot {
            return Ok(SlotState::Fenced);
        }
        let mut sink = (self.pipeline.open_target)(slot)?.create_sink();
        let start = Instant::now();
        while let Some(stored) = StoredCheckpoint::load(&mut *sink).await? {
            let progress = &stored.checkpoint.progress;
            let is_vacant = stored.lease.holder.is_none();
            if is_vacant || self.source_factory.list_partitions(&progress.position)?.is_disjoint(partitions) {
                let writers = sink.list_unfenced_writers().await?;
                let has_unfenced_writers =
                    writers.keys().any(|writer| is_vacant || progress.unfenced_writers.contains(writer));
                return Ok(if has_unfenced_writers { SlotState::HasUnfencedWriters } else { SlotState::Fenced });
            } else if stored.has_active_holder() && start.elapsed() < LEASE_TIMEOUT {
                // A healthy holder releases the partitions itself.
                tokio::time::sleep(RELEASE_POLL_INTERVAL).await;
                continue;
            }
            let lease = Lease { holder: None, ..stored.lease.clone() };
            let mut lease_guard = LeaseGuard::new(Some(&stored), stored.checkpoint.clone(), lease.clone());
            let revoked_checkpoint = lease_guard.prepare_commit(stored.checkpoint, lease);
            if lease_guard.commit(&mut *sink, &revoked_checkpoint).await? == CommitOutcome::Stored {
                tracing::warn!(
                    "revoked the lease of consumer slot {slot} on target `{}`: it still held some of partitions {:?}",
                    self.pipeline.id,
                    partitions
                );
            }
        }
        Ok(SlotState::Missing)
    }
}

/// Registers this lane's other consumer slots with the shared consumer until the returned value is dropped.
pub fn register_peer_slots(pipeline: &Arc<PipelineSpec>, local_slot: u32) -> Option<Arc<dyn ConsumerSlots>> {
    let shared_consumer =
        pipeline.shared_consumer.as_ref().filter(|shared_consumer| shared_consumer.is_partitioned())?;
    let source_factory = shared_consumer.source_factory.clone();
    let slots: Arc<dyn ConsumerSlots> = Arc::new(PeerSlots { pipeline: pipeline.clone(), source_factory, local_slot });
    shared_consumer.register_slots(&pipeline.id.name(), Arc::downgrade(&slots));
    Some(slots)
}

/// Loads the checkpoint of each consumer slot. The result is empty unless the source is partitioned.
async fn load_slots(pipeline: &PipelineSpec) -> Result<Vec<StoredCheckpoint>> {
    let mut slots = Vec::new();
    while pipeline.is_partitioned()
        && let Some(stored) =
            StoredCheckpoint::load(&mut *(pipeline.open_target)(slots.len() as u32)?.create_sink()).await?
    {
        slots.push(stored);
    }
    Ok(slots)
}

/// Returns the latest lease renewal by another consumer. Until that time, that consumer may have written any entry.
pub async fn fetch_last_peer_renewal(pipeline: &PipelineSpec) -> Result<Option<jiff::Timestamp>> {
    let slots = load_slots(pipeline).await?;
    Ok(slots.iter().filter(|slot| !pipeline.has_dead_letters_of(slot)).map(|slot| slot.lease.renewed_at).max())
}

fn find_local_slot(pipeline: &PipelineSpec, slots: &[StoredCheckpoint]) -> Option<usize> {
    slots.iter().position(|slot| slot.has_active_holder() && pipeline.has_dead_letters_of(slot))
}

/// Selects the slot that this state directory is running, or else the lowest free slot, or else a new slot.
pub async fn select_free_slot(pipeline: &PipelineSpec) -> Result<u32> {
    let slots = load_slots(pipeline).await?;
    Ok(find_local_slot(pipeline, &slots)
        .or(slots.iter().position(|slot| !slot.has_active_holder()))
        .unwrap_or(slots.len()) as u32)
}

/// Returns the pipeline of a consumer slot that has a running holder, or `pipeline` if there is none.
pub async fn select_active_slot(pipeline: &Arc<PipelineSpec>) -> Arc<PipelineSpec> {
    let slots = load_slots(pipeline).await.unwrap_or_default();
    let slot = find_local_slot(pipeline, &slots).or(slots.iter().position(StoredCheckpoint::has_active_holder));
    slot.and_then(|slot| pipeline.with_slot(slot as u32).ok()).unwrap_or_else(|| pipeline.clone())
}

pub async fn load_slot_output_records(pipeline: &PipelineSpec) -> Result<Vec<OutputRecord>> {
    Ok(load_slots(pipeline).await?.iter().flat_map(|slot| slot.checkpoint.outputs.values().cloned()).collect())
}
