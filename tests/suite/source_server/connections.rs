//! Tests the forms of the source's URL, logins, and connections through a proxy.

use super::{proxy::SqlProxy, use_new_account};
use crate::harness::{
    TestHarness, USERS_REDIS_MAPPING,
    fault_proxy::{Direction, Fault, TriggerCondition},
    servers::mysql::{PASSWORD, USER},
};

#[tokio::test]
async fn jdbc_url_is_accepted_with_its_usual_properties() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    let address = format!("127.0.0.1:{}/{}", harness.mysql_proxy.port(), harness.database);
    let credentials = format!("user={USER}&password={PASSWORD}");
    let properties = "useSSL=false&serverTimezone=Asia/Shanghai&useUnicode=true&characterEncoding=UTF-8\
                      &allowPublicKeyRetrieval=true&zeroDateTimeBehavior=convertToNull";
    for (url, expected_code, expected_text) in [
        (format!("jdbc:mysql://{address}?{credentials}&{properties}"), 0, "ok"),
        (format!("jdbc:mariadb://{USER}:{PASSWORD}@{address}?sslMode=disable"), 0, "ok"),
        (format!("jdbc:mysql://{address}?{credentials}&trustCertificateKeyStoreUrl=file:a.jks"), 2, "tls_ca"),
        (format!("jdbc:mysql://{address}?{credentials}&socksProxyHost=gateway"), 2, "socksProxyHost"),
    ] {
        let command_output = harness.run_cli(&["check", "--source", &url]).await;
        command_output
            .assert_exit_code(expected_code)
            .assert_output_contains(expected_text)
            .assert_output_excludes(PASSWORD);
    }
}

#[tokio::test]
async fn connection_to_remote_host_is_encrypted_if_server_offers_tls() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    // The resolver expands this name to 127.0.0.1, but the URL parser does not recognize it as a loopback address.
    harness.set_env("REPLICATE_SOURCE", &harness.source_url().replace("127.0.0.1", "127.1"));
    let condition = TriggerCondition::Contains("name 1");
    let plaintext_trigger = harness.mysql_proxy.inject_fault(Direction::Replies, condition, Fault::Hold);
    plaintext_trigger.release();
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    // MySQL generates a certificate from version 8.0 on. The other servers have none.
    assert_eq!(plaintext_trigger.is_triggered(), !harness.mysql.is_mysql_at_least(8, 0));
}

#[tokio::test]
async fn unsupported_login_plugin_is_reported_with_the_fix() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    let account = use_new_account(&harness).await;
    // MariaDB has no `sha256_password`.
    let (sql, expected_text) = if harness.mysql.is_mariadb() {
        (format!("SET PASSWORD FOR {account} = OLD_PASSWORD('{PASSWORD}')"), "password")
    } else {
        (format!("ALTER USER {account} IDENTIFIED WITH sha256_password BY '{PASSWORD}'"), "caching_sha2_password")
    };
    harness.execute_sql(&sql).await;
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains(expected_text);
}

#[tokio::test]
async fn long_query_survives_proxy_greeting_and_failed_probes() {
    let harness = TestHarness::new().await;
    let proxy = SqlProxy::start(harness.mysql.port()).await;
    harness.mysql_proxy.set_upstream(Some(proxy.port));
    harness.create_users_table(1).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;

    let query = "query = 'SELECT id FROM users WHERE SLEEP(2.5) = 0'\nprimary_key = 'id'";
    harness.write_file("mappings/slow.toml", &format!("{query}\n[[redis]]\nkey = 'slow:{{id}}'"));
    harness.set_env("REPLICATE_STALL_TIMEOUT", "1s");
    harness.run_until_caught_up().await.assert_output_excludes("no longer active");
    assert_eq!(harness.list_keys("slow:*").await, ["slow:1"]);

    proxy.fail_queries("processlist", 9001);
    harness.run_cli(&["warm", "slow"]).await.assert_success().assert_output_excludes("no longer active");
}
