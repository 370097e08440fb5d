//! Implements `Scanner` for MongoDB.

use std::sync::Arc;

use async_trait::async_trait;
use bson::{Bson, Document, RawDocument, RawDocumentBuf, doc};
use hashbrown::HashMap;
use mongodb::{
    Collection, Cursor,
    options::{Hint, WriteConcern},
};

use super::{MongoTarget, client::ReconnectingClient};
use crate::{
    error::Result,
    model::{Destination, Scope, write_document_key},
    sink::{FetchedValue, ResumablePage, ScanPage, Scanner, Target},
};

const SCAN_PAGE_SIZE: usize = 10_000;

pub struct MongoScanner {
    client: ReconnectingClient,
    /// A stack of the remaining queries. Each has a destination's index, the destination and a document filter.
    pending_queries: Vec<(usize, Arc<Destination>, Document)>,
    cursor: Option<Cursor<RawDocumentBuf>>,
}

impl MongoScanner {
    pub fn new(target: MongoTarget) -> Self {
        Self { client: target.create_client("replicate".into()), pending_queries: Vec::new(), cursor: None }
    }

    async fn get_collection(&mut self, destination: &Destination) -> Result<Collection<RawDocumentBuf>> {
        let client = self.client.get_or_connect().await?;
        let (database, name) = self.client.target.resolve_namespace(&destination.scope);
        Ok(client.database(database).collection(name))
    }
}

/// Builds a filter for the entries of `destination`. A shared document must have one of the output's fields.
fn build_entry_filter(destination: &Destination) -> Document {
    let build_exists_condition = |name: &String| doc! { name: { "$exists": true } };
    match destination.format.merged_fields() {
        None => doc! {},
        Some([]) => doc! { "_id": { "$exists": false } },
        Some(fields) => doc! { "$or": fields.iter().map(build_exists_condition).collect::<Vec<_>>() },
    }
}

fn encode_document_key<'a>(document: &RawDocument, key: &'a mut Vec<u8>) -> &'a Vec<u8> {
    key.clear();
    write_document_key(document.get("_id").ok().flatten().unwrap_or(bson::RawBsonRef::Null), key);
    key
}

fn decode_id(key: &[u8]) -> Option<Bson> {
    Bson::try_from(RawDocument::from_bytes(key).ok()?.get("_id").ok()??).ok()
}

/// Returns the keys of the first `limit` documents that match `filter`, in index order, starting at `first_key`.
async fn list_keys(
    collection: &Collection<RawDocumentBuf>,
    filter: Document,
    first_key: Option<Document>,
    limit: usize,
) -> mongodb::error::Result<Vec<Vec<u8>>> {
    let id_field = doc! { "_id": 1 };
    let mut query = collection.find(filter).projection(id_field.clone()).sort(id_field.clone());
    // Unlike `$gte`, an index bound also includes the ids of all later BSON types.
    if let Some(first_key) = first_key {
        query = query.min(first_key);
    }
    let mut documents = query.hint(Hint::Keys(id_field)).limit(limit as i64).await?;
    let mut keys = Vec::new();
    let mut key = Vec::new();
    while documents.advance().await? {
        keys.push(encode_document_key(documents.current(), &mut key).clone());
    }
    Ok(keys)
}

/// Builds an `_id` condition that matches a superset of `keys`. Dense integer ids use a range, which is faster.
fn build_id_condition(keys: &[Vec<u8>]) -> Document {
    let ids: Vec<_> = keys.iter().filter_map(|key| decode_id(key)).collect();
    let integer_ids: Vec<_> = ids.iter().map(Bson::as_i64).collect::<Option<_>>().unwrap_or_default();
    match integer_ids.iter().min().zip(integer_ids.iter().max()) {
        Some((min_id, max_id)) if max_id.abs_diff(*min_id) < 2 * keys.len() as u64 => {
            doc! { "$gte": min_id, "$lte": max_id }
        }
        _ => doc! { "$in": ids },
    }
}

#[async_trait]
impl Scanner for MongoScanner {
    fn start_scan(&mut self, destinations: &[Arc<Destination>], excluded: &[Scope]) -> Result<()> {
        let target = &self.client.target;
        let is_included = |scope: &Scope| {
            excluded.iter().all(|excluded_scope| target.resolve_scope(excluded_scope) != target.resolve_scope(scope))
        };
        let included = destinations.iter().enumerate().rev().filter(|(_, destination)| is_included(&destination.scope));
        self.pending_queries = included
            .map(|(index, destination)| (index, destination.clone(), build_entry_filter(destination)))
            .collect();
        self.cursor = None;
        Ok(())
    }

