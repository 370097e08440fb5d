//! Detects whether any primary of a cluster has lost writes that the checkpoint depends on.
//!
//! Each primary has a *marker* key whose version is updated after that primary's writes in every batch, and the
//! checkpoint records the version. Replication and persistence preserve write order, so a primary that has the version
//! has all earlier writes. A missing or older marker indicates a flush or a lossy failover. A marker that is more than
//! one batch ahead indicates that the primary which stores the checkpoint was rolled back.
//!
//! A marker does not cover keys that migrated to its primary after its last update, or keys that stayed behind when its
//! own slot migrated. During resharding, a restart, promotion or flush of any primary therefore counts as a loss too.
//!
//! A proxy does not report its shards, each of which owns a contiguous range of slots. It therefore has a marker in
//! each of `PROXY_MARKER_COUNT` equal ranges.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use serde::{Deserialize, Serialize};

use super::{
    Cluster,
    nodes::{ClusterTopology, Node, Primary, SLOT_COUNT, compute_slot, extract_hash_tag},
};
use crate::sink::redis::{commands::KeyedCommands, error::ClientResult, url::Address};

/// Name of the checkpoint part that stores `ShardMarkers`.
pub const CHECKPOINT_PART: &str = "shards";

/// Updates a marker. In `check` mode it leaves a marker that indicates a loss unchanged, so that the loss is still
/// detected after a crash. The `HDEL` makes Redis allow the `HSET` at `maxmemory`.
const UPDATE_MARKER_SCRIPT: &str = "\
local held = redis.call('HMGET', KEYS[1], 'stamp', 'over')
if ARGV[3] == 'check' and held[1] ~= ARGV[2] and held[2] ~= ARGV[2] then return held[1] and 'differs' or 'missing' end
redis.call('HDEL', KEYS[1], 'stamp')
redis.call('HSET', KEYS[1], 'stamp', ARGV[1], 'over', ARGV[2], 'era', ARGV[4])
return 'stamped'";

/// Maximum number of key suffixes that are tried to find a marker key in one of a node's slots.
const MAX_MARKER_KEY_ATTEMPTS: usize = 1_000_000;
/// Enough markers for every shard that owns at least 512 contiguous slots.
const PROXY_MARKER_COUNT: usize = 64;
/// Maximum number of key suffixes that are tried to find all markers of a proxy. About 300 are needed.
const MAX_PROXY_MARKER_ATTEMPTS: usize = 10_000;

/// The expected marker contents and cluster layout, as stored in the checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShardMarkers {
    /// Changes whenever a loss of writes is detected.
    #[serde(rename = "era")]
    pub generation: String,
    /// A batch counter followed by a random number. Both are fixed-width hex, so later versions compare greater.
    #[serde(rename = "stamp")]
    pub version: String,
    pub layout: ShardLayout,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ShardLayout {
    shards: Vec<Shard>,
    /// Whether a slot was migrating, or slot ownership had changed since the previous layout.
    #[serde(rename = "is_moving")]
    is_resharding: bool,
    /// Empty unless the only shard is a proxy.
    #[serde(rename = "proxy_markers", default, skip_serializing_if = "Vec::is_empty")]
    proxy_marker_keys: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Shard {
    address: Address,
    #[serde(rename = "life")]
    instance_hash: u64,
    /// A hash of the slot ranges that the primary owns, or `None` if it cannot store any keys.
    #[serde(rename = "slots")]
    slots_hash: Option<u64>,
    #[serde(rename = "marker")]
    marker_key: Option<String>,
}

/// Returns the lane's first marker key that hashes to a slot which `node` owns and is not migrating.
fn find_marker_key(node: &Node, checkpoint_key: &str) -> Option<String> {
    if node.slot_count() <= node.migrating_slots.len() {
        return None;
    }
    // A hash tag in the target's prefix puts every key in the same slot, so one attempt is enough.
    let max_attempts = if extract_hash_tag(checkpoint_key.as_bytes()).is_some() { 1 } else { MAX_MARKER_KEY_ATTEMPTS };
    let mut key = String::new();
    (0..max_attempts).find_map(|suffix| {
        key.clear();
        write!(key, "{checkpoint_key}:shard:{suffix}").ok()?;
        let slot = compute_slot(key.as_bytes());
        (node.owns_slot(slot) && !node.migrating_slots.contains(&slot)).then(|| key.clone())
    })
}

/// Returns the lane's first marker key in each of `PROXY_MARKER_COUNT` equal ranges of slots.
fn find_proxy_marker_keys(checkpoint_key: &str) -> Vec<String> {
    let mut keys_by_range = BTreeMap::new();
    for suffix in 0..MAX_PROXY_MARKER_ATTEMPTS {
        let key = format!("{checkpoint_key}:shard:{suffix}");
        let range_index = usize::from(compute_slot(key.as_bytes())) * PROXY_MARKER_COUNT / SLOT_COUNT;
        keys_by_range.entry(range_index).or_insert(key);
        if keys_by_range.len() == PROXY_MARKER_COUNT {
            break;
        }
    }
    keys_by_range.into_values().collect()
}

/// Returns whether the checkpoint with these `parts` was written through a proxy that hides its shards.
pub fn is_checkpoint_of_proxy(parts: &BTreeMap<String, Vec<u8>>) -> bool {
    let markers = parts.get(CHECKPOINT_PART).and_then(|part| ShardMarkers::decode(part));
    markers.is_some_and(|markers| !markers.layout.proxy_marker_keys.is_empty())
}

impl ShardLayout {
    pub fn new(topology: &ClusterTopology, checkpoint_key: &str, previous: Option<&Self>) -> Self {
        let to_shard = |Primary { node, stats }: &Primary| {
            let bounds = node.slots.iter().flat_map(|range| [*range.start(), *range.end()]).flat_map(u16::to_le_bytes);
            Shard {
                address: node.address.clone(),
                instance_hash: stats.instance_hash,
                slots_hash: node.may_store_keys().then(|| xxhash_rust::xxh3::xxh3_64(&bounds.collect::<Vec<_>>())),
                marker_key: find_marker_key(node, checkpoint_key),
            }
        };
        let mut layout = Self {
            shards: topology.primaries.iter().map(to_shard).collect(),
            is_resharding: false,
            proxy_marker_keys: if topology.is_proxy { find_proxy_marker_keys(checkpoint_key) } else { Vec::new() },
        };
        let collect_slot_hashes =
            |layout: &Self| layout.shards.iter().filter_map(|shard| shard.slots_hash).collect::<BTreeSet<_>>();
        layout.is_resharding = topology.primaries.iter().any(|primary| primary.node.is_resharding())
            || previous.is_some_and(|previous| collect_slot_hashes(previous) != collect_slot_hashes(&layout));
        layout
    }

    pub fn collect_marker_keys(&self) -> BTreeSet<&str> {
        let shard_keys = self.shards.iter().filter_map(|shard| shard.marker_key.as_ref());
        shard_keys.chain(&self.proxy_marker_keys).map(String::as_str).collect()
    }

    fn iter_data_shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().filter(|shard| shard.slots_hash.is_some())
    }

    fn has_instance(&self, instance_hash: u64) -> bool {
        self.shards.iter().any(|shard| shard.instance_hash == instance_hash)
    }

    /// Returns whether every primary that stored keys in `previous` is still a primary, without a restart or flush.
    pub fn retains_instances_of(&self, previous: &Self) -> bool {
        previous.iter_data_shards().all(|shard| self.has_instance(shard.instance_hash))
    }
}

