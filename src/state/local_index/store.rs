//! Stores the local index in an embedded LSM tree. All functions block.

use std::{collections::VecDeque, ops::Bound, path::Path};

use fjall::{
    Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, UserKey, config::FilterPolicy, util::prefix_to_range,
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::model::IndexBatch;

/// The version of `Header` and of the indexes' key encodings. A store with another version is rebuilt.
const INDEX_FORMAT_VERSION: u32 = 1;
/// It is shorter than an `IndexKeyPrefix`, so no scan returns it.
const HEADER_KEY: &[u8] = b"header";

const CACHE_BYTES: u64 = 4 << 20;
const MEMTABLE_BYTES: u64 = 4 << 20;
/// The lowest limit that fjall accepts.
const MAX_JOURNAL_BYTES: u64 = 64 << 20;
const MAX_OPEN_FILES: usize = 64;
/// A longer key is truncated and followed by its hash, and is stored in full as the value. fjall's limit is 64 KiB.
const MAX_INLINE_KEY_BYTES: usize = 1 << 10;
/// A page ends after this many keys, or after this many prefixes.
const PAGE_SIZE: usize = 1_000;

/// Describes the last staged batch. It is written atomically with that batch's additions.
#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    revision: u64,
    /// The revision before that batch, until the store removes one of its keys.
    previous_revision: Option<u64>,
    pending_removals: Vec<Vec<u8>>,
}

/// A scan of the keys that start with any of several prefixes.
pub struct IndexScan {
    prefixes: VecDeque<Vec<u8>>,
    /// The last stored key that was returned for the first of `prefixes`.
    after_key: Option<UserKey>,
}

impl IndexScan {
    pub fn new(prefixes: Vec<Vec<u8>>) -> Self {
        Self { prefixes: prefixes.into(), after_key: None }
    }

    pub fn is_finished(&self) -> bool {
        self.prefixes.is_empty()
    }
}

pub struct Store {
    keys: Keyspace,
    database: Database,
    /// The revision on which the next batch builds. `None` in a new store.
    revision: Option<u64>,
}

impl Store {
    /// Opens the store in `directory`, or creates an empty one.
    pub fn open(directory: &Path) -> fjall::Result<Self> {
        let database = Database::builder(directory)
            .cache_size(CACHE_BYTES)
            .max_journaling_size(MAX_JOURNAL_BYTES)
            .max_cached_files(Some(MAX_OPEN_FILES))
            .worker_threads(1)
            .open()?;
        // Filters serve only point reads, and their size grows with the number of keys.
        let build_options = || {
            KeyspaceCreateOptions::default().max_memtable_size(MEMTABLE_BYTES).filter_policy(FilterPolicy::disabled())
        };
        Ok(Self { keys: database.keyspace("keys", build_options)?, database, revision: None })
    }

    /// Continues from the checkpoint that names `revision`. Returns false if the store may lack keys of that revision.
    pub fn resume(&mut self, revision: u64) -> fjall::Result<bool> {
        let header = self.keys.get(HEADER_KEY)?.and_then(|bytes| postcard::from_bytes::<Header>(&bytes).ok());
        let Some(header) = header.filter(|header| header.version == INDEX_FORMAT_VERSION) else { return Ok(false) };
        if header.revision == revision {
            self.remove_keys(revision, &header.pending_removals)?;
        } else if header.previous_revision != Some(revision) {
            return Ok(false);
        }
        self.revision = Some(revision);
        Ok(true)
    }

    /// Stores the additions of `batch`, and records its removals without applying them.
    pub fn stage_batch(&mut self, batch: &IndexBatch) -> fjall::Result<()> {
        let mut writes = self.database.batch();
        for key in &batch.additions {
            let value = if key.len() > MAX_INLINE_KEY_BYTES { key.as_slice() } else { &[] };
            writes.insert(&self.keys, encode_key(key), value);
        }
        let header = Header {
            version: INDEX_FORMAT_VERSION,
            revision: batch.revision,
            previous_revision: self.revision.replace(batch.revision),
            pending_removals: batch.removals.clone(),
        };
        self.commit_with_header(writes, &header)
    }

