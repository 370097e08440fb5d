//! Writes documents that violate a unique index only because other documents of the batch still have their old values.
//!
//! Each conflicting write is blocked by the *holder* of the value that it needs. If the holder has a pending write too,
//! that write is applied first. In a cycle, one document *releases* its old values. A write whose chain of holders ends
//! at any other document is rejected, and no document of that chain is modified.

mod collection;
mod index;
mod release;
mod write_order;

use std::collections::{BTreeSet, HashMap};

use bson::Document;

use self::{
    collection::Collection,
    release::Releases,
    write_order::{Holder, WriteOrder},
};
use super::{
    client::ReconnectingClient,
    writes::{FailedWrite, as_raw_document, is_conflict, upsert_in_order},
};
use crate::{error::Result, model::Batch};

/// Applies as many of the `conflicts` of `output` as possible, and returns the writes that still fail. The documents
/// with `obsolete_keys` could not be deleted, and release their values if a write needs one of them.
pub async fn resolve_conflicts<'a>(
    client: &mut ReconnectingClient,
    batch: &'a Batch,
    output: usize,
    mut conflicts: Vec<FailedWrite<'a>>,
    obsolete_keys: &BTreeSet<&'a [u8]>,
) -> Result<Vec<FailedWrite<'a>>> {
    let collection = Collection::describe(client, batch.destination(output)).await?;
    let mut releases = Releases::default();
    let mut failures = Vec::new();
    // A document can be blocked in several indexes, and an error names only one, so this can take several rounds.
    while !conflicts.is_empty() {
        let (holders, mut releasing_keys) = find_holders(client, &collection, batch, &conflicts, obsolete_keys).await?;
        let order = WriteOrder::compute(&holders);
        releasing_keys.extend(order.cycle_starts.iter().map(|index| batch.key(conflicts[*index].0)));
        let has_released = releases.release_values(client, &collection, &Vec::from_iter(releasing_keys)).await?;
        let writes = order.writable.iter().map(|index| conflicts[*index].0);
        let new_failures = upsert_in_order(client, batch, writes.collect::<Vec<_>>()).await?;
        let has_progressed = has_released || new_failures.len() < order.writable.len();

        failures.extend(order.blocked.iter().map(|index| conflicts[*index].clone()));
        conflicts.clear();
        for failure in new_failures {
            if has_progressed && is_conflict(&failure) {
                conflicts.push(failure);
            } else {
                failures.push(failure);
            }
        }
    }
    for (write, _) in &failures {
        releases.restore_values(client, &collection, batch.key(write)).await?;
    }
    Ok(failures)
}

/// Returns the holder of the value that each of `conflicts` needs, and the `obsolete_keys` that hold such a value.
async fn find_holders<'a>(
    client: &mut ReconnectingClient,
    collection: &Collection,
    batch: &Batch,
    conflicts: &[FailedWrite<'_>],
    obsolete_keys: &BTreeSet<&'a [u8]>,
) -> Result<(Vec<Holder>, BTreeSet<&'a [u8]>)> {
    /// Limits the number of decoded documents and queries in memory.
    const CHUNK_SIZE: usize = 500;

    let keys: Vec<_> = conflicts.iter().map(|(write, _)| batch.key(write)).collect();
    let indexes_by_key: HashMap<&[u8], usize> = keys.iter().copied().zip(0..).collect();
    let mut holders = vec![Holder::Unknown; conflicts.len()];
    let mut obsolete_holders = BTreeSet::new();
    for chunk_start in (0..conflicts.len()).step_by(CHUNK_SIZE) {
        let chunk = chunk_start..conflicts.len().min(chunk_start + CHUNK_SIZE);
        let foreign_fields = collection.fetch_foreign_fields(client, &keys[chunk.clone()]).await?;
        let mut queried_indexes = Vec::new();
        let mut queries = Vec::new();
        for (conflict_index, mut document) in chunk.zip(foreign_fields) {
            let (write, server_error) = &conflicts[conflict_index];
            let Some(index) = collection.indexes.iter().find(|index| index.is_named_in(server_error)) else { continue };
            let Ok(fields) = Document::try_from(as_raw_document(batch.value(write).unwrap_or_default())) else {
                continue;
            };
            document.extend(fields);
            queried_indexes.push(conflict_index);
            queries.push(index.build_holder_query(&document));
        }
        for (conflict_index, found_keys) in
            queried_indexes.into_iter().zip(collection.find_keys(client, queries).await?)
        {
            let Some(holder_key) = found_keys.iter().find(|key| key.as_slice() != keys[conflict_index]) else {
                continue;
            };
            if let Some(obsolete_key) = obsolete_keys.get(holder_key.as_slice()) {
                obsolete_holders.insert(*obsolete_key);
                continue;
            }
            let holder_index = indexes_by_key.get(holder_key.as_slice());
            holders[conflict_index] = holder_index.map_or(Holder::Settled, |index| Holder::Pending(*index));
        }
    }
    Ok((holders, obsolete_holders))
}