impl ShardMarkers {
    /// Returns `None` if `part` is corrupt.
    pub fn decode(part: &[u8]) -> Option<Self> {
        serde_json::from_slice(part).ok()
    }

    /// Returns the markers for the batch after `previous`. If `previous` is `None`, a new generation starts.
    pub fn from_previous(previous: Option<&Self>, layout: ShardLayout) -> Self {
        let batch_count = previous.and_then(|previous| u64::from_str_radix(previous.version.get(..16)?, 16).ok());
        let version = format!("{:016x}{:016x}", batch_count.unwrap_or(0).wrapping_add(1), fastrand::u64(..));
        Self { generation: previous.map_or(&version, |previous| &previous.generation).clone(), version, layout }
    }

    /// Adds a script call that updates `marker_key`. It returns `stamped` on success. If `verifies_previous` is set and
    /// the marker does not match `previous_version`, it returns `differs` or `missing` instead.
    pub fn add_marker_update(
        &self,
        commands: &mut KeyedCommands,
        marker_key: &str,
        previous_version: &str,
        verifies_previous: bool,
    ) {
        let arguments: [&str; 4] =
            [&self.version, previous_version, if verifies_previous { "check" } else { "force" }, &self.generation];
        commands.add_script(UPDATE_MARKER_SCRIPT, marker_key, &arguments.map(str::as_bytes));
    }

    /// Returns whether a primary changed during resharding between `self.layout` and `current_layout`. Writes may then
    /// have been lost without any marker showing it.
    pub fn may_have_undetected_loss(&self, current_layout: &ShardLayout, cluster: &mut Cluster) -> bool {
        let previous = &self.layout;
        // A primary that migrated its last slot may have become a replica, so it is queried directly.
        let mut has_instance_changed = |shard: &Shard| {
            !current_layout.has_instance(shard.instance_hash)
                && !cluster
                    .fetch_eviction_stats(&shard.address)
                    .is_ok_and(|stats| stats.instance_hash == shard.instance_hash)
        };
        (previous.is_resharding || current_layout.is_resharding)
            && (current_layout.iter_data_shards().any(|shard| !previous.has_instance(shard.instance_hash))
                || previous.iter_data_shards().any(&mut has_instance_changed))
    }

    /// Returns whether eviction is the only possible reason why `key` is missing.
    pub fn was_evicted(&self, key: &str, topology: &ClusterTopology) -> bool {
        let mut owners =
            topology.primaries.iter().filter(|primary| primary.node.owns_slot(compute_slot(key.as_bytes())));
        owners.any(|Primary { stats, .. }| stats.has_evicted_since(0) && self.layout.has_instance(stats.instance_hash))
    }

    /// Returns whether the markers show no loss. This check is read-only and meant for processes without the lease:
    /// the lease holder may concurrently update the markers or start a new generation.
    pub fn verify_markers(&self, cluster: &mut Cluster, checkpoint_key: &str) -> ClientResult<bool> {
        let marker_keys = self.layout.collect_marker_keys();
        let mut query = KeyedCommands::default();
        for marker_key in &marker_keys {
            query.add_command("HMGET", marker_key.as_bytes(), &[b"era", b"stamp"]);
        }
        let replies = cluster.query_keys::<(Option<String>, Option<String>)>(&query)?;
        let topology = cluster.fetch_topology()?;
        let are_markers_current = marker_keys.iter().zip(replies).all(|(marker_key, reply)| match reply.value {
            Some((Some(generation), Some(version))) => generation == self.generation && version >= self.version,
            _ => self.was_evicted(marker_key, &topology),
        });
        Ok(are_markers_current
            && !self
                .may_have_undetected_loss(&ShardLayout::new(&topology, checkpoint_key, Some(&self.layout)), cluster))
    }
}
