//! MongoDB fails commands, as hosted services do. The failures are injected with the `failCommand` fail point.

use std::sync::Arc;

use bson::{Bson, Document, doc};

use crate::harness::{TestHarness, USERS_MONGO_MAPPING, servers::mongo::Mongo, wait_until};

const UNCLASSIFIED_CODE: i32 = 9_999_999;
const BAD_VALUE_CODE: i32 = 2;
const ATLAS_ERROR_CODE: i32 = 8000;
const WRITE_COMMANDS: [&str; 3] = ["insert", "update", "delete"];

/// Configures the fail point, and returns the number of commands that it has failed so far.
async fn set_fail_point(harness: &TestHarness, mode: impl Into<Bson>, data: Document) -> i64 {
    let admin = harness.get_mongo_database().await.client().database("admin");
    let mode: Bson = mode.into();
    let command = doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data };
    let reply = admin.run_command(command).await.unwrap();
    reply.get_i64("count").or_else(|_| reply.get_i32("count").map(i64::from)).unwrap()
}

#[tokio::test]
async fn server_errors_are_retried_and_collection_errors_stop_one_output() {
    let harness = TestHarness::new().await;
    let server_args = ["--setParameter", "enableTestCommands=1", "--wiredTigerCacheSizeGB", "0.5"];
    let server = Arc::new(Mongo::start(&server_args).await.unwrap());
    harness.use_mongo(server.clone(), &server.url(&harness.database)).await;
    harness.create_users_table(4).await;
    harness.write_mapping("users", USERS_MONGO_MAPPING).await;
    harness.write_mapping("copies", "table = 'users'\n[[mongo]]\ncollection = 'copies'").await;
    let fail_collection = |code: i32| {
        let namespace = format!("{}.copies", harness.database);
        doc! { "failCommands": WRITE_COMMANDS.to_vec(), "errorCode": code, "namespace": namespace }
    };

    // Atlas Flex denies `$currentOp`.
    set_fail_point(&harness, "alwaysOn", doc! { "failCommands": ["aggregate"], "errorCode": ATLAS_ERROR_CODE }).await;
    let mut service = harness.start_service().await;
    harness.execute_sql("UPDATE users SET plan = 'flex'").await;
    harness.assert_converged().await;

    for code in [402, 433, 449, 16500, UNCLASSIFIED_CODE] {
        set_fail_point(&harness, doc! { "times": 3 }, fail_collection(code)).await;
        harness.execute_sql("UPDATE users SET visits = visits + 1").await;
        harness.assert_converged().await;
        assert!(service.read_log().contains(&format!("(error {code})")), "{}", service.read_log());
    }
    assert_eq!(harness.get_warm_counts("copies").await, [1]);

    set_fail_point(&harness, "alwaysOn", fail_collection(UNCLASSIFIED_CODE)).await;
    harness.execute_sql("UPDATE users SET plan = 'pro'").await;
    let reason = harness.wait_until_stopped("copies").await;
    assert!(reason.contains(&UNCLASSIFIED_CODE.to_string()), "{reason}");
    harness.execute_sql("DELETE FROM users WHERE id = 4").await;
    wait_until("the other output continues", async || harness.find_documents("users").await.len() == 3).await;
    set_fail_point(&harness, "off", doc! {}).await;
    harness.wait_until_resumed("copies").await;
    harness.assert_converged().await;

    // The outage lasts for more commands than it takes to isolate a failure that has no grace period.
    for code in [UNCLASSIFIED_CODE, BAD_VALUE_CODE] {
        let fail_server = doc! { "failCommands": WRITE_COMMANDS.to_vec(), "errorCode": code };
        let initial_count = set_fail_point(&harness, "alwaysOn", fail_server.clone()).await;
        harness.execute_sql("UPDATE users SET visits = visits + 1 WHERE id = 1").await;
        wait_until("10 commands fail", async || {
            set_fail_point(&harness, "alwaysOn", fail_server.clone()).await >= initial_count + 10
        })
        .await;
        set_fail_point(&harness, "off", doc! {}).await;
        harness.assert_converged().await;
    }
    assert!(service.is_running());
    assert!(!service.read_log().contains("dead letter"), "{}", service.read_log());
}

#[tokio::test]
async fn url_options_of_other_clients_are_accepted_and_unindexable_array_is_dead_lettered() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE posts (id INT PRIMARY KEY, tags JSON)").await;
    harness.execute_sql(r#"INSERT INTO posts VALUES (1, '"news"'), (2, '["a", "b"]'), (3, '"sport"')"#).await;
    harness.write_mapping("posts", "table = 'posts'\n[[mongo]]\ncollection = 'posts'").await;
    let database = harness.get_mongo_database().await;
    let build_info = database.run_command(doc! { "buildInfo": 1 }).await.unwrap();
    let major_version = build_info.get_array("versionArray").unwrap()[0].as_i32().unwrap();
    let index = match major_version {
        7.. => doc! { "name": "tags", "key": { "tags": 1, "$**": 1 }, "wildcardProjection": { "tags": 0 } },
        _ => doc! { "name": "tags", "key": { "tags": "hashed" } },
    };
    database.run_command(doc! { "createIndexes": "posts", "indexes": [index] }).await.unwrap();

    harness.set_env("REPLICATE_MONGO", &format!("{}&sokcetTimeoutMS=5000", harness.mongo_url()));
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("Unsupported option");
    let options = "compressors=zstd,lz4,snappy,zlib&zlibCompressionLevel=6&socketTimeoutMS=5000&timeoutMS=9000\
                   &uuidRepresentation=standard&retryWrites=true&w=0&journal=true&maxPoolSize=0&appName=a&appName=b\
                   &waitQueueTimeoutMS=100&serverSelectionTryOnce=false&readPreference=secondaryPreferred";
    harness.set_env("REPLICATE_MONGO", &format!("{}&{options}", harness.mongo_url()));
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1).assert_output_excludes("will retry");
    let expected_documents = [doc! { "_id": 1, "id": 1, "tags": "news" }, doc! { "_id": 3, "id": 3, "tags": "sport" }];
    assert_eq!(harness.find_documents("posts").await, expected_documents);
    assert_eq!(harness.list_dead_letters().await.len(), 1);
}
