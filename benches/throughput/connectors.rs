//! Benchmarks the query, trigger and broker connectors, each against the minimum work that any client must perform.

use std::{fs, time::Instant};

use mysql_async::{Row, prelude::Queryable};

use crate::{
    cases::OutputFormat,
    context::{RunContext, Servers},
    harness::servers::{Result, brokers::Broker},
    measurement::{Sample, measure_seconds},
    report::Comparison,
    server_limits,
    workload::{DATABASE, Workload},
};

pub const CASE_NAMES: [&str; 3] = ["route-query", "route-triggers", "route-broker"];

pub async fn run_case(name: &str, servers: &Servers, scale: u64, repeat_count: u64) -> Result<Vec<Comparison>> {
    match name {
        "route-query" => measure_query_source(servers, scale, repeat_count).await,
        "route-triggers" => measure_trigger_source(servers, scale / 5, repeat_count).await,
        _ => measure_broker(servers, scale / 10, repeat_count).await,
    }
}

/// Creates a context whose mapping consists of `source_section` and a Redis JSON output.
fn create_context<'a>(servers: &'a Servers, source_section: &str) -> Result<RunContext<'a>> {
    RunContext::new(servers, &format!("{source_section}\n{}", OutputFormat::Json.output_section()))
}

async fn verify_and_clear(context: RunContext<'_>, sample: Sample, row_count: u64) -> Result<Sample> {
    context.check_entry_count(row_count).await?;
    context.clear().await.map(|()| sample)
}

async fn measure_query_source(servers: &Servers, row_count: u64, repeat_count: u64) -> Result<Vec<Comparison>> {
    Workload::Inserts.create_tables(&servers.mysql, row_count).await?;
    Workload::Inserts.write_backlog(&servers.mysql, row_count).await?;
    let mut comparison = Comparison::new("route-query", row_count);
    for _ in 0..repeat_count {
        let context = create_context(servers, "query = 'SELECT * FROM orders'\nprimary_key = 'id'")?;
        let sample = context.catch_up().await?;
        comparison.replicate_samples.push(verify_and_clear(context, sample, row_count).await?);
        let mut session = servers.mysql.connect_as_root(Some(DATABASE)).await?;
        comparison.record_baseline("a SELECT", server_limits::time_select(&mut session, "SELECT * FROM orders").await?);
    }
    Ok(vec![comparison])
}

async fn measure_trigger_source(servers: &Servers, row_count: u64, repeat_count: u64) -> Result<Vec<Comparison>> {
    let mut comparison = Comparison::new("route-triggers", row_count);
    for _ in 0..repeat_count {
        Workload::Inserts.create_tables(&servers.mysql, row_count).await?;
        let mut context = create_context(servers, "table = 'orders'")?;
        context.source_url = format!("mysql://root@127.0.0.1:{}/{DATABASE}", servers.mysql.port());
        fs::write(context.resolve_path("replicate.toml"), "[source]\nmode = 'triggers'")?;
        context.run_replicate(&["triggers", "install"]).await?;
        context.catch_up().await?;
        Workload::Inserts.write_backlog(&servers.mysql, row_count).await?;
        let mut session = servers.mysql.connect_as_root(Some(DATABASE)).await?;
        let status_table: Option<String> = session.query_first("SHOW TABLES LIKE '_replicate_changes_orders%'").await?;
        let status_table = status_table.ok_or("`triggers install` has created no status table")?;
        // The copy has the ids of the orders, so that the baseline can read them without parsing any JSON.
        session
            .query_drop(format!(
                "CREATE TABLE notes LIKE {status_table}; \
                 INSERT INTO notes SELECT JSON_UNQUOTE(JSON_EXTRACT(new_row, '$.id')), old_row, new_row FROM {status_table}"
            ))
            .await?;
        session.query_drop("DO 0").await?;

        let sample = context.catch_up().await?;
        comparison.replicate_samples.push(verify_and_clear(context, sample, row_count).await?);
        let poll = async {
            loop {
                let change_rows: Vec<Row> = session.query("SELECT * FROM notes ORDER BY id LIMIT 2000").await?;
                let [Some(first_id), Some(last_id)] =
                    [change_rows.first(), change_rows.last()].map(|change_row| change_row?.get::<u64, _>(0))
                else {
                    return Ok(());
                };
                server_limits::time_select(
                    &mut session,
                    &format!("SELECT * FROM orders WHERE id BETWEEN {first_id} AND {last_id}"),
                )
                .await?;
                session.query_drop(format!("DELETE FROM notes WHERE id BETWEEN {first_id} AND {last_id}")).await?;
            }
        };
        comparison.record_baseline("SELECTs and DELETEs", measure_seconds(poll).await?);
    }
    Ok(vec![comparison])
}

/// Measures publishing and consuming. For the baselines, a standalone broker client drains the published messages and
/// publishes them to a second queue, which `replicate` then consumes.
async fn measure_broker(servers: &Servers, row_count: u64, repeat_count: u64) -> Result<Vec<Comparison>> {
    let broker = Broker::start().await;
    let [mut publish_comparison, mut consume_comparison] =
        ["route-broker, out", "route-broker, in"].map(|name| Comparison::new(name, row_count));
    for repeat_index in 0..repeat_count {
        Workload::Inserts.create_tables(&servers.mysql, row_count).await?;
        let [publish_queue, consume_queue] = ["publish", "consume"].map(|prefix| format!("{prefix}-{repeat_index}"));
        for queue in [&publish_queue, &consume_queue] {
            broker.create_queue(queue).await;
        }
        let publisher_context = RunContext::new(
            servers,
            &format!("table = 'orders'\n[[queue]]\ntopic = '{publish_queue}'\nformat = 'canal'"),
        )?;
        fs::write(
            publisher_context.resolve_path("replicate.toml"),
            format!("[targets.queue]\nurl = '{}'", broker.url()),
        )?;
        publisher_context.catch_up().await?;
        Workload::Inserts.write_backlog(&servers.mysql, row_count).await?;
        publish_comparison.replicate_samples.push(publisher_context.catch_up().await?);

        let start_time = Instant::now();
        let messages = broker.drain_queue(&publish_queue).await;
        consume_comparison.record_baseline("its client alone", start_time.elapsed().as_secs_f64());
        let keyed_messages = messages
            .iter()
            .map(|message| (message.key.as_deref().unwrap_or_default(), &message.body))
            .collect::<Vec<_>>();
        let start_time = Instant::now();
        broker.publish_keyed(&consume_queue, &keyed_messages).await;
        publish_comparison.record_baseline("its client alone", start_time.elapsed().as_secs_f64());

        let mut context = create_context(servers, &format!("table = '{DATABASE}.orders'"))?;
        context.source_url = broker.url();
        fs::write(
            context.resolve_path("replicate.toml"),
            format!("name = '{consume_queue}'\n[source]\nqueue = '{consume_queue}'\nformat = 'canal'"),
        )?;
        let sample = context.catch_up().await?;
        consume_comparison.replicate_samples.push(verify_and_clear(context, sample, row_count).await?);
    }
    Ok(vec![publish_comparison, consume_comparison])
}
