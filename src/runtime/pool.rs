//! A bounded pool of threads for jobs that block. A job that sleeps takes no thread.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use slotmap::SlotMap;

use crate::base::job::{BoxedJob, Step};
use crate::base::thread::Spawner;
use crate::base::timers::Timers;

/// How long a thread waits for work before it ends. One idle thread stays while any job exists.
const IDLE_LIFE: Duration = Duration::from_secs(5);

slotmap::new_key_type! {
    struct JobId;
}

/// Its threads begin as they are needed. Once it has been closed or dropped, they end with its last job.
pub(super) struct Pool(Arc<Shared>);

struct Shared {
    name: &'static str,
    max_threads: usize,
    spawner: Spawner,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    jobs: SlotMap<JobId, Slot>,
    queue: VecDeque<JobId>,
    timers: Timers<JobId>,
    threads: usize,
    /// The threads that are in a job. Each of the others looks at the queue before it sleeps.
    busy: usize,
    is_closed: bool,
}

struct Slot {
    /// Absent while a thread polls it.
    job: Option<BoxedJob>,
    /// Whether it is in the queue, or is to be put there when its poll ends.
    is_woken: bool,
}

impl Pool {
    pub fn new(name: &'static str, max_threads: usize, spawner: Spawner) -> Self {
        Self(Arc::new(Shared {
            name,
            max_threads,
            spawner,
            state: Mutex::default(),
            has_work: Condvar::new(),
        }))
    }

    pub fn spawn(&self, job: BoxedJob) -> io::Result<()> {
        let mut state = self.0.state.lock();
        if state.threads == 0 {
            self.0.add_thread(&mut state)?;
        }
        let id = state.jobs.insert_with_key(|id| {
            job.attach(Arc::new(JobWaker { pool: Arc::downgrade(&self.0), id }).into());
            Slot { job: Some(job), is_woken: false }
        });
        drop(state);
        self.0.wake(id);
        Ok(())
    }

    pub fn close(&self) {
        self.0.state.lock().is_closed = true;
        self.0.has_work.notify_all();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

impl State {
    /// Returns whether the job has joined the queue.
    fn wake(&mut self, id: JobId) -> bool {
        let Some(slot) = self.jobs.get_mut(id) else { return false };
        let joins = !std::mem::replace(&mut slot.is_woken, true) && slot.job.is_some();
        self.queue.extend(joins.then_some(id));
        joins
    }
}

impl Shared {
    fn add_thread(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let pool = self.clone();
        self.spawner.spawn(self.name, move || pool.work())?;
        state.threads += 1;
        Ok(())
    }

    fn wake(self: &Arc<Self>, id: JobId) {
        let mut state = self.state.lock();
        if state.wake(id) {
            self.find_thread(state);
        }
    }

    /// Sees to it that a thread looks at the queue and the timers, as far as the limit allows.
    fn find_thread(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if state.busy == state.threads && state.threads < self.max_threads {
            // If no thread can be started, the work waits for a busy one.
            let _ = self.add_thread(&mut state);
        }
        drop(state);
        self.has_work.notify_one();
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        let mut last_worked = Instant::now();
        loop {
            let now = Instant::now();
            while let Some(id) = state.timers.pop_expired(now) {
                state.wake(id);
            }
            if let Some(id) = state.queue.pop_front() {
                state = self.poll(state, id, now);
                last_worked = now;
                continue;
            }
            let is_spare = state.jobs.is_empty() || state.threads - state.busy > 1;
            let ends_at = last_worked + IDLE_LIFE;
            if is_spare && (now >= ends_at || state.is_closed) {
                state.threads -= 1;
                // Another thread takes over the timers, or finds that it may end too.
                self.has_work.notify_one();
                return;
            }
            match state.timers.next().into_iter().chain(is_spare.then_some(ends_at)).min() {
                Some(until) => _ = self.has_work.wait_until(&mut state, until),
                None => self.has_work.wait(&mut state),
            }
        }
    }

    fn poll<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        id: JobId,
        now: Instant,
    ) -> MutexGuard<'a, State> {
        let slot = &mut state.jobs[id];
        let mut job = slot.job.take().expect("a job that is queued is not running");
        slot.is_woken = false;
        state.timers.cancel(id);
        state.busy += 1;
        // This thread may now block for long, so another must take on whatever else is waiting.
        if !state.queue.is_empty() || state.timers.next().is_some() {
            self.find_thread(state);
        } else {
            drop(state);
        }
        let step = job.poll(now);
        // It is dropped outside the lock, as that may wake another job.
        let job = (step != Step::Done).then_some(job);
        let mut state = self.state.lock();
        state.busy -= 1;
        state.jobs[id].job = job;
        match step {
            Step::Done => _ = state.jobs.remove(id),
            Step::Sleep(until) if !state.jobs[id].is_woken => {
                until.into_iter().for_each(|until| state.timers.expire_by(id, until));
            }
            Step::Again | Step::Yield | Step::Sleep(_) => {
                state.jobs[id].is_woken = true;
                state.queue.push_back(id);
            }
        }
        state
    }
}

struct JobWaker {
    pool: Weak<Shared>,
    id: JobId,
}

impl Wake for JobWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.pool.upgrade().inspect(|pool| pool.wake(self.id));
    }
}
