//! Tests servers whose binlog omits changes.

use mysql_async::prelude::Queryable;

use super::build_mapping;
use crate::harness::{
    TestHarness, USERS_REDIS_MAPPING,
    servers::mysql::{Mysql, MysqlOptions, PASSWORD, USER},
    source::execute_statements,
    wait_until,
};

/// Runs replication statements that are written in MariaDB's syntax.
async fn execute_replication_sql(server: &Mysql, sql: &str) {
    let mut sql = sql.to_owned();
    if server.is_mysql_at_least(8, 0) {
        sql = sql.replace("MASTER TO", "REPLICATION SOURCE TO").replace("MASTER", "SOURCE").replace("SLAVE", "REPLICA");
    }
    execute_statements(&mut server.connect_as_root(None).await.unwrap(), &sql).await;
}

/// Makes `replica` follow `primary` from the start of its log, over a named connection on MariaDB.
async fn start_replication(replica: &Mysql, primary: &Mysql) {
    let connection_name = if replica.is_mariadb() { " 'named'" } else { "" };
    let key_option = if replica.is_mysql_at_least(8, 0) { ", GET_MASTER_PUBLIC_KEY = 1" } else { "" };
    let sql = format!(
        "CHANGE MASTER{connection_name} TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = '{USER}', \
         MASTER_PASSWORD = '{PASSWORD}'{key_option}; START SLAVE{connection_name}",
        primary.port()
    );
    execute_replication_sql(replica, &sql).await;
}

#[tokio::test]
async fn database_filter_is_compared_as_the_server_compares_it() {
    let args = ["--binlog-ignore-db=ignored", "--binlog-ignore-db=Logged"].map(String::from).into();
    let harness = TestHarness::with_mysql_options(MysqlOptions { args, ..Default::default() }).await;
    harness.get_redis().await;
    harness
        .execute_sql(
            "CREATE DATABASE ignored; CREATE TABLE ignored.parents (id INT PRIMARY KEY);
             CREATE DATABASE logged; CREATE TABLE logged.parents (id INT PRIMARY KEY);
             CREATE TABLE children (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES logged.parents (id) ON DELETE CASCADE)",
        )
        .await;
    harness.write_mapping("children", &build_mapping("children")).await;
    harness.run_cli(&["check"]).await.assert_success().assert_output_contains("binlog-ignore-db=ignored,Logged");
    let _service = harness.start_service().await;

    harness
        .execute_sql(
            "ALTER TABLE logged.parents ADD FOREIGN KEY (id) REFERENCES ignored.parents (id) ON DELETE CASCADE",
        )
        .await;
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("excludes the database `ignored`");
    harness.run_cli(&["wait", "--timeout", "2s"]).await.assert_exit_code(1);
}

#[tokio::test]
async fn demoted_primary_is_noticed_and_reloaded_after_promotion() {
    let unlogged_options =
        MysqlOptions { args: vec!["--skip-log-slave-updates".into()], enable_gtid: false, ..Default::default() };
    let (harness, new_primary) = tokio::join!(
        TestHarness::with_mysql_options(unlogged_options),
        Mysql::start(MysqlOptions { enable_gtid: false, ..Default::default() })
    );
    let new_primary = new_primary.unwrap();
    harness.create_users_table(2).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    let service = harness.start_service().await;

    // A statement is replicated although the new primary's table is empty.
    let database = &harness.database;
    let mut primary_session = new_primary.connect_as_root(None).await.unwrap();
    let sql = format!(
        "SET sql_log_bin = 0; CREATE DATABASE {database}; CREATE TABLE {database}.users (id INT PRIMARY KEY);
         SET sql_log_bin = 1, binlog_format = STATEMENT; DELETE FROM {database}.users WHERE id = 1"
    );
    execute_statements(&mut primary_session, &sql).await;

    start_replication(&harness.mysql, &new_primary).await;
    let mut session = harness.open_session().await;
    wait_until("the deletion is replicated", async || {
        session.query::<u32, _>("SELECT id FROM users").await.unwrap() == [2]
    })
    .await;
    harness.execute_sql("UPDATE users SET plan = 'local'").await;
    let expected_error = "does not write replicated changes";
    harness.run_cli(&["wait", "--timeout", "3s"]).await.assert_exit_code(1).assert_output_contains(expected_error);
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains(expected_error);
    service.wait_for_log(expected_error).await;

    let connection_name = if harness.mysql.is_mariadb() { "'named'" } else { "" };
    execute_replication_sql(
        &harness.mysql,
        &format!("STOP SLAVE {connection_name}; RESET SLAVE {connection_name} ALL"),
    )
    .await;
    harness.assert_converged().await;
}
