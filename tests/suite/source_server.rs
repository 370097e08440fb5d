//! Tests the source server's storage engines, settings, grants, logins and errors.

mod connections;
mod log_coverage;
mod proxy;
mod reads;
mod tables;

use crate::harness::{
    TestHarness,
    servers::mysql::{PASSWORD, USER},
};

/// Returns a mapping from `table` to the hashes `table:{id}`.
fn build_mapping(table: &str) -> String {
    format!("table = '{table}'\n[[redis]]\nkey = '{table}:{{id}}'\n")
}

/// Switches the source's URL to a new account that can read the binlog but no table, and returns its name.
async fn use_new_account(harness: &TestHarness) -> String {
    let account = format!("reader_{}", harness.database);
    harness
        .execute_sql(&format!(
            "CREATE USER {account} IDENTIFIED BY '{PASSWORD}'; \
             GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account}"
        ))
        .await;
    harness.set_env("REPLICATE_SOURCE", &harness.source_url().replace(USER, &account));
    account
}
