//! The immutable description of one pipeline.

use std::{num::NonZeroU64, path::PathBuf, sync::Arc, time::Duration};

use super::{coordination::SharedConsumer, readers::Pager};
use crate::{
    config::AuditSettings,
    error::Result,
    lane::LaneConfig,
    mapping::{Output, collect_table_patterns},
    model::{Checkpoint, JobFilter, PipelineId, TableName, TablePattern},
    observe::PipelineMetrics,
    sink::Target,
    source::Source,
    state::{FORMAT_VERSION, LaneFiles, LocalState, StoredCheckpoint},
};

/// The outputs, source, target and settings of one pipeline.
#[derive(Clone)]
pub struct PipelineSpec {
    pub id: PipelineId,
    pub outputs: Vec<Arc<Output>>,
    pub source: Arc<dyn Source>,
    /// The consumer that this lane shares with others. `Some` exactly if `source` has `Retention::SharedConsumer`.
    pub shared_consumer: Option<Arc<SharedConsumer>>,
    /// The database named in the source URL.
    pub default_database: Option<String>,
    pub target: Arc<dyn Target>,
    /// Opens the same target with the checkpoint and lease of the given consumer slot.
    pub open_target: Arc<dyn Fn(u32) -> Result<Arc<dyn Target>> + Send + Sync>,
    pub state_dir: PathBuf,
    pub stall_timeout: Duration,
    pub max_rows_per_second: Option<NonZeroU64>,
    /// `None` if the audit is off, or does not cover this pipeline.
    pub audit: Option<AuditSettings>,
    pub files: LaneFiles,
    pub metrics: PipelineMetrics,
}

impl PipelineSpec {
    /// Returns the same pipeline with the checkpoint and lease of consumer slot `slot`.
    pub fn with_slot(&self, slot: u32) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { id: self.id.with_consumer_slot(slot), target: (self.open_target)(slot)?, ..self.clone() }))
    }

    /// Returns whether outputs can be refreshed from the source's rows.
    pub fn supports_snapshot(&self) -> bool {
        self.source.capabilities().snapshots.is_supported()
    }

    /// Estimates the total row count of `tables` for progress bars. Returns 0 if it is unknown.
    pub async fn estimate_row_count(&self, tables: &[&TableName]) -> Result<u64> {
        let Some(snapshots) = self.source.capabilities().snapshots.get() else { return Ok(0) };
        snapshots.estimate_row_count(tables).await
    }

    pub fn table_patterns(&self) -> Vec<TablePattern> {
        collect_table_patterns(&self.outputs)
    }

    /// Returns the database named in the source URL, if any mapping relies on it.
    pub fn effective_database(&self) -> Option<String> {
        let is_used = self.outputs.iter().any(|output| output.uses_default_database);
        if is_used { self.default_database.clone() } else { None }
    }

    /// Returns whether a lane that runs `self` can continue without a restart when a reload produces `other`.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        fn build_comparison_key(output: &Arc<Output>) -> impl PartialEq {
            let declared_query = output.declared_table().map(|table| table.query.clone());
            (
                &output.id,
                &output.mapping,
                output.config_hash,
                output.format(),
                output.adopt,
                output.assumes_unique(),
                declared_query,
            )
        }
        // A reload creates a new shared consumer, and all of its lanes must restart to use it.
        self.shared_consumer.is_none()
            && self.outputs.iter().map(build_comparison_key).eq(other.outputs.iter().map(build_comparison_key))
    }

    /// Returns whether this state directory holds the dead letters that the lease of `stored` counts.
    pub fn has_dead_letters_of(&self, stored: &StoredCheckpoint) -> bool {
        let is_log_owner = |state: LocalState| state.instance_id == stored.lease.dead_letter_instance_id;
        self.files.load_state().is_ok_and(|local_state| local_state.is_some_and(is_log_owner))
    }

    pub fn build_local_state(
        &self,
        instance_id: &str,
        Checkpoint { progress, outputs, .. }: &Checkpoint,
    ) -> LocalState {
        LocalState {
            version: FORMAT_VERSION,
            instance_id: instance_id.to_owned(),
            source_address: self.source.address(),
            target_address: self.target.address(),
            position: progress.position.clone(),
            database: progress.database.clone(),
            outputs: outputs.clone(),
        }
    }

    /// Loads the local state, unless it was saved for a different target address.
    pub fn load_local_state(&self) -> Result<Option<LocalState>> {
        Ok(self.files.load_state()?.filter(|local_state| local_state.target_address == self.target.address()))
    }

    /// Returns whether several processes may run this pipeline at once, each in a separate consumer slot.
    pub fn is_partitioned(&self) -> bool {
        self.shared_consumer.as_ref().is_some_and(|shared_consumer| shared_consumer.is_partitioned())
    }

    /// Fails if `source` has no snapshots.
    pub fn create_pager(&self, source: &dyn Source) -> Result<Pager> {
        let reader = source.capabilities().snapshots.require()?.create_reader();
        Ok(Pager::new(reader, self.max_rows_per_second))
    }

    /// Returns the configuration of a lane that resumes from `checkpoint`, assumes nothing else about the target's
    /// entries, and uses no local index.
    pub fn build_lane_config(&self, checkpoint: Checkpoint, job_filter: JobFilter) -> LaneConfig {
        let capabilities = self.target.capabilities();
        LaneConfig {
            outputs: self.outputs.clone(),
            checkpoint,
            claimed_scopes: Vec::new(),
            empty_scopes: Vec::new(),
            max_batch_entries: capabilities.max_batch_entries,
            is_pipelined: capabilities.supports_pipelining,
            rejected_write_policy: capabilities.rejected_write_policy,
            job_filter,
            supports_snapshot: self.supports_snapshot(),
            collations: self.source.collations().clone(),
            first_index_revision: None,
        }
    }
}
