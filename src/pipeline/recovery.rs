//! Chooses the checkpoint that a lane resumes from, and verifies that its source is the one that loaded the target.

use std::{collections::BTreeMap, sync::Arc};

use super::{ClaimClient, PipelineSpec};
use crate::{
    error::{Error, ErrorKind, Result},
    model::{Checkpoint, Offset, OutputRecord, Scope},
    source::PositionStatus,
    state::{LocalState, StoredCheckpoint},
};

/// Preflight results that a lane can reuse while the CAS token of the target's checkpoint still equals `cas_token`.
#[derive(Clone, Default)]
pub struct PreflightCache {
    pub cas_token: Option<String>,
    /// Scopes that passed the ownership check.
    pub owned_scopes: Vec<Scope>,
    /// Scopes that contained no entries.
    pub empty_scopes: Vec<Scope>,
}

/// Returns the checkpoint to resume from: that of `stored`, or one rebuilt from the local state if there is none.
/// With `accept_source`, the source may differ from the recorded one, and all outputs are reloaded.
pub async fn build_initial_checkpoint(
    pipeline: &Arc<PipelineSpec>,
    stored: Option<&StoredCheckpoint>,
    accept_source: bool,
) -> Result<Checkpoint> {
    let local_state = pipeline.load_local_state()?;
    let mut checkpoint = stored.map(|stored| stored.checkpoint.clone()).unwrap_or_default();
    if !accept_source {
        check_source_identity(pipeline, stored, local_state.as_ref(), false).await?;
    }
    let outputs = Arc::make_mut(&mut checkpoint.outputs);
    let needs_full_reload = stored.is_none() || accept_source;
    if needs_full_reload {
        invalidate_fingerprints(outputs);
        checkpoint.tables = Arc::default();
        checkpoint.progress.index_manifest = None;
        checkpoint.progress.position = pipeline.source.fetch_latest_position().await?;
        for job in checkpoint.progress.pending_jobs.values_mut().flatten() {
            job.since_offset = Offset::default();
        }
    }
    if let Some(stored) = stored
        && let Some(shared_consumer) = &pipeline.shared_consumer
        && !shared_consumer.is_partitioned()
    {
        // Only the state directory that acknowledged the changes records which of them the target must contain.
        let is_ack_state_unknown = pipeline.supports_snapshot() && !pipeline.has_dead_letters_of(stored);
        let checkpoint_sequence = stored.checkpoint.progress.position.sequence;
        if is_ack_state_unknown || checkpoint_sequence < shared_consumer.reset_lane(&pipeline.id.name())? {
            tracing::warn!(
                "checkpoint sequence {checkpoint_sequence} of target `{}` may be behind the sequence acknowledged \
                     to the source; invalidating all outputs",
                pipeline.id
            );
            invalidate_fingerprints(outputs);
            checkpoint.progress.index_manifest = None;
        }
    }
    if stored.is_none()
        && let Some(local_state) = local_state
    {
        tracing::warn!("the target has lost its checkpoint, so it is warmed again");
        let invalidate_record = |record: &OutputRecord| OutputRecord {
            fingerprint: OutputRecord::INVALID_FINGERPRINT,
            generation: None,
            ..record.clone()
        };
        outputs.extend(local_state.outputs.iter().map(|(id, record)| (id.clone(), invalidate_record(record))));
    }
    if !checkpoint.outputs.is_empty()
        && let Some(mut claim_client) = ClaimClient::new(pipeline)
    {
        claim_client.remove_revoked_outputs(&mut checkpoint.outputs).await?;
    }
    checkpoint.progress.database = pipeline.effective_database();
    checkpoint.progress.unconfirmed_since = Some(Offset::default());
    Ok(checkpoint)
}

/// Keeps the local state for `purge`, if it was saved for another key prefix of the same target.
pub fn archive_previous_prefix(pipeline: &PipelineSpec) -> Result<()> {
    if let Some(local_state) = pipeline.files.load_state()?
        && local_state.target_address != pipeline.target.address()
        && let Some(store) = pipeline.target.create_owner_store()
        && store.parse_prefix(&local_state.target_address).is_some()
    {
        pipeline.files.archive_state()?;
    }
    Ok(())
}

/// Fails if the target was loaded from a different source. A change stream validates the checkpoint's position when
/// it connects, so if `stored` is present, the source's history is queried only with `always_check_history`.
pub async fn check_source_identity(
    pipeline: &PipelineSpec,
    stored: Option<&StoredCheckpoint>,
    local_state: Option<&LocalState>,
    always_check_history: bool,
) -> Result<()> {
    let progress = stored.map(|stored| &stored.checkpoint.progress);
    let recorded_source = progress
        .map(|progress| (&progress.position, &progress.database))
        .or(local_state.map(|state| (&state.position, &state.database)));
    let Some((position, database)) = recorded_source else { return Ok(()) };
    if let Some((previous_database, current_database)) = database
        .as_ref()
        .zip(pipeline.effective_database())
        .filter(|(previous_database, current_database)| *previous_database != current_database)
    {
        return Err(Error::fatal(format!(
                "target `{}` was loaded from the database `{previous_database}`, but the source URL now names `{current_database}`",
                pipeline.id
            ))
            .with_kind(ErrorKind::DifferentSource)
            .with_help("check the source URL; `replicate warm --accept-source` reloads the targets from this database"));
    }
    if stored.is_some() && !always_check_history {
        return Ok(());
    }
    let tables: Vec<_> = stored.iter().flat_map(|stored| stored.checkpoint.tables.0.keys()).cloned().collect();
    match pipeline.source.check_position(position, &tables).await? {
        PositionStatus::DifferentSource(error) => Err(error),
        PositionStatus::Resumable | PositionStatus::Diverged => Ok(()),
    }
}

/// Marks all `outputs` as having missed changes.
fn invalidate_fingerprints(outputs: &mut BTreeMap<String, OutputRecord>) {
    for record in outputs.values_mut() {
        record.fingerprint = OutputRecord::INVALID_FINGERPRINT;
    }
}
