"""The errors, and their kinds on the wire."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Outcome(NamedTuple):
    """What became of one pass of a send at one destination."""

    message: int  # its position in the batch
    to: str
    result: Literal["ok", "failed", "unknown"]
    error: Error | None


class Error(Exception):
    """The base of every error of this package."""

    #: If a send was not ok everywhere, what became of it at each destination.
    outcomes: Sequence[Outcome] = ()


class Timeout(Error, TimeoutError):
    """The call's time ran out."""


class FullError(Timeout):
    """The time ran out with no room in the arena or the channel."""


class InvalidError(Error, ValueError):
    """The request can never succeed as it is."""


class TooLargeError(InvalidError):
    """The pass is larger than the arena, or than a limit."""


class NoMemoryError(Error):
    """The arena could not grow or spill."""


class NotFoundError(Error, KeyError):
    """There is no such key or tensor."""

    __str__ = Exception.__str__  # KeyError would quote the message


class UnreachableError(Error, ConnectionError):
    """No such worker is running."""


class UnavailableError(Error, ConnectionError):
    """The worker is booting, draining or faulted."""


class WorkerLostError(Error, ConnectionError):
    """A worker went away. The client's next call connects again."""


class CancelledError(Error):
    """The sender withdrew the pass."""


class ExpiredError(Error):
    """The pass outlived its ttl."""


class PurgedError(Error):
    """The pass was purged with its channel."""


class RejectedError(Error):
    """A consumer failed the pass, or three died with it."""


class ClosedError(Error):
    """The client or the pass was closed."""


class DeviceError(Error):
    """The CUDA driver failed, or is missing."""


_KINDS: dict[str, type[Error]] = {
    "invalid": InvalidError,
    "full": FullError,
    "too_large": TooLargeError,
    "no_memory": NoMemoryError,
    "not_found": NotFoundError,
    "unreachable": UnreachableError,
    "unavailable": UnavailableError,
    "lost": WorkerLostError,
    "cancelled": CancelledError,
    "expired": ExpiredError,
    "purged": PurgedError,
    "rejected": RejectedError,
    "closed": ClosedError,
    "device": DeviceError,
}


def decode(failure: Sequence[str], cause: Error | None = None) -> Error:
    """Makes the error for a worker's failure. If this side gave up, cause says why."""
    code, message = failure[:2]
    kind = _KINDS.get(code, Error)
    if cause is None or code not in ("cancelled", "full"):
        return kind(message)
    if not (code == "full" and isinstance(cause, Timeout)):
        kind = type(cause)
    return kind(f"{cause}: {message}")


def timed_out(seconds: float) -> Timeout:
    return Timeout(f"timed out after {seconds:g} s")


def unanswered(worker: str, cause: Error | None) -> Error:
    """Makes the error of a call that gave up for cause, and then heard nothing."""
    return decode(("cancelled", f"worker {worker!r} does not answer"), cause)


def underlying(error: Error) -> Error:
    """Returns why a send with one destination failed, without the words about the send."""
    return (error.outcomes[0].error if error.outcomes else None) or error


def fresh(error: Error) -> Error:
    """Copies a stored error, to raise. A traceback on it would keep the caller's tensors alive."""
    copy = type(error)(*error.args)
    copy.outcomes = error.outcomes
    return copy


def encode(error: Error) -> tuple[str, str]:
    """Returns the failure that decode would make the error of."""
    return next((code for code, kind in _KINDS.items() if type(error) is kind), "internal"), str(error)
