//! Tests DDL that rewrites values, or that changes the keys and foreign keys on which an output relies.

use crate::harness::TestHarness;

#[tokio::test]
async fn modify_that_rewrites_values_refreshes_the_output() {
    let harness = TestHarness::new().await;
    harness
        .execute_sql(
            "CREATE TABLE items (id INT PRIMARY KEY, ratio DOUBLE(9,4), price DECIMAL(6,2), weight DOUBLE,
                label VARCHAR(200), mood ENUM('a', 'b😁'), serial_number INT NOT NULL UNIQUE, at TIMESTAMP NULL,
                day DATE AS (DATE(at)) STORED);
             SET time_zone = '+00:00';
             INSERT INTO items VALUES (1, 1.2345, -4.25, -1.5, REPEAT('é', 200), 2, 0, '2024-01-01 23:00:00', DEFAULT)",
        )
        .await;
    let columns = ["ratio", "price", "weight", "label", "mood", "serial_number", "day"];
    // Each column has its own output, so that the refresh of one cannot hide a missing refresh of another.
    for column in columns {
        let mapping = format!("table = 'items'\ninclude = ['{column}']\n[[redis]]\nkey = '{column}:{{id}}'");
        harness.write_mapping(column, &mapping).await;
    }
    harness.run_until_caught_up().await;
    harness
        .execute_sql(
            "SET sql_mode = '', time_zone = '+05:45';
             ALTER TABLE items MODIFY ratio DOUBLE(9,2), MODIFY price DECIMAL(6,2) UNSIGNED, ALGORITHM = COPY;
             ALTER TABLE items MODIFY weight DOUBLE UNSIGNED, MODIFY label TINYTEXT, ALGORITHM = COPY;
             ALTER TABLE items MODIFY mood ENUM('a', 'b😂'), MODIFY serial_number INT NOT NULL AUTO_INCREMENT",
        )
        .await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;

    // Adding a foreign key copies the table, which computes `day` again.
    harness
        .execute_sql(
            "CREATE TABLE parents (id INT PRIMARY KEY); INSERT INTO parents VALUES (1); SET time_zone = '+00:00';
             ALTER TABLE items ADD FOREIGN KEY (id) REFERENCES parents (id)",
        )
        .await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn backlog_of_harmless_ddl_causes_no_warm() {
    let harness = TestHarness::new().await;
    harness
        .execute_sql(
            "CREATE TABLE teams (id INT PRIMARY KEY); INSERT INTO teams VALUES (1);
             CREATE TABLE users (id INT PRIMARY KEY AUTO_INCREMENT, email VARCHAR(20) NOT NULL UNIQUE,
                 balance DECIMAL(8,2) UNSIGNED, bio TEXT, team_id INT,
                 FOREIGN KEY (team_id) REFERENCES teams (id) ON DELETE CASCADE);
             INSERT INTO users VALUES (1, 'a', 0, 'text', 1)",
        )
        .await;
    let mapping = "table = 'users'\ninclude = ['id', 'balance', 'bio']\n[[redis]]\nkey = 'user:{email}'";
    harness.write_mapping("users", mapping).await;
    harness.run_until_caught_up().await;
    for ddl in [
        "CREATE INDEX by_balance ON users (balance)",
        "ALTER TABLE users MODIFY email VARCHAR(100) NOT NULL",
        "DROP INDEX by_balance ON users",
        "ALTER TABLE users MODIFY email VARCHAR(255) NOT NULL COMMENT 'login'",
        "ALTER TABLE users MODIFY balance DECIMAL(10,2) UNSIGNED COMMENT 'wider', MODIFY bio MEDIUMTEXT",
        "ALTER TABLE users MODIFY id BIGINT NOT NULL AUTO_INCREMENT",
        "ALTER TABLE teams ADD name VARCHAR(9); ALTER TABLE teams ADD INDEX (name), ADD settings JSON",
        "CREATE TABLE IF NOT EXISTS users (id INT); OPTIMIZE TABLE users; ANALYZE TABLE users",
        "CREATE TABLE plans (id INT PRIMARY KEY)",
        "ALTER TABLE users ADD plan_id INT, ADD FOREIGN KEY (plan_id) REFERENCES plans (id) ON DELETE SET NULL",
        "ALTER TABLE users ENGINE = InnoDB, ADD created_at DATETIME(3) NOT NULL DEFAULT CURRENT_TIMESTAMP(3)",
    ] {
        harness.execute_sql(&format!("{ddl}; UPDATE users SET balance = balance + 1")).await;
    }
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!(harness.get_warm_counts("users").await, [1]);
}

