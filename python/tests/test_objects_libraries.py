"""The real classes of TensorDict, transformers and ml_dtypes."""

import numpy as np
import pytest

from tensorferry import InvalidError, _objects


@pytest.fixture(scope="module")
def tensordict(need):
    return need("tensordict")


@pytest.fixture(scope="module")
def transformers(need):
    return need("transformers")


def carry(client, obj, *allow):
    client.send_object("a/in", obj)
    with client.recv("in") as p:
        return p.to_object(allow=allow)


@pytest.fixture
def batch(tensordict, torch):
    return tensordict.TensorDict({"obs": torch.randn(2, 3), "next": {"done": torch.ones(2) > 0}}, [2], "cpu")


def test_a_tensordict_needs_only_its_class(a, tensordict, batch):
    for sent in batch, batch[1], batch.clone().lock_():
        got = carry(a, sent, tensordict.TensorDict)
        assert type(got) is type(got["next"]) is tensordict.TensorDict and (got == sent).all()
        assert (got.batch_size, got.device, got.is_locked) == (sent.batch_size, sent.device, sent.is_locked)


def test_other_kinds_of_tensordict_arrive(a, tensordict, batch):
    stacked = tensordict.lazy_stack([batch, batch.clone()])
    got = carry(a, stacked, tensordict.TensorDict, tensordict.LazyStackedTensorDict)
    assert type(got) is type(stacked) and (got == stacked).all()
    got = carry(a, batch.consolidate(), "tensordict._reductions._rebuild_tensordict_files_consolidated")
    assert got.is_consolidated() and (got == batch).all()
    batch["task"] = "stack blocks"
    assert carry(a, batch, tensordict.TensorDict, tensordict.NonTensorData)["task"] == "stack blocks"


def test_send_points_to_send_object(a, batch, torch):
    x = torch.ones(2)
    for tensors in (
        batch,
        {"x": batch},
        {"x": {"y": x}},
        {"x": [{"y": x}]},
        {"x": [x, x[:1]]},
        {"x": [x, 1]},
        [x],
    ):
        with pytest.raises(InvalidError, match="send_object"):
            a.send("a/in", tensors)


def test_a_model_goes_on_from_an_output_and_its_cache(a, transformers, torch):
    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=8, vocab_size=20, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    sent = model(torch.tensor([[1, 2, 3]]), use_cache=True)
    with pytest.raises(
        InvalidError, match="DynamicCache, .*DynamicLayer, .*CausalLMOutputWithCrossAttentions;"
    ):
        carry(a, sent)
    got = carry(a, sent, type(sent), transformers.DynamicCache, transformers.DynamicLayer)
    assert type(got) is type(sent) and got.logits is got["logits"] and torch.equal(got.logits, sent.logits)
    theirs, ours = (model(torch.tensor([[4]]), cache=one.cache).logits for one in (sent, got))
    assert torch.equal(theirs, ours)


def test_the_arrays_of_ml_dtypes_arrive(a, ml_dtypes):
    for dtype, allow in (ml_dtypes.bfloat16, ()), (ml_dtypes.int4, _objects.TRUSTED):
        a.send_object("a/in", np.arange(4).astype(dtype))
        with a.recv("in") as p:
            got = p.to_object(allow=allow)
        assert got.dtype == dtype and got.tolist() == [0, 1, 2, 3]
