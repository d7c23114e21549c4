"""The one table of optimizers and configurations that the tests run over.

    @over(STEP_KINDS, exhaustive=MAIN)
    def test_something(config, device):
        params = make_params(device=device)
        opt = config.build(params, compile=False)
        config.step(opt, params, make_grads(params, seed=0))

Parity runs over the whole `TABLE`. Any other test takes the smallest selection whose members
differ in what it checks. The selections are at the end of this file.

Numbers are free to vary, but each new combination of rule, flags, wrappers and dtype builds
kernels of its own, which takes seconds. Parity builds those of `TABLE` in float64 and those of
`STEP_KINDS` in float32, so a compiled test that keeps to these builds nothing. The flags here
repeat those of the recorded trajectories where they can.
"""

from dataclasses import dataclass, field
from itertools import groupby

import pytest
import torch

import compiled_optim as co
from tests import oracle
from tests.support import linear_loss, params_of, set_grads


@dataclass(frozen=True, eq=False)
class Config:
    """An optimizer with its options, which can be built as ours, as torch's or as the oracle."""

    name: str
    optimizer: str
    options: dict
    # Pairs of a class name and its options, innermost first.
    wrappers: tuple = ()
    # The options in which the second group of `groups` differs, besides lr.
    second_group: dict = field(default_factory=dict)
    # Whether this is the one configuration that stands for its optimizer.
    main: bool = False
    # Whether the wrappers go around torch.optim's class, and not around ours.
    foreign: bool = False
    # How many of the last parameters AGC is not given.
    unclipped: int = 0

    @property
    def in_backward(self):
        return self.optimizer in ("OverlapSGD", "Adalite")

    @property
    def needs_loss(self):
        return self.optimizer == "DeltaAdaGrad"

    @property
    def is_periodic(self):
        """Whether some work is done only in some steps."""
        return self.optimizer == "SOAP"

    @property
    def has_one_rate(self):
        """Whether all groups must have the same lr and betas."""
        return self.optimizer == "Prodigy"

    @property
    def takes_extras(self):
        """Whether `build` accepts max_grad_norm, skip_nonfinite and fused_unscale."""
        return not (self.in_backward or self.foreign)

    @property
    def in_torch(self):
        """Whether torch.optim has a class that gives the same results."""
        if self.wrappers or "caution" in self.options:
            return False
        # torch's Muon takes only matrices, and iterates in bf16.
        return self.optimizer != "Muon" and hasattr(torch.optim, self.optimizer)

    @property
    def takes_complex(self):
        return self.in_torch and self.optimizer not in ("Adafactor", "SparseAdam")

    @property
    def has_momentum(self):
        """Whether a scheduler can cycle it."""
        defaults = self.build_oracle([torch.zeros(1, 1)]).defaults
        return "betas" in defaults or type(defaults.get("momentum")) in (int, float)

    def groups(self, params):
        """Deal the parameters alternately into two groups with different hyper-parameters."""
        first = {"params": params[::2]}
        if len(params) < 2:
            return [first]
        second = {"params": params[1::2]}
        if not self.has_one_rate:
            second["lr"] = self.options["lr"] / 2
        return [first, second | self.second_group]

    def for_constructor(self, params):
        """Parameters or groups in a form that this optimizer takes, in the same order."""
        # Optimizers adopt the dicts that they are given, so each gets copies.
        items = [dict(item) if isinstance(item, dict) else item for item in params]
        if self.optimizer.endswith("Muon"):
            return _with_vectors_for_adamw(_as_groups(items))
        return items

    def build(self, params, compile=False, **extras):
        """Our optimizer over parameters or groups; `extras` add to or replace the options."""
        return self.wrap(co, self.build_inner(params, compile, **extras), compile=compile)

    def build_inner(self, params, compile=False, **extras):
        """The same without its wrappers."""
        params = self.for_constructor(params)
        options = self.options | extras
        if self.in_backward:
            return self._build_in_backward(params, compile, options)
        if self.foreign:
            return getattr(torch.optim, self.optimizer)(params, **options)
        opt = getattr(co, self.optimizer)(params, compile=compile, **options)
        if hasattr(opt, "train"):
            opt.train()
        return opt

    def build_oracle(self, params, **extras):
        """The float64 loop, over float64 CPU parameters (see `support.oracle_copy`) or groups."""
        opt = getattr(oracle, self.optimizer)(self.for_constructor(params), **self.options | extras)
        return self.wrap(oracle, opt)

    def build_torch(self, params, **extras):
        assert self.in_torch
        return getattr(torch.optim, self.optimizer)(
            self.for_constructor(params), **self.options | extras
        )

    def step(self, opt, params, grads, loss=1.0, **arguments):
        """One step of ours, torch's or the oracle, on copies of `grads` (None: no gradient).

        Only DeltaAdaGrad sees `loss`.
        """
        if self.in_backward and not isinstance(opt, oracle.base.Loop):
            return opt.step(linear_loss(params, grads), **arguments)
        set_grads(params, grads)
        if type(opt) is torch.optim.SparseAdam:
            _make_grads_sparse(params)
        if self.needs_loss:
            arguments["loss"] = loss
        return opt.step(**arguments)

    def wrap(self, library, opt, **keywords):
        """Put the wrappers around `opt`. `library` is our package or the oracle."""
        params = params_of(opt)
        clipped = params[: max(1, len(params) - self.unclipped)]
        for name, options in self.wrappers:
            if name == "AGC":
                opt = library.AGC(clipped, opt, **options, **keywords)
            else:
                opt = getattr(library, name)(opt, **options, **keywords)
        return opt

    def _build_in_backward(self, params, compile, options):
        first, *others = _as_groups(params)
        model = torch.nn.ParameterList(first.pop("params"))
        opt = getattr(co, self.optimizer)(model, compile=compile, **options)
        opt.param_groups[0].update(first)
        for group in others:
            opt.add_param_group(group)
        opt.init()
        return opt


