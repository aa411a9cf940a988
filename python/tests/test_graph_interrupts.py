"""Outputs and results under Ctrl-C, cancellation, and a worker that has stopped."""

import asyncio
import contextlib
import copy
import itertools
import os
import pickle
import random
import signal
import threading
import time

import numpy as np
import pytest
from support import INTERRUPTS, WAIT_LIMIT, python

import tensorferry

STEPS = 10
GRAPH = f"""
name: g
walks:
  many: [{{loop: l, max: {STEPS}, body: [{{node: count, outputs: {{n: client}}}}]}}]
  one: [{{node: echo, inputs: n, outputs: {{n: client}}}}]
inputs: n
placement: {{nodes: [count, echo], workers: a}}
"""
ALL = [*range(STEPS), STEPS]
RUNNERS = """
import threading
runner = tensorferry.Runner("g", "a")
runner.node("count")(lambda batch: [{"n": task.loops["l"]} for task in batch])
runner.node("echo")(lambda batch: [{"n": task["n"]} for task in batch])
threading.Thread(target=runner.serve, daemon=True).start()
tensorferry.connect("a").serve_jobs(lambda job: {"n": job.input["n"]}, "work")
"""


@pytest.fixture
def served(a, tmp_path):
    """A client of a worker that has a graph and a runner of jobs, both in another process."""
    (tmp_path / "g").write_text(GRAPH)
    a.deploy(tmp_path / "g")
    with python(RUNNERS):
        assert submit_job(a, 0).result(timeout=WAIT_LIMIT)["n"] == 0
        yield a


def submit(client, **options):
    return client.submit("g", {"n": STEPS}, **options)


def submit_job(client, n, **options):
    return client.submit_job({"n": n}, channel="work", patience=WAIT_LIMIT, **options)


class Interrupter:
    """Aims a KeyboardInterrupt at a random moment of each call."""

    def __init__(self):
        self.count, self._armed, self._span = 0, False, 1e-4

    def handle(self, *_):
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt

    def attempt(self, call, *arguments):
        """Returns what the call returned in a list, or an empty one."""
        returned = []
        try:
            self._armed = True
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + random.random() * self._span)
            value = call(*arguments)
            self._armed = False
            returned = [value]
        except KeyboardInterrupt:
            self.count += 1
        finally:
            self._armed = False
        self._span *= 0.8 if returned else 1.1  # so that the aim stays about the call's length
        self._span = min(max(self._span, 1e-6), 0.05)
        return returned

    def insist(self, call, *arguments):
        deadline = time.monotonic() + WAIT_LIMIT
        while not (returned := self.attempt(call, *arguments)):
            assert time.monotonic() < deadline, "the call never returns"
        return returned[0]


@pytest.fixture
def interrupter():
    interrupter = Interrupter()
    before = signal.signal(signal.SIGALRM, interrupter.handle)
    yield interrupter
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def one_by_one(interrupter, request):
    return [int(output.tensor) for output in iter(lambda: interrupter.insist(next, request, None), None)]


def as_a_list(interrupter, request):
    return [int(output.tensor) for output in interrupter.insist(list, request)]


def as_a_result(interrupter, request):
    return [int(n) for n in interrupter.insist(request.result).get("n", ())]


def after_an_interrupted_result(interrupter, request):
    returned = interrupter.attempt(request.result)
    return [int(n) for n in returned[0]["n"]] if returned else one_by_one(interrupter, request)


@pytest.mark.parametrize("read", [one_by_one, as_a_list, as_a_result, after_an_interrupted_result])
def test_an_interrupt_skips_no_output(served, interrupter, read):
    while interrupter.count < INTERRUPTS:
        for request in [submit(served) for _ in range(8)]:
            assert read(interrupter, request) == ALL


def test_an_interrupt_neither_skips_nor_repeats_a_turn(served, interrupter):
    while interrupter.count < INTERRUPTS:
        seen = []

        def steer(after, seen=seen):
            return tensorferry.Walk("one", {"n": len(seen)}) if len(seen) < 20 else None

        request = submit(served, steer={"main": steer})
        while output := interrupter.insist(next, request, None):
            seen.append(int(output.tensor))
        assert seen == list(range(20))


def test_outputs_that_an_exception_drops_come_again(served):
    request = submit(served)
    with pytest.raises(ZeroDivisionError):
        _ = [list(request), 1 / 0]
    assert next(request).loops == (0,)  # one that is merely dropped does not
    assert [int(output.tensor) for output in request] == ALL[1:]


