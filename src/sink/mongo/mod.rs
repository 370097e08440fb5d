//! MongoDB as a target.

mod client;
mod connector;
mod error;
mod error_code;
mod format;
mod init;
mod owner_store;
mod scan;
mod section;
mod shards;
mod sink;
mod tls;
mod unfenced_writers;
mod unique_conflicts;
mod url_options;
mod writes;

use std::collections::BTreeSet;

use mongodb::options::{ConnectionString, HostInfo, Tls};

use self::client::ReconnectingClient;
pub use self::{
    connector::MongoConnector,
    format::{Index, MongoFormat},
};
use super::{OwnerStore, Scanner, Sink, SinkCapabilities, Target, TargetContext};
use crate::{
    error::{Error, Result},
    model::{RejectedWritePolicy, Scope},
    util::{ConnectionUrl, TlsFiles},
};

#[derive(Clone)]
pub struct MongoTarget {
    url: ConnectionString,
    tls_files: TlsFiles,
    database: String,
    context: TargetContext,
}

impl MongoTarget {
    pub fn new(url: &str, context: TargetContext) -> Result<Self> {
        let build_invalid_url_error = |reason: String| {
            Error::configuration(format!("the URL of target `{}` {reason}", context.pipeline_id))
                .with_help("write it as mongodb://user:password@host:27017/database")
        };
        let mut url =
            ConnectionUrl::parse(url).map_err(|error| build_invalid_url_error(format!("is not valid: {error}")))?;
        let tls_files = TlsFiles::extract_from_url(&mut url)?;
        url_options::adapt_options(&mut url);
        let mut url = ConnectionString::parse(url.format_with_secrets())
            .map_err(|error| build_invalid_url_error(format!("is not valid: {}", error.kind)))?;
        let database =
            url.default_database.clone().ok_or_else(|| build_invalid_url_error("has no database name".into()))?;
        if tls_files.is_some() && *url.tls.get_or_insert(Tls::Enabled(Default::default())) == Tls::Disabled {
            return Err(
                build_invalid_url_error("turns TLS both on and off".into()).with_help("remove one of the options")
            );
        }
        Ok(Self { url, tls_files: tls_files.unwrap_or_default(), database, context })
    }

    fn create_client(&self, app_name: String) -> ReconnectingClient {
        ReconnectingClient::new(self.clone(), app_name)
    }

    /// Returns the database name and collection name of `scope`.
    fn resolve_namespace<'a>(&'a self, scope: &'a Scope) -> (&'a str, &'a str) {
        match scope {
            Scope::Collection { database, name } => (database.as_deref().unwrap_or(&self.database), name),
            Scope::Keys { .. } => unreachable!("validation rejects a Redis output on a MongoDB target"),
        }
    }

    fn format_hosts(&self) -> String {
        match &self.url.host_info {
            HostInfo::HostIdentifiers(hosts) => hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
            HostInfo::DnsRecord(name) => name.clone(),
            _ => String::new(),
        }
    }
}

impl Target for MongoTarget {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            // Large batches amortize the journal wait that ends each one. Beyond this size they only use more memory.
            max_batch_entries: 10_000,
            blocks_other_clients: false,
            supports_pipelining: false,
            rejected_write_policy: RejectedWritePolicy::KeepEntry,
        }
    }

    fn create_sink(&self) -> Box<dyn Sink> {
        Box::new(sink::MongoSink::new(self.clone()))
    }

    fn create_scanner(&self) -> Option<Box<dyn Scanner>> {
        Some(Box::new(scan::MongoScanner::new(self.clone())))
    }

    fn create_owner_store(&self) -> Option<Box<dyn OwnerStore>> {
        Some(Box::new(owner_store::MongoOwnerStore::new(self)))
    }

    fn server_id(&self) -> String {
        let hosts = self.format_hosts();
        let hosts: BTreeSet<_> = hosts.split(',').map(|host| host.trim_end_matches(":27017")).collect();
        format!("mongodb://{}", hosts.into_iter().collect::<Vec<_>>().join(","))
    }

    fn address(&self) -> String {
        format!("mongodb://{}/{}", self.format_hosts(), self.database)
    }

    fn resolve_scope(&self, scope: &Scope) -> Scope {
        let (database, name) = self.resolve_namespace(scope);
        Scope::Collection { database: Some(database.into()), name: name.into() }
    }
}