def _as_groups(params):
    return params if isinstance(params[0], dict) else [{"params": params}]


def _with_vectors_for_adamw(groups):
    """Split off each run of vectors as a group that Muon trains with AdamW."""
    split = []
    for group in groups:
        for is_matrix, run in groupby(group["params"], lambda p: p.dim() > 1):
            options = group if is_matrix else group | _MUONS_ADAMW
            split.append(options | {"params": list(run)})
    return split


def _make_grads_sparse(params):
    """torch's SparseAdam takes no dense gradient, so it gets one that lists every element."""
    for p in params:
        if p.grad is not None and not p.grad.is_sparse:
            indices = torch.ones_like(p.grad).nonzero().T
            values = p.grad.flatten()
            p.grad = torch.sparse_coo_tensor(indices, values, p.shape, check_invariants=True)


_MOMENTUM = dict(lr=0.1, momentum=0.9, weight_decay=0.01)
_ADAMW = dict(lr=0.01, weight_decay=0.1)
_SPARSE = dict(lr=0.01, weight_decay=0.1, sparse=True)
_OTHER_MOMENTUM = dict(momentum=0.5, weight_decay=0.1)
_OTHER_MOMENTS = dict(betas=(0.7, 0.9), eps=1e-4, weight_decay=0.03)
_PRODIGY = dict(lr=1.0, weight_decay=0.1, d0=0.05, growth_rate=1.2)
# The usual iteration is too coarse to be held to the oracle.
_MUON = dict(lr=0.02, ns_dtype=torch.float64)
_MUONS_ADAMW = dict(use_muon=False, betas=(0.8, 0.95), eps=1e-6)
# With the gradients of `make_grads`, these limits bind for some tensors or units and not others.
_TRUST = dict(trust_coef=0.03)
_LARC = ("LARS", _TRUST)
_AGC = ("AGC", dict(clipping=0.3, eps=0.05))
_AGC_OUTPUT = ("AGC", dict(clipping=0.3, units="output"))

