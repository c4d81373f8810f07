//! Watching and steering a node that runs.
//!
//! On its own host, a node answers its own user and root on an abstract Unix socket, which leaves no
//! file behind. Over its links it answers calls, if that is enabled and the rules allow it.

mod client;
mod commands;
mod exposition;
mod http;
mod metrics;
mod report;
mod server;
mod view;

use serde::{Deserialize, Serialize};

pub use client::{RunningQueue, is_running, local_reports};
pub use commands::{forget, mend, retire, status};
pub use http::serve_metrics;
pub use report::{add_queue, set_problem};
pub use server::serve;
pub use view::role_of;

pub const SERVICE: &str = "oncewire-admin";
/// A socket's name is this, a tag, `/`, and the start of the node's name.
const SOCKET_PREFIX: &str = "oncewire-admin/";

fn name_start(name: &str) -> &str {
    &name[..name.floor_char_boundary(64)]
}

#[derive(Debug, Serialize, Deserialize)]
enum Request {
    Status,
    Forget {
        producer: String,
        consumer: String,
    },
    Retire {
        producer: String,
    },
    Reinstate {
        producer: String,
    },
    Skip {
        consumer: String,
        producer: String,
        through: u64,
    },
    Resolve {
        consumer: String,
        producer: String,
        rolls_back: bool,
        at: Option<u64>,
    },
    /// Its answer is a page of dead letters. That of any other is the node's report afterwards.
    Dead {
        store: report::StoreId,
        order: crate::dead::Order,
    },
}

/// An answer, or why the request was refused.
type Reply<T> = Result<T, String>;
