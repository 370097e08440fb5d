//! Derives the status of each output from a checkpoint, for the `status` command and the HTTP endpoints.

use jiff::Timestamp;

use crate::{
    model::{Checkpoint, LINKS_ID_PREFIX, Query, Task},
    observe::{AuditStatus, OutputState, OutputStatus},
    pipeline::PipelineSpec,
};

/// Returns the status of each output of `pipeline`, followed by that of each output that only `checkpoint` has.
pub fn list_output_statuses(
    pipeline: &PipelineSpec,
    checkpoint: Option<&Checkpoint>,
    count_dead_letters: impl Fn(&str) -> u64,
) -> Vec<OutputStatus> {
    let mapped_outputs = &pipeline.outputs;
    let records = checkpoint.iter().flat_map(|checkpoint| checkpoint.outputs.iter());
    let unmapped_outputs = records
        .filter(|(id, _)| !id.starts_with(LINKS_ID_PREFIX) && mapped_outputs.iter().all(|output| output.id != **id))
        .map(|(id, record)| (id, &record.mapping, None));
    let outputs =
        mapped_outputs.iter().map(|output| (&output.id, &output.mapping, output.query())).chain(unmapped_outputs);
    let build_status = |(id, mapping, query): (&String, &String, Option<&Query>)| {
        let last_run = query
            .and(checkpoint)
            .and_then(|checkpoint| pipeline.source.get_last_query_run(&checkpoint.progress.position, mapping));
        let schedule = query.and_then(|query| query.schedule.as_ref());
        OutputStatus {
            mapping: mapping.clone(),
            output: id.clone(),
            state: checkpoint.map_or(OutputState::Unknown, |checkpoint| derive_state(checkpoint, id)),
            reason: checkpoint.and_then(|checkpoint| checkpoint.outputs.get(id)?.stop_reason.clone()),
            counts: checkpoint.and_then(|checkpoint| checkpoint.counters.get(id)).copied().unwrap_or_default(),
            dead_letter_count: count_dead_letters(id),
            last_run,
            audit: checkpoint.and_then(|checkpoint| build_audit_status(pipeline, checkpoint, id)),
            next_run: schedule
                .and_then(|schedule| schedule.find_next_occurrence(last_run.unwrap_or_else(Timestamp::now))),
        }
    };
    outputs.map(build_status).collect()
}

fn build_audit_status(pipeline: &PipelineSpec, checkpoint: &Checkpoint, id: &str) -> Option<AuditStatus> {
    let interval = pipeline.audit?.interval;
    let record = checkpoint.audit_records.get(id)?;
    let next_pass = record.started_at.checked_add(interval).unwrap_or(Timestamp::MAX);
    Some(AuditStatus {
        mismatch_count: record.mismatch_count,
        pass_count: record.pass_count,
        row_count: record.row_count,
        completed_at: record.completed_at,
        next_pass: record.cursor.is_none().then_some(next_pass),
    })
}

fn derive_state(checkpoint: &Checkpoint, id: &str) -> OutputState {
    let mut pending_jobs = checkpoint.progress.pending_jobs.get(id).into_iter().flatten();
    match checkpoint.outputs.get(id) {
        None => OutputState::Cold,
        Some(record) if record.is_retired => OutputState::Retired,
        Some(record) if record.stop_reason.is_some() => OutputState::Stopped,
        Some(_) if pending_jobs.any(|job| matches!(job.task, Task::Sweep | Task::SweepOrphans | Task::Load { .. })) => {
            OutputState::Warming
        }
        Some(_) => OutputState::Live,
    }
}
