//! Receives messages from the broker, decodes them into changes, and acknowledges them.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;

use super::QueueConfig;
use crate::{
    broker::{Consumer, IncomingMessage},
    codec::message::{DecodedEvent, Decoder, RawMessage},
    error::{Disposition, Error, ErrorKind, Result},
    model::{Change, Format, Table, TableDefinitions},
    source::{AckSource, SourceBatch},
};

const MAX_BATCH_MESSAGES: usize = 5_000;
const RECEIVE_TIMEOUT: Duration = Duration::from_millis(200);
/// Maximum delay before the next poll while waiting for a scheduled run.
const MAX_POLL_DELAY: Duration = Duration::from_secs(1);

pub struct QueueAckSource {
    config: QueueConfig,
    /// `None` between scheduled runs.
    consumer: Option<Box<dyn Consumer>>,
    /// Whether the consumer has delivered messages since its last acknowledgement or failure.
    has_unacknowledged_messages: bool,
    decoder: Decoder,
    definitions: Arc<TableDefinitions>,
    /// Every message published before this time has been acknowledged.
    acknowledged_until: Timestamp,
    /// The scheduled start of the current or next run, or `None` if the schedule has no further run.
    scheduled_at: Option<Timestamp>,
}

impl QueueAckSource {
    pub fn new(config: QueueConfig, known_definitions: &TableDefinitions) -> Result<Self> {
        let (decoder, catalog) = config.create_decoder(known_definitions.to_catalog())?;
        config.validate_catalog(&catalog).map_err(into_incompatible_mapping_error)?;
        let definitions = Arc::new(TableDefinitions::from_catalog(&catalog));
        let scheduled_at = Some(Timestamp::now());
        Ok(Self {
            config,
            consumer: None,
            has_unacknowledged_messages: false,
            decoder,
            definitions,
            acknowledged_until: Timestamp::UNIX_EPOCH,
            scheduled_at,
        })
    }

    /// Appends the changes in `message` to `groups`. The inner error is the reason why the message is malformed; the
    /// outer error stops consumption.
    fn decode_message(
        &mut self,
        message: &IncomingMessage,
        groups: &mut Vec<(Arc<TableDefinitions>, Vec<Change>)>,
    ) -> Result<Result<(), String>> {
        let mut decoded = Vec::new();
        let raw_message = RawMessage { key: message.key.as_deref(), body: &message.body, id: message.id.as_deref() };
        if let Err(reason) = self.decoder.decode(raw_message, &mut decoded) {
            return Ok(Err(reason));
        }
        let is_new = |table: &&Arc<Table>| {
            let current = self.definitions.0.get(&table.name).and_then(|definition| definition.table.as_ref());
            current.is_none_or(|current| current != *table)
        };
        let mut tables = decoded.iter().filter_map(|event| match event {
            DecodedEvent::Rows(rows) => Some(&rows.table),
            _ => None,
        });
        if let Some(table) = tables.find(is_new) {
            let mut catalog = self.definitions.to_catalog();
            catalog.insert(table.name.clone(), table.clone());
            match self.config.validate_catalog(&catalog) {
                Ok(()) => self.definitions = Arc::new(TableDefinitions::from_catalog(&catalog)),
                // In `json`, types are inferred from values, so this message is at fault. In the other formats, the
                // table's schema has changed.
                Err(error) if self.config.format == Format::Json => {
                    self.decoder = self.config.create_decoder(self.definitions.to_catalog())?.0;
                    return Ok(Err(error.to_string()));
                }
                Err(error) => return Err(into_incompatible_mapping_error(error)),
            }
            groups.push((self.definitions.clone(), Vec::new()));
        }
        let has_truncate = || decoded.iter().any(|event| matches!(event, DecodedEvent::Truncated(_)));
        if self.config.broker.has_partitions() && has_truncate() {
            tracing::error!(
                "a TRUNCATE is not ordered relative to other partitions; if the topic has several, republish the rows"
            );
        }
        let changes = decoded.into_iter().filter_map(|decoded| match decoded {
            DecodedEvent::SchemaChange(_) => None,
            DecodedEvent::Rows(rows) => Some(Change::Rows(rows)),
            DecodedEvent::Truncated(table) => Some(Change::Truncated(table)),
            DecodedEvent::Gap(table, _) => Some(Change::Stale(table)),
        });
        if let Some((_, group_changes)) = groups.last_mut() {
            group_changes.extend(changes);
        }
        Ok(Ok(()))
    }

