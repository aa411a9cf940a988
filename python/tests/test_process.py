"""Fork, exit and Ctrl-C."""

import itertools
import signal
import sys

import pytest
from support import (
    MIB,
    WAIT_LIMIT,
    eventually,
    expect_consumers,
    expect_empty,
    expect_waiting_sends,
    full_arena,
    numbered,
    python,
    run_python,
    take,
)


def test_a_forked_child_hides_no_death(a, b, pool):
    a.send("b/inbox", numbered(1))
    with python("""
        client = tensorferry.connect("b")
        p, reservation = client.recv("inbox"), client.reserve({"x": (1, "U8")})
        if os.fork():
            print("forked")
        else:
            p.close()
        sys.stdin.read()
    """) as parent:
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        with b.recv("inbox", timeout=WAIT_LIMIT) as p:
            assert p.redelivered
            p.requeue()
        pool.kill("b")
        expect_empty(a)  # so the child has closed the pipe to a as well


def test_a_forked_child_says_nothing_for_its_parent_and_connects_anew(a):
    transfer = a.send("a/inbox", numbered(1))
    run_python("""
        client = tensorferry.connect("a")
        p, reservation = client.recv("inbox"), client.reserve({"x": (1, "I64")})
        for _ in range(2):
            client.send("a/out", {"x": np.full(1, 2)})  # it now has a lease
        if not os.fork():
            p.fail("the child's verdict")
            p.close()
            reservation.abort()
            client.send("a/out", {"x": np.full(1 << 20, 3)})
            sys.exit()
        assert os.wait()[1] == 0
        reservation["x"][0] = 4
        reservation.send("a/out")
        client.send("a/out", {"x": np.full(1, 5)})
        assert p["x"][0] == 1
    """)
    transfer.done.result(WAIT_LIMIT)
    assert [take(a, "out") for _ in range(5)] == [2, 2, 3, 4, 5]
    expect_empty(a)


def test_a_forked_child_has_a_copy_of_a_reservation_and_cannot_write_the_arena(a):
    run_python("""
        with tensorferry.connect("a") as client, client.reserve({"x": (1 << 20, "U8")}) as reservation:
            view, (read, write) = reservation["x"], os.pipe()
            view[:] = 1
            if not os.fork():
                assert "rw-s" not in "".join(line for line in open("/proc/self/maps") if "/memfd:" in line)
                os.read(read, 1)
                assert (view == 1).all()
                view[:] = 3
                os._exit(0)
            view[:] = 2
            os.write(write, b".")
            assert os.wait()[1] == 0 and (view == 2).all()
    """)
    expect_empty(a)


def test_forking_while_other_threads_send(a):
    run_python("""
        import threading
        client, busy = tensorferry.connect("a"), True

        def echo(channel, size):
            client.send(f"a/{channel}", {"x": np.full(size, size)}, timeout=20)
            with client.recv(channel, timeout=20) as p:
                assert (p["x"] == size).all()

        def work(size):
            while busy:
                echo(str(size), size)

        threads = [threading.Thread(target=work, args=[size]) for size in (1, 100_000)]
        for thread in threads:
            thread.start()
        try:
            for _ in range(10):
                if not os.fork():
                    signal.alarm(30)
                    echo("child", 100_000)
                    os._exit(0)
                assert os.wait()[1] == 0
        finally:
            busy = False
    """)
    expect_empty(a)


def test_exit_without_close_sends_and_finishes(a):
    transfer = a.send("a/inbox", numbered(1))
    run_python("""
        client = tensorferry.connect("a")
        p = client.recv("inbox")
        view, reservation = p["x"], client.reserve({"x": (1, "U8")})
        client.send("a/out", {"x": np.full(1 << 20, 2)}, block=False)
        tensorferry.connect("a").send("a/other", {"x": np.full(1 << 17, 3)}, block=False)
    """)
    transfer.done.result(WAIT_LIMIT)
    assert (take(a, "out"), take(a, "other")) == (2, 3)
    expect_empty(a)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("p = client.recv('inbox'); 1 / 0", 1),
        ("for p in client.passes('inbox'): 1 / 0", 1),
        ("with client.recv('inbox'): sys.exit(3)", 3),
        ("p = client.recv('inbox'); os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    ],
)
def test_a_program_that_fails_loses_no_pass(a, ending, status):
    a.send("a/inbox", numbered(1))
    run_python(f"def main():\n client = tensorferry.connect('a')\n {ending}\nmain()", status)
    with a.recv("inbox", timeout=WAIT_LIMIT) as p:
        assert p.redelivered


