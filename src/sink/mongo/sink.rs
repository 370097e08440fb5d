//! Implements `Sink` for MongoDB. The checkpoint is written after the batch, and writing a batch is idempotent.
//!
//! A non-transactional write cannot be fenced, and a timed-out write may still be applied. However, it can only arrive
//! on the connection that sent it. Each connection pool that writes entries therefore has a unique `appName`, a writer
//! closes its pool after any failure, and `list_unfenced_writers` reports the earlier pools that are still open on the
//! server. A writer connects before it verifies its lease, so that any later lease holder sees its connections.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use bson::{Binary, Document, RawDocument, RawDocumentBuf, doc, rawdoc, spec::BinarySubtype};
use futures_util::TryStreamExt;

use super::{
    MongoTarget,
    client::ReconnectingClient,
    error_code::ErrorCode,
    format::{Index, get_indexes},
    shards,
    unfenced_writers::UnfencedWriters,
    writes,
};
use crate::{
    error::{Disposition, Error, ErrorKind, Result},
    model::{Batch, Destination, RejectedWrite},
    sink::{CheckpointRecord, CommitOutcome, FailureScope, Sink},
};

pub const CHECKPOINT_COLLECTION: &str = "_replicate";
const REQUEST_COLLECTION: &str = "_replicate_requests";
/// An index whose creation fails this many times with an unclassified error is reported and skipped.
const MAX_INDEX_ATTEMPTS: u32 = 5;

pub struct MongoSink {
    /// Used for checkpoints, requests and collection metadata.
    metadata_client: ReconnectingClient,
    /// Used only for entry writes. It gets a new `appName` after each failed batch.
    entry_client: ReconnectingClient,
    database: String,
    lane_id: String,
    unfenced_writers: UnfencedWriters,
    /// The CAS token of the checkpoint that this sink last stored.
    cas_token: Option<String>,
    /// The number of consecutive unclassified errors from creating collections and indexes.
    index_failure_count: u32,
}

impl MongoSink {
    pub fn new(target: MongoTarget) -> Self {
        let lane_id =
            format!("{}:{}", target.context.pipeline_id.deployment, target.context.pipeline_id.storage_name());
        let unfenced_writers = UnfencedWriters::new(&target.database, &lane_id);
        let metadata_client = target.create_client("replicate".into());
        let entry_client = target.create_client(unfenced_writers.generate_app_name());
        Self {
            metadata_client,
            entry_client,
            database: target.database,
            lane_id,
            unfenced_writers,
            cas_token: None,
            index_failure_count: 0,
        }
    }

    async fn find_documents(&mut self, collection: &str, filter: Document) -> Result<Vec<RawDocumentBuf>> {
        let collection = self.metadata_client.get_or_connect().await?.database(&self.database).collection(collection);
        self.metadata_client.run(async move { collection.find(filter).await?.try_collect().await }).await
    }

    /// Returns the `listCollections` result for each of `destinations`, or `None` if its collection does not exist.
    async fn describe_collections(&mut self, destinations: &[Arc<Destination>]) -> Result<Vec<Option<Document>>> {
        let target = self.metadata_client.target.clone();
        let iter_namespaces = || destinations.iter().map(|destination| target.resolve_namespace(&destination.scope));
        let mut descriptions = BTreeMap::new();
        for database in iter_namespaces().map(|(database, _)| database).collect::<BTreeSet<_>>() {
            let names: Vec<_> = iter_namespaces()
                .filter(|(collection_database, _)| *collection_database == database)
                .map(|(_, name)| name)
                .collect();
            let list_command = doc! { "listCollections": 1, "filter": { "name": { "$in": names } } };
            for collection in self.metadata_client.run_cursor_command(database, list_command).await? {
                descriptions.insert((database, collection.get_str("name").unwrap_or_default().to_owned()), collection);
            }
        }
        Ok(iter_namespaces().map(|(database, name)| descriptions.get(&(database, name.to_owned())).cloned()).collect())
    }

