//! The state that carries over between commits and survives reconnects.

use super::{
    client::Connections,
    cluster::ClusterCommitState,
    commit::{CommitRequest, TransactionOutcome},
    connection::{Connection, EvictionStats},
    error::ClientResult,
};
use crate::{error::Error, sink::CommitOutcome};

#[derive(Default)]
pub struct CommitState {
    /// Statistics of a standalone primary, used to distinguish an evicted checkpoint from a flushed one.
    eviction_stats: Option<EvictionStats>,
    pub cluster: ClusterCommitState,
}

pub enum CommitAttempt {
    Finished(CommitOutcome),
    Incomplete(IncompleteCommit),
}

/// A commit in which some writes failed, while the others were applied.
pub struct IncompleteCommit {
    pub cause: IncompleteCause,
    /// The indexes of the writes that delivered a message, and must not be sent again.
    pub delivered_messages: Vec<usize>,
    /// Whether the server stored the checkpoint nevertheless. See the `commit_guard` module.
    pub is_checkpoint_stored: bool,
}

pub enum IncompleteCause {
    /// The keys of the writes with these indexes have another type. No other write failed.
    TypeConflicts(Vec<usize>),
    Error(Error),
}

impl CommitState {
    pub fn commit(&mut self, connections: &mut Connections, commit: &CommitRequest) -> ClientResult<CommitAttempt> {
        let connection = match connections {
            Connections::Cluster(cluster) => return self.cluster.commit(cluster, commit),
            Connections::Standalone(connection) => connection,
        };
        let previous_stats = match &mut self.eviction_stats {
            Some(stats) => stats,
            unset_stats => {
                connection.run(Connection::discard_queued_transaction)?;
                unset_stats.insert(connection.run(EvictionStats::fetch)?)
            }
        };
        let outcome = match connection.run(|connection| commit.execute(connection))? {
            TransactionOutcome::Stored => CommitOutcome::Stored,
            TransactionOutcome::Incomplete(incomplete) => return Ok(CommitAttempt::Incomplete(incomplete)),
            TransactionOutcome::TokenMismatch => CommitOutcome::Superseded,
            TransactionOutcome::CheckpointMissing => {
                let current_stats = connection.run(EvictionStats::fetch)?;
                let was_evicted = current_stats.instance_hash == previous_stats.instance_hash
                    && current_stats.has_evicted_since(previous_stats.evicted_keys);
                *previous_stats = current_stats;
                if was_evicted { CommitOutcome::Evicted } else { CommitOutcome::Superseded }
            }
        };
        Ok(CommitAttempt::Finished(outcome))
    }
}
