"""What the client says on the logger "tensorferry"."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

from .._errors import ClosedError, Error
from .._protocol import frames

#: After this many seconds a send that waits says why.
SLOW_SEND = 10.0

logger = logging.getLogger("tensorferry")


def report_unasked(error: Error, accepted: bool) -> None:
    """Reports the failure of a send that did not block, which nobody has asked for."""
    # A client may close once its passes are accepted, and then never learns their end.
    if not (accepted and isinstance(error, ClosedError)):
        logger.error("nobody asked for the outcome of a send with block=False: %s", error)


def explain_wait(connection: Any, send: int) -> None:
    """Asks the worker why a send or a reservation waits, and logs the answer when it comes."""

    def answered() -> None:
        with contextlib.suppress(Error):
            if why := call.reply()[4]:
                logger.warning("a send has waited %g s: %s", connection.slow_after, why.decode())

    with contextlib.suppress(Error):
        call = connection.call(None, frames.EXPLAIN, send)
        if not call.watch(answered):
            answered()
