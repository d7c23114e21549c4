"""Random rounding follows float32 however a loop treats its optimizer, and still resumes."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import compiled_optim as co
from compiled_optim.compiler import noise
from tests.checkpoints.files import through_file
from tests.support import assert_identical, make_params, params_of, run_steps, snapshot
from tests.table import over

pytestmark = pytest.mark.xdist_group("precision")
BUILDERS = {
    "sgd": lambda params, lr: co.SGD(params, lr, compile=False),
    "adam": lambda params, lr: co.Adam(params, lr, compile=False),
}
# The distance between bf16 numbers from 1 to 2.
GAP = 2**-7


def fall_in_rounds(name, loop, size, spread=0.0, rounds=100, lr=3e-4):
    """How far bf16 weights fall in rounds of three steps, in each of which float32 falls by lr."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter(torch.full((size,), 1.9, dtype=torch.bfloat16))
    start = weight.detach().float()
    opt = BUILDERS[name]([weight], lr)
    for _ in range(rounds):
        if loop == "new model":
            weight = copy.deepcopy(weight)
        if loop in ("new model", "new optimizer"):
            opt = BUILDERS[name]([weight], lr)
        elif loop == "cleared":
            opt.state.clear()
        elif entry := opt.state.get(weight):
            entry["step"].fill_(2**24)
            entry["exp_avg"].fill_(1)
            entry["exp_avg_sq"].fill_(1)
        for _ in range(3):
            weight.grad = (1 + spread * torch.randn(size, generator=generator)).bfloat16()
            opt.step()
    return start - weight.detach().float()


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.0, 0.1], ids=["constant", "noisy"])
@pytest.mark.parametrize(
    "name, loop",
    [("sgd", "new model"), ("adam", "new optimizer"), ("adam", "cleared"), ("adam", "long run")],
)
def test_each_weight_follows_float32(name, loop, spread):
    fall = fall_in_rounds(name, loop, 2048, spread, rounds=40)
    assert fall.mean() == pytest.approx(0.036, rel=0.05)
    # Independent roundings give a binomial spread. Repeated ones give six times that.
    assert fall.std() < 1.1 * (0.036 * GAP) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name, loop", [("sgd", "new optimizer"), ("adam", "cleared")])
def test_a_lone_weight_that_stands_still_for_many_rounds_goes_on(name, loop):
    assert fall_in_rounds(name, loop, 1, lr=1e-3).item() == pytest.approx(0.3, abs=0.12)


@pytest.mark.slow
def test_a_run_repeats_exactly():
    assert_identical(*(fall_in_rounds("sgd", "new optimizer", 8, rounds=10) for _ in range(2)))


@pytest.mark.parametrize("lead_in, period", [(0, 1), (0, 5), (3, 1), (40, 2), (0, 50)])
def test_a_history_finds_any_cycle_of_inputs(lead_in, period):
    history = noise.History(*torch.zeros(4, dtype=torch.int32))
    weights = torch.tensor(7)
    seen = set()
    for step in range(600):
        inputs = -1 - step if step < lead_in else step % period
        history = history.after(weights, torch.tensor(inputs))
        seen.add((inputs, int(history.repeats)))
    assert len(seen) > 450
    assert history.after(weights + 1, torch.tensor(inputs)).repeats == 0


@pytest.mark.slow
def test_kernels_that_read_only_a_sample_get_the_eager_fingerprint(device):
    sizes = [1, 1025, 16 * 1024, 17 * 1024 + 5, 80 * 1024, 80 * 1024 + 1, 150_000]
    results = []
    for compile in (False, True):
        params = make_params([(size,) for size in sizes], torch.bfloat16, device)
        opt = co.SGD(params, 2**-10, compile=compile)
        for param in params:
            param.grad = param.detach().flip(0)
        opt.step()
        assert opt.compiled == compile
        results.append([param.detach() for param in params])
    assert_identical(*results)


@over(["sgd-plain", "sgd", "lion", "muon", "adamw"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes_exactly_with_no_keyword(config, tmp_path):
    def start(seed):
        model = torch.nn.ParameterList(make_params([(9, 8), (20, 17)], torch.bfloat16, seed=seed))
        opt = config.build(list(model))
        opt.param_groups[0]["initial_lr"] = opt.param_groups[0]["lr"]
        return model, opt

    (model, opt), (other, resumed) = start(0), start(1)
    run_steps(config, opt, list(model), range(3))
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=tmp_path)
    saved = dict(zip("mo", get_state_dict(other, resumed), strict=True))
    dcp.load(
        saved,
        checkpoint_id=tmp_path,
    )
    set_state_dict(other, resumed, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    for each in (opt, resumed):
        run_steps(config, each, params_of(each), range(3, 6))
    assert_identical(snapshot(resumed), snapshot(opt))


@pytest.mark.parametrize("way", ["file", "copy", "rollback"])
def test_a_weight_that_stands_still_resumes_exactly(way):
    def path_of(opt):
        (weight,) = params_of(opt)
        weight.grad = torch.ones_like(weight)
        return [opt.step() or weight.item() for _ in range(40)]

    weight = torch.nn.Parameter(torch.full((1,), 1.9, dtype=torch.bfloat16))
    opt = BUILDERS["sgd"]([weight], 7e-4)
    path_of(opt)
    assert weight._rounding_history[-1] > 0
    value = weight.detach().clone()
    saved = through_file(opt.state_dict())
    resumed = opt
    if way == "copy":
        resumed = copy.deepcopy(opt)
    expected = path_of(opt)
    if way == "file":
        resumed = BUILDERS["sgd"]([torch.nn.Parameter(value)], 1.0)
    if way != "copy":
        params_of(resumed)[0].data.copy_(value)
        resumed.load_state_dict(saved)
    assert path_of(resumed) == expected
