//! Implements `Scanner` for Redis. It uses the `SCAN` family of commands, so no command blocks a server for long.

use std::sync::Arc;

use async_trait::async_trait;
use redis::{FromRedisValue, Value};
use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::{Deserialize, Serialize};

use super::{
    RedisFormat,
    client::{KeyReply, ReconnectingClient},
    commands::KeyedCommands,
    connection::EvictionStats,
    key_scan::{KeyScan, KeyScanPosition, SCAN_PAGE_SIZE, delete_matching_keys, escape_glob, map_regex_error},
};
use crate::{
    error::Result,
    model::{Destination, Scope, join_member, push_field, split_member},
    sink::{FetchedValue, ResumablePage, ScanPage, Scanner},
};

/// The page size divided by this is both the maximum number of keys whose members are scanned in one round trip, and
/// the minimum `COUNT` argument of a member scan.
const MEMBER_SCAN_DIVISOR: usize = 20;
/// Memory limit of the compiled scope patterns.
const MAX_REGEX_SET_BYTES: usize = 256 << 20;

pub struct RedisScanner {
    client: ReconnectingClient,
    prefix: Arc<str>,
    destinations: Vec<Arc<Destination>>,
    /// The patterns of the excluded scopes, followed by those of `destinations`.
    scope_patterns: RegexSet,
    key_scan: KeyScan,
    containers: Vec<Container>,
    /// The cursor that `read_page_at` returned for the current state of the scan.
    last_cursor: Option<String>,
}

/// The cursor of `read_page_at`, which is stored in checkpoints.
#[derive(Serialize, Deserialize)]
struct StoredCursor {
    keys: KeyScanPosition,
    containers: Vec<Container>,
}

/// A hash, set or sorted set whose members have not all been scanned yet.
#[derive(Clone, Serialize, Deserialize)]
struct Container {
    #[serde(skip)]
    destination_index: usize,
    #[serde(with = "hex")]
    key: Vec<u8>,
    cursor: u64,
    /// The server that returned `cursor`, if it is known. A cursor is not valid on any other server.
    #[serde(skip)]
    server_index: Option<usize>,
}

impl Container {
    fn new(destination_index: usize, key: Vec<u8>) -> Self {
        Self { destination_index, key, cursor: 0, server_index: None }
    }
}

impl RedisScanner {
    pub fn new(client: ReconnectingClient, prefix: Arc<str>) -> Self {
        Self {
            client,
            prefix,
            destinations: Vec::new(),
            scope_patterns: RegexSet::empty(),
            key_scan: KeyScan::default(),
            containers: Vec::new(),
            last_cursor: None,
        }
    }

    async fn scan_members(&mut self) -> Result<ScanPage> {
        let page_size = self.key_scan.page_size.unwrap_or(SCAN_PAGE_SIZE);
        let page_fraction = page_size.div_ceil(MEMBER_SCAN_DIVISOR);
        let containers = self.containers.split_off(self.containers.len().saturating_sub(page_fraction));
        let mut query = KeyedCommands::default();
        for Container { destination_index, key, cursor, .. } in &containers {
            let command = match RedisFormat::from_destination(&self.destinations[*destination_index]) {
                Some(RedisFormat::HashField) => "HSCAN",
                Some(RedisFormat::SortedSet) => "ZSCAN",
                _ => "SSCAN",
            };
            let count = (page_size / containers.len()).max(page_fraction).to_string();
            let key = [self.prefix.as_bytes(), key].concat();
            let cursor = cursor.to_string();
            query.add_command(command, &key, &[cursor.as_bytes(), b"COUNT", count.as_bytes()]);
        }
        let pages = self.client.query_keys::<(u64, Vec<Vec<u8>>)>(query).await?;
        let mut entries = Vec::new();
        for (container, KeyReply { value: page, server_index }) in containers.into_iter().zip(pages) {
            let Container { destination_index, key, .. } = container;
            if container.server_index.is_some_and(|previous_index| previous_index != server_index) {
                self.containers.push(Container::new(destination_index, key));
                continue;
            }
            // A key of the wrong type is reported as one entry with an empty member. Deleting it deletes the key.
            let (cursor, items) = page.unwrap_or((0, vec![Vec::new()]));
            let format = RedisFormat::from_destination(&self.destinations[destination_index]);
            let step = if format == Some(RedisFormat::Set) { 1 } else { 2 };
            for member in items.iter().step_by(step) {
                let mut entry = [key.as_slice(), member].concat();
                join_member(&mut entry, key.len());
                entries.push((destination_index, entry));
            }
            if cursor != 0 {
                self.containers.push(Container { destination_index, key, cursor, server_index: Some(server_index) });
            }
        }
        Ok(entries)
    }
}

