//! Which exception each of the library's errors becomes.

use std::fmt::Display;

use oncewire::calls::CallError;
use oncewire::jobs::JobError;
use oncewire::{AppendError, Error, RingError, Stopped, WaitError};
use pyo3::{PyErr, PyResult};

/// They are written in Python, as some have two bases.
pub mod raise {
    use pyo3::import_exception;

    import_exception!(oncewire._errors, CallError);
    import_exception!(oncewire._errors, ClosedError);
    import_exception!(oncewire._errors, Error);
    import_exception!(oncewire._errors, ForkError);
    import_exception!(oncewire._errors, HaltedError);
    import_exception!(oncewire._errors, JobError);
    import_exception!(oncewire._errors, NotRunError);
    import_exception!(oncewire._errors, RingError);
    import_exception!(oncewire._errors, TimeoutError);
    import_exception!(oncewire._errors, TooLargeError);
    import_exception!(oncewire._errors, UsageError);
}

/// Makes an exception of a message.
type Exception = fn(String) -> PyErr;

pub trait Classify: Display {
    fn exception(&self) -> Exception;
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Classify> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| error.exception()(error.to_string()))
    }
}

pub fn closed(what: &str) -> PyErr {
    raise::ClosedError::new_err(format!("the {what} has been closed"))
}

impl Classify for Error {
    fn exception(&self) -> Exception {
        match self {
            Self::Name(_)
            | Self::Address(_)
            | Self::Plaintext(_)
            | Self::Tls(_)
            | Self::Taken { .. }
            | Self::Setting(_)
            | Self::FilterChanged => raise::UsageError::new_err,
            Self::Ring(error) => error.exception(),
            Self::Stopped(reason) => reason.exception(),
            Self::Closed => raise::ClosedError::new_err,
            _ => raise::Error::new_err,
        }
    }
}

impl Classify for RingError {
    fn exception(&self) -> Exception {
        match self {
            Self::Capacity(_) | Self::Name(_) => raise::UsageError::new_err,
            _ => raise::RingError::new_err,
        }
    }
}

impl Classify for Stopped {
    fn exception(&self) -> Exception {
        match self {
            Self::Closed => raise::ClosedError::new_err,
            Self::Superseded(_) | Self::Damaged(_) => raise::HaltedError::new_err,
            _ => raise::RingError::new_err,
        }
    }
}

impl Classify for AppendError {
    fn exception(&self) -> Exception {
        match self {
            Self::TooLarge { .. } => raise::TooLargeError::new_err,
            Self::Stopped(reason) => reason.exception(),
            _ => raise::Error::new_err,
        }
    }
}

impl Classify for WaitError {
    fn exception(&self) -> Exception {
        match self {
            Self::NotAppended(_) => raise::UsageError::new_err,
            Self::Halted(_) => raise::HaltedError::new_err,
            Self::Stopped(reason) => reason.exception(),
            Self::Closed => raise::ClosedError::new_err,
            _ => raise::Error::new_err,
        }
    }
}

impl Classify for JobError {
    fn exception(&self) -> Exception {
        match self {
            Self::TooLarge(_) => raise::TooLargeError::new_err,
            Self::Closed => raise::ClosedError::new_err,
            _ => raise::JobError::new_err,
        }
    }
}

impl Classify for CallError {
    fn exception(&self) -> Exception {
        match self {
            Self::Overloaded | Self::NoWorker => raise::NotRunError::new_err,
            Self::TimedOut => raise::TimeoutError::new_err,
            Self::TooLarge(_) => raise::TooLargeError::new_err,
            Self::Closed => raise::ClosedError::new_err,
            _ => raise::CallError::new_err,
        }
    }
}
