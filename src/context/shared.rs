//! The context itself.

use std::rc::Weak;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::clock::NodeClock;
use super::command::Command;
use super::events::Events;
use super::local_loop::{self, LocalLoop, Registration};
use super::logs::LogTable;
use super::preset::Preset;
use super::storage::Storage;
use crate::base::deadline::NoBlocking;
use crate::base::doorbell::Doorbell;
use crate::base::job::Executor;
use crate::base::mailbox::Mailbox;
use crate::base::sleep::sleep;
use crate::error::Error;
use crate::log::RingError;
use crate::wire::{Cause, Halt, Name};

/// The most commands that wait for a loop, leaving aside those that undo earlier ones.
const MAX_COMMANDS: usize = 65_536;

/// Holding it does not keep the node running.
pub(crate) struct Context {
    commands: Arc<Mailbox<Command>>,
    bell: Arc<Doorbell>,
    events: Events,
    clock: Arc<NodeClock>,
    logs: LogTable,
    executor: Arc<dyn Executor>,
    storage: Arc<dyn Storage>,
    preset: Preset,
    rng: Mutex<fastrand::Rng>,
}

impl Context {
    pub fn new(
        bell: Doorbell,
        executor: Arc<dyn Executor>,
        storage: Arc<dyn Storage>,
        preset: Preset,
        rng: fastrand::Rng,
    ) -> Arc<Self> {
        let (bell, clock) = (Arc::new(bell), Arc::new(NodeClock::default()));
        let commands = Arc::new(Mailbox::new(MAX_COMMANDS, bell.clone()));
        Arc::new(Self {
            logs: LogTable::new(
                commands.clone(),
                executor.clone(),
                clock.retired().clone(),
                preset,
            ),
            commands,
            bell,
            events: Events::default(),
            clock,
            executor,
            storage,
            preset,
            rng: Mutex::new(rng),
        })
    }

    pub fn commands(&self) -> &Mailbox<Command> {
        &self.commands
    }

    /// Wakes the loop.
    pub fn bell(&self) -> &Arc<Doorbell> {
        &self.bell
    }

    pub fn events(&self) -> &Events {
        &self.events
    }

    pub fn clock(&self) -> &Arc<NodeClock> {
        &self.clock
    }

    pub fn logs(&self) -> &LogTable {
        &self.logs
    }

    pub fn executor(&self) -> &dyn Executor {
        &*self.executor
    }

    pub fn storage(&self) -> &dyn Storage {
        &*self.storage
    }

    pub fn preset(&self) -> Preset {
        self.preset
    }

    /// A generator of its own, which follows from the node's seed.
    pub fn rng(&self) -> fastrand::Rng {
        self.rng.lock().fork()
    }

    /// Call before anything that ends in [`Self::post`], with no lock held.
    pub fn wait_for_room(&self) -> Result<(), Error> {
        if self.commands.wait_for_room().is_ok() || self.try_drive_loop() {
            return Ok(());
        }
        Err(Error::WouldBlock("the node has too many requests waiting, so try again later"))
    }

    pub fn post(&self, command: Command) -> Result<(), Error> {
        self.commands.post(command).map_err(|_| Error::Closed)
    }

    pub fn send(&self, command: Command) -> Result<(), Error> {
        self.wait_for_room().and_then(|()| self.post(command))
    }

    /// Ends after `time` by the loop's timers, so that it needs no runtime, or when the node shuts down.
    pub async fn sleep(&self, time: Duration) {
        let (timer, ended) = sleep(time);
        let _ = self.post(Command::AddJob(timer));
        ended.await;
    }

    /// It is disconnected once the loop has handled the commands so far.
    pub fn barrier(&self) -> Receiver<()> {
        let (done, is_done) = crossbeam_channel::bounded(0);
        let _ = self.post(Command::Barrier(done));
        is_done
    }

    /// Returns `true` once the loop has handled the commands so far, or `false` if this thread cannot wait for that.
    pub fn await_loop(&self) -> bool {
        if NoBlocking::applies() {
            return self.try_drive_loop();
        }
        self.barrier().recv().is_err()
    }

    /// If this thread drives the loop and is between two polls, handles its commands and returns `true`.
    pub fn try_drive_loop(&self) -> bool {
        local_loop::try_handle_commands(std::ptr::from_ref(self).addr())
    }

    /// Notes that this thread drives the loop.
    pub fn register_local_loop(&self, local: Weak<dyn LocalLoop>) -> Registration {
        Registration::new(std::ptr::from_ref(self).addr(), local)
    }

    /// Has consumers halt if the error is damage, and returns whether it is.
    pub fn report_damage(&self, error: &RingError) -> bool {
        let &RingError::Damaged { ref producer, first, last, .. } = error else { return false };
        if let Ok(producer) = Name::new(producer) {
            let halt = Halt::new(producer.clone(), Cause::Damage { first, last });
            let _ = self.send(Command::AddDamagedLog(producer, halt));
        }
        true
    }
}
