//! Tests that `init` generates settings and mappings from connection URLs, and that they pass `check`.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use bson::doc;
use serde_json::{Value as Json, json};

use crate::{
    harness::{
        TestHarness,
        binary::{self, Service},
        servers::mysql::PASSWORD,
    },
    release_artifacts::is_valid_against_schema,
};

async fn create_harness_with_both_targets() -> TestHarness {
    let harness = TestHarness::new().await;
    harness.get_redis().await;
    harness.get_mongo_database().await;
    fs::remove_dir(harness.resolve_path("mappings")).unwrap();
    harness
}

/// Builds a `replicate` command whose environment contains no connection URL.
fn build_command_without_urls(harness: &TestHarness, args: &[&str]) -> Command {
    let mut command = binary::build_command();
    command.args(args).current_dir(harness.resolve_path(""));
    command
}

/// Returns the contents of every file in the test directory, keyed by relative path.
fn read_all_files(harness: &TestHarness) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    let mut paths = vec![harness.resolve_path("")];
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else {
            let name = path.strip_prefix(harness.resolve_path("")).unwrap().display().to_string();
            files.insert(name, fs::read_to_string(path).unwrap());
        }
    }
    files
}

/// Returns the value at the JSON pointer `field` of each item in `list`, keyed by unqualified table name.
fn index_by_table(list: &Json, field: &str) -> BTreeMap<String, String> {
    let build_entry = |item: &Json| {
        let table = item["table"].as_str().unwrap().split_once('.').unwrap().1;
        (table.to_owned(), item.pointer(field).and_then(Json::as_str).unwrap_or_default().to_owned())
    };
    list.as_array().unwrap().iter().map(build_entry).collect()
}

fn list_table_names(list: &Json) -> Vec<String> {
    index_by_table(list, "").into_keys().collect()
}

#[tokio::test]
async fn init_generates_runnable_configuration_without_secrets() {
    let harness = create_harness_with_both_targets().await;
    harness.execute_sql(
        "CREATE TABLE users (id INT PRIMARY KEY, name TEXT, passwordHash TEXT, password_changed_at DATE, card_id INT,
             hint CHAR(9) AS (LEFT(passwordHash, 9)));
         CREATE TABLE sessions (token VARCHAR(40) PRIMARY KEY, user_id INT);
         CREATE TABLE people (ssn CHAR(11) PRIMARY KEY, badge INT NOT NULL UNIQUE);
         CREATE TABLE grants (provider VARCHAR(9), token VARCHAR(40), PRIMARY KEY (provider, token));
         CREATE TABLE log (line TEXT); CREATE TABLE maybe (code INT UNIQUE); CREATE TABLE salts (salt INT PRIMARY KEY);
         CREATE VIEW names AS SELECT name FROM users;
         INSERT INTO users (id, name, passwordHash, password_changed_at, card_id) VALUES (7, 'Ann', 'hush-1', '2027-01-02', 3);
         INSERT INTO sessions VALUES ('hush-2', 7); INSERT INTO people VALUES ('hush-3', 12);
         INSERT INTO grants VALUES ('a', 'hush-4'), ('a|b', 'hush-4')",
    )
    .await;
    harness.query_redis::<()>(&["ACL", "SETUSER", "app", "on", ">p@ss#/w", "~*", "&*", "+@all"]).await;
    let source_url = harness.source_url();
    let redis_url = harness.redis_url().replace("//", "//app:p@ss#/w@");
    let mongo_url = harness.mongo_url();

    let mut init_command = build_command_without_urls(
        &harness,
        &["init", "--source", &source_url, "--redis", &redis_url, "--mongo", &mongo_url],
    );
    let outcome = Service::spawn(&mut init_command)
        .wait_for_output()
        .await
        .assert_success()
        .assert_output_excludes(PASSWORD)
        .assert_output_excludes("p@ss");
    let outcome = outcome
        .assert_output_contains("export MYSQL_PASSWORD=")
        .assert_output_contains("export REDIS_PASSWORD=")
        .assert_output_excludes("MONGO_PASSWORD");
    let outcome = outcome
        .assert_output_contains("commented out `passwordHash`")
        .assert_output_contains("log: it has no primary key")
        .assert_output_contains("unique keys allow NULL");
    outcome
        .assert_output_contains("names: it is a view")
        .assert_output_contains("salts may be a secret")
        .assert_output_contains("check` passes");
    harness.assert_nothing_written().await;
    let files = read_all_files(&harness);
    assert!(files.values().all(|text| !text.contains(PASSWORD) && !text.contains("p%40ss")), "{files:#?}");
    assert!(files["mappings/users.toml"].starts_with("#:schema ./.schema.json\ntable = \"users\"\n"));
    assert_eq!(files["mappings/.schema.json"], harness.run_cli(&["schema"]).await.assert_success().stdout);

    Service::spawn(&mut build_command_without_urls(&harness, &["check"]))
        .wait_for_output()
        .await
        .assert_exit_code(2)
        .assert_output_contains("MYSQL_PASSWORD");
    for arg in ["check", "--until-caught-up", "verify"] {
        let mut command = build_command_without_urls(&harness, &[arg]);
        Service::spawn(command.env("MYSQL_PASSWORD", PASSWORD).env("REDIS_PASSWORD", "p@ss#/w"))
            .wait_for_output()
            .await
            .assert_success();
    }
    let mut fields: Vec<String> = harness.query_redis(&["HKEYS", "users:7"]).await;
    fields.sort();
    assert_eq!(fields, ["card_id", "id", "name", "password_changed_at"]);
    let digest: Vec<String> = harness.query_rows("SELECT SHA2('hush-2', 256)").await;
    assert_eq!(harness.get_hash_field(&format!("sessions:{}", digest[0]), "user_id").await.unwrap(), "7");
    assert_eq!(harness.find_documents("sessions").await, [doc! { "_id": &digest[0], "user_id": 7 }]);
    assert_eq!(harness.find_documents("people").await, [doc! { "_id": 12, "badge": 12 }]);
    let keys = harness.list_keys("*").await;
    let grants = harness.find_documents("grants").await;
    assert_eq!((keys.len(), grants.len()), (5, 2));
    let target_contents = format!("{keys:?} {grants:?} {:?}", harness.find_documents("users").await);
    assert!(!target_contents.contains("hush"), "{target_contents}");
}

