//! Tests Redis Cluster as a target.

mod access;
pub mod fixture;
mod scans;

use std::{collections::BTreeSet, time::Instant};

use self::fixture::{
    CHECKPOINT_KEY, assert_primaries_converged, assert_primaries_match_source, measure_recovery, read_stream_messages,
    set_up_fixture,
};
use crate::harness::{
    TestHarness,
    fault_proxy::FaultProxy,
    servers::redis::{cluster::Cluster, format_host_list},
    wait_until,
};

/// Sets up the shared fixture with a plain `redis://` URL of one node of `cluster`.
async fn set_up_cluster_fixture(cluster: &Cluster) -> TestHarness {
    set_up_fixture(&cluster.nodes[1].url()).await
}

#[tokio::test]
async fn resharding_under_load_causes_no_warm_message_loss_or_duplicates() {
    let mut cluster = Cluster::start(None).await.unwrap();
    let harness = set_up_cluster_fixture(&cluster).await;
    harness.execute_sql("CREATE TABLE ticks (id INT PRIMARY KEY, n INT); INSERT INTO ticks VALUES (1, 0)").await;
    harness.write_mapping("ticks", "table = 'ticks'\n[[redis]]\nkey = 'changes'\ntype = 'stream'").await;
    let _service = harness.start_service().await;
    let warm_counts = harness.get_warm_counts("users").await;
    let writer = harness.spawn_users_workload(1, 400);
    let tick_writer = harness.spawn_workload(1, |_| "UPDATE ticks SET n = n + 1".into());

    cluster.add_nodes(1).await.unwrap();
    let owner_node = &cluster.nodes[cluster.find_node_index(CHECKPOINT_KEY).await];
    let new_node_suffix = format!(":{}}}", cluster.nodes[3].port());
    let is_node_discovered =
        async || owner_node.query::<String>(&["HGET", CHECKPOINT_KEY, "shards"]).await.contains(&new_node_suffix);
    wait_until("the service discovers the new node", is_node_discovered).await;

    let mut keys = Vec::from(["changes", "names", "visits", "plan:free", CHECKPOINT_KEY].map(String::from));
    for node in &cluster.nodes {
        keys.extend(node.query::<Vec<String>>(&["KEYS", "replicate:*:shard:*"]).await);
    }
    keys.extend((1..12).map(|id| format!("user:{id}")));
    for (index, key) in keys.iter().enumerate() {
        let slot = cluster.get_key_slot(key).await;
        let source_index = cluster.find_node_index(key).await;
        let destination_index = (source_index + 1 + index % 3) % 4;
        cluster.move_keys(slot, source_index, destination_index, 1).await;
        writer.wait_for_commits(5).await;
        cluster.move_slot(slot, source_index, destination_index).await;
    }
    measure_recovery(&harness, "the end of a resharding", Instant::now()).await;

    // A slot migration that never completes must not block replication.
    let slot = cluster.get_key_slot("all").await;
    let source_index = cluster.find_node_index("all").await;
    cluster.move_keys(slot, source_index, (source_index + 1) % 4, 100).await;
    writer.wait_for_commits(50).await;
    writer.stop().await;
    tick_writer.stop().await;
    assert_primaries_converged(&harness, &cluster.list_primaries().await, "").await;

    assert_eq!(harness.get_warm_counts("users").await, warm_counts);
    let ticks = read_stream_messages(&harness).await.into_iter().filter(|message| message["table"] == "ticks");
    let last_tick: u64 = harness.query_rows("SELECT n FROM ticks").await[0];
    assert_eq!(
        ticks.map(|tick| tick["after"]["n"].as_u64()).collect::<Vec<_>>(),
        (1..=last_tick).map(Some).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn failover_is_detected_and_lost_writes_are_repaired() {
    let mut cluster = Cluster::start(None).await.unwrap();
    cluster.add_replicas().await.unwrap();
    let harness = set_up_fixture(&format!("redis+cluster://{}", format_host_list(&cluster.nodes))).await;
    let _service = harness.start_service().await;
    let writer = harness.spawn_users_workload(2, 400);
    let warm_counts = harness.get_warm_counts("users").await;
    let checkpoint_shard = cluster.find_node_index(CHECKPOINT_KEY).await;
    let wait_for_promotion = async |shard: usize| {
        wait_until("the replica is promoted", async || cluster.nodes[shard + 3].has_info_value("role", "master").await)
            .await;
    };

    let shard = (checkpoint_shard + 1) % 3;
    let started_at = Instant::now();
    wait_until("the replica takes over", async || {
        cluster.nodes[shard + 3].try_query::<()>(&["CLUSTER", "FAILOVER"]).await.ok();
        harness.wait_until_caught_up().await;
        cluster.nodes[shard].has_info_value("role", "slave").await
    })
    .await;
    measure_recovery(&harness, "a planned failover", started_at).await;
    assert_eq!(harness.get_warm_counts("users").await, warm_counts);

    // Fail a shard that does not store the checkpoint first, then the shard that stores it.
    for (round, shard) in [(checkpoint_shard + 2) % 3, checkpoint_shard].into_iter().enumerate() {
        cluster.wait_until_stable().await;
        cluster.nodes[shard + 3].break_replication().await;
        writer.wait_for_commits(60).await;
        // These ids are outside the workload's range, so only a repair can restore their entries.
        harness.insert_users(1000 + 100 * round as u32, 30).await;
        harness.wait_until_caught_up().await;
        let started_at = Instant::now();
        cluster.nodes[shard].kill();
        if shard == checkpoint_shard {
            cluster.nodes[shard + 3].run_command("CLUSTER FAILOVER TAKEOVER").await;
        } else {
            // Allow only this replica to fail over: under CPU load, another primary could exceed the node timeout too.
            cluster.run_on_all_nodes("CONFIG SET cluster-replica-no-failover yes").await;
            cluster.nodes[shard + 3].run_command("CONFIG SET cluster-replica-no-failover no").await;
            cluster.run_on_all_nodes("CONFIG SET cluster-node-timeout 1500").await;
        }
        wait_for_promotion(shard).await;
        cluster.run_on_all_nodes("CONFIG SET cluster-node-timeout 15000").await;
        measure_recovery(
            &harness,
            &format!("a primary killed (it had the checkpoint: {})", shard == checkpoint_shard),
            started_at,
        )
        .await;
    }
    writer.stop().await;
    cluster.wait_until_stable().await;
    assert_primaries_converged(&harness, &cluster.list_primaries().await, "").await;
    assert!(read_stream_messages(&harness).await.iter().any(|message| message["op"] == "gap"));
}

#[tokio::test]
async fn flush_of_any_shard_is_repaired() {
    let cluster = Cluster::start(None).await.unwrap();
    let harness = set_up_cluster_fixture(&cluster).await;
    let service = harness.start_service().await;
    let checkpoint_shard = cluster.find_node_index(CHECKPOINT_KEY).await;
    for shard in [(checkpoint_shard + 1) % 3, checkpoint_shard] {
        let writer = harness.spawn_users_workload(shard as u64, 400);
        writer.wait_for_commits(20).await;
        let started_at = Instant::now();
        cluster.nodes[shard].run_command("FLUSHALL").await;
        measure_recovery(
            &harness,
            &format!("a shard flushed (it had the checkpoint: {})", shard == checkpoint_shard),
            started_at,
        )
        .await;
        writer.stop().await;
        assert_primaries_converged(&harness, &cluster.list_primaries().await, "").await;
    }

    service.stop().await;
    cluster.nodes[(checkpoint_shard + 2) % 3].run_command("FLUSHALL").await;
    harness.run_until_caught_up().await;
    assert_primaries_match_source(&harness, &cluster.list_primaries().await, "").await;
}

#[tokio::test]
async fn flush_is_detected_on_primary_added_while_service_was_stopped() {
    let mut cluster = Cluster::start(None).await.unwrap();
    let harness = set_up_cluster_fixture(&cluster).await;
    harness.run_until_caught_up().await;
    cluster.add_nodes(1).await.unwrap();
    cluster.move_slot(cluster.get_key_slot("names").await, cluster.find_node_index("names").await, 3).await;
    cluster.nodes[3].run_command("FLUSHALL").await;
    harness.run_until_caught_up().await;
    assert_primaries_match_source(&harness, &cluster.list_primaries().await, "").await;
}

#[tokio::test]
async fn delayed_write_of_paused_leader_is_fenced() {
    let proxies = [(); 3].map(|()| FaultProxy::start());
    let announce_configs = proxies.each_ref().map(|proxy| format!("cluster-announce-port {}", proxy.port()));
    let cluster = Cluster::start_with(announce_configs, None).await.unwrap();
    for (proxy, node) in proxies.iter().zip(&cluster.nodes) {
        proxy.set_upstream(Some(node.port()));
    }
    let harness = set_up_fixture(&format!("redis://127.0.0.1:{}", proxies[0].port())).await;
    harness.insert_users(1000, 1).await;
    let mut leader = harness.start_service().await;
    let standby = harness.spawn_cli(&["--state-dir", "standby"]);
    standby.wait_for_log("standing by").await;
    let writer = harness.spawn_users_workload(3, 400);
    writer.wait_for_commits(20).await;

    let node_index = cluster.find_node_index("user:1000").await;
    let delayed_write = proxies[node_index].hold_request("outdated");
    harness.execute_sql("UPDATE users SET name = 'outdated' WHERE id = 1000").await;
    delayed_write.wait_until_triggered().await;
    let started_at = Instant::now();
    leader.send_signal(libc::SIGSTOP);
    harness.execute_sql("UPDATE users SET name = 'current' WHERE id = 1000").await;
    measure_recovery(&harness, "a frozen leader", started_at).await;

    delayed_write.release_and_wait().await;
    assert_eq!(cluster.nodes[node_index].query::<String>(&["HGET", "user:1000", "name"]).await, "current");
    leader.send_signal(libc::SIGCONT);
    leader.wait_for_log("the lease was taken").await;
    writer.wait_for_commits(20).await;
    writer.stop().await;
    assert_primaries_converged(&harness, &cluster.list_primaries().await, "").await;
    assert!(!standby.read_log().contains("lost writes"), "{}", standby.read_log());
}

#[tokio::test]
async fn recovers_from_out_of_memory_type_conflict_and_metadata_eviction() {
    let cluster = Cluster::start(None).await.unwrap();
    let harness = set_up_cluster_fixture(&cluster).await;
    let service = harness.start_service().await;

    cluster.run_on_all_nodes("CONFIG SET maxmemory 1").await;
    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id < 20").await;
    service.wait_for_log("maxmemory").await;
    cluster.run_on_all_nodes("CONFIG SET maxmemory 0").await;
    harness.wait_until_caught_up().await;
    cluster.nodes[cluster.find_node_index("visits").await].run_command("SET visits wrong-type").await;
    harness.execute_sql("UPDATE users SET visits = 5 WHERE id < 3").await;
    service.wait_for_log("another type").await;
    assert_primaries_converged(&harness, &cluster.list_primaries().await, "").await;

    let warm_counts = harness.get_warm_counts("users").await;
    for command in ["maxmemory-policy allkeys-random", "maxmemory 1", "maxmemory 0"] {
        cluster.run_on_all_nodes(&format!("CONFIG SET {command}")).await;
    }
    harness.execute_sql("UPDATE users SET visits = 6 WHERE id = 1").await;
    harness.wait_until_caught_up().await;
    // Only the outputs whose entries share keys are reloaded.
    let new_warm_counts = harness.get_warm_counts("users").await;
    let was_reloaded: Vec<_> = new_warm_counts.iter().zip(&warm_counts).map(|(new, old)| new > old).collect();
    assert_eq!(was_reloaded, [false, false, false, true, true, true, false]);
    assert!(!service.read_log().contains("lost writes"), "{}", service.read_log());
}

#[tokio::test]
async fn hash_tag_in_prefix_keeps_all_keys_in_one_slot() {
    let cluster = Cluster::start(None).await.unwrap();
    let harness = set_up_fixture(&format!("redis://{}", format_host_list(&cluster.nodes))).await;
    harness.write_file("replicate.toml", "[targets.redis]\nprefix = '{shop}:'");
    let _service = harness.start_service().await;
    let owner_node = &cluster.nodes[cluster.find_node_index("shop").await];
    owner_node.query::<()>(&["DEL", &format!("{{shop}}:{CHECKPOINT_KEY}:shard:0"), "{shop}:user:1"]).await;
    assert_primaries_converged(&harness, &[owner_node], "{shop}:").await;
    let mut key_counts = BTreeSet::new();
    for node in &cluster.nodes {
        key_counts.insert(node.query::<u64>(&["DBSIZE"]).await);
    }
    assert_eq!((key_counts.len(), key_counts.first()), (2, Some(&0)));
}
