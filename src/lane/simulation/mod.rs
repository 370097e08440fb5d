//! Runs a lane against a simulated source and target, with randomized schedules and injected faults.
//!
//! The seed selects which faults can occur and how often each task is scheduled, so that some runs starve the stream
//! and others starve the reader or the writer. Every run checks these invariants:
//!
//! - whenever the committed checkpoint reports that the target is caught up, the target equals the mapped source;
//! - once the faults stop, the checkpoint eventually reports that the target is caught up;
//! - whenever the target is caught up, the local index has exactly one key for each child row;
//! - if batches are atomic, an entry without joins never regresses to an older value.
//!
//! `REPLICATE_SEEDS=100000` runs that many seeds, and `REPLICATE_SEEDS=41..42` runs only seed 41.

mod foreign_keys;
mod local_index;
mod process;
mod schema;
mod simulator;
mod source;
mod target;
mod workload;

use fastrand::Rng;

use self::{
    schema::{OUTPUTS, OUTPUTS_WITHOUT_JOINS, TABLES, USERS},
    simulator::{Simulator, Step, WORK_STEPS},
};
use super::{
    DeadLetterKind, Lane, LaneConfig,
    job_queue::MAX_DIRTY_KEYS,
    output_state::{OutputDefinition, OutputState, OutputStatus, build_key_selector},
};
use crate::model::{
    AffectedColumns, Change, Checkpoint, Datum, JobFilter, Offset, RejectedWritePolicy, SchemaChange, TableDefinition,
    Task,
};

/// The fault steps and their weights. A step in `WORK_STEPS` has an average weight of about 100.
const FAULT_STEPS: [(Step, usize); 17] = [
    (Step::CommitPartialImages, 30),
    (Step::PartialRollback, 10),
    (Step::UnloggedChange, 8),
    (Step::Alter, 3),
    (Step::ResetLog, 2),
    (Step::Request, 20),
    (Step::Throttle, 5),
    (Step::FailRead, 8),
    (Step::FailScan, 4),
    (Step::DropReply, 8),
    (Step::Crash, 5),
    (Step::ChangeMappings, 2),
    (Step::Flush, 2),
    (Step::BackUp, 6),
    (Step::Restore, 3),
    (Step::LoseIndex, 2),
    (Step::RestoreIndex, 2),
];

fn for_each_seed(run: impl Fn(u64) + std::panic::RefUnwindSafe) {
    let seeds = std::env::var("REPLICATE_SEEDS").unwrap_or_else(|_| "200".into());
    let (first_seed, end_seed) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let [first_seed, end_seed] = [first_seed, end_seed]
        .map(|bound| bound.trim().parse::<u64>().expect("REPLICATE_SEEDS must be N or FIRST..END"));
    for seed in first_seed..end_seed {
        let result = std::panic::catch_unwind(|| run(seed));
        assert!(result.is_ok(), "seed {seed} failed; reproduce it with REPLICATE_SEEDS={seed}..{}", seed + 1);
    }
}

/// Returns a list in which each enabled step is repeated according to its weight, for uniform sampling.
fn generate_weighted_steps(rng: &mut Rng) -> Vec<Step> {
    let mut weights = WORK_STEPS.map(|step| (step, rng.choice([10, 100, 100, 200]).unwrap())).to_vec();
    weights.push((Step::Commit, rng.usize(5..60)));
    for fault in FAULT_STEPS {
        if rng.u8(..3) == 0 {
            weights.push(fault);
        }
    }
    weights.into_iter().flat_map(|(step, weight)| std::iter::repeat_n(step, weight)).collect()
}

fn run_simulation(seed: u64, is_atomic: bool) {
    let mut rng = Rng::with_seed(!seed);
    let mut simulation = Simulator::new(seed, is_atomic, rng.choice([1, 4, 1_000]).unwrap());
    if rng.bool() {
        simulation.source.foreign_keys = foreign_keys::generate_foreign_keys(&mut rng);
    }
    for _ in 0..rng.usize(..20) {
        simulation.run_step(Step::Commit);
    }
    // Rounds are short, because a later refresh would mask an incorrect entry left by an earlier race.
    for _ in 0..6 {
        let steps = generate_weighted_steps(&mut rng);
        for _ in 0..rng.usize(..400) {
            simulation.run_step(*rng.choice(&steps).unwrap());
        }
        simulation.run_until_caught_up();
    }
}

