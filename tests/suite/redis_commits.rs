//! Tests the Redis sink in isolation. The sink queues the next batch in advance, and Redis executes that batch only
//! together with its checkpoint.

use std::{sync::Arc, time::Duration};

use replicate::internal::{
    model::{Batch, Destination, EntryFormat, PipelineId, PipelineKind, Scope, Write, WriteCause, join_member},
    sink::{
        CheckpointRecord, CommitOutcome, Sink, Target, TargetContext,
        redis::{RedisFormat, RedisTarget},
    },
};

use crate::harness::{TestHarness, wait_until};

const COMMITTED: CommitOutcome = CommitOutcome::Stored;

/// Builds a batch that adds one member to the set `key`.
fn build_batch(key: &str) -> Arc<Batch> {
    let scope = Scope::Keys { prefix: String::new(), regex: String::new() };
    let destinations =
        [Some(Arc::new(Destination { format: EntryFormat::new(RedisFormat::Set), scope, ttl: None }))].into();
    let mut keys = format!("{key}member").into_bytes();
    join_member(&mut keys, key.len());
    let write =
        Write { output: 0, key: 0..keys.len(), value: Some(0..0), row: None, is_new: true, cause: WriteCause::Change };
    Arc::new(Batch { destinations, writes: vec![write], keys, ..Batch::default() })
}

/// Writes and commits `batch`, and queues `next` in advance. The first byte of the batch's key is the new CAS token.
async fn commit_batch(
    sink: &mut dyn Sink,
    previous_token: Option<&str>,
    batch: &Arc<Batch>,
    next: Option<&Arc<Batch>>,
) -> CommitOutcome {
    sink.write_batch(batch).await.unwrap();
    if let Some(next) = next {
        sink.hint_next_batch(next);
    }
    sink.commit_checkpoint(
        previous_token,
        &CheckpointRecord { cas_token: char::from(batch.keys[0]).into(), ..CheckpointRecord::default() },
    )
    .await
    .unwrap()
}

fn create_sink(url: &str) -> Box<dyn Sink> {
    let context = TargetContext {
        pipeline_id: PipelineId::new("default", "redis", PipelineKind::Changes),
        stall_timeout: Duration::from_secs(30),
    };
    RedisTarget::new(url, "", context).unwrap().create_sink()
}

/// Commits batch `a` and waits until batch `b` is queued in a Redis transaction. Returns batch `b` with the sink.
async fn set_up_queued_batch() -> (TestHarness, Box<dyn Sink>, Arc<Batch>) {
    set_up_queued_batch_with_acl("+@all").await
}

/// Like `set_up_queued_batch`. The sink connects as the user `app`, who has the command rules `acl_rules`.
async fn set_up_queued_batch_with_acl(acl_rules: &str) -> (TestHarness, Box<dyn Sink>, Arc<Batch>) {
    let harness = TestHarness::new().await;
    harness.get_redis().await.run_command(&format!("ACL SETUSER app on >secret ~* {acl_rules}")).await;
    let mut sink = create_sink(&harness.get_redis().await.url().replace("//", "//app:secret@"));
    let batch_b = build_batch("b");
    assert_eq!(commit_batch(&mut *sink, None, &build_batch("a"), Some(&batch_b)).await, COMMITTED);
    wait_until("b is queued", async || {
        let clients = harness.query_redis::<String>(&["CLIENT", "LIST"]).await;
        clients.lines().any(|client| client.contains(" flags=x ") && client.contains(" cmd=sadd "))
    })
    .await;
    assert_eq!(harness.list_keys("?").await, ["a"]);
    (harness, sink, batch_b)
}

async fn get_stored_token(harness: &TestHarness) -> String {
    harness.get_hash_field("replicate:default:redis", "turn").await.unwrap()
}

#[tokio::test]
async fn queued_batch_is_sent_once_and_applied_with_its_checkpoint() {
    let (harness, mut sink, batch_b) = set_up_queued_batch().await;
    assert_eq!(commit_batch(&mut *sink, Some("a"), &batch_b, None).await, COMMITTED);
    assert_eq!(harness.list_keys("?").await, ["a", "b"]);
    let command_stats = harness.query_redis::<String>(&["INFO", "commandstats"]).await;
    assert!(command_stats.contains("cmdstat_multi:calls=2,"), "{command_stats}");
}

#[tokio::test]
async fn queued_batch_is_discarded_after_flush_or_takeover() {
    for conflicting_command in [&["FLUSHALL"][..], &["HSET", "replicate:default:redis", "turn", "external"]] {
        let (harness, mut sink, batch_b) = set_up_queued_batch().await;
        harness.query_redis::<()>(conflicting_command).await;
        assert_eq!(
            commit_batch(&mut *sink, Some("a"), &batch_b, Some(&build_batch("c"))).await,
            CommitOutcome::Superseded
        );
        sink.load_checkpoint().await.unwrap();
        assert!(harness.list_keys("[bc]").await.is_empty());
    }
}

#[tokio::test]
async fn other_commands_and_batches_can_precede_queued_batch() {
    let (harness, mut sink, batch_b) = set_up_queued_batch().await;
    assert_eq!(commit_batch(&mut *sink, Some("a"), &build_batch("c"), Some(&batch_b)).await, COMMITTED);
    assert_eq!(sink.load_checkpoint().await.unwrap().unwrap().cas_token, "c");
    assert_eq!(harness.list_keys("?").await, ["a", "c"]);
    assert_eq!(commit_batch(&mut *sink, Some("c"), &batch_b, None).await, COMMITTED);
    assert_eq!(harness.list_keys("?").await, ["a", "b", "c"]);
}

