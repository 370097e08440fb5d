//! Tests outputs whose entries may be missing but never stale: `ttl`, `warm = false` and `invalidate`.

use std::collections::BTreeSet;

use crate::harness::{TestHarness, USERS_MONGO_MAPPING, USERS_REDIS_MAPPING, wait_until};

const INVALIDATE_MAPPING: &str = "table = 'users'\n[[redis]]\ntype = 'invalidate'\nkey = 'page:{id}'\n";

async fn populate_page_cache(harness: &TestHarness, ids: &[u32]) {
    for id in ids {
        harness.query_redis::<()>(&["SET", &format!("page:{id}"), "rendered by the application"]).await;
    }
}

#[tokio::test]
async fn ttl_is_set_on_every_write_and_jittered_during_warm() {
    let harness = TestHarness::new().await;
    harness.create_users_table(40).await;
    let json_output = "[[redis]]\nkey = 'json:{id}'\ntype = 'json'\nttl = '24h'";
    harness.write_mapping("users", &format!("{USERS_REDIS_MAPPING}ttl = '24h'\n{json_output}")).await;
    let _service = harness.start_service().await;
    let mut ttl_minutes = BTreeSet::new();
    for key in harness.list_keys("*").await {
        ttl_minutes.insert(harness.query_redis::<i64>(&["TTL", &key]).await.div_euclid(60));
    }
    assert!(
        ttl_minutes.len() > 10 && ttl_minutes.iter().all(|remaining_minutes| (1..=24 * 60).contains(remaining_minutes)),
        "{ttl_minutes:?}"
    );

    harness.query_redis::<()>(&["PERSIST", "user:1"]).await;
    harness.query_redis::<()>(&["DEL", "json:1", "user:2"]).await;
    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id = 1").await;
    harness.assert_converged().await;
    for key in ["user:1", "json:1"] {
        assert!((23 * 3600..=24 * 3600).contains(&harness.query_redis::<i64>(&["TTL", key]).await), "{key}");
    }
    harness.run_cli(&["verify"]).await.assert_success();
}

#[tokio::test]
async fn disabled_warm_writes_only_changed_rows() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("hashes", &format!("{USERS_REDIS_MAPPING}warm = false")).await;
    harness.write_mapping("documents", &format!("{USERS_MONGO_MAPPING}warm = false")).await;
    let _service = harness.start_service().await;
    assert_eq!(harness.list_keys("*").await, [""; 0]);

    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id IN (2, 3); DELETE FROM users WHERE id = 3").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_keys("*").await, ["user:2"]);
    assert_eq!(harness.find_documents("users").await.len(), 1);
    harness.run_cli(&["verify"]).await.assert_success();

    harness.query_redis::<()>(&["HSET", "user:2", "plan", "stale"]).await;
    harness.run_cli(&["verify"]).await.assert_exit_code(1);
}

#[tokio::test]
async fn disabled_warm_leaves_no_stale_entries_after_binlog_purge() {
    let harness = TestHarness::with_dedicated_mysql().await;
    harness.create_users_table(50).await;
    harness.write_mapping("users", &format!("{USERS_REDIS_MAPPING}warm = false")).await;
    harness.run_until_caught_up().await;
    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id <= 2").await;
    harness.run_until_caught_up().await;
    harness.execute_sql("UPDATE users SET plan = 'team' WHERE id = 1; DELETE FROM users WHERE id = 2").await;
    harness.purge_binlog().await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert!(harness.list_keys("*").await.len() <= 1, "rows that never changed were loaded");
}

#[tokio::test]
async fn invalidate_deletes_old_and_new_key_and_skips_warm() {
    let harness = TestHarness::new().await;
    harness.create_users_table(4).await;
    harness.write_mapping("pages", INVALIDATE_MAPPING).await;
    let _service = harness.start_service().await;
    populate_page_cache(&harness, &[1, 2, 3, 4, 5, 30]).await;
    harness.run_cli(&["warm"]).await.assert_success();
    harness.run_cli(&["verify", "--repair"]).await.assert_success();
    assert_eq!(harness.list_keys("*").await.len(), 6);

    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id = 1; DELETE FROM users WHERE id = 2").await;
    harness.execute_sql("UPDATE users SET id = 30 WHERE id = 3; INSERT INTO users (id, name) VALUES (5, 'new')").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["page:4"]);
}

#[tokio::test]
async fn invalidate_deletes_all_matching_keys_when_rows_are_unknown() {
    let harness = TestHarness::with_dedicated_mysql().await;
    harness.create_users_table(2).await;
    harness.write_mapping("pages", INVALIDATE_MAPPING).await;
    harness.run_until_caught_up().await;
    harness.query_redis::<()>(&["SET", "page:about", "not a user's"]).await;

    populate_page_cache(&harness, &[1, 2]).await;
    harness.execute_sql("DELETE FROM users WHERE id = 1").await;
    harness.purge_binlog().await;
    harness.run_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["page:about"]);

    populate_page_cache(&harness, &[2]).await;
    harness.execute_sql("TRUNCATE users").await;
    harness.run_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await, ["page:about"]);
}

#[tokio::test]
async fn invalidate_deletes_keys_of_changes_that_it_has_missed() {
    let harness = TestHarness::new().await;
    harness.create_users_table(2).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.write_mapping("pages", INVALIDATE_MAPPING).await;
    harness.run_until_caught_up().await;
    let change_cached_row = async || {
        populate_page_cache(&harness, &[1]).await;
        harness.execute_sql("UPDATE users SET visits = visits + 1").await;
    };

    let filtered_mapping = format!("{INVALIDATE_MAPPING}filter = 'id > 1'");
    let unrelated_mapping = INVALIDATE_MAPPING.replace("page:", "card:");
    for interim_mapping in [filtered_mapping, unrelated_mapping] {
        harness.write_mapping("pages", &interim_mapping).await;
        harness.run_until_caught_up().await;
        change_cached_row().await;
        harness.run_until_caught_up().await;
        assert_eq!(harness.list_keys("page:*").await, ["page:1"]);
        harness.write_mapping("pages", INVALIDATE_MAPPING).await;
        harness.run_until_caught_up().await;
        assert_eq!(harness.list_keys("page:*").await, [""; 0], "{interim_mapping}");
    }

    harness.query_redis::<()>(&["FLUSHALL"]).await;
    change_cached_row().await;
    harness.run_cli(&["--until-caught-up", "--state-dir", "new"]).await.assert_success();
    assert_eq!(harness.list_keys("page:*").await, [""; 0]);

    populate_page_cache(&harness, &[1]).await;
    harness.write_mapping("pages", &format!("# An edit that changes no key.\n{INVALIDATE_MAPPING}")).await;
    harness.run_cli(&["--until-caught-up", "--state-dir", "new"]).await.assert_success();
    assert_eq!(harness.list_keys("page:*").await, ["page:1"]);
}

#[tokio::test]
async fn invalidation_succeeds_while_redis_is_out_of_memory() {
    let harness = TestHarness::new().await;
    harness.create_users_table(2).await;
    harness.write_mapping("pages", INVALIDATE_MAPPING).await;
    let _service = harness.start_service().await;
    populate_page_cache(&harness, &[1, 2]).await;
    harness.query_redis::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id = 1").await;
    wait_until("the page is deleted", async || harness.list_keys("*").await == ["page:2"]).await;
}
