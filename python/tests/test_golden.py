"""The client against the frames and constants that internal/wire/golden_test.go writes."""

import json
import os
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import WAIT_LIMIT

import tensorferry
from tensorferry import _errors, _native
from tensorferry._protocol import frames
from tensorferry._tensors.dtypes import DTYPES

GOLDEN = Path(__file__).resolve().parents[2] / "internal/wire/testdata/golden.jsonl"
LINES = [
    json.loads(line, object_hook=lambda o: bytes.fromhex(o["bin"]) if "bin" in o else o)
    for line in GOLDEN.read_text(encoding="utf-8").splitlines()
]
HEADER = struct.Struct("<IB")  # the length, and how many file descriptors the frame takes
FRAMES = {line["frame"]: line for line in LINES if "frame" in line}


def plain(value):
    """Tells flags from numbers, and drops a record's last fields while they are zero, as a writer may."""
    if not isinstance(value, (list, tuple)):
        return type(value), value
    value = list(value)
    while len(value) > 1 and not value[-1]:
        value.pop()
    return [plain(field) for field in value]


def test_constants():
    golden = {name: value for line in LINES for name, value in line.get("constants", {}).items()}
    for line in FRAMES.values():
        golden[re.sub("(?<=.)(?=[A-Z])", "_", line["kind"]).upper()] = line["values"][0]
    ours = {name: value for name, value in vars(frames).items() if type(value) is int}
    compiled = c_constants(GOLDEN.parents[3] / "python/native/wire.h")
    assert all(ours.get(name, value) == value for name, value in compiled.items())
    ours |= compiled
    assert set(ours) - set(golden) == {"NO_ANSWER", "STAGED", "STEPS", "HEADER_SIZE", "NAME_END"}
    assert {name: ours.get(name) for name in golden} == golden


def c_constants(path):
    found, source = {}, re.sub("//.*", "", path.read_text())
    for body in re.findall(r"enum \{(.*?)\}", source, re.DOTALL):
        value = -1
        for name, expression in re.findall(r"([A-Z_]+)(?: = ([^,]+))?", body):
            found[name] = value = eval(expression) if expression else value + 1
    return found


def test_dtypes():
    assert [list(dtype[:3]) for dtype in DTYPES] == [line["dtype"] for line in LINES if "dtype" in line]


def test_error_codes():
    (codes,) = [line["codes"] for line in LINES if "codes" in line]
    assert set(_errors._KINDS) == set(codes) - {"stale", "busy", "wrong_worker", "internal"}  # plain Errors


def test_codec():
    for label, line in FRAMES.items():
        body = bytes.fromhex(line["hex"])
        assert plain(_native.decode(body)) == plain(line["values"]), label
        assert _native.encode(*line["values"]) == body, label


class Worker:
    """Says golden frames to one client, and checks what it answers."""

    def __init__(self, path, played):
        self._played = played
        self._listener = self._socket = socket.socket(socket.AF_UNIX)
        self._listener.settimeout(WAIT_LIMIT)
        self._listener.bind(path)
        self._listener.listen()

    def greet(self, hello="hello"):
        with self._listener:
            self._socket, _ = self._listener.accept()
        self._socket.settimeout(WAIT_LIMIT)
        self.expect(hello)
        self.say("welcome")

    def say(self, *labels, files=()):
        for label in labels:
            body = bytes.fromhex(FRAMES[label]["hex"])
            socket.send_fds(self._socket, [HEADER.pack(len(body), len(files)) + body], files)
        self._played.update(labels)

    def expect(self, *labels):
        for label in labels:
            size, _ = HEADER.unpack(self._socket.recv(HEADER.size))
            assert plain(_native.decode(self._socket.recv(size))) == plain(FRAMES[label]["values"]), label
        self._played.update(labels)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()


def test_conversation(pool, monkeypatch):
    played, memory, pipe = set(), os.open(f"{pool.dir}/segment", os.O_RDWR | os.O_CREAT), os.pipe()
    os.ftruncate(memory, 8192)
    try:
        with (
            monkeypatch.context() as patch,
            ThreadPoolExecutor(1) as thread,
            Worker(f"{pool.dir}/a.sock", played) as a,
            Worker(f"{pool.dir}/b.sock", played) as b,
        ):
            patch.setattr(os, "getpid", lambda: 4242)
            call = thread.submit(tensorferry.connect, "b", name="golden")
            b.greet()
            client = call.result()
            assert client._session.current.gpu == "GPU-1"
            asking(client, b, thread)
            sending(client, b, memory)
            reserving(client, b, thread, memory)
            receiving(client, b, a, thread, memory, pipe[1])
    finally:
        for fd in memory, *pipe:
            os.close(fd)
    # The frames from "import" on are of GPUs, events and graphs, whose tests have a real worker.
    assert played == set(list(FRAMES)[: list(FRAMES).index("import")])


