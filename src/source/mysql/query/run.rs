//! Buffers the result of one query run in a temporary file, so that memory use stays bounded.

use std::{
    fs::File,
    io::{self, Write},
    ops::Range,
    os::unix::fs::FileExt,
    sync::Arc,
};

use jiff::Timestamp;
use mysql_async::prelude::Queryable;
use xxhash_rust::xxh3::xxh3_64;

use super::describe;
use crate::{
    error::{Error, Result},
    model::{Chunk, Datum, DeclaredTable, Key, RowBlock, Table, Value},
    source::mysql::{
        select::ResultBlock,
        server::{MySql, Session},
    },
};

const PAGE_ROWS: usize = 2_000;
const PAGE_BYTES: usize = 1 << 20;
/// The approximate number of key hashes that one pass of the duplicate check holds in memory.
const KEYS_PER_PASS: u64 = 2_000_000;

pub struct QueryRun {
    /// The time in microseconds at which the run was created, so later runs have higher ids.
    pub id: i64,
    pub table: Arc<Table>,
    empty_block: ResultBlock,
    file: File,
    /// The file ranges of each page: its cells, its byte buffer, and the hashes of its rows' keys.
    pages: Vec<[Range<u64>; 3]>,
}

impl QueryRun {
    pub async fn execute(
        server: &MySql,
        mut session: Session,
        declared_table: &DeclaredTable,
        condition: &str,
    ) -> Result<Self> {
        let table = server
            .request_timeout()
            .await_response("the source", describe::describe_table(&mut session, declared_table))
            .await?;
        let file = tempfile::tempfile().map_err(map_io_error)?;
        let empty_block = ResultBlock::with_all_columns(&table);
        let mut run = Self { id: Timestamp::now().as_microsecond(), table, empty_block, file, pages: Vec::new() };
        let connection_id = session.connection_id;
        let server_identity = session.server_identity.clone();
        tokio::select! {
            result = run.buffer_rows(&mut session, declared_table, condition) => result?,
            error = detect_stall(server, &server_identity, connection_id) => return Err(error),
        }
        if run.has_duplicate_key().map_err(map_io_error)? {
            return Err(Error::configuration("two of its rows have the same `primary_key`")
                .with_help("add columns to `primary_key` so that it is unique"));
        }
        Ok(run)
    }

    async fn buffer_rows(
        &mut self,
        session: &mut Session,
        declared_table: &DeclaredTable,
        condition: &str,
    ) -> Result<()> {
        let (sql, params) = describe::build_select(declared_table, &self.empty_block.build_select_list(""), condition);
        let mut result = session.conn.exec_iter(sql, params).await.map_err(Error::from_statement)?;
        let mut page = self.empty_block.clone_empty();
        while let Some(row) = result.next().await.map_err(Error::from_statement)? {
            page.push_row(&row.unwrap_raw());
            if page.image_count() == PAGE_ROWS || page.size_in_bytes() >= PAGE_BYTES {
                self.write_page(&mut page)?;
            }
        }
        self.write_page(&mut page)
    }

    /// Appends `page` to the file, and clears it.
    fn write_page(&mut self, page: &mut ResultBlock) -> Result<()> {
        let keys = self.hash_keys(page)?;
        let cells = postcard::to_vec(&page.cells).expect("cells are always serializable");
        let parts = [&cells, &page.buffer, &keys];
        for part in parts {
            self.file.write_all(part).map_err(map_io_error)?;
        }
        let mut end = self.pages.last().map_or(0, |[.., keys]| keys.end);
        self.pages.push(parts.map(|part| {
            let start = end;
            end += part.len() as u64;
            start..end
        }));
        page.cells.clear();
        page.buffer.clear();
        Ok(())
    }

    fn hash_keys(&self, page: &ResultBlock) -> Result<Vec<u8>> {
        let mut hashes = Vec::new();
        let mut key = Vec::new();
        for row in 0..page.image_count() {
            key.clear();
            for &column in &self.table.key {
                let value = page.value(row, column).map_err(|reason| reason.to_string());
                if value == Ok(Value::Null) {
                    let name = &self.table.columns[column].name;
                    return Err(Error::configuration(format!("a row has NULL in the `primary_key` column `{name}`"))
                        .with_help("exclude such rows in the query, or use COALESCE"));
                }
                postcard::to_extend(&value, &mut key).expect("values are always serializable");
            }
            hashes.extend_from_slice(&xxh3_64(&key).to_le_bytes());
        }
        Ok(hashes)
    }

