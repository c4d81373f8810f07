//! Watching and steering a node that runs, on this host or over a link.

mod client;
mod commands;
mod extension;
mod view;

pub use client::{RunningQueue, is_running, local_reports};
pub use commands::{forget, mend, retire, status};
pub use extension::{CommandExtension, SERVICE, add_queue, serve_remotely, set_problem};
pub use view::role_of;
