//! A lane that writes nothing to the target, and records which entries the real lane changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::classify::TAG_CHANGING;
use crate::{
    error::{Error, Result},
    mapping::Plan,
    model::{
        Catalog, Checkpoint, JobFilter, OutputRecord, Position, Progress, TableDefinitions, Watermark, hash_entry_key,
    },
    pipeline::{ChangeFeed, Driver, DriverConfig, PipelineSpec, WriteRequest, WriterChannels, WriterEvent},
    source::Source,
    util::Spill,
};

pub struct ShadowLane {
    stop_watermark: watch::Sender<Option<Watermark>>,
    task: AbortOnDropHandle<Result<BTreeSet<String>>>,
}

impl ShadowLane {
    /// Records in `spill` each entry that changes after `position`. `plans` must hold the plans of `pipeline.outputs`.
    /// Returns `None` if `source` does not support temporary subscriptions.
    pub fn start(
        pipeline: Arc<PipelineSpec>,
        source: Arc<dyn Source>,
        plans: &[Arc<Plan>],
        catalog: &Catalog,
        position: Position,
        spill: Arc<Mutex<Spill>>,
    ) -> Option<Self> {
        let mut records = BTreeMap::new();
        for (output, plan) in pipeline.outputs.iter().zip(plans) {
            records.insert(
                output.id.clone(),
                OutputRecord::new(&output.mapping, output.config_hash, plan.fingerprint, plan.destination.clone()),
            );
        }
        let checkpoint = Checkpoint {
            progress: Progress { position, ..Progress::default() },
            outputs: Arc::new(records),
            tables: Arc::new(TableDefinitions::from_catalog(catalog)),
            ..Checkpoint::default()
        };
        let change_feed = ChangeFeed::subscribe_temporarily(&pipeline, &*source, &checkpoint)?;
        let mut lane_config = pipeline.build_lane_config(checkpoint.clone(), JobFilter::SpecificRows);
        lane_config.is_pipelined = false;
        let stop_watermark = watch::Sender::new(None);
        let (driver, WriterChannels { mut write_requests, events }) = Driver::new(DriverConfig {
            pipeline,
            source,
            change_feed,
            lane_config,
            local_index: None,
            stop_watermark: stop_watermark.clone(),
            spill_dir: std::env::temp_dir(),
            initial_events: Vec::new(),
        });
        let record_changes = async move {
            let mut last_checkpoint = checkpoint;
            while let Some(WriteRequest { sealed_batch, .. }) = write_requests.recv().await {
                let batch = &sealed_batch.batch;
                let mut spill = spill.lock();
                let rejected_keys = batch
                    .rejected_writes
                    .iter()
                    .filter_map(|rejected_write| Some((rejected_write.output, rejected_write.key.clone()?)));
                for (output, key) in
                    batch.writes.iter().map(|write| (write.output, write.key.clone())).chain(rejected_keys)
                {
                    spill.add_record(hash_entry_key(output, &batch.keys[key]), TAG_CHANGING, &[])?;
                }
                events.send(WriterEvent::BatchCommitted { next_batch_size: None, recycled_buffer: Vec::new() }).ok();
                last_checkpoint = sealed_batch.checkpoint;
            }
            let stopped_outputs =
                last_checkpoint.outputs.iter().filter(|(_, record)| record.stop_reason.is_some()).map(|(id, _)| id);
            let refreshed_outputs = last_checkpoint
                .progress
                .pending_jobs
                .iter()
                .filter(|(_, jobs)| jobs.iter().any(|job| !job.task.reads_specific_rows()));
            Ok::<_, Error>(stopped_outputs.chain(refreshed_outputs.map(|(id, _)| id)).cloned().collect())
        };
        let combined_task =
            async { Ok(tokio::try_join!(async { driver.run(&CancellationToken::new()).await }, record_changes)?.1) };
        Some(Self { stop_watermark, task: AbortOnDropHandle::new(tokio::spawn(combined_task)) })
    }

    /// Consumes changes up to `watermark`. Returns the IDs of the outputs that had changes which identify no individual
    /// entry, such as a TRUNCATE.
    pub async fn finish(self, watermark: Watermark) -> Result<BTreeSet<String>> {
        self.stop_watermark.send_replace(Some(watermark));
        self.task.await.map_err(|panic| Error::fatal(panic.to_string()))?
    }
}
