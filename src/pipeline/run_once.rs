//! Runs a lane until a command's request is complete.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{Barrier, watch};
use tokio_util::sync::CancellationToken;

use super::{
    CatchUpWaiter, PipelineSpec, PipelineSupervisor, PreflightCache, consumer_slot,
    retry::{Retry, retry_until_ok},
};
use crate::{
    error::{Error, Result},
    model::{Action, JobFilter, Request},
    state::{FORMAT_VERSION, RequestEnvelope, StoredCheckpoint},
};

/// The work that a command requests from a lane, regardless of which process holds the lease.
#[derive(Clone, Default)]
pub struct RunRequest {
    pub requests: Vec<Request>,
    pub job_filter: JobFilter,
    pub accept_source: bool,
}

/// Waits until `run_request` is complete and the target contains everything that the source had committed at the
/// time of the call. Returns `None` if `stop` is cancelled first.
///
/// The lease holder does the work. If there is none, this process holds the lease until the work is complete.
/// The lanes of a shared consumer wait for each other at `barrier` before they stop.
pub async fn run_until_caught_up(
    pipeline: &Arc<PipelineSpec>,
    preflight_cache: PreflightCache,
    mut run_request: RunRequest,
    barrier: &Barrier,
    stop: &CancellationToken,
    on_progress: impl Fn(&StoredCheckpoint),
) -> Result<Option<StoredCheckpoint>> {
    let mut retry = Retry::new("connecting to the source and target", &pipeline.metrics);
    let request = if run_request.requests.is_empty() {
        None
    } else {
        let mut requests = std::mem::take(&mut run_request.requests);
        requests.extend(build_rate_limit_requests(pipeline, &requests));
        let envelope = RequestEnvelope { version: FORMAT_VERSION, requests };
        let json = serde_json::to_vec(&envelope).expect("requests serialize to JSON");
        Some((format!("{:032x}", fastrand::u128(..)), json))
    };
    let prepare = async {
        let watermark = retry_until_ok!(retry, pipeline.source.fetch_high_watermark().await);
        let mut waiter = CatchUpWaiter::new(
            consumer_slot::select_active_slot(pipeline).await,
            watermark.clone(),
            run_request.job_filter.clone(),
        );
        waiter.require_same_server().await?;
        waiter.request = request;
        retry_until_ok!(retry, waiter.submit_request().await);
        Ok::<_, Error>((waiter, watermark))
    };
    let Some((mut waiter, watermark)) = stop.run_until_cancelled(prepare).await.transpose()? else {
        return Ok(None);
    };

    let mut supervisor = PipelineSupervisor::new(watch::channel(pipeline.clone()).1, preflight_cache);
    supervisor.job_filter = run_request.job_filter;
    supervisor.accept_source = run_request.accept_source;
    let barrier = pipeline.shared_consumer.as_ref().map(|_| barrier);
    supervisor.stop_watermark.send_replace(barrier.is_none().then_some(watermark));
    waiter.local_process_id = Some(supervisor.process_id.clone());
    let stop_supervisor = stop.child_token();
    let mut supervisor_task = std::pin::pin!(supervisor.run(stop_supervisor.clone()));
    tokio::select! {
        result = &mut supervisor_task => result?,
        wait_result = async {
            waiter.wait(&on_progress).await?;
            Ok::<_, Error>(OptionFuture::from(barrier.map(Barrier::wait)).await)
        } => {
            stop_supervisor.cancel();
            supervisor_task.await?;
            wait_result?;
        }
    }
    if stop.is_cancelled() {
        return Ok(None);
    }
    let mut sink = waiter.pipeline.target.create_sink();
    let stored = retry_until_ok!(retry, StoredCheckpoint::load(&mut *sink).await);
    if let Some(stored) = &stored {
        on_progress(stored);
    }
    Ok(stored)
}

/// Returns the requests that apply this process's rate limit to the scans that `requests` start in the lease holder.
fn build_rate_limit_requests(pipeline: &PipelineSpec, requests: &[Request]) -> Vec<Request> {
    let Some(max_rows_per_second) = pipeline.max_rows_per_second else { return Vec::new() };
    let scans = requests.iter().filter(|request| matches!(request.action, Action::Warm { .. } | Action::Sweep));
    let action = Action::LimitRate { max_rows_per_second };
    scans.map(|request| Request { output: request.output.clone(), action: action.clone() }).collect()
}
