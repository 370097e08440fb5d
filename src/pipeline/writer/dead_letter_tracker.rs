//! Tracks one lane's dead letters: records one for each rejected write, and resolves it when a later write succeeds.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use crate::{
    codec::datum,
    error::Result,
    lane::{DeadLetterKind, SealedBatch},
    mapping::describe_key,
    model::{
        Batch, Checkpoint, EntryFormat, Key, PipelineId, RejectedWrite, RetryPolicy, Row, RowId, TableName, Write,
        WriteCause, append_bytes, split_member,
    },
    state::{
        FORMAT_VERSION,
        dead_letter::{DeadLetter, DeadLetterLog, StoredWrite, format_id},
    },
};

/// A file with at most this many dead letters is cheap to rewrite.
const SMALL_FILE_DEAD_LETTER_COUNT: usize = 1_000;

pub struct DeadLetterTracker {
    log: DeadLetterLog,
    deployment: String,
    target: String,
    /// Whether each dead letter stores its rejected write. Required if the source cannot reread rows.
    stores_writes: bool,
    unresolved: UnresolvedIndex,
    /// The size and modification time of the file when `unresolved` last matched it.
    file_fingerprint: Option<(u64, SystemTime)>,
    /// The number of dead letters appended or resolved since the file was last rewritten.
    edit_count: usize,
}

/// In-memory index of the lane's unresolved dead letters.
#[derive(Default)]
struct UnresolvedIndex {
    /// Maps each output ID to the IDs and kinds of its dead letters.
    ids_by_output: BTreeMap<String, HashMap<u64, DeadLetterKind>>,
    /// IDs of the outputs that have a dead letter without an entry key. Such a dead letter is identified by its row.
    outputs_with_keyless_entries: HashSet<String>,
}

impl UnresolvedIndex {
    fn add(&mut self, dead_letter: DeadLetter) {
        if dead_letter.entry.is_none() {
            self.outputs_with_keyless_entries.insert(dead_letter.output.clone());
        }
        let is_upsert =
            dead_letter.row.is_some() || dead_letter.write.as_ref().is_some_and(|write| write.value.is_some());
        let id = dead_letter.numeric_id();
        let kind = if is_upsert { DeadLetterKind::Row } else { DeadLetterKind::Delete };
        self.ids_by_output.entry(dead_letter.output).or_default().insert(id, kind);
    }

    fn total_count(&self) -> usize {
        self.ids_by_output.values().map(HashMap::len).sum()
    }
}

impl DeadLetterTracker {
    pub fn new(state_dir: &Path, pipeline_id: &PipelineId, stores_writes: bool) -> Result<Self> {
        let log = DeadLetterLog::new(state_dir);
        let deployment = pipeline_id.deployment.clone();
        let target = pipeline_id.name();
        let mut tracker = Self {
            log,
            deployment,
            target,
            stores_writes,
            unresolved: UnresolvedIndex::default(),
            file_fingerprint: None,
            edit_count: 0,
        };
        tracker.reload_if_modified()?;
        Ok(tracker)
    }

    fn belongs_to_lane(&self, dead_letter: &DeadLetter) -> bool {
        dead_letter.deployment == self.deployment && dead_letter.target == self.target
    }

    /// Reloads the index if the file has changed, as it does when a command drops dead letters.
    pub fn reload_if_modified(&mut self) -> Result<()> {
        let fingerprint = self.log.read_fingerprint();
        if fingerprint != self.file_fingerprint {
            let mut unresolved = UnresolvedIndex::default();
            self.log.for_each(|dead_letter| {
                if self.belongs_to_lane(&dead_letter) {
                    unresolved.add(dead_letter);
                }
            })?;
            self.unresolved = unresolved;
            self.file_fingerprint = fingerprint;
        }
        Ok(())
    }

    /// Returns the number of unresolved dead letters per output ID.
    pub fn count_by_output(&self) -> BTreeMap<String, u64> {
        self.unresolved.ids_by_output.iter().map(|(output, ids)| (output.clone(), ids.len() as u64)).collect()
    }

    fn compute_id(&self, output: &str, entry: &[u8]) -> u64 {
        let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
        for part in [self.deployment.as_bytes(), self.target.as_bytes(), output.as_bytes(), entry] {
            hasher.update(part);
            hasher.update(&[0]);
        }
        hasher.digest()
    }

