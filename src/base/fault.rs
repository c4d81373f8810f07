//! Failures of the application's code.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Any error of a handler or a sink. `?` converts into it.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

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

/// Turns a failure or a panic into one printable line.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, String> {
    let described = || {
        work().map_err(|fault| {
            let mut text = fault.to_string();
            for cause in std::iter::successors(fault.source(), |cause| cause.source()).take(8) {
                let cause = cause.to_string();
                if !text.contains(&cause) {
                    text = format!("{text}: {cause}");
                }
            }
            text
        })
    };
    let result = catch_unwind(AssertUnwindSafe(described)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str);
        Err(format!("panic: {}", message.or(panic.downcast_ref().copied()).unwrap_or("no message")))
    });
    result.map_err(|text| text.replace(char::is_control, " "))
}
