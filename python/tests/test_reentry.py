"""Calls that meet a send in the middle of its copy, or of its wait."""

import contextlib
import os
import signal
import threading

import numpy as np
from stalled import Stalled
from support import KIB, MIB, WAIT_LIMIT, eventually, expect_waiting_sends, numbered, pause, python, take

import tensorferry


def test_a_lease_that_comes_after_closing_frees_none_that_is_being_written(a, pool):
    client = pool.connect("a")

    def send(x):
        with contextlib.suppress(tensorferry.Error):
            client.send("a/old", {"x": x})

    def lent():
        return a.status()["arena"]["lent_bytes"]

    size, pid = 64 * KIB, pool.pid("a")
    send(np.zeros(size, np.uint8))  # it brings a lease for eight
    client.status()
    with Stalled(size) as stalled:
        # The worker answers these with another lease only once the client has closed.
        pause(pid)
        for _ in range(5):
            client.send("a/old", {"x": np.zeros(size, np.uint8)}, block=False).cancel()
        writer = threading.Thread(target=send, args=[stalled.array])
        writer.start()
        eventually(stalled.readers)
        client.close(timeout=0)
        os.kill(pid, signal.SIGCONT)
        a.purge("a/old")
        for _ in range(100):
            assert lent()
    writer.join()
    eventually(lambda: not lent())


def test_a_signal_handler_may_send_while_a_send_waits(a, pool):
    pool.start("c", "--channel-limit", "1MiB")
    with pool.connect("c") as c:
        c.send("c/inbox", numbered(0, MIB))
        with python("""
            client = tensorferry.connect("c")

            def handler(*_):
                client.recv("inbox").close()
                client.send("c/inbox", {"x": np.full(1, 2)}, timeout=10)

            signal.signal(signal.SIGUSR1, handler)
            client.send("c/inbox", {"x": np.full(30_000, 1)})
        """) as process:
            expect_waiting_sends(c)
            process.send_signal(signal.SIGUSR1)
            assert process.wait(WAIT_LIMIT) == 0, process.stderr.read()
        assert (take(c), take(c)) == (1, 2)
