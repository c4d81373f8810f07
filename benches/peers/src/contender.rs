//! Who is compared: each peer, in each way in which it is set up.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::case::{Case, SIZES};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Peer {
    Control,
    Oncewire,
    Aeron,
    Iceoryx2,
    Zenoh,
    Zeromq,
    Nats,
    Redis,
    Rabbitmq,
    Beanstalkd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    Tcp,
    TcpSpinning,
    Oncewire,
    OncewireThread,
    OncewireInline,
    OncewireEach,
    OncewireGroups,
    OncewirePoolBlocking,
    OncewireBlocking,
    OncewireLowLatency,
    Aeron,
    AeronInvoker,
    AeronSpinning,
    Zenoh,
    Zeromq,
    NatsCore,
    RedisList,
    RabbitmqTransient,
    OncewirePython,
    Pyzmq,
    Pika,
    OncewireShm,
    OncewireShmEach,
    AeronIpc,
    Iceoryx2,
    OncewireEager,
    NatsJetstream,
    RedisStreams,
    RabbitmqPersistent,
    RabbitmqStream,
    Beanstalkd,
    Disk,
    OncewireSynced,
    OncewireSyncedLowLatency,
    OncewireJobs,
    RedisStreamsSynced,
    RabbitmqQuorum,
}

/// What has become of a message by the time that a consumer sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Memory,
    SharedMemory,
    SyncedLater,
    SyncedFirst,
}

