//! Tests that values decoded from the binlog and from queries are equal, and match the server's `SELECT` output.

mod catalog;
mod charsets;
mod edge_cases;
mod fixture;
mod joins;
mod mixed_joins;
mod pagination;
pub mod random;
mod targets;
