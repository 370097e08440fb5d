//! The long-running service: runs every pipeline, reloads the mapping files when they change, and publishes its status.

mod lane;
mod monitoring;
mod reload;
mod sampler;
mod snapshot;

pub use self::{
    monitoring::start_monitoring,
    reload::{DirectoryFingerprint, Service, ServiceState},
};
