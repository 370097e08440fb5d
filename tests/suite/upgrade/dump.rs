//! Copies the contents of Redis and MongoDB to and from JSON Lines files. It uses none of the code under test.

use std::{collections::BTreeMap, fs, path::Path};

use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value as Json;

use crate::harness::TestHarness;

const REDIS_FILE: &str = "redis.jsonl";
const MONGO_FILE: &str = "mongo.jsonl";
const CHECKPOINT_COLLECTION: &str = "_replicate";
/// The part of a checkpoint that holds its position.
pub const PROGRESS_PART: &str = "progress";

pub struct TargetDump {
    /// The commands that recreate every key.
    pub redis_commands: Vec<Vec<RedisArgument>>,
    /// The `name`, `uuid`, `indexes` and `documents` of every collection.
    pub mongo_collections: Vec<Document>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum RedisArgument {
    Text(String),
    Binary {
        #[serde(with = "hex")]
        hex: Vec<u8>,
    },
}

impl RedisArgument {
    fn new(bytes: impl Into<Vec<u8>>) -> Self {
        String::from_utf8(bytes.into()).map_or_else(|error| Self::Binary { hex: error.into_bytes() }, Self::Text)
    }

    fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Binary { hex } => hex,
        }
    }
}

impl TargetDump {
    pub async fn read_targets(harness: &TestHarness) -> Self {
        Self { redis_commands: dump_redis(harness).await, mongo_collections: dump_mongo(harness).await }
    }

    pub async fn write_targets(&self, harness: &TestHarness) {
        let mut connection = harness.get_redis().await.connect().await.unwrap();
        for arguments in &self.redis_commands {
            let arguments: Vec<_> = arguments.iter().map(RedisArgument::as_bytes).collect();
            redis::Cmd::new().arg(arguments).exec_async(&mut connection).await.unwrap();
        }
        harness.get_mongo_database().await.drop().await.unwrap();
        for collection in &self.mongo_collections {
            restore_collection(&harness.get_mongo_database().await, collection).await;
        }
    }

    pub fn load(directory: &Path) -> Self {
        let parse_document = |json: Json| Bson::try_from(json).unwrap().as_document().unwrap().clone();
        Self {
            redis_commands: read_json_lines(&directory.join(REDIS_FILE)),
            mongo_collections: read_json_lines(&directory.join(MONGO_FILE)).into_iter().map(parse_document).collect(),
        }
    }

    pub fn save(self, directory: &Path) {
        write_json_lines(&directory.join(REDIS_FILE), self.redis_commands);
        let collections = self.mongo_collections.into_iter().map(Bson::Document);
        write_json_lines(&directory.join(MONGO_FILE), collections.map(Bson::into_canonical_extjson));
    }

    /// Replaces the `progress` part of each checkpoint with the result of `rewrite`.
    pub fn rewrite_progress(&mut self, rewrite: impl Fn(&[u8]) -> Vec<u8>) {
        for command in self.redis_commands.iter_mut().filter(|command| is_checkpoint_command(command)) {
            if let [_, _, field, value] = &mut command[..]
                && field.as_bytes() == PROGRESS_PART.as_bytes()
            {
                *value = RedisArgument::new(rewrite(value.as_bytes()));
            }
        }
        for collection in self.mongo_collections.iter_mut().filter(|collection| is_checkpoint_collection(collection)) {
            for checkpoint in collection.get_array_mut("documents").unwrap() {
                let progress = checkpoint.as_document_mut().unwrap().get_binary_generic_mut(PROGRESS_PART).unwrap();
                *progress = rewrite(progress);
            }
        }
    }

    /// Removes the keys and collections of cascade links, and returns their number.
    pub fn remove_links(&mut self) -> usize {
        let previous_count = self.redis_commands.len() + self.mongo_collections.len();
        self.redis_commands.retain(|command| !command[1].as_bytes().starts_with(b"replicate:default:redis:links:"));
        self.mongo_collections
            .retain(|collection| !collection.get_str("name").unwrap().starts_with("_replicate_links_"));
        previous_count - self.redis_commands.len() - self.mongo_collections.len()
    }

