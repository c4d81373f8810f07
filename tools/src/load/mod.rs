//! `oncewire load` and `oncewire serve`: the two ends of a load test.
//!
//! The *near* end (`load`) runs the producers and the *far* end (`serve`) the consumers, each on a
//! node of its own. They meet at one address (`exchange`), first for the raw TCP control and then for
//! the links. The end of the load and the results travel as ops, so a test outlives a dropped link.
//!
//! With `--replicas` there are no such ends, but a process for each member of a `set`.

mod address;
mod bare_socket;
mod bare_tls;
mod control;
mod disk;
mod exchange;
mod far;
mod machine;
mod near;
mod pace;
mod page;
mod payload;
mod plan;
mod report;
mod search;
mod set;
mod station;
mod sweep;
mod tally;
mod verdict;
mod verify;

pub use far::serve;
pub use set::be_member;
pub use sweep::run;
