//! Tests change capture through triggers and a status table, with an account that cannot read the binlog.

mod application_writes;
mod uncaptured_changes;

use serde_json::{Value as Json, json};

use crate::harness::{
    TestHarness,
    servers::mysql::{Mysql, MysqlOptions, USER},
    source::execute_statements,
    wait_until,
};

const TRIGGER_SETTINGS: &str = "[source]\nmode = 'triggers'\npoll = '20ms'\n";

/// Creates a harness in trigger mode. The server's binlog is disabled, and the account has privileges on one database.
async fn create_trigger_harness() -> TestHarness {
    let args = ["--skip-log-bin", "--skip-log-slave-updates"].map(String::from).into();
    let harness =
        TestHarness::with_mysql_options(MysqlOptions { args, enable_gtid: false, ..Default::default() }).await;
    configure_triggers(&harness).await;
    harness
}

async fn configure_triggers(harness: &TestHarness) {
    let database = &harness.database;
    harness.execute_sql(&format!(
        "CREATE USER app IDENTIFIED BY 'secret'; GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, TRIGGER ON {database}.* TO app"
    ))
    .await;
    harness.set_env(
        "REPLICATE_SOURCE",
        &format!("mysql://app:secret@127.0.0.1:{}/{database}", harness.mysql_proxy.port()),
    );
    harness.write_file("replicate.toml", TRIGGER_SETTINGS);
}

async fn install_triggers(harness: &TestHarness) {
    harness.run_cli(&["triggers", "install"]).await.assert_success();
}

async fn count_pending_changes(harness: &TestHarness) -> u64 {
    let mut row_count = 0;
    for table in harness.query_rows::<String>("SHOW TABLES LIKE '_replicate_changes%'").await {
        row_count += harness.query_rows::<u64>(&format!("SELECT COUNT(*) FROM {table}")).await[0];
    }
    row_count
}

/// Returns the name of the status table of `table`.
async fn find_status_table(harness: &TestHarness, table: &str) -> String {
    harness.query_rows(&format!("SHOW TABLES LIKE '_replicate_changes_{table}_%'")).await.remove(0)
}

/// Executes `script` as the `mysql` client would, in a session whose `sql_mode` must not affect the triggers.
async fn execute_script(harness: &TestHarness, script: &str) {
    let mut session = harness.open_session().await;
    execute_statements(&mut session, "SET sql_mode = 'ANSI,TRADITIONAL,PAD_CHAR_TO_FULL_LENGTH'").await;
    let mut delimiter = ";";
    let mut statement = String::new();
    for line in script.lines() {
        if let Some(new_delimiter) = line.strip_prefix("DELIMITER ") {
            delimiter = new_delimiter;
        } else if let Some(last_line) = line.strip_suffix(delimiter) {
            execute_statements(&mut session, &(std::mem::take(&mut statement) + last_line)).await;
        } else {
            statement += &format!("{line}\n");
        }
    }
}

