//! Implements `Sink` for Redis.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::{FromRedisValue, RedisError};

use super::{
    client::{Connections, ReconnectingClient},
    cluster::{ClusterCommitState, check_cluster_permissions, is_checkpoint_of_proxy},
    commands::{KeyedCommands, StagedBatch},
    commit::{CAS_TOKEN_FIELD, CommitRequest},
    commit_state::{CommitAttempt, CommitState, IncompleteCause, IncompleteCommit},
    connection::{Connection, EvictionStats},
    error::ReplyCondition,
    format::is_stream,
    key_scan::delete_matching_keys,
};
use crate::{
    error::{Error, ErrorKind, Result},
    model::{Batch, Destination, RejectedWrite, Write},
    sink::{CheckpointRecord, CommitOutcome, FailureScope, Sink},
};

/// The minimum value of `proto-max-bulk-len`. Every server accepts values up to this size.
const MIN_BULK_LIMIT_BYTES: usize = 1 << 20;
/// A smaller batch cannot exceed `client-query-buffer-limit`, which is at least 1 MiB and includes per-argument overhead.
const MIN_OVERSIZED_BATCH_BYTES: usize = 256 << 10;

fn get_value_size(write: &Write) -> usize {
    write.value.as_ref().map_or(0, |value| value.len())
}

pub struct RedisSink {
    client: ReconnectingClient,
    prefix: Arc<str>,
    checkpoint_key: Arc<str>,
    requests_key: Arc<str>,
    staged_batch: Option<Arc<StagedBatch>>,
    next_batch: Option<Arc<Batch>>,
    commit_state: Arc<Mutex<CommitState>>,
    /// The indexes of the messages in `staged_batch` that an incomplete commit has delivered.
    delivered_messages: Vec<usize>,
    /// The keys that had another type, with the target's prefix. The next `write_batch` deletes them.
    conflicting_keys: BTreeSet<Vec<u8>>,
    /// The CAS token of a checkpoint that was stored although a write of its batch failed. The next commit replaces it.
    incomplete_token: Option<String>,
}

/// Returns the part of the target that `error` may be specific to. `batch` was being written.
fn classify_batch_error(error: &Error, batch: &Batch) -> FailureScope {
    match error.kind {
        // Redis closes the connection of a client that exceeds a size limit.
        ErrorKind::Connection | ErrorKind::Protocol if batch.estimate_bytes() > MIN_OVERSIZED_BATCH_BYTES => {
            FailureScope::Size
        }
        ErrorKind::PermissionDenied => FailureScope::Output,
        ErrorKind::Query => FailureScope::Entry,
        _ => FailureScope::Server,
    }
}

fn is_cross_slot_error(error: &Error) -> bool {
    error.find_source::<RedisError>().and_then(ReplyCondition::parse) == Some(ReplyCondition::CrossSlot)
}

impl RedisSink {
    pub fn new(client: ReconnectingClient, prefix: Arc<str>, key: String) -> Self {
        let requests_key = format!("{key}:requests").into();
        Self {
            client,
            prefix,
            checkpoint_key: key.into(),
            requests_key,
            staged_batch: None,
            next_batch: None,
            commit_state: Arc::default(),
            delivered_messages: Vec::new(),
            conflicting_keys: BTreeSet::new(),
            incomplete_token: None,
        }
    }

    /// Runs the command `name` on `key`, which is the lane's checkpoint hash or request hash.
    async fn run_hash_command<T>(&mut self, name: &str, key: Arc<str>, arguments: &[&[u8]]) -> Result<T>
    where
        T: FromRedisValue + Send + 'static,
    {
        let mut query = KeyedCommands::default();
        query.add_command(name, key.as_bytes(), arguments);
        let reply = self.client.query_keys(query).await?.pop().and_then(|reply| reply.value);
        reply.ok_or_else(|| Error::fatal(format!("the key `{key}` is not a hash")).with_help("delete it"))
    }

