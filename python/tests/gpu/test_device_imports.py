"""How long the worker keeps a producer's memory open."""

import subprocess
import sys
from pathlib import Path

import pytest
from gpu_rig import (
    KIB,
    MIB,
    PATIENCE,
    await_empty,
    eventually,
    expect,
    imports,
    noise,
    round_trip,
    warnings,
)

from tensorferry import _imports


def producer(program):
    prelude = "from gpu_rig import *; import tensorferry; cuda, a = Cuda(), tensorferry.connect('a')\n"
    command = [sys.executable, "-c", prelude + program]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_imports_are_cached_until_released_idle_or_closed(rig, monkeypatch):
    a, x, calls = rig.a, rig.cuda.tensor(noise(4, MIB)), rig.spy()
    for i in range(4):
        round_trip(a, {"x": x[i]})
    assert (imports(a), calls["cuIpcGetMemHandle"], calls["cuIpcGetEventHandle"]) == (2, 2, 1)

    stream = rig.cuda.stream()
    rig.cuda.stall(stream, 0.3)
    a.send("a/in", {"x": x}, stream=stream, block=False)
    a.release_device_memory(timeout=PATIENCE)
    expect(a, {"x": x})
    a.release_device_memory(timeout=PATIENCE)
    assert imports(a) == 1

    monkeypatch.setattr(_imports, "_IDLE", 0.05)
    for _ in range(2):
        round_trip(a, {"x": x})
        eventually(lambda: imports(a) == 1)

    monkeypatch.undo()
    a.send("a/in", {"x": x})
    view, watcher = a.recv("in")["x"], rig.pool.connect("a")
    a.close()  # the view keeps the socket open
    eventually(lambda: imports(watcher) == 0)
    assert (view == x.host).all()


def test_reused_addresses_are_imported_again(rig):
    for sizes in [2, 2, 2], [2, 2, 2], [6], [2, 4], [4, 2]:
        tensors = {str(i): rig.cuda.tensor(noise(size * MIB)) for i, size in enumerate(sizes)}
        round_trip(rig.a, dict(reversed(tensors.items())))
        for tensor in tensors.values():
            tensor.free()
    assert "export buffer" not in warnings(rig.a)


def test_imports_are_bounded(rig):
    a, tensors = rig.start("a", "--arena", "128MiB"), [rig.cuda.tensor(noise(256 * KIB)) for _ in range(270)]
    for first in range(0, 140, 10):
        round_trip(a, {str(i): tensors[i] for i in range(first, first + 10)})
    eventually(lambda: imports(a) == 128 + 1)
    assert "export buffer" not in warnings(a)

    round_trip(a, {str(i): tensor for i, tensor in enumerate(tensors)})
    assert imports(a) == 256
    assert "256 allocations, which is the limit" in warnings(a)
    round_trip(a, {"one more": rig.cuda.tensor(noise(MIB))})
    eventually(lambda: imports(a) <= 128 + 1)


def test_a_killed_producer_leaves_nothing_behind(rig):
    a, x = rig.a, rig.cuda.tensor(noise(MIB))
    round_trip(a, {"x": x})
    free = rig.cuda.free_bytes()
    with producer(
        "x, stream = Tensor(cuda, cuda.make('cuMemAlloc_v2', 4 << 30), *[noise(MIB)] * 2), cuda.stream()\n"
        "cuda.stall(stream, FOR_EVER)\n"
        "a.send('a/in', {'x': x, 'small': x[:9]}, stream=stream, block=False)\n"
        "print(flush=True); input()"
    ) as process:
        process.stdout.readline()
        eventually(lambda: a.status()["arena"]["used_bytes"] >= MIB)
        assert imports(a) == 4 and rig.cuda.free_bytes() < free - (3 << 30)
        process.kill()
    await_empty(a)
    eventually(lambda: imports(a) == 2 and rig.cuda.free_bytes() > free - (1 << 30))
    round_trip(a, {"x": x})


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_program_that_ends_without_closing_still_sends(rig, device):
    a = rig.start("a", "--device", device)
    with producer(
        "x, stream = cuda.tensor(noise(MIB)), cuda.stream()\n"
        "cuda.stall(stream, 0.1, x, 7)\n"
        "for _ in range(20): a.send('a/in', {'x': x, 'strided': x[:99:2]}, stream=stream, block=False)"
    ) as process:
        assert process.wait(PATIENCE) == 0
    for _ in range(20):
        with a.recv("in", timeout=0) as got:
            assert (got["x"] == 7).all() and (got["strided"] == 7).all()
    eventually(lambda: imports(a) == 0)
