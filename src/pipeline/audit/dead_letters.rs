//! Identifies the entries that have a dead letter. They are known to differ, so the audit leaves them unchanged.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
    time::SystemTime,
};

use crate::{
    error::{Error, Result},
    lane::AuditWindow,
    mapping::describe_key,
    model::{Key, TableName},
    pipeline::PipelineSpec,
    state::dead_letter::DeadLetterLog,
};

#[derive(Default)]
pub struct DeadLetterFilter {
    /// The hashes of the entry and of the row of each dead letter.
    hashes: HashSet<u64>,
    output_id: String,
    /// The fingerprint of the log when `hashes` were loaded.
    log_fingerprint: Option<(u64, SystemTime)>,
}

impl DeadLetterFilter {
    /// Loads the dead letters of `output_id`, unless they are loaded and the log has not changed.
    pub async fn load(&mut self, pipeline: &PipelineSpec, output_id: &str) -> Result<()> {
        let log = DeadLetterLog::new(&pipeline.state_dir);
        let log_fingerprint = log.read_fingerprint();
        if self.output_id == output_id && self.log_fingerprint == log_fingerprint {
            return Ok(());
        }
        let deployment = pipeline.id.deployment.clone();
        let target = pipeline.id.name();
        let output_id = output_id.to_owned();
        let read_log = move || -> Result<Self> {
            let mut hashes = HashSet::new();
            log.for_each(|letter| {
                if letter.deployment == deployment && letter.target == target && letter.output == output_id {
                    hashes.extend(letter.entry.map(compute_hash));
                    hashes.extend(letter.row.map(compute_hash));
                }
            })?;
            Ok(Self { hashes, output_id, log_fingerprint })
        };
        *self = tokio::task::spawn_blocking(read_log).await.map_err(|panic| Error::fatal(panic.to_string()))??;
        Ok(())
    }

    pub fn contains_entry(&self, window: &AuditWindow, key: &[u8]) -> bool {
        self.hashes.contains(&compute_hash(describe_key(&window.plan.destination.format, key)))
    }

    pub fn contains_row(&self, table: &TableName, key: &Key) -> bool {
        self.hashes.contains(&compute_hash((table, key)))
    }
}

fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
