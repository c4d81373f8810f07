//! A call and its options, as the application describes them.

use std::time::Duration;

/// A request, with options for how to send it. A reference to any bytes or string converts into one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'a> {
    pub(super) payload: &'a [u8],
    pub(super) key: Option<&'a [u8]>,
    pub(super) priority: i8,
    pub(super) deadline: Duration,
    pub(super) hedge: Option<Hedge>,
    pub(super) is_idempotent: bool,
}

/// When to send a second copy of a call, and at which priority.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hedge {
    pub delay: Duration,
    pub priority: i8,
}

impl<'a> Call<'a> {
    /// A call that goes to the least loaded worker, at priority 0 and with a deadline of 30 s.
    pub fn new(payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            payload: payload.as_ref(),
            key: None,
            priority: 0,
            deadline: Duration::from_secs(30),
            hedge: None,
            is_idempotent: false,
        }
    }

    /// Sends the call to the worker that owns this key, even if that worker is overloaded.
    ///
    /// Keys are assigned by rendezvous hashing of the workers' node names. All callers therefore
    /// pick the same worker, and when a worker joins or leaves, only its own keys move.
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    /// Sets the priority. A worker runs higher priorities first, and when it is full, it rejects a
    /// waiting call of lower priority to make room.
    pub fn priority(self, priority: i8) -> Self {
        Self { priority, ..self }
    }

    /// Sets the time after which the call fails and is cancelled at its workers.
    pub fn deadline(self, within: Duration) -> Self {
        Self { deadline: within, ..self }
    }

    /// Marks the call as safe to run twice, so that it is retried on another worker if its worker
    /// disconnects.
    pub fn idempotent(self) -> Self {
        Self { is_idempotent: true, ..self }
    }

    /// Sends a copy to a second worker, at `priority`, if there is no reply within `delay`.
    ///
    /// The first reply wins, and the other copy is cancelled. This also marks the call as
    /// [idempotent](Self::idempotent).
    pub fn hedge(self, delay: Duration, priority: i8) -> Self {
        Self { hedge: Some(Hedge { delay, priority }), ..self.idempotent() }
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Call<'a> {
    fn from(payload: &'a T) -> Self {
        Self::new(payload)
    }
}