#[tokio::test]
async fn special_characters_in_names_produce_valid_non_overlapping_mappings() {
    let harness = create_harness_with_both_targets().await;
    let long_name = "é".repeat(45);
    let longer_name = "é".repeat(46);
    let tables = [
        "a",
        "a:b",
        "a_b",
        "a b",
        "A",
        "a.b",
        "../up",
        "/root",
        "it's \"so\"",
        "{x}",
        "`t`",
        "back\\slash",
        "über",
        "表",
        "select",
        "replicate",
        "_replicate_x",
        "system.users",
        "$x",
        ".hidden",
        "#x",
        " lead",
        "new\nline",
        "--",
        &long_name,
        &longer_name,
    ];
    let quote_identifier = |name: &str| format!("`{}`", name.replace('`', "``"));
    let mut sql = String::new();
    for table in tables.map(quote_identifier) {
        sql += &format!("CREATE TABLE {table} (k VARCHAR(9) PRIMARY KEY); INSERT INTO {table} VALUES ('b:1'), ('1');");
    }
    let columns =
        ["_id", "id", "a.b", "a_b", "$x", "{y}", "`z`", "it's \"", " lead", "null", "1e3", "é", "c:\\", "_table"];
    let key_columns = columns.map(quote_identifier).join(", ");
    let definitions = columns.map(|name| quote_identifier(name) + " INT, ").concat();
    sql += &format!(
        "CREATE TABLE wide ({definitions} `pass\nword = 1` TEXT, PRIMARY KEY ({key_columns}));
         INSERT INTO wide VALUES ({0}1, 'hush'), ({0}2, 'hush');
         CREATE TABLE own_id (_id INT PRIMARY KEY); INSERT INTO own_id VALUES (1), (2);
         CREATE TABLE pairs (`case` VARCHAR(9), `current_date` VARCHAR(9), at DATETIME, PRIMARY KEY (`case`, `current_date`, at));
         INSERT INTO pairs VALUES ('a:b', 'c', '2027-01-02'), ('a', 'b:c', '2027-01-02');
         CREATE TABLE `a*` (id INT PRIMARY KEY)",
        "0, ".repeat(columns.len() - 1)
    );
    harness.execute_sql(&sql).await;

    let report = harness.run_cli(&["init", "--json"]).await.assert_success().parse_json();
    let written = index_by_table(&report["written"], "/file");
    let skipped = index_by_table(&report["left_out"], "/why/message");
    assert_eq!((&report["ok"], written.len(), skipped.len()), (&json!(true), tables.len() + 3, 1), "{report:#}");
    assert!(skipped["a*"].contains("wildcard"));
    assert_eq!(written["a_b"], "mappings/a_b.toml");
    assert_eq!(written["replicate"], format!("mappings/{}_replicate.toml", harness.database));
    let mut files = read_all_files(&harness);
    assert!(files.remove("replicate.toml").and(files.remove("mappings/.schema.json")).is_some());
    assert_eq!(files.len(), written.len());
    for path in written.values() {
        assert_eq!(PathBuf::from(path).parent().unwrap().to_str(), Some("mappings"));
        assert!(is_valid_against_schema(&toml::from_str(&files[path]).unwrap()), "{}", files[path]);
    }

    harness.run_until_caught_up().await;
    assert_eq!(harness.list_keys("*").await.len(), 2 * written.len());
    for path in written.values() {
        let name = path.trim_start_matches("mappings/").trim_end_matches(".toml");
        assert_eq!(harness.find_documents(name).await.len(), 2, "{name}");
    }
    assert_eq!(harness.find_documents("own_id").await[0], doc! { "_id": 1, "id": 1 });
    assert_eq!(harness.find_documents("wide").await[0].len(), 1 + columns.len());
    assert_eq!(
        self::list_table_names(&harness.run_cli(&["init", "--json"]).await.assert_success().parse_json()["written"]),
        [""; 0]
    );
}

