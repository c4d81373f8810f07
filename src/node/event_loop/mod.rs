//! The loop itself, as a function of readiness and time.
//!
//! A step obeys commands, minds the timers, reads, commits inline, steps tasks, and writes, so a
//! reply and the report of what caused it leave in one write.

mod channels;
mod dialers;
mod guard;
mod lifecycle;
mod links;
mod recalls;
mod serving;
mod taking;
mod tasks;
mod transfer;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use self::channels::Channels;
use self::dialers::Dialers;
use self::links::{Links, Origin, Phase};
use self::recalls::Recalls;
use self::serving::Serving;
use self::taking::Taking;
use self::tasks::Tasks;
use super::membership::{Command, Membership};
use super::network::{LinkKey, Network, Readiness};
use crate::base::time::{Now, earlier};
use crate::home::Home;
use crate::node::access::Authorise;
use crate::protocol::{Identity, Pool};

/// How long a shutdown waits for consumers to end their commits and sync.
const GRACE: Duration = Duration::from_secs(1);
/// How long a link that is ending gets for its last bytes.
const LINGER: Duration = Duration::from_millis(250);

pub(crate) struct Settings {
    pub identity: Identity,
    pub max_links: usize,
    pub authorise: Option<Authorise>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    Running,
    /// Consumers are stopping, until this time at most.
    Stopping(Instant),
    /// Links send what they can and say goodbye, until this time at most.
    Leaving(Instant),
    Over,
}

pub(crate) struct Loop {
    settings: Settings,
    network: Box<dyn Network>,
    membership: Membership,
    commands: Receiver<Command>,
    pool: Arc<Pool>,
    life: Life,
    links: Links,
    dialers: Dialers,
    serving: Serving,
    taking: Taking,
    channels: Channels,
    recalls: Recalls,
    tasks: Tasks,
    /// The host and the gist of each caller's failure that has been told of lately, and when.
    told: BTreeMap<(String, String), Instant>,
    may_accept: bool,
    /// When to look at the timers of links and diallers.
    sweep_at: Option<Instant>,
}

impl Loop {
    pub fn new(
        settings: Settings,
        network: Box<dyn Network>,
        membership: Membership,
        commands: Receiver<Command>,
    ) -> Self {
        let events = membership.events();
        Self {
            dialers: Dialers::new(settings.identity.timeout, membership.rng(), events.clone()),
            serving: Serving::new(events.clone(), membership.host().clone()),
            taking: Taking::new(events.clone()),
            channels: Channels::new(settings.authorise.clone()),
            settings,
            network,
            membership,
            commands,
            pool: Arc::default(),
            life: Life::Running,
            links: Links::default(),

            recalls: Recalls::default(),
            tasks: Tasks::default(),
            told: BTreeMap::new(),
            may_accept: false,
            sweep_at: None,
        }
    }

    pub fn handle_readiness(&mut self, key: LinkKey, readiness: Readiness) {
        self.links.handle_readiness(key, readiness);
    }

    /// Notes that a listener is ready.
    pub fn handle_connection(&mut self) {
        self.may_accept = true;
    }

