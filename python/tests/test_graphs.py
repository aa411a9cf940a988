"""Runners and requests."""

import asyncio
import contextlib
import threading
import time

import numpy as np
import pytest
from support import WAIT_LIMIT, eventually

import tensorferry

GRAPH = """
name: g
inputs: [x]
walks:
  grow:
    - loop: l
      max: 5
      body: [{node: grow, speculate: true, inputs: [x], outputs: {x: [grow, client.steps], wide: sum.parts}}]
      accumulate: {x: client.all}
  sum: [{node: sum, inputs: [parts], outputs: {total: client}}]
partitions: {p: grow, q: sum}
streams: {sum.parts: {fixed: 2}}
sharded: {wide: 1, total: 2}
placement: [{nodes: [grow], workers: [a]}, {nodes: [sum], workers: [a, b], group: 2}]
"""


class Served:
    def __init__(self):
        self.gone, self.kinds, self.twist = [], set(), lambda task, outputs: outputs

    def grow(self, batch):
        self.kinds |= {type(task["x"]).__name__ for task in batch}
        return [self.twist(task, {"x": task["x"] + 1, "wide": task["x"] * 10}) for task in batch]

    def sum(self, batch):
        return [
            None if task.failed or task["parts"] is None else {"total": task["parts"] + task.rank}
            for task in batch
        ]


@pytest.fixture
def serve(a, b, tmp_path):
    (tmp_path / "graph.yaml").write_text(GRAPH)
    a.deploy(tmp_path / "graph.yaml")
    eventually(lambda: b.status()["graphs"], lambda: "the graph never reached b")
    with contextlib.ExitStack() as stack:

        def start(device=None):
            served = Served()
            for worker, node in ("a", "grow"), ("a", "sum"), ("b", "sum"):
                runner = tensorferry.Runner("g", worker, device=device)
                runner.node(getattr(served, node))
                runner.gone(lambda request, node=node: node == "grow" and served.gone.append(request))
                thread = threading.Thread(target=runner.serve)
                thread.start()
                stack.callback(runner.client.close)
                stack.callback(thread.join)
                stack.callback(runner.stop)
            return served

        yield start


def await_empty(*clients):
    deadline = time.monotonic() + WAIT_LIMIT
    while any((status := client.status())["tensors"] or status["graphs"][0]["handles"] for client in clients):
        assert time.monotonic() < deadline, status
        time.sleep(0.01)


X = np.arange(8, dtype="f4").reshape(2, 4)


@pytest.mark.parametrize("device", [None, "auto"])
def test_loops_streams_and_shards(serve, a, b, device, need):
    if device:
        need("torch")
    served = serve(device)
    request = b.submit("g", {"x": X}, timings=True, timeout=WAIT_LIMIT)
    got = request.result()
    steps = [X + i for i in range(1, 6)]
    np.testing.assert_array_equal(got["steps"], steps)
    np.testing.assert_array_equal(got["all"], steps)
    assert [len(chunk) for chunk in got["total"]] == [2, 2, 1]
    np.testing.assert_array_equal(np.concatenate(got["total"]), (np.array(steps) - 1) * 10 + [0, 0, 1, 1])
    assert served.kinds == {"Tensor" if device else "ndarray"}
    assert (request.timings["grow"].steps, request.timings["sum"].steps) == (5, 3)
    assert request.timings["grow"].compute > 0
    del got
    await_empty(a, b)


def stop_at_one(task, outputs):
    if task.loops == {"l": 1}:
        task.stop()
    return outputs


def test_outputs_stream_and_a_node_stops(serve, a):
    serve().twist = stop_at_one

    async def read():
        return [(o.loops, o.tensor[0, 0]) async for o in a.submit("g", {"x": X}) if o.name == "steps"]

    assert asyncio.run(read()) == [((0,), 1), ((1,), 2)]


@pytest.mark.parametrize(
    ("twist", "cause"),
    [
        (lambda task, outputs: task.fail("no room"), "failed the request: no room"),
        (lambda task, outputs: {**outputs, "y": 1}, "it has no output 'y'"),
        (lambda task, outputs: {"wide": outputs["wide"]}, 'gave no output "x"'),
        (lambda task, outputs: {**outputs, "x": object()}, "output 'x': .*not a regular array"),
        (lambda task, outputs: {**outputs, "wide": np.zeros(3)}, "sharded along axis 1"),
        (lambda task, outputs: 7, "not a dict of outputs"),
    ],
)
def test_one_request_fails_alone(serve, a, twist, cause):
    served = serve()
    served.twist = lambda task, outputs: twist(task, outputs) if task.params == b"bad" else outputs
    good, bad = a.submit("g", {"x": X}), a.submit("g", {"x": X}, params="bad")
    with pytest.raises(tensorferry.RejectedError, match=cause):
        bad.result()
    assert len(good.result()["steps"]) == 5
    await_empty(a)


def test_an_exception_fails_the_batch_and_the_runner_goes_on(serve, a):
    served = serve()
    served.twist = lambda task, outputs: outputs[task.params.decode()]
    with pytest.raises(tensorferry.RejectedError, match="KeyError: 'k'"):
        a.submit("g", {"x": X}, params=b"k").result()
    served.twist = stop_at_one
    assert len(a.submit("g", {"x": X}).result()["steps"]) == 2


def test_every_end_is_told_once(serve, a, b):
    served = serve()
    seen, release = set(), threading.Event()
    served.twist = lambda task, outputs: outputs if seen.add(task.id) or release.is_set() else task.not_yet()
    late, cancelled, dropped, completed = (a.submit("g", {"x": X}, timeout=t) for t in (1, None, None, None))
    ids = [request.id for request in (late, cancelled, dropped, completed)]
    with pytest.raises(TimeoutError, match="deadline"):
        late.result()
    cancelled.cancel()
    with pytest.raises(tensorferry.CancelledError):
        cancelled.result()
    del dropped
    release.set()
    completed.result()
    await_empty(a, b)
    deadline = time.monotonic() + WAIT_LIMIT
    while len(served.gone) < len(seen) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sorted(served.gone) == sorted(seen) and ids[3] in seen and seen <= set(ids)


def test_steering(serve, a):
    serve().twist = stop_at_one
    plan = {None: "grow", "grow": tensorferry.Walk("grow", {"x": X + 100})}
    steps = a.submit("g", {"x": X}, steer={"p": lambda after: plan.pop(after, None)}).result()["steps"]
    assert [step[0, 0] for step in steps] == [1, 2, 101, 102]
    with pytest.raises(tensorferry.InvalidError, match='no walk "shrink"'):
        a.submit("g", {"x": X}, steer={"p": lambda after: "shrink"}).result()


def test_bad_requests_and_runners(serve, a):
    with pytest.raises(tensorferry.InvalidError, match='has no input "y"'):
        a.submit("g", {"x": X, "y": X})
    with pytest.raises(tensorferry.NotFoundError):
        a.submit("h")
    runner = tensorferry.Runner("g", "a")
    runner.node("grwo")(list)
    with runner.client, pytest.raises(tensorferry.InvalidError, match="it has grow, sum"):
        runner.serve()
    waiting = a.submit("g", {"x": X})
    a.undeploy("g")
    with pytest.raises(tensorferry.ClosedError, match="was removed"):
        waiting.result()