    /// Returns the lowest `proto-max-bulk-len` of all primaries. Redis closes the connection on a longer value, so
    /// retrying such a write would never succeed.
    async fn fetch_max_value_bytes(&mut self) -> Result<usize> {
        const DEFAULT_BULK_LIMIT_BYTES: usize = 512 << 20;
        let fetch_limit = |connection: &mut Connection| {
            let mut query = redis::cmd("CONFIG");
            match query.arg("GET").arg("proto-max-bulk-len").query::<BTreeMap<String, usize>>(&mut connection.inner) {
                // Managed services often disable CONFIG.
                Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => Ok(None),
                settings => Ok(settings?.into_values().next()),
            }
        };
        let limits = self.client.run(move |connections| connections.run_on_each_primary(fetch_limit)).await?;
        Ok(limits.into_iter().flatten().fold(DEFAULT_BULK_LIMIT_BYTES, usize::min))
    }

    /// Returns the rejection reason, by write index, for each write in `batch` that Redis would not accept.
    async fn find_rejected_writes(&mut self, batch: &Batch) -> Result<BTreeMap<usize, String>> {
        let mut rejection_reasons = BTreeMap::new();
        if batch.values.len() > MIN_BULK_LIMIT_BYTES
            && batch.writes.iter().any(|write| get_value_size(write) > MIN_BULK_LIMIT_BYTES)
        {
            let max_bytes = self.fetch_max_value_bytes().await?;
            for (index, write) in batch.writes.iter().enumerate().filter(|(_, write)| get_value_size(write) > max_bytes)
            {
                let reason =
                    format!("the value has {} bytes; the Redis limit is {max_bytes} bytes", get_value_size(write));
                rejection_reasons.insert(index, reason);
            }
        }

        // Stream key types are checked first, because the sink must not replace such a key.
        let is_stream_output = |output| is_stream(&batch.destination(output).format);
        let stream_writes = || batch.writes.iter().enumerate().filter(|(_, write)| is_stream_output(write.output));
        let stream_keys: BTreeSet<_> = stream_writes().map(|(_, write)| batch.key(write)).collect();
        if !stream_keys.is_empty() {
            let mut query = KeyedCommands::default();
            for key in &stream_keys {
                query.add_command("TYPE", &[self.prefix.as_bytes(), key].concat(), &[]);
            }
            let types =
                self.client.query_keys::<String>(query).await?.into_iter().map(|reply| reply.value.unwrap_or_default());
            let conflicting_types: BTreeMap<_, _> = stream_keys
                .iter()
                .zip(types)
                .filter(|(_, key_type)| key_type != "stream" && key_type != "none")
                .collect();
            for (index, write) in stream_writes() {
                if let Some(key_type) = conflicting_types.get(&batch.key(write)) {
                    rejection_reasons.insert(index, format!("the stream's key has type {key_type}"));
                }
            }
        }
        Ok(rejection_reasons)
    }

    async fn delete_conflicting_keys(&mut self) -> Result<()> {
        if self.conflicting_keys.is_empty() {
            return Ok(());
        }
        let mut deletes = KeyedCommands::default();
        for key in &self.conflicting_keys {
            deletes.add_command("DEL", key, &[]);
        }
        self.client.query_keys::<()>(deletes).await?;
        self.conflicting_keys.clear();
        Ok(())
    }

    async fn send_commit(&mut self, previous_token: Option<&str>, record: &CheckpointRecord) -> Result<CommitOutcome> {
        let commit = CommitRequest {
            checkpoint_key: self.checkpoint_key.clone(),
            requests_key: self.requests_key.clone(),
            prefix: self.prefix.clone(),
            previous_token: self.incomplete_token.as_deref().or(previous_token).map(str::to_owned),
            record: record.clone(),
            staged_batch: self.staged_batch.clone(),
            next_batch: self.next_batch.take(),
        };
        // An abandoned attempt may still hold the lock, and must not block this one.
        if self.commit_state.try_lock().is_none() {
            self.commit_state = Arc::default();
        }
        let commit_state = self.commit_state.clone();
        let span = tracing::Span::current();
        let attempt = self.client.run_with_queued_transaction(move |connections| {
            span.in_scope(|| commit_state.lock().commit(connections, &commit))
        });
        match attempt.await? {
            CommitAttempt::Incomplete(incomplete) => self.handle_incomplete_commit(incomplete, record),
            CommitAttempt::Finished(outcome) => {
                self.incomplete_token = None;
                if outcome == CommitOutcome::Stored {
                    self.staged_batch = None;
                }
                Ok(outcome)
            }
        }
    }

