"""The optimizer that runs a rule on the engine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import Optimizer, ParamsT

from compiled_optim import checkpoints
from compiled_optim._torch import private
from compiled_optim.checkpoints import flat_pieces, notes, origins
from compiled_optim.checkpoints.regrouping import grouped_as_saved
from compiled_optim.compiler.program import AnyRule, GradientTransform, Programs, transform_numbers
from compiled_optim.engine.arrangement import check_counts
from compiled_optim.engine.compile_mode import Compile
from compiled_optim.engine.engine import Engine, refuse_tracing
from compiled_optim.engine.inputs import Algorithm, SparseSupport, StepInputs
from compiled_optim.engine.storage.hypers import Group, is_zero
from compiled_optim.engine.storage.slot import check_dtype, parameter_name
from compiled_optim.rules.guard import guard
from compiled_optim.rules.observers import observe

from . import averages, flat_shards
from .base import BaseOptimizer, Closure, evaluate
from .buffer_averages import BufferAverages
from .keywords import Number, Precision, StateBits, with_shared_keywords
from .validation import check_number, check_options, check_process_group, refuse_optimizer_wide

SPARSE_ADVICE = (
    "; SGD, Adagrad, SparseAdam and the sparse=True groups of SparseLamb take torch.sparse_coo"
)
# The keys that torch's groups lack, with the values that their absence means.
_UNSPOKEN = {"seed": 0}


class Wrapping(Protocol):
    # How many other wrappers lie between it and the optimizer.
    _depth: int

    def _transform(self) -> tuple[GradientTransform, dict[str, Any]]: ...


@with_shared_keywords
class RuleOptimizer(BaseOptimizer):
    """Runs `rule`, a function from a `Step` to the new weight, on every parameter.

    Args:
        params: Parameters, named parameters or groups, as for torch.optim.
        rule: The update, in plain tensor maths. A group's own "rule" takes its place.
        defaults: The groups' numbers and options, which the rule reads by name.
    """

    _allow_complex: ClassVar[bool] = False
    _is_built_in: ClassVar[bool] = False
    # Options and state that checkpoints of the code that we replace do not have.
    _optional_keys: ClassVar[tuple[str, ...]] = ()
    # No pickle or copy can hold one, so a copy of the optimizer does all matrix work itself.
    _process_group: ProcessGroup | None = None
    # Whether `create` chose the groups, so that a checkpoint's may take their place.
    _follows_saved_groups = False
    _given = flat_shards.Given()
    _SETTINGS = (
        "_rule",
        "_compile",
        "_flatten",
        "max_grad_norm",
        "skip_nonfinite",
        "_fused_unscale",
        "_buffer_averages",
    )

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__.startswith(("compiled_optim.core.", "compiled_optim.optimizers.")):
            with_shared_keywords(cls)
            cls._is_built_in = True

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
        process_group: ProcessGroup | None = None,
    ) -> None:
        given = dict(precision=precision, state_bits=state_bits, ema_decay=ema_decay)
        defaults = {**defaults, "seed": seed or defaults.get("seed", seed)}
        defaults.update({"track_norms": True} if track_norms else {})
        defaults.update({name: value for name, value in given.items() if value is not None})
        self._check_group(defaults, defaults, read=True)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, read=True)
        check_process_group(process_group)
        self._process_group = process_group
        self._rule, self._compile, self._flatten = rule, compile, flatten
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self._fused_unscale, self._buffer_averages = fused_unscale, BufferAverages()
        params = list(params) if isinstance(params, Iterator) else params
        # torch takes time that grows with the square of the number of groups.
        if isinstance(params, list | tuple) and params and isinstance(params[0], dict):
            check_counts(0, len(params))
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
                Programs(self._rule, observe, self.defaults.get("precision")),
                check,
                sparse_support,
                cls._allow_complex,
            ),
            flatten=self._flatten,
            sparse_advice=SPARSE_ADVICE,
            process_group=self._process_group,
        )
        self._engine = Engine(algorithm, self._compile)
        # The wrappers whose steps are under way.
        self._joined: dict[object, Wrapping] = {}
        self._averages = averages.Averages(self._buffer_averages)
        if averages.is_kept(self.param_groups):
            self._averages.follow(self.param_groups)
        self.fused_unscale = self._fused_unscale
        if self.skip_nonfinite or self._fused_unscale:
            skipped = next((group.get("skipped_steps", 0) for group in self.param_groups), 0)
            self._engine.carry("skipped_steps").fill_(skipped)
        if self._clips():
            self._engine.carry("grad_norm")
        self._stamp_groups()
        self._check_sharding(self._inputs({}))
        self._anticipate()

    @property
    def fused_unscale(self) -> bool:
        """Whether steps have GradScaler's unscaling and skipping in their kernels."""
        return self._fused_unscale

    @fused_unscale.setter
    def fused_unscale(self, value: bool) -> None:
        self._fused_unscale = value
        setattr(self, private.AMP_SCALING_FLAG, bool(value or self.defaults.get("fused")))

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        check_options(group, defaults, read)

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        return "refused"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            groups = self.param_groups
            check_counts(sum(len(group["params"]) for group in groups), len(groups))
            refuse_optimizer_wide(param_group, self._compile, self._flatten)
            self._check_contents(len(self.param_groups) - 1, param_group)
        except Exception:
            self.param_groups.pop()
            raise
        self._given = self._given.including([param_group])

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
        is_averaged = averages.is_kept(self.param_groups)
        self._check_ready()
        # With `fused=True`, steps keep their plain kernels until a scaler takes one.
        if self.defaults.get("fused") and hasattr(self._outermost(), "found_inf"):
            self._fused_unscale = True
        inputs = self._inputs(arguments)
        if flattened := self._check_sharding(inputs):
            self._judge_on_all_ranks(inputs, flattened, arguments)
        skipped = self._count_skips() if is_averaged else None
        self._engine.step(inputs)
        if is_averaged or averages.is_kept(self.param_groups):
            if (count := self._count_skips()) is not None:
                count = count != (0 if skipped is None else skipped.to(count.device))
            self._averages.update_buffers(self.param_groups, count)
            averages.update_idle(self._engine, self.param_groups, self.state, _has_no_gradient)

    def _count_skips(self) -> Tensor | None:
        """For the average of buffers, which a skipped step leaves alone too."""
        count = self._engine.carried.get("skipped_steps")
        return count.clone() if count is not None and self._buffer_averages.in_use else None

    def _outermost(self) -> object:
        """GradScaler sets its numbers on the object that it is given, for the length of a step."""
        return max([*self._joined.values()], key=attrgetter("_depth")) if self._joined else self

    def _check_sharding(self, inputs: StepInputs) -> flat_shards.Flatteners:
        if flattened := flat_shards.flatteners(inputs.groups):
            flat_shards.refuse_sums(
                self._engine, inputs, flattened, type(self._outermost()).__name__
            )
        else:
            name = type(self._outermost()).__name__
            flat_shards.refuse_sums_of_buffers(self._engine, inputs, self._given, name)
        return flattened

    def _judge_on_all_ranks(
        self, inputs: StepInputs, flattened: flat_shards.Flatteners, arguments: dict[str, Any]
    ) -> None:
        """Give the guard the sums that it cannot take of flattened parameters."""
        if inputs.transforms and inputs.transforms[0].function is guard:
            found_inf, scale = arguments.get("0.found_inf", 0.0), arguments.get("0.grad_scale", 1.0)
            norm, found_inf = flat_shards.judge_gradients(
                inputs.params(), flattened, found_inf, bool(self.skip_nonfinite)
            )
            arguments.update(
                transform_numbers(0, {"total_norm": norm / scale, "found_inf": found_inf})
            )

    def _check_ready(self) -> None:
        if self._averages.is_lent or averages.is_kept(self.param_groups):
            self._averages.refuse_if_lent("a step")
            self._follow_averages()

    def _get_averages(self) -> averages.Averages:
        return self._averages

    def _follow_averages(self) -> None:
        if averages.is_kept(self.param_groups):
            self._averages.follow(self.param_groups, self._engine)

    def _begin_backward(self) -> None:
        self._check_ready()
        if averages.is_kept(self.param_groups):
            # The forward pass has left the buffers as they will be.
            self._averages.update_buffers(self.param_groups, None)

    def _end_backward(self, is_idle: Callable[[Tensor], bool]) -> None:
        if averages.is_kept(self.param_groups):
            averages.update_idle(self._engine, self.param_groups, self.state, is_idle)

    def _clips(self) -> bool:
        """A limit that has been in use stays in the kernels at 0, where a graph can follow it."""
        if self.max_grad_norm is None:
            return False
        return not is_zero(self.max_grad_norm) or "grad_norm" in self._engine.carried

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        return self._engine, self._inputs({})

    def _inputs(self, arguments: dict[str, Any]) -> StepInputs:
        clips = self._clips()
        is_guarded = clips or self.skip_nonfinite or self._fused_unscale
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
        if self._fused_unscale:
            scaled = self._outermost()
            scale = getattr(scaled, "grad_scale", None)
            scaling["grad_scale"] = 1.0 if scale is None else scale
            scaling["found_inf"] = getattr(scaled, "found_inf", 0.0)
        if is_guarded:
            scans = bool(self.skip_nonfinite)
            if flat_shards.flatteners(self.param_groups):
                # A step fills these in, from the gradients of all ranks.
                scaling.update({"total_norm": 0.0} if clips else {})
                scaling, scans = ({"found_inf": 0.0} if scans else {}) | scaling, False
            options = (("skip_nonfinite", scans),)
            parts.insert(0, (GradientTransform(guard, options, (*limits, *scaling)), limits))
            arguments.update(transform_numbers(0, scaling))
            guards = "global clipping or skipping (max_grad_norm, skip_nonfinite, fused_unscale)"
        settings = {}
        for index, (_, numbers) in enumerate(parts):
            settings.update(transform_numbers(index, numbers))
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
        # The programs know the constructor's precision, so torch's own rounding needs no key.
        precision = self.defaults.get("precision")
        unspoken = {**_UNSPOKEN, "precision": "native" if precision == "native" else None}
        is_as_torch &= all(
            group.get(key, usual) == usual
            for group in (self.defaults, *groups)
            for key, usual in unspoken.items()
        )
        for group in groups:
            group[checkpoints.VERSION_KEY] = checkpoints.FORMAT_VERSION
            for key in unspoken if is_as_torch else ():
                group.pop(key, None)
            if is_as_torch and group.get("state_bits") != 8:
                del group[checkpoints.VERSION_KEY]

    @private.untraced
    def state_dict(self) -> dict[str, Any]:
        """The state in torch.optim's form. As there, its tensors are the live ones."""
        with self._engine.lock:
            self._get_ready_to_save()
            with self.register_state_dict_post_hook(_with_saved_groups, prepend=True):
                return super().state_dict()

    def _get_ready_to_save(self) -> None:
        self._averages.refuse_saving_if_lent()
        averages.list_count(self.param_groups, self.state)
        self._stamp_groups()
        self._follow_averages()

    def _load(self, state_dict: dict[str, Any]) -> None:
        refuse_tracing()
        self._averages.refuse_if_lent("a load")
        regrouped = grouped_as_saved(self.param_groups, state_dict, self.defaults)
        with self._engine.lock, regrouped if self._follows_saved_groups else nullcontext():
            inputs = self._inputs({})
            try:
                checked, buffers = self._read(inputs, state_dict)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, ValueError | TypeError) else repr(error)
                raise ValueError(
                    f"{type(self).__name__} cannot load this checkpoint: {cause}."
                    + origins.describe(type(self), state_dict)
                ) from error
            checkpoints.load(self._engine, inputs, checked)
            with torch.inference_mode(False):
                self._averages.load(self.param_groups, self.state, buffers)

    def _read(
        self, inputs: StepInputs, state_dict: Mapping[str, Any]
    ) -> tuple[checkpoints.Checked, list[Tensor | None]]:
        checkpoints.check_outline(state_dict, inputs.groups)
        state_dict, buffers = self._averages.take_from(self._translated(state_dict))
        optional = ("seed", "ema_decay", *self._optional_keys)
        checked = checkpoints.check(self._engine, inputs, state_dict, optional, self.defaults)
        is_built_in = self._is_built_in and not any("rule" in g for g in self.param_groups)
        origins.refuse_foreign(type(self), self.defaults, checked, is_built_in)
        return checked, buffers

    def _translated(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a class whose checkpoints have another package's layout: the rule's own."""
        return state_dict

    def __getstate__(self) -> dict[str, Any]:
        self._get_ready_to_save()
        settings = {name: vars(self)[name] for name in self._SETTINGS}
        # A deep copy of a parameter has none of its attributes.
        noted = notes.with_notes(self._engine, self._inputs({}), {})
        follows = {"_follows_saved_groups": self._follows_saved_groups}
        return {**super().__getstate__(), **settings, **follows, "_notes": noted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        # Frameworks also call this on a live optimizer, with only its state and groups.
        if "_rule" in state:
            # A pickle of format 1 lacks these.
            vars(self).setdefault("_buffer_averages", BufferAverages())
            vars(self).setdefault("_fused_unscale", vars(self).pop("fused_unscale", False))
            self._given = self._given.including(self.param_groups)
            self._start_engine()
            notes.restore_histories(self._inputs({}), vars(self).pop("_notes", None))
            if any(
                isinstance(e, dict) and checkpoints.has_format_1(e) for e in self.state.values()
            ):
                self._load(self.state_dict())


def _has_no_gradient(param: Tensor) -> bool:
    return param.grad is None


def _with_saved_groups(optimizer: Any, saved: dict[str, Any]) -> None:
    engine, inputs = optimizer._engine, optimizer._inputs({})
    flat_pieces.widen(engine, inputs, saved)
    saved["state"] = notes.with_notes(engine, inputs, saved["state"])
    saved["param_groups"] = [checkpoints.saved_group(engine, g) for g in saved["param_groups"]]
    optimizer._averages.add_to(saved["param_groups"])


def _sparse_support_of(of_rule: Callable[[Group], SparseSupport], group: Group) -> SparseSupport:
    """An average, a norm or another rule also concerns the rows that a gradient does not list."""
    support = of_rule(group)
    needs_all = group.get("ema_decay") is not None or group.get("track_norms") or "rule" in group
    return "dense" if support == "rows" and needs_all else support
