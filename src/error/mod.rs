//! The errors of setting up, of waiting, of links and of replica sets. Those of rings are in `log`.

mod link;
mod set_problem;
mod setup;

pub use link::LinkError;
pub use set_problem::{Remedy, SetProblem};
pub use setup::{Error, WaitError};
pub(crate) use setup::{check_vacancy, in_range};
