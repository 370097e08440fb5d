//! Tests the HTTP endpoints of `--listen` and the log output of `--log-format`.

mod browser;
mod health;
mod logs;
mod metrics;
mod redaction;
mod soak;
mod status_page;

use serde_json::Value as Json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::{TEST_TIMEOUT, TestHarness, binary::Service, wait_until_ok};

/// A service process started with `--listen`, and the address of its HTTP server.
pub struct HttpService {
    pub service: Service,
    address: String,
}

pub struct HttpResponse {
    pub status: u16,
    head: String,
    pub body: String,
}

/// The samples of one `/metrics` response, as pairs of series (metric name and labels, unparsed) and value.
struct MetricsSnapshot(Vec<(String, f64)>);

impl HttpService {
    pub async fn spawn(harness: &TestHarness, args: &[&str]) -> Self {
        let service = harness.spawn_cli(&[&["--listen", ":0"], args].concat());
        let address = wait_until_ok(async || {
            let log = service.read_log();
            let address = log.split_once("is at http://").and_then(|(_, rest)| rest.split_once('/'));
            address
                .map(|(address, _)| address.to_owned())
                .ok_or_else(|| format!("the log contains no listen address: {log}"))
        });
        Self { address: address.await, service }
    }

    /// Spawns the service and waits until it has caught up and `/readyz` returns 200.
    pub async fn start(harness: &TestHarness, args: &[&str]) -> Self {
        let server = Self::spawn(harness, args).await;
        harness.wait_until_caught_up().await;
        server.wait_for_response("/readyz", 200, "ok").await;
        server
    }

    async fn send_request(&self, method: &str, path: &str) -> HttpResponse {
        let mut stream = TcpStream::connect(&self.address).await.unwrap();
        let mut text = String::new();
        let request = format!("{method} {path} HTTP/1.1\r\nHost: {}\r\n\r\n", self.address);
        stream.write_all(request.as_bytes()).await.unwrap();
        tokio::time::timeout(TEST_TIMEOUT, stream.read_to_string(&mut text))
            .await
            .expect("HTTP request timed out")
            .unwrap();
        let (head, body) =
            text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("malformed HTTP response for {path}: `{text}`"));
        HttpResponse { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
    }

    pub async fn get(&self, path: &str) -> HttpResponse {
        self.send_request("GET", path).await
    }

    async fn fetch_status(&self) -> Json {
        serde_json::from_str(&self.get("/status.json").await.body).unwrap()
    }

    /// Polls `path` until the response has the status code `status` and its body contains `text`.
    pub async fn wait_for_response(&self, path: &str, status: u16, text: &str) {
        wait_until_ok(async || match self.get(path).await {
            response if response.status == status && response.body.contains(text) => Ok(()),
            response => {
                Err(format!("expected {status} `{text}` from {path}, got {} {}", response.status, response.body))
            }
        })
        .await;
    }

    async fn scrape_metrics(&self) -> MetricsSnapshot {
        let text = self.get("/metrics").await.body;
        let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
        MetricsSnapshot(samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect())
    }

    /// Polls `/metrics` until the sum of the series that match `name` and `labels` satisfies `predicate`.
    pub async fn wait_for_metric(&self, name: &str, labels: &str, predicate: impl Fn(f64) -> bool) {
        wait_until_ok(async || match self.scrape_metrics().await.sum_series(name, labels) {
            Some(value) if predicate(value) => Ok(()),
            value => Err(format!("{name} with `{labels}` is {value:?}")),
        })
        .await;
    }
}

impl MetricsSnapshot {
    /// Sums the series of metric `name` whose text contains `labels`. Returns `None` if no series matches.
    fn sum_series(&self, name: &str, labels: &str) -> Option<f64> {
        let is_match = |series: &str| series.split('{').next() == Some(name) && series.contains(labels);
        self.0.iter().filter(|(series, _)| is_match(series)).map(|(_, value)| *value).reduce(|sum, value| sum + value)
    }

    /// Asserts that every counter in `previous` is still present and has not decreased.
    #[track_caller]
    fn assert_counters_monotonic(&self, previous: &Self) {
        for (series, old_value) in previous.0.iter().filter(|(series, _)| series.contains("_total{")) {
            let new_value = self.0.iter().find(|(other_series, _)| other_series == series).map(|(_, value)| value);
            assert!(
                new_value.is_some_and(|new_value| new_value >= old_value),
                "counter {series} changed from {old_value} to {new_value:?}"
            );
        }
    }
}

const REDIS_LABEL: &str = r#"target="redis""#;
const MONGO_LABEL: &str = r#"target="mongo""#;

#[tokio::test]
async fn port_only_address_binds_loopback_and_invalid_or_used_address_is_rejected() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.write_mapping("users", crate::harness::USERS_REDIS_MAPPING).await;
    for invalid_address in ["", "127.0.0.1", "70000", "127.0.0.1:port"] {
        harness
            .run_cli(&["--listen", invalid_address])
            .await
            .assert_exit_code(2)
            .assert_output_contains("cannot listen")
            .assert_output_contains("127.0.0.1:9400");
    }
    harness.assert_nothing_written().await;

    let server = HttpService::start(&harness, &[]).await;
    let port = server.address.strip_prefix("127.0.0.1:").expect("the listen address should be on loopback");
    harness.run_cli(&["--listen", port]).await.assert_exit_code(2).assert_output_contains("another port");
    assert_eq!(server.send_request("POST", "/").await.status, 405);
    server.wait_for_response("/health", 404, "/healthz").await;

    let _idle_client = TcpStream::connect(&server.address).await.unwrap();
    server.wait_for_response("/livez", 200, "ok").await;
    server.service.stop().await;
}
