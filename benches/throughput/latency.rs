//! Measures the latency from a commit to its visibility in Redis, and the effect of `replicate` on the latency of the
//! servers' other clients.

use std::{
    collections::HashMap,
    process::Command,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use tokio::time::sleep;

use crate::{
    cases::OutputFormat,
    context::{RunContext, Servers},
    harness::{binary::Service, servers::Result},
    load_generator::{LoadGenerator, RequestTiming},
    peers::Debezium,
    report::LatencyResults,
    workload::Workload,
};

pub const CASE_NAMES: [&str; 3] = ["delay-commit", "delay-audit", "delay-others"];

/// The number of measured commits. Twice as many unmeasured commits precede them, to warm up the JVM's JIT compiler.
const MEASURED_COMMIT_COUNT: u64 = 10_000;
const IDLE_DURATION: Duration = Duration::from_secs(2);

pub async fn run_case(name: &str, servers: &Servers, scale: u64, repeat_count: u64) -> Result<Vec<LatencyResults>> {
    Workload::Inserts.create_tables(&servers.mysql, scale).await?;
    match name {
        "delay-commit" => measure_commit_latency(servers).await,
        "delay-audit" => measure_audit_latency(servers, scale).await,
        _ => measure_client_latency(servers, scale, repeat_count).await,
    }
}

fn create_context(servers: &Servers, output_format: OutputFormat) -> Result<RunContext<'_>> {
    RunContext::new(servers, &format!("table = 'orders'\n{}", output_format.output_section()))
}

async fn measure_commit_latency(servers: &Servers) -> Result<Vec<LatencyResults>> {
    let replicate_context = create_context(servers, OutputFormat::Json)?;
    let debezium_context = create_context(servers, OutputFormat::Json)?;
    servers.redis.run_command("CONFIG SET notify-keyspace-events E$").await;
    let mut results = vec![
        measure_time_to_visibility("`replicate`", &replicate_context, replicate_context.build_command(&[]), 0).await?,
    ];
    let debezium = Debezium::initialize(&debezium_context).await?;
    results.push(
        measure_time_to_visibility(
            "Debezium",
            &debezium_context,
            debezium.build_service_command(&debezium_context),
            10 * MEASURED_COMMIT_COUNT,
        )
        .await?,
    );
    servers.redis.query::<()>(&["CONFIG", "SET", "notify-keyspace-events", ""]).await;
    replicate_context.clear().await?;
    debezium_context.clear().await?;
    Ok(results)
}

/// Measures the commit latency on a table of `row_count` rows, with the audit off and during a pass at the default rate.
async fn measure_audit_latency(servers: &Servers, row_count: u64) -> Result<Vec<LatencyResults>> {
    let context = create_context(servers, OutputFormat::Json)?;
    Workload::Inserts.write_backlog(&servers.mysql, row_count).await?;
    servers.redis.run_command("CONFIG SET notify-keyspace-events E$").await;
    let mut results = Vec::new();
    for (run_number, (participant, interval)) in (1..).zip([("audit off", "off"), ("audit running", "1ms")]) {
        std::fs::write(context.resolve_path("replicate.toml"), format!("[audit]\ninterval = '{interval}'"))?;
        context.catch_up().await?;
        let first_id = row_count + run_number * 10 * MEASURED_COMMIT_COUNT;
        results.push(measure_time_to_visibility(participant, &context, context.build_command(&[]), first_id).await?);
    }
    let status: serde_json::Value =
        serde_json::from_slice(&context.build_command(&["status", "--json"]).output()?.stdout)?;
    if status["targets"][0]["outputs"][0]["audit"]["rows"].as_u64().unwrap_or(0) == 0 {
        return Err(format!("the audit compared no row during the measurement: {status}").into());
    }
    servers.redis.query::<()>(&["CONFIG", "SET", "notify-keyspace-events", ""]).await;
    context.clear().await?;
    Ok(results)
}

