//! A sink that appends ops to a file, exactly once.
//!
//! The file holds nothing but what the ops were formatted as. Its positions are in a journal beside
//! it, and loading moves whatever the journal does not vouch for to another file.

mod error;
mod file_id;
mod index;
mod journal;
mod output;
mod recovery;
mod rollback;
mod sink;

pub use error::FileSinkError;
pub use sink::FileSink;