    async fn next_page(&mut self) -> Result<Option<ScanPage>> {
        let Some((index, destination, filter)) = self.pending_queries.last().cloned() else { return Ok(None) };
        let collection = self.get_collection(&destination).await?;
        let cursor = self.cursor.take();
        let read_page = async move {
            let mut cursor = match cursor {
                Some(cursor) => cursor,
                None => {
                    // The `_id` index covers the projection, and an index scan does not miss a document that moves.
                    let ids = collection.find(filter).projection(doc! { "_id": 1 });
                    ids.hint(Hint::Keys(doc! { "_id": 1 })).batch_size(SCAN_PAGE_SIZE as u32).await?
                }
            };
            let mut entries = Vec::new();
            let mut key = Vec::new();
            while entries.len() < SCAN_PAGE_SIZE && cursor.advance().await? {
                entries.push((index, encode_document_key(cursor.current(), &mut key).clone()));
            }
            Ok(((entries.len() == SCAN_PAGE_SIZE).then_some(cursor), entries))
        };
        let (cursor, entries) = self.client.run(read_page).await?;
        self.cursor = cursor;
        if self.cursor.is_none() {
            self.pending_queries.pop();
        }
        Ok(Some(entries))
    }

    async fn delete_links(&mut self, scope: &Scope) -> Result<()> {
        let Scope::Collection { name, .. } = scope else { return Ok(()) };
        let database = self.client.get_or_connect().await?.database(&self.client.target.database);
        let collection = database.collection::<Document>(name);
        // The driver treats a collection that does not exist as dropped.
        self.client.run(async move { collection.drop().write_concern(WriteConcern::majority()).await }).await
    }

    /// The cursor is the hex-encoded key of the page's first document.
    async fn read_page_at(
        &mut self,
        destination: &Arc<Destination>,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<ResumablePage> {
        self.pending_queries.clear();
        self.cursor = None;
        let first_key = cursor.and_then(|cursor| Document::from_reader(hex::decode(cursor).ok()?.as_slice()).ok());
        let mut entry_filter = build_entry_filter(destination);
        let collection = self.get_collection(destination).await?;
        let read_page = async move {
            // The filter is applied separately, so that the application's documents count toward `limit`.
            let mut keys = list_keys(&collection, doc! {}, first_key, limit + 1).await?;
            let next_cursor = if keys.len() > limit { keys.pop().map(hex::encode) } else { None };
            if !entry_filter.is_empty() && !keys.is_empty() {
                entry_filter
                    .insert("_id", doc! { "$in": keys.iter().filter_map(|key| decode_id(key)).collect::<Vec<_>>() });
                keys = list_keys(&collection, entry_filter, None, limit).await?;
            }
            Ok(ResumablePage { keys, next_cursor })
        };
        self.client.run(read_page).await
    }

    async fn fetch_values(&mut self, destination: &Arc<Destination>, keys: Vec<Vec<u8>>) -> Result<Vec<FetchedValue>> {
        let filter = doc! { "_id": build_id_condition(&keys) };
        let key_count = keys.len() as u32;
        let projection = destination.format.merged_fields().map(|fields| {
            fields
                .iter()
                .map(String::as_str)
                .chain(["_id"])
                .map(|name| (name.to_owned(), 1.into()))
                .collect::<Document>()
        });
        let collection = self.get_collection(destination).await?;
        let read_values = async move {
            let query =
                collection.find(filter).projection(projection.unwrap_or_default()).batch_size(2 * key_count + 1);
            let mut cursor = query.await?;
            let mut values = vec![FetchedValue::Missing; keys.len()];
            let mut first_index_by_key = HashMap::with_capacity(keys.len());
            let mut key = Vec::new();
            let first_indexes: Vec<_> =
                keys.iter().zip(0..).map(|(key, index)| *first_index_by_key.entry(key).or_insert(index)).collect();
            while cursor.advance().await? {
                if let Some(&index) = first_index_by_key.get(encode_document_key(cursor.current(), &mut key)) {
                    values[index] = FetchedValue::Present(cursor.current().as_bytes().to_vec());
                }
            }
            // `keys` can contain duplicates, because several rows can render the same key.
            for (index, first_index) in
                first_indexes.into_iter().enumerate().filter(|(index, first_index)| index != first_index)
            {
                values[index] = values[first_index].clone();
            }
            Ok(values)
        };
        self.client.run(read_values).await
    }
}
