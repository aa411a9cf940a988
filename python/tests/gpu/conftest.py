"""Runs each test that asks for `rig` in a process of its own, since a process picks its driver once.

That is the fake driver, or with TENSORFERRY_TEST_GPU=1 whichever the loader finds.
"""

import functools
import os
import subprocess
import sys
import tempfile

import pytest
from gpu_rig import NATIVE, ON_REAL_DRIVER, Rig

import tensorferry.testing

CHILD = "TENSORFERRY_TEST_CHILD"


def pytest_configure(config):
    config.addinivalue_line("markers", "fake(version, **settings): needs the fake driver, so configured")


@pytest.fixture(scope="session")
def build_fake(tmp_path_factory):
    @functools.cache
    def build(version):
        folder = tmp_path_factory.mktemp("driver")
        flags = ["-O2" if version == 13000 else "-O0", f"-DFAKE_CUDA_VERSION={version}"]
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-pthread", *flags]
        subprocess.run([*command, "-o", folder / "libcuda.so.1", *NATIVE.glob("fake/src/*.c")], check=True)
        return folder

    return build


@pytest.fixture
def rig(request, program, build_fake, tmp_path):
    """In the test's own process, a Rig. In the parent, that process's environment."""
    if CHILD in os.environ:
        with tensorferry.testing.workers(arena="64MiB", flags=["--segment", "16MiB"]) as pool:
            yield Rig(pool)
        return
    env = {**os.environ, CHILD: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["FAKE_CUDA_COUNTERS"] = str(tmp_path / "counters")  # also if the loader happens to find the fake
    mark = request.node.get_closest_marker("fake")
    if not ON_REAL_DRIVER:
        settings = {"event_delay_us": 1000, **(mark.kwargs if mark else {})}
        env["LD_LIBRARY_PATH"] = str(build_fake(settings.pop("version", 13000)))
        env.update({f"FAKE_CUDA_{name.upper()}": str(value) for name, value in settings.items()})
    elif mark:
        pytest.skip("it needs the fake driver")
    yield env


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "rig" not in pyfuncitem.funcargs or CHILD in os.environ:
        return None
    test = f"{pyfuncitem.path}::{pyfuncitem.name}"
    options = ["-q", "-p", "no:cacheprovider", "-W", "error", "-o", "faulthandler_timeout=50"]
    # With a folder of its own, it leaves alone the shared one, which other runs clean up at the same time.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pytest", *options, f"--basetemp={scratch}/base", test]
        done = subprocess.run(command, env=pyfuncitem.funcargs["rig"], timeout=60, check=False)
    if done.returncode:
        pytest.fail("it failed in its own process", pytrace=False)
    return True