    /// Connects `entry_client`, and then verifies that this process still holds the lease.
    async fn connect_entry_client(&mut self) -> Result<()> {
        self.entry_client.is_sharded().await?;
        if self.cas_token.is_some() && self.load_checkpoint().await?.map(|stored| stored.cas_token) != self.cas_token {
            return Err(Error::transient("the stored checkpoint differs from the one that this process last wrote"));
        }
        Ok(())
    }

    /// Closes `entry_client` and gives it a new `appName`, so that its old connections count as an unfenced writer.
    fn replace_entry_client(&mut self) {
        self.entry_client.close();
        self.entry_client.app_name = self.unfenced_writers.generate_app_name();
    }

    /// Fails if a collection has an unsupported shard key. This is rechecked because it can be sharded at any time.
    async fn validate_shard_keys(&mut self, destinations: &[Arc<Destination>]) -> Result<()> {
        shards::check_shard_keys(&mut self.metadata_client, destinations).await?.pop().map_or(Ok(()), Err)
    }

    /// Creates the collection of `destination` unless it `exists`, and then its indexes.
    async fn create_collection_and_indexes(&mut self, destination: &Destination, exists: bool) -> Result<()> {
        let target = self.metadata_client.target.clone();
        let (database, name) = target.resolve_namespace(&destination.scope);
        let indexes = get_indexes(destination);
        let collection = (!exists).then(|| doc! { "create": name, "writeConcern": { "w": "majority" } });
        let indexes = indexes.iter().map(|index| doc! { "createIndexes": name, "indexes": [build_index_spec(index)] });
        for command in collection.into_iter().chain(indexes) {
            let command = RawDocumentBuf::try_from(&command).map_err(|error| Error::fatal(error.to_string()))?;
            match self.metadata_client.send_command(database, command).await? {
                Err(server_error) if server_error.has_code(ErrorCode::NamespaceExists) => {}
                // The index exists under another name.
                Err(server_error) if server_error.has_code(ErrorCode::IndexOptionsConflict) => {}
                Err(server_error) if server_error.has_code(ErrorCode::IndexKeySpecsConflict) => {
                    tracing::error!(
                        "an index on {name} differs from its mapping; drop the existing index to have it rebuilt: {server_error}"
                    );
                }
                Err(server_error) if !server_error.is_classified() && self.index_failure_count < MAX_INDEX_ATTEMPTS => {
                    self.index_failure_count += 1;
                    return Err(self.metadata_client.classify_server_error(&server_error));
                }
                Err(server_error) if !server_error.is_classified() || server_error.disposition().is_none() => {
                    tracing::error!("an index on {name} cannot be built: {server_error}")
                }
                Err(server_error) => return Err(self.metadata_client.classify_server_error(&server_error)),
                Ok(_) => {}
            }
        }
        Ok(())
    }
}

fn build_index_spec(index: &Index) -> Document {
    let parse_index_type = |kind: &String| kind.parse::<i32>().map_or_else(|_| kind.into(), bson::Bson::from);
    let keys: Document =
        index.keys.iter().map(|(path, index_type)| (path.clone(), parse_index_type(index_type))).collect();
    let name = index.keys.iter().map(|(path, kind)| format!("{path}_{kind}")).collect::<Vec<_>>().join("_");
    doc! { "key": keys, "name": name, "unique": index.unique }
}

fn to_bson_binary(bytes: &[u8]) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() }
}

fn iter_binary_fields(document: &RawDocument) -> impl Iterator<Item = (String, Vec<u8>)> {
    document.iter().flatten().filter_map(|(name, value)| Some((name.to_string(), value.as_binary()?.bytes.to_vec())))
}

