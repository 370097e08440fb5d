//! A simulated local index, which follows the same protocol as `state::LocalIndex`.

use std::collections::BTreeSet;

use super::source::Source;
use crate::model::{IndexBatch, IndexManifest, build_index_key_prefix};

#[derive(Clone, Default)]
pub struct LocalIndex {
    keys: BTreeSet<Vec<u8>>,
    revision: Option<u64>,
    previous_revision: Option<u64>,
    pending_removals: Vec<Vec<u8>>,
}

impl LocalIndex {
    /// Returns whether the index is complete for `manifest`. If it is not, it is now empty.
    pub fn resume(&mut self, manifest: Option<&IndexManifest>) -> bool {
        let revision = manifest.map(|manifest| manifest.revision);
        if revision.is_none() || ![self.revision, self.previous_revision].contains(&revision) {
            *self = Self::default();
            return false;
        }
        self.complete_batch(revision);
        self.revision = revision;
        self.pending_removals.clear();
        true
    }

    /// Does nothing if `batch` is already staged.
    pub fn stage_batch(&mut self, batch: &IndexBatch) {
        if self.revision != Some(batch.revision) {
            self.previous_revision = self.revision.replace(batch.revision);
            self.keys.extend(batch.additions.iter().cloned());
            self.pending_removals = batch.removals.clone();
        }
    }

    /// Applies the removals of the staged batch, if it has `committed_revision`.
    pub fn complete_batch(&mut self, committed_revision: Option<u64>) {
        if self.revision == committed_revision {
            for key in std::mem::take(&mut self.pending_removals) {
                self.keys.remove(&key);
                self.previous_revision = None;
            }
        }
    }

    pub fn list_keys(&self, prefix: &[u8]) -> Vec<Vec<u8>> {
        self.keys.iter().filter(|key| key.starts_with(prefix)).cloned().collect()
    }

    /// Asserts that each index in `manifest` has one key for each child row, so that the index does not leak keys.
    pub fn assert_key_counts(&self, manifest: &IndexManifest, source: &Source) {
        let mut index = self.clone();
        index.complete_batch(Some(manifest.revision));
        for id in manifest.fingerprints.keys() {
            let foreign_key =
                source.foreign_keys.iter().find(|foreign_key| id.contains(&foreign_key.describe())).unwrap();
            let child_count =
                source.latest[foreign_key.child].values().filter(|row| row[foreign_key.column].is_some()).count();
            assert_eq!(index.list_keys(&build_index_key_prefix(id)).len(), child_count, "{id}");
        }
    }
}
