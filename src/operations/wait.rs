//! Waits until the targets contain every change that the source has committed.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::{Failure, OperationContext, run_once::find_stopped_outputs};
use crate::{
    error::{Disposition, Error, Result},
    lane::MAX_READ_RETRY_DELAY,
    model::{Checkpoint, JobFilter},
    pipeline::{CatchUpWaiter, PipelineSpec, consumer_slot},
};

/// Upper bound on the timeout, which keeps the deadline from overflowing.
const MAX_TIMEOUT: Duration = Duration::from_secs(1 << 30);
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// A transient error is retried only if at least this much time remains before the deadline.
const MIN_TIME_FOR_RETRY: Duration = Duration::from_millis(200);
/// The time that a lane needs to repeat a read and commit its result.
const READ_RETRY_MARGIN: Duration = Duration::from_millis(500);

#[derive(Serialize)]
pub struct WaitReport {
    #[serde(rename = "ok")]
    pub is_caught_up: bool,
    /// One error for each pipeline that timed out, and for each stopped output.
    #[serde(skip)]
    pub errors: Vec<Error>,
}

/// Waits for `targets`, or for all targets if that list is empty.
pub async fn wait_for_targets(
    context: OperationContext<'_>,
    targets: &[String],
    timeout: Duration,
) -> Result<WaitReport, Failure> {
    let deadline = Instant::now() + timeout.min(MAX_TIMEOUT);
    let pipelines = context.load_deployment()?.retain_targets(targets)?.active_pipelines();
    let results = join_all(pipelines.iter().map(|pipeline| wait_for_pipeline(pipeline, deadline))).await;
    let mut errors: Vec<_> = results.iter().flatten().flatten().cloned().collect();
    if let Some(failure) = results.into_iter().find_map(Result::err) {
        errors.push(failure);
        return Err(errors.into());
    }
    Ok(WaitReport { is_caught_up: errors.is_empty(), errors })
}

/// Returns an empty list if `pipeline` caught up before `deadline` with no stopped output.
async fn wait_for_pipeline(pipeline: &Arc<PipelineSpec>, deadline: Instant) -> Result<Vec<Error>> {
    let describe_timeout =
        |reason: &str| vec![Error::fatal(format!("timed out waiting for target `{}`: {reason}", pipeline.id))];
    let watermark = loop {
        match timeout_at(deadline, pipeline.source.fetch_high_watermark()).await {
            Ok(Ok(watermark)) => break watermark,
            Ok(Err(error)) if error.disposition != Disposition::Transient => return Err(error),
            Ok(Err(error)) if Instant::now() + MIN_TIME_FOR_RETRY > deadline => {
                return Ok(describe_timeout(error.full_message()));
            }
            Ok(Err(_)) => tokio::time::sleep(RETRY_DELAY).await,
            Err(_) => return Ok(describe_timeout("the source does not respond")),
        }
    };
    let mut waiter = CatchUpWaiter::new(consumer_slot::select_active_slot(pipeline).await, watermark, JobFilter::All);
    // The cause of a failed read may be gone already, so the output is reported only after its next attempt.
    let retry_deadline = (Instant::now() + MAX_READ_RETRY_DELAY + 2 * READ_RETRY_MARGIN).min(deadline);
    loop {
        let Some(stored) = timeout_at(deadline, waiter.wait(|_| {})).await.unwrap_or(Ok(None))? else {
            return Ok(describe_timeout(&waiter.blocking_reason));
        };
        if !is_retrying_stopped_output(&stored.checkpoint) || Instant::now() + READ_RETRY_MARGIN > retry_deadline {
            return Ok(find_stopped_outputs(&stored, |_| true));
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

fn is_retrying_stopped_output(checkpoint: &Checkpoint) -> bool {
    let has_pending_jobs = |id| checkpoint.progress.pending_jobs.contains_key(id);
    checkpoint.active_outputs().any(|(id, record)| record.stop_reason.is_some() && has_pending_jobs(id))
}
