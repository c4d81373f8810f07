//! The messages between a caller and a service. A payload follows the fields of its message.

use crate::wire::tagged;

/// The maximum size of a request or a reply, in bytes.
pub const MAX_PAYLOAD: usize = crate::channel::Channel::MAX_MESSAGE - 64;

/// The two roles, which prefix the names of their channels.
pub(super) const CALLER: &str = "caller";
pub(super) const SERVICE: &str = "service";

/// Each caller numbers its own calls, from 1.
pub(super) type CallId = u64;

pub(super) enum ToService {
    Request {
        call_id: CallId,
        rank: u8,
        /// The time left until the deadline. It is relative, so that clocks need not agree.
        timeout_us: u64,
    },
    /// The caller no longer waits for the reply.
    Cancel { call_id: CallId },
}

tagged!(ToService { 1 => Request { call_id, rank, timeout_us }, 2 => Cancel { call_id } });

pub(super) enum ToCaller {
    /// Every request gets exactly one response, even if it was cancelled, so that a caller can count
    /// its outstanding requests at each worker.
    Response {
        call_id: CallId,
        /// How many requests from other callers the worker has, for load balancing.
        other_load: u32,
        status: Status,
    },
    /// The worker is shutting down, and accepts no new requests.
    Draining,
}

tagged!(ToCaller { 1 => Response { call_id, other_load, status }, 2 => Draining {} });

/// What became of a request.
pub(super) enum Status {
    /// The handler succeeded, and the payload is its reply.
    Replied,
    /// The handler failed or panicked, or its reply was too large.
    Failed { fault: String },
    /// Not run, because the worker was full.
    Overloaded,
    /// Not run, because the worker is shutting down.
    Draining,
    /// The request expired before it could run, or was cancelled.
    Dropped,
}

tagged!(Status { 1 => Replied {}, 2 => Failed { fault }, 3 => Overloaded {}, 4 => Draining {}, 5 => Dropped {} });

#[cfg(test)]
#[test]
fn the_messages_of_a_call_are_frozen() {
    use crate::wire::golden::assert_frozen;
    use Status::*;

    let requests = [
        ToService::Request { call_id: 9, rank: 3, timeout_us: 4 },
        ToService::Cancel { call_id: 9 },
    ];
    assert_frozen("from-caller", requests);
    let statuses = [Replied, Failed { fault: "no tea".into() }, Overloaded, Draining, Dropped];
    let responses = statuses.map(|status| ToCaller::Response { call_id: 9, other_load: 3, status });
    assert_frozen("from-service", responses.into_iter().chain([ToCaller::Draining]));
}