#[tokio::test]
async fn second_run_adds_only_missing_mappings() {
    let harness = TestHarness::new().await;
    harness.get_redis().await;
    let build_create_table = |table| format!("CREATE TABLE {table} (id INT PRIMARY KEY);");
    harness
        .execute_sql(&["users", "orders", "log_1", "log_2", "tags", "cached"].map(build_create_table).concat())
        .await;
    let run_init = async |args: &[&str]| {
        harness
            .run_cli(&[&["init", "--json", "--config", "etc/new.toml"], args].concat())
            .await
            .assert_success()
            .parse_json()
    };

    let first_report = run_init(&["--name", "billing", "--tables", "log_*, users"]).await;
    assert_eq!(list_table_names(&first_report["written"]), ["log_1", "log_2", "users"]);
    assert_eq!(first_report["settings"]["export"][0]["name"], "MYSQL_PASSWORD");
    assert!(read_all_files(&harness)["etc/new.toml"].contains("name = \"billing\""));
    assert!(!read_all_files(&harness)["mappings/users.toml"].contains("[[mongo]]"));

    // Occupy the file name of `orders` and the key template of `tags`, and add an external key that `cached` matches.
    fs::remove_file(harness.resolve_path("mappings/users.toml")).unwrap();
    harness.write_file("mappings/Orders.toml", "table = 'users'\n[[redis]]\nkey = 'tags:{id}'\n");
    harness.query_redis::<()>(&["SET", "cached:1", "external"]).await;
    harness.get_mongo_database().await;
    let files_before = read_all_files(&harness);
    let second_report = run_init(&[]).await;
    let expected_files =
        ["cached", "orders", "tags"].map(|table| (table.into(), format!("mappings/{}_{table}.toml", harness.database)));
    assert_eq!(index_by_table(&second_report["written"], "/file"), expected_files.into());
    assert!(index_by_table(&second_report["written"], "/notes/0")["cached"].contains("already holds entries"));
    assert_eq!(index_by_table(&second_report["already_mapped"], "/mapping")["users"], "Orders");
    assert!(second_report["settings"]["lacks"].as_str().unwrap().starts_with("[targets.mongo]"));
    let files_after = read_all_files(&harness);
    assert!(files_before.iter().all(|(path, text)| files_after[path] == *text));
    assert_eq!(files_after.len(), files_before.len() + 3);

    assert_eq!(list_table_names(&run_init(&[]).await["written"]), [""; 0]);
    assert_eq!(read_all_files(&harness), files_after);
}

