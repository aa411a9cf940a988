"""TensorferryConnector, registered by vLLM-Omni's plug-in loader and made by its factory."""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import vllm.plugins
import vllm_omni.plugins
import yaml
from PIL import Image
from support import WAIT_LIMIT, eventually, expect_empty, full_arena
from vllm_omni.data_entry_keys import CodesStruct, MetaStruct, OmniPayloadStruct
from vllm_omni.distributed.omni_connectors import (
    ConnectorSpec,
    OmniConnectorFactory,
    load_omni_transfer_config,
)
from vllm_omni.distributed.omni_connectors.transfer_adapter.chunk_transfer_adapter import (
    OmniChunkTransferAdapter,
)

from tensorferry.integrations.vllm_omni import _connector

ROOT = Path(__file__).resolve().parents[4]
NAME = "TensorferryConnector"


def load_plugins(loader=vllm_omni.plugins.load_omni_general_plugins, vllm_too=True):
    OmniConnectorFactory._registry.pop(NAME, None)
    vllm.plugins.plugins_loaded = not vllm_too
    vllm_omni.plugins.omni_plugins_loaded = False
    loader()


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    """Puts the entry points of pyproject.toml on the path, as pip does."""
    folder = tmp_path_factory.mktemp("site") / "tensorferry-0.dist-info"
    folder.mkdir()
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {target}\n" for group in groups for name, target in groups[group].items()]
    (folder / "entry_points.txt").write_text("".join(lines))
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: tensorferry\nVersion: 0\n")
    sys.path.append(str(folder.parent))
    torch.set_num_threads(1)  # The threads of torch do not survive a fork.
    load_plugins()


