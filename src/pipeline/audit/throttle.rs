//! Limits the rate at which the audit reads.

use std::{
    num::NonZeroU64,
    time::{Duration, Instant},
};

/// A pause is at least as long as the work before it, up to this limit, so a slow server gets fewer reads.
const MAX_LOAD_PAUSE: Duration = Duration::from_secs(1);

pub struct Throttle {
    max_rows_per_second: NonZeroU64,
    resumed_at: Instant,
    /// The number of rows or entries that were read since `resumed_at`.
    row_count: usize,
}

impl Throttle {
    pub fn new(max_rows_per_second: NonZeroU64) -> Self {
        Self { max_rows_per_second, resumed_at: Instant::now(), row_count: 0 }
    }

    pub fn record_rows(&mut self, row_count: usize) {
        self.row_count += row_count;
    }

    /// Sleeps until the rows that were recorded since the last call are within the limit.
    pub async fn pause(&mut self) {
        let row_count = std::mem::take(&mut self.row_count);
        let min_duration = Duration::from_secs_f64(row_count as f64 / self.max_rows_per_second.get() as f64);
        let busy_duration = self.resumed_at.elapsed();
        tokio::time::sleep(min_duration.saturating_sub(busy_duration).max(busy_duration.min(MAX_LOAD_PAUSE))).await;
        self.resumed_at = Instant::now();
    }
}