TABLE = [
    Config("sgd", "SGD", _MOMENTUM | dict(dampening=0.2), second_group=_OTHER_MOMENTUM, main=True),
    Config("sgd-plain", "SGD", dict(lr=0.1)),
    Config("sgd-nesterov-maximize", "SGD", _MOMENTUM | dict(nesterov=True, maximize=True)),
    Config("adam", "Adam", _ADAMW, second_group=_OTHER_MOMENTS, main=True),
    Config(
        "adam-amsgrad-maximize",
        "Adam",
        _ADAMW | dict(betas=(0.8, 0.6), amsgrad=True, maximize=True),
    ),
    Config("adam-decoupled", "Adam", _ADAMW | dict(decoupled_weight_decay=True)),
    Config("adamw", "AdamW", _ADAMW, second_group=_OTHER_MOMENTS, main=True),
    Config("adagrad", "Adagrad", dict(lr=0.05), second_group=dict(lr_decay=0.3), main=True),
    Config(
        "adagrad-decay-maximize",
        "Adagrad",
        dict(lr=0.05, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.5, maximize=True),
    ),
    Config(
        "rmsprop",
        "RMSprop",
        _ADAMW | dict(alpha=0.9, momentum=0.8, centered=True),
        second_group=_OTHER_MOMENTUM | dict(alpha=0.7, eps=1e-4),
        main=True,
    ),
    Config("radam", "RAdam", _ADAMW, second_group=_OTHER_MOMENTS, main=True),
    Config(
        "nadam", "NAdam", _ADAMW, second_group=_OTHER_MOMENTS | dict(momentum_decay=2.0), main=True
    ),
    Config("adamax", "Adamax", _ADAMW, second_group=_OTHER_MOMENTS, main=True),
    Config(
        "adadelta",
        "Adadelta",
        dict(lr=0.5, eps=1e-3, weight_decay=0.1),
        second_group=dict(rho=0.6, eps=1e-4),
        main=True,
    ),
    Config(
        "asgd",
        "ASGD",
        dict(lr=0.1, lambd=0.2, t0=1, weight_decay=0.1),
        second_group=dict(alpha=0.5, t0=2.5),
        main=True,
    ),
    Config(
        "rprop",
        "Rprop",
        dict(lr=0.05),
        second_group=dict(etas=(0.3, 1.5), step_sizes=(0.01, 0.04)),
        main=True,
    ),
    Config(
        "adafactor",
        "Adafactor",
        dict(lr=0.05, eps=(1e-6, 1e-3), weight_decay=0.1),
        second_group=dict(beta2_decay=-0.5, eps=(0.02, 1.0), d=1.2),
        main=True,
    ),
    Config(
        "sparse-adam",
        "SparseAdam",
        dict(lr=0.01),
        second_group=dict(betas=(0.7, 0.9), eps=1e-4),
        main=True,
    ),
    Config("muon", "Muon", _MUON, second_group=_OTHER_MOMENTUM, main=True),
    Config(
        "muon-plain-momentum-rms",
        "Muon",
        _MUON | dict(nesterov=False, adjust_lr_fn="match_rms_adamw"),
        second_group=dict(ns_steps=3, ns_coefficients=(1.5, -0.5, 0.0)),
    ),
    Config("normuon", "NorMuon", _MUON, second_group=_OTHER_MOMENTUM | dict(beta2=0.7), main=True),
    # Only short dimensions have full rank, without which eigenvectors are arbitrary.
    Config(
        "soap",
        "SOAP",
        _ADAMW | dict(precondition_frequency=2, max_precond_dim=3, eps=1e-4),
        second_group=_OTHER_MOMENTS | dict(shampoo_beta=0.5, precondition_frequency=3),
        main=True,
    ),
    Config(
        "kron",
        "Kron",
        _ADAMW | dict(preconditioner_update_probability=1.0, max_size_triangular=20),
        second_group=_OTHER_MOMENTUM | dict(precond_lr=0.2),
        main=True,
    ),
    Config(
        "schedule-free",
        "AdamWScheduleFree",
        _ADAMW | dict(lr=0.05, warmup_steps=3),
        second_group=_OTHER_MOMENTS | dict(warmup_steps=0, r=0.5, weight_lr_power=1.0),
        main=True,
    ),
    Config(
        "prodigy", "Prodigy", _PRODIGY, second_group=dict(eps=1e-4, weight_decay=0.03), main=True
    ),
    # The fixed run's gradients turn against each other, so only this sign lets d grow.
    Config("prodigy-growing", "Prodigy", _PRODIGY | dict(d_coef=-20.0)),
    Config("lion", "Lion", _ADAMW, second_group=dict(betas=(0.7, 0.9)), main=True),
    Config(
        "ademamix",
        "AdEMAMix",
        _ADAMW | dict(betas=(0.8, 0.9, 0.99), beta3_warmup=4, alpha_warmup=6),
        second_group=dict(betas=(0.0, 0.7, 0.9), alpha=5.0, beta3_warmup=2, alpha_warmup=0),
        main=True,
    ),
    Config(
        "adopt",
        "ADOPT",
        _ADAMW | dict(betas=(0.9, 0.99), decoupled=True),
        second_group=_OTHER_MOMENTS | dict(clip_exp=0.1),
        main=True,
    ),
    Config(
        "mars",
        "MARS",
        _ADAMW | dict(lr_1d_factor=0.5, betas_1d=(0.8, 0.95)),
        second_group=_OTHER_MOMENTS | dict(gamma=0.5),
        main=True,
    ),
    Config(
        "adan",
        "Adan",
        _ADAMW,
        second_group=dict(betas=(0.7, 0.8, 0.9), eps=1e-4, weight_decay=0.03),
        main=True,
    ),
    Config("adamw-cautious", "AdamW", _ADAMW | dict(caution=True), second_group=_OTHER_MOMENTS),
    Config("lamb", "Lamb", _ADAMW, second_group=_OTHER_MOMENTS | dict(clamp_value=1), main=True),
    Config("lamb-as-adam-debias", "Lamb", _ADAMW | dict(adam=True, debias=True)),
    Config("sparse-lamb", "SparseLamb", _SPARSE, second_group=dict(sparse=False), main=True),
    Config(
        "sparse-lamb-freeze",
        "SparseLamb",
        _SPARSE | dict(idle_rows="freeze", debias=True),
        second_group=_OTHER_MOMENTS,
    ),
    Config("sgdlars", "SGDLARS", _MOMENTUM | _TRUST, second_group=dict(lars=False), main=True),
    Config(
        "lars-nesterov",
        "SGD",
        _MOMENTUM | dict(nesterov=True),
        (("LARS", dict(clip=False, trust_coef=0.1, eps=1e-3)),),
        second_group=_OTHER_MOMENTUM,
    ),
    Config("lars-adamw", "AdamW", _ADAMW | dict(lr=0.05), (_LARC,), main=True),
    Config(
        "lars-torch-sgd", "SGD", _MOMENTUM, (_LARC,), second_group=dict(lars=False), foreign=True
    ),
    Config(
        "agc-sgd", "SGD", _MOMENTUM, (_AGC,), second_group=_OTHER_MOMENTUM, main=True, unclipped=1
    ),
    Config("agc-output-adamw", "AdamW", _ADAMW, (_AGC_OUTPUT,)),
    Config("agc-torch-adamw", "AdamW", _ADAMW, (_AGC,), foreign=True, unclipped=1),
    Config("lars-agc-sgd", "SGD", _MOMENTUM, (_AGC_OUTPUT, _LARC)),
    Config("agc-lars-torch-sgd", "SGD", _MOMENTUM, (_LARC, _AGC), foreign=True),
    Config("agc-sparse-lamb", "SparseLamb", _SPARSE, (_AGC,)),
    Config(
        "delta-adagrad",
        "DeltaAdaGrad",
        dict(lr=0.5, initial_accumulator_value=2.0),
        second_group=dict(lr_decay=0.3),
        main=True,
    ),
    Config(
        "delta-adagrad-decay-maximize",
        "DeltaAdaGrad",
        dict(lr=0.5, lr_decay=0.1, weight_decay=0.1, maximize=True),
    ),
    Config(
        "rescale-adam", "RescaleAdam", dict(lr=0.05), second_group=dict(min_scale=0.95), main=True
    ),
    Config(
        "rescale-adam-limits-amsgrad",
        "RescaleAdam",
        dict(lr=0.3, betas=(0.5, 0.6), min_scale=0.6, grad_clip=0.2, amsgrad=True),
    ),
    Config("overlap-sgd", "OverlapSGD", dict(lr=0.1, decay=0.1), main=True),
    Config("overlap-sign-sgd", "OverlapSGD", dict(lr=0.01, sign=True)),
    Config("adalite", "Adalite", dict(lr=0.01, decay=0.1), second_group=dict(eps=1e-3), main=True),
    Config(
        "adalite-momentum",
        "Adalite",
        dict(lr=0.01, momentum=True, momentum_beta=0.7, Lambda=0.1, beta_decay=0.5),
    ),
    Config("adalite-plain", "Adalite", dict(lr=0.01, centralize=False, use_rms=False)),
]
BY_NAME = {config.name: config for config in TABLE}


