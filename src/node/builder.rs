//! Setting up a node.

use std::fmt;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "admin")]
use super::admin::{Admin, Extension};
use super::driver::Driver;
use super::handle::Node;
use crate::base::deadline::NoBlocking;
use crate::base::sync::has_heavy_fence;
use crate::base::thread::Spawner;
use crate::context::{Command, Context, FileSystem, Preset};
use crate::error::Error;
use crate::proto::{Action, Authorise, Identity};
use crate::runtime::{EventLoop, Idle, NodeState, Poller, Resolver, Settings, Threads, WaitSet};
use crate::transport::{Scope, SystemNetwork, Tls};
use crate::wire::Name;

/// A node that is being set up, from [`Node::builder`].
#[must_use = "a node does nothing until it is spawned or built"]
pub struct NodeBuilder {
    name: String,
    cluster: String,
    listen: Vec<String>,
    connect: Vec<String>,
    timeout: Duration,
    max_links: usize,
    idle: Idle,
    preset: Preset,
    resolver: Resolver,
    tls: Option<Tls>,
    allows_plaintext: bool,
    authorise: Option<Authorise>,
    spawner: Spawner,
    #[cfg(feature = "admin")]
    admin: Option<Admin>,
}

impl Node {
    /// Begins a node. No two nodes that link with one peer may have the same name.
    pub fn builder(name: &str) -> NodeBuilder {
        NodeBuilder {
            name: name.into(),
            cluster: "default".into(),
            listen: Vec::new(),
            connect: Vec::new(),
            timeout: Duration::from_secs(5),
            max_links: 4096,
            idle: Idle::default(),
            preset: Preset::Standard,
            tls: None,
            allows_plaintext: false,
            authorise: None,
            spawner: Spawner::default(),
            #[cfg(feature = "admin")]
            admin: None,
            resolver: Arc::new(|address| Ok(address.to_socket_addrs()?.collect())),
        }
    }
}

impl NodeBuilder {
    /// Accepts links on `HOST:PORT`, where port 0 means any that is free. It may be repeated.
    ///
    /// Nodes on one host can also meet at a path: `unix:PATH` links them by a Unix socket, and `shm:PATH`
    /// by shared memory. The permissions of the socket and its directory say who may call.
    pub fn listen(mut self, address: impl ToString) -> Self {
        self.listen.push(address.to_string());
        self
    }

    /// Keeps a link to `HOST:PORT`, `unix:PATH` or `shm:PATH`, redialling whenever it is down. It may be repeated.
    ///
    /// Which end dials has no bearing on which way ops flow.
    pub fn connect(mut self, address: impl ToString) -> Self {
        self.connect.push(address.to_string());
        self
    }

    /// Links only with nodes that give the same cluster name, which is `default` unless set.
    pub fn cluster(mut self, name: &str) -> Self {
        self.cluster = name.into();
        self
    }

    /// Has every link encrypted, and every peer prove its name. The node's own must be in the certificate.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Allows links beyond this host without TLS, which anybody on the way can read and forge.
    pub fn plaintext(mut self) -> Self {
        self.allows_plaintext = true;
        self
    }

