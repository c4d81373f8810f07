//! The command, as real processes on loopback.

mod acks;
mod check;
mod damage;
mod databases;
mod follow;
mod groups;
mod history;
mod input;
mod jobs;
mod json;
mod kept;
mod kills;
mod load;
mod log_soak;
mod namespaces;
mod operate;
mod output;
mod power;
mod relays;
mod released;
mod security;
mod send_recv;
mod services;
mod soak;
mod socket;
mod support;