#[tokio::test]
async fn triggers_are_printed_installed_and_removed_alongside_existing_triggers() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(3).await;
    harness.execute_sql("CREATE TABLE audit (id INT); CREATE TRIGGER application_audit AFTER UPDATE ON users FOR EACH ROW INSERT INTO audit VALUES (NEW.id)").await;
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("triggers install");
    let printed_sql = harness.run_cli(&["triggers", "print"]).await.assert_success().stdout;
    assert_eq!(harness.query_rows::<String>("SHOW TABLES").await, ["audit", "users"]);
    execute_script(&harness, &printed_sql).await;
    harness.run_cli(&["triggers", "install"]).await.assert_success().assert_output_contains("nothing to do");
    harness.run_until_caught_up().await;

    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id = 2; DELETE FROM users WHERE id = 3").await;
    assert_eq!(count_pending_changes(&harness).await, 2);
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!((count_pending_changes(&harness).await, harness.get_warm_counts("users").await), (0, vec![1, 1, 1]));
    harness
        .write_file("second.toml", &format!("name = 'second'\n{TRIGGER_SETTINGS}status_table = '_replicate_changes'"));
    harness
        .run_cli(&["triggers", "install", "--config", "second.toml"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("deployment `second`");
    harness.run_cli(&["--target", "redis"]).await.assert_exit_code(2).assert_output_contains("`mongo` would miss");

    harness.run_cli(&["triggers", "remove"]).await.assert_success();
    harness.execute_sql("UPDATE users SET plan = 'unseen' WHERE id = 1").await;
    assert_eq!(harness.query_rows::<u32>("SELECT id FROM audit ORDER BY id").await, [1, 2]);
    assert_eq!(harness.query_rows::<String>("SHOW TABLES").await, ["audit", "users"]);
    install_triggers(&harness).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn late_commit_is_not_skipped_and_does_not_block_other_changes() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(3).await;
    install_triggers(&harness).await;
    let _service = harness.start_service().await;
    let mut open_transaction = harness.open_session().await;
    execute_statements(&mut open_transaction, "BEGIN; UPDATE users SET plan = 'late' WHERE id = 1").await;
    harness.execute_sql("UPDATE users SET plan = 'early' WHERE id > 1").await;
    harness.assert_converged().await;
    assert_eq!(count_pending_changes(&harness).await, 0);
    execute_statements(&mut open_transaction, "COMMIT").await;
    harness.assert_converged().await;
    assert_eq!(harness.get_hash_field("user:1", "plan").await.as_deref(), Some("late"));
}

#[tokio::test]
async fn changes_are_acknowledged_after_all_targets_commit_and_rolled_back_target_recovers() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(3).await;
    install_triggers(&harness).await;
    let _service = harness.start_service().await;
    harness.query_redis::<()>(&["SAVE"]).await;
    harness.mongo_proxy.pause();
    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id = 2").await;
    wait_until("the update is replicated to Redis", async || {
        harness.get_hash_field("user:2", "plan").await.as_deref() == Some("pro")
    })
    .await;
    harness.assert_not_caught_up().await;
    assert_eq!(count_pending_changes(&harness).await, 1);
    harness.mongo_proxy.resume();
    harness.assert_converged().await;
    assert_eq!(count_pending_changes(&harness).await, 0);

    harness.get_redis().await.restart().await.unwrap();
    harness.assert_converged().await;
}

