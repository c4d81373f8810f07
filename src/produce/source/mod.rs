//! Producers whose ops come from the application's own store instead of a ring.

mod builder;
mod interface;
mod page;
mod server;
mod session;
mod table;

pub use builder::{SourceBuilder, Sourced};
pub use interface::{Opened, Source};
pub use page::Page;
pub(crate) use table::SourceTable;
