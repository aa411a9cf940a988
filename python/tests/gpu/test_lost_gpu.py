"""A sticky CUDA error ends the worker, and `up` starts another."""

import subprocess

import pytest
from gpu_rig import MIB, WAIT_LIMIT, noise

import tensorferry

CONTEXT_DESTROYED, LAUNCH_FAILED = 709, 719


@pytest.mark.fake()
@pytest.mark.parametrize("code", [LAUNCH_FAILED, CONTEXT_DESTROYED])
def test_a_sticky_error_fails_the_passes_and_restarts_the_worker(rig, program, monkeypatch, code):
    x = rig.cuda.tensor(noise(MIB))
    monkeypatch.setenv("FAKE_CUDA_FAIL", f"cuStreamSynchronize:40:{code}")
    command = [program, "up", "--require-gpu", "--arena", "16MiB", "--copy-path", "loop"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as up:
        try:
            with tensorferry.connect(device="cuda:0", wait=WAIT_LIMIT) as a:
                first, events = a.status()["pid"], a.events(follow=True, timeout=WAIT_LIMIT)
                queued = a.send("gpu0/waits", {"x": b"x"})
                with pytest.raises(tensorferry.DeviceError):
                    for _ in range(40):
                        round_trip_to(a, x)
                with pytest.raises(tensorferry.DeviceError, match="lost its GPU"):
                    queued.done.result(WAIT_LIMIT)
                kinds = [event["kind"] for event in events]
                assert {"resource.device_lost", "node.unavailable", "node.stopped"} <= set(kinds)
                assert ("resource.device_reset" in kinds) == (code == CONTEXT_DESTROYED)
            with tensorferry.connect("gpu0", wait=WAIT_LIMIT) as a:
                assert a.status()["pid"] != first
                round_trip_to(a, x)
        finally:
            up.kill()


def round_trip_to(client, x):
    client.send("gpu0/in", {"x": x})
    with client.recv("in") as p:
        assert (p["x"] == x.host).all()