#[tokio::test]
async fn kills_and_takeovers_under_concurrent_writes_lose_no_changes() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(3000).await;
    harness
        .write_mapping("plans", "table = 'users'\nfilter = 'visits < 900000'\n[[redis]]\nkey = 'plan:{plan}:{id}'")
        .await;
    install_triggers(&harness).await;
    let writer = harness.spawn_users_workload(7, 3000);
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..8 {
        let mut service = harness.spawn_cli(&[]);
        service.wait_for_log("following").await;
        writer.wait_for_commits(rng.u64(1..60)).await;
        match round {
            3 => harness.mysql.restart().await.unwrap(),
            5 => harness.mysql_proxy.close_connections(),
            _ => {}
        }
        writer.wait_for_commits(rng.u64(1..60)).await;
        service.kill();
    }
    // `wait` and `verify` need polls that drain the status table, so the writer must not outrun a starved service.
    writer.stop().await;
    let writer = harness.spawn_workload(8, |rng| {
        let id = rng.u32(1..=3000);
        match rng.u8(..3) {
            0 => format!("DELETE FROM users WHERE id = {id}"),
            plan => format!("REPLACE INTO users (id, name, plan, visits) VALUES ({id}, 'name', 'plan {plan}', {id})"),
        }
    });
    let service = harness.start_service().await;
    let standby = harness.spawn_cli(&["--state-dir", "other"]);
    standby.wait_for_log("standing by").await;
    harness.run_cli(&["verify"]).await.assert_success();
    service.stop().await;
    standby.wait_for_log("following").await;
    writer.wait_for_commits(50).await;
    writer.stop().await;
    harness.assert_converged().await;
    assert_eq!(count_pending_changes(&harness).await, 0);

    harness.query_redis::<()>(&["HSET", "user:3001", "name", "nobody"]).await;
    harness.run_cli(&["verify"]).await.assert_exit_code(1).assert_output_contains("extra: user:3001");
    harness.run_cli(&["verify", "--repair"]).await.assert_success();
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn joins_cascades_ddl_and_messages_work_in_trigger_mode() {
    let harness = create_trigger_harness().await;
    harness.execute_sql(
        "CREATE TABLE teams (id INT PRIMARY KEY, name VARCHAR(9), unnoted INT);
         CREATE TABLE players (id INT PRIMARY KEY, team INT, name VARCHAR(9), FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE);
         INSERT INTO teams VALUES (1, 'red', 0), (2, 'blue', 0); INSERT INTO players VALUES (1, 1, 'a'), (2, 1, 'b'), (3, 2, 'c')",
    )
    .await;
    let teams_mapping = "table = 'teams'\n[embed.size]\ntable = 'players'\non = { team = 'id' }\naggregate = 'count(*)'\n[[redis]]\nkey = 'team:{id}'";
    harness
        .write_mapping_with_query(
            "teams",
            teams_mapping,
            "SELECT *, (SELECT COUNT(*) FROM players WHERE team = t.id) AS size FROM teams AS t",
        )
        .await;
    harness.write_mapping("players", "table = 'players'\n[[mongo]]\ncollection = 'players'").await;
    harness.write_mapping("log", "table = 'teams'\ninclude = ['name']\n[[redis]]\nkey = 'log'\ntype = 'stream'").await;
    install_triggers(&harness).await;
    let service = harness.start_service().await;

    harness.execute_sql("BEGIN; UPDATE players SET team = 2 WHERE id = 2; UPDATE teams SET name = 'x' WHERE id = 2; UPDATE teams SET name = 'y' WHERE id = 2; COMMIT").await;
    harness.assert_converged().await;
    harness.execute_sql("DELETE FROM teams WHERE id = 1").await;
    harness.assert_converged().await;
    assert_eq!(harness.get_warm_counts("players").await, [1]);
    let messages: Vec<(String, (String, String))> = harness.query_redis(&["XRANGE", "log", "-", "+"]).await;
    let extract_names = |(_, (_, text)): &(_, (_, String))| {
        let message: Json = serde_json::from_str(text).unwrap();
        json!([message["before"]["name"], message["after"]["name"]])
    };
    assert_eq!(
        json!(messages.iter().map(extract_names).collect::<Vec<_>>()),
        json!([["blue", "x"], ["x", "y"], ["red", null]])
    );

    harness.execute_sql("ALTER TABLE players ADD level INT NOT NULL DEFAULT 6").await;
    harness.assert_converged().await;
    let refresh_count = service.read_log().matches("no row events").count();
    harness.execute_sql("TRUNCATE players; INSERT INTO players (id, team) VALUES (9, 2)").await;
    harness.wait_until_targets_match().await;
    assert_eq!(refresh_count, 0, "a cascade or a delete was misdetected as a TRUNCATE");
}

#[tokio::test]
async fn old_keys_of_every_type_are_deleted_regardless_of_session_settings() {
    let harness = create_trigger_harness().await;
    let columns = [
        ("BIGINT UNSIGNED", "18000000000000000001", "2"),
        ("DECIMAL(9,3) ZEROFILL", "1.5", "2"),
        ("FLOAT", "7654321.5", "0.1"),
        ("DOUBLE", "0.1e0 + 0.2e0", "1e300"),
        ("BIT(9)", "258", "1"),
        ("YEAR", "0", "2027"),
        ("VARCHAR(9) CHARSET latin1", "'crème\"'", "'b'"),
        ("ENUM('a''b', 'c')", "1", "2"),
        ("SET('a', 'b')", "3", "1"),
        ("BINARY(3)", "x'FF00'", "x'01'"),
        ("DATE", "'2018-00-09'", "'2027-01-02'"),
        ("DATETIME(3)", "'2027-01-02 03:04:05.120'", "'2027-01-02'"),
        ("TIMESTAMP(3) NULL", "'2027-01-02 03:04:05.120'", "'2027-01-02'"),
        ("TIMESTAMP NULL", "0", "'2027-01-02'"),
        ("TIME(3)", "'-100:15:02.125'", "'1:00'"),
    ];
    let join_columns =
        |format_column: &dyn Fn(usize) -> String| (0..columns.len()).map(format_column).collect::<Vec<_>>().join(", ");
    let session_settings = "SET time_zone = '+05:45', sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES'";
    harness.execute_sql(&format!(
        "{session_settings}; CREATE TABLE `o'dd é` (`i``d` INT PRIMARY KEY, {}); INSERT INTO `o'dd é` VALUES (1, {})",
        join_columns(&|index| format!("c{index} {}", columns[index].0)),
        join_columns(&|index| columns[index].1.into()),
    ))
    .await;
    let outputs: String =
        (0..columns.len()).map(|index| format!("[[redis]]\nkey = 'c{index}:{{`i``d`}}:{{c{index}}}'\n")).collect();
    harness.write_file("mappings/odd.toml", &format!("table = \"o'dd é\"\n{outputs}"));
    harness.get_redis().await;
    install_triggers(&harness).await;
    let service = harness.start_service().await;
    let keys_before = harness.list_keys("c*").await;

    harness
        .execute_sql(&format!(
            "{session_settings}; UPDATE `o'dd é` SET {}",
            join_columns(&|index| format!("c{index} = {}", columns[index].2))
        ))
        .await;
    harness.wait_until_caught_up().await;
    let keys_after = harness.list_keys("c*").await;
    assert!(
        keys_after.len() == columns.len() && keys_after.iter().all(|key| !keys_before.contains(key)),
        "{keys_before:?} {keys_after:?}"
    );
    harness
        .execute_sql(&format!(
            "{session_settings}; UPDATE `o'dd é` SET {}",
            join_columns(&|index| format!("c{index} = {}", columns[index].1))
        ))
        .await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.list_keys("c*").await, keys_before);
    harness.run_cli(&["verify"]).await.assert_success();
    assert!(!service.read_log().contains("WARN"), "{}", service.read_log());
}

