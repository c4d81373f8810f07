//! `oncewire work`: takes jobs from a queue, and has a command do them.

mod each;
pub mod guard;
mod kept;
mod pre_exec;
mod prefetch;
mod process;
mod slot;
mod stderr_tail;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use indicatif::HumanCount;
use oncewire::Node;
use oncewire::jobs::{JobError, Worker};

use self::guard::Guard;
use self::prefetch::Pace;
pub use self::process::check_command;
use crate::admin;
use crate::args::Work;
use crate::console::{Console, say};
use crate::hints::did_you_mean;
use crate::opening::replica;
use crate::service::Service;
use crate::signals::{self, TICK};

/// What the threads of one worker share.
struct Shared {
    args: Work,
    worker: Worker,
    guard: Guard,
    /// Present unless the prefetch is fixed.
    pace: Option<Pace>,
    stopped_at: OnceLock<Instant>,
    completed: AtomicU64,
}

impl Shared {
    fn is_grace_over(&self) -> bool {
        signals::should_stop()
            && self.stopped_at.get_or_init(Instant::now).elapsed() >= self.args.grace
    }
}

/// A worker, with a thread for each job that it may run at once.
pub struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<anyhow::Result<()>>>,
    /// Since when there have been links, but no queue of this name at the end of any.
    queueless_since: Option<Instant>,
}

/// The worker alone, which takes jobs but runs nothing.
pub fn worker(node: &Node, args: &Work) -> anyhow::Result<Worker> {
    let builder = Worker::builder(&args.queue).prefetch(args.prefetch.unwrap_or(0));
    Ok(if args.delete { builder.receive_and_delete() } else { builder }.run(node)?)
}

impl Workers {
    /// If a command cannot be run, the whole process is asked to stop, and `finish` says why.
    pub fn start(node: &Node, args: &Work) -> anyhow::Result<Self> {
        check_command(args)?;
        let shared = Arc::new(Shared {
            args: args.clone(),
            guard: Guard::start()?,
            // Jobs that are deleted as they are sent would be lost with the worker.
            pace: (args.keep && !args.delete && args.prefetch.is_none())
                .then(|| Pace::new(args.jobs)),
            worker: worker(node, args)?,
            stopped_at: OnceLock::new(),
            completed: AtomicU64::new(0),
        });
        let start = |number| {
            let shared = shared.clone();
            thread::Builder::new()
                .spawn(move || slot::work(&shared, number).inspect_err(|_| signals::stop()))
        };
        let threads = (0..args.jobs).map(start).collect::<Result<_, _>>()?;
        Ok(Self { shared, threads, queueless_since: None })
    }

    /// Says so if the linked nodes lack the queue: at once if one has a queue of nearly its name.
    pub fn tick(&mut self, node: &Node) {
        let Shared { args, worker, .. } = &*self.shared;
        let peers = if worker.queues().is_empty() { node.peers() } else { Vec::new() };
        let since = self.queueless_since.unwrap_or_else(Instant::now);
        self.queueless_since = (!peers.is_empty()).then_some(since);
        let channels = peers.iter().flat_map(|peer| &peer.unpaired_channels);
        let hint =
            did_you_mean(&args.queue, channels.filter_map(|name| name.strip_prefix("queue:")));
        let due = if hint.is_empty() { args.linking.timeout } else { 5 * TICK };
        let problem = self.queueless_since.filter(|since| since.elapsed() > due).map(|_| {
            format!("no linked node has a queue called {:?}: check the name{hint}", args.queue)
        });
        if admin::set_problem(&format!("worker {:?}", args.queue), problem.as_deref()) {
            problem.iter().for_each(say);
        }
    }

    /// Takes no more jobs, and gives back those that have not begun.
    pub fn begin_stop(&self) {
        // It has only to begin: `finish` waits.
        let _ = self.shared.worker.drain(Duration::ZERO);
    }

    /// Waits for the commands and the queue's answers after a stop. Returns how many jobs were completed.
    pub fn finish(self) -> anyhow::Result<u64> {
        self.begin_stop();
        let outcomes = Vec::from_iter(
            self.threads.into_iter().map(|thread| thread.join().expect("a panic is passed on")),
        );
        if self.shared.worker.drain(Duration::from_secs(1)) == Err(JobError::TimedOut) {
            say("a queue has not answered, so its last jobs may be run again");
        }
        outcomes.into_iter().collect::<anyhow::Result<()>>()?;
        Ok(self.shared.completed.load(Ordering::Relaxed))
    }
}

pub fn run(args: &Work) -> anyhow::Result<()> {
    args.linking.addresses.require("")?;
    oncewire::check_name(&args.queue)?;
    let console = Console::new(args.linking.verbose);
    let node = args.linking.node("work", &replica(&args.queue), &console)?;
    let mut workers = Workers::start(&node, args)?;
    let mut service = Service::ready();
    while service.goes_on() {
        node.next_event(TICK).inspect(|event| console.event(event));
        workers.tick(&node);
    }
    drop(service);
    console.remark(format_args!("{} jobs completed", HumanCount(workers.finish()?)));
    Ok(())
}
