//! The public API of the calling side: the caller, its builder, and a call in flight.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use super::balancer::Balancer;
use super::call::Call;
use super::error::CallError;
use super::message::{CALLER, CallId, SERVICE};
use super::reply_slot::ReplySlot;
use crate::base::deadline::NoBlocking;
use crate::base::time::Now;
use crate::dispatch::sessions::open_channel;
use crate::error::in_range;
use crate::task::{Next, Place, Task};
use crate::{Error, Fault, Node};

/// Configures a caller. Get one from [`Caller::builder`].
#[derive(Debug)]
#[must_use = "a caller does nothing until it is run"]
pub struct CallerBuilder {
    service: String,
    retry_ratio: f64,
    max_calls: usize,
}

impl CallerBuilder {
    /// Sets how many retries each call adds to the retry budget: 0.1 by default, and from 0 to 10.
    ///
    /// A retry is spent to send a call to another worker after one was overloaded, or after the call
    /// has lost its worker for a second time. The budget holds at most 10 retries, so they add little
    /// load to a service that is already in trouble.
    pub fn retry_budget(self, ratio: f64) -> Self {
        Self { retry_ratio: ratio, ..self }
    }

    /// Sets the maximum number of calls in flight: 4,096 by default. Further calls fail with
    /// [`CallError::Overloaded`].
    pub fn max_calls(self, calls: usize) -> Self {
        Self { max_calls: calls, ..self }
    }

    /// Starts the caller. Its workers are all nodes that offer the service, among `node` and its
    /// peers, and it follows them as they connect and disconnect.
    ///
    /// # Errors
    /// If the name or a setting is not valid, or the node already has a caller of this service.
    /// Clone that caller instead.
    pub fn run(self, node: &Node) -> Result<Caller, Error> {
        in_range("the retry budget", self.retry_ratio, 0.0..=10.0)?;
        in_range("the number of calls", self.max_calls, 1..=1 << 20)?;
        let channel = open_channel(node, &self.service, CALLER, SERVICE)?;
        let task = node.task(&format!("the caller of {:?}", self.service), Place::Loop);
        channel.set_waker(task.waker());
        let balancer = Mutex::new(Balancer::new(channel, self.retry_ratio, self.max_calls));
        let shared = Arc::new(Shared { service: self.service, balancer, waker: task.waker() });
        task.run(CallerTask(shared.clone()))?;
        Ok(Caller(Arc::new(CloseOnDrop(shared))))
    }
}

/// Makes calls to one service. It can be cloned, and closes when every clone and every
/// [`Pending`] call has been dropped.
#[derive(Clone)]
pub struct Caller(Arc<CloseOnDrop>);

/// The application's reference to the caller. It is counted apart from the task's reference, which
/// must not keep the caller open.
struct CloseOnDrop(Arc<Shared>);

/// The state that the application's handles share with the [`CallerTask`].
struct Shared {
    service: String,
    balancer: Mutex<Balancer>,
    /// Wakes the [`CallerTask`].
    waker: Waker,
}

impl Caller {
    /// Starts building a caller of the named service.
    pub fn builder(service: &str) -> CallerBuilder {
        CallerBuilder { service: service.into(), retry_ratio: 0.1, max_calls: 4096 }
    }

    /// Makes a call, and waits for its reply.
    ///
    /// # Errors
    /// If there is no reply. The error says whether the call may have been run.
    pub fn call<'a>(&self, call: impl Into<Call<'a>>) -> Result<Vec<u8>, CallError> {
        if NoBlocking::applies() {
            return Err(CallError::WouldBlock);
        }
        self.start(call).wait()
    }

    /// Sends a call, and returns without waiting for the reply.
    pub fn start<'a>(&self, call: impl Into<Call<'a>>) -> Pending {
        let shared = self.shared();
        let slot = Arc::new(ReplySlot::default());
        let mut balancer = shared.balancer.lock();
        let call_id = balancer.start(call.into(), slot.clone(), Now::read().instant);
        if balancer.needs_earlier_step() {
            shared.waker.wake_by_ref();
        }
        Pending { caller: self.clone(), call_id, slot }
    }

    /// The names of the nodes that accept calls now.
    pub fn workers(&self) -> Vec<String> {
        self.shared().balancer.lock().worker_names()
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.balancer.lock().close();
        self.0.waker.wake_by_ref();
    }
}

/// A call in flight. It is a future that works on any runtime, and dropping it cancels the call.
#[must_use = "dropping it cancels the call"]
pub struct Pending {
    caller: Caller,
    /// `None` if there is nothing to cancel or wait for: the call was refused at the start, or its
    /// result has been taken.
    call_id: Option<CallId>,
    slot: Arc<ReplySlot>,
}

impl Pending {
    /// Takes the result if it has arrived, without waiting. The result is returned only once.
    pub fn take(&mut self) -> Option<Result<Vec<u8>, CallError>> {
        let result = self.slot.take()?;
        self.call_id = None;
        Some(result)
    }

    /// Waits for the result.
    ///
    /// # Errors
    /// As for [`Caller::call`], and [`CallError::Closed`] if the result has already been taken.
    pub fn wait(mut self) -> Result<Vec<u8>, CallError> {
        if self.call_id.is_some() {
            self.slot.wait_until_filled()?;
        }
        self.take().unwrap_or(Err(CallError::Closed))
    }
}

impl Future for Pending {
    type Output = Result<Vec<u8>, CallError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // The waker is set first, so that a result which arrives in between is not missed.
        self.slot.set_waker(context.waker().clone());
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(call_id) = self.call_id {
            self.caller.shared().balancer.lock().finish(call_id, Err(CallError::Closed));
        }
    }
}

/// Drives the [`Balancer`] from the node's event loop.
struct CallerTask(Arc<Shared>);

impl Task for CallerTask {
    fn step(&mut self, _: &Node, now: Instant) -> Result<Next, Fault> {
        Ok(self.0.balancer.lock().step(now))
    }
}

impl Drop for CallerTask {
    fn drop(&mut self) {
        self.0.balancer.lock().close();
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Caller").field(&self.shared().service).finish()
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.caller).field(&self.call_id).finish()
    }
}
