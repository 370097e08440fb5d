//! Computes the definition that a table had between two DDL statements, from the one before them.
//!
//! The columns of the result are exact. Definitions do not record the names of indexes and constraints, so a statement
//! that drops one is resolved in the safe direction: the result has only the unique keys that certainly held, and every
//! cascade that may have existed.

use super::{
    ColumnDeclaration, ColumnPosition, ForeignKey, NameComparison, Operation, declared_column::DeclarationContext,
    names::is_same_ignoring_case,
};
use crate::model::{Cascade, Column, ColumnType, JsonFormat, Table};

/// The operations of consecutive statements on one table.
pub type Statements<'a> = [&'a [Operation]];

/// What is known about a table after the last statement.
pub struct Replay<'a> {
    pub live_table: &'a Table,
    pub context: DeclarationContext<'a>,
    pub name_comparison: NameComparison,
}

/// A column, and its index in the definition before the statement.
type TrackedColumn = (Option<usize>, Column);

impl Replay<'_> {
    /// Returns `table` after `operations`, or `None` unless the `later` statements turn that into the live table.
    pub fn compute_definition(&self, table: &Table, operations: &[Operation], later: &Statements) -> Option<Table> {
        let definition = self.apply_statement(table, operations, later)?;
        // With `binlog_alter_two_phase`, MariaDB also logs an ALTER when it starts, and before it takes effect.
        if self.context.is_mariadb && later.first() == Some(&operations) && definition.columns != table.columns {
            return None;
        }
        let mut last_definition = definition.clone();
        for (index, operations) in later.iter().enumerate() {
            last_definition = self.apply_statement(&last_definition, operations, &later[index + 1..])?;
        }
        self.matches_live_table(&last_definition).then_some(definition)
    }

    fn matches_live_table(&self, table: &Table) -> bool {
        let live_table = self.live_table;
        let is_same_column = |(column, live_column): (&Column, &Column)| {
            is_same_ignoring_case(&column.name, &live_column.name)
                && column.kind == live_column.kind
                && column.nullable == live_column.nullable
                && column.generated.is_some() == live_column.generated.is_some()
        };
        let has_cascade = |live_cascade| table.cascades.iter().any(|cascade| is_same_cascade(cascade, live_cascade));
        table.columns.len() == live_table.columns.len()
            && table.columns.iter().zip(&live_table.columns).all(is_same_column)
            && table.unique_keys.iter().all(|key| live_table.unique_keys.contains(key))
            && live_table.cascades.iter().all(has_cascade)
    }

    fn apply_statement(&self, old: &Table, operations: &[Operation], later: &Statements) -> Option<Table> {
        if operations.contains(&Operation::Replace) {
            return None;
        }
        let (origins, columns): (Vec<_>, Vec<_>) =
            self.apply_column_operations(old, operations, later)?.into_iter().unzip();
        let map_index = |index: &usize| origins.iter().position(|origin| *origin == Some(*index));
        let map_indexes = |indexes: &Vec<usize>| indexes.iter().map(map_index).collect::<Option<Vec<_>>>();
        let map_cascade =
            |cascade: &Cascade| Some(Cascade { columns: map_indexes(&cascade.columns)?, ..cascade.clone() });
        let mut table = Table {
            columns,
            key: map_indexes(&old.key).unwrap_or_default(),
            unique_keys: old.unique_keys.iter().filter_map(map_indexes).collect(),
            indexes: old.indexes.iter().filter_map(map_indexes).collect(),
            cascades: old.cascades.iter().filter_map(map_cascade).collect(),
            ..old.clone()
        };
        if let Some(row_end) = old.storage.row_end {
            // A hidden `row_end` follows the last column.
            let hidden_offset = row_end.checked_sub(old.columns.len());
            table.storage.row_end = hidden_offset.map(|offset| table.columns.len() + offset).or(map_index(&row_end));
        }
        self.update_storage(&mut table);
        self.remove_unproven_keys(&mut table, operations, later);
        for operation in operations {
            match operation {
                Operation::AddUniqueKey { columns, is_primary } => add_unique_key(&mut table, columns, *is_primary)?,
                Operation::AddForeignKey(foreign_key) => self.add_cascade(&mut table, foreign_key)?,
                _ => {}
            }
        }
        select_key(&mut table);
        Some(table)
    }

    /// Follows the server's order: it changes the existing columns in place, and then applies each position clause.
    fn apply_column_operations(
        &self,
        old: &Table,
        operations: &[Operation],
        later: &Statements,
    ) -> Option<Vec<TrackedColumn>> {
        let mut columns = Vec::new();
        for (index, old_column) in old.columns.iter().enumerate() {
            let column = match find_column_operation(operations, &old_column.name) {
                Some(Operation::DropColumn(_)) => continue,
                Some(Operation::ModifyColumn { declaration, .. }) => {
                    let is_in_key = old.key.contains(&index) && !operations.contains(&Operation::DropPrimaryKey);
                    self.resolve_declaration(declaration, is_in_key, operations, later)?
                }
                Some(Operation::RenameColumn { new_name, .. }) => {
                    self.convert_charset(Column { name: new_name.clone(), ..old_column.clone() }, operations, later)
                }
                _ => self.convert_charset(old_column.clone(), operations, later),
            };
            columns.push((Some(index), column));
        }
        for operation in operations {
            let (Operation::AddColumn(declaration) | Operation::ModifyColumn { declaration, .. }) = operation else {
                continue;
            };
            let is_added = matches!(operation, Operation::AddColumn(_));
            // The statement has succeeded, so a clause that does not apply had IF EXISTS or IF NOT EXISTS.
            let index = match (find_tracked_column(&columns, &declaration.name), is_added) {
                (Some(_), true) | (None, false) => continue,
                (Some(index), false) => index,
                (None, true) => {
                    columns.push((None, self.resolve_declaration(declaration, false, operations, later)?));
                    columns.len() - 1
                }
            };
            let column = columns.remove(index);
            let new_index = match &declaration.position {
                None => index,
                Some(ColumnPosition::First) => 0,
                Some(ColumnPosition::After(name)) => find_tracked_column(&columns, name)? + 1,
            };
            columns.insert(new_index, column);
        }
        Some(columns)
    }

    /// Returns the column that `declaration` creates, or `None` if it contradicts the live table.
    fn resolve_declaration(
        &self,
        declaration: &ColumnDeclaration,
        is_in_key: bool,
        operations: &[Operation],
        later: &Statements,
    ) -> Option<Column> {
        let changes_default = |operation: &Operation| matches!(operation, Operation::SetDefaultCharset);
        let has_live_default = !later.iter().copied().flatten().any(changes_default);
        let default_collation = self.context.default_collation.filter(|_| has_live_default);
        let column = DeclarationContext { default_collation, ..self.context }.build_column(declaration, is_in_key);
        let column = self.convert_charset(column, operations, later);
        let Some(live_column) = self.find_unchanged_column(&column, later) else { return Some(column) };
        let is_consistent = match (&column.kind, &live_column.kind) {
            // The catalog may have replaced characters in the labels, or may not support the column.
            (ColumnType::Enum { .. }, ColumnType::Enum { .. }) | (ColumnType::Set { .. }, ColumnType::Set { .. }) => {
                true
            }
            (ColumnType::Unsupported { .. }, _) | (_, ColumnType::Unsupported { .. }) => true,
            (kind, live_kind) => kind == live_kind,
        };
        is_consistent.then(|| Column { name: column.name, ..live_column.clone() })
    }

    /// Applies a `CONVERT TO CHARACTER SET` in `operations`, whose result only the live table can provide.
    fn convert_charset(&self, column: Column, operations: &[Operation], later: &Statements) -> Column {
        if !has_charset(&column) || !operations.contains(&Operation::ConvertCharset) {
            return column;
        }
        match self.find_unchanged_column(&column, later) {
            Some(live_column) => Column { name: column.name, ..live_column.clone() },
            None => Column { kind: DeclarationContext::build_unresolved_type(), ..column },
        }
    }

    /// Returns the live form of `column`, unless the `later` statements change more than its name.
    fn find_unchanged_column(&self, column: &Column, later: &Statements) -> Option<&Column> {
        let mut name = column.name.as_str();
        for operations in later {
            match find_column_operation(operations, name) {
                Some(Operation::RenameColumn { new_name, .. }) => name = new_name,
                Some(_) => return None,
                None => {}
            }
            let changes_column = |operation: &Operation| match operation {
                Operation::ConvertCharset => {
                    has_charset(column) || matches!(column.kind, ColumnType::Unsupported { .. })
                }
                Operation::AddUniqueKey { columns, is_primary: true } => {
                    columns.iter().any(|key_column| is_same_ignoring_case(key_column, name))
                }
                _ => false,
            };
            if operations.iter().any(changes_column) {
                return None;
            }
        }
        Some(&self.live_table.columns[self.live_table.find_column(name)?])
    }

    /// Sets the storage properties that the catalog derives from the columns.
    fn update_storage(&self, table: &mut Table) {
        for name in &self.live_table.storage.session_dependent_columns {
            if table.find_column(name).is_some() && !table.storage.session_dependent_columns.contains(name) {
                table.storage.session_dependent_columns.push(name.clone());
            }
        }
        if !table.columns.iter().any(|column| column.kind == ColumnType::Json) {
            return;
        }
        if self.context.is_mariadb {
            table.storage.json = JsonFormat::Text;
        } else if table.storage.json == JsonFormat::Binary {
            table.storage.json = self.live_table.storage.json;
        }
    }

    fn remove_unproven_keys(&self, table: &mut Table, operations: &[Operation], later: &Statements) {
        let drops_index = operations.contains(&Operation::DropIndex);
        let drops_primary_key = operations.contains(&Operation::DropPrimaryKey);
        let keeps_primary_key = !drops_primary_key && !operations.iter().any(adds_primary_key);
        for key in std::mem::take(&mut table.unique_keys) {
            let is_table_key = key == table.key;
            let may_be_dropped = drops_index || drops_primary_key && is_table_key;
            let names = key.iter().map(|index| table.columns[*index].name.as_str()).collect();
            if !may_be_dropped
                || is_table_key && keeps_primary_key && drops_existing_primary_key(later)
                || self.is_key_retained(names, later)
            {
                table.unique_keys.push(key);
            }
        }
    }

    /// Returns whether the live table has a unique key on the columns `names`, which no `later` statement has added.
    fn is_key_retained<'a>(&self, mut names: Vec<&'a str>, later: &Statements<'a>) -> bool {
        for operations in later {
            for name in &mut names {
                match find_column_operation(operations, name).map(Operation::get_column_names) {
                    Some(Some((_, new_name))) => *name = new_name,
                    Some(None) => return false,
                    None => {}
                }
            }
            // A key on more columns becomes this key when those columns are dropped.
            let adds_key = |operation: &Operation| {
                matches!(operation, Operation::AddUniqueKey { columns, .. }
                    if names.iter().all(|name| columns.iter().any(|column| is_same_ignoring_case(column, name)))
                        && (columns.len() == names.len() || !self.has_unique_key(columns)))
            };
            if operations.iter().any(adds_key) {
                return false;
            }
        }
        self.has_unique_key(&names)
    }

    fn has_unique_key(&self, names: &[impl AsRef<str>]) -> bool {
        find_columns(self.live_table, names).is_some_and(|key| self.live_table.unique_keys.contains(&key))
    }

    fn add_cascade(&self, table: &mut Table, foreign_key: &ForeignKey) -> Option<()> {
        let mut live_parents = self.live_table.cascades.iter().map(|cascade| &cascade.parent);
        let live_parent = live_parents.find(|parent| self.name_comparison.is_same_table(parent, &foreign_key.parent));
        let cascade = Cascade {
            columns: find_columns(table, &foreign_key.columns)?,
            parent: live_parent.cloned().unwrap_or_else(|| self.name_comparison.normalize_name(&foreign_key.parent)),
            parent_columns: foreign_key.parent_columns.clone(),
            on_delete: foreign_key.on_delete,
            on_update: foreign_key.on_update,
        };
        if !table.cascades.iter().any(|existing| is_same_cascade(existing, &cascade)) {
            table.cascades.push(cascade);
        }
        Some(())
    }
}

