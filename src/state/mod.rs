//! Persistent state: the stored checkpoint format, the lease, the state directory, the local index and the
//! dead-letter log.

mod checkpoint;
pub mod dead_letter;
mod directory;
mod lease;
mod local_index;
mod output_records;
mod owner_registry;

pub use self::{
    checkpoint::{FORMAT_VERSION, Lease, RequestEnvelope, StoredCheckpoint, check_version},
    directory::{AckLog, LaneFiles, LocalState},
    lease::{LEASE_TIMEOUT, LeaseCandidate, LeaseGuard, RENEWAL_INTERVAL},
    local_index::{IndexScan, LocalIndex},
    owner_registry::{Access, Claim, Owner, OwnerRegistry},
};
