//! A node: one event loop that joins links, producers and consumers.
//!
//! `event_loop` is a `step(now)` function over the traits in `network`. `driver` waits for it with
//! mio, and the rest of this module is how the application's threads reach it.

mod access;
mod alarm;
mod builder;
mod channel;
mod driver;
pub(crate) mod event_loop;
pub(crate) mod host;
mod idle;
mod membership;
pub(crate) mod network;
mod operate;
pub(crate) mod task;
mod tcp;
mod tls;

use std::fmt;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use self::access::Action;
pub use self::builder::NodeBuilder;
pub use self::channel::{Channel, ChannelError, ChannelSender, Received};
pub use self::driver::Driver;
pub use self::idle::Idle;
pub(crate) use self::membership::{Command, Membership};
use self::network::Address;
pub use self::task::{Next, Place, Task, TaskBuilder};
pub use self::tls::{Tls, Trust};
use crate::consume::{ConsumerBuilder, ConsumerHome, RelayBuilder};
use crate::error::Error;
use crate::event::Event;
use crate::home::Home;
use crate::produce::{Producer, Recovery, SourceBuilder};
use crate::ring::{Ring, RingError};
use crate::wire::Name;

/// One event loop, with its links, its producers and its consumers.
///
/// Dropping it shuts it down. Consumers and tasks get a second to end and sync, links a
/// quarter of a second to send what they can, and then the rings are synced. It waits for no
/// absent peer: what is undelivered stays in its ring.
#[must_use = "a node shuts down when it is dropped"]
pub struct Node {
    name: Name,
    listening: Vec<SocketAddr>,
    membership: Membership,
    thread: Option<JoinHandle<()>>,
    is_lent: bool,
}

/// A node at the other end of a link.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// Its name.
    pub name: String,
    /// The address that was dialled, or that it came from.
    pub address: String,
    /// The round trip of the last heartbeat, queueing included.
    pub round_trip: Option<Duration>,
    /// How far its wall clock is ahead of this host's, in microseconds.
    pub clock_offset_us: Option<i64>,
    /// The channels that it has opened and that have no partner here, which shows a mistyped name.
    pub unpaired_channels: Vec<String>,
}

/// How this end came by a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Side {
    /// It connected.
    Dialled,
    /// It listened.
    Accepted,
}

impl Node {
    pub(crate) fn new(name: Name, listening: Vec<SocketAddr>, membership: Membership) -> Self {
        Self { name, listening, membership, thread: None, is_lent: false }
    }

    fn home(&self) -> Arc<Membership> {
        Arc::new(self.membership.clone())
    }

    /// Begins a node. No two nodes that link with one peer may have the same name.
    pub fn builder(name: &str) -> NodeBuilder {
        NodeBuilder::new(name)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The addresses on which it listens, with the real port where 0 was asked for.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.listening
    }

    /// Opens a new epoch of a producer in `ring`, and offers it to every peer.
    ///
    /// A ring on disk is synced once before this returns. If it has lost unsynced ops that consumers
    /// may hold, this first waits up to 30 s for them to hand those back: see [`recover`](Self::recover).
    ///
    /// # Errors
    /// If the name is not valid or is taken, the ring is another producer's, is superseded or cannot
    /// be synced, or consumers stay silent.
    pub fn producer(&self, name: &str, ring: Ring) -> Result<Producer, Error> {
        const HAND_BACK_TIMEOUT: Duration = Duration::from_secs(30);
        let recovery = self.recover(name, ring)?;
        // Whoever is still silent is named by `finish`.
        let _ = recovery.wait(HAND_BACK_TIMEOUT);
        recovery.finish()
    }

    /// As [`producer`](Self::producer), but leaves it to the caller how long to wait for consumers
    /// to hand back a lost tail, and whether to abandon those that stay silent.
    ///
    /// # Errors
    /// If the name is not valid, or the ring is another producer's.
    pub fn recover(&self, name: &str, ring: Ring) -> Result<Recovery, Error> {
        Recovery::begin(Name::new(name)?, ring, self.home())
    }

    /// Has the consumers of a ring that cannot be opened halt with the range of its damage, instead
    /// of waiting for it. Returns whether `error` is [`RingError::Damaged`], as others are ignored.
    pub fn report_damage(&self, error: &RingError) -> bool {
        self.membership.report_damage(error)
    }

    /// Begins a producer whose ops come from a [`Source`](crate::source::Source), such as a database's outbox.
    pub fn source(&self, name: &str) -> SourceBuilder {
        SourceBuilder::new(self.home(), name)
    }

    /// Begins a consumer. Producers know it by its name, so keep that with its sink.
    pub fn consumer(&self, name: &str) -> ConsumerBuilder {
        ConsumerBuilder::new(self.home(), name)
    }

