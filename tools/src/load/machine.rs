//! What of this machine keeps a test from showing the link's own speed.

use std::time::Duration;

use indicatif::HumanBytes;

use super::plan::Plan;
use crate::args::Idle;

/// Spinning loops that share cores wait out each other's turns. `nodes` are those on this host.
pub fn lack_of_cores(plan: &Plan, nodes: u64, cores: u64) -> Option<String> {
    // Unless it is inline, a node needs a second thread that appends or commits.
    let busy = if plan.inline { nodes } else { 2 * nodes };
    let inline = if plan.inline { "" } else { "--inline, " };
    (plan.idle == Some(Idle::Spin) && busy > cores).then(|| {
        format!(
            "Spinning takes {busy} cores for this test, and it has {cores}, so its threads wait for each other. \
            Use {inline}fewer nodes, or --idle block."
        )
    })
}

/// TCP carries at most a send buffer in each round trip, and about half of a buffer is the kernel's own.
pub fn small_send_buffer(bytes_per_s: f64, round_trip: Duration, limit: u64) -> Option<String> {
    let under_way = bytes_per_s * round_trip.as_secs_f64();
    (round_trip >= Duration::from_millis(1) && under_way >= limit as f64 / 2.0).then(|| {
        format!(
            "About {} were under way on each link, and this host's send buffers have at most {}. Raise \
            net.ipv4.tcp_wmem here, and net.ipv4.tcp_rmem at the other end.",
            HumanBytes(under_way as u64),
            HumanBytes(limit)
        )
    })
}

/// The size to which Linux lets a send buffer grow.
pub fn send_buffer_limit() -> Option<u64> {
    let sizes = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_wmem").ok()?;
    sizes.split_whitespace().last()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_buffer_is_blamed_only_when_a_long_link_fills_it() {
        let advice = |rate, ms| small_send_buffer(rate, Duration::from_millis(ms), 4 << 20);
        assert!(advice(90e6, 30).is_some_and(|text| text.contains("tcp_wmem")));
        assert_eq!([advice(10e6, 30), advice(90e9, 0)], [None, None]);
    }
}
