"""What the client says on the logger "tensorferry"."""

from __future__ import annotations

import logging

from .._errors import ClosedError, Error

logger = logging.getLogger("tensorferry")


def report_unasked(error: Error, accepted: bool) -> None:
    """Reports the failure of a send that did not block, which nobody has asked for."""
    # A client may close once its passes are accepted, and then never learns their end.
    if not (accepted and isinstance(error, ClosedError)):
        logger.error("nobody asked for the outcome of a send with block=False: %s", error)
