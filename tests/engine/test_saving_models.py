"""The flat buffers do not show in a saved model."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

import compiled_optim as co
from tests.engine.models import make_model, train
from tests.support import assert_identical

parts = pytest.mark.parametrize("part", [slice(None), 0], ids=["model", "layer"])


@pytest.fixture
def trained(device):
    if device.type == "cuda":
        pytest.skip("there, flatten=True makes views, and nothing moves by default")
    model = make_model(device, torch.float32)
    opt = co.AdamW(model.parameters(), compile=False, flatten=True)
    train(model, opt, range(2))
    assert "flat" in opt.explain()
    return model, opt


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@parts
def test_torch_save_writes_only_the_weights(trained, device, part):
    module = trained[0][part]
    data = saved(module.state_dict())
    assert len(data) == len(saved(make_model(device, torch.float32)[part].state_dict()))
    assert_identical(torch.load(io.BytesIO(data), weights_only=True), module.state_dict())


@parts
def test_safetensors(trained, device, tmp_path, part):
    module, fresh = trained[0][part], make_model(device, torch.float32)[part]
    safetensors.torch.save_model(module, tmp_path / "model.safetensors")
    safetensors.torch.load_model(fresh, tmp_path / "model.safetensors")
    assert_identical(fresh.state_dict(), module.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_the_model_is_independent(trained, duplicate):
    model, opt = trained
    frozen = duplicate(model)
    expected = [p.detach().clone() for p in model.parameters()]
    train(model, opt, [2])
    assert_identical([p.data for p in frozen.parameters()], expected)
    assert not any(map(torch.equal, model.parameters(), expected))
