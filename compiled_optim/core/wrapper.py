"""An optimizer that changes the gradients on their way to another one."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.compiler.operands import GRAD
from compiled_optim.compiler.program import GradientTransform, Programs, transform_numbers
from compiled_optim.engine.compile_mode import Compile
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import Algorithm, SparseSupport, StepInputs
from compiled_optim.rules.step import Step

from . import flat_shards, sparse_support
from .averages import Averages
from .base import BaseOptimizer, Closure, evaluate
from .rule_optimizer import RuleOptimizer
from .validation import check_number

# The settings that hold for a whole step, and so belong to the optimizer that takes it.
_FORWARDED = ("max_grad_norm", "skip_nonfinite", "fused_unscale", private.AMP_SCALING_FLAG)
# Frameworks call these if they find them, and would else evaluate at the wrong weights.
_MODES = ("train", "eval")


class Wrapper(BaseOptimizer):
    """Around a `RuleOptimizer` it joins that one's kernels; around others it rewrites `p.grad`."""

    # The attributes that a pickle keeps.
    _SETTINGS: tuple[str, ...] = ("optim", "_compile")

    def __init__(self, optim: Optimizer, compile: Compile) -> None:
        if not isinstance(optim, Optimizer):
            raise TypeError(f"{type(self).__name__} wraps an optimizer, not {type(optim).__name__}")
        self.optim = optim
        self._compile = compile
        for name, value in self._transform()[1].items():
            check_number(name, value, read=True)
        self.__setstate__({})
        if self._core is not None and compile is not None:
            self._core._set_compile(compile)
        self._check_sharding(*self._engine_and_inputs())
        self._anticipate()

    def _transform(self) -> tuple[GradientTransform, dict[str, Any]]:
        """The change to the gradient, and its current numbers."""
        raise NotImplementedError

    def _foreign_groups(self) -> list[Group]:
        """The groups whose gradients are rewritten for an optimizer from elsewhere."""
        raise NotImplementedError

    def _while_foreign_steps(self) -> AbstractContextManager[None]:
        return nullcontext()

    # Another optimizer may replace these when it loads, so they are looked up every time.
    @property
    def param_groups(self) -> Any:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self.optim.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optim.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optim.state = state

    @property
    def defaults(self) -> Any:
        return self.optim.defaults

    @defaults.setter
    def defaults(self, defaults: Any) -> None:
        self.optim.defaults = defaults

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED and (core := vars(self).get("_core")) is not None:
            return getattr(core, name)
        if name in _MODES and hasattr(inner := vars(self).get("optim"), name):
            return getattr(inner, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _FORWARDED:
            super().__setattr__(name, value)
        elif self._core is not None:
            setattr(self._core, name, value)
        elif value:
            raise TypeError(
                f"{name} needs an optimizer of compiled_optim inside {type(self).__name__}, "
                f"not {type(self.optim).__name__}: see convert()"
            )

    @private.untraced
    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Step the wrapped optimizer, which gets any further arguments."""
        if self._core is not None:
            args = args if closure is None else (closure, *args)
            with self._core._wrappers.including(self):
                return self.optim.step(*args, **kwargs)
        return self._step_foreign(closure, *args, **kwargs)

    def _step_foreign(self, closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        losses = [self._evaluate_and_rewrite(closure)]
        if closure is None:
            with self._while_foreign_steps():
                return self.optim.step(*args, **kwargs)
        groups = [dict(group) for group in self._foreign_groups()]

        def reevaluate() -> Any:
            # L-BFGS calls its closure again, and needs those gradients rewritten too.
            return losses.pop() if losses else self._evaluate_and_rewrite(closure, groups)

        loss = losses[0]
        with self._while_foreign_steps():
            self.optim.step(reevaluate, *args, **kwargs)
        return loss

    def _evaluate_and_rewrite(
        self, closure: Closure | None, groups: list[Group] | None = None
    ) -> Any:
        loss = evaluate(closure)
        engine, inputs = self._engine_and_inputs()
        inputs = inputs if groups is None else inputs._replace(groups=groups)
        self._check_sharding(engine, inputs)
        engine.step(inputs)
        return loss

    def _check_sharding(self, engine: Engine, inputs: StepInputs) -> None:
        flat_shards.check(engine, inputs, self._original_params, type(self))

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        if self._core is not None:
            assert isinstance(self.optim, BaseOptimizer)
            with self._core._wrappers.including(self):
                return self.optim._engine_and_inputs()
        transform, numbers = self._transform()
        return self._engine, StepInputs(
            self._foreign_groups(),
            self._no_state,
            (transform,),
            settings=transform_numbers(0, numbers),
            arguments={},
            rows_suffice=False,
            needs_all_gradients=f"{type(self.optim).__name__}, an optimizer from elsewhere,",
        )

    def _check_ready(self) -> None:
        if isinstance(self.optim, BaseOptimizer):
            self.optim._check_ready()

    def _prepare_averages(self) -> None:
        # Another package's groups may have an `ema_decay` of their own.
        if self._core is not None:
            super()._prepare_averages()

    def _get_averages(self) -> Averages:
        if self._core is None:
            raise RuntimeError(
                "an average is kept only with ema_decay, by an optimizer of compiled_optim inside "
                f"{type(self).__name__}: see convert()"
            )
        return self._core._averages

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state dict, so that a checkpoint loads into either."""
        before, after = private.save_hooks(self)
        for hook in before:
            hook(self)
        state_dict = self.optim.state_dict()
        for hook in after:
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def _load(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._SETTINGS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        # This sets up the hooks, as Optimizer.__init__ would while taking the parameters over.
        super().__setstate__({})
        inner = self.optim
        core = inner._core if isinstance(inner, Wrapper) else inner
        self._original_params = flat_shards.OriginalParams().including(self.param_groups)
        self._depth: int = inner._depth + 1 if isinstance(inner, Wrapper) else 0
        # The optimizer of this package inside all wrappers, if there is one.
        self._core: RuleOptimizer | None = core if isinstance(core, RuleOptimizer) else None
        if self._core is None:
            algorithm = Algorithm(
                name=type(self).__name__,
                programs=Programs(_keep_gradient),
                check_group=_accept,
                sparse_support=_no_sparse,
                allow_complex=True,
                target=GRAD,
                flatten=False,
                sparse_advice=sparse_support.ADVICE,
            )
            self._engine = Engine(algorithm, self._compile)
            self._no_state: dict[Tensor, Any] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optim!r})"


def _keep_gradient(x: Step) -> Tensor:
    return x.grad


def _accept(group: Group) -> None:
    """An optimizer from elsewhere checks its own groups."""


def _no_sparse(group: Group) -> SparseSupport:
    return "refused"
