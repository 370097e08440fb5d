//! Stores what is known about each table in the state directory, so that a change is noticed across a restart.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{installation::CaptureId, sample::Sample};
use crate::{
    error::{Error, Result},
    model::TableName,
    util::{read_if_exists, replace_file},
};

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    /// `None` if no managed trigger records the table's changes.
    pub capture_id: Option<CaptureId>,
    pub sample: Sample,
    pub refresh: RefreshState,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefreshState {
    NotNeeded,
    /// Changes are missing for a reason that persists, so refreshes are spaced out.
    Deferred,
    /// Every batch reports the table as stale until one is acknowledged.
    Due,
}

#[derive(Serialize, Deserialize)]
struct StoredStates<T> {
    version: u32,
    tables: T,
}

pub struct TableStates {
    path: PathBuf,
    pub tables: BTreeMap<TableName, TableState>,
    /// Whether `tables` differs from the file.
    pub is_dirty: bool,
    /// Whether the file could not be parsed, so that anything may have happened to any table.
    pub is_damaged: bool,
}

impl TableStates {
    pub fn load(path: &Path) -> Result<Self> {
        let mut states = Self { path: path.to_owned(), tables: BTreeMap::new(), is_dirty: false, is_damaged: false };
        let Some(bytes) = read_if_exists(path)? else { return Ok(states) };
        if let Ok(StoredStates::<serde::de::IgnoredAny> { version, .. }) = serde_json::from_slice(&bytes)
            && version > FORMAT_VERSION
        {
            return Err(Error::unsupported_version(path.display(), version, FORMAT_VERSION));
        }
        match serde_json::from_slice::<StoredStates<Vec<(TableName, TableState)>>>(&bytes) {
            Ok(stored) => states.tables.extend(stored.tables),
            Err(_) => {
                tracing::warn!("{} is damaged, so all tables are refreshed", path.display());
                states.is_damaged = true;
            }
        }
        Ok(states)
    }

    pub fn save_if_dirty(&mut self) -> Result<()> {
        if self.is_dirty {
            let stored = StoredStates { version: FORMAT_VERSION, tables: Vec::from_iter(&self.tables) };
            replace_file(&self.path, &serde_json::to_vec(&stored).expect("table states serialize to JSON"))?;
            self.is_dirty = false;
        }
        Ok(())
    }
}
