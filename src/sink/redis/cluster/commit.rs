//! Commits a batch to a cluster: first the entries and the marker on each primary, and then the checkpoint.
//!
//! The commands for one key form one transaction, so no entry is partially written. Writing an entry is idempotent, and
//! the `fence` module prevents older writes from being applied after newer ones. A loss of writes starts a new marker
//! generation, which is stored with the checkpoint. The lane uses it as its outputs' generation, and therefore
//! refreshes them even after a crash.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use redis::{FromRedisValue, Value};

use super::{
    Cluster,
    batch::ClusterBatch,
    markers::{CHECKPOINT_PART, ShardLayout, ShardMarkers},
    routing::ConnectionPolicy,
};
use crate::{
    error::Error,
    sink::{
        CommitOutcome,
        redis::{
            commands::KeyedCommands,
            commit::{CAS_TOKEN_FIELD, CommitRequest},
            commit_state::{CommitAttempt, IncompleteCause, IncompleteCommit},
            error::ClientResult,
        },
    },
};

const TOPOLOGY_REFRESH_INTERVAL: Duration = Duration::from_millis(900);
const MAX_COMMIT_ATTEMPTS: usize = 16;

/// The lease holder's view of the cluster. It survives reconnects.
#[derive(Default)]
pub struct ClusterCommitState {
    /// The markers of the stored checkpoint.
    stored_markers: Option<ShardMarkers>,
    /// The most recently observed layout.
    layout: Option<ShardLayout>,
    has_lost_writes: bool,
    evicted_marker_keys: BTreeSet<String>,
    /// Whether a primary has acknowledged each command group of the batch. A retry skips the acknowledged groups, which
    /// minimizes duplicate messages.
    acknowledged_groups: Vec<bool>,
    /// Indexes of the batch's messages in the acknowledged groups.
    delivered_messages: Vec<usize>,
    /// Indexes of the batch's writes that failed with `WRONGTYPE`.
    conflicted_writes: BTreeSet<usize>,
}

/// Reads the CAS token and the encoded markers of the checkpoint at `key`.
fn read_checkpoint(cluster: &mut Cluster, key: &str) -> ClientResult<(Option<String>, Option<Vec<u8>>)> {
    let mut query = KeyedCommands::default();
    query.add_command("HMGET", key.as_bytes(), &[CAS_TOKEN_FIELD.as_bytes(), CHECKPOINT_PART.as_bytes()]);
    Ok(cluster.query_keys(&query)?.pop().and_then(|reply| reply.value).unwrap_or_default())
}

/// Stores the checkpoint of `commit` with `markers`. Returns `false` if the CAS token did not match.
fn store_checkpoint(
    cluster: &mut Cluster,
    commit: &CommitRequest,
    markers: Option<&ShardMarkers>,
) -> ClientResult<bool> {
    let json = markers.map(|markers| serde_json::to_vec(markers).expect("shard markers are serializable"));
    let script = commit.build_store_script(json.as_deref().map(|json| [CHECKPOINT_PART.as_bytes(), json]));
    Ok(cluster.query_keys(&script)?.iter().all(|reply| reply.value == Some(true)))
}

impl ClusterCommitState {
    /// Returns the generation of the last commit, or `None` if this process does not hold the lease.
    pub fn generation(&self) -> Option<String> {
        self.stored_markers.as_ref().map(|markers| markers.generation.clone())
    }

    /// Returns the stored generation, or `lost` if the markers show a loss that the lease holder has not handled yet.
    pub fn fetch_generation(cluster: &mut Cluster, key: &str) -> ClientResult<Option<String>> {
        let (_, markers_part) = read_checkpoint(cluster, key)?;
        let Some(markers) = markers_part.as_deref().and_then(ShardMarkers::decode) else { return Ok(None) };
        Ok(Some(if markers.verify_markers(cluster, key)? { markers.generation } else { "lost".into() }))
    }

    /// Forgets the progress of the current batch, and returns the indexes of its messages that were delivered.
    pub fn abandon_batch(&mut self) -> Vec<usize> {
        self.acknowledged_groups.clear();
        self.conflicted_writes.clear();
        std::mem::take(&mut self.delivered_messages)
    }

