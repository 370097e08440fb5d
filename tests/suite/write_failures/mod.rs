//! Tests that a write which a target refuses is retried or isolated, and that it heals when the cause goes.

mod mongo;
mod redis;
mod redis_enterprise;
mod unique_indexes;

use crate::harness::{TestHarness, wait_until};

async fn wait_for_dead_letter_count(harness: &TestHarness, expected_count: usize) {
    let description = format!("there are {expected_count} dead letters");
    wait_until(&description, async || harness.list_dead_letters().await.len() == expected_count).await;
}
