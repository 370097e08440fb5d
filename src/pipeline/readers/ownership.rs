//! Scans a target for foreign entries: those in an output's scope that this deployment did not write.

use std::sync::Arc;

use crate::{
    error::Result,
    lane::OwnershipCheck,
    model::{Destination, Scope},
    pipeline::{
        PipelineSpec, consumer_slot,
        retry::{Retry, retry_until_ok},
    },
    sink::Scanner,
};

/// Returns, for each output of `check`, the key of one foreign entry, if it has any. Retries until it succeeds.
pub async fn find_foreign_entries(pipeline: &PipelineSpec, check: &OwnershipCheck) -> Result<Vec<Option<Vec<u8>>>> {
    let mut scanner = pipeline.target.require_scanner()?;
    let mut retry = Retry::new("scanning the target", &pipeline.metrics);
    let destinations: Vec<_> = check.outputs.iter().map(|(_, destination)| destination.clone()).collect();
    // A destination in an owned scope has only the fields that a `merge` output gains, and is scanned separately.
    let is_field_check = |destination: &Destination| check.owned_scopes.contains(&destination.scope);
    let mut foreign_entries =
        retry_until_ok!(retry, find_first_entries(&mut *scanner, &destinations, &check.owned_scopes).await);
    for (foreign_entry, destination) in foreign_entries.iter_mut().zip(&destinations) {
        if is_field_check(destination) {
            let destinations = std::slice::from_ref(destination);
            *foreign_entry =
                retry_until_ok!(retry, find_first_entries(&mut *scanner, destinations, &[]).await).remove(0);
        }
    }
    // Load these after the scan: a consumer slot commits its output records before it writes any entry.
    let slot_records = retry_until_ok!(retry, consumer_slot::load_slot_output_records(pipeline).await);
    for (foreign_entry, destination) in foreign_entries.iter_mut().zip(&destinations) {
        let is_covered_by = |other: &Destination| {
            other.scope == destination.scope
                && !(is_field_check(destination) && destination.diff_owned_fields(other).is_some())
        };
        if slot_records.iter().any(|record| is_covered_by(&record.destination)) {
            *foreign_entry = None;
        }
    }
    Ok(foreign_entries)
}

/// Returns, for each of `destinations`, the key of one entry outside the `excluded` scopes, if it has any.
pub async fn find_first_entries(
    scanner: &mut dyn Scanner,
    destinations: &[Arc<Destination>],
    excluded: &[Scope],
) -> Result<Vec<Option<Vec<u8>>>> {
    let mut first_keys = vec![None; destinations.len()];
    'scan: loop {
        let unmatched_indexes: Vec<_> = (0..first_keys.len()).filter(|index| first_keys[*index].is_none()).collect();
        scanner.start_scan(
            &unmatched_indexes.iter().map(|index| destinations[*index].clone()).collect::<Vec<_>>(),
            excluded,
        )?;
        while let Some(entries) = scanner.next_page().await? {
            // Restart without the matched destinations, whose remaining entries are irrelevant and may be numerous.
            if !entries.is_empty() {
                for (index, key) in entries {
                    first_keys[unmatched_indexes[index]] = Some(key);
                }
                continue 'scan;
            }
        }
        return Ok(first_keys);
    }
}
