//! Writes a batch to MongoDB with commands that are safe to retry.
//!
//! An insert costs a third of an upsert, so a document that is expected to be new is inserted, and upserted only after
//! a duplicate key error. Deletes run first, because they may free a value in a unique index.

use std::collections::BTreeMap;

use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, oid::ObjectId, rawdoc};

use super::{MongoTarget, client::ReconnectingClient, error::ServerError, error_code::ErrorCode, unique_conflicts};
use crate::{
    error::Result,
    model::{Batch, Destination, RejectedWrite, RetryPolicy, Write},
};

const MAX_DOCUMENT_BYTES: usize = 16 << 20;
/// Total size of the commands in flight on all connections. Large commands amortize the journal wait, but the driver
/// copies each one several times. A command with a single write may exceed this, up to `MAX_DOCUMENT_BYTES`.
const MAX_IN_FLIGHT_BYTES: usize = 5 << 19;
/// Number of concurrent commands. Some wait for the journal while the others keep the server busy.
const WRITE_CONCURRENCY: usize = 4;
/// Concurrency for mostly inserts. They all modify a collection's last pages, so more connections only add contention.
const INSERT_CONCURRENCY: usize = 2;
/// A batch that fits in one round is not split across connections into commands with fewer writes than this.
const MIN_WRITES_PER_COMMAND: usize = 250;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Operation {
    Insert,
    Upsert,
    /// Removes the output's fields from a shared document.
    Unset,
    Delete,
}

/// How the commands of one call to `send_writes` are scheduled.
#[derive(Clone, Copy, PartialEq)]
enum Schedule {
    Concurrent,
    /// The writes of one output and operation are applied in the order given.
    Sequential,
}

pub type FailedWrite<'a> = (&'a Write, ServerError);

/// Returns whether `failure` is a violation of a unique index.
pub fn is_conflict((_, server_error): &FailedWrite<'_>) -> bool {
    server_error.has_code(ErrorCode::DuplicateKey)
}

/// Applies `batch` and returns the writes that MongoDB rejected.
pub async fn write_batch(client: &mut ReconnectingClient, batch: &Batch) -> Result<Vec<RejectedWrite>> {
    let mut rejected_writes = Vec::new();
    let mut deletes = Vec::new();
    let mut puts = Vec::new();
    for write in &batch.writes {
        match batch.value(write).map(<[u8]>::len) {
            None => deletes.push(write),
            Some(size) if size > MAX_DOCUMENT_BYTES => {
                let reason = format!("the document has {size} bytes; the MongoDB limit is {MAX_DOCUMENT_BYTES} bytes");
                rejected_writes.push(write.to_rejected_write(reason));
            }
            Some(_) => puts.push((if write.is_new { Operation::Insert } else { Operation::Upsert }, write)),
        }
    }
    let mut failures = delete_entries(client, batch, &deletes).await?;

    let mut put_failures = send_writes(client, batch, puts, Schedule::Concurrent).await?;
    let existing_documents = put_failures.extract_if(.., |failure| failure.0.is_new && is_conflict(failure));
    let upserts = existing_documents.map(|(write, _)| (Operation::Upsert, write)).collect();
    put_failures.extend(send_writes(client, batch, upserts, Schedule::Concurrent).await?);

    let mut conflicts_by_output = BTreeMap::<usize, Vec<FailedWrite<'_>>>::new();
    for failure in put_failures {
        if is_conflict(&failure) {
            conflicts_by_output.entry(failure.0.output).or_default().push(failure);
        } else {
            failures.push(failure);
        }
    }
    for (output, conflicts) in conflicts_by_output {
        let failed_deletes = failures.iter().filter(|(write, _)| write.output == output && write.value.is_none());
        let obsolete_keys = failed_deletes.map(|(write, _)| batch.key(write)).collect();
        failures.extend(unique_conflicts::resolve_conflicts(client, batch, output, conflicts, &obsolete_keys).await?);
    }
    for failure in &failures {
        let (write, server_error) = failure;
        let retry_policy = if is_conflict(failure) { RetryPolicy::AfterWrites } else { RetryPolicy::Never };
        rejected_writes.push(RejectedWrite { retry_policy, ..write.to_rejected_write(server_error.to_string()) });
    }
    Ok(rejected_writes)
}

/// Upserts the documents of `writes`, which belong to one output, in the order given.
pub async fn upsert_in_order<'a>(
    client: &mut ReconnectingClient,
    batch: &'a Batch,
    writes: impl IntoIterator<Item = &'a Write>,
) -> Result<Vec<FailedWrite<'a>>> {
    let upserts = writes.into_iter().map(|write| (Operation::Upsert, write)).collect();
    send_writes(client, batch, upserts, Schedule::Sequential).await
}

