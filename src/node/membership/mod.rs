//! What belongs to a node, and how other threads tell its loop of changes.

mod consumers;
mod producers;

use std::collections::BTreeMap;
use std::io;
use std::mem;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Weak};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, MutexGuard};

use super::channel::{Channel, Endpoint, MAX_CHANNELS};
use super::host::{Host, Joiner};
use super::network::{Address, LinkKey, Range};
use super::task::{Leash, Runner};
use super::{Peer, Side, Tls};
use crate::base::doorbell::Doorbell;
use crate::base::time::Now;
use crate::causality::NodeClock;
use crate::consume::Scheduler;
use crate::error::Error;
use crate::event::Events;
use crate::produce::{Asking, Recall};
use crate::ring::{Log, Stopped};
use crate::status::SourceWatch;
use crate::wire::{Halt, Heirs, Name};

/// A request to the loop.
pub(crate) enum Command {
    Connect(Address),
    ConnectEach(Address),
    Disconnect(Address),
    Attach(TcpStream, Side),
    /// The certificates have been replaced.
    Recheck,
    /// What this peer may do has changed.
    Reauthorise(String),
    Resolved {
        dial: u32,
        found: io::Result<Vec<SocketAddr>>,
    },
    AddProducer(Arc<Log>),
    RemoveProducer(Name),
    AddDamaged(Name, Halt),
    Recall(Asking),
    Recalled(Arc<Recall>),
    /// It is dropped once the commands before it have been obeyed.
    Barrier(Sender<()>),
    AddConsumer(Arc<Scheduler>),
    AddChannel(Arc<Endpoint>),
    CloseChannel(Arc<Endpoint>),
    AddTask(Box<Runner>),
    AddLeash(Leash),
    /// A channel has something to send on this link.
    Write(LinkKey),
    Shutdown,
}

/// A handle on a node's shared state. It does not keep the node running.
#[derive(Clone)]
pub(crate) struct Membership(Arc<Shared>);

struct Shared {
    commands: Sender<Command>,
    bell: Arc<Doorbell>,
    events: Events,
    clock: Arc<NodeClock>,
    host: Arc<dyn Host>,
    range: Range,
    tls: Mutex<Option<Tls>>,
    peers: Mutex<BTreeMap<LinkKey, Peer>>,
    /// The latest registrations of each origin for which a relay here is a standby.
    rosters: Mutex<BTreeMap<Name, Heirs>>,
    sources: Mutex<Vec<Weak<SourceWatch>>>,
    rng: Mutex<fastrand::Rng>,
    /// `None` once the node has shut down.
    members: Mutex<Option<Members>>,
}

#[derive(Default)]
struct Members {
    producers: BTreeMap<Name, OpenRing>,
    consumers: BTreeMap<Name, Arc<Scheduler>>,
    channels: BTreeMap<Name, Arc<Endpoint>>,
}

/// Dropping it refuses further appends, and waits for the last sync.
struct OpenRing {
    log: Arc<Log>,
    syncer: Option<Joiner>,
}

impl Drop for OpenRing {
    fn drop(&mut self) {
        self.log.stop(Stopped::Closed);
        self.syncer.take().into_iter().for_each(|join| join());
    }
}

impl Membership {
    pub fn new(
        bell: Doorbell,
        rng: fastrand::Rng,
        host: Arc<dyn Host>,
        range: Range,
    ) -> (Self, Receiver<Command>) {
        let (commands, receiver) = crossbeam_channel::unbounded();
        let shared = Shared {
            commands,
            bell: Arc::new(bell),
            events: Events::new(),
            clock: Arc::default(),
            host,
            range,
            tls: Mutex::default(),
            peers: Mutex::default(),
            rosters: Mutex::default(),
            sources: Mutex::default(),
            rng: Mutex::new(rng),
            members: Mutex::new(Some(Members::default())),
        };
        (Self(Arc::new(shared)), receiver)
    }

    pub fn host(&self) -> &Arc<dyn Host> {
        &self.0.host
    }

    pub fn range(&self) -> Range {
        self.0.range
    }

