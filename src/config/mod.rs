//! Loads the settings from `replicate.toml`. Flags and environment variables take precedence over the file.

mod audit;
mod source;
mod target;
mod url;
mod variables;

use std::{
    collections::BTreeMap,
    io::{self, Read},
    num::NonZeroU64,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

pub use self::{audit::AuditSettings, target::TargetSettings, url::redact_credentials};
use self::{
    audit::{AuditConfig, AuditSection},
    source::{SourceSection, validate_source_settings},
    target::TargetSection,
    url::{UrlOrigin, expand_references},
    variables::{expand_table, resolve_reference},
};
use crate::{
    error::{Error, Location, Result},
    source::SourceSettings,
};

const DEFAULT_CONFIG_FILE: &str = "replicate.toml";
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 64;
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_STALL_TIMEOUT: Duration = Duration::from_millis(100);
/// The no-break space and curly quotes that web pages and word processors substitute for ASCII spaces and quotes.
const TYPOGRAPHIC_CHARS: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];

/// Settings from command-line flags and environment variables.
#[derive(Default)]
pub struct Overrides {
    pub config: Option<PathBuf>,
    pub name: Option<String>,
    pub source: Option<String>,
    /// One entry for each target that has a URL flag, keyed by target name.
    pub target_urls: BTreeMap<&'static str, Option<String>>,
    pub stall_timeout: Option<Duration>,
    pub max_rows_per_second: Option<NonZeroU64>,
}

pub struct Settings {
    pub name: String,
    pub stall_timeout: Duration,
    pub max_rows_per_second: Option<NonZeroU64>,
    /// The source URL. An error in resolving it is deferred until a command needs the URL.
    pub source: Option<Result<String>>,
    pub source_settings: SourceSettings,
    /// Overrides for the values in each query's `params`.
    pub query_params: BTreeMap<String, String>,
    /// Whether the process is the long-running service, as opposed to a one-off command.
    pub is_service: bool,
    pub targets: BTreeMap<String, TargetSettings>,
    pub audit: AuditConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ConfigFile {
    name: Option<String>,
    source: SourceSection,
    targets: BTreeMap<String, TargetSection>,
    warm: WarmSection,
    audit: Option<Spanned<AuditSection>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WarmSection {
    max_rows_per_second: Option<NonZeroU64>,
}

impl Settings {
    pub fn load(overrides: Overrides) -> Result<Self> {
        let path = overrides.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG_FILE));
        let text = match read_text(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && overrides.config.is_none() => String::new(),
            text => text.map_err(|error| {
                Error::configuration(format!("cannot read {}: {error}", path.display()))
                    .with_help("--config names a TOML file, saved as UTF-8")
            })?,
        };
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let locate = |offset| Location::from_offset(path.display(), &text, offset);
        let convert_error = |error: toml::de::Error| {
            let location = locate(error.span().map_or(0, |span| span.start));
            let help = if text.lines().nth(location.line - 1).is_some_and(|line| line.contains(TYPOGRAPHIC_CHARS)) {
                "the line has a no-break space or a curly quote; TOML needs plain spaces and straight quotes"
            } else {
                "docs/configuration.md lists the settings"
            };
            Error::configuration(redact_credentials(error.message().trim())).with_location(location).with_help(help)
        };
        let mut document = DeTable::parse(&text).map_err(convert_error)?;
        expand_table(document.get_mut(), &locate)?;
        let file = ConfigFile::deserialize(Deserializer::from(document)).map_err(convert_error)?;

        let resolve_url = |url: &str, origin| expand_references(url.trim(), origin, resolve_reference);
        let select_url = |flag: Option<String>, file_url: Option<Spanned<String>>| match (flag, file_url) {
            (Some(url), _) if !url.trim().is_empty() => Some(resolve_url(&url, UrlOrigin::FlagOrEnvironment)),
            (_, url) => url.map(|url| {
                resolve_url(url.get_ref(), UrlOrigin::File)
                    .map_err(|error| error.with_location(locate(url.span().start)))
            }),
        };
        let mut target_sections = file.targets;
        let mut url_flags = overrides.target_urls;
        for name in url_flags.keys() {
            target_sections.entry((*name).into()).or_default();
        }
        let mut targets = BTreeMap::new();
        for (name, target) in target_sections {
            let url_flag = url_flags.remove(name.as_str());
            let settings = TargetSettings {
                has_url_flag: url_flag.is_some(),
                url: select_url(url_flag.flatten(), target.url),
                connector_settings: target.connector_settings,
            };
            targets.insert(validate_name("target", &name)?, settings);
        }
        let source_settings = file.source.to_settings(locate);
        let source = select_url(overrides.source, file.source.url);
        validate_source_settings(source.as_ref().and_then(|url| url.as_deref().ok()), &source_settings)?;
        Ok(Self {
            name: validate_name("deployment", &overrides.name.or(file.name).unwrap_or_else(|| "default".into()))?,
            stall_timeout: overrides.stall_timeout.unwrap_or(DEFAULT_STALL_TIMEOUT).max(MIN_STALL_TIMEOUT),
            max_rows_per_second: overrides.max_rows_per_second.or(file.warm.max_rows_per_second),
            source,
            source_settings,
            query_params: BTreeMap::new(),
            is_service: false,
            audit: AuditConfig::parse(file.audit, locate)?,
            targets,
        })
    }
}

/// Reads the file at `path` as UTF-8, or as UTF-16 if it starts with a UTF-16 byte-order mark.
fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("the file is larger than 1 MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (text, _, true) => {
            let line = text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() + 1;
            Err(io::Error::other(format!("line {line} is not UTF-8")))
        }
    }
}

/// Returns the trimmed `name`. Its length and characters are restricted because it becomes part of keys and file names.
fn validate_name(kind: &str, name: &str) -> Result<String> {
    let name = name.trim();
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c)) {
        Ok(name.to_owned())
    } else {
        Err(Error::configuration(format!("`{}` is not a valid {kind} name", redact_credentials(name)))
            .with_help(format!("use up to {MAX_NAME_BYTES} letters, digits, `-`, `_` and `.`")))
    }
}
