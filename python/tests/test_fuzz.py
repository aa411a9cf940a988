"""Random input for what the compiled module parses: a worker's frames, and tensors' layouts.

The seed is fixed. With TENSORFERRY_FUZZ_SECONDS each test runs for that long, from a new seed.
"""

import contextlib
import itertools
import os
import random
import socket
import struct
import time

import numpy as np
import pytest

import tensorferry
from tensorferry import Blocks, Rows, _native
from tensorferry._io import greeting

SECONDS = float(os.environ.get("TENSORFERRY_FUZZ_SECONDS", "0"))
SEGMENT = 1 << 18
NUMBERS = [
    0,
    1,
    2,
    3,
    4,
    5,
    64,
    255,
    4096,
    SEGMENT - 1,
    SEGMENT,
    1 << 31,
    1 << 32,
    (1 << 63) - 1,
    1 << 63,
    (1 << 64) - 1,
]


def rounds(count):
    """Yields a generator for each round. The seeds count up from the one that it prints."""
    first, end = (random.getrandbits(40), time.monotonic() + SECONDS) if SECONDS else (0, 0)
    os.write(2, b"first seed: %d\n" % first)
    for seed in itertools.count(first):
        if time.monotonic() >= end and seed - first >= count:
            print(seed - first, "rounds")
            return
        yield random.Random(seed)


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


def delivery(ident, source=0):
    table = b"x\xffy\xff", words(12 | 2 << 8, 2, 3, 2 | 1 << 8, 70_000)
    return [ident, *table, words(1, 0, 1, 64), {"a": "b"}, False, source, 7]


def brief(ident, known):
    """Returns a delivery with one place, which fills a slot for its table or names that slot."""
    _, names, specs, _, *rest = delivery(ident)
    return [ident, *((b"", b"\x03") if known else (names, specs + b"\x03")), words(1, 128), *rest]


def script():
    """Returns right answers to the requests of `converse`, each with whether it takes a file."""
    return [
        (True, [5, 0, 1, SEGMENT, True]),
        (True, [5, 0, 1, SEGMENT, False]),
        (True, [7, 5, "peer", 9]),
        (True, [5, 5, 1, SEGMENT, False]),
        (False, [23, 1, [delivery(11), delivery(12, 5), brief(15, False), brief(16, True)], ""]),
        (False, [14, 2, words(1, 4096, 1, 8192), 0]),
        (False, [18, 9, 1, 1 << 17, 4096]),
        (False, [14, 3, words(1, 512), 13]),
        (False, [54, 4, 1, 0, [], [], [[delivery(14), [0, 0, 0], 0, False], [[0], [1, 2, 3], 0, False]]]),
        (False, [17, 2, 1, None, [[1, True, ["lost", "why"]]]]),
        (False, [17, 2, 2, ["full", "why"], []]),
        (False, [10, 5, None, 1, b"{}"]),
        (False, [6, 5, 1]),
        (False, [8, 5]),
        (False, [19]),
    ]


