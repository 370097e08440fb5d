//! Runs random writes and DDL while injecting every kind of fault. The targets are compared with the source after every
//! `FAULTS_PER_ROUND` faults, so that a later warm cannot mask an earlier data loss. The audit runs throughout,
//! and must find nothing: a mismatch is either a data loss that it has masked, or a false positive.
//!
//! `REPLICATE_CHAOS_FAULTS=1000 REPLICATE_CHAOS_SEED=7 cargo test --test suite chaos -- --nocapture`

use std::sync::Arc;

use fastrand::Rng;

use crate::{
    audit::{FREQUENT_AUDIT_SETTINGS, REPAIR_MESSAGE, fetch_audit_counts, wait_for_full_passes},
    harness::{
        TestHarness,
        binary::Service,
        fault_proxy::{Direction, Fault as ProxyFault, FaultProxy, TriggerCondition},
        parse_env_var,
        servers::mongo::Mongo,
        workload::WriteWorkload,
    },
};

const FAULTS_PER_ROUND: usize = 4;
const MAX_ID: u32 = 400;
const OUTPUT_COUNT: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Server {
    Mysql,
    Redis,
    Mongo,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    Terminate,
    KillDuringWarm,
    Disconnect(Server),
    DisconnectMidStream(Server),
    HalfOpen(Server),
    DropReply(Server),
    Restart(Server),
    FlushRedis,
    DropCollection,
    PurgeBinlog,
    ResetBinlog,
}

/// Returns one cycle of faults. It contains every kind, so each is injected before the next cycle starts.
fn build_fault_cycle() -> Vec<Fault> {
    use Fault::*;
    let mut cycle =
        vec![Kill, Kill, Kill, Terminate, KillDuringWarm, FlushRedis, DropCollection, PurgeBinlog, ResetBinlog];
    for server in [Server::Mysql, Server::Redis, Server::Mongo] {
        cycle.extend([Disconnect, DisconnectMidStream, HalfOpen, DropReply, Restart].map(|fault| fault(server)));
    }
    cycle
}

struct ChaosTest {
    harness: TestHarness,
    mongo: Arc<Mongo>,
    service: Service,
    rng: Rng,
    has_tier_column: bool,
}

#[tokio::test]
async fn random_faults_leave_no_missing_or_extra_entries() {
    let fault_count = parse_env_var("REPLICATE_CHAOS_FAULTS").unwrap_or(build_fault_cycle().len());
    let seed = parse_env_var("REPLICATE_CHAOS_SEED").unwrap_or(1);
    let mut chaos = ChaosTest::start(seed).await;
    let mut faults = Vec::new();
    while faults.len() < fault_count {
        let mut cycle = build_fault_cycle();
        chaos.rng.shuffle(&mut cycle);
        faults.extend(cycle);
    }
    for (round, faults) in faults[..fault_count].chunks(FAULTS_PER_ROUND).enumerate() {
        println!("seed {seed}, from fault {}: {faults:?}", round * FAULTS_PER_ROUND + 1);
        chaos.run_round(faults).await;
    }
    println!("audit passes of each output: {:?}", fetch_audit_counts(&chaos.harness, "passes").await);
    wait_for_full_passes(&chaos.harness, OUTPUT_COUNT).await;
    chaos.assert_no_audit_mismatch().await;
    chaos.harness.run_cli(&["verify"]).await.assert_success();
    assert_eq!(chaos.harness.list_dead_letters().await.len(), 0);
    println!("{fault_count} faults: no missing, different or extra entries");
}

/// Generates a random statement on `notes`. That table gets no DDL, and its Redis key includes a mutable column.
fn generate_note_statement(rng: &mut Rng) -> String {
    let id = rng.u32(1..=MAX_ID);
    let category = rng.u8(..5);
    let length = rng.u32(..2000);
    match rng.u8(..4) {
        0 => format!("DELETE FROM notes WHERE id = {id}"),
        1 => format!("UPDATE notes SET category = {category} WHERE id BETWEEN {id} AND {id} + 5"),
        _ => format!("REPLACE INTO notes VALUES ({id}, {category}, REPEAT('é', {length}))"),
    }
}

impl ChaosTest {
    async fn start(seed: u64) -> Self {
        let harness = TestHarness::with_dedicated_mysql().await;
        let mongo = harness.start_dedicated_mongo().await;
        harness.set_env("REPLICATE_STALL_TIMEOUT", "1s");
        harness.write_file("replicate.toml", FREQUENT_AUDIT_SETTINGS);
        harness.set_up_users(MAX_ID).await;
        harness.execute_sql("CREATE TABLE notes (id INT PRIMARY KEY, category INT NOT NULL, body TEXT)").await;
        let notes_mapping = "table = 'notes'\n[[redis]]\nkey = 'note:{category}:{id}'\n[[mongo]]\ncollection = 'notes'";
        harness.write_mapping("notes", notes_mapping).await;
        let service = harness.start_service().await;
        Self { harness, mongo, service, rng: Rng::with_seed(seed), has_tier_column: false }
    }

