//! Tests that deployments created by an earlier release resume on this version without reloading their targets.
//!
//! `upgrade/<release>/<sample>/` holds one deployment: its `schema.sql`, `replicate.toml` and `mappings/`, and in
//! `stored/` everything that the release wrote. A failure here means that a change reloads existing deployments, for
//! example because a serialized name is part of an output's hash. Never regenerate `stored/` to make a test pass.

mod dump;
mod links;
mod position;
mod sample;

use std::collections::{BTreeMap, BTreeSet};

use bson::doc;

use self::{dump::TargetDump, sample::Sample};
use crate::harness::{TestHarness, binary::Service, parse_env_var, servers::brokers::Broker, wait_until};

const RELEASE: &str = "f1dc9b3";

/// Serializes the tests of the `features` sample, whose MongoDB database and queue have fixed names.
static FEATURES_SAMPLE_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Changes and deletes rows in `shop.sql`, so that a warm or a sweep would change the stored entries.
const SHOP_DRIFT_SQL: &str = "
    DELETE FROM order_items WHERE order_id = 3; DELETE FROM orders WHERE id = 3;
    DELETE FROM customers WHERE id = 5; UPDATE customers SET points = 99;
    DELETE FROM products WHERE id = 5; UPDATE products SET stock = 1";

#[tokio::test]
async fn example_mappings_resume_without_reload() {
    let sample = Sample::set_up(RELEASE, "examples").await;
    let harness = &sample.harness;
    harness.execute_sql(SHOP_DRIFT_SQL).await;
    let _service = resume_without_reload(&sample).await;

    assert_customer_change_arrives(harness).await;
}

#[tokio::test]
async fn every_mapping_feature_resumes_without_reload() {
    let _lock = FEATURES_SAMPLE_LOCK.lock().await;
    let sample = Sample::set_up(RELEASE, "features").await;
    let harness = &sample.harness;
    harness
        .execute_sql(
            "SET foreign_key_checks = 0; DELETE FROM users WHERE id = 3; UPDATE users SET last_name = 'Drift'; UPDATE payments SET amount = 7;
             DELETE FROM column_types WHERE id = 2; DELETE FROM carts_2",
        )
        .await;
    let _service = resume_without_reload(&sample).await;
    let broker = Broker::get_shared().await;
    assert_eq!(broker.drain_queue(&harness.database).await.len(), 0);

    harness.execute_sql("UPDATE teams SET name = 'green' WHERE id = 1; DELETE FROM users WHERE id = 2").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.find_documents("joined").await[0].get_str("team_name").unwrap(), "green");
    assert_eq!(harness.query_redis::<u32>(&["XLEN", "stream:canal"]).await, 1);
    assert_eq!(broker.drain_queue(&harness.database).await.len(), 5, "one message for each queue output");
    // The binlog omits the cascaded delete of user 2's payment.
    assert_eq!(harness.list_keys("payment:*").await, ["payment:1:1", "payment:1:2", "payment:3:1"]);
    assert_eq!(harness.find_documents("payments").await.len(), 3);
}

#[tokio::test]
async fn trigger_source_resumes_and_migrates_under_concurrent_writes() {
    let sample = Sample::set_up(RELEASE, "triggers").await;
    let harness = &sample.harness;
    harness.execute_sql(SHOP_DRIFT_SQL).await;
    harness.execute_sql(&sample.read_file("stored/triggers.sql")).await;
    let service = resume_without_reload(&sample).await;
    assert_customer_change_arrives(harness).await;
    service.stop().await.assert_output_contains("triggers of format 1");

    // Some changes are pending in the old status table, and the others are made before, during and after the migration.
    let writer = harness.spawn_workload(1, |_| {
        "UPDATE customers SET points = points + 1, email = CONCAT(points, '@example.com') WHERE id = 2;
         INSERT INTO orders (customer_id) VALUES (2)"
            .into()
    });
    writer.wait_for_commits(20).await;
    let service = harness.spawn_cli(&[]);
    let root_url = format!("mysql://root@127.0.0.1:{}/{}", harness.mysql.port(), harness.database);
    harness.run_cli(&["triggers", "install", "--source", &root_url]).await.assert_success();
    writer.wait_for_commits(20).await;
    writer.stop().await;
    harness.wait_until_caught_up().await;

    let mut expected_keys: Vec<String> =
        harness.query_rows("SELECT CONCAT('email:', LOWER(email)) FROM customers").await;
    // This entry's row was deleted before the triggers existed, so only a reload would remove it.
    expected_keys.push("email:emil@example.com".into());
    expected_keys.sort();
    assert_eq!(harness.list_keys("email:*").await, expected_keys);
    let messages: Vec<(String, (String, String))> = harness.query_redis(&["XRANGE", "events:orders", "-", "+"]).await;
    let parse_order_id = |(_, (_, text)): &(_, (_, String))| {
        serde_json::from_str::<serde_json::Value>(text).unwrap()["after"]["id"].as_u64().expect("no message is a gap")
    };
    let published_ids: BTreeSet<_> = messages.iter().map(parse_order_id).collect();
    // The stream keeps its last 1,000 messages, some of which may be duplicates.
    let newest_ids: Vec<u64> =
        harness.query_rows("SELECT id FROM orders WHERE id > 3 ORDER BY id DESC LIMIT 500").await;
    assert!(newest_ids.len() >= 40 && newest_ids.iter().all(|id| published_ids.contains(id)), "{published_ids:?}");

    harness.run_cli(&["check"]).await.assert_success().assert_output_excludes("format 1");
    harness.run_cli(&["triggers", "install"]).await.assert_success().assert_output_contains("nothing to do");
    assert_eq!(harness.query_rows::<u64>("SELECT COUNT(*) FROM _replicate_changes").await, [0]);
    service.stop().await.assert_output_excludes("refreshing");
}

