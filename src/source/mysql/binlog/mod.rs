//! Streams changes from the binary log.

mod catalog_snapshot;
mod change_stream;
mod dump;
pub mod event;
mod gtid;
mod history;
mod indirect_writes;
mod lookahead;
mod monitor;
mod resume_state;
mod schema;
mod segmenter;
mod source;
mod statement;
mod transaction;

pub use dump::BinlogDump;
pub use history::Continuity;
pub use resume_state::BinlogResumeState;
pub use source::BinlogSource;
