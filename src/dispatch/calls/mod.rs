//! Request-reply calls, load-balanced by the caller over the nodes that offer a service (its
//! *workers*).
//!
//! Nothing is stored. A call runs at most once, unless it is hedged or marked as idempotent.
//!
//! ```
//! use oncewire::Node;
//! use oncewire::calls::{Call, Caller, Service};
//!
//! let worker = Node::builder("worker").listen("127.0.0.1:0").spawn()?;
//! Service::builder("shout").run(&worker, |request| Ok(request.payload().to_ascii_uppercase()))?;
//!
//! let shop = Node::builder("shop").connect(worker.local_addrs()[0]).spawn()?;
//! let shout = Caller::builder("shout").run(&shop)?;
//! assert_eq!(shout.call(Call::new("tea").priority(3))?, b"TEA");
//! # Ok::<(), oncewire::Fault>(())
//! ```

mod balancer;
mod call;
mod caller;
mod error;
mod message;
mod reply_slot;
mod request;
mod request_queue;
mod service;

pub use call::Call;
pub use caller::{Caller, CallerBuilder, Pending};
pub use error::CallError;
pub use message::MAX_PAYLOAD;
pub use request::Request;
pub use service::{Service, ServiceBuilder};