def select(*names):
    return [BY_NAME[name] for name in names]


# One configuration for each optimizer: for what depends on a rule's own arithmetic or options.
MAIN = [config for config in TABLE if config.main]

# Those that torch.optim has too.
IN_TORCH = [config for config in TABLE if config.in_torch]

# One for each way in which a step runs: for tests of the engine, of graphs and of ranks.
STEP_KINDS = select(
    "adamw",  # one pass, with no sums
    "lamb",  # sums over each tensor
    "adafactor",  # sums over rows and columns
    "prodigy",  # sums over all tensors
    "muon",  # a function of whole matrices
    "soap",  # work that is done only in some steps
    "delta-adagrad",  # reads the loss
    "adalite",  # steps during the backward pass
    "agc-sgd",  # a wrapper that joins the rule of one of ours
    "lars-torch-sgd",  # a wrapper that rewrites the gradients for torch's optimizer
)

# One for each kind of state: for tests that save, load, copy, narrow or free it.
STATE_KINDS = select(
    "sgd",  # a buffer that starts as the first gradient, and no count
    "adamw",  # moments and a count
    "lamb",  # numbers for each tensor
    "adafactor",  # numbers for each row and column
    "kron",  # matrices of shapes of their own, and random draws
    "prodigy",  # numbers that live in the groups
    "schedule-free",  # a second copy of the weights, and a mode
    "adalite",  # a count for the whole optimizer, and hooks
    "lars-adamw",  # state that a wrapper shares with its optimizer
)