/// Returns the operation that drops, modifies or renames the existing column `name`.
fn find_column_operation<'a>(operations: &'a [Operation], name: &str) -> Option<&'a Operation> {
    operations.iter().find(|operation| match operation {
        Operation::DropColumn(old_name)
        | Operation::ModifyColumn { old_name, .. }
        | Operation::RenameColumn { old_name, .. } => is_same_ignoring_case(old_name, name),
        _ => false,
    })
}

fn find_tracked_column(columns: &[TrackedColumn], name: &str) -> Option<usize> {
    columns.iter().position(|(_, column)| is_same_ignoring_case(&column.name, name))
}

fn find_columns(table: &Table, names: &[impl AsRef<str>]) -> Option<Vec<usize>> {
    names.iter().map(|name| table.find_column(name.as_ref())).collect()
}

fn has_charset(column: &Column) -> bool {
    matches!(column.kind, ColumnType::Text { .. } | ColumnType::Enum { .. } | ColumnType::Set { .. })
}

fn is_same_cascade(left: &Cascade, right: &Cascade) -> bool {
    let mut parent_columns = left.parent_columns.iter().zip(&right.parent_columns);
    left.columns == right.columns
        && left.parent == right.parent
        && left.on_delete == right.on_delete
        && left.on_update == right.on_update
        && parent_columns.all(|(left, right)| is_same_ignoring_case(left, right))
}