#[async_trait]
impl Sink for MongoSink {
    async fn check_destinations(&mut self, destinations: &[Arc<Destination>]) -> Result<Vec<Error>> {
        shards::check_privileges(&mut self.metadata_client).await?;
        let mut errors = shards::check_shard_keys(&mut self.metadata_client, destinations).await?;
        for collection in self.describe_collections(destinations).await?.into_iter().flatten() {
            let options = collection.get_document("options").cloned().unwrap_or_default();
            let unsupported_reason = if collection.get_str("type").is_ok_and(|kind| kind != "collection") {
                "is a view or a time series"
            } else if options.get_bool("capped").unwrap_or(false) {
                "is capped, so it would lose documents"
            } else if options.contains_key("collation") {
                "has a default collation, under which two distinct ids could compare equal"
            } else {
                continue;
            };
            let name = collection.get_str("name").unwrap_or_default();
            let error = Error::configuration(format!("the collection `{name}` {unsupported_reason}"));
            errors.push(error.with_help("use a regular, uncapped collection without a default collation"));
        }
        // This update matches no document, but verifies that the user has write privileges.
        let probe = rawdoc! { "update": CHECKPOINT_COLLECTION, "updates": [{ "q": { "_id": false }, "u": { "$set": { "a": 1 } } }] };
        self.metadata_client.run_checked_command(&self.database, probe).await?;
        Ok(errors)
    }

    async fn load_checkpoint(&mut self) -> Result<Option<CheckpointRecord>> {
        let stored = self.find_documents(CHECKPOINT_COLLECTION, doc! { "_id": &self.lane_id }).await?;
        let get_cas_token = |stored: &RawDocument| stored.get_str("turn").unwrap_or_default().to_owned();
        Ok(stored.first().map(|stored| CheckpointRecord {
            cas_token: get_cas_token(stored),
            parts: iter_binary_fields(stored).collect(),
        }))
    }

    async fn write_batch(&mut self, batch: &Arc<Batch>) -> Result<Vec<RejectedWrite>> {
        if !self.entry_client.is_open() {
            self.connect_entry_client().await.inspect_err(|_| self.replace_entry_client())?;
        }
        let error = match writes::write_batch(&mut self.entry_client, batch).await {
            Ok(rejected_writes) => return Ok(rejected_writes),
            Err(error) => error,
        };
        // The client closes itself if a command gets no reply. A router may reply while a shard is still writing.
        if !self.entry_client.is_open() {
            self.unfenced_writers.suspect_writer();
            self.replace_entry_client();
        } else if self.classify_failure(&error, batch) == FailureScope::Server || self.entry_client.is_sharded().await?
        {
            self.replace_entry_client();
        }
        if error.kind == ErrorKind::Query {
            let destinations: Vec<_> = batch.destinations.iter().flatten().cloned().collect();
            self.validate_shard_keys(&destinations).await?;
        }
        Err(error)
    }

    fn classify_failure(&self, error: &Error, _batch: &Batch) -> FailureScope {
        match error.kind {
            ErrorKind::Query => FailureScope::Entry,
            ErrorKind::PermissionDenied | ErrorKind::Other if error.disposition == Disposition::Configuration => {
                FailureScope::Output
            }
            _ => FailureScope::Server,
        }
    }

    async fn probe_destination(&mut self, destination: &Destination) -> Result<()> {
        writes::probe_collection(&mut self.metadata_client, destination).await
    }

    fn record_unclean_takeover(&mut self) {
        self.unfenced_writers.suspect_writer();
    }

