//! What other threads ask of a node's loop.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use crossbeam_channel::Sender;

use crate::base::job::BoxedJob;
use crate::base::notifier::Notifier;
use crate::log::{Log, MemberLog, Recall};
use crate::proto::{ChannelPort, ConsumerPort, ReplicaPort, Side};
use crate::transport::Address;
use crate::wire::{Halt, Name, SetRecord};

pub(crate) enum Command {
    Connect(Address),
    ConnectEach(Address),
    Disconnect(Address),
    Attach(TcpStream, Side),
    Resolved {
        dial: u32,
        found: io::Result<Vec<SocketAddr>>,
    },
    /// The certificates have been replaced.
    RecheckPeers,
    /// What this peer may do has changed.
    Reauthorise(String),

    AddLog(Arc<Log>, Option<Box<Joining>>),
    RemoveLog(Name),
    AddDamagedLog(Name, Halt),
    BeginRecall(Arc<Recall>),
    EndRecall(Arc<Recall>),
    /// Each with the notifier by which it calls for the loop.
    AddConsumer(Arc<dyn ConsumerPort>, Arc<Notifier>),
    AddChannel(Arc<dyn ChannelPort>, Arc<Notifier>),
    RemoveChannel(Arc<dyn ChannelPort>),
    /// Runs a job on the loop itself.
    AddJob(BoxedJob),

    /// It is dropped once the commands before it have been handled.
    Barrier(Sender<()>),
    Shutdown,
}

/// What the loop needs besides a log, to make the node a member of a replica set.
pub(crate) struct Joining {
    pub log: Arc<MemberLog>,
    pub port: Arc<dyn ReplicaPort>,
    /// The record to propose if there is none yet.
    pub first: SetRecord,
}
