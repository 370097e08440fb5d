//! Tests the migration of the cascade links that version 0.1 stored in the targets.

use serde_json::{Value as Json, json};

use super::{FEATURES_SAMPLE_LOCK, RELEASE, dump::TargetDump, sample::Sample};
use crate::{
    cluster::fixture::CHECKPOINT_KEY,
    harness::{
        TestHarness,
        servers::redis::{cluster::Cluster, format_host_list},
    },
};

async fn count_links(harness: &TestHarness) -> usize {
    TargetDump::read_targets(harness).await.remove_links()
}

#[tokio::test]
async fn interrupted_migration_is_completed_by_purge() {
    let _lock = FEATURES_SAMPLE_LOCK.lock().await;
    let sample = Sample::set_up(RELEASE, "features").await;
    let harness = &sample.harness;
    // This change is never replicated, as if the link to user 3's payment had been evicted.
    harness.execute_sql("DELETE FROM users WHERE id = 3").await;
    sample.restore().await;
    let held_scan = harness.redis_proxy.hold_request("redis:links:3d7b07c05c5128fb:*");
    let mut service = harness.spawn_cli(&[]);
    held_scan.wait_until_triggered().await;
    service.kill();
    held_scan.release_and_wait().await;
    assert!(count_links(harness).await > 0);

    harness.run_cli(&["purge", "--yes"]).await.assert_success().assert_output_contains("replicate:links");
    assert_eq!(harness.query_redis::<Vec<String>>(&["KEYS", "*:links:*"]).await, [""; 0]);
    harness.run_until_caught_up().await;
    assert_eq!(count_links(harness).await, 0);
    assert_eq!(harness.list_keys("payment:*").await, ["payment:1:1", "payment:1:2", "payment:2:1"]);
    assert_eq!(harness.find_documents("payments").await.len(), 3);
    assert_eq!(harness.get_warm_counts("cascades").await, [1, 1]);
}

/// No sample has a cluster or a text foreign key, so this test adds a record of links to a new checkpoint.
#[tokio::test]
async fn migration_on_cluster_repairs_cascades_of_text_foreign_keys() {
    let cluster = Cluster::start(None).await.unwrap();
    let harness = TestHarness::new().await;
    harness
        .execute_sql(
            "CREATE TABLE regions (code VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY);
             CREATE TABLE shops (id INT PRIMARY KEY, region VARCHAR(9) COLLATE utf8mb4_general_ci,
                 supplier VARCHAR(9) COLLATE utf8mb4_general_ci,
                 FOREIGN KEY (region) REFERENCES regions (code) ON DELETE CASCADE,
                 FOREIGN KEY (supplier) REFERENCES regions (code) ON DELETE SET NULL);
             INSERT INTO regions VALUES ('north'), ('south');
             INSERT INTO shops VALUES (1, 'NORTH', NULL), (2, 'south', 'north')",
        )
        .await;
    harness.write_mapping("shops", "table = 'shops'\n[[redis]]\nkey = 'shop:{id}'").await;
    harness.set_env("REPLICATE_REDIS", &format!("redis://{}", format_host_list(&cluster.nodes)));
    harness.run_until_caught_up().await;
    harness.execute_sql("SET sql_log_bin = 0; DELETE FROM regions WHERE code = 'north'").await;

    let find_node = async |key: &str| &cluster.nodes[cluster.find_node_index(key).await];
    let prefix = format!("{CHECKPOINT_KEY}:links:0123456789abcdef:");
    let link_keys: Vec<_> = (0..12).map(|bucket| format!("{prefix}{bucket:016x}")).collect();
    for key in &link_keys {
        find_node(key).await.query::<()>(&["SADD", key, "child"]).await;
    }
    let checkpoint_node = find_node(CHECKPOINT_KEY).await;
    let records: String = checkpoint_node.query(&["HGET", CHECKPOINT_KEY, "outputs"]).await;
    let mut records: Json = serde_json::from_str(&records).unwrap();
    let scope = json!({ "keys": { "prefix": prefix, "regex": format!(r"\A{prefix}[0-9a-f]{{16}}\z") } });
    records["replicate:links shop.shops(region) 0123456789abcdef"] = json!({
        "mapping": "(cascades)", "destination": { "form": "set", "scope": scope, "ttl": null },
        "config": 0, "fingerprint": 1, "incarnation": null, "stopped": null, "retired": false,
    });
    checkpoint_node.query::<()>(&["HSET", CHECKPOINT_KEY, "outputs", &records.to_string()]).await;

    harness.run_until_caught_up().await;
    for key in &link_keys {
        assert!(!find_node(key).await.query::<bool>(&["EXISTS", key]).await, "{key}");
    }
    harness.get_redis().await.copy_keys_from(&cluster.list_primaries().await, "").await;
    harness.assert_targets_match_source().await;
}
