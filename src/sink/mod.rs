//! The target abstraction. A sink handles entries, scopes and serialized checkpoints, but never source rows.

mod connector;
pub mod mongo;
mod owner_store;
pub mod queue;
pub mod redis;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;

pub use self::{
    connector::{SinkConnector, TargetConfig},
    owner_store::{OwnerStore, RegistryRecord},
};
use crate::{
    error::{Error, Result},
    model::{Batch, Destination, PipelineId, RejectedWrite, RejectedWritePolicy, Scope},
};

/// Identifies the pipeline whose checkpoint and requests a sink stores, and sets its stall timeout.
#[derive(Clone, Debug)]
pub struct TargetContext {
    pub pipeline_id: PipelineId,
    pub stall_timeout: Duration,
}

/// The properties of a target that determine how a lane writes to it. They do not depend on the server's state.
#[derive(Clone, Debug)]
pub struct SinkCapabilities {
    /// The number of entries in a full batch.
    pub max_batch_entries: usize,
    /// Whether a batch blocks the server's other clients. If so, batches are sized by their write latency.
    pub blocks_other_clients: bool,
    /// Whether the sinks use `Sink::hint_next_batch`, which keeps one additional batch in memory.
    pub supports_pipelining: bool,
    pub rejected_write_policy: RejectedWritePolicy,
}

/// A factory for sinks and scanners. Each of them connects on first use, and reconnects after an error.
pub trait Target: Send + Sync {
    fn capabilities(&self) -> SinkCapabilities;
    fn create_sink(&self) -> Box<dyn Sink>;
    /// Returns `None` if written entries cannot be read back. Such a target may have only message outputs.
    fn create_scanner(&self) -> Option<Box<dyn Scanner>>;
    /// Returns `None` if the target has no scanner, and therefore no entries that an output could own.
    fn create_owner_store(&self) -> Option<Box<dyn OwnerStore>> {
        None
    }
    /// Returns the target's address for display, without credentials.
    fn address(&self) -> String;
    /// Returns an identifier that is equal for all targets whose entries could collide.
    fn server_id(&self) -> String;
    /// Applies the target's key prefix or default database to `scope`, so that scopes on one server are comparable.
    fn resolve_scope(&self, scope: &Scope) -> Scope;
}

impl dyn Target {
    /// Creates a scanner for outputs that own their entries. Fails if the sink has such outputs but no scanner.
    pub fn require_scanner(&self) -> Result<Box<dyn Scanner>> {
        self.create_scanner().ok_or_else(|| Error::fatal(format!("the entries of {} cannot be read", self.address())))
    }
}

/// A serialized checkpoint: named parts, and a CAS token that is unique to this checkpoint.
#[derive(Clone, Debug, Default)]
pub struct CheckpointRecord {
    pub cas_token: String,
    pub parts: BTreeMap<String, Vec<u8>>,
}

/// The result of `Sink::commit_checkpoint`.
#[derive(Debug, PartialEq)]
pub enum CommitOutcome {
    Stored,
    /// The commit is incomplete, because another client has replaced keys of `outputs` with another type. The next
    /// `write_batch` deletes those keys. Before it, the caller must call `abandon_batch`, and commit a checkpoint from
    /// which these outputs would be refreshed.
    TypeConflict {
        outputs: Vec<usize>,
    },
    /// The stored checkpoint is not the one that this writer last wrote: the target was flushed or rolled back, or
    /// another process acquired the lease.
    Superseded,
    /// The server evicted the checkpoint, as it may evict any entry. It was neither flushed nor restarted.
    Evicted,
}

/// The smallest part of a target that may have caused a batch to fail. If the failure repeats while the server accepts
/// other writes, the writer bisects the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureScope {
    /// The failure does not depend on the batch, which is retried until it succeeds.
    Server,
    /// The target refuses the writes of one output, which is stopped until it accepts them again.
    Output,
    /// The error is not classified. An entry that causes it becomes a dead letter.
    Entry,
    /// The batch may exceed a size limit. An entry that does so by itself becomes a dead letter.
    Size,
}

#[async_trait]
pub trait Sink: Send {
    /// Returns the problems that would prevent writing `destinations` to this target.
    async fn check_destinations(&mut self, destinations: &[Arc<Destination>]) -> Result<Vec<Error>>;

    /// Returns the stored checkpoint, or `None` if the target has none.
    async fn load_checkpoint(&mut self) -> Result<Option<CheckpointRecord>>;

    /// Writes or stages `batch`, and returns the writes that the target rejected. `commit_checkpoint` completes it.
    /// Must be idempotent: the caller may pass the same batch again.
    async fn write_batch(&mut self, batch: &Arc<Batch>) -> Result<Vec<RejectedWrite>>;