#[tokio::test]
async fn external_status_table_is_polled_with_configured_statements() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(30).await;
    harness.execute_sql(
        "CREATE TABLE sync (id BIGINT AUTO_INCREMENT PRIMARY KEY, tbl VARCHAR(20), pk VARCHAR(20), done INT DEFAULT 0)",
    )
    .await;
    let statements = "select = 'SELECT id, tbl, pk FROM sync WHERE done = 0 ORDER BY id LIMIT 4'\n\
                      acknowledge = 'UPDATE sync SET done = 1 WHERE id IN (:ids)'";
    for (valid_fragment, invalid_fragment, expected_error) in
        [("tbl, pk", "tbl", "too few"), ("SET done", "SET dnoe", "dnoe"), (":ids", "1", ":ids")]
    {
        harness.write_file(
            "replicate.toml",
            &format!("{TRIGGER_SETTINGS}{}", statements.replace(valid_fragment, invalid_fragment)),
        );
        harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains(expected_error);
    }
    harness.write_file("replicate.toml", &format!("{TRIGGER_SETTINGS}{statements}"));
    let service = harness.start_service().await;
    harness.execute_sql(
        "BEGIN; INSERT INTO sync (tbl, pk) SELECT 'USERS', id FROM users WHERE id > 10;
         UPDATE users SET plan = 'pro' WHERE id > 10; DELETE FROM users WHERE id > 25; INSERT INTO users (id, name) VALUES (77, 'new');
         INSERT INTO sync (tbl, pk) VALUES ('users', 77), ('other', 1); COMMIT",
    )
    .await;
    harness.assert_converged().await;
    assert_eq!(harness.query_rows::<(u8, u64)>("SELECT done, COUNT(*) FROM sync GROUP BY done").await, [(1, 22)]);
    assert_eq!(harness.get_warm_counts("users").await, [1, 1, 1]);
    service.wait_for_log("other, which no mapping uses").await;

    harness
        .execute_sql("DELETE FROM users WHERE id = 15; INSERT INTO sync (tbl, pk) VALUES ('users', 'invalid')")
        .await;
    harness.assert_converged().await;
    harness.execute_sql("TRUNCATE users").await;
    harness.assert_converged().await;
}

/// Asserts that an installation fails without leaving a trigger if a privilege covers only the base table.
async fn assert_refused_installation_leaves_no_triggers(harness: &TestHarness) {
    let database = &harness.database;
    harness.execute_sql(&format!("GRANT CREATE, INSERT ON {database}._replicate_changes TO app")).await;
    for privilege in ["INSERT", "CREATE"] {
        harness.execute_sql(&format!("REVOKE {privilege} ON {database}.* FROM app")).await;
        let expected_error = format!("{privilege} command denied");
        harness.run_cli(&["triggers", "install"]).await.assert_exit_code(2).assert_output_contains(&expected_error);
        let sql = format!("SELECT COUNT(*) FROM information_schema.triggers WHERE trigger_schema = '{database}'");
        assert_eq!(harness.query_rows::<u64>(&sql).await, [0], "{privilege}");
        harness.execute_sql(&format!("GRANT {privilege} ON {database}.* TO app")).await;
    }
}

