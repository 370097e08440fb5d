//! Applies random DML and DDL to random schemas, and compares Redis and MongoDB with the source's `SELECT`.
//!
//! A scenario is one schema with its mappings and statements, all generated from one seed. Its statements are applied in
//! short rounds, and the targets are compared after each, so that a later reload cannot mask a fault.
//!
//! `REPLICATE_DIFFERENTIAL_STATEMENTS=20000 REPLICATE_DIFFERENTIAL_SEED=7 cargo test --test suite differential`

mod catalog;
mod ddl;
mod dialect;
mod dml;
mod mapping;
mod oracle;
mod regressions;
mod scenario;
mod schema;
mod targets;
mod writer;

use std::{cell::RefCell, ops::Range, sync::Arc};

use self::scenario::{STATEMENTS_PER_SCENARIO, Scenario};
use crate::harness::{
    TestHarness, parse_env_var,
    servers::mysql::{Mysql, MysqlOptions},
};

const DEFAULT_STATEMENT_COUNT: u64 = 600;
/// The number of scenarios that run concurrently. Each has its own server, where no other DDL can cause a reload.
const WORKER_COUNT: usize = 3;

#[tokio::test]
async fn random_statements_keep_targets_equal_to_select() {
    let first_seed = parse_env_var("REPLICATE_DIFFERENTIAL_SEED").unwrap_or(1);
    let statement_count = parse_env_var("REPLICATE_DIFFERENTIAL_STATEMENTS").unwrap_or(DEFAULT_STATEMENT_COUNT);
    let seeds = first_seed..first_seed + statement_count.div_ceil(STATEMENTS_PER_SCENARIO);
    let worker_count = seeds.clone().count().min(WORKER_COUNT);
    let seeds = RefCell::new(seeds);
    let failed_seeds = futures_util::future::join_all((0..worker_count).map(|_| run_worker(&seeds))).await.concat();
    assert!(failed_seeds.is_empty(), "the scenarios with the seeds {failed_seeds:?} failed");
}

/// Runs scenarios until `seeds` is empty, and returns the seeds of those that failed.
async fn run_worker(seeds: &RefCell<Range<u64>>) -> Vec<u64> {
    let server = Arc::new(Mysql::start(MysqlOptions::default()).await.unwrap());
    let take_seed = || seeds.borrow_mut().next();
    let mut failed_seeds = Vec::new();
    while let Some(seed) = take_seed() {
        let mut scenario = Scenario::set_up(TestHarness::with_mysql_server(server.clone()).await, seed).await;
        match scenario.run().await {
            Ok(()) => eprintln!("seed {seed}: {}", scenario.summarize()),
            Err(failure) => {
                eprintln!(
                    "=== seed {seed} failed: {failure}\n{}\n=== To repeat it, set REPLICATE_DIFFERENTIAL_SEED={seed} \
                     REPLICATE_DIFFERENTIAL_STATEMENTS={STATEMENTS_PER_SCENARIO}",
                    scenario.describe_history()
                );
                failed_seeds.push(seed);
            }
        }
        scenario.tear_down().await;
    }
    failed_seeds
}