    pub fn commit(&mut self, cluster: &mut Cluster, commit: &CommitRequest) -> ClientResult<CommitAttempt> {
        // A lease candidate must win the CAS on the checkpoint before it writes anything else.
        if self.stored_markers.is_none() && !store_checkpoint(cluster, commit, None)? {
            return Ok(CommitAttempt::Finished(CommitOutcome::Superseded));
        }
        let batch =
            commit.staged_batch.as_ref().map(|staged| ClusterBatch::new(staged, &commit.prefix)).unwrap_or_default();
        if cluster.is_proxy() {
            // A proxy does not reveal a failover, so a retry sends everything again except for delivered messages.
            for (group_index, is_acknowledged) in self.acknowledged_groups.iter_mut().enumerate() {
                *is_acknowledged &= batch.iter_messages(group_index).next().is_some();
            }
        }
        for _ in 0..MAX_COMMIT_ATTEMPTS {
            if (self.layout.is_none()
                || cluster
                    .topology_refreshed_at
                    .is_none_or(|refreshed_at| refreshed_at.elapsed() > TOPOLOGY_REFRESH_INTERVAL))
                && let Some(outcome) = self.refresh_topology(cluster, commit)?
            {
                if outcome == CommitOutcome::Superseded {
                    *self = Self::default();
                }
                return Ok(CommitAttempt::Finished(outcome));
            }
            let Some(markers) = self.write_batch(cluster, &batch)? else { continue };
            if !self.conflicted_writes.is_empty() {
                return Ok(CommitAttempt::Incomplete(IncompleteCommit {
                    cause: IncompleteCause::TypeConflicts(self.conflicted_writes.iter().copied().collect()),
                    delivered_messages: self.abandon_batch(),
                    is_checkpoint_stored: false,
                }));
            }
            if !store_checkpoint(cluster, commit, Some(&markers))? {
                cluster.topology_refreshed_at = None;
                continue;
            }
            let mut obsolete_marker_deletes = KeyedCommands::default();
            for marker_key in self.collect_marker_keys().difference(&markers.layout.collect_marker_keys()) {
                obsolete_marker_deletes.add_command("DEL", marker_key.as_bytes(), &[]);
            }
            cluster.query_keys::<()>(&obsolete_marker_deletes)?;
            *self = Self { stored_markers: Some(markers), layout: self.layout.take(), ..Self::default() };
            return Ok(CommitAttempt::Finished(CommitOutcome::Stored));
        }
        Err(Error::transient(format!(
            "the cluster topology changed during each of {MAX_COMMIT_ATTEMPTS} commit attempts"
        ))
        .into())
    }

    /// Returns the marker keys that the stored checkpoint depends on.
    fn collect_marker_keys(&self) -> BTreeSet<&str> {
        self.stored_markers.as_ref().map(|markers| markers.layout.collect_marker_keys()).unwrap_or_default()
    }

    /// Discovers the primaries and fences them. If the stored CAS token is not this writer's, fences nothing and
    /// returns the commit's outcome.
    fn refresh_topology(
        &mut self,
        cluster: &mut Cluster,
        commit: &CommitRequest,
    ) -> ClientResult<Option<CommitOutcome>> {
        let topology = cluster.fetch_topology()?;
        let stale_connections = cluster.find_stale_connections(&topology, &commit.checkpoint_key)?;
        let (cas_token, markers_part) = read_checkpoint(cluster, &commit.checkpoint_key)?;
        if cas_token != commit.previous_token && cas_token.as_ref() != Some(&commit.record.cas_token) {
            let was_evicted =
                |markers: &ShardMarkers| cas_token.is_none() && markers.was_evicted(&commit.checkpoint_key, &topology);
            let is_evicted = self.stored_markers.as_ref().is_some_and(was_evicted);
            return Ok(Some(if is_evicted { CommitOutcome::Evicted } else { CommitOutcome::Superseded }));
        }
        cluster.kill_stale_connections(stale_connections)?;

        let stored_markers = markers_part.as_deref().and_then(ShardMarkers::decode);
        self.stored_markers = stored_markers.or(self.stored_markers.take());
        if markers_part.is_some() && self.stored_markers.is_none() && !self.has_lost_writes {
            tracing::warn!(
                "part `{CHECKPOINT_PART}` of the checkpoint is corrupt, so lost writes cannot be detected; \
                 refreshing all outputs"
            );
        }
        let layout = ShardLayout::new(
            &topology,
            &commit.checkpoint_key,
            self.stored_markers.as_ref().map(|markers| &markers.layout),
        );
        if self.stored_markers.as_ref().is_none_or(|markers| markers.may_have_undetected_loss(&layout, cluster)) {
            self.record_write_loss("a primary was replaced, restarted or flushed during resharding");
        }
        let retains_instances =
            self.layout.as_ref().is_none_or(|previous_layout| layout.retains_instances_of(previous_layout));
        self.layout = Some(layout);
        cluster.topology_refreshed_at = Some(Instant::now());
        if !retains_instances {
            // A promoted replica may have the previous batch's marker version but none of this batch's writes.
            self.acknowledged_groups.clear();
            self.delivered_messages.clear();
            if commit.staged_batch.as_ref().is_some_and(|staged| staged.iter_patterns().next().is_some()) {
                return Err(Error::transient("the cluster's primaries have changed during an invalidation").into());
            }
        }
        Ok(None)
    }

