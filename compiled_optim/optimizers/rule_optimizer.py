"""The optimizer that runs a rule on the engine."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, Literal, Protocol, TypedDict

from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import checkpoints
from .._torch import private
from ..checkpoints import rounding
from ..rules.guard import guard
from ..rules.observers import observe
from ..runtime import (
    Algorithm,
    AnyRule,
    Compile,
    Engine,
    Group,
    Programs,
    SparseSupport,
    StepInputs,
    Transform,
    check_dtype,
    given_to,
    is_zero,
    parameter_name,
)
from .base import BaseOptimizer, Closure, evaluate
from .validation import check_number, check_options, refuse_optimizer_wide

Precision = Literal["native", "stochastic", "master"]
StateBits = Literal[32, 16, 8]
Number = float | Tensor
SPARSE_ADVICE = (
    "; SGD, Adagrad, SparseAdam and the sparse=True groups of SparseLamb take torch.sparse_coo"
)
# The keys that torch's groups lack, with the values that their absence means.
_UNSPOKEN = {"seed": 0}


class Extras(TypedDict, total=False):
    """The keywords that every optimizer takes; see `RuleOptimizer`."""

    compile: Compile
    max_grad_norm: Number | None
    skip_nonfinite: bool
    fused_unscale: bool
    flatten: bool | None
    precision: Precision | None
    seed: int
    state_bits: StateBits | None
    ema_decay: Number | None
    track_norms: bool


class Wrapping(Protocol):
    # How many other wrappers lie between it and the optimizer.
    _depth: int

    def _transform(self) -> tuple[Transform, dict[str, Any]]: ...


class RuleOptimizer(BaseOptimizer):
    """Runs `rule`, a function from a `Step` to the new weight, on every parameter.

    Args:
        params: Parameters, named parameters or groups, as for torch.optim.
        rule: The update, in plain tensor maths. A group's own "rule" takes its place.
        defaults: The groups' numbers and options, which the rule reads by name.
        compile: True compiles or raises, and False runs eagerly. "background" runs eagerly until
            the kernels are built. None reads COMPILED_OPTIM_COMPILE, and else compiles, or warns
            once and runs eagerly.
        flatten: Whether small weights move into a flat buffer. None means only for eager steps.
        max_grad_norm: Clip the gradients' total norm inside the step. 0 means not to.
        skip_nonfinite: Write nothing in a step that has an inf or NaN gradient.
        fused_unscale: Let GradScaler leave unscaling and skipping to the step, with no host sync.
        precision: How bf16 and fp16 weights are kept: "stochastic" rounds at random, "master" keeps
            the lost bits, and "native" rounds as torch does. None means "stochastic".
        seed: Seeds stochastic rounding.
        state_bits: Keep each element of state in 32, 16 or 8 bits. None follows the weight.
        ema_decay: Keep an average of the weights, for `ema_weights`.
        track_norms: Leave each tensor's gradient, update and weight norms in `norms`.
    """

    _allow_complex: ClassVar[bool] = False
    # Options and state that checkpoints of the code that we replace do not have.
    _optional_keys: ClassVar[tuple[str, ...]] = ()
    _SETTINGS = (
        "_rule",
        "_compile",
        "_flatten",
        "max_grad_norm",
        "skip_nonfinite",
        "fused_unscale",
    )

    def __init__(
        self,
        params: ParamsT,
        rule: AnyRule,
        defaults: Mapping[str, Any],
        *,
        compile: Compile = None,
        max_grad_norm: Number | None = None,
        skip_nonfinite: bool = False,
        fused_unscale: bool = False,
        flatten: bool | None = None,
        precision: Precision | None = None,
        seed: int = 0,
        state_bits: StateBits | None = None,
        ema_decay: Number | None = None,
        track_norms: bool = False,
    ) -> None:
        given = dict(precision=precision, state_bits=state_bits, ema_decay=ema_decay)
        defaults = {**defaults, "seed": seed, **({"track_norms": True} if track_norms else {})}
        defaults.update({name: value for name, value in given.items() if value is not None})
        self._check_group(defaults, defaults, read=True)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, read=True)
        self._rule, self._compile, self._flatten = rule, compile, flatten
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self.fused_unscale = fused_unscale
        # Not `super()`: a subclass may also derive from the torch class that it replaces.
        Optimizer.__init__(self, params, defaults)
        self._start_engine()

    def _start_engine(self) -> None:
        cls = type(self)
        check = partial(cls._check_group, defaults=self.defaults)
        sparse_support = partial(_sparse_support_of, cls._sparse_support)
        algorithm = Algorithm(
            *(
                cls.__name__,
                Programs(self._rule, observe),
                check,
                sparse_support,
                cls._allow_complex,
            ),
            flatten=self._flatten,
            sparse_advice=SPARSE_ADVICE,
        )
        self._engine = Engine(algorithm, self._compile)
        # The wrappers whose steps are under way.
        self._joined: dict[object, Wrapping] = {}
        setattr(self, private.AMP_SCALING_FLAG, self.fused_unscale)
        if self.skip_nonfinite or self.fused_unscale:
            skipped = next((group.get("skipped_steps", 0) for group in self.param_groups), 0)
            self._engine.carry("skipped_steps").fill_(skipped)
        if self._clips():
            self._engine.carry("grad_norm")
        self._stamp_groups()
        self._anticipate()

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        check_options(group, defaults, read)

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        return "refused"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            refuse_optimizer_wide(param_group, self._compile)
            self._check_contents(len(self.param_groups) - 1, param_group)
        except Exception:
            self.param_groups.pop()
            raise

    def _check_contents(self, index: int, group: Group) -> None:
        self._check_group(group, self.defaults, read=True)
        for place, param in enumerate(group["params"]):
            check_dtype(param, parameter_name(group, index, place), self._allow_complex)

    @private.untraced
    def step(self, closure: Closure | None = None) -> Any:
        """Update the parameters. A closure is called first, and its loss is returned."""
        loss = evaluate(closure)
        self._update()
        return loss

    def _update(self, **arguments: Any) -> None:
        self._check_ready()
        self._engine.step(self._inputs(arguments))

    def _check_ready(self) -> None:
        self._engine.check_ready()

    def _clips(self) -> bool:
        """A limit that has been in use stays in the kernels at 0, where a graph can follow it."""
        if self.max_grad_norm is None:
            return False
        return not is_zero(self.max_grad_norm) or "grad_norm" in self._engine.carried

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        return self._engine, self._inputs({})

    def _inputs(self, arguments: dict[str, Any]) -> StepInputs:
        clips = self._clips()
        is_guarded = clips or self.skip_nonfinite or self.fused_unscale
        if not (is_guarded or self._joined):
            return StepInputs(self.param_groups, self.state, (), {}, arguments)
        wrappers = [*self._joined.values()]
        if len(wrappers) > 1:
            wrappers = sorted(set(wrappers), key=attrgetter("_depth"), reverse=True)
        parts = [wrapper._transform() for wrapper in wrappers]
        limits, scaling, guards = {}, {}, None
        if clips:
            check_number("max_grad_norm", self.max_grad_norm)
            limits["max_grad_norm"] = self.max_grad_norm
        if self.fused_unscale:
            # GradScaler sets these on the object that it is given, for the length of one step.
            scaled = wrappers[0] if wrappers else self
            scale = getattr(scaled, "grad_scale", None)
            scaling["grad_scale"] = 1.0 if scale is None else scale
            scaling["found_inf"] = getattr(scaled, "found_inf", 0.0)
        if is_guarded:
            options = (("skip_nonfinite", bool(self.skip_nonfinite)),)
            parts.insert(0, (Transform(guard, options, (*limits, *scaling)), limits))
            arguments.update(given_to(0, scaling))
            guards = "global clipping or skipping (max_grad_norm, skip_nonfinite, fused_unscale)"
        settings = {}
        for index, (_, numbers) in enumerate(parts):
            settings.update(given_to(index, numbers))
        transforms, unwrapped = tuple(transform for transform, _ in parts), not wrappers
        return StepInputs(
            self.param_groups, self.state, transforms, settings, arguments, unwrapped, guards
        )

    def _fill_state(self) -> None:
        self._engine.fill_state(self._inputs({}))

    def _stamp_groups(self) -> None:
        """torch.distributed.checkpoint keeps only those keys that the live groups have."""
        groups = self.param_groups
        self._engine.follow_first_group(groups)
        if groups and "skipped_steps" in self._engine.carried:
            groups[0]["skipped_steps"] = int(self._engine.carried["skipped_steps"])
        # It also demands them all, so a group that torch's class could have has just torch's keys.
        is_as_torch = any(c.__module__.startswith("torch.optim") for c in type(self).__mro__[:-2])
        is_as_torch &= not any("precision" in group for group in groups)
        is_as_torch &= all(
            group.get(key, usual) == usual
            for group in (self.defaults, *groups)
            for key, usual in _UNSPOKEN.items()
        )
        for group in groups:
            group[checkpoints.VERSION_KEY] = checkpoints.FORMAT_VERSION
            for key in (*_UNSPOKEN, checkpoints.VERSION_KEY) if is_as_torch else ():
                group.pop(key, None)

    @private.untraced
    def state_dict(self) -> dict[str, Any]:
        """The state in torch.optim's form. As there, its tensors are the live ones."""
        with self._engine.lock:
            self._stamp_groups()
            with self.register_state_dict_post_hook(_with_saved_groups, prepend=True):
                return super().state_dict()

    def _load(self, state_dict: dict[str, Any]) -> None:
        optional = ("seed", "ema_decay", *self._optional_keys)
        with self._engine.lock:
            checkpoints.load(self._engine, self._inputs({}), state_dict, optional)

    def __getstate__(self) -> dict[str, Any]:
        self._stamp_groups()
        settings = {name: vars(self)[name] for name in self._SETTINGS}
        return {
            **super().__getstate__(),
            **settings,
            "_count": rounding.with_count(self._engine, {}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        # Frameworks also call this on a live optimizer, with only its state and groups.
        if "_rule" in state:
            self._start_engine()
            rounding.restore(self._engine, vars(self).pop("_count", None))


def _with_saved_groups(optimizer: Any, saved: dict[str, Any]) -> None:
    engine = optimizer._engine
    saved["state"] = rounding.with_count(engine, saved["state"])
    saved["param_groups"] = [checkpoints.saved_group(engine, g) for g in saved["param_groups"]]


def _sparse_support_of(of_rule: Callable[[Group], SparseSupport], group: Group) -> SparseSupport:
    """An average, a norm or another rule also concerns the rows that a gradient does not list."""
    support = of_rule(group)
    needs_all = group.get("ema_decay") is not None or group.get("track_norms") or "rule" in group
    return "dense" if support == "rows" and needs_all else support
