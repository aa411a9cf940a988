"""When a source is read, and what becomes of a send whose event is slow."""

import contextlib
import os
import signal
import threading
import weakref

import numpy as np
import pytest
from gpu_rig import (
    FOR_EVER,
    KIB,
    MIB,
    ON_REAL_DRIVER,
    WAIT_LIMIT,
    await_empty,
    eventually,
    expect,
    noise,
    round_trip,
)

import tensorferry

WORKERS = pytest.mark.parametrize("device", ["cuda:0", "cpu"])


def passes_of(x):
    """Returns a pass for each way of packing."""
    return [{"dense": x}, {str(i): x[i, :100] for i in range(256)}, {"strided": x[:, ::64]}]


@WORKERS
def test_readers_see_what_a_slow_kernel_wrote(rig, device):
    a, cuda, x = rig.start("a", "--device", device), rig.cuda, rig.cuda.tensor(noise(256, KIB))
    passes, side, idle = passes_of(x), cuda.stream(), cuda.stream()

    def is_final(tensors, value, seconds, working, told):
        cuda.stall(working, seconds, x, value)
        a.send("a/in", tensors, stream=told, timeout=WAIT_LIMIT)
        with a.recv("in", timeout=WAIT_LIMIT) as got:
            return all((view == value).all() for view in got.values())

    for i in range(1000 if ON_REAL_DRIVER and device != "cpu" else 60):
        working, told = (0, None) if i % 10 == 9 else (side, side)
        assert is_final(passes[i % 3], i % 200, 0.001, working, told), i

    cuda.stall(side, FOR_EVER)
    for tensors in passes:
        assert not is_final(tensors, 255, 0, side, idle), "without ordering, the bytes must be stale"


@WORKERS
def test_a_dropped_source_lives_until_it_has_been_read_and_no_longer(rig, device):
    a, cuda, stream = rig.start("a", "--device", device), rig.cuda, rig.cuda.stream()
    for i in range(3):
        x = cuda.tensor(noise(256, KIB))
        tensors = passes_of(x)[i]
        want = {name: tensor.host for name, tensor in tensors.items()}
        # A caching allocator hands the memory to its next user as soon as the tensor has gone.
        reused = weakref.finalize(next(iter(tensors.values())), cuda.write, x.base, np.zeros_like(x.whole))
        cuda.stall(stream, 0.05)
        transfer = a.send("a/in", tensors, stream=stream, block=False)
        del x, tensors
        transfer.staged.result(WAIT_LIMIT)
        eventually(lambda reused=reused: not reused.alive)
        expect(a, want)


@WORKERS
def test_a_send_that_waits_for_room_does_not_keep_its_source(rig, device):
    a, cuda, stream = rig.start("a", "--device", device, "--channel-limit", "1"), rig.cuda, rig.cuda.stream()
    x = cuda.tensor(noise(256, KIB))
    a.send("a/in", {"x": x})
    source = x[1:]
    cuda.stall(stream, 0.5)
    transfer, kept = a.send("a/in", {"x": source}, stream=stream, block=False), weakref.ref(source)
    del source
    with pytest.raises(tensorferry.Timeout):
        a.release_device_memory(timeout=0.01)
    assert kept() is not None
    a.release_device_memory(timeout=WAIT_LIMIT)
    eventually(lambda: kept() is None)
    assert not transfer.staged.done()
    expect(a, {"x": x})
    expect(a, {"x": x[1:]})


def test_a_slow_event_holds_up_no_other_pass(rig):
    a, cuda, x = rig.a, rig.cuda, rig.cuda.tensor(noise(256, KIB))
    other, slow, quick = rig.pool.connect("a"), cuda.stream(), cuda.stream()
    for tensors in passes_of(x):
        round_trip(a, tensors)
    cuda.stall(slow, FOR_EVER)
    stuck = [other.send("a/in", {"x": x}, stream=slow, block=False)]
    stuck.append(a.send("a/elsewhere", {"x": x}, stream=slow, block=False))
    for tensors in passes_of(x):
        round_trip(a, tensors, stream=quick)
    for transfer in stuck:
        assert not transfer.staged.done()
        transfer.cancel()


@contextlib.contextmanager
def stopped(rig):
    os.kill(rig.pool.pid("a"), signal.SIGSTOP)
    os.waitid(os.P_PID, rig.pool.pid("a"), os.WSTOPPED | os.WNOWAIT)
    try:
        yield
    finally:
        os.kill(rig.pool.pid("a"), signal.SIGCONT)


@WORKERS
@pytest.mark.parametrize("rows", [300, 130 * KIB], ids=["whole", "in pieces"])
def test_later_work_on_the_stream_never_changes_what_arrives(rig, device, rows):
    """Each step writes the same memory, as the replay of a CUDA graph does, and the worker is late."""
    a, cuda = rig.start("a", "--device", device, "--arena", "512MiB"), rig.cuda
    x, stream = cuda.tensor(noise(rows, KIB)), cuda.stream()
    for first in 1, 4:  # the client's first sends, and later ones
        with stopped(rig):
            for step in range(first, first + 3):
                cuda.stall(stream, 0.001, x, step)
                a.send("a/in", {"dense": x, "strided": x[:300, ::64]}, stream=stream, block=False)
            cuda.stall(stream, 0, x, 255)
            cuda.sync(stream)
        for step in range(first, first + 3):
            with a.recv("in", timeout=WAIT_LIMIT) as got:
                assert all((view == step).all() for view in got.values())