    fn compute_row_id(&self, output: &str, row: &Option<(TableName, Key)>) -> u64 {
        self.compute_id(output, &serde_json::to_vec(row).expect("a table name and key serialize to JSON"))
    }

    /// Returns the dead letter ID for the entry `key`. For messages the ID also covers `row`, because many rows can
    /// share one message key and one row can produce several keys.
    fn compute_entry_id(
        &self,
        output: &str,
        format: &EntryFormat,
        key: &[u8],
        row: impl FnOnce() -> Option<(TableName, Key)>,
    ) -> u64 {
        if format.sends_messages() && !self.stores_writes {
            self.compute_id(output, &[key, &self.compute_row_id(output, &row()).to_le_bytes()].concat())
        } else {
            self.compute_id(output, key)
        }
    }

    /// Appends a dead letter for each rejected write. Must be called before the batch's checkpoint is committed.
    pub fn record_rejected_writes(
        &mut self,
        sealed_batch: &SealedBatch,
        rejected_writes: &[RejectedWrite],
    ) -> Result<()> {
        let dead_letters: Vec<_> = sealed_batch
            .batch
            .rejected_writes
            .iter()
            .chain(rejected_writes)
            .map(|rejected_write| self.build_dead_letter(sealed_batch, rejected_write))
            .collect();
        let Some(first) = dead_letters.first() else { return Ok(()) };
        self.edit_log(|log| log.append(&dead_letters))?;
        let entry = first.entry.as_deref().unwrap_or("a row");
        let letter_count = dead_letters.len();
        tracing::error!(mapping = first.mapping, count = letter_count, "dead letter for {entry}: {}", first.error);
        for dead_letter in dead_letters {
            self.unresolved.add(dead_letter);
        }
        self.edit_count += letter_count;
        // Compact the file, so that a row that is rejected on every change cannot fill the disk.
        if self.edit_count > SMALL_FILE_DEAD_LETTER_COUNT + 2 * self.unresolved.total_count() {
            self.compact_log_excluding(&HashSet::new())?;
        }
        Ok(())
    }

    /// Applies `edit` to the file, and updates `file_fingerprint` so that this edit does not trigger a reload.
    fn edit_log(&mut self, edit: impl FnOnce(&DeadLetterLog) -> Result<()>) -> Result<()> {
        let was_current = self.log.read_fingerprint() == self.file_fingerprint;
        edit(&self.log)?;
        if was_current {
            self.file_fingerprint = self.log.read_fingerprint();
        }
        Ok(())
    }

    fn compact_log_excluding(&mut self, ids: &HashSet<u64>) -> Result<()> {
        self.edit_log(|log| log.remove(|dead_letter| ids.contains(&dead_letter.numeric_id())).map(drop))?;
        self.edit_count = 0;
        Ok(())
    }

    /// Returns the dead letter ID for `rejected_write`, and its source row if that is known.
    fn identify_rejected_write(
        &self,
        sealed_batch: &SealedBatch,
        rejected_write: &RejectedWrite,
    ) -> (u64, Option<(TableName, Key)>) {
        let batch = &sealed_batch.batch;
        let output = &sealed_batch.output_ids[rejected_write.output];
        let row = rejected_write.row.and_then(|id| find_source_row(sealed_batch, id));
        match rejected_write.key.clone() {
            Some(key) => {
                let format = &batch.destination(rejected_write.output).format;
                (self.compute_entry_id(output, format, &batch.keys[key], || row.clone()), row)
            }
            None => (self.compute_row_id(output, &row), row),
        }
    }

