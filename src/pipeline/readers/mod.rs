//! Reads from the source and the target on behalf of a lane.

mod ownership;
mod pager;
mod sweep;

pub use self::{
    ownership::{find_first_entries, find_foreign_entries},
    pager::{Pager, ReadResult, is_query_failure, serve_reads},
    sweep::{Sweep, SweepPhase, SweepScan, scan_entries_and_source, spill_target_entries},
};
