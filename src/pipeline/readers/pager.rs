//! Executes a lane's source reads, with adaptive page sizes and rate limiting.

use std::{
    num::NonZeroU64,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use crate::{
    error::{Disposition, Error, ErrorKind, Result},
    lane::ReadRequest,
    model::{Chunk, PageQuery, Position, Watermark},
    pipeline::retry::Retry,
    source::SnapshotReader,
};

const INITIAL_PAGE_ROWS: usize = 500;
const MAX_PAGE_ROWS: usize = 10_000;
/// Row limit for reads other than table loads, whose pages cannot be split across batches.
const MAX_UNSPLIT_PAGE_ROWS: usize = 2_000;
/// Slow reads alone never shrink a page below this many rows.
const MIN_SLOW_PAGE_ROWS: usize = 100;
/// Maximum factor by which the row count grows from one page to the next.
const MAX_STEP_FACTOR: f64 = 4.0;
/// Pages are sized to stay below both `TARGET_PAGE_DURATION` and `TARGET_PAGE_BYTES`.
const TARGET_PAGE_DURATION: Duration = Duration::from_millis(100);
const TARGET_PAGE_BYTES: usize = 3 << 19;
/// A page takes several round trips, so a higher latency allows larger pages. Each multiple of this round-trip time
/// adds `MAX_PAGE_ROWS` and `TARGET_PAGE_BYTES` to the limits, up to a total factor of `MAX_LATENCY_FACTOR`.
const ROUND_TRIP_STEP: Duration = Duration::from_micros(1_500);
const MAX_LATENCY_FACTOR: f64 = 4.0;
/// A page that takes longer than this indicates that the source is overloaded.
const SLOW_PAGE_THRESHOLD: Duration = Duration::from_millis(250);

/// Reads pages whose size adapts to the rows, and computes the earliest time for the next read.
pub struct Pager {
    reader: Box<dyn SnapshotReader>,
    page_size: usize,
    configured_rate_limit: Option<NonZeroU64>,
    max_rows_per_second: Option<NonZeroU64>,
    pub next_read_at: Instant,
}

/// Returns the number of rows that `max_rows_per_second` allows in 100 ms.
fn compute_page_size_limit(max_rows_per_second: Option<NonZeroU64>) -> usize {
    max_rows_per_second.map_or(usize::MAX, |max_rows_per_second| max_rows_per_second.get().div_ceil(10) as usize)
}

impl Pager {
    pub fn new(reader: Box<dyn SnapshotReader>, max_rows_per_second: Option<NonZeroU64>) -> Self {
        let page_size = INITIAL_PAGE_ROWS.min(compute_page_size_limit(max_rows_per_second));
        Self {
            reader,
            page_size,
            configured_rate_limit: max_rows_per_second,
            max_rows_per_second,
            next_read_at: Instant::now(),
        }
    }

    /// Limits the following reads to `max_rows_per_second`, or to the configured rate if it is `None`.
    pub fn override_rate_limit(&mut self, max_rows_per_second: Option<NonZeroU64>) {
        self.max_rows_per_second = max_rows_per_second.or(self.configured_rate_limit);
        self.page_size = self.page_size.min(compute_page_size_limit(self.max_rows_per_second));
    }

    pub async fn wait_until_visible(&mut self, position: &Position) -> Result<()> {
        self.reader.wait_until_visible_or_lost(position).await
    }

    /// Reads one page that reflects all commits up to `position`. If `is_throttled`, as it is for a table scan, the
    /// read counts toward the rate limit.
    pub async fn read_page(
        &mut self,
        read: &PageQuery,
        position: &Position,
        is_throttled: bool,
    ) -> Result<(Chunk, Watermark)> {
        self.reader.wait_until_visible(position).await?;
        let start = Instant::now();
        let row_limit = if is_throttled {
            self.page_size
        } else {
            self.page_size.clamp(2 * INITIAL_PAGE_ROWS + 1, MAX_UNSPLIT_PAGE_ROWS)
        };
        let page = self.reader.read_page(read, row_limit).await;
        // The server or a proxy may limit the time or the memory of a query.
        if is_throttled && page.as_ref().is_err_and(is_query_failure) {
            self.page_size = (self.page_size / MAX_STEP_FACTOR as usize).max(1);
        }
        let (chunk, watermark) = page?;
        let duration = start.elapsed();
        let row_count = chunk.rows.image_count();
        if chunk.next_key.is_some() {
            let latency_factor =
                (1.0 + self.reader.round_trip_time().div_duration_f64(ROUND_TRIP_STEP).floor()).min(MAX_LATENCY_FACTOR);
            let byte_limit_factor =
                latency_factor * TARGET_PAGE_BYTES as f64 / chunk.rows.size_in_bytes().max(1) as f64;
            let target_row_count = row_count as f64
                * TARGET_PAGE_DURATION.div_duration_f64(duration).min(byte_limit_factor).min(MAX_STEP_FACTOR);
            // A selective condition is slow at any page size, so only the byte limit can make pages very small.
            let min_row_count = if byte_limit_factor < 1.0 { 1 } else { row_count.min(MIN_SLOW_PAGE_ROWS) };
            let max_row_count =
                compute_page_size_limit(self.max_rows_per_second).min((latency_factor * MAX_PAGE_ROWS as f64) as usize);
            self.page_size = (target_row_count as usize).max(min_row_count).clamp(1, max_row_count);
        }
        if is_throttled {
            let min_duration = self.max_rows_per_second.map(|max_rows_per_second| {
                Duration::from_secs_f64(row_count as f64 / max_rows_per_second.get() as f64)
            });
            self.next_read_at = start
                + min_duration.unwrap_or_default().max(if duration > SLOW_PAGE_THRESHOLD {
                    2 * duration
                } else {
                    duration
                });
        }
        Ok((chunk, watermark))
    }

    /// Waits for the rate limit, reads the next page and advances `read`. Returns `None` after the last page.
    /// Because it sleeps, use it only for a scan that has a dedicated connection.
    pub async fn read_next_page(
        &mut self,
        read: &mut Option<PageQuery>,
        position: &Position,
    ) -> Result<Option<(Chunk, Watermark)>> {
        let Some(current_read) = read else { return Ok(None) };
        if self.next_read_at > Instant::now() {
            tokio::time::sleep_until(self.next_read_at.into()).await;
        }
        let (chunk, watermark) = self.read_page(current_read, position, true).await?;
        current_read.after_key.clone_from(&chunk.next_key);
        if chunk.next_key.is_none() {
            *read = None;
        }
        Ok(Some((chunk, watermark)))
    }
}

/// Returns whether the source has answered a read with `error`, so that reads of other tables may still succeed.
pub fn is_query_failure(error: &Error) -> bool {
    use ErrorKind::{NotFound, PermissionDenied, Query, Unavailable};
    error.disposition != Disposition::Fatal && matches!(error.kind, Query | NotFound | PermissionDenied | Unavailable)
}

pub struct ReadResult {
    pub id: u64,
    /// After an outage, the backoff delay has already elapsed. The lane delays the retry of a query failure.
    pub page: Result<(Chunk, Watermark), Error>,
    pub next_load_at: Instant,
}

/// Executes each request from `requests` and sends its result to `results`, until either channel is closed.
///
/// `pager` is an error if the source has no snapshots. A checkpoint from another kind of source may still have jobs that
/// request reads, and those reads fail with that error.
pub async fn serve_reads(
    mut pager: Result<Pager>,
    mut retry: Retry,
    mut requests: mpsc::Receiver<ReadRequest>,
    results: mpsc::Sender<ReadResult>,
) {
    while let Some(ReadRequest { id, query: read, position, is_load, max_rows_per_second }) = requests.recv().await {
        let page = match &mut pager {
            Ok(pager) => {
                pager.override_rate_limit(max_rows_per_second);
                pager.read_page(&read, &position, is_load).await
            }
            Err(error) => Err(error.clone()),
        };
        match &page {
            Ok(_) => retry.record_success(),
            Err(error) if is_query_failure(error) => retry.record_success(),
            Err(error) => drop(retry.handle_failure(error.clone()).await),
        }
        let next_load_at = pager.as_ref().map_or_else(|_| Instant::now(), |pager| pager.next_read_at);
        if results.send(ReadResult { id, page, next_load_at }).await.is_err() {
            return;
        }
    }
}
