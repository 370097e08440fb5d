//! Redis as a target: a standalone primary, a primary discovered through Sentinel, or a cluster.

mod client;
mod cluster;
mod commands;
mod commit;
mod commit_guard;
mod commit_state;
mod connection;
mod connector;
mod error;
mod format;
mod key_scan;
mod owner_store;
mod scan;
mod section;
mod sentinel;
mod sink;
mod url;

use std::sync::Arc;

use self::{
    client::{Endpoint, ReconnectingClient},
    url::RedisUrl,
};
pub use self::{connector::RedisConnector, format::RedisFormat};
use super::{OwnerStore, Scanner, Sink, SinkCapabilities, Target, TargetContext};
use crate::{
    error::Result,
    model::{RejectedWritePolicy, Scope},
};

#[derive(Clone)]
pub struct RedisTarget {
    endpoint: Arc<Endpoint>,
    /// Prepended to every key, including the checkpoint and request keys.
    prefix: Arc<str>,
    context: TargetContext,
}

impl RedisTarget {
    pub fn new(url: &str, prefix: &str, context: TargetContext) -> Result<Self> {
        let url = RedisUrl::parse(url).map_err(|error| {
            error.with_context(format_args!("the URL of target `{}` is not valid", context.pipeline_id))
        })?;
        Ok(Self { endpoint: Arc::new(Endpoint::new(url, context.stall_timeout)), prefix: prefix.into(), context })
    }

    /// Returns the checkpoint's key without `prefix`. The lane's other internal keys start with it.
    fn build_checkpoint_key(&self) -> String {
        format!("replicate:{}:{}", self.context.pipeline_id.deployment, self.context.pipeline_id.storage_name())
    }

    fn create_client(&self) -> ReconnectingClient {
        ReconnectingClient::new(self.endpoint.clone())
    }
}

impl Target for RedisTarget {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            max_batch_entries: 3_000,
            blocks_other_clients: true,
            supports_pipelining: true,
            rejected_write_policy: RejectedWritePolicy::DeleteEntry,
        }
    }

    fn create_sink(&self) -> Box<dyn Sink> {
        let key = format!("{}{}", self.prefix, self.build_checkpoint_key());
        Box::new(sink::RedisSink::new(self.create_client(), self.prefix.clone(), key))
    }

    fn create_scanner(&self) -> Option<Box<dyn Scanner>> {
        Some(Box::new(scan::RedisScanner::new(self.create_client(), self.prefix.clone())))
    }

    fn create_owner_store(&self) -> Option<Box<dyn OwnerStore>> {
        Some(Box::new(owner_store::RedisOwnerStore::new(self.clone())))
    }

    fn server_id(&self) -> String {
        self.endpoint.url.to_server_id()
    }

    fn address(&self) -> String {
        format!("{} {}", self.server_id(), self.prefix).trim_end().to_owned()
    }

    fn resolve_scope(&self, scope: &Scope) -> Scope {
        let Scope::Keys { prefix, regex } = scope else { return scope.clone() };
        let regex = regex.replacen(r"\A", &format!(r"\A{}", regex::escape(&self.prefix)), 1);
        Scope::Keys { prefix: format!("{}{prefix}", self.prefix), regex }
    }
}
