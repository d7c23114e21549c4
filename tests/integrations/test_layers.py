"""create("muon") gives Muon the hidden matrices of real architectures, and nothing else."""

import re

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.integrations.common import one_worker
from tests.support import assert_near, make_grads

pytestmark = [one_worker, pytest.mark.slow]

_LLAMA = r"layers\.0\.(self_attn|mlp)\.\w+_proj\.weight"
_ATTENTION = r"\.[qkvo](ut)?_proj\.weight"
_TIMM_BLOCKS = r"blocks\.0\.(attn\.(qkv|proj)|mlp\.fc[12])\.weight"
# For each architecture: the names of its hidden matrices, how many there are, and their view.
HIDDEN = {
    "llama": (_LLAMA, 7, None),
    "llama-headless": (_LLAMA, 7, None),
    "llama-classifier": (_LLAMA, 7, None),
    "llama-value-head": (_LLAMA, 7, None),
    "llama-lora": (r"q_proj\.lora_[AB]", 2, None),
    "gpt2": (r"\.c_\w+\.weight", 4, "transposed"),
    "bert": (r"encoder\..*(query|key|value|dense)\.weight", 6, None),
    "t5": (r"\.([qkvo]|wi|wo)\.weight", 16, None),
    "xlnet": (r"ff\.layer_[12]\.weight", 2, None),
    "cohere": (_LLAMA, 7, None),
    "mixtral": (rf"{_ATTENTION}|experts\.\w+_proj$", 6, None),
    "gpt-oss": (rf"{_ATTENTION}|experts\.\w+_proj$", 6, "transposed_stacks"),
    "llama4": (r"_proj(\.weight)?$", 9, "transposed_stacks"),
    "switch": (r"\.([qkvo]|wi|wo)\.weight", 8, None),
    "mamba": (r"_proj\.weight", 4, None),
    "rwkv": (r"\.(key|value|receptance|output)\.weight", 14, None),
    "whisper": (rf"{_ATTENTION}|fc[12]\.weight", 16, None),
    "wav2vec2": (rf"{_ATTENTION}|_dense\.weight", 6, None),
    "vit": (r"layers?\.0\.(?!layernorm).*weight", 6, None),
    "clip": (rf"{_ATTENTION}|fc[12]\.weight", 12, None),
    "timm-vit": (_TIMM_BLOCKS, 4, None),
    "timm-deit": (_TIMM_BLOCKS, 4, None),
    "timm-swin": (rf"{_TIMM_BLOCKS}|reduction\.weight", 9, None),
    "timm-convnext": (r"mlp\.fc[12]\.weight|downsample\.1\.weight", 5, None),
    "timm-resnet": (r"layer\d\.0\.(conv\d|downsample\.1)\.weight", 12, None),
}


def groups_of(name):
    # Imported late, so that collecting the tests stays quick.
    from tests.integrations.architectures import ARCHITECTURES

    with torch.device("meta"):
        model = ARCHITECTURES[name]()
    return model, co.create("muon", model, lr=0.02, compile=False).param_groups


@pytest.mark.parametrize("name", HIDDEN)
def test_muon_gets_the_hidden_matrices(name):
    (pattern, count, view), (model, (muon, *adamw)) = HIDDEN[name], groups_of(name)
    trainable = {key for key, param in model.named_parameters() if param.requires_grad}
    assert set(muon["param_names"]) == {key for key in trainable if re.search(pattern, key)}
    assert (len(muon["params"]), muon.get("matrix_view")) == (count, view)
    assert all((group["use_muon"], group["lr"]) == (False, 3e-4) for group in adamw)
    assert sum(len(group["params"]) for group in adamw) == len(trainable) - count


@pytest.mark.parametrize(
    ("name", "key"),
    [("gpt-oss", "down_proj_bias"), ("cohere", "q_norm.weight"), ("xlnet", "r_w_bias")],
)
def test_stacked_biases_and_gains_do_not_decay(name, key):
    *_, last = groups_of(name)[1]
    assert last["weight_decay"] == 0 and any(n.endswith(key) for n in last["param_names"])


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 32), (32, 8)])
def test_gpt2s_layer_steps_as_the_equal_linear_one(inputs, outputs):
    from transformers.pytorch_utils import Conv1D

    linear, transposed = nn.Linear(inputs, outputs), Conv1D(outputs, inputs)
    (grad,) = make_grads([linear.weight], 0)
    for layer, own in ((linear, grad), (transposed, grad.T.contiguous())):
        nn.init.zeros_(layer.weight).grad = own
        co.create("muon", layer, head=(), lr=1.0, ns_dtype=torch.float64, compile=False).step()
    assert_near(transposed.weight.T, linear.weight, 1e-6, "the change")