def asking(client, b, thread):
    call = thread.submit(client.status)
    b.expect("inspect")
    b.say("status")
    assert call.result() == {"name": "b"}
    call = thread.submit(client.purge, "b/inbox")
    b.expect("purge")
    b.say("purged")
    assert call.result() == 3
    call = thread.submit(client.drop, "b/kv")
    b.expect("drop")
    b.say("no key")
    with pytest.raises(tensorferry.NotFoundError, match="^no such key$"):
        call.result()


def sending(client, b, memory):
    values = np.arange(9, dtype=np.int16).reshape(3, 1, 3)
    tensors = {"x": values[0], "é": tensorferry.Rows(values[1:])}
    message = tensorferry.Message(["b/inbox", "c/inbox"], tensors, {"request": "7"}, ttl=1.5, key="kv")
    transfer = client.send_batch([message], timeout=0, block=False)
    b.expect("send")
    b.say("writable segment", files=[memory])
    b.say("reserved")
    b.expect("commit")
    assert os.pread(memory, 6, 64) + os.pread(memory, 12, 256) == values.tobytes()
    b.say("lend", "accepted")
    transfer.accepted.result(WAIT_LIMIT)
    transfer.cancel()
    b.expect("cancel")
    b.say("done")
    assert [(o.to, o.result, type(o.error)) for o in transfer.done.exception(WAIT_LIMIT).outcomes] == [
        ("b/inbox", "ok", type(None)),
        ("c/inbox", "unknown", tensorferry.WorkerLostError),
        ("b/kv", "failed", tensorferry.ExpiredError),
    ]

    transfer = client.send("b/inbox", {"x": np.float32([1, 2])}, block=False)
    b.expect("send in lease")
    assert os.pread(memory, 8, 4096) == np.float32([1, 2]).tobytes()
    b.say("refused", "recall")
    b.expect("return")
    with pytest.raises(tensorferry.InvalidError, match="not so"):
        transfer.accepted.result(WAIT_LIMIT)


def reserving(client, b, thread, memory):
    call = thread.submit(client.reserve, {"x": (2, "F32")})
    b.expect("reserve")
    b.say("reservation")
    view = call.result()["x"]
    view[:] = 3, 4
    assert os.pread(memory, 8, 512) == view.tobytes()
    transfer = call.result().send("b/inbox", timeout=0.001, block=False)
    b.expect("send reservation", "give up")
    b.say("full")
    assert isinstance(transfer.done.exception(WAIT_LIMIT), tensorferry.FullError)
    del view
    b.expect("release reservation")

    call = thread.submit(client.reserve, {"x": (2, "F32")})
    b.expect("reserve again")
    b.say("second reservation")
    call.result().abort()
    b.expect("abort", "release aborted")


def receiving(client, b, a, thread, memory, pipe):
    os.pwrite(memory, b"\x05\x06", 2048)
    call = thread.submit(client.recv_many, "inbox", 2)
    b.expect("recv")
    b.say("source", files=[pipe])
    b.say("peer's segment", files=[memory])
    b.say("deliver")
    first, second = call.result()
    assert (list(first), first.metadata, first.redelivered) == (["x", "y"], {"request": "7"}, True)
    assert (list(second), second.metadata, second.redelivered) == ([], {}, False)
    assert first["y"].tolist() == [[5], [6]]
    second.fail("why")
    second.close()
    first.release("x")
    first.requeue()
    b.expect("fail", "release all", "release one", "requeue")

    b.say("other source", files=[pipe])
    b.say("retire", "source gone", "unwanted")
    b.expect("undo")
    client._session.current.post(*FRAMES["note"]["values"])
    call = thread.submit(client.fetch, "a/kv", ["x"], wait=True)
    b.expect("note", "fetch")

    b.say("bye")
    b.expect("leave")
    with pytest.raises(tensorferry.WorkerLostError, match="it is stopping"):
        call.result()
    a.greet("hello to the owner")
    a.expect("adopt")
    a.say("adopted")
    first.close()
    a.expect("release adopted")
