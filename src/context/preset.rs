//! Where a node runs the work that may block, unless it is told otherwise.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Preset {
    /// On other threads, so that the loop never waits.
    Standard,
    /// On the loop, so that no thread has to be woken for an op.
    LowLatency,
}
