//! Runs the rounds of one scenario, with the service running, paused or stopped during each.

use std::collections::BTreeSet;

use fastrand::Rng;
use mysql_async::prelude::Queryable;

use super::{
    mapping::{Mapping, generate_mappings},
    oracle::Oracle,
    schema::{Generator, choose},
    targets,
    writer::Writer,
};
use crate::harness::{TEST_TIMEOUT, TestHarness, binary::Service};

pub const STATEMENTS_PER_SCENARIO: u64 = 200;

/// Parts of the messages with which `replicate` refuses a definition that the generated DDL can produce.
const DOCUMENTED_REFUSALS: [&str; 4] = ["text with", "is not supported", "storage engine", "FLOAT(M,D)"];
const LOG_TAIL_LINE_COUNT: usize = 25;

/// What the service does while a round's statements are executed.
#[derive(Clone, Copy, Debug)]
enum ServiceMode {
    Live,
    Paused,
    Stopped,
    Killed,
}

pub struct Scenario {
    harness: TestHarness,
    writer: Writer,
    mappings: Vec<Mapping>,
    service: Service,
    round_count: u32,
    compared_entry_count: usize,
}

impl Scenario {
    pub async fn set_up(harness: TestHarness, seed: u64) -> Self {
        let mut generator = Generator::new(Rng::with_seed(seed), harness.mysql.clone());
        let mappings = generate_mappings(&mut generator);
        let mut writer = Writer::connect(&harness, generator).await;
        writer.create_schema().await;
        for mapping in &mappings {
            harness.write_mapping(&mapping.name, &mapping.to_toml()).await;
        }
        disable_audit(&harness).await;
        let service = harness.spawn_cli(&[]);
        Self { harness, writer, mappings, service, round_count: 0, compared_entry_count: 0 }
    }

    pub async fn run(&mut self) -> Result<(), String> {
        self.compare_targets().await?;
        while self.writer.executed_count < STATEMENTS_PER_SCENARIO {
            use ServiceMode::*;
            let mode =
                choose(&mut self.writer.generator.rng, &[Live, Live, Live, Live, Paused, Paused, Stopped, Killed]);
            self.round_count += 1;
            self.writer.history.push(format!("-- round {}: the service is {mode:?}", self.round_count));
            match mode {
                Live => {}
                Paused => self.service.send_signal(libc::SIGSTOP),
                Stopped => self.end_service(libc::SIGTERM).await,
                Killed => self.end_service(libc::SIGKILL).await,
            }
            self.writer.execute_round().await;
            match mode {
                Live => {}
                Paused => self.service.send_signal(libc::SIGCONT),
                Stopped | Killed => self.service = self.harness.spawn_cli(&[]),
            }
            self.compare_targets().await?;
        }
        Ok(())
    }

    async fn end_service(&mut self, signal: i32) {
        self.service.send_signal(signal);
        self.service.wait_for_exit().await;
    }

    async fn compare_targets(&mut self) -> Result<(), String> {
        let refused_mappings = self.wait_for_service().await?;
        let mut oracle = Oracle::new(&mut self.writer.reader, &self.writer.generator);
        let mut differences = Vec::new();
        for mapping in self.mappings.iter().filter(|mapping| !refused_mappings.contains(&mapping.name)) {
            let entries = oracle.fetch_entries(mapping).await?;
            self.compared_entry_count += entries.len();
            differences.extend(targets::find_differences(&self.harness, mapping, &entries).await);
        }
        if differences.is_empty() {
            return Ok(());
        }
        let samples: String = differences.iter().take(8).map(|line| format!("\n  {line:.700}")).collect();
        let dead_letters = self.harness.run_cli(&["dead-letters", "list"]).await.stdout;
        Err(format!("{} entries differ from the source:{samples}\n{dead_letters:.1500}", differences.len()))
    }

    /// Runs `replicate wait`, and returns the names of the mappings that have stopped for a documented reason.
    async fn wait_for_service(&mut self) -> Result<BTreeSet<String>, String> {
        let timeout = format!("{}s", TEST_TIMEOUT.as_secs());
        let wait_command = self.harness.spawn_cli(&["wait", "--timeout", &timeout]);
        let output = tokio::select! {
            output = wait_command.wait_for_output() => output,
            () = self.service.wait_for_exit() => return Err("the service has exited".into()),
        };
        let mut refused_mappings = BTreeSet::new();
        if output.exit_code == Some(0) {
            return Ok(refused_mappings);
        }
        let status = self.harness.run_cli(&["status", "--json"]).await.parse_json();
        let targets = status["targets"].as_array().into_iter().flatten();
        for output_status in targets.flat_map(|target| target["outputs"].as_array()).flatten() {
            let Some(reason) = output_status["reason"].as_str() else { continue };
            if !DOCUMENTED_REFUSALS.iter().any(|refusal| reason.contains(refusal)) {
                return Err(format!("an output has stopped: {reason}"));
            }
            refused_mappings.insert(output_status["mapping"].as_str().unwrap().to_owned());
        }
        if refused_mappings.is_empty() || output.contains("timed out") {
            return Err(output.to_string());
        }
        Ok(refused_mappings)
    }

    pub fn summarize(&self) -> String {
        format!(
            "{} statements ({} more were rejected) in {} rounds, {} entries compared",
            self.writer.executed_count, self.writer.rejected_count, self.round_count, self.compared_entry_count
        )
    }

    /// Returns the mappings, every statement so far, and the end of the service's log.
    pub fn describe_history(&self) -> String {
        let mappings: Vec<_> = self.mappings.iter().map(Mapping::to_toml).collect();
        let log = self.service.read_log();
        let log_lines: Vec<_> = log.lines().collect();
        format!(
            "--- mappings\n{}\n--- statements\n{}\n--- log\n{}",
            mappings.join("\n"),
            self.writer.history.join("\n"),
            log_lines[log_lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n")
        )
    }

    pub async fn tear_down(mut self) {
        drop(self.service);
        self.writer.reader.query_drop(format!("DROP DATABASE {}", self.harness.database)).await.unwrap();
        self.harness.get_mongo_database().await.drop().await.unwrap();
    }
}

/// Turns off the audit, which could repair a fault before it is noticed.
async fn disable_audit(harness: &TestHarness) {
    harness.write_file("replicate.toml", "[audit]\ninterval = 'off'\n");
    // A binary that has no audit rejects the setting.
    if std::env::var_os("REPLICATE_TEST_BINARY").is_some()
        && harness.run_cli(&["check", "--offline"]).await.contains("unknown field `audit`")
    {
        harness.write_file("replicate.toml", "");
    }
}
