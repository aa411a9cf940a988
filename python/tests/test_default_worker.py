"""The worker that a client starts when none runs."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from default_rig import environment_of, has_ended, home_in
from support import MIB, WAIT_LIMIT, cli, eventually, noise, numbered, python, run_python, take

import tensorferry


@pytest.fixture
def home(program, tmp_path, monkeypatch):
    with home_in(tmp_path, monkeypatch) as home:
        yield home


def test_connect_starts_a_small_worker_that_grows(home):
    with tensorferry.connect() as client:
        status = client.status()
        assert (client.worker, status["pid"], status["warnings"]) == ("default", home.pid(), [])
        assert status["arena"]["capacity_bytes"] == 16 * MIB
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        assert 64 * MIB < status["arena"]["limit_bytes"] <= memory // 2
        data = noise(40 * MIB)
        client.send("inbox", {"x": data})
        with client.recv("inbox") as p:
            assert np.array_equal(p["x"], data)


def test_a_channel_may_fill_the_whole_arena(home):
    home.configure("arena: 5GiB")
    cli("start")
    home.configure("arena: 5GiB\nchannel-limit: 5GiB")
    assert json.loads(cli("reload", "--json"))["changed"] == []


def test_an_address_without_a_worker_is_the_clients_own(a, b):
    a.send(["inbox", "b/inbox", "a/inbox"], numbered(1))
    a.send("inbox", numbered(2))
    assert [take(a), take(a), take(b)] == [1, 1, 1]
    assert (b.purge("inbox"), a.purge("inbox")) == (0, 1)
    a.publish("key", numbered(3))
    with a.fetch("key") as p:
        assert p["x"][0] == 3
    with pytest.raises(tensorferry.NotFoundError):
        b.fetch("key")
    a.drop("key")
    with pytest.raises(tensorferry.Timeout, match="key a/key was not published"):
        a.fetch("key", wait=True, timeout=0.01)
    a.publish("kv/7", numbered(4))
    with pytest.raises(tensorferry.UnreachableError, match='did you mean "a/kv/7"'):
        a.fetch("kv/7")


def test_a_name_starts_nothing(home, monkeypatch):
    for name in "a", "default":
        with pytest.raises(tensorferry.UnreachableError):
            tensorferry.connect(name, wait=0)
    with pytest.raises(tensorferry.InvalidError, match="never started"):
        tensorferry.connect("a", start=True)
    monkeypatch.setenv("TENSORFERRY_WORKER", "a")
    with pytest.raises(tensorferry.UnreachableError, match="no worker 'a'"):
        tensorferry.connect(wait=0)
    assert not list(home.dir.iterdir())
    with tensorferry.connect(device="cpu", start=True) as client:
        assert client.worker == "default"


def test_fifty_processes_that_race_start_one(home):
    output = run_python("""
        gate, opener = os.pipe()
        for n in range(50):
            if os.fork() == 0:
                os.close(opener)
                os.read(gate, 1)
                with tensorferry.connect() as client:
                    client.send("inbox", {"x": np.array([n])})
                    os.write(1, b"%d " % client.status()["pid"])
                os._exit(0)
        os.close(opener)
        assert [os.wait()[1] for _ in range(50)] == [0] * 50
    """)
    assert output.split() == [str(home.pid())] * 50
    assert len(home.log().splitlines()) == 1, "no second worker tried to take the name"
    with tensorferry.connect() as client:
        assert sorted(take(client) for _ in range(50)) == list(range(50))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_it_survives_a_signal_to_its_starters_group(home, how):
    source = """
        os.setsid()
        for how in signal.SIGINT, signal.SIGHUP:  # a shell's background job ignores these
            signal.signal(how, signal.SIG_DFL)
        client = tensorferry.connect()
        client.send("inbox", {"x": np.array([7])})
        print(client.status()["pid"])
        time.sleep(60)
    """
    with python(source) as starter:
        pid = int(starter.stdout.readline())
        assert os.getsid(pid) == pid
        os.killpg(starter.pid, how)
        starter.communicate(timeout=WAIT_LIMIT)
    with tensorferry.connect() as client:
        assert (client.status()["pid"], take(client)) == (pid, 7)


STARTERS = {
    "python": 'exec "$0" -c "import tensorferry; tensorferry.connect().close()"',
    "shell": 'exec "$TENSORFERRY_BIN" start',
}


@pytest.mark.parametrize("starter", STARTERS)
def test_it_takes_nothing_from_its_starter(home, tmp_path, starter):
    home.configure("idle-exit: 1h")
    accidents = {"TENSORFERRY_ARENA": "1MiB", "TENSORFERRY_CONFIG": "none", "GOMAXPROCS": "1", "TOKEN": "x"}
    cpu = min(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(cpu), "sh", "-c", f"ulimit -S -f 8; {STARTERS[starter]}", sys.executable]
    with open(tmp_path / "private", "w") as private:
        # This returns only when nobody has its pipes any more.
        subprocess.run(
            command,
            input=b"",
            capture_output=True,
            pass_fds=[private.fileno()],
            cwd=tmp_path,
            env=os.environ | accidents,
            timeout=WAIT_LIMIT,
            check=True,
        )
    pid = home.pid()
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files.append(os.readlink(link))
    assert private.name not in files and not [file for file in files if file.startswith("pipe:")]
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    assert not set(accidents) & set(environment_of(pid))
    assert os.sched_getaffinity(pid) == os.sched_getaffinity(1)


def test_it_exits_only_with_no_client_no_pass_and_no_key(home):
    home.configure("idle-exit: 100ms")

    def expect_it_to_stay():
        time.sleep(0.3)
        assert home.pid() == pid

    with tensorferry.connect() as client:
        pid = home.pid()
        expect_it_to_stay()
        client.send("inbox", numbered(1))
    expect_it_to_stay()
    with tensorferry.connect() as client:
        assert take(client) == 1
        client.publish("key", numbered(2))
    expect_it_to_stay()
    with tensorferry.connect() as client:
        client.drop("key")
    eventually(lambda: has_ended(pid))
    assert [file.name for file in home.dir.iterdir()] == ["default.log"]
    assert "idle, so exiting" in home.log()


def test_a_client_that_meets_the_idle_exit_loses_nothing(home):
    home.configure("idle-exit: 20ms\nfirst-segment: 64KiB")
    pids, pause, rounds = [], 0.02, 0
    while len(set(pids)) < 10:
        rounds += 1
        with tensorferry.connect() as client:
            client.send("inbox", numbered(rounds))
            pids.append(client.status()["pid"])
        with tensorferry.connect() as client:
            assert take(client) == rounds
        # The pause settles where the worker has exited in half of the rounds.
        pause *= 1.05 if len(set(pids[-2:])) == 1 else 0.95
        time.sleep(pause)


def test_the_next_call_after_a_kill_starts_another(home):
    with tensorferry.connect() as client:
        killed = home.pid()
        os.kill(killed, signal.SIGKILL)
        eventually(lambda: client._session.current.ended)
        client.send("inbox", numbered(1))
        assert take(client) == 1
        assert client.status()["pid"] == home.pid() != killed


def test_nothing_is_left_after_every_client_is_killed(home):
    home.configure("idle-exit: 200ms")
    source = """
        os.setsid()
        client = tensorferry.connect()
        client.send("inbox", {"x": np.ones(1 << 20)})
        with client.recv("inbox") as p:
            view = p["x"]
        space = client.reserve({"y": (1 << 20, "U8")})
        if os.fork() == 0:
            print(client.status()["pid"])
            client.recv("inbox")
        time.sleep(60)
    """
    with python(source) as process:
        pid = int(process.stdout.readline())
        os.killpg(process.pid, signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    assert [file.name for file in home.dir.iterdir()] == ["default.log"]


def test_a_failure_to_start_says_why(home, monkeypatch, tmp_path):
    home.configure("arena: lots")
    with pytest.raises(tensorferry.UnavailableError, match=r'(?s)default\.log.*default\.yaml.*"lots"'):
        tensorferry.connect()
    home.configure("spill: /dev/null/folder")
    with pytest.raises(tensorferry.UnavailableError, match="cannot spill to /dev/null/folder") as caught:
        tensorferry.connect()
    assert "lots" not in str(caught.value)
    broken = tmp_path / "broken"
    broken.touch(0o700)
    monkeypatch.setenv("TENSORFERRY_BIN", str(broken))
    with pytest.raises(tensorferry.Error, match=f"cannot run {re.escape(str(broken))}.*format"):
        tensorferry.connect()


def test_the_commands_start_list_and_stop_it(home, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5))
    assert "to default/inbox" in cli("put", tmp_path / "x.npy", "--to", "inbox", "--to", "other")
    cli("put", tmp_path / "x.npy", "--key", "key")
    for source in ["--channel", "inbox"], ["--key", "key"]:
        cli("get", *source, "-o", tmp_path / "y.npy")
        assert np.load(tmp_path / "y.npy").tolist() == list(range(5))
    assert cli("drop", "key") == "dropped default/key\n"
    pid = home.pid()
    assert cli("start") == "default\n"
    assert re.search(rf"default +available +{pid} ", cli("status"))
    assert re.fullmatch(r"default: stopped; it had \d clients?, 1 unfinished pass and 0 keys\n", cli("stop"))
    assert "no worker is running" in cli("status")
    eventually(lambda: has_ended(pid))


def test_stop_ends_only_the_named_worker(pool):
    pool.start("a")
    pool.start("b")
    with pytest.raises(AssertionError, match="give --all, or --worker and one of a, b"):
        cli("stop")
    assert cli("stop", "--worker", "a").startswith("a: stopped")
    assert [worker["name"] for worker in json.loads(cli("status", "--json"))] == ["b"]
