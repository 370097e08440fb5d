//! Tests that the local index is only a cache: cascades stay correct whatever happens to it or to the target's keys.

use std::{fs, path::Path, time::Instant};

use crate::harness::{TestHarness, parse_env_var, servers::redis::Redis, wait_until};

const STATE_DIRECTORY: &str = ".replicate";
const INDEX_DIRECTORY: &str = ".replicate/default+redis.index";
const PARENT_COUNT: u32 = 40;

/// Creates `PARENT_COUNT` parents, which each have a child with the same id, and the childless parent 0.
async fn create_family_tables(harness: &TestHarness) {
    let sequence = TestHarness::build_sequence_sql(1, PARENT_COUNT);
    harness
        .execute_sql(&format!(
            "CREATE TABLE parents (id INT PRIMARY KEY);
             CREATE TABLE children (id INT PRIMARY KEY, parent INT,
                 FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE);
             INSERT INTO parents VALUES (0); INSERT INTO parents SELECT n FROM {sequence};
             INSERT INTO children SELECT id, id FROM parents WHERE id > 0"
        ))
        .await;
    harness.write_mapping("children", "table = 'children'\n[[redis]]\nkey = 'child:{id}'").await;
}

/// Adds two outputs that the application fills, and which a full refresh would therefore empty.
async fn write_cache_mapping(harness: &TestHarness) {
    let outputs = "[[redis]]\nkey = 'page:{id}'\ntype = 'invalidate'
        [[redis]]\nkey = 'recent:{id}'\ntype = 'string'\nvalue = 'id'\nwarm = false";
    harness.write_mapping("caches", &format!("table = 'children'\n{outputs}")).await;
    harness.exclude_from_oracle("caches");
}

async fn fill_caches(harness: &TestHarness, id: u32) {
    let id = id.to_string();
    harness.query_redis::<()>(&["MSET", &format!("page:{id}"), "cached", &format!("recent:{id}"), &id]).await;
}

fn copy_directory(source: &Path, destination: &Path) {
    fs::create_dir(destination).unwrap();
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_directory(&entry.path(), &destination.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), destination.join(entry.file_name())).unwrap();
        }
    }
}

