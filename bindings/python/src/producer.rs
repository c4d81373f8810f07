//! Appending ops, and waiting for them to arrive.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use oncewire::jobs::NewJob;
use oncewire::{AppendError, Draft, Ring, Seq, SharedProducer, Until};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::arguments::{NewOp, Payload, Seconds, Texts, choose};
use crate::errors::{OrRaise, closed, raise};
use crate::running::{Close, CloseList, Part, Running};
use crate::waiting::{Nothing, Wait, block, coroutine};

const ROOM: &str =
    "room in the ring, so nothing was appended: run its consumers, or use a larger ring";

/// A named sequence of ops, numbered from 1. Any thread or task may use it.
#[pyclass(frozen, module = "oncewire")]
pub struct Producer {
    slot: Part<Slot>,
    #[pyo3(get)]
    name: String,
}

/// It is emptied at the close, so that the ring can be opened again while Python still has the object.
struct Slot {
    producer: Mutex<Option<SharedProducer>>,
    /// Each has a clone of the producer.
    waits: CloseList,
}

impl Slot {
    fn take(&self) -> Option<SharedProducer> {
        let producer = self.producer.lock().take();
        self.waits.close_all();
        producer
    }
}

impl Close for Slot {
    fn close(&self) {
        drop(self.take());
    }
}

/// A wait that can be dropped from outside, while its coroutine is suspended.
struct Abortable<T>(Mutex<Option<Pin<Box<dyn Wait<T>>>>>);

impl<T> Close for Abortable<T> {
    fn close(&self) {
        drop(self.0.lock().take());
    }
}

impl Producer {
    pub fn open(py: Python<'_>, running: &Arc<Running>, name: &str, ring: Ring) -> PyResult<Self> {
        let recovery = running.node()?.recover(name, ring).or_raise()?;
        let handed_back = async { recovery.wait_async().await.or_raise() };
        match block(py, "consumers", Some(Seconds::of(30)), handed_back) {
            // Whoever is still silent is named by `finish`.
            Err(error) if error.is_instance_of::<raise::TimeoutError>(py) => {}
            outcome => outcome?,
        }
        let producer = py.detach(|| recovery.finish()).or_raise()?.into_shared();
        let slot = Slot { producer: Mutex::new(Some(producer)), waits: CloseList::default() };
        Ok(Self { slot: running.adopt_closing(slot), name: name.into() })
    }

    fn with<T>(&self, use_it: impl FnOnce(&SharedProducer) -> T) -> PyResult<T> {
        self.slot.get()?.producer.lock().as_ref().map(use_it).ok_or_else(|| closed("producer"))
    }

    /// Has `wait` end, and let go of the ring, when the producer is closed.
    fn abort_on_close<T: 'static, W: Wait<T> + 'static>(
        &self,
        wait: W,
    ) -> PyResult<impl Wait<T> + use<T, W>> {
        let wait = self.slot.get()?.waits.add(Abortable(Mutex::new(Some(Box::pin(wait)))));
        Ok(poll_fn(move |context| match &mut *wait.0.lock() {
            Some(wait) => wait.as_mut().poll(context),
            None => Poll::Ready(Err(closed("producer"))),
        }))
    }

    fn appending(&self, op: NewOp) -> PyResult<impl Wait<u64> + use<>> {
        let producer = self.with(Clone::clone)?;
        self.abort_on_close(async move {
            Ok(producer.append(op.draft(&op.headers())).await.or_raise()?.0)
        })
    }

    fn appending_group(&self, payloads: Vec<Payload>) -> PyResult<impl Wait<u64> + use<>> {
        let producer = self.with(Clone::clone)?;
        self.abort_on_close(async move {
            let ops = Vec::from_iter(payloads.iter().map(Draft::new));
            Ok(producer.append_group(&ops).await.or_raise()?.0)
        })
    }

    fn appending_job(
        &self,
        op: NewOp,
        priority: i64,
        delay: Seconds,
    ) -> PyResult<impl Wait<String> + use<>> {
        let priority = i8::try_from(priority).map_err(|_| {
            let text = format!("priority cannot be {priority}: choose from -128 to 127");
            raise::UsageError::new_err(text)
        })?;
        let producer = self.with(Clone::clone)?;
        self.abort_on_close(async move {
            let headers = op.headers();
            let job = NewJob::new(&op.payload).headers(&headers).priority(priority).delay(delay.0);
            let job = op.key.as_ref().map_or(job, |key| job.key(key));
            Ok(job.append_to_shared(&producer).await.or_raise()?.to_string())
        })
    }

    fn waiting(
        &self,
        seq: u64,
        until: &str,
        consumers: Option<Texts>,
    ) -> PyResult<impl Wait<Nothing> + use<>> {
        let stages = [
            ("synced", Until::Synced),
            ("received", Until::Received),
            ("committed", Until::Committed),
            ("durable", Until::Durable),
        ];
        if consumers.as_ref().is_some_and(|names| names.0.is_empty()) {
            let reason = "`consumers` is empty: name one, or give None to wait for all";
            return Err(raise::UsageError::new_err(reason));
        }
        let (producer, until) = (self.with(Clone::clone)?, choose("until", until, &stages)?);
        self.abort_on_close(async move {
            let outcome = match &consumers {
                Some(Texts(names)) => {
                    let names = Vec::from_iter(names.iter().map(String::as_str));
                    producer.wait_for(&names, Seq(seq), until).await
                }
                None => producer.wait(Seq(seq), until).await,
            };
            outcome.map(Nothing).or_raise()
        })
    }
}

