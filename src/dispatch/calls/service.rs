//! The public API of the serving side, and the threads that run the handler.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::message::{CALLER, SERVICE};
use super::request::Request;
use super::request_queue::RequestQueue;
use crate::base::deadline::{Deadline, is_done};
use crate::base::fault::guarded;
use crate::base::time::Now;
use crate::dispatch::sessions::open_channel;
use crate::error::in_range;
use crate::task::{Next, Place, Task};
use crate::{Error, Fault, Node, WaitError};

/// How long a draining service stays open after its last response. A request may have been sent
/// before its caller learned of the drain. Rejecting it lets the caller use another worker, whereas
/// closing at once would make the call fail as lost.
const DRAIN_LINGER: Duration = Duration::from_millis(250);

type Handler = Box<dyn Fn(&Request) -> Result<Vec<u8>, Fault> + Send + Sync>;

/// Configures a service. Get one from [`Service::builder`].
#[derive(Debug)]
#[must_use = "a service does nothing until it is run"]
pub struct ServiceBuilder {
    name: String,
    /// `None` if the handler runs inline, on the node's event loop.
    threads: Option<usize>,
    backlog: usize,
}

impl ServiceBuilder {
    /// Sets how many threads run the handler: by default one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Runs the handler on the node's event loop, which saves two thread wake-ups for each call.
    /// All of the node's links stall while the handler runs.
    pub fn inline(self) -> Self {
        Self { threads: None, ..self }
    }

    /// Sets how many requests may wait for a thread: 1,024 by default, and never more than 64 MiB
    /// of them. Beyond that, the newest request of the lowest priority is rejected as overloaded.
    pub fn backlog(self, requests: usize) -> Self {
        Self { backlog: requests, ..self }
    }

    /// Offers the service to every peer of `node`, and to `node` itself.
    ///
    /// # Errors
    /// If the name or a setting is not valid, or the node offers that service already.
    pub fn run(
        self,
        node: &Node,
        handler: impl Fn(&Request) -> Result<Vec<u8>, Fault> + Send + Sync + 'static,
    ) -> Result<Service, Error> {
        let Self { name, threads, backlog } = self;
        let concurrency = threads.unwrap_or(1);
        in_range("the number of threads", concurrency, 1..=1024)?;
        in_range("a service's backlog", backlog, 0..=1 << 20)?;
        let channel = open_channel(node, &name, SERVICE, CALLER)?;
        let task = node.task(&format!("service {name:?}"), Place::Loop);
        channel.set_waker(task.waker());
        let shared = Arc::new(Shared {
            name,
            requests: Mutex::new(RequestQueue::new(channel, concurrency + backlog)),
            handler: Box::new(handler),
            work_available: Condvar::new(),
            maybe_idle: Condvar::new(),
            waker: task.waker(),
        });
        // Created before the threads: if a spawn fails, dropping it stops those already started.
        let service_task = ServiceTask { shared: shared.clone(), is_inline: threads.is_none() };
        for _ in 0..threads.unwrap_or(0) {
            let shared = shared.clone();
            node.spawner().spawn("oncewire-answer", move || shared.run_handler_thread())?;
        }
        task.run(service_task)?;
        Ok(Service(shared))
    }
}

/// A service that one node offers. Dropping the handle leaves it running until the node shuts down.
pub struct Service(Arc<Shared>);

/// The state that the handle, the [`ServiceTask`] and the handler threads share.
struct Shared {
    name: String,
    requests: Mutex<RequestQueue>,
    handler: Handler,
    /// Wakes handler threads.
    work_available: Condvar,
    /// Wakes [`Service::drain`], to check whether the queue is idle.
    maybe_idle: Condvar,
    /// Wakes the [`ServiceTask`].
    waker: Waker,
}

impl Service {
    /// Starts building a service. Callers balance over all nodes that offer a service of this name.
    pub fn builder(name: &str) -> ServiceBuilder {
        let threads = Some(thread::available_parallelism().map_or(1, usize::from).min(1024));
        ServiceBuilder { name: name.into(), threads, backlog: 1024 }
    }

    /// Shuts the service down gracefully: tells callers to use other workers, finishes the requests
    /// that it has accepted, and then closes.
    ///
    /// # Errors
    /// If requests are still unfinished after `timeout`. The service then continues to drain, and
    /// this can be called again.
    pub fn drain(&self, timeout: Duration) -> Result<(), WaitError> {
        let shared = &*self.0;
        let deadline = Deadline::after(timeout);
        let mut requests = shared.requests.lock();
        requests.begin_drain();
        shared.waker.wake_by_ref();
        while !requests.is_closed() && !requests.is_idle() {
            deadline.wait(&shared.maybe_idle, &mut requests)?;
        }
        let linger = Deadline::after(DRAIN_LINGER.min(timeout));
        while !requests.is_closed() && linger.wait(&shared.maybe_idle, &mut requests).is_ok() {}
        shared.close(&mut requests);
        Ok(())
    }

    /// Begins to [drain](Self::drain), and returns whether that is over.
    ///
    /// # Errors
    /// As for `drain`.
    pub fn try_drain(&self) -> Result<bool, WaitError> {
        is_done(self.drain(Duration::ZERO))
    }
}

impl Shared {
    /// Runs the handler on the next request, with the lock released. Returns whether there was one.
    fn run_next(&self, requests: &mut MutexGuard<'_, RequestQueue>) -> bool {
        let Some(request) = requests.start_next(Now::read().instant) else { return false };
        let result = MutexGuard::unlocked(requests, || guarded(|| (self.handler)(&request)));
        requests.finish(&request, result.map_err(|failure| failure.to_string()));
        true
    }

    fn run_handler_thread(&self) {
        let mut requests = self.requests.lock();
        while !requests.is_closed() {
            if !self.run_next(&mut requests) {
                self.maybe_idle.notify_all();
                self.work_available.wait(&mut requests);
            }
        }
    }

    fn close(&self, requests: &mut RequestQueue) {
        requests.close();
        self.work_available.notify_all();
        self.maybe_idle.notify_all();
        self.waker.wake_by_ref();
    }
}

/// Receives requests on the node's event loop, and runs them there or wakes handler threads.
struct ServiceTask {
    shared: Arc<Shared>,
    is_inline: bool,
}

impl Task for ServiceTask {
    fn step(&mut self, _: &Node, now: Instant) -> Result<Next, Fault> {
        let shared = &*self.shared;
        let mut requests = shared.requests.lock();
        if requests.is_closed() {
            return Ok(Next::Over);
        }
        requests.poll_callers(now);
        // Only one inline request runs in each step. In between, the loop sends its reply, and can
        // receive a request of higher priority.
        if self.is_inline && shared.run_next(&mut requests) && requests.waiting_count() > 0 {
            shared.waker.wake_by_ref();
        }
        let waiting = requests.waiting_count();
        drop(requests);
        // Wake a thread for each waiting request, until no thread is left asleep.
        for _ in 0..waiting {
            if !shared.work_available.notify_one() {
                break;
            }
        }
        shared.maybe_idle.notify_all();
        Ok(Next::Woken)
    }
}

impl Drop for ServiceTask {
    fn drop(&mut self) {
        self.shared.close(&mut self.shared.requests.lock());
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Service").field(&self.0.name).finish()
    }
}
