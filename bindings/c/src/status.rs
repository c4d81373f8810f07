//! Errors, as a code with a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;

use oncewire::{AppendError, Error, RingError, Stopped, WaitError};

/// What came of a call. Later releases may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)]
pub enum Status {
    OncewireOk = 0,
    /// An argument, a name, an address or a setting is not valid, or the call is out of turn.
    OncewireInvalid = 1,
    /// The time ran out. For an append or a claim, the ring stayed full.
    OncewireTimedOut = 2,
    /// A driver's thread and a sink's callbacks may not wait. Poll, and try again.
    OncewireWouldBlock = 3,
    /// The op can never fit.
    OncewireTooLarge = 4,
    /// The node has shut down, or the consumer has been closed.
    OncewireClosed = 5,
    /// Delivery has stopped at a gap, a fork in the history, or damage.
    OncewireHalted = 6,
    /// A ring cannot be opened or synced.
    OncewireRing = 7,
    /// A sink has failed, or its checkpoint cannot be read.
    OncewireSink = 8,
    /// Anything else, such as a refusal by the operating system.
    OncewireFailed = 9,
    /// A bug in the library. Free the handle, and do not use it otherwise.
    OncewirePanicked = 10,
}

pub struct Failure {
    pub status: Status,
    message: String,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

impl Failure {
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Status::OncewireInvalid, message)
    }

    /// Makes it this thread's last error.
    pub fn report(self) -> Status {
        let message = CString::new(self.message.replace('\0', " ")).unwrap_or_default();
        // There is none once the thread is ending.
        let _ = LAST_ERROR.try_with(|last| last.replace(message));
        self.status
    }
}

/// Why the last call that failed on this thread did so, and the way out. It is valid until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

fn status_of_ring(error: &RingError) -> Status {
    match error {
        RingError::Capacity(_) | RingError::Name(_) => Status::OncewireInvalid,
        _ => Status::OncewireRing,
    }
}

fn status_of_stop(reason: &Stopped) -> Status {
    match reason {
        Stopped::Closed => Status::OncewireClosed,
        Stopped::Superseded(_) | Stopped::Damaged(_) => Status::OncewireHalted,
        _ => Status::OncewireRing,
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Name(_)
            | Error::Address(_)
            | Error::Plaintext(_)
            | Error::Tls(_)
            | Error::Taken { .. }
            | Error::Setting(_) => Status::OncewireInvalid,
            Error::Ring(error) => status_of_ring(error),
            Error::Stopped(reason) => status_of_stop(reason),
            Error::Sink(_) | Error::FilterChanged => Status::OncewireSink,
            Error::Closed => Status::OncewireClosed,
            Error::WouldBlock(_) => Status::OncewireWouldBlock,
            _ => Status::OncewireFailed,
        };
        Self::new(status, error)
    }
}

impl From<RingError> for Failure {
    fn from(error: RingError) -> Self {
        Self::new(status_of_ring(&error), error)
    }
}

impl From<Stopped> for Failure {
    fn from(reason: Stopped) -> Self {
        Self::new(status_of_stop(&reason), reason)
    }
}

impl From<AppendError> for Failure {
    fn from(error: AppendError) -> Self {
        let status = match &error {
            AppendError::Full => Status::OncewireTimedOut,
            AppendError::WouldBlock => Status::OncewireWouldBlock,
            AppendError::TooLarge { .. } => Status::OncewireTooLarge,
            AppendError::Encode(_) => Status::OncewireInvalid,
            AppendError::Stopped(reason) => status_of_stop(reason),
            _ => Status::OncewireFailed,
        };
        Self::new(status, error)
    }
}

impl From<WaitError> for Failure {
    fn from(error: WaitError) -> Self {
        let status = match &error {
            WaitError::TimedOut => Status::OncewireTimedOut,
            WaitError::WouldBlock => Status::OncewireWouldBlock,
            WaitError::NotAppended(_) => Status::OncewireInvalid,
            WaitError::Halted(_) => Status::OncewireHalted,
            WaitError::Stopped(reason) => status_of_stop(reason),
            WaitError::Closed => Status::OncewireClosed,
            _ => Status::OncewireFailed,
        };
        Self::new(status, error)
    }
}
