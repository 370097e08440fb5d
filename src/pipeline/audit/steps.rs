//! The steps of a pass, which read the source and the target and find the entries that appear to differ.

use std::{collections::HashMap, num::NonZeroU64, sync::Arc};

use super::{AuditError, LaneHandle, repair::Repairer, throttle::Throttle};
use crate::{
    error::Error,
    lane::AuditWindow,
    mapping::{KeyDecoder, Plan},
    model::{AuditCursor, Cursor, PageQuery, RowFilter, Watermark, hash_entry_key},
    pipeline::{PipelineSpec, comparison::Comparator, readers::Pager},
    sink::{ResumablePage, Scanner},
    util::{PARTITION_COUNT, Spill},
};

/// A page has the rows of 100 ms at the configured rate, or at this rate if that is lower. Small pages keep the target
/// responsive to the lane's writes.
const MAX_PAGE_RATE: NonZeroU64 = NonZeroU64::new(5_000).unwrap();
const PAGES_PER_SECOND: u64 = 10;
/// A scan skips this many keys of other outputs and programs for the cost of one row, because it transfers none of them.
const SKIPPED_KEYS_PER_ROW: usize = 10;

// Tags of spill records. The records of an entry are sorted by tag.
const TAG_RETAINED: u8 = 0;
const TAG_IN_TARGET: u8 = 1;

pub struct Session {
    pipeline: Arc<PipelineSpec>,
    lane: LaneHandle,
    pager: Pager,
    scanner: Box<dyn Scanner>,
    page_size: usize,
    pub throttle: Throttle,
    repairer: Repairer,
    /// The plan of the last step, and the decoder of its keys if they have one.
    key_decoder: Option<(Arc<Plan>, Option<Arc<KeyDecoder>>)>,
}

impl Session {
    pub fn new(pipeline: Arc<PipelineSpec>, lane: LaneHandle, max_rows_per_second: NonZeroU64) -> Result<Self, Error> {
        let page_rate = max_rows_per_second.min(MAX_PAGE_RATE);
        let reader = pipeline.source.capabilities().snapshots.require()?.create_reader();
        Ok(Self {
            pager: Pager::new(reader, Some(page_rate)),
            scanner: pipeline.target.require_scanner()?,
            page_size: page_rate.get().div_ceil(PAGES_PER_SECOND) as usize,
            throttle: Throttle::new(max_rows_per_second),
            repairer: Repairer::new(pipeline.clone(), lane.clone()),
            key_decoder: None,
            pipeline,
            lane,
        })
    }

    /// Compares the page of rows at `cursor` with their entries. Returns the next cursor and the number of rows.
    pub async fn audit_rows(
        &mut self,
        window: &AuditWindow,
        cursor: Cursor,
    ) -> Result<(AuditCursor, usize), AuditError> {
        let roots = &window.plan.roots;
        let root_index = roots.partition_point(|root| Some(&root.selection.table.name) < cursor.table.as_ref());
        let Some(root) = roots.get(root_index) else { return Ok((AuditCursor::Entries(None), 0)) };
        let table = Some(root.selection.table.name.clone());
        let after_key = if cursor.table == table { cursor.after } else { None };
        let query = PageQuery { selection: root.selection.clone(), filter: RowFilter::All, after_key };
        let (chunk, watermark) = self.pager.read_page(&query, &window.position, true).await?;
        let row_count = chunk.rows.image_count();
        self.throttle.record_rows(row_count);
        self.wait_for_stream(&watermark).await?;

        let comparator = Comparator::new(&window.output, &window.plan, self.scanner.may_evict().await?);
        let mut entries = comparator.compare_rows(&mut *self.scanner, root, &*chunk.rows).await?;
        entries.retain(|entry| entry.mismatch.is_some());
        self.repairer.rewrite_entries(window, watermark, root, &chunk.rows, entries).await?;

        let next_cursor = match (chunk.next_key, roots.get(root_index + 1)) {
            (Some(key), _) => AuditCursor::Rows(Cursor { table, after: Some(key) }),
            (None, Some(next)) => {
                AuditCursor::Rows(Cursor { table: Some(next.selection.table.name.clone()), after: None })
            }
            (None, None) => AuditCursor::Entries(None),
        };
        Ok((next_cursor, row_count))
    }

