//! Replicates one source to one target.
//!
//! 1. `deployment` combines the settings and the mappings into one `spec` per pipeline.
//! 2. The `supervisor` acquires the target's lease, and `recovery` chooses the checkpoint to resume from.
//! 3. The `driver` feeds the lane with the source's changes and with the pages that the `readers` fetch.
//! 4. The `writer` writes each batch that the lane seals, and commits its checkpoint.
//! 5. If the checkpoint is superseded or the mappings change, the supervisor continues at step 2.
//!
//! In the service, the `audit` runs beside steps 3 and 4.
//!
//! Each step repeats failed I/O through `retry`. Commands use `run_once` to get work done by whichever process holds
//! the lease, and `catch_up` to wait for it.

mod audit;
mod catch_up;
mod change_feed;
pub mod comparison;
mod coordination;
mod deployment;
mod driver;
mod ownership;
mod readers;
mod recovery;
mod retry;
mod run_once;
mod sources;
mod spec;
mod supervisor;
mod writer;

pub use self::{
    catch_up::CatchUpWaiter,
    change_feed::ChangeFeed,
    coordination::consumer_slot,
    deployment::Deployment,
    driver::{Driver, DriverConfig, WriteRequest, WriterChannels, WriterEvent},
    ownership::{ClaimClient, OutputRecords, check_project},
    readers::{find_first_entries, spill_target_entries},
    recovery::{PreflightCache, check_source_identity},
    run_once::{RunRequest, run_until_caught_up},
    sources::Sources,
    spec::PipelineSpec,
    supervisor::{LANE_OPERATION, PipelineSupervisor},
};
