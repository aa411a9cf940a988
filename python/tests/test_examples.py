"""The examples run as their README says, and each checks its own result."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def run(example):
    command = f"examples/{example}"
    assert f"python {command}\n" in (ROOT / "examples/README.md").read_text()
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=ROOT, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr  # as a producer's would be
    return done.stdout


def test_encoder_and_decoder_equal_one_process(program, torch):
    output = run("encoder_decoder.py")
    assert re.findall(r"request (\d): .* equal the one-process run", output) == ["0", "1", "2", "3"]


def test_kv_cache_is_fetched_out_of_order(program, torch):
    assert re.findall(r"(r\d): blocks .* arrived", run("kv_cache.py")) == ["r3", "r1", "r2"]


def test_go_producer_feeds_python(program):
    assert re.findall(r"frame (\d): uint8 \[480, 640\]", run("go_producer/consumer.py")) == ["0", "1", "2"]


def test_jobs_outlive_a_worker(program, safetensors, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    assert "60 jobs gave the right result" in run("jobs/jobs.py")


@pytest.mark.parametrize(("example", "results"), [("speech", 3), ("diffusion", 1), ("sharded", 4)])
def test_graphs_equal_one_process(program, torch, safetensors, monkeypatch, example, results):
    monkeypatch.setenv("PATH", f"{Path(program).parent}:{Path(sys.executable).parent}", prepend=":")
    assert run(f"{example}/{example}.py --check").count("the one-process run") == results
