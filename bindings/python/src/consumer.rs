//! Pulling deliveries, each of which Python stores with its checkpoint and then commits.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use oncewire::{Checkpoint, ConsumerBuilder, Deliveries, Headers, Seq};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyIterator, PyList, PyString, PyTuple};

use crate::arguments::{Payload, Seconds};
use crate::errors::{OrRaise, closed, raise};
use crate::fork::Local;
use crate::running::{Close, Part, Running};
use crate::waiting::{Wait, async_until_closed, block, coroutine, until_closed};

/// A delivery, until it is committed or abandoned.
type Unsettled = Mutex<Option<oncewire::Delivery>>;

/// A named reader of producers. Iterate over it for its deliveries, with `for` or `async for`, in one thread or task at a time.
#[pyclass(frozen, module = "oncewire")]
pub struct Consumer(Part<Shared>);

struct Shared {
    deliveries: Deliveries,
    last: Mutex<Weak<Unsettled>>,
    is_closed: AtomicBool,
    halts: Mutex<RaisedHalts>,
}

/// Python has no other sign of a halt than a wait that never ends, so each is raised once.
struct RaisedHalts {
    texts: BTreeSet<String>,
    checked_at: Instant,
}

impl Shared {
    async fn next(&self) -> PyResult<Arc<Unsettled>> {
        if self.last.lock().upgrade().is_some_and(|last| last.lock().is_some()) {
            let reason = "no delivery comes while the last is unsettled: commit or abandon that";
            return Err(raise::UsageError::new_err(reason));
        }
        // A halt wakes nobody, but every wait is polled several times a second.
        let halted = poll_fn(|_| self.new_halt().map_or(Poll::Pending, |it| Poll::Ready(Err(it))));
        let delivery = halted.or(async { Ok(self.deliveries.next().await) }).await?;
        let mut last = self.last.lock();
        let delivery = delivery.filter(|_| !self.is_closed.load(Ordering::Relaxed));
        let unsettled = Arc::new(Mutex::new(Some(delivery.ok_or_else(|| closed("consumer"))?)));
        *last = Arc::downgrade(&unsettled);
        Ok(unsettled)
    }

    fn new_halt(&self) -> Option<PyErr> {
        let mut raised = self.halts.lock();
        if raised.checked_at.elapsed() < Duration::from_millis(40) {
            return None;
        }
        raised.checked_at = Instant::now();
        let halts = self.deliveries.consumer().producers().into_iter().filter_map(|it| it.halt);
        let texts = BTreeSet::from_iter(halts.map(|halt| halt.to_string()));
        raised.texts.retain(|text| texts.contains(text));
        texts
            .into_iter()
            .find(|text| raised.texts.insert(text.clone()))
            .map(raise::HaltedError::new_err)
    }
}

impl Close for Shared {
    fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.deliveries.consumer().ask_to_close();
        let last = self.last.lock().upgrade();
        drop(last.and_then(|last| last.lock().take()));
        while self.deliveries.next_blocking().is_some() {}
        // No such op comes, so this ends when the consumer has, and its name is free.
        let _ = self.deliveries.consumer().wait("", Seq(1), Duration::MAX);
    }
}

fn decode(checkpoint: Option<Payload>) -> PyResult<Checkpoint> {
    let decoded = checkpoint.map(|bytes| Checkpoint::from_bytes(bytes.as_ref())).transpose();
    let unreadable =
        |error| format!("this is not a delivery's checkpoint, as it was given: {error}");
    Ok(decoded.map_err(unreadable).map_err(raise::UsageError::new_err)?.unwrap_or_default())
}

impl Consumer {
    pub fn start(
        running: &Arc<Running>,
        builder: ConsumerBuilder,
        checkpoint: Option<Payload>,
    ) -> PyResult<Self> {
        Ok(Self(running.adopt_closing(Shared {
            deliveries: builder.pull(decode(checkpoint)?).or_raise()?,
            last: Mutex::default(),
            is_closed: AtomicBool::new(false),
            halts: Mutex::new(RaisedHalts { texts: BTreeSet::new(), checked_at: Instant::now() }),
        })))
    }

    fn taking(&self) -> PyResult<impl Wait<Taken> + use<>> {
        let consumer = self.0.try_clone()?;
        Ok(async move { Ok(Taken { unsettled: consumer.get()?.next().await?, consumer }) })
    }
}

#[pymethods]
impl Consumer {
    /// Takes the next delivery. A producer's halt is raised once, and the other producers go on.
    #[pyo3(signature = (timeout = None))]
    fn next(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Taken> {
        block(py, "a delivery", timeout, self.taking()?)
    }

    /// As `next`, for asyncio.
    fn next_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.taking()?)
    }

    /// Stops it, and abandons any unsettled delivery. Its producers keep ops for it until it runs again.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let shared = self.0.get()?;
        py.detach(|| shared.close());
        Ok(())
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

