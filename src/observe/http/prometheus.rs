//! Encodes a status snapshot in the Prometheus text format. `docs/monitoring.md` describes each metric.

use std::fmt;

use procfs::process::Process;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, prometheus_text},
    metrics::{
        MetricType::{self, Counter, Gauge},
        counter::ConstCounter,
        gauge::ConstGauge,
    },
    registry::Registry,
};

use crate::observe::{LaneView, OutputState, OutputView, Role, StatusSnapshot};

/// A metric's name, type, help text and value getter. The encoder appends `_total` to the name of a counter.
type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> Option<f64>);
type Labels<'a> = Vec<(&'static str, &'a str)>;

const PROCESS_METRICS: &[Metric<StatusSnapshot>] = &[
    ("replicate_healthy", Gauge, "Whether /healthz returns 200.", |snapshot| {
        bool_to_sample(snapshot.list_health_failures().is_empty())
    }),
    ("replicate_ready", Gauge, "Whether /readyz returns 200.", |snapshot| {
        bool_to_sample(snapshot.list_readiness_failures().is_empty())
    }),
    ("replicate_reload_failed", Gauge, "Whether the last reload of the mapping files failed.", |snapshot| {
        bool_to_sample(!snapshot.mapping_errors.is_empty())
    }),
    ("process_start_time_seconds", Gauge, "When the service started.", |snapshot| {
        Some(snapshot.started_at.as_second() as f64)
    }),
    ("process_resident_memory_bytes", Gauge, "Resident memory.", |_| read_resident_bytes()),
    ("process_open_fds", Gauge, "Open file descriptors.", |_| count_open_descriptors()),
];

const LANE_METRICS: &[Metric<LaneView>] = &[
    ("replicate_leader", Gauge, "Whether this process holds the lane's lease.", |lane| {
        bool_to_sample(lane.holds_lease)
    }),
    ("replicate_standby", Gauge, "Whether this process waits for the lease.", |lane| {
        bool_to_sample(lane.role == Role::Standby)
    }),
    ("replicate_stalled", Gauge, "Whether the lane makes no progress.", |lane| bool_to_sample(!lane.stalls.is_empty())),
    ("replicate_lag_seconds", Gauge, "Age of the oldest commit not applied to the target.", |lane| lane.lag_seconds),
    ("replicate_retries", Counter, "Failed operations that were retried.", |lane| count_to_sample(lane.retry_count)),
    ("replicate_batches", Counter, "Batches committed to the target.", |lane| count_to_sample(lane.batch_count)),
    ("replicate_batch_seconds", Counter, "Time spent committing batches.", |lane| Some(lane.batch_seconds)),
];

const OUTPUT_METRICS: &[Metric<OutputView>] = &[
    ("replicate_changes_in", Counter, "Row changes read from the source.", |output| {
        count_to_sample(output.counters.changes_in)
    }),
    ("replicate_writes_out", Counter, "Entries written or deleted by row changes.", |output| {
        count_to_sample(output.counters.writes_out)
    }),
    ("replicate_refusals", Counter, "Writes that became dead letters.", |output| {
        count_to_sample(output.counters.rejected_write_count)
    }),
    ("replicate_warms", Counter, "Full table loads started.", |output| count_to_sample(output.counters.warm_count)),
    ("replicate_rows_warmed", Counter, "Rows read by loads.", |output| count_to_sample(output.counters.rows_warmed)),
    ("replicate_dead_letters", Gauge, "Unresolved dead letters.", |output| {
        get_known_state(output).and(count_to_sample(output.status.dead_letter_count))
    }),
    ("replicate_warm_rows", Gauge, "Rows that the latest load has read.", |output| {
        get_known_state(output).and(count_to_sample(output.status.counts.rows_warmed))
    }),
    (
        "replicate_warm_rows_estimated",
        Gauge,
        "Rows in a warming output's tables, by the source's statistics.",
        |output| count_to_sample(output.estimated_rows?),
    ),
    ("replicate_audit_mismatches", Counter, "Entries that the audit found wrong and repaired.", |output| {
        count_to_sample(output.counters.audit_mismatch_count)
    }),
    ("replicate_audit_completed_timestamp_seconds", Gauge, "When the audit's last pass ended.", |output| {
        Some(output.status.audit.as_ref()?.completed_at?.as_second() as f64)
    }),
    ("replicate_query_last_run_timestamp_seconds", Gauge, "Start time of the query's last successful run.", |output| {
        Some(output.status.last_run?.as_second() as f64)
    }),
    ("replicate_query_next_run_timestamp_seconds", Gauge, "When the query's next run is due.", |output| {
        get_known_state(output).and(Some(output.status.next_run?.as_second() as f64))
    }),
];

