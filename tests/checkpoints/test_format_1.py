"""What the release of format 1 has written; see tests/data/README.md."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import compiled_optim as co
from tests.checkpoints.files import FORMAT_1, FORMAT_1_SHAPES, format_1_values, widened
from tests.checkpoints.opening import contents, load_folder, start, step, widths
from tests.support import assert_identical, make_grads, make_params, params_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def assert_opened(opt, entries, bits):
    """Exactly in 32 bits, and in 8 to half a code."""
    assert opt.param_groups[0]["lr"] == 0.01
    for found, entry in zip(widened(opt), entries, strict=True):
        for key, expected in format_1_values(entry).items():
            error = 1e-6 if bits == 32 or key == "step" else 0.04
            assert (found[key] - expected).norm() <= error * expected.norm(), key
    step(opt)
    assert not any(key.endswith("_scale") for entry in opt.state.values() for key in entry)


@widths
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_file_of_format_1(bits, has_stepped):
    saved, again = (torch.load(FORMAT_1 / "adamw-8-bits.pt") for _ in range(2))
    model, opt = start(co.AdamW, FORMAT_1_SHAPES, state_bits=bits)
    model[2].data = model[2].data.to(memory_format=torch.channels_last)
    if has_stepped:
        step(opt)
    opt.load_state_dict(saved)
    assert_opened(opt, saved["state"].values(), bits)
    assert_identical(saved["state"], again["state"])


@widths
def test_a_folder_of_format_1(bits, tmp_path):
    model, opt = start(co.AdamW, FORMAT_1_SHAPES, state_bits=bits)
    load_folder(model, opt, "adamw-8-bits-two-ranks", planner=co.LoadPlanner())
    saved = contents("adamw-8-bits-two-ranks", tmp_path)["optimizer"]["state"]
    assert_opened(opt, [saved[name] for name in sorted(saved)], bits)


def test_a_flattened_folder_of_format_1(tmp_path):
    model, opt = start(co.Lion, FORMAT_1_SHAPES[::3], state_bits=8)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    load_folder(model, opt, "lion-8-bits-flattened", options, co.LoadPlanner())
    flat = contents("lion-8-bits-flattened", tmp_path).items()
    prefixes = ("state.0.", "state.1.")
    assert_opened(opt, [{k[8:]: v for k, v in flat if k.startswith(p)} for p in prefixes], 8)
    assert opt.state_dict()["param_groups"][0]["format_version"] == 2


def test_torchs_planner_refuses_8_bit_state_of_format_1():
    model, opt = start(co.AdamW, FORMAT_1_SHAPES, state_bits=8)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        load_folder(model, opt, "adamw-8-bits-two-ranks")


@pytest.mark.parametrize(
    ("cls", "dtype", "name"),
    [(co.AdamW, torch.float16, "adamw-fp16"), (co.Lion, torch.bfloat16, "lion-bf16")],
)
def test_other_folders_of_format_1_need_no_planner(cls, dtype, name, tmp_path):
    model, opt = start(cls, [(5, 3), (7,)], dtype)
    load_folder(model, opt, name)
    assert "precision" not in opt.param_groups[0]
    for place, entry in contents(name, tmp_path)["state"].items():
        found = opt.state[model[int(place)]]
        assert_identical(found, {key: value.to(found[key].dtype) for key, value in entry.items()})


def test_a_pickled_optimizer_of_format_1():
    opt = torch.load(FORMAT_1 / "lion-8-bits-pickled.pt", weights_only=False)
    (p,) = params = make_params(FORMAT_1_SHAPES[:1], torch.bfloat16)
    expected = sum(0.01 * 0.99 ** (2 - n) * make_grads(params, n)[0].float() for n in range(3))
    assert (widened(opt)[0]["exp_avg"] - expected).norm() < 0.05 * expected.norm()
    step(opt)
    assert opt.state[params_of(opt)[0]]["exp_avg_scale_pow4"].shape == (len(p), 3)


@pytest.mark.parametrize("bits", [(None, 8), (32, 8), (8, 16), (8, 8)], ids=str)
def test_the_planner_changes_the_width_or_the_order_of_blocks(bits, tmp_path):
    model, saving = start(co.AdamW, FORMAT_1_SHAPES, lr=0.01, state_bits=bits[0])
    step(saving)
    saving.zero_grad()
    dcp.save(get_optimizer_state_dict(model, saving), checkpoint_id=tmp_path)
    model, opt = start(co.AdamW, FORMAT_1_SHAPES, state_bits=bits[1])
    model[2].data = model[2].data.to(memory_format=torch.channels_last)
    load_folder(model, opt, tmp_path, planner=co.LoadPlanner())
    assert_opened(opt, widened(saving), 8)


def test_8_bit_state_says_its_format_even_in_one_of_torchs_classes():
    for bits, version in ((8, 2), (16, None)):
        _, opt = start(co.AdamW, [(64, 64)], state_bits=bits)
        assert opt.state_dict()["param_groups"][0].get("format_version") == version