#[test]
fn atomic_target_converges_and_never_regresses() {
    for_each_seed(|seed| run_simulation(seed, true));
}

#[test]
fn non_atomic_target_converges() {
    for_each_seed(|seed| run_simulation(seed, false));
}

#[test]
fn coalesced_and_sequential_writes_produce_equal_entries() {
    for_each_seed(|seed| {
        let [mut coalesced, mut sequential] = [usize::MAX, 1].map(|max_batch_entries| {
            let mut simulation = Simulator::new(seed, true, max_batch_entries);
            simulation.outputs = OUTPUTS_WITHOUT_JOINS.to_vec();
            for _ in 0..5 {
                simulation.run_step(Step::Commit);
            }
            simulation.run_until_caught_up();
            simulation
        });
        const TRANSACTION_COUNT: usize = 20;
        for _ in 0..TRANSACTION_COUNT {
            sequential.run_step(Step::Commit);
            sequential.run_until_caught_up();
            coalesced.run_step(Step::Commit);
        }
        // Apply all transactions in one batch, without running the reader. Each spans up to three segments.
        coalesced.run_step(Step::AcknowledgeBatch);
        for _ in 0..3 * TRANSACTION_COUNT {
            coalesced.run_step(Step::PollStream);
        }
        coalesced.run_step(Step::Seal);
        coalesced.run_step(Step::Write);
        assert_eq!(coalesced.target.entries, sequential.target.entries);
    });
}

#[test]
fn dirty_key_overflow_schedules_sweep_only_for_filtered_outputs() {
    let catalog = TABLES.iter().map(|table| (table.name.clone(), table.clone())).collect();
    let collect_pending_tasks = |name: &str| {
        let plan = OUTPUTS[name].compile(&catalog, &[], &Default::default()).unwrap();
        let definition = OutputDefinition::Mapped(OUTPUTS[name].clone());
        let selector = build_key_selector(&plan.roots[0]);
        let record = definition.build_record(&plan);
        let mut state = OutputState {
            status: OutputStatus::Live(plan.into()),
            ..OutputState::new(name.into(), Some(definition), Some(record))
        };
        for id in 0..=MAX_DIRTY_KEYS as i64 {
            state.mark_key_dirty(&selector, vec![Datum::Int(id)], Offset::default());
        }
        state.job_queue.jobs_mut().map(|scheduled| scheduled.job.task.clone()).collect::<Vec<_>>()
    };
    assert_eq!(collect_pending_tasks("profile"), [Task::new_load(None, None)]);
    assert_eq!(collect_pending_tasks("member"), [Task::Sweep, Task::new_load(None, None)]);
}

#[test]
fn load_supersedes_dead_letters_when_first_read_is_issued() {
    let output = OUTPUTS["user"].clone();
    let users = TABLES[USERS].clone();
    let plan = output.compile(&[(users.name.clone(), users.clone())].into(), &[], &Default::default()).unwrap();
    let mut lane = Lane::new(LaneConfig {
        collations: Default::default(),
        outputs: vec![output],
        checkpoint: Checkpoint::default(),
        claimed_scopes: vec![plan.destination.scope.clone()],
        empty_scopes: vec![plan.destination.scope.clone()],
        max_batch_entries: 100,
        is_pipelined: false,
        rejected_write_policy: RejectedWritePolicy::DeleteEntry,
        job_filter: JobFilter::All,
        first_index_revision: None,
        supports_snapshot: true,
    });
    let name = users.name.clone();
    let definition = Some(TableDefinition { table: Some(users), is_confirmed: true });
    lane.apply_change(Change::SchemaChange(vec![SchemaChange {
        name,
        definition,
        affected_columns: AffectedColumns::NONE,
    }]));
    assert!(lane.seal_batch().superseded_dead_letters.is_empty());
    lane.acknowledge_batch(std::time::Instant::now(), Vec::new());
    assert!(lane.poll_read_request(true).is_some());
    assert!(matches!(lane.seal_batch().superseded_dead_letters[..], [(_, DeadLetterKind::Row)]));
}
