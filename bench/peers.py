"""Measures tensorferry beside the other ways to move tensors between Python processes.

This process produces, and each contender has a consumer process of its own. One
pass is in flight: the consumer gets every tensor as an array of its dtype and
shape, reads from each page, and acknowledges. Bytes are verified outside the timing.

The peers are given NumPy arrays, or torch tensors if those are cheaper for them.
tensorferry is measured with both.

Every pass carries its names, dtypes and shapes. They repeat, as a model's do, so
every contender that can may remember what it worked out from them.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.metadata
import itertools
import json
import mmap
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from peers_contenders import CONTENDERS, CORES, Array, Contender, Link, Receive, Tensors
from peers_report import Result, Round, add_ratios, check_targets, summarize, table

import tensorferry
import tensorferry.testing


class Workload(NamedTuple):
    tensors: int  # in a pass
    size: int  # of each tensor, in bytes
    spinners: int = 0  # processes that spin beside it


WORKLOADS = {
    "decode": Workload(256, 8 << 10),
    "kv": Workload(32, 1 << 20),
    "large": Workload(1, 64 << 20),
    "token": Workload(1, 8),
    "token-busy": Workload(1, 8, spinners=2),
}
ROTATION = 256 << 20  # of the sources, so that no cache holds them
MAX_PASSES = 256  # in that rotation; only the smallest would have more
#: A busy loop that lasts as long as its parent, whose id is its argument.
SPIN = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(flush=True)
while os.getppid() == int(sys.argv[1]):
    for _ in range(1_000_000):
        pass
"""


def touch(tensors: Tensors) -> None:
    for array in tensors.values():
        array.ravel()[:: mmap.PAGESIZE // array.itemsize].tobytes()


def digest(tensors: Tensors) -> list[object]:
    return [(name, array.dtype.str, array.shape, zlib.crc32(array.data)) for name, array in tensors.items()]


def consume(
    make: Callable[[Link], Receive], orders: Connection, pipe: Connection, directory: str, size: int
) -> None:
    """A consumer process. An order is a number of passes to touch, or 0 for one to digest."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the producer ends it
    with contextlib.ExitStack() as cleanup, contextlib.suppress(EOFError, ConnectionError):
        receive = make(Link(pipe, directory, size, cleanup))
        gc.freeze()
        while True:
            count = orders.recv()
            orders.send("ready")
            for _ in range(count):
                receive(touch)
            if not count:
                receive(lambda tensors: orders.send(digest(tensors)))


def remove_shared_memory(prefix: str) -> None:
    """Removes what a contender left. iceoryx2 always leaves one segment, and more if a side is killed."""
    for path in Path("/dev/shm").glob(f"{prefix}*"):
        path.unlink(missing_ok=True)


class Pair:
    """A contender's producer, and the process that consumes."""

    def __init__(self, contender: Contender, passes: list[Tensors], cleanup: contextlib.ExitStack) -> None:
        self.contender, self._passes = contender, passes
        self._numbers = itertools.cycle(range(len(passes)))
        self.rounds: list[Round] = []
        self.verified = 0
        self.size = sum(array.nbytes for array in passes[0].values())
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="peers-"))
        cleanup.callback(remove_shared_memory, os.path.basename(directory))
        (self._orders, orders), (pipe, other) = multiprocessing.Pipe(), multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(
            target=consume, args=(contender.consumer, orders, other, directory, self.size)
        )
        with orders, other:
            self._process.start()
        cleanup.callback(self._stop, pipe)
        self._send = contender.producer(Link(pipe, directory, self.size, cleanup), passes)

    def _stop(self, pipe: Connection) -> None:
        self._orders.close()
        pipe.close()
        self._process.join(3)
        self._process.kill()
        self._process.join()

    def _order(self, count: int) -> None:
        self._orders.send(count)
        self._orders.recv()

    def time(self, count: int) -> Round:
        """Times that many passes, each from its send until it is done."""
        self._order(count)
        times = [time.perf_counter()]
        for number in itertools.islice(self._numbers, count):
            self._send(number)
            times.append(time.perf_counter())
        return Round.from_times(times)

    def warm_up(self, seconds: float) -> float:
        """Sends ever more passes for at least that long, and returns the last rate."""
        deadline = time.perf_counter() + seconds
        count = 2
        while True:
            rate = self.time(count).passes_per_s
            if time.perf_counter() >= deadline:
                return rate
            count *= 2

    def verify(self) -> None:
        self._order(0)
        self._send(number := next(self._numbers))
        if self._orders.recv() != digest(self._passes[number]):
            raise RuntimeError(f"{self.contender.name} delivered other tensors than were sent")
        self.verified += 1


