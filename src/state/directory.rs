//! Stores a lane's source identity and owned outputs on local disk, so that they survive a flush of the target.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    checkpoint::{FORMAT_VERSION, check_version},
    local_index::LocalIndex,
};
use crate::{
    error::{Error, Result},
    model::{OutputRecord, PipelineId, Position},
    util::{map_io_error, open_lock_file, read_if_exists, replace_file},
};

const PREVIOUS_STATES_EXTENSION: &str = "previous";

/// The contents of a lane's state file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalState {
    pub version: u32,
    /// Identifies this state directory in the target's lease.
    #[serde(rename = "instance")]
    pub instance_id: String,
    pub source_address: String,
    pub target_address: String,
    /// A position that the lane has reached, not necessarily the latest. It identifies the source's history.
    pub position: Position,
    pub database: Option<String>,
    #[serde(deserialize_with = "super::output_records::deserialize_output_records")]
    pub outputs: Arc<BTreeMap<String, OutputRecord>>,
}

/// The states that a lane saved before its target's key prefix changed. `purge` finds the old entries through them.
#[derive(Serialize, Deserialize)]
struct PreviousStates {
    version: u32,
    states: Vec<LocalState>,
}

#[derive(Clone)]
pub struct LaneFiles {
    dir: PathBuf,
    file_stem: String,
}

impl LaneFiles {
    pub fn new(dir: &Path, pipeline_id: &PipelineId) -> Self {
        // A state directory serves one consumer slot at a time, so its files do not depend on the slot.
        Self { dir: dir.to_owned(), file_stem: pipeline_id.with_consumer_slot(0).file_stem() }
    }

    fn build_path(&self, extension: &str) -> PathBuf {
        self.dir.join(format!("{}.{extension}", self.file_stem))
    }

    pub fn load_state(&self) -> Result<Option<LocalState>> {
        load_json(&self.build_path("json"))
    }

    pub fn save_state(&self, local_state: &LocalState) -> Result<()> {
        debug_assert_eq!(local_state.version, FORMAT_VERSION);
        replace_file(
            &self.build_path("json"),
            &serde_json::to_vec_pretty(local_state).expect("local state serializes to JSON"),
        )
    }

    /// Returns a new handle to the lane's local index. The caller must hold the lane's lock while it uses it.
    pub fn create_index_handle(&self) -> LocalIndex {
        LocalIndex::new(self.build_path("index"))
    }

    /// Copies the saved state to the list of previous states. Call it before the state of another target replaces it.
    pub fn archive_state(&self) -> Result<()> {
        self.save_previous_states(self.list_states()?)
    }

    /// Returns the latest state of each target address that is saved or archived.
    pub fn list_states(&self) -> Result<Vec<LocalState>> {
        let current_state = self.load_state()?;
        let mut states = self.load_previous_states()?;
        if let Some(current_state) = current_state {
            states.retain(|state| state.target_address != current_state.target_address);
            states.push(current_state);
        }
        Ok(states)
    }

    /// Deletes the record of the outputs that the lane has owned at `target_address`.
    pub fn delete_state(&self, target_address: &str) -> Result<()> {
        let mut previous_states = self.load_previous_states()?;
        previous_states.retain(|state| state.target_address != target_address);
        self.save_previous_states(previous_states)?;
        match self.load_state()? {
            // The file is kept for its `instance_id`.
            Some(state) if state.target_address == target_address => {
                self.save_state(&LocalState { outputs: Arc::default(), ..state })
            }
            _ => Ok(()),
        }
    }

    fn load_previous_states(&self) -> Result<Vec<LocalState>> {
        let previous_states: Option<PreviousStates> = load_json(&self.build_path(PREVIOUS_STATES_EXTENSION))?;
        Ok(previous_states.map(|previous_states| previous_states.states).unwrap_or_default())
    }

    fn save_previous_states(&self, states: Vec<LocalState>) -> Result<()> {
        let json = serde_json::to_vec_pretty(&PreviousStates { version: FORMAT_VERSION, states });
        replace_file(&self.build_path(PREVIOUS_STATES_EXTENSION), &json.expect("local state serializes to JSON"))
    }

    /// Returns `None` while another process holds the lane's lock. The lock is released when the returned file is
    /// dropped or the process exits.
    pub fn try_lock(&self) -> Result<Option<File>> {
        let file = open_lock_file(&self.build_path("lock"))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(map_io_error(&self.build_path("lock"), &error)),
        }
    }
}

fn load_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = read_if_exists(path)? else { return Ok(None) };
    check_version(&bytes, path.display())?;
    serde_json::from_slice(&bytes).map_err(|error| {
        Error::fatal(format!("{} is corrupt: {error}", path.display()))
            .with_help("delete the file; it will be recreated")
    })
}

/// Stores the sequence number of the last batch that a deployment has acknowledged to its source. A target whose
/// checkpoint has a lower number was rolled back.
pub struct AckLog(PathBuf);

#[derive(Serialize, Deserialize)]
struct AckRecord {
    version: u32,
    #[serde(rename = "parcel")]
    sequence: u64,
}

impl AckLog {
    pub fn new(dir: &Path, deployment: &str) -> Self {
        Self(dir.join(format!("{deployment}.acknowledged")))
    }

    /// Returns the last saved sequence number, or 0 if there is none.
    pub fn load_sequence(&self) -> Result<u64> {
        let Some(bytes) = read_if_exists(&self.0)? else { return Ok(0) };
        check_version(&bytes, self.0.display())?;
        // A power failure can leave the file empty.
        Ok(serde_json::from_slice(&bytes).map_or(0, |AckRecord { sequence, .. }| sequence))
    }

    /// Overwrites the file in place without syncing, because it is small, has a constant length and changes per batch.
    pub fn save_sequence(&self, sequence: u64) -> Result<()> {
        let json =
            serde_json::to_vec(&AckRecord { version: FORMAT_VERSION, sequence }).expect("integers serialize to JSON");
        let file = File::options().create(true).write(true).truncate(false).open(&self.0);
        file.and_then(|mut file| file.write_all(&json)).map_err(|error| map_io_error(&self.0, &error))
    }
}