    /// Applies the `removals` of the last staged batch, which has `revision`.
    pub fn remove_keys(&mut self, revision: u64, removals: &[Vec<u8>]) -> fjall::Result<()> {
        if removals.is_empty() {
            return Ok(());
        }
        let mut writes = self.database.batch();
        for key in removals {
            writes.remove(&self.keys, encode_key(key));
        }
        let header =
            Header { version: INDEX_FORMAT_VERSION, revision, previous_revision: None, pending_removals: Vec::new() };
        self.commit_with_header(writes, &header)
    }

    /// Passes `writes` to the operating system atomically, without waiting for the disk.
    fn commit_with_header(&self, mut writes: OwnedWriteBatch, header: &Header) -> fjall::Result<()> {
        let bytes: Vec<u8> = postcard::to_vec(header).expect("a header serializes with postcard");
        writes.insert(&self.keys, HEADER_KEY, bytes);
        writes.commit()
    }

    /// Returns the next keys of `scan`, which may be none. A key that exists throughout the scan is returned once.
    pub fn read_page(&self, scan: &mut IndexScan) -> fjall::Result<Vec<Vec<u8>>> {
        let mut page = Vec::new();
        for _ in 0..PAGE_SIZE {
            let Some(prefix) = scan.prefixes.front() else { break };
            let (start, end) = prefix_to_range(prefix);
            let start = scan.after_key.take().map_or(start, Bound::Excluded);
            for entry in self.keys.range::<UserKey, _>((start, end)) {
                let (stored_key, long_key) = entry.into_inner()?;
                page.push(if long_key.is_empty() { stored_key.to_vec() } else { long_key.to_vec() });
                if page.len() == PAGE_SIZE {
                    scan.after_key = Some(stored_key);
                    return Ok(page);
                }
            }
            scan.prefixes.pop_front();
        }
        Ok(page)
    }
}

fn encode_key(key: &[u8]) -> UserKey {
    if key.len() > MAX_INLINE_KEY_BYTES {
        [&key[..MAX_INLINE_KEY_BYTES], &xxh3_128(key).to_be_bytes()].concat().into()
    } else {
        key.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_keys(store: &Store, prefix: &[u8]) -> Vec<Vec<u8>> {
        let mut scan = IndexScan::new(vec![prefix.to_vec()]);
        let mut keys = Vec::new();
        while !scan.is_finished() {
            keys.extend(store.read_page(&mut scan).unwrap());
        }
        keys
    }

    #[test]
    fn reopened_store_serves_only_the_revisions_around_the_last_batch() {
        for (revision, expected_keys) in [(1, None), (2, Some(vec!["ka", "kb"])), (3, Some(vec!["kb"])), (4, None)] {
            let directory = tempfile::tempdir().unwrap();
            let mut store = Store::open(directory.path()).unwrap();
            store.stage_batch(&IndexBatch { revision: 1, ..IndexBatch::default() }).unwrap();
            store.stage_batch(&IndexBatch { revision: 2, additions: vec!["ka".into()], removals: Vec::new() }).unwrap();
            let last_batch = IndexBatch { revision: 3, additions: vec!["kb".into()], removals: vec!["ka".into()] };
            store.stage_batch(&last_batch).unwrap();
            drop(store);

            let mut store = Store::open(directory.path()).unwrap();
            let keys = store.resume(revision).unwrap().then(|| read_keys(&store, b"k"));
            let expected_keys = expected_keys.map(|keys| keys.into_iter().map(Vec::from).collect::<Vec<_>>());
            assert_eq!(keys, expected_keys, "revision {revision}");
            assert_eq!(store.resume(2).unwrap(), revision != 3, "revision {revision}");
        }
    }

    #[test]
    fn scan_returns_keys_of_any_length_across_pages() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = Store::open(directory.path()).unwrap();
        let mut keys: Vec<_> = (0..2_500).map(|number| format!("k{number:04}").into_bytes()).collect();
        keys.extend([b"1", b"2"].map(|suffix| [&[b'k'; 70_000][..], suffix].concat()));
        let additions = [&keys[..], &["j".into(), "l".into()]].concat();
        store.stage_batch(&IndexBatch { revision: 1, additions, removals: Vec::new() }).unwrap();
        let mut stored_keys = read_keys(&store, b"k");
        stored_keys.sort();
        assert!(stored_keys == keys);

        store.remove_keys(1, &keys).unwrap();
        assert_eq!(read_keys(&store, b"k").len(), 0);
    }
}
