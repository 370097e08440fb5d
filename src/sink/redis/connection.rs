//! A connection to one Redis server. It is blocking, because only that API of the `redis` crate sends encoded commands.

use std::{collections::HashMap, sync::Arc, time::Duration};

use redis::{Client, FromRedisValue, InfoDict, RedisResult, Value};

use super::{
    commands::{CommandBuffer, EncodedBatch},
    error::{ClientError, ClientResult, ReplyCondition},
    url::{Address, ConnectionSettings},
};
use crate::model::Batch;

pub struct Connection {
    pub inner: redis::Connection,
    pub address: Address,
    /// The active `WATCH` on the checkpoint key, if any.
    pub watch: Option<CheckpointWatch>,
    /// A transaction that has been sent except for its checkpoint and `EXEC`. None of its replies has been read.
    pub queued_transaction: Option<(Arc<Batch>, EncodedBatch)>,
    /// Whether the server runs the scripts of the `commit_guard` module. `None` until the first batch is committed.
    pub supports_commit_guard: Option<bool>,
    is_discard_allowed: Option<bool>,
    /// Number of commands that the server has executed for this connection, excluding those sent with `redis::cmd`
    /// outside `count_other_client_commands`.
    executed_command_count: u64,
    timeout: Duration,
}

pub struct CheckpointWatch {
    /// The CAS token that was read after `WATCH`, or `None` if there was no checkpoint.
    pub cas_token: Option<String>,
}

/// The server's `HELLO` reply. Both fields are empty if it does not support `HELLO`, which some proxies do not.
#[derive(Default)]
pub struct HelloReply {
    pub mode: String,
    pub role: String,
}

impl Connection {
    pub fn connect(settings: &ConnectionSettings, address: &Address, timeout: Duration) -> ClientResult<Self> {
        let inner = Client::open(settings.to_connection_info(address))
            .and_then(|client| client.get_connection_with_timeout(timeout));
        let inner = inner.map_err(|error| ClientError::Redis(address.clone(), error))?;
        let mut connection = Self {
            inner,
            address: address.clone(),
            watch: None,
            queued_transaction: None,
            supports_commit_guard: None,
            is_discard_allowed: None,
            executed_command_count: 0,
            timeout: Duration::ZERO,
        };
        connection.set_timeout(timeout)?;
        Ok(connection)
    }

    /// Runs `operation` and attaches this server's address to any error.
    pub fn run<T>(&mut self, operation: impl FnOnce(&mut Self) -> RedisResult<T>) -> ClientResult<T> {
        operation(self).map_err(|error| ClientError::Redis(self.address.clone(), error))
    }

    /// Sets the socket's read and write timeouts.
    pub fn set_timeout(&mut self, timeout: Duration) -> ClientResult<()> {
        if std::mem::replace(&mut self.timeout, timeout) == timeout {
            return Ok(());
        }
        self.run(|Self { inner, .. }| {
            inner.set_read_timeout(Some(timeout))?;
            inner.set_write_timeout(Some(timeout))
        })
    }

    pub fn send_hello(&mut self) -> ClientResult<HelloReply> {
        self.run(|connection| match redis::cmd("HELLO").query::<HashMap<String, Value>>(&mut connection.inner) {
            Err(error)
                if matches!(error.code(), Some("ERR" | "NOPERM"))
                    && ReplyCondition::parse(&error) != Some(ReplyCondition::MaxClientsReached) =>
            {
                Ok(HelloReply::default())
            }
            reply => {
                let mut reply = reply?;
                let mut take_field = |name| reply.remove(name).and_then(|value| String::from_redis_value(value).ok());
                Ok(HelloReply {
                    mode: take_field("mode").unwrap_or_default(),
                    role: take_field("role").unwrap_or_default(),
                })
            }
        })
    }

    /// Sends encoded `commands` and reads `reply_count` replies. Error replies are returned as values.
    pub fn send_pipeline(&mut self, commands: &[u8], reply_count: usize) -> RedisResult<Vec<Value>> {
        if reply_count > 0 {
            self.inner.send_packed_command(commands)?;
        }
        self.read_replies(reply_count)
    }

    /// Returns whether a transaction may be sent early, which requires the ACL user to be allowed to run `DISCARD`.
    pub fn can_queue_transaction(&mut self) -> RedisResult<bool> {
        if self.is_discard_allowed.is_none() {
            let reply = self.send_discard(0)?.extract_error();
            let condition = reply.err().as_ref().and_then(ReplyCondition::parse);
            self.is_discard_allowed = Some(condition == Some(ReplyCondition::DiscardWithoutMulti));
        }
        Ok(self.is_discard_allowed == Some(true))
    }

