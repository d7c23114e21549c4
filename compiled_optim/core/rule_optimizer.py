"""The optimizer that runs a rule on the engine. Each further ability is in a file of its own."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

from torch.distributed import ProcessGroup
from torch.optim.optimizer import Optimizer, ParamsT

from compiled_optim._torch import private
from compiled_optim.checkpoints import checking, loading, notes, old_pickles, origins, saving
from compiled_optim.checkpoints.regrouping import grouped_as_saved
from compiled_optim.compiler.program import AnyRule, Programs, transform_numbers
from compiled_optim.engine.arrangement import check_counts
from compiled_optim.engine.compile_mode import Compile
from compiled_optim.engine.engine import Engine, refuse_tracing
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import Algorithm, SparseSupport, StepInputs
from compiled_optim.engine.storage.slot import check_dtype, parameter_name
from compiled_optim.rules.observers import observe

from . import clipping, flat_shards, sparse_support
from .active_wrappers import ActiveWrappers
from .averages import Averages, has_average
from .base import BaseOptimizer, Closure, evaluate
from .keywords import Number, Precision, StateBits, with_group_keywords, with_shared_keywords
from .validation import check_number, check_options, check_process_group, refuse_optimizer_wide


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
    # The attributes that a pickle keeps.
    _SETTINGS = (
        "_rule",
        "_compile",
        "_flatten",
        "max_grad_norm",
        "skip_nonfinite",
        "_fused_unscale",
    )

    # No pickle or copy can hold one, so a copy of the optimizer does all matrix work itself.
    _process_group: ProcessGroup | None = None
    # Whether `create` chose the groups, so that a checkpoint's may take their place.
    _follows_saved_groups = False
    _original_params = flat_shards.OriginalParams()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__.startswith("compiled_optim.optimizers."):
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
        defaults = with_group_keywords(
            defaults, precision, seed, state_bits, ema_decay, track_norms
        )
        self._check_group(defaults, defaults, read=True)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, read=True)
        check_process_group(process_group)
        params = list(params) if isinstance(params, Iterator) else params
        # torch takes time that grows with the square of the number of groups.
        if isinstance(params, list | tuple) and params and isinstance(params[0], dict):
            check_counts(0, len(params))

        self._rule = rule
        self._compile = compile
        self._flatten = flatten
        self._process_group = process_group
        self._fused_unscale = fused_unscale
        self.max_grad_norm = max_grad_norm
        self.skip_nonfinite = skip_nonfinite
        self._averages = Averages()
        # Not `super()`: a subclass may also derive from the torch class that it replaces.
        Optimizer.__init__(self, params, defaults)
        self._start_engine()

    def _start_engine(self) -> None:
        cls = type(self)
        algorithm = Algorithm(
            name=cls.__name__,
            programs=Programs(self._rule, observe, self.defaults.get("precision")),
            check_group=partial(cls._check_group, defaults=self.defaults),
            sparse_support=partial(sparse_support.of_group, cls._sparse_support),
            allow_complex=cls._allow_complex,
            flatten=self._flatten,
            sparse_advice=sparse_support.ADVICE,
            process_group=self._process_group,
        )
        self._engine = Engine(algorithm, self._compile)
        self._wrappers = ActiveWrappers()
        self._original_params = self._original_params.including(self.param_groups)
        self._averages.prepare(self.param_groups)
        self.fused_unscale = self._fused_unscale
        may_skip = self.skip_nonfinite or self._fused_unscale
        clipping.start_outputs(
            self._engine.outputs, self.param_groups, self.max_grad_norm, may_skip
        )
        saving.stamp_groups(self._engine, cls, self.param_groups, self.defaults)
        self._check_sharding(self._inputs({}))
        self._anticipate()

    def _set_compile(self, compile: Compile) -> None:
        self._engine.set_compile(compile)
        self._compile = compile

    def _take_settings_of(self, other: "RuleOptimizer") -> None:
        """For an optimizer of torch's that has just been given this class."""
        vars(self).update({name: vars(other)[name] for name in self._SETTINGS})
        self._averages = Averages()
        self._start_engine()

    @property
    def fused_unscale(self) -> bool:
        """Whether steps have GradScaler's unscaling and skipping in their kernels."""
        return self._fused_unscale

    @fused_unscale.setter
    def fused_unscale(self, value: bool) -> None:
        self._fused_unscale = value
        setattr(self, private.AMP_SCALING_FLAG, bool(value or self.defaults.get("fused")))

    # Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            groups = self.param_groups
            check_counts(sum(len(group["params"]) for group in groups), len(groups))
            refuse_optimizer_wide(param_group, self._compile, self._flatten)
            self._check_contents(len(groups) - 1, param_group)
        except Exception:
            self.param_groups.pop()
            raise
        self._original_params = self._original_params.including([param_group])

    def _check_contents(self, index: int, group: Group) -> None:
        self._check_group(group, self.defaults, read=True)
        for place, param in enumerate(group["params"]):
            check_dtype(param, parameter_name(group, index, place), self._allow_complex)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        check_options(group, defaults, read)

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        return "refused"

    # A step

    @private.untraced
    def step(self, closure: Closure | None = None) -> Any:
        """Update the parameters. A closure is called first, and its loss is returned."""
        loss = evaluate(closure)
        self._update()
        return loss

    def _update(self, **arguments: Any) -> None:
        self._check_ready()
        # With `fused=True`, steps keep their plain kernels until a scaler takes one.
        if self.defaults.get("fused") and hasattr(self._wrappers.outermost(self), "found_inf"):
            self._fused_unscale = True
        inputs = self._inputs(arguments)
        if flattened := self._check_sharding(inputs):
            inputs = clipping.with_verdict_of_all_ranks(
                inputs, flattened, bool(self.skip_nonfinite)
            )
        skips = self._averages.skips_before_step(self._engine)
        self._engine.step(inputs)
        if has_average(self.param_groups):
            self._averages.after_step(self._engine, inputs, skips)

    def _check_ready(self) -> None:
        if self._averages.is_swapped_in or has_average(self.param_groups):
            self._averages.refuse_if_swapped_in("a step")
            self._averages.prepare(self.param_groups)

    def _inputs(self, arguments: dict[str, Any]) -> StepInputs:
        """The gradient passes the guard, then the wrappers from the outside in, then the rule."""
        limit = clipping.limit_in_use(self.max_grad_norm, self._engine.outputs)
        is_guarded = limit is not None or self.skip_nonfinite or self._fused_unscale
        if not (is_guarded or self._wrappers):
            return StepInputs(self.param_groups, self.state, (), {}, arguments)

        parts = self._wrappers.transforms()
        is_wrapped = bool(parts)
        if is_guarded:
            guard = clipping.make_guard(
                limit,
                bool(self.skip_nonfinite),
                scaled=self._wrappers.outermost(self) if self._fused_unscale else None,
                is_flattened=bool(flat_shards.flatteners(self.param_groups)),
            )
            parts.insert(0, (guard.transform, guard.settings))
            arguments.update(guard.arguments)
        settings = {}
        for index, (_, numbers) in enumerate(parts):
            settings.update(transform_numbers(index, numbers))
        return StepInputs(
            self.param_groups,
            self.state,
            tuple(transform for transform, _ in parts),
            settings,
            arguments,
            rows_suffice=not is_wrapped,
            needs_all_gradients=clipping.DESCRIPTION if is_guarded else None,
        )

    def _check_sharding(self, inputs: StepInputs) -> flat_shards.Flatteners:
        outermost = self._wrappers.outermost(self)
        return flat_shards.check(self._engine, inputs, self._original_params, type(outermost))

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        return self._engine, self._inputs({})

    def _get_averages(self) -> Averages:
        return self._averages

    # Saving and loading

    @private.untraced
    def state_dict(self) -> dict[str, Any]:
        """The state in torch.optim's form. As there, its tensors are the live ones."""
        with self._engine.lock:
            self._get_ready_to_save()
            # As the first hook, since the user's may return any form.
            with self.register_state_dict_post_hook(_finish_state_dict, prepend=True):
                return super().state_dict()

    def _get_ready_to_save(self) -> None:
        self._averages.get_ready_to_save(self.param_groups, self.state)
        saving.stamp_groups(self._engine, type(self), self.param_groups, self.defaults)

    def _load(self, state_dict: dict[str, Any]) -> None:
        refuse_tracing()
        self._averages.refuse_if_swapped_in("a load")
        regrouped = grouped_as_saved(self.param_groups, state_dict, self.defaults)
        with self._engine.lock, regrouped if self._follows_saved_groups else nullcontext():
            inputs = self._inputs({})
            with origins.explaining_refusal(type(self), state_dict):
                checking.check_outline(state_dict, inputs.groups)
                saved, buffers = self._averages.split_checkpoint(self._translated(state_dict))
                optional = ("seed", "ema_decay", *self._optional_keys)
                checked = checking.check(self._engine, inputs, saved, optional, self.defaults)
                is_built_in = self._is_built_in and not any("rule" in g for g in inputs.groups)
                origins.refuse_foreign(type(self), self.defaults, checked, is_built_in)
            # Nothing has been written so far.
            loading.load(self._engine, inputs, checked)
            self._averages.load(self.param_groups, self.state, buffers)

    def _translated(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a class whose checkpoints have another package's layout: the rule's own."""
        return state_dict

    def __getstate__(self) -> dict[str, Any]:
        self._get_ready_to_save()
        return {
            **super().__getstate__(),
            **{name: vars(self)[name] for name in self._SETTINGS},
            "_follows_saved_groups": self._follows_saved_groups,
            "_buffer_averages": self._averages.buffers,
            # A deep copy of a parameter has none of its attributes.
            "_notes": notes.with_notes(self._engine, self._inputs({}), {}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Frameworks also call this on a live optimizer, with only its state and groups.
        if "_rule" not in state:
            Optimizer.__setstate__(self, state)
            return
        state = old_pickles.upgrade(state)
        self._averages = Averages(state.pop("_buffer_averages"))
        noted = state.pop("_notes")
        Optimizer.__setstate__(self, state)
        self._start_engine()
        notes.restore_histories(self._inputs({}), noted)
        if old_pickles.has_old_codes(self.state):
            self._load(self.state_dict())


def _finish_state_dict(optimizer: Any, saved: dict[str, Any]) -> None:
    saving.finish_state_dict(optimizer._engine, optimizer._inputs({}), saved)
    optimizer._averages.add_to_checkpoint(saved["param_groups"])