#[pymethods]
impl Producer {
    /// The seq of the last op ever appended, in this opening or an earlier one.
    #[getter]
    fn appended(&self) -> PyResult<u64> {
        self.with(|shared| shared.with(|producer| producer.appended().0))
    }

    /// Appends one op, and returns its seq. It waits for no sync and no peer, only for room in the ring.
    #[pyo3(signature = (payload, *, key = None, headers = None, timeout = None))]
    fn append(
        &self,
        py: Python<'_>,
        payload: Payload,
        key: Option<Payload>,
        headers: Option<&Bound<'_, PyMapping>>,
        timeout: Option<Seconds>,
    ) -> PyResult<u64> {
        let op = NewOp::new(payload, key, headers)?;
        // With room, an append takes less time than letting go of the GIL would.
        match self.with(|shared| shared.with(|it| it.try_append(op.draft(&op.headers()))))? {
            Err(AppendError::Full) => block(py, ROOM, timeout, self.appending(op)?),
            outcome => Ok(outcome.or_raise()?.0),
        }
    }

    /// As `append`, for asyncio.
    #[pyo3(signature = (payload, *, key = None, headers = None))]
    fn append_async<'py>(
        &self,
        py: Python<'py>,
        payload: Payload,
        key: Option<Payload>,
        headers: Option<&Bound<'_, PyMapping>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.appending(NewOp::new(payload, key, headers)?)?)
    }

    /// Appends ops that survive a crash, and are committed, all together or not at all. Returns the last seq.
    #[pyo3(signature = (payloads, *, timeout = None))]
    fn append_group(
        &self,
        py: Python<'_>,
        payloads: Vec<Payload>,
        timeout: Option<Seconds>,
    ) -> PyResult<u64> {
        block(py, ROOM, timeout, self.appending_group(payloads)?)
    }

    /// As `append_group`, for asyncio.
    fn append_group_async<'py>(
        &self,
        py: Python<'py>,
        payloads: Vec<Payload>,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.appending_group(payloads)?)
    }

    /// Appends an op as a job with a priority, from -128 to 127, or a delay in seconds, and returns the job's id.
    #[pyo3(signature = (payload, *, key = None, headers = None, priority = 0, delay = Seconds::of(0), timeout = None))]
    #[allow(clippy::too_many_arguments)]
    fn append_job(
        &self,
        py: Python<'_>,
        payload: Payload,
        key: Option<Payload>,
        headers: Option<&Bound<'_, PyMapping>>,
        priority: i64,
        delay: Seconds,
        timeout: Option<Seconds>,
    ) -> PyResult<String> {
        let op = NewOp::new(payload, key, headers)?;
        block(py, ROOM, timeout, self.appending_job(op, priority, delay)?)
    }

    /// As `append_job`, for asyncio.
    #[pyo3(signature = (payload, *, key = None, headers = None, priority = 0, delay = Seconds::of(0)))]
    fn append_job_async<'py>(
        &self,
        py: Python<'py>,
        payload: Payload,
        key: Option<Payload>,
        headers: Option<&Bound<'_, PyMapping>>,
        priority: i64,
        delay: Seconds,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.appending_job(NewOp::new(payload, key, headers)?, priority, delay)?)
    }

    /// Waits until op `seq` has got so far: at these consumers, or else at all for which ops are kept.
    ///
    /// With no such consumer, it waits for the first. `until` is "synced", "received", "committed" or "durable".
    #[pyo3(signature = (seq, until = "committed", *, consumers = None, timeout = None))]
    fn wait(
        &self,
        py: Python<'_>,
        seq: u64,
        until: &str,
        consumers: Option<Texts>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        let goal = format!(
            "op {seq} to be {until}: the op is kept, and `node.status()` says what holds it up"
        );
        block(py, &goal, timeout, self.waiting(seq, until, consumers)?).map(drop)
    }

    /// As `wait`, for asyncio.
    #[pyo3(signature = (seq, until = "committed", *, consumers = None))]
    fn wait_async<'py>(
        &self,
        py: Python<'py>,
        seq: u64,
        until: &str,
        consumers: Option<Texts>,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.waiting(seq, until, consumers)?)
    }

    /// Stops keeping ops for a consumer, and returns whether it was registered.
    fn forget(&self, consumer: &str) -> PyResult<bool> {
        self.with(|shared| shared.with(|producer| producer.forget(consumer)))
    }

    /// Syncs the ring, takes the producer off its node, and lets go of the ring's directory.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let slot = self.slot.get()?;
        py.detach(|| slot.take().map_or(Ok(()), SharedProducer::close)).or_raise()
    }

    fn __repr__(&self) -> String {
        format!("<Producer {:?}>", self.name)
    }
}
