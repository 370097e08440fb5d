//! Reads the `[audit]` table of `replicate.toml`.

use std::{num::NonZeroU64, time::Duration};

use serde::Deserialize;
use toml::Spanned;

use crate::error::{Error, Location, Result};

const DEFAULT_INTERVAL: Duration = Duration::from_hours(6);
const DEFAULT_MAX_ROWS_PER_SECOND: NonZeroU64 = NonZeroU64::new(2_000).unwrap();

#[derive(Clone, Copy)]
pub struct AuditSettings {
    /// The time between the starts of two passes over one output.
    pub interval: Duration,
    pub max_rows_per_second: NonZeroU64,
}

pub struct AuditConfig {
    /// `None` if the audit is off.
    pub settings: Option<AuditSettings>,
    /// The location of the `[audit]` table, if the file has one.
    location: Option<Location>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditSection {
    interval: Option<Spanned<String>>,
    max_rows_per_second: Option<NonZeroU64>,
}

impl AuditConfig {
    /// `locate` converts a byte offset in the file into a location for error messages.
    pub fn parse(section: Option<Spanned<AuditSection>>, locate: impl Fn(usize) -> Location) -> Result<Self> {
        let location = section.as_ref().map(|section| locate(section.span().start));
        let AuditSection { interval, max_rows_per_second } = section.map(Spanned::into_inner).unwrap_or_default();
        let interval = match interval {
            Some(text) => {
                parse_interval(text.get_ref()).map_err(|error| error.with_location(locate(text.span().start)))?
            }
            None => Some(DEFAULT_INTERVAL),
        };
        let max_rows_per_second = max_rows_per_second.unwrap_or(DEFAULT_MAX_ROWS_PER_SECOND);
        Ok(Self { settings: interval.map(|interval| AuditSettings { interval, max_rows_per_second }), location })
    }

    /// Fails if the file asks for an audit, although the source's rows cannot be read.
    pub fn check_source(&self, supports_snapshot: bool) -> Result<()> {
        match &self.location {
            Some(location) if self.settings.is_some() && !supports_snapshot => {
                Err(Error::configuration("[audit] has no effect, because the source has no rows to compare with")
                    .with_location(location.clone())
                    .with_help("remove [audit]; a source that only delivers messages cannot be audited"))
            }
            _ => Ok(()),
        }
    }
}

/// Returns `None` for `off`.
fn parse_interval(text: &str) -> Result<Option<Duration>> {
    // `humantime` parses the unit `M` as months, although the author may have meant minutes.
    let text = text.trim().to_lowercase();
    match humantime::parse_duration(&text) {
        _ if text == "off" => Ok(None),
        Ok(interval) if !interval.is_zero() => Ok(Some(interval)),
        _ => Err(Error::configuration("`interval` in [audit] is not a positive duration")
            .with_help(r#"write a duration such as "30m" or "6h", or "off" to disable the audit"#)),
    }
}
