//! Compares the targets with the source, and optionally repairs the differences.

mod classify;
mod shadow;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use serde::Serialize;

pub use self::classify::VerifyReport;
use self::classify::verify_pipeline;
use super::{
    Failure, MappingFilter, OperationContext,
    preflight::PreflightMode,
    run_once::{LaneRun, run_lanes},
};
use crate::{
    error::{Disposition, Error, ErrorKind},
    mapping::Output,
    model::JobFilter,
    pipeline::{Deployment, PipelineSpec, RunRequest},
    util::Backoff,
};

const MAX_ATTEMPTS: usize = 5;
/// After a transient error, the comparison is retried for at least this long, so that it outlasts a failover.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Serialize)]
pub struct VerifySummary {
    /// Whether the last comparison found no difference.
    #[serde(rename = "ok")]
    pub is_consistent: bool,
    pub outputs: Vec<VerifyReport>,
    /// The second comparison. `None` if nothing was repaired.
    pub after_repair: Option<Vec<VerifyReport>>,
}

/// Verifies the mappings in `mapping_names`, or all mappings if that list is empty.
pub async fn verify_mappings(
    context: OperationContext<'_>,
    mapping_names: &[String],
    should_repair: bool,
) -> Result<VerifySummary, Failure> {
    let deployment = context.load_deployment()?;
    let mapping_filter = MappingFilter::new(&deployment, mapping_names)?;
    let pipelines = mapping_filter.filter_pipelines(deployment.require_snapshot_support()?, Output::owns_entries);
    let outputs = compare_pipelines(context, &pipelines).await?;
    let mut after_repair = None;
    if should_repair && !outputs.iter().all(VerifyReport::is_consistent) {
        repair_differences(context, &deployment, &outputs).await?;
        after_repair = Some(compare_pipelines(context, &pipelines).await?);
    }
    let is_consistent = after_repair.as_ref().unwrap_or(&outputs).iter().all(VerifyReport::is_consistent);
    Ok(VerifySummary { is_consistent, outputs, after_repair })
}

async fn compare_pipelines(
    context: OperationContext<'_>,
    pipelines: &[Arc<PipelineSpec>],
) -> Result<Vec<VerifyReport>, Failure> {
    let comparisons = pipelines.iter().map(|pipeline| compare_pipeline(context, pipeline));
    Ok(context.run_until_cancelled(try_join_all(comparisons)).await?.concat())
}

/// Repeats a comparison that fails with a transient error or is inconclusive.
async fn compare_pipeline(
    context: OperationContext<'_>,
    pipeline: &Arc<PipelineSpec>,
) -> Result<Vec<VerifyReport>, Failure> {
    let mut error_count = 0;
    let mut round_count = 0;
    let mut previous_reports = Vec::new();
    let mut backoff = Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
    let mut first_error_at = None;
    let mut last_error_at = None;
    let is_recent = |time: Option<Instant>| time.is_some_and(|time| time.elapsed() < OUTAGE_TIMEOUT);
    loop {
        // The plans are recompiled for each attempt, because DDL may have invalidated the previous one.
        let lane = match context.run_preflight(std::slice::from_ref(pipeline), PreflightMode::Compare).await {
            Ok(mut preflight) => preflight.lanes.remove(0),
            Err(Failure::Errors(errors)) if is_recent(last_error_at) && errors.iter().all(is_outage) => {
                tokio::time::sleep(backoff.next_delay()).await;
                continue;
            }
            Err(failure) => return Err(failure),
        };
        let plans: Vec<_> = lane.plans.into_iter().flatten().collect();
        match verify_pipeline(pipeline, &plans, &lane.catalog, &previous_reports).await {
            Ok(reports) => {
                round_count += 1;
                if round_count == MAX_ATTEMPTS || !reports.iter().any(VerifyReport::needs_recheck) {
                    return Ok(reports);
                }
                previous_reports = reports;
            }
            Err(error) => {
                error_count += 1;
                last_error_at = Some(Instant::now());
                first_error_at = first_error_at.or(last_error_at);
                if error.disposition != Disposition::Transient
                    || error_count >= MAX_ATTEMPTS && !is_recent(first_error_at)
                {
                    return Err(error.into());
                }
                tracing::warn!("restarting verification after a transient error: {error}");
                tokio::time::sleep(backoff.next_delay()).await;
            }
        }
    }
}

/// The preflight reports an unreachable server as a configuration error, so only the kind identifies an outage.
fn is_outage(error: &Error) -> bool {
    use ErrorKind::{Connection, ConnectionRefused, Timeout, Unavailable};
    matches!(error.kind, Connection | ConnectionRefused | Timeout | Unavailable)
}

async fn repair_differences(
    context: OperationContext<'_>,
    deployment: &Deployment,
    reports: &[VerifyReport],
) -> Result<(), Failure> {
    let failed_reports = |pipeline: &PipelineSpec| -> Vec<_> {
        reports.iter().filter(|report| report.target == pipeline.id.name() && !report.is_consistent()).collect()
    };
    let mut pipelines = deployment.active_pipelines();
    pipelines.retain(|pipeline| !failed_reports(pipeline).is_empty());
    let mut runs = Vec::new();
    for lane in context.run_preflight(&pipelines, PreflightMode::Run).await?.lanes {
        let failed_reports = failed_reports(&lane.pipeline);
        let job_filter = JobFilter::Outputs(failed_reports.iter().map(|report| report.output.clone()).collect());
        let requests = failed_reports.into_iter().flat_map(VerifyReport::build_repair_requests).collect();
        runs.push(LaneRun { lane, request: RunRequest { requests, job_filter, accept_source: false } });
    }
    run_lanes(context, deployment, runs, |_, _| {}).await.map(drop)
}
