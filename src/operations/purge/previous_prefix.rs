//! Removes the entries and the internal state that a pipeline has left under a key prefix that it no longer uses.
//!
//! Only the state directory shows that a prefix was changed. In the target, the old keys look like those of another
//! stage of the same project. No lane runs for them, so this module holds their lease and deletes them itself.

use std::sync::Arc;

use regex::bytes::RegexSet;

use super::{UnmappedOutput, is_purgeable};
use crate::{
    error::{Error, Result},
    model::{Batch, Checkpoint, Destination, OutputRecord, Scope, Write, WriteCause, split_member},
    pipeline::{ClaimClient, OutputRecords, PipelineSpec, check_project},
    sink::{CommitOutcome, ScanPage, Sink},
    state::{Access, Lease, LeaseGuard, Owner, RENEWAL_INTERVAL, StoredCheckpoint},
};

pub struct PreviousPrefix {
    prefix: String,
    /// The pipeline, with `prefix` and without outputs.
    pipeline: Arc<PipelineSpec>,
    stored: Option<StoredCheckpoint>,
    records: Arc<OutputRecords>,
}

impl PreviousPrefix {
    /// Returns the other prefixes with which `pipeline` has run, except for those that a process still uses.
    pub async fn find_all(pipeline: &PipelineSpec) -> Result<Vec<Self>> {
        let Some(store) = pipeline.target.create_owner_store() else { return Ok(Vec::new()) };
        let mut previous_prefixes = Vec::new();
        for local_state in pipeline.files.list_states()? {
            let Some(prefix) = store.parse_prefix(&local_state.target_address) else { continue };
            if local_state.target_address == pipeline.target.address() {
                continue;
            }
            let target = store.open_peer(&prefix, pipeline.id.clone());
            let pipeline = Arc::new(PipelineSpec { target, outputs: Vec::new(), ..pipeline.clone() });
            let stored = wait_for_lease_activity(&mut *pipeline.target.create_sink()).await?;
            if let Some(stored) = &stored
                && (stored.has_active_holder() || check_project(&pipeline, Some(&local_state), stored).is_err())
            {
                tracing::warn!("skipping the previous prefix `{prefix}` of target `{}`, which is in use", pipeline.id);
                continue;
            }
            let records = stored.as_ref().map_or(local_state.outputs, |stored| stored.checkpoint.outputs.clone());
            previous_prefixes.push(Self { prefix, pipeline, stored, records });
        }
        Ok(previous_prefixes)
    }

    /// Counts the entries of each output. If `should_remove`, also removes them, and then the internal state.
    pub async fn purge_entries(mut self, should_remove: bool) -> Result<Vec<UnmappedOutput>> {
        let pipeline = self.pipeline.clone();
        let Some(mut claim_client) = ClaimClient::new(&pipeline) else { return Ok(Vec::new()) };
        claim_client.remove_revoked_outputs(&mut self.records).await?;
        let protected_keys = self.compile_protected_keys(&claim_client.list_other_owners(&self.records).await?)?;
        let mut outputs = Vec::new();
        let mut destinations = Vec::new();
        for (id, record) in self.records.iter().filter(|(id, record)| is_purgeable(id, record)) {
            let previous_prefix = Some(self.prefix.clone());
            outputs.push(UnmappedOutput { previous_prefix, ..UnmappedOutput::new(&pipeline, id, record, 0) });
            destinations.push(record.destination.clone());
        }
        let streams = self.records.values().filter(|record| {
            let format = &record.destination.format;
            format.sends_messages() && format.is_persisted()
        });
        let stream_scopes: Vec<_> = streams.map(|record| record.destination.scope.clone()).collect();

        let mut deleter = if should_remove { Some(EntryDeleter::acquire_lease(&self).await?) } else { None };
        let mut scanner = pipeline.target.require_scanner()?;
        scanner.start_scan(&destinations, &stream_scopes)?;
        while let Some(mut entries) = scanner.next_page().await? {
            entries.retain(|(index, entry)| {
                let key = if destinations[*index].format.has_members() { split_member(entry).0 } else { entry };
                !protected_keys.is_match(&[self.prefix.as_bytes(), key].concat())
            });
            for (index, _) in &entries {
                outputs[*index].entry_count += 1;
            }
            if let Some(deleter) = &mut deleter {
                deleter.delete_entries(&destinations, entries).await?;
            }
        }
        if should_remove && let Some(mut store) = pipeline.target.create_owner_store() {
            claim_client.release_claims(&self.records).await?;
            store.delete_internal_state().await?;
            pipeline.files.delete_state(&pipeline.target.address())?;
        }
        Ok(outputs)
    }

