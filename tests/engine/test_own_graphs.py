"""A graph of the user's own keeps the numbers of its capture. A CPU rehearses it here."""

import pytest
import torch

import compiled_optim as co
from compiled_optim._torch import cuda
from tests.graphs.replay import Recording
from tests.support import both_modes

pytestmark = pytest.mark.xdist_group("SGD")


class Run:
    """Plain SGD with a gradient of -1, so that each step adds its lr to the weight."""

    def __init__(self, device, compile, lr=0.0, rule=None, **options):
        self.weight = torch.zeros(2, 2, device=device, requires_grad=True)
        self.weight.grad = torch.full_like(self.weight, -1)
        if rule is None:
            self.opt = co.SGD([self.weight], lr=lr, compile=compile, **options)
        else:
            self.opt = co.RuleOptimizer([self.weight], rule, {"lr": lr}, compile=compile)
        for _ in range(3):
            self.opt.step()

    def set_lr(self, lr):
        self.opt.param_groups[0]["lr"] = lr

    def capture(self, *rates):
        """Return the replay of one step for each of these."""

        def steps():
            for lr in rates:
                self.set_lr(lr)
                self.opt.step()

        if self.weight.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                steps()
            return graph.replay
        launches = []
        with Recording() as recording, cuda.rehearsing(launches.append):
            steps()
        return lambda: (recording.replay(), [launch() for launch in launches])

    def lr_of(self, step):
        self.weight.data.zero_()
        step()
        return self.weight[0, 0].item()


@both_modes
def test_each_graph_keeps_its_numbers_until_they_are_synced(device, compile):
    run = Run(device, compile)
    graphs = [run.capture(1.0), run.capture(0.25), run.capture(0.25, 2.0)]
    assert [*map(run.lr_of, graphs)] == [1.0, 0.25, 2.25]

    run.set_lr(0.5)
    assert run.lr_of(run.opt.step) == 0.5
    run.opt.load_state_dict(run.opt.state_dict())
    assert [*map(run.lr_of, graphs)] == [1.0, 0.25, 2.25]

    run.opt.sync_hyperparameters()
    assert [*map(run.lr_of, graphs)] == [0.5, 0.5, 1.0]
    later = run.capture(4.0)
    assert [*map(run.lr_of, [graphs[0], later, run.opt.step])] == [0.5, 4.0, 4.0]


@both_modes
def test_a_step_after_a_capture_has_the_numbers_that_were_set_for_that(device, compile):
    run = Run(device, compile, lr=0.5)
    run.capture(0.25)
    assert run.lr_of(run.opt.step) == 0.25


def test_syncing_follows_an_lr_that_has_become_a_tensor(device):
    run = Run(device, compile=False)
    replay = run.capture(0.25)
    run.set_lr(torch.tensor(0.5, device=device))
    run.opt.sync_hyperparameters()
    assert run.lr_of(replay) == 0.5


def test_a_bad_number_is_refused_in_a_capture():
    with pytest.raises(ValueError, match="lr must be"):
        Run("cpu", compile=False).capture(-1.0)


def test_a_matrix_function_keeps_its_numbers_too(device):
    def rule(x):
        return x.weight - x.map_matrices(lambda matrices: matrices * x.hyper("lr"), x.grad)

    run = Run(device, compile=False, rule=rule)
    replay = run.capture(0.25)
    run.set_lr(0.5)
    assert [run.lr_of(run.opt.step), run.lr_of(replay)] == [0.5, 0.25]
    run.opt.sync_hyperparameters()
    assert run.lr_of(replay) == 0.5
    run.set_lr(torch.tensor(2.0, device=device))
    run.opt.sync_hyperparameters()
    assert run.lr_of(replay) == 2.0


def test_the_average_of_buffers_keeps_its_decay_too(device):
    run = Run(device, compile=False, ema_decay=0.5)
    model = torch.nn.Module()
    model.register_buffer("level", torch.zeros((), device=device))
    run.opt.average_buffers(model)
    run.opt.step()
    run.opt.param_groups[0]["ema_decay"] = 0.75
    replay = run.capture(0.0)

    def decay_of(step):
        with run.opt.ema_weights():
            before = model.level.item()
        model.level.fill_(before + 1)
        step()
        with run.opt.ema_weights():
            return before + 1 - model.level.item()

    run.opt.param_groups[0]["ema_decay"] = 0.25
    assert [decay_of(run.opt.step), decay_of(replay), decay_of(run.opt.step)] == [0.25, 0.75, 0.25]
    run.opt.sync_hyperparameters()
    assert decay_of(replay) == 0.25
    run.opt.param_groups[0]["ema_decay"] = torch.tensor(0.5, device=device)
    run.opt.sync_hyperparameters()
    assert decay_of(replay) == 0.5
