//! The change events that a source delivers to a lane.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Catalog, Column, ColumnType, Position, Row, RowBlock, Table, TableName};

/// One or more complete transactions, or one part of a transaction that is too large to buffer.
/// A lane applies a segment in a single step.
pub struct Segment {
    pub changes: Vec<Change>,
    pub end_position: Position,
}

#[derive(Clone)]
pub enum Change {
    Rows(RowChanges),
    /// Like `Rows`, except that outputs that own entries read the rows again instead of using the images.
    Unconfirmed(RowChanges),
    /// A statement may have changed the table's rows without producing row events.
    Stale(TableName),
    /// All rows of the table were deleted. Only sources without snapshot support emit this; the others emit `Stale`.
    Truncated(TableName),
    /// New table definitions, which apply from this position on.
    SchemaChange(Vec<SchemaChange>),
    /// Offsets before and after this point are not comparable. If `data_loss_reason` is set, changes are missing too.
    LogDiscontinuity {
        data_loss_reason: Option<String>,
    },
}

#[derive(Clone)]
pub struct RowChanges {
    pub table: Arc<Table>,
    pub kind: ChangeKind,
    pub images: Arc<dyn RowBlock>,
    pub metadata: EventMetadata,
    /// The images only identify the rows to read again, because a rollback may have undone their values.
    pub requires_reread: bool,
}

/// The log position and timestamp of an event.
#[derive(Clone, Debug, Default)]
pub struct EventMetadata {
    pub file: Arc<str>,
    pub start_offset: u64,
    /// The event's timestamp, in Unix seconds.
    pub timestamp: u32,
}

impl std::fmt::Display for EventMetadata {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.start_offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Insert,
    /// The images alternate between the old and the new version of each row.
    Update,
    Delete,
}

impl RowChanges {
    pub fn row_count(&self) -> usize {
        self.images.image_count() / if self.kind == ChangeKind::Update { 2 } else { 1 }
    }

    /// Iterates over the old and the new image of each changed row.
    pub fn image_pairs(&self) -> impl Iterator<Item = (Option<Row<'_>>, Option<Row<'_>>)> {
        let get_row = |index| self.images.is_current(index).then(|| Row::new(&*self.images, index));
        (0..self.row_count()).map(move |index| match self.kind {
            ChangeKind::Insert => (None, get_row(index)),
            ChangeKind::Update => (get_row(2 * index), get_row(2 * index + 1)),
            ChangeKind::Delete => (get_row(index), None),
        })
    }
}

#[derive(Clone, Debug)]
pub struct SchemaChange {
    pub name: TableName,
    /// `None` if the table no longer exists.
    pub definition: Option<TableDefinition>,
    pub affected_columns: AffectedColumns,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableDefinition {
    /// The last known definition.
    pub table: Option<Arc<Table>>,
    /// False between two DDL statements that the catalog already reflects: the intermediate schema is unknown.
    #[serde(rename = "trusted")]
    pub is_confirmed: bool,
}

/// The columns whose stored values a DDL statement may have changed.
#[derive(Clone, Debug, PartialEq)]
pub enum AffectedColumns {
    /// Lowercase column names.
    Columns(Vec<String>),
    All,
}

impl AffectedColumns {
    pub const NONE: Self = Self::Columns(Vec::new());

    pub fn merge(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Columns(names), Self::Columns(other_names)) => names.extend(other_names),
            _ => *self = Self::All,
        }
    }

    /// Adds the columns whose values may differ because their definitions differ between `old` and `new`.
    pub fn with_changed_columns(mut self, old: &Table, new: &Table) -> Self {
        let is_preserved = |column: &Column| {
            old.find_column(&column.name).is_some_and(|index| preserves_values(&old.columns[index], column))
        };
        let is_changed =
            |index: &usize| !is_preserved(&new.columns[*index]) || self.contains(&new.columns[*index].name);
        let changed = new.with_generated(&(0..new.columns.len()).filter(is_changed).collect::<Vec<_>>());
        self.merge(Self::Columns(changed.iter().map(|index| new.columns[*index].name.to_lowercase()).collect()));
        self
    }

    pub fn contains(&self, column: &str) -> bool {
        match self {
            Self::Columns(names) => names.contains(&column.to_lowercase()),
            Self::All => true,
        }
    }
}

