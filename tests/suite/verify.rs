//! Tests that `verify` detects each kind of difference, reports no false positives, and repairs with `--repair`.

use bson::doc;
use serde_json::Value as Json;

use crate::harness::{
    TestHarness, USERS_MONGO_MAPPING, USERS_REDIS_MAPPING,
    fault_proxy::{Direction, Fault, TriggerCondition},
};

/// In each output, deletes user 1, changes the plan of user 2 and inserts an extra user 9999.
pub async fn corrupt_entries(harness: &TestHarness) {
    harness.query_redis::<()>(&["DEL", "user:1", "json:1"]).await;
    harness.query_redis::<()>(&["HSET", "user:2", "plan", "forged"]).await;
    harness.query_redis::<()>(&["HSET", "user:9999", "id", "9999"]).await;
    harness
        .query_redis::<()>(&[
            "MSET",
            "json:2",
            r#"{"id":2,"name":"name 2","plan":"forged","visits":0}"#,
            "json:9999",
            "{}",
        ])
        .await;
    let users = harness.get_collection("users").await;
    users.delete_one(doc! { "_id": 1 }).await.unwrap();
    users.update_one(doc! { "_id": 2 }, doc! { "$set": { "plan": "forged" } }).await.unwrap();
    users.insert_one(doc! { "_id": 9999 }).await.unwrap();
}

async fn fetch_failed_verify_reports(harness: &TestHarness) -> Vec<Json> {
    harness.run_cli(&["verify", "--json"]).await.assert_exit_code(1).parse_json()["outputs"].as_array().unwrap().clone()
}

fn get_difference_counts(output: &Json) -> [u64; 3] {
    ["missing", "different", "extra"].map(|category| output[category].as_u64().unwrap())
}

#[tokio::test]
async fn missing_different_and_extra_entries_are_counted_and_sampled() {
    let harness = TestHarness::new().await;
    harness.set_up_users(3000).await;
    harness.run_until_caught_up().await;
    harness.run_cli(&["verify"]).await.assert_success();
    corrupt_entries(&harness).await;

    let outputs = fetch_failed_verify_reports(&harness).await;
    assert_eq!(outputs.len(), 3);
    for output in outputs {
        assert_eq!(get_difference_counts(&output), [1, 1, 1], "{output}");
        assert!(output["checked"].as_u64().unwrap() >= 3000, "{output}");
        let sample =
            output["samples"].as_array().unwrap().iter().find(|sample| sample["problem"] == "different").unwrap();
        let fields = sample["fields"].to_string();
        assert!(fields.contains("plan") && !fields.contains("visits"), "{sample}");
    }
    harness
        .run_cli(&["verify"])
        .await
        .assert_exit_code(1)
        .assert_output_contains("user:2")
        .assert_output_contains("plan");
    assert_eq!(harness.find_differences().await.len(), 9, "`verify` modified a target without `--repair`");
}

#[tokio::test]
async fn repair_works_with_and_without_running_service() {
    let harness = TestHarness::new().await;
    harness.set_up_users(20).await;
    harness.run_until_caught_up().await;
    let assert_repairs = async || {
        corrupt_entries(&harness).await;
        harness.run_cli(&["verify", "--repair"]).await.assert_success();
        harness.assert_targets_match_source().await;
        harness.run_cli(&["verify"]).await.assert_success();
    };
    assert_repairs().await;
    let _service = harness.start_service().await;
    assert_repairs().await;
}

#[tokio::test]
async fn field_and_type_differences_are_detected_and_repaired() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("hashes", USERS_REDIS_MAPPING).await;
    harness.write_mapping("documents", USERS_MONGO_MAPPING).await;
    harness.run_until_caught_up().await;
    harness.query_redis::<()>(&["HSET", "user:1", "surplus", "1"]).await;
    harness.query_redis::<()>(&["HDEL", "user:2", "plan"]).await;
    harness.query_redis::<()>(&["HSET", "user:3", "plan", "FREE"]).await;
    harness.query_redis::<()>(&["SET", "user:4", "not a hash"]).await;
    harness.run_cli(&["verify", "documents"]).await.assert_success();

    let users = harness.get_collection("users").await;
    let changes =
        [doc! { "$set": { "surplus": 1 } }, doc! { "$unset": { "plan": 1 } }, doc! { "$set": { "visits": "0" } }];
    for (id, change) in (1..).zip(changes) {
        users.update_one(doc! { "_id": id }, change).await.unwrap();
    }
    users.insert_many([doc! { "_id": "4" }, doc! { "made": "by hand" }]).await.unwrap();
    for output in fetch_failed_verify_reports(&harness).await {
        assert_eq!(
            get_difference_counts(&output),
            if output["target"] == "redis" { [0, 4, 0] } else { [0, 3, 2] },
            "{output}"
        );
    }
    harness.run_cli(&["verify", "--repair"]).await.assert_success();
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn writes_that_bypass_binlog_are_detected_and_repaired() {
    let harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    let _service = harness.start_service().await;
    harness
        .execute_sql(
            "SET sql_log_bin = 0; UPDATE users SET id = 9 WHERE id = 1; UPDATE users SET plan = NULL WHERE id = 2",
        )
        .await;
    for output in fetch_failed_verify_reports(&harness).await {
        assert_eq!(get_difference_counts(&output), [1, 1, 1], "{output}");
    }
    harness.run_cli(&["verify", "--repair"]).await.assert_success();
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn in_flight_changes_cause_no_false_positives_or_negatives() {
    let harness = TestHarness::new().await;
    harness.set_up_users(400).await;
    let _service = harness.start_service().await;
    let writer = harness.spawn_users_workload(7, 200);
    harness.redis_proxy.set_request_delay(std::time::Duration::from_millis(5));
    for _ in 0..3 {
        writer.wait_for_commits(20).await;
        harness.run_cli(&["verify"]).await.assert_success();
    }
    harness.query_redis::<()>(&["DEL", "user:400"]).await;
    assert_eq!(fetch_failed_verify_reports(&harness).await.iter().flat_map(get_difference_counts).sum::<u64>(), 1);
    harness.run_cli(&["verify", "--repair"]).await.assert_success();
    writer.stop().await;
    harness.assert_converged().await;
}

#[tokio::test]
async fn comparison_outlasts_an_outage_of_the_target() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("hashes", USERS_REDIS_MAPPING).await;
    harness.run_until_caught_up().await;
    let proxy = &harness.redis_proxy;
    let key_scan = proxy.hold_request("SCAN");
    let verify = harness.spawn_cli(&["verify"]);
    key_scan.wait_until_triggered().await;
    proxy.set_upstream(None);
    verify.wait_for_log("restarting verification").await;

    // The first connection after the outage fails too, as it does while a replica is being promoted.
    let reconnect = proxy.inject_fault(Direction::Requests, TriggerCondition::AfterBytes(1), Fault::Disconnect);
    proxy.set_upstream(Some(harness.get_redis().await.port()));
    reconnect.wait_until_triggered().await;
    verify.wait_for_output().await.assert_success();
}

#[tokio::test]
async fn key_collisions_under_assume_unique_are_reported() {
    let harness = TestHarness::new().await;
    harness.create_users_table(2).await;
    harness.write_mapping("plans", "table = 'users'\n[[redis]]\nkey = 'plan:{plan}'\nassume_unique = true").await;
    harness.run_until_caught_up().await;
    harness.run_cli(&["verify"]).await.assert_exit_code(1).assert_output_contains("plan:free");
}
