//! Commits a batch and its checkpoint to a standalone primary in one transaction, conditional on the CAS token.
//!
//! A batch is therefore applied exactly once or not at all, readers see complete source transactions, and a writer
//! that is delayed or has lost its lease changes nothing. `WATCH` alone does not detect earlier changes, so the token
//! is read after it and compared. Both commands are pipelined after the previous `EXEC`, so a batch costs one round
//! trip.
//!
//! If the next batch is ready, it is pipelined after them without its `EXEC`. Redis parses it during the round trip,
//! and executes none of it until the token has been compared.

use std::{collections::BTreeSet, sync::Arc};

use redis::{Commands as _, FromRedisValue, RedisResult, Value};

use super::{
    RedisFormat,
    commands::{CommandBuffer, EncodedBatch, KeyedCommands, MULTI, StagedBatch},
    commit_guard,
    commit_state::{IncompleteCause, IncompleteCommit},
    connection::{CheckpointWatch, Connection},
    error::{ReplyCondition, classify_error},
};
use crate::{error::Error, model::Batch, sink::CheckpointRecord};

pub const CAS_TOKEN_FIELD: &str = "turn";

/// Stores a checkpoint without a batch. It succeeds at `maxmemory` too: after the `HDEL`, Redis allows the script's
/// remaining writes.
const STORE_CHECKPOINT_SCRIPT: &str = "\
local turn = redis.call('HGET', KEYS[1], 'turn') or ''
if turn ~= ARGV[1] and turn ~= ARGV[3] then return 0 end
redis.call('HDEL', KEYS[1], 'turn')
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
return 1";

pub struct CommitRequest {
    pub checkpoint_key: Arc<str>,
    pub requests_key: Arc<str>,
    pub prefix: Arc<str>,
    pub previous_token: Option<String>,
    pub record: CheckpointRecord,
    pub staged_batch: Option<Arc<StagedBatch>>,
    pub next_batch: Option<Arc<Batch>>,
}

pub enum TransactionOutcome {
    Stored,
    Incomplete(IncompleteCommit),
    /// The stored CAS token differs from `previous_token`.
    TokenMismatch,
    /// The checkpoint key does not exist, although `previous_token` is set.
    CheckpointMissing,
}

impl CommitRequest {
    fn encode_watch(&self, commands: &mut CommandBuffer) {
        commands.begin_command("WATCH", 1).push_argument(self.checkpoint_key.as_bytes());
        commands
            .begin_command("HGET", 2)
            .push_argument(self.checkpoint_key.as_bytes())
            .push_argument(CAS_TOKEN_FIELD.as_bytes());
    }

    /// Pops the replies to the commands of `encode_watch` from `replies`, and records the watch on `connection`.
    fn record_watch(connection: &mut Connection, replies: &mut Vec<Value>) -> RedisResult<()> {
        let token_reply = replies.pop().unwrap_or(Value::Nil);
        let watch_reply = replies.pop().unwrap_or(Value::Nil);
        watch_reply.extract_error()?;
        let cas_token = Option::from_redis_value(token_reply.extract_error()?)?;
        connection.watch = Some(CheckpointWatch { cas_token });
        Ok(())
    }

    fn is_watching_previous_token(&self, connection: &Connection) -> bool {
        connection.watch.as_ref().is_some_and(|watch| watch.cas_token == self.previous_token)
    }

    /// Returns the checkpoint hash as alternating field names and values.
    fn iter_hash_fields(&self) -> impl Iterator<Item = &[u8]> {
        let parts = self.record.parts.iter().flat_map(|(name, content)| [name.as_bytes(), content]);
        [CAS_TOKEN_FIELD.as_bytes(), self.record.cas_token.as_bytes()].into_iter().chain(parts)
    }

    /// Builds a script call that stores the checkpoint, plus `extra_part` as a name and value. The script returns
    /// whether the CAS token matched.
    pub fn build_store_script(&self, extra_part: Option<[&[u8]; 2]>) -> KeyedCommands {
        let previous_token = self.previous_token.as_deref().unwrap_or_default().as_bytes();
        let arguments: Vec<_> = [previous_token]
            .into_iter()
            .chain(self.iter_hash_fields())
            .chain(extra_part.into_iter().flatten())
            .collect();
        let mut script = KeyedCommands::default();
        script.add_script(STORE_CHECKPOINT_SCRIPT, &self.checkpoint_key, &arguments);
        script
    }

    /// Returns whether the checkpoint is conditional on the batch's writes. See the `commit_guard` module.
    fn is_guarded(&self, connection: &Connection) -> bool {
        self.staged_batch.is_some() && connection.supports_commit_guard == Some(true)
    }

