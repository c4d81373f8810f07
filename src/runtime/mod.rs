//! What runs a node: the loop that joins the protocol to sockets and timers, and the threads beside it.
//!
//! A step of the loop costs what is ready, does a bounded amount for each link, and never waits for a
//! disk or a name lookup. [`EventLoop`] is a function of readiness and time, so the simulator runs it too.

mod dialers;
mod event_loop;
mod idle;
mod jobs;
mod links;
#[cfg(feature = "tokio")]
mod on_tokio;
mod polled;
mod poller;
mod pool;
mod state;
mod tasks;
mod threads;

pub(crate) use dialers::Resolver;
pub(crate) use event_loop::{EventLoop, Settings};
pub use idle::Idle;
#[cfg(feature = "tokio")]
pub(crate) use on_tokio::run_on_tokio;
pub(crate) use poller::{Poller, WaitSet};
pub(crate) use state::NodeState;
pub(crate) use tasks::RunningTask;
pub(crate) use threads::Threads;
