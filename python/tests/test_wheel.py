"""The package's build, its command, and how it finds the program. scripts/check-install.sh does real installs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tensorferry
from tensorferry import _program

ROOT = Path(__file__).resolve().parents[2]


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def command(tmp_path):
    """Returns a function that gives the command line of the installed command, whose program is a script."""
    shutil.copy(ROOT / "python/src/_tensorferry_command.py", tmp_path)

    def with_program(body):
        if body:
            write_script(tmp_path / "tensorferry/_bundle/bin/tensorferry", body)
        code = (
            f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import _tensorferry_command as c; c.main()"
        )
        return [sys.executable, "-c", code]

    return with_program


def test_the_command_becomes_the_program(command):
    line = [*command('printf "%s|" $$ "$@"; exit 42'), "two words", "", b"\xff"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == b"%d|two words||\xff|" % process.pid
    assert process.returncode == 42


@pytest.mark.parametrize("name", ["SIGPIPE", "SIGXFSZ"])
def test_the_program_does_not_inherit_what_python_ignores(command, name):
    number = signal.Signals[name]
    assert subprocess.call(command(f"ulimit -c 0; kill -{number:d} $$")) == -number


def test_the_command_names_a_program_that_is_missing(command):
    result = subprocess.run(command(None), capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "_bundle/bin/tensorferry: No such file or directory; install" in result.stderr


def test_the_program_is_the_variables_or_the_packages_or_the_paths(tmp_path, monkeypatch):
    chosen, bundled, on_path = (write_script(tmp_path / name / "tensorferry", "") for name in "abc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORFERRY_BIN", "a/tensorferry")
    monkeypatch.setattr(_program, "_BUNDLED", bundled)
    monkeypatch.setenv("PATH", str(tmp_path / "c"))
    assert _program.find() == chosen
    monkeypatch.setenv("TENSORFERRY_BIN", "a")
    with pytest.raises(tensorferry.Error, match="TENSORFERRY_BIN is 'a'"):
        _program.find()
    monkeypatch.delenv("TENSORFERRY_BIN")
    assert _program.find() == bundled
    os.remove(bundled)
    assert _program.find() == on_path
    os.remove(on_path)
    with pytest.raises(tensorferry.Error, match="install the package with pip"):
        _program.find()


@pytest.fixture
def source(need, tmp_path):
    """A copy of the checkout, without the program's source."""
    need("setuptools")
    source = tmp_path / "source"
    unwanted = shutil.ignore_patterns("tests", ".*", "__pycache__", "*.so", "*.go", "*.egg-info", "_bundle")
    for folder in "python", "native":
        shutil.copytree(ROOT / folder, source / folder, ignore=unwanted)
    for name in "pyproject.toml", "setup.py", "go.mod", "README.md":
        shutil.copy(ROOT / name, source)
    return source


def build(source, kind, **env):
    """Builds as `pip install ./python` does, and returns the result."""
    code = f"import build_backend; build_backend.build_{kind}({str(source.parent)!r})"
    options = {"cwd": source / "python", "env": {**os.environ, **env}, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", code], check=False, **options)


def test_a_build_names_all_the_tools_that_it_lacks_at_once(source, tmp_path):
    write_script(tmp_path / "tools/go", "echo go version go1.19.8 linux/amd64")
    write_script(tmp_path / "tools/pkg-config", "exit 1")
    result = build(source, "wheel", PATH=str(tmp_path / "tools"), CC="cc")
    message = result.stderr[result.stderr.index("error: building tensorferry") :]
    assert result.returncode == 1
    assert all(tool in message for tool in ("a C compiler (cc)", "Go 1.26 or later", "libzmq with its"))
    assert "apt-get install gcc libc6-dev libzmq3-dev\n" in message


def test_an_editable_install_runs_the_checkouts_program(source, tmp_path):
    write_script(
        tmp_path / "tools/go", 'echo go version go1.99.0; [ "$1" = version ] || install -D "$0" "$3"'
    )
    compiler = write_script(tmp_path / "tools/cc", 'for a; do [ "$last" != -o ] || : >"$a"; last=$a; done')
    path = f"{tmp_path / 'tools'}:{os.environ['PATH']}"
    result = build(source, "editable", PATH=path, CC=compiler, LDSHARED=compiler)
    assert result.returncode == 0, result.stderr
    link = source / "python/src/tensorferry/_bundle/bin/tensorferry"
    assert link.samefile(source / "bin/tensorferry")


def test_the_program_has_the_version_of_the_package(program):
    printed = subprocess.run([program, "version", "--json"], check=True, capture_output=True).stdout
    assert json.loads(printed)["version"] == tensorferry.__version__
