"""The worker that a client starts for a GPU."""

import os
import subprocess

import pytest
from default_rig import environment_of, home_in
from gpu_rig import NATIVE
from support import run_python

FIRST, SECOND = (f"GPU-face0203-0405-0607-0809-0a0b0c0d0e0{n}" for n in (0, 1))


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    """A fake driver that needs no variable to have two GPUs, since such a worker inherits none."""
    folder = tmp_path_factory.mktemp("driver")
    (folder / "two.c").write_text(
        "#include <stdlib.h>\n"
        '__attribute__((constructor(101))) static void two(void) { setenv("FAKE_CUDA_DEVICES", "2", 1); }\n'
    )
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-pthread", "-o", folder / "libcuda.so.1"]
    subprocess.run([*command, folder / "two.c", *NATIVE.glob("fake/src/*.c")], check=True)
    return folder


@pytest.fixture
def home(program, two_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(two_gpus))
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with home_in(tmp_path, monkeypatch) as home:
        yield home


def test_processes_share_a_gpus_worker_however_they_number_it(home, monkeypatch):
    send = """
        from gpu_rig import Cuda, noise
        with tensorferry.connect(device="cuda:{0}", start=True) as client:
            data = noise(4 << 20)
            client.send("inbox", dict(x=Cuda({0}).tensor(data)))
            with client.recv("inbox") as p:
                assert (p["x"] == data).all()
            status = client.status()
            print(client.worker, status["device"]["uuid"], status["pid"])
    """
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    second = run_python(send.format(0)).split()
    pid = home.pid("default-0c0d0e01")
    assert second == ["default-0c0d0e01", SECOND, str(pid)]
    assert environment_of(pid)["CUDA_VISIBLE_DEVICES"] == SECOND

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert run_python(send.format(1)).split() == second
    assert run_python(send.format(0)).split()[:2] == ["default-0c0d0e00", FIRST]
    assert home.pid("default") is None


def test_it_starts_none_unasked_beside_another_or_for_a_hidden_gpu(home, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    run_python(f"""
        import pytest, tensorferry.testing
        with tensorferry.testing.workers() as pool:
            with pytest.raises(tensorferry.UnreachableError):
                tensorferry.connect(device="cuda:0", wait=0)
            with pytest.raises(tensorferry.UnavailableError, match="this process sees: cuda:0"):
                tensorferry.connect(device="{SECOND}", start=True)
            pool.start("mine", "--device", "cuda:0")
            with tensorferry.connect(device="cuda:0", start=True) as client:
                assert client.worker == "mine"
    """)