#[tokio::test]
async fn duplicate_while_unique_index_is_absent_loses_no_entry() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(20) NOT NULL UNIQUE)").await;
    harness.execute_sql("INSERT INTO users VALUES (1, 'a')").await;
    harness.write_mapping("by_email", "table = 'users'\n[[redis]]\nkey = 'email:{email}'").await;
    harness.write_mapping("by_id", "table = 'users'\n[[redis]]\nkey = 'id:{id}'").await;
    harness.run_until_caught_up().await;
    for (drop_index, add_index) in [
        ("ALTER TABLE users DROP INDEX email", "ALTER TABLE users ADD UNIQUE (email)"),
        ("DROP INDEX email ON users", "CREATE UNIQUE INDEX email ON users (email)"),
        ("ALTER TABLE users DROP KEY email", "ALTER TABLE users MODIFY email VARCHAR(20) NOT NULL UNIQUE"),
    ] {
        let duplicate = "INSERT INTO users VALUES (2, 'a'); DELETE FROM users WHERE id = 2";
        harness.execute_sql(&format!("{drop_index}; {duplicate}; {add_index}")).await;
        harness.run_until_caught_up().await;
        harness.assert_targets_match_source().await;
    }
    assert_eq!(harness.get_warm_counts("by_id").await, [1]);
}

#[tokio::test]
async fn cascade_in_backlog_is_followed_despite_later_ddl() {
    const ADD_FOREIGN_KEY: &str =
        "ALTER TABLE child# ADD CONSTRAINT fk# FOREIGN KEY (parent_id) REFERENCES parent# (id) ON DELETE CASCADE";
    const DROP_FOREIGN_KEY: &str = "ALTER TABLE child# DROP FOREIGN KEY fk#";
    const DELETE_PARENT: &str = "DELETE FROM parent# WHERE id = 1";
    const RENAME_PARENT: &str = "RENAME TABLE parent# TO renamed#";
    // Each case has the statements before the first run, and those that are executed while the service is stopped.
    let cases: [(&str, &[&str]); 8] = [
        (ADD_FOREIGN_KEY, &[DELETE_PARENT, RENAME_PARENT]),
        (ADD_FOREIGN_KEY, &[RENAME_PARENT, "DELETE FROM renamed# WHERE id = 1", "ALTER TABLE renamed# RENAME parent#"]),
        (ADD_FOREIGN_KEY, &[DELETE_PARENT, "ALTER TABLE parent# CHANGE id code INT NOT NULL"]),
        (ADD_FOREIGN_KEY, &[DELETE_PARENT, DROP_FOREIGN_KEY, "DROP TABLE parent#"]),
        (ADD_FOREIGN_KEY, &[DELETE_PARENT, "SET foreign_key_checks = 0; DROP TABLE parent#"]),
        (ADD_FOREIGN_KEY, &[DROP_FOREIGN_KEY, "SET foreign_key_checks = 0", DELETE_PARENT, ADD_FOREIGN_KEY]),
        ("DO 0", &[ADD_FOREIGN_KEY, DELETE_PARENT, DROP_FOREIGN_KEY]),
        ("DO 0", &[ADD_FOREIGN_KEY, DELETE_PARENT, RENAME_PARENT]),
    ];
    let harness = TestHarness::new().await;
    for (index, (setup, _)) in cases.iter().enumerate() {
        let statements = format!(
            "CREATE TABLE parent# (id INT PRIMARY KEY); INSERT INTO parent# VALUES (1), (2);
             CREATE TABLE child# (id INT PRIMARY KEY, parent_id INT); INSERT INTO child# VALUES (1, 1), (2, 2); {setup}"
        );
        harness.execute_sql(&statements.replace('#', &index.to_string())).await;
        let mapping = format!("table = 'child{index}'\n[[redis]]\nkey = 'child{index}:{{id}}'");
        harness.write_mapping(&format!("child{index}"), &mapping).await;
    }
    harness.run_until_caught_up().await;
    for (index, (_, backlog)) in cases.iter().enumerate() {
        harness.execute_sql(&backlog.join("; ").replace('#', &index.to_string())).await;
    }
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;

    harness.execute_sql("DELETE FROM renamed0; DELETE FROM parent1; DELETE FROM parent2; DELETE FROM renamed7").await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}
