//! Finds the outputs of a checkpoint that no mapping defines, and has their lane remove their entries.

use std::sync::Arc;

use super::{UnmappedOutput, is_purgeable};
use crate::{
    error::{Error, Result},
    mapping::scopes_overlap,
    model::{Action, Destination, JobFilter, Request, Scope},
    operations::{
        Failure, OperationContext,
        preflight::PreflightMode,
        run_once::{LaneRun, PipelineCheckpoint, run_lanes},
    },
    pipeline::{ClaimClient, Deployment, OutputRecords, PipelineSpec, RunRequest, check_project},
    state::{Access, StoredCheckpoint},
};

/// The outputs of one pipeline that no mapping defines.
pub struct RetiredOutputs {
    pipeline: Arc<PipelineSpec>,
    /// Whether the target has no mappings, but outputs that no lane has retired yet. They keep their claims until then.
    has_outputs_to_retire: bool,
    pub outputs: Vec<UnmappedOutput>,
    /// The destination of each of `outputs`.
    destinations: Vec<Arc<Destination>>,
    /// The scopes of the pipeline's mapped outputs, whose entries are retained.
    mapped_scopes: Vec<Scope>,
}

impl RetiredOutputs {
    /// Omits the outputs whose scope another deployment, or another of `pipelines`, has taken over. Returns `None` if
    /// the target stores no entries, or if only another project uses it.
    pub async fn find(pipeline: &Arc<PipelineSpec>, pipelines: &[Arc<PipelineSpec>]) -> Result<Option<Self>> {
        let Some(mut claim_client) = ClaimClient::new(pipeline) else { return Ok(None) };
        let stored = StoredCheckpoint::load(&mut *pipeline.target.create_sink()).await?;
        if let Some(stored) = &stored
            && let Err(error) = check_project(pipeline, pipeline.load_local_state()?.as_ref(), stored)
        {
            if !pipeline.outputs.is_empty() {
                return Err(error);
            }
            tracing::warn!("skipping a target that no mapping uses: {error}");
            return Ok(None);
        }
        let mut records = select_records(pipeline, stored)?;
        let has_outputs_to_retire = pipeline.outputs.is_empty() && records.values().any(|record| !record.is_retired);
        claim_client.remove_revoked_outputs(&mut records).await?;

        let is_mapped = |id: &str| pipeline.outputs.iter().any(|output| output.id == id);
        let mut retired_records: Vec<_> =
            records.iter().filter(|(id, record)| !is_mapped(id) && is_purgeable(id, record)).collect();
        if !retired_records.is_empty() {
            let owners = claim_client.list_other_owners(&records).await?;
            let peer_scopes = list_peer_scopes(pipeline, pipelines).await?;
            retired_records.retain(|(id, record)| {
                let Some(claim) = claim_client.build_claim(id, record) else { return false };
                let mut other_claims = owners.iter().flat_map(|owner| &owner.claims);
                !other_claims.any(|other| other.access != Access::Invalidation && claim.conflicts_with(other))
                    && !peer_scopes.iter().any(|scope| scopes_overlap(&claim.scope, scope))
            });
        }
        let mapped_records =
            records.iter().filter(|(id, record)| is_mapped(id) && record.destination.format.is_persisted());
        let mut retired = Self {
            pipeline: pipeline.clone(),
            has_outputs_to_retire,
            outputs: Vec::new(),
            destinations: retired_records.iter().map(|(_, record)| record.destination.clone()).collect(),
            mapped_scopes: mapped_records.map(|(_, record)| record.destination.scope.clone()).collect(),
        };
        for ((id, record), entry_count) in retired_records.into_iter().zip(retired.count_entries().await?) {
            retired.outputs.push(UnmappedOutput::new(pipeline, id, record, entry_count));
        }
        Ok(Some(retired))
    }

