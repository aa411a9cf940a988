"""What becomes of a pass that its caller gave no verdict, and of sends as a program ends."""

import asyncio
import contextlib
import gc
import logging
import random
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    INTERRUPTS,
    WAIT_LIMIT,
    eventually,
    expect_consumers,
    expect_empty,
    numbered,
    python,
    run_python,
    take,
)


def send_ten(client):
    return [client.send("a/inbox", numbered(n)) for n in range(10)]


def expect_back(client, numbers, redelivered=()):
    # The worker may hear of a process's end only after the next receive.
    eventually(lambda: sum(channel["depth"] for channel in client.status()["channels"]) >= len(numbers))
    for n in numbers:
        with client.recv("inbox", timeout=WAIT_LIMIT) as p:
            assert (p["x"][0], p.redelivered) == (n, n in redelivered)
    del p
    expect_empty(client)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, None])
def test_the_untouched_passes_of_many_wait_in_order(a, error):
    transfers = send_ten(a)
    with contextlib.suppress(ValueError, KeyboardInterrupt):
        for p in a.recv_many("inbox"):
            with p:
                if p["x"][0] == 2 and error:
                    raise error
                if p["x"][0] == 2:
                    break
    a.status()
    assert not any(transfer.done.done() for transfer in transfers[3:])
    expect_back(a, range(2 if error else 3, 10), redelivered=[2])


def test_a_waiting_consumer_gets_the_first_of_the_untouched_passes(a, pool):
    send_ten(a)
    passes = a.recv_many("inbox")
    with pool.connect("a") as other, ThreadPoolExecutor() as threads:
        taken = threads.submit(take, other)
        expect_consumers(a, 2)
        del passes
        assert taken.result() == 0
    expect_back(a, range(1, 10))


def handle(p):
    raise ValueError(p["x"][0])


def caught(client):
    try:
        handle(client.recv("inbox"))
    except ValueError:
        pass


def caught_by_name(client):
    try:
        handle(client.recv("inbox"))
    except ValueError as error:
        assert error.args == (0,)


def in_a_thread(client):
    hook, threading.excepthook = threading.excepthook, lambda _: None
    thread = threading.Thread(target=lambda: handle(client.recv("inbox")))
    thread.start()
    thread.join()
    threading.excepthook = hook


def in_a_future(client):
    with ThreadPoolExecutor() as threads:
        threads.submit(handle, client.recv("inbox"))


def in_a_task(client):
    async def work(p):
        handle(p)

    async def main():
        await asyncio.gather(work(await client.arecv("inbox")), return_exceptions=True)

    asyncio.run(main())


def in_a_cancelled_task(client):
    async def work():
        p = await client.arecv("inbox")
        asyncio.current_task().cancel()
        await asyncio.sleep(len(p))

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(work())
    gc.collect()


def in_an_expression(client):
    with contextlib.suppress(KeyError):
        client.recv("inbox")["missing"]


def in_a_loop(client):
    with contextlib.suppress(ValueError):
        for p in client.passes("inbox"):
            handle(p)


def in_a_loop_over_a_variable(client):
    passes = client.passes("inbox")
    with contextlib.suppress(ValueError):
        for p in passes:
            handle(p)


def in_an_async_loop(client):
    async def main():
        with contextlib.suppress(ValueError):
            async for p in client.passes("inbox"):
                handle(p)

    asyncio.run(main())


@pytest.mark.parametrize(
    "drop",
    [
        caught,
        caught_by_name,
        in_a_thread,
        in_a_future,
        in_a_task,
        in_a_cancelled_task,
        in_an_expression,
        in_a_loop,
        in_a_loop_over_a_variable,
        in_an_async_loop,
    ],
)
def test_a_pass_that_an_exception_drops_is_redelivered(a, drop):
    a.send("a/inbox", numbered(0))
    drop(a)
    expect_back(a, [0], redelivered=[0])


