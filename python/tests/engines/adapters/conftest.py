"""These tests need the packages and the network namespace of scripts/test-adapters.sh."""

import multiprocessing
import os

import pytest
from support import WAIT_LIMIT

if not os.environ.get("TENSORFERRY_TEST_ADAPTERS"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def in_another_process():
    """Runs a function in a child, and returns its exit status. A fork spares it the engine's slow imports."""

    def run(function):
        child = multiprocessing.get_context("fork").Process(target=function)
        child.start()
        child.join(WAIT_LIMIT)
        status = child.exitcode
        child.kill()
        child.join()
        return status

    return run
