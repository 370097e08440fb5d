//! Simulates a lane and the tasks that `service` runs around it.
//!
//! Each method runs one step of one task, and does nothing if that task is blocked.

use std::{
    collections::{BTreeSet, HashSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use fastrand::Rng;

use super::{local_index::LocalIndex, source::Source, target::Target};
use crate::{
    lane::{Lane, LaneConfig, OwnershipCheck, ReadRequest, SealedBatch, SweepRequest, SweptStore},
    mapping::{Output, TablePlan},
    model::{
        Checkpoint, Chunk, JobFilter, PageQuery, RejectedWritePolicy, Row, RowFilter, TableDefinitions, Watermark,
        Write, hash_entry_key,
    },
};

/// The in-memory state of the service, which is lost in a crash.
pub struct Process {
    pub lane: Lane,
    /// The CAS token of the last checkpoint that this process committed.
    pub cas_token: u64,
    pub pending_batches: VecDeque<SealedBatch>,
    /// The writes of the first batch in `pending_batches` that have not been applied yet.
    unapplied_writes: Option<Vec<Write>>,
    unacknowledged_batch_count: usize,
    /// The table definitions that the stream starts from. `None` once it has connected.
    initial_definitions: Option<Arc<TableDefinitions>>,
    active_read: Option<(ReadRequest, Option<(Chunk, Watermark)>)>,
    ownership_check: Option<OwnershipCheck>,
    sweep: Option<Sweep>,
    lookup: Option<Lookup>,
    /// The revision of the last index batch whose checkpoint this process committed.
    committed_index_revision: Option<u64>,
}

struct Lookup {
    prefixes: Vec<Vec<u8>>,
    /// The keys that were read but have not been passed to the lane.
    page: Option<Vec<Vec<u8>>>,
}

struct Sweep {
    request: SweepRequest,
    /// The last key that the target scan has returned, or `None` once the scan is complete.
    last_scanned_key: Option<Vec<u8>>,
    target_keys: BTreeSet<(usize, Vec<u8>)>,
    source_queries: Vec<(usize, Arc<TablePlan>, PageQuery)>,
    watermark: Option<Watermark>,
    retained_hashes: HashSet<u64>,
}

impl Process {
    pub fn new(outputs: Vec<Arc<Output>>, checkpoint: Checkpoint, max_batch_entries: usize, target: &Target) -> Self {
        let catalog = super::schema::TABLES.iter().map(|table| (table.name.clone(), table.clone())).collect();
        // Simulate the preflight check, which can report empty scopes at the first start.
        let mut empty_scopes = Vec::new();
        if checkpoint.outputs.is_empty() && target.cas_token.is_multiple_of(2) {
            empty_scopes.extend(
                outputs.iter().map(|output| {
                    output.compile(&catalog, &[], &Default::default()).unwrap().destination.scope.clone()
                }),
            );
        }
        let initial_definitions = Some(checkpoint.tables.clone());
        let config = LaneConfig {
            collations: Default::default(),
            outputs,
            checkpoint,
            claimed_scopes: empty_scopes.clone(),
            empty_scopes,
            max_batch_entries,
            is_pipelined: true,
            rejected_write_policy: RejectedWritePolicy::DeleteEntry,
            job_filter: JobFilter::All,
            first_index_revision: Some(target.cas_token << 32),
            supports_snapshot: true,
        };
        Self {
            lane: Lane::new(config),
            cas_token: target.cas_token,
            pending_batches: VecDeque::new(),
            unapplied_writes: None,
            unacknowledged_batch_count: 0,
            initial_definitions,
            active_read: None,
            ownership_check: None,
            sweep: None,
            lookup: None,
            committed_index_revision: None,
        }
    }

    pub fn poll_stream(&mut self, source: &Source, rng: &mut Rng) {
        if !self.lane.can_accept_segment() {
            return;
        }
        let position = self.lane.position();
        let segment = match self.initial_definitions.take() {
            None if source.contains_position(position) => source.read_segment(position, rng),
            known_definitions => Some(source.connect(position, &known_definitions.unwrap_or_default())),
        };
        if let Some(segment) = segment {
            for change in segment.changes {
                self.lane.apply_change(change);
            }
            self.lane.advance_position(segment.end_position);
        }
    }

    /// Runs the scheduling that the driver performs between any two inputs.
    pub fn schedule_tasks(&mut self, may_load: bool) {
        self.issue_read(may_load);
        self.lane.apply_chunks();
        self.issue_read(may_load);
        self.ownership_check = self.ownership_check.take().or_else(|| self.lane.build_ownership_check());
        if let Some(request) = self.lane.poll_lookup_request() {
            self.lookup = Some(Lookup { prefixes: request.prefixes, page: None });
        }

        self.sweep.take_if(|sweep| self.lane.sweep_id() != Some(sweep.request.id));
        if self.sweep.take_if(|sweep| sweep.delete_orphan_entries(&mut self.lane)).is_some() {
            self.lane.complete_sweep();
        }
        if let Some(request) = self.lane.poll_sweep_request() {
            self.sweep = Some(Sweep::new(request));
        }
    }

    fn issue_read(&mut self, may_load: bool) {
        self.active_read = self.active_read.take().or_else(|| Some((self.lane.poll_read_request(may_load)?, None)));
    }

    pub fn seal_batch(&mut self) {
        if self.lane.should_seal() || self.lane.batches_in_flight() == 0 && self.lane.has_position_changed() {
            let sealed_batch = self.lane.seal_batch();
            let batch = &sealed_batch.batch;
            assert!(batch.rejected_writes.is_empty(), "{:?}", batch.rejected_writes);
            let keys: HashSet<_> = batch.writes.iter().map(|write| batch.key(write)).collect();
            assert_eq!(keys.len(), batch.writes.len(), "a batch contains a duplicate entry key");
            self.pending_batches.push_back(sealed_batch);
        }
    }

    /// Advances the current read. One step queries the source, and the next passes the result to the lane.
    pub fn advance_read(&mut self, source: &Source, rng: &mut Rng) {
        match self.active_read.take() {
            Some((request, Some((chunk, watermark)))) => self.lane.complete_read(request.id, chunk, watermark),
            Some((request, None)) if source.is_visible(&request.position) => {
                let result = (source.read_page(&request.query, choose_page_size(rng)), source.high_watermark());
                self.active_read = Some((request, Some(result)));
            }
            pending_read => self.active_read = pending_read,
        }
    }

    pub fn fail_read(&mut self) {
        if let Some((request, _)) = self.active_read.take() {
            self.lane.handle_read_failure(request.id, false);
        }
    }

    pub fn run_ownership_check(&mut self, target: &Target) {
        let Some(check) = self.ownership_check.take() else { return };
        for (_, destination) in &check.outputs {
            let is_unowned = !check.owned_scopes.contains(&destination.scope);
            assert!(
                !is_unowned || target.list_keys(&destination.scope).is_empty(),
                "the ownership check would classify managed entries as external"
            );
        }
        self.lane.finish_ownership_check(&check, &vec![None; check.outputs.len()]).unwrap();
    }

    pub fn advance_sweep(&mut self, source: &Source, target: &Target, local_index: &LocalIndex, rng: &mut Rng) {
        match &mut self.sweep {
            Some(sweep) if sweep.last_scanned_key.is_some() => {
                sweep.scan_entries(target, local_index, 2 * choose_page_size(rng))
            }
            Some(sweep) if source.is_visible(&sweep.request.position) => {
                sweep.scan_source(source, choose_page_size(rng))
            }
            _ => {}
        }
    }

    /// Advances the current lookup. One step reads a page, and the next passes it to the lane.
    pub fn advance_lookup(&mut self, local_index: &LocalIndex, rng: &mut Rng) {
        let Some(lookup) = &mut self.lookup else { return };
        if let Some(keys) = lookup.page.take() {
            self.lane.apply_lookup_page(keys.iter().map(Vec::as_slice));
            if lookup.prefixes.is_empty() {
                self.lookup = None;
                self.lane.finish_lookup();
            }
        } else if self.lane.can_accept_lookup_page() {
            let prefixes = lookup.prefixes.drain(..choose_page_size(rng).min(lookup.prefixes.len()));
            lookup.page = Some(prefixes.flat_map(|prefix| local_index.list_keys(&prefix)).collect());
        }
    }

    /// Completes the last committed batch in `local_index`, and stages the first pending one.
    pub fn stage_index_batch(&self, local_index: &mut LocalIndex) {
        local_index.complete_batch(self.committed_index_revision);
        if let Some(SealedBatch { index_batch: Some(index_batch), .. }) = self.pending_batches.front() {
            local_index.stage_batch(index_batch);
        }
    }

    pub fn fail_scan(&mut self) {
        if self.sweep.take().is_some_and(|sweep| self.lane.sweep_id() == Some(sweep.request.id)) {
            self.lane.abandon_sweep();
        }
    }

    /// Applies up to `max_writes` writes of the first pending batch, in random order.
    /// Returns whether all of its writes had already been applied before this call.
    pub fn apply_writes(&mut self, target: &mut Target, max_writes: usize, rng: &mut Rng) -> bool {
        let Some(SealedBatch { batch, .. }) = self.pending_batches.front() else { return false };
        let unapplied_writes = self.unapplied_writes.get_or_insert_with(|| batch.writes.clone());
        rng.shuffle(unapplied_writes);
        let was_complete = unapplied_writes.is_empty();
        for write in unapplied_writes.drain(..max_writes.min(unapplied_writes.len())) {
            target.apply_write(batch, &write);
        }
        was_complete
    }

    /// Simulates a lost reply from the target, after which the whole batch is written again.
    pub fn drop_reply(&mut self) {
        self.unapplied_writes = None;
    }

    pub fn store_checkpoint(&mut self, target: &mut Target, cas_token: u64) {
        let Some(sealed_batch) = self.pending_batches.pop_front() else { return };
        target.store_checkpoint(&sealed_batch.checkpoint, cas_token);
        if let Some(index_batch) = sealed_batch.index_batch {
            self.committed_index_revision = Some(index_batch.revision);
        }
        self.cas_token = cas_token;
        self.unapplied_writes = None;
        self.unacknowledged_batch_count += 1;
    }

    pub fn acknowledge_batch(&mut self, local_index: &mut LocalIndex) {
        local_index.complete_batch(self.committed_index_revision);
        if self.unacknowledged_batch_count > 0 {
            self.unacknowledged_batch_count -= 1;
            self.lane.acknowledge_batch(Instant::now(), Vec::new());
        }
    }
}

fn choose_page_size(rng: &mut Rng) -> usize {
    rng.choice([1, 2, 3, 20]).unwrap()
}

impl Sweep {
    fn new(request: SweepRequest) -> Self {
        Self {
            request,
            last_scanned_key: Some(Vec::new()),
            target_keys: BTreeSet::new(),
            source_queries: Vec::new(),
            watermark: None,
            retained_hashes: HashSet::new(),
        }
    }

    fn scan_entries(&mut self, target: &Target, local_index: &LocalIndex, limit: usize) {
        let last_scanned_key = self.last_scanned_key.take().unwrap_or_default();
        let mut remaining_keys = Vec::new();
        for sweep_output in &self.request.outputs {
            let keys = match self.request.store {
                SweptStore::LocalIndex(prefix) => local_index.list_keys(&prefix),
                _ => target.list_keys(&sweep_output.destination.scope).into_iter().map(String::into_bytes).collect(),
            };
            let keys = keys.into_iter();
            remaining_keys.extend(keys.filter(|key| *key > last_scanned_key).map(|key| (key, sweep_output.output)));
        }
        remaining_keys.sort();
        self.last_scanned_key = remaining_keys.get(limit - 1).map(|(key, _)| key.clone());
        self.target_keys.extend(remaining_keys.into_iter().take(limit).map(|(key, output)| (output, key)));
        if self.last_scanned_key.is_some() {
            return;
        }
        for sweep_output in &self.request.outputs {
            if !self.target_keys.iter().any(|(output, _)| *output == sweep_output.output) {
                continue;
            }
            for root in &sweep_output.roots {
                let query =
                    PageQuery { selection: root.key_selection.clone(), filter: RowFilter::All, after_key: None };
                self.source_queries.push((sweep_output.output, root.clone(), query));
            }
        }
    }

    fn scan_source(&mut self, source: &Source, limit: usize) {
        let Some((output, root, query)) = self.source_queries.pop() else { return };
        let Chunk { rows, next_key } = source.read_page(&query, limit);
        for row in (0..rows.image_count()).map(|index| Row::new(&*rows, index)) {
            let mut key = Vec::new();
            if root.passes_filters(row).unwrap() && root.write_key(row, &mut key).unwrap() {
                self.retained_hashes.insert(hash_entry_key(output, &key));
            }
        }
        self.watermark = Some(source.high_watermark());
        self.source_queries
            .extend(next_key.map(|after_key| (output, root, PageQuery { after_key: Some(after_key), ..query })));
    }

    /// Deletes orphan entries once both scans are complete and the stream has caught up. Returns whether it finished.
    fn delete_orphan_entries(&mut self, lane: &mut Lane) -> bool {
        self.retained_hashes.extend(lane.take_sweep_written_keys());
        let is_scanned = self.last_scanned_key.is_none() && self.source_queries.is_empty();
        if !is_scanned || self.watermark.as_ref().is_some_and(|watermark| !lane.position().has_reached(watermark)) {
            return false;
        }
        while lane.can_accept_orphan_entries()
            && let Some((output, key)) = self.target_keys.pop_first()
        {
            if !self.retained_hashes.contains(&hash_entry_key(output, &key)) {
                lane.handle_orphan_entry(output, &key);
            }
        }
        self.target_keys.is_empty()
    }
}
