"""Jobs, from both sides."""

import asyncio
import contextlib
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorferry

X = {"x": np.arange(5)}


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def serving(pool, function, **options):
    with pool.connect("b") as client:
        runner = threading.Thread(target=client.serve_jobs, args=(function, "work"), kwargs=options)
        runner.start()
        until(lambda: client.status()["runners"])
        yield
    runner.join(30)
    assert not runner.is_alive()


def test_a_job_has_a_result_logs_and_progress(pool, a, b):
    def double(job):
        job.progress(1, 2)
        job.step("double", 3, 4)
        job.log("état \udc80")
        job.result_metadata["of"] = job.input.metadata["name"]
        return {"y": 2 * job.input["x"]}

    lines = []
    with serving(pool, double, labels="fast", mandatory_labels=["private"]):
        options = {"channel": "work", "metadata": {"name": "x"}, "labels": [["slow"], ["fast", "private"]]}
        job = a.submit_job(X, on_log=lines.append, **options)
        with job.result(timeout=30) as result:
            assert (result["y"].tolist(), result.metadata) == ([0, 2, 4, 6, 8], {"of": "x"})
        status = b.job_status(job.id)
        assert status == job.status() == a.jobs()[0]
        assert (status["state"], status["worker"]) == ("completed", "b")
        assert status["progress"] == {"done": 1, "total": 2}
        assert status["step"] == {"name": "double", "done": 3, "total": 4}
        assert [(line["text"], line["step"]) for line in lines] == [("état ?", "double")]
        assert b.job_logs(job.id) == lines

        with pool.connect("a") as leaving:
            detached = leaving.submit_job(X, keep=30, **options).id
        until(lambda: "result" in a.job_status(detached))
        assert a.fetch(a.job_status(detached)["result"])["y"][4] == 8
        assert asyncio.run(a.submit_job(X, keep=30, **options).aresult())["y"][4] == 8

        with pytest.raises(tensorferry.NotFoundError, match="nothing matches"):
            a.submit_job(X, channel="work", labels="fast").result()
        with pytest.raises(tensorferry.RejectedError, match="KeyError: 'name'"):
            a.submit_job(X, channel="work", labels="private").result()


def test_jobs_run_together_and_are_cancelled_either_way(pool, a, b):
    stopped = []

    def work(job):
        try:
            while job.input.metadata["kind"] == "checking":
                job.step("turn")
                time.sleep(0.005)
            assert job.aborted.wait(30)
        finally:
            stopped.append(job.input.metadata["kind"])

    def start(kind, **options):
        return a.submit_job(X, channel="work", metadata={"kind": kind}, **options)

    with serving(pool, work, concurrency=2):
        checking, ignoring = start("checking"), start("ignoring")
        until(lambda: checking.status()["state"] == ignoring.status()["state"] == "running")
        with pytest.raises(tensorferry.FullError, match="all are full"):
            start("checking", queue=False).result()
        with pytest.raises(tensorferry.Timeout):
            checking.result(timeout=0.01)
        ignoring.cancel()
        checking.cancel()
        with pytest.raises(tensorferry.CancelledError):
            checking.result()
        assert (stopped, ignoring.status()["state"]) == (["checking"], "running")
        ignoring.cancel(force=True)
        with pytest.raises(tensorferry.CancelledError):
            ignoring.result()
        with pytest.raises(tensorferry.Timeout, match="deadline"):
            start("ignoring", timeout=0.3).result()
        dropped = start("checking").id
        until(lambda: a.job_status(dropped)["state"] == "cancelled")
        until(lambda: a.status()["tensors"] == b.status()["tensors"] == 0)


def test_every_task_that_awaits_a_job_is_woken(pool, a, b):
    go = threading.Event()

    def work(job):
        assert go.wait(30)
        return {"y": job.input["x"]}

    async def await_twice(job):
        tasks = [asyncio.ensure_future(job.aresult()) for _ in range(2)]
        await asyncio.sleep(0)  # both wait now
        go.set()
        return await asyncio.wait_for(asyncio.gather(*tasks), 30)

    with serving(pool, work):
        first, second = asyncio.run(await_twice(a.submit_job(X, channel="work")))
        assert first is second and first["y"][4] == 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"channel": "c", "graph": "g"},
        {"channel": "c", "labels": ["a", ["b"]]},
        {"channel": "c", "labels": "a,b"},
    ],
)
def test_a_malformed_job_is_refused(a, options):
    with pytest.raises(tensorferry.InvalidError):
        a.submit_job(X, **options)
    assert a.jobs() == []


def test_the_page_runs(pool, program, safetensors, tmp_path, monkeypatch):
    from safetensors.numpy import load_file, save_file

    page = (Path(__file__).resolve().parents[2] / "docs/guides/jobs.md").read_text()
    (config,), (runner, client, run), (shell, run_commands) = (
        re.findall(f"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("yaml", "python", "sh")
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(program).parent}:{Path(sys.executable).parent}", prepend=":")
    Path("worker.yaml").write_text(config)
    Path("doubler.py").write_text(runner)
    save_file(X, "in.safetensors")
    pool.start("a")
    pool.start("b", "--config", "worker.yaml")
    subprocess.run(shell.splitlines()[-1], shell=True, check=True)
    assert load_file("out.safetensors")["y"].tolist() == [0, 2, 4, 6, 8]
    assert subprocess.check_output([sys.executable, "-c", client], text=True) == "[0 2 4]\n"
    assert len(subprocess.check_output([sys.executable, "-c", run], text=True).split(",")) == 3
    assert subprocess.check_output(["sh", "-ec", run_commands], text=True).count("channel double") == 4
