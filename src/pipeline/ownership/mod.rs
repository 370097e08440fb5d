//! Keeps projects and deployments that share a target from modifying each other's entries.
//!
//! - Deployments with different names have different checkpoints. They record their `claims` in a shared registry.
//! - Projects with the same name would share a checkpoint, so `project` lets only one of them use it.

mod claims;
mod project;

pub use self::{
    claims::{ClaimClient, ClaimOutcome, OutputRecords},
    project::check_project,
};
