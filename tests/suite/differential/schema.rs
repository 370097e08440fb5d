//! Generates names, column types, values and tables.
//!
//! Every table of a scenario has the same role columns, which the mappings refer to, and any number of payload columns.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fastrand::Rng;

use super::catalog::{Catalog, Column, Table};
use crate::{harness::servers::mysql::Mysql, values::random::generate_column};

/// Keywords, names that need quotes, and names whose Shift JIS or GBK encoding ends in a backslash or a backtick.
#[rustfmt::skip]
pub const TABLE_NAMES: [&str; 30] = [
    "orders", "Items", "tables", "temporary", "view", "event", "user", "offline", "online", "exchange", "partitioning",
    "truncate", "wait", "nowait", "end", "begin", "commit", "table", "to", "select", "图片", "表", "ソ", "乣", "café",
    "таблица", "a b", "a`b", "1e", "$x",
];
#[rustfmt::skip]
const COLUMN_NAMES: [&str; 28] = [
    "id", "code", "Name", "first", "after", "comment", "status", "modify", "engine", "algorithm", "charset", "date",
    "text", "period", "columns", "invisible", "enable", "key", "column", "default", "名前", "能", "größe", "имя", "x y",
    "x`y", "x'y", "2x",
];
const TABLE_COUNT: usize = 4;
/// Keys are drawn from small ranges, so that rows often join and conflict.
const MAX_KEY: u32 = 14;
#[rustfmt::skip]
const TEXTS: [&str; 16] = [
    "north", "NORTH", "north ", "nörth", "south", "South", "ß", "ss", "图", "😀", "", "01", "2 ", "3x", "2027-01-02",
    "2027-01-03",
];

/// The names of the role columns.
#[derive(Clone)]
pub struct Roles {
    /// The primary key: `id`, and in some scenarios a second column.
    pub primary_key: Vec<String>,
    /// Unique in the tables that a mapping keys or looks up by it.
    pub code: String,
    /// A join column.
    pub link: String,
    /// A join column that can have a foreign key.
    pub parent: String,
    /// The text that filters test.
    pub state: String,
    /// The number that filters test and embeds sort by.
    pub amount: String,
}

impl Roles {
    pub fn id(&self) -> &String {
        &self.primary_key[0]
    }

    pub fn list_columns(&self) -> Vec<&String> {
        self.primary_key.iter().chain([&self.code, &self.link, &self.parent, &self.state, &self.amount]).collect()
    }
}

pub struct Generator {
    pub rng: Rng,
    pub server: Arc<Mysql>,
    pub roles: Roles,
    /// The tables that must exist at the end of each round.
    pub table_names: Vec<String>,
    /// The tables in which `code` must be unique at the end of each round.
    pub unique_code_tables: BTreeSet<String>,
    pub catalog: Catalog,
    /// The initial type of `id` and `parent` in every table, which lets foreign keys connect them.
    id_type: String,
    /// The literals that were generated for each payload column, by its name.
    payload_literals: BTreeMap<String, Vec<String>>,
}

pub fn choose<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    rng.choice(choices).unwrap().clone()
}

pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ")
}

impl Generator {
    pub fn new(mut rng: Rng, server: Arc<Mysql>) -> Self {
        let mut table_names = TABLE_NAMES.map(String::from).to_vec();
        rng.shuffle(&mut table_names);
        table_names.truncate(TABLE_COUNT);
        let mut column_names = COLUMN_NAMES.map(String::from);
        rng.shuffle(&mut column_names);
        let [code, link, parent, state, amount, key_columns @ ..] = column_names;
        let primary_key = key_columns[..choose(&mut rng, &[1, 1, 1, 2])].to_vec();
        let mut generator = Self {
            rng,
            server,
            roles: Roles { primary_key, code, link, parent, state, amount },
            table_names,
            unique_code_tables: BTreeSet::new(),
            catalog: Catalog::new(),
            id_type: String::new(),
            payload_literals: BTreeMap::new(),
        };
        generator.id_type = generator.generate_id_type();
        generator
    }

