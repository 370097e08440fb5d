//! Scans a target for orphan entries, which no source row produces any longer.

use std::sync::Arc;

use parking_lot::Mutex;

use super::pager::{Pager, is_query_failure};
use crate::{
    error::{Error, Result},
    lane::{Lane, SweepRequest, SweptStore},
    model::{Destination, IndexKeyPrefix, PageQuery, RowFilter, Scope, Watermark, hash_entry_key},
    sink::Scanner,
    state::{IndexScan, LocalIndex},
    util::{PARTITION_COUNT, Spill},
};

/// Adds a record with `tag` to `spill` for each entry of `destinations`. The record's data is the output index followed
/// by the key. Returns, for each destination, whether it has any entry.
pub async fn spill_target_entries(
    mut scanner: Box<dyn Scanner>,
    destinations: &[Arc<Destination>],
    excluded: &[Scope],
    spill: &Mutex<Spill>,
    tag: u8,
    get_output_index: impl Fn(usize) -> usize,
) -> Result<Vec<bool>> {
    let mut has_entries = vec![false; destinations.len()];
    scanner.start_scan(destinations, excluded)?;
    while let Some(entries) = scanner.next_page().await? {
        let mut spill = spill.lock();
        for (index, key) in entries {
            has_entries[index] = true;
            spill_entry(&mut spill, tag, get_output_index(index), &key)?;
        }
    }
    Ok(has_entries)
}

/// Like `spill_target_entries`, for the index at `output`, whose keys start with `prefix`.
async fn spill_index_entries(
    local_index: &LocalIndex,
    prefix: IndexKeyPrefix,
    output: usize,
    spill: &Mutex<Spill>,
) -> Result<bool> {
    let mut has_entries = false;
    let mut scan = IndexScan::new(vec![prefix.to_vec()]);
    while !scan.is_finished() {
        let keys;
        (keys, scan) = local_index.read_page(scan).await?;
        has_entries |= !keys.is_empty();
        let mut spill = spill.lock();
        for key in keys {
            spill_entry(&mut spill, TAG_STORED, output, &key)?;
        }
    }
    Ok(has_entries)
}

fn spill_entry(spill: &mut Spill, tag: u8, output: usize, key: &[u8]) -> Result<()> {
    spill.add_record(hash_entry_key(output, key), tag, &[&(output as u32).to_le_bytes(), key])
}

const TAG_RETAINED: u8 = 0;
const TAG_STORED: u8 = 1;

pub enum SweepScan {
    /// Both scans are complete. The watermark is that of the last source page, or `None` if the source was not read.
    Complete(Option<Watermark>),
    /// The source has failed a query for the rows of `output`.
    QueryFailed { output: usize, error: Error },
}

/// Scans the stored entries and then the source (see `lane::sweep`). `pager` is an error if the source has no
/// snapshots, which affects only a sweep that reads rows.
pub async fn scan_entries_and_source(
    request: SweepRequest,
    scanner: Option<Box<dyn Scanner>>,
    local_index: Option<LocalIndex>,
    mut pager: Result<Pager>,
    spill: Arc<Mutex<Spill>>,
) -> Result<SweepScan> {
    // A target that cannot be read stores no entries that could be orphans.
    let Some(mut scanner) = scanner else { return Ok(SweepScan::Complete(None)) };
    let destinations: Vec<_> = request.outputs.iter().map(|swept_output| swept_output.destination.clone()).collect();
    let get_output_index = |index: usize| request.outputs[index].output;
    // Until a commit is visible, the application can cache the old row under a key that the scan has already passed.
    if destinations.iter().any(|destination| destination.format.invalidates())
        && let Ok(pager) = &mut pager
    {
        pager.wait_until_visible(&request.position).await?;
    }
    let has_entries = match request.store {
        SweptStore::Target => {
            spill_target_entries(scanner, &destinations, &request.excluded_scopes, &spill, TAG_STORED, get_output_index)
                .await?
        }
        SweptStore::LocalIndex(prefix) => {
            let local_index = local_index.expect("a lane sweeps an index only if it was given one");
            vec![spill_index_entries(&local_index, prefix, get_output_index(0), &spill).await?]
        }
        SweptStore::Links => {
            scanner.delete_links(&destinations[0].scope).await?;
            return Ok(SweepScan::Complete(None));
        }
    };

    let mut last_watermark = None;
    for (swept_output, _) in request.outputs.iter().zip(has_entries).filter(|(_, has_entries)| *has_entries) {
        for root in &swept_output.roots {
            let pager = pager.as_mut().map_err(|error| error.clone())?;
            pager.override_rate_limit(swept_output.max_rows_per_second);
            let mut read =
                Some(PageQuery { selection: root.key_selection.clone(), filter: RowFilter::All, after_key: None });
            while let Some(page) = pager.read_next_page(&mut read, &request.position).await.transpose() {
                let (chunk, watermark) = match page {
                    Err(error) if is_query_failure(&error) => {
                        return Ok(SweepScan::QueryFailed { output: swept_output.output, error });
                    }
                    page => page?,
                };
                let mut spill = spill.lock();
                for hash in root.hash_entries(swept_output.output, &*chunk.rows, true) {
                    spill.add_record(hash, TAG_RETAINED, &[])?;
                }
                last_watermark = Some(watermark);
            }
        }
    }
    Ok(SweepScan::Complete(last_watermark))
}

/// The driver's state for a sweep in progress.
pub struct Sweep {
    pub id: u64,
    pub spill: Arc<Mutex<Spill>>,
    pub phase: SweepPhase,
    pub next_partition: usize,
}

pub enum SweepPhase {
    Scanning,
    /// Both scans are complete. `source_watermark` is `None` if the source was not read.
    Scanned {
        source_watermark: Option<Watermark>,
    },
}

impl Sweep {
    /// Records the entries that `lane` has written since the last call. Once the scans are complete and `lane` has
    /// reached their watermark, passes it orphan entries while its batch has capacity. Returns whether the sweep is
    /// complete.
    pub fn advance(&mut self, lane: &mut Lane) -> Result<bool> {
        let mut spill = self.spill.lock();
        for hash in lane.take_sweep_written_keys() {
            spill.add_record(hash, TAG_RETAINED, &[])?;
        }
        let SweepPhase::Scanned { source_watermark } = &self.phase else { return Ok(false) };
        if source_watermark.as_ref().is_some_and(|watermark| !lane.position().has_reached(watermark)) {
            return Ok(false);
        }
        while self.next_partition < PARTITION_COUNT && lane.can_accept_orphan_entries() {
            spill.drain_partition(self.next_partition, |records| {
                if let (TAG_STORED, Some((output, key))) = (records[0].tag, records[0].data.split_first_chunk()) {
                    lane.handle_orphan_entry(u32::from_le_bytes(*output) as usize, key);
                }
            })?;
            self.next_partition += 1;
        }
        Ok(self.next_partition == PARTITION_COUNT)
    }
}
