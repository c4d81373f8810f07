//! Job queues: each op of some producers is leased to one of many competing workers.
//!
//! A [`Queue`] is a consumer that runs on a node that holds the ops. It copies them to its own store,
//! and keeps each there until a [`Worker`] completes it or it becomes a dead letter. A job is *run* at
//! least once, and *ends* exactly once.
//!
//! ```
//! use std::time::Duration;
//! use oncewire::jobs::{NewJob, Queue, Worker};
//! use oncewire::{MIB, Node, Ring};
//! # let dir = tempfile::tempdir()?;
//! # let (ring_dir, queue_dir) = (dir.path().join("ring"), dir.path().join("queue"));
//! # let timeout = Duration::from_secs(60);
//!
//! let shop = Node::builder("shop").listen("127.0.0.1:0").spawn()?;
//! let mut mail = shop.producer("mail", Ring::open(ring_dir, MIB)?)?;
//! let queue = Queue::builder("senders").from("mail").run(&shop, queue_dir)?;
//! let id = NewJob::new("your tea is ready").priority(5).append_to(&mut mail)?;
//!
//! let node = Node::builder("worker").connect(shop.local_addrs()[0]).spawn()?;
//! let worker = Worker::builder("senders").run(&node)?;
//! let job = worker.next(timeout)?;
//! assert_eq!(job.payload(), b"your tea is ready");
//! job.complete_with("sent");
//!
//! assert_eq!(queue.result(&id, timeout)?, b"sent");
//! # Ok::<(), oncewire::Fault>(())
//! ```

// Used by producers, queues and workers alike.
mod entry;
mod error;
mod id;
mod message;
mod new_job;

// The queue.
mod dead_letters;
mod dispatcher;
mod probe;
mod queue;
mod queue_shared;
mod settings;
mod sink;

// The queue's store.
mod copy_on_write;
mod file;
mod leases;
mod open_store;
mod storage;
mod store;
mod store_state;
mod tables;
mod transaction;

// The worker.
mod job;
mod outcomes;
mod prefetch;
mod queue_session;
mod worker;
mod worker_shared;
mod worker_state;

pub use dead_letters::{DeadLetter, DeadLetters};
pub use entry::MAX_PAYLOAD;
pub use error::JobError;
pub use id::{InvalidJobId, JobId};
pub use job::{Job, Receipt};
pub use new_job::NewJob;
pub use queue::{Queue, QueueBuilder};
pub use store_state::Tally;
pub use worker::{Worker, WorkerBuilder};
