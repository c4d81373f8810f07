//! The loop itself, as a function of readiness and time.
//!
//! A step handles commands and timers, reads, runs inline consumers and tasks, and then writes. An inline
//! consumer's bookkeeping waits until what its handler has appended has been written.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dialers::{Dialers, Resolver};
use super::jobs::LoopJobs;
use super::links::Links;
use super::state::NodeState;
use crate::base::ready::ReadyList;
use crate::base::time::{Now, earlier};
use crate::context::{Command, Joining};
use crate::proto::{
    Authorise, ChannelId, ConnectionId, ConsumerId, Endpoint, Identity, LogId, Origin,
};
use crate::transport::{Network, Readiness};

/// How long a shutdown waits for consumers and tasks to end, and then for links to send what they can.
const STOP_GRACE: Duration = Duration::from_secs(1);
const LEAVE_GRACE: Duration = Duration::from_millis(250);
/// The most commands that are handled at one point of a step.
const COMMAND_BUDGET: usize = 1024;

pub(crate) struct Settings {
    pub identity: Identity,
    pub max_links: usize,
    pub authorise: Option<Authorise>,
    pub resolver: Resolver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Running,
    /// Consumers and tasks are stopping, until this time at most.
    Stopping(Instant),
    /// Links send what they can and say goodbye, until this time at most.
    Leaving(Instant),
    Over,
}

/// What has notified the loop from another thread, or from a job.
#[derive(Clone, Copy)]
enum Ready {
    Log(LogId),
    Consumer(ConsumerId),
    Channel(ChannelId),
}

pub(crate) struct EventLoop {
    endpoint: Endpoint,
    links: Links,
    jobs: LoopJobs,
    ready: Arc<ReadyList<Ready>>,
    /// Kept for its memory.
    taken: Vec<Ready>,
    phase: Phase,
    state: Arc<NodeState>,
}

impl EventLoop {
    pub fn new(settings: Settings, network: Box<dyn Network>, state: Arc<NodeState>) -> Self {
        let Settings { identity, max_links, authorise, resolver } = settings;
        let (context, bell) = (state.context.clone(), state.context.bell().clone());
        let dialers = Dialers::new(context, resolver, identity.timeout);
        Self {
            endpoint: Endpoint::new(identity, authorise, Now::read().instant),
            links: Links::new(network, dialers, max_links, state.clone()),
            jobs: LoopJobs::new(bell.clone()),
            ready: ReadyList::new(bell),
            taken: Vec::new(),
            phase: Phase::Running,
            state,
        }
    }

    pub fn state(&self) -> &Arc<NodeState> {
        &self.state
    }

    pub fn handle_readiness(&mut self, id: ConnectionId, readiness: Readiness) {
        self.links.handle_readiness(id, readiness, &mut self.endpoint);
    }

    /// Notes that a listener is ready.
    pub fn handle_caller(&mut self) {
        self.links.handle_caller();
    }

    /// For a loop that spins. Returns whether a step has something to act on.
    pub fn read_hot_link(&mut self, now: Now) -> bool {
        self.links.read_hot_link(&mut self.endpoint, now)
    }

    /// Whether [`Self::has_work`] finds every link's input by itself.
    pub fn polls_every_link(&self) -> bool {
        self.links.are_all_polled()
    }

    /// Call before a sleep, and then look for work once more.
    pub fn prepare_to_sleep(&mut self) {
        self.links.end_polling();
    }

    /// Whether a step would have work, leaving aside timers and new readiness.
    pub fn has_work(&self) -> bool {
        let connections = self.endpoint.connections();
        self.links.has_input()
            || connections.queued() > 0
            || connections.has_local_turn()
            || !self.ready.is_empty()
            || self.jobs.has_ready()
            || !self.state.context.commands().is_empty()
            || matches!(self.phase, Phase::Stopping(_)) && self.has_stopped_work()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let ending = match self.phase {
            Phase::Stopping(until) | Phase::Leaving(until) => Some(until),
            Phase::Running | Phase::Over => None,
        };
        earlier(self.poll_link_timeout(), earlier(self.jobs.poll_timeout(), ending))
    }

