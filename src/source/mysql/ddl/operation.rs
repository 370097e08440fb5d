//! The parsed form of DDL. Column names keep the letter case in which the statement has them.

use crate::model::{CascadeAction, TableName};

#[derive(Clone, Debug, PartialEq)]
pub enum Ddl {
    Tables(Vec<TableEffect>),
    DropDatabase(String),
    /// The definition and the rows of any table may have changed.
    Unknown,
}

/// The operations of one statement on one table. A clause that changes no value, column or unique key adds none.
#[derive(Clone, Debug, PartialEq)]
pub struct TableEffect {
    pub table: TableName,
    pub operations: Vec<Operation>,
}

impl TableEffect {
    pub fn new(table: TableName, operation: Operation) -> Self {
        Self { table, operations: vec![operation] }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    AddColumn(ColumnDeclaration),
    DropColumn(String),
    /// MODIFY or CHANGE.
    ModifyColumn {
        old_name: String,
        declaration: ColumnDeclaration,
    },
    RenameColumn {
        old_name: String,
        new_name: String,
    },
    AddUniqueKey {
        columns: Vec<String>,
        is_primary: bool,
    },
    DropPrimaryKey,
    /// Drops an index or a constraint by name. Definitions do not record those names, so it may be any unique key.
    DropIndex,
    /// Adds a foreign key that has a CASCADE or SET NULL action.
    AddForeignKey(ForeignKey),
    DropForeignKey,
    /// Sets the table's default character set or collation.
    SetDefaultCharset,
    /// Converts all text columns to another character set or collation.
    ConvertCharset,
    /// Copies the rows, which computes the stored generated columns again.
    Rebuild,
    /// The server chooses the algorithm of the statement, and may copy the rows as for `Rebuild`.
    PossibleRebuild,
    /// Adds, deletes or changes rows, and keeps the definition.
    ChangeRows,
    /// `CREATE TABLE IF NOT EXISTS`, which is logged even if the table exists.
    CreateIfMissing,
    /// Changes the definition and the rows in an unknown way. The table may not exist before or after it.
    Replace,
}

impl Operation {
    /// Returns whether a definition that was read after this operation may be invalid before it.
    pub fn changes_definition(&self) -> bool {
        !matches!(self, Self::Rebuild | Self::PossibleRebuild | Self::ChangeRows)
    }

    /// Returns the old and the new name of the column that this operation modifies or renames.
    pub fn get_column_names(&self) -> Option<(&str, &str)> {
        match self {
            Self::ModifyColumn { old_name, declaration } => Some((old_name, &declaration.name)),
            Self::RenameColumn { old_name, new_name } => Some((old_name, new_name)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ColumnDeclaration {
    pub name: String,
    /// The type in the notation of `information_schema`, or `None` if only the server can resolve it.
    pub column_type: Option<String>,
    pub charset: DeclaredCharset,
    /// `None` if the declaration has neither NULL nor NOT NULL.
    pub nullable: Option<bool>,
    /// The expression of a generated column, in a form that only serves to find the columns that it uses.
    pub generated: Option<String>,
    pub is_auto_increment: bool,
    pub position: Option<ColumnPosition>,
}

/// The character set attributes of a column, in lowercase.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeclaredCharset {
    pub name: Option<String>,
    pub collation: Option<String>,
    /// The BINARY attribute, which selects the `_bin` collation.
    pub is_binary: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnPosition {
    First,
    After(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ForeignKey {
    pub columns: Vec<String>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    pub on_delete: Option<CascadeAction>,
    pub on_update: Option<CascadeAction>,
}
