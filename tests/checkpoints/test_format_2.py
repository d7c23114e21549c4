"""What the release of format 2 has written; see tests/data/README.md."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import compiled_optim as co
from tests.checkpoints.files import SAVED
from tests.checkpoints.opening import contents, load_folder, start, step
from tests.support import assert_identical, params_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FORMAT_2 = SAVED.with_name("format-2")


def gated_model():
    model = torch.nn.Linear(4, 4)
    model.gain = torch.nn.Parameter(torch.ones(1, 1, 4))
    return model


@pytest.mark.parametrize("precision", [None, "stochastic"])
def test_a_count_for_rounding_weights_is_dropped(precision):
    saved = torch.load(FORMAT_2 / f"lion-bf16-{precision}.pt")
    _, opt = start(co.Lion, [(5, 3), (7,)], torch.bfloat16, precision=precision)
    opt.load_state_dict(saved)
    expected = [{"exp_avg": entry["exp_avg"]} for entry in saved["state"].values()]
    assert_identical([opt.state[param] for param in params_of(opt)], expected)
    step(opt)


def test_a_pickled_optimizer():
    opt = torch.load(FORMAT_2 / "lion-bf16-pickled.pt", weights_only=False)
    saved = torch.load(FORMAT_2 / "lion-bf16-None.pt")
    assert_identical(dict(opt.state_dict()["state"]), dict(saved["state"]))
    step(opt)


def test_create_goes_on_with_the_groups_in_which_a_gain_was_decayed():
    model = gated_model()
    opt = co.create("adamw", model, compile=False)
    assert [group["param_names"] for group in opt.param_groups] == [["weight"], ["bias", "gain"]]
    saved = torch.load(FORMAT_2 / "created.pt")
    opt.load_state_dict(saved)
    assert [group["param_names"] for group in opt.param_groups] == [["weight", "gain"], ["bias"]]
    assert_identical(opt.state[model.gain], saved["state"][1])


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("name", ["prodigy", "prodigy-8-bits"])
@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_folder_keeps_prodigys_sum(release, name, bits, tmp_path):
    folder = SAVED.with_name(release) / name
    model, opt = start(co.Prodigy, [(64, 64)], state_bits=bits)
    load_folder(model, opt, folder, planner=co.LoadPlanner())
    opt.param_groups[0]["state_bits"] = 32
    opt.prepare()
    found = get_optimizer_state_dict(model, opt)["state"]["0"]
    expected = contents(folder.with_name("prodigy"), tmp_path)["state"]["0"]
    assert_identical(found["p0"], expected["p0"])
    assert (found["s"] - expected["s"]).norm() < 0.06 * expected["s"].norm()
