"""What the tests share beside fixtures."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np

#: Bounds every wait that should end at once, so that a hang is a failure.
WAIT_LIMIT = 20.0
#: How often a test interrupts each call. CI and `make test-thorough` ask for more.
INTERRUPTS = int(os.environ.get("TENSORFERRY_TEST_INTERRUPTS", "500"))
KIB, MIB = 1 << 10, 1 << 20


def eventually(condition, what=lambda: "the condition never held"):
    deadline = time.monotonic() + WAIT_LIMIT
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.005)


def pause(pid):
    """Stops a child process. It returns once every thread has stopped, which the signal alone does not ensure."""
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)


def used(client):
    return client.status()["arena"]["used_bytes"]


def expect_used(client, size):
    eventually(lambda: used(client) == size, lambda: f"{size} bytes should be in use: {client.status()}")


def expect_empty(*clients):
    """Waits until the workers hold nothing and nobody waits on them."""
    for client in clients:

        def empty(client=client):
            status = client.status()
            return not any(
                [status["arena"]["used_bytes"], *map(status.get, ["tensors", "channels", "waiting_sends"])]
            )

        eventually(empty, client.status)


def expect_consumers(client, count=1):
    eventually(lambda: sum(channel["consumers"] for channel in client.status()["channels"] or ()) == count)


def expect_waiting_sends(client, count=1):
    eventually(lambda: client.status()["waiting_sends"] == count)


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def numbered(n, size=8):
    return {"x": np.full(size // 8, n, np.int64)}


def take(client, channel="inbox"):
    """Finishes the next numbered pass, and returns its number."""
    with client.recv(channel, timeout=WAIT_LIMIT) as p:
        assert (p["x"] == p["x"][0]).all()
        return int(p["x"][0])


def churn(client):
    """Writes over all the free space of the client's worker."""
    status = client.status()
    count = (status["arena"]["limit_bytes"] - status["arena"]["used_bytes"]) // (64 * KIB) - 2
    with client.reserve({str(i): (64 * KIB, "U8") for i in range(count)}, timeout=WAIT_LIMIT) as reservation:
        for name in reservation:
            reservation[name][:] = 0xEE


@contextlib.contextmanager
def full_arena(client):
    size = client.status()["arena"]["limit_bytes"]
    with client.reserve({str(i): (MIB, "U8") for i in range(size // MIB)}, timeout=WAIT_LIMIT):
        yield


def mappings():
    with open("/proc/self/maps") as maps:
        return [line for line in maps if "/memfd:tensorferry:" in line]


@contextlib.contextmanager
def python(source):
    """Runs a program that has imported the usual names, with pipes for its standard streams."""
    prelude = "import os, signal, sys, time\nimport numpy as np\nimport tensorferry\n"
    command = [
        sys.executable,
        "-u",
        "-W",
        "ignore::DeprecationWarning",
        "-c",
        prelude + textwrap.dedent(source),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run_python(source, status=0):
    """Runs a program to its end, and returns its output. If it succeeds, it must not complain."""
    with python(source) as process:
        output, errors = process.communicate(timeout=2 * WAIT_LIMIT)
    assert process.returncode == status, errors
    assert status or not errors, errors
    return output


def cli(*arguments):
    command = [os.environ["TENSORFERRY_BIN"], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT_LIMIT, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
