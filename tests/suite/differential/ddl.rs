//! Generates DDL. The server rejects what does not apply to a table or to its version, which changes nothing.

use super::{
    catalog::{Column, Index, Table},
    dml::list_stored_columns,
    schema::{Generator, quote, quote_list},
};

const FOREIGN_KEY_ACTIONS: [&str; 7] =
    ["CASCADE", "CASCADE", "CASCADE", "SET NULL", "SET NULL", "RESTRICT", "NO ACTION"];

impl Generator {
    /// Generates one statement, or a few that belong together.
    pub fn generate_ddl(&mut self) -> Vec<String> {
        let table = self.choose_table();
        if table.columns.is_empty() {
            return Vec::new();
        }
        match self.rng.u8(..21) {
            0..11 => vec![self.generate_alter_table(&table)],
            11 | 12 => self.generate_partition_ddl(&table),
            13..16 => self.generate_replacement(&table),
            16 => vec![self.generate_add_foreign_key(&table.name)],
            17 => self.generate_temporary_duplicate(&table),
            _ => self.generate_table_ddl(&table),
        }
    }

    fn generate_alter_table(&mut self, table: &Table) -> String {
        let mut operations = Vec::new();
        for _ in 0..self.choose(&[1, 1, 1, 2]) {
            operations.push(match self.rng.u8(..10) {
                0..6 => self.generate_column_operation(table),
                6 | 7 => self.generate_key_operation(table),
                _ => self.generate_table_option(),
            });
        }
        if self.is_one_in(4) {
            operations.push("ALGORITHM = COPY".into());
        }
        let ignore = if self.server.is_mariadb() && self.is_one_in(5) { " IGNORE" } else { "" };
        format!("ALTER{ignore} TABLE {} {}", quote(&table.name), operations.join(", "))
    }

    fn generate_column_operation(&mut self, table: &Table) -> String {
        let column = self.rng.choice(&table.columns).unwrap();
        let name = quote(&column.name);
        let keyword = self.choose(&["", " COLUMN"]);
        let is_key = self.roles.primary_key.contains(&column.name);
        let payload_name = self.choose_payload_name();
        let new_name = quote(&payload_name);
        let position = match self.rng.u8(..4) {
            0 => " FIRST".into(),
            1 => format!(" AFTER {}", quote(&self.rng.choice(&table.columns).unwrap().name)),
            _ => String::new(),
        };
        match self.rng.u8(..14) {
            0..3 => format!("ADD{keyword} {new_name} {}{position}", self.generate_definition(&payload_name)),
            3 => format!("ADD{keyword} {new_name} {}{position}", self.generate_generated_column(table)),
            4 if !is_key => format!("DROP{keyword} {name}"),
            5 if !is_key => {
                format!("DROP{keyword} {name}, ADD {name} {}{position}", self.generate_definition(&column.name))
            }
            6 if !is_key => format!("RENAME COLUMN {name} TO {new_name}"),
            7 if !is_key => {
                format!("CHANGE{keyword} {name} {new_name} {}{position}", self.generate_type(&payload_name))
            }
            8 => {
                let [link, parent] = [&self.roles.link, &self.roles.parent].map(|name| quote(name));
                format!("RENAME COLUMN {link} TO {parent}, RENAME COLUMN {parent} TO {link}")
            }
            9 => format!("ALTER{keyword} {name} SET DEFAULT {}", self.generate_literal(column)),
            10 => format!("CHANGE{keyword} {name} {name} {}{position}", self.generate_new_type(column)),
            _ => format!("MODIFY{keyword} {name} {}{position}", self.generate_new_type(column)),
        }
    }

    /// Generates a type and attributes for a new column.
    fn generate_definition(&mut self, name: &str) -> String {
        let sql_type = self.generate_type(name);
        // MariaDB fills a NOT NULL JSON column with invalid JSON, which is a dead letter.
        if sql_type.ends_with("NULL") || sql_type == "JSON" {
            return sql_type;
        }
        let attributes =
            self.choose(&["", "", " NOT NULL", " DEFAULT '1'", " INVISIBLE", " COMMENT 'it''s, DROP `x`'"]);
        sql_type + attributes
    }

    /// Generates a definition for an existing column, which is often close to its current one.
    fn generate_new_type(&mut self, column: &Column) -> String {
        let is_payload = !self.roles.list_columns().contains(&&column.name);
        match column.data_type.as_str() {
            "double" if is_payload => self.choose(&["DOUBLE(9,2)", "DOUBLE(9,4)", "DOUBLE UNSIGNED", "FLOAT"]).into(),
            "decimal" if is_payload => self.choose(&["DECIMAL(6,2) UNSIGNED", "DECIMAL(4,2)", "DECIMAL(9,2)"]).into(),
            "varchar" if self.rng.bool() => {
                format!("VARCHAR({}) COLLATE {}", self.choose(&[4, 12, 100]), column.collation.as_ref().unwrap())
            }
            _ => self.generate_definition(&column.name),
        }
    }

