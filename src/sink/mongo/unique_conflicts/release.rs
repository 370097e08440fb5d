//! Removes the outdated values of a document from the unique indexes, and restores them if its write still fails.
//!
//! Only fields that the output writes are modified. After a crash, the pending write is replayed and replaces them.

use std::collections::HashMap;

use bson::{Bson, DateTime, Document, doc, oid::ObjectId};

use super::{
    collection::{Collection, Statement, build_field_list},
    index::{collect_values, get_root_field},
};
use crate::{error::Result, sink::mongo::client::ReconnectingClient};

/// The ways to release values, in the order in which they are tried.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// Unsets the indexed fields. An index that is not sparse accepts only one such document.
    Unset,
    /// Deletes the document, or gives the indexed fields of a shared document random values.
    Displace,
    Exhausted,
}

struct Release {
    /// The document before its first release. Of a shared document, it has only the output's indexed fields.
    original: Document,
    next_method: Method,
}

/// The documents that have been asked to release their values, by entry key.
#[derive(Default)]
pub struct Releases<'a>(HashMap<&'a [u8], Release>);

impl<'a> Releases<'a> {
    /// Makes the documents with the entry `keys` release their values. A document that is passed again uses its next
    /// method. Returns whether any document was modified.
    pub async fn release_values(
        &mut self,
        client: &mut ReconnectingClient,
        collection: &Collection,
        keys: &[&'a [u8]],
    ) -> Result<bool> {
        let projection = if collection.is_shared { build_field_list(&collection.own_fields) } else { Document::new() };
        for (key, original) in keys.iter().zip(collection.fetch_documents(client, keys, projection).await?) {
            if let Some(original) = original {
                self.0.entry(key).or_insert(Release { original, next_method: Method::Unset });
            }
        }
        let mut has_released = false;
        let mut remaining_keys = keys.to_vec();
        while !remaining_keys.is_empty() {
            let mut statements = Vec::new();
            for key in remaining_keys.drain(..) {
                if let Some(statement) = self.0.get_mut(key).and_then(|release| release.take_statement(collection)) {
                    statements.push((key, statement));
                }
            }
            let sent_keys: Vec<_> = statements.iter().map(|(key, _)| *key).collect();
            for (key, is_accepted) in sent_keys.into_iter().zip(collection.run_statements(client, statements).await?) {
                has_released |= is_accepted;
                if !is_accepted {
                    remaining_keys.push(key);
                }
            }
        }
        Ok(has_released)
    }

    /// Undoes the release of the document with the entry `key`, if there was one. If another document has taken one of
    /// its values since, the document is restored without the output's indexed fields.
    pub async fn restore_values(
        &mut self,
        client: &mut ReconnectingClient,
        collection: &Collection,
        key: &[u8],
    ) -> Result<()> {
        let Some(Release { mut original, .. }) = self.0.remove(key) else { return Ok(()) };
        let updates = if collection.is_shared {
            original.remove("_id");
            let absent_fields = collection.own_fields.iter().filter(|field| !original.contains_key(field.as_str()));
            let absent_fields = build_field_list(absent_fields);
            [doc! { "u": { "$set": original, "$unset": absent_fields } }, build_unset(collection)]
        } else {
            let mut unindexed = original.clone();
            for field in &collection.own_fields {
                unindexed.remove(field);
            }
            [original, unindexed].map(|document| doc! { "u": document, "upsert": true })
        };
        for update in updates {
            if collection.run_statements(client, vec![(key, Statement::Update(update))]).await? == [true] {
                break;
            }
        }
        Ok(())
    }
}

impl Release {
    /// Returns the statement for `next_method`, and advances it.
    fn take_statement(&mut self, collection: &Collection) -> Option<Statement> {
        match self.next_method {
            Method::Unset => {
                self.next_method = Method::Displace;
                Some(Statement::Update(build_unset(collection)))
            }
            Method::Displace => {
                self.next_method = Method::Exhausted;
                if collection.is_shared {
                    Some(Statement::Update(doc! { "u": { "$set": self.build_placeholders(collection) } }))
                } else {
                    Some(Statement::Delete)
                }
            }
            Method::Exhausted => None,
        }
    }

    /// Returns a random value for each indexed path of the output's fields.
    fn build_placeholders(&self, collection: &Collection) -> Document {
        let mut placeholders = Document::new();
        for path in collection.indexes.iter().flat_map(|index| &index.paths) {
            let root_field = get_root_field(path);
            if !collection.own_fields.contains(root_field) {
                continue;
            }
            let mut values = Vec::new();
            collect_values(&self.original, path, &mut values);
            let placeholder = generate_placeholder(values.first());
            match (self.original.get(root_field), path.split_once('.')) {
                (Some(Bson::Array(_)), None) => placeholders.insert(root_field, vec![placeholder]),
                (Some(Bson::Array(_)), Some((_, nested_path))) => {
                    let nest = |value: Bson, name: &str| Bson::Document(doc! { name: value });
                    placeholders.insert(root_field, vec![nested_path.rsplit('.').fold(placeholder, nest)])
                }
                _ => placeholders.insert(path.as_str(), placeholder),
            };
        }
        placeholders
    }
}

fn build_unset(collection: &Collection) -> Document {
    doc! { "u": { "$unset": build_field_list(&collection.own_fields) } }
}

/// Returns a random value with the type of `original`, which a validator is likely to require.
fn generate_placeholder(original: Option<&Bson>) -> Bson {
    match original {
        Some(Bson::Int32(_)) => Bson::Int32(fastrand::i32(1 << 30..)),
        Some(Bson::Int64(_)) => Bson::Int64(fastrand::i64(1 << 62..)),
        Some(Bson::Double(_)) => Bson::Double(fastrand::f64()),
        Some(Bson::DateTime(_)) => Bson::DateTime(DateTime::from_millis(fastrand::i64(0..1 << 40))),
        _ => Bson::String(ObjectId::new().to_hex()),
    }
}