fn adds_primary_key(operation: &Operation) -> bool {
    matches!(operation, Operation::AddUniqueKey { is_primary: true, .. })
}

/// Returns whether `statements` drop a primary key that none of them has added, which proves that it existed.
fn drops_existing_primary_key(statements: &Statements) -> bool {
    let drops_key = |operations: &[Operation]| operations.contains(&Operation::DropPrimaryKey);
    let mut statements = statements.iter().copied();
    statements
        .find(|operations| drops_key(operations) || operations.iter().any(adds_primary_key))
        .is_some_and(drops_key)
}

fn add_unique_key(table: &mut Table, names: &[String], is_primary: bool) -> Option<()> {
    let key = find_columns(table, names)?;
    if is_primary {
        for index in &key {
            table.columns[*index].nullable = false;
        }
        table.key = key.clone();
    }
    if !table.unique_keys.contains(&key) {
        table.indexes.push(key.clone());
        table.unique_keys.push(key);
    }
    Some(())
}

/// Replaces the table's key if it is no longer a unique key without nullable columns.
fn select_key(table: &mut Table) {
    let is_not_null = |key: &&Vec<usize>| key.iter().all(|index| !table.columns[*index].nullable);
    let candidates = table.unique_keys.iter().filter(is_not_null);
    table.key = candidates.min_by_key(|key| (**key != table.key, *key)).cloned().unwrap_or_default();
}
