"""Jobs with weights, runs and secrets."""

import numpy as np
import pytest
from support import WAIT_LIMIT, eventually
from test_jobs import serving

import tensorferry
from tensorferry._jobs import job as _job

X = {"x": np.arange(5)}
SECRET = "hf_Zq81LwX7vKp03TnB5yRc"


def test_weights_are_there_before_the_job_begins(pool, a, b, safetensors, tmp_path):
    from safetensors.numpy import save_file

    def scale(job):
        a.drop(f"a/sha256/{job.weights[0]}")
        with b.weights(job.weights[0]) as model:
            job.step("scale")
            job.log("careful", stream="stderr")
            return {"y": model["w"] * job.input["x"]}

    save_file({"w": np.full(5, 3)}, tmp_path / "model")
    digest = a.put_weights(tmp_path / "model")
    with serving(pool, scale):
        job = a.submit_job(X, channel="work", weights=digest)
        with job.result(timeout=WAIT_LIMIT) as result:
            assert result["y"].tolist() == [0, 3, 6, 9, 12]
        steps = [(step["name"], step["outcome"]) for step in job.status()["history"]]
        assert steps == [("prepare", "completed"), ("scale", "completed")]
        assert [(line["step"], line["stream"]) for line in a.job_logs(job.id)] == [("scale", "stderr")]
        with pytest.raises(tensorferry.UnavailableError, match="no worker has weights"):
            a.submit_job(X, channel="work", weights=["0" * 64]).result(timeout=WAIT_LIMIT)


def test_a_run_is_cancelled_with_a_reason(pool, a, b):
    told = []

    def spin(job):
        try:
            while not job.aborted.wait(0.005):
                job.step("spin")
        except tensorferry.CancelledError as error:
            told.append((job.run, str(error)))
            raise

    with serving(pool, spin):
        running = a.submit_job(X, channel="work", run="sweep")
        eventually(lambda: "history" in running.status())
        waiting, other = (b.submit_job(X, channel="work", run=run) for run in ("sweep", "other"))
        assert [job["id"] for job in a.jobs(run="sweep")] == [running.id, waiting.id]
        assert [job["id"] for job in a.jobs("b", run="sweep")] == [waiting.id]
        assert a.jobs(run="none") == []
        other.cancel(reason="not now")
        assert len(a.cancel_run("sweep", reason="wrong data")) == 2
        for job, reason in (running, "wrong data"), (waiting, "wrong data"), (other, "not now"):
            with pytest.raises(tensorferry.CancelledError, match=f"it was cancelled: {reason}$"):
                job.result(timeout=WAIT_LIMIT)
    assert told[0] == ("sweep", f"job {running.id} has been cancelled: wrong data")


def test_a_secret_is_hidden_in_all_that_a_runner_says(pool, a, b, caplog):
    got = []

    def leak(job):
        got.append((dict(job.secrets), repr(job.secrets)))
        job.log(f"using {job.secrets['TOKEN']}")
        raise PermissionError(dict(job.secrets))

    with serving(pool, leak):
        job = a.submit_job(X, channel="work", secrets={"TOKEN": SECRET})
        with pytest.raises(tensorferry.RejectedError, match=r"\{'TOKEN': '\*\*\*'\}"):
            job.result(timeout=WAIT_LIMIT)
    assert got == [({"TOKEN": SECRET}, "<secrets ['TOKEN']>")]
    assert a.job_logs(job.id)[0]["text"] == "using ***"
    assert job.status()["secret_names"] == ["TOKEN"]
    assert "PermissionError: {'TOKEN': '***'}" in caplog.text
    assert SECRET[:8] not in caplog.text + str(job.status())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secrets": SECRET}, "must be a mapping"),
        ({"secrets": {"TOKEN": SECRET.encode()}}, "must be a str"),
        ({"secrets": {"TOKEN": SECRET + "\udc80"}}, "not valid Unicode"),
        ({"secrets": {"": SECRET}}, "a secret's name"),
        ({"secrets": {"TOKEN": SECRET * 1000}}, "above the limit of 16384"),
        ({"secrets": {str(n): SECRET for n in range(65)}}, "above the limit of 64"),
        ({"secrets": {"TOKEN": SECRET}, "channel": "", "graph": "g"}, "cannot have secrets"),
        ({"weights": "model.safetensors"}, "is not a SHA-256"),
        ({"weights": ["0" * 64] * 2}, "twice"),
        ({"weights": [f"{n:064}" for n in range(17)]}, "above the limit of 16"),
        ({"run": "two\nlines"}, "control character"),
    ],
)
def test_bad_options_are_refused(a, options, message):
    with pytest.raises(tensorferry.Error, match=message) as caught:
        a.submit_job(X, **{"channel": "work", **options})
    assert SECRET[:8] not in repr(caught.value)
    assert a.jobs() == []


def test_a_run_keeps_the_jobs_of_the_workers_that_answered(a, monkeypatch):
    real = _job.query
    monkeypatch.setattr(_job, "query", lambda *args, **kw: {**real(*args, **kw), "unanswered": ["c: gone"]})
    job = a.submit_job(X, channel="work", run="sweep")
    with pytest.raises(tensorferry.UnavailableError, match="did not answer: c: gone") as caught:
        a.cancel_run("sweep")
    assert [status["id"] for status in caught.value.jobs] == [job.id]
