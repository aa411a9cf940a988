"""What the client keeps or does for each segment and tensor, and what it says of a long wait."""

import os
import time

import numpy as np
from support import MIB, WAIT_LIMIT, eventually, expect_empty, numbered

import tensorferry


def test_a_segment_takes_no_file_descriptor(a):
    before = len(os.listdir("/proc/self/fd"))
    for n in range(4):
        a.send("a/inbox", numbered(n, 3 * MIB))
    passes = a.recv_many("inbox")
    assert [p["x"][0] for p in passes] == [0, 1, 2, 3]
    assert a.status()["arena"]["segments"] == 4
    assert len(os.listdir("/proc/self/fd")) <= before


def test_releasing_tensors_one_by_one_is_linear(a):
    def cost(count):
        a.send("a/inbox", {"x": tensorferry.Rows(np.zeros((count, 1)))})
        with a.recv("inbox") as p:
            start = time.thread_time()
            for name in list(p):
                p.release(name)
            return (time.thread_time() - start) / count

    assert cost(40_000) < 8 * cost(2_000)  # a quadratic cost would give 20
    expect_empty(a)


def test_a_send_that_waits_long_says_once_who_holds_the_space(a, b, pool, caplog, monkeypatch):
    monkeypatch.setattr(tensorferry._io.log, "SLOW_SEND", 0.05)
    with tensorferry.connect("b", name="keeper") as keeper, pool.connect("a") as sender:
        a.send("b/inbox", {str(i): np.zeros(MIB, np.uint8) for i in range(15)})
        with keeper.recv("inbox") as p:
            views = dict(p)
        transfer = sender.send("a/other", numbered(1, 2 * MIB), block=False)
        eventually(lambda: caplog.messages)
        time.sleep(0.2)
        views.clear()
        transfer.accepted.result(WAIT_LIMIT)
    (message,) = caplog.messages
    assert "a send has waited 0.05 s" in message and "client keeper" in message