    /// Returns the number of entries in each of `destinations`.
    async fn count_entries(&self) -> Result<Vec<u64>> {
        let mut entry_counts = vec![0; self.destinations.len()];
        let mut scanner = self.pipeline.target.require_scanner()?;
        scanner.start_scan(&self.destinations, &self.mapped_scopes)?;
        while let Some(entries) = scanner.next_page().await? {
            for (index, _) in entries {
                entry_counts[index] += 1;
            }
        }
        Ok(entry_counts)
    }

    /// Subtracts the entries that still exist from the counts of `outputs`.
    async fn subtract_remaining_entries(&mut self) -> Result<()> {
        let remaining_counts = self.count_entries().await?;
        for (output, remaining_count) in self.outputs.iter_mut().zip(remaining_counts) {
            output.entry_count = output.entry_count.saturating_sub(remaining_count);
            output.remaining_count = remaining_count;
        }
        Ok(())
    }
}

/// Removes the entries of `retired_outputs`, and updates their counts.
pub async fn remove_entries(
    context: OperationContext<'_>,
    deployment: &Deployment,
    retired_outputs: &mut [RetiredOutputs],
) -> Result<(), Failure> {
    let list_output_ids = |pipeline: &PipelineSpec| -> Vec<_> {
        let retired = retired_outputs.iter().filter(|retired| retired.pipeline.id.name() == pipeline.id.name());
        retired.flat_map(|retired| &retired.outputs).map(|output| output.output.clone()).collect()
    };
    let affected =
        retired_outputs.iter().filter(|retired| retired.has_outputs_to_retire || !retired.outputs.is_empty());
    let pipelines: Vec<_> = affected.map(|retired| retired.pipeline.clone()).collect();
    let mut runs = Vec::new();
    for lane in context.run_preflight(&pipelines, PreflightMode::Run).await?.lanes {
        let ids = list_output_ids(&lane.pipeline);
        let requests = ids.iter().map(|id| Request { output: id.clone(), action: Action::Purge }).collect();
        let request = RunRequest { requests, job_filter: JobFilter::Outputs(ids), accept_source: false };
        runs.push(LaneRun { lane, request });
    }
    for PipelineCheckpoint { pipeline, stored } in run_lanes(context, deployment, runs, |_, _| {}).await? {
        if let Some(id) = list_output_ids(&pipeline).iter().find(|id| stored.checkpoint.outputs.contains_key(*id)) {
            let error = Error::fatal(format!("the running service still has `{id}`"));
            return Err(error.with_help("deploy these mappings to the service, and purge again").into());
        }
    }
    for retired in retired_outputs {
        context.run_until_cancelled(async { Ok(retired.subtract_remaining_entries().await?) }).await?;
    }
    Ok(())
}

/// Returns the records of `stored`, or those in the state directory if the target has no checkpoint.
fn select_records(pipeline: &PipelineSpec, stored: Option<StoredCheckpoint>) -> Result<Arc<OutputRecords>> {
    match stored {
        Some(stored) => Ok(stored.checkpoint.outputs),
        None => Ok(pipeline.load_local_state()?.map(|local_state| local_state.outputs).unwrap_or_default()),
    }
}

/// Returns the resolved scopes in which the other `pipelines` on the server of `pipeline` store data.
async fn list_peer_scopes(pipeline: &PipelineSpec, pipelines: &[Arc<PipelineSpec>]) -> Result<Vec<Scope>> {
    let mut scopes = Vec::new();
    for peer in pipelines {
        if peer.id == pipeline.id || peer.target.server_id() != pipeline.target.server_id() {
            continue;
        }
        let records = select_records(peer, StoredCheckpoint::load(&mut *peer.target.create_sink()).await?)?;
        let stored_records =
            records.values().filter(|record| !record.is_retired && record.destination.format.is_persisted());
        scopes.extend(stored_records.map(|record| peer.target.resolve_scope(&record.destination.scope)));
    }
    Ok(scopes)
}
