"""The speech example, on two hosts of a pool."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

from support import PATIENCE

import tensorferry

SPEECH = Path(__file__).resolve().parents[2] / "examples/speech"


def test_speech_across_two_hosts_equals_one_process(program, torch, safetensors, tmp_path):
    graph = (SPEECH / "graph.yaml").read_text().replace("llm", "llm-cpu0").replace("codec", "codec-cpu0")
    (tmp_path / "graph.yaml").write_text(graph)
    state = ["--state", tmp_path / "state"]
    with contextlib.ExitStack() as stack:

        def start(*command, **env):
            process = stack.enter_context(subprocess.Popen(command, env={**os.environ, **env}))
            stack.callback(process.kill)

        start(program, "coordinator", "--listen", "127.0.0.1:0", *state)
        token = subprocess.check_output([program, "token", "create", "--uses", "2", *state], text=True)
        for host in "llm", "codec":
            up = f"up --cpu 1 --arena 16MiB --listen 127.0.0.1:0 --name-prefix {host}"
            start(program, *up.split(), TENSORFERRY_DIR=tmp_path / host, TENSORFERRY_JOIN=token)
            start(
                sys.executable,
                SPEECH / "speech.py",
                TENSORFERRY_DIR=tmp_path / host,
                TENSORFERRY_GRAPH="speech",
                TENSORFERRY_WORKER=f"{host}-cpu0",
            )
        prompt = torch.arange(4) * 8
        with torch.no_grad():
            codes, audio = runpy.run_path(SPEECH / "speech.py")["in_one_process"](prompt)

        llm = stack.enter_context(tensorferry.connect("llm-cpu0", dir=tmp_path / "llm", wait=PATIENCE))
        llm.deploy(tmp_path / "graph.yaml")
        got = llm.submit("speech", {"prompt": prompt}, timeout=4 * PATIENCE).result()
        assert len(got["audio"]) > 1
        assert [int(token) for token in got["token"]] == codes.tolist()
        assert b"".join(chunk.tobytes() for chunk in got["audio"]) == audio.numpy().tobytes()
        assert llm.status()["bytes_pulled"] == audio.numpy().nbytes