    /// Sends `DISCARD` and returns its reply, skipping the `unread_reply_count` replies that precede it.
    fn send_discard(&mut self, unread_reply_count: usize) -> RedisResult<Value> {
        let mut replies =
            self.send_pipeline(&CommandBuffer::default().begin_command("DISCARD", 0).bytes, unread_reply_count + 1)?;
        // Of the skipped commands, only `MULTI` was executed; the others were queued.
        self.executed_command_count -= unread_reply_count.saturating_sub(1) as u64;
        Ok(replies.swap_remove(unread_reply_count))
    }

    /// Discards the queued transaction, if any. Call this before sending a command that is not part of it.
    pub fn discard_queued_transaction(&mut self) -> RedisResult<()> {
        let Some((_, queued)) = self.queued_transaction.take() else { return Ok(()) };
        self.watch = None;
        self.send_discard(1 + queued.commands.count)?.extract_error().map(drop)
    }

    pub fn read_replies(&mut self, reply_count: usize) -> RedisResult<Vec<Value>> {
        self.executed_command_count += reply_count as u64;
        (0..reply_count).map(|_| self.inner.recv_response()).collect()
    }

    /// Records that a script of this connection ran `command_count` commands, which the server counts individually.
    pub fn record_script_commands(&mut self, command_count: u64) {
        self.executed_command_count += command_count;
    }

    /// Returns the server's `total_commands_processed` minus this connection's commands.
    pub fn count_other_client_commands(&mut self) -> RedisResult<Option<u64>> {
        let total_command_count = self.fetch_info("stats")?.get::<u64>("total_commands_processed");
        // The server counts this `INFO` command only after it has built the reply.
        self.executed_command_count += 1;
        Ok(total_command_count
            .map(|total_command_count| (total_command_count + 1).wrapping_sub(self.executed_command_count)))
    }

    pub fn fetch_info(&mut self, section: &str) -> RedisResult<InfoDict> {
        redis::cmd("INFO").arg(section).query(&mut self.inner)
    }
}

/// The policies that evict only keys with a TTL. Apart from `noeviction`, any other policy may evict any key.
const VOLATILE_POLICIES: [&str; 5] =
    ["volatile-lru", "volatile-lfu", "volatile-lrm", "volatile-random", "volatile-ttl"];

/// The fields of `INFO all` that indicate whether a missing key was evicted or lost in a restart, failover or flush.
pub struct EvictionStats {
    /// A hash that changes when the server is restarted, promoted or flushed.
    pub instance_hash: u64,
    /// The `maxmemory-policy`, if it can evict keys that have no TTL.
    pub allkeys_policy: Option<String>,
    pub evicted_keys: u64,
    /// Whether the policy is `noeviction`, under which `evicted_keys` is constant.
    is_eviction_off: bool,
}

impl EvictionStats {
    pub fn from_info(info: &InfoDict) -> Self {
        let instance_fields = ["run_id", "master_replid2", "cmdstat_flushall", "cmdstat_flushdb", "cmdstat_swapdb"];
        let instance_fields = instance_fields.map(|name| info.get::<String>(name).unwrap_or_default());
        let policy = info.get::<String>("maxmemory_policy");
        let is_eviction_off = policy.as_deref() == Some("noeviction");
        Self {
            is_eviction_off,
            instance_hash: xxhash_rust::xxh3::xxh3_64(instance_fields.join(" ").as_bytes()),
            allkeys_policy: policy.filter(|policy| !is_eviction_off && !VOLATILE_POLICIES.contains(&policy.as_str())),
            evicted_keys: info.get("evicted_keys").unwrap_or(0),
        }
    }

    pub fn fetch(connection: &mut Connection) -> RedisResult<Self> {
        Ok(Self::from_info(&connection.fetch_info("all")?))
    }

    /// Returns a text that changes if keys without a TTL were evicted, or `None` if there is no evidence of that.
    /// It is constant for as long as the policy allows such evictions, so that they do not cause endless reloads.
    pub fn describe_evictions(&self) -> Option<String> {
        if self.has_evicted_since(0) {
            Some("evicting".into())
        } else if self.is_eviction_off && self.evicted_keys > 0 {
            Some(format!("evicted {}", self.evicted_keys))
        } else {
            None
        }
    }

    /// Returns whether a key without a TTL may have been evicted since the counter was `previous_evicted_keys`.
    pub fn has_evicted_since(&self, previous_evicted_keys: u64) -> bool {
        self.allkeys_policy.is_some() && self.evicted_keys > previous_evicted_keys
    }
}
