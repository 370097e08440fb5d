//! The messages between a driver and its writer, and the channels that carry them.

use tokio::sync::mpsc::{self, error::TrySendError};

use crate::{
    error::{Error, Result},
    lane::SealedBatch,
    model::Request,
};

/// A sealed batch that the driver sends to the writer.
pub struct WriteRequest {
    pub sealed_batch: SealedBatch,
    /// IDs of the requests whose jobs the batch's checkpoint includes.
    pub accepted_request_ids: Vec<String>,
    /// The number of `WriterEvent::RepairRequired` events whose jobs the batch's checkpoint includes.
    pub scheduled_repair_count: u64,
    /// Whether the checkpoint includes the jobs that rediscover the dead letters of another state directory.
    pub owns_dead_letters: bool,
}

/// An event that the writer sends to the driver.
pub enum WriterEvent {
    /// The oldest batch in flight was committed.
    BatchCommitted {
        /// The new number of entries in a full batch. `None` if the target has a fixed batch size.
        next_batch_size: Option<usize>,
        /// The batch's value buffer, returned so that its allocation can be reused.
        recycled_buffer: Vec<u8>,
    },
    /// A command submitted these requests under this request ID.
    RequestsReceived(String, Vec<Request>),
    /// The writer has found entries that must be written again.
    RepairRequired(Repair),
    /// The output with this ID has dead letters in another state directory.
    RemoteDeadLetters(String),
    /// The target reports a new generation for the output with this ID.
    GenerationChanged(String, Option<String>),
    /// The connections of earlier writers that are still open.
    UnfencedWriters(Vec<String>),
}

pub enum Repair {
    Refresh { output_id: String, reason: &'static str },
    Request(Request),
}

/// The writer's ends of the channels. The writer must reply to each request with one `WriterEvent::BatchCommitted`, in
/// order. Dropping `events` stops the driver.
pub struct WriterChannels {
    pub write_requests: mpsc::Receiver<WriteRequest>,
    pub events: mpsc::UnboundedSender<WriterEvent>,
}

/// Sends `message` on a channel whose capacity covers everything that the lane can have in flight. A full channel is
/// therefore a bug, and is fatal: a later checkpoint would skip the lost message.
///
/// A closed channel is not an error here, because the event loop observes the receiver's exit and its cause.
pub fn send_without_waiting<T>(sender: &mpsc::Sender<T>, message: T, channel_name: &str) -> Result<()> {
    match sender.try_send(message) {
        Ok(()) | Err(TrySendError::Closed(_)) => Ok(()),
        Err(TrySendError::Full(_)) => Err(Error::fatal(format!(
            "internal error: the {channel_name} channel exceeded its capacity of {}",
            sender.max_capacity()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_channel_is_an_error_and_a_closed_channel_is_not() {
        let (sender, receiver) = mpsc::channel(1);
        send_without_waiting(&sender, 1, "test").unwrap();
        let error = send_without_waiting(&sender, 2, "test").unwrap_err();
        assert_eq!(error.to_string(), "internal error: the test channel exceeded its capacity of 1");
        drop(receiver);
        send_without_waiting(&sender, 3, "test").unwrap();
    }
}
