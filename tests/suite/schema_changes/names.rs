//! Tests that the tables in DDL are found in every character set, letter case and choice of name.

use mysql_async::prelude::Queryable;
use replicate::internal::source::mysql::{
    ddl::{Ddl, Statement, classify_statement},
    tokens::Dialect,
};

use crate::harness::{TestHarness, servers::mysql::MysqlOptions};

/// Creates `table` with one row, and maps it under the name `mapping`.
async fn set_up_table(harness: &TestHarness, table: &str, mapping: &str) {
    let statements = format!(
        "CREATE TABLE `{table}` (id INT PRIMARY KEY, label VARCHAR(20)); INSERT INTO `{table}` VALUES (1, '{mapping}')"
    );
    harness.execute_sql(&statements).await;
    harness.write_mapping(mapping, &format!("table = '{table}'\n[[redis]]\nkey = '{mapping}:{{id}}'")).await;
}

/// Executes `sql` from a client whose character set is `charset`.
async fn execute_in_charset(harness: &TestHarness, charset: &str, sql: &str) {
    let mut session = harness.open_session().await;
    let conversion = format!("SELECT CAST(CONVERT(_utf8mb4 X'{}' USING {charset}) AS BINARY)", hex::encode(sql));
    let encoded_sql: Vec<u8> = session.query_first(conversion).await.unwrap().unwrap();
    session.query_drop(format!("SET NAMES {charset}")).await.unwrap();
    session.query_drop(encoded_sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
}

#[tokio::test]
async fn ddl_is_decoded_in_the_client_character_set() {
    // The sjis and big5 names end in the byte of a backslash, and the cp932 name in the byte of a backtick.
    let cases =
        [("gbk", "图片"), ("sjis", "表"), ("big5", "功"), ("cp932", "チ"), ("latin1", "café"), ("koi8r", "стол")];
    let harness = TestHarness::new().await;
    for (charset, table) in cases {
        set_up_table(&harness, table, charset).await;
    }
    let _service = harness.start_service().await;
    for (charset, table) in cases {
        execute_in_charset(&harness, charset, &format!("ALTER TABLE {table} COMMENT '{table}', ADD INDEX (label)"))
            .await;
        execute_in_charset(&harness, charset, &format!("TRUNCATE {table}")).await;
    }
    harness.assert_converged().await;
    for (charset, _) in cases {
        assert_eq!(harness.get_warm_counts(charset).await, [2], "{charset}");
    }

    // The server writes the text of a DROP itself.
    for (charset, table) in cases {
        execute_in_charset(&harness, charset, &format!("DROP TABLE {table}")).await;
    }
    harness.run_cli(&["wait"]).await.assert_exit_code(1);
    for (charset, _) in cases {
        assert_eq!(harness.get_output_status(charset, "state").await, ["stopped"], "{charset}");
    }
}

#[tokio::test]
async fn every_keyword_that_can_name_a_table_is_recognized() {
    const SYNTAX_ERROR: u16 = 1064;
    let harness = TestHarness::new().await;
    let mut keywords = Vec::from(["wait", "nowait", "tables", "quick", "local"].map(String::from));
    if harness.mysql.is_mariadb() || harness.mysql.is_mysql_at_least(8, 0) {
        keywords.extend(harness.query_rows::<String>("SELECT word FROM information_schema.keywords").await);
    }
    let dialect = Dialect { is_mariadb: harness.mysql.is_mariadb(), ..Dialect::default() };
    let templates = [
        "RENAME TABLE ? TO a",
        "RENAME TABLE a TO ?",
        "DROP TABLE ?",
        "TRUNCATE ?",
        "ALTER TABLE ? RENAME a",
        "ALTER TABLE a RENAME ?",
    ];
    let mut session = harness.open_session().await;
    for keyword in &keywords {
        for sql in templates.map(|template| template.replace('?', keyword)) {
            if let Statement::Ddl(Ddl::Tables(effects)) = classify_statement(&sql, "shop", dialect)
                && effects.iter().any(|effect| effect.table.table == *keyword)
            {
                continue;
            }
            let result = session.query_drop(&sql).await;
            let is_invalid = matches!(&result, Err(mysql_async::Error::Server(error)) if error.code == SYNTAX_ERROR);
            assert!(is_invalid, "`{sql}` is valid, but its table is not recognized: {result:?}");
        }
    }

    set_up_table(&harness, "wait", "first").await;
    set_up_table(&harness, "nowait", "second").await;
    harness.run_until_caught_up().await;
    harness.execute_sql("RENAME TABLE wait TO tables, nowait TO wait, tables TO nowait").await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn names_are_case_insensitive_with_lower_case_table_names() {
    // MySQL 8 accepts this setting only when it initializes a data directory.
    let args = vec!["--lower-case-table-names=1".to_owned()];
    let options = MysqlOptions { version: Some("mariadb".into()), args, ..Default::default() };
    let harness = TestHarness::with_mysql_options(options).await;
    // `str::to_lowercase` would end the second name with a final sigma.
    for (table, mapping) in [("cart", "latin"), ("οδοσ", "greek")] {
        set_up_table(&harness, table, mapping).await;
    }
    harness.run_until_caught_up().await;
    harness.execute_sql(&format!("TRUNCATE {}.Cart; TRUNCATE ΟΔΟΣ", harness.database.to_uppercase())).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}
