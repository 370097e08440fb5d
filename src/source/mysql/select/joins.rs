//! Fetches the joined rows for a slice of root rows, with one query per join regardless of the row count.
//!
//! The server joins the distinct values of the parents' columns to the other table, and returns each row with the
//! exact value that it matched. Only the server therefore applies collations and conversions, and this module assigns
//! rows to parents by plain equality. Integers need no conversion, so they are listed directly in the query.
//! The caller's snapshot keeps all the queries consistent.

use futures_util::future::BoxFuture;
use hashbrown::HashMap;
use mysql_async::{Conn, Error};

use super::{
    PAGE_BYTES,
    block::{CellFormat, JoinedRows, ResultBlock},
    cell::Cell,
    condition::{self, is_integer},
    literal::quote_table,
};
use crate::{
    model::{Join, Key, RowBlock, Selection, Table, Unavailable},
    source::mysql::charset::Charsets,
    util::quote_identifier,
};

/// The memory limit for the rows joined to a single root row, which cannot be split across pages.
const MAX_ROOT_BYTES: usize = 128 << 20;
/// Keeps a query well below the smallest default `max_allowed_packet`.
const MAX_IN_LIST_VALUES: usize = 50_000;

pub fn build_size_limit_error() -> Unavailable {
    Unavailable::invalid(format!("the rows joined to this row exceed the limit of {} MB", MAX_ROOT_BYTES >> 20))
}

/// Attaches the joined rows to `roots`. Trailing root rows are removed until the joined rows fit the memory limit.
pub async fn attach_joined_rows(conn: &mut Conn, selection: &Selection, roots: &mut ResultBlock) -> Result<(), Error> {
    if selection.joins.is_empty() || roots.image_count() == 0 {
        return Ok(());
    }
    let table = &*selection.table;
    loop {
        let root_count = roots.image_count();
        let build_parent_clause = |columns: &[usize]| {
            let keys: Vec<_> = (0..root_count).filter_map(|row| roots.get_exact_key(row, columns)).collect();
            // Exact keys need no conversion.
            let predicate = condition::build_match_condition(table, columns, &keys, &Charsets::default());
            format!("{} AS t WHERE {predicate}", quote_table(&table.name))
        };
        let parent_clauses = if table.key.is_empty() {
            selection.joins.iter().map(|join| build_parent_clause(&get_parent_columns(join))).collect()
        } else {
            vec![build_parent_clause(&table.key); selection.joins.len()]
        };
        let mut remaining_bytes = if root_count == 1 { MAX_ROOT_BYTES } else { PAGE_BYTES };
        if fetch_joins(conn, selection, roots, parent_clauses, &mut remaining_bytes).await? {
            return Ok(());
        }
        if root_count == 1 {
            let build_oversized_join =
                |join: &Join| JoinedRows { rows: ResultBlock::new(&join.selection), ranges: vec![None] };
            roots.joins = selection.joins.iter().map(build_oversized_join).collect();
            return Ok(());
        }
        roots.reorder_rows(0..root_count.div_ceil(4));
    }
}

/// Fetches the joined rows of `parents` recursively. `parent_clauses` has one FROM clause per join, which selects the
/// parents as `t`. Returns false if the rows exceed `remaining_bytes`.
fn fetch_joins<'a>(
    conn: &'a mut Conn,
    selection: &'a Selection,
    parents: &'a mut ResultBlock,
    parent_clauses: Vec<String>,
    remaining_bytes: &'a mut usize,
) -> BoxFuture<'a, Result<bool, Error>> {
    Box::pin(async move {
        let mut joins = Vec::new();
        for (join, parent_clause) in selection.joins.iter().zip(parent_clauses) {
            let join_columns = get_parent_columns(join);
            let keys: Vec<_> =
                (0..parents.image_count()).map(|row| parents.get_exact_key(row, &join_columns)).collect();
            let join_clause = build_integer_clause(join, &selection.table, &keys)
                .unwrap_or_else(|| build_derived_table_clause(join, &selection.table, &parent_clause));
            let Some(mut joined) =
                fetch_joined_rows(conn, join, &selection.table, &keys, &join_clause, remaining_bytes).await?
            else {
                return Ok(false);
            };
            let parent_clauses = vec![join_clause.sql; join.selection.joins.len()];
            if joined.rows.image_count() > 0
                && !fetch_joins(conn, &join.selection, &mut joined.rows, parent_clauses, remaining_bytes).await?
            {
                return Ok(false);
            }
            joins.push(joined);
        }
        parents.joins = joins;
        Ok(true)
    })
}

fn get_parent_columns(join: &Join) -> Vec<usize> {
    join.on.iter().map(|&(_, parent_column)| parent_column).collect()
}

struct JoinClause {
    /// The SQL after `FROM`, in which the joined table has the alias `t`.
    sql: String,
    /// The expressions for the exact parent values that a row matched.
    match_expressions: Vec<String>,
    /// Whether an index may return the rows ordered by `match_expressions`.
    is_grouped: bool,
}

