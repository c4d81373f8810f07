//! What runs a node: the loop that joins the protocol to sockets and timers, and the threads beside it.
//!
//! A step of the loop costs what is ready, does a bounded amount for each link, and never waits for a
//! disk or a name lookup. [`EventLoop`] is a function of readiness and time, so the simulator runs it too.

mod dialers;
mod event_loop;
mod idle;
mod jobs;
mod links;
mod polled;
mod poller;
mod pool;
mod state;
mod sys;
mod tasks;
mod threads;

pub(crate) use dialers::Resolver;
pub(crate) use event_loop::{EventLoop, Settings};
pub use idle::Idle;
pub(crate) use poller::{Poller, new_poll};
pub(crate) use state::NodeState;
pub(crate) use tasks::RunningTask;
pub(crate) use threads::Threads;