    pub fn tls(&self) -> MutexGuard<'_, Option<Tls>> {
        self.0.tls.lock()
    }

    /// The producers and copies, and the consumers and relays that have not stopped.
    pub fn members(&self) -> (Vec<Arc<Log>>, Vec<Arc<Scheduler>>) {
        self.0.members.lock().as_ref().map_or_else(
            Default::default,
            |Members { producers, consumers, .. }| {
                let running = consumers.values().filter(|scheduler| !scheduler.lock().is_over());
                (
                    producers.values().map(|open| open.log.clone()).collect(),
                    running.cloned().collect(),
                )
            },
        )
    }

    /// The sources that run here, whether or not they are served from here now.
    pub fn sources(&self) -> Vec<Arc<SourceWatch>> {
        self.0.sources.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Undoes a retirement, and returns whether there was one.
    pub fn reinstate(&self, producer: &Name) -> bool {
        let members = self.0.members.lock();
        let Some(members) = members.as_ref().filter(|_| self.0.clock.reinstate(producer)) else {
            return false;
        };
        members.producers.values().for_each(|ring| ring.log.reinstate(producer));
        for scheduler in members.consumers.values() {
            scheduler.lock().reinstate(producer, Now::read().instant);
        }
        true
    }

    pub fn peers(&self) -> MutexGuard<'_, BTreeMap<LinkKey, Peer>> {
        self.0.peers.lock()
    }

    pub fn set_roster(&self, producer: Name, roster: Heirs) {
        self.0.rosters.lock().insert(producer, roster);
    }

    /// Has a standby's copy keep ops for the consumers of its origin.
    pub fn inherit(&self, log: &Log) {
        if let Some(roster) = self.0.rosters.lock().get(&log.producer).filter(|_| log.is_copy) {
            log.inherit(roster);
        }
    }

    pub fn send(&self, command: Command) -> Result<(), Error> {
        self.0.commands.send(command).map_err(|_| Error::Closed)?;
        self.0.bell.ring();
        Ok(())
    }

    pub fn add_channel(&self, name: Name, partner: Name, priority: i8) -> Result<Channel, Error> {
        let mut members = self.0.members.lock();
        let channels = &mut members.as_mut().ok_or(Error::Closed)?.channels;
        vacancy(channels, "channel", &name, MAX_CHANNELS)?;
        let endpoint = Arc::new(Endpoint::new(name.clone(), partner, priority, self.clone()));
        channels.insert(name, endpoint.clone());
        self.send(Command::AddChannel(endpoint.clone())).map(|()| Channel::new(endpoint))
    }

    pub fn close_channel(&self, endpoint: &Arc<Endpoint>) {
        if let Some(Members { channels, .. }) = &mut *self.0.members.lock()
            && channels.get(&endpoint.name).is_some_and(|open| Arc::ptr_eq(open, endpoint))
        {
            channels.remove(&endpoint.name);
            let _ = self.send(Command::CloseChannel(endpoint.clone()));
        }
    }

    /// Lets go of everything as a killed process does, with no last commit or sync.
    #[cfg(test)]
    pub fn abandon(&self) {
        drop(self.0.members.lock().take());
    }

    /// Ends whatever the loop has left, including what it never heard of.
    pub fn close(&self) {
        let members = self.0.members.lock().take();
        let Members { producers, consumers, channels } = members.unwrap_or_default();
        for scheduler in consumers.values() {
            scheduler.stop();
            if scheduler.is_inline() {
                scheduler.work(Now::read().instant);
            }
        }
        channels.values().for_each(|endpoint| endpoint.close());
        // All are told before any is waited for, so that they sync at the same time.
        producers.values().for_each(|ring| ring.log.stop(Stopped::Closed));
        drop(producers);
        mem::take(&mut *self.peers());
    }
}

fn vacancy<T>(
    members: &BTreeMap<Name, T>,
    kind: &'static str,
    name: &Name,
    limit: usize,
) -> Result<(), Error> {
    if members.contains_key(name) {
        return Err(Error::Taken { kind, name: name.to_string() });
    }
    if members.len() >= limit {
        return Err(Error::Setting(format!(
            "a node has at most {limit} {kind}s: use another node"
        )));
    }
    Ok(())
}
