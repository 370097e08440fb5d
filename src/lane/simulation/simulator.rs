//! Combines a simulated source, process and target, and defines the steps that change their state.

use std::{collections::BTreeMap, sync::Arc};

use fastrand::Rng;

use super::{
    local_index::LocalIndex,
    process::Process,
    schema::{Entries, OUTPUTS, TABLES, USERS, compute_expected_entries, parse_output_name},
    source::Source,
    target::Target,
    workload::{RowImageMode, Workload},
};
use crate::model::{Action, Datum, JobFilter, Offset, OutputRecord, Request};

#[derive(Clone, Copy, Debug)]
pub enum Step {
    MakeCommitVisible,
    PollStream,
    ScheduleTasks,
    Seal,
    Read,
    CheckOwnership,
    Scan,
    LookUp,
    Write,
    AcknowledgeBatch,

    Commit,
    CommitPartialImages,
    PartialRollback,
    UnloggedChange,
    Alter,
    ResetLog,
    Request,
    Throttle,
    FailRead,
    FailScan,
    DropReply,
    Crash,
    ChangeMappings,
    Flush,
    BackUp,
    Restore,
    LoseIndex,
    RestoreIndex,
}

use Step::*;

/// The steps that synchronize the target with the source.
pub const WORK_STEPS: [Step; 10] =
    [MakeCommitVisible, PollStream, ScheduleTasks, Seal, Read, CheckOwnership, Scan, LookUp, Write, AcknowledgeBatch];

pub struct Simulator {
    pub rng: Rng,
    pub source: Source,
    pub target: Target,
    pub process: Option<Process>,
    pub outputs: Vec<&'static str>,
    is_atomic: bool,
    max_batch_entries: usize,
    is_throttled: bool,
    workload: Workload,
    backup: Target,
    local_index: LocalIndex,
    index_backup: LocalIndex,
    /// The output records as persisted in the state directory.
    persisted_records: Arc<BTreeMap<String, OutputRecord>>,
    last_cas_token: u64,
}

