//! The executor of a real node: threads of their own for some jobs, and pools for the rest.

use std::io;
use std::sync::Arc;
use std::task::Wake;
use std::time::Instant;

use crossbeam_utils::sync::{Parker, Unparker};

use super::pool::Pool;
use crate::base::job::{BoxedJob, Executor, Placement, PoolKind, Step};
use crate::base::thread::Spawner;

pub(crate) struct Threads {
    sync: Pool,
    read: Pool,
    snapshot: Pool,
    name_lookup: Pool,
    spawner: Spawner,
}

impl Threads {
    pub fn new(spawner: Spawner) -> Self {
        let pool = |name, max_threads| Pool::new(name, max_threads, spawner.clone());
        Self {
            sync: pool("oncewire-sync", 16),
            read: pool("oncewire-read", 4),
            snapshot: pool("oncewire-snap", 8),
            name_lookup: pool("oncewire-name", 64),
            spawner,
        }
    }
}

impl Executor for Threads {
    fn spawn(&self, placement: Placement, job: BoxedJob) -> io::Result<()> {
        match placement {
            Placement::Thread(name) => self.spawner.spawn(name, move || run_alone(job)).map(drop),
            Placement::Pool(PoolKind::Sync) => self.sync.spawn(job),
            Placement::Pool(PoolKind::Read) => self.read.spawn(job),
            Placement::Pool(PoolKind::Snapshot) => self.snapshot.spawn(job),
            Placement::Pool(PoolKind::NameLookup) => self.name_lookup.spawn(job),
        }
    }

    fn close(&self) {
        [&self.sync, &self.read, &self.snapshot, &self.name_lookup]
            .into_iter()
            .for_each(Pool::close);
    }

    fn spawner(&self) -> Spawner {
        self.spawner.clone()
    }
}

struct ThreadWaker(Unparker);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}

/// An idle thread parks at once. A channel's receiver would first yield, and on a busy core that puts
/// it behind every other thread just before its next batch comes.
fn run_alone(mut job: BoxedJob) {
    let parker = Parker::new();
    job.attach(Arc::new(ThreadWaker(parker.unparker().clone())).into());
    loop {
        match job.poll(Instant::now()) {
            Step::Again | Step::Yield => {}
            Step::Sleep(Some(until)) => parker.park_deadline(until),
            Step::Sleep(None) => parker.park(),
            Step::Done => return,
        }
    }
}
