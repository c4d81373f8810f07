//! The application's handle on a node.

use std::fmt;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use futures_lite::{Stream, stream};

use super::status;
use crate::base::thread::{Spawner, join_unless_current};
use crate::channel::Channel;
use crate::consume::{Consumer, ConsumerBuilder, RelayBuilder};
use crate::context::{Command, Context};
use crate::error::{Error, WaitError};
use crate::event::Event;
use crate::log::{Ring, RingError};
use crate::produce::{Producer, Recovery, SourceBuilder};
use crate::proto::{ChannelProfile, Peer, Side};
use crate::replica::{JoiningNode, ReplicaBuilder};
use crate::runtime::NodeState;
use crate::status::Status;
use crate::transport::{Address, Tls};
use crate::wire::Name;

/// One event loop, with its links, its producers and its consumers.
///
/// Dropping the last of its clones shuts it down. Consumers and tasks get a second to end and sync,
/// links a quarter of a second to send what they can, and then the rings are synced. It waits for no
/// absent peer: what is undelivered stays in its ring.
#[derive(Clone)]
#[must_use = "a node shuts down when it is dropped"]
pub struct Node {
    name: Name,
    listening: Vec<SocketAddr>,
    state: Arc<NodeState>,
    /// A handle that has been [lent](Self::lend) has none.
    owner: Option<Arc<Owner>>,
}

/// Shuts the node down when it is dropped.
pub(super) struct Owner {
    context: Arc<Context>,
    /// The loop's thread, unless the node has a driver.
    pub thread: Option<JoinHandle<()>>,
    /// What answers operators, until it is dropped.
    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    pub servers: Vec<Box<dyn Send + Sync>>,
    pub metrics_address: Option<SocketAddr>,
}

impl Node {
    pub(crate) fn new(name: Name, listening: Vec<SocketAddr>, state: Arc<NodeState>) -> Self {
        let owner = Owner {
            context: state.context.clone(),
            thread: None,
            servers: Vec::new(),
            metrics_address: None,
        };
        Self { name, listening, state, owner: Some(Arc::new(owner)) }
    }

    /// For the builder, before the handle has been cloned.
    pub(super) fn owner_mut(&mut self) -> &mut Owner {
        self.owner.as_mut().and_then(Arc::get_mut).expect("it is the only handle")
    }

    pub(crate) fn state(&self) -> &NodeState {
        &self.state
    }

    pub(crate) fn spawner(&self) -> Spawner {
        self.state.context.executor().spawner()
    }

    fn send(&self, command: Command) -> Result<(), Error> {
        self.state.context.send(command)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The TCP addresses on which it listens, with the real port where 0 was asked for.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.listening
    }

    /// Where it serves its [metrics](crate::NodeBuilder::admin), if it does and this handle is not a lent one.
    pub fn metrics_addr(&self) -> Option<SocketAddr> {
        self.owner.as_ref()?.metrics_address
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
        Recovery::begin(Name::new(name)?, ring, self.state.context.clone())
    }

    /// Has the consumers of a ring that cannot be opened halt with the range of its damage, instead
    /// of waiting for it. Returns whether `error` is [`RingError::Damaged`], as others are ignored.
    pub fn report_damage(&self, error: &RingError) -> bool {
        self.state.context.report_damage(error)
    }

    /// Begins a producer whose ops come from a [`Source`](crate::source::Source), such as a database's outbox.
    pub fn source(&self, name: &str) -> SourceBuilder {
        SourceBuilder::new(self.state.context.clone(), self.state.sources.clone(), name)
    }

    /// Begins this node's member of the [replica set](crate::replica) that holds a producer.
    pub fn replica(&self, producer: &str, ring: Ring) -> ReplicaBuilder {
        let node = JoiningNode {
            name: self.name.clone(),
            scope: self.state.scope,
            context: self.state.context.clone(),
            consumers: self.state.consumers.clone(),
            replicas: self.state.replicas.clone(),
        };
        ReplicaBuilder::new(node, producer, ring)
    }

    /// Begins a consumer. Producers know it by its name, so keep that with its sink.
    pub fn consumer(&self, name: &str) -> ConsumerBuilder {
        ConsumerBuilder::new(self.state.consumers.clone(), name)
    }

    /// Begins a relay, which keeps a copy of other nodes' producers and offers it to every peer.
    ///
    /// To their holders it is a consumer of this name, whose durable position is its synced copy.
    pub fn relay(&self, name: &str) -> RelayBuilder {
        RelayBuilder::new(self.state.consumers.clone(), name)
    }

    /// Declares that a producer has gone for good, so that no op here waits for its ops any more.
    ///
    /// This node's producers stop depending on it, and its consumers store the fact in their sinks.
    /// Ops of it that do arrive are still delivered. Other nodes have to be told separately. It no longer
    /// counts towards a consumer's limit, and a relay closes its copy once every consumer has all of that.
    ///
    /// The latest 4,096 retirements are remembered. A consumer that has forgotten a producer holds back
    /// any unknown one that is as old, until that is [reinstated](Self::reinstate).
    ///
    /// # Errors
    /// If the name is not valid.
    pub fn retire(&self, producer: &str) -> Result<(), Error> {
        self.state.consumers.retire(&Name::new(producer)?);
        Ok(())
    }

