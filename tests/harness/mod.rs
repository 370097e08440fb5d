//! The test harness: real servers, fault proxies, the `replicate` binary, and the source's `SELECT` as the oracle.
//!
//! ```ignore
//! let harness = TestHarness::new().await;
//! harness.set_up_users(10).await;
//! let _service = harness.start_service().await;
//! harness.redis_proxy.drop_next_reply();
//! harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id = 7").await;
//! harness.assert_converged().await;
//! ```

// The tests, the benchmark and the demo each include this module, and each uses a part of it.
#![allow(dead_code)]

pub mod binary;
pub mod certificates;
pub mod fault_proxy;
pub mod oracle;
pub mod servers;
pub mod source;
mod status;
mod targets;
pub mod workload;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    process::Command,
    str::FromStr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use tempfile::TempDir;
use tokio::sync::OnceCell;

use self::{
    binary::{CommandOutput, Service},
    fault_proxy::FaultProxy,
    servers::{
        mongo::Mongo,
        mysql::{Mysql, MysqlOptions},
        redis::Redis,
    },
};

/// Maximum time that a test waits for a condition. Only a failing test reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The mapping that `TestHarness::set_up_users` writes.
pub const USERS_MAPPING: &str = r#"
table = "users"

[[redis]]
key = "user:{id}"

[[redis]]
key = "json:{id}"
type = "json"

[[mongo]]
collection = "users"
"#;

/// Maps the `users` table to Redis hashes only.
pub const USERS_REDIS_MAPPING: &str = "table = 'users'\n[[redis]]\nkey = 'user:{id}'\n";

/// Maps the `users` table to a MongoDB collection only.
pub const USERS_MONGO_MAPPING: &str = "table = 'users'\n[[mongo]]\ncollection = 'users'\n";

/// One test's environment: a source database, a working directory for `replicate`, and lazily started targets.
///
/// `replicate` connects to each server through a fault proxy. The test's connections bypass the proxies.
pub struct TestHarness {
    pub mysql: Arc<Mysql>,
    /// The name of this test's database, in MySQL and in MongoDB.
    pub database: String,
    pub mysql_proxy: FaultProxy,
    pub redis_proxy: FaultProxy,
    pub mongo_proxy: FaultProxy,
    redis_server: OnceCell<Redis>,
    mongo_connection: OnceCell<(Arc<Mongo>, mongodb::Client)>,
    working_directory: TempDir,
    /// Maps each mapping's name to its file content and, if the oracle cannot derive it, the query for its fields.
    mappings: Mutex<BTreeMap<String, (String, Option<String>)>>,
    environment: Mutex<BTreeMap<String, String>>,
}

impl TestHarness {
    /// Creates a database on the MySQL server that all tests share. Do not restart or reconfigure that server.
    pub async fn new() -> Self {
        static SHARED_MYSQL: OnceCell<Arc<Mysql>> = OnceCell::const_new();
        let start_server = async || Arc::new(unwrap_server_result(Mysql::start(MysqlOptions::default()).await));
        Self::with_mysql_server(SHARED_MYSQL.get_or_init(start_server).await.clone()).await
    }

    /// Creates a database on a dedicated MySQL server that is started with `options`.
    pub async fn with_mysql_options(options: MysqlOptions) -> Self {
        Self::with_mysql_server(Arc::new(unwrap_server_result(Mysql::start(options).await))).await
    }

    /// Creates a database on a dedicated MySQL server with the default options.
    pub async fn with_dedicated_mysql() -> Self {
        Self::with_mysql_options(MysqlOptions::default()).await
    }

    pub async fn with_mysql_server(mysql: Arc<Mysql>) -> Self {
        static DATABASE_COUNT: AtomicU32 = AtomicU32::new(0);
        let harness = Self {
            mysql,
            database: format!("shop{}", DATABASE_COUNT.fetch_add(1, Ordering::Relaxed)),
            mysql_proxy: FaultProxy::start(),
            redis_proxy: FaultProxy::start(),
            mongo_proxy: FaultProxy::start(),
            redis_server: OnceCell::new(),
            mongo_connection: OnceCell::new(),
            working_directory: servers::process::create_temp_dir(),
            mappings: Mutex::default(),
            environment: Mutex::default(),
        };
        harness.create_database(&harness.mysql).await;
        harness.mysql_proxy.set_upstream(Some(harness.mysql.port()));
        harness.set_env("REPLICATE_SOURCE", &harness.source_url());
        fs::create_dir(harness.resolve_path("mappings")).unwrap();
        harness
    }

    /// Resolves `relative_path` against the working directory, which contains `mappings/` and `.replicate/`.
    pub fn resolve_path(&self, relative_path: impl AsRef<Path>) -> PathBuf {
        self.working_directory.path().join(relative_path)
    }

    pub fn write_file(&self, relative_path: &str, text: &str) {
        fs::write(self.resolve_path(relative_path), text).unwrap();
    }

