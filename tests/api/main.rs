//! The library through its public API, by topic.

mod backpressure;
mod calls;
mod causality;
mod channels;
mod closing;
mod conversation;
mod delivery;
mod embedding;
mod failing;
mod file_sink;
mod filters;
mod forks;
mod futures;
mod golden;
mod history;
#[cfg(feature = "jobs")]
mod jobs;
mod link_faults;
mod local_links;
mod low_latency;
mod peers;
mod producer_sink;
mod proxy;
mod relays;
mod release;
mod replicas;
mod resuming;
mod retention;
mod retiring;
mod ring;
mod security;
mod status;
mod support;
mod tasks;
mod typed;