    fn build_dead_letter(&self, sealed_batch: &SealedBatch, rejected_write: &RejectedWrite) -> DeadLetter {
        let batch = &sealed_batch.batch;
        let output = &sealed_batch.output_ids[rejected_write.output];
        let key = rejected_write.key.clone().map(|key| &batch.keys[key]);
        let (id, row) = self.identify_rejected_write(sealed_batch, rejected_write);
        let source_key = rejected_write.row.zip(row.as_ref()).map(|(id, (_, values))| {
            let table = &batch.blocks[id.block as usize].0;
            let names = table.key.iter().map(|column| table.columns[*column].name.clone());
            names.zip(values.iter().map(|value| serde_json::json!(value))).collect()
        });
        DeadLetter {
            version: FORMAT_VERSION,
            id: format_id(id),
            deployment: self.deployment.clone(),
            target: self.target.clone(),
            mapping: sealed_batch
                .checkpoint
                .outputs
                .get(output)
                .map(|record| record.mapping.clone())
                .unwrap_or_default(),
            output: output.clone(),
            entry: key.map(|key| describe_key(&batch.destination(rejected_write.output).format, key)),
            table: row.as_ref().map(|(table, _)| table.to_string()),
            source_key,
            position: sealed_batch.checkpoint.progress.position.to_string(),
            error: rejected_write.reason.clone(),
            time: jiff::Timestamp::now(),
            row,
            is_retryable: rejected_write.retry_policy != RetryPolicy::Never,
            message: None,
            write: if self.stores_writes { build_stored_write(batch, rejected_write) } else { None },
        }
    }

    /// Returns the lane's unresolved dead letters that are retried without an operator.
    pub fn list_retryable(&self) -> Result<Vec<DeadLetter>> {
        if self.unresolved.ids_by_output.is_empty() {
            return Ok(Vec::new());
        }
        self.log.select(|dead_letter| self.belongs_to_lane(dead_letter) && dead_letter.is_retryable)
    }

    /// Marks every stored write as outdated. Called after another process has written to the target, because that
    /// process may have written newer values.
    pub fn mark_writes_outdated(&mut self) -> Result<()> {
        let is_current = |dead_letter: &DeadLetter| dead_letter.write.as_ref().is_some_and(|write| !write.is_outdated);
        let mut dead_letters =
            self.log.select(|dead_letter| self.belongs_to_lane(dead_letter) && is_current(dead_letter))?;
        for write in dead_letters.iter_mut().flat_map(|dead_letter| &mut dead_letter.write) {
            write.is_outdated = true;
        }
        self.edit_count += dead_letters.len();
        if dead_letters.is_empty() { Ok(()) } else { self.edit_log(|log| log.append(&dead_letters)) }
    }

    /// Builds a batch from the stored writes of the dead letters with the IDs `letter_ids`. A dead letter that a
    /// later write has superseded is already resolved, and is therefore not included.
    pub fn build_replay_batch(&self, letter_ids: &[String], checkpoint: &Checkpoint) -> Result<SealedBatch> {
        let requested_ids: HashSet<_> = letter_ids.iter().collect();
        let mut writes = Vec::new();
        for dead_letter in self
            .log
            .select(|dead_letter| self.belongs_to_lane(dead_letter) && requested_ids.contains(&dead_letter.id))?
        {
            let is_active = checkpoint.outputs.get(&dead_letter.output).is_some_and(|record| !record.is_retired);
            if !is_active || checkpoint.progress.has_pending_sweep(&dead_letter.output) {
                continue;
            }
            let Some(StoredWrite { key, value, is_outdated: false }) = dead_letter.write else { continue };
            let Ok(value) = value.map(hex::decode).transpose() else { continue };
            writes.push((dead_letter.output, key, value));
        }
        let writes =
            writes.iter().map(|(output_id, key, value)| (output_id.as_str(), key.as_slice(), value.as_deref()));
        Ok(build_standalone_batch(checkpoint, writes))
    }

