"""The errors, and their kinds on the wire."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple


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

    #: If some workers did not answer about a run, the jobs that the others have listed or cancelled.
    jobs: Sequence[dict[str, Any]] = ()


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


Failure = Sequence[str]  # a code and a message


def decode(failure: Failure, cause: Failure | None = None) -> Error:
    """Makes the error for a failure. If this side gave up, cause says why."""
    code, message = failure[:2]
    kind = Timeout if code == "timeout" else _KINDS.get(code, Error)  # no worker sends that code
    if cause is None or code not in ("cancelled", "full"):
        return kind(message)
    if (code, cause[0]) != ("full", "timeout"):
        kind = type(decode(cause))
    return kind(f"{cause[1]}: {message}")


def from_report(
    routes: Sequence[tuple[int, str]],
    whole: Failure | None,
    unknown: bool,
    failures: Sequence[Sequence[Any]] | None,
    cause: Failure | None,
) -> Error:
    """Makes one error, of the first one's kind, for all of a send's destinations that are not ok.

    failures lists (route, unknown, failure). whole and unknown are for the other routes.
    """
    listed = {one[0]: one[1:3] for one in failures or () if not (unknown and one[1])}
    outcomes = []
    for i, (message, to) in enumerate(routes):
        is_unknown, failure = listed.get(i, (unknown, whole))
        if failure is None:
            outcomes.append(Outcome(message, to, "ok", None))
        else:
            outcomes.append(
                Outcome(message, to, "unknown" if is_unknown else "failed", decode(failure, cause))
            )
    bad = [outcome for outcome in outcomes if outcome.error is not None]
    if not bad:
        return decode(whole or ("internal", "the send failed at a destination that it does not have"), cause)
    lines: dict[str, str] = {}
    for outcome in bad:
        verb = "has an unknown outcome" if outcome.result == "unknown" else "failed"
        lines.setdefault(str(outcome.error), f"send to {outcome.to} {verb}: {outcome.error}")
    text = "; ".join(list(lines.values())[:4])
    if len(outcomes) > 1:
        text += f" ({len(bad)} of {len(outcomes)} destinations are not ok)"
    error = type(bad[0].error or Error())(text)
    error.outcomes = outcomes
    return error


def timed_out(seconds: float) -> Timeout:
    return Timeout(f"timed out after {seconds:g} s")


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
