//! Tests that a rejected entry is recorded as a dead letter while replication of the other entries continues.

use bson::doc;

use crate::harness::{TestHarness, USERS_MONGO_MAPPING, wait_until};

/// Maps `users` to a collection whose validator rejects documents with `plan = "banned"`.
async fn set_up_validated_collection() -> TestHarness {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("users", &format!("exclude = ['name']\n{USERS_MONGO_MAPPING}")).await;
    harness
        .get_mongo_database()
        .await
        .create_collection("users")
        .validator(doc! { "plan": { "$ne": "banned" } })
        .await
        .unwrap();
    harness
}

async fn drop_validator(harness: &TestHarness) {
    harness.get_mongo_database().await.run_command(doc! { "collMod": "users", "validator": {} }).await.unwrap();
}

#[tokio::test]
async fn rejected_write_is_logged_and_resolved_by_later_valid_write() {
    let harness = set_up_validated_collection().await;
    harness.run_until_caught_up().await;
    harness.execute_sql("UPDATE users SET name = 'top secret', plan = IF(id = 3, 'banned', 'pro')").await;
    harness
        .run_cli(&["--until-caught-up"])
        .await
        .assert_exit_code(1)
        .assert_output_excludes("top secret")
        .assert_output_excludes("banned");
    assert_eq!(harness.find_differences().await.len(), 1);

    let dead_letters = harness.list_dead_letters().await;
    let [dead_letter] = dead_letters.as_slice() else { panic!("{dead_letters:?}") };
    assert_eq!((&dead_letter["mapping"], &dead_letter["target"]), (&"users".into(), &"mongo".into()));
    for (field, expected_fragment) in
        [("entry", "3"), ("source_key", "3"), ("table", "users"), ("error", "valid"), ("time", "T")]
    {
        assert!(dead_letter[field].to_string().contains(expected_fragment), "{field}: {dead_letter}");
    }
    assert_eq!(harness.get_target_status("mongo").await["dead_letters"], 1);
    let log = std::fs::read_to_string(harness.resolve_path(".replicate/dead-letters.jsonl")).unwrap();
    assert!(log.contains("users") && !log.contains("top secret"), "{log}");

    harness.execute_sql("UPDATE users SET plan = 'allowed' WHERE id = 3").await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!(harness.list_dead_letters().await.len(), 0);
}

#[tokio::test]
async fn replay_writes_the_current_row_with_or_without_the_service() {
    let harness = set_up_validated_collection().await;
    harness.execute_sql("UPDATE users SET plan = 'banned' WHERE id <= 2").await;
    harness.run_cli(&["warm"]).await.assert_exit_code(1);
    harness.run_cli(&["dead-letters", "replay"]).await.assert_exit_code(1);
    let dead_letters = harness.list_dead_letters().await;
    assert_eq!(dead_letters.len(), 2, "{dead_letters:?}");

    drop_validator(&harness).await;
    harness.execute_sql("SET sql_log_bin = 0; UPDATE users SET visits = 9 WHERE id <= 2").await;
    harness.run_cli(&["dead-letters", "replay", dead_letters[0]["id"].to_string().trim_matches('"')]).await;
    assert_eq!((harness.list_dead_letters().await.len(), harness.find_differences().await.len()), (1, 1));

    let _service = harness.start_service().await;
    harness.run_cli(&["dead-letters", "replay", "--mapping", "users"]).await.assert_success();
    harness.assert_targets_match_source().await;
    assert_eq!(harness.list_dead_letters().await.len(), 0);
}

#[tokio::test]
async fn dead_letters_survive_crash_and_are_removed_by_drop_or_row_delete() {
    let harness = set_up_validated_collection().await;
    let mut service = harness.start_service().await;
    harness.execute_sql("UPDATE users SET plan = 'banned' WHERE id <= 4; UPDATE users SET visits = 1").await;
    harness.wait_until_caught_up().await;
    service.kill();
    let _service = harness.start_service().await;
    harness.execute_sql("DELETE FROM users WHERE id = 1").await;
    harness.wait_until_caught_up().await;
    let dead_letters = harness.list_dead_letters().await;
    assert_eq!(dead_letters.len(), 3, "{dead_letters:?}");

    harness.run_cli(&["dead-letters", "drop"]).await.assert_exit_code(2).assert_output_contains("--all");
    harness.run_cli(&["dead-letters", "drop", "12345678"]).await.assert_exit_code(2).assert_output_contains("12345678");
    harness
        .run_cli(&["dead-letters", "drop", dead_letters[0]["id"].to_string().trim_matches('"')])
        .await
        .assert_success();
    assert_eq!(harness.list_dead_letters().await, dead_letters[1..]);
    harness.run_cli(&["dead-letters", "drop", "--all"]).await.assert_success();
    assert_eq!(harness.list_dead_letters().await.len(), 0);
}

#[tokio::test]
async fn oversized_mongodb_document_is_dead_lettered_until_row_shrinks() {
    let harness = TestHarness::with_dedicated_mysql().await;
    harness.execute_sql("CREATE TABLE files (id INT PRIMARY KEY, body LONGBLOB)").await;
    harness
        .write_mapping("files", "table = 'files'\n[[redis]]\nkey = 'file:{id}'\n[[mongo]]\ncollection = 'files'")
        .await;
    let _service = harness.start_service().await;
    harness.execute_sql("INSERT INTO files VALUES (1, 'small'), (2, REPEAT('x', 18000000)), (3, 'small')").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.find_differences().await, ["missing files/2"]);
    assert_eq!(harness.list_dead_letters().await.len(), 1);

    harness.execute_sql("UPDATE files SET body = 'shrunk' WHERE id = 2").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_dead_letters().await.len(), 0);
}

