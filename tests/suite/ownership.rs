//! Tests entry ownership: an output deletes only its own entries, overwrites existing ones only with `adopt = true`,
//! and keeps its entries after its mapping is removed until `purge` runs.

mod deployments;
mod merge;
mod purge;

use bson::doc;

use crate::harness::{TestHarness, USERS_MONGO_MAPPING, USERS_REDIS_MAPPING};

#[tokio::test]
async fn external_keys_and_collections_are_not_modified() {
    let harness = TestHarness::new().await;
    harness.set_up_users(9).await;
    let external_keys = ["session:1", "user:", "user:007", "user:7:cart", "user:admin"];
    for key in external_keys {
        harness.query_redis::<()>(&["SET", key, "the application's"]).await;
    }
    harness.get_collection("users_archive").await.insert_one(doc! { "_id": 1 }).await.unwrap();
    harness.run_until_caught_up().await;
    harness.run_cli(&["warm"]).await.assert_success();
    harness.run_cli(&["verify"]).await.assert_success();
    harness.execute_sql("TRUNCATE users").await;
    harness.run_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, external_keys);
    assert_eq!(harness.find_documents("users_archive").await.len(), 1);
    let mut collections = harness.get_mongo_database().await.list_collection_names().await.unwrap();
    collections.retain(|name| !name.starts_with("_replicate") && !name.starts_with("users"));
    assert_eq!(collections, [""; 0]);
}

/// Asserts that the new output in `mapping` leaves existing entries unchanged until `adopt = true` is set.
async fn assert_adoption_is_required(harness: &TestHarness, mapping: &str) {
    harness.create_users_table(3).await;
    harness.write_mapping("users", mapping).await;
    let differences_before = harness.find_differences().await;
    for command in ["--until-caught-up", "warm", "--until-caught-up"] {
        let outcome = harness.run_cli(&[command]).await.assert_output_contains("adopt");
        assert!(matches!(outcome.exit_code, Some(1 | 2)), "{outcome}");
        harness.execute_sql("UPDATE users SET visits = visits + 1").await;
    }
    harness.run_cli(&["verify", "--repair"]).await.assert_output_contains("adopt");
    assert_eq!(harness.find_differences().await, differences_before);

    let report = &harness.run_cli(&["verify", "--json"]).await.assert_exit_code(1).parse_json()["outputs"][0];
    assert_eq!((&report["missing"], &report["extra"]), (&3.into(), &1.into()), "{report}");

    harness.write_mapping("users", &format!("{mapping}adopt = true")).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;

    harness.write_mapping("users", mapping).await;
    harness.run_until_caught_up().await;
    assert_eq!(harness.get_warm_counts("users").await, [1]);
}

#[tokio::test]
async fn existing_keys_require_adoption() {
    let harness = TestHarness::new().await;
    harness.query_redis::<()>(&["HSET", "user:77", "name", "external"]).await;
    assert_adoption_is_required(&harness, USERS_REDIS_MAPPING).await;
}

#[tokio::test]
async fn existing_documents_require_adoption() {
    let harness = TestHarness::new().await;
    harness.get_collection("users").await.insert_one(doc! { "_id": 77 }).await.unwrap();
    assert_adoption_is_required(&harness, USERS_MONGO_MAPPING).await;
}

#[tokio::test]
async fn removed_mapping_retains_data_until_purge() {
    let harness = TestHarness::new().await;
    harness.set_up_users(3).await;
    harness.write_mapping("old", "table = 'users'\n[[redis]]\nkey = 'old:{id}'\n[[mongo]]\ncollection = 'old'").await;
    harness.run_until_caught_up().await;
    harness.query_redis::<()>(&["SET", "old:news", "the application's"]).await;
    harness.remove_mapping("old");
    let _service = harness.start_service().await;

    harness
        .run_cli(&["purge"])
        .await
        .assert_success()
        .assert_output_contains("old:{id}")
        .assert_output_contains("--yes");
    assert_eq!((harness.list_keys("old:*").await.len(), harness.find_documents("old").await.len()), (4, 3));

    harness.run_cli(&["purge", "--yes"]).await.assert_success();
    assert_eq!(harness.list_keys("old:*").await, ["old:news"]);
    assert_eq!(harness.find_documents("old").await, []);
    harness.assert_converged().await;
    harness.run_cli(&["purge"]).await.assert_success().assert_output_excludes("old:{id}");
}

#[tokio::test]
async fn purge_includes_target_without_mappings() {
    let harness = TestHarness::new().await;
    harness.set_up_users(3).await;
    harness.run_until_caught_up().await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.run_cli(&["purge", "--yes"]).await.assert_success();
    assert_eq!(harness.list_keys("json:*").await, [""; 0]);
    assert_eq!(harness.find_documents("users").await, []);
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn purge_retains_current_keys_that_match_retired_template() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE tags (name VARCHAR(9) PRIMARY KEY); INSERT INTO tags VALUES ('red')").await;
    harness.write_mapping("tags", "table = 'tags'\n[[redis]]\nkey = 'tag:{name}'").await;
    harness.run_until_caught_up().await;
    harness.write_mapping("tags", "table = 'tags'\n[[redis]]\nkey = 'tag:v2:{name}'").await;
    harness.run_until_caught_up().await;
    harness.run_cli(&["purge", "--yes"]).await.assert_success();
    assert_eq!(harness.list_keys("*").await, ["tag:v2:red"]);
}