@pytest.mark.fake(
    slow="cuModuleLoadData,cuMemHostAlloc,cuMemAlloc_v2,cuIpcOpenMemHandle_v2", pageable_waits=1
)
@WORKERS
def test_the_first_send_leaves_all_that_is_slow_to_other_threads(rig, device):
    a, cuda = rig.start("a", "--device", device), rig.cuda
    x, stream = cuda.tensor(noise(256, KIB)), cuda.stream()
    calls, tensors = rig.spy(main_thread=True), {"dense": x, "strided": x[::-2, 3::5]}
    cuda.stall(stream, 1)
    with stopped(rig):
        transfer = a.send("a/in", tensors, stream=stream, block=False)
        assert calls["cuLaunchKernel"] == 1, "the stall is the only kernel, so it did not wait for ours"
    assert cuda.is_busy(stream)
    expect(a, tensors)
    assert transfer.done.exception(WAIT_LIMIT) is None
    assert not calls.called() & {
        "cuModuleLoadData",
        "cuMemHostAlloc",
        "cuMemAlloc_v2",
        "cuMemHostRegister_v2",
    }


def test_pieces_do_not_wait_for_what_the_producer_queues_later(rig):
    a, cuda, stream = rig.start("a", "--arena", "256MiB"), rig.cuda, rig.cuda.stream()
    x = cuda.tensor(noise(130 * MIB))
    round_trip(a, {"warm": x[:8]})
    cuda.stall(stream, 0.1, x, 7)
    transfer = a.send("a/in", {"x": x}, stream=stream, block=False)
    cuda.stall(stream, FOR_EVER)
    transfer.accepted.result(WAIT_LIMIT)
    expect(a, {"x": np.full_like(x.host, 7)})


@WORKERS
def test_giving_up_during_the_wait_publishes_nothing(rig, device):
    a, cuda, stream = rig.start("a", "--device", device), rig.cuda, rig.cuda.stream()
    x, closing, idle = cuda.tensor(noise(256, KIB)), rig.pool.connect("a"), cuda.stream()
    for tensors in passes_of(x):
        round_trip(a, tensors)
    cuda.stall(stream, FOR_EVER)
    for tensors in {"direct": x}, {"small": x[0], "host": noise(MIB)}:
        with pytest.raises(tensorferry.Timeout):
            a.send("a/in", tensors, stream=stream, timeout=0.05)
        transfer = a.publish("key", tensors, stream=stream, block=False)
        eventually(lambda: a.status()["arena"]["used_bytes"])
        transfer.cancel()
        with pytest.raises(tensorferry.CancelledError):
            transfer.staged.result(WAIT_LIMIT)
        await_empty(a)

    transfer = closing.send("a/in", {"x": x}, stream=stream, block=False)
    eventually(lambda: a.status()["arena"]["used_bytes"])
    closing.close(timeout=0)
    with pytest.raises(tensorferry.ClosedError):
        transfer.staged.result(WAIT_LIMIT)
    await_empty(a)
    assert cuda.is_busy(stream) and not a.status()["keys"]
    round_trip(a, {"next": x}, stream=idle)


def test_a_send_that_ends_early_gives_back_its_source(rig):
    a, cuda, stream = rig.a, rig.cuda, rig.cuda.stream()
    x = cuda.tensor(noise(256, KIB))
    round_trip(a, {"warm": x[0]})

    def begin(to, **options):
        source = x[0]
        cuda.stall(stream, 0.3)
        return a.send(to, {"x": source}, stream=stream, block=False, **options), weakref.ref(source)

    def ends_with(kind, transfer, source):
        assert isinstance(transfer.staged.exception(WAIT_LIMIT), kind)
        eventually(lambda: source() is None)

    ends_with(tensorferry.Timeout, *begin("a/in", timeout=0.01))
    ends_with(tensorferry.InvalidError, *begin("no such/address"))
    begun = begin("a/in")
    rig.pool.kill("a")
    ends_with(tensorferry.WorkerLostError, *begun)
    rig.start("a")
    round_trip(a, {"direct": x, "small": x[0]})


@pytest.mark.parametrize(("count", "size"), [(40, 4 * MIB), (1100, 64)], ids=["bytes", "events"])
def test_sends_that_wait_on_a_full_channel_can_exhaust_the_buffer(rig, count, size):
    a, x = rig.start("a", "--channel-limit", "1"), rig.cuda.tensor(noise(count, size))
    round_trip(a, {"warm": x[0]})
    transfers = [a.send("a/full", {"x": x[i]}, block=False) for i in range(count)]
    eventually(lambda: a.status()["waiting_sends"] == count - 1)
    round_trip(a, {"small": x[3], "strided": x[:, 1:9]})
    transfers.pop().cancel()
    for i in range(count - 1):
        expect(a, {"x": x[i]}, "full")
    for transfer in transfers:
        transfer.done.result(WAIT_LIMIT)
    await_empty(a)


@WORKERS
@pytest.mark.parametrize("_", ["plain", pytest.param("interleaved", marks=pytest.mark.fake(interleave=1))])
def test_threads_share_a_client_and_the_buffer(rig, device, _):
    a, cuda = rig.start("a", "--device", device), rig.cuda

    def produce(name):
        stream, x = cuda.stream(), cuda.tensor(noise(300, KIB))
        for i in range(30):
            tensors = {"strided": x[: 10 * i, 1:], "direct": x, "small": x[i]}
            a.send(f"a/{name}", tensors, stream=stream, timeout=WAIT_LIMIT)
            expect(a, tensors, name)

    threads = [threading.Thread(target=produce, args=[name]) for name in "wxyz"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    await_empty(a)


def test_a_callback_may_send_without_blocking(rig):
    a, x = rig.a, rig.cuda.tensor(noise(MIB))
    a.send("a/in", {"x": x}).done.add_done_callback(lambda _: a.send("a/in", {"again": x}, block=False))
    expect(a, {"x": x})
    expect(a, {"again": x})
