"""The script of the GPU check, around stand-ins for the programs that it runs."""

import gzip
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/gpu-check.sh"


@pytest.fixture
def check(tmp_path):
    """Runs it with a Python that is the given shell script, and returns its status and its table."""
    shutil.copy(SCRIPT, tmp_path / "run.sh")
    (tmp_path / "bin").mkdir()
    for name in "gpu", "worker":
        (tmp_path / f"bin/{name}.test.gz").write_bytes(gzip.compress(b"#!/bin/sh\necho '--- PASS: TestIt'"))

    def run(python, *parts):
        for name, body in ("tensorferry", ":"), ("python", python):
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        env = {**os.environ, "PYTHON": "python", "OUT": str(tmp_path / "out")}
        done = subprocess.run(
            ["bash", tmp_path / "run.sh", *parts], env=env, capture_output=True, text=True, check=False
        )
        return done.returncode, dict(re.findall(r"^(\S+) +\d+s  (.*)", done.stdout, re.MULTILINE))

    return run


def test_it_passes_only_if_every_part_ran_and_torch_comes_first(check):
    status, table = check("echo 5 passed")
    assert (
        status == 0 and next(iter(table)) == "torch-tests" and all(r.startswith("ok") for r in table.values())
    )
    for python, why in [
        ('case "$2" in *torch.cuda*) exit 1;; esac; echo 5 passed', "did not run: python has no torch"),
        ("exit 1", "did not run: python is not Python 3.11"),
        ("echo 5 passed, 1 skipped", "tests were skipped"),
        (":", "no test ran"),
    ]:
        status, table = check(python)
        assert status == 1 and why in table["torch-tests"] and table["demo"] == "ok"


def test_parts_can_be_chosen(check):
    status, table = check("exit 1", "demo")
    assert (status, table["demo"], table["torch-tests"]) == (0, "ok", "not chosen")
    assert check("exit 1", "dmeo")[0] == 1


def test_its_limits_add_up_to_less_than_it_promises():
    text = SCRIPT.read_text()
    limits = re.findall(r"^(?:part \S+|python_can|.*&& timeout) (\d+)", text, re.MULTILINE)
    (minutes,) = re.findall(r"within (\d+) minutes", text)
    assert len(limits) > 12 and sum(int(limit) + 1 for limit in limits) <= 60 * int(minutes)