#[tokio::test]
async fn type_conflict_keeps_checkpoint_and_key_until_batch_is_written_again() {
    let (harness, mut sink, batch_b) = set_up_queued_batch().await;
    let batch_c = build_batch("c");
    harness.query_redis::<()>(&["SET", "b", "text"]).await;
    assert_eq!(
        commit_batch(&mut *sink, Some("a"), &batch_b, Some(&batch_c)).await,
        CommitOutcome::TypeConflict { outputs: vec![0] }
    );
    assert_eq!(get_stored_token(&harness).await, "a");
    assert_eq!(harness.query_redis::<String>(&["GET", "b"]).await, "text");

    sink.abandon_batch();
    assert_eq!(commit_batch(&mut *sink, Some("a"), &batch_b, Some(&batch_c)).await, COMMITTED);
    assert_eq!(harness.query_redis::<Vec<String>>(&["SMEMBERS", "b"]).await, ["member"]);
    assert_eq!(commit_batch(&mut *sink, Some("b"), &batch_c, None).await, COMMITTED);
    assert_eq!(harness.list_keys("?").await, ["a", "b", "c"]);
}

#[tokio::test]
async fn type_conflict_is_detected_after_lost_reply_without_scripts() {
    let (harness, mut sink, batch_b) = set_up_queued_batch_with_acl("+@all -eval").await;
    for _ in 0..2 {
        assert_eq!(commit_batch(&mut *sink, Some("a"), &batch_b, None).await, COMMITTED);
    }
    harness.query_redis::<()>(&["SET", "b", "text"]).await;
    assert_eq!(
        commit_batch(&mut *sink, Some("a"), &batch_b, None).await,
        CommitOutcome::TypeConflict { outputs: vec![0] }
    );
    sink.abandon_batch();
    assert_eq!(commit_batch(&mut *sink, Some("a"), &batch_b, None).await, COMMITTED);
    assert_eq!(harness.query_redis::<Vec<String>>(&["SMEMBERS", "b"]).await, ["member"]);
}

#[tokio::test]
async fn command_that_is_denied_inside_exec_is_written_again() {
    for (acl_rules, is_guarded) in [("+@all", true), ("+@all -eval", false)] {
        let (harness, mut sink, batch_b) = set_up_queued_batch_with_acl(acl_rules).await;
        let record = CheckpointRecord { cas_token: "b".into(), ..CheckpointRecord::default() };
        harness.get_redis().await.run_command("ACL SETUSER app -sadd").await;
        sink.write_batch(&batch_b).await.unwrap();
        let error = sink.commit_checkpoint(Some("a"), &record).await.unwrap_err();
        assert!(error.message.contains("NOPERM"), "{error}");
        if is_guarded {
            assert_eq!(get_stored_token(&harness).await, "a");
        }
        harness.get_redis().await.run_command("ACL SETUSER app +sadd").await;
        assert_eq!(sink.commit_checkpoint(Some("a"), &record).await.unwrap(), COMMITTED);
        assert_eq!(harness.list_keys("?").await, ["a", "b"]);
    }
}

#[tokio::test]
async fn batches_are_not_queued_without_discard_permission() {
    let harness = TestHarness::new().await;
    harness.get_redis().await.run_command("ACL SETUSER app on >secret ~* +@all -discard").await;
    let mut sink = create_sink(&harness.get_redis().await.url().replace("//", "//app:secret@"));
    let batch_b = build_batch("b");
    assert_eq!(commit_batch(&mut *sink, None, &build_batch("a"), Some(&batch_b)).await, COMMITTED);
    assert_eq!(sink.load_checkpoint().await.unwrap().unwrap().cas_token, "a");
    assert_eq!(commit_batch(&mut *sink, Some("a"), &batch_b, None).await, COMMITTED);
    assert_eq!(harness.list_keys("?").await, ["a", "b"]);
}

#[tokio::test]
async fn only_commands_of_other_clients_are_counted() {
    let harness = TestHarness::new().await;
    let url = harness.get_redis().await.url();
    let [batch_b, batch_c] = ["b", "c"].map(build_batch);
    let mut sink = create_sink(&url);
    let mut other_client = redis::Client::open(url).unwrap().get_connection().unwrap();
    assert_eq!(commit_batch(&mut *sink, None, &build_batch("a"), Some(&batch_b)).await, COMMITTED);
    let initial_count = sink.count_other_client_commands().await.unwrap().unwrap();
    assert_eq!(commit_batch(&mut *sink, Some("a"), &batch_b, Some(&batch_c)).await, COMMITTED);
    assert_eq!(commit_batch(&mut *sink, Some("b"), &batch_c, Some(&build_batch("d"))).await, COMMITTED);
    sink.list_requests().await.unwrap();
    assert_eq!(sink.count_other_client_commands().await.unwrap(), Some(initial_count));

    for _ in 0..7 {
        redis::cmd("PING").exec(&mut other_client).unwrap();
    }
    assert_eq!(sink.count_other_client_commands().await.unwrap(), Some(initial_count + 7));
}
