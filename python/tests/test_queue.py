"""What our queues do beyond those of multiprocessing."""

import gc
import itertools
import multiprocessing
import os
import queue
import random
import signal
import sys
import time

import numpy as np
import pytest
import queue_children as children
from default_rig import has_ended, home_in
from support import (
    MIB,
    WAIT_LIMIT,
    eventually,
    expect_empty,
    expect_waiting_sends,
    full_arena,
    noise,
    python,
    run_python,
    used,
)

import tensorferry

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def on_a(a, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_WORKER", "a")


@pytest.fixture
def start():
    started = []

    def start(function, *arguments, method="fork"):
        started.append(multiprocessing.get_context(method).Process(target=function, args=arguments))
        started[-1].start()
        return started[-1]

    yield start
    for child in started:
        child.kill()
        child.join()


def test_what_put_was_given_may_change_and_what_get_gives_is_the_callers_own(a, torch):
    q, source = tensorferry.Queue(), torch.arange(300_000.0)
    q.put({"request": 7, "kv": [(source, source)]})
    source.zero_()
    item = q.get()
    expect_empty(a)
    key, value = item["kv"][0]
    assert key is value
    assert torch.equal(key.add_(1), torch.arange(300_000.0) + 1)


def test_an_item_that_cannot_be_pickled_raises_in_put_and_keeps_no_room():
    q = tensorferry.Queue(1)
    with pytest.raises(TypeError, match="generator"):
        q.put(n for n in "")
    with pytest.raises(tensorferry.TooLargeError, match="arena"):
        q.put(noise(17 * MIB))
    q.put_nowait("next")
    assert q.get() == "next"


def test_a_full_arena_is_a_full_queue_that_says_who_holds_the_memory(a):
    q = tensorferry.Queue(1)
    with full_arena(a), pytest.raises(queue.Full, match="client"):
        q.put_nowait(noise(MIB))
    q.put(noise(MIB), timeout=WAIT_LIMIT)
    assert q.qsize() == 1


def test_a_wrong_device_loses_no_item(torch):
    q = tensorferry.Queue()
    q.put(torch.ones(3))
    for device in ["cdua", "cuda:99"] * 3:
        with pytest.raises((tensorferry.Error, RuntimeError, AssertionError)):
            q.get_nowait(device=device)
    assert q.get_nowait(device="cpu").tolist() == [1, 1, 1]


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_its_memory_is_free_when_the_last_process_that_has_it_has_gone(a, start, method):
    q, (mine, theirs) = tensorferry.Queue(), multiprocessing.Pipe()
    q.put("first")
    q.put(noise(MIB))
    child = start(children.get_later, q, theirs, method=method)
    del q
    gc.collect()
    assert used(a) > MIB
    mine.send("now")
    assert mine.poll(WAIT_LIMIT)
    assert mine.recv() == "first"
    child.join()
    expect_empty(a)


def test_a_producer_that_is_killed_in_put_keeps_no_room(a, start):
    q = tensorferry.Queue(1)
    with full_arena(a):
        child = start(q.put, noise(MIB))
        expect_waiting_sends(a)
        child.kill()
        child.join()
    q.put("next", timeout=WAIT_LIMIT)
    assert q.get() == "next"


def test_the_item_of_a_consumer_that_is_killed_in_get_goes_to_the_next(start):
    q = tensorferry.Queue()
    q.put(children.Stalls())
    child = start(children.consume_for_ever, q)
    eventually(q.empty)
    child.kill()
    assert q.get(timeout=WAIT_LIMIT) == "unpickled"


def test_the_task_of_a_consumer_that_is_killed_counts_as_done(pool, start):
    q = tensorferry.JoinableQueue()
    q.put("task")
    start(children.get_and_die, q).join()
    q.join()
    assert q.empty()
    assert "a consumer died with tasks" in pool.log("a")


def test_kills_at_any_moment_leave_whole_items_and_all_the_room(a, start):
    q, dice = tensorferry.Queue(2), random.Random(0)
    for _ in range(8):
        running = [
            start(function, q) for function in [children.produce_for_ever, children.consume_for_ever] * 2
        ]
        item = q.get(timeout=WAIT_LIMIT)
        assert item.shape == (50_000,)
        assert (item == item[0]).all()
        for child in dice.sample(running, 4):
            time.sleep(dice.random() / 200)
            child.kill()
            child.join()
    eventually(lambda: a.status()["clients"] == 3)  # a, the queue's keeper and this process's client
    while not q.empty():
        q.get()
    q.put_nowait(np.zeros(1))
    q.put_nowait(np.zeros(1))
    assert q.full()


def test_a_queue_whose_worker_was_restarted_says_so_and_does_not_wait(pool):
    q = tensorferry.JoinableQueue(1)
    q.put(1)
    pool.kill("a")
    pool.start("a")
    for call in q.get, q.get, q.join, q.qsize, lambda: q.put(2):
        with pytest.raises(tensorferry.WorkerLostError):
            call()


def test_the_default_worker_exits_when_all_who_have_a_full_queue_are_killed(tmp_path, monkeypatch):
    source = """
        import multiprocessing
        os.setsid()
        q = tensorferry.Queue(2)
        q.put(np.ones(1 << 20))
        q.put(np.ones(1 << 20))
        multiprocessing.get_context("fork").Process(target=q.put, args=("waits",)).start()
        print(q.qsize())
        time.sleep(60)
    """
    with home_in(tmp_path, monkeypatch) as home:
        home.configure("idle-exit: 200ms")
        with python(source) as process:
            assert process.stdout.readline() == "2\n"
            pid = home.pid()
            os.killpg(process.pid, signal.SIGKILL)
        eventually(lambda: has_ended(pid))


def test_it_works_until_the_program_has_ended():
    source = """
        import atexit, threading
        from tensorferry._io import process

        def say_goodbye():
            requests.put("goodbye")
            print(answers.get(timeout=20))

        def echo():
            while True:
                answers.put(requests.get())

        atexit.register(say_goodbye)
        atexit.register(process._at_exit)  # as if the package had been imported last
        requests, answers = tensorferry.Queue(), tensorferry.Queue()
        threading.Thread(target=echo, daemon=True).start()
        requests.put("hello")
        print(answers.get())
    """
    assert run_python(source) == "hello\ngoodbye\n"


def test_a_finalizer_does_not_wait_for_a_thread_that_the_exit_has_stopped():
    source = """
        import threading

        class Last:
            def __del__(self, write=os.write, closed=tensorferry.ClosedError):
                try:
                    self.q.put("late")
                except closed:
                    write(1, b"closed")

        last = Last()
        last.q = tensorferry.Queue()
        threading.Thread(target=tensorferry.Queue().get, daemon=True).start()
        last.q.put("early")
    """
    assert run_python(source) == "closed"


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_task_of_a_consumer_that_exits_is_left_for_another_to_finish(a, start, method):
    q = tensorferry.JoinableQueue()
    q.put("task")
    start(q.get, method=method).join()
    eventually(lambda: a.status()["clients"] == 3)  # a, the queue's keeper and this process's client
    q.task_done()


def interrupt_at_call(number, function, *arguments):
    """Interrupts the function as it starts its nth Python call. The exception keeps all their variables."""
    calls = itertools.count()

    def trace(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("tensorferry") and next(calls) == number:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        function(*arguments)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(None)
    return None


def test_an_interrupted_get_leaves_its_item_first_in_line():
    q = tensorferry.Queue()
    for number in itertools.count():
        q.put(np.full(3, number))
        q.put("second")
        interrupt = interrupt_at_call(number, q.get)
        if interrupt is None:
            break
        assert q.qsize() == 2
        assert q.get().tolist() == [number] * 3
        assert q.get() == "second"
    assert number > 3


def test_an_interrupted_put_keeps_no_room():
    q = tensorferry.Queue(1)
    q.put(np.ones(3))
    for number in itertools.count():
        q.get_nowait()
        interrupt = interrupt_at_call(number, q.put, np.ones(3))
        if interrupt is None:
            break
        if q.empty():
            q.put_nowait("fits")
    assert number > 3
