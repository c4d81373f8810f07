//! The logs that are open in a node. The table's lock is never held across a sync.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::command::{Command, Joining};
use super::preset::Preset;
use crate::base::job::{Executor, Placement, PoolKind};
use crate::base::mailbox::Mailbox;
use crate::base::notifier::Notifier;
use crate::base::time::Now;
use crate::error::{Error, check_vacancy};
use crate::log::{
    Environment, Log, LogWriter, RetiredProducers, Ring, Role, Stopped, Syncer, SyncerHandle,
};
use crate::proto::MAX_PRODUCERS;
use crate::wire::{Name, Roster};

pub(crate) struct LogTable {
    /// `None` once the node has shut down.
    state: Mutex<Option<State>>,
    /// Posted to under the lock, so that the loop sees the changes in their order.
    commands: Arc<Mailbox<Command>>,
    executor: Arc<dyn Executor>,
    retired: Arc<RetiredProducers>,
    preset: Preset,
}

#[derive(Default)]
struct State {
    logs: BTreeMap<Name, OpenLog>,
    /// The latest registrations of each origin that a relay here copies.
    rosters: BTreeMap<Name, Roster>,
}

#[derive(Clone)]
struct OpenLog {
    log: Arc<Log>,
    syncer: Option<SyncerHandle>,
}

impl OpenLog {
    /// Refuses further appends, and waits for the last sync.
    fn close(&self) {
        self.log.stop(Stopped::Closed);
        self.syncer.iter().for_each(SyncerHandle::close);
        self.log.end_background_reads();
    }
}

impl State {
    /// An origin displaces a copy, as a relay here may have fetched the node's own ops back from a peer.
    fn check_room(&self, producer: &Name, role: Role) -> Result<(), Error> {
        match self.logs.get(producer) {
            Some(open) if open.log.role() == Role::Copy && role != Role::Copy => Ok(()),
            _ => check_vacancy(&self.logs, "producer", producer, MAX_PRODUCERS),
        }
    }

    fn apply_roster(&self, log: &Log) {
        if let Some(roster) = self.rosters.get(log.producer()).filter(|_| log.role() == Role::Copy)
        {
            log.inherit(roster);
        }
    }
}

