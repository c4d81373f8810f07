//! Transient messages between nodes, from [`Node::channel`](crate::Node::channel): once, in order, and gone with the link.

mod error;
mod handle;
mod queues;
mod table;

pub use error::ChannelError;
pub use handle::{Channel, ChannelSender, Received};
pub(crate) use table::ChannelTable;
