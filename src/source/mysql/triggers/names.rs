//! The names and comments by which a deployment's status tables and triggers are recognized. They are a stored format.
//!
//! | Format | Status tables | Triggers |
//! |---|---|---|
//! | 1 | The *base table*, for the changes of all tables | `replicate_EVENT_HASH` |
//! | 2 | `BASE_TABLE_HASH`, one for each table | `replicate_EVENT_OWNER_HASH[_PREDECESSOR]` |
//!
//! The base table also exists in format 2, where it stays empty and reserves its name for one deployment.

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    error::{Error, Result},
    model::TableName,
};

/// The name of the default deployment's base table. Other deployments append their name to it.
pub const DEFAULT_STATUS_TABLE: &str = "_replicate_changes";
const FORMAT_VERSION: u32 = 2;
/// These three lengths and two separators add up to the 64 characters that a table name may have.
const MAX_BASE_CHARS: usize = 30;
const MAX_TABLE_CHARS: usize = 20;
const HASH_DIGITS: usize = 12;
const SHORT_HASH_DIGITS: usize = 8;
/// Ends the comment of a status table that was created while the triggers of format 1 still recorded every change.
pub const MIGRATED_SUFFIX: &str = ", migrated";

/// Generates the names of one deployment's status tables and triggers.
#[derive(Clone)]
pub struct ObjectNames {
    pub base_table: TableName,
    pub deployment: String,
}

impl ObjectNames {
    /// Distinguishes this deployment's objects from those of all others on the server.
    fn owner_id(&self) -> String {
        format_hash(&self.base_table.to_string().to_lowercase(), SHORT_HASH_DIGITS)
    }

    /// Returns the name of the status table for `table`. It is lowercase, so that no server changes it.
    pub fn name_status_table(&self, table: &TableName, engine: &str) -> TableName {
        let prefix = build_status_table_prefix(&self.base_table.table);
        let label: String = table.table.chars().filter(is_plain_char).take(MAX_TABLE_CHARS).collect();
        let hash =
            format_hash(&format!("{}\0{}\0{}\0{engine}", self.owner_id(), table.database, table.table), HASH_DIGITS);
        TableName::new(&self.base_table.database, format!("{prefix}{}_{hash}", label.to_lowercase()))
    }

    pub fn build_base_comment(&self) -> String {
        format!("replicate 1: changes that the deployment {} has still to copy", self.deployment)
    }

    /// Builds the comment of a new status table. Its timestamp differs from that of any table that it replaces.
    pub fn build_status_comment(&self, is_migrated: bool) -> String {
        let suffix = if is_migrated { MIGRATED_SUFFIX } else { "" };
        format!("replicate {FORMAT_VERSION}: {}{}{suffix}", self.build_owner_text(), jiff::Timestamp::now())
    }

    fn build_owner_text(&self) -> String {
        format!("pending changes of the deployment {} ({}), defined ", self.deployment, self.owner_id())
    }

    /// Returns whether `table`, which has `comment`, is one of this deployment's status tables of format 2.
    pub fn owns_status_table(&self, table: &TableName, comment: &str) -> Result<bool> {
        let Some((version, text)) = parse_comment(comment) else { return Ok(false) };
        let is_owned = text.starts_with(&self.build_owner_text());
        if is_owned && version > FORMAT_VERSION {
            return Err(Error::unsupported_version(format!("the status table {table}"), version, FORMAT_VERSION));
        }
        Ok(is_owned)
    }

    /// Fails unless `comment` marks the base table as this deployment's. Two deployments that shared it would consume
    /// each other's rows.
    pub fn check_base_comment(&self, comment: &str) -> Result<()> {
        let Self { base_table, deployment } = self;
        match parse_comment(comment) {
            _ if comment == self.build_base_comment() => Ok(()),
            Some((version, _)) if version > FORMAT_VERSION => {
                Err(Error::unsupported_version(format!("the status table {base_table}"), version, FORMAT_VERSION))
            }
            _ => Err(Error::configuration(format!(
                "{base_table} is not the status table of the deployment `{deployment}`"
            ))
            .with_help(
                "set another `status_table` in [source], or `select` and `acknowledge` for a user-defined table",
            )),
        }
    }

    /// Returns how the name of each of this deployment's triggers of format 2 for `event` starts.
    pub fn build_trigger_prefix(&self, event: &str) -> String {
        format!("replicate_{}_{}_", event.to_lowercase(), self.owner_id())
    }

    /// Returns the name of the trigger with `body`, without the suffix that names its predecessor.
    pub fn name_trigger(&self, event: &str, body: &str) -> String {
        format!("{}{}", self.build_trigger_prefix(event), format_hash(body, HASH_DIGITS))
    }
}

/// Returns the id of the trigger that was created at `creation_time`. The name of its successor ends with this id.
pub fn derive_trigger_id(creation_time: &str) -> String {
    format_hash(creation_time, SHORT_HASH_DIGITS)
}

/// Returns the hash at the end of `status_table`, which no server rewrites when it reports a trigger's body.
pub fn get_status_table_hash(status_table: &TableName) -> &str {
    status_table.table.rsplit('_').next().unwrap_or_default()
}

/// Returns whether `name` may be a status table of a deployment with a default name, or with the base table `base_name`.
pub fn is_status_table_name(name: &str, base_name: &str) -> bool {
    let is_hash = |text: &str| text.len() == HASH_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let has_hash = name.rsplit('_').next().is_some_and(is_hash);
    name.starts_with(DEFAULT_STATUS_TABLE)
        || name == base_name
        || (has_hash && name.starts_with(&build_status_table_prefix(base_name)))
}

pub fn build_status_table_prefix(base_name: &str) -> String {
    let base: String = base_name.to_lowercase().chars().take(MAX_BASE_CHARS).collect();
    format!("{base}_")
}

/// Splits a status table's comment into its format version and the remaining text.
fn parse_comment(comment: &str) -> Option<(u32, &str)> {
    let (version, text) = comment.strip_prefix("replicate ")?.split_once(": ")?;
    Some((version.parse().ok()?, text))
}

fn is_plain_char(character: &char) -> bool {
    character.is_ascii_alphanumeric() || *character == '_'
}

fn format_hash(text: &str, digit_count: usize) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))[..digit_count].to_owned()
}
