//! Validates mappings, sources and targets before anything is written.

mod merged_fields;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;

use self::merged_fields::{add_leftover_fields, find_newly_owned_fields};
use crate::{
    error::{Disposition, Error, Result},
    lane::{build_external_entry_error, build_field_conflict_error},
    mapping,
    mapping::{Output, Plan},
    model::{Catalog, Destination, OutputRecord},
    pipeline::{
        ClaimClient, PipelineSpec, PreflightCache, check_project, check_source_identity, consumer_slot,
        find_first_entries,
    },
    source::{SchemaDiscovery, SchemaOrigin},
    state::{StoredCheckpoint, dead_letter::DeadLetterLog},
};

#[derive(Clone, Copy, PartialEq)]
pub enum PreflightMode {
    /// Starts the service. Errors in a configuration that has run before are tolerated, because the lane handles them.
    Run,
    /// Like `Run`, but skips the source identity check (`--accept-source`).
    RunFromAnySource,
    /// Reports every error.
    Check,
    /// Skips the target and ownership checks, because nothing will be written.
    Compare,
}

#[derive(Default)]
pub struct PreflightReport {
    pub errors: Vec<Error>,
    pub warnings: Vec<Error>,
    pub lanes: Vec<LaneReport>,
}

pub struct LaneReport {
    pub pipeline: Arc<PipelineSpec>,
    /// The plan of each output of `pipeline`, or `None` if the output could not be compiled against its table.
    pub plans: Vec<Option<Arc<Plan>>>,
    /// For each output, the reason why it would be warmed.
    pub warm_reasons: Vec<Option<&'static str>>,
    pub preflight_cache: PreflightCache,
    pub catalog: Catalog,
    /// The destination of each output, from its plan or otherwise from the record of its last run.
    destinations: Vec<Option<Arc<Destination>>>,
    is_known_source: bool,
    /// Whether any output has not run with its current mapping.
    has_new_outputs: bool,
    errors: Vec<Error>,
}

impl PreflightMode {
    fn tolerates_outage(self) -> bool {
        matches!(self, Self::Run | Self::RunFromAnySource)
    }

    /// Returns `error` as a startup error, or `None` if it is a transient outage that the lane will retry.
    fn filter_error(self, error: Error, has_connected_before: bool) -> Option<Error> {
        let is_outage = error.disposition == Disposition::Transient && has_connected_before && self.tolerates_outage();
        if is_outage { None } else { Some(error.into_startup_error()) }
    }
}

/// Checks all `pipelines`, and returns the deduplicated errors and warnings together with a report for each lane.
pub async fn run_checks(pipelines: &[Arc<PipelineSpec>], mode: PreflightMode) -> PreflightReport {
    let mut preflight = PreflightReport::default();
    let dead_letter_check = pipelines.first().map(|pipeline| DeadLetterLog::new(&pipeline.state_dir).for_each(drop));
    preflight.errors.extend(dead_letter_check.and_then(Result::err));
    for pipelines in pipelines.chunk_by(|previous, next| Arc::ptr_eq(&previous.source, &next.source)) {
        preflight.check_pipelines(pipelines, mode).await;
    }
    // Targets on the same server can conflict with each other, so ownership is checked per server.
    let mut outputs_by_server = BTreeMap::<_, Vec<_>>::new();
    for LaneReport { pipeline, plans, destinations, errors, .. } in &preflight.lanes {
        preflight.errors.extend(errors.iter().cloned());
        preflight.warnings.extend(plans.iter().flatten().flat_map(|plan| plan.warnings()));
        let resolve_destination = |destination: &Destination| Destination {
            scope: pipeline.target.resolve_scope(&destination.scope),
            ..destination.clone()
        };
        let outputs = pipeline
            .outputs
            .iter()
            .zip(destinations)
            .filter_map(|(output, destination)| Some((output, resolve_destination(destination.as_ref()?))));
        outputs_by_server.entry(pipeline.target.server_id()).or_default().extend(outputs);
    }
    for outputs in outputs_by_server.values() {
        let output_destinations: Vec<_> =
            outputs.iter().map(|(output, destination)| (&***output, destination)).collect();
        preflight.errors.extend(mapping::find_conflicts(&output_destinations));
    }
    for errors in [&mut preflight.errors, &mut preflight.warnings] {
        let mut seen_messages = std::collections::HashSet::new();
        errors.retain(|error| seen_messages.insert(error.to_string()));
    }
    preflight
}

