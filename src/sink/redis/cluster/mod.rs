//! A Redis Cluster client: one connection per primary, and the map from slots to primaries.
//!
//! A proxy that hides its shards behind one endpoint, as Redis Enterprise does, is treated as a cluster whose only
//! primary owns every slot.

mod batch;
mod commit;
mod fence;
mod markers;
mod nodes;
mod routing;
mod scan_cursor;
mod seed_nodes;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use redis::{InfoDict, RedisResult};

use self::nodes::{ClusterTopology, Node, Primary, SLOT_COUNT};
pub use self::{
    commit::ClusterCommitState, fence::check_cluster_permissions, markers::is_checkpoint_of_proxy, nodes::compute_slot,
    scan_cursor::ClusterScanCursor, seed_nodes::SeedNodes,
};
use super::{
    connection::{Connection, EvictionStats},
    error::ClientResult,
    url::{Address, ConnectionSettings},
};
use crate::error::Error;

pub struct Cluster {
    settings: ConnectionSettings,
    seed_nodes: Arc<SeedNodes>,
    timeout: Duration,
    is_proxy: bool,
    /// Append-only, so that a peer index always refers to the same address.
    peers: Vec<Peer>,
    peer_indexes: HashMap<Address, usize>,
    /// The index of the peer to try first, for each slot.
    slot_owners: Vec<usize>,
    /// When the lease holder last refreshed the topology, or `None` if the topology is known to have changed since.
    topology_refreshed_at: Option<Instant>,
}

struct Peer {
    address: Address,
    connection: Option<Connection>,
    /// Whether `connection` is fenced, so that entries may be written through it. See the `fence` module.
    is_fenced: bool,
}

impl Cluster {
    /// Loads the slot map through `connection`. Fails if the node's id differs from `expected_node_id`.
    pub fn from_connection(
        connection: Connection,
        expected_node_id: Option<&str>,
        settings: &ConnectionSettings,
        seed_nodes: &Arc<SeedNodes>,
        timeout: Duration,
    ) -> ClientResult<Self> {
        Self::new(connection, settings, seed_nodes, timeout).load_slot_map(expected_node_id)
    }

    /// Creates a client for a server that has refused a transaction across slots. It is a proxy unless it lists nodes.
    pub fn from_sharded_endpoint(
        mut connection: Connection,
        settings: &ConnectionSettings,
        seed_nodes: &Arc<SeedNodes>,
        timeout: Duration,
    ) -> ClientResult<Self> {
        let is_proxy =
            connection.run(|connection| match redis::cmd("CLUSTER").arg("NODES").exec(&mut connection.inner) {
                Err(error) if error.code().is_some() => Ok(true),
                reply => reply.map(|()| false),
            })?;
        Self { is_proxy, ..Self::new(connection, settings, seed_nodes, timeout) }.load_slot_map(None)
    }

    fn new(
        connection: Connection,
        settings: &ConnectionSettings,
        seed_nodes: &Arc<SeedNodes>,
        timeout: Duration,
    ) -> Self {
        let address = connection.address.clone();
        Self {
            is_proxy: false,
            settings: settings.clone(),
            seed_nodes: seed_nodes.clone(),
            timeout,
            peers: vec![Peer { address: address.clone(), connection: Some(connection), is_fenced: false }],
            peer_indexes: HashMap::from([(address, 0)]),
            slot_owners: vec![0; SLOT_COUNT],
            topology_refreshed_at: None,
        }
    }

    fn load_slot_map(mut self, expected_node_id: Option<&str>) -> ClientResult<Self> {
        let address = self.peers[0].address.clone();
        let nodes = self.fetch_nodes(&address)?;
        let has_unexpected_id = |node: &Node| {
            node.has_flag("myself") && expected_node_id.is_some_and(|expected_node_id| expected_node_id != node.id)
        };
        if nodes.iter().any(has_unexpected_id) || nodes.iter().all(|node| node.slots.is_empty()) {
            return Err(build_membership_error(&address).into());
        }
        self.seed_nodes.update_discovered_nodes(&nodes);
        for node in &nodes {
            self.update_slot_owners(node);
        }
        Ok(self)
    }

    pub fn is_proxy(&self) -> bool {
        self.is_proxy
    }

    pub fn set_timeout(&mut self, timeout: Duration) -> ClientResult<()> {
        self.timeout = timeout;
        self.peers
            .iter_mut()
            .flat_map(|peer| &mut peer.connection)
            .try_for_each(|connection| connection.set_timeout(timeout))
    }

    fn get_or_add_peer(&mut self, address: &Address) -> usize {
        *self.peer_indexes.entry(address.clone()).or_insert_with(|| {
            self.peers.push(Peer { address: address.clone(), connection: None, is_fenced: false });
            self.peers.len() - 1
        })
    }

    fn update_slot_owners(&mut self, node: &Node) {
        let peer_index = self.get_or_add_peer(&node.address);
        if let Some(alias) = &node.alias {
            self.peer_indexes.insert(alias.clone(), peer_index);
        }
        for slot in node.slots.iter().cloned().flatten() {
            self.slot_owners[usize::from(slot)] = peer_index;
        }
    }

