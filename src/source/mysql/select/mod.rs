//! Reads rows with paginated, non-locking queries.
//!
//! Pages are ordered by the table's key, and only the server compares keys. A page is read in slices. Each slice is
//! sized from the average size of the rows so far, so that few fetched rows have to be discarded.

mod block;
mod cell;
mod condition;
mod joins;
mod literal;
mod parents;
mod text;

use std::sync::Arc;

pub use block::ResultBlock;
pub use condition::join_with_or;
pub use literal::{apply_collation, format_utf8_literal, quote_table};
use mysql_async::{Conn, Error, prelude::Queryable};
pub use text::parse_text_value;

use super::charset::Charsets;
use crate::model::{Chunk, ColumnType, Datum, Key, PageQuery, RowBlock, RowFilter, Selection};

/// Initializes a connection. It overrides every server default that could change or truncate a result.
pub const SESSION_INIT_SQL: &str = "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', autocommit = 1, \
    completion_type = 0, sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_quote_show_create = 1, \
    max_sort_length = 4096 \
    /*!50709 , range_optimizer_max_mem_size = 0 */ \
    /*!80012 , sort_buffer_size = 33554432 */ \
    /*!80030 , show_gipk_in_create_table_and_information_schema = ON */ \
    /*M!100318 , in_predicate_conversion_threshold = 0 */; \
    SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";

const PAGE_BYTES: usize = 8 << 20;
/// The row count of a page's first slice when the row size is not known in advance.
const PROBE_ROWS: usize = 32;

/// Reads up to `limit` rows, or fewer if they are large. With joins, all rows come from one snapshot.
pub async fn read_page(
    conn: &mut Conn,
    charsets: &Charsets,
    request: &PageQuery,
    limit: usize,
) -> Result<Chunk, Error> {
    read_page_with_size_hint(conn, charsets, request, limit, None).await
}

/// Like `read_page`. `row_bytes` is the average row size of an earlier page, which avoids a small probing slice.
pub async fn read_page_with_size_hint(
    conn: &mut Conn,
    charsets: &Charsets,
    request: &PageQuery,
    limit: usize,
    row_bytes: Option<usize>,
) -> Result<Chunk, Error> {
    if request.selection.joins.is_empty() {
        return fetch_page(conn, charsets, request, limit.max(1), row_bytes).await;
    }
    conn.query_drop("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await?;
    let chunk = fetch_page(conn, charsets, request, limit.max(1), row_bytes).await;
    let rollback_result = conn.query_drop("ROLLBACK").await;
    chunk.and_then(|chunk| rollback_result.map(|()| chunk))
}

pub fn build_condition(selection: &Selection, filter: &RowFilter) -> String {
    condition::build_filter_condition(selection, filter, &Charsets::default())
}

async fn fetch_page(
    conn: &mut Conn,
    charsets: &Charsets,
    request: &PageQuery,
    limit: usize,
    row_bytes: Option<usize>,
) -> Result<Chunk, Error> {
    let selection = &*request.selection;
    let table = &*selection.table;
    let predicate = condition::build_filter_condition(selection, &request.filter, charsets);
    let mut page = ResultBlock::new(selection);
    let mut after = request.after_key.clone();
    let initial_row_count = row_bytes
        .map_or_else(|| estimate_first_slice_rows(selection), |bytes| (PAGE_BYTES / 8 * 7 / bytes.max(1)).max(2));
    let mut requested_count = initial_row_count.min(limit);
    loop {
        let mut slice = ResultBlock::new(selection);
        if let (RowFilter::All, Some(bytes), []) = (&request.filter, row_bytes, &selection.joins[..]) {
            slice.reserve(requested_count, bytes);
        }
        let select =
            format!("SELECT {} FROM {} WHERE {predicate}", slice.build_select_list(""), quote_table(&table.name));
        let sql = if table.key.is_empty() {
            format!("{select} LIMIT {}, {requested_count}", get_row_offset(&after))
        } else {
            format!("{select} {} LIMIT {requested_count}", condition::build_keyset_clause(table, after.as_ref()))
        };
        let is_complete =
            slice.fetch_rows(conn, sql, PAGE_BYTES.saturating_sub(page.size_in_bytes()), 0, |_| ()).await?;
        let fetched_count = slice.image_count();
        joins::attach_joined_rows(conn, selection, &mut slice).await?;

        let retained_count = slice.image_count();
        if is_complete && retained_count == fetched_count && fetched_count < requested_count {
            page.append(slice);
            return Ok(Chunk { rows: Arc::new(page), next_key: None });
        }
        after = if table.key.is_empty() {
            Some(vec![Datum::Int(get_row_offset(&after) + retained_count as i64)])
        } else {
            Some(slice.get_exact_key(retained_count - 1, &table.key).ok_or_else(build_key_mismatch_error)?)
        };
        page.append(slice);
        let row_count = page.image_count();
        let bytes = page.size_in_bytes();
        if row_count == limit || retained_count < requested_count || bytes > PAGE_BYTES / 4 * 3 {
            return Ok(Chunk { rows: Arc::new(page), next_key: after });
        }
        requested_count = ((PAGE_BYTES - bytes) / bytes.div_ceil(row_count).max(1)).clamp(1, limit - row_count);
    }
}

/// Returns the row offset in the cursor `after`. A table without a key is paginated by offset.
fn get_row_offset(after: &Option<Key>) -> i64 {
    if let Some([Datum::Int(row_offset)]) = after.as_deref() { *row_offset } else { 0 }
}

fn build_key_mismatch_error() -> Error {
    Error::Other("the table's key values no longer match its definition".into())
}

fn estimate_first_slice_rows(selection: &Selection) -> usize {
    let get_max_column_bytes = |&column: &usize| match selection.table.columns[column].kind {
        ColumnType::Text { max_chars: length, .. } | ColumnType::Binary { max_bytes: length, .. } => length,
        ColumnType::Json | ColumnType::Geometry | ColumnType::Vector => u32::MAX.into(),
        _ => 8,
    };
    let max_row_bytes: u64 = selection.columns.iter().map(get_max_column_bytes).sum();
    if selection.joins.is_empty() { (PAGE_BYTES / max_row_bytes.max(1) as usize).max(PROBE_ROWS) } else { PROBE_ROWS }
}
