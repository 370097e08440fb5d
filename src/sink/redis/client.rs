//! A client that connects to a target's current primaries, and reconnects after an error or a failover.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use redis::{FromRedisValue, RedisResult, Value};

use super::{
    cluster::{Cluster, SeedNodes},
    commands::KeyedCommands,
    connection::Connection,
    error::{ClientError, ClientResult},
    sentinel::SentinelMonitor,
    url::{Address, RedisUrl, SENTINEL_URL_HELP, Topology},
};
use crate::{
    error::{Error, Result},
    util::AdaptiveTimeout,
};

/// The configuration and discovery state that all clients of a target share.
pub struct Endpoint {
    pub url: RedisUrl,
    pub stall_timeout: Duration,
    sentinels: Option<SentinelMonitor>,
    seed_nodes: Arc<SeedNodes>,
    /// Whether the server presents itself as standalone, but is known to distribute its keys over shards.
    has_hidden_shards: AtomicBool,
}

impl Endpoint {
    pub fn new(url: RedisUrl, stall_timeout: Duration) -> Self {
        let sentinels = match &url.topology {
            Topology::Sentinel { primary_name, settings } => {
                Some(SentinelMonitor::new(&url.seeds, primary_name, settings, stall_timeout))
            }
            Topology::Unspecified | Topology::Cluster => None,
        };
        Self {
            seed_nodes: Arc::new(SeedNodes::new(&url.seeds)),
            url,
            stall_timeout,
            sentinels,
            has_hidden_shards: AtomicBool::new(false),
        }
    }

    fn has_hidden_shards(&self) -> bool {
        self.sentinels.is_none() && self.has_hidden_shards.load(Ordering::Relaxed)
    }

    fn connect(&self, primary: Option<&Address>, timeout: Duration) -> ClientResult<Connections> {
        if let Some(primary) = primary {
            let mut connection = Connection::connect(&self.url.settings, primary, timeout)?;
            return match connection.send_hello()?.role.as_str() {
                "replica" => {
                    Err(Error::transient(format!("the sentinels report {primary} as primary, but it is a replica"))
                        .into())
                }
                _ => Ok(Connections::Standalone(connection.into())),
            };
        }
        self.seed_nodes.connect_to_any(|address, node_id| self.connect_to_seed(address, node_id, timeout))
    }

    /// Connects to `address` and detects its topology. `node_id` is the id of the cluster node last seen there.
    fn connect_to_seed(
        &self,
        address: &Address,
        node_id: Option<&str>,
        timeout: Duration,
    ) -> ClientResult<Connections> {
        let connect_and_get_mode = |settings| {
            Connection::connect(settings, address, timeout)
                .and_then(|mut connection| Ok((connection.send_hello()?.mode, connection)))
        };
        let build_sentinel_error =
            || Error::configuration(format!("Redis at {address} is a sentinel")).with_help(SENTINEL_URL_HELP).into();
        let (mode, connection) = match connect_and_get_mode(&self.url.settings) {
            // A sentinel rejects `SELECT` and usually the primary's password, so it is detected without either.
            Err(ClientError::Redis(_, error))
                if error.code().is_some()
                    && connect_and_get_mode(&self.url.settings.with_credentials(None, None))
                        .is_ok_and(|(mode, _)| mode == "sentinel") =>
            {
                return Err(build_sentinel_error());
            }
            result => result?,
        };
        let expects_cluster = node_id.is_some() || matches!(self.url.topology, Topology::Cluster);
        match (mode.as_str(), expects_cluster) {
            ("sentinel", _) => Err(build_sentinel_error()),
            ("cluster", _) | ("", true) => Ok(Connections::Cluster(
                Cluster::from_connection(connection, node_id, &self.url.settings, &self.seed_nodes, timeout)?.into(),
            )),
            (_, true) => Err(Error::configuration(format!("Redis at {address} is not a node of a cluster"))
                .with_help("for a standalone primary, use redis://host:6379 with exactly one host")
                .into()),
            (_, false) if self.has_hidden_shards() => Ok(Connections::Cluster(
                Cluster::from_sharded_endpoint(connection, &self.url.settings, &self.seed_nodes, timeout)?.into(),
            )),
            (_, false) => Ok(Connections::Standalone(connection.into())),
        }
    }
}

pub enum Connections {
    Standalone(Box<Connection>),
    Cluster(Box<Cluster>),
}

/// The reply to a single-key command.
pub struct KeyReply<T> {
    /// `None` if the command failed with `WRONGTYPE`.
    pub value: Option<T>,
    /// Identifies the server that replied. It is stable until the client reconnects.
    pub server_index: usize,
}

impl<T: FromRedisValue> KeyReply<T> {
    pub fn new(reply: Value, server_index: usize) -> RedisResult<Self> {
        match reply.extract_error() {
            Err(error) if error.code() == Some("WRONGTYPE") => Ok(Self { value: None, server_index }),
            reply => Ok(Self { value: Some(T::from_redis_value(reply?)?), server_index }),
        }
    }
}

