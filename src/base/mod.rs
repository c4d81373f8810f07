//! What every other module may use, and which knows nothing of replication.

pub(crate) mod backoff;
pub(crate) mod buffer;
pub(crate) mod deadline;
pub(crate) mod dir;
pub(crate) mod doorbell;
pub(crate) mod fault;
pub(crate) mod file;
pub(crate) mod job;
pub(crate) mod mailbox;
#[cfg(test)]
pub(crate) mod manual_executor;
pub(crate) mod notifier;
pub(crate) mod pending;
pub(crate) mod ready;
pub(crate) mod sleep;
pub(crate) mod sync;
pub(crate) mod thread;
pub(crate) mod time;
pub(crate) mod timers;
