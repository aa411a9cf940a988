"""What the worker opens of a producer's memory, and for how long."""

import subprocess
import sys
from pathlib import Path

import pytest
from gpu_rig import MIB, WAIT_LIMIT, await_empty, eventually, imports, noise, round_trip, warnings

import tensorferry


def producer(program):
    prelude = "from gpu_rig import *; import tensorferry; cuda, a = Cuda(), tensorferry.connect('a')\n"
    command = [sys.executable, "-c", prelude + program]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_only_the_export_buffer_is_imported_and_only_until_the_client_closes(rig):
    a, x = rig.a, rig.cuda.tensor(noise(4, MIB))
    for i in range(4):
        round_trip(a, {"x": x[i]})
    assert imports(a) == 1 and not warnings(a).count("itself")

    a.send("a/in", {"x": x})
    view, watcher = a.recv("in")["x"], rig.pool.connect("a")
    a.close()  # the view keeps the socket open
    eventually(lambda: imports(watcher) == 0)
    assert (view == x.host).all()


@pytest.mark.parametrize("block", [True, False])
def test_memory_that_was_sent_can_go_back_to_the_driver_at_once(rig, block):
    """That is how torch recovers when it runs out of memory."""
    a, cuda = rig.a, rig.cuda
    round_trip(a, {"warm": cuda.tensor(noise(8))})
    most = cuda.free_bytes() * 2 // 3
    for _ in range(3):
        x = cuda.tensor(noise(4 * MIB), allocation=most)
        round_trip(a, {"x": x}, block=block)
        x.free()


def test_a_killed_producer_leaves_nothing_behind(rig):
    a, x = rig.a, rig.cuda.tensor(noise(MIB))
    round_trip(a, {"x": x})
    free = rig.cuda.free_bytes()
    with producer(
        "x, stream = cuda.tensor(noise(MIB)), cuda.stream()\n"
        "round_trip(a, {'x': x})\n"
        "cuda.stall(stream, FOR_EVER)\n"
        "a.send('a/in', {'x': x, 'small': x[:9]}, stream=stream, block=False)\n"
        "print(flush=True); input()"
    ) as process:
        process.stdout.readline()
        eventually(lambda: a.status()["arena"]["used_bytes"] >= MIB)
        assert imports(a) == 2 and rig.cuda.free_bytes() < free - 128 * MIB
        process.kill()
    await_empty(a)
    eventually(lambda: imports(a) == 1 and rig.cuda.free_bytes() > free - 32 * MIB)
    round_trip(a, {"x": x})


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_program_that_ends_without_closing_still_sends(rig, device):
    a = rig.start("a", "--device", device)
    with producer(
        "x, stream = cuda.tensor(noise(MIB)), cuda.stream()\n"
        "cuda.stall(stream, 0.1, x, 7)\n"
        "for _ in range(20): a.send('a/in', {'x': x, 'strided': x[:99:2]}, stream=stream, block=False)"
    ) as process:
        assert process.wait(WAIT_LIMIT) == 0
    for _ in range(20):
        with a.recv("in", timeout=0) as got:
            assert (got["x"] == 7).all() and (got["strided"] == 7).all()
    eventually(lambda: imports(a) == 0)


@pytest.mark.fake(exclusive=1)
@pytest.mark.parametrize("device", ["cuda:0", "auto"])
def test_an_exclusive_gpu_is_left_to_the_model(rig, device):
    rig.pool.start("a", "--device", device)
    x = rig.cuda.tensor(noise(300, 1000))  # which needs the GPU's one context
    with tensorferry.connect(device="cuda:0") as a:
        round_trip(a, {"x": x, "strided": x[:, ::3]})
        assert "exclusive-process mode" in warnings(a)
        assert a.status()["device"]["copy_path"] == "client"
