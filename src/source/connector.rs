//! The interface through which a kind of source is configured and opened. `docs/adding-a-source.md` is the guide.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;

use super::{SchemaDiscovery, Source, SourceConfig, SourceSettings};
use crate::{
    broker::IncomingMessage,
    error::Result,
    mapping::{Output, Plan},
    model::{Catalog, TableName, TablePattern, collation::CollationRegistry},
};

/// A kind of source, selected by the scheme of the source's URL. No method connects to a server.
pub trait SourceConnector: Sync {
    /// The name of this kind of source in messages, as in "a MySQL URL".
    fn name(&self) -> &'static str;

    /// The lowercase URL schemes that select this connector, without `://`.
    fn url_schemes(&self) -> &'static [&'static str];

    /// The names of the `[source]` settings that this connector reads, other than `url`.
    fn setting_names(&self) -> &'static [&'static str];

    /// Validates this connector's `settings` when the file is loaded. The URL may be unset at that time.
    fn validate_settings(&self, settings: &SourceSettings) -> Result<()>;

    /// Returns the database of the tables that mappings name without a database.
    fn resolve_default_database(&self, config: &SourceConfig<'_>) -> Result<Option<String>>;

    /// Fails if this kind of source cannot serve `output`.
    fn check_output(&self, output: &Output) -> Result<()>;

    fn open(&self, config: &SourceConfig<'_>, context: SourceContext<'_>) -> Result<OpenedSource>;

    /// Returns what `replicate init` needs to generate mappings. Fails if the source has no schema to read.
    fn open_catalog(&self, config: &SourceConfig<'_>) -> Result<Box<dyn SourceCatalog>>;
}

/// Stores the malformed messages of a queue as dead letters, each with the reason for its rejection.
pub type RejectMessages = dyn Fn(&str, &[(&IncomingMessage, String)]) -> Result<()> + Send + Sync;

/// The deployment for which a source is opened.
pub struct SourceContext<'a> {
    pub deployment_name: &'a str,
    pub state_dir: &'a Path,
    /// The outputs that read tables, as opposed to queries.
    pub table_outputs: Vec<Arc<Output>>,
    /// Whether the process is the long-running service, as opposed to a one-off command.
    pub is_service: bool,
    pub reject_messages: Arc<RejectMessages>,
}

/// Creates the source of one lane, given its outputs, all of which have a query.
pub type CreateQuerySource = dyn Fn(&[Arc<Output>]) -> Arc<dyn Source> + Send + Sync;

pub struct OpenedSource {
    /// The source of all outputs that read tables.
    pub table_source: Arc<dyn Source>,
    /// `None` if the source cannot run queries.
    pub create_query_source: Option<Box<CreateQuerySource>>,
    /// `None` if the source needs nothing installed.
    pub installer: Option<Arc<dyn CaptureInstaller>>,
}

/// Manages the objects in a database that record its changes, for `replicate triggers`.
#[async_trait]
pub trait CaptureInstaller: Send + Sync {
    /// Returns the statements that create or update the objects that the mappings need. Changes nothing.
    async fn plan_installation(&self) -> Result<Vec<String>>;

    /// Returns the statements that drop this deployment's objects. Changes nothing.
    async fn plan_removal(&self) -> Result<Vec<String>>;

    /// Executes planned `statements` in order, and stops at the first error.
    async fn execute_statements(&self, statements: &[String]) -> Result<()>;
}

/// A source's schema, as `replicate init` reads it.
#[async_trait]
pub trait SourceCatalog: Send + Sync {
    /// The database of the tables that mappings name without a database.
    fn default_database(&self) -> Option<&str>;

    /// The prefix of the environment variables that replace the secrets in the source's URL.
    fn variable_prefix(&self) -> &'static str;

    /// Loads the definitions of the tables that match `patterns`.
    async fn discover_schema(&self, patterns: &[TablePattern]) -> Result<SchemaDiscovery>;

    /// Returns whether `database` belongs to the server, so that a wildcard must not select it.
    fn is_system_database(&self, database: &str) -> bool;

    /// Fails with the reason if no mapping should be generated for `table`.
    fn check_table(&self, table: &TableName) -> Result<()>;
}

/// Compiles those `outputs` whose tables are in `catalog`. The plans are for inspection only, because their collation
/// tables are never loaded.
pub(super) fn compile_plans(outputs: &[Arc<Output>], catalog: &Catalog) -> impl Iterator<Item = Result<Plan>> {
    let known_outputs = outputs.iter().filter(|output| output.is_in_catalog(catalog));
    known_outputs.map(|output| output.compile(catalog, &[], &CollationRegistry::default()))
}
