//! Compares a target with the source, while both may be changing.
//!
//! The comparison starts once the lane has caught up to a start position. A shadow lane records every entry that
//! changes between that position and the end of the comparison. Every other entry is constant on both sides, so a
//! difference in it is real. An entry that changed is about to be rewritten completely, so it is only counted.
//!
//! A cascade or a TRUNCATE changes entries without a row event for each. If one occurs, the comparison is repeated,
//! and a mismatch counts only if it occurs in every round with the same expected value. If the source does not support
//! a second change stream, this rule applies to all changes.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::shadow::ShadowLane;
use crate::{
    codec::datum,
    error::Result,
    mapping::{Output, Plan, describe_key},
    model::{
        Action, Catalog, JobFilter, Key, PageQuery, Request, Row, RowBlock, RowFilter, Table, TableName, hash_entry_key,
    },
    pipeline::{
        CatchUpWaiter, PipelineSpec,
        comparison::{Comparator, ComparedEntry, FieldDifference, Mismatch, MismatchKind},
        spill_target_entries,
    },
    util::{PARTITION_COUNT, Spill, SpillRecord},
};

const MAX_MISMATCH_HASHES: usize = 1_000_000;
const MAX_SAMPLES: usize = 10;
/// With more mismatched entries than this, a repair reloads the whole table.
const MAX_REPAIR_KEYS: usize = 10_000;

// Tags of spill records. The records of an entry are sorted by tag, so a lower tag takes precedence.
pub(super) const TAG_CHANGING: u8 = 0;
const TAG_MISMATCH: u8 = 1;
const TAG_IN_SOURCE: u8 = 2;
const TAG_IN_TARGET: u8 = 3;

/// The result of verifying one output.
#[derive(Clone, Debug, Default, Serialize)]
pub struct VerifyReport {
    pub target: String,
    pub mapping: String,
    pub output: String,
    /// Number of entries that the source rows produce.
    #[serde(rename = "checked")]
    pub checked_count: u64,
    #[serde(rename = "missing")]
    pub missing_count: u64,
    #[serde(rename = "different")]
    pub different_count: u64,
    #[serde(rename = "extra")]
    pub extra_count: u64,
    /// Number of entries that more than one row produces.
    #[serde(rename = "collisions")]
    pub collision_count: u64,
    /// Number of entries that changed during the comparison, and were therefore not classified.
    #[serde(rename = "changing")]
    pub changing_count: u64,
    pub samples: Vec<MismatchSample>,
    #[serde(skip)]
    mismatched_rows: Vec<(TableName, Key)>,
    /// Whether entries may have changed during the comparison without being recorded individually.
    #[serde(skip)]
    is_inconclusive: bool,
    /// If `is_inconclusive`, the hashes of up to `MAX_MISMATCH_HASHES` mismatches, for the next round to confirm.
    #[serde(skip)]
    mismatch_hashes: HashSet<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MismatchSample {
    pub entry: String,
    #[serde(rename = "problem")]
    pub kind: MismatchKind,
    pub fields: Vec<FieldDifference>,
}

impl VerifyReport {
    pub fn is_consistent(&self) -> bool {
        self.missing_count + self.different_count + self.extra_count + self.collision_count == 0
    }

    /// Returns whether another comparison could show that the mismatches were transient.
    pub fn needs_recheck(&self) -> bool {
        self.is_inconclusive && !self.is_consistent()
    }

    /// Returns the requests that repair the mismatches. A repair is a refresh, so it cannot write a stale value.
    pub fn build_repair_requests(&self) -> Vec<Request> {
        let mut actions = Vec::new();
        if self.missing_count + self.different_count > self.mismatched_rows.len() as u64 {
            actions.push(Action::Warm { condition: None });
        } else {
            if self.extra_count > 0 {
                actions.push(Action::Sweep);
            }
            let mut rows = self.mismatched_rows.clone();
            rows.sort();
            for table_rows in rows.chunk_by(|a, b| a.0 == b.0) {
                let keys = table_rows.iter().map(|(_, key)| key.clone()).collect();
                actions.push(Action::Rows { table: table_rows[0].0.clone(), keys });
            }
        }
        actions.into_iter().map(|action| Request { output: self.output.clone(), action }).collect()
    }

