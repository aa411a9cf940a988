import asyncio
import concurrent.futures
import gc
import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
from stalled import Stalled
from support import (
    KIB,
    MIB,
    WAIT_LIMIT,
    churn,
    eventually,
    expect_empty,
    expect_used,
    expect_waiting_sends,
    full_arena,
    noise,
    numbered,
    pause,
    take,
    used,
)

import tensorferry
from tensorferry import Blocks, Message, Rows


def test_sends_of_every_size_arrive_in_call_order(a, b):
    sizes = [8, 3 * MIB, 8, 300 * KIB, 64 * KIB, 8] * 10
    transfers = [a.send("b/inbox", numbered(n, size), block=False) for n, size in enumerate(sizes)]
    assert [take(b) for _ in sizes] == list(range(len(sizes)))
    for transfer in transfers:
        transfer.done.result(WAIT_LIMIT)
    expect_empty(a, b)


def test_a_pass_of_metadata_alone(a):
    for _ in range(2):
        a.send("a/inbox", {}, metadata={"end": ""})
        with a.recv("inbox") as p:
            assert (len(p), p.metadata) == (0, {"end": ""})
            p.copy_into({})
        a.send("a/lend", numbered(0))


@pytest.mark.parametrize("size", [64, 2 * MIB])
def test_the_source_may_change_once_staged(a, size):
    for n in range(5):
        tensors = numbered(n, size)
        a.send("a/inbox", tensors, block=False).staged.result(WAIT_LIMIT)
        tensors["x"][:] = -1
        assert take(a) == n


def test_the_steps_are_futures(a):
    with full_arena(a):
        transfer = a.send("a/inbox", numbered(1), block=False)
        steps, order = [transfer.staged, transfer.accepted, transfer.done], []
        for step in steps:
            step.add_done_callback(order.append)
        with pytest.raises(tensorferry.Timeout):
            transfer.staged.result(0.01)
        assert not transfer.staged.cancel() and not order
    assert concurrent.futures.wait(steps[:2], WAIT_LIMIT).done == set(steps[:2])
    with a.recv("inbox"):
        a.status()
        assert not transfer.done.done()
    eventually(lambda: order == steps)


@pytest.mark.parametrize("step", ["staged", "done"])
def test_a_callback_that_would_deadlock_is_refused(a, step):
    caught = []

    def callback(_):
        try:
            a.status()
        except tensorferry.Error as error:
            caught.append(str(error))

    with full_arena(a):
        getattr(a.send("a/inbox", numbered(1), block=False), step).add_done_callback(callback)
    assert take(a) == 1
    eventually(lambda: caught)
    assert "callback" in caught[0]


def test_cancel_ttl_purge_and_fail_reach_the_sender(a, b):
    cancelled = a.send("b/cancel", numbered(1))
    cancelled.cancel()
    expired = a.send("b/ttl", numbered(2), ttl=0.01)
    purged = a.send("b/purge", numbered(3))
    assert a.purge("b/purge") == 1
    failed = a.send("b/fail", numbered(4))
    with b.recv("fail") as p:
        p.fail("no good \ud800")
    for transfer, kind, words in [
        (cancelled, tensorferry.CancelledError, "b/cancel"),
        (expired, tensorferry.ExpiredError, "b/ttl"),
        (purged, tensorferry.PurgedError, "b/purge"),
        (failed, tensorferry.RejectedError, "no good"),
    ]:
        transfer.accepted.result()
        with pytest.raises(kind, match=words):
            transfer.done.result(WAIT_LIMIT)
    expect_empty(a, b)


def test_cancelling_a_send_that_waits_for_room(a):
    with full_arena(a):
        transfer = a.send("a/inbox", numbered(1), block=False)
        transfer.cancel()
        for step in transfer.staged, transfer.accepted, transfer.done:
            assert isinstance(step.exception(WAIT_LIMIT), tensorferry.Error)
    expect_empty(a)


