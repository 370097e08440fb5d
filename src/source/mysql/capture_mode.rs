//! Parses the `[source]` settings that determine how changes are captured from MySQL.

use std::time::Duration;

use super::triggers::{DEFAULT_STATUS_TABLE, ObjectNames, StatusTable};
use crate::{
    error::{Error, Result},
    model::TableName,
    source::{Setting, SourceSettings},
};

pub const SETTING_NAMES: &[&str] = &["mode", "status_table", "poll", "select", "acknowledge"];
const TRIGGER_SETTING_NAMES: &[&str] = &["status_table", "poll", "select", "acknowledge"];
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub enum CaptureMode {
    Binlog,
    Triggers(TriggerSettings),
}

pub struct TriggerSettings {
    pub status_table_name: Option<String>,
    pub poll_interval: Duration,
    external_table: Option<StatusTable>,
}

impl CaptureMode {
    pub fn parse(settings: &SourceSettings) -> Result<Self> {
        if let Some(mode) = settings.get("mode") {
            match mode.value.to_lowercase().as_str() {
                "binlog" => {}
                "triggers" => return TriggerSettings::parse(settings).map(Self::Triggers),
                _ => {
                    let help = r#"use "binlog" or "triggers"; omit `mode` for a broker"#;
                    return Err(mode.build_error("unknown `mode`", help));
                }
            }
        }
        if let Some(setting) = settings.find_first(TRIGGER_SETTING_NAMES) {
            let help = r#"add mode = "triggers", or remove it"#;
            return Err(setting.build_error("this setting applies only to polling", help));
        }
        Ok(Self::Binlog)
    }
}

impl TriggerSettings {
    fn parse(settings: &SourceSettings) -> Result<Self> {
        if let (Some(status_table), Some(_)) = (settings.get("status_table"), settings.get("select")) {
            let message = "`status_table` has no effect, because `select` reads your own status table";
            return Err(status_table.build_error(message, "remove `status_table`"));
        }
        Ok(Self {
            status_table_name: settings.get_value("status_table"),
            external_table: parse_external_table(settings)?,
            poll_interval: settings.get("poll").map_or(Ok(DEFAULT_POLL_INTERVAL), parse_poll_interval)?,
        })
    }

    /// Returns the status table of `deployment`. `default_database` is the database in the source's URL.
    pub fn resolve_status_table(&self, deployment: &str, default_database: Option<&str>) -> Result<StatusTable> {
        if let Some(external_table) = &self.external_table {
            return Ok(external_table.clone());
        }
        let build_managed =
            |base_table| StatusTable::Managed(ObjectNames { base_table, deployment: deployment.to_owned() });
        let configured_name = self.status_table_name.as_deref();
        if let Some((database, table)) = configured_name.and_then(|name| name.split_once('.')) {
            return Ok(build_managed(TableName::new(database, table)));
        }
        let database = default_database.ok_or_else(|| {
            Error::configuration("the status table has no database")
                .with_help(r#"end the source's URL with /database, or set status_table = "database.table" in [source]"#)
        })?;
        let default_name = match deployment {
            "default" => DEFAULT_STATUS_TABLE.to_owned(),
            _ => format!("{DEFAULT_STATUS_TABLE}_{deployment}"),
        };
        Ok(build_managed(TableName::new(database, configured_name.unwrap_or(&default_name))))
    }
}

fn parse_external_table(settings: &SourceSettings) -> Result<Option<StatusTable>> {
    const HELP: &str = "an external status table requires `select`, and an `acknowledge` that contains :ids once";
    match (settings.get("select"), settings.get("acknowledge")) {
        (None, None) => Ok(None),
        (Some(setting), None) | (None, Some(setting)) => Err(setting.build_error("a statement is missing", HELP)),
        (_, Some(acknowledge)) if acknowledge.value.matches(":ids").count() != 1 => {
            Err(acknowledge.build_error("`acknowledge` must contain :ids exactly once", HELP))
        }
        (Some(select), Some(acknowledge)) => {
            Ok(Some(StatusTable::External { select: select.value.clone(), acknowledge: acknowledge.value.clone() }))
        }
    }
}

fn parse_poll_interval(setting: &Setting) -> Result<Duration> {
    match humantime::parse_duration(&setting.value) {
        Ok(interval) if !interval.is_zero() => Ok(interval),
        _ => Err(setting.build_error("`poll` is not a positive duration", r#"use a value such as "200ms" or "5s""#)),
    }
}