/// Returns whether altering a column from `old` to `new` leaves all stored values unchanged.
fn preserves_values(old: &Column, new: &Column) -> bool {
    use ColumnType::{Binary, Decimal, Enum, Int, Set, Text};
    let is_lossless = match (&old.kind, &new.kind) {
        (Int { bytes: from, unsigned: old_attribute }, Int { bytes: to, unsigned: new_attribute }) => {
            old_attribute == new_attribute && from <= to || *old_attribute && from < to
        }
        (Decimal { precision: from, scale: old_attribute }, Decimal { precision: to, scale: new_attribute }) => {
            old_attribute == new_attribute && from <= to
        }
        (
            Text { collation: old_attribute, max_chars: from, fixed: was_fixed },
            Text { collation: new_attribute, max_chars: to, fixed: is_fixed },
        ) => old_attribute == new_attribute && was_fixed == is_fixed && from <= to,
        (Binary { max_bytes: from, fixed: false }, Binary { max_bytes: to, fixed: false }) => from <= to,
        (Enum { collation: old_attribute, labels: from }, Enum { collation: new_attribute, labels: to })
        | (Set { collation: old_attribute, labels: from }, Set { collation: new_attribute, labels: to }) => {
            old_attribute == new_attribute && to.starts_with(from)
        }
        (from, to) => from == to,
    };
    is_lossless && !tightens_limits(old, new) && (new.nullable || !old.nullable) && old.generated == new.generated
}

/// Returns whether the `limits` of `new` may exclude a value of `old`. Unknown limits count as unchanged.
fn tightens_limits(old: &Column, new: &Column) -> bool {
    const MAX_CHARACTER_BYTES: u64 = 4;
    let (Some(old_limits), Some(new_limits)) = (old.limits, new.limits) else { return false };
    let may_exceed_byte_limit = match (&old.kind, &new.kind) {
        (ColumnType::Text { max_chars: from, .. }, ColumnType::Text { max_chars: to, .. }) => {
            new_limits.counts_bytes && !old_limits.counts_bytes && from.saturating_mul(MAX_CHARACTER_BYTES) > *to
        }
        _ => false,
    };
    may_exceed_byte_limit
        || new_limits.is_auto_increment && !old_limits.is_auto_increment
        || new_limits.unsigned && !old_limits.unsigned
        || new_limits.digits != old_limits.digits
}

/// The serialized form of `TableDefinitions`. JSON does not allow a `TableName` as an object key.
type DefinitionList = Vec<(TableName, TableDefinition)>;

/// The table definitions in effect at one log position.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "DefinitionList", into = "DefinitionList")]
pub struct TableDefinitions(pub BTreeMap<TableName, TableDefinition>);

impl TableDefinitions {
    pub fn from_catalog(catalog: &Catalog) -> Self {
        let confirm_table = |table: &Arc<Table>| TableDefinition { table: Some(table.clone()), is_confirmed: true };
        Self(catalog.iter().map(|(name, table)| (name.clone(), confirm_table(table))).collect())
    }

    /// Returns the schema changes that transform `self` into `newer`, when the DDL statements in between are unknown.
    pub fn diff_schemas(&self, newer: &Self) -> Vec<SchemaChange> {
        let dropped = self.0.keys().filter(|name| !newer.0.contains_key(name));
        let changed = newer.0.keys().filter(|name| self.0.get(name) != newer.0.get(name));
        let build_change = |name: &TableName| {
            let affected_columns = match [self, newer].map(|definitions| definitions.0.get(name)?.table.as_ref()) {
                [Some(old), Some(new)] if old.storage.provenance == new.storage.provenance => {
                    AffectedColumns::NONE.with_changed_columns(old, new)
                }
                _ => AffectedColumns::All,
            };
            SchemaChange { name: name.clone(), definition: newer.0.get(name).cloned(), affected_columns }
        };
        dropped.chain(changed).map(build_change).collect()
    }

    pub fn apply_changes(&mut self, changes: &[SchemaChange]) {
        for SchemaChange { name, definition, .. } in changes {
            match definition {
                Some(definition) => self.0.insert(name.clone(), definition.clone()),
                None => self.0.remove(name),
            };
        }
    }

    pub fn to_catalog(&self) -> Catalog {
        self.0.iter().filter_map(|(name, definition)| Some((name.clone(), definition.table.clone()?))).collect()
    }
}

impl From<DefinitionList> for TableDefinitions {
    fn from(tables: DefinitionList) -> Self {
        Self(tables.into_iter().collect())
    }
}

impl From<TableDefinitions> for DefinitionList {
    fn from(definitions: TableDefinitions) -> Self {
        definitions.0.into_iter().collect()
    }
}
