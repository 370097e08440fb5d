//! Runs one lane of the service, and restarts it after a fatal error, so that the other lanes are not affected.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    error::{ErrorKind, Result},
    pipeline::{LANE_OPERATION, PipelineSpec, PipelineSupervisor, PreflightCache},
    util::Backoff,
};

const MIN_RESTART_DELAY: Duration = Duration::from_millis(500);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(8);
/// A restarted lane has recovered once it has run for this long.
const RECOVERY_TIME: Duration = Duration::from_secs(5);

/// Runs the current pipeline in `reloads` until `stop` is cancelled. Returns an error only if the whole process must
/// exit, because it was started for another source or another owner's target, or is older than the stored state.
pub async fn run_lane(
    mut reloads: watch::Receiver<Arc<PipelineSpec>>,
    mut preflight_cache: PreflightCache,
    stop: CancellationToken,
) -> Result<()> {
    let pipeline = reloads.borrow().clone();
    let metrics = &pipeline.metrics;
    let create_backoff = || Backoff::new(MIN_RESTART_DELAY, MAX_RESTART_DELAY);
    let mut backoff = create_backoff();
    loop {
        reloads.mark_unchanged();
        let mut supervisor = PipelineSupervisor::new(reloads.clone(), std::mem::take(&mut preflight_cache));
        supervisor.runs_audit = true;
        let record_recovery = async {
            tokio::time::sleep(RECOVERY_TIME).await;
            metrics.clear_error(LANE_OPERATION);
            backoff = create_backoff();
            std::future::pending().await
        };
        let result = tokio::select! {
            result = supervisor.run(stop.clone()) => result,
            never = record_recovery => never,
        };
        let Err(error) = result else { return Ok(()) };
        if stop.is_cancelled()
            || matches!(error.kind, ErrorKind::DifferentSource | ErrorKind::OtherOwner | ErrorKind::UnsupportedVersion)
        {
            return Err(error);
        }
        metrics.set_starting();
        metrics.record_error(LANE_OPERATION, &error);
        // Each restart returns the messages to their queue, and a broker may discard those that return too often.
        let restart_delay = if error.kind == ErrorKind::IncompatibleMapping {
            tracing::error!(target = pipeline.id.name(), "the lane is stopped until the mappings change: {error}");
            Duration::MAX
        } else {
            tracing::error!(target = pipeline.id.name(), "the lane has failed, and will restart: {error}");
            backoff.next_delay()
        };
        if stop.run_until_cancelled(tokio::time::timeout(restart_delay, reloads.changed())).await.is_none() {
            return Ok(());
        }
    }
}