    /// Returns the patterns of the whole keys that `owners` store. The current prefix may start with the previous one.
    fn compile_protected_keys(&self, owners: &[Owner]) -> Result<RegexSet> {
        let mut patterns = Vec::new();
        for owner in owners {
            patterns.push(format!(r"\A{}replicate:", regex::escape(&owner.namespace)));
            for claim in owner.claims.iter().filter(|claim| claim.access != Access::Invalidation) {
                if let Scope::Keys { regex, .. } = &claim.scope {
                    patterns.push(regex.clone());
                }
            }
        }
        RegexSet::new(patterns).map_err(|error| {
            Error::fatal(format!("cannot compile the key patterns that overlap the prefix `{}`: {error}", self.prefix))
        })
    }
}

/// Returns the checkpoint once its lease is free or has expired, or once its holder has renewed it.
async fn wait_for_lease_activity(sink: &mut dyn Sink) -> Result<Option<StoredCheckpoint>> {
    let mut first_cas_token = None;
    loop {
        let Some(stored) = StoredCheckpoint::load(sink).await? else { return Ok(None) };
        if !stored.has_active_holder() || *first_cas_token.get_or_insert(stored.cas_token.clone()) != stored.cas_token {
            return Ok(Some(stored));
        }
        tokio::time::sleep(RENEWAL_INTERVAL / 4).await;
    }
}

/// Deletes entries under the lease of their checkpoint, so that it fails if a service starts with their prefix.
struct EntryDeleter {
    sink: Box<dyn Sink>,
    lease_guard: LeaseGuard,
}

impl EntryDeleter {
    /// Also retires every output, so that a service which resumes from the checkpoint loads them again.
    async fn acquire_lease(previous: &PreviousPrefix) -> Result<Self> {
        let stored = previous.stored.as_ref();
        let retire_record =
            |(id, record): (&String, &OutputRecord)| (id.clone(), OutputRecord { is_retired: true, ..record.clone() });
        let checkpoint = Checkpoint {
            outputs: Arc::new(previous.records.iter().map(retire_record).collect()),
            ..stored.map(|stored| stored.checkpoint.clone()).unwrap_or_default()
        };
        let lease = stored.map(|stored| stored.lease.clone()).unwrap_or_default();
        let lease = Lease { holder: Some(format!("purge/{:016x}", fastrand::u64(..))), ..lease };
        let lease_guard = LeaseGuard::new(stored, checkpoint, lease);
        let mut deleter = Self { sink: previous.pipeline.target.create_sink(), lease_guard };
        deleter.commit_checkpoint().await?;
        Ok(deleter)
    }

    async fn delete_entries(&mut self, destinations: &[Arc<Destination>], entries: ScanPage) -> Result<()> {
        let mut batch = Batch { destinations: destinations.iter().cloned().map(Some).collect(), ..Batch::default() };
        for (output, entry) in entries {
            let key = batch.keys.len()..batch.keys.len() + entry.len();
            batch.keys.extend(entry);
            batch.writes.push(Write { output, key, value: None, row: None, is_new: false, cause: WriteCause::Refresh });
        }
        let batch = Arc::new(batch);
        loop {
            if !batch.writes.is_empty()
                && let Some(rejected_write) = self.sink.write_batch(&batch).await?.pop()
            {
                return Err(Error::fatal(format!("the target refused to delete an entry: {}", rejected_write.reason)));
            }
            if self.commit_checkpoint().await? == CommitOutcome::Stored {
                return Ok(());
            }
            // The next write deletes the keys that had another type.
            self.sink.abandon_batch();
        }
    }

    /// Returns `CommitOutcome::Stored` or `CommitOutcome::TypeConflict`.
    async fn commit_checkpoint(&mut self) -> Result<CommitOutcome> {
        let StoredCheckpoint { checkpoint, lease, .. } = self.lease_guard.committed.clone();
        let next_commit = self.lease_guard.prepare_commit(checkpoint, lease);
        match self.lease_guard.commit(&mut *self.sink, &next_commit).await? {
            outcome @ (CommitOutcome::Stored | CommitOutcome::TypeConflict { .. }) => Ok(outcome),
            CommitOutcome::Superseded | CommitOutcome::Evicted => {
                Err(Error::fatal("another process has started to use the target's previous prefix")
                    .with_help("stop that process, and purge again"))
            }
        }
    }
}
