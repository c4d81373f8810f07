//! The command, as real processes on loopback.

mod kills;
mod load;
mod relays;
mod send_recv;
mod support;
