//! Reads and modifies individual documents of a collection that has conflicts.

use std::collections::BTreeSet;

use bson::{Document, RawDocument, RawDocumentBuf, doc};

use super::index::{UniqueIndex, get_root_field};
use crate::{
    error::{Error, Result},
    model::{Destination, write_document_key},
    sink::mongo::{
        client::{CommandResult, ReconnectingClient},
        writes::as_raw_document,
    },
};

const COMMAND_CONCURRENCY: usize = 8;

pub struct Collection {
    database: String,
    name: String,
    pub indexes: Vec<UniqueIndex>,
    /// Whether documents also have fields that the output does not write.
    pub is_shared: bool,
    /// The top-level fields that are part of a unique index, and that the output writes.
    pub own_fields: BTreeSet<String>,
    /// The top-level fields that are part of a unique index, and that the output does not write.
    foreign_fields: BTreeSet<String>,
}

/// A modification of one document.
pub enum Statement {
    /// The `u` and `upsert` fields of an update statement.
    Update(Document),
    Delete,
}

impl Collection {
    pub async fn describe(client: &mut ReconnectingClient, destination: &Destination) -> Result<Self> {
        let (database, name) = client.target.resolve_namespace(&destination.scope);
        let database = database.to_owned();
        let name = name.to_owned();
        let descriptions = client.run_cursor_command(&database, doc! { "listIndexes": &name }).await?;
        let indexes: Vec<_> = descriptions.iter().filter_map(UniqueIndex::parse).collect();
        let merged_fields = destination.format.merged_fields();
        let (own_fields, foreign_fields) = indexes
            .iter()
            .flat_map(|index| &index.paths)
            .map(|path| get_root_field(path).to_owned())
            .filter(|field| field != "_id")
            .partition(|field| merged_fields.is_none_or(|merged_fields| merged_fields.contains(field)));
        Ok(Self { database, name, indexes, is_shared: merged_fields.is_some(), own_fields, foreign_fields })
    }

    /// Returns the indexed fields that the output does not write, for each of the entry `keys`.
    pub async fn fetch_foreign_fields(&self, client: &mut ReconnectingClient, keys: &[&[u8]]) -> Result<Vec<Document>> {
        if self.foreign_fields.is_empty() {
            return Ok(vec![Document::new(); keys.len()]);
        }
        let documents = self.fetch_documents(client, keys, build_field_list(&self.foreign_fields)).await?;
        Ok(documents.into_iter().map(Option::unwrap_or_default).collect())
    }

    /// Returns the stored document for each of the entry `keys`, restricted to `projection`.
    pub async fn fetch_documents(
        &self,
        client: &mut ReconnectingClient,
        keys: &[&[u8]],
        projection: Document,
    ) -> Result<Vec<Option<Document>>> {
        let build_query = |key: &&[u8]| doc! { "filter": build_id_filter(key), "projection": projection.clone() };
        let replies = self.run_queries(client, keys.iter().map(build_query).collect()).await?;
        let decode_first = |reply: &RawDocumentBuf| Document::try_from(iter_found_documents(reply).next()?).ok();
        Ok(replies.iter().map(decode_first).collect())
    }

    /// Returns the entry keys of the documents that each of `queries` finds. A query lists options of `find`.
    pub async fn find_keys(
        &self,
        client: &mut ReconnectingClient,
        mut queries: Vec<Document>,
    ) -> Result<Vec<Vec<Vec<u8>>>> {
        for query in &mut queries {
            query.insert("projection", doc! { "_id": 1 });
        }
        let encode_key = |document: &RawDocument| {
            let mut key = Vec::new();
            write_document_key(document.get("_id").ok()??, &mut key);
            Some(key)
        };
        let replies = self.run_queries(client, queries).await?;
        Ok(replies.iter().map(|reply| iter_found_documents(reply).filter_map(encode_key).collect()).collect())
    }

    /// Applies each statement to the document with its entry key, and returns whether the server accepted it.
    pub async fn run_statements(
        &self,
        client: &mut ReconnectingClient,
        statements: Vec<(&[u8], Statement)>,
    ) -> Result<Vec<bool>> {
        let mut commands = Vec::new();
        // If the server loses one of these writes, it also loses the later checkpoint, and the batch is replayed.
        for (key, statement) in statements {
            commands.push(match statement {
                Statement::Update(mut update) => {
                    update.insert("q", build_id_filter(key));
                    doc! { "update": &self.name, "updates": [update], "writeConcern": { "w": 1 } }
                }
                Statement::Delete => {
                    let delete = doc! { "q": build_id_filter(key), "limit": 1 };
                    doc! { "delete": &self.name, "deletes": [delete], "writeConcern": { "w": 1 } }
                }
            });
        }
        let mut results = Vec::new();
        for reply in self.send_commands(client, commands).await? {
            let server_error = match reply {
                Ok(reply) => client.parse_write_errors(&reply)?.pop().map(|(_, server_error)| server_error),
                Err(server_error) => Some(server_error),
            };
            match server_error {
                Some(server_error) if server_error.disposition().is_some() => {
                    return Err(client.classify_server_error(&server_error));
                }
                server_error => results.push(server_error.is_none()),
            }
        }
        Ok(results)
    }

    async fn run_queries(
        &self,
        client: &mut ReconnectingClient,
        queries: Vec<Document>,
    ) -> Result<Vec<RawDocumentBuf>> {
        let build_command = |query: Document| {
            let mut command = doc! { "find": &self.name, "singleBatch": true };
            command.extend(query);
            command
        };
        let replies = self.send_commands(client, queries.into_iter().map(build_command).collect()).await?;
        replies.into_iter().map(|reply| reply.map_err(|error| client.classify_server_error(&error))).collect()
    }

    async fn send_commands(
        &self,
        client: &mut ReconnectingClient,
        commands: Vec<Document>,
    ) -> Result<Vec<CommandResult>> {
        let mut encoded_commands = Vec::new();
        for command in commands {
            let encoded = RawDocumentBuf::try_from(&command).map_err(|error| Error::fatal(error.to_string()))?;
            encoded_commands.push((self.database.clone(), encoded));
        }
        client.send_commands(encoded_commands, COMMAND_CONCURRENCY).await
    }
}

/// Lists `fields` in the form that a projection and `$unset` take.
pub fn build_field_list<'a>(fields: impl IntoIterator<Item = &'a String>) -> Document {
    fields.into_iter().map(|field| (field.clone(), 1.into())).collect()
}

fn build_id_filter(key: &[u8]) -> Document {
    let mut key = Document::try_from(as_raw_document(key)).expect("keys are rendered as documents");
    doc! { "_id": { "$eq": key.remove("_id") } }
}

fn iter_found_documents(reply: &RawDocument) -> impl Iterator<Item = &RawDocument> {
    let first_batch = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch"));
    first_batch.into_iter().flatten().flatten().filter_map(|element| element.as_document())
}
