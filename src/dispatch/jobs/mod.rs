//! Job queues: each op of some producers is leased to one of many competing workers.
//!
//! A [`Queue`] is a consumer that runs where the ops are held, and keeps them in a store of its own
//! until each has been completed or is dead. A job is *run* at least once, and *ends* exactly once.
//!
//! ```
//! use std::time::Duration;
//! use oncewire::jobs::{NewJob, Queue, Worker};
//! use oncewire::{MIB, Node, Ring};
//! # let dir = tempfile::tempdir()?;
//! # let (ring_dir, queue_dir) = (dir.path().join("ring"), dir.path().join("queue"));
//! # let patience = Duration::from_secs(60);
//!
//! let shop = Node::builder("shop").listen("127.0.0.1:0").spawn()?;
//! let mut mail = shop.producer("mail", Ring::open(ring_dir, MIB)?)?;
//! let queue = Queue::builder("senders").from("mail").run(&shop, queue_dir)?;
//! let id = NewJob::new("your tea is ready").priority(5).append_to(&mut mail)?;
//!
//! let node = Node::builder("worker").connect(shop.local_addrs()[0]).spawn()?;
//! let worker = Worker::builder("senders").run(&node)?;
//! let job = worker.next(patience)?;
//! assert_eq!(job.payload(), b"your tea is ready");
//! job.complete_with("sent");
//!
//! assert_eq!(queue.result(&id, patience)?, b"sent");
//! # Ok::<(), oncewire::Fault>(())
//! ```

mod bench;
mod books;
mod copy_on_write;
mod dead;
mod dispatcher;
mod entry;
mod error;
mod file;
mod id;
mod job;
mod leases;
mod message;
mod order;
mod queue;
mod sink;
mod store;
mod worker;

pub use dead::{DeadLetter, DeadLetters};
pub use error::JobError;
pub use id::{InvalidJobId, JobId};
pub use job::{Job, Receipt};
pub use order::NewJob;
pub use queue::{Queue, QueueBuilder};
pub use store::Tally;
pub use worker::{Worker, WorkerBuilder};

/// The most bytes in a job's payload, and in its result. A larger op becomes a dead letter.
pub const MAX_PAYLOAD: usize = 950 << 10;
