"""Measures tensorferry.Queue beside the queue that it replaces, with one program for both.

This process puts items, and a child gets each, reads from every page of its tensors, and answers on a
second queue of the same kind. It answers every item, or in a stream only the last of a round. Items
are fresh: the queue has never seen their tensors. Bytes are verified outside the timing.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from peers import ROTATION, WORKLOADS, digest, rotation, touch
from peers_contenders import WAIT_LIMIT, Tensors

import tensorferry
import tensorferry.testing

MAXSIZE = 8
SMALL_DICT = {"request": 7, "text": "a few words", "tokens": [101, 2023, 102], "done": False}
TARGETS = {"decode": 5, "kv": 5, "large": 3, "dict": 1}
SPAWN = multiprocessing.get_context("spawn")


class Row(NamedTuple):
    workload: str
    streamed: bool
    peer: str
    ours_per_s: float
    peer_per_s: float
    ratio: float  # the median of the rounds' ratios
    target: float


def share_by_name() -> None:
    """torch's default strategy makes a connection for each tensor, and is slower."""
    importlib.import_module("torch.multiprocessing").set_sharing_strategy("file_system")


def arrays_of(item: dict[str, Any]) -> Tensors:
    return {name: value.numpy() for name, value in item.items() if hasattr(value, "numpy")}


def consume(items: Any, answers: Any, with_torch: bool) -> None:
    """The child. Each item comes with what to answer: nothing, None, or its digest."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    if with_torch:
        share_by_name()
    gc.freeze()
    while (message := items.get(timeout=10 * WAIT_LIMIT)) is not None:
        wanted, item = message
        arrays = arrays_of(item) if with_torch else {}
        touch(arrays)
        if wanted:
            answers.put((digest(arrays), list(item)) if wanted == "digest" else None)
        del message, item, arrays


class Pair:
    """Two queues of one kind, and the child at their other end."""

    def __init__(self, kind: Any, fresh: Callable[[], dict[str, Any]], cleanup: contextlib.ExitStack) -> None:
        self._items, self._answers, self._fresh = kind(MAXSIZE), kind(MAXSIZE), fresh
        arguments = self._items, self._answers, bool(arrays_of(fresh()))
        child = SPAWN.Process(target=consume, args=arguments, daemon=True)
        child.start()
        cleanup.callback(child.join, 3)
        cleanup.callback(self._items.put, None, timeout=WAIT_LIMIT)

    def rate(self, count: int, streamed: bool) -> float:
        start = time.perf_counter()
        for left in reversed(range(count)):
            answered = not (streamed and left)
            self._items.put(("none" if answered else "", self._fresh()))
            if answered:
                self._answers.get()
        return count / (time.perf_counter() - start)

    def verify(self) -> None:
        item = self._fresh()
        expected = digest(arrays_of(item)), list(item)
        self._items.put(("digest", item))
        if self._answers.get(timeout=WAIT_LIMIT) != expected:
            raise RuntimeError("a queue delivered another item than was put")


def fresh_items(workload: str, shrink: int) -> Callable[[], dict[str, Any]]:
    if workload == "dict":
        return SMALL_DICT.copy
    torch = importlib.import_module("torch")
    share_by_name()
    pool = np.random.default_rng(0).integers(1 << 64, size=ROTATION // shrink // 8, dtype=np.uint64)
    passes = itertools.cycle(rotation(pool, WORKLOADS[workload].tensors, WORKLOADS[workload].size // shrink))
    return lambda: {name: torch.from_numpy(array) for name, array in next(passes).items()}


def measure(workload: str, rounds: int, seconds: float, shrink: int) -> Iterator[Row]:
    fresh = fresh_items(workload, shrink)
    # Importing torch.multiprocessing is what makes the standard queue torch's.
    peer = "multiprocessing.Queue" if workload == "dict" else "torch.multiprocessing.Queue"
    with contextlib.ExitStack() as cleanup:
        pairs = [Pair(kind, fresh, cleanup) for kind in (tensorferry.Queue, SPAWN.Queue)]
        for streamed in False, True:
            rates: list[list[float]] = [[], []]
            for turn in range(2 * rounds):
                side = (turn + turn // 2) % 2
                pairs[side].verify()
                time.sleep(seconds / 2)  # torch's threads spin for a while after their last work
                count = 2
                while (rate := pairs[side].rate(count, streamed)) * seconds > 5 * count:
                    count *= 2
                rates[side].append(pairs[side].rate(max(round(rate * seconds), 4), streamed))
            ours, theirs = map(statistics.median, rates)
            ratio = statistics.median(a / b for a, b in zip(*rates, strict=True))
            yield Row(workload, streamed, peer, ours, theirs, ratio, TARGETS[workload])


def table(rows: list[Row]) -> str:
    line = "{:<10}{:<11}{:<29}{:>10}{:>10}{:>7}  {}".format
    lines = [line("WORKLOAD", "IN FLIGHT", "PEER", "OURS/S", "PEER/S", "RATIO", "TARGET")]
    for row in rows:
        verdict = f"{row.target}, {'met' if row.ratio >= row.target else 'MISSED'}"
        figures = f"{row.ours_per_s:.1f}", f"{row.peer_per_s:.1f}", f"{row.ratio:.2f}"
        lines.append(line(row.workload, "a stream" if row.streamed else "one", row.peer, *figures, verdict))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--quick", action="store_true", help="take fewer and shorter rounds")
    parser.add_argument(
        "--workload", action="append", choices=TARGETS, help="in place of all; may be repeated"
    )
    parser.add_argument(
        "--shrink", type=int, choices=[1, 8, 64], default=1, help="divide every size, for tests"
    )
    args = parser.parse_args()
    workloads = args.workload or list(TARGETS)
    if importlib.util.find_spec("torch") is None:
        print("The workloads with tensors are left out, because torch is not installed.", file=sys.stderr)
        workloads = ["dict"]
    rounds, seconds = (2, 0.1) if args.quick else (5, 0.3)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tensorferry.testing.workers("peers", arena="1GiB"):
        os.environ["TENSORFERRY_WORKER"] = "peers"
        rows = [
            row for name in workloads for row in measure(name, rounds, seconds / args.shrink, args.shrink)
        ]
    print(json.dumps([row._asdict() for row in rows], indent=2) if args.json else table(rows))


if __name__ == "__main__":
    main()