#[tokio::test]
async fn value_rejected_by_redis_deletes_stale_entry() {
    let harness = TestHarness::new().await;
    harness.start_redis_with_args(&["--proto-max-bulk-len", "1mb"]).await;
    harness
        .execute_sql(
            "CREATE TABLE files (id INT PRIMARY KEY, body LONGTEXT); INSERT INTO files VALUES (1, 'a'), (2, 'b')",
        )
        .await;
    harness.write_mapping("files", "table = 'files'\n[[redis]]\nkey = 'file:{id}'").await;
    let _service = harness.start_service().await;
    harness.execute_sql("UPDATE files SET body = REPEAT('x', IF(id = 1, 2000000, 5))").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.find_differences().await, ["missing file:1"]);
    assert_eq!(harness.list_dead_letters().await.len(), 1);
}

#[tokio::test]
async fn key_type_conflict_affects_only_its_entry() {
    let harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    harness
        .write_mapping("plans", "table = 'users'\n[[redis]]\nkey = 'plan:{plan}'\ntype = 'set'\nmember = '{id}'")
        .await;
    let _service = harness.start_service().await;
    harness.query_redis::<()>(&["DEL", "user:3", "json:3"]).await;
    for key in ["user:3", "json:3", "plan:odd"] {
        harness.query_redis::<()>(&["RPUSH", key, "a list"]).await;
    }
    harness.execute_sql("UPDATE users SET plan = IF(id = 3, 'odd', 'pro')").await;
    harness.assert_converged().await;
    assert_eq!(harness.query_redis::<u32>(&["SCARD", "plan:pro"]).await, 4);
    let was_replaced = harness.query_redis::<String>(&["TYPE", "plan:odd"]).await == "set";
    assert_eq!(harness.list_dead_letters().await.len(), usize::from(!was_replaced));
}

#[tokio::test]
async fn dead_letter_is_recorded_when_error_reply_is_dropped() {
    let harness = set_up_validated_collection().await;
    let _service = harness.start_service().await;
    let dropped_reply = harness.mongo_proxy.drop_reply_to("banned");
    harness.execute_sql("UPDATE users SET plan = 'banned' WHERE id = 1").await;
    dropped_reply.wait_until_triggered().await;
    wait_until("the dead letter is listed", async || harness.list_dead_letters().await.len() == 1).await;
}

#[tokio::test]
async fn replay_fails_while_another_state_dir_has_dead_letters() {
    let harness = TestHarness::new().await;
    harness.set_up_users(1).await;
    harness
        .get_mongo_database()
        .await
        .run_command(doc! { "create": "users", "validator": { "name": "another" } })
        .await
        .unwrap();
    harness.run_cli(&["--until-caught-up", "--state-dir", "other"]).await.assert_exit_code(1);
    harness.run_cli(&["dead-letters", "replay"]).await.assert_exit_code(1).assert_output_contains("--state-dir");
}

#[tokio::test]
async fn takeover_during_warm_recovers_earlier_dead_letters() {
    let harness = set_up_validated_collection().await;
    harness
        .execute_sql(&format!(
            "INSERT INTO users (id, name) SELECT n, 'n' FROM {}",
            TestHarness::build_sequence_sql(6, 2_000)
        ))
        .await;
    harness.execute_sql("UPDATE users SET plan = 'banned' WHERE id = 1").await;
    let throttled_service = harness.spawn_cli(&["--state-dir", "other", "--max-rows-per-second", "20"]);
    throttled_service.wait_for_log("dead letter for").await;
    throttled_service.stop().await.assert_success();
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1);
    assert_eq!(harness.list_dead_letters().await.len(), 1);
}

#[tokio::test]
async fn subset_of_large_dead_letter_log_is_resolved_and_recorded_again() {
    let harness = set_up_validated_collection().await;
    let sequence_sql = TestHarness::build_sequence_sql(6, 1_500);
    harness
        .execute_sql(&format!("INSERT INTO users (id, name, plan) SELECT n, 'n', 'banned' FROM {sequence_sql}"))
        .await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1);
    for (plan, expected_count) in [("pro", 1_495), ("banned", 1_500)] {
        harness.execute_sql(&format!("UPDATE users SET plan = '{plan}' WHERE id BETWEEN 6 AND 10")).await;
        harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1);
        assert_eq!(harness.list_dead_letters().await.len(), expected_count);
    }
    drop_validator(&harness).await;
    harness.run_cli(&["dead-letters", "replay"]).await.assert_success();
    assert_eq!(std::fs::read_to_string(harness.resolve_path(".replicate/dead-letters.jsonl")).unwrap(), "");
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn warm_retains_dead_letter_of_still_rejected_delete() {
    let harness = TestHarness::new().await;
    harness.create_users_table(3).await;
    harness.write_mapping("users", "table = 'users'\n[[mongo]]\ncollection = 'users'\nwrite = 'merge'").await;
    harness
        .get_mongo_database()
        .await
        .create_collection("users")
        .validator(doc! { "name": { "$exists": true } })
        .await
        .unwrap();
    harness.run_until_caught_up().await;
    harness.get_collection("users").await.update_one(doc! { "_id": 1 }, doc! { "$set": { "seen": 5 } }).await.unwrap();
    // Document 2 is not shared, so it is deleted although the validator refuses to unset its fields.
    harness.execute_sql("DELETE FROM users WHERE id <= 2").await;
    for command in ["--until-caught-up", "warm"] {
        harness.run_cli(&[command]).await.assert_exit_code(1);
        assert_eq!(harness.list_dead_letters().await.len(), 1);
    }
    harness.get_collection("users").await.delete_one(doc! { "_id": 1 }).await.unwrap();
    harness.run_cli(&["warm"]).await.assert_success();
}
