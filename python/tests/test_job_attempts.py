"""Which jobs lose an attempt when their runner stops."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry
from tensorferry._jobs import runner

X = {"x": np.arange(5)}


def interrupt(client):
    raise KeyboardInterrupt


def close(client):
    client.close()


def submit(client):
    return client.submit_job(X, channel="work", attempts=1, patience=30)


@pytest.mark.parametrize("stop", [interrupt, close])
def test_a_job_that_never_reached_the_function_keeps_its_attempt(pool, a, monkeypatch, stop):
    job, attempts = submit(a), []
    run = runner.JobRunner._run

    def stop_then_run(self, assignment):
        stop(first)
        run(self, assignment)

    with pool.connect("a") as first, monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(runner.JobRunner, "_run", stop_then_run)
        first.serve_jobs(lambda assignment: attempts.append(assignment.attempt), "work")
    assert attempts == []

    with ThreadPoolExecutor(1) as thread, pool.connect("a") as second:
        thread.submit(second.serve_jobs, lambda assignment: {"y": assignment.input["x"]}, "work")
        assert job.result(timeout=30)["y"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("stop", [interrupt, close])
def test_a_job_that_was_running_loses_its_attempt(pool, a, stop):
    job = submit(a)
    with pool.connect("a") as client, contextlib.suppress(KeyboardInterrupt):
        client.serve_jobs(lambda _: stop(client), "work")
    with pytest.raises(tensorferry.WorkerLostError):
        job.result(timeout=30)
