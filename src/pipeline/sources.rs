//! Loads the mappings, and opens the source that the settings configure for them.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use super::coordination::SharedConsumer;
use crate::{
    config::Settings,
    connectors,
    error::{Error, Result},
    mapping::{self, Output, collect_table_patterns},
    source::{CaptureInstaller, OpenedSource, Retention, Source, SourceContext},
    state::{AckLog, dead_letter::DeadLetterLog},
};

pub struct Sources {
    pub outputs: Vec<Arc<Output>>,
    /// The database of the tables that mappings name without a database.
    pub database: Option<String>,
    /// The consumer that the lanes of the table source share, if that source discards acknowledged changes.
    pub(super) shared_consumer: Option<Arc<SharedConsumer>>,
    opened_source: OpenedSource,
}

impl Sources {
    pub fn load(settings: &Settings, mappings_dir: &Path, state_dir: &Path) -> Result<Self, Vec<Error>> {
        let (connector, config) = settings.select_source_connector().map_err(|error| vec![error])?;
        let database = settings.resolve_default_database().map_err(|error| vec![error])?;
        let outputs = mapping::load_mappings_with_params(
            mappings_dir,
            &connectors::list_section_parsers(),
            database.as_deref(),
            &settings.query_params,
        )?;
        let errors: Vec<_> = outputs.iter().filter_map(|output| connector.check_output(output).err()).collect();
        if !errors.is_empty() {
            return Err(errors);
        }

        let table_outputs = select_table_outputs(&outputs);
        let lane_names: BTreeSet<_> = table_outputs.iter().map(|output| output.target.clone()).collect();
        let context = build_context(settings, table_outputs, state_dir);
        let opened_source = connector.open(&config, context).map_err(|error| vec![error])?;
        if settings.max_rows_per_second.is_some() && !opened_source.table_source.capabilities().snapshots.is_supported()
        {
            let error =
                Error::configuration("`max_rows_per_second` has no effect, because the source has no rows to read");
            return Err(vec![
                error.with_help("remove --max-rows-per-second, and the [warm] section of replicate.toml"),
            ]);
        }
        let shared_consumer = match opened_source.table_source.capabilities().retention {
            Retention::SharedConsumer(source_factory) => {
                let ack_log = AckLog::new(state_dir, &settings.name);
                Some(Arc::new(SharedConsumer::new(Vec::from_iter(lane_names), source_factory, ack_log)))
            }
            Retention::Replayable(_) | Retention::PerSubscriber { .. } => None,
        };
        Ok(Self { outputs, database, shared_consumer, opened_source })
    }

    pub fn table_source(&self) -> Arc<dyn Source> {
        self.opened_source.table_source.clone()
    }

    /// Creates a source for `outputs`, all of which have a query. Returns `None` if the source cannot run queries.
    pub fn create_query_source(&self, outputs: &[Arc<Output>]) -> Option<Arc<dyn Source>> {
        let create_query_source = self.opened_source.create_query_source.as_ref()?;
        Some(create_query_source(outputs))
    }

    pub fn select_source(&self, output: &Arc<Output>) -> Arc<dyn Source> {
        output
            .query()
            .and_then(|_| self.create_query_source(std::slice::from_ref(output)))
            .unwrap_or_else(|| self.table_source())
    }

    /// Fails if the source captures changes without triggers.
    pub fn require_installer(&self) -> Result<&dyn CaptureInstaller> {
        self.opened_source.installer.as_deref().ok_or_else(|| {
            Error::configuration("the source is not polled")
                .with_help("set mode = \"triggers\" in [source] of replicate.toml")
        })
    }

    /// Checks that every table mapping compiles against its tables. Other problems of the source are ignored.
    pub async fn check_tables(&self) -> Result<()> {
        let source = self.table_source();
        let table_outputs = select_table_outputs(&self.outputs);
        let discovery = source.discover_schema(&collect_table_patterns(&table_outputs)).await?;
        for output in table_outputs {
            output.compile(&discovery.catalog, &discovery.table_names, source.collations())?;
        }
        Ok(())
    }
}

fn select_table_outputs(outputs: &[Arc<Output>]) -> Vec<Arc<Output>> {
    outputs.iter().filter(|output| output.query().is_none()).cloned().collect()
}

fn build_context<'a>(
    settings: &'a Settings,
    table_outputs: Vec<Arc<Output>>,
    state_dir: &'a Path,
) -> SourceContext<'a> {
    let dead_letter_log = DeadLetterLog::new(state_dir);
    let deployment_name = settings.name.clone();
    SourceContext {
        deployment_name: &settings.name,
        state_dir,
        table_outputs,
        is_service: settings.is_service,
        reject_messages: Arc::new(move |queue, messages| {
            dead_letter_log.append_malformed_messages(&deployment_name, queue, messages)
        }),
    }
}