fn build_integer_clause(join: &Join, parent: &Table, keys: &[Option<Key>]) -> Option<JoinClause> {
    let table = &join.selection.table;
    let &[(joined_column, parent_column)] = &join.on[..] else { return None };
    if !is_integer(&table.columns[joined_column])
        || !is_integer(&parent.columns[parent_column])
        || keys.len() > MAX_IN_LIST_VALUES
    {
        return None;
    }
    let mut values: Vec<_> = keys.iter().flatten().cloned().collect();
    values.sort_unstable();
    values.dedup();
    let predicate = condition::build_match_condition(table, &[joined_column], &values, &Charsets::default());
    let sql = format!("{} AS t WHERE {predicate}", quote_table(&table.name));
    Some(JoinClause {
        sql,
        match_expressions: vec![format!("t.{}", quote_identifier(&table.columns[joined_column].name))],
        is_grouped: true,
    })
}

fn build_derived_table_clause(join: &Join, parent: &Table, parent_clause: &str) -> JoinClause {
    let values = get_parent_columns(join).into_iter().enumerate().map(|(index, column)| {
        let name = format!("t.{}", quote_identifier(&parent.columns[column].name));
        // The binary cast prevents DISTINCT from merging values that are equal under the column's collation.
        format!("{name} AS v{index}, CAST({name} AS BINARY) AS b{index}")
    });
    let parent_operands: Vec<_> = (0..join.on.len()).map(|index| format!("p.v{index}")).collect();
    let sql = format!(
        "(SELECT DISTINCT {} FROM {parent_clause}) AS p JOIN {} AS t ON {}",
        values.collect::<Vec<_>>().join(", "),
        quote_table(&join.selection.table.name),
        condition::build_join_condition(join, parent, &parent_operands),
    );
    let exact_value = |(index, column): (usize, usize)| {
        CellFormat::for_exact_value(&parent.columns[column].kind).build_expression(&format!("p.v{index}"))
    };
    JoinClause {
        sql,
        match_expressions: get_parent_columns(join).into_iter().enumerate().map(exact_value).collect(),
        is_grouped: false,
    }
}

async fn fetch_joined_rows(
    conn: &mut Conn,
    join: &Join,
    parent: &Table,
    keys: &[Option<Key>],
    join_clause: &JoinClause,
    remaining_bytes: &mut usize,
) -> Result<Option<JoinedRows>, Error> {
    let join_columns = get_parent_columns(join);
    let mut rows = ResultBlock::new(&join.selection);
    let sql = format!(
        "SELECT {}, {} FROM {} {} LIMIT {}",
        join_clause.match_expressions.join(", "),
        rows.build_select_list("t."),
        join_clause.sql,
        build_join_order(join, join_clause),
        *remaining_bytes / rows.min_row_bytes() + 2,
    );
    let mut groups = HashMap::<Option<Key>, usize>::new();
    let mut row_groups = Vec::new();
    let mut previous_cells = Vec::new();
    let mut buffer = Vec::new();
    let record_group = |cells: &[Option<mysql_async::Value>]| {
        if let Some(&group) = row_groups.last()
            && previous_cells == cells
        {
            row_groups.push(group);
            return;
        }
        cells.clone_into(&mut previous_cells);
        buffer.clear();
        let exact_value = |(cell, &column): (&Option<_>, &usize)| {
            Cell::new(cell.as_ref()?, &mut buffer).decode_exact_datum(&buffer, &parent.columns[column])
        };
        let key = cells.iter().zip(&join_columns).map(exact_value).collect();
        let next_group = groups.len();
        row_groups.push(*groups.entry(key).or_insert(next_group));
    };
    let is_complete = rows.fetch_rows(conn, sql, *remaining_bytes, join_columns.len(), record_group).await?;
    if !is_complete {
        return Ok(None);
    }
    let Some(unused_bytes) = remaining_bytes.checked_sub(rows.size_in_bytes()) else { return Ok(None) };
    *remaining_bytes = unused_bytes;

    if !row_groups.is_sorted() {
        // The sort is stable, so each group keeps the server's order.
        let mut order: Vec<_> = (0..rows.image_count()).collect();
        order.sort_by_key(|&row| row_groups[row]);
        rows.reorder_rows(order.into_iter());
        row_groups.sort_unstable();
    }
    let next_range = |end: &mut usize, group: &[usize]| Some(std::mem::replace(end, *end + group.len())..*end);
    let group_ranges: Vec<_> = row_groups.chunk_by(usize::eq).scan(0, next_range).collect();
    let ranges =
        keys.iter().map(|key| Some(groups.get(key).map_or(0..0, |&group| group_ranges[group].clone()))).collect();
    Ok(Some(JoinedRows { rows, ranges }))
}

/// Builds the ORDER BY clause. Ties are broken by the key, or by the selected columns if the table has no key, so that
/// the row order is deterministic.
fn build_join_order(join: &Join, join_clause: &JoinClause) -> String {
    let table = &join.selection.table;
    let tie_breakers = if table.key.is_empty() { &join.selection.columns } else { &table.key };
    let terms = join.order_by.iter().copied().chain(tie_breakers.iter().map(|&column| (column, false)));
    let terms = terms.map(|(column, is_descending)| {
        format!("t.{}{}", quote_identifier(&table.columns[column].name), if is_descending { " DESC" } else { "" })
    });
    let group_terms: &[String] = if join_clause.is_grouped { &join_clause.match_expressions } else { &[] };
    condition::build_order_by(group_terms.iter().cloned().chain(terms))
}
