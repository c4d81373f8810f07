//! An arbiter for oncewire's replica sets, in etcd 3.4 or later. `docs/replicas.md` is the manual.
//!
//! ```no_run
//! use oncewire::{MIB, Node, Ring};
//! use oncewire_etcd::Etcd;
//!
//! let etcd = Etcd::new(["10.0.0.1:2379", "10.0.0.2:2379", "10.0.0.3:2379"]).connect()?;
//! let node = Node::builder("a").listen("127.0.0.1:7401").spawn()?;
//! let members = [("a", "127.0.0.1:7401"), ("b", "127.0.0.1:7402"), ("c", "127.0.0.1:7403")];
//! let ledger = node.replica("ledger", Ring::open("ledger", 256 * MIB)?).members(members).arbiter(etcd).join()?;
//! # Ok::<(), oncewire::Fault>(())
//! ```

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

mod arbiter;
mod gateway;
mod settings;

pub use arbiter::EtcdArbiter;
pub use settings::Etcd;