    pub fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choose(&mut self.rng, choices)
    }

    /// Returns true with a probability of 1 in `denominator`.
    pub fn is_one_in(&mut self, denominator: u32) -> bool {
        self.rng.u32(..denominator) == 0
    }

    /// Returns any existing table, mapped or not, or an empty definition if no table exists.
    pub fn choose_table(&mut self) -> Table {
        self.rng.choice(self.catalog.values()).cloned().unwrap_or_default()
    }

    /// Returns a name that neither a table nor a mapping has.
    pub fn choose_spare_table_name(&mut self) -> String {
        let is_spare = |name: &String| !self.catalog.contains_key(name) && !self.table_names.contains(name);
        let names: Vec<_> = TABLE_NAMES.map(String::from).into_iter().filter(is_spare).collect();
        self.rng.choice(names).unwrap_or_else(|| "spare".into())
    }

    pub fn choose_payload_name(&mut self) -> String {
        let role_columns = self.roles.list_columns();
        let names = COLUMN_NAMES.map(String::from).into_iter().filter(|name| !role_columns.contains(&name));
        choose(&mut self.rng, &names.collect::<Vec<_>>())
    }

    pub fn generate_collation(&mut self) -> &'static str {
        let newest_collation = match self.server.is_mariadb() {
            true => self.choose(&["utf8mb4_uca1400_ai_ci", "utf8mb4_uca1400_nopad_as_cs"]),
            false if self.server.is_mysql_at_least(8, 0) => self.choose(&["utf8mb4_0900_ai_ci", "utf8mb4_0900_bin"]),
            false => "utf8mb4_unicode_520_ci",
        };
        self.choose(&[
            newest_collation,
            "utf8mb4_general_ci",
            "utf8mb4_unicode_ci",
            "utf8mb4_bin",
            "utf8_general_ci",
            "utf8_bin",
            "latin1_swedish_ci",
            "latin1_bin",
            "ascii_general_ci",
        ])
    }

    fn generate_text_type(&mut self) -> String {
        format!("{} COLLATE {}", self.choose(&["VARCHAR(12)", "VARCHAR(70)", "CHAR(10)"]), self.generate_collation())
    }

    fn generate_id_type(&mut self) -> String {
        match self.rng.u8(..4) {
            0 => self.generate_text_type(),
            _ => self.choose(&["INT", "INT", "BIGINT UNSIGNED", "SMALLINT"]).into(),
        }
    }

    fn generate_join_type(&mut self) -> String {
        match self.rng.u8(..8) {
            0..4 => self.generate_text_type(),
            4 => self.id_type.clone(),
            _ => self
                .choose(&[
                    "INT",
                    "TINYINT UNSIGNED",
                    "DECIMAL(6,1)",
                    "VARBINARY(12)",
                    "BINARY(5)",
                    "DATE",
                    "DATETIME",
                    "ENUM('north', 'south', '2', '1')",
                    "ENUM('1', 'NORTH', '3', 'south', '4')",
                ])
                .into(),
        }
    }

    /// Generates a type for the column `name`. The type of a role column keeps the mappings valid.
    pub fn generate_type(&mut self, name: &str) -> String {
        let roles = self.roles.clone();
        match name {
            _ if name == roles.id() || name == roles.parent => self.generate_id_type(),
            _ if roles.primary_key.iter().any(|column| column == name) => self.choose(&["TINYINT", "INT"]).into(),
            _ if name == roles.link && self.is_one_in(8) => self.choose(&["DOUBLE", "FLOAT(7,2)", "BIT(8)"]).into(),
            _ if name == roles.code || name == roles.link => self.generate_join_type(),
            _ if name == roles.state => match self.rng.u8(..4) {
                0 => format!("ENUM('south', 'north', 'ss', '01') COLLATE {}", self.generate_collation()),
                1 => format!("{} COLLATE {}", self.choose(&["VARCHAR(3)", "TINYTEXT"]), self.generate_collation()),
                _ => self.generate_text_type(),
            },
            _ if name == roles.amount => {
                self.choose(&["INT", "TINYINT UNSIGNED", "DECIMAL(9,4)", "DECIMAL(9,4) UNSIGNED", "DOUBLE"]).into()
            }
            _ => self.generate_payload_type(name),
        }
    }

    fn generate_payload_type(&mut self, name: &str) -> String {
        let column = generate_column(&mut self.rng, &self.server);
        // The oracle cannot read a VECTOR. The fixed types differ only in attributes that rewrite values.
        if column.sql_type.starts_with("VECTOR") || self.is_one_in(3) {
            self.payload_literals.insert(name.into(), ["-4.25", "1.2345", "300.5678", "0"].map(String::from).into());
            return self.choose(&["DOUBLE(9,4)", "DOUBLE(9,2)", "DOUBLE UNSIGNED", "DOUBLE", "DECIMAL(6,2)"]).into();
        }
        let literals = (0..6).map(|_| (column.generate_literal)(&mut self.rng)).collect();
        self.payload_literals.insert(name.into(), literals);
        column.sql_type
    }

    /// Generates a literal for `column`. It may be out of range, or of another type after the column was renamed.
    pub fn generate_literal(&mut self, column: &Column) -> String {
        let is_key = self.roles.primary_key.contains(&column.name);
        if !is_key && self.is_one_in(10) {
            return "NULL".into();
        }
        if let Some(literals) = self.payload_literals.get(&column.name) {
            return choose(&mut self.rng, literals);
        }
        let number = self.rng.u32(1..=MAX_KEY);
        match column.data_type.as_str() {
            _ if is_key && column.name != *self.roles.id() => (number % 2).to_string(),
            _ if column.name == self.roles.amount => self.choose(&["-4.25", "0", "1.2345", "2", "7.5", "300"]).into(),
            "date" | "datetime" => format!("'2027-01-{number:02}{}'", self.choose(&["", "", " 03:04:05"])),
            "enum" => (number % 5).to_string(),
            "char" | "varchar" | "tinytext" | "text" | "binary" | "varbinary" if !self.is_one_in(3) => {
                format!("'{}'", self.choose(&TEXTS))
            }
            _ => format!("'{number}'"),
        }
    }

    pub fn generate_create_table(&mut self, name: &str) -> String {
        let roles = self.roles.clone();
        let mut definitions = Vec::new();
        for column in roles.list_columns() {
            let has_id_type = column == roles.id() || *column == roles.parent;
            let sql_type = if has_id_type { self.id_type.clone() } else { self.generate_type(column) };
            definitions.push(format!("{} {sql_type}", quote(column)));
        }
        for column in BTreeSet::from_iter((0..self.rng.u8(..4)).map(|_| self.choose_payload_name())) {
            definitions.push(format!("{} {}", quote(&column), self.generate_type(&column)));
        }
        self.rng.shuffle(&mut definitions);
        definitions.push(format!("PRIMARY KEY ({})", quote_list(&roles.primary_key)));
        if self.unique_code_tables.contains(name) {
            definitions.push(format!("UNIQUE KEY ({})", quote(&roles.code)));
        }
        if self.rng.bool() {
            definitions.push(format!("KEY ({})", quote(&roles.link)));
        }
        let engine = if self.is_one_in(8) { "MyISAM" } else { "InnoDB" };
        format!("CREATE TABLE {} ({}) ENGINE = {engine}", quote(name), definitions.join(", "))
    }
}
