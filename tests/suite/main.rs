//! Every test that needs a server. They are one binary, so that they can share servers.

#[path = "../rig/mod.rs"]
mod rig;

mod bad_input;
mod brokers;
mod caches;
mod cascades;
mod chaos;
mod cluster;
mod commands;
mod consuming;
mod crashes;
mod dead_letters;
mod demo;
mod expressions;
mod failover;
mod files_as_saved;
mod following;
mod formats;
mod healing;
mod init;
mod links;
mod messages;
mod mongo_topologies;
mod outages;
mod ownership;
mod pages;
mod position;
mod queries;
mod readers;
mod reload;
mod rig_itself;
mod schema_changes;
mod sentinel;
mod session_settings;
mod settings;
mod shapes;
mod shipping;
mod standby;
mod structures;
mod tls;
mod triggers;
mod values;
mod verify;
mod visibility;
mod warm;
