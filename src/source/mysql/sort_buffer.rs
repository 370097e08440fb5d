//! Repeats a read with a larger sort buffer if the server cannot sort its rows.
//!
//! MySQL sorts JSON and geometry values together with their rows, and needs a buffer that holds several of the largest
//! rows. A buffer of that size is not the session's default, because a sort of many small rows would fill it.

use mysql_async::{Conn, Error, prelude::Queryable};

use super::{charset::Charsets, error_code::OUT_OF_SORT_MEMORY, select};
use crate::model::{Chunk, PageQuery};

const GROWTH_FACTOR: u64 = 4;
/// Enough for a merge of 15 rows of the maximum size, which is 1 GiB.
const MAX_SORT_BUFFER_BYTES: u64 = 16 << 30;

/// Like `select::read_page_with_size_hint`. After an error, the connection may be left with a larger sort buffer.
pub async fn read_page(
    conn: &mut Conn,
    charsets: &Charsets,
    request: &PageQuery,
    limit: usize,
    row_bytes: Option<usize>,
) -> Result<Chunk, Error> {
    let mut result = select::read_page_with_size_hint(conn, charsets, request, limit, row_bytes).await;
    if !is_out_of_sort_memory(&result) {
        return result;
    }
    let initial_bytes: u64 = conn.query_first("SELECT @@sort_buffer_size").await?.unwrap_or(MAX_SORT_BUFFER_BYTES);
    let mut buffer_bytes = initial_bytes;
    while is_out_of_sort_memory(&result) && buffer_bytes < MAX_SORT_BUFFER_BYTES {
        buffer_bytes *= GROWTH_FACTOR;
        conn.query_drop(format!("SET sort_buffer_size = {buffer_bytes}")).await?;
        result = select::read_page_with_size_hint(conn, charsets, request, limit, row_bytes).await;
    }
    let chunk = result?;
    conn.query_drop(format!("SET sort_buffer_size = {initial_bytes}")).await?;
    Ok(chunk)
}

fn is_out_of_sort_memory(result: &Result<Chunk, Error>) -> bool {
    matches!(result, Err(Error::Server(error)) if error.code == OUT_OF_SORT_MEMORY)
}
