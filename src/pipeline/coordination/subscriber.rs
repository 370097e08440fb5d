//! The change stream of one lane of a shared consumer. That of the primary lane also runs the dispatcher.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use tokio::sync::watch;

use super::{SharedConsumer, dispatcher::Dispatcher};
use crate::{
    error::{Error, Result},
    model::{Change, Offset, Position, Segment},
    source::{AckSource, ChangeStream, CommittedPosition, DurableSubscription, SourceBatch, Subscription},
};

pub struct Subscriber {
    consumer: Arc<SharedConsumer>,
    /// `subscription.start` advances with each segment that is sent.
    subscription: Subscription,
    lane_name: String,
    committed: watch::Receiver<CommittedPosition>,
    /// Batches whose term is lower than `term` are ignored.
    term: u64,
    batches: watch::Receiver<Option<(u64, Arc<SourceBatch>)>>,
    /// The sequence number of the last batch that was delivered to the lane.
    delivered_sequence: Option<u64>,
    /// `Some` only for the primary lane.
    source: Option<Box<dyn AckSource>>,
}

#[async_trait]
impl ChangeStream for Subscriber {
    async fn run(&mut self, on_connected: &mut (dyn FnMut() + Send)) -> Error {
        let consumer = self.consumer.clone();
        let mut source = self.source.take();
        if source.is_none() && consumer.is_primary_lane(&self.lane_name) {
            match consumer.source_factory.create_ack_source(&self.subscription.start) {
                Ok(opened_source) => source = Some(opened_source),
                Err(error) => return error,
            }
        }
        let dispatch = source.as_mut().map(|source| Dispatcher::run(&consumer, &mut **source, on_connected));
        let result = tokio::select! {
            Some(dispatch_result) = OptionFuture::from(dispatch) => dispatch_result,
            forward_result = self.forward_batches() => forward_result,
        };
        if let Some(source) = &mut source {
            source.disconnect();
        }
        self.source = source;
        result.err().unwrap_or_else(build_lane_ended_error)
    }
}

impl Subscriber {
    pub fn new(consumer: Arc<SharedConsumer>, durable_subscription: DurableSubscription) -> Self {
        let DurableSubscription { subscription, name, committed } = durable_subscription;
        let term = *consumer.term.borrow();
        let batches = consumer.current_batch.subscribe();
        Self {
            consumer,
            subscription,
            lane_name: name,
            committed,
            term,
            batches,
            delivered_sequence: None,
            source: None,
        }
    }

    async fn forward_batches(&mut self) -> Result<()> {
        loop {
            let is_new = |(term, batch): &(u64, Arc<SourceBatch>)| {
                *term >= self.term && Some(batch.end_position.sequence) != self.delivered_sequence
            };
            let batch = self.batches.wait_for(|batch| batch.as_ref().is_some_and(is_new)).await;
            let Some((_, batch)) = batch.ok().and_then(|batch| batch.clone()) else { return Ok(()) };
            let sequence = batch.end_position.sequence;
            self.deliver_batch(&batch).await?;
            if batch.requires_ack {
                self.committed
                    .wait_for(|committed| committed.position.sequence == sequence)
                    .await
                    .map_err(|_| build_lane_ended_error())?;
                self.consumer.commit_status.send_if_modified(|(current_sequence, lanes)| {
                    *current_sequence == sequence && lanes.insert(self.lane_name.clone())
                });
            }
        }
    }

    async fn deliver_batch(&mut self, batch: &SourceBatch) -> Result<()> {
        let SourceBatch { change_groups, end_position, previous_history_id, .. } = batch;
        // The last changes are sent together with the end position, so that the lane commits both in one batch.
        let mut buffered_changes = Vec::new();
        for (definitions, changes) in change_groups {
            self.flush_buffered_changes(&mut buffered_changes).await?;
            let start = &self.subscription.start;
            let mut position = start.position.clone();
            let mut leading_changes = Vec::new();
            if (&position.history_id, &position.log_name) != (&end_position.history_id, &end_position.log_name) {
                let is_continued = previous_history_id.as_ref() == Some(&position.history_id)
                    && position.log_name == end_position.log_name;
                let reason = format!("the source is now {} of {}", end_position.log_name, end_position.history_id);
                leading_changes.push(Change::LogDiscontinuity { data_loss_reason: (!is_continued).then_some(reason) });
                position = Position { offset: Offset::default(), sequence: position.sequence, ..end_position.clone() };
            }
            if self.delivered_sequence.is_none()
                || !leading_changes.is_empty()
                || !Arc::ptr_eq(definitions, &start.definitions)
            {
                leading_changes.push(Change::SchemaChange(start.definitions.diff_schemas(definitions)));
                self.send_segment(leading_changes, position).await?;
                self.subscription.start.definitions = definitions.clone();
                self.delivered_sequence.get_or_insert(0);
            }
            // Without snapshots, the lane must finish a truncation before it receives the changes that follow it.
            for changes in changes.split_inclusive(|change| matches!(change, Change::Truncated(_))) {
                self.flush_buffered_changes(&mut buffered_changes).await?;
                buffered_changes = changes.to_vec();
            }
        }
        let offset = end_position.offset.max(self.subscription.start.position.offset);
        self.send_segment(buffered_changes, Position { offset, ..end_position.clone() }).await?;
        self.delivered_sequence = Some(end_position.sequence);
        Ok(())
    }

    async fn flush_buffered_changes(&mut self, buffered_changes: &mut Vec<Change>) -> Result<()> {
        if buffered_changes.is_empty() {
            Ok(())
        } else {
            self.send_segment(std::mem::take(buffered_changes), self.subscription.start.position.clone()).await
        }
    }

    async fn send_segment(&mut self, changes: Vec<Change>, end_position: Position) -> Result<()> {
        self.subscription
            .segment_sender
            .send(Segment { changes, end_position: end_position.clone() })
            .await
            .map_err(|_| build_lane_ended_error())?;
        self.subscription.start.position = end_position;
        Ok(())
    }
}

fn build_lane_ended_error() -> Error {
    Error::fatal("the lane has ended")
}
