//! A host whose threads are steps that the world takes, and whose disks are in memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_utils::sync::Parker;
use parking_lot::Mutex;

use crate::consume::{Job, Outcome, Scheduler};
use crate::node::host::Host;
use crate::ring::tests::Volume;
use crate::ring::{Cursor, Ring, RingError, Syncer};

#[derive(Default)]
pub struct SimHost {
    /// These outlive a crash.
    volumes: Mutex<BTreeMap<PathBuf, Volume>>,
    pub threads: Mutex<Threads>,
}

#[derive(Default)]
pub struct Threads {
    pub syncers: Vec<Syncer>,
    pub workers: Vec<Worker>,
    pub asides: Vec<Box<dyn FnOnce() + Send>>,
}

/// Anything may happen between its taking a job, running it, and reporting the outcome.
pub struct Worker {
    pub scheduler: Arc<Scheduler>,
    pub job: Option<Job>,
    pub outcome: Option<Outcome>,
}

impl Host for SimHost {
    fn run_syncer(&self, syncer: Syncer, _: Parker) -> io::Result<Option<JoinHandle<()>>> {
        self.threads.lock().syncers.push(syncer);
        Ok(None)
    }

    fn run_workers(&self, scheduler: &Arc<Scheduler>, parkers: Vec<Parker>) -> io::Result<()> {
        let workers = parkers.iter().map(|_| Worker {
            scheduler: scheduler.clone(),
            job: None,
            outcome: None,
        });
        self.threads.lock().workers.extend(workers);
        Ok(())
    }

    fn run_aside(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        self.threads.lock().asides.push(work);
        Ok(())
    }

    fn open_ring(&self, dir: &Path, capacity: u64) -> Result<Ring, RingError> {
        self.volumes
            .lock()
            .entry(dir.into())
            .or_insert_with(|| Volume::new(capacity as usize, Cursor::default()))
            .open()
    }

    fn claim(&self, dir: &Path) -> io::Result<(Option<File>, Vec<PathBuf>)> {
        Ok((
            None,
            self.volumes.lock().keys().filter(|path| path.starts_with(dir)).cloned().collect(),
        ))
    }
}
