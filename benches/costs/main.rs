//! Whether a node's costs follow its work: `cargo bench --bench costs [-- FILTER]`.
//!
//! Each figure is the median of interleaved rounds.

mod churn;
mod hub;
mod idle;
mod reads;
mod support;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn main() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    if hub::serve_if_asked() {
        return;
    }
    let parts: [(&str, fn()); 6] = [
        ("idle", idle::run),
        ("churn", churn::run),
        ("hub", hub::run),
        ("subscribing", reads::subscribing),
        ("partitions", reads::partitions),
        ("replay", reads::replay),
    ];
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    for (name, run) in parts {
        if filter.as_ref().is_none_or(|filter| name.contains(filter)) {
            run();
        }
    }
}
