import pytest
import torch

from tests.checkpoints.files import through_file
from tests.engine.models import mixed_params, refused
from tests.support import Pair, make_params, run_steps
from tests.table import BY_NAME, over


def entry(**values):
    return lambda saved: saved["state"][5].update(values)


def group(**values):
    return lambda saved: saved["param_groups"][-1].update(values)


DAMAGE = {
    r"'exp_avg' for parameter 2 of group 1 has shape \(3, 5\)": entry(exp_avg=torch.ones(3, 5)),
    "'exp_avg'.* must be a tensor": entry(exp_avg=0.0),
    "'step'.* must be one number": entry(step=torch.ones(2)),
    "'exp_avg'.* meta tensor": entry(exp_avg=torch.ones(5, 3, device="meta")),
    "no 'exp_avg_sq'": lambda saved: saved["state"][5].pop("exp_avg_sq"),
    r"state for \[9\]": lambda saved: saved["state"].update({9: {}}),
    "1 parameter groups": lambda saved: saved["param_groups"].pop(),
    "group 1 has 2 parameters": group(params=[3, 4]),
    "no 'betas'": lambda saved: saved["param_groups"][1].pop("betas"),
    "no 'params'": lambda saved: saved["param_groups"][1].pop("params"),
    "no 'state'": lambda saved: saved.pop("state"),
    "lr must be": group(lr=float("nan")),
    "format_version 1000.*upgrade": group(format_version=1000),
}


@over(["adamw", "lars-adamw"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name(config, device, message):
    params = make_params([(5, 3)] * 6, device=device)
    pair = Pair(config, params, groups=config.groups)
    pair.run([1])
    saved = through_file(pair.ours.state_dict())
    DAMAGE[message](saved)
    pair.run([3])
    options = pair.ours.state_dict()["param_groups"]
    with refused(pair.ours, ValueError, message):
        pair.ours.load_state_dict(saved)
    assert pair.ours.state_dict()["param_groups"] == options
    pair.run([2])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("sgd", "adamw"),
        ("adamw", "sgd"),
        ("adamax", "adamw"),
        ("adamw", "adagrad"),
        ("adamw", "rescale-adam"),
        ("overlap-sgd", "adalite"),
    ],
)
def test_a_checkpoint_of_another_optimizer_is_refused(source, target):
    params = mixed_params("cpu")
    other = BY_NAME[source].build(params)
    run_steps(BY_NAME[source], other, params, [1])
    opt = BY_NAME[target].build(mixed_params("cpu"))
    with refused(opt, ValueError, "checkpoint"):
        opt.load_state_dict(other.state_dict())
