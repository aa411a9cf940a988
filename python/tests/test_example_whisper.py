"""The example with a real model, on speech that espeak-ng makes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/transcribe.py"


def test_whisper_in_two_processes_gives_the_transcript_of_one(pool, need, torch, tmp_path):
    need("transformers")
    if not shutil.which("espeak-ng"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("espeak-ng is not installed")
    speech = tmp_path / "speech.wav"
    text = "Good morning. How are you today?"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", speech, text], check=True)
    command = [sys.executable, EXAMPLE, speech, "--check"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    transcript, verdict = done.stdout.splitlines()
    assert "good morning" in transcript.lower() and verdict == "This equals the one-process run."