    /// Starts a transaction and sends it in chunks, so that Redis parses one chunk while the next is encoded. The last
    /// chunk is left unsent in the returned buffer.
    fn begin_transaction(
        &self,
        connection: &mut Connection,
        staged: Option<&StagedBatch>,
    ) -> RedisResult<EncodedBatch> {
        let mut encoded = EncodedBatch::default();
        let mut next_index = 0;
        encoded.commands.bytes.reserve(staged.map_or(0, StagedBatch::estimate_chunk_bytes));
        encoded.commands.bytes.extend_from_slice(MULTI);
        if staged.is_none() {
            // A proxy that distributes keys over shards rejects this second key, which reveals it before any batch.
            encoded.commands.begin_command("HGET", 2).push_argument(self.requests_key.as_bytes()).push_argument(b"id");
        } else if connection.supports_commit_guard == Some(true) {
            commit_guard::encode_begin(&mut encoded.commands, &self.checkpoint_key);
        }
        while let Some(staged) = staged.filter(|staged| next_index < staged.batch.writes.len()) {
            if next_index > 0 {
                encoded.commands.flush(&mut connection.inner)?;
            }
            next_index = encoded.add_chunk(staged, &self.prefix, next_index);
        }
        Ok(encoded)
    }

    /// Sends the unsent remainder of the transaction, a new `WATCH`, and the next batch if it can be pipelined.
    fn send_transaction(&self, connection: &mut Connection) -> RedisResult<EncodedBatch> {
        let pipelines_next_batch = self.next_batch.is_some() && connection.can_queue_transaction()?;
        let mut encoded = match connection.queued_transaction.take() {
            Some((_, queued)) => queued,
            None => self.begin_transaction(connection, self.staged_batch.as_deref())?,
        };
        let commands = &mut encoded.commands;
        let argument_count = self.iter_hash_fields().count();
        if self.is_guarded(connection) {
            commit_guard::encode_end(commands, &self.checkpoint_key, argument_count);
        } else {
            commands.begin_command("HSET", 1 + argument_count).push_argument(self.checkpoint_key.as_bytes());
        }
        for field in self.iter_hash_fields() {
            commands.push_argument(field);
        }
        commands.begin_command("EXEC", 0);
        self.encode_watch(commands);
        commands.flush(&mut connection.inner)?;
        if pipelines_next_batch && let Some(batch) = &self.next_batch {
            let mut queued =
                self.begin_transaction(connection, Some(&StagedBatch::new(batch.clone(), BTreeSet::new())))?;
            queued.commands.flush(&mut connection.inner)?;
            connection.queued_transaction = Some((batch.clone(), queued));
        }
        Ok(encoded)
    }

    fn can_complete_queued_transaction(&self, connection: &Connection) -> bool {
        let (Some((queued_batch, _)), Some(staged)) = (&connection.queued_transaction, &self.staged_batch) else {
            return false;
        };
        self.is_watching_previous_token(connection)
            && Arc::ptr_eq(queued_batch, &staged.batch)
            && staged.omitted_indexes.is_empty()
    }

    pub fn execute(&self, connection: &mut Connection) -> RedisResult<TransactionOutcome> {
        if !self.can_complete_queued_transaction(connection) {
            connection.discard_queued_transaction()?;
        }
        let has_batch = self.staged_batch.is_some() || self.next_batch.is_some();
        if has_batch && connection.supports_commit_guard.is_none() {
            connection.supports_commit_guard = Some(commit_guard::probe_support(connection, &self.checkpoint_key)?);
        }
        loop {
            if !self.is_watching_previous_token(connection) {
                let mut watch = CommandBuffer::default();
                watch.begin_command("UNWATCH", 0);
                self.encode_watch(&mut watch);
                let mut replies = connection.send_pipeline(&watch.bytes, watch.count)?;
                Self::record_watch(connection, &mut replies)?;
            }
            match connection.watch.as_ref().and_then(|watch| watch.cas_token.clone()) {
                cas_token if cas_token == self.previous_token => {}
                Some(cas_token) if cas_token == self.record.cas_token => return self.recover_lost_reply(connection),
                Some(_) => return Ok(TransactionOutcome::TokenMismatch),
                None => return Ok(TransactionOutcome::CheckpointMissing),
            }
            let encoded = self.send_transaction(connection)?;
            let mut replies = connection.read_replies(1 + encoded.commands.count)?;
            Self::record_watch(connection, &mut replies)?;
            match replies.pop().unwrap_or(Value::Nil) {
                Value::Array(results) => return Ok(self.interpret_results(connection, &encoded, results)),
                Value::Nil => connection.discard_queued_transaction()?,
                abort_reply => {
                    connection.discard_queued_transaction()?;
                    // The first error reply is the cause of the abort.
                    let Some(error) =
                        replies.into_iter().chain([abort_reply]).find_map(|reply| reply.extract_error().err())
                    else {
                        continue;
                    };
                    if ReplyCondition::parse(&error) != Some(ReplyCondition::OutOfMemory) {
                        return Err(error);
                    }
                    return self.execute_at_maxmemory(connection)?.ok_or(error);
                }
            }
        }
    }