#[tokio::test]
async fn queue_source_resumes_with_declared_table() {
    let sample = Sample::set_up(RELEASE, "consumer").await;
    let harness = &sample.harness;
    let _service = resume_without_reload(&sample).await;

    Broker::get_shared().await.publish(&harness.database, &[r#"{"id":3,"name":"Cy","balance":1.25}"#]).await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.list_keys("user:*").await, ["user:1", "user:2", "user:3"]);
    assert_eq!(harness.find_documents("users").await.len(), 3);
}

/// To add a release, copy the samples without `stored/` to a new directory, and run this with that release's binary:
/// `REPLICATE_RECORD_RELEASE=<directory name> REPLICATE_RECORD_BINARY=<path> cargo test -- --ignored record_samples`.
#[tokio::test]
#[ignore = "writes new samples"]
async fn record_samples() {
    let release: String = parse_env_var("REPLICATE_RECORD_RELEASE").expect("REPLICATE_RECORD_RELEASE is set");
    let binary: String = parse_env_var("REPLICATE_RECORD_BINARY").expect("REPLICATE_RECORD_BINARY is set");
    for name in sample::list_unrecorded_samples(&release) {
        Sample::set_up(&release, &name).await.record(&binary).await;
    }
}

/// Restores `sample` and starts the service. Asserts that no warm is planned or run, that no entry changes,
/// and that the cascade links are deleted.
async fn resume_without_reload(sample: &Sample) -> Service {
    let harness = &sample.harness;
    sample.restore().await;
    let mut stored_entries = TargetDump::read_targets(harness).await.without_checkpoints();
    stored_entries.remove_links();
    let mut stored_records = sample.read_output_records();
    stored_records.retain(|id, _| !id.contains("replicate:links "));
    let stored_counters = get_output_counters(harness).await;

    let report = harness.run_cli(&["check", "--json"]).await.assert_success().parse_json();
    let outputs = report["outputs"].as_array().unwrap();
    let planned_warms: Vec<_> = outputs.iter().filter(|output| !output["would_warm"].is_null()).collect();
    assert!(!outputs.is_empty() && planned_warms.is_empty(), "{planned_warms:#?}");

    let service = harness.start_service().await;
    assert_maps_equal(&sample.read_output_records(), &stored_records);
    assert_maps_equal(&get_output_counters(harness).await, &stored_counters);
    let entries = TargetDump::read_targets(harness).await.without_checkpoints();
    assert_eq!(entries.redis_commands, stored_entries.redis_commands);
    assert_eq!(entries.mongo_collections, stored_entries.mongo_collections);
    service
}

/// Returns the numbers of warms, warmed rows and writes that `status` reports for each output.
async fn get_output_counters(harness: &TestHarness) -> BTreeMap<String, [u64; 3]> {
    let status = harness.run_cli(&["status", "--json"]).await.parse_json();
    let mut counters = BTreeMap::new();
    for target in status["targets"].as_array().unwrap() {
        for output in target["outputs"].as_array().unwrap() {
            let counts = ["warms", "rows_warmed", "writes_out"].map(|name| output[name].as_u64().unwrap());
            let name = format!("{} {}", target["name"], output["output"].as_str().unwrap());
            counters.insert(name, counts);
        }
    }
    counters
}

/// Like `assert_eq`, but reports only the first key whose values differ.
#[track_caller]
fn assert_maps_equal<V: PartialEq + std::fmt::Debug>(actual: &BTreeMap<String, V>, expected: &BTreeMap<String, V>) {
    assert!(!expected.is_empty());
    for key in expected.keys().chain(actual.keys()) {
        assert_eq!(actual.get(key), expected.get(key), "{key}");
    }
}

async fn assert_customer_change_arrives(harness: &TestHarness) {
    harness.execute_sql("UPDATE customers SET name = 'Amara Eze' WHERE id = 1").await;
    let orders = harness.get_collection("orders").await;
    wait_until("both targets have the new name", async || {
        let order_count = orders.count_documents(doc! { "customer.name": "Amara Eze" }).await.unwrap();
        order_count == 1 && harness.get_hash_field("customer:1", "name").await.as_deref() == Some("Amara Eze")
    })
    .await;
}
