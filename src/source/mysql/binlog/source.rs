//! Implements `Source` for the binary log.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::{Continuity, change_stream::BinlogChangeStream};
use crate::{
    error::Result,
    model::{Catalog, Position, TableName, TablePattern, Watermark, collation::CollationRegistry},
    source::{
        ChangeLog, ChangeStream, PositionStatus, Retention, SchemaDiscovery, SchemaOrigin, SnapshotReader,
        SnapshotSource, Snapshots, Source, SourceCapabilities, Subscription, WatermarkOrigin,
        mysql::{
            MySql,
            reader::{BINLOG_WATERMARK_QUERY, CommitCounter, FencedReader, PageReader},
        },
    },
};

pub struct BinlogSource {
    server: MySql,
    commit_counter: CommitCounter,
    watermark_sampler: Mutex<PageReader>,
}

impl BinlogSource {
    pub fn new(server: MySql) -> Self {
        Self {
            watermark_sampler: Mutex::new(PageReader::new(server.clone())),
            server,
            commit_counter: CommitCounter::default(),
        }
    }
}

#[async_trait]
impl Source for BinlogSource {
    fn address(&self) -> String {
        self.server.address()
    }

    fn capabilities(&self) -> SourceCapabilities<'_> {
        SourceCapabilities {
            retention: Retention::Replayable(self),
            snapshots: Snapshots::Supported(self),
            schema_origin: SchemaOrigin::Catalog,
            watermark_origin: WatermarkOrigin::Source,
        }
    }

    fn clone_for_lane(&self) -> Arc<dyn Source> {
        Arc::new(Self::new(self.server.clone()))
    }

    async fn discover_schema(&self, patterns: &[TablePattern]) -> Result<SchemaDiscovery> {
        self.server.discover_schema(patterns).await
    }

    fn collations(&self) -> &CollationRegistry {
        &self.server.collations
    }

    async fn load_collations(&self) -> Result<()> {
        self.server.load_collations().await
    }

    async fn fetch_latest_position(&self) -> Result<Position> {
        self.server.fetch_latest_position().await
    }

    async fn fetch_high_watermark(&self) -> Result<Watermark> {
        self.server.fetch_high_watermark().await
    }

    async fn sample_high_watermark(&self, expected_history_id: &str) -> Result<Watermark> {
        self.watermark_sampler.lock().await.fetch_watermark(expected_history_id, BINLOG_WATERMARK_QUERY).await
    }

    async fn check_position(&self, position: &Position, tables: &[TableName]) -> Result<PositionStatus> {
        Ok(match self.server.check_continuity(position, tables).await? {
            Continuity::Resumable(..) => PositionStatus::Resumable,
            Continuity::FailedOver(_) | Continuity::HistoryLost(_) => PositionStatus::Diverged,
            Continuity::DifferentSource(error) => PositionStatus::DifferentSource(error),
        })
    }

    async fn check_coverage(&self, position: &Position, catalog: &Catalog) -> Result<()> {
        self.server.check_log_coverage(position, catalog).await
    }
}

impl ChangeLog for BinlogSource {
    fn subscribe(&self, Subscription { tables, start, segment_sender }: Subscription) -> Box<dyn ChangeStream> {
        Box::new(BinlogChangeStream::new(
            self.server.clone(),
            tables,
            start,
            segment_sender,
            self.commit_counter.clone(),
        ))
    }
}

#[async_trait]
impl SnapshotSource for BinlogSource {
    fn create_reader(&self) -> Box<dyn SnapshotReader> {
        Box::new(FencedReader {
            page_reader: PageReader::new(self.server.clone()),
            commit_counter: self.commit_counter.clone(),
        })
    }

    async fn estimate_row_count(&self, tables: &[&TableName]) -> Result<u64> {
        self.server.estimate_row_count(tables).await
    }
}
