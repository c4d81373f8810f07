//! The public face of a node: building it, driving its loop, and starting things in it.

#[cfg(feature = "admin")]
pub mod admin;
mod builder;
mod driver;
mod handle;
mod status;
mod task;

pub use builder::NodeBuilder;
pub use driver::Driver;
pub use handle::Node;
pub use task::{Next, Place, Task, TaskBuilder};
