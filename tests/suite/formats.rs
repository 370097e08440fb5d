//! Tests that data stored by an earlier version stays readable, and that data in a newer format is not modified.
//!
//! `formats/1/` contains what a service wrote for `shop.users` and `shop.logs`, except that `tables` is decompressed
//! and the server addresses are replaced. `resolved/` is derived from its dead letter. Never regenerate these samples:
//! add a new directory for each new format version.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use flate2::{Compression, read::GzEncoder};
use replicate::internal::{
    model::{Action, Datum, EntryFormat, NumberStyle, Request, TableName, Task},
    sink::{CheckpointRecord, redis::RedisFormat},
    state::{RequestEnvelope, StoredCheckpoint, dead_letter::DeadLetterLog},
};
use serde_json::json;

use crate::harness::{TestHarness, USERS_REDIS_MAPPING, wait_until};

const CHECKPOINT_KEY: &str = "replicate:default:redis";
const REQUESTS_KEY: &str = "replicate:default:redis:requests";
const DEAD_LETTERS_FILE: &str = "dead-letters.jsonl";
const LOCAL_STATE_FILE: &str = "default+redis.json";

type CheckpointParts = BTreeMap<String, Vec<u8>>;

fn get_samples_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/formats/1")
}

fn read_sample(name: &str, version: u32) -> String {
    let text = fs::read_to_string(get_samples_directory().join(name)).unwrap();
    let replace_version = |text: String, whitespace| {
        text.replace(&format!(r#""version":{whitespace}1"#), &format!(r#""version":{version}"#))
    };
    ["", " "].into_iter().fold(text, replace_version)
}

fn read_checkpoint_sample(version: u32) -> CheckpointParts {
    let read_part = |name: &str| read_sample(&format!("checkpoint/{name}"), version).trim_end().as_bytes().to_vec();
    let mut tables = Vec::new();
    GzEncoder::new(&*read_part("tables.json"), Compression::fast()).read_to_end(&mut tables).unwrap();
    let uncompressed_parts =
        ["lease", "progress", "counts", "outputs"].map(|name| (name.into(), read_part(&format!("{name}.json"))));
    uncompressed_parts.into_iter().chain([("tables".into(), tables), ("turn".into(), read_part("turn.txt"))]).collect()
}

async fn set_up_harness() -> TestHarness {
    let harness = TestHarness::new().await;
    harness.create_users_table(3).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    fs::create_dir(harness.resolve_path(".replicate")).unwrap();
    harness
}

async fn store_checkpoint(harness: &TestHarness, version: u32) {
    let mut redis = harness.get_redis().await.connect().await.unwrap();
    redis::cmd("HSET").arg(CHECKPOINT_KEY).arg(read_checkpoint_sample(version)).exec_async(&mut redis).await.unwrap();
}

/// Writes the sample `name` to the state directory with its format set to `version`, and returns the file's content.
fn store_file(harness: &TestHarness, name: &str, version: u32) -> String {
    let text = read_sample(name, version).replace("redis://cache:6379/0", &harness.redis_url());
    harness.write_file(&format!(".replicate/{name}"), &text);
    text
}

#[test]
fn stored_checkpoint_decodes_with_every_pending_job_kind() {
    let mut parts = read_checkpoint_sample(1);
    let cas_token = String::from_utf8(parts.remove("turn").unwrap()).unwrap();
    let StoredCheckpoint { lease, checkpoint, .. } =
        StoredCheckpoint::decode(CheckpointRecord { cas_token, parts }).unwrap();
    assert_eq!(lease.dead_letter_counts, [("user:{id}".into(), 1)].into());
    assert_eq!(checkpoint.progress.position.to_string(), "binlog.000001:2973");
    assert_eq!(checkpoint.counters["user:{id}"].rows_warmed, 5);
    assert_eq!(checkpoint.outputs["log:{id}"].destination.format, EntryFormat::new(RedisFormat::Hash));
    let users_table = checkpoint.tables.0[&TableName::new("shop", "users")].table.as_ref().unwrap();
    assert_eq!((users_table.columns.len(), users_table.columns[0].style), (5, Some(NumberStyle::Zerofill)));
    assert_eq!(users_table.cascades[0].parent, TableName::new("shop", "teams"));

    let pending_jobs = checkpoint.progress.pending_jobs.values().flatten().map(|job| match &job.task {
        Task::Sweep => "sweep".to_owned(),
        Task::SweepOrphans => "sweep orphans".to_owned(),
        Task::Load { .. } => format!("load, whole: {}", job.task.is_full_load()),
        Task::Rows { selector, values, .. } => format!("rows {:?} {}", selector.columns, json!(values)),
        Task::Check { entries, values, .. } => format!("check {} {:.12}", json!(values), entries[0]),
        Task::Cascade { events: cascade_events } => format!("cascade {}", cascade_events.as_ref().unwrap()[0].bucket),
        Task::DelayedDelete { keys } => format!("again {}", keys.join(" ")),
    });
    let expected = [
        &format!("again {} {}", hex::encode("page:3"), hex::encode("page:2")),
        "sweep",
        "load, whole: true",
        "cascade 2343778756980564547",
        &format!("check [[2]] {}", hex::encode("replic")),
        r#"rows ["team"] [[2]]"#,
        &format!("check [[2]] {}", hex::encode("user:2")),
    ];
    assert_eq!(pending_jobs.collect::<Vec<_>>(), expected);
}

#[test]
fn stored_dead_letter_and_request_decode() {
    let dead_letters = DeadLetterLog::new(&get_samples_directory()).select(|_| true).unwrap();
    let [dead_letter] = &dead_letters[..] else { panic!("{dead_letters:?}") };
    assert_eq!(
        (dead_letter.entry.as_deref(), &*dead_letter.error),
        (Some("user:3"), "a BIGINT result is out of range")
    );
    assert_eq!(dead_letter.row, Some((TableName::new("shop", "users"), [Datum::Int(3)].into())));
    let unresolved = DeadLetterLog::new(&get_samples_directory().join("resolved")).select(|_| true).unwrap();
    assert_eq!(unresolved.iter().map(|dead_letter| &dead_letter.id).collect::<Vec<_>>(), ["286391c7d68a5e0b"]);

    let RequestEnvelope { requests, .. } = serde_json::from_str(&read_sample("request.json", 1)).unwrap();
    let action = Action::Warm { condition: Some("id > 1".into()) };
    assert_eq!(requests, [Request { output: "user:{id}".into(), action }]);
}

#[tokio::test]
async fn commands_report_stored_checkpoint_and_dead_letter() {
    let harness = set_up_harness().await;
    store_checkpoint(&harness, 1).await;
    store_file(&harness, DEAD_LETTERS_FILE, 1);
    let status = harness.get_target_status("redis").await;
    assert!(status["position"] == "binlog.000001:2973" && status["dead_letters"] == 1, "{status}");
    assert_eq!(harness.get_output_status("logs", "state").await, ["warming"]);
    assert_eq!(harness.list_dead_letters().await[0]["source_key"], json!({"id": 3}));
}

#[tokio::test]
async fn stored_local_state_retains_source_identity_and_ownership() {
    let harness = set_up_harness().await;
    store_file(&harness, LOCAL_STATE_FILE, 1);
    harness.query_redis::<()>(&["HSET", "user:99", "id", "99"]).await;
    harness
        .run_cli(&["--until-caught-up"])
        .await
        .assert_exit_code(3)
        .assert_output_contains("loaded from the database `shop`");
    harness.run_cli(&["warm", "--accept-source"]).await.assert_success();
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn stored_request_is_executed_and_newer_format_is_skipped() {
    let harness = set_up_harness().await;
    let service = harness.start_service().await;
    harness.execute_sql("SET sql_log_bin = 0; UPDATE users SET plan = 'pro'").await;
    harness.query_redis::<()>(&["HSET", REQUESTS_KEY, "newer", &read_sample("request.json", 2)]).await;
    service.wait_for_log("format 2").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.find_differences().await.len(), 3);

    harness.query_redis::<()>(&["HSET", REQUESTS_KEY, "ours", &read_sample("request.json", 1)]).await;
    wait_until("users 2 and 3 are loaded", async || harness.find_differences().await.len() == 1).await;
    wait_until("one request remains", async || {
        harness.query_redis::<Vec<String>>(&["HKEYS", REQUESTS_KEY]).await == ["newer"]
    })
    .await;
}

#[tokio::test]
async fn newer_format_is_rejected_without_writes() {
    let harness = set_up_harness().await;
    let assert_rejected = async || {
        for command in ["--until-caught-up", "warm"] {
            harness.run_cli(&[command]).await.assert_exit_code(3).assert_output_contains("format 2");
        }
    };
    store_checkpoint(&harness, 2).await;
    assert_rejected().await;
    assert_eq!(harness.query_redis::<CheckpointParts>(&["HGETALL", CHECKPOINT_KEY]).await, read_checkpoint_sample(2));
    assert_eq!(harness.query_redis::<Vec<String>>(&["KEYS", "*"]).await, [CHECKPOINT_KEY]);
    harness.query_redis::<()>(&["DEL", CHECKPOINT_KEY]).await;

    for name in [LOCAL_STATE_FILE, DEAD_LETTERS_FILE] {
        let text = store_file(&harness, name, 2);
        let path = harness.resolve_path(".replicate").join(name);
        assert_rejected().await;
        assert_eq!(harness.query_redis::<Vec<String>>(&["KEYS", "*"]).await, [""; 0], "{name}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
        fs::remove_file(path).unwrap();
    }
}
