//! The stored registry of which pipeline maintains which entries of a server. All deployments share it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::checkpoint::{FORMAT_VERSION, check_version};
use crate::{
    error::{Error, Result},
    mapping::scopes_overlap,
    model::{EntryFormat, EntryRole, PipelineId, Scope},
    sink::{OwnerStore, RegistryRecord},
};

/// The claims on the entries of one namespace.
#[derive(Clone, Default, PartialEq)]
pub struct OwnerRegistry {
    /// `None` if the registry is not stored.
    cas_token: Option<String>,
    pub owners: Vec<Owner>,
}

#[derive(Serialize, Deserialize)]
struct RegistryJson {
    version: u32,
    owners: Vec<Owner>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub pipeline: PipelineId,
    /// The namespace of the pipeline's checkpoint.
    pub namespace: String,
    pub claims: Vec<Claim>,
    /// The ids of the outputs that another pipeline has taken over, until this one has deleted their records.
    pub revoked_outputs: BTreeSet<String>,
}

/// The entries that one output writes or deletes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub output: String,
    pub mapping: String,
    /// Includes the target's key prefix or default database.
    pub scope: Scope,
    pub access: Access,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Entries,
    /// Only these top-level fields of the entries.
    Fields(Vec<String>),
    Invalidation,
    Messages,
}

impl Access {
    /// Returns `None` if `format` does not touch stored data.
    pub fn from_format(format: &EntryFormat) -> Option<Self> {
        match format.role() {
            EntryRole::Mirror => {
                Some(format.merged_fields().map_or(Self::Entries, |fields| Self::Fields(fields.into())))
            }
            EntryRole::Invalidation { .. } => Some(Self::Invalidation),
            EntryRole::Message { is_persisted } => is_persisted.then_some(Self::Messages),
        }
    }
}

impl Claim {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let can_share_scope = match (&self.access, &other.access) {
            (Access::Invalidation, Access::Invalidation) | (Access::Messages, Access::Messages) => true,
            (Access::Fields(fields), Access::Fields(other_fields)) => {
                fields.iter().all(|field| !other_fields.contains(field))
            }
            _ => false,
        };
        !can_share_scope && scopes_overlap(&self.scope, &other.scope)
    }
}

impl OwnerRegistry {
    pub async fn load(store: &mut dyn OwnerStore, namespace: &str) -> Result<Self> {
        let Some(RegistryRecord { cas_token, json }) = store.load_registry(namespace).await? else {
            return Ok(Self::default());
        };
        check_version(&json, "the ownership registry in the target")?;
        let RegistryJson { owners, .. } = serde_json::from_slice(&json).map_err(|error| {
            Error::fatal(format!("the ownership registry in the target is corrupt: {error}")).with_help(
                "delete it (docs/operations.md gives its location); each deployment records its claims again",
            )
        })?;
        Ok(Self { cas_token: Some(cas_token), owners })
    }

    /// Stores the registry, unless it has changed since it was loaded. Returns whether it was stored.
    pub async fn save(self, store: &mut dyn OwnerStore, namespace: &str) -> Result<bool> {
        let record = (!self.owners.is_empty()).then(|| RegistryRecord {
            cas_token: format!("{:032x}", fastrand::u128(..)),
            json: serde_json::to_vec(&RegistryJson { version: FORMAT_VERSION, owners: self.owners })
                .expect("a registry serializes to JSON"),
        });
        store.replace_registry(namespace, self.cas_token.as_deref(), record.as_ref()).await
    }
}
