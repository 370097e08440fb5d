//! Encodes a checkpoint and its lease as the named parts that a sink stores. Only changed parts are written.

use std::{collections::BTreeMap, fmt::Display, io::Read, sync::Arc, time::Duration};

use flate2::{
    Compression,
    read::{GzDecoder, GzEncoder},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::output_records::deserialize_output_records;
use crate::{
    error::{Disposition, Error, Result},
    model::{Checkpoint, OutputRecord},
    sink::CheckpointRecord,
};

/// Format version of checkpoints, requests, dead letters and the files in the state directory.
pub const FORMAT_VERSION: u32 = 1;

/// The lease timeout doubles at most this many times.
const MAX_TIMEOUT_DOUBLINGS: u8 = 6;

/// Identifies the process that writes the lane, and records that process's status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub version: u32,
    /// `instance_id/process_id` of the holder, or `None` after a clean exit.
    pub holder: Option<String>,
    /// Time of the last renewal, by the holder's clock. See `StoredCheckpoint::has_active_holder`.
    #[serde(rename = "renewed")]
    pub renewed_at: jiff::Timestamp,
    /// The errors that the holder is currently retrying.
    #[serde(rename = "trouble")]
    pub last_error: Option<String>,
    /// ID of the instance whose state directory holds the dead letters.
    #[serde(rename = "dead_letter_log")]
    pub dead_letter_instance_id: String,
    /// Number of unresolved dead letters per output ID.
    #[serde(rename = "dead_letters")]
    pub dead_letter_counts: BTreeMap<String, u64>,
    /// Number of consecutive lease expirations without evidence that a batch completes within the lease timeout.
    #[serde(rename = "takeovers", default, skip_serializing_if = "is_zero")]
    pub takeover_count: u8,
    /// IDs of the most recently accepted requests. A request that is neither pending nor listed here has been lost.
    #[serde(rename = "answered", default, skip_serializing_if = "Vec::is_empty")]
    pub accepted_request_ids: Vec<String>,
}

fn is_zero(count: &u8) -> bool {
    *count == 0
}

impl Lease {
    /// Returns the lease timeout, which doubles with each takeover after the first. Otherwise two processes could
    /// alternately take over during the same slow batch, and neither would complete it.
    pub fn timeout(&self) -> Duration {
        super::lease::LEASE_TIMEOUT * (1 << self.takeover_count.saturating_sub(1).min(MAX_TIMEOUT_DOUBLINGS))
    }
}

#[derive(Clone, Debug)]
pub struct StoredCheckpoint {
    pub cas_token: String,
    pub lease: Lease,
    pub checkpoint: Checkpoint,
}

#[derive(Deserialize)]
struct OutputsPart(#[serde(deserialize_with = "deserialize_output_records")] Arc<BTreeMap<String, OutputRecord>>);

/// Fails if `json` has a `version` newer than `FORMAT_VERSION`. `description` names the data in the error message.
pub fn check_version(json: &[u8], description: impl Display) -> Result<()> {
    #[derive(Deserialize)]
    struct VersionHeader {
        version: u32,
    }
    match serde_json::from_slice(json) {
        Ok(VersionHeader { version }) if version > FORMAT_VERSION => {
            Err(Error::unsupported_version(description, version, FORMAT_VERSION))
        }
        _ => Ok(()),
    }
}

impl StoredCheckpoint {
    /// Encodes the lease and the parts that differ from `previous`. Encodes all parts if `previous` is `None`.
    pub fn encode(&self, previous: Option<&Checkpoint>) -> CheckpointRecord {
        fn to_json(value: &impl Serialize) -> Vec<u8> {
            serde_json::to_vec(value).expect("checkpoint parts serialize to JSON")
        }
        let Checkpoint { progress, outputs, tables, counters: counts, audit_records } = &self.checkpoint;
        let mut parts = BTreeMap::from([("lease".to_owned(), to_json(&self.lease))]);
        if previous.is_none_or(|previous| previous.progress != *progress) {
            parts.insert("progress".into(), to_json(progress));
        }
        if previous.is_none_or(|previous| previous.counters != *counts) {
            parts.insert("counts".into(), to_json(counts));
        }
        if previous.is_none_or(|previous| !Arc::ptr_eq(&previous.outputs, outputs)) {
            parts.insert("outputs".into(), to_json(outputs));
        }
        if previous.map_or(!audit_records.is_empty(), |previous| !Arc::ptr_eq(&previous.audit_records, audit_records)) {
            parts.insert("audit".into(), to_json(audit_records));
        }
        if previous.is_none_or(|previous| !Arc::ptr_eq(&previous.tables, tables)) {
            // Sharded tables repeat the same definition many times, so this part is compressed.
            let mut compressed = Vec::new();
            GzEncoder::new(to_json(tables).as_slice(), Compression::fast())
                .read_to_end(&mut compressed)
                .expect("in-memory compression cannot fail");
            parts.insert("tables".into(), compressed);
        }
        CheckpointRecord { cas_token: self.cas_token.clone(), parts }
    }

    pub fn decode(CheckpointRecord { cas_token, parts }: CheckpointRecord) -> Result<Self> {
        fn parse_part<T: DeserializeOwned>(name: &str, json: &[u8]) -> Result<T> {
            serde_json::from_slice(json).map_err(|error| {
                let build_message =
                    |reason: &str| format!("part `{name}` of the checkpoint in the target is corrupt: {reason}");
                Error::with_row_data(Disposition::Fatal, &error.to_string(), build_message)
                    .with_help("delete the checkpoint (docs/operations.md gives its location) to warm the target again")
            })
        }
        let get_part = |name: &str| parts.get(name).map_or(&[][..], Vec::as_slice);
        check_version(get_part("lease"), "the checkpoint in the target")?;
        let mut tables = Vec::new();
        // A decompression error is ignored here, because the incomplete JSON fails to parse below.
        GzDecoder::new(get_part("tables")).read_to_end(&mut tables).ok();
        let checkpoint = Checkpoint {
            progress: parse_part("progress", get_part("progress"))?,
            outputs: parse_part::<OutputsPart>("outputs", get_part("outputs"))?.0,
            tables: parse_part("tables", &tables)?,
            counters: parse_part("counts", get_part("counts"))?,
            // This part is optional. Without it, the audit of each output starts after one interval.
            audit_records: serde_json::from_slice(get_part("audit")).unwrap_or_default(),
        };
        Ok(Self { lease: parse_part("lease", get_part("lease"))?, cas_token, checkpoint })
    }

    pub async fn load(sink: &mut dyn crate::sink::Sink) -> Result<Option<Self>> {
        sink.load_checkpoint().await?.map(Self::decode).transpose()
    }

    /// Compares `lease.renewed_at` with the local clock. Clock skew can make the result wrong, so do not use it for
    /// write safety or in a wait without a timeout.
    pub fn has_active_holder(&self) -> bool {
        let age = jiff::Timestamp::now().duration_since(self.lease.renewed_at).unsigned_abs();
        self.lease.holder.is_some() && age < self.lease.timeout()
    }
}

/// The requests that a command stores in the target for the lease holder to execute.
#[derive(Serialize, Deserialize)]
pub struct RequestEnvelope {
    pub version: u32,
    pub requests: Vec<crate::model::Request>,
}