    /// Begins a relay, which keeps a copy of other nodes' producers and offers it to every peer.
    ///
    /// To their holders it is a consumer of this name, whose durable position is its synced copy.
    pub fn relay(&self, name: &str) -> RelayBuilder {
        RelayBuilder::new(self.home(), name)
    }

    /// Declares that a producer has gone for good, so that no op here waits for its ops any more.
    ///
    /// This node's producers stop depending on it, and its consumers store the fact in their sinks.
    /// Ops of it that do arrive are still delivered. Other nodes have to be told separately.
    ///
    /// # Errors
    /// If the name is not valid.
    pub fn retire(&self, producer: &str) -> Result<(), Error> {
        self.membership.retire(&Name::new(producer)?);
        Ok(())
    }

    /// Undoes [`retire`](Self::retire), here and in the sinks of the consumers that run now. Returns
    /// whether the producer was retired.
    ///
    /// Ops that arrive from now on wait for it again, and new ops depend on it. Those that were
    /// committed or appended meanwhile stay as they are.
    pub fn reinstate(&self, producer: &str) -> bool {
        Name::new(producer).is_ok_and(|producer| self.membership.reinstate(&producer))
    }

    /// Opens a channel with each peer that opens one of this name.
    ///
    /// On a busy link a higher `priority` goes first. Batches of ops come just after priority 0.
    ///
    /// # Errors
    /// If the name is not valid or is taken, or the node has 256 channels.
    pub fn channel(&self, name: &str, priority: i8) -> Result<Channel, Error> {
        self.channel_with(name, name, priority)
    }

    /// As [`channel`](Self::channel), for a protocol with two roles: it is open with each channel
    /// that has these two names the other way round, on a peer or on this very node.
    ///
    /// # Errors
    /// As for `channel`.
    pub fn channel_with(&self, name: &str, partner: &str, priority: i8) -> Result<Channel, Error> {
        self.membership.add_channel(Name::new(name)?, Name::new(partner)?, priority)
    }

    /// Begins a task. Events give its name.
    pub fn task(&self, name: &str, place: Place) -> TaskBuilder {
        TaskBuilder::new(self.lend(), name, place)
    }

    /// Another handle, for another thread. Dropping it does not shut the node down, nor does keeping it prevent that.
    pub fn lend(&self) -> Self {
        let mut lent =
            Self::new(self.name.clone(), self.listening.clone(), self.membership.clone());
        lent.is_lent = true;
        lent
    }

    /// Keeps a link to `address` from now on, redialling whenever it is down.
    ///
    /// # Errors
    /// If the text is not of the form `HOST:PORT`.
    pub fn connect(&self, address: impl ToString) -> Result<(), Error> {
        self.membership.send(Command::Connect(self.membership.range().parse(&address.to_string())?))
    }

    /// Keeps a link to each of up to 1,024 addresses that a name has, where `connect` takes the
    /// first that answers.
    ///
    /// The name is looked up again after each [timeout](NodeBuilder::timeout). An address that it
    /// has lost keeps its link, but is not redialled.
    ///
    /// # Errors
    /// If the text is not of the form `HOST:PORT`.
    pub fn connect_each(&self, name: impl ToString) -> Result<(), Error> {
        self.membership
            .send(Command::ConnectEach(self.membership.range().parse(&name.to_string())?))
    }

    /// Ends the links to what was given to `connect` or `connect_each`, and stops dialling it.
    ///
    /// # Errors
    /// If the text is not of the form `HOST:PORT`.
    pub fn disconnect(&self, address: impl ToString) -> Result<(), Error> {
        self.membership.send(Command::Disconnect(Address::parse(&address.to_string())?))
    }

    /// Makes a link of a connection whose other end is attached to, or was accepted by, a node.
    ///
    /// It is not redialled. Under TLS, the two ends must give different sides.
    ///
    /// # Errors
    /// If the node has shut down, or the stream would carry plaintext beyond this host.
    pub fn attach(&self, stream: TcpStream, side: Side) -> Result<(), Error> {
        stream.peer_addr().map_or(Ok(()), |peer| self.membership.range().check(peer))?;
        self.membership.send(Command::Attach(stream, side))
    }

    /// The peers with which a link is up, once for each link.
    pub fn peers(&self) -> Vec<Peer> {
        self.membership.peers().values().cloned().collect()
    }

    /// Takes the oldest event, waiting up to `timeout` for one. The latest 1,024 are kept.
    pub fn next_event(&self, timeout: Duration) -> Option<Event> {
        self.membership.events().next(timeout)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !self.is_lent {
            let _ = self.membership.send(Command::Shutdown);
        }
        if let Some(looping) =
            self.thread.take().filter(|looping| looping.thread().id() != thread::current().id())
        {
            let _ = looping.join();
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("name", &self.name)
            .field("listening", &self.listening)
            .finish_non_exhaustive()
    }
}
