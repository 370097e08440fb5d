//! Table definitions. Checkpoints store them, so their serialized form must remain compatible.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

impl TableName {
    pub fn new(database: impl Into<String>, table: impl Into<String>) -> Self {
        Self { database: database.into(), table: table.into() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

/// A table name pattern in which `*` matches any sequence of characters.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TablePattern(pub TableName);

impl TablePattern {
    pub fn matches(&self, name: &TableName) -> bool {
        self.matches_database(&name.database) && matches_glob(&self.0.table, &name.table)
    }

    pub fn matches_database(&self, database: &str) -> bool {
        matches_glob(&self.0.database, database)
    }

    pub fn is_exact(&self) -> bool {
        !self.0.database.contains('*') && !self.0.table.contains('*')
    }
}

fn matches_glob(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(inner_text) = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail)) else { return false };
    middle.split('*').try_fold(inner_text, |text, part| Some(text.split_once(part)?.1)).is_some()
}

pub type Catalog = BTreeMap<TableName, Arc<Table>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub is_view: bool,
    /// All columns in the order of the log's row images, including invisible and generated columns.
    pub columns: Vec<Column>,
    /// The column indexes of the primary key, or else of a unique key without nullable columns, or else empty.
    pub key: Vec<usize>,
    /// All unique keys that consist of plain columns, including nullable ones and `key`.
    pub unique_keys: Vec<Vec<usize>>,
    /// The leading plain columns of each index that supports equality lookups.
    pub indexes: Vec<Vec<usize>>,
    pub cascades: Vec<Cascade>,
    pub storage: Storage,
}

/// The storage properties, other than the columns, that determine the layout of the log's row images.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Storage {
    /// The number of columns that the server appends after the last one, for system versioning and for some indexes.
    pub hidden_columns: usize,
    /// The index of the column, possibly hidden, that separates current from history rows in a system-versioned table.
    pub row_end: Option<usize>,
    pub json: JsonFormat,
    /// An opaque token. If it differs between two definitions, changes made between them may have been missed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub provenance: String,
    /// The names of the virtual columns whose logged values depend on the writer's session, such as on its time zone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub session_dependent_columns: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limitation: Option<Limitation>,
}

/// The reason why a table cannot be replicated, and the fix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limitation {
    pub reason: String,
    pub help: String,
    /// Whether every write is logged nevertheless, which is all that a message output needs.
    pub allows_messages: bool,
}

/// How the server stores and prints the table's JSON columns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JsonFormat {
    #[default]
    Binary,
    /// Older versions of MySQL print the double 1.0 as `1`.
    BinaryWithoutPoint,
    /// MariaDB stores the original JSON text.
    Text,
}

impl Table {
    /// Returns `columns` plus the generated columns whose expressions may depend on them.
    pub fn with_generated(&self, columns: &[usize]) -> Vec<usize> {
        let mut dependent_columns = columns.to_vec();
        // One pass is enough, because a generated column can only reference generated columns that precede it.
        for (index, column) in self.columns.iter().enumerate() {
            let Some(expression) = column.generated.as_deref().map(str::to_lowercase) else { continue };
            if dependent_columns.iter().any(|base| expression.contains(&self.columns[*base].name.to_lowercase())) {
                dependent_columns.push(index);
            }
        }
        dependent_columns
    }

    /// Returns the index of the column called `name`. The comparison is case-insensitive, as in MySQL.
    pub fn find_column(&self, name: &str) -> Option<usize> {
        let name = name.to_lowercase();
        self.columns.iter().position(|column| column.name.to_lowercase() == name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
    pub nullable: bool,
    /// The expression of a generated column.
    pub generated: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub style: Option<NumberStyle>,
    /// `None` if the limits are unknown, or if the type has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<ValueLimits>,
}

/// The limits on a column's values that its `ColumnType` omits. DDL that tightens one rewrites the stored values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ValueLimits {
    /// Whether a DECIMAL, FLOAT or DOUBLE column is UNSIGNED.
    pub unsigned: bool,
    /// The precision and scale of `FLOAT(M,D)` and `DOUBLE(M,D)`.
    pub digits: Option<(u8, u8)>,
    /// Whether the length of a text column is limited in bytes, as for TEXT, instead of in characters.
    pub counts_bytes: bool,
    /// Adding AUTO_INCREMENT replaces zero values with generated ones.
    pub is_auto_increment: bool,
}

/// A numeric column attribute that does not affect stored values but does affect MySQL's expression results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NumberStyle {
    Zerofill,
    /// `FLOAT(M,D)` and `DOUBLE(M,D)`, with or without ZEROFILL.
    FixedDigits,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    /// Only expressions have this type.
    Bool,
    Int {
        bytes: u8,
        unsigned: bool,
    },
    Year,
    Bit {
        bits: u8,
    },
    Decimal {
        precision: u8,
        scale: u8,
    },
    Float,
    Double,
    Text {
        collation: Collation,
        max_chars: u64,
        fixed: bool,
    },
    Enum {
        collation: Collation,
        labels: Vec<String>,
    },
    Set {
        collation: Collation,
        labels: Vec<String>,
    },
    Binary {
        max_bytes: u64,
        fixed: bool,
    },
    Date,
    DateTime {
        digits: u8,
    },
    Timestamp {
        digits: u8,
    },
    Time {
        digits: u8,
    },
    Json,
    Geometry,
    Vector,
    Uuid,
    Inet4,
    Inet6,
    /// A type that cannot be decoded. Mappings must exclude the column.
    Unsupported {
        name: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collation {
    pub charset: String,
    pub name: String,
}

/// A foreign key through which a change to `parent` modifies this table's rows without producing row events.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cascade {
    pub columns: Vec<usize>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    pub on_delete: Option<CascadeAction>,
    pub on_update: Option<CascadeAction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CascadeAction {
    Cascade,
    SetNull,
}

#[cfg(test)]
mod tests {
    use super::matches_glob;

    #[test]
    fn asterisk_is_the_only_wildcard() {
        assert!(matches_glob("orders_*", "orders_12") && matches_glob("*", "") && matches_glob("a*b*c", "a_b_b_c"));
        assert!(
            !matches_glob("orders_*", "ordersX1") && !matches_glob("ab*ba", "aba") && !matches_glob("a*b*c", "a_c")
        );
    }
}