    /// Writes a mapping file, starts the targets that it uses, and registers it with the oracle.
    pub async fn write_mapping(&self, name: &str, text: &str) {
        self.write_file(&format!("mappings/{name}.toml"), text);
        self.mappings.lock().unwrap().insert(name.to_owned(), (text.to_owned(), None));
        if text.contains("[[redis]]") {
            self.get_redis().await;
        }
        if text.contains("[[mongo]]") {
            self.get_mongo_database().await;
        }
    }

    /// Like `write_mapping`, for computed fields, joins or shards: the oracle expects the rows of `expected_query`.
    pub async fn write_mapping_with_query(&self, name: &str, text: &str, expected_query: &str) {
        self.write_mapping(name, text).await;
        self.mappings.lock().unwrap().insert(name.to_owned(), (text.to_owned(), Some(expected_query.to_owned())));
    }

    pub fn remove_mapping(&self, name: &str) {
        fs::remove_file(self.resolve_path(format!("mappings/{name}.toml"))).unwrap();
        self.exclude_from_oracle(name);
    }

    /// Stops the oracle from checking the mapping `name`.
    pub fn exclude_from_oracle(&self, name: &str) {
        self.mappings.lock().unwrap().remove(name);
    }

    /// Sets an environment variable for every `replicate` process that is spawned after this call.
    pub fn set_env(&self, name: &str, value: &str) {
        self.environment.lock().unwrap().insert(name.to_owned(), value.to_owned());
    }

    /// Builds a `replicate` command that runs in the working directory, with the connection URLs in its environment.
    pub fn build_command(&self, args: &[&str]) -> Command {
        let mut command = binary::build_command();
        command.args(args).current_dir(self.working_directory.path()).envs(self.environment.lock().unwrap().iter());
        command
    }

    pub fn spawn_cli(&self, args: &[&str]) -> Service {
        Service::spawn(&mut self.build_command(args))
    }

    pub async fn run_cli(&self, args: &[&str]) -> CommandOutput {
        self.spawn_cli(args).wait_for_output().await
    }

    /// Starts the service, and returns once it has caught up.
    pub async fn start_service(&self) -> Service {
        let mut service = self.spawn_cli(&[]);
        tokio::select! {
            () = self.wait_until_caught_up() => {}
            () = async { while service.is_running() { tokio::time::sleep(POLL_INTERVAL).await } } => {
                panic!("the service exited before it caught up")
            }
        }
        service
    }

    /// Starts the service with its warm limited to `rows_per_second`, and returns once Redis has the first entries.
    pub async fn start_throttled_warm(&self, rows_per_second: u32) -> Service {
        self.write_file("slow.toml", &format!("[warm]\nmax_rows_per_second = {rows_per_second}\n"));
        let service = self.spawn_cli(&["--config", "slow.toml"]);
        wait_until("the warm writes its first entries", async || !self.list_keys("*").await.is_empty()).await;
        service
    }

    /// Runs the service with `--until-caught-up`, which must exit 0.
    pub async fn run_until_caught_up(&self) -> CommandOutput {
        self.run_cli(&["--until-caught-up"]).await.assert_success()
    }

    /// Runs `replicate wait`, which must exit 0 within `TEST_TIMEOUT`.
    pub async fn wait_until_caught_up(&self) {
        self.run_cli(&["wait", "--timeout", &format!("{}s", TEST_TIMEOUT.as_secs())]).await.assert_success();
    }
}

/// Parses the environment variable `name`. Returns `None` if it is unset or empty, and panics if it is invalid.
pub fn parse_env_var<T: FromStr<Err: Display>>(name: &str) -> Option<T> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty())?;
    Some(value.parse().unwrap_or_else(|error| panic!("{name}={value}: {error}")))
}

/// Polls `condition` until it is true. Panics with `description` after `TEST_TIMEOUT`.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_until_ok(async || if condition().await { Ok(()) } else { Err(format!("expected that {description}")) }).await;
}

/// Retries `attempt` until it returns `Ok`. Panics with the last error after `TEST_TIMEOUT`.
pub async fn wait_until_ok<T>(mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started_at = Instant::now();
    loop {
        let attempt_started_at = Instant::now();
        match attempt().await {
            Ok(value) => return value,
            Err(error) if started_at.elapsed() > TEST_TIMEOUT => panic!("timed out after {TEST_TIMEOUT:?}: {error}"),
            // Sleeping as long as the attempt took leaves half of the CPU time to the service.
            Err(_) => {
                tokio::time::sleep(attempt_started_at.elapsed().clamp(POLL_INTERVAL / 4, POLL_INTERVAL * 25)).await
            }
        }
    }
}

/// Unwraps `result`. Panics with the error's `Display` text, which keeps its installation hint readable.
fn unwrap_server_result<T>(result: servers::Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("{error}"))
}
