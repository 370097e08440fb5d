//! The types that all layers share. This module depends on no other module of the crate.

mod audit;
mod batch;
mod change;
mod checkpoint;
pub mod collation;
mod comparison;
mod declared_table;
mod entry;
mod entry_format;
mod format;
mod local_index;
mod pipeline_id;
mod position;
mod read;
mod resume_state;
mod row;
mod table;
mod value;

pub use audit::*;
pub use batch::*;
pub use change::*;
pub use checkpoint::*;
pub use comparison::*;
pub use declared_table::*;
pub use entry::*;
pub use entry_format::*;
pub use format::*;
pub use local_index::*;
pub use pipeline_id::*;
pub use position::*;
pub use read::*;
pub use resume_state::*;
pub use row::*;
pub use table::*;
pub use value::*;
