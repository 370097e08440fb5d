//! Sets up a sample deployment on the test's servers, and records or restores the state that a release wrote for it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use regex::Regex;
use serde_json::Value as Json;

use super::{dump::TargetDump, position::PositionRewriter};
use crate::harness::{
    TestHarness,
    binary::{CommandOutput, Service},
    servers::{brokers::Broker, mysql::MysqlOptions},
};

/// Fingerprints depend on the server's types and collations, so the samples always use this version.
const MYSQL_VERSION: &str = "8.4";
/// A checkpoint records when each trigger was created. This statement makes that time reproducible.
const SET_TIMESTAMP_SQL: &str = "SET timestamp = 1798848000;\n";

pub struct Sample {
    pub harness: TestHarness,
    directory: PathBuf,
    /// Maps each host name in the stored state directory to the address of the test's server.
    addresses: BTreeMap<&'static str, String>,
}

impl Sample {
    /// Loads the sample's schema, settings and mappings. Its database and its queue are named `upgrade_<name>`.
    pub async fn set_up(release: &str, name: &str) -> Self {
        let options = MysqlOptions { version: Some(MYSQL_VERSION.into()), enable_gtid: false, args: Vec::new() };
        let mut harness = TestHarness::with_mysql_options(options).await;
        harness.database = format!("upgrade_{name}");
        harness.create_database(&harness.mysql).await;
        harness.set_env("REPLICATE_SOURCE", &harness.source_url());
        let addresses = BTreeMap::from([
            ("mysql.invalid", format!("127.0.0.1:{}", harness.mysql_proxy.port())),
            ("redis.invalid", format!("127.0.0.1:{}", harness.redis_proxy.port())),
            ("mongo.invalid", format!("127.0.0.1:{}", harness.mongo_proxy.port())),
        ]);
        let mut sample = Self { harness, directory: get_release_directory(release).join(name), addresses };

        let mut settings = sample.read_file("replicate.toml");
        if settings.contains("BROKER_URL") {
            settings = settings.replace("BROKER_URL", &sample.set_up_queue().await);
        }
        sample.harness.write_file("replicate.toml", &settings);
        if sample.has_queue_source() {
            let broker_url = sample.set_up_queue().await;
            sample.harness.set_env("REPLICATE_SOURCE", &broker_url);
        } else {
            sample.harness.execute_sql(&sample.read_file("schema.sql")).await;
        }
        for (path, content) in read_files(&sample.directory.join("mappings")) {
            let mapping_name = path.file_stem().unwrap().to_str().unwrap();
            sample.harness.write_mapping(mapping_name, str::from_utf8(&content).unwrap()).await;
        }
        sample
    }

    /// Runs the release's `binary` until it has caught up, and saves the targets and the state directory in `stored/`.
    pub async fn record(&self, binary: &str) {
        let harness = &self.harness;
        let stored_directory = self.directory.join("stored");
        if self.has_queue_source() {
            let messages = self.read_file("messages.jsonl");
            Broker::get_shared().await.publish(&harness.database, &messages.lines().collect::<Vec<_>>()).await;
        } else if self.read_file("replicate.toml").contains(r#"mode = "triggers""#) {
            let printed_sql = self.run_binary(binary, &["triggers", "print"]).await.stdout;
            let sql = format!("{SET_TIMESTAMP_SQL}{printed_sql}");
            harness.execute_sql(&sql).await;
            write_file(&stored_directory.join("triggers.sql"), sql.as_bytes());
        }
        self.run_binary(binary, &["--until-caught-up"]).await;

        for (path, mut content) in read_files(&harness.resolve_path(".replicate")) {
            if is_lane_state_file(&path) {
                let mut text = String::from_utf8(content).unwrap();
                for (host, address) in &self.addresses {
                    text = text.replace(address, host);
                }
                content = text.into_bytes();
            }
            write_file(&stored_directory.join("state").join(path), &content);
        }
        TargetDump::read_targets(harness).await.save(&stored_directory);
    }

    /// Writes `stored/` to the targets and the state directory. Only server identities, addresses and binlog positions
    /// are rewritten. Changes that the source has committed before this call are never replicated.
    pub async fn restore(&self) {
        let rewriter = PositionRewriter::new(&self.harness).await;
        let mut dump = TargetDump::load(&self.directory.join("stored"));
        dump.rewrite_progress(|progress| rewriter.rewrite_json(progress));
        dump.write_targets(&self.harness).await;

        for (path, mut content) in read_files(&self.directory.join("stored/state")) {
            if is_lane_state_file(&path) {
                let mut text = String::from_utf8(content).unwrap();
                for (host, address) in &self.addresses {
                    text = text.replace(host, address);
                }
                content = rewriter.rewrite_json(text.as_bytes());
            } else if path.ends_with("checkpoint") {
                content = rewriter.rewrite_checkpoint_file(&content);
            }
            write_file(&self.harness.resolve_path(".replicate").join(path), &content);
        }
    }

    /// Returns each output's record in the state directory, which includes its `config` hash and its `fingerprint`.
    pub fn read_output_records(&self) -> BTreeMap<String, Json> {
        let mut records = BTreeMap::new();
        for (path, content) in read_files(&self.harness.resolve_path(".replicate")) {
            if is_lane_state_file(&path) {
                let state: Json = serde_json::from_slice(&content).unwrap();
                for (output_id, record) in state["outputs"].as_object().unwrap() {
                    records.insert(format!("{} {output_id}", path.display()), record.clone());
                }
            }
        }
        records
    }

    pub fn read_file(&self, relative_path: &str) -> String {
        fs::read_to_string(self.directory.join(relative_path)).unwrap()
    }

    fn has_queue_source(&self) -> bool {
        self.directory.join("messages.jsonl").exists()
    }

    /// Creates the sample's queue, and returns the broker's URL.
    async fn set_up_queue(&mut self) -> String {
        let broker = Broker::get_shared().await;
        broker.create_queue(&self.harness.database).await;
        let url = broker.url();
        let address = Regex::new(r"127\.0\.0\.1:\d+").unwrap().find(&url).unwrap().as_str().to_owned();
        self.addresses.insert("broker.invalid", address);
        url
    }

    /// Runs `binary` with the environment and the working directory that the harness gives to `replicate`.
    async fn run_binary(&self, binary: &str, args: &[&str]) -> CommandOutput {
        let template = self.harness.build_command(&[]);
        let mut command = Command::new(binary);
        command.args(args).current_dir(template.get_current_dir().unwrap()).env_clear();
        command.envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Service::spawn(&mut command).wait_for_output().await.assert_success()
    }
}

/// Returns the names of the samples of `release` that have no `stored/` directory.
pub fn list_unrecorded_samples(release: &str) -> Vec<String> {
    let entries = fs::read_dir(get_release_directory(release)).unwrap().map(Result::unwrap);
    let unrecorded = entries.filter(|entry| !entry.path().join("stored").exists());
    unrecorded.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

fn get_release_directory(release: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/upgrade").join(release)
}

fn is_lane_state_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json")
}

/// Returns the content of each file below `directory`, by its relative path. Omits the local index, which is a cache.
fn read_files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if name.extension().is_some_and(|extension| extension == "index") {
            continue;
        }
        if entry.path().is_dir() {
            files.extend(read_files(&entry.path()).into_iter().map(|(path, content)| (name.join(path), content)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

fn write_file(path: &Path, content: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}
