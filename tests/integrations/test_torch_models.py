"""Models and habits from torch itself that hold on to the weights' memory."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.integrations.common import make_batch, make_mlp, transfer, weights
from tests.support import assert_identical
from tests.table import BY_NAME

ADAMW, SGD = BY_NAME["adamw"], BY_NAME["sgd"]
STEPS, PAUSE = 6, 3


class Run:
    """`parts` are the objects to save; subclasses make them with Config's method named `build`."""

    def train(self, steps):
        for step in steps:
            self.model.zero_grad()
            self.step(step)
        return self

    def result(self):
        return [weights(part) for part in self.parts if isinstance(part, nn.Module)]


def assert_matches_torch_and_resumes(kind, *arguments):
    ours = kind("build", *arguments).train(range(STEPS)).result()
    theirs = kind("build_torch", *arguments).train(range(STEPS)).result()
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-10)

    # The second has stepped already, so it loads into buffers that are in use.
    for resumed in (kind("build", *arguments), kind("build", *arguments).train([9])):
        transfer(kind("build", *arguments).train(range(PAUSE)).parts, resumed.parts)
        assert_identical(resumed.train(range(PAUSE, STEPS)).result(), ours)


class Averaging(Run):
    def __init__(self, build, average):
        self.model = make_mlp()
        self.opt = getattr(ADAMW, build)(list(self.model.parameters()))
        self.parts = [self.model, self.opt]
        # A step first, so that AveragedModel copies weights that lie in the flat buffer.
        self.step(-1)
        self.parts.append(AveragedModel(self.model, multi_avg_fn=average))

    def step(self, step):
        x, y = make_batch(step)
        mse_loss(self.model(x), y).backward()
        self.opt.step()
        for averaged in self.parts[2:]:
            averaged.update_parameters(self.model)


@pytest.mark.parametrize("average", [None, get_ema_multi_avg_fn(0.7)], ids=["mean", "ema"])
def test_averaged_model(average):
    assert_matches_torch_and_resumes(Averaging, average)


class Recurrent(Run):
    def __init__(self, build, device, flatten):
        torch.manual_seed(0)
        lstm = nn.LSTM(4, 8, num_layers=2, bidirectional=True)
        self.model = nn.ModuleList([lstm, nn.Linear(16, 2)]).to(device, torch.float64)
        self.opt = getattr(ADAMW, build)(list(self.model.parameters()))
        self.parts, self.device, self.flatten = [self.model, self.opt], device, flatten

    def step(self, step):
        lstm, head = self.model
        if self.flatten:
            lstm.flatten_parameters()
        x, y = make_batch(step, (5, 3, 4), device=self.device)
        mse_loss(head(lstm(x)[0]), y).backward()
        self.opt.step()


# cuDNN warns, and copies them for every call, once its weights have left its own flat buffer.
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("flatten", [False, True], ids=["as-built", "flattened-every-step"])
def test_lstm(device, flatten):
    assert_matches_torch_and_resumes(Recurrent, device, flatten)


class TwoOptimizers(Run):
    def __init__(self, build, first, second, other_build):
        self.model = make_mlp()
        params = list(self.model.parameters())
        self.opts = [
            getattr(ADAMW, build)(params[first]),
            getattr(SGD, other_build or build)(params[second]),
        ]
        self.parts = [self.model, *self.opts]

    def step(self, step):
        x, y = make_batch(step)
        for opt in self.opts:
            self.model.zero_grad()
            mse_loss(self.model(x), y).backward()
            opt.step()


@pytest.mark.parametrize("other_build", [None, "build_torch"], ids=["both-ours", "one-of-torch"])
@pytest.mark.parametrize(
    ("first", "second"),
    [(slice(2), slice(2, 4)), (slice(3), slice(1, 4)), (slice(4), slice(4))],
    ids=["disjoint", "overlapping", "same"],
)
def test_two_optimizers_over_one_model(first, second, other_build):
    assert_matches_torch_and_resumes(TwoOptimizers, first, second, other_build)
