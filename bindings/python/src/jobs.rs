//! Job queues, and the workers that take their jobs.

use oncewire::jobs;
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};

use crate::arguments::{Payload, Seconds};
use crate::consumer::CopiedHeaders;
use crate::errors::{OrRaise, raise};
use crate::fork::Local;
use crate::running::Part;
use crate::waiting::{Nothing, Wait, async_until_closed, block, coroutine, until_closed};

/// A job queue that runs on this node.
#[pyclass(frozen, module = "oncewire")]
pub struct Queue(pub Part<jobs::Queue>);

impl Queue {
    fn awaiting(&self, job_id: &str) -> PyResult<impl Wait<Vec<u8>> + use<>> {
        let queue = self.0.get()?.clone();
        let id = job_id.parse::<jobs::JobId>();
        let id = id.map_err(|error| raise::UsageError::new_err(error.to_string()))?;
        Ok(async move { queue.result_async(&id).await.or_raise() })
    }
}

#[pymethods]
impl Queue {
    /// Waits for a job to be completed with a result, and returns that.
    #[pyo3(signature = (job_id, timeout = None))]
    fn result(&self, py: Python<'_>, job_id: &str, timeout: Option<Seconds>) -> PyResult<Vec<u8>> {
        block(py, "the job's result", timeout, self.awaiting(job_id)?)
    }

    /// As `result`, for asyncio.
    fn result_async<'py>(&self, py: Python<'py>, job_id: &str) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.awaiting(job_id)?)
    }
}

/// Takes jobs. Iterate over it with `for` or `async for`, in any number of threads or tasks.
#[pyclass(frozen, module = "oncewire")]
pub struct Worker(pub Part<jobs::Worker>);

impl Worker {
    fn taking(&self) -> PyResult<impl Wait<Taken> + use<>> {
        let worker = self.0.get()?.clone();
        Ok(async move { worker.next_async().await.map(Taken).or_raise() })
    }

    fn draining(&self) -> PyResult<impl Wait<Nothing> + use<>> {
        let worker = self.0.get()?.clone();
        Ok(async move { worker.drain_async().await.map(Nothing).or_raise() })
    }
}

#[pymethods]
impl Worker {
    /// Takes the next job.
    #[pyo3(signature = (timeout = None))]
    fn next(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Taken> {
        block(py, "a job", timeout, self.taking()?)
    }

    /// As `next`, for asyncio.
    fn next_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.taking()?)
    }

    /// Takes no more jobs, and waits until those that are running are settled and their queues know that.
    #[pyo3(signature = (timeout = None))]
    fn drain(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Nothing> {
        block(py, "the worker's jobs to be settled", timeout, self.draining()?)
    }

    /// As `drain`, for asyncio.
    fn drain_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.draining()?)
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Taken>> {
        until_closed(py, self.next(py, None))
    }

    fn __aiter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __anext__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        async_until_closed(self.next_async(py)?)
    }
}

/// It becomes a [`Job`] once the GIL is held, when its bytes are copied.
struct Taken(jobs::Job);

impl<'py> IntoPyObject<'py> for Taken {
    type Target = Job;
    type Output = Bound<'py, Job>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let (job, copy) = (self.0, |bytes: &[u8]| PyBytes::new(py, bytes).unbind());
        let job = Job {
            id: job.id().to_string(),
            payload: copy(job.payload()),
            key: job.key().map(copy),
            attempt: job.attempt(),
            headers: CopiedHeaders::new(job.headers()),
            unsettled: Local::new(Mutex::new(Some(job))),
        };
        Bound::new(py, job)
    }
}

/// One attempt at a job. A `with` block completes it at its end, or abandons it at an `Exception`.
///
/// A cancellation, Ctrl-C or `SystemExit` releases it instead, as that is not the job's fault.
#[pyclass(frozen, module = "oncewire")]
pub struct Job {
    unsettled: Local<Mutex<Option<jobs::Job>>>,
    /// It is the same at every attempt. Store it with the job's effects, to make those exactly once.
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    payload: Py<PyBytes>,
    #[pyo3(get)]
    key: Option<Py<PyBytes>>,
    /// Which attempt this is, counting from 1.
    #[pyo3(get)]
    attempt: u32,
    headers: CopiedHeaders,
}

fn already_settled() -> PyErr {
    raise::ClosedError::new_err("the job has been settled already")
}

impl Job {
    fn settle(&self, outcome: impl FnOnce(jobs::Job) -> jobs::Receipt) -> PyResult<Receipt> {
        let job = self.unsettled.get()?.lock().take().ok_or_else(already_settled)?;
        Ok(Receipt(Local::new(outcome(job))))
    }
}

#[pymethods]
impl Job {
    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.headers.to_dict(py)
    }

    /// Acknowledges the job as done, with a result for its queue to keep if one is given.
    #[pyo3(signature = (result = None))]
    fn complete(&self, result: Option<Payload>) -> PyResult<Receipt> {
        self.settle(|job| match result {
            Some(result) => job.complete_with(result),
            None => job.complete(),
        })
    }

    /// Fails this attempt. The job is tried again after a pause, or is a dead letter if this was its last.
    fn abandon(&self, reason: &str) -> PyResult<Receipt> {
        self.settle(|job| job.abandon(reason))
    }

    /// Makes the job a dead letter at once.
    fn reject(&self, reason: &str) -> PyResult<Receipt> {
        self.settle(|job| job.reject(reason))
    }

    /// Gives the job back, without counting an attempt.
    fn release(&self) -> PyResult<Receipt> {
        self.settle(jobs::Job::release)
    }

    /// Restarts the job's lease, at whose end it would be given to another worker.
    fn renew(&self) -> PyResult<Receipt> {
        let renewal = self.unsettled.get()?.lock().as_mut().map(jobs::Job::renew);
        Ok(Receipt(Local::new(renewal.ok_or_else(already_settled)?)))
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
        let Some(job) = self.unsettled.get()?.lock().take() else { return Ok(()) };
        drop(match error {
            error if error.is_none() => job.complete(),
            error if error.is_instance_of::<PyException>() => job.abandon(error.repr()?),
            _ => job.release(),
        });
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("<Job {:?}, attempt {}>", self.id, self.attempt)
    }
}

/// Tells when a queue has a job's outcome on its disk. The outcome is sent whether or not that is waited for.
#[pyclass(frozen, module = "oncewire")]
pub struct Receipt(Local<jobs::Receipt>);

impl Receipt {
    fn waiting(&self) -> PyResult<impl Wait<Nothing> + use<>> {
        let receipt = self.0.get()?.clone();
        Ok(async move { receipt.wait_async().await.map(Nothing).or_raise() })
    }
}

#[pymethods]
impl Receipt {
    /// Waits for the queue to accept the outcome. It raises `JobError` if the lease had run out.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Nothing> {
        block(py, "the queue's answer", timeout, self.waiting()?)
    }

    /// As `wait`, for asyncio.
    fn wait_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.waiting()?)
    }
}