    async fn commit_checkpoint(
        &mut self,
        previous_token: Option<&str>,
        record: &CheckpointRecord,
    ) -> Result<CommitOutcome> {
        let mut fields = doc! { "turn": &record.cas_token };
        fields.extend(record.parts.iter().map(|(name, content)| (name.clone(), to_bson_binary(content).into())));
        let fields = RawDocumentBuf::try_from(&fields).map_err(|error| Error::fatal(error.to_string()))?;
        let accepted_tokens: bson::RawArrayBuf =
            previous_token.into_iter().chain([record.cas_token.as_str()]).collect();
        // Losing a checkpoint normally only causes a replay, so `w: 1` is enough. It must be durable if it acquires the
        // lease, or if its entries may be on other shards, which would not be rolled back together with it.
        let write_concern = if self.cas_token.is_some() && !self.metadata_client.is_sharded().await? {
            rawdoc! { "w": 1 }
        } else {
            rawdoc! { "w": "majority", "j": true }
        };
        let filter = rawdoc! { "_id": self.lane_id.as_str(), "turn": { "$in": accepted_tokens } };
        let update = rawdoc! { "q": filter, "u": { "$set": fields }, "upsert": previous_token.is_none() };
        let command = rawdoc! { "update": CHECKPOINT_COLLECTION, "updates": [update], "writeConcern": write_concern };
        let reply = self
            .metadata_client
            .send_command(&self.database, command)
            .await?
            .map_err(|server_error| self.metadata_client.classify_server_error(&server_error))?;
        match self.metadata_client.parse_write_errors(&reply)?.pop() {
            Some((_, server_error)) if !server_error.has_code(ErrorCode::DuplicateKey) => {
                Err(self.metadata_client.classify_server_error(&server_error))
            }
            None if reply.get_i32("n").is_ok_and(|matched_count| matched_count == 1) => {
                self.cas_token = Some(record.cas_token.clone());
                Ok(CommitOutcome::Stored)
            }
            _ => Ok(CommitOutcome::Superseded),
        }
    }

    async fn fetch_generations(
        &mut self,
        destinations: &[Arc<Destination>],
        create_missing: bool,
    ) -> Result<Vec<Option<String>>> {
        self.validate_shard_keys(destinations).await?;
        let mut collections = self.describe_collections(destinations).await?;
        if create_missing {
            for (destination, collection) in destinations.iter().zip(&collections) {
                self.create_collection_and_indexes(destination, collection.is_some()).await?;
            }
            self.index_failure_count = 0;
            collections = self.describe_collections(destinations).await?;
        }
        let extract_uuid = |collection: Document| Some(collection.get_document("info").ok()?.get("uuid")?.to_string());
        Ok(collections
            .into_iter()
            .map(|description| Some(description.and_then(extract_uuid).unwrap_or_else(|| "dropped".into())))
            .collect())
    }

    async fn list_unfenced_writers(&mut self) -> Result<BTreeMap<String, bool>> {
        self.unfenced_writers.list_other_writers(&self.entry_client.app_name, &mut self.metadata_client).await
    }

    async fn store_request(&mut self, id: &str, request: Vec<u8>) -> Result<()> {
        let request = rawdoc! { "lane": self.lane_id.as_str(), "request": to_bson_binary(&request) };
        let update = rawdoc! { "q": { "_id": id }, "u": request, "upsert": true };
        let command = rawdoc! { "update": REQUEST_COLLECTION, "updates": [update], "writeConcern": { "w": "majority", "j": true } };
        self.metadata_client.run_checked_command(&self.database, command).await.map(drop)
    }

    async fn list_requests(&mut self) -> Result<BTreeMap<String, Vec<u8>>> {
        let requests = self.find_documents(REQUEST_COLLECTION, doc! { "lane": &self.lane_id }).await?;
        let parse_request = |request: &RawDocumentBuf| {
            Some((request.get_str("_id").ok()?.into(), iter_binary_fields(request).next()?.1))
        };
        Ok(requests.iter().filter_map(parse_request).collect())
    }

    async fn delete_requests(&mut self, ids: &[String]) -> Result<()> {
        let ids: bson::RawArrayBuf = ids.iter().map(String::as_str).collect();
        let command =
            rawdoc! { "delete": REQUEST_COLLECTION, "deletes": [{ "q": { "_id": { "$in": ids } }, "limit": 0 }] };
        self.metadata_client.run_checked_command(&self.database, command).await.map(drop)
    }
}