    fn record_write_loss(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.has_lost_writes, true) && self.stored_markers.is_some() {
            tracing::warn!("the cluster may have lost writes: {reason}; refreshing all outputs");
        }
    }

    /// Sends the unacknowledged groups of `batch` and updates the markers. Returns the markers to store if each
    /// primary's marker was updated after all of its entries, or `None` if another attempt is needed.
    fn write_batch(&mut self, cluster: &mut Cluster, batch: &ClusterBatch) -> ClientResult<Option<ShardMarkers>> {
        let Some(layout) = self.layout.clone() else { return Ok(None) };
        let previous_markers = if self.has_lost_writes { None } else { self.stored_markers.as_ref() };
        let next_markers = ShardMarkers::from_previous(previous_markers, layout);
        let mut marker_updates = KeyedCommands::default();
        let previous_marker_keys =
            previous_markers.map(|markers| markers.layout.collect_marker_keys()).unwrap_or_default();
        let marker_keys: Vec<_> = previous_marker_keys
            .union(&next_markers.layout.collect_marker_keys())
            .map(|marker_key| marker_key.to_string())
            .collect();
        for marker_key in &marker_keys {
            let verifies_previous =
                previous_marker_keys.contains(marker_key.as_str()) && !self.evicted_marker_keys.contains(marker_key);
            next_markers.add_marker_update(
                &mut marker_updates,
                marker_key,
                previous_markers.map_or("", |markers| &markers.version),
                verifies_previous,
            );
        }

        self.acknowledged_groups.resize(batch.group_count(), false);
        let pending_indexes: Vec<_> =
            (0..batch.group_count()).filter(|group_index| !self.acknowledged_groups[*group_index]).collect();
        let groups: Vec<_> = pending_indexes
            .iter()
            .map(|group_index| batch.get_group(*group_index))
            .chain(marker_updates.iter_groups())
            .collect();
        let mut failed_markers = Vec::new();
        let had_no_redirects = cluster.send_groups(&groups, ConnectionPolicy::FencedOnly, |index, _, reply| {
            if let Some(&group_index) = pending_indexes.get(index) {
                self.conflicted_writes.extend(batch.find_type_conflicts(group_index, reply)?);
                self.acknowledged_groups[group_index] = true;
                self.delivered_messages.extend(batch.iter_messages(group_index));
            } else {
                let outcome = String::from_redis_value(Value::extract_error(reply)?)?;
                if outcome != "stamped" {
                    failed_markers.push((&marker_keys[index - pending_indexes.len()], outcome == "missing"));
                }
            }
            Ok(())
        })?;

        if !failed_markers.is_empty() {
            let topology = cluster.fetch_topology()?;
            for (marker_key, is_missing) in failed_markers {
                if is_missing
                    && self.stored_markers.as_ref().is_some_and(|markers| markers.was_evicted(marker_key, &topology))
                {
                    self.evicted_marker_keys.insert(marker_key.clone());
                } else {
                    self.record_write_loss("a primary was flushed or rolled back");
                }
            }
            cluster.topology_refreshed_at = None;
        }
        let is_done = cluster.topology_refreshed_at.is_some() && (had_no_redirects || pending_indexes.is_empty());
        Ok(is_done.then_some(next_markers))
    }
}
