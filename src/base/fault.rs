//! Failures of the application's code.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// Any error of a handler or a sink. `?` converts into it.
pub type Fault = Box<dyn Error + Send + Sync>;

/// Marks a sink's failure as no op's doing: a lost connection, a deadlock, a lock that timed out.
///
/// The commit is tried again, and the failure does not count as one of an op's
/// [attempts](crate::ConsumerBuilder::attempts). So no op is parked for it, and nothing halts.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Transient(Fault);

impl Transient {
    /// Wraps the cause. Return the result from the sink, as in `Err(Transient::new(error).into())`.
    pub fn new(cause: impl Into<Fault>) -> Self {
        Self(cause.into())
    }
}

/// The error that a handler, a sink, a source or a task returned, or its panic.
///
/// It displays as one printable line, with the error's causes.
#[derive(Clone, Debug)]
pub struct Failure {
    text: String,
    /// `None` for a panic.
    error: Option<Arc<dyn Error + Send + Sync>>,
}

impl Failure {
    pub(crate) fn new(fault: impl Into<Fault>) -> Self {
        let fault = fault.into();
        let mut text = fault.to_string();
        for cause in std::iter::successors(fault.source(), |&cause| cause.source()).take(8) {
            let cause = cause.to_string();
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        Self { text: text.replace(char::is_control, " "), error: Some(fault.into()) }
    }

    fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(panic.downcast_ref().copied()).unwrap_or("no message");
        Self { text: format!("panic: {message}").replace(char::is_control, " "), error: None }
    }

    /// The same error, with `context` in front of its text.
    pub(crate) fn in_context(self, context: impl fmt::Display) -> Self {
        Self { text: format!("{context}: {}", self.text), ..self }
    }

    /// Whether the code panicked, and so returned no error.
    pub fn is_panic(&self) -> bool {
        self.error.is_none()
    }

    /// The error, if it has this type. One that was wrapped in [`Transient`] is found too.
    pub fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        let error = self.error.as_deref()?;
        error.downcast_ref().or_else(|| error.downcast_ref::<Transient>()?.0.downcast_ref())
    }

    pub(crate) fn is_transient(&self) -> bool {
        self.downcast_ref::<Transient>().is_some()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Error for Failure {}

/// Runs the application's code, and treats a panic as a failure.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Failure> {
    // Displaying the error is the application's code too, so it happens inside.
    catch_unwind(AssertUnwindSafe(|| work().map_err(Failure::new)))
        .unwrap_or_else(|panic| Err(Failure::of_panic(&*panic)))
}
