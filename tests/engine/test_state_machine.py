"""Any interleaving of what a training script does, against the float64 loop."""

import copy
import io

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.engine.models import large_shape
from tests.support import LOSSES, Pair, both_modes, make_grads, make_params, params_of
from tests.table import over

indices = st.integers(0, 7)


class Script(RuleBasedStateMachine):
    def __init__(self, config, device, compile):
        super().__init__()
        self.config, self.device = config, device
        params = make_params([(5, 3), (), large_shape(device)], device=device)
        self.pair = Pair(config, params, compile)
        self.step(0, [1])

    def pick(self, index):
        return self.pair.params[index % len(self.pair.params)]

    @rule(seed=st.integers(0, 5), missing=st.lists(indices, max_size=3))
    def step(self, seed, missing):
        self.pair.step(make_grads(self.pair.params, seed, missing), LOSSES[seed])

    @rule(lr=st.sampled_from([0.0, 0.003, 0.05]), beta=st.sampled_from([0.0, 0.5, 0.9]))
    def reschedule(self, lr, beta):
        options = {"lr": lr, "momentum": beta, "betas": (beta, 0.99)}
        self.pair.set(**{k: v for k, v in options.items() if k in self.pair.ours.defaults})
        self.step(1, [])

    @rule(shape=st.sampled_from([(3,), (5, 3), (2, 3, 50)]))
    def add_group(self, shape):
        self.pair.add_group(make_params([shape], device=self.device), lr=0.02)

    @rule(index=indices, transposed=st.booleans())
    def move(self, index, transposed):
        p = self.pick(index)
        p.data = p.data.mT.contiguous().mT if transposed and p.ndim > 1 else p.data.clone()

    @rule(fresh=st.booleans())
    def save_and_load(self, fresh):
        pair, file = self.pair, io.BytesIO()
        torch.save(pair.ours.state_dict(), file)
        if fresh:
            groups = [{"params": copy.deepcopy(g["params"])} for g in pair.ours.param_groups]
            pair.ours = self.config.build(groups, pair.compile)
            pair.params = params_of(pair.ours)
        file.seek(0)
        pair.ours.load_state_dict(torch.load(file, weights_only=True))

    @invariant()
    def follows_the_loop(self):
        self.pair.check()

    def teardown(self):
        self.step(2, [])


@pytest.mark.slow
@over(["sgd-nesterov-maximize", "adamw", "sparse-lamb", "sgdlars", "delta-adagrad", "adalite"])
@both_modes
def test_any_script(config, device, compile):
    limits = settings(max_examples=6, stateful_step_count=12)
    run_state_machine_as_test(lambda: Script(config, device, compile), settings=limits)
