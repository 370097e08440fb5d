//! Gives the auditor's task access to the lane, which the driver owns.

use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};

use super::{AuditError, CATCH_UP_TIMEOUT};
use crate::lane::Lane;

/// The poll interval of `wait_until` grows with the time already waited, between these bounds.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A function that the driver runs between two segments. It must not block.
pub type LaneCall = Box<dyn FnOnce(&mut Lane) + Send>;

#[derive(Clone)]
pub struct LaneHandle(pub mpsc::Sender<LaneCall>);

impl LaneHandle {
    /// Returns the result of `function`. Never returns if the driver has stopped, because that aborts the auditor.
    pub async fn call<T: Send + 'static>(&self, function: impl FnOnce(&mut Lane) -> T + Send + 'static) -> T {
        let (result_sender, result) = oneshot::channel();
        let lane_call: LaneCall = Box::new(move |lane| drop(result_sender.send(function(lane))));
        self.0.send(lane_call).await.ok();
        let Ok(result) = result.await else { return std::future::pending().await };
        result
    }

    /// Waits until `condition` holds. Fails if the lane's window closes first, or after `CATCH_UP_TIMEOUT`.
    pub(super) async fn wait_until(
        &self,
        condition: impl Fn(&Lane) -> bool + Clone + Send + 'static,
    ) -> Result<(), AuditError> {
        let start = Instant::now();
        loop {
            let condition = condition.clone();
            let (is_satisfied, is_open) = self.call(move |lane| (condition(lane), lane.has_audit_window())).await;
            if !is_open || start.elapsed() > CATCH_UP_TIMEOUT {
                return Err(AuditError::Interrupted);
            } else if is_satisfied {
                return Ok(());
            }
            tokio::time::sleep((start.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        }
    }

    pub(super) async fn wait_until_committed(&self, batch: u64) {
        while !self.call(move |lane| lane.is_batch_committed(batch)).await {
            tokio::time::sleep(MIN_POLL_INTERVAL * 5).await;
        }
    }
}
