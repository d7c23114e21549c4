"""Rules with state of a shape of their own, with several matrix operands, and periodic work."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.devices import KINDS
from tests.checkpoints.files import through_file
from tests.support import (
    assert_identical,
    clone_params,
    make_grads,
    make_params,
    set_grads,
    snapshot,
)


def train(opt, params, steps, missing=lambda step: ()):
    for step in steps:
        set_grads(params, make_grads(params, step, missing(step)))
        opt.step()


def build(params, rule, **defaults):
    return co.RuleOptimizer(params, rule, defaults, compile=False)


def test_several_values_and_states_go_in_and_come_out():
    def function(pair, total, norm):
        first, second = pair
        return second, first / norm, first + second, total + first @ second.mT

    def rule(x):
        total = x.matrix_state("total", [x.shape[0]] * 2, initial=1.0)
        operands = [x.grad, x.weight], total, x.norm(x.grad)
        a, b, c = x.batched(function, *operands, results=3, into=total)
        return a + 10 * b + 100 * c

    params = make_params([(3, 5), (4, 2), (3, 5), (3, 5)])
    before = clone_params(params)
    opt = build(params, rule)
    train(opt, params, [0], lambda _: [2])
    assert torch.equal(params[2], before[2]) and params[2] not in opt.state
    for p, old in ((params[i], before[i].detach()) for i in (0, 1, 3)):
        g = p.grad
        torch.testing.assert_close(p.detach(), old + 10 * g / g.norm() + 100 * (g + old))
        torch.testing.assert_close(opt.state[p]["total"], 1 + g @ old.T)


def test_a_function_reads_its_own_groups_options_and_numbers_as_they_are_now():
    def rule(x):
        return x.weight - x.map_matrices(lambda m: m * x.option("gain") * x.hyper("lr"), x.grad)

    a, b = (torch.nn.Parameter(torch.zeros(2, 2)) for _ in range(2))
    a.grad, b.grad = torch.ones(2, 2), torch.ones(2, 2)
    groups = [dict(params=[a], gain=1, lr=1.0), dict(params=[b], gain=10, lr=torch.tensor(2.0))]
    opt = build(groups, rule)
    opt.step()
    assert (a[0, 0], b[0, 0]) == (-1, -20)
    opt.param_groups[0].update(gain=3, lr=0.5)
    opt.param_groups[1]["lr"].fill_(1)
    opt.step()
    assert (a[0, 0], b[0, 0]) == (-2.5, -30)


def periodic(x):
    """The weight counts the runs inside steps in its units, and those after them in its tens."""
    inside, after = x.matrix_state("inside", (1, 1)), x.matrix_state("after", (1, 1))
    x.batched(lambda n: n + 1, inside, results=0, into=inside, when=lambda n: n % 3 == 0)
    x.between_steps(lambda n: n + 10, after, into=after, when=lambda n: n % 2 == 0)
    return x.batched(lambda g, a, b: (a + b).expand_as(g), x.grad, inside, after)


def test_each_tensor_has_its_own_period_which_resumes_and_restarts_with_its_state():
    params = make_params([(2, 2)] * 3)
    seen = []
    opt = build(params, periodic)
    for step in range(6):
        if step == 2:
            saved, opt = through_file(opt.state_dict()), build(params, periodic)
            opt.load_state_dict(saved)
        if step == 3:
            del opt.state[params[2]]
        train(opt, params, [step], lambda step: [1] * (step == 1))
        seen.append([int(p[0, 0]) for p in params])
    assert [*zip(*seen, strict=True)] == [
        (0, 0, 11, 11, 21, 22),
        (0, 0, 0, 11, 11, 21),
        (0, 0, 11, 0, 0, 11),
    ]


@pytest.mark.parametrize("is_graphed", [False, True])
@pytest.mark.parametrize("skipped", [(0, 1), (2,), (1, 3, 4, 9), (6, 7, 8, 12)], ids=str)
def test_skipped_steps_do_not_count_towards_a_period(skipped, is_graphed, device):
    def run(steps):
        params = make_params([(2, 2)] * 2, device=device)
        opt = co.RuleOptimizer(params, periodic, {}, skip_nonfinite=True, compile=False)
        step = co.graphed(lambda: opt.step(), warmup=1, rehearse=True) if is_graphed else opt.step
        set_grads(params, make_grads(params, 0))
        for number in steps:
            params[0].grad.fill_(torch.inf if number in skipped else 1.0)
            step()
            if number not in skipped:
                yield int(params[1].detach()[0, 0])

    counting = [number for number in range(16) if number not in skipped]
    expected = [n // 3 + (n - 1) // 2 * 10 for n in range(1, len(counting) + 1)]
    assert [*run(range(16))] == expected


STARTS = {
    "tensor": (torch.eye(3), torch.eye(3)),
    "function": (lambda shape: torch.ones(shape).triu(), torch.ones(3, 3).triu()),
    "broadcast": (torch.arange(3), torch.arange(3.0).expand(3, 3)),
}


def starting_at(initial):
    def rule(x):
        q = x.matrix_state("q", (3, 3), initial=initial)
        return x.batched(lambda g, q: (q @ g, 2 * q), x.grad, q, into=q)

    return rule


@pytest.mark.parametrize("kind", STARTS)
def test_matrix_state_starts_and_restarts_at_any_value(kind, device):
    initial, expected = STARTS[kind]
    params = make_params([(3, 2)] * 2, device=device)
    opt = build(params, starting_at(initial))
    train(opt, params, range(2))
    del opt.state[params[1]]
    train(opt, params, [2])
    for p, factor in zip(params, (4, 1), strict=True):
        torch.testing.assert_close(p.detach().cpu(), factor * expected.double() @ p.grad.cpu())


def test_a_random_start_repeats_and_leaves_the_generator_alone():
    starts = []
    for seed in range(2):
        params = make_params([(3, 2)])
        set_grads(params, make_grads(params, 0))
        before = torch.manual_seed(seed).get_state()
        opt = build(params, starting_at(torch.randn))
        opt.step()
        assert torch.equal(torch.get_rng_state(), before)
        starts.append(opt.state[params[0]]["q"])
    assert torch.equal(*starts) and len(starts[0].unique()) == 9


def test_a_batch_is_capped_by_its_largest_state_whatever_the_depth(monkeypatch):
    monkeypatch.setattr(KINDS["cpu"], "matrix_batch", 200)
    lengths = []

    def rule(x):
        square = x.matrix_state("square", (10, 10))
        return x.batched(lambda g, _: lengths.append(len(g)) or g, x.grad, square)

    params = make_params([(10, 2)] * 7)
    train(build(params, rule), params, [0])
    assert lengths == [2, 2, 2, 1]


def test_matrix_state_that_a_user_replaces_or_edits_is_followed():
    runs = []
    for replaces in (False, True):
        params = make_params([(3, 3)] * 3)
        opt = co.SOAP(params, precondition_frequency=2, compile=False)
        train(opt, params, range(2))
        entry = opt.state[params[1]]
        entry["GG_0"] = entry["GG_0"] + 1 if replaces else entry["GG_0"].add_(1)
        train(opt, params, range(2, 5))
        runs.append([{"weight": own["weight"], "C": own["GG_0"]} for own in snapshot(opt)])
    assert_identical(*runs)


def closing_over_a_value(x):
    lr = x.hyper("lr")
    return x.batched(lambda g: g * lr, x.grad)


def naming_two_states_alike(x):
    x.store(m=x.state("m"))
    return x.matrix_state("m", (2, 2))


MISTAKES = {
    "pass it as an operand": closing_over_a_value,
    "two states named 'm'": naming_two_states_alike,
    "must be integers": lambda x: x.matrix_state("m", (x.size(), 2)),
    "`initial` for 'm' has the shape": lambda x: x.matrix_state("m", (2, 2), torch.eye(3)),
    "not one of the rule's values": lambda x: x.matrix_state("m", (2, 3), x.weight),
    "`initial` for 'm' must be": lambda x: x.matrix_state("m", (2, 3), lambda shape: None),
    "cannot be given 3": lambda x: x.batched(torch.add, x.grad, 3),
    "only write `into`": lambda x: x.batched(torch.neg, x.grad, when=bool),
    "not the values of a step": lambda x: x.between_steps(abs, x.grad, into=(), when=bool),
    "'m' has not been declared": lambda x: x.between_steps(abs, "m", into="m", when=bool),
    r"shapes \[\(1, 2, 3\)\], not \[\(1, 3, 2\)\]": lambda x: x.batched(lambda g: g.mT, x.grad),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_before_anything_is_written(message):
    params = make_params([(2, 3)])
    with pytest.raises((TypeError, ValueError), match=message):
        train(build(params, MISTAKES[message], lr=0.1), params, [0])
    assert_identical(params, make_params([(2, 3)]))