@pytest.fixture(autouse=True)
def default_worker(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_WORKER", "a")


def connector(name=NAME, **extra):
    return OmniConnectorFactory.create_connector(ConnectorSpec(name=name, extra=extra))


@dataclasses.dataclass
class Step:
    number: int
    hidden: torch.Tensor


def payload():
    numbers = torch.arange(24.0).reshape(4, 6)
    return {
        "struct": OmniPayloadStruct(
            codes=CodesStruct(audio=numbers.long()), meta=MetaStruct(finished=torch.tensor(True))
        ),
        "tensors": (
            numbers.bfloat16(),
            numbers.T,
            torch.nn.Parameter(numbers),
            torch.empty(0, 3),
            numbers[0].expand(2, 6),
        ),
        "arrays": [np.arange(6).reshape(2, 3).T, np.array(["text"])],
        "dataclass": Step(1, numbers[1]),
        "image": Image.new("RGB", (2, 3), "red"),
        "plain": [None, 1.5, "é", b"\0bytes", {3: 4}],
    }


def described(value):
    if isinstance(value, torch.Tensor):
        return (
            type(value),
            value.dtype,
            value.shape,
            value.is_contiguous(),
            value.requires_grad,
            value.tolist(),
        )
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.c_contiguous, value.tolist()
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return [described(item) for item in value] if isinstance(value, list) else (type(value), value)


def test_either_loader_registers_the_connector():
    # A scheduler in a process of its own runs only vLLM's loader.
    for arguments in (
        (vllm.plugins.load_general_plugins, True),
        (vllm_omni.plugins.load_omni_general_plugins, False),
    ):
        load_plugins(*arguments)
        assert NAME in OmniConnectorFactory.list_registered_connectors()


def test_the_plug_in_imports_no_engine_into_plain_vllm():
    code = """
import sys, tensorferry.integrations.vllm_omni as plugin
plugin.register_if_imported()
assert not {"vllm", "vllm_omni", "sglang", "transformers", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=WAIT_LIMIT)


def test_the_guide_configures_an_edge(a):
    (text,) = re.findall(
        r"^```yaml\n(.*?)^```", (ROOT / "docs/guides/vllm-omni.md").read_text(), re.DOTALL | re.MULTILINE
    )
    spec = load_omni_transfer_config(config_dict=yaml.safe_load(text)).connectors["0", "1"]
    made = OmniConnectorFactory.create_connector(spec)
    assert isinstance(made, _connector.TensorferryConnector) and made.config["codec_chunk_frames"] == 25
    assert made.health()["status"] == "healthy"


def test_another_process_gets_once_what_the_built_in_connector_would_give(a, in_another_process):
    files = set(os.listdir("/dev/shm"))

    def put():
        assert connector().put("0", "1", "request/é" * 100, payload())[0]

    assert in_another_process(put) == 0
    receiver = connector()
    assert receiver.get("1", "2", "request/é" * 100) is None
    got, size = receiver.get("0", "1", "request/é" * 100, {"source_host": "127.0.0.1", "source_port": 1})
    assert receiver.get("0", "1", "request/é" * 100) is None
    expect_empty(a)
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "request" in name]
    with connector("SharedMemoryConnector") as theirs:
        key = uuid.uuid4().hex
        assert theirs.put("0", "1", key, payload())[0]
        assert described(got) == described(theirs.get("0", "1", key)[0])
    assert size > 24 * 8 and receiver.health()["gets"] == 1


def test_tensors_travel_beside_the_structure(a):
    sender = connector()
    assert sender.put("0", "1", "key", {"x": torch.ones(1 << 16), "y": np.ones(1 << 16)})[0]
    with a.fetch(_connector._key_of("0", "1", "key")) as received:
        assert [len(part) < 100 for part in received.to_object()] == [True, False, False]


def chunk_adapter(stage):
    model = SimpleNamespace(
        stage_id=stage, worker_type="generation", stage_connector_config={"name": NAME, "extra": {}}
    )
    made = OmniChunkTransferAdapter(
        SimpleNamespace(model_config=model, scheduler_config=SimpleNamespace(max_num_seqs=4))
    )
    made.custom_process_next_stage_input_func = lambda multimodal_output, **_: OmniPayloadStruct(
        codes=CodesStruct(audio=multimodal_output["frames"])
    )
    return made


def request(finished=False):
    return SimpleNamespace(
        request_id="inner",
        external_req_id="outer",
        resumable=False,
        is_finished=lambda: finished,
        num_computed_tokens=0,
        prompt_token_ids=[],
        output_token_ids=[],
        all_token_ids=[],
    )


def test_the_chunk_adapters_of_two_stages_stream_between_processes(a, in_another_process):
    def stream():
        sender = chunk_adapter(0)
        for number in range(3):
            sender.save_async({"frames": torch.arange(4) + number}, request(finished=number == 2))
        eventually(lambda: sender.connector.health()["puts"] == 3)

    assert in_another_process(stream) == 0
    receiver, waiting = chunk_adapter(1), request()
    for number in range(3):
        receiver._finished_load_reqs.clear()
        receiver.load_async(waiting)
        eventually(lambda: "inner" in receiver._finished_load_reqs and not receiver._registered_load_entries)
        assert waiting.prompt_token_ids == list(range(number, number + 4))
    assert "inner" in receiver.upstream_exhausted_requests
    expect_empty(a)
    receiver.shutdown()


def test_the_chunks_of_an_aborted_request_are_removed(a):
    sender = chunk_adapter(0)
    for _ in range(2):
        sender.save_async({"frames": torch.arange(4)}, request())
    eventually(lambda: len(a.status()["keys"] or ()) == 2)
    sender.cleanup("inner", "outer")
    expect_empty(a)
    sender.shutdown()


def test_what_a_killed_stage_has_put_goes_after_its_ttl(a, in_another_process):
    def put_and_crash():
        assert connector(ttl=0.2).put("0", "1", "key", payload())[0]
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_another_process(put_and_crash) == -signal.SIGKILL
    expect_empty(a)
    assert connector().get("0", "1", "key") is None


def test_cleanup_removes_one_key_and_close_the_others(a):
    sender, receiver = connector(), connector()
    for key in "r_0_1", "r_0_10", "r_0_11":
        assert sender.put("0", "1", key, key)[0]
    sender.cleanup("r_0_1")
    sender.cleanup("unknown")
    assert receiver.get("0", "1", "r_0_1") is None
    assert receiver.get_with_deadline("0", "1", "r_0_10", deadline=time.monotonic()) is None
    assert (
        receiver.get_with_deadline("0", "1", "r_0_10", deadline=time.monotonic() + WAIT_LIMIT)[0] == "r_0_10"
    )
    sender.close()
    sender.close()
    expect_empty(a)
    assert sender.put("0", "1", "late", 1) == (False, 0, None)


def test_the_record_of_keys_stays_small_and_keeps_the_unread(a):
    sender, receiver = connector(), connector()
    sender.put("0", "1", "unread", 1)
    for number in range(600):
        sender.put("0", "1", str(number), number)
        assert receiver.get("0", "1", str(number))[0] == number
    assert len(sender._published) < 300
    sender.close()
    expect_empty(a)


def test_stages_may_use_different_workers(a, b):
    assert connector(worker="a", sources={0: "a"}).put("0", "1", "key", b"bytes")[0]
    assert connector(worker="b").get("0", "1", "key") is None
    assert connector(worker="b", sources={0: "gone"}).get("0", "1", "key") is None
    assert connector(worker="b", sources={0: "a"}).get("0", "1", "key")[0] == b"bytes"
    expect_empty(a, b)


def test_a_lost_worker_fails_a_put_and_is_a_miss(pool):
    made = connector()
    pool.start("a")
    assert made.put("0", "1", "key", 1)[0]
    pool.kill("a")
    assert made.get("0", "1", "key") is None
    assert made.put("0", "1", "other", 1) == (False, 0, None)
    assert made.health()["status"] == "unhealthy"
    made.cleanup("other")
    pool.start("a")
    eventually(lambda: made.health()["status"] == "healthy")
    assert made.get("0", "1", "key") is None
    assert made.put("0", "1", "key", 2)[0] and made.get("0", "1", "key")[0] == 2


def test_a_payload_that_cannot_go_fails_its_put(a, caplog):
    made = connector()
    assert made.put("0", "1", "key", object()) == (False, 0, None)
    assert "cannot be encoded" in caplog.text
    assert made.put("0", "1", "key", torch.empty(32 << 20, dtype=torch.uint8)) == (False, 0, None)
    with full_arena(a), mock.patch.object(_connector, "TIMEOUT", 0.05):
        assert made.put("0", "1", "key", torch.ones(1 << 16)) == (False, 0, None)
    expect_empty(a)


@pytest.mark.parametrize(
    "extra", [{"ttl": 0}, {"ttl": None}, {"ttl": "60"}, {"worker": "a/b"}, {"sources": "a"}]
)
def test_a_bad_option_is_refused(extra):
    with pytest.raises(ValueError, match="ttl must|sources must|worker name"):
        connector(**extra)
