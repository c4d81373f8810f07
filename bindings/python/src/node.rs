//! A node, from which all else is made.

use std::path::PathBuf;
use std::sync::Arc;

use futures_lite::StreamExt;
use oncewire::{MIB, NodeBuilder, Release, Start, Trust};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Payload, Seconds, Texts, choose};
use crate::calls::{Caller, Service};
use crate::consumer::Consumer;
use crate::errors::{OrRaise, closed, raise};
use crate::fork::{Activity, Local};
use crate::jobs::{Queue, Worker};
use crate::producer::Producer;
use crate::running::Running;
use crate::waiting::{Wait, block, coroutine};

/// A node's certificate and key, and the authorities and the certificates that it trusts, as PEM files.
#[pyclass(frozen, module = "oncewire")]
pub struct Tls(oncewire::Tls);

#[pymethods]
impl Tls {
    #[new]
    #[pyo3(signature = (certificate, key, *, authorities = Vec::new(), pinned = Vec::new()))]
    fn new(
        certificate: PathBuf,
        key: PathBuf,
        authorities: Vec<PathBuf>,
        pinned: Vec<PathBuf>,
    ) -> PyResult<Self> {
        let authorities = authorities.into_iter().map(Trust::Authority);
        let trusted = Vec::from_iter(authorities.chain(pinned.into_iter().map(Trust::Pinned)));
        oncewire::Tls::from_files(certificate, key, &trusted).map(Self).or_raise()
    }
}

/// Something that has happened at a node. `kind` is a word such as "LinkUp", "LinkFailed" or "Halted".
#[pyclass(frozen, get_all, module = "oncewire")]
pub struct Event {
    kind: String,
    text: String,
}

#[pymethods]
impl Event {
    fn __str__(&self) -> &str {
        &self.text
    }

    fn __repr__(&self) -> String {
        format!("<Event {}: {}>", self.kind, self.text)
    }
}

/// One event loop on a thread of its own, with its links, producers and consumers.
///
/// It runs until it is closed, or nothing refers to it or its parts.
///
/// - `listen`, `connect`: an address or several, each "HOST:PORT", "unix:PATH" or "shm:PATH".
/// - `cluster`: it links only with nodes that give the same.
/// - `timeout`: a link that is silent for so long is dropped. The default is 5 s.
/// - `tls`, `plaintext`: a link beyond this host needs one of them.
/// - `admin`: lets `oncewire status` find it. `metrics`, a "HOST:PORT" for Prometheus, does so too.
#[pyclass(frozen, module = "oncewire")]
pub struct Node {
    running: Local<Arc<Running>>,
    #[pyo3(get)]
    name: String,
    /// The TCP addresses on which it listens, with the real port where 0 was asked for.
    #[pyo3(get)]
    addresses: Vec<String>,
    /// Where it serves `/metrics` and `/healthz`.
    #[pyo3(get)]
    metrics_address: Option<String>,
}

