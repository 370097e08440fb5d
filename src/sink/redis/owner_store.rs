//! Implements `OwnerStore` for Redis. A namespace is a key prefix. Its registry is one hash, so a script can replace it
//! atomically on a cluster too.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;

use super::{
    RedisTarget,
    client::ReconnectingClient,
    commands::KeyedCommands,
    key_scan::{KeyScan, escape_glob},
};
use crate::{
    error::{Error, ErrorKind, Result},
    model::PipelineId,
    sink::{OwnerStore, RegistryRecord, Target, TargetContext},
};

/// No checkpoint has this key, because a checkpoint's key has both a deployment name and a target name.
const REGISTRY_KEY: &str = "replicate:owners";

/// The arguments are the expected token, the new token and the new JSON. An empty token denotes a missing registry.
/// The script starts with a `DEL`, after which Redis allows its `HSET` even at `maxmemory`.
const REPLACE_REGISTRY_SCRIPT: &str = "
if (redis.call('HGET', KEYS[1], 'turn') or '') ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
if ARGV[2] ~= '' then redis.call('HSET', KEYS[1], 'turn', ARGV[2], 'registry', ARGV[3]) end
return 1";

pub struct RedisOwnerStore {
    target: RedisTarget,
    client: ReconnectingClient,
    /// Cleared once the ACL has denied access to keys outside the target's prefix.
    can_leave_prefix: bool,
}

impl RedisOwnerStore {
    pub fn new(target: RedisTarget) -> Self {
        Self { client: target.create_client(), target, can_leave_prefix: true }
    }
}

fn build_registry_key(prefix: &str) -> String {
    format!("{prefix}{REGISTRY_KEY}")
}

#[async_trait]
impl OwnerStore for RedisOwnerStore {
    fn get_namespace(&self) -> &str {
        &self.target.prefix
    }

    fn open_peer(&self, namespace: &str, pipeline_id: PipelineId) -> Arc<dyn Target> {
        let context = TargetContext { pipeline_id, ..self.target.context.clone() };
        Arc::new(RedisTarget { prefix: namespace.into(), context, ..self.target.clone() })
    }

    fn parse_prefix(&self, address: &str) -> Option<String> {
        match address.strip_prefix(&self.target.server_id())? {
            "" => Some(String::new()),
            suffix => suffix.strip_prefix(' ').map(str::to_owned),
        }
    }

    async fn load_registry(&mut self, namespace: &str) -> Result<Option<RegistryRecord>> {
        let key = build_registry_key(namespace);
        let mut query = KeyedCommands::default();
        query.add_command("HGETALL", key.as_bytes(), &[]);
        let reply = self.client.query_keys::<BTreeMap<String, Vec<u8>>>(query).await?.pop();
        let mut fields = reply
            .and_then(|reply| reply.value)
            .ok_or_else(|| Error::fatal(format!("the key `{key}` is not a hash")).with_help("delete it"))?;
        let json = fields.remove("registry").unwrap_or_default();
        Ok(fields.remove("turn").map(|token| RegistryRecord { cas_token: String::from_utf8_lossy_owned(token), json }))
    }

    async fn replace_registry(
        &mut self,
        namespace: &str,
        previous_token: Option<&str>,
        record: Option<&RegistryRecord>,
    ) -> Result<bool> {
        let arguments = [
            previous_token.unwrap_or_default().as_bytes(),
            record.map(|record| record.cas_token.as_bytes()).unwrap_or_default(),
            record.map(|record| record.json.as_slice()).unwrap_or_default(),
        ];
        let mut script = KeyedCommands::default();
        script.add_script(REPLACE_REGISTRY_SCRIPT, &build_registry_key(namespace), &arguments);
        let reply = self.client.query_keys::<bool>(script).await?.pop();
        Ok(reply.is_some_and(|reply| reply.value == Some(true)))
    }

    async fn list_enclosing_namespaces(&mut self) -> Result<Vec<String>> {
        let prefix = self.target.prefix.clone();
        if prefix.is_empty() || !self.can_leave_prefix {
            return Ok(Vec::new());
        }
        let shorter_prefixes: Vec<_> = prefix.char_indices().map(|(length, _)| &prefix[..length]).collect();
        let mut query = KeyedCommands::default();
        for shorter_prefix in &shorter_prefixes {
            query.add_command("EXISTS", build_registry_key(shorter_prefix).as_bytes(), &[]);
        }
        let replies = match self.client.query_keys::<bool>(query).await {
            Err(error) if error.kind == ErrorKind::PermissionDenied => {
                self.can_leave_prefix = false;
                Vec::new()
            }
            replies => replies?,
        };
        let existing = shorter_prefixes.into_iter().zip(replies).filter(|(_, reply)| reply.value == Some(true));
        Ok(existing.map(|(shorter_prefix, _)| shorter_prefix.to_owned()).collect())
    }

    async fn list_nested_namespaces(&mut self) -> Result<Vec<String>> {
        let pattern = [&escape_glob(self.target.prefix.as_bytes()), &b"?*"[..], REGISTRY_KEY.as_bytes()].concat();
        let mut scan = KeyScan::from_pattern(pattern);
        let mut namespaces = Vec::new();
        while let Some(keys) = scan.next_page(&mut self.client, "").await? {
            let prefixes = keys.iter().filter_map(|key| str::from_utf8(key).ok()?.strip_suffix(REGISTRY_KEY));
            namespaces.extend(prefixes.map(str::to_owned));
        }
        Ok(namespaces)
    }

    async fn delete_internal_state(&mut self) -> Result<()> {
        let checkpoint_key = format!("{}{}", self.target.prefix, self.target.build_checkpoint_key());
        // The suffixes select the lane's other keys, and those of its other consumer slots. The checkpoint is last.
        for suffix in [":*", "+[0-9]*", ""] {
            let mut scan = KeyScan::from_pattern([&escape_glob(checkpoint_key.as_bytes()), suffix.as_bytes()].concat());
            while let Some(keys) = scan.next_page(&mut self.client, "").await? {
                let mut deletes = KeyedCommands::default();
                for key in &keys {
                    deletes.add_command("UNLINK", key, &[]);
                }
                if !keys.is_empty() {
                    self.client.query_keys::<()>(deletes).await?;
                }
            }
        }
        Ok(())
    }
}
