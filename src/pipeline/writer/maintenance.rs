//! Checks that the lease holder runs between batches: for other writers, requests, lost entries and changed settings.

use std::time::{Duration, Instant};

use super::{WriterError, WriterTask};
use crate::{
    error::{Error, Result},
    model::{Action, Checkpoint},
    pipeline::{driver::WriterEvent, retry::retry_until_ok},
    state::{RENEWAL_INTERVAL, RequestEnvelope, check_version},
};

/// Maximum time to wait for the connections of a crashed or timed-out writer to close.
const CONNECTION_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl WriterTask {
    /// Waits for the connections of earlier writers to close, and reports those that remain open to the driver.
    pub(super) async fn wait_for_other_writers(&mut self) -> Result<(), WriterError> {
        let known_writers = self.writer.lease_guard.committed.checkpoint.progress.unfenced_writers.clone();
        let mut start = Instant::now();
        loop {
            let other_writers = retry_until_ok!(self.retry, self.writer.sink.list_unfenced_writers().await);
            // The server closes a connection only after finishing its write, so restart the timeout while one is busy.
            if other_writers.values().any(|is_busy| *is_busy) {
                start = Instant::now();
            }
            self.unfenced_writers = other_writers.into_keys().collect();
            if self.unfenced_writers.iter().all(|connection_id| known_writers.contains(connection_id)) {
                break;
            } else if start.elapsed() > CONNECTION_CLOSE_TIMEOUT {
                tracing::warn!(
                    "an earlier connection to the target is still open; all outputs are refreshed once it closes"
                );
                break;
            } else if self.writer.lease_guard.renewed_at.elapsed() >= RENEWAL_INTERVAL {
                self.unfenced_writers.retain(|connection_id| known_writers.contains(connection_id));
                self.renew_lease().await?;
            }
            tokio::time::sleep(CONNECTION_POLL_INTERVAL).await;
        }
        self.send_event(WriterEvent::UnfencedWriters(self.unfenced_writers.clone()));
        Ok(())
    }

    pub(super) async fn poll_requests(&mut self) -> Result<(), WriterError> {
        let poll_start = Instant::now();
        let requests = retry_until_ok!(self.retry, self.writer.sink.list_requests().await);
        if let Some(sizer) = &mut self.writer.batch_sizer {
            sizer.record_latency(poll_start.elapsed());
        }
        for (id, json) in requests {
            if !self.forwarded_request_ids.insert(id.clone()) {
                continue;
            }
            let parse =
                |()| serde_json::from_slice::<RequestEnvelope>(&json).map_err(|error| Error::fatal(error.to_string()));
            match check_version(&json, "the request").and_then(parse) {
                Ok(RequestEnvelope { requests, .. }) => {
                    for request in &requests {
                        if let Action::Rewrite { dead_letter_ids: letter_ids } = &request.action {
                            self.replay_dead_letters(letter_ids).await?;
                        }
                    }
                    self.send_event(WriterEvent::RequestsReceived(id, requests));
                }
                // The request stays in the target, so that its command does not treat it as complete.
                Err(error) => tracing::error!("a request in the target cannot be read: {error}"),
            }
        }
        Ok(())
    }

    /// Reports each output whose generation in the target differs from that in `checkpoint`. If one differs and
    /// `create_missing` is false, first repeats the query while creating what the destinations need. Also updates
    /// `unfenced_writers`.
    pub(super) async fn inspect_target(&mut self, checkpoint: &Checkpoint, mut create_missing: bool) -> Result<()> {
        let destinations = checkpoint.active_destinations();
        loop {
            let generations =
                retry_until_ok!(self.retry, self.writer.sink.fetch_generations(&destinations, create_missing).await);
            let generation_changes = checkpoint
                .active_outputs()
                .zip(generations)
                .filter(|((_, record), generation)| record.generation != *generation);
            let generation_changes: Vec<_> = generation_changes
                .map(|((id, _), generation)| WriterEvent::GenerationChanged(id.clone(), generation))
                .collect();
            if generation_changes.is_empty() || create_missing {
                for event in generation_changes {
                    self.send_event(event);
                }
                break;
            }
            create_missing = true;
        }
        if !self.unfenced_writers.is_empty() {
            self.unfenced_writers =
                retry_until_ok!(self.retry, self.writer.sink.list_unfenced_writers().await).into_keys().collect();
            self.send_event(WriterEvent::UnfencedWriters(self.unfenced_writers.clone()));
        }
        Ok(())
    }

    /// Repeats the preflight check of the target's settings, which can be changed while the service runs.
    pub(super) async fn check_settings(&mut self) {
        const OPERATION: &str = "checking the target's settings";
        let destinations = self.writer.lease_guard.committed.checkpoint.active_destinations();
        // Do not retry here: waiting for an unreachable server would prevent the lease from being renewed.
        let Ok(errors) = self.writer.sink.check_destinations(&destinations).await else { return };
        match errors.first() {
            Some(error) if self.writer.metrics.record_error(OPERATION, error) => tracing::error!("{error}"),
            Some(_) => {}
            None => self.writer.metrics.clear_error(OPERATION),
        }
    }
}