def test_a_pass_that_is_dropped_beside_a_handled_exception_is_finished(a):
    transfers = send_ten(a)

    def read(p):
        try:
            raise ValueError
        except ValueError:
            return p["x"][0]

    assert read(a.recv("inbox")) == 0
    p = a.recv("inbox")
    try:
        raise ValueError
    except ValueError:
        assert a.recv("inbox")["x"][0] == 2
    p = None
    for p in a.passes("inbox"):
        try:
            handle(p)
        except ValueError:
            break
    del p

    def keep_an_error():
        try:
            raise ValueError
        except ValueError as error:
            cycle = error
        return bool(cycle)

    def call_it(p):
        return keep_an_error()

    assert call_it(a.recv("inbox"))
    gc.collect()
    for transfer in transfers[:5]:
        transfer.done.result(WAIT_LIMIT)


@pytest.mark.parametrize("scope", ["global p", "pass"], ids=["global", "local"])
@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(1)", 1), ("sys.exit('why')", 1), ("raise SystemExit(2)", 2), ("sys.exit()", 0), ("pass", 0)],
)
def test_the_exit_status_decides(a, scope, ending, status):
    transfers = send_ten(a)
    source = f"""
        def main():
            {scope}
            client = tensorferry.connect("a")
            p = client.recv_many("inbox")
            p[0]["x"]
            {ending}
        main()
    """
    run_python(source, status)
    expect_back(a, range(0 if status else 1, 10), redelivered=[0])
    transfers[0].done.result(WAIT_LIMIT)


def run_child(tmp_path, method, body):
    """Runs body in a child of multiprocessing, and returns the child's status and complaints."""
    script = tmp_path / "program.py"
    script.write_text(
        "import multiprocessing, sys, threading, time, numpy as np, tensorferry\n"
        f"def child():\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        "if __name__ == '__main__':\n"
        f"    process = multiprocessing.get_context({method!r}).Process(target=child)\n"
        "    process.start(), process.join(), sys.exit(process.exitcode)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60, check=False)
    return done.returncode, done.stderr


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("scope", ["global p", "pass"], ids=["global", "local"])
@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("sys.exit()", 0), ("pass", 0)])
def test_the_status_of_a_child_decides(a, tmp_path, method, scope, ending, status):
    transfer = a.send("a/inbox", numbered(0))
    body = f"{scope}\np = tensorferry.connect('a').recv('inbox')\n{ending}"
    assert run_child(tmp_path, method, body)[0] == status
    if status:
        expect_back(a, [0], redelivered=[0])
    transfer.done.result(WAIT_LIMIT)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_all_that_a_child_and_its_threads_send_arrives(a, tmp_path, method):
    body = """
        client = tensorferry.connect("a")

        def send(numbers):
            for n in numbers:
                client.send("a/inbox", {"x": np.full(1 << 15, n)}, block=False)

        send(range(25))
        threading.Timer(0.1, send, [range(25, 50)]).start()
    """
    assert run_child(tmp_path, method, body) == (0, "")
    expect_back(a, range(50))


def test_a_failure_that_nobody_asks_for_is_logged(a, caplog):
    caplog.set_level(logging.ERROR, "tensorferry")
    assert a.send("asked/inbox", numbered(0), block=False).accepted.exception(WAIT_LIMIT)
    a.send("a/cancelled", numbered(0), block=False).cancel()
    a.send("nobody/inbox", numbered(0), block=False)
    eventually(lambda: caplog.messages)
    a.send("a/inbox", numbered(0), block=False)
    a.recv("inbox", timeout=WAIT_LIMIT).fail("too small")
    eventually(lambda: len(caplog.messages) > 1)
    first, second = caplog.messages
    assert "send to nobody/inbox failed" in first and "too small" in second


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_such_a_failure_is_reported_at_the_exit(a, tmp_path, method):
    body = "global t\nt = tensorferry.connect('a').send('nobody/inbox', {'x': b'1'}, block=False)"
    status, complaints = run_child(tmp_path, method, body)
    assert (status, complaints.count("send to nobody/inbox failed")) == (0, 1)


