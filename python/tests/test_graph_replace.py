"""A runner across the replacement of its graph."""

import threading
import time

from support import WAIT_LIMIT

import tensorferry

OLD = """
name: g
inputs: [x]
walks:
  old:
    - {node: add, inputs: [x], outputs: {x: double}}
    - {node: double, inputs: [x], outputs: {x: client}}
placement: [{nodes: [add, double], workers: [a]}]
"""
NEW = """
name: g
inputs: [x]
walks:
  new:
    - {node: double, inputs: [x], outputs: {x: add}}
    - {node: add, inputs: [x], outputs: {x: client}}
placement: [{nodes: [add, double], workers: [a]}]
"""


def test_a_runner_serves_both_graphs_and_goes_on(a, tmp_path):
    (tmp_path / "old").write_text(OLD)
    (tmp_path / "new").write_text(NEW)
    a.deploy(tmp_path / "old")
    runner, gone, begun, released = tensorferry.Runner("g", "a"), [], threading.Event(), threading.Event()
    runner.gone(gone.append)

    @runner.node
    def add(batch):
        return [{"x": task["x"] + 1} for task in batch]

    @runner.node
    def double(batch):
        for task in batch:
            if task.params == b"hold" and not released.is_set():
                begun.set()
                task.not_yet()  # its input stays in the runner meanwhile
        return [{"x": task["x"] * 2} for task in batch]

    def submit(x, params=b""):
        return a.submit("g", {"x": x}, params=params, timeout=WAIT_LIMIT)

    thread = threading.Thread(target=runner.serve)
    thread.start()
    try:
        held = submit(10, b"hold")
        assert begun.wait(WAIT_LIMIT)
        a.deploy(tmp_path / "new", replace=True)
        assert [int(submit(x).result()["x"][0]) for x in (1, 2)] == [3, 5]
        released.set()
        assert int(held.result()["x"][0]) == 22
        a.deploy(tmp_path / "old", replace=True)
        assert int(submit(3).result()["x"][0]) == 8
        deadline = time.monotonic() + WAIT_LIMIT
        while len(gone) < 4:
            assert time.monotonic() < deadline, gone
            time.sleep(0.01)
        assert thread.is_alive() and len(set(gone)) == 4
    finally:
        runner.stop()
        thread.join()
        runner.client.close()
