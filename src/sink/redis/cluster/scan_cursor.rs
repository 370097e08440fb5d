//! Orders the primaries for a cluster-wide `SCAN`, so that it returns every key that exists for the whole scan.
//!
//! The keys of a migrating slot move only from its owner to the importing node, so importing nodes are scanned last. If
//! a slot's state changes during a pass, its keys may have moved to a node that was already scanned. Such slots are
//! scanned in another pass, until no slot has changed.

use std::sync::Arc;

use super::{
    Cluster,
    nodes::{ClusterTopology, Node, compute_slot},
};
use crate::sink::redis::{error::ClientResult, url::Address};

#[derive(Clone)]
pub struct ClusterScanCursor {
    initial_topology: Arc<ClusterTopology>,
    addresses: Arc<[Address]>,
    address_index: usize,
    /// Whether this pass includes each slot, indexed by slot number. `None` includes all slots.
    slot_mask: Option<Arc<[bool]>>,
}

impl ClusterScanCursor {
    pub fn start_scan(cluster: &mut Cluster) -> ClientResult<Self> {
        Ok(Self::from_topology(cluster.fetch_topology()?, None))
    }

    fn from_topology(initial_topology: ClusterTopology, slot_mask: Option<Arc<[bool]>>) -> Self {
        let data_nodes =
            initial_topology.primaries.iter().map(|primary| &primary.node).filter(|node| node.may_store_keys());
        let (mut non_importers, importers): (Vec<&Node>, Vec<&Node>) =
            data_nodes.partition(|node| node.importing_slots.is_empty());
        // Another process may resume the scan, so the order must not depend on the node that reported the topology.
        non_importers.sort_by(|left, right| left.address.cmp(&right.address));
        // Importing nodes may import from each other, so they are scanned twice if there are several.
        let importers = importers.repeat(importers.len().min(2));
        let addresses = non_importers.into_iter().chain(importers).map(|node| node.address.clone()).collect();
        Self { addresses, initial_topology: Arc::new(initial_topology), address_index: 0, slot_mask }
    }

    /// Moves to the node at `address`, if the scan includes it.
    pub fn skip_to(mut self, address: Option<&Address>) -> Self {
        self.address_index = self.addresses.iter().position(|candidate| Some(candidate) == address).unwrap_or(0);
        self
    }

    pub fn current_address(&self) -> &Address {
        &self.addresses[self.address_index]
    }

    pub fn includes_key(&self, key: &[u8]) -> bool {
        self.slot_mask.as_ref().is_none_or(|slot_mask| slot_mask[usize::from(compute_slot(key))])
    }

    /// Moves to the next node, or starts another pass if slots have changed. Returns `None` at the end of the scan.
    pub fn advance(self, cluster: &mut Cluster) -> ClientResult<Option<Self>> {
        if self.address_index + 1 < self.addresses.len() {
            return Ok(Some(Self { address_index: self.address_index + 1, ..self }));
        }
        let current_topology = cluster.fetch_topology()?;
        // A slot that migrated away and back is detectable only by a change in its owner's epoch.
        let has_regained_slots = |current: &Node| {
            let mut initial_nodes = self.initial_topology.primaries.iter().map(|primary| &primary.node);
            initial_nodes.any(|initial| {
                initial.id == current.id && initial.epoch != current.epoch && initial.slots == current.slots
            })
        };
        let must_rescan_all = current_topology.primaries.iter().any(|primary| has_regained_slots(&primary.node));
        let changed = self
            .initial_topology
            .compute_slot_fingerprints()
            .into_iter()
            .zip(current_topology.compute_slot_fingerprints())
            .map(|(initial, current)| must_rescan_all || initial != current);
        let is_included = |slot: usize| self.slot_mask.as_ref().is_none_or(|slot_mask| slot_mask[slot]);
        let slot_mask: Arc<[bool]> = changed.enumerate().map(|(slot, changed)| changed && is_included(slot)).collect();
        Ok(slot_mask.contains(&true).then(|| Self::from_topology(current_topology, Some(slot_mask))))
    }
}
