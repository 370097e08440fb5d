//! Decides whether a stored checkpoint belongs to this process's project, or to another one with the same name.

use crate::{
    error::{Error, ErrorKind, Result},
    mapping::Output,
    pipeline::PipelineSpec,
    state::{LocalState, StoredCheckpoint},
};

/// Maximum number of mapping names in an error message.
const MAX_LISTED_MAPPINGS: usize = 5;

/// Fails if `pipeline` shares neither its state directory nor any output with `stored`. `local_state` is what the state
/// directory has saved for the target.
pub fn check_project(
    pipeline: &PipelineSpec,
    local_state: Option<&LocalState>,
    stored: &StoredCheckpoint,
) -> Result<()> {
    let records = &stored.checkpoint.outputs;
    let has_active_outputs = stored.checkpoint.active_outputs().next().is_some();
    let shares_output = |output: &Output| {
        let Some(record) = records.get(&output.id) else { return false };
        // An output that was both edited and moved to another file is recognized by its table.
        let is_same_output = record.config_hash == output.config_hash
            || record.mapping == output.mapping
            || stored.checkpoint.tables.0.keys().any(|name| output.table.matches(name));
        is_same_output && !(record.is_retired && has_active_outputs)
    };
    // A standby has saved the leader's records, although the lease has never named its state directory.
    let has_saved_output = local_state
        .iter()
        .flat_map(|state| state.outputs.iter())
        .any(|(id, saved_record)| records.get(id).is_some_and(|record| record.config_hash == saved_record.config_hash));
    if records.is_empty()
        || has_saved_output
        || pipeline.outputs.iter().any(|output| shares_output(output))
        || pipeline.has_dead_letters_of(stored)
    {
        return Ok(());
    }

    let mut mappings: Vec<_> = records.values().map(|record| record.mapping.as_str()).collect();
    mappings.sort_unstable();
    mappings.dedup();
    mappings.truncate(MAX_LISTED_MAPPINGS);
    let message = format!(
        "target `{}` belongs to another project with the name `{}`: its checkpoint has the mappings `{}`, and shares \
         neither an output nor a state directory with this process; nothing was changed",
        pipeline.id,
        pipeline.id.deployment,
        mappings.join("`, `")
    );
    Err(Error::configuration(message).with_kind(ErrorKind::OtherOwner).with_help(
        "give this project its own `name` in replicate.toml; if it is the same project, pass its --state-dir, or keep \
         one of its previous outputs in the mappings for one run",
    ))
}