def test_what_result_returns_serves_as_a_plain_dict(served):
    result = submit(served).result()
    assert isinstance(result, dict) and repr(result) == repr(dict(result))
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == {"n": ALL}


@pytest.mark.parametrize("keep", [None, WAIT_LIMIT])
def test_an_interrupt_loses_no_result(served, interrupter, keep):
    for n in itertools.takewhile(lambda _: interrupter.count < INTERRUPTS, itertools.count()):
        job = submit_job(served, n, keep=keep)
        assert interrupter.insist(job.result)["n"] == n


def test_a_result_that_an_exception_drops_comes_again(served):
    job = submit_job(served, 7)
    with pytest.raises(ZeroDivisionError):
        _ = [job.result(), 1 / 0]
    assert job.result()["n"] == 7


class Canceller:
    """Cancels a call after a random number of the event loop's rounds."""

    def __init__(self):
        self.count = 0

    async def insist(self, call):
        deadline = time.monotonic() + WAIT_LIMIT
        for rounds in itertools.count(1):
            assert time.monotonic() < deadline, "the call never returns"
            task = asyncio.ensure_future(call())
            for _ in range(random.randrange(rounds + 2)):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                return await task
            self.count += 1


def test_a_cancellation_skips_no_output(served):
    async def read():
        canceller = Canceller()
        while canceller.count < INTERRUPTS:
            request, seen = submit(served), []
            while output := await canceller.insist(lambda request=request: anext(request, None)):
                seen.append(int(output.tensor))
            assert seen == ALL

    asyncio.run(read())


@pytest.mark.parametrize("keep", [None, WAIT_LIMIT])
def test_a_cancellation_loses_no_result(served, keep):
    async def read():
        canceller = Canceller()
        for n in itertools.takewhile(lambda _: canceller.count < INTERRUPTS, itertools.count()):
            assert (await canceller.insist(submit_job(served, n, keep=keep).aresult))["n"] == n

    asyncio.run(read())


@contextlib.contextmanager
def stopped(pool):
    """Stops the worker, but not for ever, so that a call that hangs fails its test."""
    pid = pool.pid("a")
    os.kill(pid, signal.SIGSTOP)
    rescue = threading.Timer(WAIT_LIMIT, os.kill, (pid, signal.SIGCONT))
    rescue.start()
    try:
        os.waitid(os.P_PID, pid, os.WSTOPPED)
        start = time.monotonic()
        yield
        assert time.monotonic() - start < WAIT_LIMIT
    finally:
        rescue.cancel()
        os.kill(pid, signal.SIGCONT)


LARGE = np.zeros(1 << 20, "u1")  # which needs a reservation
CALLS = {
    "a job that does not queue": lambda a, _: a.submit_job(
        {"n": 1}, channel="work", timeout=0.5, queue=False
    ),
    "a large one": lambda a, _: a.submit_job({"n": LARGE}, channel="work", timeout=0.1, queue=False),
    "a job": lambda a, _: a.submit_job({"n": 1}, channel="work", timeout=0.1),
    "a request": lambda a, _: a.submit("g", {"n": 1}, timeout=0.1),
    "a large request": lambda a, _: a.submit("g", {"n": LARGE}, timeout=0.1),
    "deploy": lambda a, path: a.deploy(path, timeout=0.1),
    "undeploy": lambda a, _: a.undeploy("g", timeout=0.1),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_with_a_timeout_returns_from_a_stopped_worker(pool, a, tmp_path, call):
    (tmp_path / "g").write_text(GRAPH)
    with stopped(pool), pytest.raises(tensorferry.Timeout):
        CALLS[call](a, tmp_path / "g")


WAITS = {
    "outputs": (submit, tensorferry.Request.result),
    "outputs in asyncio": (submit, lambda request: asyncio.run(wait_for_output(request))),
    "a result": (lambda a, timeout: submit_job(a, 1, timeout=timeout), tensorferry.Job.result),
    "a result in asyncio": (
        lambda a, timeout: submit_job(a, 1, timeout=timeout),
        lambda job: asyncio.run(job.aresult()),
    ),
}


async def wait_for_output(request):
    return await anext(request)


@pytest.mark.parametrize("what", WAITS)
def test_a_deadline_holds_when_the_worker_stops_later(pool, a, tmp_path, what):
    (tmp_path / "g").write_text(GRAPH)
    a.deploy(tmp_path / "g")
    begin, wait = WAITS[what]
    begun = begin(a, timeout=1)
    with stopped(pool), pytest.raises(tensorferry.Timeout):
        wait(begun)
