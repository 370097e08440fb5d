//! The inputs that all operations share, and the ways in which they fail.

use std::{path::Path, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::preflight::{self, PreflightMode, PreflightReport};
use crate::{
    config::Settings,
    error::Error,
    pipeline::{Deployment, PipelineSpec, check_project},
    state::StoredCheckpoint,
};

/// The reason why an operation returned no report.
pub enum Failure {
    Errors(Vec<Error>),
    Interrupted,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Errors(vec![error])
    }
}

impl From<Vec<Error>> for Failure {
    fn from(errors: Vec<Error>) -> Self {
        Self::Errors(errors)
    }
}

#[derive(Clone, Copy)]
pub struct OperationContext<'a> {
    pub settings: &'a Settings,
    pub mappings_dir: &'a Path,
    pub state_dir: &'a Path,
    /// An operation that runs a lane observes this token, so that the lane can release its lease. Any other operation
    /// is cancelled by dropping its future.
    pub cancellation: &'a CancellationToken,
}

impl OperationContext<'_> {
    pub fn load_deployment(self) -> Result<Deployment, Vec<Error>> {
        Deployment::load(self.settings, self.mappings_dir, self.state_dir)
    }

    /// Fails if a target belongs to another project with this deployment's name. It is for commands that write only to
    /// the source, so a target that is not configured or not reachable is skipped.
    pub async fn reject_other_projects(self) -> Result<(), Error> {
        let Ok(deployment) = self.load_deployment() else { return Ok(()) };
        for pipeline in deployment.active_pipelines() {
            if let Ok(Some(stored)) = StoredCheckpoint::load(&mut *pipeline.target.create_sink()).await {
                check_project(&pipeline, pipeline.load_local_state()?.as_ref(), &stored)?;
            }
        }
        Ok(())
    }

    pub async fn run_until_cancelled<T>(self, future: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        self.cancellation.run_until_cancelled(future).await.unwrap_or(Err(Failure::Interrupted))
    }

    /// Runs the preflight checks, and fails if they find any error.
    pub async fn run_preflight(
        self,
        pipelines: &[Arc<PipelineSpec>],
        mode: PreflightMode,
    ) -> Result<PreflightReport, Failure> {
        let report = self.run_until_cancelled(async { Ok(preflight::run_checks(pipelines, mode).await) }).await?;
        if report.errors.is_empty() { Ok(report) } else { Err(report.errors.into()) }
    }
}
