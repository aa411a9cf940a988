"""Exceptions that are failures, and what they have left unhandled."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import CellType


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return not (error is None or isinstance(error, (GeneratorExit, StopIteration, StopAsyncIteration)))


def left_by_failures() -> Iterator[object]:
    """Yields the variables of the functions that a failure has ended, while its exception lives on,
    as in a future. It walks all of the program's objects."""
    for error in gc.get_objects():
        if issubclass(type(error), BaseException) and is_failure(error) and error.__traceback__:
            trace = error.__traceback__.tb_next  # the first frame is the one that caught it
            while trace is not None:
                for value in gc.get_referents(trace.tb_frame):
                    yield from gc.get_referents(value) if type(value) in (list, tuple, CellType) else [value]
                trace = trace.tb_next