impl Simulator {
    pub fn new(seed: u64, is_atomic: bool, max_batch_entries: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            workload: Workload::new(rng.fork()),
            rng,
            source: Source::default(),
            target: Target::default(),
            process: None,
            outputs: OUTPUTS.keys().copied().collect(),
            is_atomic,
            max_batch_entries,
            is_throttled: false,
            backup: Target::default(),
            local_index: LocalIndex::default(),
            index_backup: LocalIndex::default(),
            persisted_records: Arc::default(),
            last_cas_token: seed % 4 / 2,
        }
    }

    pub fn run_step(&mut self, step: Step) {
        let Self { rng, source, target, workload, local_index, .. } = self;
        let partial_modes =
            [RowImageMode::Minimal, RowImageMode::Minimal, RowImageMode::NoBlob, RowImageMode::PartialUpdate];
        match (step, &mut self.process) {
            (MakeCommitVisible, _) => source.make_commit_visible(),
            (Commit, _) => workload.run_transaction(source, RowImageMode::Full, false),
            (CommitPartialImages, _) => workload.run_transaction(source, rng.choice(partial_modes).unwrap(), false),
            (PartialRollback, _) => {
                workload.run_transaction(
                    source,
                    rng.choice([RowImageMode::Full, RowImageMode::Minimal]).unwrap(),
                    true,
                );
            }
            (UnloggedChange, _) => workload.run_unlogged_change(source),
            (Alter, _) => workload.alter_table(source),
            (ResetLog, _) => source.reset_log(),
            (Throttle, _) => self.is_throttled = rng.bool(),
            (Crash, _) => self.process = None,
            (ChangeMappings, _) => {
                self.process = None;
                self.outputs = OUTPUTS.keys().copied().filter(|_| rng.u8(..4) > 0).collect();
            }
            (Flush, _) => *target = Target::default(),
            (BackUp, _) => {
                self.backup = target.clone();
                self.index_backup = local_index.clone();
            }
            (LoseIndex, _) => {
                self.process = None;
                *local_index = LocalIndex::default();
            }
            (RestoreIndex, _) => {
                self.process = None;
                *local_index = self.index_backup.clone();
            }
            (Restore, process) => {
                *target = self.backup.clone();
                // Acknowledged writes are durable, so any write of this batch that the backup lacks was unacknowledged.
                if let Some(process) = process {
                    process.drop_reply();
                }
            }

            (_, None) => self.start_process(),
            (PollStream, Some(process)) => process.poll_stream(source, rng),
            (ScheduleTasks, Some(process)) => process.schedule_tasks(!self.is_throttled),
            (Seal, Some(process)) => process.seal_batch(),
            (Read, Some(process)) => process.advance_read(source, rng),
            (FailRead, Some(process)) => process.fail_read(),
            (CheckOwnership, Some(process)) => process.run_ownership_check(target),
            (Scan, Some(process)) => process.advance_sweep(source, target, local_index, rng),
            (LookUp, Some(process)) => process.advance_lookup(local_index, rng),
            (FailScan, Some(process)) => process.fail_scan(),
            (Write, Some(_)) => self.write_batch(),
            (DropReply, Some(process)) => process.drop_reply(),
            (AcknowledgeBatch, Some(process)) => process.acknowledge_batch(local_index),
            (Step::Request, Some(process)) if process.lane.is_planned() => {
                process.lane.handle_request(generate_request(rng))
            }
            (Step::Request, Some(_)) => {}
        }
    }

    /// Starts a process and acquires the lease, as `PipelineSupervisor` does.
    fn start_process(&mut self) {
        let stored_checkpoint = self.target.load_checkpoint();
        let mut checkpoint = stored_checkpoint.clone().unwrap_or_default();
        if stored_checkpoint.is_none() {
            checkpoint.progress.position = self.source.newest_position();
        }
        for (id, record) in
            self.persisted_records.iter().filter(|(_, record)| stored_checkpoint.is_none() || !record.is_retired)
        {
            let invalidated_record = OutputRecord { fingerprint: OutputRecord::INVALID_FINGERPRINT, ..record.clone() };
            Arc::make_mut(&mut checkpoint.outputs).entry(id.clone()).or_insert(invalidated_record);
        }
        checkpoint.progress.unconfirmed_since = Some(Offset::default());
        if !self.local_index.resume(checkpoint.progress.index_manifest.as_ref()) {
            checkpoint.progress.index_manifest = None;
        }
        self.persisted_records = checkpoint.outputs.clone();
        self.last_cas_token += 1;
        self.target.store_checkpoint(&checkpoint, self.last_cas_token);
        let outputs = self.outputs.iter().map(|name| OUTPUTS[name].clone()).collect();
        self.process = Some(Process::new(outputs, checkpoint, self.max_batch_entries, &self.target));
    }

    fn write_batch(&mut self) {
        let Self { process: Some(process), target, rng, local_index, .. } = self else { return };
        process.stage_index_batch(local_index);
        if let Some(sealed_batch) = process.pending_batches.front() {
            self.persisted_records = sealed_batch.checkpoint.outputs.clone();
            // Only the checkpoint of a non-atomic target is conditional, so writes can follow a flush or a restore.
            if !self.is_atomic && !process.apply_writes(target, rng.usize(1..=6), rng) {
                return;
            }
        }
        if process.cas_token != target.cas_token {
            self.process = None;
        } else if !process.pending_batches.is_empty() {
            process.apply_writes(target, usize::MAX, rng);
            self.last_cas_token += 1;
            process.store_checkpoint(target, self.last_cas_token);
            if self.is_atomic {
                target.assert_versions_monotonic();
            }
            self.assert_converged_if_caught_up();
        }
    }

    /// Returns whether the target's checkpoint reports that it contains every committed transaction.
    fn is_caught_up(&self) -> bool {
        let Some(checkpoint) = &self.target.checkpoint else { return false };
        let progress = &checkpoint.progress;
        self.source.contains_position(&progress.position)
            && progress.is_caught_up(&self.source.high_watermark(), &JobFilter::All)
    }

    fn assert_converged_if_caught_up(&self) {
        if self.is_caught_up() {
            let progress = self.target.checkpoint.as_ref().map(|checkpoint| &checkpoint.progress);
            if let Some(manifest) = progress.and_then(|progress| progress.index_manifest.as_ref()) {
                self.local_index.assert_key_counts(manifest, &self.source);
            }
            let filter_mapped = |entries: &Entries| -> Entries {
                entries.clone().into_iter().filter(|(key, _)| self.outputs.contains(&parse_output_name(key))).collect()
            };
            let actual = filter_mapped(&self.target.entries);
            let expected_entries = filter_mapped(&compute_expected_entries(&self.source.latest));
            let Some(key) =
                actual.keys().chain(expected_entries.keys()).find(|key| actual.get(*key) != expected_entries.get(*key))
            else {
                return;
            };
            let [actual_value, expected_value] = [&actual, &expected_entries]
                .map(|entries| entries.get(key).map_or("absent".into(), ToString::to_string));
            panic!("the checkpoint reports caught up, but {key} is {actual_value}; expected {expected_value}");
        }
    }

    /// Runs only `WORK_STEPS`, with no new transactions or faults, until the target is caught up.
    pub fn run_until_caught_up(&mut self) {
        if self.source.is_schema_unconfirmed {
            self.run_step(Alter);
        }
        self.is_throttled = false;
        for _ in 0..20_000 {
            let step = self.rng.choice(WORK_STEPS).unwrap();
            self.run_step(step);
            if self.process.as_ref().is_some_and(|process| process.cas_token == self.target.cas_token)
                && self.is_caught_up()
            {
                return self.assert_converged_if_caught_up();
            }
        }
        let progress = self.target.checkpoint.as_ref().map(|checkpoint| &checkpoint.progress);
        panic!("the target did not catch up within the step limit: {progress:#?}");
    }
}

fn generate_request(rng: &mut Rng) -> Request {
    let rows_action = Action::Rows { table: TABLES[USERS].name.clone(), keys: vec![vec![Datum::Int(rng.i64(0..4))]] };
    let action = rng.choice([Action::Warm { condition: None }, Action::Sweep, Action::Purge, rows_action]).unwrap();
    Request { output: rng.choice(OUTPUTS.values()).unwrap().id.clone(), action }
}
