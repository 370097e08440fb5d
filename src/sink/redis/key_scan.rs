//! Lists keys by prefix and deletes keys by pattern. It uses `SCAN`, so no command blocks a server for long.

use std::collections::BTreeMap;

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::{
    client::{Connections, ReconnectingClient},
    cluster::ClusterScanCursor,
    commands::KeyedCommands,
    connection::Connection,
    error::ClientResult,
    url::Address,
};
use crate::{
    error::{Error, Result},
    util::translate_glob,
};

pub const SCAN_PAGE_SIZE: usize = 2_000;

#[derive(Clone, Default)]
pub struct KeyScan {
    pattern: Vec<u8>,
    /// `None` after the last page.
    cursor: Option<u64>,
    cluster_cursor: Option<ClusterScanCursor>,
    /// The cluster node at which the scan starts, if it was resumed.
    first_node: Option<Address>,
    /// Replaces `SCAN_PAGE_SIZE`.
    pub page_size: Option<usize>,
}

/// The part of a `KeyScan` from which another process can resume it. It is stored in checkpoints.
#[derive(Serialize, Deserialize)]
pub struct KeyScanPosition {
    node: Option<Address>,
    cursor: Option<u64>,
}

impl KeyScan {
    /// Creates a scan of the keys that start with `prefix` followed by the longest common prefix of `key_prefixes`.
    pub fn new<'a>(prefix: &str, key_prefixes: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let common_prefix = |left: &'a [u8], right: &'a [u8]| {
            let length = left.iter().zip(right).take_while(|(left_byte, right_byte)| left_byte == right_byte).count();
            &left[..length]
        };
        let Some(literal_prefix) = key_prefixes.into_iter().reduce(common_prefix) else { return Self::default() };
        let pattern = [escape_glob(prefix.as_bytes()), escape_glob(literal_prefix), b"*".into()].concat();
        Self::from_pattern(pattern)
    }

    /// Creates a scan of the keys that match the Redis glob `pattern`.
    pub fn from_pattern(pattern: Vec<u8>) -> Self {
        Self { pattern, cursor: Some(0), ..Self::default() }
    }

    pub fn is_finished(&self) -> bool {
        self.cursor.is_none()
    }

    pub fn get_position(&self) -> KeyScanPosition {
        let node = self.cluster_cursor.as_ref().map(ClusterScanCursor::current_address).or(self.first_node.as_ref());
        KeyScanPosition { node: node.cloned(), cursor: self.cursor }
    }

    /// Continues from `position`. The scan must not have started.
    pub fn resume_from(&mut self, position: KeyScanPosition) {
        self.first_node = position.node;
        self.cursor = position.cursor;
    }

    /// Returns the next page of keys with `prefix` removed, or `None` at the end of the scan.
    pub async fn next_page(&mut self, client: &mut ReconnectingClient, prefix: &str) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(cursor) = self.cursor else { return Ok(None) };
        let key_scan = self.clone();
        let (key_scan, mut keys) = client.run(move |connections| key_scan.scan_page(connections, cursor)).await?;
        *self = key_scan;
        for key in &mut keys {
            key.drain(..prefix.len());
        }
        Ok(Some(keys))
    }

    fn scan_page(self, connections: &mut Connections, cursor: u64) -> ClientResult<(Self, Vec<Vec<u8>>)> {
        let mut query = redis::cmd("SCAN");
        query.arg(cursor).arg("MATCH").arg(&self.pattern).arg("COUNT").arg(self.page_size.unwrap_or(SCAN_PAGE_SIZE));
        let run_scan = |connection: &mut Connection| query.query::<(u64, Vec<Vec<u8>>)>(&mut connection.inner);
        let (cursor, keys, cluster_cursor) = match connections {
            Connections::Standalone(connection) => {
                connection.run(run_scan).map(|(cursor, keys)| (cursor, keys, None))?
            }
            Connections::Cluster(cluster) => {
                let cluster_cursor = match self.cluster_cursor.clone() {
                    Some(cluster_cursor) => cluster_cursor,
                    None => ClusterScanCursor::start_scan(cluster)?.skip_to(self.first_node.as_ref()),
                };
                let (cursor, mut keys) = cluster.run_on_node(cluster_cursor.current_address(), run_scan)?;
                keys.retain(|key| cluster_cursor.includes_key(key));
                (cursor, keys, if cursor == 0 { cluster_cursor.advance(cluster)? } else { Some(cluster_cursor) })
            }
        };
        let has_more_pages = cursor != 0 || cluster_cursor.is_some();
        Ok((Self { cursor: has_more_pages.then_some(cursor), cluster_cursor, ..self }, keys))
    }
}

