//! The connector for message brokers, and its `[source]` settings.

use std::sync::Arc;

use super::{QueueConfig, QueueSource};
use crate::{
    broker,
    error::{Error, Result},
    mapping::{Output, collect_table_patterns},
    model::Format,
    source::{OpenedSource, Setting, SourceCatalog, SourceConfig, SourceConnector, SourceContext, SourceSettings},
    util::Schedule,
};

const FORMAT_HELP: &str = r#"set format = "canal", "debezium", "maxwell" or "json" to match the messages in the queue"#;

pub struct QueueConnector;

impl SourceConnector for QueueConnector {
    fn name(&self) -> &'static str {
        "broker"
    }

    fn url_schemes(&self) -> &'static [&'static str] {
        broker::SCHEMES
    }

    fn setting_names(&self) -> &'static [&'static str] {
        &["queue", "format", "database", "schedule"]
    }

    fn validate_settings(&self, settings: &SourceSettings) -> Result<()> {
        QueueSettings::parse(settings).map(drop)
    }

    fn resolve_default_database(&self, config: &SourceConfig<'_>) -> Result<Option<String>> {
        match QueueSettings::require(config.settings)? {
            // A `json` message does not name a database.
            QueueSettings { database: None, format: Format::Json, .. } => Ok(Some("queue".into())),
            QueueSettings { database, .. } => Ok(database),
        }
    }

    fn check_output(&self, output: &Output) -> Result<()> {
        if output.query().is_some() || output.has_joins() {
            return Err(Error::configuration("a query, a lookup or an embed reads MySQL, and the source is a broker")
                .with_help("move the mapping to a deployment with a MySQL source")
                .with_location(output.location.clone()));
        }
        if let (true, Some(location)) = (output.warm, &output.warm_location) {
            return Err(Error::configuration("`warm = true` has no effect, because a broker has no rows to load")
                .with_help("remove `warm`; to load existing rows, publish them to the queue")
                .with_location(location.clone()));
        }
        Ok(())
    }

    fn open(&self, config: &SourceConfig<'_>, context: SourceContext<'_>) -> Result<OpenedSource> {
        let QueueSettings { queue, format, schedule, .. } = QueueSettings::require(config.settings)?;
        let source = QueueSource::new(QueueConfig {
            broker: broker::open(&config.url, config.stall_timeout)?,
            queue,
            group: format!("replicate-{}", context.deployment_name),
            format,
            schedule: if context.is_service { schedule } else { None },
            tables: collect_table_patterns(&context.table_outputs),
            outputs: context.table_outputs.into(),
            reject_messages: context.reject_messages,
        });
        Ok(OpenedSource { table_source: Arc::new(source), create_query_source: None, installer: None })
    }

    fn open_catalog(&self, _config: &SourceConfig<'_>) -> Result<Box<dyn SourceCatalog>> {
        Err(Error::configuration("`init` needs a MySQL source")
            .with_help("a broker has no schema to read: write its mappings manually, as docs/sources.md shows"))
    }
}

struct QueueSettings {
    queue: String,
    format: Format,
    /// The database of the tables that mappings name without a database.
    database: Option<String>,
    schedule: Option<Schedule>,
}

impl QueueSettings {
    /// Returns `None` if `settings` has none of this connector's settings.
    fn parse(settings: &SourceSettings) -> Result<Option<Self>> {
        let Some(queue) = settings.get("queue") else {
            let Some(setting) = settings.find_first(QueueConnector.setting_names()) else { return Ok(None) };
            let help = "add the `queue` to read, or remove it";
            return Err(setting.build_error("this setting applies only to a broker", help));
        };
        if let Some(mode) = settings.get("mode") {
            return Err(mode.build_error("`queue` and `mode` are mutually exclusive", "remove one of them"));
        }
        let format =
            settings.get("format").ok_or_else(|| queue.build_error("the queue has no `format`", FORMAT_HELP))?;
        Ok(Some(Self {
            queue: queue.value.clone(),
            format: parse_format(format)?,
            database: settings.get_value("database"),
            schedule: settings.get("schedule").map(parse_schedule).transpose()?,
        }))
    }

    /// Like `parse`, but fails if no queue is named.
    fn require(settings: &SourceSettings) -> Result<Self> {
        Self::parse(settings)?.ok_or_else(|| {
            Error::configuration("the source is a broker, and no queue is named")
                .with_help("add `queue` and `format` to [source] in replicate.toml")
        })
    }
}

fn parse_format(setting: &Setting) -> Result<Format> {
    setting.value.parse().map_err(|_| setting.build_error("unknown `format`", FORMAT_HELP))
}

fn parse_schedule(setting: &Setting) -> Result<Schedule> {
    Schedule::parse(&setting.value)
        .map_err(|reason| setting.build_error(format!("`schedule` is not valid: {reason}"), Schedule::HELP))
}
