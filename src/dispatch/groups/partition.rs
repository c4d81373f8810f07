//! How many partitions a group can have, and what their consumers are called.

/// The maximum number of partitions in a group, and also of members.
pub const MAX_PARTITIONS: u16 = 256;

/// The name of a partition's consumer. Pass it to
/// [`Ring::expect_consumer`](crate::Ring::expect_consumer) to retain ops for a group that has not
/// started yet.
pub fn consumer_name(group: &str, partition: u16) -> String {
    format!("{group}/{partition}")
}