    /// Whether a step would have work, leaving aside timers and new readiness.
    pub fn is_due(&self) -> bool {
        self.links.waiting() != (0, 0)
            || self.may_accept
            || !self.commands.is_empty()
            || self.serving.is_due()
            || self.taking.is_due()
            || self.tasks.is_due()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let ending = match self.life {
            Life::Stopping(until) | Life::Leaving(until) => Some(until),
            Life::Running | Life::Over => None,
        };
        [self.sweep_at, self.taking.deadline(), self.tasks.deadline(), ending]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn is_over(&self) -> bool {
        self.life == Life::Over
    }

    /// Gives each link one turn. Returns whether the application may find something changed.
    pub fn step(&mut self, now: Now) -> bool {
        let mut is_eventful = self.obey_all(now);
        if self.sweep_at.take_if(|&mut at| now.instant >= at).is_some() {
            self.sweep(now);
            is_eventful = true;
        }
        if mem::take(&mut self.may_accept) {
            self.accept(now);
        }
        for _ in 0..self.links.waiting().0 {
            let Some(key) = self.links.next_read() else { break };
            self.read(key, now);
            is_eventful = true;
        }
        is_eventful |= self.taking.poll(&mut self.links, now.instant);
        if !self.tasks.is_empty() && self.tasks.poll(now.instant) {
            self.obey_all(now);
            is_eventful = true;
        }
        is_eventful |= self.serving.poll(&mut self.links);
        for _ in 0..self.links.waiting().1 {
            let Some(key) = self.links.next_write() else { break };
            self.write(key, now);
        }
        self.wind_down(now);
        is_eventful
    }

    /// Returns whether there were any commands.
    fn obey_all(&mut self, now: Now) -> bool {
        let mut has_obeyed = false;
        while !self.commands.is_empty()
            && let Ok(command) = self.commands.try_recv()
        {
            self.obey(command, now);
            has_obeyed = true;
        }
        has_obeyed
    }

    fn obey(&mut self, command: Command, now: Now) {
        match command {
            Command::Write(key) => self.links.want_write(key),
            Command::Barrier(done) => drop(done),
            Command::Recalled(recall) => self.recalls.remove(&recall, &mut self.links),
            Command::RemoveProducer(name) => {
                self.taking.origins.remove(&name);
                self.serving.remove(&name, &mut self.links);
            }
            Command::CloseChannel(endpoint) => self.channels.close(&endpoint, &mut self.links),
            Command::Shutdown => self.shut_down(now),
            _ if self.life != Life::Running => {}
            Command::Connect(address) => {
                self.dialers.add(address, now.instant);
                self.sweep_by(now.instant);
            }
            Command::ConnectEach(name) => {
                self.dialers.add_each(name, now.instant);
                self.sweep_by(now.instant);
            }
            Command::Disconnect(address) => {
                let dials = self.dialers.remove(&address);
                for key in self.links.select(
                    |link| matches!(link.origin, Origin::Dialled(dial) if dials.contains(&dial)),
                ) {
                    self.leave(
                        key,
                        format!("node {:?} no longer dials {address}", self.settings.identity.node),
                        now,
                    );
                }
            }
            Command::Recheck => self.recheck_peers(now),
            Command::Reauthorise(peer) => self.reauthorise(&peer, now),
            Command::Attach(stream, side) => {
                let address = stream
                    .peer_addr()
                    .map_or_else(|_| "an attached stream".into(), |from| from.to_string());
                let socket = self.network.adopt(stream);
                self.open(socket, Origin::Attached(side), address, now);
            }
            Command::Resolved { dial, found } => {
                self.dialers.resolved(dial, found, now.instant);
                self.sweep_by(now.instant);
            }
            Command::AddProducer(log) => {
                if !log.is_copy {
                    self.serving.remove(&log.producer, &mut self.links);
                    self.taking.add_origin(&log.producer, now.instant);
                }
                let producer = log.producer.clone();
                self.membership.inherit(&log);
                self.serving.add(log, &mut self.links);
                self.serving.meet(&producer, self.taking.latest(&producer));

                self.link_locally(now);
            }
            Command::AddDamaged(producer, halt) => {
                self.serving.add_damaged(producer, halt, &mut self.links);
                self.link_locally(now);
            }
            Command::Recall(asking) => {
                asking.0.meet(self.taking.latest(&asking.0.producer));
                self.recalls.add(asking, &mut self.links);
            }
            Command::AddConsumer(scheduler) => {
                self.taking.add(scheduler, &self.serving, &mut self.links, now.instant);
                self.link_locally(now);
            }
            Command::AddChannel(endpoint) => {
                self.channels.add(endpoint, &mut self.links);
                self.link_locally(now);
            }
            Command::AddTask(runner) => self.tasks.runners.push(*runner),
            Command::AddLeash(leash) => self.tasks.leashes.push(leash),
        }
    }

    fn sweep_by(&mut self, deadline: Instant) {
        self.sweep_at = earlier(self.sweep_at, Some(deadline));
    }

    pub fn shut_down(&mut self, now: Now) {
        if self.life == Life::Running {
            self.life = Life::Stopping(now.instant + GRACE);
            self.network.stop_listening();
            self.dialers.clear();
            self.taking.stop_all();
            self.tasks.stop_all();
            self.wind_down(now);
        }
    }

    fn wind_down(&mut self, now: Now) {
        if matches!(self.life, Life::Stopping(until) if self.taking.is_empty() && self.tasks.is_empty() || now.instant >= until)
        {
            self.life = Life::Leaving(now.instant + LINGER);
            for key in self.links.select(|_| true) {
                match self.links[key].phase {
                    Phase::Greeting => self.links.remove(key),
                    Phase::Up | Phase::Leaving(_) => self.links.want_write(key),
                }
            }
        }
        if matches!(self.life, Life::Leaving(until) if self.links.len() == 0 || now.instant >= until)
        {
            self.life = Life::Over;
            self.links.select(|_| true).into_iter().for_each(|key| self.leave_now(key, now));
            self.membership.close();
        }
    }
}