/// It becomes a [`Delivery`] once the GIL is held, when its ops are copied.
struct Taken {
    unsettled: Arc<Unsettled>,
    consumer: Part<Shared>,
}

impl<'py> IntoPyObject<'py> for Taken {
    type Target = Delivery;
    type Output = Bound<'py, Delivery>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        // Making objects can run any finaliser, so the lock is not held meanwhile.
        let Self { unsettled, consumer } = self;
        let delivery = unsettled.lock().take().ok_or_else(|| closed("consumer"))?;
        let (ops, mut producer) = (PyList::empty(py), PyString::new(py, ""));
        let mut producer_name = "";
        for op in delivery.ops() {
            if op.producer() != producer_name {
                (producer, producer_name) = (PyString::new(py, op.producer()), op.producer());
            }
            ops.append(Op::new(producer.clone(), &op))?;
        }
        let checkpoint = PyBytes::new(py, &delivery.checkpoint().to_bytes()).unbind();
        *unsettled.lock() = Some(delivery);
        let (unsettled, ops) = (Local::new(unsettled), ops.unbind());
        Bound::new(py, Delivery { unsettled, _consumer: consumer, ops, checkpoint })
    }
}

/// Ops in causal order, with the checkpoint that they lead to. There may be no op, if only a position moves.
///
/// Store their effects and the checkpoint in one transaction, and then commit the delivery. A `with`
/// block commits it at its end, or abandons it at an exception.
#[pyclass(frozen, module = "oncewire")]
pub struct Delivery {
    unsettled: Local<Arc<Unsettled>>,
    /// Keeps the node running, whose shutdown would otherwise wait for this delivery.
    _consumer: Part<Shared>,
    #[pyo3(get)]
    ops: Py<PyList>,
    #[pyo3(get)]
    checkpoint: Py<PyBytes>,
}

impl Delivery {
    fn take(&self) -> PyResult<Option<oncewire::Delivery>> {
        Ok(self.unsettled.get()?.lock().take())
    }

    fn settle(&self) -> PyResult<oncewire::Delivery> {
        let reason = "the delivery has been settled already, or its consumer has been closed";
        self.take()?.ok_or_else(|| raise::ClosedError::new_err(reason))
    }
}

#[pymethods]
impl Delivery {
    /// Says that the effects and the checkpoint are stored durably, so that producers may reuse the ops' space.
    fn commit(&self) -> PyResult<()> {
        self.settle().map(oncewire::Delivery::commit)
    }

    /// Says that nothing was stored. The ops come again, perhaps in smaller deliveries and after a pause.
    fn abandon(&self) -> PyResult<()> {
        self.settle().map(drop)
    }

    /// Goes on from the checkpoint that the store turns out to hold, after a transaction whose outcome was in doubt.
    fn resume_from(&self, checkpoint: Option<Payload>) -> PyResult<()> {
        let stored = decode(checkpoint)?;
        self.settle().map(|delivery| delivery.resume_from(stored))
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.ops.bind(py).try_iter()
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, /, *_details))]
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _details: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.take()?.filter(|_| kind.is_none()).into_iter().for_each(oncewire::Delivery::commit);
        Ok(())
    }
}

/// An op's headers, copied. They become a dict only when they are asked for.
pub struct CopiedHeaders(Vec<(String, Vec<u8>)>);

impl CopiedHeaders {
    pub fn new(headers: Headers<'_>) -> Self {
        Self(headers.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Of several with one name, the first counts.
    pub fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dict = PyDict::new(py);
        for (name, value) in &self.0 {
            if !dict.contains(name)? {
                dict.set_item(name, value)?;
            }
        }
        Ok(dict)
    }
}

/// One op. It owns its bytes, so it can be kept for any time.
#[pyclass(frozen, module = "oncewire")]
pub struct Op {
    #[pyo3(get)]
    producer: Py<PyString>,
    #[pyo3(get)]
    seq: u64,
    #[pyo3(get)]
    payload: Py<PyBytes>,
    #[pyo3(get)]
    key: Option<Py<PyBytes>>,
    headers: CopiedHeaders,
}

impl Op {
    fn new(producer: Bound<'_, PyString>, op: &oncewire::Op<'_>) -> Self {
        let copy = |bytes| PyBytes::new(producer.py(), bytes).unbind();
        Self {
            seq: op.seq().0,
            payload: copy(op.payload()),
            key: op.key().map(copy),
            headers: CopiedHeaders::new(op.headers()),
            producer: producer.unbind(),
        }
    }
}

#[pymethods]
impl Op {
    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.headers.to_dict(py)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("<Op {} of {}>", self.seq, self.producer.bind(py).repr()?))
    }
}
