//! The holder's end of subscriptions: offering logs, admitting consumers, and sending them batches.

mod admission;
mod filtering;
mod publication;
mod slot_index;
mod table;
mod window;

pub(super) use admission::PeerTrust;
pub(crate) use table::LogId;
pub(super) use table::Publisher;
