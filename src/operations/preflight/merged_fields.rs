//! Compares the fields that `merge` outputs would write with those that their records own.

use std::sync::Arc;

use super::{LaneReport, PreflightMode};
use crate::{
    mapping::{Output, Plan},
    model::{Destination, build_field_removal_id},
    pipeline::OutputRecords,
    source::SchemaOrigin,
};

/// Returns `destination` with the fields that output `id` has written and not yet removed, in addition to its own.
fn add_written_fields(destination: &Destination, id: &str, records: &OutputRecords) -> Destination {
    let Some(fields) = destination.format.merged_fields() else { return destination.clone() };
    let mut fields = fields.to_vec();
    for record in [records.get(id), records.get(&build_field_removal_id(id))].into_iter().flatten() {
        for field in record.destination.format.merged_fields().unwrap_or_default() {
            if !fields.contains(field) {
                fields.push(field.clone());
            }
        }
    }
    destination.with_merged_fields(fields)
}

/// Makes the plans of `lane` cover the fields that have left their mappings, so that a comparison finds them.
pub fn add_leftover_fields(lane: &mut LaneReport, records: &OutputRecords) {
    for (output, plan) in lane.pipeline.outputs.iter().zip(&mut lane.plans) {
        if let Some(plan) = plan {
            let destination = add_written_fields(&plan.destination, &output.id, records);
            Arc::make_mut(plan).destination = Arc::new(destination);
        }
    }
}

/// Returns, for each changed output, the fields that it would now write and that its previous merge did not own.
///
/// If only an output's table has changed, the lane stops that output alone, so only `PreflightMode::Check` includes it.
pub fn find_newly_owned_fields(
    lane: &LaneReport,
    records: &OutputRecords,
    mode: PreflightMode,
) -> Vec<(Arc<Output>, Arc<Destination>)> {
    let pipeline = &lane.pipeline;
    let diff_output_fields = |(output, plan): (&Arc<Output>, &Option<Arc<Plan>>)| {
        let find_record_by_scope = || {
            let scope = pipeline.target.resolve_scope(&plan.as_ref()?.destination.scope);
            records.values().find(|record| pipeline.target.resolve_scope(&record.destination.scope) == scope)
        };
        let record = records.get(&output.id).or_else(find_record_by_scope)?;
        let is_mapping_changed = record.config_hash != output.config_hash;
        if output.adopt || !(is_mapping_changed || mode == PreflightMode::Check) {
            return None;
        }
        let previous_destination = add_written_fields(&record.destination, &output.id, records);
        let current_destination = match plan {
            Some(plan) => Destination::clone(&plan.destination),
            None if !is_mapping_changed || pipeline.source.capabilities().schema_origin == SchemaOrigin::Catalog => {
                return None;
            }
            // The table definition is unknown until its first message arrives, so assume that every field is written.
            None => Destination {
                format: previous_destination.format.with_merged_fields(None),
                ..previous_destination.clone()
            },
        };
        Some((output.clone(), Arc::new(current_destination.diff_owned_fields(&previous_destination)?)))
    };
    pipeline.outputs.iter().zip(&lane.plans).filter_map(diff_output_fields).collect()
}
