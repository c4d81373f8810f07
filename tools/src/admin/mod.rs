//! Watching and steering a node that runs.
//!
//! On its own host, a node answers its own user and root on an abstract Unix socket, which leaves no
//! file behind. Over its links it answers calls, if that is enabled and the rules allow it.

mod client;
mod commands;
mod metrics;
mod server;
mod view;

use serde::{Deserialize, Serialize};

pub use client::is_running;
pub use commands::{forget, mend, retire, status};
pub use metrics::serve_metrics;
pub use server::serve;

pub const SERVICE: &str = "oncewire-admin";
/// A socket's name is this, a tag, `/`, and the start of the node's name.
const SOCKET_PREFIX: &str = "oncewire-admin/";

fn name_start(name: &str) -> &str {
    &name[..name.floor_char_boundary(64)]
}

#[derive(Debug, Serialize, Deserialize)]
enum Request {
    Status,
    Forget { producer: String, consumer: String },
    Retire { producer: String },
    Skip { consumer: String, producer: String, through: u64 },
    Resolve { consumer: String, producer: String, rolls_back: bool, at: Option<u64> },
}

/// The node's status after the request, or why that was refused.
type Reply = Result<oncewire::status::Status, String>;
