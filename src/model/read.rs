//! The queries that a refresh sends to the source, and their results.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{RowBlock, Table};

/// A column value that identifies rows in a query. Checkpoints and dead letters store it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Datum {
    Int(i64),
    /// Used only above `i64::MAX`, so that each integer has exactly one representation.
    UInt(u64),
    /// Text and labels, as well as decimals, floats and temporal values in a format that the server parses losslessly.
    Text(String),
    Bytes {
        #[serde(with = "hex")]
        hex: Vec<u8>,
    },
}

impl fmt::Display for Datum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(number) => number.fmt(f),
            Self::UInt(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
            Self::Bytes { hex } => hex::encode(hex).fmt(f),
        }
    }
}

pub type Key = Vec<Datum>;

/// The columns to read from a table, and the rows to join to each of its rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub table: Arc<Table>,
    /// Indexes into `table.columns`. The table's key columns are always read in addition to these.
    pub columns: Vec<usize>,
    pub joins: Vec<Join>,
}

impl Selection {
    /// Returns this selection followed by all selections that are joined to it, at any depth.
    pub fn flatten_joins(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.joins.iter().flat_map(|join| join.selection.flatten_joins())).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    pub selection: Selection,
    /// Pairs of a joined table's column index and a parent's column index, compared with the server's equality.
    pub on: Vec<(usize, usize)>,
    /// Pairs of a joined table's column index and a flag for descending order. The table's key breaks ties.
    pub order_by: Vec<(usize, bool)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RowFilter {
    All,
    /// An SQL condition, exactly as the operator entered it.
    Where(String),
    /// Rows from which `path`, a sequence of indexes into `joins`, reaches a row whose `columns` equal one of `values`.
    /// If `path` is empty, `columns` refer to the selected row itself.
    Matching {
        path: Vec<usize>,
        columns: Vec<usize>,
        values: Vec<Key>,
    },
    /// Rows from which `path` reaches a row that the join with the index `join` would match with a joined row whose
    /// `on` columns have one of `values`. The result may include other rows too.
    Joining {
        path: Vec<usize>,
        join: usize,
        values: Vec<Key>,
    },
}

/// A query for one page of rows, in the server's sort order of the table's key.
#[derive(Clone, Debug)]
pub struct PageQuery {
    pub selection: Arc<Selection>,
    pub filter: RowFilter,
    /// The `Chunk::next_key` of the previous page, or `None` for the first page.
    pub after_key: Option<Key>,
}

pub struct Chunk {
    pub rows: Arc<dyn RowBlock>,
    /// The key after which the next page starts, or `None` if this is the last page.
    pub next_key: Option<Key>,
}