    /// Prepares the staged batch for another attempt, after some of its writes failed in the commit of `record`.
    fn handle_incomplete_commit(
        &mut self,
        commit: IncompleteCommit,
        record: &CheckpointRecord,
    ) -> Result<CommitOutcome> {
        if commit.is_checkpoint_stored {
            self.incomplete_token = Some(record.cas_token.clone());
        }
        if let Some(staged) = &mut self.staged_batch
            && !commit.delivered_messages.is_empty()
        {
            let omitted_indexes = staged.omitted_indexes.iter().chain(&commit.delivered_messages).copied().collect();
            *staged = Arc::new(StagedBatch::new(staged.batch.clone(), omitted_indexes));
            self.delivered_messages.extend(commit.delivered_messages);
        }
        let conflicted_writes = match commit.cause {
            IncompleteCause::TypeConflicts(conflicted_writes) => conflicted_writes,
            IncompleteCause::Error(error) => return Err(error),
        };
        let mut outputs = BTreeSet::new();
        if let Some(staged) = &self.staged_batch {
            for write in conflicted_writes.into_iter().map(|index| &staged.batch.writes[index]) {
                self.conflicting_keys.insert([self.prefix.as_bytes(), staged.redis_key(write)].concat());
                outputs.insert(write.output);
            }
        }
        Ok(CommitOutcome::TypeConflict { outputs: outputs.into_iter().collect() })
    }
}

#[async_trait]
impl Sink for RedisSink {
    async fn check_destinations(&mut self, destinations: &[Arc<Destination>]) -> Result<Vec<Error>> {
        self.run_hash_command::<bool>("EXISTS", self.checkpoint_key.clone(), &[]).await?;
        let primary_checks = self.client.run(|connections| {
            let is_cluster = matches!(connections, Connections::Cluster(_));
            let has_redirects = matches!(&*connections, Connections::Cluster(cluster) if !cluster.is_proxy());
            connections.run_on_each_primary(|connection| {
                if is_cluster {
                    check_cluster_permissions(connection, has_redirects)?;
                }
                let info = connection.fetch_info("all")?;
                let is_replica = !is_cluster && info.get::<String>("role").is_some_and(|role| role != "master");
                Ok((is_replica, EvictionStats::from_info(&info).allkeys_policy))
            })
        });
        let primaries = primary_checks.await?;
        let mut errors = Vec::new();
        if primaries.iter().any(|(is_replica, _)| *is_replica) {
            errors.push(Error::transient("this Redis is a read-only replica").with_help("use the primary's URL"));
        }
        let allkeys_policy = primaries.into_iter().find_map(|(_, policy)| policy);
        if let Some(policy) = allkeys_policy
            && destinations.iter().any(|destination| destination.format.has_members())
        {
            errors.push(
                Error::configuration(format!(
                    "this Redis has maxmemory-policy {policy}, which can leave a set, zset or hash_field output \
                     incomplete"
                ))
                .with_help("set maxmemory-policy to noeviction or volatile-*, or move these outputs to another target"),
            );
        }
        Ok(errors)
    }

    async fn load_checkpoint(&mut self) -> Result<Option<CheckpointRecord>> {
        let mut parts: BTreeMap<String, Vec<u8>> =
            self.run_hash_command("HGETALL", self.checkpoint_key.clone(), &[]).await?;
        if is_checkpoint_of_proxy(&parts) {
            self.client.record_hidden_shards();
        }
        Ok(parts
            .remove(CAS_TOKEN_FIELD)
            .map(|cas_token| CheckpointRecord { cas_token: String::from_utf8_lossy_owned(cas_token), parts }))
    }

    async fn write_batch(&mut self, batch: &Arc<Batch>) -> Result<Vec<RejectedWrite>> {
        self.delete_conflicting_keys().await?;
        let rejection_reasons = self.find_rejected_writes(batch).await?;
        self.delivered_messages.clear();
        self.staged_batch =
            Some(Arc::new(StagedBatch::new(batch.clone(), rejection_reasons.keys().copied().collect())));
        Ok(rejection_reasons.into_iter().map(|(index, reason)| batch.writes[index].to_rejected_write(reason)).collect())
    }

    fn hint_next_batch(&mut self, next_batch: &Arc<Batch>) {
        // These writes need other commands before the transaction, so a batch that has one cannot be sent early.
        let needs_prior_commands = |write: &Write| {
            let format = &next_batch.destination(write.output).format;
            get_value_size(write) > MIN_BULK_LIMIT_BYTES || is_stream(format) || format.has_glob_keys()
        };
        self.next_batch =
            if next_batch.writes.iter().any(needs_prior_commands) { None } else { Some(next_batch.clone()) };
    }