pub fn escape_glob(text: &[u8]) -> Vec<u8> {
    text.iter().flat_map(|&byte| b"*?[]\\".contains(&byte).then_some(b'\\').into_iter().chain([byte])).collect()
}

pub fn map_regex_error(error: regex::Error) -> Error {
    Error::fatal(format!("cannot compile a key pattern: {error}"))
}

/// Deletes the keys that match any of the Redis glob `patterns`, in a single scan.
pub async fn delete_matching_keys(client: &mut ReconnectingClient, prefix: &str, patterns: &[&[u8]]) -> Result<()> {
    let globs = patterns.iter().map(|pattern| Glob::parse(pattern)).collect::<Result<Vec<_>>>()?;
    let (wildcard_globs, literal_globs): (Vec<_>, Vec<_>) =
        globs.into_iter().partition(|glob| glob.suffix_regex.is_some());
    let mut regexes_by_prefix: BTreeMap<&[u8], Vec<Regex>> = BTreeMap::new();
    for glob in &wildcard_globs {
        if let Some(suffix) = &glob.suffix_regex {
            regexes_by_prefix
                .entry(&glob.literal_prefix)
                .or_default()
                .push(Regex::new(suffix).map_err(map_regex_error)?);
        }
    }
    let matches_any_pattern = |key: &Vec<u8>| {
        let mut splits = (0..=key.len()).map(|length| key.split_at(length));
        splits.any(|(literal_prefix, suffix)| {
            regexes_by_prefix
                .get(literal_prefix)
                .is_some_and(|regexes| regexes.iter().any(|regex| regex.is_match(suffix)))
        })
    };
    let mut key_scan = KeyScan::new(prefix, regexes_by_prefix.keys().copied());
    let mut keys_to_delete: Vec<_> = literal_globs.into_iter().map(|glob| glob.literal_prefix).collect();
    loop {
        if !keys_to_delete.is_empty() {
            let mut deletes = KeyedCommands::default();
            for key in &keys_to_delete {
                deletes.add_command("UNLINK", &[prefix.as_bytes(), key].concat(), &[]);
            }
            client.query_keys::<()>(deletes).await?;
        }
        let Some(keys) = key_scan.next_page(client, prefix).await? else { return Ok(()) };
        keys_to_delete = keys.into_iter().filter(matches_any_pattern).collect();
    }
}

/// A Redis glob pattern, split at its first wildcard into a literal prefix and a regular expression for the suffix.
struct Glob {
    literal_prefix: Vec<u8>,
    suffix_regex: Option<String>,
}

impl Glob {
    fn parse(mut pattern: &[u8]) -> Result<Self> {
        let mut literal_prefix = Vec::new();
        loop {
            match pattern {
                [] => return Ok(Self { literal_prefix, suffix_regex: None }),
                [b'*' | b'?' | b'[', ..] => break,
                [b'\\', literal, remainder @ ..] | [literal, remainder @ ..] => {
                    literal_prefix.push(*literal);
                    pattern = remainder;
                }
            }
        }
        let suffix = translate_glob(pattern).ok_or_else(|| Error::fatal("a key pattern is not a valid glob"))?;
        Ok(Self { literal_prefix, suffix_regex: Some(format!(r"\A{suffix}\z")) })
    }
}