    fn record_mismatch(&mut self, hash: u64, sample: MismatchSample) {
        if self.is_inconclusive && self.mismatch_hashes.len() < MAX_MISMATCH_HASHES {
            self.mismatch_hashes.insert(hash);
        }
        match sample.kind {
            MismatchKind::Missing => self.missing_count += 1,
            MismatchKind::Different => self.different_count += 1,
            MismatchKind::Extra => self.extra_count += 1,
            MismatchKind::Collision => self.collision_count += 1,
        }
        if self.samples.iter().filter(|existing| existing.kind == sample.kind).count() < MAX_SAMPLES {
            self.samples.push(sample);
        }
    }
}

/// Compares each output of `pipeline` with the source. Every output must own its entries, and `plans` must hold their
/// plans in the same order. `previous_reports` are the results of the previous round, if there was one.
pub async fn verify_pipeline(
    pipeline: &Arc<PipelineSpec>,
    plans: &[Arc<Plan>],
    catalog: &Catalog,
    previous_reports: &[VerifyReport],
) -> Result<Vec<VerifyReport>> {
    let position = pipeline.source.fetch_latest_position().await?;
    let spill = Arc::new(Mutex::new(Spill::new(&std::env::temp_dir())));
    let source = pipeline.source.clone_for_lane();
    let shadow = ShadowLane::start(pipeline.clone(), source.clone(), plans, catalog, position.clone(), spill.clone());
    let start_watermark = match shadow {
        Some(_) => position.to_watermark(),
        None => source.fetch_high_watermark().await?,
    };
    let ids = pipeline.outputs.iter().map(|output| output.id.clone()).collect();
    let mut waiter = CatchUpWaiter::new(pipeline.clone(), start_watermark, JobFilter::Outputs(ids));
    waiter.requires_holder = true;
    let is_running = waiter.wait(|_| {}).await?.is_some();
    if !is_running {
        tracing::warn!(
            target = pipeline.id.name(),
            "no service is running, so unapplied changes are reported as differences"
        );
    }

    let mut scanner = pipeline.target.require_scanner()?;
    let mut pager = pipeline.create_pager(&*source)?;
    let may_evict = scanner.may_evict().await?;
    let compare_rows = async {
        for (index, (output, plan)) in pipeline.outputs.iter().zip(plans).enumerate() {
            let comparator = Comparator::new(output, plan, may_evict);
            let recorder = EntryRecorder { output_index: index, output, plan, spill: &spill };
            for root in &plan.roots {
                let mut read =
                    Some(PageQuery { selection: root.selection.clone(), filter: RowFilter::All, after_key: None });
                let mut page = pager.read_next_page(&mut read, &position).await?;
                while let Some((chunk, _)) = page {
                    let compare_page = async {
                        let entries = comparator.compare_rows(&mut *scanner, root, &*chunk.rows).await?;
                        recorder.record_entries(&root.selection.table, &*chunk.rows, entries)
                    };
                    (page, ()) = tokio::try_join!(pager.read_next_page(&mut read, &position), compare_page)?;
                }
            }
        }
        Ok(())
    };
    let destinations: Vec<_> = plans.iter().map(|plan| plan.destination.clone()).collect();
    let scan_target =
        spill_target_entries(pipeline.target.require_scanner()?, &destinations, &[], &spill, TAG_IN_TARGET, |index| {
            index
        });
    tokio::try_join!(compare_rows, scan_target)?;
    let inconclusive_outputs = match shadow {
        Some(shadow) => shadow.finish(source.fetch_high_watermark().await?).await?,
        None if is_running => pipeline.outputs.iter().map(|output| output.id.clone()).collect(),
        None => BTreeSet::new(),
    };

    let create_report = |output: &Arc<Output>| VerifyReport {
        target: pipeline.id.name(),
        mapping: output.mapping.clone(),
        output: output.id.clone(),
        is_inconclusive: inconclusive_outputs.contains(&output.id),
        ..VerifyReport::default()
    };
    let mut reports: Vec<_> = pipeline.outputs.iter().map(create_report).collect();
    let mut spill = spill.lock();
    for partition in 0..PARTITION_COUNT {
        spill.drain_partition(partition, |records| classify_entry(records, plans, previous_reports, &mut reports))?;
    }
    for report in &mut reports {
        report.samples.sort_by(|a, b| a.entry.cmp(&b.entry));
    }
    Ok(reports)
}

/// Classifies one entry from its spill `records`, and adds the result to the report of its output.
fn classify_entry(
    records: &[SpillRecord<'_>],
    plans: &[Arc<Plan>],
    previous_reports: &[VerifyReport],
    reports: &mut [VerifyReport],
) {
    // The data of every record except `TAG_CHANGING` starts with the output index.
    let filter_by_tag = |tag| {
        records.iter().filter(move |record| record.tag == tag).filter_map(|record| record.data.split_first_chunk())
    };
    let Some((output, key)) = filter_by_tag(TAG_IN_SOURCE).chain(filter_by_tag(TAG_IN_TARGET)).next() else { return };
    let output = u32::from_le_bytes(*output) as usize;
    let report = &mut reports[output];
    let row_count = filter_by_tag(TAG_IN_SOURCE).count();
    let build_sample = |mismatch_kind| MismatchSample {
        entry: describe_key(&plans[output].destination.format, key),
        kind: mismatch_kind,
        fields: Vec::new(),
    };
    report.checked_count += u64::from(row_count > 0);
    let mismatch =
        filter_by_tag(TAG_MISMATCH).find_map(|(_, json)| serde_json::from_slice::<MismatchRecord>(json).ok());
    let hash = records[0].hash ^ mismatch.as_ref().map_or(0, |(.., value)| *value);
    let is_new_mismatch = |previous: &VerifyReport| {
        previous.mismatch_hashes.len() < MAX_MISMATCH_HASHES && !previous.mismatch_hashes.contains(&hash)
    };
    if records[0].tag == TAG_CHANGING {
        report.changing_count += 1;
    } else if report.is_inconclusive
        && previous_reports
            .get(output)
            .is_some_and(|previous| (previous.is_inconclusive || previous.is_consistent()) && is_new_mismatch(previous))
    {
        report.changing_count += u64::from(row_count != 1 || mismatch.is_some());
    } else if row_count != 1 {
        report.record_mismatch(
            hash,
            build_sample(if row_count == 0 { MismatchKind::Extra } else { MismatchKind::Collision }),
        );
    } else if let Some((sample, row, _)) = mismatch {
        report.record_mismatch(hash, sample);
        if report.mismatched_rows.len() < MAX_REPAIR_KEYS {
            report.mismatched_rows.extend(row);
        }
    }
}

/// A mismatched entry's sample, its source row, and the hash of its expected value.
type MismatchRecord = (MismatchSample, Option<(TableName, Key)>, u64);

/// Adds the compared entries of one output to the spill.
struct EntryRecorder<'a> {
    output_index: usize,
    output: &'a Output,
    plan: &'a Plan,
    spill: &'a Mutex<Spill>,
}

impl EntryRecorder<'_> {
    /// `entries` must have been rendered from `rows`, which are rows of `table`.
    fn record_entries(&self, table: &Table, rows: &dyn RowBlock, entries: Vec<ComparedEntry>) -> Result<()> {
        let index_bytes = (self.output_index as u32).to_le_bytes();
        let mut spill = self.spill.lock();
        for ComparedEntry { row_index, key, expected_value, mismatch } in entries {
            let hash = hash_entry_key(self.output_index, &key);
            spill.add_record(
                hash,
                TAG_IN_SOURCE,
                &[&index_bytes, if self.output.assumes_unique() { &key } else { &[] }],
            )?;
            let Some(Mismatch { kind, fields }) = mismatch else { continue };
            let row_key = datum::extract_key(Row::new(rows, row_index), &table.key).ok().flatten();
            let sample = MismatchSample { entry: describe_key(&self.plan.destination.format, &key), kind, fields };
            let value_hash = expected_value.map_or(0, |value| hash_entry_key(self.output_index, &value));
            let mismatch: MismatchRecord = (sample, row_key.map(|key| (table.name.clone(), key)), value_hash);
            let json = serde_json::to_vec(&mismatch).expect("a mismatch serializes to JSON");
            spill.add_record(hash, TAG_MISMATCH, &[&index_bytes, &json])?;
        }
        Ok(())
    }
}
