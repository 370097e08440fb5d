//! Observability: logging, the metrics of each lane, the health checks, and the HTTP endpoints that publish them.

mod health;
pub mod http;
mod lag;
mod log;
mod metrics;
mod status;

pub use self::{
    lag::LagTracker,
    log::{LogFormat, init_logging, print_error, print_notice},
    metrics::{HistoryPoint, LeaderMetrics, MetricsState, OutputMetrics, PipelineMetrics, Role},
    status::{AuditStatus, LaneView, OutputState, OutputStatus, OutputView, StatusSnapshot},
};
