//! The scenarios that every sink must pass: the contracts of `Sink` and `Scanner`, and replication by the binary.

use std::{collections::BTreeMap, sync::Arc};

use replicate::internal::{
    connectors,
    error::Disposition,
    model::{Batch, Destination, PipelineId, PipelineKind, Write, WriteCause},
    sink::{CheckpointRecord, CommitOutcome, FetchedValue, Scanner, Sink, Target, TargetConfig, TargetContext},
    state::StoredCheckpoint,
};

use super::{
    EACH_KIND_OF_CHANGE, USER_COUNT, define_suite, select_users,
    sink_fixtures::{Mongo, Queue, RedisCluster, SinkFixture, StandaloneRedis},
};
use crate::harness::{TEST_TIMEOUT, TestHarness, wait_until_ok};

const STORED: CommitOutcome = CommitOutcome::Stored;

define_suite!(
    SinkFixture,
    fixtures: { redis: StandaloneRedis, redis_cluster: RedisCluster, mongo: Mongo, queue: Queue },
    scenarios: [
        checkpoints_and_requests_follow_sink_contract,
        writes_are_idempotent_and_scanner_reads_them,
        replicates_through_restarts_kills_and_data_loss,
    ]
);

#[test]
fn every_registered_sink_has_a_fixture() {
    for connector in connectors::SINK_CONNECTORS {
        let name = connector.name();
        assert!(CONNECTORS.contains(&name), "the sink `{name}` has no fixture");
    }
}

/// Creates the table `users`, and maps it to the fixture's target under the name `sink`.
async fn set_up<F: SinkFixture>() -> (TestHarness, F) {
    let harness = TestHarness::new().await;
    let fixture = F::start(&harness).await;
    harness.create_users_table(USER_COUNT).await;
    harness.write_file("replicate.toml", &format!("[targets.sink]\nurl = '{}'", fixture.url(&harness)));
    let output = format!("[[{}]]\ntarget = 'sink'\n{}", F::CONNECTOR, fixture.output_keys());
    harness.write_file("mappings/users.toml", &format!("table = 'users'\n{output}"));
    (harness, fixture)
}

fn open_target<F: SinkFixture>(harness: &TestHarness, fixture: &F, deployment: &str) -> Arc<dyn Target> {
    let connector = connectors::SINK_CONNECTORS.iter().find(|connector| connector.name() == F::CONNECTOR);
    let config = TargetConfig {
        url: &fixture.url(harness),
        settings: &BTreeMap::new(),
        state_dir: &harness.resolve_path(".replicate"),
        context: TargetContext {
            pipeline_id: PipelineId::new(deployment, "sink", PipelineKind::Changes),
            stall_timeout: TEST_TIMEOUT,
        },
    };
    connector.unwrap().open_target(config).unwrap()
}

fn build_record(cas_token: &str, parts: &[(&str, &[u8])]) -> CheckpointRecord {
    let parts = parts.iter().map(|(name, bytes)| (name.to_string(), bytes.to_vec())).collect();
    CheckpointRecord { cas_token: cas_token.into(), parts }
}

/// Writes `batch` and commits `record`. Like the pipeline's writer, it repeats both after a transient error, which a
/// writer gets when another one has closed its connection in order to fence it.
async fn commit_batch(
    sink: &mut dyn Sink,
    batch: &Arc<Batch>,
    previous_token: Option<&str>,
    record: &CheckpointRecord,
) -> CommitOutcome {
    wait_until_ok(async || {
        assert!(sink.write_batch(batch).await.unwrap().is_empty(), "the target rejected a write");
        sink.commit_checkpoint(previous_token, record).await.map_err(|error| {
            assert_eq!(error.disposition, Disposition::Transient, "{error}");
            error.to_string()
        })
    })
    .await
}

async fn checkpoints_and_requests_follow_sink_contract<F: SinkFixture>() {
    let (harness, fixture) = set_up::<F>().await;
    let open_sink = |deployment| open_target(&harness, &fixture, deployment).create_sink();
    let empty_batch = Arc::default();
    let mut sink = open_sink("default");
    assert!(sink.load_checkpoint().await.unwrap().is_none());

    // A commit replaces only the parts that it names, and parts are arbitrary bytes.
    let first = build_record("first", &[("lease", b"1"), ("tables", b"\0\xff\n")]);
    assert_eq!(commit_batch(&mut *sink, &empty_batch, None, &first).await, STORED);
    let second = build_record("second", &[("lease", b"2")]);
    assert_eq!(commit_batch(&mut *sink, &empty_batch, Some("first"), &second).await, STORED);
    let mut other_sink = open_sink("default");
    let loaded = other_sink.load_checkpoint().await.unwrap().unwrap();
    assert_eq!(loaded.cas_token, "second");
    assert_eq!((&loaded.parts["lease"], &loaded.parts["tables"]), (&second.parts["lease"], &first.parts["tables"]));

    // Once another writer has committed, the first writer's token is stale.
    let third = build_record("third", &[("lease", b"3")]);
    assert_eq!(commit_batch(&mut *other_sink, &empty_batch, Some("second"), &third).await, STORED);
    let stale = build_record("stale", &[("lease", b"4")]);
    for previous_token in [Some("second"), None] {
        assert_eq!(commit_batch(&mut *sink, &empty_batch, previous_token, &stale).await, CommitOutcome::Superseded);
    }
    assert_eq!(sink.load_checkpoint().await.unwrap().unwrap().parts["lease"], b"3");

    // Requests are visible to other connections until they are deleted.
    sink.store_request("a", b"one".into()).await.unwrap();
    sink.store_request("b", b"two".into()).await.unwrap();
    other_sink.delete_requests(&["a".into(), "unknown".into()]).await.unwrap();
    assert_eq!(other_sink.list_requests().await.unwrap(), BTreeMap::from([("b".into(), b"two".into())]));

    let mut other_deployment_sink = open_sink("other");
    assert!(other_deployment_sink.load_checkpoint().await.unwrap().is_none());
    assert!(other_deployment_sink.list_requests().await.unwrap().is_empty());
}

