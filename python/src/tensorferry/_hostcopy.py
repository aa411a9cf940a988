"""Copies between the arena and other host memory, on several threads when they are large."""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from . import _fork, _memory
from ._memory import Array, Pattern
from ._pieces import Pieces, Runs

#: Copies, and returns how many bytes.
Task = Callable[[], int]

# Below this, handing the interpreter lock to another thread costs more than the copy.
_SMALL = 128 << 10
# How much one task copies: the grain at which threads share work, and a copy can stop.
_TASK = 4 << 20
_THREADS = min(len(os.sched_getaffinity(0)), 8)

_signature = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t
_copy_unlocked = ctypes.CFUNCTYPE(None, *_signature)(("memcpy", ctypes.CDLL(None)))
_copy_locked = ctypes.PYFUNCTYPE(None, *_signature)(("memcpy", ctypes.PyDLL(None)))


def _copy_all(targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]) -> int:
    total = sum(sizes)
    deque(map(_copy_unlocked if total >= len(sizes) * _SMALL else _copy_locked, targets, sources, sizes), 0)
    return total


def _copy_array(target: Array, source: Array) -> int:
    np.copyto(target, source)
    return target.nbytes


def plan(runs: Runs, pieces: Pieces, to_arena: bool) -> list[Task]:
    """Returns the tasks that copy pieces to the arena, or fill them from it."""
    targets, sources, sizes = runs.pair(pieces)
    if not to_arena:
        targets, sources = sources, targets
    tasks: list[Task] = []
    if 0 < sum(sizes) <= _TASK:
        tasks.append(functools.partial(_copy_all, targets, sources, sizes))
    elif sizes:
        tasks += _split(targets, sources, sizes)
    for i, pattern in pieces.patterns.items():
        parts = list(runs.cut(pieces.positions[i], pieces.sizes[i]))
        tasks += _strided(_spread(pieces.addresses[i], pattern), parts, to_arena)
    return tasks


def _split(targets: list[int], sources: list[int], sizes: list[int]) -> list[Task]:
    tasks: list[Task] = []
    moves: list[tuple[int, int, int]] = []
    room = _TASK
    for target, source, size in zip(targets, sources, sizes, strict=True):
        while size:
            step = min(size, room)
            moves.append((target, source, step))
            target, source, size, room = target + step, source + step, size - step, room - step
            if not room:
                tasks.append(functools.partial(_copy_all, *zip(*moves, strict=True)))
                moves, room = [], _TASK
    if moves:
        tasks.append(functools.partial(_copy_all, *zip(*moves, strict=True)))
    return tasks


def _spread(address: int, pattern: Pattern) -> Array:
    unit = pattern.run if pattern.run in (2, 4, 8) else 1
    shape, strides = (*pattern.counts[::-1], pattern.run // unit), (*pattern.strides[::-1], unit)
    return _memory.window(address, shape, strides, unit, None)


def _strided(spread: Array, parts: list[tuple[int, int, int]], to_arena: bool) -> list[Task]:
    if len(parts) > 1:
        return [functools.partial(_strided_apart, spread, parts, to_arena)]
    dense = _memory.window(parts[0][1], spread.shape, None, spread.itemsize, None)
    target, source = (dense, spread) if to_arena else (spread, dense)
    rows = max(_TASK * len(spread) // spread.nbytes, 1)
    return [
        functools.partial(_copy_array, target[i : i + rows], source[i : i + rows])
        for i in range(0, len(spread), rows)
    ]


def _strided_apart(spread: Array, parts: list[tuple[int, int, int]], to_arena: bool) -> int:
    """Copies strided rows that the arena could not keep together, by way of a dense copy."""
    dense = np.array(spread, order="C")
    for offset, address, size in parts:
        own = _memory.address_of(dense) + offset
        _copy_unlocked(*((address, own) if to_arena else (own, address)), size)
    if not to_arena:
        np.copyto(spread, dense)
    return dense.nbytes


class Job:
    """Tasks that threads take one by one. The last to end calls done, with the first error."""

    def __init__(self, tasks: list[Task], done: Callable[[Exception | None], object]) -> None:
        self._tasks = deque(tasks)
        self.copied: list[int] = []  # by each task that has ended
        self._done = done
        self._error: Exception | None = None
        self._workers = max(min(len(tasks), _THREADS), 1)
        self._lock = threading.Lock()

    def start(self) -> None:
        _crew.run(self._work, self._workers)

    def stop(self) -> None:
        """Skips the tasks that have not begun."""
        self._tasks.clear()

    def _work(self) -> None:
        try:
            task = self._tasks.popleft()
        except IndexError:
            pass
        else:
            try:
                self.copied.append(task())
            except Exception as error:  # noqa: BLE001 - done takes it to the caller
                self._error = error
                self.stop()
        if self._tasks:
            _crew.run(self._work, 1)  # jobs take turns, so a small one does not wait for a large one
            return
        with self._lock:
            self._workers -= 1
            if self._workers:
                return
        self._done(self._error)


def run(tasks: list[Task], keep: object) -> None:
    """Does the tasks and waits. If the wait is interrupted, keep lives until they have ended."""
    if len(tasks) < 2 or _THREADS == 1:
        for task in tasks:
            task()
        return
    ended: queue.SimpleQueue[tuple[Exception | None, object]] = queue.SimpleQueue()
    job = Job(tasks, lambda error: ended.put((error, keep)))
    try:
        job.start()
        error, _ = ended.get()
    finally:
        job.stop()
    if error is not None:
        raise error


class _Copier(threading.Thread):
    pass


def is_copying_thread() -> bool:
    return isinstance(threading.current_thread(), _Copier)


class _Crew:
    """Daemon threads, made at first need. Unlike an executor's, they still work during exit."""

    def __init__(self) -> None:
        self.disown()
        _fork.watch(self)

    def disown(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads = 0
        self._starting = threading.RLock()

    def start(self) -> None:
        while self._threads < _THREADS:
            with self._starting:
                if self._threads < _THREADS:
                    _Copier(
                        target=self._serve, args=[self._work], name="tensorferry-copy", daemon=True
                    ).start()
                    self._threads += 1

    def run(self, work: Callable[[], None], times: int) -> None:
        self.start()
        for _ in range(times):
            self._work.put(work)

    @staticmethod
    def _serve(work: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            work.get()()


_crew = _Crew()

#: Starts the threads now. Once the interpreter is exiting, it is too late.
prepare = _crew.start
