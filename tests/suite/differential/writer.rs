//! Executes generated statements on the source, and records them.

use mysql_async::{Conn, Error, prelude::Queryable};

use super::{
    catalog::{Table, load_catalog},
    dialect::Dialect,
    schema::{Generator, quote, quote_list},
};
use crate::harness::{TestHarness, source::execute_statements};

const SYNTAX_ERROR: u16 = 1064;
const INITIAL_ROW_COUNT: u8 = 14;

pub struct Writer {
    pub generator: Generator,
    session: Conn,
    /// A session with fixed settings, for queries.
    pub reader: Conn,
    database: String,
    /// Every statement that the server received, as SQL.
    pub history: Vec<String>,
    /// The number of generated statements that the server executed without an error.
    pub executed_count: u64,
    pub rejected_count: u64,
}

impl Writer {
    pub async fn connect(harness: &TestHarness, generator: Generator) -> Self {
        let mut reader = harness.open_session().await;
        execute_statements(&mut reader, "SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00'").await;
        Self {
            generator,
            session: harness.open_session().await,
            reader,
            database: harness.database.clone(),
            history: Vec::new(),
            executed_count: 0,
            rejected_count: 0,
        }
    }

    pub async fn create_schema(&mut self) {
        if self.generator.server.is_mariadb() {
            self.configure("SET system_versioning_alter_history = KEEP").await;
        }
        let row_metadata = self.generator.choose(&["MINIMAL", "MINIMAL", "FULL"]);
        if self.generator.server.is_mariadb() || self.generator.server.is_mysql_at_least(8, 0) {
            self.configure(&format!("SET GLOBAL binlog_row_metadata = {row_metadata}")).await;
        }
        self.restore_mapped_tables().await;
        self.configure("SET foreign_key_checks = 0").await;
        for name in self.generator.table_names.clone() {
            if !self.generator.is_one_in(4) {
                let statement = self.generator.generate_add_foreign_key(&name);
                self.execute_ddl(&[statement]).await;
            }
        }
        self.configure("SET foreign_key_checks = 1").await;
    }

    /// Executes DML with up to three DDL steps in it. Afterwards, every mapping's tables, columns and keys exist.
    pub async fn execute_round(&mut self) {
        let logging_setting = match self.generator.rng.u8(..32) {
            0..3 => Some("binlog_row_image = MINIMAL"),
            3 => Some("binlog_row_image = NOBLOB"),
            4 => Some("binlog_format = STATEMENT"),
            _ => None,
        };
        if let Some(setting) = logging_setting {
            self.configure(&format!("SET {setting}")).await;
        }
        self.execute_dml().await;
        for _ in 0..self.generator.choose(&[0, 0, 1, 1, 1, 2, 3]) {
            let checks_foreign_keys = self.generator.rng.bool();
            self.configure(&format!("SET foreign_key_checks = {checks_foreign_keys}")).await;
            let statements = self.generator.generate_ddl();
            self.execute_ddl(&statements).await;
            self.configure("SET foreign_key_checks = 1").await;
            self.execute_dml().await;
        }
        if logging_setting.is_some() {
            self.configure("SET binlog_row_image = FULL, binlog_format = ROW").await;
        }
        self.restore_mapped_tables().await;
    }

    async fn execute_dml(&mut self) {
        for _ in 0..self.generator.rng.u8(..7) {
            for statement in self.generator.generate_dml() {
                self.execute(&statement).await;
            }
        }
    }

    async fn execute_ddl(&mut self, statements: &[String]) {
        for statement in statements {
            self.execute(statement).await;
        }
        self.generator.catalog = load_catalog(&mut self.reader).await;
    }

    /// Restores what the mappings need. A table that the server refuses to alter is created again.
    async fn restore_mapped_tables(&mut self) {
        for name in self.generator.table_names.clone() {
            let mut statements = self.generate_repairs(&name);
            if statements.is_empty() {
                continue;
            }
            self.configure("SET foreign_key_checks = 0").await;
            for _ in 0..5 {
                self.execute_ddl(&statements).await;
                if self.generate_repairs(&name).is_empty() {
                    break;
                }
                statements = self.generate_recreation(&name);
            }
            assert!(self.generate_repairs(&name).is_empty(), "cannot create {name}:\n{}", self.history.join("\n"));
            let table = self.generator.catalog[&name].clone();
            if statements.iter().any(|statement| statement.starts_with("CREATE")) {
                let insert = self.generator.generate_insert("INSERT IGNORE", &table, INITIAL_ROW_COUNT);
                self.execute(&insert).await;
            }
            self.configure("SET foreign_key_checks = 1").await;
        }
    }

