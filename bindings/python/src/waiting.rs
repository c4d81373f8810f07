//! Waits for a Rust future on Python's behalf: by blocking without the GIL, or within asyncio.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arguments::Seconds;
use crate::errors::{closed, raise};
use crate::fork::Local;

/// How long a thread blocks before it lets Python handle signals, such as Ctrl-C.
const TICK: Duration = Duration::from_millis(50);

/// A wait, of which Python gets a `T`.
pub trait Wait<T>: Future<Output = PyResult<T>> + Send {}

impl<T, F: Future<Output = PyResult<T>> + Send> Wait<T> for F {}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Blocks until `wait` is over. `goal` names what it is for, in the error of a timeout.
pub fn block<T: Send>(
    py: Python<'_>,
    goal: &str,
    timeout: Option<Seconds>,
    wait: impl Wait<T>,
) -> PyResult<T> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout.0));
    let (mut wait, waker) = (pin!(wait), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        let tick = Instant::now() + TICK;
        let until = deadline.map_or(tick, |deadline| deadline.min(tick));
        if let Poll::Ready(outcome) = py.detach(|| poll_until(wait.as_mut(), &waker, until)) {
            return outcome;
        }
        py.check_signals()?;
        if Some(until) == deadline {
            return Err(raise::TimeoutError::new_err(format!("timed out waiting for {goal}")));
        }
    }
}

fn poll_until<F: Future>(mut wait: Pin<&mut F>, waker: &Waker, until: Instant) -> Poll<F::Output> {
    loop {
        let polled = wait.as_mut().poll(&mut Context::from_waker(waker));
        match until.checked_duration_since(Instant::now()) {
            Some(left) if polled.is_pending() => thread::park_timeout(left),
            _ => return polled,
        }
    }
}

/// A coroutine, which begins `wait` when it is awaited and drops it when it is cancelled.
pub fn coroutine<T>(py: Python<'_>, wait: impl Wait<T> + 'static) -> PyResult<Bound<'_, PyAny>>
where
    T: for<'py> IntoPyObject<'py> + Send + 'static,
{
    static COMPLETE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let erased = async {
        let value = wait.await?;
        Ok(Box::new(move |py: Python<'_>| value.into_py_any(py)) as ToPython)
    };
    let operation = Operation(Local::new(Mutex::new(Some(Box::pin(erased)))));
    COMPLETE.import(py, "oncewire._awaiting", "complete")?.call1((operation,))
}

type ToPython = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type ErasedWait = Pin<Box<dyn Wait<ToPython>>>;

/// A wait that a coroutine polls.
#[pyclass(frozen, module = "oncewire._native")]
pub struct Operation(Local<Mutex<Option<ErasedWait>>>);

#[pymethods]
impl Operation {
    /// Returns a tuple of the result, or `None` if `wakeups` will be given `token` when it is worth asking again.
    fn poll(
        &self,
        py: Python<'_>,
        wakeups: &Wakeups,
        token: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = Waker::from(Arc::new(TokenWaker(wakeups.0.get()?.clone(), token)));
        let slot = self.0.get()?;
        let polled = py.detach(|| match &mut *slot.lock() {
            Some(wait) => wait.as_mut().poll(&mut Context::from_waker(&waker)),
            None => Poll::Ready(Err(closed("operation"))),
        });
        match polled {
            Poll::Ready(outcome) => Ok(Some((outcome?(py)?,))),
            Poll::Pending => Ok(None),
        }
    }

    /// Gives up at once. A traceback can keep the object itself alive for long.
    fn close(&self) {
        if let Ok(slot) = self.0.get() {
            drop(slot.lock().take());
        }
    }
}

/// The tokens of one event loop's operations that have been woken. Its descriptor is readable while there are any.
#[pyclass(frozen, module = "oncewire._native")]
pub struct Wakeups(Local<Arc<WokenTokens>>);

struct WokenTokens {
    /// One byte is in the socket just while this is not empty.
    tokens: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

struct TokenWaker(Arc<WokenTokens>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let mut tokens = self.0.tokens.lock();
        if tokens.is_empty() {
            // The socket is empty, and its other end is open.
            let _ = (&self.0.writer).write_all(&[0]);
        }
        tokens.push(self.1);
    }
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Local::new(Arc::new(WokenTokens { tokens: Mutex::default(), reader, writer }))))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.get()?.reader.as_raw_fd())
    }

    fn take(&self) -> PyResult<Vec<u64>> {
        let woken = self.0.get()?;
        let mut tokens = woken.tokens.lock();
        let _ = (&woken.reader).read(&mut [0]);
        Ok(std::mem::take(&mut tokens))
    }
}

/// What `__next__` makes of a wait: `None` once what it takes from has been closed.
pub fn until_closed<T>(py: Python<'_>, outcome: PyResult<T>) -> PyResult<Option<T>> {
    match outcome {
        Err(error) if error.is_instance_of::<raise::ClosedError>(py) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The same for `__anext__`, of a coroutine.
pub fn async_until_closed(coroutine: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    static UNTIL_CLOSED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    UNTIL_CLOSED.import(coroutine.py(), "oncewire._awaiting", "until_closed")?.call1((coroutine,))
}

/// The result of a wait that has none. It becomes `None`, where `()` would become an empty tuple.
pub struct Nothing(pub ());

impl<'py> IntoPyObject<'py> for Nothing {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok(py.None().into_bound(py))
    }
}