impl PreflightReport {
    /// Checks `pipelines`, which must all have the same source.
    async fn check_pipelines(&mut self, pipelines: &[Arc<PipelineSpec>], mode: PreflightMode) {
        let source = &pipelines[0].source;
        let table_patterns: Vec<_> = pipelines.iter().flat_map(|pipeline| pipeline.table_patterns()).collect();
        let discovery = source.discover_schema(&table_patterns).await;
        let lanes =
            join_all(pipelines.iter().map(|pipeline| check_lane(pipeline, discovery.as_ref().ok(), mode))).await;
        // A source outage is tolerated only if every mapping has run before, and was therefore validated.
        let has_run = |lane: &LaneReport| lane.is_known_source && lane.destinations.iter().all(Option::is_some);
        match discovery {
            Err(error) => self.errors.extend(mode.filter_error(error, lanes.iter().all(has_run))),
            Ok(discovery) => {
                self.errors.extend(discovery.errors);
                self.warnings.extend(discovery.warnings);
                if mode == PreflightMode::Check || lanes.iter().any(|lane| lane.has_new_outputs) {
                    self.errors.extend(discovery.capture_errors);
                } else {
                    self.warnings.extend(discovery.capture_errors);
                }
                let collation_result = source.load_collations().await;
                self.errors.extend(collation_result.err().and_then(|error| mode.filter_error(error, true)));
            }
        }
        self.lanes.extend(lanes);
    }
}

impl LaneReport {
    /// Returns a record for each output whose destination is known.
    fn build_output_records(&self) -> BTreeMap<String, OutputRecord> {
        let build_record = |(output, destination): (&Arc<Output>, &Option<Arc<Destination>>)| {
            let fingerprint = OutputRecord::INVALID_FINGERPRINT;
            let record = OutputRecord::new(&output.mapping, output.config_hash, fingerprint, destination.clone()?);
            Some((output.id.clone(), record))
        };
        self.pipeline.outputs.iter().zip(&self.destinations).filter_map(build_record).collect()
    }

    pub fn compiled_outputs(&self) -> impl Iterator<Item = (&Output, &Plan)> {
        self.pipeline.outputs.iter().zip(&self.plans).filter_map(|(output, plan)| Some((&**output, &**plan.as_ref()?)))
    }
}

async fn check_lane(
    pipeline: &Arc<PipelineSpec>,
    discovery: Option<&SchemaDiscovery>,
    mode: PreflightMode,
) -> LaneReport {
    let output_count = pipeline.outputs.len();
    let mut lane = LaneReport {
        pipeline: pipeline.clone(),
        plans: vec![None; output_count],
        warm_reasons: vec![None; output_count],
        preflight_cache: PreflightCache::default(),
        catalog: discovery.map(|discovery| discovery.catalog.clone()).unwrap_or_default(),
        destinations: vec![None; output_count],
        is_known_source: false,
        has_new_outputs: false,
        errors: Vec::new(),
    };
    let local_state = pipeline.load_local_state().unwrap_or_else(|error| {
        lane.errors.push(error);
        None
    });
    let mut stored = StoredCheckpoint::load(&mut *pipeline.target.create_sink()).await;
    let stored_records = stored.as_ref().ok().and_then(Option::as_ref).map(|stored| &stored.checkpoint.outputs);
    let mut records =
        stored_records.or(local_state.as_ref().map(|local_state| &local_state.outputs)).cloned().unwrap_or_default();
    let mut claim_client = ClaimClient::new(pipeline);
    if let (Ok(_), Some(claim_client)) = (&stored, &mut claim_client)
        && let Err(error) = claim_client.remove_revoked_outputs(&mut records).await
    {
        stored = Err(error);
    }
    lane.is_known_source =
        local_state.as_ref().is_some_and(|local_state| local_state.source_address == pipeline.source.address());

    // Without a catalog, the table definitions come from the messages consumed so far.
    let has_catalog = pipeline.source.capabilities().schema_origin == SchemaOrigin::Catalog;
    if !has_catalog && let Ok(Some(stored)) = &stored {
        lane.catalog = stored.checkpoint.tables.to_catalog().into_iter().chain(lane.catalog).collect();
    }

    for (index, output) in pipeline.outputs.iter().enumerate() {
        let last_run =
            records.get(&output.id).filter(|record| record.config_hash == output.config_hash && !record.is_retired);
        lane.has_new_outputs |= last_run.is_none();
        if let Some(discovery) = discovery
            && (has_catalog || output.is_in_catalog(&lane.catalog))
        {
            let compiled_plan = match discovery.missing_tables.get(&output.table.0) {
                Some(error) => Err(error.clone()),
                None => output.compile(&lane.catalog, &discovery.table_names, pipeline.source.collations()),
            };
            match compiled_plan {
                Ok(plan) => lane.plans[index] = Some(Arc::new(plan)),
                Err(error) if last_run.is_none() || !mode.tolerates_outage() => lane.errors.push(error),
                // The mapping is unchanged, so its table has changed. The lane stops only this mapping.
                Err(_) => {}
            }
        }
        let planned_destination = lane.plans[index].as_ref().map(|plan| &plan.destination);
        lane.destinations[index] = planned_destination.or(last_run.map(|record| &record.destination)).cloned();
    }

    if mode == PreflightMode::Compare {
        add_leftover_fields(&mut lane, &records);
    }

    let server_checks = async {
        let stored = stored?;
        if let Some(stored) = &stored
            && mode != PreflightMode::Compare
        {
            check_project(pipeline, local_state.as_ref(), stored)?;
        }
        if discovery.is_some() && mode != PreflightMode::RunFromAnySource {
            check_source_identity(pipeline, stored.as_ref(), local_state.as_ref(), true).await?;
        }
        if mode != PreflightMode::Compare {
            let mut claimed_records = lane.build_output_records();
            // If DDL has widened the scope of an unchanged output, the lane checks the new scope.
            for (id, claimed_record) in &mut claimed_records {
                if let Some(record) = records.get(id)
                    && mode.tolerates_outage()
                    && record.config_hash == claimed_record.config_hash
                    && !record.is_retired
                {
                    claimed_record.destination = record.destination.clone();
                }
            }
            let conflicts = match &mut claim_client {
                Some(claim_client) => claim_client.check_claims(&claimed_records, &records).await?,
                None => Vec::new(),
            };
            // The entries of another deployment would also be reported as foreign, with advice that does not apply.
            if conflicts.is_empty() {
                check_target(&mut lane, stored.as_ref(), &records, mode).await?;
            }
            lane.errors.extend(conflicts);
        }
        Ok(())
    };
    if let Err(error) = server_checks.await {
        // A mapping that starts to write additional fields has not been validated, so an outage is not tolerated.
        let has_newly_owned_fields = !find_newly_owned_fields(&lane, &records, mode).is_empty();
        lane.errors.extend(mode.filter_error(error, local_state.is_some() && !has_newly_owned_fields));
    }
    lane
}