def test_fan_out_stages_once_and_reports_each_destination(a, b):
    with pytest.raises(tensorferry.UnreachableError, match="nobody") as caught:
        a.send(["a/inbox", "nobody/inbox", "b/inbox"], numbered(7, MIB))
    results = [(outcome.to, outcome.result) for outcome in caught.value.outcomes]
    assert results == [("a/inbox", "ok"), ("nobody/inbox", "failed"), ("b/inbox", "ok")]
    assert used(a) == MIB
    assert take(a) == take(b) == 7
    expect_empty(a, b)


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_full_arena_names_its_holder(a, pool, timeout):
    with tensorferry.connect("a", name="hog") as hog:
        hog.publish("filler", {str(i): noise(MIB) for i in range(16)})
    with pytest.raises(tensorferry.FullError, match="filler") as caught:
        a.send("a/inbox", numbered(1), timeout=timeout)
    assert isinstance(caught.value, TimeoutError)
    with pytest.raises(tensorferry.FullError, match="filler"):
        a.reserve({"x": (1, "U8")}, timeout=timeout)
    a.drop("a/filler")
    expect_empty(a)


def test_a_failed_send_keeps_no_source_alive(a):
    source = np.zeros(17 * MIB, np.uint8)
    alive = weakref.ref(source)
    gc.disable()
    try:
        try:
            a.send("a/inbox", {"x": source})
        except tensorferry.TooLargeError as error:
            assert str(17 * MIB) in str(error) and str(16 * MIB) in str(error)
        del source
        eventually(lambda: alive() is None)
    finally:
        gc.enable()


def test_timeouts_hold_when_the_worker_is_stopped(a, pool):
    pause(pool.pid("a"))
    transfer = a.send("a/inbox", numbered(1), timeout=0.01, block=False)
    with pytest.raises(tensorferry.Timeout, match="'a' does not answer"):
        a.recv("inbox", timeout=0.01)
    with pytest.raises(tensorferry.Timeout, match="'a' does not answer"):
        transfer.staged.result(WAIT_LIMIT)
    os.kill(pool.pid("a"), signal.SIGCONT)
    expect_empty(a)


def test_a_batch_of_row_ranges(a, b):
    hidden = noise(10 * 12).view(np.float16).reshape(10, 6)
    cuts = [(0, 3), (3, 3), (3, 10)]
    messages = [Message("b/inbox", {"h": hidden[i:j]}, {"request": str(n)}) for n, (i, j) in enumerate(cuts)]
    transfer = a.send_batch(iter([*messages, Message((), {"h": hidden}, key="all")]))
    for n, (p, (i, j)) in enumerate(zip(b.recv_many("inbox"), cuts, strict=True)):
        with p:
            assert (p.metadata["request"], p["h"].tobytes()) == (str(n), hidden[i:j].tobytes())
            if n == 2:
                p.fail("the third")
    a.drop("a/all")
    outcomes = transfer.done.exception(WAIT_LIMIT).outcomes
    assert [(o.message, o.result) for o in outcomes] == [(0, "ok"), (1, "ok"), (2, "failed"), (3, "ok")]
    expect_empty(a, b)


@pytest.mark.parametrize("shape", [(5, 3), (1, 7), (4,), (0, 3), (3, 0), (1500, 4 * KIB)])
@pytest.mark.parametrize("strided", [False, True])
def test_rows(a, shape, strided):
    """The largest spans two segments."""
    x = noise(2 * int(np.prod(shape))).view(np.uint16).reshape(shape)
    x = x[::-1] if strided else x
    for _ in range(2):  # small ones go into a lease the second time
        a.send("a/inbox", {"before": noise(3), "%s": Rows(x), "after": noise(5)})
        with a.recv("inbox") as p:
            assert list(p) == ["before", *(f"%s.{i}" for i in range(len(x))), "after"]
            assert all(np.array_equal(p[f"%s.{i}"], row) for i, row in enumerate(x))
            assert np.array_equal(p["after"], noise(5))
    expect_empty(a)


