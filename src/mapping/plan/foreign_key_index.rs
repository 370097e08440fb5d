//! A foreign-key index maps each parent row to the child values that are still needed after a cascade has deleted or
//! changed the children.
//!
//! An index entry is a key in the local index. It consists of the index's prefix, the parent's *bucket* and the child's
//! stored values. The bucket is a hash that is equal whenever the server compares two values as equal.

use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{Body, EntryKey, Plan, TablePlan};
use crate::{
    codec::encode,
    model::{
        Cascade, ColumnType, INDEX_ID_PREFIX, IndexKeyPrefix, Row, Selection, Table, Unavailable, Value,
        build_index_destination, build_index_key_prefix,
        collation::{CollationMethod, CollationRegistry, LazyCollation, Weights},
    },
};

/// The index of one foreign key of the child table `table`.
#[derive(Clone)]
pub struct ForeignKeyIndex {
    pub id: String,
    pub table: Arc<Table>,
    columns: Vec<usize>,
    /// For each of `columns`, the weight table of its collation, if comparing the column requires one.
    weights: Vec<Option<Arc<LazyCollation<Weights>>>>,
    /// The child columns whose values are stored in each index entry.
    stored_columns: Vec<usize>,
    hash: u64,
    key_prefix: IndexKeyPrefix,
}

impl ForeignKeyIndex {
    /// Returns `None` if `table` has no key to paginate by, or if the server's equality comparison of the foreign key
    /// columns cannot be reproduced.
    pub fn new(
        table: &Arc<Table>,
        cascade: &Cascade,
        parent: &Table,
        stored_columns: &[usize],
        collations: &CollationRegistry,
    ) -> Option<Self> {
        let request_weights = |(column, parent_column): (&usize, &String)| {
            let child_type = &table.columns[*column].kind;
            let parent_column = &parent.columns[parent.find_column(parent_column)?].kind;
            match child_type {
                ColumnType::Text { collation, .. } => match CollationMethod::from_collation(collation)? {
                    CollationMethod::CodePoint { .. } => Some(None),
                    _ => Some(Some(collations.weights.request_table(collation))),
                },
                ColumnType::Binary { .. } => Some(None),
                ColumnType::Float | ColumnType::Double | ColumnType::Unsupported { .. } => None,
                _ => (child_type == parent_column).then_some(None),
            }
        };
        let weights =
            cascade.columns.iter().zip(&cascade.parent_columns).map(request_weights).collect::<Option<_>>()?;
        let join_column_names = |columns: &[usize]| {
            columns.iter().map(|index| table.columns[*index].name.as_str()).collect::<Vec<_>>().join(",")
        };
        let hash = xxh3_64(
            format!("{}\0{}\0{}", table.name, join_column_names(&cascade.columns), join_column_names(stored_columns))
                .as_bytes(),
        );
        let id = format!("{INDEX_ID_PREFIX}{}({}) {hash:016x}", table.name, join_column_names(&cascade.columns));
        if table.key.is_empty() {
            return None;
        }
        let columns = cascade.columns.clone();
        Some(Self {
            key_prefix: build_index_key_prefix(&id),
            id,
            table: table.clone(),
            columns,
            weights,
            stored_columns: stored_columns.to_vec(),
            hash,
        })
    }

    pub fn build_plan(&self) -> Plan {
        let selection =
            Arc::new(Selection { table: self.table.clone(), columns: self.stored_columns.clone(), joins: Vec::new() });
        let root = TablePlan {
            key_selection: selection.clone(),
            selection,
            key_columns: self.stored_columns.clone(),
            has_unique_key: true,
            filters: Vec::new(),
            required_value: None,
            key_conditions: Vec::new(),
            entry_key: EntryKey::ForeignKeyIndex(Box::new(self.clone())),
            body: Body::Empty,
        };
        let destination = build_index_destination(&self.id);
        Plan { destination, fingerprint: self.hash, roots: vec![Arc::new(root)], warnings: Vec::new() }
    }

    /// Returns whether buckets depend on the weight table of a collation.
    pub fn uses_collation(&self) -> bool {
        self.weights.iter().any(Option::is_some)
    }