def rotation(pool: Array, tensors: int, size: int) -> list[Tensors]:
    """Cuts the pool into passes whose tensors are not neighbours."""
    row = min(size, 128)
    slots = pool.view(np.float16).reshape(-1, size // row, row // 2)[: MAX_PASSES * tensors]
    order = np.random.default_rng(0).permutation(len(slots)).reshape(-1, tensors)
    return [{f"request.{i}": slots[slot] for i, slot in enumerate(row)} for row in order]


@contextlib.contextmanager
def spinner() -> Iterator[int]:
    """Keeps a process spinning, and gives its id."""
    command = [sys.executable, "-I", "-S", "-c", SPIN, str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            if not process.stdout or not process.stdout.readline():
                raise RuntimeError("the process that should spin did not start")
            yield process.pid
        finally:
            process.kill()


def measure(
    workload: str, contenders: list[Contender], passes: list[Tensors], rounds: int, seconds: float
) -> list[Result]:
    with contextlib.ExitStack() as cleanup:
        pairs = [Pair(contender, passes, cleanup) for contender in contenders]
        for pair in pairs:
            pair.verify()
        gc.freeze()
        for _ in range(WORKLOADS[workload].spinners):
            cleanup.enter_context(spinner())
        for turn in range(rounds):
            for pair in pairs[turn % len(pairs) :] + pairs[: turn % len(pairs)]:
                time.sleep(seconds / 2)  # torch's threads spin for a while after their last work
                rate = pair.warm_up(seconds / 5)
                pair.rounds.append(pair.time(max(round(rate * seconds), 2)))
                pair.verify()
    results = [summarize(workload, pair.contender, pair.size, pair.rounds, pair.verified) for pair in pairs]
    add_ratios(results)
    return results


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in ["numpy", *(package for contender in CONTENDERS for package in contender.needs)]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def select(filters: list[str]) -> list[Contender]:
    """Returns the contenders whose names have all the words of any filter, or all if there is no filter."""
    chosen = set()
    for words in filters or [""]:
        matches = [c for c in CONTENDERS if all(word in c.name.lower() for word in words.lower().split())]
        if not matches:
            names = "; ".join(contender.name for contender in CONTENDERS)
            raise ValueError(f"no contender's name has the words {words!r}. The names are: {names}")
        chosen.update(matches)
    return [contender for contender in CONTENDERS if contender in chosen]


def run(
    workloads: list[str], contenders: list[Contender], rounds: int, seconds: float, shrink: int
) -> dict[str, Any]:
    versions = installed_versions()
    left_out = {
        contender.name: f"{package} is not installed"
        for contender in contenders
        for package in contender.needs
        if package not in versions
    }
    contenders = [contender for contender in contenders if contender.name not in left_out]
    pool = np.random.default_rng(0).integers(1 << 64, size=ROTATION // shrink // 8, dtype=np.uint64)
    results: list[Result] = []
    with tensorferry.testing.workers("peers", arena="1GiB", flags=["--segment", str(ROTATION // shrink)]):
        for workload in workloads if contenders else []:
            tensors, size, _ = WORKLOADS[workload]
            passes = rotation(pool, tensors, max(size // shrink, 8))
            results += measure(workload, contenders, passes, rounds, seconds)
    return {
        "machine": {"cores": CORES, "python": platform.python_version(), **versions},
        "shrink": shrink,
        "left_out": left_out,
        "results": results,
        "targets": list(check_targets(results)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--quick", action="store_true", help="take fewer and shorter rounds")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="in place of all; may be repeated"
    )
    parser.add_argument(
        "--contender",
        action="append",
        default=[],
        metavar="WORDS",
        help="only those whose names have these words; may be repeated",
    )
    parser.add_argument(
        "--shrink", type=int, choices=[1, 8, 64], default=1, help="divide every size, for tests"
    )
    args = parser.parse_args()
    try:
        contenders = select(args.contender)
    except ValueError as error:
        parser.error(str(error))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rounds, seconds = (3, 0.1) if args.quick else (7, 0.3)
    try:
        report = run(args.workload or list(WORKLOADS), contenders, rounds, seconds / args.shrink, args.shrink)
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except tensorferry.Error as error:
        sys.exit(str(error))
    print(json.dumps(report, indent=2) if args.json else table(report))


if __name__ == "__main__":
    main()
