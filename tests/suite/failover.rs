//! Tests a source address that starts to point to another server or another database.

use std::sync::Arc;

use mysql_async::prelude::Queryable;

use crate::harness::{
    TestHarness,
    servers::mysql::{Mysql, MysqlOptions, PASSWORD, USER},
    source::execute_statements,
    wait_until,
};

fn build_gtid_options() -> MysqlOptions {
    MysqlOptions { enable_gtid: true, ..Default::default() }
}

/// Starts a primary with the `users` table, and a replica whose binlog has different file names and offsets.
async fn start_primary_and_replica() -> (TestHarness, Arc<Mysql>) {
    let (harness, replica) =
        tokio::join!(TestHarness::with_mysql_options(build_gtid_options()), Mysql::start(build_gtid_options()));
    let replica = Arc::new(replica.unwrap());
    let primary_address = format!("MASTER_HOST = '127.0.0.1', MASTER_PORT = {}", harness.mysql.port());
    let change_source_sql =
        format!("CHANGE MASTER TO {primary_address}, MASTER_USER = '{USER}', MASTER_PASSWORD = '{PASSWORD}'");
    let options = match (replica.is_mariadb(), replica.is_mysql_at_least(8, 0)) {
        (true, _) => "MASTER_USE_GTID = slave_pos",
        (_, true) => "MASTER_AUTO_POSITION = 1, GET_MASTER_PUBLIC_KEY = 1",
        _ => "MASTER_AUTO_POSITION = 1",
    };
    execute_on_replica(&replica, &format!("FLUSH LOCAL BINARY LOGS; {change_source_sql}, {options}; START SLAVE"))
        .await;
    harness.set_up_users(20).await;
    (harness, replica)
}

async fn execute_on_replica(replica: &Mysql, sql: &str) {
    let mut sql = sql.to_owned();
    if replica.is_mysql_at_least(8, 0) {
        sql = sql.replace("MASTER TO", "REPLICATION SOURCE TO").replace("MASTER", "SOURCE").replace("SLAVE", "REPLICA");
    }
    execute_statements(&mut replica.connect_as_root(None).await.unwrap(), &sql).await;
}

/// Waits until `replica` has applied all transactions of the primary.
async fn wait_for_replica(harness: &TestHarness, replica: &Mysql) {
    let gtid_query = if replica.is_mariadb() { "SELECT @@gtid_binlog_pos" } else { "SELECT @@global.gtid_executed" };
    let expected_gtids: Vec<String> = harness.query_rows(gtid_query).await;
    let mut session = replica.connect_as_root(None).await.unwrap();
    wait_until("the replica catches up", async || {
        session.query::<String, _>(gtid_query).await.unwrap() == expected_gtids
    })
    .await;
}

async fn detach_replica(harness: &TestHarness, replica: &Mysql) {
    wait_for_replica(harness, replica).await;
    execute_on_replica(replica, "STOP SLAVE").await;
}

fn promote_server(harness: &mut TestHarness, server: Arc<Mysql>) {
    harness.mysql_proxy.set_upstream(Some(server.port()));
    harness.mysql = server;
}

/// Asserts that every writing command rejects the source and leaves the targets unchanged.
async fn assert_source_rejected(harness: &TestHarness, flags: &[&str]) {
    let initial_entries = (harness.list_keys("*").await, harness.find_documents("users").await);
    for command in [&["--until-caught-up"][..], &["warm"], &["verify", "--repair"]] {
        let command_output =
            harness.run_cli(&[command, flags].concat()).await.assert_output_contains("--accept-source");
        assert_ne!(command_output.exit_code, Some(0), "{command_output}");
        assert_eq!((harness.list_keys("*").await, harness.find_documents("users").await), initial_entries);
    }
}

