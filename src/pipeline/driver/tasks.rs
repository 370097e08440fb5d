//! Runs the target scans that the lane requests as background tasks, and returns their results to the lane.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Driver;
use crate::{
    error::Result,
    lane::OwnershipCheck,
    pipeline::{
        readers::{Sweep, SweepPhase, SweepScan, find_foreign_entries, scan_entries_and_source},
        retry::Retry,
    },
    state::IndexScan,
    util::Spill,
};

/// Delay after a failed sweep. Each attempt creates a new `Retry`, so its exponential backoff never grows.
const SWEEP_RETRY_DELAY: Duration = Duration::from_millis(500);

/// The result of one of the driver's background tasks.
pub(super) enum TaskOutput {
    /// An ownership check finished, with the key of a foreign entry for each output that has one.
    OwnershipChecked(OwnershipCheck, Vec<Option<Vec<u8>>>),
    /// The sweep with this ID has ended its scans.
    SweepScanned(u64, SweepScan),
    /// A scan of the sweep with this ID failed with a retryable error.
    SweepFailed(u64),
    /// A page of the current lookup was read from the local index. It has the keys and the remainder of the scan.
    IndexPageRead(Vec<Vec<u8>>, IndexScan),
}

impl Driver {
    pub(super) fn schedule_ownership_check(&mut self) {
        if !self.is_checking_ownership
            && let Some(ownership_check) = self.lane.build_ownership_check()
        {
            self.is_checking_ownership = true;
            let pipeline = self.pipeline.clone();
            let check_task = async move {
                let foreign_entries = find_foreign_entries(&pipeline, &ownership_check).await?;
                Ok(TaskOutput::OwnershipChecked(ownership_check, foreign_entries))
            };
            self.tasks.spawn(check_task.in_current_span());
        }
    }

    pub(super) fn schedule_index_lookup(&mut self) {
        let Some(local_index) = &self.local_index else { return };
        if let Some(request) = self.lane.poll_lookup_request() {
            self.lookup_scan = Some(IndexScan::new(request.prefixes));
        }
        if let Some(scan) = self.lookup_scan.take_if(|_| self.lane.can_accept_lookup_page()) {
            let local_index = local_index.clone();
            let read_task = async move {
                let (keys, scan) = local_index.read_page(scan).await?;
                Ok(TaskOutput::IndexPageRead(keys, scan))
            };
            self.tasks.spawn(read_task.in_current_span());
        }
    }

    /// Aborts a sweep that the lane has cancelled, advances the active one, and starts the next.
    pub(super) fn schedule_sweep(&mut self) -> Result<()> {
        if let Some((_, task)) = self.sweep.take_if(|(sweep, _)| self.lane.sweep_id() != Some(sweep.id)) {
            task.abort();
        }
        if let Some((sweep, _)) = &mut self.sweep
            && sweep.advance(&mut self.lane)?
        {
            self.sweep = None;
            self.lane.complete_sweep();
        }
        if let Some(request) = self.lane.poll_sweep_request() {
            let id = request.id;
            let spill = Arc::new(Mutex::new(Spill::new(&self.spill_dir)));
            let scan_task = scan_entries_and_source(
                request,
                self.pipeline.target.create_scanner(),
                self.local_index.clone(),
                self.pipeline.create_pager(&*self.source),
                spill.clone(),
            );
            let mut retry = Retry::new("sweeping the target", &self.pipeline.metrics);
            let scan_task = async move {
                let Some(scan) = retry.handle_result(scan_task.await).await? else {
                    tokio::time::sleep(SWEEP_RETRY_DELAY).await;
                    return Ok(TaskOutput::SweepFailed(id));
                };
                Ok(TaskOutput::SweepScanned(id, scan))
            };
            let task = self.tasks.spawn(scan_task.in_current_span());
            self.sweep = Some((Sweep { id, spill, phase: SweepPhase::Scanning, next_partition: 0 }, task));
        }
        Ok(())
    }

    pub(super) async fn handle_task_output(&mut self, task_output: TaskOutput, stop: &CancellationToken) -> Result<()> {
        match task_output {
            TaskOutput::OwnershipChecked(ownership_check, foreign_entries) => {
                self.is_checking_ownership = false;
                self.lane.finish_ownership_check(&ownership_check, &foreign_entries)?;
                // The checked outputs may need foreign-key indexes, whose plans are new.
                if self.source.collations().has_unloaded_tables() {
                    self.sync_after_replanning(false, stop).await?;
                }
            }
            TaskOutput::IndexPageRead(keys, scan) => {
                self.lane.apply_lookup_page(keys.iter().map(Vec::as_slice));
                if scan.is_finished() {
                    self.lane.finish_lookup();
                } else {
                    self.lookup_scan = Some(scan);
                }
            }
            TaskOutput::SweepScanned(id, SweepScan::QueryFailed { output, error }) => {
                if self.find_active_sweep(id).is_some() {
                    self.pipeline.metrics.lock_state().retry_count += 1;
                    self.lane.defer_failed_sweep(output, &error, Instant::now());
                }
            }
            TaskOutput::SweepScanned(id, SweepScan::Complete(source_watermark)) => {
                if let Some(sweep) = self.find_active_sweep(id) {
                    sweep.phase = SweepPhase::Scanned { source_watermark };
                }
            }
            TaskOutput::SweepFailed(id) => {
                if self.find_active_sweep(id).is_some() {
                    self.lane.abandon_sweep();
                }
            }
        }
        Ok(())
    }

    /// Returns the sweep with this `id`, unless the lane has cancelled or replaced it.
    fn find_active_sweep(&mut self, id: u64) -> Option<&mut Sweep> {
        let (sweep, _) = self.sweep.as_mut()?;
        (sweep.id == id && self.lane.sweep_id() == Some(id)).then_some(sweep)
    }
}
