"""Each of these tests runs on multiprocessing's queues and on ours."""

import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
import types

import pytest
import queue_children as children
from support import WAIT_LIMIT, eventually

import tensorferry

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
METHODS = pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])


@pytest.fixture
def method():
    return "fork"


@pytest.fixture(params=["multiprocessing", "tensorferry"])
def mp(request, method, monkeypatch):
    """Has Queue and JoinableQueue of one kind, and start, which runs a function in a child."""
    context = kind = multiprocessing.get_context(method)
    if request.param == "tensorferry":
        request.getfixturevalue("pool").start("a")
        monkeypatch.setenv("TENSORFERRY_WORKER", "a")
        kind = tensorferry
    started = []

    def start(function, *arguments):
        started.append(context.Process(target=function, args=arguments))
        started[-1].start()
        return started[-1]

    yield types.SimpleNamespace(Queue=kind.Queue, JoinableQueue=kind.JoinableQueue, start=start)
    for child in started:
        child.kill()
        child.join()


def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def is_blocked(thread):
    thread.join(0.1)
    return thread.is_alive()


def has_ended(thread):
    thread.join(WAIT_LIMIT)
    return not thread.is_alive()


def test_items_keep_their_order_and_values(mp):
    q = mp.Queue()
    items = [None, 0, "é", b"\0" * 200_000, {"a": [1.5, (2, {3})]}, ValueError, range(3), 1 << 100]
    for item in items:
        assert q.put(item) is None
    assert [q.get(timeout=WAIT_LIMIT) for _ in items] == items


def test_it_counts_its_items(mp):
    q = mp.Queue(maxsize=2)
    assert (q.qsize(), q.empty(), q.full()) == (0, True, False)
    q.put(1)
    eventually(lambda: not q.empty())
    assert (q.qsize(), q.full()) == (1, False)
    q.put_nowait(2)
    assert (q.qsize(), q.full()) == (2, True)
    assert q.get_nowait() == 1
    assert (q.qsize(), q.full()) == (1, False)


@pytest.mark.parametrize("maxsize", [0, -1])
def test_without_a_size_it_is_never_full(mp, maxsize):
    q = mp.Queue(maxsize)
    for number in range(300):
        q.put_nowait(number)
    assert (q.qsize(), q.full()) == (300, False)
    assert [q.get() for _ in range(300)] == list(range(300))


def test_a_put_that_finds_no_room_raises_full_and_adds_nothing(mp):
    q = mp.Queue(1)
    q.put("first")
    for arguments in (False,), (False, None), (False, 60), (True, 0), (True, -1):
        with pytest.raises(queue.Full):
            q.put("refused", *arguments)
    start = time.monotonic()
    with pytest.raises(queue.Full):
        q.put("refused", timeout=0.05)
    assert time.monotonic() - start >= 0.05
    assert q.get() == "first"
    q.put_nowait("second")
    assert q.get() == "second"


def test_a_get_that_finds_nothing_raises_empty_and_loses_nothing(mp):
    q = mp.Queue()
    for arguments in (False,), (False, 60), (True, 0), (True, -1):
        with pytest.raises(queue.Empty):
            q.get(*arguments)
    start = time.monotonic()
    with pytest.raises(queue.Empty):
        q.get(timeout=0.05)
    assert time.monotonic() - start >= 0.05
    q.put("item")
    assert q.get() == "item"


def test_a_timeout_bounds_only_the_wait_for_room(mp):
    q = mp.Queue(1)
    q.put(bytes(8 << 20), timeout=1e-6)
    assert len(q.get()) == 8 << 20


def test_put_waits_for_room_and_get_for_an_item(mp):
    q, got = mp.Queue(1), []
    getter = in_thread(lambda: got.append(q.get()))
    assert is_blocked(getter)
    q.put(1)
    assert has_ended(getter)
    q.put(2)
    putter = in_thread(q.put, 3)
    assert is_blocked(putter)
    assert [*got, q.get(), q.get()] == [1, 2, 3]
    assert has_ended(putter)


