//! Implements the MySQL and MariaDB sources: the binary log, triggers and scheduled queries.

pub mod binlog;
mod capture_mode;
pub mod catalog;
pub mod charset;
pub mod collation;
mod collation_list;
mod compression;
mod connector;
pub mod ddl;
mod error;
mod error_code;
mod event_types;
pub mod jsonb;
mod log_coverage;
mod non_binlog;
mod query;
mod reader;
pub mod rows;
pub mod select;
mod server;
mod settings;
mod sort_buffer;
pub mod tokens;
mod triggers;

pub use binlog::BinlogSource;
pub use connector::MySqlConnector;
pub use server::MySql;
