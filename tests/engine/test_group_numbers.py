"""The numbers that rules keep in the groups, as users log and edit them."""

import pytest
import torch

import compiled_optim as co
from compiled_optim._torch import cuda
from tests.graphs.replay import Recording
from tests.support import make_grads, make_params, set_grads
from tests.table import over


def start(**options):
    params = make_params(dtype=torch.float32)
    set_grads(params, make_grads(params, 0))
    return co.Prodigy(params, compile=False, d0=1e-3, **options)


@over(["prodigy", "schedule-free", "delta-adagrad", "adalite"])
def test_a_logged_number_keeps_its_value(config):
    params = make_params(dtype=torch.float32)
    logged = []
    read = []
    opt = config.build(params)
    for step in range(4):
        config.step(opt, params, make_grads(params, 0), loss=1.0 / (step + 1))
        numbers = {k: v for k, v in opt.param_groups[0].items() if torch.is_tensor(v)}
        logged.append({key: value.detach() for key, value in numbers.items()})
        read.append({key: float(value) for key, value in numbers.items()})
    assert read[0] != read[-1]
    assert [{key: float(value) for key, value in each.items()} for each in logged] == read


@pytest.mark.parametrize("edit", [lambda g: g["k"].add_(10), lambda g: g.update(k=12)])
def test_an_edit_is_followed(edit):
    opt = start()
    opt.step()
    opt.step()
    edit(opt.param_groups[0])
    opt.step()
    assert opt.param_groups[0]["k"] == 13


def test_they_are_current_after_the_replay_of_a_users_own_graph():
    opt = start()
    logged = []
    opt.step()
    with Recording() as graph, cuda.rehearsing(lambda launch: None):
        opt.step()
    for _ in range(3):
        opt.sync_hyperparameters()
        graph.replay()
        logged.append(opt.param_groups[0]["k"])
    opt.step()
    assert [*logged, opt.param_groups[0]["k"]] == [3, 4, 5, 6]
    graph.replay()
    assert opt.state_dict()["param_groups"][0]["k"] == 7
