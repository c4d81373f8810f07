//! `oncewire load` and `oncewire serve`: the two ends of a load test.
//!
//! The *near* end (`load`) runs the producers and the *far* end (`serve`) the consumers, each on a
//! node of its own. They meet over one port (`exchange`), first for the raw TCP control and then for
//! the links. The end of the load and the results travel as ops, so a test outlives a dropped link.

mod bare_tls;
mod control;
mod disk;
mod exchange;
mod far;
mod near;
mod pace;
mod page;
mod payload;
mod plan;
mod report;
mod search;
mod station;
mod sweep;
mod tally;
mod verdict;
mod verify;

pub use far::serve;
pub use sweep::run;