#[tokio::test]
async fn replication_resumes_by_gtid_on_promoted_replica() {
    let (mut harness, replica) = start_primary_and_replica().await;
    let mut service = harness.start_service().await;
    harness.execute_sql("UPDATE users SET plan = 'seen'").await;
    harness.wait_until_caught_up().await;
    wait_for_replica(&harness, &replica).await;
    let replica_url = replica.url(&harness.database);
    let assert_refused = async |command| {
        let command_output = harness.run_cli(&[command, "--source", &replica_url]).await;
        command_output.assert_exit_code(2).assert_output_contains("follows a different server");
    };
    tokio::join!(assert_refused("warm"), assert_refused("verify"));

    harness.mysql_proxy.set_upstream(None);
    harness.execute_sql("DELETE FROM users WHERE id = 1").await;
    detach_replica(&harness, &replica).await;
    promote_server(&mut harness, replica);
    harness.execute_sql("DELETE FROM users WHERE id = 2").await;
    harness.assert_converged().await;

    service.kill();
    harness.execute_sql("DELETE FROM users WHERE id = 3").await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!(harness.get_warm_counts("users").await, [1, 1, 1]);
}

#[tokio::test]
async fn promoted_replica_behind_checkpoint_requires_accept_source() {
    let (mut harness, replica) = start_primary_and_replica().await;
    detach_replica(&harness, &replica).await;
    harness.insert_users(21, 3).await;
    harness.run_until_caught_up().await;
    promote_server(&mut harness, replica);
    // MariaDB now reuses the checkpoint's GTID sequence numbers for different transactions.
    harness.execute_sql("DELETE FROM users WHERE id = 1; DELETE FROM users WHERE id = 2").await;
    assert_source_rejected(&harness, &[]).await;

    harness.run_cli(&["warm", "--accept-source"]).await.assert_success();
    harness.assert_targets_match_source().await;
    harness.execute_sql("DELETE FROM users WHERE id = 3").await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn unrelated_server_at_same_address_does_not_clear_targets() {
    let mut harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    let service = harness.start_service().await;
    let unrelated_server = Arc::new(Mysql::start(MysqlOptions::default()).await.unwrap());
    harness.create_database(&unrelated_server).await;
    harness.mysql = unrelated_server.clone();
    harness.create_users_table(0).await;
    promote_server(&mut harness, unrelated_server);
    service.wait_for_log("--accept-source").await;
    drop(service);
    assert_eq!((harness.list_keys("user:*").await.len(), harness.find_documents("users").await.len()), (5, 5));
    assert_source_rejected(&harness, &[]).await;
}

#[tokio::test]
async fn different_database_does_not_clear_targets() {
    let harness = TestHarness::new().await;
    let other_harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    harness.run_until_caught_up().await;
    other_harness.create_users_table(0).await;
    assert_source_rejected(&harness, &["--source", &other_harness.source_url()]).await;
    assert_source_rejected(&harness, &["--source", &other_harness.source_url(), "--state-dir", "fresh"]).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn source_restored_from_later_backup_triggers_warm() {
    let (mut harness, restored_server) =
        tokio::join!(TestHarness::with_mysql_options(build_gtid_options()), Mysql::start(build_gtid_options()));
    let restored_server = Arc::new(restored_server.unwrap());
    harness.set_up_users(3).await;
    harness.run_until_caught_up().await;
    harness.execute_sql("DELETE FROM users WHERE id = 3").await;
    let executed_variable = if restored_server.is_mariadb() { "gtid_binlog_state" } else { "gtid_executed" };
    let restore_variable = if restored_server.is_mariadb() { "gtid_binlog_state" } else { "gtid_purged" };
    let executed_gtids: Vec<String> = harness.query_rows(&format!("SELECT @@global.{executed_variable}")).await;

    // The restored server has applied the DELETE, but its binlog does not contain it.
    harness.create_database(&restored_server).await;
    promote_server(&mut harness, restored_server);
    harness.create_users_table(2).await;
    harness.reset_binlog().await;
    harness.execute_sql(&format!("SET GLOBAL {restore_variable} = '{}'", executed_gtids[0])).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}
