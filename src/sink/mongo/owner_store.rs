//! Implements `OwnerStore` for MongoDB. A namespace is a database, and its registry is one document.

use std::sync::Arc;

use async_trait::async_trait;
use bson::{RawDocumentBuf, doc, rawdoc};

use super::{MongoTarget, client::ReconnectingClient, error_code::ErrorCode, sink::CHECKPOINT_COLLECTION};
use crate::{
    error::Result,
    model::PipelineId,
    sink::{OwnerStore, RegistryRecord, Target, TargetContext},
};

/// No checkpoint has this `_id`, because a checkpoint's `_id` contains a colon.
const REGISTRY_ID: &str = "owners";

pub struct MongoOwnerStore {
    client: ReconnectingClient,
}

impl MongoOwnerStore {
    pub fn new(target: &MongoTarget) -> Self {
        Self { client: target.create_client("replicate".into()) }
    }
}

#[async_trait]
impl OwnerStore for MongoOwnerStore {
    fn get_namespace(&self) -> &str {
        &self.client.target.database
    }

    fn open_peer(&self, namespace: &str, pipeline_id: PipelineId) -> Arc<dyn Target> {
        let target = &self.client.target;
        let context = TargetContext { pipeline_id, ..target.context.clone() };
        Arc::new(MongoTarget { database: namespace.to_owned(), context, ..target.clone() })
    }

    async fn load_registry(&mut self, namespace: &str) -> Result<Option<RegistryRecord>> {
        let database = self.client.get_or_connect().await?.database(namespace);
        let collection = database.collection::<RawDocumentBuf>(CHECKPOINT_COLLECTION);
        let document = self.client.run(async move { collection.find_one(doc! { "_id": REGISTRY_ID }).await }).await?;
        Ok(document.map(|document| RegistryRecord {
            cas_token: document.get_str("turn").unwrap_or_default().to_owned(),
            json: document.get_str("registry").unwrap_or_default().into(),
        }))
    }

    async fn replace_registry(
        &mut self,
        namespace: &str,
        previous_token: Option<&str>,
        record: Option<&RegistryRecord>,
    ) -> Result<bool> {
        // Without a previous token, the filter matches nothing, and the upsert fails if the document exists.
        let filter = rawdoc! { "_id": REGISTRY_ID, "turn": previous_token.unwrap_or_default() };
        let write_concern = rawdoc! { "w": "majority", "j": true };
        let command = match record {
            Some(RegistryRecord { cas_token, json }) => {
                let json = String::from_utf8_lossy(json).into_owned();
                let fields = rawdoc! { "turn": cas_token.as_str(), "registry": json };
                let update = rawdoc! { "q": filter, "u": { "$set": fields }, "upsert": previous_token.is_none() };
                rawdoc! { "update": CHECKPOINT_COLLECTION, "updates": [update], "writeConcern": write_concern }
            }
            None => {
                let delete = rawdoc! { "q": filter, "limit": 1 };
                rawdoc! { "delete": CHECKPOINT_COLLECTION, "deletes": [delete], "writeConcern": write_concern }
            }
        };
        let reply = self.client.send_command(namespace, command).await?;
        let reply = reply.map_err(|server_error| self.client.classify_server_error(&server_error))?;
        match self.client.parse_write_errors(&reply)?.pop() {
            Some((_, server_error)) if server_error.has_code(ErrorCode::DuplicateKey) => Ok(false),
            Some((_, server_error)) => Err(self.client.classify_server_error(&server_error)),
            None => Ok(reply.get_i32("n").is_ok_and(|matched_count| matched_count == 1)),
        }
    }
}
