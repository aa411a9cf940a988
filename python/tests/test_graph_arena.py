"""Graphs on an arena that is too small for all their requests at once."""

import concurrent.futures
import contextlib
import threading
import time

import numpy as np
import pytest
from support import WAIT_LIMIT

import tensorferry
import tensorferry.testing

MIB = 1 << 20

CHAIN = """
name: g
inputs: [x]
walks:
  main:
    - {node: p, inputs: [x], outputs: {m: q}}
    - {node: q, inputs: [m], outputs: {y: client}}
placement: [{nodes: [p, q], workers: [a]}]
"""

ACCUMULATING = """
name: g
inputs: [x]
walks:
  main:
    - loop: l
      max: 1000
      body: [{node: p, inputs: [x], outputs: {x: p, big: nowhere}}]
      accumulate: {big: q.all}
    - {node: q, inputs: [all], outputs: {y: client}}
placement: [{nodes: [p, q], workers: [a]}]
"""


@contextlib.contextmanager
def serving(tmp_path, text, *runners, device=None):
    (tmp_path / "graph.yaml").write_text(text)
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(tensorferry.testing.workers("a", arena="32MiB"))
        a = stack.enter_context(pool.connect("a"))
        a.deploy(tmp_path / "graph.yaml")
        for nodes in runners:
            runner = tensorferry.Runner("g", "a", device=device)
            for name, function in nodes.items():
                runner.node(name, max_batch=4)(function)
            thread = threading.Thread(target=runner.serve, daemon=True)
            thread.start()
            stack.callback(runner.client.close)
            stack.callback(thread.join, WAIT_LIMIT)
            stack.callback(runner.stop)
        yield a


def test_a_fast_producer_leaves_its_consumer_room(tmp_path):
    def p(batch):
        return [{"m": np.full(MIB, task["x"], "u1")} for task in batch]

    def q(batch):
        time.sleep(0.02)
        return [{"y": task["m"] + 1} for task in batch]

    with serving(tmp_path, CHAIN, {"p": p}, {"q": q}) as a, concurrent.futures.ThreadPoolExecutor(96) as pool:
        got = pool.map(
            lambda x: int(a.submit("g", {"x": x}, timeout=WAIT_LIMIT).result()["y"][0][-1]), range(96)
        )
        assert list(got) == list(range(1, 97))


def test_a_request_that_outgrows_the_arena_says_so_and_can_be_removed(tmp_path):
    def p(batch):
        for task in batch:
            if task["x"] == 1:
                task.stop()
        return [{"x": task["x"] - 1, "big": np.zeros(MIB, "u1")} for task in batch]

    def q(batch):
        return [{"y": len(task.tensors("all"))} for task in batch]

    with serving(tmp_path, ACCUMULATING, {"p": p}, {"q": q}) as a:
        with pytest.raises(tensorferry.Error, match='cannot stage its outputs: the arena of worker "a"'):
            a.submit("g", {"x": 100}, timeout=2).result()
        assert a.submit("g", {"x": 3}, timeout=WAIT_LIMIT).result()["y"] == [3]


def test_inputs_that_were_read_do_not_keep_new_requests_out(tmp_path):
    def p(batch):
        return [{"m": int(task["x"][0])} for task in batch]

    with serving(tmp_path, CHAIN, {"p": p}, {"q": lambda batch: [task.not_yet() for task in batch]}) as a:
        requests = [a.submit("g", {"x": np.ones(2 * MIB, "u1")}, timeout=WAIT_LIMIT) for _ in range(24)]
        assert a.status()["graphs"][0]["active"] == len(requests)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_kept_output_changes_library_whatever_its_dtype(tmp_path, need, device, dtype):
    torch, ml_dtypes = need("torch"), need("ml_dtypes")
    values = [[1, 2], [-0.5, 8]]
    other = (
        np.array(values, getattr(ml_dtypes, dtype))
        if device
        else torch.tensor(values).to(getattr(torch, dtype))
    )

    def q(batch):
        assert isinstance(batch[0]["m"], torch.Tensor if device else np.ndarray)
        return [{"y": task["m"]} for task in batch]

    with serving(tmp_path, CHAIN, {"p": lambda batch: [{"m": other.T}], "q": q}, device=device) as a:
        (y,) = a.submit("g", {"x": 0}, timeout=WAIT_LIMIT).result()["y"]
        assert (y.dtype.name, y.astype("f4").T.tolist()) == (dtype, values)
