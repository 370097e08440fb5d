//! Subscribes a lane to its source in the way that the source's retention requires, and keeps it connected.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Notify, mpsc, watch};

use super::{PipelineSpec, retry::Retry};
use crate::{
    error::Error,
    model::{Checkpoint, Segment},
    observe::PipelineMetrics,
    source::{ChangeStream, CommittedPosition, DurableSubscription, ResumePoint, Retention, Source, Subscription},
};

/// A stream of an idle source has recovered once it has been connected for this long.
const STABLE_CONNECTION_TIME: Duration = Duration::from_secs(1);

/// A change stream that has not started yet, and the subscriber's ends of its channels.
pub struct ChangeFeed {
    pub stream: Box<dyn ChangeStream>,
    pub segments: mpsc::Receiver<Segment>,
    /// Reports committed positions to the source. `None` if the subscription acknowledges nothing.
    pub committed_position: Option<watch::Sender<CommittedPosition>>,
}

impl ChangeFeed {
    /// Subscribes the lane that writes to the target, from `checkpoint`. `source` is that lane's clone of the source.
    pub(super) fn subscribe_durably(pipeline: &PipelineSpec, source: &dyn Source, checkpoint: &Checkpoint) -> Self {
        let (subscription, segments) = Self::create_subscription(pipeline, checkpoint);
        let (committed_sender, committed) = watch::channel(CommittedPosition::default());
        let make_durable = |subscription| DurableSubscription { subscription, name: pipeline.id.name(), committed };
        let (stream, committed_position) = match source.capabilities().retention {
            Retention::Replayable(log) => (log.subscribe(subscription), None),
            Retention::PerSubscriber { durable, .. } => {
                (durable.subscribe_durably(make_durable(subscription)), Some(committed_sender))
            }
            Retention::SharedConsumer(_) => {
                let consumer = pipeline.shared_consumer.as_ref().expect("a source with this retention has a consumer");
                (consumer.subscribe_durably(make_durable(subscription)), Some(committed_sender))
            }
        };
        Self { stream, segments, committed_position }
    }

    /// Subscribes from `checkpoint` without affecting the lane that writes to the target. Returns `None` if `source`
    /// cannot deliver its changes a second time.
    pub fn subscribe_temporarily(
        pipeline: &PipelineSpec,
        source: &dyn Source,
        checkpoint: &Checkpoint,
    ) -> Option<Self> {
        let log = source.capabilities().retention.temporary_log()?;
        let (subscription, segments) = Self::create_subscription(pipeline, checkpoint);
        Some(Self { stream: log.subscribe(subscription), segments, committed_position: None })
    }

    fn create_subscription(
        pipeline: &PipelineSpec,
        checkpoint: &Checkpoint,
    ) -> (Subscription, mpsc::Receiver<Segment>) {
        let (segment_sender, segments) = mpsc::channel(1);
        let start =
            ResumePoint { position: checkpoint.progress.position.clone(), definitions: checkpoint.tables.clone() };
        (Subscription { tables: pipeline.table_patterns(), start, segment_sender }, segments)
    }
}

/// Runs `stream`, and reconnects it with backoff until it fails with a fatal error, which is returned.
///
/// A connection alone does not reset the backoff, because the stream may fail at the same event each time. It must
/// also advance the lane's position, which `position_advanced` signals, or last for `STABLE_CONNECTION_TIME`.
pub(super) async fn follow_stream(
    mut stream: Box<dyn ChangeStream>,
    metrics: PipelineMetrics,
    position_advanced: Arc<Notify>,
) -> Error {
    let mut retry = Retry::new("following the source", &metrics);
    loop {
        let connected = Notify::new();
        let mut on_connected = || connected.notify_one();
        let record_recovery = async {
            connected.notified().await;
            tokio::time::timeout(STABLE_CONNECTION_TIME, position_advanced.notified()).await.ok();
            retry.record_success();
            std::future::pending().await
        };
        let error = tokio::select! {
            error = stream.run(&mut on_connected) => error,
            never = record_recovery => never,
        };
        if let Err(fatal_error) = retry.handle_failure(error).await {
            return fatal_error;
        }
    }
}
