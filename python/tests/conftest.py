"""Fixtures. Every test talks to real worker processes.

The program is $TENSORFERRY_BIN, or else bin/tensorferry, which `make build` writes.
"""

import importlib
import os
from pathlib import Path

import pytest

import tensorferry.testing

ROOT = Path(__file__).resolve().parents[2]

# Programs that the tests start inherit these.
os.environ["TENSORFERRY_BIN"] = os.path.abspath(os.environ.get("TENSORFERRY_BIN") or ROOT / "bin/tensorferry")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(tensorferry.__file__).parents[1]), os.environ.get("PYTHONPATH")])
)


@pytest.fixture(scope="session")
def need():
    """Imports an optional package. Without it a test is skipped, but in CI it fails."""

    def load(name):
        try:
            return importlib.import_module(name)
        except ImportError as error:
            reason = f"{name} cannot be imported: {error}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return load


@pytest.fixture(scope="session")
def torch(need):
    return need("torch")


@pytest.fixture(scope="session")
def safetensors(need):
    return need("safetensors")


@pytest.fixture(scope="session")
def ml_dtypes(need):
    return need("ml_dtypes")


@pytest.fixture(scope="session")
def program():
    path = os.environ["TENSORFERRY_BIN"]
    if not os.access(path, os.X_OK):
        pytest.exit(f"there is no program at {path}: run `make build`, or set TENSORFERRY_BIN", 1)
    return path


@pytest.fixture
def pool(program):
    """A runtime directory with no worker yet. Those started in it have small arenas."""
    with tensorferry.testing.workers(arena="16MiB", flags=["--segment", "4MiB"]) as pool:
        yield pool


@pytest.fixture
def a(pool):
    """A client of the worker "a"."""
    pool.start("a")
    with pool.connect("a") as client:
        yield client


@pytest.fixture
def b(pool):
    """A client of the worker "b"."""
    pool.start("b")
    with pool.connect("b") as client:
        yield client
