//! A message broker as a target. A broker cannot store a checkpoint, so it is written to a file in the state directory
//! after the broker confirms the batch. Delivery is at least once: a crash can duplicate messages but not lose them.

mod connector;
mod file_store;
mod format;
mod section;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;

pub use self::connector::QueueConnector;
use self::file_store::FileStore;
use super::{CheckpointRecord, CommitOutcome, Scanner, Sink, SinkCapabilities, Target, TargetContext};
use crate::{
    broker,
    broker::{Broker, OutgoingMessage, Publisher},
    error::{Error, Result},
    model::{Batch, Destination, RejectedWrite, RejectedWritePolicy, Scope, split_member},
};

struct QueueTarget {
    broker: Arc<dyn Broker>,
    directory: PathBuf,
}

impl QueueTarget {
    fn new(url: &str, context: TargetContext, state_dir: &Path) -> Result<Self> {
        let broker = broker::open(url, context.stall_timeout)
            .map_err(|error| error.with_context(format_args!("target `{}`", context.pipeline_id)))?;
        Ok(Self { broker, directory: state_dir.join(format!("{}.broker", context.pipeline_id.file_stem())) })
    }
}

impl Target for QueueTarget {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            // Batches are large because each one costs a disk write on the broker and another for the checkpoint.
            max_batch_entries: 5_000,
            blocks_other_clients: false,
            supports_pipelining: false,
            // The sink publishes nothing for a delete.
            rejected_write_policy: RejectedWritePolicy::DeleteEntry,
        }
    }

    fn create_sink(&self) -> Box<dyn Sink> {
        let store = Arc::new(Mutex::new(FileStore::new(self.directory.clone())));
        Box::new(QueueSink { broker: self.broker.clone(), publisher: None, store })
    }

    fn create_scanner(&self) -> Option<Box<dyn Scanner>> {
        None
    }

    fn address(&self) -> String {
        self.broker.address()
    }

    fn server_id(&self) -> String {
        self.address()
    }

    fn resolve_scope(&self, scope: &Scope) -> Scope {
        scope.clone()
    }
}

struct QueueSink {
    broker: Arc<dyn Broker>,
    publisher: Option<Box<dyn Publisher>>,
    store: Arc<Mutex<FileStore>>,
}

impl QueueSink {
    /// Runs `operation` on the file store in a blocking task.
    async fn with_store<T: Send + 'static>(
        &mut self,
        operation: impl FnOnce(&mut FileStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        let task = tokio::task::spawn_blocking(move || operation(&mut store.lock()));
        task.await.map_err(|join_error| Error::fatal(join_error.to_string()))?
    }
}

/// Returns the topic of `destination` if its template is a constant.
fn extract_constant_topic(destination: &Destination) -> Option<&str> {
    let Scope::Keys { prefix, regex } = &destination.scope else { return None };
    (*regex == format!(r"\A{}\z", regex::escape(prefix))).then_some(prefix)
}

#[async_trait]
impl Sink for QueueSink {
    async fn check_destinations(&mut self, destinations: &[Arc<Destination>]) -> Result<Vec<Error>> {
        let mut topics: Vec<_> =
            destinations.iter().filter_map(|destination| extract_constant_topic(destination)).collect();
        topics.sort_unstable();
        topics.dedup();
        self.broker.create_publisher().check_topics(&topics).await
    }

    async fn load_checkpoint(&mut self) -> Result<Option<CheckpointRecord>> {
        self.with_store(|store| store.load_checkpoint()).await
    }

    async fn write_batch(&mut self, batch: &Arc<Batch>) -> Result<Vec<RejectedWrite>> {
        let mut rejected_writes = Vec::new();
        let mut published_writes = Vec::new();
        let mut messages = Vec::with_capacity(batch.writes.len());
        for write in &batch.writes {
            let (topic, key) = split_member(batch.key(write));
            let Some(body) = batch.value(write) else { continue };
            match str::from_utf8(topic) {
                Ok(topic) => {
                    messages.push(OutgoingMessage { topic, key, body });
                    published_writes.push(write);
                }
                Err(_) => rejected_writes.push(write.to_rejected_write("the topic is not UTF-8")),
            }
        }
        let publisher = match self.publisher.take() {
            Some(publisher) => publisher,
            None => {
                let checkpoint_id = self.with_store(|store| store.read_checkpoint_id()).await?;
                self.broker.create_exclusive_publisher(&format!("replicate.{checkpoint_id:016x}"))
            }
        };
        let rejected_messages = self.publisher.insert(publisher).publish(&messages).await?;
        rejected_writes.extend(
            rejected_messages.into_iter().map(|(index, reason)| published_writes[index].to_rejected_write(reason)),
        );
        Ok(rejected_writes)
    }

    async fn commit_checkpoint(
        &mut self,
        previous_token: Option<&str>,
        record: &CheckpointRecord,
    ) -> Result<CommitOutcome> {
        let previous_token = previous_token.map(str::to_owned);
        let record = record.clone();
        let is_stored =
            self.with_store(move |store| store.commit_checkpoint(previous_token.as_deref(), record)).await?;
        Ok(if is_stored { CommitOutcome::Stored } else { CommitOutcome::Superseded })
    }

    async fn store_request(&mut self, id: &str, request: Vec<u8>) -> Result<()> {
        let id = id.to_owned();
        self.with_store(move |store| store.store_request(&id, &request)).await
    }

    async fn list_requests(&mut self) -> Result<BTreeMap<String, Vec<u8>>> {
        self.with_store(|store| store.list_requests()).await
    }

    async fn delete_requests(&mut self, ids: &[String]) -> Result<()> {
        let ids = ids.to_vec();
        self.with_store(move |store| ids.iter().try_for_each(|id| store.delete_request(id))).await
    }
}
