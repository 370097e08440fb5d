//! Reads the current table definitions from the server, so that the test needs no model of what DDL does.

use std::collections::BTreeMap;

use mysql_async::{Conn, prelude::Queryable};

pub type Catalog = BTreeMap<String, Table>;

#[derive(Clone, Default)]
pub struct Table {
    pub name: String,
    pub is_partitioned: bool,
    pub columns: Vec<Column>,
    pub indexes: BTreeMap<String, Index>,
    pub foreign_keys: Vec<ForeignKey>,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// The type without its arguments, such as `varchar`.
    pub data_type: String,
    pub collation: Option<String>,
    pub is_generated: bool,
}

#[derive(Clone, Default)]
pub struct Index {
    pub is_unique: bool,
    pub columns: Vec<String>,
}

/// A foreign key and its first column.
#[derive(Clone)]
pub struct ForeignKey {
    pub name: String,
    pub column: String,
    pub parent_table: String,
    pub parent_column: String,
}

impl Table {
    pub fn find_column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn has_unique_index(&self, column: &str) -> bool {
        self.indexes.values().any(|index| index.is_unique && index.columns == [column])
    }
}

pub async fn load_catalog(conn: &mut Conn) -> Catalog {
    let build_query = |columns: &str, view: &str, rest: &str| {
        format!("SELECT table_name, {columns} FROM information_schema.{view} WHERE table_schema = DATABASE() {rest}")
    };
    let mut catalog = Catalog::new();
    let query = build_query("COALESCE(create_options, '') LIKE '%partitioned%'", "tables", "");
    for (name, is_partitioned) in conn.query::<(String, bool), _>(query).await.unwrap() {
        catalog.insert(name.clone(), Table { name, is_partitioned, ..Table::default() });
    }
    let columns = "column_name, data_type, collation_name, COALESCE(generation_expression, '') <> ''";
    let query = build_query(columns, "columns", "ORDER BY ordinal_position");
    for (table, name, data_type, collation, is_generated) in conn.query::<(String, _, _, _, _), _>(query).await.unwrap()
    {
        catalog.get_mut(&table).unwrap().columns.push(Column { name, data_type, collation, is_generated });
    }
    let query = build_query("index_name, non_unique = 0, column_name", "statistics", "ORDER BY seq_in_index");
    for (table, name, is_unique, column) in conn.query::<(String, String, bool, String), _>(query).await.unwrap() {
        let index = catalog.get_mut(&table).unwrap().indexes.entry(name).or_default();
        index.is_unique = is_unique;
        index.columns.push(column);
    }
    let columns = "constraint_name, column_name, referenced_table_name, referenced_column_name";
    let condition = "AND referenced_table_name IS NOT NULL AND ordinal_position = 1 ORDER BY constraint_name";
    let query = build_query(columns, "key_column_usage", condition);
    for (table, name, column, parent_table, parent_column) in
        conn.query::<(String, _, _, _, _), _>(query).await.unwrap()
    {
        catalog.get_mut(&table).unwrap().foreign_keys.push(ForeignKey { name, column, parent_table, parent_column });
    }
    catalog
}