    fn poll_link_timeout(&self) -> Option<Instant> {
        earlier(self.endpoint.poll_timeout(), self.links.poll_timeout())
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    /// Gives each thing that is ready one turn. Returns whether the application may find something changed.
    pub fn step(&mut self, now: Now) -> bool {
        let mut has_changed = self.handle_commands(now);
        if self.poll_link_timeout().is_some_and(|due| now.instant >= due) {
            self.endpoint.handle_timeout(now);
            self.links.handle_timeout(&mut self.endpoint, now);
            self.links.handle_outputs(&mut self.endpoint, now);
            has_changed = true;
        }
        has_changed |= self.links.read_all(&mut self.endpoint, now);
        if self.jobs.run(now.instant) {
            self.handle_commands(now);
            has_changed = true;
        }
        if self.jobs.has_yielded() {
            self.send_ready(now);
            self.jobs.resume(now.instant);
            self.handle_commands(now);
        }
        has_changed |= self.send_ready(now);
        has_changed |= self.endpoint.run_local_link(now);
        self.advance_shutdown(now);
        self.links.handle_outputs(&mut self.endpoint, now);
        has_changed
    }

    /// Acts on all that has notified the loop, and writes. Returns whether more than a log's head had changed.
    fn send_ready(&mut self, now: Now) -> bool {
        let (mut taken, mut has_changed) = (mem::take(&mut self.taken), false);
        self.ready.take(&mut taken);
        for ready in taken.drain(..) {
            match ready {
                Ready::Log(id) => has_changed |= self.endpoint.handle_log_ready(id, now),
                Ready::Consumer(id) => {
                    has_changed |= self.endpoint.handle_consumer_ready(id, now.instant)
                }
                Ready::Channel(id) => self.endpoint.handle_channel_ready(id),
            }
        }
        self.taken = taken;
        self.links.write_all(&mut self.endpoint, now);
        has_changed
    }

    /// Returns whether there were any.
    #[inline]
    pub fn handle_commands(&mut self, now: Now) -> bool {
        let mut handled = 0;
        while handled < COMMAND_BUDGET
            && let Some(command) = self.state.context.commands().take()
        {
            self.handle_command(command, now);
            self.links.handle_outputs(&mut self.endpoint, now);
            handled += 1;
        }
        handled > 0
    }

    #[cold]
    fn handle_command(&mut self, command: Command, now: Now) {
        let (endpoint, time) = (&mut self.endpoint, now.instant);
        match command {
            Command::Barrier(done) => drop(done),
            Command::Shutdown => self.shut_down(now),
            Command::RemoveLog(producer) => endpoint.remove_log(&producer, now),
            Command::EndRecall(recall) => endpoint.end_recall(&recall),
            Command::RemoveChannel(port) => endpoint.remove_channel(&port),
            Command::BeginRecall(recall) => endpoint.begin_recall(recall),
            // Whatever begins during a shutdown is closed at its end.
            _ if self.phase != Phase::Running => {}

            Command::Connect(address) => self.links.dialers().add(address, time),
            Command::ConnectEach(name) => self.links.dialers().add_each(name, time),
            Command::Resolved { dial, found } => {
                self.links.dialers().handle_resolved(dial, found, time)
            }
            Command::Attach(stream, side) => self.links.attach(stream, side, endpoint, now),
            Command::Disconnect(address) => {
                let dials = self.links.dialers().remove(&address);
                let links = endpoint.connections().select(
                    |link| matches!(link.origin, Origin::Dialled(dial) if dials.contains(&dial)),
                );
                let node = &endpoint.connections().identity().node;
                let reason = format!("node {node:?} no longer dials {address}");
                self.say_goodbye(&links, &reason, time);
            }
            Command::RecheckPeers => self.links.recheck_peers(endpoint, time),
            // All that the peer wants is asked for, and checked, again on its next link.
            Command::Reauthorise(peer) => {
                let links = endpoint.connections().linked_with(&peer);
                self.say_goodbye(&links, "the rules for this link have changed", time);
            }

            Command::AddLog(log, replica) => {
                let id = endpoint.add_log(log.clone(), time);
                log.notifier().attach(self.ready.waker(Ready::Log(id)));
                if let Some(Joining { log, port, first }) = replica.map(|joining| *joining) {
                    endpoint.add_replica(id, log, port, first, now);
                }
                endpoint.handle_log_ready(id, now);
            }
            Command::AddDamagedLog(producer, halt) => endpoint.add_damaged_log(producer, halt),
            Command::AddConsumer(port, notifier) => {
                let id = endpoint.add_consumer(port, time);
                notifier.attach(self.ready.waker(Ready::Consumer(id)));
                endpoint.handle_consumer_ready(id, time);
            }
            Command::AddChannel(port, notifier) => {
                let id = endpoint.add_channel(port);
                notifier.attach(self.ready.waker(Ready::Channel(id)));
                endpoint.handle_channel_ready(id);
            }
            Command::AddJob(job) => self.jobs.add(job),
        }
    }

    fn say_goodbye(&mut self, links: &[ConnectionId], reason: &str, now: Instant) {
        self.endpoint.change_connections(now, |connections| {
            links.iter().for_each(|&id| connections.say_goodbye(id, reason.into(), now));
        });
    }

    pub fn shut_down(&mut self, now: Now) {
        if self.phase == Phase::Running {
            self.phase = Phase::Stopping(now.instant + STOP_GRACE);
            self.links.stop_connecting();
            self.endpoint.stop_consumers();
            self.state.tasks.stop_all();
        }
    }

    /// What a task sends as it is dropped comes as a command, and must still leave.
    fn has_stopped_work(&self) -> bool {
        !self.endpoint.has_consumers()
            && self.state.tasks.is_empty()
            && self.state.context.commands().is_empty()
    }

    /// Ends whatever is left. After a panic, an inline consumer may be in the middle of its work.
    pub fn close(&mut self) {
        self.jobs.resume(Now::read().instant);
        self.state.close();
    }

    fn advance_shutdown(&mut self, now: Now) {
        if matches!(self.phase, Phase::Stopping(until) if self.has_stopped_work() || now.instant >= until)
        {
            self.phase = Phase::Leaving(now.instant + LEAVE_GRACE);
            self.endpoint.leave(now.instant);
        }
        let has_left = self.endpoint.connections().remote_count() == 0;
        if matches!(self.phase, Phase::Leaving(until) if has_left || now.instant >= until) {
            self.phase = Phase::Over;
            self.endpoint.change_connections(now.instant, |connections| connections.close_all());
            self.links.handle_outputs(&mut self.endpoint, now);
            self.close();
        }
    }
}

impl Drop for EventLoop {
    fn drop(&mut self) {
        let commands = self.state.context.commands();
        for command in commands.close() {
            match command {
                Command::BeginRecall(recall) => recall.cancel(),
                Command::RemoveChannel(port) => port.close(),
                _ => {}
            }
        }
    }
}