async fn check_target(
    lane: &mut LaneReport,
    stored: Option<&StoredCheckpoint>,
    records: &BTreeMap<String, OutputRecord>,
    mode: PreflightMode,
) -> Result<()> {
    let pipeline = lane.pipeline.clone();
    let destinations: Vec<_> = lane.compiled_outputs().map(|(_, plan)| plan.destination.clone()).collect();
    let errors = pipeline.target.create_sink().check_destinations(&destinations).await?;
    lane.errors.extend(errors.into_iter().filter_map(|error| mode.filter_error(error, stored.is_some())));

    let owning_records = records.values().filter(|record| record.destination.format.owns_entries());
    let slot_records = consumer_slot::load_slot_output_records(&pipeline).await?;
    let owned_scopes: Vec<_> =
        owning_records.chain(&slot_records).map(|record| record.destination.scope.clone()).collect();
    let mut unchecked_outputs = Vec::new();
    for (index, (output, plan)) in pipeline.outputs.iter().zip(&lane.plans).enumerate() {
        let Some(plan) = plan else { continue };
        if !output.owns_entries() {
            continue;
        }
        let record = stored.and(records.get(&output.id));
        let reason = OutputRecord::find_outdated_reason(record, output.config_hash, plan.fingerprint);
        lane.warm_reasons[index] = if output.warm && pipeline.supports_snapshot() { reason } else { None };
        if record.is_none_or(|record| record.destination.scope != plan.destination.scope) {
            unchecked_outputs.push((output, plan.destination.clone(), record.is_none()));
        }
    }

    let Some(mut scanner) = pipeline.target.create_scanner() else { return Ok(()) };
    let mut field_diffs = find_newly_owned_fields(lane, records, mode);
    // Fields that another consumer slot already writes with the same mapping belong to this deployment.
    field_diffs.retain(|(output, _)| slot_records.iter().all(|record| record.config_hash != output.config_hash));
    for (output, field_diff) in field_diffs {
        let first_key = find_first_entries(&mut *scanner, std::slice::from_ref(&field_diff), &[]).await?.remove(0);
        lane.errors.extend(first_key.map(|key| build_field_conflict_error(&output, &field_diff, &key)));
    }
    let destinations: Vec<_> = unchecked_outputs.iter().map(|(_, destination, _)| destination.clone()).collect();
    for ((output, destination, is_new), first_key) in
        unchecked_outputs.iter().zip(find_first_entries(&mut *scanner, &destinations, &[]).await?)
    {
        let scope = &destination.scope;
        let foreign_entry_key = match first_key {
            None => {
                lane.preflight_cache.empty_scopes.push(scope.clone());
                None
            }
            Some(_) if output.adopt || owned_scopes.contains(scope) => None,
            Some(key) if owned_scopes.is_empty() => Some(key),
            Some(_) => {
                find_first_entries(&mut *scanner, std::slice::from_ref(destination), &owned_scopes).await?.remove(0)
            }
        };
        match foreign_entry_key {
            None => lane.preflight_cache.owned_scopes.push(scope.clone()),
            Some(key) if *is_new || !mode.tolerates_outage() => {
                lane.errors.push(build_external_entry_error(output, destination, &key))
            }
            Some(_) => {}
        }
    }
    lane.preflight_cache.cas_token = stored.map(|stored| stored.cas_token.clone());
    Ok(())
}
