"""Measures the cache from Python: its copies beside a plain one, its lookups beside a pass, and its memory.

Each figure is the median of rounds in which the two sides take turns. Sources and targets rotate
through 256 MiB, so that no processor cache holds them. Bytes are verified outside the timing.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import re
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import tensorferry
import tensorferry.testing

BLOCKS, BLOCK_SIZE, ROTATION, KEYS = 512, 64 << 10, 8, 1024


class Figure(NamedTuple):
    measure: str
    value: float
    at_least: bool
    target: float
    detail: str


def fresh_keys(count: int, numbers: Iterator[int] = itertools.count()) -> list[bytes]:  # noqa: B008
    return [hashlib.sha256(next(numbers).to_bytes(8)).digest() for _ in range(count)]


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def compare(measure: str, pairs: list[tuple[float, float]], at_least: bool, target: float) -> Figure:
    """Divides the first time of each pair by the second."""
    detail = " and ".join(f"{statistics.median(side) * 1e6:.0f} us" for side in zip(*pairs, strict=True))
    return Figure(measure, statistics.median(a / b for a, b in pairs), at_least, target, detail)


def copies(cache: tensorferry.Cache, rounds: int) -> Iterator[Figure]:
    shape = ROTATION, BLOCKS, BLOCK_SIZE
    sources = np.frombuffer(np.random.default_rng(0).bytes(int(np.prod(shape))), np.uint8).reshape(shape)
    targets, plain = sources.copy(), sources.copy()
    values, into = ([[{"kv": block} for block in batch] for batch in side] for side in (sources, targets))
    stored: list[list[bytes]] = []

    def get(keys: list[bytes], turn: int) -> None:
        with cache.get(keys) as entries:
            if len(entries) != BLOCKS:
                raise RuntimeError("the cache has lost entries")
            entries.copy_into(into[turn])

    puts, gets = [], []
    for number in range(3 * ROTATION + rounds):  # the cache is full, and evicts, before the rounds that count
        turn, older = number % ROTATION, max(number - 3, 0)
        stored.append(fresh_keys(BLOCKS))
        copy = timed(np.copyto, plain[turn], sources[(turn + 2) % ROTATION])
        puts.append((copy, timed(cache.put, dict(zip(stored[-1], values[turn], strict=True)))))
        gets.append((copy, timed(get, stored[older], turn)))
        if not np.array_equal(targets[turn].view("u8"), sources[older % ROTATION].view("u8")):
            raise RuntimeError("the cache gave other bytes than were put")
    yield compare("put of 512 x 64 KiB / a plain copy", puts[-rounds:], True, 0.8)
    yield compare("get of 512 x 64 KiB / a plain copy", gets[-rounds:], True, 0.8)


def fill(cache: tensorferry.Cache, count: int) -> list[bytes]:
    """Puts small entries of one tensor, and returns their keys."""
    value, keys = {"x": np.zeros(16, np.float32)}, fresh_keys(count)
    for start in range(0, count, KEYS):
        cache.put(dict.fromkeys(keys[start : start + KEYS], value))
    return keys


def heap(client: tensorferry.Client) -> int:
    """Returns the bytes of the worker's heap, after a collection."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{client.status()['http']}/debug/pprof/heap?gc=1&debug=1") as profile:
        return int(re.findall(r"# HeapAlloc = (\d+)", profile.read().decode())[0])


def lookups(few: tensorferry.Client, many: tensorferry.Client, entries: int, rounds: int) -> Iterator[Figure]:
    small, large, before = few.cache("few"), many.cache("many"), heap(many)
    small_keys, large_keys = fill(small, KEYS), fill(large, entries)
    each = (heap(many) - before) / entries
    prefix, scattered = large_keys[entries // 2 :][:KEYS], large_keys[:: entries // KEYS][:KEYS]
    token = {"x": np.zeros(1, np.int64)}

    def round_trip() -> None:
        few.send("token", token)
        few.recv("token").close()

    def match(cache: tensorferry.Cache, keys: list[bytes]) -> None:
        if cache.match(keys) != KEYS:
            raise RuntimeError("the cache has lost entries")

    def typical(function: Callable[..., object], *arguments: object) -> float:
        return statistics.median(timed(function, *arguments) for _ in range(50))

    matches = (small, small_keys), (large, prefix), (large, scattered)
    times = [(typical(round_trip), *(typical(match, *one) for one in matches)) for _ in range(rounds)]
    yield compare("match of 1,024 keys / a token's send and recv", [(t[1], t[0]) for t in times], False, 10)
    yield compare(f"match among {entries:,} entries / among 1,024", [(t[2], t[1]) for t in times], False, 1.5)
    yield compare("the same, with keys that were put far apart", [(t[3], t[1]) for t in times], False, 1.5)
    yield Figure("bytes of heap for an entry of one tensor", each, False, 400, "with a key of 32 bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--quick", action="store_true", help="take fewer rounds, and 50,000 entries")
    args = parser.parse_args()
    rounds, entries = (3, 50_000) if args.quick else (41, 1_000_000)
    workers = tensorferry.testing.workers("few", arena="512MiB", flags=["--segment", "256MiB"])
    with workers as pool, pool.connect("few") as few:
        figures = list(copies(few.cache("blocks"), rounds))
        few.cache("blocks").clear()
        pool.start("many", "--http", "127.0.0.1:0", "--pprof")
        with pool.connect("many") as many:
            figures += lookups(few, many, entries, rounds)
    if args.json:
        print(json.dumps([figure._asdict() for figure in figures], indent=2))
        return
    for f in figures:
        met = f.value >= f.target if f.at_least else f.value <= f.target
        target = f"{'>=' if f.at_least else '<='} {f.target}"
        print(f"{f.measure:<48}{f.value:>8.2f}  {target:<8}{'met' if met else 'MISSED':<8}{f.detail}")


if __name__ == "__main__":
    main()