/// Measures the time from sending each INSERT to receiving the Redis keyspace notification for its key.
async fn measure_time_to_visibility(
    participant: &str,
    context: &RunContext<'_>,
    mut service: Command,
    first_id: u64,
) -> Result<LatencyResults> {
    let mut notifications = redis::Client::open(context.redis_url.as_str())?.get_async_pubsub().await?;
    notifications.subscribe(format!("__keyevent@{}__:set", context.database_index)).await?;
    let mut notifications = notifications.into_on_message();
    let service = Service::spawn(&mut service);
    let mut arrival_times = HashMap::new();
    let row = "7, 'new', 19.99, 1, REPEAT('n', 60), NOW(6), NOW(6)";
    let build_insert = move |request_index| format!("INSERT INTO orders VALUES ({}, {row})", first_id + request_index);
    let writer = LoadGenerator::start_mysql(&context.servers.mysql, build_insert);
    // The warm-up is counted from the first notification, so the startup time of the service does not shorten it.
    let mut first_measured = None;
    while first_measured.is_none_or(|start_index| !arrival_times.contains_key(&(start_index + MEASURED_COMMIT_COUNT))) {
        let notification = tokio::time::timeout(Duration::from_secs(60), notifications.next()).await.ok().flatten();
        let key: String = notification
            .ok_or_else(|| format!("{participant} wrote no key for 60 s:\n{}", service.read_log()))?
            .get_payload()?;
        let request_index = key.trim_start_matches("orders:").parse::<u64>()? - first_id;
        arrival_times.insert(request_index, Instant::now());
        first_measured.get_or_insert(request_index + 2 * MEASURED_COMMIT_COUNT);
    }
    let requests = writer.stop()?;
    let start_index = first_measured.unwrap_or_default();
    let compute_latency =
        |request_index| Some(*arrival_times.get(&request_index)? - requests[request_index as usize].sent_at);
    let latencies = (start_index..start_index + MEASURED_COMMIT_COUNT)
        .map(compute_latency)
        .collect::<Option<_>>()
        .ok_or("no keyspace notification was received for a measured row")?;
    Ok(LatencyResults::new(format!("Commit to visible, {participant}"), latencies))
}

async fn measure_client_latency(servers: &Servers, row_count: u64, repeat_count: u64) -> Result<Vec<LatencyResults>> {
    let create_contexts =
        |output_format| (0..repeat_count).map(|_| create_context(servers, output_format)).collect::<Result<Vec<_>>>();
    let json_contexts = create_contexts(OutputFormat::Json)?;
    let hash_contexts = create_contexts(OutputFormat::Hash)?;
    for context in json_contexts.iter().chain(&hash_contexts) {
        context.catch_up().await?;
    }
    Workload::Inserts.write_backlog(&servers.mysql, row_count).await?;

    let start_redis_client = || LoadGenerator::start_redis(servers.redis.url());
    let start_mysql_client = || {
        LoadGenerator::start_mysql(&servers.mysql, move |request_index| {
            match (request_index % 5, 1 + request_index * 7919 % row_count) {
                (0, id) => format!("UPDATE orders SET qty = qty + 1 WHERE id = {id}"),
                (_, id) => format!("SELECT * FROM orders WHERE id = {id}"),
            }
        })
    };
    Ok(vec![
        measure_idle_latency("A Redis client, alone", start_redis_client()).await?,
        measure_latency_under_load(
            "A Redis client, beside `binlog-json`",
            start_redis_client,
            &json_contexts,
            row_count,
        )
        .await?,
        measure_latency_under_load(
            "A Redis client, beside `binlog-hash`",
            start_redis_client,
            &hash_contexts,
            row_count,
        )
        .await?,
        measure_latency_under_load(
            "A Redis client, beside `warm-json`",
            start_redis_client,
            &create_contexts(OutputFormat::Json)?,
            row_count,
        )
        .await?,
        measure_latency_under_load(
            "A Redis client, beside a warm of hashes",
            start_redis_client,
            &create_contexts(OutputFormat::Hash)?,
            row_count,
        )
        .await?,
        measure_idle_latency("A MySQL client, alone", start_mysql_client()).await?,
        measure_latency_under_load(
            "A MySQL client, beside `warm-json`",
            start_mysql_client,
            &create_contexts(OutputFormat::Json)?,
            row_count,
        )
        .await?,
    ])
}

fn compute_latencies(name: &str, requests: &[RequestTiming]) -> LatencyResults {
    LatencyResults::new(
        name.into(),
        requests.iter().map(|request| request.completed_at - request.scheduled_at).collect(),
    )
}

async fn measure_idle_latency(name: &str, client: LoadGenerator) -> Result<LatencyResults> {
    sleep(IDLE_DURATION).await;
    Ok(compute_latencies(name, &client.stop()?))
}

/// Measures the request latencies of a client while `replicate` catches up in each of `contexts`.
async fn measure_latency_under_load(
    name: &str,
    start_client: impl Fn() -> LoadGenerator,
    contexts: &[RunContext<'_>],
    row_count: u64,
) -> Result<LatencyResults> {
    let redis = &contexts[0].servers.redis;
    let mut requests = Vec::new();
    let mut rates = Vec::new();
    redis.run_command("CONFIG RESETSTAT").await;
    for context in contexts {
        let client = start_client();
        rates.push(row_count as f64 / context.catch_up().await?.seconds);
        requests.extend(client.stop()?);
        context.clear().await?;
    }
    // The `latencystats` section requires Redis 7 or later.
    let percentiles = redis.query::<redis::InfoDict>(&["INFO", "latencystats"]).await;
    let percentiles: String = percentiles.get("latency_percentiles_usec_exec").unwrap_or_default();
    let p99 = percentiles.split(',').find_map(|percentile| percentile.strip_prefix("p99=")?.parse::<f64>().ok());
    let mut latencies = compute_latencies(name, &requests);
    latencies.rates = rates;
    latencies.exec_p99_ms = p99.map(|microseconds| microseconds / 1e3);
    Ok(latencies)
}
