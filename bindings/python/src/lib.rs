//! The native part of the Python package. `package/oncewire/_native.pyi` has its types.
//!
//! No thread of a node ever runs Python or takes the GIL. Python pulls deliveries, jobs and requests instead,
//! and each of its waits is one Rust future, which [`waiting`] either blocks on or hands to asyncio.

mod arguments;
mod calls;
mod consumer;
mod errors;
mod fork;
mod jobs;
mod node;
mod producer;
mod running;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::calls::{Caller, Request, Service};
    #[pymodule_export]
    use crate::consumer::{Consumer, Delivery, Op};
    #[pymodule_export]
    use crate::fork::{note_fork, prepare_fork};
    #[pymodule_export]
    use crate::jobs::{Job, Queue, Receipt, Worker};
    #[pymodule_export]
    use crate::node::{Event, Node, Tls};
    #[pymodule_export]
    use crate::producer::Producer;
    #[pymodule_export]
    use crate::waiting::{Operation, Wakeups};

    /// Runs the `oncewire` command, and returns its exit status. `launcher` starts another such process.
    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
        py.detach(|| oncewire_tools::run(arguments, Some(launcher)))
    }
}