#[tokio::test]
async fn restored_mapping_applies_missed_changes() {
    let harness = TestHarness::new().await;
    harness.set_up_users(3).await;
    let removed_mapping = "table = 'users'\n[[redis]]\nkey = 'away:{id}'\n[[mongo]]\ncollection = 'away'";
    harness.write_mapping("away", removed_mapping).await;
    harness.run_until_caught_up().await;
    harness.remove_mapping("away");
    harness.execute_sql("DELETE FROM users WHERE id = 1; UPDATE users SET plan = 'pro'").await;
    harness.run_until_caught_up().await;
    harness.write_mapping("away", removed_mapping).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn new_output_requires_overlap_check_against_stopped_output() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE a (id INT PRIMARY KEY, x INT); CREATE TABLE b (code CHAR(4) PRIMARY KEY)").await;
    harness.execute_sql("INSERT INTO a VALUES (1, 1)").await;
    harness.write_mapping("a", "table = 'a'\ninclude = ['x']\n[[redis]]\nkey = 'u:{id}'").await;
    harness.run_until_caught_up().await;
    harness.write_file("mappings/b.toml", "table = 'b'\n[[redis]]\nkey = 'u:{code}'");
    harness.mysql_proxy.set_upstream(None);
    harness.run_cli(&[]).await.assert_exit_code(2).assert_output_contains("cannot connect");
    harness.mysql_proxy.set_upstream(Some(harness.mysql.port()));
    harness.execute_sql("ALTER TABLE a DROP x").await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(2).assert_output_contains("overlap");
    assert_eq!(harness.list_keys("*").await, ["u:1"]);
}

#[tokio::test]
async fn two_targets_on_one_server_do_not_delete_each_others_entries() {
    let harness = TestHarness::new().await;
    harness.create_users_table(2).await;
    harness.write_mapping("users", "table = 'users'\n[[redis]]\nkey = 'a:x:{id}'").await;
    harness.run_until_caught_up().await;
    harness.write_file("replicate.toml", &format!("[targets.twin]\nurl = '{}'\nprefix = 'a:'", harness.redis_url()));
    harness
        .write_file("mappings/twin.toml", "table = 'users'\n[[redis]]\nkey = 'x:{id}'\ntarget = 'twin'\nadopt = true");
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("overlap");

    harness.remove_mapping("users");
    harness.run_until_caught_up().await;
    harness.run_cli(&["purge", "--yes"]).await.assert_success();
    assert_eq!(harness.list_keys("a:x:*").await, ["a:x:1", "a:x:2"]);
}

#[tokio::test]
async fn stale_state_directory_does_not_restore_purged_ownership() {
    let harness = TestHarness::new().await;
    harness.set_up_users(2).await;
    let extra_mapping = "table = 'users'\n[[redis]]\nkey = 'w:{id}'";
    harness.write_file("mappings/extra.toml", extra_mapping);
    harness.run_until_caught_up().await;
    harness.remove_mapping("extra");
    harness.run_cli(&["purge", "--yes", "--state-dir", "other"]).await.assert_success();
    harness.query_redis::<()>(&["SET", "w:5", "the application's"]).await;
    harness.run_until_caught_up().await;
    harness.write_file("mappings/extra.toml", extra_mapping);
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(2).assert_output_contains("adopt");
    assert_eq!(harness.list_keys("w:*").await, ["w:5"]);
}

#[tokio::test]
async fn merge_requires_adoption_to_overwrite_external_data() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    let build_mapping = |fields, extra_options| {
        format!("table = 'users'\ninclude = [{fields}]\n[[mongo]]\ncollection = 'users'\n{extra_options}")
    };
    let users = harness.get_collection("users").await;
    users.insert_many([doc! { "_id": 1, "plan": "external" }, doc! { "_id": 7, "seen": 5 }]).await.unwrap();
    for fields in ["'name'", "'name', 'visits'"] {
        harness.write_mapping("users", &build_mapping(fields, "write = 'merge'")).await;
        harness.run_until_caught_up().await;
    }
    let documents_before = harness.find_documents("users").await;
    assert_eq!(documents_before[0], doc! { "_id": 1, "plan": "external", "name": "name 1", "visits": 0 });

    for (extra_options, expected_error) in [("write = 'merge'", "overwrite `plan`"), ("", "replace whole documents")] {
        harness.write_mapping("users", &build_mapping("'name', 'plan'", extra_options)).await;
        harness
            .run_cli(&["--until-caught-up"])
            .await
            .assert_exit_code(2)
            .assert_output_contains(expected_error)
            .assert_output_contains("adopt");
    }
    let qualified_mapping = format!("table = 'users'\n[[mongo]]\ncollection = '{}.users'", harness.database);
    harness.write_mapping("users", &qualified_mapping).await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(2).assert_output_contains("replace whole documents");
    harness.mongo_proxy.set_upstream(None);
    harness.run_cli(&["--stall-timeout", "1s"]).await.assert_exit_code(2);
    assert_eq!(harness.find_documents("users").await, documents_before);
}

#[tokio::test]
async fn purge_retains_stream_that_matches_retired_template() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE tags (name VARCHAR(9) PRIMARY KEY); INSERT INTO tags VALUES ('red')").await;
    harness.write_mapping("tags", "table = 'tags'\n[[redis]]\nkey = 'tag:{name}'").await;
    harness.run_until_caught_up().await;
    harness.write_mapping("tags", "table = 'tags'\n[[redis]]\nkey = 'tag:events'\ntype = 'stream'").await;
    harness.run_until_caught_up().await;
    harness.execute_sql("INSERT INTO tags VALUES ('blue')").await;
    harness.run_until_caught_up().await;
    harness.run_cli(&["purge", "--yes"]).await.assert_success().assert_output_contains("removed 1 entries");
    assert_eq!(harness.list_keys("*").await, ["tag:events"]);
}