@pytest.mark.parametrize(
    ("call", "blocked"),
    [
        ("recv('inbox')", expect_consumers),
        ("send('a/inbox', {'x': np.full(1, 0)})", expect_waiting_sends),
        ("reserve({'x': (1, 'U8')})", expect_waiting_sends),
    ],
)
def test_ctrl_c_ends_a_blocked_call_and_nothing_else(a, call, blocked):
    with python(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = tensorferry.connect("a")
        input()
        try:
            client.{call}
        except KeyboardInterrupt:
            print("interrupted")
        input()
        client.send("a/inbox", {{"x": np.full(1, 1)}})
    """) as process:
        with full_arena(a):
            print(file=process.stdin, flush=True)
            blocked(a)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n"
            blocked(a, 0)
        expect_empty(a)
        assert process.communicate("\n", WAIT_LIMIT) == ("", "")
    assert take(a) == 1


def interrupted(point, work):
    """Runs work, raising KeyboardInterrupt at the point-th place where Python looks for
    signals: as a function begins or a built-in one returns. Reports whether it got that far."""
    seen = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(seen) == point:
            raise KeyboardInterrupt

    # Python reports an interrupt that meets a finalizer, and goes on.
    hook = sys.unraisablehook
    sys.unraisablehook = lambda report: report.exc_type is KeyboardInterrupt or hook(report)
    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return next(seen) > point


def test_ctrl_c_at_every_point_of_a_recv(a):
    for point in itertools.count():
        transfer, got = a.send("a/inbox", numbered(point)), []
        a.send("a/inbox", numbered(-1))
        reached = interrupted(point, lambda got=got: got.append(a.recv("inbox", timeout=WAIT_LIMIT)))
        with got[0] if got else a.recv("inbox", timeout=WAIT_LIMIT) as p:
            assert (p["x"][0], p.redelivered) == (point, False)
        transfer.done.result(WAIT_LIMIT)
        assert take(a) == -1
        if not reached:
            break
    assert point > 0
    expect_empty(a)


def test_letting_go_runs_no_python_that_ctrl_c_could_cut_short(a):
    transfer = a.send("a/inbox", numbered(1))
    p = a.recv("inbox")
    views = [p["x"]]
    assert not interrupted(0, lambda: (p.close(), views.clear()))
    transfer.done.result(WAIT_LIMIT)
    expect_empty(a)


@pytest.mark.parametrize("size", [8, MIB // 2, None], ids=["lease", "round trip", "reservation"])
def test_ctrl_c_at_every_point_of_a_send(a, size):
    def send(n, tensors):
        if size:
            return a.send("a/inbox", tensors, timeout=WAIT_LIMIT)
        with a.reserve({"x": (1, "I64")}) as reservation:
            reservation["x"][0] = n
            return reservation.send("a/inbox")

    for point in itertools.count():
        tensors = numbered(point, size or 8)
        reached = interrupted(point, lambda n=point, tensors=tensors: send(n, tensors))
        tensors["x"][::2] = -2
        for _ in range(2):  # the second finds a lease
            a.send("a/inbox", numbered(-1), timeout=WAIT_LIMIT)
        got = [take(a), take(a)]
        assert got == [-1, -1] or [*got, take(a)] == [point, -1, -1]
        if not reached:
            break
    assert point > 0
    expect_empty(a)


def test_signals_at_random_moments_spoil_and_leak_nothing(a):
    with python("""
        import random
        client, armed, count, last = tensorferry.connect("a"), False, 0, -1
        sys.unraisablehook = lambda _: None

        def handler(*_):
            global armed, count
            if armed:
                armed, count = False, count + 1
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handler)
        n = 0

        def work():
            global armed, n
            armed = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
            while armed:
                n += 1
                client.send("a/inbox", {"x": np.full(1 << n % 3 * 8, n)}).staged.result()
                for p in client.recv_many("inbox", timeout=20):
                    with p:
                        view = p["x"]
                        assert view.min() == view.max() <= n
                        del view

        while count < 500:
            try:
                work()
            except KeyboardInterrupt:
                pass
        client.status()
        print("done")
        sys.stdin.read()
    """) as process:
        assert process.stdout.readline() == "done\n", process.stderr.read()

        def spent():
            a.purge("a/inbox")
            return not a.status()["arena"]["used_bytes"]

        eventually(spent, a.status)


def test_optional_packages_are_imported_only_when_needed(a):
    output = run_python("""
        with tensorferry.connect("a") as client:
            client.send("a/inbox", {"x": np.ones(3).T, "half": tensorferry.Raw(b"ab", "BF16", [1])})
            with client.recv("inbox") as p:
                p["x"], p.raw("half"), p.copy_into({"x": np.zeros(3)})
                assert not {"torch", "ml_dtypes", "asyncio"} & set(sys.modules)
                assert "libcuda" not in open("/proc/self/maps").read()
                sys.modules.update(torch=None, ml_dtypes=None)  # as if they were not installed
                for call in p.to_torch, lambda: p["half"]:
                    try:
                        call()
                    except tensorferry.Error as error:
                        print(error)
    """)
    assert "needs torch" in output and "tensor 'half': NumPy needs a recent ml_dtypes" in output