def damage_bytes(chance, data):
    data = bytearray(data)
    at = chance.randrange(len(data) + 1)
    if chance.random() < 0.4:
        data[at // 8 * 8 : at // 8 * 8 + 8] = words(chance.choice(NUMBERS))
    else:
        data[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
    return bytes(data)


def damage(chance, value):
    if isinstance(value, list) and value and chance.random() < 0.9:
        at = chance.randrange(len(value))
        items = [damage(chance, value[at])] if chance.random() < 0.85 else [value[at]] * chance.choice([0, 2])
        return value[:at] + items + value[at + 1 :]
    if isinstance(value, bytes) and chance.random() < 0.9:
        return damage_bytes(chance, value)
    if isinstance(value, int) and chance.random() < 0.8:
        return chance.choice(NUMBERS + [chance.randrange(80)])
    return chance.choice([None, True, 1, "", "text", b"", [], [[]], {}, ["a", "b"], delivery(20)])


def converse(directory, listener, memory, chance, faults):
    """Plays the script with some faults, uses whatever came of it, and returns how many calls succeeded."""
    connection = greeting.dial(directory, "w")
    sent = {"a": np.ones(9), "b": np.ones((300, 300), np.uint8).T}
    with listener.accept()[0] as worker, contextlib.ExitStack() as cleanup:
        cleanup.callback(connection.hang_up)
        passes = connection.call(None, 21, "channel", 2)
        send = connection.send(None, None, False, None, ["w/a", "w/b"], sent, None, None, None, None)
        space, stream, reply = (
            connection.reserve(None, {"r": (99, "U8")}),
            connection.inbox(),
            connection.call(None, 11),
        )

        frames = script()
        for at in chance.choices(range(len(frames)), k=faults):
            if chance.random() < 0.15:
                frames.insert(chance.randrange(len(frames)), frames[at])
            else:
                frames[at] = frames[at][0], damage(chance, frames[at][1])
        for has_file, fields in frames:
            body = _native.encode(*fields) if isinstance(fields, list) else b""
            if faults and chance.random() < 0.02:
                body = damage_bytes(chance, body)
            socket.send_fds(worker, [struct.pack("<IB", len(body), has_file) + body], [memory] * has_file)
            stream.peek(0)
            send.wait(0, 0)
            if body.startswith(b"\x94\x0e\x02"):  # the send has its places, so let it copy
                send.wait(0, 0.01 if faults else 20)

        def read(received):
            for view in received.values():
                view.tobytes()
            received._private_bytes(next(iter(received), "x"))[:] = 1

        uses = [
            lambda: passes.peek(0) and [read(one) for one in passes.passes(None)],
            lambda: space.peek(0) is not None and space.reservation(None).raw("r").fill(1) is None,
            lambda: reply.peek(0) and reply.reply(),
            lambda: stream.get(0),
            lambda: send.error(1) and send.error(2),
            lambda: connection.send(None, None, False, None, "w/a", {"x": b"x"}, None, None, None, None),
        ]
        succeeded = 0
        for use in uses:
            with contextlib.suppress(tensorferry.Error, ValueError):  # NumPy refuses some shapes
                succeeded += bool(use())
        connection.hang_up()
        send.wait(0, 20)  # for its copy to end
        return succeeded


def test_no_frame_crashes_the_client(tmp_path):
    memory = os.open(tmp_path / "segment", os.O_RDWR | os.O_CREAT)
    os.ftruncate(memory, SEGMENT)
    with open(memory), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "w.sock"))
        listener.listen()
        assert converse(str(tmp_path), listener, memory, random.Random(0), faults=0) == 6
        results = {
            converse(str(tmp_path), listener, memory, chance, chance.randint(1, 3)) for chance in rounds(1500)
        }
    assert len(results) > 3, "the faults should end conversations at many points"


def test_no_bytes_crash_the_decoder():
    bodies = [_native.encode(*fields) for _, fields in script()]
    bodies += [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdd\x00\x01\x00\x00" * 30 + bytes(1 << 16)]
    decoded = 0
    for chance in rounds(20_000):
        body = chance.choice(bodies)
        for _ in range(chance.randrange(3)):
            body = damage_bytes(chance, body)
        with contextlib.suppress(tensorferry.Error):
            decoded += isinstance(_native.decode(body), tuple)
    assert decoded > 1000


def random_view(chance, array):
    array = array.transpose(chance.sample(range(array.ndim), array.ndim)) if chance.random() < 0.5 else array
    cuts = [slice(chance.randrange(2), None, chance.choice([1, 1, 1, 2, -1])) for _ in array.shape]
    return array[(*cuts, ...)]


@pytest.mark.parametrize("longest", [5, 40])
def test_any_layout_arrives_as_numpy_reads_it(a, longest):
    for chance in rounds(400 if longest == 5 else 100):
        shape = [chance.randint(1, longest) for _ in range(chance.randrange(8 if longest == 5 else 5))]
        dtype = np.dtype(chance.choice(["u1", "u2", "u4"] + ["u8"] * (longest == 5)))
        if np.prod(shape) * dtype.itemsize > 3 << 20:
            continue
        whole = np.frombuffer(chance.randbytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
        blank, state = np.zeros_like(whole), chance.getstate()
        source = random_view(chance, whole)
        chance.setstate(state)
        target = random_view(chance, blank)
        tensors, targets, want = {"x": source}, {"x": target}, source
        if source.ndim and chance.random() < 0.4:
            dim = chance.randrange(source.ndim)
            ids = chance.sample(range(source.shape[dim]), chance.randint(0, source.shape[dim]))
            tensors, targets = {"x": Blocks(source, ids, dim)}, {"x": Blocks(target, ids, dim)}
            want = source.take(np.array(ids, int), dim)
        rows = {"row": Rows(source)} if source.ndim else {}
        a.send("a/in", tensors | rows, block=chance.random() < 0.5)
        with a.recv("in", timeout=20) as p:
            assert np.array_equal(p["x"], want)
            assert all(np.array_equal(p[f"row.{i}"], source[i]) for i in range(len(p) - 1))
            p.copy_into(targets)
        assert np.count_nonzero(blank) == np.count_nonzero(want) and np.all((blank == whole) | (blank == 0))