    fn generate_repairs(&mut self, name: &str) -> Vec<String> {
        let Some(table) = self.generator.catalog.get(name).cloned() else {
            return vec![self.generator.generate_create_table(name)];
        };
        let roles = self.generator.roles.clone();
        let name = quote(name);
        let mut statements = Vec::new();
        for column in roles.list_columns().into_iter().filter(|column| table.find_column(column).is_none()) {
            statements.push(format!(
                "ALTER TABLE {name} ADD {} {}",
                quote(column),
                self.generator.generate_type(column)
            ));
        }
        if !table.indexes.contains_key("PRIMARY") {
            let key = quote_list(&roles.primary_key);
            let duplicates = format!("SELECT {key} FROM {name} GROUP BY {key} HAVING COUNT(*) > 1");
            statements.push(format!("DELETE FROM {name} WHERE ({key}) IN (SELECT * FROM ({duplicates}) AS d)"));
            statements.push(format!("ALTER TABLE {name} ADD PRIMARY KEY ({key})"));
        }
        if self.generator.unique_code_tables.contains(&table.name) && !table.has_unique_index(&roles.code) {
            let code = quote(&roles.code);
            let id = quote(roles.id());
            let originals = format!("SELECT {code} AS c, MIN({id}) AS i FROM {name} GROUP BY {code}");
            statements
                .push(format!("DELETE FROM {name} WHERE ({code}, {id}) NOT IN (SELECT * FROM ({originals}) AS o)"));
            statements.push(format!("ALTER TABLE {name} ADD UNIQUE ({code})"));
        }
        statements
    }

    fn generate_recreation(&mut self, name: &str) -> Vec<String> {
        let drop_references = |table: &Table| {
            let references = table.foreign_keys.iter().filter(|foreign_key| foreign_key.parent_table == name);
            let build_statement = |name| format!("ALTER TABLE {} DROP FOREIGN KEY {name}", quote(&table.name));
            references.map(|foreign_key| build_statement(quote(&foreign_key.name))).collect::<Vec<_>>()
        };
        let mut statements: Vec<_> = self.generator.catalog.values().flat_map(drop_references).collect();
        statements.push(format!("DROP TABLE IF EXISTS {}", quote(name)));
        statements.push(self.generator.generate_create_table(name));
        statements
    }

    async fn configure(&mut self, statement: &str) {
        execute_statements(&mut self.session, statement).await;
        self.history.push(format!("{statement};"));
    }

    /// Executes `statement` in a random dialect. If that is a syntax error, as with a reserved word that is not quoted,
    /// it is executed as it is.
    async fn execute(&mut self, statement: &str) {
        let dialect = Dialect::generate(&mut self.generator.rng, statement);
        let mut error_code = self.send_statement(statement, &dialect).await;
        if error_code == Some(SYNTAX_ERROR) {
            self.history.pop();
            error_code = self.send_statement(statement, &Dialect::PLAIN).await;
        }
        match error_code {
            None => self.executed_count += 1,
            Some(_) => self.rejected_count += 1,
        }
    }

    /// Returns the server's error code if it rejects the statement.
    async fn send_statement(&mut self, statement: &str, dialect: &Dialect) -> Option<u16> {
        let settings = dialect.build_settings(&self.database);
        execute_statements(&mut self.session, &settings).await;
        let text = dialect.rewrite(statement, &self.database, &mut self.generator.rng);
        let error_code = match self.session.query_drop(dialect.encode(&text)).await {
            Ok(()) => None,
            Err(Error::Server(error)) => Some(error.code),
            Err(error) => panic!("{error}:\n{}\n{text}", self.history.join("\n")),
        };
        let outcome = error_code.map_or(String::new(), |code| format!(" -- error {code}"));
        self.history.push(format!("{settings}; {text};{outcome}"));
        error_code
    }
}
