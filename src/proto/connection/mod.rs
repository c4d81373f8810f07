//! Links as such: framing, the handshake, heartbeats, and whose turn it is to send.

mod decoder;
mod encoder;
mod handshake;
mod link;
mod liveness;
mod table;

pub(super) use decoder::{Arrival, LOOKAHEAD};
pub(crate) use encoder::goodbye_bytes;
pub(crate) use handshake::Identity;
pub(super) use link::{Connection, Payload, Phase};
pub(super) use table::{Change, Connections};
#[cfg(test)]
pub(super) use {decoder::Decoder, encoder::Encoder, liveness::Liveness};