#[pymethods]
impl Node {
    #[new]
    #[pyo3(signature = (
        name, *, listen = Texts::default(), connect = Texts::default(), cluster = "default",
        timeout = Seconds::of(5), tls = None, plaintext = false, admin = false, metrics = None,
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        name: String,
        listen: Texts,
        connect: Texts,
        cluster: &str,
        timeout: Seconds,
        tls: Option<&Tls>,
        plaintext: bool,
        admin: bool,
        metrics: Option<&str>,
    ) -> PyResult<Self> {
        let activity = Activity::of_node()?;
        let mut builder = oncewire::Node::builder(&name).cluster(cluster).timeout(timeout.0);
        builder = builder.on_thread_start(|_| Activity::count_this_thread());
        builder = listen.0.iter().fold(builder, NodeBuilder::listen);
        builder = connect.0.iter().fold(builder, NodeBuilder::connect);
        if let Some(tls) = tls {
            builder = builder.tls(tls.0.clone());
        }
        if plaintext {
            builder = builder.plaintext();
        }
        if admin || metrics.is_some() {
            builder = builder.admin(metrics);
        }
        let node = py.detach(|| builder.spawn()).or_raise()?;
        Ok(Self {
            name,
            addresses: node.local_addrs().iter().map(ToString::to_string).collect(),
            metrics_address: node.metrics_addr().map(|address| address.to_string()),
            running: Local::new(Running::new(node, activity)),
        })
    }

    /// Keeps a link to one more address, redialling whenever it is down.
    fn connect(&self, address: &str) -> PyResult<()> {
        self.running.get()?.node()?.connect(address).or_raise()
    }

    /// Opens a producer, in a ring of `size` bytes (by default 64 MiB) in the directory `ring`, or else in memory.
    ///
    /// It stays open and serves its ops until it or the node is closed, even if nothing refers to it.
    /// Ops are kept for the consumers in `expect` even before those first subscribe. With
    /// `release="eager"`, ops leave before they are synced.
    #[pyo3(signature = (name, ring = None, *, size = 64 * MIB, expect = Texts::default(), release = "synced"))]
    fn producer(
        &self,
        py: Python<'_>,
        name: &str,
        ring: Option<PathBuf>,
        size: u64,
        expect: Texts,
        release: &str,
    ) -> PyResult<Producer> {
        let modes = [("synced", Release::Synced), ("eager", Release::Eager)];
        let (release, running) = (choose("release", release, &modes)?, self.running.get()?);
        let open = || {
            let mut ring = match ring {
                Some(dir) => oncewire::Ring::open(dir, size)?,
                None => oncewire::Ring::memory(size)?,
            };
            ring.set_release(release)?;
            expect.0.iter().try_for_each(|consumer| ring.expect_consumer(consumer)).map(|()| ring)
        };
        Producer::open(py, running, name, py.detach(open).or_raise()?)
    }

    /// Starts a consumer of the producers that match a pattern, by default of all.
    ///
    /// `checkpoint` is the last that was stored from a delivery. `start` applies to producers that are not in it.
    #[pyo3(signature = (name, producers = Texts::default(), *, checkpoint = None, start = "first"))]
    fn consumer(
        &self,
        name: &str,
        producers: Texts,
        checkpoint: Option<Payload>,
        start: &str,
    ) -> PyResult<Consumer> {
        let starts =
            [("first", Start::First), ("earliest", Start::Earliest), ("latest", Start::Latest)];
        let running = self.running.get()?;
        let builder = running.node()?.consumer(name).start(choose("start", start, &starts)?);
        let builder = producers.0.iter().fold(builder, |builder, pattern| builder.from(pattern));
        Consumer::start(running, builder, checkpoint)
    }

    /// Runs a job queue in `directory`, of the ops of the producers that match a pattern.
    #[pyo3(signature = (name, directory, producers = Texts::default(), *, lease = None, attempts = None))]
    fn queue(
        &self,
        py: Python<'_>,
        name: &str,
        directory: PathBuf,
        producers: Texts,
        lease: Option<Seconds>,
        attempts: Option<u32>,
    ) -> PyResult<Queue> {
        let mut builder = oncewire::jobs::Queue::builder(name);
        builder = producers.0.iter().fold(builder, |builder, pattern| builder.from(pattern));
        if let Some(lease) = lease {
            builder = builder.lease(lease.0);
        }
        if let Some(attempts) = attempts {
            builder = builder.attempts(attempts);
        }
        let running = self.running.get()?;
        let node = running.node()?;
        Ok(Queue(running.adopt(py.detach(|| builder.run(&node, directory)).or_raise()?)))
    }

    /// Starts to take jobs from every queue of this name. Short jobs need a `prefetch` of hundreds.
    #[pyo3(signature = (queue, *, prefetch = 0))]
    fn worker(&self, queue: &str, prefetch: u32) -> PyResult<Worker> {
        let (running, builder) = (self.running.get()?, oncewire::jobs::Worker::builder(queue));
        Ok(Worker(running.adopt(builder.prefetch(prefetch).run(&running.node()?).or_raise()?)))
    }

    /// Makes a caller, which balances its calls over every node that offers the service.
    fn caller(&self, service: &str) -> PyResult<Caller> {
        let (running, builder) = (self.running.get()?, oncewire::calls::Caller::builder(service));
        Ok(Caller(running.adopt(builder.run(&running.node()?).or_raise()?)))
    }

    /// Offers a service, of whose requests up to `concurrency` can be unanswered at a time. Each takes a thread.
    #[pyo3(signature = (name, *, concurrency = 16))]
    fn service(&self, name: &str, concurrency: usize) -> PyResult<Service> {
        Service::start(self.running.get()?, name, concurrency)
    }

    /// Takes the oldest event. The latest 1,024 are kept.
    #[pyo3(signature = (timeout = None))]
    fn next_event(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Event> {
        block(py, "an event", timeout, self.event()?)
    }

    /// As `next_event`, for asyncio.
    fn next_event_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.event()?)
    }

    /// How far everything has got, and what holds it up, as `oncewire status --json` gives it.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = serde_json::to_string(&self.running.get()?.node()?.status());
        let json = json.map_err(|error| raise::Error::new_err(error.to_string()))?;
        py.import("json")?.call_method1("loads", (json,))
    }

    /// Shuts it down, and lets go of its files. It waits for no absent peer: what is undelivered stays in its ring.
    fn close(&self, py: Python<'_>) {
        // A child that leaves a `with` block must leave its parent's node alone.
        if let Ok(running) = self.running.get() {
            py.detach(|| running.close());
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyTuple>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("<Node {:?}>", self.name)
    }
}

impl Node {
    fn event(&self) -> PyResult<impl Wait<Event> + use<>> {
        let mut events = self.running.get()?.node()?.events();
        Ok(async move {
            let event = events.next().await.ok_or_else(|| closed("node"))?;
            let kind = format!("{event:?}").chars().take_while(char::is_ascii_alphabetic).collect();
            Ok(Event { kind, text: event.to_string() })
        })
    }
}