    /// Runs `operation` on the peer at `peer_index`, connecting if necessary. An error drops the connection.
    fn run_on_peer<T>(
        &mut self,
        peer_index: usize,
        operation: impl FnOnce(&mut Connection) -> RedisResult<T>,
    ) -> ClientResult<T> {
        let Peer { address, connection, is_fenced } = &mut self.peers[peer_index];
        let result = match connection {
            Some(connection) => connection.run(operation),
            None => connection.insert(Connection::connect(&self.settings, address, self.timeout)?).run(operation),
        };
        if result.is_err() {
            *connection = None;
            *is_fenced = false;
        }
        result
    }

    pub fn run_on_node<T>(
        &mut self,
        address: &Address,
        operation: impl FnOnce(&mut Connection) -> RedisResult<T>,
    ) -> ClientResult<T> {
        let peer_index = self.get_or_add_peer(address);
        self.run_on_peer(peer_index, operation)
    }

    fn fetch_nodes(&mut self, address: &Address) -> ClientResult<Vec<Node>> {
        if self.is_proxy {
            return Ok(vec![Node::from_proxy_address(address)]);
        }
        let text: String =
            self.run_on_node(address, |connection| redis::cmd("CLUSTER").arg("NODES").query(&mut connection.inner))?;
        let nodes =
            text.lines().map(|line| Node::parse(line, address, self.settings.uses_tls())).collect::<Option<_>>();
        Ok(nodes.ok_or_else(|| Error::fatal(format!("Redis at {address}: cannot parse the CLUSTER NODES reply")))?)
    }

    /// Fetches the eviction statistics of the node at `address`. A cluster node must allow `INFO`.
    fn fetch_eviction_stats(&mut self, address: &Address) -> ClientResult<EvictionStats> {
        let info: InfoDict =
            self.run_on_node(address, |connection| redis::cmd("INFO").arg("all").query(&mut connection.inner))?;
        Ok(EvictionStats::from_info(&info))
    }

    /// Fetches the topology by querying each primary directly. Gossip propagates a primary's slots with a delay,
    /// and does not propagate its migrations.
    pub fn fetch_topology(&mut self) -> ClientResult<ClusterTopology> {
        let seed_address = self.peers[self.slot_owners[0]].address.clone();
        let nodes = self.fetch_nodes(&seed_address)?;
        if let Some(failed_node) = nodes.iter().find(|node| node.has_flag("fail") && !node.slots.is_empty()) {
            let message = format!("Redis at {} has failed, and no replica has been promoted yet", failed_node.address);
            return Err(Error::transient(message).into());
        }
        let is_primary = |node: &Node| node.has_flag("master") && node.is_reachable();
        let mut pending_nodes: Vec<_> =
            nodes.iter().filter(|node| is_primary(node) || !node.slots.is_empty()).cloned().collect();
        let mut visited_ids = HashSet::new();
        let mut primaries = Vec::new();
        let mut unreachable_error = None;
        while let Some(Node { id, address, alias, slots, .. }) = pending_nodes.pop() {
            if !visited_ids.insert(id.clone()) {
                continue;
            }
            let stats = match self.fetch_eviction_stats(&address) {
                // After a manual failover, the old primary can be down long before the cluster flags it as failed.
                Err(error) if slots.is_empty() => {
                    unreachable_error = Some(error);
                    continue;
                }
                stats => stats?,
            };
            let reported_nodes = self.fetch_nodes(&address)?;
            let self_report = reported_nodes.iter().find(|node| node.has_flag("myself") && node.id == id);
            let mut node = self_report.ok_or_else(|| build_membership_error(&address))?.clone();
            node.address = address;
            node.alias = alias;
            if node.has_flag("master") {
                primaries.push(Primary { node, stats });
            }
            pending_nodes
                .extend(reported_nodes.into_iter().filter(|node| is_primary(node) && !visited_ids.contains(&node.id)));
        }
        let iter_responding_nodes = || primaries.iter().map(|primary| &primary.node);
        let covers_all_slots = !iter_responding_nodes().any(Node::is_resharding)
            && iter_responding_nodes().map(Node::slot_count).sum::<usize>()
                == nodes.iter().map(Node::slot_count).sum::<usize>();
        if !covers_all_slots && let Some(error) = unreachable_error {
            return Err(error);
        }
        if iter_responding_nodes().all(|node| node.slots.is_empty()) {
            return Err(build_membership_error(&seed_address).into());
        }
        self.seed_nodes.update_discovered_nodes(&nodes);
        // If two primaries claim a slot, the one with the higher epoch takes precedence.
        primaries.sort_by_key(|primary| primary.node.epoch);
        for primary in &primaries {
            self.update_slot_owners(&primary.node);
        }
        for peer in &mut self.peers {
            if primaries.iter().all(|primary| primary.node.address != peer.address) {
                peer.connection = None;
                peer.is_fenced = false;
            }
        }
        Ok(ClusterTopology { primaries, is_proxy: self.is_proxy })
    }
}

fn build_membership_error(address: &Address) -> Error {
    Error::transient(format!("Redis at {address} has left its cluster, or its cluster has no assigned slots"))
        .with_help("use the URL of a node in a cluster whose slots are assigned")
}
