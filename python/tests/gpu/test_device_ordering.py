"""When a source is read, and what becomes of a send whose event is slow."""

import threading
import weakref

import numpy as np
import pytest
from gpu_rig import (
    FOR_EVER,
    KIB,
    MIB,
    ON_REAL_DRIVER,
    PATIENCE,
    await_empty,
    eventually,
    expect,
    noise,
    round_trip,
)

import tensorferry
from tensorferry import _gpu, _packing

WORKERS = pytest.mark.parametrize("device", ["cuda:0", "cpu"])


def passes_of(x):
    """Returns a pass for each way out of the GPU."""
    return [{"direct": x}, {str(i): x[i, :100] for i in range(256)}, {"strided": x[:, ::64]}]


@WORKERS
def test_readers_see_what_a_slow_kernel_wrote(rig, device):
    a, cuda, x = rig.start("a", "--device", device), rig.cuda, rig.cuda.tensor(noise(256, KIB))
    passes, side, idle = passes_of(x), cuda.stream(), cuda.stream()

    def is_final(tensors, value, seconds, working, told):
        cuda.stall(working, seconds, x, value)
        a.send("a/in", tensors, stream=told, timeout=PATIENCE)
        with a.recv("in", timeout=PATIENCE) as got:
            return all((view == value).all() for view in got.values())

    for i in range(1000 if ON_REAL_DRIVER and device != "cpu" else 60):
        working, told = (0, None) if i % 10 == 9 else (side, side)
        assert is_final(passes[i % 3], i % 200, 0.001, working, told), i

    cuda.stall(side, FOR_EVER)
    for tensors in passes:
        assert not is_final(tensors, 255, 0, side, idle), "without ordering, the bytes must be stale"


@WORKERS
def test_a_dropped_source_lives_until_it_is_staged_and_no_longer(rig, device):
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
        transfer.staged.result(PATIENCE)
        eventually(lambda reused=reused: not reused.alive)
        expect(a, want)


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


def test_refills_do_not_wait_for_what_the_producer_queues_later(rig, monkeypatch):
    monkeypatch.setattr(_packing, "SIZE", 64 * KIB)
    monkeypatch.setattr(_packing, "REFILL", 16 * KIB)
    cuda, stream = rig.cuda, rig.cuda.stream()
    x = cuda.tensor(noise(512, KIB))[:, 1:]
    round_trip(rig.a, {"warm": x})
    cuda.stall(stream, 0.1, x, 7)
    transfer = rig.a.send("a/in", {"x": x}, stream=stream, block=False)
    cuda.stall(stream, FOR_EVER)
    transfer.accepted.result(PATIENCE)
    expect(rig.a, {"x": np.full_like(x.host, 7)})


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
            transfer.staged.result(PATIENCE)
        await_empty(a)

    transfer = closing.send("a/in", {"x": x}, stream=stream, block=False)
    eventually(lambda: a.status()["arena"]["used_bytes"])
    closing.close(timeout=0)
    with pytest.raises(tensorferry.ClosedError):
        transfer.staged.result(PATIENCE)
    await_empty(a)
    assert cuda.is_busy(stream) and not a.status()["keys"]
    round_trip(a, {"next": x}, stream=idle)


def test_a_send_that_ends_early_gives_back_its_source_and_its_buffer(rig):
    a, cuda, stream = rig.a, rig.cuda, rig.cuda.stream()
    x = cuda.tensor(noise(256, KIB))
    round_trip(a, {"warm": x[0]})

    def begin(to, **options):
        source = x[0]
        cuda.stall(stream, 0.3)
        return a.send(to, {"x": source}, stream=stream, block=False, **options), weakref.ref(source)

    def ends_with(kind, transfer, source):
        assert isinstance(transfer.staged.exception(PATIENCE), kind)
        eventually(lambda: source() is None)
        assert not _packing.buffer_of(_gpu.get(0))._taken

    ends_with(tensorferry.Timeout, *begin("a/in", timeout=0.01))
    ends_with(tensorferry.InvalidError, *begin("no address"))
    begun = begin("a/in")
    rig.pool.kill("a")
    ends_with(tensorferry.WorkerLostError, *begun)
    rig.start("a")
    round_trip(a, {"direct": x, "small": x[0]})


def test_sends_that_wait_on_a_full_channel_can_exhaust_the_buffer(rig, monkeypatch):
    monkeypatch.setattr(_packing, "SIZE", 512 * KIB)
    monkeypatch.setattr(_packing, "REFILL", 128 * KIB)
    a, x = rig.start("a", "--channel-limit", "64KiB"), rig.cuda.tensor(noise(24, 60 * KIB))
    transfers = [a.send("a/full", {"x": x[i]}, block=False) for i in range(24)]
    eventually(lambda: a.status()["waiting_sends"] == 23)
    round_trip(a, {"small": x[3], "strided": x[:, 1:]})
    transfers.pop().cancel()
    for i in range(23):
        expect(a, {"x": x[i]}, "full")
    for transfer in transfers:
        transfer.done.result(PATIENCE)
    await_empty(a)


def test_the_limit_on_sends_in_flight_leaves_later_ones_unharmed(rig, monkeypatch):
    monkeypatch.setattr(_gpu, "_MAX_SHARED", 8)
    a, x = rig.start("a", "--channel-limit", "1"), rig.cuda.tensor(noise(64))
    a.send("a/in", {"x": x})
    for _ in range(2):
        transfers = [a.send("a/in", {"x": x}, block=False) for _ in range(8)]
        with pytest.raises(tensorferry.TooLargeError, match="8 sends from cuda:0"):
            a.send("a/in", {"x": x}, block=False)
        for _ in range(8):
            expect(a, {"x": x})
        transfers[-1].accepted.result(PATIENCE)


def test_threads_share_a_client_and_the_buffer(rig, monkeypatch):
    monkeypatch.setattr(_packing, "SIZE", 256 * KIB)
    monkeypatch.setattr(_packing, "REFILL", 64 * KIB)
    a, cuda = rig.a, rig.cuda

    def produce(name):
        stream, x = cuda.stream(), cuda.tensor(noise(300, KIB))
        for i in range(30):
            tensors = {"strided": x[: 10 * i, 1:], "direct": x, "small": x[i]}
            a.send(f"a/{name}", tensors, stream=stream, timeout=PATIENCE)
            expect(a, tensors, name)

    threads = [threading.Thread(target=produce, args=[name]) for name in "wxyz"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    await_empty(a)


def test_a_callback_is_refused_rather_than_left_to_wait_for_itself(rig):
    a, x, errors = rig.a, rig.cuda.tensor(noise(MIB)), []

    def send_again(_):
        try:
            a.send("a/in", {"x": x}, block=False)
        except tensorferry.Error as error:
            errors.append(str(error))

    a.send("a/in", {"x": x}).done.add_done_callback(send_again)
    expect(a, {"x": x})
    eventually(lambda: errors)
    assert "cannot send from a GPU" in errors[0]
