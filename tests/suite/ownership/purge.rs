//! Tests what `purge` removes after a target's prefix has changed, and the counts that it reports.

use crate::harness::{TestHarness, USERS_REDIS_MAPPING};

#[tokio::test]
async fn purge_removes_keys_under_previous_prefixes() {
    let harness = TestHarness::new().await;
    harness.create_users_table(2).await;
    harness.execute_sql("CREATE TABLE tags (name VARCHAR(9) PRIMARY KEY); INSERT INTO tags VALUES ('red')").await;
    let set_output = "[[redis]]\nkey = 'ids'\ntype = 'set'\nmember = '{id}'";
    harness.write_mapping("users", &format!("{USERS_REDIS_MAPPING}{set_output}")).await;
    harness.write_mapping("tags", "table = 'tags'\n[[redis]]\nkey = 'tag:{name}'").await;
    harness.write_file("replicate.toml", "[targets.redis]\nprefix = '${STAGE:-old}:'");
    let mut old_service = harness.start_service().await;
    harness.query_redis::<()>(&["SET", "old:session", "the application's"]).await;
    harness.set_env("STAGE", "other");
    harness.run_cli(&["--until-caught-up", "--state-dir", "other"]).await.assert_success();

    // The old template `tag:{name}` matches every key under the newest prefix.
    harness.set_env("STAGE", "old:tag:v2");
    harness.run_cli(&["purge", "--yes"]).await.assert_success().assert_output_contains("is in use");
    assert_eq!(harness.list_keys("old:user:*").await.len(), 2);
    old_service.kill();
    let _service = harness.start_service().await;
    let expected_line = "2 entries of `user:{id}` in redis, under its previous prefix `old:`";
    harness.run_cli(&["purge"]).await.assert_success().assert_output_contains(&format!("would remove {expected_line}"));
    harness.run_cli(&["purge", "--yes"]).await.assert_success().assert_output_contains(expected_line);

    let mut expected_keys = vec!["old:session".to_owned()];
    for prefix in ["old:tag:v2:", "other:"] {
        let keys = ["ids", "replicate:default:redis", "replicate:owners", "tag:red", "user:1", "user:2"];
        expected_keys.extend(keys.map(|key| format!("{prefix}{key}")));
    }
    assert_eq!(harness.list_keys("*").await, expected_keys);
    harness.run_cli(&["purge"]).await.assert_success().assert_output_contains("nothing to purge");
}

#[tokio::test]
async fn purge_reports_only_the_entries_that_it_removed() {
    let harness = TestHarness::new().await;
    harness.create_users_table(3).await;
    let old_mapping = "table = 'users'\n[[mongo]]\ncollection = 'users'\nwrite = 'merge'";
    harness.write_mapping("users", old_mapping).await;
    harness.run_until_caught_up().await;
    // The application's field keeps document 2 from being deleted, and the validator keeps `name` from being unset.
    let users = harness.get_collection("users").await;
    users.update_one(bson::doc! { "_id": 2 }, bson::doc! { "$set": { "seen": 1 } }).await.unwrap();
    let validator = bson::doc! { "$or": [{ "_id": { "$ne": 2 } }, { "name": { "$exists": true } }] };
    let command = bson::doc! { "collMod": "users", "validator": validator };
    harness.get_mongo_database().await.run_command(command).await.unwrap();

    harness.write_mapping("users", "table = 'users'\n[[mongo]]\ncollection = 'people'").await;
    let report = harness.run_cli(&["purge", "--yes", "--json"]).await.assert_success().parse_json();
    assert_eq!([&report["outputs"][0]["entries"], &report["outputs"][0]["remaining"]], [2, 1], "{report}");
    assert_eq!(harness.find_documents("users").await.len(), 1);
}
