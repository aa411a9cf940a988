"""Several reading processes, each of which checks every tensor."""

import contextlib
import zlib

import numpy as np
from support import WAIT_LIMIT, expect_empty, python

from tensorferry import Rows

COUNT = 40_000

READER = f"""
import zlib
expected = 0
with tensorferry.connect("a") as a:
    channel = input()
    while expected < {COUNT}:
        with a.recv(channel, timeout={WAIT_LIMIT}) as p:
            for row in p.values():
                assert row[0] == expected and row[-1] == zlib.crc32(row[:-1]), (expected, row)
                expected += 1
print(expected)
"""


def test_four_readers_get_every_tensor_whole_once_and_in_order(a):
    random = np.random.default_rng(13)
    rows = random.integers(1 << 32, size=(COUNT, 32))
    rows[:, 0] = np.arange(COUNT)
    rows[:, -1] = [zlib.crc32(row[:-1]) for row in rows]
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(python(READER)) for _ in range(4)]
        for i, reader in enumerate(readers):
            print(f"r{i}", file=reader.stdin, flush=True)
        for part in np.split(rows, np.sort(random.choice(np.arange(1, COUNT), 500, replace=False))):
            a.send([f"a/r{i}" for i in range(4)], {"x": Rows(part)}, timeout=WAIT_LIMIT)
        for reader in readers:
            assert reader.communicate(timeout=2 * WAIT_LIMIT) == (f"{COUNT}\n", "")
    expect_empty(a)