/// Fails if the collection of `destination` refuses an update or a delete that matches no document.
pub async fn probe_collection(client: &mut ReconnectingClient, destination: &Destination) -> Result<()> {
    let target = client.target.clone();
    let (database, collection) = target.resolve_namespace(&destination.scope);
    let unused_id = ObjectId::new();
    let update =
        rawdoc! { "update": collection, "updates": [{ "q": { "_id": unused_id }, "u": { "$unset": { "a": 1 } } }] };
    client.run_checked_command(database, update).await?;
    let delete = rawdoc! { "delete": collection, "deletes": [{ "q": { "_id": unused_id }, "limit": 1 }] };
    client.run_checked_command(database, delete).await.map(drop)
}

async fn delete_entries<'a>(
    client: &mut ReconnectingClient,
    batch: &'a Batch,
    writes: &[&'a Write],
) -> Result<Vec<FailedWrite<'a>>> {
    let shared_document_writes = writes.iter().filter(|write| {
        batch.destination(write.output).format.merged_fields().is_some_and(|fields| !fields.is_empty())
    });
    let unsets = shared_document_writes.map(|write| (Operation::Unset, *write)).collect();
    let failed_unsets = send_writes(client, batch, unsets, Schedule::Concurrent).await?;
    let deletes = writes.iter().map(|write| (Operation::Delete, *write)).collect();
    let mut failures = send_writes(client, batch, deletes, Schedule::Concurrent).await?;
    // A validator or a unique index can refuse an unset. That is a failure only if it repeats after the deletes.
    let unsets = failed_unsets.into_iter().map(|(write, _)| (Operation::Unset, write)).collect();
    failures.extend(send_writes(client, batch, unsets, Schedule::Concurrent).await?);
    Ok(failures)
}

/// Sends `writes` and returns those that failed with a document-level error. Any other error fails the whole call.
async fn send_writes<'a>(
    client: &mut ReconnectingClient,
    batch: &'a Batch,
    writes: Vec<(Operation, &'a Write)>,
    schedule: Schedule,
) -> Result<Vec<FailedWrite<'a>>> {
    if writes.is_empty() {
        return Ok(Vec::new());
    }
    let is_sharded = client.is_sharded().await?;
    let target = client.target.clone();
    let insert_count = writes.iter().filter(|(operation, _)| *operation == Operation::Insert).count();
    let concurrency = match schedule {
        Schedule::Sequential => 1,
        Schedule::Concurrent if 2 * insert_count > writes.len() => INSERT_CONCURRENCY,
        Schedule::Concurrent => WRITE_CONCURRENCY,
    };
    let write_size = |write: &Write| write.key.len() + write.value.as_ref().map_or(0, |value| value.len());
    let total_bytes: usize = writes.iter().map(|(_, write)| write_size(write)).sum();
    // A large batch leaves less memory for the driver's copies, so it uses smaller rounds.
    let round_bytes = if total_bytes > MAX_IN_FLIGHT_BYTES { MAX_IN_FLIGHT_BYTES / 2 } else { MAX_IN_FLIGHT_BYTES };
    // The writes are divided evenly into rounds, so that no connection is idle at the end.
    let round_count = total_bytes.div_ceil(round_bytes);
    let max_command_writes =
        writes.len().div_ceil(concurrency * round_count).max(if round_count == 1 { MIN_WRITES_PER_COMMAND } else { 1 });
    let max_command_bytes = round_bytes / concurrency * 9 / 8;
    let mut groups = BTreeMap::<_, Vec<(usize, Vec<&Write>)>>::new();
    for (operation, write) in writes {
        let size = write_size(write);
        let chunks = groups.entry((write.output, operation)).or_default();
        match chunks
            .last_mut()
            .filter(|(chunk_bytes, chunk)| chunk.len() < max_command_writes && chunk_bytes + size < max_command_bytes)
        {
            Some((chunk_bytes, chunk)) => {
                *chunk_bytes += size;
                chunk.push(write);
            }
            None => chunks.push((size, vec![write])),
        }
    }
    let chunks = groups
        .into_iter()
        .flat_map(|((_, operation), chunks)| chunks.into_iter().map(move |(_, chunk)| (operation, chunk)));
    let mut chunks: Vec<_> = chunks.collect();

    let mut failures = Vec::new();
    while !chunks.is_empty() {
        let current_chunks = std::mem::take(&mut chunks);
        let commands = (0..current_chunks.len()).map(|index| {
            build_write_command(&target, is_sharded, batch, current_chunks[index].0, &current_chunks[index].1)
        });
        let replies = client.send_commands(commands, concurrency).await?;
        for ((operation, mut chunk), reply) in current_chunks.into_iter().zip(replies) {
            let errors = match reply {
                Ok(reply) => client.parse_write_errors(&reply)?,
                Err(server_error) if server_error.disposition().is_some() => vec![(0, server_error)],
                // One document can fail a whole command, for example by its nesting depth. Bisection isolates it,
                // unless the same command fails without any document.
                Err(server_error) => {
                    probe_collection(client, batch.destination(chunk[0].output)).await?;
                    if chunk.len() > 1 {
                        let second_half = chunk.split_off(chunk.len() / 2);
                        chunks.extend([(operation, chunk), (operation, second_half)]);
                        continue;
                    }
                    vec![(0, server_error)]
                }
            };
            for (index, server_error) in errors {
                if server_error.disposition().is_some() {
                    return Err(client.classify_server_error(&server_error));
                }
                failures.push((chunk[index], server_error));
            }
        }
    }
    Ok(failures)
}

