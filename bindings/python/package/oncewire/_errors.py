"""What oncewire raises."""

import builtins


class Error(Exception):
    """The base of all of oncewire's exceptions."""


class UsageError(Error, ValueError):
    """A name, an address, a setting or a call is not valid."""


class TooLargeError(UsageError):
    """An op, a job or a call is over its limit."""


class TimeoutError(Error, builtins.TimeoutError):
    """The time ran out."""


class ClosedError(Error):
    """The object, or its node, has been closed."""


class RingError(Error):
    """A ring cannot be opened or synced."""


class HaltedError(Error):
    """Delivery has stopped at a gap, a fork in the history, or damage."""


class JobError(Error):
    """A job is dead, its lease has run out, or its queue has failed."""


class CallError(Error):
    """A call has failed, or its worker was lost."""


class NotRunError(CallError):
    """A call found no worker with room for it, so it is safe to make again."""


class ForkError(Error, RuntimeError):
    """The process was forked, and a node's threads do not live on in a child."""
