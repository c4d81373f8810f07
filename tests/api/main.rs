//! The library through its public API, by topic.

mod backpressure;
mod causality;
mod channels;
mod delivery;
mod failing;
mod file_sink;
mod filters;
mod forks;
mod futures;
mod history;
mod link_faults;
mod peers;
mod proxy;
mod relays;
mod release;
mod retention;
mod ring;
mod support;