impl Connections {
    /// Runs each of `commands` on the server that owns its key, and returns the replies in the same order.
    pub fn query_keys<T: FromRedisValue>(&mut self, commands: &KeyedCommands) -> ClientResult<Vec<KeyReply<T>>> {
        match self {
            Self::Standalone(connection) => connection.run(|connection| {
                let replies = connection.send_pipeline(&commands.commands.bytes, commands.commands.count)?;
                replies.into_iter().map(|reply| KeyReply::new(reply, 0)).collect()
            }),
            Self::Cluster(cluster) => cluster.query_keys(commands),
        }
    }

    pub fn run_on_each_primary<T>(
        &mut self,
        operation: impl Fn(&mut Connection) -> RedisResult<T>,
    ) -> ClientResult<Vec<T>> {
        match self {
            Self::Standalone(connection) => Ok(vec![connection.run(operation)?]),
            Self::Cluster(cluster) => cluster
                .fetch_topology()?
                .primaries
                .iter()
                .map(|primary| cluster.run_on_node(&primary.node.address, &operation))
                .collect(),
        }
    }

    fn set_timeout(&mut self, timeout: Duration) -> ClientResult<()> {
        match self {
            Self::Standalone(connection) => connection.set_timeout(timeout),
            Self::Cluster(cluster) => cluster.set_timeout(timeout),
        }
    }
}

pub struct ReconnectingClient {
    endpoint: Arc<Endpoint>,
    connections: Option<Connections>,
    adaptive_timeout: AdaptiveTimeout,
}

impl ReconnectingClient {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { adaptive_timeout: AdaptiveTimeout::new(endpoint.stall_timeout), endpoint, connections: None }
    }

    /// Makes all clients of the target treat its server as a cluster from their next operation on.
    pub fn record_hidden_shards(&self) {
        self.endpoint.has_hidden_shards.store(true, Ordering::Relaxed);
    }

    /// Discards any queued transaction, and then runs `operation` in a blocking task.
    pub async fn run<T: Send + 'static>(
        &mut self,
        operation: impl FnOnce(&mut Connections) -> ClientResult<T> + Send + 'static,
    ) -> Result<T> {
        self.run_with_queued_transaction(|connections| {
            if let Connections::Standalone(connection) = connections {
                connection.run(Connection::discard_queued_transaction)?;
            }
            operation(connections)
        })
        .await
    }

    /// Like `run`, but leaves a queued transaction for `operation` to complete or discard.
    ///
    /// After an error the connections are in an unknown state, so they are dropped. A failover is also an error,
    /// because an operation that started on the old primary must be restarted.
    pub async fn run_with_queued_transaction<T: Send + 'static>(
        &mut self,
        operation: impl FnOnce(&mut Connections) -> ClientResult<T> + Send + 'static,
    ) -> Result<T> {
        let endpoint = self.endpoint.clone();
        let mut cached_connections = self.connections.take();
        if endpoint.has_hidden_shards() {
            cached_connections.take_if(|connections| matches!(connections, Connections::Standalone(_)));
        }
        let primary = match (&self.endpoint.sentinels, &cached_connections) {
            (None, _) => None,
            (Some(sentinels), Some(Connections::Standalone(connection))) => {
                Some(sentinels.confirm_primary(&connection.address)?)
            }
            (Some(sentinels), _) => Some(sentinels.discover_primary().await?),
        };
        let expected_primary = primary.clone();
        let timeout = self.adaptive_timeout.timeout();
        let started_at = Instant::now();
        let task = tokio::task::spawn_blocking(move || {
            let mut connections =
                cached_connections.map_or_else(|| endpoint.connect(expected_primary.as_ref(), timeout), Ok)?;
            connections.set_timeout(timeout)?;
            operation(&mut connections).map(|result| (connections, result))
        });
        let task_result = match self.endpoint.sentinels.as_ref().zip(primary) {
            None => task.await,
            // A failover ends the wait, because the old primary may never respond.
            Some((sentinels, primary)) => tokio::select! {
                biased;
                failover_error = sentinels.wait_for_failover(&primary) => return Err(failover_error),
                task_result = task => task_result,
            },
        };
        match task_result.map_err(|join_error| Error::fatal(join_error.to_string()))? {
            Ok((connections, result)) => {
                self.adaptive_timeout.record_latency(started_at.elapsed());
                self.connections = Some(connections);
                Ok(result)
            }
            Err(error) => {
                self.endpoint.seed_nodes.rotate_preferred_node();
                Err(error.into_error(&mut self.adaptive_timeout))
            }
        }
    }

    pub async fn query_keys<T: FromRedisValue + Send + 'static>(
        &mut self,
        commands: KeyedCommands,
    ) -> Result<Vec<KeyReply<T>>> {
        self.run(move |connections| connections.query_keys(&commands)).await
    }
}