fn overwrite_files(directory: &Path) {
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            overwrite_files(&entry.path());
        } else {
            fs::write(entry.path(), "corrupt").unwrap();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum IndexFault {
    None,
    Deleted,
    Corrupted,
    RestoredFromBackup,
    NewStateDirectory,
    OtherProcessRan,
    TargetRolledBack,
}

#[tokio::test]
async fn unproved_index_is_rebuilt_without_rewriting_or_emptying_outputs() {
    use IndexFault::*;
    let harness = TestHarness::new().await;
    create_family_tables(&harness).await;
    write_cache_mapping(&harness).await;
    harness.run_until_caught_up().await;
    fill_caches(&harness, PARENT_COUNT).await;
    let index_directory = harness.resolve_path(INDEX_DIRECTORY);
    let backup_directory = harness.resolve_path("backup");

    let faults =
        [Deleted, Corrupted, None, RestoredFromBackup, NewStateDirectory, OtherProcessRan, TargetRolledBack, None];
    for (fault, parent) in faults.into_iter().zip(1..) {
        match fault {
            RestoredFromBackup => copy_directory(&index_directory, &backup_directory),
            TargetRolledBack => harness.query_redis::<()>(&["SAVE"]).await,
            _ => {}
        }
        // An older index lacks the new child. A newer one lacks the old child, which a rollback restores.
        let child = 100 + parent;
        harness.execute_sql(&format!("INSERT INTO children VALUES ({child}, {parent})")).await;
        if fault == TargetRolledBack {
            harness.execute_sql(&format!("DELETE FROM parents WHERE id = {parent}")).await;
        }
        let state_directory = if fault == OtherProcessRan { "other" } else { STATE_DIRECTORY };
        harness.run_cli(&["--until-caught-up", "--state-dir", state_directory]).await.assert_success();
        fill_caches(&harness, child).await;
        match fault {
            None | OtherProcessRan => {}
            Deleted => fs::remove_dir_all(&index_directory).unwrap(),
            Corrupted => overwrite_files(&index_directory),
            RestoredFromBackup => {
                fs::remove_dir_all(&index_directory).unwrap();
                fs::rename(&backup_directory, &index_directory).unwrap();
            }
            NewStateDirectory => fs::remove_dir_all(harness.resolve_path(STATE_DIRECTORY)).unwrap(),
            TargetRolledBack => harness.get_redis().await.restart().await.unwrap(),
        }

        harness.execute_sql(&format!("DELETE FROM parents WHERE id = {parent}")).await;
        let output = harness.run_until_caught_up().await;
        assert_eq!(output.contains("is rebuilt"), fault != None, "{fault:?}: {output}");
        assert_eq!(harness.find_differences().await, [""; 0], "{fault:?}");
        let cached_keys = [harness.list_keys("page:*").await, harness.list_keys("recent:*").await].concat();
        assert_eq!(cached_keys, ["page:40", "recent:40"], "{fault:?}");
    }
    assert_eq!(harness.get_warm_counts("children").await, [1]);
}

/// Makes `redis` evict every key, by lowering its memory limit for a moment under an `allkeys-*` policy.
async fn evict_all_keys(redis: &Redis) {
    redis.run_command("CONFIG SET maxmemory-policy allkeys-lru").await;
    redis.run_command("CONFIG SET maxmemory 1").await;
    wait_until("Redis evicts its keys", async || redis.query::<u64>(&["DBSIZE"]).await <= 1).await;
    redis.run_command("CONFIG SET maxmemory 0").await;
}

#[tokio::test]
async fn cascades_under_eviction_delete_exactly_the_children() {
    let harness = TestHarness::new().await;
    let redis = harness.start_redis_with_args(&["--maxmemory", "200mb", "--maxmemory-policy", "allkeys-lru"]).await;
    create_family_tables(&harness).await;
    write_cache_mapping(&harness).await;
    let mut service = harness.start_service().await;

    // No row produces `child:999`, so any sweep would delete it. The crash must not cause one either.
    harness.query_redis::<()>(&["HSET", "child:999", "id", "999"]).await;
    for id in [1, 2] {
        fill_caches(&harness, id).await;
    }
    service.kill();
    harness.execute_sql("DELETE FROM parents WHERE id IN (0, 1)").await;
    let _service = harness.start_service().await;
    assert_eq!(harness.list_keys("*:[12]").await, ["child:2", "page:2", "recent:2"]);
    assert_eq!(harness.query_redis::<u32>(&["DEL", "child:999"]).await, 1);
    harness.assert_targets_match_source().await;

    evict_all_keys(redis).await;
    harness.wait_until_caught_up().await;
    redis.run_command("CONFIG SET maxmemory-policy noeviction").await;
    harness.query_redis::<()>(&["HSET", "child:2", "id", "2", "parent", "2"]).await;
    for id in [2, 3] {
        fill_caches(&harness, id).await;
    }
    harness.execute_sql("DELETE FROM parents WHERE id = 2").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.list_keys("*:2").await, [""; 0]);
    assert_eq!(harness.list_keys("page:*").await, ["page:3"]);
}

#[tokio::test]
async fn shared_keys_are_reloaded_after_eviction() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("ids", "table = 'users'\n[[redis]]\nkey = 'ids'\ntype = 'set'\nmember = '{id}'").await;
    let _service = harness.start_service().await;
    let redis = harness.get_redis().await;
    evict_all_keys(redis).await;
    // The service has stored its checkpoint again, so only the eviction counter shows that the set is incomplete.
    harness.insert_users(6, 1).await;
    harness.wait_until_caught_up().await;
    redis.run_command("CONFIG SET maxmemory-policy noeviction").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.query_redis::<u32>(&["SCARD", "ids"]).await, 6);
}

/// Set `REPLICATE_TEST_PARENTS` to measure how the time grows with the number of parents.
#[tokio::test]
async fn mass_delete_of_parents_needs_no_sweep() {
    let parent_count = parse_env_var("REPLICATE_TEST_PARENTS").unwrap_or(5_000);
    let harness = TestHarness::new().await;
    create_family_tables(&harness).await;
    let sequence = TestHarness::build_sequence_sql(PARENT_COUNT + 1, parent_count - PARENT_COUNT);
    harness
        .execute_sql(&format!(
            "INSERT INTO parents SELECT n FROM {sequence};
             INSERT INTO children SELECT id, id FROM parents WHERE id > {PARENT_COUNT}"
        ))
        .await;
    let _service = harness.start_service().await;
    harness.query_redis::<()>(&["HSET", "child:0", "id", "0"]).await;
    harness.execute_sql("DELETE FROM parents WHERE id > 1").await;
    let started_at = Instant::now();
    harness.wait_until_caught_up().await;
    println!("{parent_count} cascades took {:.1?}", started_at.elapsed());
    assert_eq!(harness.list_keys("child:*").await, ["child:0", "child:1"]);
}