    pub fn without_checkpoints(mut self) -> Self {
        self.redis_commands.retain(|command| !is_checkpoint_command(command));
        self.mongo_collections.retain(|collection| !is_checkpoint_collection(collection));
        self
    }
}

fn is_checkpoint_command(command: &[RedisArgument]) -> bool {
    command[0].as_bytes() == b"HSET" && command[1].as_bytes().starts_with(b"replicate:")
}

fn is_checkpoint_collection(collection: &Document) -> bool {
    collection.get_str("name").unwrap() == CHECKPOINT_COLLECTION
}

async fn dump_redis(harness: &TestHarness) -> Vec<Vec<RedisArgument>> {
    let mut keys: Vec<String> = harness.query_redis(&["KEYS", "*"]).await;
    keys.sort();
    let mut commands = Vec::new();
    for key in &keys {
        let mut add_command = |name: &str, arguments: Vec<Vec<u8>>| {
            let prefix = [name, key].map(RedisArgument::new);
            commands.push(prefix.into_iter().chain(arguments.into_iter().map(RedisArgument::new)).collect());
        };
        match harness.query_redis::<String>(&["TYPE", key]).await.as_str() {
            "string" => add_command("SET", vec![harness.query_redis(&["GET", key]).await]),
            "hash" => {
                for (field, value) in harness.query_redis::<BTreeMap<Vec<u8>, Vec<u8>>>(&["HGETALL", key]).await {
                    add_command("HSET", vec![field, value]);
                }
            }
            "set" => {
                let mut members: Vec<Vec<u8>> = harness.query_redis(&["SMEMBERS", key]).await;
                members.sort();
                add_command("SADD", members);
            }
            "zset" => {
                let mut members: Vec<Vec<u8>> = harness.query_redis(&["ZRANGE", key, "0", "-1", "WITHSCORES"]).await;
                // `ZADD` takes each score before its member.
                members.reverse();
                add_command("ZADD", members);
            }
            other => panic!("cannot dump `{key}`, which has the type {other}"),
        }
        if harness.query_redis::<i64>(&["TTL", key]).await > 0 {
            add_command("EXPIRE", vec!["3600".into()]);
        }
    }
    commands
}

async fn dump_mongo(harness: &TestHarness) -> Vec<Document> {
    let database = harness.get_mongo_database().await;
    let mut descriptions = run_list_command(&database, doc! { "listCollections": 1 }).await;
    descriptions.sort_by_key(|description| description.get_str("name").unwrap().to_owned());
    let mut collections = Vec::new();
    for description in descriptions {
        let name = description.get_str("name").unwrap();
        let uuid = description.get_document("info").unwrap().get("uuid").unwrap().clone();
        let indexes = run_list_command(&database, doc! { "listIndexes": name }).await;
        let documents = harness.find_documents(name).await;
        collections.push(doc! { "name": name, "uuid": uuid, "indexes": indexes, "documents": documents });
    }
    collections
}

async fn run_list_command(database: &mongodb::Database, command: Document) -> Vec<Document> {
    database.run_cursor_command(command).await.unwrap().try_collect().await.unwrap()
}

async fn restore_collection(database: &mongodb::Database, collection: &Document) {
    let name = collection.get_str("name").unwrap();
    // Only `applyOps` can set a collection's UUID. With another UUID, the collection would count as dropped.
    let namespace = format!("{}.$cmd", database.name());
    let uuid = collection.get("uuid").unwrap().clone();
    let create = doc! { "op": "c", "ns": namespace, "ui": uuid, "o": { "create": name } };
    database.client().database("admin").run_command(doc! { "applyOps": [create] }).await.unwrap();

    let indexes = collection.get_array("indexes").unwrap().clone();
    database.run_command(doc! { "createIndexes": name, "indexes": indexes }).await.unwrap();
    for document in collection.get_array("documents").unwrap() {
        database.collection::<Document>(name).insert_one(document.as_document().unwrap()).await.unwrap();
    }
}

fn read_json_lines<T: DeserializeOwned>(path: &Path) -> Vec<T> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn write_json_lines(path: &Path, values: impl IntoIterator<Item: Serialize>) {
    let lines: String = values.into_iter().map(|value| serde_json::to_string(&value).unwrap() + "\n").collect();
    fs::write(path, lines).unwrap();
}
