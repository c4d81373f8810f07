//! What a seed decides before its schedule begins.

#[derive(Debug)]
pub struct Plan {
    /// The first members are the first nodes. After them comes one that may be added, and then the far consumer.
    pub members: usize,
    pub counts_synced: bool,
    /// Whether it lets a member lose its disk while another has not recovered from that.
    pub is_harsh: bool,
    /// So many of the first members run a consumer, and are never removed.
    pub local_consumers: usize,
    /// Whether such a consumer loses its state in some crashes, and may then be rebuilt from a snapshot.
    pub has_snapshots: bool,
    /// Whether the far node also has a producer that feeds the set.
    pub has_writer: bool,
    pub ring_len: u64,
    pub fault_rate: u32,
    pub steps: u32,
}

impl Plan {
    pub fn draw(rng: &mut fastrand::Rng) -> Self {
        Self {
            members: [3, 3, 5][rng.usize(..3)],
            counts_synced: rng.u8(..3) == 0,
            is_harsh: rng.u8(..3) == 0,
            local_consumers: rng.usize(..3),
            has_snapshots: rng.bool(),
            has_writer: rng.bool(),
            ring_len: [8 << 10, 64 << 10][rng.usize(..2)],
            fault_rate: [3, 8, 20][rng.usize(..3)],
            steps: [1000, 1000, 2000, 6000][rng.usize(..4)],
        }
    }

    /// The node that is never a member.
    pub fn far(&self) -> usize {
        self.members + 1
    }
}
