//! The interface through which a target stores the ownership registries that its deployments share.
//!
//! A *namespace* is a part of a server with its own checkpoints and its own registry: a key prefix or a database.

use std::sync::Arc;

use async_trait::async_trait;

use super::Target;
use crate::{error::Result, model::PipelineId};

/// A serialized registry, and a CAS token that is unique to this version of it.
pub struct RegistryRecord {
    pub cas_token: String,
    pub json: Vec<u8>,
}

/// Connects on first use, and reconnects after an error.
#[async_trait]
pub trait OwnerStore: Send {
    /// Returns the namespace of the target's checkpoint.
    fn get_namespace(&self) -> &str;

    /// Returns the target of `pipeline_id` in `namespace` on the same server. Must not connect.
    fn open_peer(&self, namespace: &str, pipeline_id: PipelineId) -> Arc<dyn Target>;

    /// Returns the namespace in `_address`, a result of `Target::address`, if that differs from this target's address
    /// in nothing but a key prefix.
    fn parse_prefix(&self, _address: &str) -> Option<String> {
        None
    }

    /// Returns the registry of `namespace`, or `None` if it has none.
    async fn load_registry(&mut self, namespace: &str) -> Result<Option<RegistryRecord>>;

    /// Atomically stores `record`, or deletes the registry if it is `None`, provided that the stored CAS token equals
    /// `previous_token`. Returns whether it did. A stored record must be as durable as the entries written after it.
    async fn replace_registry(
        &mut self,
        namespace: &str,
        previous_token: Option<&str>,
        record: Option<&RegistryRecord>,
    ) -> Result<bool>;

    /// Returns the other namespaces that contain this one and have a registry that the user may read. Must not scan.
    async fn list_enclosing_namespaces(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Returns the other namespaces that this one contains, and that have a registry. May scan the server.
    async fn list_nested_namespaces(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Deletes the pipeline's checkpoints and its other internal state. Required only if `parse_prefix` is implemented.
    async fn delete_internal_state(&mut self) -> Result<()> {
        Ok(())
    }
}
