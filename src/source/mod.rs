//! The traits for sources of changes and rows, and one directory for each connector that implements them.

mod ack_source;
mod capabilities;
mod connector;
pub mod mysql;
mod padding;
pub mod queue;
mod settings;
mod snapshot;
mod subscription;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;

pub use self::{
    ack_source::{AckSource, AckSourceFactory, SourceBatch},
    capabilities::{Retention, SchemaOrigin, Snapshots, SourceCapabilities, WatermarkOrigin},
    connector::{CaptureInstaller, OpenedSource, RejectMessages, SourceCatalog, SourceConnector, SourceContext},
    settings::{Setting, SourceConfig, SourceSettings},
    snapshot::{SnapshotReader, SnapshotSource},
    subscription::{
        ChangeLog, ChangeStream, CommittedPosition, DurableChangeLog, DurableSubscription, ResumePoint, Subscription,
    },
};
use self::{connector::compile_plans, padding::FormatV1Padding};
use crate::{
    error::{Error, Result},
    model::{Catalog, Position, TableName, TablePattern, Watermark, collation::CollationRegistry},
};

/// A source of changes. It holds no connection between calls unless documented otherwise, and is shared among tasks.
#[async_trait]
pub trait Source: Send + Sync {
    /// Returns the address of the source, without credentials.
    fn address(&self) -> String;

    /// Declares what the source can do. The result must be the same for every call, and cheap to build.
    fn capabilities(&self) -> SourceCapabilities<'_>;

    /// Returns an instance of this source for one lane. The lane's change stream and readers share state through it.
    fn clone_for_lane(&self) -> Arc<dyn Source>;

    /// Loads the definitions of the tables that match `patterns`, and checks the source's configuration.
    async fn discover_schema(&self, patterns: &[TablePattern]) -> Result<SchemaDiscovery>;

    /// The registry from which plans for this source request collation tables. All lanes of the source share it.
    fn collations(&self) -> &CollationRegistry;

    /// Loads the collation tables that newly compiled expressions need in order to compare text as the server does.
    async fn load_collations(&self) -> Result<()>;

    /// Returns the position at which a lane without a checkpoint starts.
    async fn fetch_latest_position(&self) -> Result<Position>;

    /// Returns the high watermark. A lane that has reached it has received every change committed before this call.
    async fn fetch_high_watermark(&self) -> Result<Watermark>;

    /// Like `fetch_high_watermark`, but cheap enough to call every second. It need not cover the changes that a source
    /// finds only by checking its tables. An implementation may reuse a connection as long as the server has the
    /// history `expected_history_id`.
    async fn sample_high_watermark(&self, _expected_history_id: &str) -> Result<Watermark> {
        self.fetch_high_watermark().await
    }

    /// Returns the maximum time for which a healthy lane may not check for new commits.
    fn poll_interval(&self) -> Duration {
        Duration::ZERO
    }

    /// Checks whether the source can resume from `position`. `tables` are the tables in the position's checkpoint.
    async fn check_position(&self, position: &Position, tables: &[TableName]) -> Result<PositionStatus>;

    /// Fails if the source is configured not to report some changes to the tables in `catalog`, or has been since
    /// `position`. A lane that has reached the high watermark is then not up to date.
    async fn check_coverage(&self, _position: &Position, _catalog: &Catalog) -> Result<()> {
        Ok(())
    }

    /// Returns when the query of `mapping` last ran successfully, as of `position`.
    fn get_last_query_run(&self, _position: &Position, _mapping: &str) -> Option<Timestamp> {
        None
    }
}

/// The current schema of the source, and the errors found while loading it.
#[derive(Default)]
pub struct SchemaDiscovery {
    pub catalog: Catalog,
    /// The names of all tables in the requested databases.
    pub table_names: Vec<TableName>,
    pub errors: Vec<Error>,
    pub warnings: Vec<Error>,
    /// Errors for which the source compensates by refreshing tables. They do not stop mappings that have run before.
    pub capture_errors: Vec<Error>,
    /// The reason why a table is missing from `catalog`, if the reason is known.
    pub missing_tables: BTreeMap<TableName, Error>,
}

/// Whether a source can resume from a position.
pub enum PositionStatus {
    /// The source can resume from exactly this position.
    Resumable,
    /// The source has the replicated data, but not this position. The change stream reports whether changes are lost.
    Diverged,
    /// There is no evidence that this source is the origin of the replicated data.
    DifferentSource(Error),
}
