//! The library through its public API, by topic.

mod backpressure;
mod channels;
mod delivery;
mod failing;
mod file_sink;
mod history;
mod link_faults;
mod peers;
mod proxy;
mod ring;
mod support;