    /// Removes the dead letters that `sealed_batch` has made obsolete. Must be called after the batch is committed.
    pub fn resolve_obsolete(&mut self, sealed_batch: &SealedBatch, rejected_writes: &[RejectedWrite]) -> Result<()> {
        if self.unresolved.ids_by_output.is_empty() {
            return Ok(());
        }
        let mut resolved_ids = HashSet::<u64>::new();
        for (output, ids) in &self.unresolved.ids_by_output {
            if !sealed_batch.checkpoint.outputs.contains_key(output) {
                resolved_ids.extend(ids.keys());
            }
            for (_, kind) in
                sealed_batch.superseded_dead_letters.iter().filter(|(obsolete_output, _)| obsolete_output == output)
            {
                resolved_ids.extend(ids.iter().filter(|(_, letter_kind)| *letter_kind == kind).map(|(id, _)| id));
            }
        }
        for write in &sealed_batch.batch.writes {
            let output = &sealed_batch.output_ids[write.output];
            let format = &sealed_batch.batch.destination(write.output).format;
            let key = sealed_batch.batch.key(write);
            let find_row = || find_source_row(sealed_batch, write.row?);
            // The message of a later change does not replace that of an earlier one. A stored write is still
            // resolved, because replaying it after the later message would deliver the two out of order.
            let supersedes_stored_write =
                self.stores_writes && format.has_message_keys() && !split_member(key).1.is_empty();
            let is_same_row =
                || write.cause != WriteCause::Change && find_row().is_some_and(|(_, key)| !key.is_empty());
            let can_resolve =
                format.owns_entries() || format.sends_messages() && is_same_row() || supersedes_stored_write;
            if !can_resolve {
                continue;
            }
            let Some(unresolved) = self.unresolved.ids_by_output.get(output) else { continue };
            let row_based_id = (write.row.is_some() && self.unresolved.outputs_with_keyless_entries.contains(output))
                .then(|| self.compute_row_id(output, &find_row()));
            let ids = [self.compute_entry_id(output, format, key, find_row)].into_iter().chain(row_based_id);
            resolved_ids.extend(ids.filter(|id| unresolved.contains_key(id)));
        }
        for rejected_write in sealed_batch.batch.rejected_writes.iter().chain(rejected_writes) {
            resolved_ids.remove(&self.identify_rejected_write(sealed_batch, rejected_write).0);
        }
        if resolved_ids.is_empty() {
            return Ok(());
        }
        let resolved_count = resolved_ids.len();
        let remaining_count = self.unresolved.total_count().saturating_sub(resolved_count);
        if remaining_count < SMALL_FILE_DEAD_LETTER_COUNT || self.edit_count + resolved_count > remaining_count {
            self.compact_log_excluding(&resolved_ids)?;
        } else {
            self.edit_log(|log| log.append_resolution(resolved_ids.iter().copied()))?;
            self.edit_count += resolved_count;
        }
        tracing::info!(count = resolved_count, "dead letters resolved");
        self.unresolved.ids_by_output.retain(|_, unresolved| {
            for id in &resolved_ids {
                unresolved.remove(id);
            }
            !unresolved.is_empty()
        });
        Ok(())
    }
}

/// Builds a batch that does not advance `checkpoint`. Each of `writes` has an output ID, a key and an optional value.
pub fn build_standalone_batch<'a>(
    checkpoint: &Checkpoint,
    writes: impl IntoIterator<Item = (&'a str, &'a [u8], Option<&'a [u8]>)>,
) -> SealedBatch {
    let output_ids: Arc<[String]> = checkpoint.outputs.keys().cloned().collect();
    let destinations = checkpoint.outputs.values().map(|record| Some(record.destination.clone())).collect();
    let mut batch = Batch { destinations, ..Batch::default() };
    for (output_id, key, value) in writes {
        let Ok(output) = output_ids.binary_search_by(|id| id.as_str().cmp(output_id)) else { continue };
        let key = append_bytes(&mut batch.keys, key);
        let value = value.map(|value| append_bytes(&mut batch.values, value));
        batch.writes.push(Write { output, key, value, row: None, is_new: false, cause: WriteCause::Refresh });
    }
    SealedBatch {
        batch: Arc::new(batch),
        checkpoint: checkpoint.clone(),
        index_batch: None,
        output_ids,
        superseded_dead_letters: Vec::new(),
    }
}

fn build_stored_write(batch: &Batch, rejected_write: &RejectedWrite) -> Option<StoredWrite> {
    let write = batch.writes.iter().find(|write| Some(&write.key) == rejected_write.key.as_ref())?;
    // A delete that has a source row substitutes for an entry that could not be rendered, and must not be replayed.
    let is_unrendered = write.value.is_none() && write.row.is_some();
    if is_unrendered {
        return None;
    }
    Some(StoredWrite { key: batch.key(write).to_vec(), value: batch.value(write).map(hex::encode), is_outdated: false })
}

fn find_source_row(sealed_batch: &SealedBatch, id: RowId) -> Option<(TableName, Key)> {
    let (table, row_block) = &sealed_batch.batch.blocks[id.block as usize];
    let key = datum::extract_key(Row::new(&**row_block, id.image as usize), &table.key).ok()??;
    Some((table.name.clone(), key))
}