    async fn commit_checkpoint(
        &mut self,
        previous_token: Option<&str>,
        record: &CheckpointRecord,
    ) -> Result<CommitOutcome> {
        // Patterns are deleted on every attempt: a new primary may have the last checkpoint but not these deletes.
        let patterns: Vec<_> = self.staged_batch.iter().flat_map(|staged| staged.iter_patterns()).collect();
        delete_matching_keys(&mut self.client, &self.prefix, &patterns).await?;
        let mut result = self.send_commit(previous_token, record).await;
        if result.as_ref().is_err_and(is_cross_slot_error) {
            tracing::info!("Redis refuses a transaction across slots; writing to it as to a cluster");
            self.client.record_hidden_shards();
            result = self.send_commit(previous_token, record).await;
        }
        result.map_err(|error| match &self.staged_batch {
            Some(staged) if classify_batch_error(&error, &staged.batch) == FailureScope::Size => {
                error.with_help("the request may exceed `client-query-buffer-limit` or `proto-max-bulk-len`")
            }
            _ => error,
        })
    }

    fn classify_failure(&self, error: &Error, batch: &Batch) -> FailureScope {
        classify_batch_error(error, batch)
    }

    fn abandon_batch(&mut self) -> Vec<usize> {
        self.staged_batch = None;
        self.next_batch = None;
        let mut delivered_messages = std::mem::take(&mut self.delivered_messages);
        if let Some(mut commit_state) = self.commit_state.try_lock() {
            delivered_messages.extend(commit_state.cluster.abandon_batch());
        }
        delivered_messages
    }

    async fn fetch_generations(
        &mut self,
        destinations: &[Arc<Destination>],
        _create_missing: bool,
    ) -> Result<Vec<Option<String>>> {
        let key = self.checkpoint_key.clone();
        let cached_generation = self.commit_state.try_lock().and_then(|commit_state| commit_state.cluster.generation());
        let generation = self.client.run(move |connections| match connections {
            Connections::Cluster(cluster) if cached_generation.is_none() => {
                ClusterCommitState::fetch_generation(cluster, &key)
            }
            Connections::Cluster(_) | Connections::Standalone(_) => Ok(cached_generation),
        });
        let generation = generation.await?;
        // An evicted entry is a cache miss, but an evicted key that several entries share comes back incomplete.
        let mut generation_parts = Vec::new();
        if destinations.iter().any(|destination| destination.format.has_members()) {
            let primaries =
                self.client.run(|connections| connections.run_on_each_primary(EvictionStats::fetch)).await?;
            generation_parts.extend(primaries.iter().filter_map(EvictionStats::describe_evictions));
            generation_parts.sort();
        }
        generation_parts.extend(generation.clone());
        let shared_key_generation = (!generation_parts.is_empty()).then(|| generation_parts.join(", "));
        let select_generation = |destination: &Arc<Destination>| {
            if destination.format.has_members() { shared_key_generation.clone() } else { generation.clone() }
        };
        Ok(destinations.iter().map(select_generation).collect())
    }

    async fn count_other_client_commands(&mut self) -> Result<Option<u64>> {
        let count_commands = |connections: &mut Connections| match connections {
            Connections::Standalone(connection) => connection.run(Connection::count_other_client_commands),
            // A cluster batch is not one transaction, so it does not block other clients.
            Connections::Cluster(_) => Ok(Some(0)),
        };
        self.client.run(count_commands).await
    }

    async fn store_request(&mut self, id: &str, request: Vec<u8>) -> Result<()> {
        self.run_hash_command("HSET", self.requests_key.clone(), &[id.as_bytes(), &request]).await
    }

    async fn list_requests(&mut self) -> Result<BTreeMap<String, Vec<u8>>> {
        self.run_hash_command("HGETALL", self.requests_key.clone(), &[]).await
    }

    async fn delete_requests(&mut self, ids: &[String]) -> Result<()> {
        let ids: Vec<_> = ids.iter().map(String::as_bytes).collect();
        self.run_hash_command("HDEL", self.requests_key.clone(), &ids).await
    }
}
