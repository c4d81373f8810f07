//! Lets operators watch and steer a node that runs.
//!
//! A node answers its own user and root on a local socket, and Prometheus over HTTP. What is public here is
//! for the `oncewire` command of the same version, which is the other end of that socket.

mod acceptor;
mod exposition;
mod http;
mod local;
mod metrics;
mod report;
mod server;
mod settings;

pub use local::{LocalNode, local_nodes};
pub use metrics::{lasting_name, to_prometheus};
pub use report::{Extension, Report};
pub use server::{Reply, Request, answer};
pub(super) use settings::Admin;

pub use crate::status::queue::{QueueStatus, StoreId, store_id};