    /// Looks up the rows of the page of entries at `cursor`. Returns the next cursor, or `None` at the end of the pass.
    pub async fn audit_entries(
        &mut self,
        window: &AuditWindow,
        cursor: Option<String>,
    ) -> Result<Option<AuditCursor>, AuditError> {
        let Some(key_decoder) = self.get_key_decoder(window) else {
            return Ok(Some(AuditCursor::AllEntries { attempt_count: 0 }));
        };
        let ResumablePage { mut keys, next_cursor } = self.scan_target(window, cursor.as_deref()).await?;
        // In a shared collection, a document whose `_id` no row could produce belongs to the application.
        if window.plan.destination.format.merged_fields().is_some() {
            keys.retain(|key| key_decoder.can_decode_key(key));
        }
        for keys in keys.chunks(self.page_size) {
            let mut unmatched_keys: HashMap<_, _> =
                keys.iter().map(|key| (hash_entry_key(window.output_index, key), key.clone())).collect();
            let mut last_watermark = window.position.to_watermark();
            for (root, filter) in key_decoder.build_row_filters(keys) {
                let mut query = PageQuery { selection: root.key_selection.clone(), filter, after_key: None };
                loop {
                    let (chunk, watermark) = self.pager.read_page(&query, &window.position, false).await?;
                    for hash in root.hash_entries(window.output_index, &*chunk.rows, true) {
                        unmatched_keys.remove(&hash);
                    }
                    last_watermark = watermark;
                    let Some(next_key) = chunk.next_key else { break };
                    query.after_key = Some(next_key);
                }
            }
            self.wait_for_stream(&last_watermark).await?;
            self.repairer.delete_entries(window, last_watermark, unmatched_keys.into_values().collect()).await?;
        }
        Ok(next_cursor.map(|next_cursor| AuditCursor::Entries(Some(next_cursor))))
    }

    /// Lists all entries and then the keys of all rows, in a spill file, and deletes the entries that no row produces.
    pub async fn audit_all_entries(&mut self, window: &AuditWindow) -> Result<(), AuditError> {
        let mut spill = Spill::new(&self.pipeline.state_dir);
        let mut cursor = None;
        loop {
            let ResumablePage { keys, next_cursor } = self.scan_target(window, cursor.as_deref()).await?;
            for key in keys {
                spill.add_record(hash_entry_key(window.output_index, &key), TAG_IN_TARGET, &[key.as_slice()])?;
            }
            self.spill_written_keys(&mut spill).await?;
            self.throttle.pause().await;
            cursor = next_cursor;
            if cursor.is_none() {
                break;
            }
        }

        let mut last_watermark = window.position.to_watermark();
        for root in &window.plan.roots {
            let mut query =
                PageQuery { selection: root.key_selection.clone(), filter: RowFilter::All, after_key: None };
            loop {
                let (chunk, watermark) = self.pager.read_page(&query, &window.position, true).await?;
                for hash in root.hash_entries(window.output_index, &*chunk.rows, true) {
                    spill.add_record(hash, TAG_RETAINED, &[])?;
                }
                last_watermark = watermark;
                self.spill_written_keys(&mut spill).await?;
                self.throttle.record_rows(chunk.rows.image_count());
                self.throttle.pause().await;
                let Some(next_key) = chunk.next_key else { break };
                query.after_key = Some(next_key);
            }
        }

        let mut unmatched_keys = Vec::new();
        for partition in 0..PARTITION_COUNT {
            spill.drain_partition(partition, |records| {
                if records[0].tag == TAG_IN_TARGET {
                    unmatched_keys.push(records[0].data.to_vec());
                }
            })?;
            let is_last = partition + 1 == PARTITION_COUNT;
            while unmatched_keys.len() >= self.page_size || is_last && !unmatched_keys.is_empty() {
                let keys = unmatched_keys.split_off(unmatched_keys.len().saturating_sub(self.page_size));
                self.throttle.record_rows(keys.len());
                self.repairer.delete_entries(window, last_watermark.clone(), keys).await?;
                self.throttle.pause().await;
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn get_key_decoder(&mut self, window: &AuditWindow) -> Option<Arc<KeyDecoder>> {
        self.key_decoder.take_if(|(plan, _)| !Arc::ptr_eq(plan, &window.plan));
        let create_decoder = || (window.plan.clone(), KeyDecoder::new(&window.output, &window.plan).map(Arc::new));
        self.key_decoder.get_or_insert_with(create_decoder).1.clone()
    }

    async fn scan_target(&mut self, window: &AuditWindow, cursor: Option<&str>) -> Result<ResumablePage, Error> {
        let page = self.scanner.read_page_at(&window.plan.destination, cursor, self.page_size).await?;
        self.throttle.record_rows(page.keys.len().max(self.page_size.div_ceil(SKIPPED_KEYS_PER_ROW)));
        Ok(page)
    }

    /// Waits until the lane has received the changes up to `watermark`, which suspends the audit during a backlog.
    async fn wait_for_stream(&mut self, watermark: &Watermark) -> Result<(), AuditError> {
        let watermark = watermark.clone();
        self.lane.wait_until(move |lane| lane.position().has_reached(&watermark)).await
    }

    /// Moves the keys that the lane's window has recorded to `spill`, which keeps the window small.
    async fn spill_written_keys(&mut self, spill: &mut Spill) -> Result<(), AuditError> {
        let written_keys = self.lane.call(|lane| lane.has_audit_window().then(|| lane.take_audit_written_keys())).await;
        for hash in written_keys.ok_or(AuditError::Interrupted)? {
            spill.add_record(hash, TAG_RETAINED, &[])?;
        }
        Ok(())
    }
}
