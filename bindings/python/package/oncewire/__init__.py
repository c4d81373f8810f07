"""Brokerless replication: every op reaches every consumer exactly once, in causal order.

Begin with `Node`. A method that waits takes a `timeout` in seconds, and lets go of the GIL.
Its twin whose name ends in `_async` is for asyncio, and is safe to cancel.
"""

import os

from oncewire import _native
from oncewire._errors import (
    CallError,
    ClosedError,
    Error,
    ForkError,
    HaltedError,
    JobError,
    NotRunError,
    RingError,
    TimeoutError,
    TooLargeError,
    UsageError,
)
from oncewire._native import (
    Caller,
    Consumer,
    Delivery,
    Event,
    Job,
    Node,
    Op,
    Producer,
    Queue,
    Receipt,
    Request,
    Service,
    Tls,
    Worker,
)

__all__ = [
    "CallError",
    "Caller",
    "ClosedError",
    "Consumer",
    "Delivery",
    "Error",
    "Event",
    "ForkError",
    "HaltedError",
    "Job",
    "JobError",
    "Node",
    "NotRunError",
    "Op",
    "Producer",
    "Queue",
    "Receipt",
    "Request",
    "RingError",
    "Service",
    "TimeoutError",
    "Tls",
    "TooLargeError",
    "UsageError",
    "Worker",
]

os.register_at_fork(before=_native.prepare_fork, after_in_child=_native.note_fork)