const STATES: [OutputState; 5] =
    [OutputState::Cold, OutputState::Warming, OutputState::Live, OutputState::Stopped, OutputState::Retired];

pub fn encode_text(snapshot: StatusSnapshot) -> String {
    let mut registry = Registry::default();
    let mut text = String::new();
    registry.register_collector(Box::new(SnapshotCollector(snapshot)));
    prometheus_text::encode(&mut text, &registry).expect("writing to a String cannot fail");
    text
}

struct SnapshotCollector(StatusSnapshot);

impl fmt::Debug for SnapshotCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SnapshotCollector")
    }
}

impl Collector for SnapshotCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Self(snapshot) = self;
        let encoder = &mut encoder;
        let lanes: Vec<_> = snapshot.targets.iter().map(|lane| (vec![("target", lane.name.as_str())], lane)).collect();
        let mut outputs = Vec::new();
        for (labels, lane) in &lanes {
            for output in &lane.outputs {
                let output_labels =
                    [("mapping", output.status.mapping.as_str()), ("output", output.status.output.as_str())];
                outputs.push(([labels.as_slice(), &output_labels].concat(), output));
            }
        }
        let mut states = Vec::new();
        for (labels, output) in &outputs {
            let Some(current_state) = get_known_state(output) else { continue };
            let build_state_labels = |state: OutputState| [labels.as_slice(), &[("state", state.into())]].concat();
            states.extend(
                STATES.map(|state| (build_state_labels(state), if state == current_state { &true } else { &false })),
            );
        }
        let info_labels = vec![("version", snapshot.version), ("name", snapshot.name.as_deref().unwrap_or_default())];

        encode_metrics(
            encoder,
            &[("replicate_info", Gauge, "The version, and the deployment's name.", |()| Some(1.0))],
            &[(info_labels, &())],
        )?;
        encode_metrics(encoder, PROCESS_METRICS, &[(Vec::new(), snapshot)])?;
        encode_metrics(encoder, LANE_METRICS, &lanes)?;
        encode_metrics(encoder, OUTPUT_METRICS, &outputs)?;
        encode_metrics(
            encoder,
            &[("replicate_output_state", Gauge, "1 for the state that the output is in.", |is_current| {
                bool_to_sample(*is_current)
            })],
            &states,
        )
    }
}

fn encode_metrics<T>(encoder: &mut DescriptorEncoder, metrics: &[Metric<T>], series: &[(Labels, &T)]) -> fmt::Result {
    for (name, kind, help, get_value) in metrics {
        let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
        for (labels, subject) in series {
            let Some(value) = get_value(subject) else { continue };
            let sample = family.encode_family(labels)?;
            match kind {
                Counter => ConstCounter::new(value).encode(sample)?,
                _ => ConstGauge::new(value).encode(sample)?,
            }
        }
    }
    Ok(())
}

fn bool_to_sample(value: bool) -> Option<f64> {
    Some(value.into())
}

fn count_to_sample(count: u64) -> Option<f64> {
    Some(count as f64)
}

/// Returns the state of `output`, or `None` on a standby. A standby omits the output gauges, so no alert fires twice.
fn get_known_state(output: &OutputView) -> Option<OutputState> {
    Some(output.status.state).filter(|state| *state != OutputState::Unknown)
}

fn read_resident_bytes() -> Option<f64> {
    let kibibytes = Process::myself().ok()?.status().ok()?.vmrss?;
    count_to_sample(kibibytes << 10)
}

fn count_open_descriptors() -> Option<f64> {
    let descriptor_count = Process::myself().ok()?.fd_count().ok()?;
    count_to_sample(descriptor_count as u64)
}
