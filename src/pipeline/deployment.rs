//! Combines the settings and the mappings into one `PipelineSpec` per pipeline.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{PipelineSpec, Sources};
use crate::{
    config::{Settings, redact_credentials},
    connectors,
    error::{Error, Result},
    mapping::Output,
    model::{PipelineId, PipelineKind},
    observe::PipelineMetrics,
    sink::{Target, TargetConfig, TargetContext},
    state::LaneFiles,
    util::find_closest_match,
};

pub struct Deployment {
    pub name: String,
    pub state_dir: PathBuf,
    /// Includes the pipelines of targets that no mapping uses, because those targets may hold retired outputs.
    pub pipelines: Vec<Arc<PipelineSpec>>,
}

impl Deployment {
    pub fn load(settings: &Settings, mappings_dir: &Path, state_dir: &Path) -> Result<Self, Vec<Error>> {
        let sources = Sources::load(settings, mappings_dir, state_dir)?;
        let mut errors: Vec<_> =
            sources.outputs.iter().filter_map(|output| check_target_exists(settings, output)).collect();
        let supports_snapshot = sources.table_source().capabilities().snapshots.is_supported();
        errors.extend(settings.audit.check_source(supports_snapshot).err());
        let mut pipelines: Vec<Arc<PipelineSpec>> = Vec::new();
        let kinds = [PipelineKind::Changes, PipelineKind::Queries];
        for (kind, (target, target_settings)) in
            kinds.into_iter().flat_map(|kind| settings.targets.iter().map(move |target| (kind, target)))
        {
            let id = PipelineId::new(&settings.name, target, kind);
            let belongs_to_pipeline = |output: &&Arc<Output>| {
                output.target == *target && output.query().is_some() == (kind == PipelineKind::Queries)
            };
            let outputs: Vec<_> = sources.outputs.iter().filter(belongs_to_pipeline).cloned().collect();
            let source = match kind {
                PipelineKind::Changes => Some(sources.table_source()),
                PipelineKind::Queries => sources.create_query_source(&outputs),
            };
            let (Some(url), Some(source)) = (target_settings.url.clone(), source) else { continue };
            let stall_timeout = settings.stall_timeout;
            let connector_settings = target_settings.connector_settings.clone();
            let pipeline_id = id.clone();
            let lane_outputs = outputs.clone();
            let owned_state_dir = state_dir.to_owned();
            let open_target = Arc::new(move |slot| {
                let config = TargetConfig {
                    url: &url.clone()?,
                    settings: &connector_settings,
                    state_dir: &owned_state_dir,
                    context: TargetContext { pipeline_id: pipeline_id.with_consumer_slot(slot), stall_timeout },
                };
                open_target(config, &lane_outputs)
            });
            match open_target(0) {
                Err(_) if outputs.is_empty() => {}
                Err(error) => errors.push(error),
                Ok(target) => pipelines.push(Arc::new(PipelineSpec {
                    files: LaneFiles::new(state_dir, &id),
                    id,
                    outputs,
                    source,
                    shared_consumer: match kind {
                        PipelineKind::Changes => sources.shared_consumer.clone(),
                        PipelineKind::Queries => None,
                    },
                    default_database: sources.database.clone(),
                    target,
                    open_target,
                    state_dir: state_dir.to_owned(),
                    stall_timeout,
                    max_rows_per_second: settings.max_rows_per_second,
                    audit: if supports_snapshot && kind == PipelineKind::Changes {
                        settings.audit.settings
                    } else {
                        None
                    },
                    metrics: PipelineMetrics::default(),
                })),
            }
        }
        errors.dedup_by(|a, b| a.full_message() == b.full_message());
        let deployment = Self { name: settings.name.clone(), state_dir: state_dir.to_owned(), pipelines };
        if errors.is_empty() { Ok(deployment) } else { Err(errors) }
    }

    /// Returns the pipelines that have at least one output.
    pub fn active_pipelines(&self) -> Vec<Arc<PipelineSpec>> {
        self.pipelines.iter().filter(|pipeline| !pipeline.outputs.is_empty()).cloned().collect()
    }

    /// Fails unless the source of every pipeline supports snapshot reads.
    pub fn require_snapshot_support(&self) -> Result<&Self> {
        for pipeline in &self.pipelines {
            pipeline.source.capabilities().snapshots.require()?;
        }
        Ok(self)
    }