    /// Updates `acknowledged_until`, and ends a scheduled run once it has passed the run's start time.
    async fn update_acknowledged_until(&mut self) -> Result<()> {
        let Some(consumer) = &mut self.consumer else { return Ok(()) };
        self.acknowledged_until = consumer.poll_ack_watermark().await?.unwrap_or(self.acknowledged_until);
        if let Some(schedule) = &self.config.schedule
            && Some(self.acknowledged_until) >= self.scheduled_at
        {
            let next_run = schedule.find_next_occurrence(Timestamp::now());
            self.consumer = None;
            self.scheduled_at = next_run;
            tracing::info!(next_run = self.scheduled_at.map(tracing::field::display), "the queue is drained");
        }
        Ok(())
    }
}

/// Makes a mapping error fatal. A queue has no snapshot, so continuing without the mapping would lose its changes.
fn into_incompatible_mapping_error(error: Error) -> Error {
    error
        .with_disposition(Disposition::Fatal)
        .with_kind(ErrorKind::IncompatibleMapping)
        .with_context("a mapping is incompatible with the messages, which stay in the queue")
}

#[async_trait]
impl AckSource for QueueAckSource {
    async fn receive_batch(&mut self) -> Result<SourceBatch> {
        let QueueConfig { broker, queue, group, .. } = &self.config;
        let now = Timestamp::now();
        let mut messages = Vec::new();
        let mut poll_delay = Duration::ZERO;
        match self.scheduled_at.map(|scheduled_at| scheduled_at.duration_since(now)) {
            Some(time_until_run) if !time_until_run.is_positive() => {
                let consumer = self.consumer.get_or_insert_with(|| broker.create_consumer(queue, group));
                messages = consumer
                    .receive(MAX_BATCH_MESSAGES, RECEIVE_TIMEOUT)
                    .await
                    .inspect_err(|_| self.has_unacknowledged_messages = false)?;
                self.has_unacknowledged_messages |= !messages.is_empty();
            }
            time_until_run => {
                poll_delay = time_until_run
                    .map_or(Duration::MAX, |time_until_run| time_until_run.unsigned_abs())
                    .min(MAX_POLL_DELAY)
            }
        }
        if messages.is_empty() {
            self.update_acknowledged_until().await?;
        }

        let mut groups = vec![(self.definitions.clone(), Vec::new())];
        let mut malformed_messages = Vec::new();
        for message in &messages {
            if let Err(reason) = self.decode_message(message, &mut groups)? {
                malformed_messages.push((message, reason));
            }
        }
        if !malformed_messages.is_empty() {
            (self.config.reject_messages)(&self.config.queue, &malformed_messages)?;
        }
        let partitions = self.consumer.as_ref().map(|consumer| consumer.assigned_partitions()).unwrap_or_default();
        Ok(SourceBatch {
            change_groups: groups,
            end_position: self.config.build_position(self.acknowledged_until, partitions),
            previous_history_id: None,
            requires_ack: !messages.is_empty(),
            poll_delay,
        })
    }

    /// Drops the consumer only if it has unacknowledged messages. A failed consumer rewinds itself, and leaving the
    /// group would make every other member rebalance.
    fn disconnect(&mut self) {
        if std::mem::take(&mut self.has_unacknowledged_messages) {
            self.consumer = None;
        }
    }

    async fn confirm_assignment(&mut self) -> Result<()> {
        let Some(consumer) = &mut self.consumer else { return Ok(()) };
        consumer.confirm_assignment().await.inspect_err(|_| self.has_unacknowledged_messages = false)
    }

    async fn acknowledge_batch(&mut self) -> Result<()> {
        self.has_unacknowledged_messages = false;
        if let Some(consumer) = &mut self.consumer {
            consumer.acknowledge().await?;
        }
        self.update_acknowledged_until().await
    }
}
