//! The interface of a source that discards acknowledged changes, such as a status table or a queue.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;

use super::ResumePoint;
use crate::{
    error::Result,
    model::{Change, Position, TableDefinitions},
};

pub trait AckSourceFactory: Send + Sync {
    /// Creates the deployment's only consumer in this process, without connecting. `start` is from the checkpoint of
    /// the primary lane.
    fn create_ack_source(&self, start: &ResumePoint) -> Result<Box<dyn AckSource>>;

    /// Returns whether several processes may divide the source's partitions among themselves.
    fn is_partitioned(&self) -> bool {
        false
    }

    /// Returns the partitions that were assigned to the consumer that produced `position`.
    fn list_partitions(&self, _position: &Position) -> Result<BTreeSet<i32>> {
        Ok(BTreeSet::new())
    }
}

/// A source that redelivers its changes until they are acknowledged.
#[async_trait]
pub trait AckSource: Send {
    /// Returns the next batch, which may contain no changes.
    async fn receive_batch(&mut self) -> Result<SourceBatch>;

    /// Fails unless the partitions of the last received batch are still assigned to this consumer.
    async fn confirm_assignment(&mut self) -> Result<()> {
        Ok(())
    }

    /// Acknowledges the last received batch. The source may then discard its changes.
    async fn acknowledge_batch(&mut self) -> Result<()>;

    /// Waits for the `poll_delay` of the last received batch. It may return early.
    async fn wait_for_next_poll(&mut self, poll_delay: Duration) {
        tokio::time::sleep(poll_delay).await;
    }

    /// Closes the connection after an error. All unacknowledged changes must be redelivered afterwards.
    fn disconnect(&mut self);
}

#[derive(Clone, Default)]
pub struct SourceBatch {
    /// Groups of changes, each with the table definitions that apply to it. There is at least one group.
    pub change_groups: Vec<(Arc<TableDefinitions>, Vec<Change>)>,
    /// The position after this batch. Everything before its offset has been acknowledged. The shared consumer
    /// assigns its `sequence`.
    pub end_position: Position,
    /// The id of a history that `end_position` continues under another id, with no change lost.
    pub previous_history_id: Option<Arc<str>>,
    pub requires_ack: bool,
    /// The delay before the source is polled again.
    pub poll_delay: Duration,
}
