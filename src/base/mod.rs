//! What every other module may use, and which knows nothing of replication.

pub(crate) mod dir;
pub(crate) mod doorbell;
pub(crate) mod fault;
pub(crate) mod file;
pub(crate) mod patience;
pub(crate) mod sync;
pub(crate) mod time;
