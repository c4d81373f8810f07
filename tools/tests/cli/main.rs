//! The command, as real processes on loopback.

mod databases;
mod history;
mod kills;
mod load;
mod power;
mod relays;
mod send_recv;
mod support;
