//! Calls, and the services that answer them.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use oncewire::calls::{self, Call};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Payload, Seconds};
use crate::errors::{OrRaise, closed, raise};
use crate::fork::Local;
use crate::running::{Close, Part, Running};
use crate::waiting::{Wait, async_until_closed, block, coroutine, until_closed};

/// Makes calls to one service. Any number of threads or tasks may use it at once.
#[pyclass(frozen, module = "oncewire")]
pub struct Caller(pub Part<calls::Caller>);

impl Caller {
    fn calling(
        &self,
        payload: Payload,
        timeout: Seconds,
        idempotent: bool,
    ) -> PyResult<impl Wait<Vec<u8>> + use<>> {
        let caller = self.0.get()?.clone();
        Ok(async move {
            let call = Call::new(&payload).deadline(timeout.0);
            caller.start(if idempotent { call.idempotent() } else { call }).await.or_raise()
        })
    }
}

#[pymethods]
impl Caller {
    /// Makes a call, and returns its reply within `timeout`, by default 30 s. An `idempotent` one is sent again if its worker is lost.
    #[pyo3(signature = (payload, *, timeout = Seconds::of(30), idempotent = false))]
    fn call(
        &self,
        py: Python<'_>,
        payload: Payload,
        timeout: Seconds,
        idempotent: bool,
    ) -> PyResult<Vec<u8>> {
        block(py, "a reply", None, self.calling(payload, timeout, idempotent)?)
    }

    /// As `call`, for asyncio.
    #[pyo3(signature = (payload, *, timeout = Seconds::of(30), idempotent = false))]
    fn call_async<'py>(
        &self,
        py: Python<'py>,
        payload: Payload,
        timeout: Seconds,
        idempotent: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.calling(payload, timeout, idempotent)?)
    }
}

/// A service that this node offers. Iterate over it for its requests, with `for` or `async for`.
#[pyclass(frozen, module = "oncewire")]
pub struct Service(Part<Offered>);

struct Offered {
    service: calls::Service,
    /// Behind each of these, one of the service's threads waits for the answer.
    requests: async_channel::Receiver<Request>,
}

impl Close for Offered {
    fn close(&self) {
        self.requests.close();
        while self.requests.try_recv().is_ok() {}
        // With requests still unanswered, it takes no more and stays open for those.
        let _ = self.service.drain(Duration::from_millis(20));
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.close();
    }
}

impl Service {
    pub fn start(running: &Arc<Running>, name: &str, concurrency: usize) -> PyResult<Self> {
        let (sender, requests) = async_channel::unbounded();
        let forward = move |request: &calls::Request| {
            let (answer, answered) = mpsc::channel();
            let answer = Local::new(Mutex::new(Some(answer)));
            drop(sender.try_send(Request { request: request.clone(), answer }));
            Ok(answered.recv().map_err(|_| "the request was dropped without a reply")??)
        };
        let builder = calls::Service::builder(name).threads(concurrency);
        let service = builder.run(&running.node()?, forward).or_raise()?;
        Ok(Self(running.adopt_closing(Offered { service, requests })))
    }

    fn taking(&self) -> PyResult<impl Wait<Request> + use<>> {
        let offered = self.0.get()?.clone();
        Ok(async move {
            loop {
                let next = offered.requests.recv().await.map_err(|_| closed("service"))?;
                if !next.request.is_cancelled() && next.request.deadline() > Instant::now() {
                    return Ok(next);
                }
            }
        })
    }
}

#[pymethods]
impl Service {
    /// Takes the next request whose caller still waits.
    #[pyo3(signature = (timeout = None))]
    fn next(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Request> {
        block(py, "a request", timeout, self.taking()?)
    }

    /// As `next`, for asyncio.
    fn next_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.taking()?)
    }

    /// Sends callers elsewhere. Requests that have been taken can still be answered, and the others fail.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let offered = self.0.get()?;
        py.detach(|| offered.close());
        Ok(())
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Request>> {
        until_closed(py, self.next(py, None))
    }

    fn __aiter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __anext__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        async_until_closed(self.next_async(py)?)
    }
}

type Answer = Result<Vec<u8>, String>;

/// One call, at its service. A `with` block fails it if that ends with no reply.
#[pyclass(frozen, module = "oncewire")]
pub struct Request {
    request: calls::Request,
    answer: Local<Mutex<Option<mpsc::Sender<Answer>>>>,
}

impl Request {
    fn answer(&self, answer: Answer) -> PyResult<()> {
        let sender = self.answer.get()?.lock().take();
        let answered = || raise::ClosedError::new_err("the request has been answered already");
        let _ = sender.ok_or_else(answered)?.send(answer);
        Ok(())
    }
}

#[pymethods]
impl Request {
    #[getter]
    fn payload(&self) -> &[u8] {
        self.request.payload()
    }

    /// Has the caller's call return this.
    fn reply(&self, payload: Payload) -> PyResult<()> {
        self.answer(Ok(payload.as_ref().into()))
    }

    /// Has the caller raise `CallError` with this reason.
    fn fail(&self, reason: String) -> PyResult<()> {
        self.answer(Err(reason))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_kind, error, /, *_details))]
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _details: &Bound<'_, PyTuple>,
    ) -> PyResult<()> {
        let sender = self.answer.get()?.lock().take();
        if let Some(sender) = sender.filter(|_| !error.is_none()) {
            let _ = sender.send(Err(error.repr()?.to_string()));
        }
        Ok(())
    }
}