@pytest.mark.parametrize(
    "call",
    [
        "got += (client.recv('inbox'),)",
        "got += client.recv_many('inbox', 3)",
        "got += (next(client.passes('inbox')),)",
        "got += (client.fetch('a/key'),)",
        "client.send('a/inbox', {'x': np.full(1, sent)}); sent += 1",
    ],
    ids=["recv", "recv_many", "passes", "fetch", "send"],
)
def test_interrupts_at_random_moments_lose_no_pass(a, call):
    with python(f"""
        import random
        client, armed, count, sent, seen, got = tensorferry.connect("a"), False, 0, 0, [], []
        sending = "send" in {call!r}
        client.publish("key", {{"x": np.full(1, -1)}})

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        took = 50e-6
        while count < {INTERRUPTS}:
            if not sending and sent - len(seen) < 3:
                client.send("a/inbox", {{"x": np.full(1, sent)}})
                sent += 1
                continue
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, took))
                {call}
                armed = False
                took = max(took * 0.95, 2e-6)
            except KeyboardInterrupt:
                armed = False
                count += 1
                took *= 1.02
            if sending and count % 64 == 0:
                client.send("a/inbox", {{"x": np.full(1, -1)}})
                while not got or got[-1]["x"][0] >= 0:
                    got += client.recv_many("inbox")
            for p in got:
                with p:
                    assert not p.redelivered
                    seen += [n for n in p["x"].tolist() if n >= 0]
            got.clear()

        client.drop("a/key")
        client.send("a/inbox", {{"x": np.full(1, -1)}})
        while (n := int(client.recv("inbox")["x"][0])) >= 0:
            seen.append(n)
        # An interrupted send may have been accepted, and is then sent again.
        assert (sorted(set(seen))[:sent] if sending else seen) == list(range(sent))
        print("done")
        input()
    """) as process:
        assert process.stdout.readline() == "done\n", process.stderr.read()
        expect_empty(a)


def test_cancelled_receives_lose_no_pass(a):
    async def main():
        chance, cancelled, n = random.Random(1), 0, 0
        a.send("a/inbox", numbered(n))
        while cancelled < INTERRUPTS:
            task = asyncio.ensure_future(a.arecv("inbox"))
            for _ in range(chance.randrange(1, 8)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                cancelled += 1
                continue
            with task.result() as p:
                assert (p["x"][0], p.redelivered) == (n, False)
            n += 1
            a.send("a/inbox", numbered(n))
        return n

    expect_back(a, [asyncio.run(main())])


@pytest.mark.parametrize(
    "block", ["if client := tensorferry.connect('a'):", "with tensorferry.connect('a') as client:"]
)
def test_what_was_sent_before_a_failure_arrives(a, block):
    source = f"""
        tensorferry._io.process.LINGER_AFTER_FAILURE *= 10  # for a slow machine
        {block}
            for n in range(20):
                client.send("a/inbox", {{"x": np.full(1 << 16, n)}}, block=False)
            1 / 0
    """
    run_python(source, 1)
    expect_back(a, range(20))


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("try: work(client)\nfinally: client.close()", 1),
        ("try: p = client.recv('inbox'); 1 / 0\nfinally: client.close()", 1),
        ("try: work(client)\nexcept ValueError as error: kept = error", 0),
        ("with client: future = ThreadPoolExecutor().submit(work, client); future.exception()", 0),
    ],
)
def test_a_pass_that_only_a_kept_exception_has_is_put_back_at_the_end(a, program, status):
    a.send("a/inbox", numbered(0))
    prelude = """
        from concurrent.futures import ThreadPoolExecutor
        client = tensorferry.connect("a")
        def work(client):
            p = client.recv("inbox")
            raise ValueError
    """
    run_python(textwrap.dedent(prelude) + program, status)
    expect_back(a, [0], redelivered=[0])


def test_an_error_that_a_console_has_shown_is_no_failure_of_the_program(a):
    source = """
        import code, contextlib, io
        with contextlib.redirect_stderr(io.StringIO()):
            code.InteractiveInterpreter().runsource("1 / 0")
        tensorferry._io.process.LINGER_AFTER_FAILURE = 0
        client = tensorferry.connect("a")
        for n in range(20):
            client.send("a/inbox", {"x": np.full(1 << 16, n)}, block=False)
    """
    run_python(source)
    expect_back(a, range(20))


def test_a_child_that_first_imports_the_package_finishes_its_pass(a):
    transfer = a.send("a/inbox", numbered(0))
    program = """
        import multiprocessing
        def child():
            global p
            import tensorferry
            p = tensorferry.connect("a").recv("inbox")
        multiprocessing.get_context("fork").Process(target=child).start()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=60)
    transfer.done.result(WAIT_LIMIT)
