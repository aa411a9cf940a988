"""What a send returns."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from . import _errors
from ._io import aio
from ._native import Send
from ._protocol import frames

_FUTURE_STATE = frozenset(vars(Future()))


class Step(Future[None]):
    """A future that can also be awaited. Giving up on it does not affect the send.

    Its callbacks run on a background thread of the client, and must not block.
    """

    # Waiting asks the send itself, which takes no lock and wakes no thread. Only callbacks and
    # concurrent.futures.wait need the state of a standard future, so that is made at its first use.

    def __init__(self, send: Send, step: int) -> None:
        self._send, self._step = send, step

    def __getattr__(self, name: str) -> Any:
        if name not in _FUTURE_STATE:
            raise AttributeError(f"'Step' object has no attribute {name!r}")
        if "_standard" not in vars(self):
            fresh: Future[None] = Future()
            fresh.set_running_or_notify_cancel()
            first = vars(self).setdefault("_standard", fresh) is fresh
            if first and not self._send.watch(self._step, self._settle, False):
                self._settle()
        return vars(self).get(name, getattr(self._standard, name))

    def _settle(self) -> None:
        if (error := self._send.error(self._step)) is None:
            self.set_result(None)
        else:
            self.set_exception(error)

    def done(self) -> bool:
        return self._send.wait(self._step, 0)

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Does nothing. Transfer.cancel withdraws a send."""
        return False

    def cancelled(self) -> bool:
        return False

    def result(self, timeout: float | None = None) -> None:
        if self.exception(timeout) is not None:
            # An error in a variable would keep the caller's frames alive through its traceback.
            raise self._send.error(self._step)  # type: ignore[misc]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._send.wait(self._step, timeout and max(timeout, 0)):
            raise _errors.timed_out(max(timeout or 0, 0))
        return self._send.error(self._step)

    async def _await(self) -> None:
        await aio.until(lambda callback: self._send.watch(self._step, callback, False))
        self.result()

    def __await__(self) -> Generator[Any, None, None]:
        return self._await().__await__()


class Transfer:
    """A send on its way. A step that is not ok at every destination raises an Error,
    whose outcomes say what became of each."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._steps: dict[int, Step] = {}

    def _step(self, step: int) -> Step:
        return self._steps.get(step) or self._steps.setdefault(step, Step(self._send, step))

    @property
    def staged(self) -> Step:
        """The sources may change. It also ends on failure, but only when no copy is in flight."""
        return self._step(frames.STAGED)

    @property
    def accepted(self) -> Step:
        """Every destination has queued its pass. The program may exit."""
        return self._step(frames.ACCEPTED)

    @property
    def done(self) -> Step:
        """Consumers have finished every pass. A published pass is done when its key goes."""
        return self._step(frames.DONE)

    def copied(self) -> tuple[int, int]:
        """Returns how many of the send's bytes are known to be in the arena, and how many it has."""
        return self._send.copied()

    def cancel(self) -> None:
        """Withdraws the passes that no consumer has, and drops the keys that the send
        published. It is a request: done tells what came of it."""
        self._send.cancel()