def test_a_signal_interrupts_a_wait_and_leaves_the_queue_whole(mp):
    q = mp.Queue(1)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        for call in q.get, lambda: [q.put("kept"), q.put("interrupted")]:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
                call()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert q.get() == "kept"
    q.put_nowait("next")
    assert q.get() == "next"


def test_a_closed_queue_refuses_put_and_get(mp):
    q = mp.Queue()
    with pytest.raises(AssertionError, match="not closed"):
        q.join_thread()
    q.put(1)
    q.close()
    q.close()
    q.join_thread()
    q.cancel_join_thread()
    for call in q.get, q.get_nowait, lambda: q.put(2), lambda: q.put_nowait(2):
        with pytest.raises(ValueError, match="is closed"):
            call()


def test_it_is_shared_only_by_inheritance(mp):
    with pytest.raises(RuntimeError, match="through inheritance"):
        pickle.dumps(mp.Queue())


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_an_item_that_cannot_be_loaded_raises_once(mp):
    q = mp.Queue()
    q.put(Unloadable())
    q.put("next")
    with pytest.raises(ValueError, match="no number"):
        q.get()
    assert q.get() == "next"


def test_it_carries_a_connection(mp):
    q = mp.Queue()
    mp.start(children.answer_on_the_pipe_that_comes, q)
    mine, theirs = multiprocessing.Pipe()
    q.put(theirs)
    assert mine.poll(WAIT_LIMIT)
    assert mine.recv() == "through the pipe"


@METHODS
def test_many_producers_and_consumers_share_each_item_once(mp):
    source, target = mp.Queue(maxsize=3), mp.Queue()
    producers = [mp.start(children.produce, source, producer, 150) for producer in range(2)]
    consumers = [mp.start(children.relay, source, target) for _ in range(2)]
    seen = {}
    for _ in range(300):
        consumer, (producer, number, array) = target.get(timeout=WAIT_LIMIT)
        assert (array == number).all()
        assert source.qsize() <= 3
        seen.setdefault((producer, consumer), []).append(number)
    assert all(numbers == sorted(numbers) for numbers in seen.values())
    assert sorted(n for numbers in seen.values() for n in numbers) == sorted([*range(150)] * 2)
    for _ in consumers:
        source.put(None)
    for child in producers + consumers:
        child.join(WAIT_LIMIT)
        assert child.exitcode == 0


@METHODS
def test_items_outlive_their_producer(mp):
    q = mp.Queue()
    mp.start(children.produce, q, "gone", 3).join(WAIT_LIMIT)
    assert [q.get(timeout=WAIT_LIMIT)[:2] for _ in range(3)] == [("gone", 0), ("gone", 1), ("gone", 2)]


def test_a_forked_child_has_a_queue_open_that_its_parent_has_closed(mp):
    q, (mine, theirs) = mp.Queue(), multiprocessing.Pipe()
    q.close()
    mp.start(lambda: theirs.send(q.put(os.getpid()) or q.get() == os.getpid()))
    assert mine.poll(WAIT_LIMIT)
    assert mine.recv()


@METHODS
def test_join_waits_until_every_task_is_done(mp):
    q, results = mp.JoinableQueue(), mp.Queue()
    q.join()
    for number in range(20):
        q.put(number)
    joiner = in_thread(q.join)
    assert is_blocked(joiner)
    mp.start(children.work, q, results)
    assert has_ended(joiner)
    assert [results.get(timeout=WAIT_LIMIT) for _ in range(20)] == list(range(20))
    with pytest.raises(ValueError, match="too many times"):
        q.task_done()


def test_an_item_that_was_taken_is_still_a_task(mp):
    q = mp.JoinableQueue(1)
    q.put(1)
    q.get()
    q.close()
    joiner = in_thread(q.join)
    assert is_blocked(joiner)
    q.task_done()
    assert has_ended(joiner)