    /// Undoes [`retire`](Self::retire), here and in the sinks of the consumers that run now. Returns
    /// whether the producer was retired, or was held back as one that may have been.
    ///
    /// Ops that arrive from now on wait for it again, and new ops depend on it. Those that were
    /// committed or appended meanwhile stay as they are.
    pub fn reinstate(&self, producer: &str) -> bool {
        Name::new(producer).is_ok_and(|producer| self.state.consumers.reinstate(&producer))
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
        let profile =
            ChannelProfile { name: Name::new(name)?, partner: Name::new(partner)?, priority };
        Channel::open(&self.state.channels, profile)
    }

    /// A handle that does not keep the node running, as a clone would. A handler or a task that kept a clone
    /// would keep its node running for ever.
    pub fn lend(&self) -> Self {
        let mut lent = self.clone();
        lent.owner = None;
        lent
    }

    /// Keeps a link to `address` from now on, redialling whenever it is down.
    ///
    /// # Errors
    /// If the text is not an address.
    pub fn connect(&self, address: impl ToString) -> Result<(), Error> {
        self.send(Command::Connect(self.state.scope.parse(&address.to_string())?))
    }

    /// Keeps a link to each of up to 1,024 addresses that a name has, where `connect` takes the
    /// first that answers.
    ///
    /// The name is looked up again after each [timeout](crate::NodeBuilder::timeout). An address that it
    /// has lost keeps its link, but is not redialled.
    ///
    /// # Errors
    /// If the text is not an address.
    pub fn connect_each(&self, name: impl ToString) -> Result<(), Error> {
        self.send(Command::ConnectEach(self.state.scope.parse(&name.to_string())?))
    }

    /// Ends the links to what was given to `connect` or `connect_each`, and stops dialling it.
    ///
    /// # Errors
    /// If the text is not an address.
    pub fn disconnect(&self, address: impl ToString) -> Result<(), Error> {
        self.send(Command::Disconnect(Address::parse(&address.to_string())?))
    }

    /// Makes a link of a connection whose other end is attached to, or was accepted by, a node.
    ///
    /// It is not redialled. Under TLS, the two ends must give different sides.
    ///
    /// # Errors
    /// If the node has shut down, or the stream would carry plaintext beyond this host.
    pub fn attach(&self, stream: TcpStream, side: Side) -> Result<(), Error> {
        stream.peer_addr().map_or(Ok(()), |peer| self.state.scope.check(peer))?;
        self.send(Command::Attach(stream, side))
    }

    /// The peers with which a link is up, once for each link.
    pub fn peers(&self) -> Vec<Peer> {
        self.state.context.events().health().peers.values().cloned().collect()
    }

    /// Takes the oldest event, waiting up to `timeout` for one. The latest 1,024 are kept.
    ///
    /// It blocks even a driver's thread, and waits on after a shutdown. [`wait_event`](Self::wait_event) does neither.
    pub fn next_event(&self, timeout: Duration) -> Option<Event> {
        self.state.context.events().next(timeout)
    }

    /// As [`next_event`](Self::next_event), but says why there is no event.
    ///
    /// # Errors
    /// If the time runs out, or the node has shut down with no event left. On a thread that runs a loop or
    /// a handler, it is [`WaitError::WouldBlock`] instead of waiting.
    pub fn wait_event(&self, timeout: Duration) -> Result<Event, WaitError> {
        self.state.context.events().wait(timeout)
    }

    /// Takes the oldest event, if there is one.
    pub fn try_next_event(&self) -> Option<Event> {
        self.next_event(Duration::ZERO)
    }

    /// Takes the events as a stream, which ends when the node has shut down. Each event is taken only once.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        Box::pin(stream::unfold(self.state.context.events().clone(), async |events| {
            events.wait_async().await.ok().map(|event| (event, events))
        }))
    }

    /// How far everything has got, and what holds it up. It waits for neither the loop nor any sink.
    pub fn status(&self) -> Status {
        status::collect(&self.name, &self.state)
    }

    /// As [`Producer::forget`], for any producer, source or copy of this node.
    pub fn forget(&self, producer: &str, consumer: &str) -> bool {
        self.state.context.logs().get(producer).is_some_and(|log| log.forget(consumer))
    }

    /// Another handle on a consumer or a relay that runs here.
    pub fn find_consumer(&self, name: &str) -> Option<Consumer> {
        self.state.consumers.find(name).map(Consumer::new)
    }

    /// Has all that a [peer](Self::peers) does [authorised](crate::NodeBuilder::authorise) again, after
    /// the answers for it have changed. Its links are dropped, and whichever end dialled them redials.
    ///
    /// # Errors
    /// If the node has shut down.
    pub fn reauthorise(&self, peer: &str) -> Result<(), Error> {
        self.send(Command::Reauthorise(peer.into()))
    }

    /// Replaces the certificates, for the links from now on. Those that are up stay so, unless their
    /// peers are trusted no longer.
    ///
    /// # Errors
    /// If the node was built without TLS, or the certificate is not for its name.
    pub fn reload_tls(&self, tls: Tls) -> Result<(), Error> {
        tls.check_own(&self.name)?;
        match &mut *self.state.tls.lock() {
            Some(old) => *old = tls,
            None => {
                return Err(Error::Tls(
                    "this node has links without TLS: build it with a certificate".into(),
                ));
            }
        }
        self.send(Command::RecheckPeers)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.context.post(Command::Shutdown);
        self.thread.take().into_iter().for_each(join_unless_current);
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