pub fn as_raw_document(bytes: &[u8]) -> &RawDocument {
    RawDocument::from_bytes(bytes).expect("keys and values are rendered as documents")
}

/// Builds an expression that is true if a document has no fields other than `_id` and `merged_fields`.
fn build_unshared_condition(merged_fields: &[String]) -> RawDocumentBuf {
    let own_names: RawArrayBuf = merged_fields.iter().map(String::as_str).chain(["_id"]).collect();
    let stored_names = rawdoc! { "$map": { "input": { "$objectToArray": "$$ROOT" }, "in": "$$this.k" } };
    rawdoc! { "$setIsSubset": [stored_names, { "$literal": own_names }] }
}

fn build_write_command(
    target: &MongoTarget,
    is_sharded: bool,
    batch: &Batch,
    operation: Operation,
    writes: &[&Write],
) -> (String, RawDocumentBuf) {
    let (database, collection) = target.resolve_namespace(&batch.destination(writes[0].output).scope);
    let merged_fields = batch.destination(writes[0].output).format.merged_fields();
    let get_id = |write: &Write| as_raw_document(batch.key(write)).get("_id").ok().flatten().map(bson::RawBson::from);
    // `$eq` prevents a document or regular expression `_id` from being interpreted as a query operator.
    let id_filter = |write: &Write| match get_id(write) {
        Some(id @ (bson::RawBson::Document(_) | bson::RawBson::RegularExpression(_))) => rawdoc! {"_id": {"$eq": id}},
        _ => as_raw_document(batch.key(write)).to_owned(),
    };
    let get_document = |write: &Write| as_raw_document(batch.value(write).unwrap_or_default());

    let mut statements = RawArrayBuf::new();
    match (operation, merged_fields) {
        (Operation::Insert, _) => {
            for write in writes {
                statements.push(get_document(write));
            }
        }
        (Operation::Upsert, None) => {
            for write in writes {
                statements.push(rawdoc! { "q": id_filter(write), "u": get_document(write).to_owned(), "upsert": true });
            }
        }
        (Operation::Upsert, Some(_)) => {
            for write in writes {
                let mut fields = RawDocumentBuf::new();
                // The first field is `_id`.
                for (name, field) in get_document(write).iter().flatten().skip(1) {
                    fields.append(name, field);
                }
                let update = if fields.is_empty() {
                    rawdoc! { "$setOnInsert": get_document(write).to_owned() }
                } else {
                    rawdoc! { "$set": fields }
                };
                statements.push(rawdoc! { "q": id_filter(write), "u": update, "upsert": true });
            }
        }
        (Operation::Unset, fields) => {
            let names: bson::Document = fields.into_iter().flatten().map(|name| (name.clone(), 1.into())).collect();
            let names = RawDocumentBuf::try_from(&names).expect("field names are validated with the mapping");
            for write in writes {
                statements.push(rawdoc! { "q": id_filter(write), "u": {"$unset": names.clone()} });
            }
        }
        (Operation::Delete, _) => {
            let mut push_delete = |mut id_filter: RawDocumentBuf, limit: i32| {
                if let Some(fields) = merged_fields {
                    id_filter.append(bson::raw::cstr!("$expr"), build_unshared_condition(fields));
                }
                statements.push(rawdoc! { "q": id_filter, "limit": limit });
            };
            if is_sharded {
                // A multi-document delete is broadcast regardless of chunk migrations, and can miss moving documents.
                for write in writes {
                    push_delete(id_filter(write), 1);
                }
            } else {
                let ids: RawArrayBuf = writes.iter().filter_map(|write| get_id(write)).collect();
                push_delete(rawdoc! { "_id": { "$in": ids } }, 0);
            }
        }
    }
    // Without `j: true`, a crashed server loses acknowledged writes, and the driver reconnects without any error.
    let write_concern = rawdoc! { "w": "majority", "j": true };
    let command = match operation {
        Operation::Insert => {
            rawdoc! { "insert": collection, "ordered": false, "writeConcern": write_concern, "documents": statements }
        }
        Operation::Delete => {
            rawdoc! { "delete": collection, "ordered": false, "writeConcern": write_concern, "deletes": statements }
        }
        Operation::Upsert | Operation::Unset => {
            rawdoc! { "update": collection, "ordered": false, "writeConcern": write_concern, "updates": statements }
        }
    };
    (database.to_owned(), command)
}