/// Returns the key and the value of each entry of `destination`.
async fn scan_entries(scanner: &mut dyn Scanner, destination: &Arc<Destination>) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut keys = Vec::new();
    scanner.start_scan(std::slice::from_ref(destination), &[]).unwrap();
    while let Some(page) = scanner.next_page().await.unwrap() {
        keys.extend(page.into_iter().map(|(_, key)| key));
    }
    let values = scanner.fetch_values(destination, keys.clone()).await.unwrap();
    let unwrap_value = |value| match value {
        FetchedValue::Present(bytes) => bytes,
        other => panic!("a scanned entry is {other:?}"),
    };
    keys.into_iter().zip(values.into_iter().map(unwrap_value)).collect()
}

/// Builds a batch that writes each entry that has a value, and deletes the others.
fn build_batch<'a>(
    destination: &Arc<Destination>,
    entries: impl Iterator<Item = (&'a Vec<u8>, Option<&'a Vec<u8>>)>,
) -> Arc<Batch> {
    let append = |buffer: &mut Vec<u8>, bytes: &Vec<u8>| {
        buffer.extend(bytes);
        buffer.len() - bytes.len()..buffer.len()
    };
    let mut batch = Batch { destinations: [Some(destination.clone())].into(), ..Batch::default() };
    for (key, value) in entries {
        let key = append(&mut batch.keys, key);
        let value = value.map(|value| append(&mut batch.values, value));
        batch.writes.push(Write { output: 0, key, value, row: None, is_new: true, cause: WriteCause::Change });
    }
    Arc::new(batch)
}

async fn writes_are_idempotent_and_scanner_reads_them<F: SinkFixture>() {
    let (harness, mut fixture) = set_up::<F>().await;
    harness.run_until_caught_up().await;
    let target = open_target(&harness, &fixture, "default");
    let mut sink = target.create_sink();
    let stored = StoredCheckpoint::load(&mut *sink).await.unwrap().unwrap();
    let destination = stored.checkpoint.outputs.values().next().unwrap().destination.clone();
    let Some(mut scanner) = target.create_scanner() else {
        assert!(!destination.format.owns_entries(), "a sink whose outputs own entries needs a scanner");
        return;
    };

    let entries = scan_entries(&mut *scanner, &destination).await;
    assert_eq!(entries.len(), USER_COUNT as usize);
    scanner.start_scan(std::slice::from_ref(&destination), std::slice::from_ref(&destination.scope)).unwrap();
    while let Some(page) = scanner.next_page().await.unwrap() {
        assert!(page.is_empty(), "the scan returned entries of an excluded scope");
    }

    let deletes = build_batch(&destination, entries.keys().map(|key| (key, None)));
    let inserts = build_batch(&destination, entries.iter().map(|(key, value)| (key, Some(value))));
    let mut cas_token = stored.cas_token;
    for (batch, expected_users) in [(deletes, BTreeMap::new()), (inserts, select_users(&harness).await)] {
        for _ in 0..2 {
            let record = build_record(&format!("{cas_token}+"), &[]);
            assert_eq!(commit_batch(&mut *sink, &batch, Some(&cas_token), &record).await, STORED);
            cas_token = record.cas_token;
            assert_eq!(fixture.read_users(&harness).await, expected_users);
        }
    }
    assert_eq!(scan_entries(&mut *scanner, &destination).await, entries);
}

async fn replicates_through_restarts_kills_and_data_loss<F: SinkFixture>() {
    let (harness, mut fixture) = set_up::<F>().await;
    harness.run_cli(&["check"]).await.assert_success();
    harness.run_until_caught_up().await;
    assert_eq!(fixture.read_users(&harness).await, select_users(&harness).await, "after the warm");

    harness.execute_sql(EACH_KIND_OF_CHANGE).await;
    let mut service = harness.start_service().await;
    assert_eq!(fixture.read_users(&harness).await, select_users(&harness).await, "after a restart");

    let workload = harness.spawn_users_workload(1, USER_COUNT);
    for _ in 0..3 {
        harness.wait_until_caught_up().await;
        workload.wait_for_commits(20).await;
        service.kill();
        service = harness.spawn_cli(&[]);
    }
    workload.stop().await;
    harness.wait_until_caught_up().await;
    assert_eq!(fixture.read_users(&harness).await, select_users(&harness).await, "after kills");
    assert_eq!(harness.get_warm_counts("users").await, [1]);
    assert!(harness.list_dead_letters().await.is_empty());

    service.stop().await;
    fixture.clear_target(&harness).await;
    harness.run_until_caught_up().await;
    assert_eq!(fixture.read_users(&harness).await, select_users(&harness).await, "after data loss");
}
