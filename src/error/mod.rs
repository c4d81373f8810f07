//! The errors of setting up, of waiting, and of links. Those of rings are in `log`.

mod link;
mod setup;

pub use link::LinkError;
pub use setup::{Error, WaitError};
pub(crate) use setup::{check_vacancy, in_range};
