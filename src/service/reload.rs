//! Runs the lanes, and reloads them when the mapping files change.
//!
//! A reload is atomic, and takes effect only after the new files pass the same preflight checks as at startup. A lane
//! whose outputs have changed resumes from its checkpoint without releasing its lease, and warms only those outputs.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::{signal::unix::Signal, sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::lane::run_lane;
use crate::{
    error::{Error, Result},
    model::PipelineId,
    operations::{
        preflight,
        preflight::{LaneReport, PreflightMode},
    },
    pipeline::{Deployment, PipelineSpec},
};

const FILE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The files must be unchanged for this long before they are read, because an editor may save in several steps.
const FILE_DEBOUNCE: Duration = Duration::from_millis(150);
/// Interval between retries of a failed reload. Its cause may be on a server, such as a table that does not exist yet.
const RELOAD_RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// The state that the service publishes to the HTTP endpoints.
#[derive(Clone, Default)]
pub struct ServiceState {
    /// Empty until the first preflight has passed.
    pub pipelines: Vec<Arc<PipelineSpec>>,
    /// The errors that prevented the current mapping files from being loaded.
    pub mapping_errors: Vec<Error>,
}

/// The path, size and modification time of each mapping file in a directory. Symbolic links are followed, because
/// Kubernetes updates a mounted volume by replacing their targets.
#[derive(PartialEq)]
pub struct DirectoryFingerprint(BTreeMap<PathBuf, Option<(u64, SystemTime)>>);

impl DirectoryFingerprint {
    pub fn from_dir(dir: &Path) -> Self {
        let read_metadata =
            |path: &Path| path.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?))).ok();
        let paths = crate::mapping::list_mapping_files(dir).unwrap_or_default();
        Self(paths.into_iter().map(|path| (path.clone(), read_metadata(&path))).collect())
    }
}

pub struct Service<'a> {
    pub mappings_dir: &'a Path,
    /// The fingerprint of `mappings_dir`, taken before the running mappings were read.
    pub fingerprint: DirectoryFingerprint,
    pub load_deployment: &'a dyn Fn() -> Result<Deployment, Vec<Error>>,
    pub sighup: Signal,
    pub state: watch::Sender<ServiceState>,
}

/// The lanes that this process runs.
struct LaneSet {
    handles: BTreeMap<PipelineId, (watch::Sender<Arc<PipelineSpec>>, CancellationToken)>,
    tasks: JoinSet<Result<()>>,
    stop: CancellationToken,
}

impl Service<'_> {
    /// Runs until `stop` is cancelled or a lane finds that the process must exit.
    pub async fn run(mut self, initial_lanes: Vec<LaneReport>, stop: &CancellationToken) -> Result<()> {
        let mut lanes = LaneSet { handles: BTreeMap::new(), tasks: JoinSet::new(), stop: stop.child_token() };
        self.state
            .send_replace(ServiceState { pipelines: lanes.reconcile_lanes(initial_lanes), mapping_errors: Vec::new() });
        let stop = lanes.stop.clone();
        while let Some(reloaded_lanes) = stop.run_until_cancelled(self.wait_for_valid_mappings()).await {
            let pipelines = lanes.reconcile_lanes(reloaded_lanes);
            tracing::info!("the mappings are reloaded");
            self.state.send_replace(ServiceState { pipelines, mapping_errors: Vec::new() });
        }
        lanes.tasks.join_all().await.into_iter().collect()
    }

    async fn wait_for_valid_mappings(&mut self) -> Vec<LaneReport> {
        loop {
            let is_user_triggered = self.wait_for_reload_trigger().await;
            let errors = match self.load_and_check_mappings().await {
                Ok(lanes) => return lanes,
                Err(errors) => errors,
            };
            self.state.send_modify(|state| {
                for error in errors.iter().filter(|error| is_user_triggered || !state.mapping_errors.contains(error)) {
                    tracing::error!("cannot reload the mappings; the last valid mappings remain active: {error}");
                }
                state.mapping_errors = errors;
            });
        }
    }

    /// Waits until the files must be read again. Returns `true` after a file change or SIGHUP, and `false` for a
    /// periodic retry.
    async fn wait_for_reload_trigger(&mut self) -> bool {
        let start = Instant::now();
        let is_user_triggered = loop {
            if tokio::time::timeout(FILE_POLL_INTERVAL, self.sighup.recv()).await.is_ok()
                || DirectoryFingerprint::from_dir(self.mappings_dir) != self.fingerprint
            {
                break true;
            } else if start.elapsed() > RELOAD_RETRY_INTERVAL && !self.state.borrow().mapping_errors.is_empty() {
                break false;
            }
        };
        loop {
            self.fingerprint = DirectoryFingerprint::from_dir(self.mappings_dir);
            tokio::time::sleep(FILE_DEBOUNCE).await;
            if DirectoryFingerprint::from_dir(self.mappings_dir) == self.fingerprint {
                return is_user_triggered;
            }
        }
    }

    async fn load_and_check_mappings(&self) -> Result<Vec<LaneReport>, Vec<Error>> {
        let preflight = preflight::run_checks(&(self.load_deployment)()?.active_pipelines(), PreflightMode::Run).await;
        if !preflight.errors.is_empty() {
            return Err(preflight.errors);
        }
        for warning in &preflight.warnings {
            tracing::warn!("{warning}");
        }
        Ok(preflight.lanes)
    }
}

impl LaneSet {
    /// Starts, restarts and stops lanes to match `lanes`. Returns the pipelines that are now running.
    fn reconcile_lanes(&mut self, lanes: Vec<LaneReport>) -> Vec<Arc<PipelineSpec>> {
        let removed_lanes = self.handles.extract_if(.., |id, _| lanes.iter().all(|lane| lane.pipeline.id != *id));
        for (_, (_, stop)) in removed_lanes {
            stop.cancel();
        }
        for LaneReport { pipeline, preflight_cache, .. } in lanes {
            if let Some((pipeline_sender, _)) = self.handles.get(&pipeline.id) {
                let current = pipeline_sender.borrow().clone();
                if !current.is_equivalent_to(&pipeline) {
                    let reloaded_pipeline =
                        PipelineSpec { metrics: current.metrics.clone(), ..PipelineSpec::clone(&pipeline) };
                    pipeline_sender.send_replace(Arc::new(reloaded_pipeline));
                }
                continue;
            }
            let pipeline_sender = watch::Sender::new(pipeline.clone());
            let lane_stop = self.stop.child_token();
            let stop = self.stop.clone();
            let lane = run_lane(pipeline_sender.subscribe(), preflight_cache, lane_stop.clone());
            self.tasks.spawn(async move { lane.await.inspect_err(|_| stop.cancel()) });
            self.handles.insert(pipeline.id.clone(), (pipeline_sender, lane_stop));
        }
        self.handles.values().map(|(pipeline_sender, _)| pipeline_sender.borrow().clone()).collect()
    }
}