#[tokio::test]
async fn different_server_at_same_address_does_not_empty_target() {
    let harness = create_trigger_harness().await;
    let other_harness = create_trigger_harness().await;
    harness.set_up_users(3).await;
    assert_refused_installation_leaves_no_triggers(&harness).await;
    install_triggers(&harness).await;
    let service = harness.start_service().await;
    harness.create_database(&other_harness.mysql).await;
    let database = &harness.database;
    other_harness
        .execute_sql(&format!("GRANT ALL ON {database}.* TO app; CREATE TABLE {database}.users (id INT PRIMARY KEY)"))
        .await;
    let url = format!("mysql://app:secret@127.0.0.1:{}/{database}", other_harness.mysql.port());
    harness.run_cli(&["triggers", "install", "--source", &url]).await.assert_success();

    harness.mysql_proxy.set_upstream(Some(other_harness.mysql.port()));
    service.wait_for_output().await.assert_exit_code(3).assert_output_contains("--accept-source");
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn mariadb_under_new_address_continues_without_reload() {
    let build_options = |extra_args: &[String]| MysqlOptions {
        version: Some("mariadb".into()),
        enable_gtid: false,
        args: [&["--server-id=1".to_owned(), "--log-bin-trust-function-creators".to_owned()], extra_args].concat(),
    };
    let mut harness = TestHarness::with_mysql_options(build_options(&[])).await;
    configure_triggers(&harness).await;
    harness.set_up_users(3).await;
    install_triggers(&harness).await;
    harness.run_until_caught_up().await;
    harness.execute_sql(&format!("DELETE FROM users WHERE id = 3; DROP USER {USER}")).await;

    // The host name and the port are equal parts of the server's identity, and only the port can be set.
    let old_server = harness.mysql.clone();
    old_server.stop().await;
    let data_directory = format!("--datadir={}", old_server.dir().join("data").display());
    harness.mysql = Mysql::start(build_options(&[data_directory])).await.unwrap().into();
    harness.mysql_proxy.set_upstream(Some(harness.mysql.port()));
    let _service = harness.start_service().await;
    harness.execute_sql("UPDATE users SET plan = 'pro'").await;
    harness.assert_converged().await;
    assert_eq!(harness.get_warm_counts("users").await, [1, 1, 1]);
}

#[tokio::test]
async fn ignored_update_changes_no_entry_and_publishes_no_message() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(3).await;
    harness.execute_sql("ALTER TABLE users ADD UNIQUE (name)").await;
    harness.write_mapping("names", "table = 'users'\ninclude = ['id']\n[[redis]]\nkey = 'name:{name}'").await;
    harness.write_mapping("log", "table = 'users'\n[[redis]]\nkey = 'log'\ntype = 'stream'").await;
    install_triggers(&harness).await;
    let _service = harness.start_service().await;
    harness
        .execute_sql(
            "UPDATE IGNORE users SET id = 2 WHERE id = 1; UPDATE IGNORE users SET name = 'name 2' WHERE id = 3",
        )
        .await;
    harness.assert_converged().await;
    assert_eq!(harness.query_redis::<u32>(&["XLEN", "log"]).await, 0);
    harness.execute_sql("UPDATE IGNORE users SET name = 'same'").await;
    harness.assert_converged().await;
    assert_eq!(harness.query_redis::<u32>(&["XLEN", "log"]).await, 1);
}

#[tokio::test]
async fn verify_acknowledges_no_pending_change() {
    let harness = create_trigger_harness().await;
    harness.set_up_users(3).await;
    install_triggers(&harness).await;
    harness.run_until_caught_up().await;
    harness.execute_sql("DELETE FROM users WHERE id = 3").await;
    harness.run_cli(&["verify"]).await.assert_exit_code(1).assert_output_contains("extra: user:3");
    assert_eq!(count_pending_changes(&harness).await, 1);
}