#[tokio::test]
async fn tables_of_other_databases_get_database_prefix() {
    let harness = TestHarness::new().await;
    let other_harness = TestHarness::new().await;
    harness.get_mongo_database().await;
    harness.create_users_table(1).await;
    other_harness.create_users_table(2).await;
    harness
        .run_cli(&["init", "--tables", "users", "--tables", &format!("{}.*", other_harness.database)])
        .await
        .assert_success();
    harness.run_until_caught_up().await;
    assert_eq!(harness.find_documents("users").await.len(), 1);
    assert_eq!(harness.find_documents(&format!("{}_users", other_harness.database)).await.len(), 2);
}

#[tokio::test]
async fn failed_init_writes_no_files() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.execute_sql("CREATE TABLE log (line TEXT)").await;
    let assert_init_fails = async |args: &[&str], expected_error: &str| {
        harness
            .run_cli(&[&["init"], args].concat())
            .await
            .assert_exit_code(2)
            .assert_output_contains(expected_error)
            .assert_output_excludes(PASSWORD);
    };
    assert_init_fails(&[], "there is no target").await;
    harness.get_redis().await;
    assert_init_fails(&["--tables", "users,usres"], &format!("did you mean `{}.users`", harness.database)).await;
    assert_init_fails(&["--tables", "a.b.c"], "at most two parts").await;
    assert_init_fails(&["--tables", "log"], "no primary key").await;
    assert_init_fails(&["--tables", "my*.user"], "no table that matches").await;
    assert_init_fails(&["--source", &harness.mysql.url("")], "names no database").await;
    assert_init_fails(&["--source", &harness.mysql.url("absent")], "check the database's name").await;
    assert_init_fails(&["--mongo", &harness.redis_url()], "is incompatible with").await;
    assert_init_fails(&["--source", &harness.redis_url().replace("redis:", "stomp:")], "needs a MySQL source").await;
    assert_init_fails(&["--mappings", "."], "would be read as a mapping").await;
    harness.redis_proxy.set_upstream(None);
    assert_init_fails(&[], "check the URL").await;
    assert_eq!(read_all_files(&harness), BTreeMap::new());
}

#[tokio::test]
async fn remaining_check_errors_are_reported() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.write_mapping("stale", "table = 'gone'\n[[redis]]\nkey = 'gone:{id}'\n").await;
    harness
        .run_cli(&["init"])
        .await
        .assert_exit_code(1)
        .assert_output_contains("wrote mappings/users.toml")
        .assert_output_contains("does not pass yet")
        .assert_output_contains("stale.toml:1");
}

#[tokio::test]
async fn trigger_mode_maps_all_tables_except_status_table() {
    let harness = TestHarness::new().await;
    harness.get_redis().await;
    harness.create_users_table(1).await;
    harness.write_file("replicate.toml", "[source]\nmode = 'triggers'\nstatus_table = 'noted'\n");
    harness
        .set_env("REPLICATE_SOURCE", &format!("mysql://root@127.0.0.1:{}/{}", harness.mysql.port(), harness.database));
    harness
        .run_cli(&["init"])
        .await
        .assert_exit_code(1)
        .assert_output_contains("wrote mappings/users.toml")
        .assert_output_contains("triggers install");
    harness.run_cli(&["triggers", "install"]).await.assert_success();
    let report = harness.run_cli(&["init", "--json"]).await.assert_success().parse_json();
    let status_tables: Vec<String> = harness.query_rows("SHOW TABLES LIKE 'noted%'").await;
    assert_eq!(status_tables.len(), 2);
    assert_eq!((list_table_names(&report["left_out"]), list_table_names(&report["written"])), (status_tables, vec![]));
}