    /// Returns the outcome of a transaction that was executed, given the `results` of its commands.
    fn interpret_results(
        &self,
        connection: &mut Connection,
        encoded: &EncodedBatch,
        results: Vec<Value>,
    ) -> TransactionOutcome {
        let is_error = |result: &Value| matches!(result, Value::ServerError(_));
        let is_checkpoint_stored = if self.is_guarded(connection) {
            connection.record_script_commands(commit_guard::SCRIPT_COMMAND_COUNT);
            results.last() == Some(&Value::Int(1))
        } else {
            results.last().is_some_and(|result| !is_error(result))
        };
        if is_checkpoint_stored && !results.iter().any(is_error) {
            return TransactionOutcome::Stored;
        }
        let delivered_messages = encoded
            .get_messages(0..results.len())
            .iter()
            .filter(|(command, _)| !is_error(&results[*command]))
            .map(|(_, write_index)| *write_index)
            .collect();
        let cause = match encoded.find_type_conflicts(0, results) {
            Ok(conflicted_writes) if conflicted_writes.is_empty() => IncompleteCause::Error(Error::transient(format!(
                "Redis at {} counted an error during a transaction, and did not store the checkpoint",
                connection.address
            ))),
            Ok(conflicted_writes) => IncompleteCause::TypeConflicts(conflicted_writes),
            Err(error) => IncompleteCause::Error(classify_error(&connection.address, error)),
        };
        TransactionOutcome::Incomplete(IncompleteCommit { cause, delivered_messages, is_checkpoint_stored })
    }

    /// Commits to a server at `maxmemory`, which rejects any transaction that could allocate. Deletes are therefore
    /// sent outside a transaction. Returns `None` if the checkpoint was not stored.
    fn execute_at_maxmemory(&self, connection: &mut Connection) -> RedisResult<Option<TransactionOutcome>> {
        let mut encoded = EncodedBatch::default();
        if let Some(staged) = &self.staged_batch {
            encoded.add_writes(staged, &self.prefix, 0..staged.batch.writes.len());
        }
        if encoded.may_allocate {
            let Some(staged) = self.staged_batch.as_deref() else { return Ok(None) };
            let batch = &staged.batch;
            let is_invalidation =
                |output| matches!(staged.format(output), Some(RedisFormat::Invalidate { is_glob: false, .. }));
            let writes = batch.writes.iter().filter(|write| is_invalidation(write.output));
            let keys: Vec<_> = writes.map(|write| [self.prefix.as_bytes(), batch.key(write)].concat()).collect();
            if !keys.is_empty() {
                connection.inner.del::<_, ()>(keys)?;
            }
            return Ok(None);
        }
        let results = connection.send_pipeline(&encoded.commands.bytes, encoded.commands.count)?;
        let conflicted_writes = encoded.find_type_conflicts(0, results)?;
        if !conflicted_writes.is_empty() {
            return Ok(Some(TransactionOutcome::Incomplete(IncompleteCommit {
                cause: IncompleteCause::TypeConflicts(conflicted_writes),
                delivered_messages: Vec::new(),
                is_checkpoint_stored: false,
            })));
        }
        let is_stored =
            connection.send_pipeline(&self.build_store_script(None).commands.bytes, 1)?.remove(0).extract_error()?;
        Ok(bool::from_redis_value(is_stored)?.then_some(TransactionOutcome::Stored))
    }

    /// Returns the outcome of an earlier attempt that stored the checkpoint, but whose reply was lost. Unless that
    /// attempt was guarded, it may have had type conflicts, which are detected with `TYPE`.
    fn recover_lost_reply(&self, connection: &mut Connection) -> RedisResult<TransactionOutcome> {
        let Some(staged) = self.staged_batch.as_deref().filter(|_| !self.is_guarded(connection)) else {
            return Ok(TransactionOutcome::Stored);
        };
        let mut delivered_messages = Vec::new();
        let mut query = KeyedCommands::default();
        let mut expected_types = Vec::new();
        for (index, write) in staged.batch.writes.iter().enumerate() {
            let expected_type = match staged.format(write.output) {
                Some(RedisFormat::HashField) => "hash",
                Some(RedisFormat::Set) => "set",
                Some(RedisFormat::SortedSet) => "zset",
                Some(RedisFormat::Stream { .. } | RedisFormat::PubSub) if staged.value(index).is_some() => {
                    delivered_messages.push(index);
                    continue;
                }
                _ => continue,
            };
            query.add_command("TYPE", &[self.prefix.as_bytes(), staged.redis_key(write)].concat(), &[]);
            expected_types.push((index, expected_type));
        }
        let mut conflicted_writes = Vec::new();
        let replies = connection.send_pipeline(&query.commands.bytes, query.commands.count)?;
        for ((index, expected_type), actual_type) in expected_types.into_iter().zip(replies) {
            let actual_type = String::from_redis_value(actual_type.extract_error()?)?;
            if actual_type != expected_type && actual_type != "none" {
                conflicted_writes.push(index);
            }
        }
        if conflicted_writes.is_empty() {
            return Ok(TransactionOutcome::Stored);
        }
        let cause = IncompleteCause::TypeConflicts(conflicted_writes);
        Ok(TransactionOutcome::Incomplete(IncompleteCommit { cause, delivered_messages, is_checkpoint_stored: true }))
    }
}