    /// Hashes `columns` of `row`, which are a child's foreign key or the referenced columns of a parent.
    /// Returns `None` if one of them is NULL.
    pub fn compute_bucket(&self, row: Row, columns: &[usize]) -> Result<Option<u64>, Unavailable> {
        let mut hasher = Xxh3Default::new();
        let mut text = Vec::new();
        for (column, weights) in columns.iter().zip(&self.weights) {
            match (row.value(*column)?, weights) {
                (Value::Null, _) => return Ok(None),
                (Value::Text(value), Some(weights)) => {
                    let weights = weights.table.get().ok_or_else(|| {
                        let name = &self.table.name;
                        Unavailable::invalid(format!(
                            "collation weight table for a foreign key of `{name}` is not loaded"
                        ))
                    })?;
                    for weight in weights.iter_non_space_weights(&value) {
                        hasher.update(&weight.to_le_bytes());
                    }
                }
                (Value::Text(value), None) => hasher.update(value.trim_end_matches(' ').as_bytes()),
                (Value::Int(number), _) => hasher.update(&number.to_le_bytes()),
                (Value::UInt(number), _) => hasher.update(&number.to_le_bytes()),
                (value, _) => {
                    text.clear();
                    encode::write_text(&value, &mut text);
                    hasher.update(&text);
                }
            }
        }
        Ok(Some(hasher.digest()))
    }

    /// Returns the prefix of the index entries of `bucket`.
    pub fn build_bucket_prefix(&self, bucket: u64) -> Vec<u8> {
        [self.key_prefix, bucket.to_be_bytes()].concat()
    }

    pub(super) fn write_key(&self, row: Row, out: &mut Vec<u8>) -> Result<bool, Unavailable> {
        let Some(bucket) = self.compute_bucket(row, &self.columns)? else { return Ok(false) };
        out.extend_from_slice(&self.key_prefix);
        out.extend_from_slice(&bucket.to_be_bytes());
        pack_columns(row, &self.stored_columns, out)?;
        Ok(true)
    }

    /// Decodes the `key` of an index entry into its bucket and a child row in which only the stored columns are set.
    pub fn decode_key(&self, key: &[u8]) -> Option<(u64, Vec<Option<Value<'static>>>)> {
        let (bucket, values) = key.strip_prefix(&self.key_prefix)?.split_first_chunk()?;
        let mut row = vec![None; self.table.columns.len()];
        unpack_columns(values, &self.stored_columns, &mut row)?;
        Some((u64::from_be_bytes(*bucket), row))
    }

    /// Returns whether a column of the foreign key is NULL in the child `row`.
    pub fn has_null_foreign_key(&self, row: &[Option<Value<'static>>]) -> bool {
        self.columns.iter().any(|column| matches!(row[*column], Some(Value::Null)))
    }

    /// Sets the foreign key columns of the child `row` to `packed`, which comes from `pack_columns`, or to NULL if
    /// `packed` is empty. Columns that are generated from them become unknown.
    pub fn update_foreign_key(&self, row: &mut [Option<Value<'static>>], packed: &[u8]) {
        for column in self.table.with_generated(&self.columns) {
            row[column] = None;
        }
        if unpack_columns(packed, &self.columns, row).is_none() {
            for column in &self.columns {
                row[*column] = Some(Value::Null);
            }
        }
    }
}

/// Appends the values of `columns` in `row` to `out`, serialized with postcard.
pub fn pack_columns(row: Row, columns: &[usize], out: &mut Vec<u8>) -> Result<(), Unavailable> {
    for column in columns {
        postcard::to_extend(&row.value(*column)?, &mut *out)
            .map_err(|error| Unavailable::invalid(error.to_string()))?;
    }
    Ok(())
}

fn unpack_columns(mut packed: &[u8], columns: &[usize], row: &mut [Option<Value<'static>>]) -> Option<()> {
    for column in columns {
        let value;
        (value, packed) = postcard::take_from_bytes(packed).ok()?;
        row[*column] = Some(value);
    }
    Some(())
}
