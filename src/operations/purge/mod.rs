//! Removes the entries of outputs that are no longer in any mapping, or that were written under a previous prefix.

mod previous_prefix;
mod retired;

use serde::Serialize;

use self::{previous_prefix::PreviousPrefix, retired::RetiredOutputs};
use super::{Failure, OperationContext};
use crate::{
    error::Result,
    model::{OutputRecord, is_field_removal},
    pipeline::PipelineSpec,
};

#[derive(Serialize)]
pub struct PurgeReport {
    #[serde(rename = "removed")]
    pub is_removed: bool,
    pub outputs: Vec<UnmappedOutput>,
}

#[derive(Serialize)]
pub struct UnmappedOutput {
    pub target: String,
    /// The mapping that last defined the output.
    pub mapping: String,
    pub output: String,
    /// The key prefix of the entries, if the target now has a different one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_prefix: Option<String>,
    /// The number of entries that were removed, or that would be.
    #[serde(rename = "entries")]
    pub entry_count: u64,
    /// The number of entries that still exist after the removal, for example because the target refused to delete them.
    #[serde(rename = "remaining")]
    pub remaining_count: u64,
}

impl UnmappedOutput {
    fn new(pipeline: &PipelineSpec, id: &str, record: &OutputRecord, entry_count: u64) -> Self {
        Self {
            target: pipeline.id.name(),
            mapping: record.mapping.clone(),
            output: id.to_owned(),
            previous_prefix: None,
            entry_count,
            remaining_count: 0,
        }
    }
}

/// Lists the outputs that no mapping defines. If `should_remove`, also removes their entries.
pub async fn purge_outputs(context: OperationContext<'_>, should_remove: bool) -> Result<PurgeReport, Failure> {
    let deployment = context.load_deployment()?;
    // Every target is inspected first, so that nothing is removed if one of them belongs to another project.
    let mut retired_outputs = Vec::new();
    let mut previous_prefixes = Vec::new();
    let inspection = async {
        for pipeline in &deployment.pipelines {
            retired_outputs.extend(RetiredOutputs::find(pipeline, &deployment.pipelines).await?);
            previous_prefixes.extend(PreviousPrefix::find_all(pipeline).await?);
        }
        Ok(())
    };
    context.run_until_cancelled(inspection).await?;

    if should_remove {
        retired::remove_entries(context, &deployment, &mut retired_outputs).await?;
    }
    let mut outputs: Vec<_> = retired_outputs.into_iter().flat_map(|retired| retired.outputs).collect();
    for previous_prefix in previous_prefixes {
        let purge = async { Ok(previous_prefix.purge_entries(should_remove).await?) };
        outputs.extend(context.run_until_cancelled(purge).await?);
    }
    Ok(PurgeReport { is_removed: should_remove, outputs })
}

/// Returns whether the output `id` has entries that `purge` may remove.
fn is_purgeable(id: &str, record: &OutputRecord) -> bool {
    record.destination.format.owns_entries() && !is_field_removal(id)
}