    /// Fails if a lane of a shared consumer has no pipeline, because its target would miss acknowledged changes.
    pub fn require_all_shared_lanes(self) -> Result<Self> {
        let mut lanes = self
            .active_pipelines()
            .into_iter()
            .flat_map(|pipeline| {
                pipeline.shared_consumer.as_ref().map(|shared_consumer| shared_consumer.lane_names.clone())
            })
            .flatten();
        match lanes.find(|lane| self.pipelines.iter().all(|pipeline| pipeline.id.name() != *lane)) {
            Some(lane) => Err(Error::configuration(format!(
                "the source discards acknowledged changes, so the excluded target `{lane}` would miss them"
            ))
            .with_help(
                "omit --target, or give each target a separate deployment and a separate queue or status table",
            )),
            None => Ok(self),
        }
    }

    /// Retains only the pipelines that write to `targets`. An empty list retains all pipelines.
    pub fn retain_targets(mut self, targets: &[String]) -> Result<Self> {
        let active_pipelines = self.active_pipelines();
        if let Some(unknown_target) =
            targets.iter().find(|name| active_pipelines.iter().all(|pipeline| pipeline.id.target != **name))
        {
            let target_names: BTreeSet<_> =
                active_pipelines.iter().map(|pipeline| pipeline.id.target.as_str()).collect();
            let target_names: Vec<_> = target_names.into_iter().collect();
            return Err(Error::configuration(format!(
                "no mapping uses a target `{}`",
                redact_credentials(unknown_target)
            ))
            .with_help(format!("the mappings use these targets: {}", target_names.join(", "))));
        }
        self.pipelines.retain(|pipeline| targets.is_empty() || targets.contains(&pipeline.id.target));
        Ok(self)
    }
}

fn check_target_exists(settings: &Settings, output: &Output) -> Option<Error> {
    let name = &output.target;
    let error = match settings.targets.get(name) {
        Some(target) if target.url.is_some() => return None,
        Some(target) if target.has_url_flag => Error::configuration(format!("there is no URL for target `{name}`"))
            .with_help(format!(
                "set --{name} URL, REPLICATE_{}, or [targets.{name}] url in replicate.toml",
                name.to_uppercase()
            )),
        _ => {
            let add_target_help = format!("add [targets.{name}] with a url to replicate.toml");
            let help = match find_closest_match(name, settings.targets.keys().map(String::as_str)) {
                Some(closest_name) => format!("did you mean `{closest_name}`? Otherwise {add_target_help}"),
                None => add_target_help,
            };
            Error::configuration(format!("there is no target `{name}`")).with_help(help)
        }
    };
    Some(error.with_location(output.location.clone()))
}

/// Opens the target of `config` with the sink that its URL selects. Fails if that sink does not support one of
/// `outputs` or one of the settings.
fn open_target(config: TargetConfig, outputs: &[Arc<Output>]) -> Result<Arc<dyn Target>> {
    let name = &config.context.pipeline_id.name();
    let sink = connectors::find_sink(name, config.url)?;
    if let Some(output) = outputs.iter().find(|output| output.section.name() != sink.name()) {
        return Err(build_scheme_mismatch_error(name, output));
    }
    if let Some(setting) = config.settings.keys().find(|setting| !sink.setting_names().contains(&setting.as_str())) {
        let message = format!("target `{name}` has a `{setting}`, which {} targets do not support", sink.name());
        return Err(Error::configuration(message).with_help(format!("remove `{setting}`")));
    }
    sink.open_target(config)
}

fn build_scheme_mismatch_error(target_name: &str, output: &Output) -> Error {
    let section = output.section.name();
    let matching_sinks = connectors::SINK_CONNECTORS.iter().filter(|sink| sink.name() == section);
    let schemes: Vec<_> = matching_sinks.flat_map(|sink| sink.url_schemes()).copied().collect();
    let schemes = schemes.join(":// or ");
    Error::configuration(format!(
        "the URL scheme of target `{target_name}` is incompatible with a [[{section}]] output"
    ))
    .with_location(output.location.clone())
    .with_help(format!("use a URL that starts with {schemes}://, or assign the output to another target"))
}