def test_named_rows_are_freed_singly(a):
    a.send("a/inbox", {"h": Rows(noise(3 * KIB).reshape(3, KIB), ["ann", "bob", "cy"])})
    with a.recv("inbox") as p:
        kept = p["bob"]
    expect_used(a, KIB)
    assert np.array_equal(kept, noise(3 * KIB)[KIB : 2 * KIB])


@pytest.mark.parametrize("make", [Rows, lambda x: Rows(x[::-1]), lambda x: Blocks(x, np.arange(len(x)))])
def test_no_python_work_per_row(pool, make):
    def lines_for(count):
        """Counts the lines that run in all threads of a new client for its first send."""
        lines, value = [], make(np.zeros((count, 64), np.uint8))

        def trace(frame, event, _):
            lines.append(None)
            return trace

        before = sys.gettrace()
        threading.settrace(trace)
        sys.settrace(trace)
        try:
            with pool.connect("a") as client:
                client.send("a/inbox", {"h": value})
        finally:
            sys.settrace(before)
            threading.settrace(None)
        return len(lines)

    pool.start("a")
    assert lines_for(20_000) < lines_for(2) + 2_000


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("order", ["C", "F"])
def test_blocks_both_ways(a, dim, order):
    cache = np.array(noise(8 * 9 * 10 * 2).view(np.int16).reshape(8, 9, 10), order=order)
    a.send("a/inbox", {"k": Blocks(cache, [5, 0, 5, 7], dim), "none": Blocks(cache, [], dim)})
    other, want = np.zeros_like(cache), np.zeros_like(cache)
    np.moveaxis(want, dim, 0)[[1, 6, 2, 3]] = np.moveaxis(cache, dim, 0)[[5, 0, 5, 7]]
    with a.recv("inbox") as p:
        assert np.array_equal(p["k"], cache.take([5, 0, 5, 7], dim)) and p["none"].shape[dim] == 0
        p.copy_into({"k": Blocks(other, np.array([1, 6, 2, 3]), dim)})
    assert np.array_equal(other, want)


def test_blocks_of_torch(a, torch):
    cache, other = torch.randn(2, 16, 4, 8).bfloat16(), torch.zeros(2, 16, 4, 8, dtype=torch.bfloat16)
    a.send("a/inbox", {"kv": Blocks(cache, torch.tensor([9, 2]), dim=1)})
    with a.recv("inbox") as p:
        p.copy_into({"kv": Blocks(other, [0, 15], dim=1)})
    assert torch.equal(other[:, [0, 15]], cache[:, [9, 2]]) and not other[:, 1:15].any()


def test_a_reservation_is_sent_in_place_and_its_views_outlive_the_pass(a, b):
    with a.reserve({"x": ((4, KIB), np.uint8), "ids": (np.int64(2), "int64"), "none": (0, "F32")}) as r:
        x = r["x"]
        x[:], r["ids"][:] = noise(4 * KIB).reshape(4, KIB), (1, 2)
        transfer = r.send("b/inbox", metadata={"request": "7"})
        with pytest.raises(ValueError, match="read-only"):
            x[0] = 0
        with pytest.raises(tensorferry.ClosedError):
            r.send("b/inbox")
    with b.recv("inbox") as p:
        assert np.array_equal(p["x"], x) and p["ids"].tolist() == [1, 2] and p.metadata == {"request": "7"}
    transfer.done.result(WAIT_LIMIT)
    expect_used(a, 4 * KIB)
    churn(a)
    assert x.tobytes() == noise(4 * KIB).tobytes()
    del x
    expect_empty(a, b)


@pytest.mark.parametrize("end", ["abort", "drop", "bad address", "close"])
def test_views_of_an_unsent_reservation_keep_its_space(a, pool, end):
    with pool.connect("a") as client:
        r = client.reserve({"x": (MIB, "U8")})
        part = r["x"][KIB:]
        part[:] = 1
        if end == "abort":
            r.abort()
        elif end == "bad address":
            with pytest.raises(tensorferry.InvalidError, match="no where"):
                r.send("no where/inbox")
        elif end == "close":
            client.close()
        del r
        churn(a)
        assert (part == 1).all() and used(a) == MIB
        del part
        expect_empty(a)