    /// Has `allows` decide what each peer may do, instead of allowing all.
    ///
    /// It is given the peer's name up to any `#`, which only TLS makes more than the peer's own word.
    /// It runs on the node's loop, whenever a peer links, offers, subscribes or opens a channel. Both
    /// ends hear of a refusal, and the link goes on.
    pub fn authorise(
        mut self,
        allows: impl Fn(&str, Action<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.authorise = Some(Arc::new(allows));
        self
    }

    /// Sets the silence after which a link is dropped: 5 s by default, from 50 ms to a day.
    ///
    /// It also limits a handshake and a name lookup. Heartbeats go five times as often.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets the number of links beyond which connections are turned away: 4,096 by default.
    pub fn max_links(mut self, links: usize) -> Self {
        self.max_links = links;
        self
    }

    /// Sets what the loop does when it has no work: [`Idle::Adaptive`] by default.
    pub fn idle(mut self, idle: Idle) -> Self {
        self.idle = idle;
        self
    }

    /// Sets the node up for the lowest latency, in which no thread is woken for an op. It takes a whole core.
    ///
    /// - The loop never sleeps, unless a later call of [`idle`](Self::idle) says so.
    /// - Consumers are [inline](crate::ConsumerBuilder::inline), unless they are given
    ///   [workers](crate::ConsumerBuilder::workers) or are pulled from. Those of job queues, of groups and
    ///   with a [`ProducerSink`](crate::ProducerSink) keep their threads.
    /// - The loop itself syncs the rings of producers under [`Release::Synced`](crate::Release::Synced).
    ///
    /// So every link of the node waits while a handler or the disk does. Append from handlers, or from the
    /// thread that [drives](Self::build) the node.
    pub fn low_latency(mut self) -> Self {
        self.preset = Preset::LowLatency;
        self.idle(Idle::Spin)
    }

    /// Replaces the system's resolver for the addresses that are dialled.
    ///
    /// It is given `HOST:PORT` before each round of dialling, on another thread.
    pub fn resolver(
        mut self,
        resolve: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        self.resolver = Arc::new(resolve);
        self
    }

    /// Has each of the node's threads call `hook` with its name as it starts, to pin, prioritise or rename itself.
    ///
    /// Otherwise a thread has the cores and the priority of the one that started it. The loop's is
    /// `oncewire-loop`, a consumer's are `oncewire-work`, and `docs/embedding.md` lists the others. A panic
    /// in the hook is logged, and the thread goes on.
    pub fn on_thread_start(mut self, hook: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.spawner = Spawner::with_hook(hook);
        self
    }

    /// Lets the `oncewire` command watch and steer the node, as it does its own: with `status`, `skip`,
    /// `resolve`, `forget` and `retire`. Only this user and root can, on this host. It needs the feature `admin`.
    ///
    /// Given `HOST:PORT`, the node also serves `/metrics` for Prometheus there, and `/healthz`. Those have
    /// no TLS, so beyond this host they need [`plaintext`](Self::plaintext).
    #[cfg(feature = "admin")]
    pub fn admin(mut self, metrics: Option<&str>) -> Self {
        self.admin = Some(Admin { metrics: metrics.map(Into::into), extension: None });
        self
    }

    /// As [`admin`](Self::admin), for the command's own nodes.
    #[cfg(feature = "admin")]
    #[doc(hidden)]
    pub fn admin_with(mut self, metrics: Option<String>, extension: Arc<dyn Extension>) -> Self {
        self.admin = Some(Admin { metrics, extension: Some(extension) });
        self
    }

    /// Starts the node on a thread of its own.
    ///
    /// # Errors
    /// If a name, an address or a setting is not valid, an address cannot be listened on, or one is
    /// beyond this host with neither [`tls`](Self::tls) nor [`plaintext`](Self::plaintext).
    pub fn spawn(self) -> Result<Node, Error> {
        let (mut node, mut poller) = self.assemble()?;
        let thread = node.spawner().spawn("oncewire-loop", move || {
            let _no_blocking = NoBlocking::on_this_thread();
            poller.run();
            drop(poller);
        })?;
        node.owner_mut().thread = Some(thread);
        Ok(node)
    }

    /// Makes a node that works only while this thread calls [`Driver::poll`].
    ///
    /// # Errors
    /// As for [`spawn`](Self::spawn).
    pub fn build(self) -> Result<(Node, Driver), Error> {
        let (node, poller) = self.assemble()?;
        let driver = Driver::new(poller, &node.state().context)?;
        Ok((node, driver))
    }

    fn assemble(self) -> Result<(Node, Poller), Error> {
        let (name, cluster) = (Name::new(&self.name)?, Name::new(&self.cluster)?);
        if !(Duration::from_millis(50)..=Duration::from_secs(86_400)).contains(&self.timeout) {
            let timeout = match self.timeout {
                Duration::MAX => "infinity".into(),
                timeout => format!("{timeout:?}"),
            };
            return Err(Error::Setting(format!(
                "a timeout of {timeout} is not possible: choose from 50 ms to a day"
            )));
        }
        self.tls.iter().try_for_each(|tls| tls.check_own(&name))?;
        let scope = if self.tls.is_some() || self.allows_plaintext {
            Scope::Anywhere
        } else {
            Scope::Loopback
        };
        // Linux takes a while over this in a process that has threads already.
        has_heavy_fence();
        let (wait, bell) = WaitSet::new()?;
        let mut rng = fastrand::Rng::with_seed(random_seed());
        let context = Context::new(
            bell,
            Arc::new(Threads::new(self.spawner)),
            Arc::new(FileSystem),
            self.preset,
            rng.fork(),
        );
        for address in &self.connect {
            context.post(Command::Connect(scope.parse(address)?))?;
        }
        let mut network = SystemNetwork::new(wait.registry().try_clone()?, scope);
        let bound = self.listen.iter().filter_map(|address| network.listen(address).transpose());
        let listening = bound.collect::<Result<_, _>>()?;
        let state = NodeState::new(context, self.tls, scope, self.authorise.is_some());

        let settings = Settings {
            identity: Identity {
                cluster,
                node: name.clone(),
                instance: rng.u64(..),
                timeout: self.timeout,
            },
            max_links: self.max_links,
            authorise: self.authorise,
            resolver: self.resolver,
        };
        let poller = Poller::new(
            EventLoop::new(settings, Box::new(network), state.clone()),
            wait,
            self.idle,
        )?;
        let node = Node::new(name, listening, state);
        #[cfg(feature = "admin")]
        let node = match self.admin {
            Some(admin) => admin.start(node, self.allows_plaintext)?,
            None => node,
        };
        Ok((node, poller))
    }
}

/// The standard library seeds its hashers from the operating system.
fn random_seed() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

impl fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, listen, connect, .. } = self;
        f.debug_struct("NodeBuilder")
            .field("name", name)
            .field("listen", listen)
            .field("connect", connect)
            .finish_non_exhaustive()
    }
}