    fn generate_generated_column(&mut self, table: &Table) -> String {
        let roles = self.roles.clone();
        let timestamp = table.columns.iter().find(|column| column.data_type == "timestamp");
        let definition = match self.rng.u8(..3) {
            _ if let Some(column) = timestamp => format!("DATE AS (DATE({}))", quote(&column.name)),
            0 => format!("DOUBLE AS ({} * 2)", quote(&roles.amount)),
            1 => format!("VARCHAR(99) AS (UPPER({}))", quote(&roles.state)),
            _ => format!("VARCHAR(200) AS (HEX({}))", quote(&roles.parent)),
        };
        format!("{definition} {}", self.choose(&["VIRTUAL", "STORED"]))
    }

    fn generate_key_operation(&mut self, table: &Table) -> String {
        let column = quote(&self.rng.choice(&table.columns).unwrap().name);
        let index = self.rng.choice(table.indexes.keys()).map(|name| quote(name));
        let foreign_key = self.rng.choice(&table.foreign_keys).map(|foreign_key| quote(&foreign_key.name));
        match (self.rng.u8(..8), index, foreign_key) {
            (0..3, Some(index), _) => format!("DROP INDEX {index}"),
            (3, Some(index), _) => format!("RENAME INDEX {index} TO i{}", self.rng.u16(..)),
            (4 | 5, _, Some(foreign_key)) => format!("DROP FOREIGN KEY {foreign_key}"),
            (6, ..) => format!("ADD UNIQUE ({column})"),
            _ => format!("ADD {} ({column})", self.choose(&["INDEX", "KEY"])),
        }
    }

    fn generate_table_option(&mut self) -> String {
        let collation = if self.is_one_in(12) { "gbk_chinese_ci" } else { self.generate_collation() };
        let charset = collation.split('_').next().unwrap();
        match self.rng.u8(..8) {
            0 | 1 => format!("CONVERT TO CHARACTER SET {charset} COLLATE {collation}"),
            2 => format!("DEFAULT CHARSET = {charset}"),
            3 | 4 => format!("ENGINE = {}", self.choose(&["InnoDB", "InnoDB", "InnoDB", "MyISAM", "Aria", "MEMORY"])),
            5 if self.server.is_mariadb() => format!("{} SYSTEM VERSIONING", self.choose(&["ADD", "DROP"])),
            _ => self
                .choose(&[
                    "FORCE",
                    "COMMENT = 'a; DROP TABLE b'",
                    "ROW_FORMAT = COMPACT",
                    "AUTO_INCREMENT = 9",
                    "DISABLE KEYS",
                ])
                .into(),
        }
    }

    pub fn generate_add_foreign_key(&mut self, child: &str) -> String {
        let roles = self.roles.clone();
        let parent = quote(&self.choose_table().name);
        let child_columns = quote_list([&roles.parent].into_iter().chain(&roles.primary_key[1..]));
        let (child_columns, parent_columns) = match self.rng.u8(..8) {
            0 => (quote(&roles.link), quote(&roles.code)),
            1 => (quote_list(&roles.primary_key), quote_list(&roles.primary_key)),
            _ => (child_columns, quote_list(&roles.primary_key)),
        };
        format!(
            "ALTER TABLE {} ADD CONSTRAINT f{} FOREIGN KEY ({child_columns}) REFERENCES {parent} ({parent_columns}) \
             ON DELETE {} ON UPDATE {}",
            quote(child),
            self.rng.u16(..),
            self.choose(&FOREIGN_KEY_ACTIONS),
            self.choose(&FOREIGN_KEY_ACTIONS)
        )
    }

    fn generate_partition_ddl(&mut self, table: &Table) -> Vec<String> {
        let name = quote(&table.name);
        let id = quote(self.roles.id());
        let partition = format!("p{}", self.rng.u8(..3));
        let spare = quote(&self.choose_spare_table_name());
        let mut statements = Vec::new();
        if !table.is_partitioned {
            let ranges = "PARTITION p0 VALUES LESS THAN (5), PARTITION p1 VALUES LESS THAN (9), \
                PARTITION p2 VALUES LESS THAN MAXVALUE";
            let scheme = self.choose(&[format!("KEY ({id}) PARTITIONS 3"), format!("RANGE ({id}) ({ranges})")]);
            statements.push(format!("ALTER TABLE {name} PARTITION BY {scheme}"));
        }
        if self.is_one_in(4) {
            statements.push(format!("CREATE TABLE {spare} LIKE {name}"));
            statements.push(format!("ALTER TABLE {spare} REMOVE PARTITIONING"));
            statements.push(format!("ALTER TABLE {name} EXCHANGE PARTITION {partition} WITH TABLE {spare}"));
            statements.push(format!("DROP TABLE {spare}"));
            return statements;
        }
        let operation = match self.rng.u8(..8) {
            0..3 => format!("TRUNCATE PARTITION {partition}"),
            3 => format!("DROP PARTITION {partition}"),
            4 => format!("REBUILD PARTITION {partition}"),
            5 => "COALESCE PARTITION 1".into(),
            6 => "ADD PARTITION PARTITIONS 1".into(),
            _ => "REMOVE PARTITIONING".into(),
        };
        statements.push(format!("ALTER TABLE {name} {operation}"));
        statements
    }

