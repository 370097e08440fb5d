//! Reads the status from the checkpoints in the targets, so it works from any machine, with or without a running
//! service.

mod output;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde::Serialize;

pub use self::output::list_output_statuses;
use super::{Failure, OperationContext};
use crate::{
    error::{Disposition, Error, Result},
    model::{Checkpoint, Watermark},
    observe::{LagTracker, OutputStatus},
    pipeline::{PipelineSpec, consumer_slot},
    state::{StoredCheckpoint, dead_letter::DeadLetterLog},
};

/// The maximum time to wait for a lagging lane to advance its position.
const NEXT_CHANGE_TIMEOUT: Duration = Duration::from_millis(1500);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Serialize)]
pub struct StatusReport {
    pub targets: Vec<TargetStatus>,
    /// The errors that fail the command. An unreachable server is only a part of its target's status.
    #[serde(skip)]
    pub configuration_errors: Vec<Error>,
}

#[derive(Serialize)]
pub struct TargetStatus {
    pub name: String,
    #[serde(rename = "running")]
    pub is_running: bool,
    pub position: Option<String>,
    /// The age of the last applied change, or 0 if the source has no later change. `None` if it is unknown.
    pub lag_seconds: Option<u64>,
    pub changes_in: u64,
    pub writes_out: u64,
    #[serde(rename = "dead_letters")]
    pub dead_letter_count: u64,
    pub error: Option<String>,
    pub outputs: Vec<OutputStatus>,
}

pub async fn fetch_status(context: OperationContext<'_>) -> Result<StatusReport, Failure> {
    let deployment = context.load_deployment()?;
    let pipelines = deployment.active_pipelines();
    // The watermarks are fetched before the checkpoints, so that later commits do not count as lag.
    let watermarks = join_all(pipelines.iter().map(|pipeline| pipeline.source.sample_high_watermark(""))).await;
    let checkpoints =
        join_all(pipelines.iter().zip(&watermarks).map(|(pipeline, watermark)| load_checkpoint(pipeline, watermark)))
            .await;
    let mut dead_letter_counts = BTreeMap::<_, u64>::new();
    DeadLetterLog::new(&deployment.state_dir).for_each(|dead_letter| {
        *dead_letter_counts.entry((dead_letter.target, dead_letter.output)).or_default() +=
            u64::from(dead_letter.deployment == deployment.name);
    })?;
    let mut targets = Vec::new();
    for ((pipeline, stored), watermark) in pipelines.iter().zip(&checkpoints).zip(&watermarks) {
        // If this state directory holds the lane's dead letter log, its counts are exact. Otherwise the lease's counts
        // are used.
        let has_log = stored.iter().flatten().any(|stored| pipeline.has_dead_letters_of(stored));
        let count_dead_letters = |output: &str| match stored {
            Ok(Some(stored)) if !has_log => stored.lease.dead_letter_counts.get(output).copied().unwrap_or(0),
            _ => dead_letter_counts.get(&(pipeline.id.name(), output.to_owned())).copied().unwrap_or(0),
        };
        targets.push(build_target_status(pipeline, stored, watermark, count_dead_letters));
    }
    let errors = checkpoints.into_iter().filter_map(Result::err).chain(watermarks.into_iter().find_map(Result::err));
    let configuration_errors: Vec<_> = errors.filter(|error| error.disposition == Disposition::Configuration).collect();
    Ok(StatusReport { targets, configuration_errors })
}

/// Loads the checkpoint of `pipeline`. Lag is the age of the last applied change, which is misleadingly high after an
/// idle period. If a running lane is behind `watermark`, this waits up to `NEXT_CHANGE_TIMEOUT` for it to advance.
async fn load_checkpoint(
    pipeline: &Arc<PipelineSpec>,
    watermark: &Result<Watermark>,
) -> Result<Option<StoredCheckpoint>> {
    let mut sink = consumer_slot::select_active_slot(pipeline).await.target.create_sink();
    let start = Instant::now();
    let mut initial_event_time = None;
    loop {
        let stored = StoredCheckpoint::load(&mut *sink).await?;
        let is_waiting = match (&stored, watermark) {
            (Some(stored), Ok(watermark)) if stored.has_active_holder() => {
                let position = &stored.checkpoint.progress.position;
                !position.has_reached(watermark)
                    && *initial_event_time.get_or_insert(position.commit_time) == position.commit_time
            }
            _ => false,
        };
        if !is_waiting || start.elapsed() > NEXT_CHANGE_TIMEOUT {
            return Ok(stored);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn build_target_status(
    pipeline: &PipelineSpec,
    stored: &Result<Option<StoredCheckpoint>>,
    watermark: &Result<Watermark>,
    count_dead_letters: impl Fn(&str) -> u64,
) -> TargetStatus {
    let empty_checkpoint = Checkpoint::default();
    let checkpoint =
        stored.as_ref().ok().map(|stored| stored.as_ref().map_or(&empty_checkpoint, |stored| &stored.checkpoint));
    let outputs = list_output_statuses(pipeline, checkpoint, count_dead_letters);
    let error = stored.as_ref().err().or(watermark.as_ref().err()).map(Error::to_string);
    let stored = stored.as_ref().ok().and_then(Option::as_ref);
    let running_checkpoint = stored.filter(|stored| stored.has_active_holder());
    let position = stored.map(|stored| &stored.checkpoint.progress.position);
    let lag_seconds = position.zip(watermark.as_ref().ok()).and_then(|(position, watermark)| {
        if position.has_reached(watermark) {
            Some(0)
        } else {
            LagTracker::compute_upper_bound(position).map(|lag| lag.as_secs())
        }
    });
    TargetStatus {
        name: pipeline.id.name(),
        is_running: running_checkpoint.is_some(),
        position: position.map(ToString::to_string),
        lag_seconds,
        changes_in: outputs.iter().map(|output| output.counts.changes_in).sum(),
        writes_out: outputs.iter().map(|output| output.counts.writes_out).sum(),
        dead_letter_count: outputs.iter().map(|output| output.dead_letter_count).sum(),
        error: error.or_else(|| stored?.lease.last_error.clone()),
        outputs,
    }
}