#[async_trait]
impl Scanner for RedisScanner {
    fn start_scan(&mut self, destinations: &[Arc<Destination>], excluded: &[Scope]) -> Result<()> {
        fn get_key_scope(scope: &Scope) -> Option<(&str, &str)> {
            let Scope::Keys { prefix, regex } = scope else { return None };
            Some((prefix, regex))
        }
        let iter_scopes = || destinations.iter().map(|destination| &destination.scope);
        let regexes = excluded.iter().chain(iter_scopes()).filter_map(get_key_scope).map(|(_, regex)| regex);
        self.scope_patterns =
            RegexSetBuilder::new(regexes).size_limit(MAX_REGEX_SET_BYTES).build().map_err(map_regex_error)?;
        self.key_scan =
            KeyScan::new(&self.prefix, iter_scopes().filter_map(get_key_scope).map(|(prefix, _)| prefix.as_bytes()));
        self.destinations = destinations.to_vec();
        self.containers.clear();
        self.last_cursor = None;
        Ok(())
    }

    async fn next_page(&mut self) -> Result<Option<ScanPage>> {
        if !self.containers.is_empty() {
            return self.scan_members().await.map(Some);
        }
        let Some(keys) = self.key_scan.next_page(&mut self.client, &self.prefix).await? else { return Ok(None) };
        let excluded_count = self.scope_patterns.len() - self.destinations.len();
        let mut entries = Vec::new();
        for key in keys {
            let Some(index) = self
                .scope_patterns
                .matches(&key)
                .iter()
                .next()
                .and_then(|first_match| first_match.checked_sub(excluded_count))
            else {
                continue;
            };
            match &self.destinations[index].format {
                format if format.has_members() => self.containers.push(Container::new(index, key)),
                format if format.has_glob_keys() => entries.push((index, escape_glob(&key))),
                _ => entries.push((index, key)),
            }
        }
        Ok(Some(entries))
    }

    async fn read_page_at(
        &mut self,
        destination: &Arc<Destination>,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<ResumablePage> {
        let destinations = std::slice::from_ref(destination);
        let is_continuation = self.last_cursor.take().is_some_and(|last_cursor| Some(last_cursor.as_str()) == cursor);
        if !is_continuation || self.destinations != destinations {
            self.start_scan(destinations, &[])?;
            if let Some(StoredCursor { keys, containers }) = cursor.and_then(|json| serde_json::from_str(json).ok()) {
                self.key_scan.resume_from(keys);
                self.containers = containers;
            }
        }
        self.key_scan.page_size = Some(limit);
        let keys = self.next_page().await?.unwrap_or_default().into_iter().map(|(_, key)| key).collect();
        if !self.key_scan.is_finished() || !self.containers.is_empty() {
            let cursor = StoredCursor { keys: self.key_scan.get_position(), containers: self.containers.clone() };
            self.last_cursor = Some(serde_json::to_string(&cursor).expect("a cursor serializes to JSON"));
        }
        Ok(ResumablePage { keys, next_cursor: self.last_cursor.clone() })
    }

    async fn fetch_values(&mut self, destination: &Arc<Destination>, keys: Vec<Vec<u8>>) -> Result<Vec<FetchedValue>> {
        let mut query = KeyedCommands::default();
        let format = RedisFormat::from_destination(destination);
        for entry in &keys {
            let (key, member) =
                if destination.format.has_members() { split_member(entry) } else { (entry.as_slice(), &[][..]) };
            let key = [self.prefix.as_bytes(), key].concat();
            match format {
                Some(RedisFormat::Hash) => query.add_command("HGETALL", &key, &[]),
                Some(RedisFormat::HashField) => query.add_command("HGET", &key, &[member]),
                Some(RedisFormat::Set) => query.add_command("SISMEMBER", &key, &[member]),
                Some(RedisFormat::SortedSet) => query.add_command("ZSCORE", &key, &[member]),
                _ => query.add_command("GET", &key, &[]),
            }
        }
        Ok(self.client.query_keys(query).await?.into_iter().map(|reply| decode_fetched_value(reply.value)).collect())
    }

    async fn delete_links(&mut self, scope: &Scope) -> Result<()> {
        let Scope::Keys { prefix: links_prefix, .. } = scope else { return Ok(()) };
        let pattern = [escape_glob(links_prefix.as_bytes()), b"*".into()].concat();
        delete_matching_keys(&mut self.client, &self.prefix, &[&pattern]).await
    }

    async fn may_evict(&mut self) -> Result<bool> {
        let primaries = self.client.run(|connections| connections.run_on_each_primary(EvictionStats::fetch)).await?;
        Ok(primaries.iter().any(|stats| stats.allkeys_policy.is_some()))
    }
}

fn decode_fetched_value(reply: Option<Value>) -> FetchedValue {
    let into_bytes = |value: Value| Vec::<u8>::from_redis_value(value).unwrap_or_default();
    match reply {
        None => FetchedValue::WrongType,
        Some(Value::Nil | Value::Int(0)) => FetchedValue::Missing,
        Some(Value::Int(_)) => FetchedValue::Present(Vec::new()),
        Some(Value::BulkString(value)) => FetchedValue::Present(value),
        Some(Value::Double(score)) => FetchedValue::Present(score.to_string().into()),
        Some(hash) => {
            let mut value = Vec::new();
            for (name, content) in hash.into_map_iter().into_iter().flatten() {
                let Ok(()) = push_field::<!>(&mut value, &into_bytes(name), |buffer| {
                    buffer.extend(into_bytes(content));
                    Ok(())
                });
            }
            if value.is_empty() { FetchedValue::Missing } else { FetchedValue::Present(value) }
        }
    }
}