impl LogTable {
    pub(super) fn new(
        commands: Arc<Mailbox<Command>>,
        executor: Arc<dyn Executor>,
        retired: Arc<RetiredProducers>,
        preset: Preset,
    ) -> Self {
        Self { state: Mutex::new(Some(State::default())), commands, executor, retired, preset }
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> Result<T, Error> {
        self.state.lock().as_mut().map(act).ok_or(Error::Closed)
    }

    /// For a new log, whose syncer or source is woken by `syncer`.
    pub fn environment(&self, syncer: Arc<Notifier>) -> Environment {
        Environment { executor: self.executor.clone(), retired: self.retired.clone(), syncer }
    }

    /// Whether a log could be added under this name.
    pub fn check_room(&self, producer: &Name, role: Role) -> Result<(), Error> {
        self.with(|state| state.check_room(producer, role))?
    }

    pub fn contains(&self, producer: &str) -> bool {
        self.get(producer).is_some()
    }

    pub fn get(&self, producer: &str) -> Option<Arc<Log>> {
        self.state.lock().as_ref()?.logs.get(producer).map(|open| open.log.clone())
    }

    pub fn all(&self) -> Vec<Arc<Log>> {
        let all = self.with(|state| state.logs.values().map(|open| open.log.clone()).collect());
        all.unwrap_or_default()
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_none()
    }

    /// Opens an epoch unless the ring is a copy, and serves it.
    pub fn start(&self, producer: Name, ring: Ring, role: Role) -> Result<LogWriter, Error> {
        let (writer, open) = self.open(producer, ring, role)?;
        self.insert(open, None).map(|()| writer)
    }

    /// Serves the ring of a replica set's member. `join` is given its writer, before the loop has it.
    pub fn start_member<T>(
        &self,
        producer: Name,
        ring: Ring,
        join: impl FnOnce(LogWriter) -> (Joining, T),
    ) -> Result<T, Error> {
        let (writer, open) = self.open(producer, ring, Role::Member)?;
        let (joining, result) = join(writer);
        self.insert(open, Some(Box::new(joining))).map(|()| result)
    }

    fn open(
        &self,
        producer: Name,
        mut ring: Ring,
        role: Role,
    ) -> Result<(LogWriter, OpenLog), Error> {
        ring.store_mut().check_term()?;
        self.check_room(&producer, role)?;
        let (writer, mut syncer) =
            ring.start(producer, role, &self.environment(Notifier::new()))?;
        // A new copy has its roster on disk before it has any op, as it could be promoted at once.
        self.with(|state| state.apply_roster(writer.log()))?;
        // The epoch record, and all before it, must be on disk before anything is sent.
        syncer.as_mut().map_or(Ok(()), |syncer| syncer.flush(Now::read().instant))?;
        let syncer = syncer.map(|syncer| self.run_syncer(syncer, writer.log())).transpose()?;
        let open = OpenLog { log: writer.log().clone(), syncer };
        Ok((writer, open))
    }

    /// The loop takes on only syncs for which the ring's ops would have to wait anyway.
    fn is_synced_by_loop(&self, log: &Log) -> bool {
        self.preset == Preset::LowLatency && log.is_synced_origin()
    }

    /// Does any sync that is left to the loop, for a caller that the loop may be waiting for.
    pub fn sync_in_place_of_loop(&self, log: &Log) {
        let find = |state: &mut State| state.logs.get(log.producer())?.syncer.clone();
        if self.is_synced_by_loop(log)
            && let Ok(Some(syncer)) = self.with(find)
        {
            syncer.flush();
        }
    }

    fn run_syncer(&self, syncer: Syncer, log: &Log) -> Result<SyncerHandle, Error> {
        let (job, handle) = syncer.into_job();
        if self.is_synced_by_loop(log) {
            self.commands.post(Command::AddJob(job)).map_err(|_| Error::Closed)?;
        } else {
            self.executor.spawn(Placement::Pool(PoolKind::Sync), job)?;
        }
        Ok(handle)
    }

    /// Serves the log of a source, whose epoch has been saved.
    pub fn add_sourced(&self, log: Arc<Log>) -> Result<(), Error> {
        self.insert(OpenLog { log, syncer: None }, None)
    }

    fn insert(&self, open: OpenLog, joining: Option<Box<Joining>>) -> Result<(), Error> {
        let log = &open.log;
        let inserted = self.with(|state| {
            // Another thread may have taken the name meanwhile, and the roster may have changed.
            state.check_room(log.producer(), log.role())?;
            state.apply_roster(log);
            self.commands.post(Command::AddLog(log.clone(), joining)).map_err(|_| Error::Closed)?;
            Ok(state.logs.insert(log.producer().clone(), open.clone()))
        });
        let displaced = inserted.flatten().inspect_err(|_| open.close())?;
        displaced.iter().for_each(OpenLog::close);
        Ok(())
    }

    /// Syncs and closes a log. The loop holds on to its files until it has handled the command that follows.
    pub fn remove(&self, log: &Arc<Log>) {
        let find = |state: &mut State| {
            state.logs.get(log.producer()).filter(|open| Arc::ptr_eq(&open.log, log)).cloned()
        };
        let Ok(Some(open)) = self.with(find) else { return };
        open.close();
        let _ = self.with(|state| {
            if find(state).is_some() {
                state.logs.remove(log.producer());
                let _ = self.commands.post(Command::RemoveLog(log.producer().clone()));
            }
        });
    }

    /// Has a standby's copy keep ops for the consumers of its origin, now or once it is opened.
    pub fn set_roster(&self, producer: &Name, roster: Roster) {
        let _ = self.with(|state| {
            state.rosters.insert(producer.clone(), roster);
            state.logs.get(producer).inspect(|open| state.apply_roster(&open.log));
        });
    }

    pub fn remove_roster(&self, producer: &Name) {
        let _ = self.with(|state| state.rosters.remove(producer));
    }

    /// Drops the logs with no last sync, as a crash does.
    #[cfg(test)]
    pub fn abandon(&self) {
        drop(self.state.lock().take());
    }

    pub fn close(&self) {
        let logs = self.state.lock().take().unwrap_or_default().logs;
        // All are told before any is waited for, so that they sync at the same time.
        logs.values().for_each(|open| open.log.stop(Stopped::Closed));
        logs.values().for_each(OpenLog::close);
    }
}
