//! A node whose loop and threads move only when they are stepped.

use std::io;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::host::SimHost;
use super::network::{Port, Wires};
use crate::base::doorbell::Doorbell;
use crate::base::job::{Placement, PoolKind};
use crate::base::manual_executor::ManualExecutor;
use crate::base::time::Now;
use crate::context::{Context, Preset};
use crate::proto::Identity;
use crate::runtime::{EventLoop, NodeState, Settings};
use crate::transport::Scope;
use crate::wire::Name;
use crate::{Consumer, Node, Producer, Recovery};

const SYNCERS: Placement = Placement::Pool(PoolKind::Sync);

pub struct Process {
    pub number: usize,
    pub node: Node,
    event_loop: EventLoop,
    threads: Arc<ManualExecutor>,
    pub host: Arc<SimHost>,
    pub producers: Vec<Producer>,
    pub consumers: Vec<Consumer>,
    pub recovery: Option<Recovery>,
}

impl Process {
    /// `links` says who dials whom.
    pub fn start(
        number: usize,
        host: Arc<SimHost>,
        wires: &Arc<Mutex<Wires>>,
        links: &[(usize, usize)],
        mut rng: fastrand::Rng,
    ) -> Self {
        let name = Name::new(&format!("n{number}")).unwrap();
        let identity = Identity {
            cluster: Name::new("sim").unwrap(),
            node: name.clone(),
            instance: rng.u64(..),
            timeout: Duration::from_secs(2),
        };
        let threads = Arc::new(ManualExecutor::default());
        let context = Context::new(
            Doorbell::new(|| ()),
            threads.clone(),
            host.clone(),
            Preset::Standard,
            rng,
        );
        let state = NodeState::new(context, None, Scope::Loopback, false);
        let resolver = Arc::new(|_: &str| Err(io::ErrorKind::Unsupported.into()));
        let settings = Settings { identity, max_links: 100, authorise: None, resolver };
        let event_loop =
            EventLoop::new(settings, Box::new(Port(wires.clone(), number)), state.clone());
        let node = Node::new(name, Vec::new(), state);
        wires.lock().is_listening[number] = true;
        for (_, target) in links.iter().filter(|link| link.0 == number) {
            node.connect(format!("127.0.0.1:{target}")).unwrap();
        }
        Self {
            number,
            node,
            event_loop,
            threads,
            host,
            producers: Vec::new(),
            consumers: Vec::new(),
            recovery: None,
        }
    }

    /// Steps the loop only if something would have woken it. Returns whether it did.
    pub fn step_loop(&mut self, wires: &Mutex<Wires>, now: Now) -> bool {
        let readiness = mem::take(&mut wires.lock().readiness[self.number]);
        readiness
            .into_iter()
            .for_each(|(id, readiness)| self.event_loop.handle_readiness(id, readiness));
        if wires.lock().has_callers(self.number) {
            self.event_loop.handle_caller();
        }
        let is_woken = self.event_loop.has_work()
            || self.event_loop.poll_timeout().is_some_and(|at| now.instant >= at);
        if is_woken {
            self.event_loop.step(now);
        }
        is_woken
    }

    pub fn step_syncers(&mut self, now: Now) {
        self.threads.step(now.instant, |placement| placement == SYNCERS);
    }

    /// Steps the threads for which `is_run` says so. Returns whether any had been woken.
    pub fn step_threads(
        &mut self,
        now: Now,
        may_sync: bool,
        mut is_run: impl FnMut() -> bool,
    ) -> bool {
        self.threads.step(now.instant, |placement| (may_sync || placement != SYNCERS) && is_run())
    }

    /// Ends it with no chance to do anything more.
    pub fn crash(self, wires: &Mutex<Wires>) {
        let Self { number, event_loop, threads, .. } = self;
        let state = event_loop.state().clone();
        state.context.logs().abandon();
        state.consumers.abandon();
        threads.clear();
        drop(event_loop);
        state.close();
        let mut wires = wires.lock();
        wires.close(number);
        wires.readiness[number].clear();
    }
}