    async fn run_round(&mut self, faults: &[Fault]) {
        let users_writer = self.harness.spawn_users_workload(self.rng.u64(..), MAX_ID);
        let notes_writer = self.harness.spawn_workload(self.rng.u64(..), generate_note_statement);
        for &fault in faults {
            if self.rng.u8(..4) == 0 {
                self.change_schema().await;
            }
            self.inject_fault(fault, &notes_writer).await;
            notes_writer.wait_for_commits(self.rng.u64(1..40)).await;
        }
        tokio::join!(users_writer.stop(), notes_writer.stop());
        // Remove untriggered faults, which would otherwise hit the `wait` command instead of the service under test.
        for proxy in [&self.harness.mysql_proxy, &self.harness.redis_proxy, &self.harness.mongo_proxy] {
            proxy.clear_faults();
        }
        if faults.contains(&Fault::DropCollection) {
            self.harness.wait_until_targets_match().await;
        }
        self.harness.assert_converged().await;
        self.assert_no_audit_mismatch().await;
        if self.rng.bool() {
            self.harness.query_redis::<()>(&["SAVE"]).await;
        }
    }

    async fn inject_fault(&mut self, fault: Fault, writer: &WriteWorkload) {
        let harness = &self.harness;
        match fault {
            Fault::Kill => self.service.kill(),
            Fault::Terminate => {
                assert!(self.service.is_running(), "the service exited before SIGTERM was sent");
                self.service.send_signal(libc::SIGTERM);
                self.service.wait_for_exit().await;
            }
            Fault::KillDuringWarm => {
                let _warm_process = harness.spawn_cli(&["warm"]);
                writer.wait_for_commits(self.rng.u64(10..60)).await;
                self.service.kill();
            }
            Fault::Disconnect(server) => self.get_proxy(server).close_connections(),
            Fault::DisconnectMidStream(server) => {
                let direction = if server == Server::Mysql { Direction::Replies } else { Direction::Requests };
                let condition = TriggerCondition::AfterBytes(self.rng.usize(..20_000));
                self.get_proxy(server).inject_fault(direction, condition, ProxyFault::Disconnect);
            }
            Fault::HalfOpen(server) => self.get_proxy(server).make_connections_half_open(),
            Fault::DropReply(server) => _ = self.get_proxy(server).drop_next_reply(),
            Fault::Restart(Server::Mysql) => harness.mysql.restart().await.unwrap(),
            Fault::Restart(Server::Redis) => harness.get_redis().await.restart().await.unwrap(),
            Fault::Restart(Server::Mongo) => self.mongo.restart().await.unwrap(),
            Fault::FlushRedis => harness.query_redis(&["FLUSHALL"]).await,
            Fault::DropCollection => {
                let name = self.rng.choice(["users", "notes"]).unwrap();
                let database = self.mongo.connect().await.unwrap().database(&harness.database);
                database.collection::<bson::Document>(name).drop().await.unwrap();
            }
            Fault::PurgeBinlog | Fault::ResetBinlog => {
                self.service.kill();
                writer.wait_for_commits(10).await;
                if fault == Fault::PurgeBinlog { harness.purge_binlog().await } else { harness.reset_binlog().await }
            }
        }
        if matches!(
            fault,
            Fault::Kill | Fault::Terminate | Fault::KillDuringWarm | Fault::PurgeBinlog | Fault::ResetBinlog
        ) {
            self.assert_no_logged_repair();
            self.service = self.harness.spawn_cli(&[]);
        }
    }

    /// The checkpoint's counts survive a kill, and the log survives a flush.
    async fn assert_no_audit_mismatch(&self) {
        self.assert_no_logged_repair();
        assert_eq!(fetch_audit_counts(&self.harness, "mismatches").await, [0; OUTPUT_COUNT]);
    }

    fn assert_no_logged_repair(&self) {
        assert_eq!(self.service.read_log().lines().find(|line| line.contains(REPAIR_MESSAGE)), None);
    }

    async fn change_schema(&mut self) {
        let ddl = match self.rng.u8(..6) {
            0 | 1 => {
                self.has_tier_column = !self.has_tier_column;
                let add_column = format!("ADD tier INT NOT NULL DEFAULT {} AFTER id", self.rng.u8(..));
                format!("ALTER TABLE users {}", if self.has_tier_column { &add_column } else { "DROP tier" })
            }
            2 => {
                format!("ALTER TABLE users MODIFY plan VARCHAR(20) AFTER {}", self.rng.choice(["id", "name"]).unwrap())
            }
            3 => "CREATE INDEX by_name ON users (name); DROP INDEX by_name ON users".to_owned(),
            4 => "TRUNCATE users".to_owned(),
            _ => "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
                  CREATE TABLE ghost LIKE users; INSERT INTO ghost SELECT * FROM users WHERE id % 7;
                  RENAME TABLE users TO old, ghost TO users; DROP TABLE old"
                .to_owned(),
        };
        println!("  {ddl:.70}");
        self.harness.execute_sql(&ddl).await;
    }

    fn get_proxy(&self, server: Server) -> &FaultProxy {
        match server {
            Server::Mysql => &self.harness.mysql_proxy,
            Server::Redis => &self.harness.redis_proxy,
            Server::Mongo => &self.harness.mongo_proxy,
        }
    }
}