impl Contender {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Self::value_variants().iter().copied()
    }

    /// Its peer, its durability, and what the tables call it.
    fn facts(self) -> (Peer, Durability, &'static str) {
        use Durability::{Memory, SharedMemory, SyncedFirst, SyncedLater};
        match self {
            Self::Tcp => (Peer::Control, Memory, "raw TCP"),
            Self::TcpSpinning => (Peer::Control, Memory, "raw TCP, spinning"),
            Self::Oncewire => (Peer::Oncewire, Memory, "oncewire, threads and pool"),
            Self::OncewireThread => (Peer::Oncewire, Memory, "oncewire, thread, no pool"),
            Self::OncewireInline => (Peer::Oncewire, Memory, "oncewire, inline"),
            Self::OncewireEach => (Peer::Oncewire, Memory, "oncewire, inline, append_each"),
            Self::OncewireGroups => (Peer::Oncewire, Memory, "oncewire, inline, groups of 64"),
            Self::OncewirePoolBlocking => (Peer::Oncewire, Memory, "oncewire, pool, blocking"),
            Self::OncewireBlocking => (Peer::Oncewire, Memory, "oncewire, inline, blocking"),
            Self::OncewireLowLatency => (Peer::Oncewire, Memory, "oncewire, low latency"),
            Self::Aeron => (Peer::Aeron, Memory, "Aeron, shared thread"),
            Self::AeronInvoker => (Peer::Aeron, Memory, "Aeron, invoker"),
            Self::AeronSpinning => (Peer::Aeron, Memory, "Aeron, invoker, spinning"),
            Self::Zenoh => (Peer::Zenoh, Memory, "Zenoh"),
            Self::Zeromq => (Peer::Zeromq, Memory, "ZeroMQ"),
            Self::NatsCore => (Peer::Nats, Memory, "NATS core"),
            Self::RedisList => (Peer::Redis, Memory, "Redis list"),
            Self::RabbitmqTransient => (Peer::Rabbitmq, Memory, "RabbitMQ transient"),
            Self::OncewirePython => (Peer::Oncewire, Memory, "oncewire, from Python"),
            Self::Pyzmq => (Peer::Zeromq, Memory, "pyzmq"),
            Self::Pika => (Peer::Rabbitmq, Memory, "pika, RabbitMQ transient"),
            Self::OncewireShm => (Peer::Oncewire, SharedMemory, "oncewire, shm:"),
            Self::OncewireShmEach => (Peer::Oncewire, SharedMemory, "oncewire, shm:, append_each"),
            Self::AeronIpc => (Peer::Aeron, SharedMemory, "aeron:ipc"),
            Self::Iceoryx2 => (Peer::Iceoryx2, SharedMemory, "iceoryx2"),
            Self::OncewireEager => (Peer::Oncewire, SyncedLater, "oncewire, Eager"),
            Self::NatsJetstream => (Peer::Nats, SyncedLater, "NATS JetStream"),
            Self::RedisStreams => (Peer::Redis, SyncedLater, "Redis Streams"),
            Self::RabbitmqPersistent => (Peer::Rabbitmq, SyncedLater, "RabbitMQ persistent"),
            Self::RabbitmqStream => (Peer::Rabbitmq, SyncedLater, "RabbitMQ stream"),
            Self::Beanstalkd => (Peer::Beanstalkd, SyncedLater, "beanstalkd with its log"),
            Self::Disk => (Peer::Control, SyncedFirst, "write + fdatasync"),
            Self::OncewireSynced => (Peer::Oncewire, SyncedFirst, "oncewire, Synced"),
            Self::OncewireSyncedLowLatency => {
                (Peer::Oncewire, SyncedFirst, "oncewire, Synced, low latency")
            }
            Self::OncewireJobs => (Peer::Oncewire, SyncedFirst, "oncewire, job queue"),
            Self::RedisStreamsSynced => (Peer::Redis, SyncedFirst, "Redis Streams, always synced"),
            Self::RabbitmqQuorum => (Peer::Rabbitmq, SyncedFirst, "RabbitMQ quorum"),
        }
    }

    pub fn peer(self) -> Peer {
        self.facts().0
    }

    pub fn durability(self) -> Durability {
        self.facts().1
    }

    pub fn takes(self, case: Case) -> bool {
        match (self, case) {
            (Self::Disk, _) => case == Case::one_to_one(SIZES[1]),
            _ if self.is_python() => [SIZES[0], SIZES[1]].map(Case::one_to_one).contains(&case),
            (Self::OncewireThread, _) => SIZES.map(Case::one_to_one).contains(&case),
            (Self::OncewireEach | Self::OncewireGroups | Self::OncewireShmEach, _) => {
                case == Case::one_to_one(SIZES[0])
            }
            (
                Self::TcpSpinning
                | Self::OncewirePoolBlocking
                | Self::OncewireBlocking
                | Self::OncewireSyncedLowLatency,
                _,
            ) => case == Case::RoundTrip,
            // These spin, so each process needs a core.
            (
                Self::OncewireLowLatency
                | Self::AeronSpinning
                | Self::OncewireShm
                | Self::AeronIpc
                | Self::Iceoryx2,
                _,
            ) => case.producers() + case.consumers() == 2,
            (Self::OncewireJobs, _) => case == Case::Jobs,
            (Self::RabbitmqStream, Case::Jobs) => false,
            (_, Case::Jobs) => self.peer() != Peer::Oncewire && self.durability().is_on_disk(),
            _ => true,
        }
    }

    pub fn is_python(self) -> bool {
        matches!(self, Self::OncewirePython | Self::Pyzmq | Self::Pika)
    }

    /// Whether its processes talk straight to each other over a network, with nothing on the disk.
    pub fn is_direct(self) -> bool {
        let is_broker = matches!(self.peer(), Peer::Nats | Peer::Redis | Peer::Rabbitmq);
        self.durability() == Durability::Memory && !is_broker
    }

    /// How many messages may be on their way, for a broker that would queue or drop any number.
    pub fn window(self) -> Option<u64> {
        match self {
            Self::NatsCore | Self::RedisList | Self::RabbitmqStream | Self::OncewireJobs => {
                Some(32_000)
            }
            Self::RedisStreams | Self::RedisStreamsSynced | Self::NatsJetstream => Some(8_000),
            _ => matches!(self.peer(), Peer::Rabbitmq | Peer::Beanstalkd).then_some(2_000),
        }
    }
}

impl Durability {
    pub const ALL: [Self; 4] =
        [Self::Memory, Self::SharedMemory, Self::SyncedLater, Self::SyncedFirst];

    pub fn is_on_disk(self) -> bool {
        matches!(self, Self::SyncedLater | Self::SyncedFirst)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.facts().2)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no peer is hidden").get_name())
    }
}

impl fmt::Display for Durability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Memory => "in memory",
            Self::SharedMemory => "in shared memory",
            Self::SyncedLater => "on disk, synced later",
            Self::SyncedFirst => "on disk, synced before delivery",
        })
    }
}
