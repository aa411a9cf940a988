"""The manual is true: its code runs, and it names what the code offers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorferry

DOCS = Path(__file__).resolve().parents[2] / "docs"


def test_python_blocks_run(pool, tmp_path):
    """Blocks marked python make one program. Those marked py need a GPU."""
    lines, inside = [], False
    for line in (DOCS / "guides/python.md").read_text().splitlines():
        inside = inside and line != "```"
        lines.append(line if inside else "")  # a traceback then has the page's line numbers
        inside = inside or line == "```python"
    assert "import tensorferry" in lines
    script = tmp_path / "python.md"
    script.write_text("\n".join(lines))
    pool.start("a")
    pool.start("b")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_python_page_names_every_error():
    page = (DOCS / "guides/python.md").read_text()
    errors = [name for name in tensorferry.__all__ if name.endswith("Error") and name != "Error"]
    assert [name for name in errors if f"`{name}`" not in page] == []


@pytest.mark.parametrize("command", ["put", "get"])
def test_cli_page_lists_every_flag(program, command):
    usage = subprocess.check_output([program, command, "--help"], text=True).split("Flags:")[1]
    flags = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", usage, re.MULTILINE)) - {"--help", "--timeout"}
    section = (DOCS / "reference/cli.md").read_text().split(f"\n## {command}\n")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| (?:`-\w`, )?`(--[\w-]+)", section, re.MULTILINE)) == flags


def test_configuration_page_lists_every_setting(program):
    usage = subprocess.check_output([program, "worker", "--help"], text=True).split("Flags:")[1]
    flags = set(re.findall(r"^ +--([\w-]+)", usage, re.MULTILINE)) - {"config", "until-eof"}
    assert (
        set(re.findall(r"^\| `([\w-]+)`", (DOCS / "reference/configuration.md").read_text(), re.MULTILINE))
        == flags
    )


def test_cli_page_names_every_status_field(a):
    a.send("a/inbox", {"x": b"x"})
    a.publish("key", {"x": b"x"})
    status = a.status()
    parts = [
        status,
        status["device"],
        status["arena"],
        *status["channels"],
        *status["keys"],
        *status["holders"],
    ]
    section = (DOCS / "reference/cli.md").read_text().split("\n## status\n")[1]
    assert {field for part in parts for field in part if f"`{field}`" not in section} == set()


def test_the_first_graph_runs(program, monkeypatch, tmp_path):
    page = (DOCS / "guides/graphs.md").read_text()
    (graph,), (runner, client) = (
        re.findall(f"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("yaml", "python")
    )
    (tmp_path / "graph.yaml").write_text(graph)
    monkeypatch.chdir(tmp_path)
    with tensorferry.testing.workers("a", "b") as pool:
        env = {**os.environ, "TENSORFERRY_GRAPH": "countdown"}
        runners = [
            subprocess.Popen([sys.executable, "-c", runner], env={**env, "TENSORFERRY_WORKER": w})
            for w in "ab"
        ]
        try:
            printed = subprocess.check_output([sys.executable, "-c", client], text=True, timeout=60)
            with pool.connect("a") as a:
                a.undeploy("countdown")
            assert [one.wait(60) for one in runners] == [0, 0]
        finally:
            for one in runners:
                one.kill()
    assert printed.split("\n") == ["n (0,) 2", "n (1,) 1", "n (2,) 0", "total () 3", ""]
