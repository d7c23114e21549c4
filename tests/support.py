"""Seeded inputs, and comparisons between optimizers."""

import pytest
import torch

SHAPES = [(5, 3), (7,), (2, 3, 2, 2), (3, 2, 4), (), (4, 1), (20, 17)]
# Changes of the loss on both sides of -1, where DeltaAdaGrad's quotient changes sign.
LOSSES = [0.9, 0.7, 1.4, 0.1, 0.3, 0.25]
LR_FACTORS = [1.0, 0.5, 2.0, 1.0, 0.25, 1.5]
# Errors are measured against the largest element of a tensor: sums cancel in the others.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}

# Values for an optimizer's `compile`.
MODES = [pytest.param(False, id="eager"), pytest.param(True, id="compiled", marks=pytest.mark.slow)]
both_modes = pytest.mark.parametrize("compile", MODES)


def make_params(shapes=SHAPES, dtype=torch.float64, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def make_grads(params, seed, missing=()):
    """Gradients laid out like their parameters, of varied size, with some rows all zero.

    Those whose index is in `missing` are None.
    """
    generator = torch.Generator().manual_seed(1000 + seed)
    grads = []
    for index, p in enumerate(params):
        g = torch.randn(p.shape, dtype=torch.float64, generator=generator)
        g *= (1.0, 0.1, 0.4)[(index + seed) % 3]
        if p.dim() > 1:
            g *= torch.rand((*p.shape[:-1], 1), generator=generator) > 0.3
        grads.append(None if index in missing else torch.empty_like(p.detach()).copy_(g))
    return grads


def sparse_grad(p, seed, coalesce=False):
    """A COO gradient like an embedding's: some slices of the first dimension, one of them twice."""
    generator = torch.Generator().manual_seed(2000 + seed)
    rows = torch.randint(len(p), (len(p) // 3 + 1,), generator=generator)
    rows = torch.cat([rows, rows[:1]])
    values = torch.randn((len(rows), *p.shape[1:]), dtype=torch.float64, generator=generator)
    g = torch.sparse_coo_tensor(rows[None], values, p.shape, check_invariants=True)
    return (g.coalesce() if coalesce else g).to(p.device, p.dtype)


def set_grads(params, grads):
    """Give each parameter a copy of its gradient, or None."""
    for p, g in zip(params, grads, strict=True):
        p.grad = None if g is None else g.to(p.device, p.dtype, copy=True)


def linear_loss(params, grads):
    """The sum of ⟨p, g⟩, whose gradients are exactly `grads`."""
    loss = torch.zeros((), device=params[0].device, requires_grad=True)
    for p, g in zip(params, grads, strict=True):
        if g is not None:
            loss = loss + (p * g.to(p.device, p.dtype)).sum()
    return loss


def clone_params(params):
    return [torch.nn.Parameter(p.detach().clone()) for p in params]


def copy_weights(params):
    return [p.detach().clone() for p in params]


def oracle_copy(params):
    """Copies in float64 on the CPU, where the oracle works."""
    return [torch.nn.Parameter(p.detach().to("cpu", torch.float64, copy=True)) for p in params]


def params_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def scale_lr(opt, factor):
    """Set every group's lr to `factor` times the one that it had at the first call."""
    for group in opt.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


def step_inputs(params, step):
    """Gradients and loss of one step of a fixed run; even steps lack a third of the gradients."""
    missing = ()
    if step % 2 == 0 and len(params) > 1:
        missing = range(step % 3, len(params), 3)
    return make_grads(params, step, missing), LOSSES[step % len(LOSSES)]


def take_step(opt, params, seed):
    """One plain `opt.step()`, with a gradient for every parameter."""
    set_grads(params, make_grads(params, seed))
    opt.step()


def run_steps(config, opt, params, steps):
    """Take the numbered steps of the fixed run, under a changing lr."""
    for step in steps:
        scale_lr(opt, LR_FACTORS[step % len(LR_FACTORS)])
        config.step(opt, params, *step_inputs(params, step))


def run_beside_float32(config, params, steps, **extras):
    """Train 16-bit weights, and float32 copies alike. Return the first optimizer and the copies."""
    wide = [torch.nn.Parameter(p.detach().float()) for p in params]
    opt = config.build(params, **extras)
    reference = config.build(wide)
    for step in range(steps):
        grads = make_grads(params, step)
        config.step(opt, params, grads)
        config.step(reference, wide, grads)
    return opt, wide


def assert_near(actual, expected, tolerance, label):
    """The largest error is within `tolerance` of the largest expected element."""
    actual = _as_double(actual)
    expected = _as_double(expected)
    assert actual.shape == expected.shape, label
    if expected.numel():
        error = float((actual - expected).abs().max())
        scale = float(expected.abs().max())
        assert error <= tolerance * max(scale, 1e-3), f"{label} is off by {error:g} in {scale:g}"


def _as_double(value):
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64)
    value = value.detach().to_dense()
    if value.is_complex():
        value = torch.view_as_real(value)
    return value.to("cpu", torch.float64)


def assert_matches(opt, reference, tolerance=None):
    """Weights, and every state entry that `reference` (the oracle, torch's or ours) has, agree."""
    # These keep their rates in float32, whatever the weights' dtype.
    kinds = {type(_innermost(each)) for each in (opt, reference)}
    floor = 1e-6 if kinds & {torch.optim.NAdam, torch.optim.ASGD} else 0
    for index, (p, q) in enumerate(zip(params_of(opt), params_of(reference), strict=True)):
        limit = max(TOLERANCE[p.dtype.to_real()], floor) if tolerance is None else tolerance
        label = f"parameter {index} of shape {tuple(p.shape)}"
        assert_near(p, q, limit, label)
        for key, expected in reference.state.get(q, {}).items():
            assert key in opt.state[p], f"{label} has no state {key!r}"
            assert_near(opt.state[p][key], expected, limit, f"state {key!r} of {label}")


def _innermost(opt):
    return _innermost(opt.optim) if hasattr(opt, "optim") else opt


def snapshot(opt):
    """Copies of all weights and state, for `assert_identical`."""
    return [_copy_of({"weight": p, **opt.state.get(p, {})}) for p in params_of(opt)]


def _copy_of(entry):
    return {
        key: torch.as_tensor(value).detach().clone()
        for key, value in entry.items()
        if value is not None
    }


def assert_identical(actual, expected):
    """Two snapshots, or any nested tensors, are equal to the last bit."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_ran_compiled(opt):
    """This very optimizer has launched Inductor's kernels, and still would."""
    assert opt.compiled and opt._engine_and_inputs()[0].launches > 0


class Pair:
    """Our optimizer and the oracle over equal weights, stepped together and compared."""

    def __init__(self, config, params, compile=False, groups=list, tolerance=None, **extras):
        """`groups` turns a list of parameters into what the constructors are given."""
        self.config = config
        self.compile = compile
        self.tolerance = tolerance
        self.params = list(params)
        self.oracle_params = oracle_copy(params)
        self.ours = config.build(groups(self.params), compile, **extras)
        self.oracle = config.build_oracle(groups(self.oracle_params), **extras)

    def set(self, **options):
        """Change options in every group of both optimizers."""
        for group in (*self.ours.param_groups, *self.oracle.param_groups):
            group.update(options)

    def add_group(self, params, **options):
        copies = oracle_copy(params)
        for opt, tensors in ((self.ours, params), (self.oracle, copies)):
            for group in self.config.for_constructor([{"params": tensors, **options}]):
                opt.add_param_group(group)
        self.params += params
        self.oracle_params += copies

    def step(self, grads, loss=1.0, **arguments):
        self.config.step(self.ours, self.params, grads, loss, **arguments)
        self.config.step(self.oracle, self.oracle_params, grads, loss, **arguments)
        self.check()
        # Around another package's optimizer, a wrapper has kernels only for what it rewrites.
        ours = self.ours._engine_and_inputs()[1].params()
        stepped = {id(p) for p, grad in zip(self.params, grads, strict=True) if grad is not None}
        if self.compile and not stepped.isdisjoint(map(id, ours)):
            assert_ran_compiled(self.ours)

    def run(self, steps):
        """The steps of `run_steps`, compared after each."""
        for step in steps:
            for opt in (self.ours, self.oracle):
                scale_lr(opt, LR_FACTORS[step % len(LR_FACTORS)])
            self.step(*step_inputs(self.params, step))

    def check(self):
        assert self.ours.compiled == self.compile
        assert_matches(self.ours, self.oracle, self.tolerance)