    fn read_range(&self, range: &Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
    }

    fn has_duplicate_key(&self) -> io::Result<bool> {
        let row_count: u64 = self.pages.iter().map(|[.., keys]| (keys.end - keys.start) / 8).sum();
        let pass_count = row_count.div_ceil(KEYS_PER_PASS);
        for pass in 0..pass_count {
            let mut hashes = Vec::new();
            for [.., keys] in &self.pages {
                let keys = self.read_range(keys)?;
                let page_hashes = keys.as_chunks().0.iter().map(|hash| u64::from_le_bytes(*hash));
                hashes.extend(page_hashes.filter(|hash| hash % pass_count == pass));
            }
            hashes.sort_unstable();
            if hashes.array_windows().any(|[previous, next]| previous == next) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the id of the run that the page cursor `after` belongs to.
    pub fn parse_run_id(after: &Key) -> Option<i64> {
        if let Some(Datum::Int(id)) = after.first() { Some(*id) } else { None }
    }

    /// Reads up to `limit` rows at the cursor `after`. Starts at the first row if `after` is not a cursor of this run.
    pub fn read_page(&self, after: Option<&Key>, limit: usize) -> Result<Chunk> {
        let (page_index, first_row) = match after.map(Vec::as_slice) {
            Some(&[Datum::Int(id), Datum::Int(page_index), Datum::Int(row)]) if id == self.id => {
                (page_index as usize, row as usize)
            }
            _ => (0, 0),
        };
        let [cells, buffer, _] = &self.pages[page_index];
        let mut rows = self.empty_block.clone_empty();
        let cells = postcard::from_bytes(&self.read_range(cells).map_err(map_io_error)?).map_err(io::Error::other);
        rows.cells = cells.map_err(map_io_error)?;
        rows.buffer = self.read_range(buffer).map_err(map_io_error)?;
        let row_range = first_row..rows.image_count().min(first_row + limit);
        let next = if row_range.end < rows.image_count() {
            Some([page_index, row_range.end])
        } else if page_index + 1 < self.pages.len() {
            Some([page_index + 1, 0])
        } else {
            None
        };
        if row_range.len() < rows.image_count() {
            rows.reorder_rows(row_range);
        }
        let next = next.map(|[page_index, row]| [self.id, page_index as i64, row as i64].map(Datum::Int).into());
        Ok(Chunk { rows: Arc::new(rows), next_key: next })
    }
}

/// Returns an error once two consecutive checks of the process list find that `connection_id` is not running a
/// query. This replaces a timeout, because a valid query may send no data for an hour.
async fn detect_stall(server: &MySql, server_identity: &str, connection_id: u64) -> Error {
    let mut was_idle = false;
    loop {
        tokio::time::sleep(server.stall_timeout).await;
        let check = is_connection_idle(server, server_identity, connection_id);
        // A failed check says nothing about the query. The server may only have reached its connection limit.
        let Ok(is_idle) = server.request_timeout().await_response("the source", check).await else { continue };
        if was_idle && is_idle {
            return Error::transient(format!(
                "connection {connection_id} is no longer active on the source, and the result has not arrived"
            ));
        }
        was_idle = is_idle;
    }
}

async fn is_connection_idle(server: &MySql, server_identity: &str, connection_id: u64) -> Result<bool> {
    let mut session = server.connect().await?;
    if *session.server_identity != *server_identity {
        return Ok(true);
    }
    // A restarted server may have given the id to a connection of another kind.
    let sql = format!(
        "SELECT 1 FROM information_schema.processlist WHERE id = {connection_id} AND command IN ('Prepare', 'Execute', 'Query')"
    );
    Ok(session.conn.query_first::<u8, _>(sql).await?.is_none())
}

fn map_io_error(error: io::Error) -> Error {
    Error::transient(format!("cannot buffer its result in a temporary file: {error}"))
        .with_help("set TMPDIR to a writable directory with enough free space")
}