    /// Generates statements that put another table in the place of `table`.
    fn generate_replacement(&mut self, table: &Table) -> Vec<String> {
        let name = quote(&table.name);
        let other = quote(&self.choose_table().name);
        let copy = quote(&self.choose_spare_table_name());
        let backup = quote(&self.choose_spare_table_name());
        let columns = quote_list(list_stored_columns(table).into_iter().map(|column| &column.name));
        let key = quote_list(&self.roles.primary_key);
        let select = format!("SELECT {columns} FROM {name} ORDER BY {key} LIMIT 1, 99");
        let swap = format!("RENAME TABLE {name} TO {backup}, {copy} TO {name}");
        let drop_backup = format!("DROP TABLE IF EXISTS {backup}");
        match self.rng.u8(..7) {
            0 | 1 => vec![
                format!("CREATE TABLE {copy} LIKE {name}"),
                format!("INSERT INTO {copy} ({columns}) {select}"),
                swap,
                drop_backup,
            ],
            2 => vec![format!("CREATE TABLE {copy} (PRIMARY KEY ({key})) {select}"), swap, drop_backup],
            3 => vec![format!("RENAME TABLE {name} TO {backup}, {other} TO {name}, {backup} TO {other}")],
            4 => vec![
                format!("ALTER TABLE {name} RENAME{} {backup}", self.choose(&["", " TO", " AS"])),
                format!("DELETE FROM {backup} ORDER BY {key} LIMIT 1"),
                format!("RENAME TABLE {backup} TO {name}"),
            ],
            5 => vec![
                format!("CREATE TABLE {copy} AS {select}"),
                format!("DROP TABLE {name}"),
                format!("CREATE TABLE IF NOT EXISTS {name} (PRIMARY KEY ({key})) SELECT * FROM {copy}"),
                format!("DROP TABLE {copy}"),
            ],
            _ if self.server.is_mariadb() => {
                vec![self.generate_create_table(&table.name).replacen("CREATE", "CREATE OR REPLACE", 1)]
            }
            _ => vec![format!("DROP TABLE {name}"), self.generate_create_table(&table.name)],
        }
    }

    /// Generates statements that drop the unique index on `code`, add and remove a duplicate, and restore the index.
    fn generate_temporary_duplicate(&mut self, table: &Table) -> Vec<String> {
        let is_code_index = |index: &Index| index.is_unique && index.columns == [self.roles.code.as_str()];
        let Some((index, _)) = table.indexes.iter().find(|(_, index)| is_code_index(index)) else { return Vec::new() };
        let [name, id, code] = [&table.name, self.roles.id(), &self.roles.code].map(|name| quote(name));
        vec![
            format!("ALTER TABLE {name} DROP INDEX {}", quote(index)),
            format!("INSERT IGNORE INTO {name} ({id}, {code}) SELECT 99, MAX({code}) FROM {name}"),
            format!("DELETE FROM {name} WHERE {id} = '99'"),
            format!("CREATE UNIQUE INDEX {} ON {name} ({code})", quote(index)),
        ]
    }

    fn generate_table_ddl(&mut self, table: &Table) -> Vec<String> {
        let name = quote(&table.name);
        let spare = quote(&self.choose_spare_table_name());
        let index = quote(self.rng.choice(table.indexes.keys()).map_or("missing", String::as_str));
        match self.rng.u8(..10) {
            0..3 => vec![format!("TRUNCATE{} {name}", self.choose(&["", " TABLE"]))],
            3 => vec![format!("DROP TABLE IF EXISTS {spare}, {name}")],
            4 => vec![format!("RENAME TABLE {name} TO {spare}")],
            5 => vec![format!("CREATE INDEX i{} ON {name} ({})", self.rng.u16(..), quote(&self.roles.parent))],
            6 | 7 => vec![format!("DROP INDEX {index} ON {name}")],
            8 => vec![format!("{} TABLE {name}", self.choose(&["OPTIMIZE", "ANALYZE", "REPAIR", "FLUSH"]))],
            _ => vec![
                format!("CREATE TEMPORARY TABLE {name} (n INT)"),
                format!("INSERT INTO {name} VALUES (1)"),
                format!("DROP TEMPORARY TABLE {name}"),
            ],
        }
    }
}