# One for each way of cutting tensors into tiles: for tests of shapes, strides and addresses.
TILINGS = select(
    "adamw",  # as one flat run
    "lamb",  # the same, with a sum over the tiles
    "sparse-lamb",  # by rows
    "agc-sgd",  # by columns, and a filter bank by slices
    "agc-output-adamw",  # by slices along the first dimension
    "adalite",  # by rows and by columns
)


def with_extras(configs):
    """Those that take max_grad_norm, skip_nonfinite and fused_unscale."""
    return [config for config in configs if config.takes_extras]


def parity_dtype(config):
    """A dtype in which parity builds this configuration's kernels anyway: float32, if it does."""
    return torch.float32 if config in STEP_KINDS else torch.float64


def worker_group(config):
    """Keeps tests that can share kernels in one pytest-xdist worker."""
    outermost = config.wrappers[-1][0] if config.wrappers else config.optimizer
    relatives = {"AdamW": "Adam", "SparseLamb": "Lamb", "SGDLARS": "LARS"}
    return pytest.mark.xdist_group(relatives.get(outermost, outermost))


def over(configs, exhaustive=(), grouped=True):
    """Parametrize a test's `config` argument over configurations or their names.

    Those of `exhaustive` are added under `pytest --exhaustive`. Without `grouped`, the test's
    module chooses the pytest-xdist worker.
    """
    usual = _as_configs(configs)
    cases = []
    for config in _as_configs([*usual, *exhaustive]):
        marks = [worker_group(config)] if grouped else []
        if config not in usual:
            marks.append(pytest.mark.exhaustive)
        cases.append(pytest.param(config, id=config.name, marks=marks))
    return pytest.mark.parametrize("config", cases)


def over_modes(configs, compiled):
    """Parametrize `config` and `compile`, for a test whose options need kernels of their own.

    All of `configs` run eagerly. Only `compiled` do so with kernels too, except under --exhaustive.
    """
    cases = []
    for config in _as_configs(configs):
        cases.append(pytest.param(config, False, id=f"{config.name}-eager"))
        marks = [worker_group(config), pytest.mark.slow]
        if config not in _as_configs(compiled):
            marks.append(pytest.mark.exhaustive)
        cases.append(pytest.param(config, True, id=f"{config.name}-compiled", marks=marks))
    return pytest.mark.parametrize(("config", "compile"), cases)


def _as_configs(configs):
    """Names are looked up, and a configuration that comes twice is kept once."""
    found = [BY_NAME[config] if isinstance(config, str) else config for config in configs]
    return list(dict.fromkeys(found))
