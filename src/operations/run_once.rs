//! Runs lanes once on behalf of a command, and finds the stopped outputs and dead letters that remain.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::Barrier;

use super::{
    Failure, OperationContext,
    preflight::{LaneReport, PreflightMode},
};
use crate::{
    error::{Error, Result},
    model::JobFilter,
    pipeline::{self, Deployment, PipelineSpec, RunRequest},
    state::{StoredCheckpoint, dead_letter::DeadLetterLog},
};

/// A lane that has passed the preflight checks, and the work that is requested from it.
pub struct LaneRun {
    pub lane: LaneReport,
    pub request: RunRequest,
}

/// A pipeline, and the checkpoint that was loaded from its target.
pub struct PipelineCheckpoint {
    pub pipeline: Arc<PipelineSpec>,
    pub stored: StoredCheckpoint,
}

impl LaneRun {
    fn shares_consumer(&self) -> bool {
        self.lane.pipeline.shared_consumer.is_some()
    }
}

/// Runs `lanes` until their targets contain every change that was committed before the call. Returns an error for each
/// problem that remains.
pub async fn catch_up(
    context: OperationContext<'_>,
    deployment: &Deployment,
    lanes: Vec<LaneReport>,
) -> Result<Vec<Error>, Failure> {
    let runs = lanes.into_iter().map(|lane| LaneRun { lane, request: RunRequest::default() }).collect();
    let checkpoints = run_lanes(context, deployment, runs, |_, _| {}).await?;
    Ok(find_remaining_errors(deployment, &checkpoints, |_| true)?)
}

/// Runs each lane until its request is complete, and returns the lanes' checkpoints. A failed lane stops only
/// the lanes that share its consumer.
pub(super) async fn run_lanes(
    context: OperationContext<'_>,
    deployment: &Deployment,
    mut runs: Vec<LaneRun>,
    on_progress: impl Fn(&PipelineSpec, &StoredCheckpoint),
) -> Result<Vec<PipelineCheckpoint>, Failure> {
    add_shared_consumer_lanes(context, deployment, &mut runs).await?;
    let barrier = Barrier::new(runs.iter().filter(|run| run.shares_consumer()).count());
    let stop_shared_lanes = context.cancellation.child_token();
    let run_lane = async |LaneRun { lane, request }| {
        let LaneReport { pipeline, preflight_cache, .. } = lane;
        let stop = match pipeline.shared_consumer {
            Some(_) => stop_shared_lanes.clone(),
            None => context.cancellation.child_token(),
        };
        let report_progress = |stored: &StoredCheckpoint| on_progress(&pipeline, stored);
        let result =
            pipeline::run_until_caught_up(&pipeline, preflight_cache, request, &barrier, &stop, report_progress).await;
        let stored = result.inspect_err(|_| stop.cancel())?;
        Ok(stored.map(|stored| PipelineCheckpoint { pipeline, stored }))
    };
    let results = join_all(runs.into_iter().map(run_lane)).await;
    let checkpoints = results.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    if context.cancellation.is_cancelled() { Err(Failure::Interrupted) } else { Ok(checkpoints) }
}

/// Lanes that share a consumer advance together, so if `runs` has one of them, this adds all the others.
async fn add_shared_consumer_lanes(
    context: OperationContext<'_>,
    deployment: &Deployment,
    runs: &mut Vec<LaneRun>,
) -> Result<(), Failure> {
    let mut missing_pipelines = deployment.active_pipelines();
    missing_pipelines.retain(|pipeline| {
        pipeline.shared_consumer.is_some() && runs.iter().all(|run| run.lane.pipeline.id != pipeline.id)
    });
    if missing_pipelines.is_empty() || !runs.iter().any(LaneRun::shares_consumer) {
        return Ok(());
    }
    let accept_source = runs.iter().any(|run| run.request.accept_source);
    let request = RunRequest { requests: Vec::new(), job_filter: JobFilter::SpecificRows, accept_source };
    let lanes = context.run_preflight(&missing_pipelines, PreflightMode::RunFromAnySource).await?.lanes;
    runs.extend(lanes.into_iter().map(|lane| LaneRun { lane, request: request.clone() }));
    Ok(())
}

/// Returns errors that describe the stopped outputs and dead letters of the mappings that satisfy `is_selected`.
pub(super) fn find_remaining_errors(
    deployment: &Deployment,
    checkpoints: &[PipelineCheckpoint],
    is_selected: impl Fn(&str) -> bool,
) -> Result<Vec<Error>> {
    let mut errors: Vec<_> =
        checkpoints.iter().flat_map(|checkpoint| find_stopped_outputs(&checkpoint.stored, &is_selected)).collect();
    errors.extend(find_local_dead_letters(deployment, &is_selected)?);
    errors.extend(find_external_dead_letters(checkpoints, &is_selected));
    Ok(errors)
}

/// Returns an error for each stopped output whose mapping satisfies `is_selected`.
pub(super) fn find_stopped_outputs(stored: &StoredCheckpoint, is_selected: impl Fn(&str) -> bool) -> Vec<Error> {
    let mut errors = Vec::new();
    for (id, record) in stored.checkpoint.outputs.iter() {
        let mapping = &record.mapping;
        if !record.is_retired
            && is_selected(mapping)
            && let Some(reason) = &record.stop_reason
        {
            errors.push(Error::fatal(format!("`{id}` of mapping `{mapping}` is stopped: {reason}")));
        }
    }
    errors
}

/// Returns an error if this state directory has dead letters.
fn find_local_dead_letters(deployment: &Deployment, is_selected: impl Fn(&str) -> bool) -> Result<Option<Error>> {
    let mut dead_letter_count = 0;
    let mut first_error = None;
    DeadLetterLog::new(&deployment.state_dir).for_each(|dead_letter| {
        if dead_letter.deployment == deployment.name && is_selected(&dead_letter.mapping) {
            dead_letter_count += 1;
            first_error.get_or_insert(dead_letter.error);
        }
    })?;
    Ok(first_error.map(|first_error| {
        Error::fatal(format!("dead letters: {dead_letter_count}; first error: {first_error}"))
            .with_help("`replicate dead-letters list` shows them")
    }))
}

/// Returns an error if `checkpoints` count dead letters that are stored in another state directory.
pub(super) fn find_external_dead_letters(
    checkpoints: &[PipelineCheckpoint],
    is_selected: impl Fn(&str) -> bool,
) -> Option<Error> {
    let mut external_count = 0;
    for PipelineCheckpoint { pipeline, stored } in checkpoints {
        if pipeline.has_dead_letters_of(stored) {
            continue;
        }
        for (id, count) in &stored.lease.dead_letter_counts {
            if stored.checkpoint.outputs.get(id).is_some_and(|record| is_selected(&record.mapping)) {
                external_count += count;
            }
        }
    }
    (external_count > 0).then(|| {
        Error::fatal(format!("dead letters: {external_count}, in the running service's state directory"))
            .with_help("pass that directory with --state-dir")
    })
}
