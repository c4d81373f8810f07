//! The interface to the database through which a group's members coordinate.

use crate::{Consumer, ConsumerBuilder, Fault};

/// The storage that a group's members share: one membership record, which lists the members and
/// who owns each partition, and a sink for each partition.
///
/// Only the database adapters implement it. Each member calls it from a dedicated thread. When a
/// call fails, the member reports the failure and retries within a second.
pub trait GroupStore: Send + 'static {
    /// Returns the membership record, which is empty for a new group, and a reset counter.
    ///
    /// The counter rises whenever the group's positions are reset. Members then restart their
    /// partitions.
    ///
    /// # Errors
    /// If the store fails.
    #[doc(hidden)]
    fn read(&mut self, group: &str) -> Result<(Vec<u8>, u64), Fault>;

    /// Compare-and-set: replaces the membership record with `new` if it is still `old`. Returns
    /// whether it was replaced.
    ///
    /// # Errors
    /// If the store fails.
    #[doc(hidden)]
    fn swap(&mut self, group: &str, old: &[u8], new: &[u8]) -> Result<bool, Fault>;

    /// Starts a partition's consumer on behalf of the member with this id.
    ///
    /// The consumer's sink must reject a commit whose [advances](crate::Advance::from) do not start
    /// at the stored positions. That check fences off the partition's previous owner.
    ///
    /// # Errors
    /// If the store fails.
    #[doc(hidden)]
    fn run(
        &mut self,
        group: &str,
        member: u64,
        partition: u16,
        consumer: ConsumerBuilder,
    ) -> Result<Consumer, Fault>;

    /// Releases the locks of every member that is not in `members`, because an evicted member may
    /// be frozen in the middle of a transaction. The default does nothing.
    ///
    /// # Errors
    /// If the store fails.
    #[doc(hidden)]
    fn fence(&mut self, group: &str, members: &[u64]) -> Result<(), Fault> {
        let _ = (group, members);
        Ok(())
    }
}