def test_a_reservation_made_with_no_time_to_wait_can_be_sent(a):
    for n in range(20):
        with a.reserve({"x": (1, "I64")}, timeout=0) as r:
            r["x"][0] = n
            r.send("a/inbox", block=False).accepted.result(WAIT_LIMIT)
        assert take(a) == n


def test_a_reservation_as_the_out_of_torch(a, torch):
    x = torch.randn(4, 4).bfloat16()
    with a.reserve({"y": (x.shape, x.dtype)}) as r:
        torch.mul(x, 2, out=r.torch_view("y"))
        r.send(key="y")
    assert torch.equal(a.fetch("a/y").to_torch()["y"], x * 2)


def test_leases_are_used_and_come_back_unasked(a, pool):
    with pool.connect("a") as idle:
        for n in range(300):
            idle.send("a/inbox", {"odd": noise(n), **numbered(n, 8 + 8 * n)})
        assert idle.status()["arena"]["lent_bytes"] > 0
        assert [take(a) for _ in range(300)] == list(range(300))
        with full_arena(a):
            assert a.status()["arena"]["lent_bytes"] == 0
        idle.send("a/inbox", numbered(1))
        assert take(a) == 1
    eventually(lambda: a.status()["arena"]["lent_bytes"] == 0)


@pytest.fixture
def stalled():
    with Stalled(8 * MIB) as source:
        yield source


def test_large_copies_use_several_threads(a, stalled):
    a.send("a/inbox", {"x": stalled.array}, block=False)
    eventually(lambda: len(stalled.readers()) >= min(len(os.sched_getaffinity(0)), 2))
    assert threading.get_native_id() not in stalled.readers()
    stalled.release()
    assert take(a) == 0


@pytest.mark.parametrize("size", [128 * KIB, 8 * MIB], ids=["lease", "round trip"])
def test_a_caller_copies_too_and_lets_other_threads_run(a, size):
    a.send("a/lend", numbered(1, 128 * KIB))
    with concurrent.futures.ThreadPoolExecutor(1) as thread, Stalled(size) as source:
        caller = thread.submit(threading.get_native_id).result()
        thread.submit(a.send, "a/inbox", {"x": source.array})
        eventually(lambda: caller in source.readers())
        assert a.status()["name"] == "a"
    assert take(a) == 0


def test_closing_frees_space_only_after_the_copies_end(a, pool, stalled):
    client = pool.connect("a")
    transfer = client.send("a/inbox", {"x": stalled.array}, block=False)
    eventually(stalled.readers)
    client.close(timeout=0)
    assert isinstance(transfer.accepted.exception(WAIT_LIMIT), tensorferry.ClosedError)
    with a.reserve({"x": (1, "I64")}) as r:  # the worker serves others meanwhile
        r["x"][0] = 2
        r.send("a/inbox")
    assert take(a) == 2
    expect_used(a, 8 * MIB)
    assert not transfer.staged.done()
    stalled.release()
    assert isinstance(transfer.staged.exception(WAIT_LIMIT), tensorferry.ClosedError)
    expect_empty(a)


def test_a_send_given_up_during_its_copy_is_never_delivered(a, stalled):

    async def main():
        task = asyncio.ensure_future(a.asend("a/inbox", {"x": stalled.array}))
        await asyncio.to_thread(eventually, stalled.readers)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert used(a) == 8 * MIB
    stalled.release()
    expect_empty(a)


def test_closing_waits_for_sends_to_be_accepted(a, pool):
    client = pool.connect("a")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        with full_arena(a):
            client.send("a/inbox", numbered(1, MIB), block=False)
            closed = thread.submit(client.close)
            expect_waiting_sends(a)
            assert not closed.done()
        closed.result(WAIT_LIMIT)
    assert take(a) == 1