    /// Called before `commit_checkpoint` with the batch that will probably be written next. The sink may send it
    /// early, but must not apply any of it until it is passed to `write_batch`.
    fn hint_next_batch(&mut self, _next_batch: &Arc<Batch>) {}

    /// Replaces the checkpoint parts in `record` if the stored CAS token equals `previous_token`. `Stored` means that
    /// the entries of the preceding `write_batch` are stored too. The caller may repeat the call after an error.
    async fn commit_checkpoint(
        &mut self,
        previous_token: Option<&str>,
        record: &CheckpointRecord,
    ) -> Result<CommitOutcome>;

    /// Classifies an `_error` of `write_batch` or `commit_checkpoint` for `_batch`.
    fn classify_failure(&self, _error: &Error, _batch: &Batch) -> FailureScope {
        FailureScope::Server
    }

    /// Discards the batch of the last `write_batch` after a failure, so that the next commit does not include it.
    /// Returns the indexes of its writes whose messages were delivered nevertheless, and must not be sent again.
    fn abandon_batch(&mut self) -> Vec<usize> {
        Vec::new()
    }

    /// Fails if `_destination` refuses writes regardless of their content. Must not modify any entry.
    async fn probe_destination(&mut self, _destination: &Destination) -> Result<()> {
        Ok(())
    }

    /// Called after this sink has acquired a lease that its previous holder did not release.
    fn record_unclean_takeover(&mut self) {}

    /// Returns a generation for each destination, which changes whenever its entries are lost while the checkpoint
    /// survives. If `_create_missing` is set, first creates the collections and indexes that the destinations need.
    async fn fetch_generations(
        &mut self,
        destinations: &[Arc<Destination>],
        _create_missing: bool,
    ) -> Result<Vec<Option<String>>> {
        Ok(vec![None; destinations.len()])
    }

    /// Returns this lane's other writers, past or present, whose writes could still be applied. Each name maps to
    /// whether the server is executing one of its writes. The map is empty if `commit_checkpoint` fences writers.
    async fn list_unfenced_writers(&mut self) -> Result<BTreeMap<String, bool>> {
        Ok(BTreeMap::new())
    }

    /// Returns the cumulative command count of the clients that a batch blocks, or `None` if the server does not
    /// report it. The counter may reset.
    async fn count_other_client_commands(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Stores the serialized `request` under `id`, for the lease holder to process.
    async fn store_request(&mut self, id: &str, request: Vec<u8>) -> Result<()>;
    /// Returns the stored requests by id.
    async fn list_requests(&mut self) -> Result<BTreeMap<String, Vec<u8>>>;
    /// Deletes the requests with the given `ids`. Unknown ids are ignored.
    async fn delete_requests(&mut self, ids: &[String]) -> Result<()>;
}

/// A page of scanned entries. Each has the index of the first destination that it could belong to, and its key.
pub type ScanPage = Vec<(usize, Vec<u8>)>;

/// The result of `Scanner::read_page_at`.
pub struct ResumablePage {
    pub keys: Vec<Vec<u8>>,
    /// `None` after the last page.
    pub next_cursor: Option<String>,
}

/// Lists and reads the entries that a target stores.
#[async_trait]
pub trait Scanner: Send {
    /// Starts a scan of the entries of `destinations`, skipping those in an `excluded` scope.
    fn start_scan(&mut self, destinations: &[Arc<Destination>], excluded: &[Scope]) -> Result<()>;

    /// Returns the next page, which may be empty, or `None` at the end of the scan. An entry that exists for the whole
    /// scan is returned at least once.
    async fn next_page(&mut self) -> Result<Option<ScanPage>>;

    /// Examines about `limit` entries from `cursor`, or from the start if it is `None`, and returns the keys of those
    /// that belong to `destination`. It ends any scan in progress.
    ///
    /// A cursor is stored in the checkpoint, so any process must be able to resume from it. One that cannot be decoded
    /// restarts the scan. The scan may miss entries if the target's servers are replaced or restarted during it.
    async fn read_page_at(
        &mut self,
        destination: &Arc<Destination>,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<ResumablePage>;

    /// Returns the stored value for each of `keys`, in the encoding that a batch uses.
    async fn fetch_values(&mut self, destination: &Arc<Destination>, keys: Vec<Vec<u8>>) -> Result<Vec<FetchedValue>>;

    /// Deletes the keys or the collection in `_scope`, in which version 0.1 stored cascade links. Must be idempotent.
    /// A sink that did not exist in that version keeps this default.
    async fn delete_links(&mut self, _scope: &Scope) -> Result<()> {
        Ok(())
    }

    /// Returns whether the server is configured to evict entries.
    async fn may_evict(&mut self) -> Result<bool> {
        Ok(false)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum FetchedValue {
    Missing,
    WrongType,
    Present(Vec<u8>),
}
