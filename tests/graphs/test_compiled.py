"""`compile=True` beside the plain loop. Each update here is built by Inductor, so they are few."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from compiled_optim.graphs.capture import backends
from compiled_optim.graphs.fusion import program
from compiled_optim.graphs.fusion.job import KernelCall
from compiled_optim.kernels.build_queue import CompileError
from tests.graphs.test_capture_step import batch
from tests.graphs.test_graphed import Loop, Recurrent

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*without a graph's speed")]
CPU = torch.device("cpu")


def program_of(update):
    graph = next(each.graph for each in update._controller.variants.all if each.graph)
    return graph._capture._program


def assert_as_plain(scenario, **tolerances):
    """`scenario` takes a decorator for its update. Return the compiled updates."""
    updates = []

    def compiled(function):
        updates.append(co.graphed(function, compile=True))
        return updates[-1]

    torch.testing.assert_close(scenario(compiled), scenario(lambda f: f), **tolerances)
    for update in updates:
        steps = [step for piece in program_of(update)._pieces for step in piece.steps]
        assert update.replays > 1 and any(isinstance(step, KernelCall) for step in steps)
    return updates


def clipped(loop):
    def update(x, y):
        loop.opt.zero_grad()
        loss = functional.mse_loss(loop.model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(loop.model.parameters(), 0.5)
        loop.opt.step()
        return loss.detach(), norm

    return update


def scheduled(wrap, device=CPU, calls=14):
    loop = Loop(device, functools.partial(co.AdamW, lr=0.05))
    groups = loop.opt.param_groups
    result = loop.run(wrap(clipped(loop)), calls, lambda n: groups[0].update(lr=0.05 / (1 + n)))
    return result, [param.grad for param in loop.model.parameters()]


@pytest.mark.xdist_group("fused")
def test_an_update_follows_its_scheduler_and_passes_its_audit(device):
    (update,) = assert_as_plain(lambda wrap: scheduled(wrap, device))
    assert update.replays == 9 and "1  an audit" in update.explain()
    if device.type == "cpu":  # one native call takes all of it
        assert isinstance(program_of(update)._replay, program._NativeRun)


@pytest.mark.xdist_group("fused")
def test_a_stored_update_is_neither_built_nor_checked_again_and_no_setting_changes(monkeypatch):
    def settings():
        from torch._inductor import config

        validates = torch.distributions.Distribution._validate_args
        return validates, config.get_config_copy(), torch.get_num_threads()

    before = settings()
    assert_as_plain(functools.partial(scheduled, calls=6))
    monkeypatch.setattr(program, "SegmentCheck", None)
    monkeypatch.setattr("compiled_optim.kernels.build_queue.Worker", None)
    assert_as_plain(functools.partial(scheduled, calls=6))
    assert settings() == before


@pytest.mark.xdist_group("fused")
def test_wrong_code_is_caught_before_its_results_are_used(monkeypatch):
    fetch, steps_of = program.FusedProgram._fetch, program._steps_of

    def unchecked(self, job):
        entry, self._is_checked = fetch(self, job), False
        return entry

    monkeypatch.setattr(program.FusedProgram, "_fetch", unchecked)
    monkeypatch.setattr(program.Store, "conclude", lambda *_, **__: None)
    monkeypatch.setattr(program, "_steps_of", lambda *given: steps_of(*given)[:-1])
    ours, plain = (Loop(CPU, functools.partial(co.AdamW, lr=0.05)) for _ in range(2))
    with pytest.raises(CompileError, match="differs from the recording in the result of"):
        ours.run(co.graphed(clipped(ours), compile=True), 5)
    plain.run(clipped(plain), 5)
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(2, 4, 2, bias=False), nn.BatchNorm1d(4)
        self.attention = nn.MultiheadAttention(8, 2, bias=False)
        self.recurrent, self.head = Recurrent(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.convolution(x.view(-1, 2, 3))).flatten(1)
        x = checkpoint(functional.dropout, x, 0.2, use_reentrant=False)
        x = x + self.attention(x, x, x, need_weights=False)[0] + 0.1 * torch.randn_like(x)
        return self.head(self.recurrent(x))


def test_batch_norm_dropout_attention_and_a_recurrent_layer_with_capture_step(device):
    def run(compile):
        torch.manual_seed(0)
        model = Mixed().to(device)
        optimizer = co.SGD(model.parameters(), lr=0.05, compile=False)

        def loss(x, y):
            return functional.mse_loss(model(x), y)

        step = co.capture_step(loss, model, optimizer, compile=compile)
        losses = [step(*batch(number, device)) for number in range(7)]
        assert not compile or (step.replays == 3 and program_of(step)._entry.meta["source"])
        return losses, model.state_dict(), torch.rand(1, device=device)

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-5)


@torch.library.custom_op("tests::soften", mutates_args=())
def soften(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


def test_two_optimizers_a_penalty_a_target_network_and_carried_state(device):
    def scenario(wrap):
        critic, generator = Loop(device), nn.Linear(6, 6).to(device)
        compiled = torch.compile(generator, backend="eager")
        optimizer, target = co.SGD(generator.parameters(), lr=0.1), copy.deepcopy(generator)
        critic.total = torch.zeros((), device=device)

        @wrap
        def update(x, y):
            fake = compiled(soften(x))
            point = fake.detach().requires_grad_()
            (slope,) = torch.autograd.grad(critic.model(point).sum(), point, create_graph=True)
            error = functional.mse_loss(critic.model(x), y)
            critic.total = critic.total + critic.descend(error + slope.square().mean())
            optimizer.zero_grad()
            critic.model(fake).mean().backward()
            optimizer.step()
            with torch.no_grad():
                for slow, fast in zip(target.parameters(), generator.parameters(), strict=True):
                    slow.lerp_(fast, 0.1)
                y[:, 1:].mul_(2)
                return target(x).argmax(1), y

        return critic.run(update, 8), target.state_dict(), critic.total

    assert_as_plain(scenario, rtol=1e-4, atol=1e-5)


def test_a_policy_under_autocast_draws_the_same_actions(device):
    def scenario(wrap):
        model = Loop(device).model

        @wrap
        @torch.no_grad()
        def act(x):
            with torch.autocast(device.type, torch.bfloat16):
                logits = model(x)
            policy = torch.distributions.Categorical(logits=logits.float(), validate_args=False)
            return (action := policy.sample()), policy.log_prob(action)

        torch.manual_seed(1)
        return [act(batch(number, device)[0]) for number in range(8)]

    assert_as_plain(scenario, rtol=0.02, atol=0.02)


def test_a_recording_past_the_limit_is_refused_before_anything_is_built(monkeypatch):
    monkeypatch.setattr(backends, "MOST_COMPILED", 5)
    monkeypatch.setattr(program, "_build_queue", None)
    loop = Loop(CPU)
    with pytest.raises(RuntimeError, match="compile=True takes at most 5"):
        loop.run(co.graphed(loop.update, compile=True))


def test_a_failure_to_build_raises_with_its_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILED_OPTIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    update, total = co.graphed(lambda x: total.add_(x).sum(), compile=True), torch.zeros(3)
    with pytest.raises(CompileError, match="cannot be compiled: no C\\+\\+ compiler"):
        for _ in range(4):
            update(torch.ones(3))
    assert total.tolist() == [4] * 3
