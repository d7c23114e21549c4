"""What every optimizer of this package offers beyond torch.optim.Optimizer."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.explain import explain
from compiled_optim.engine.inputs import StepInputs

from .averages import Averages, has_average
from .backward import BackwardHooks
from .clipping import GRAD_NORM, SKIPPED_STEPS
from .norms import norms_of

Closure = Callable[[], Any]


class BaseOptimizer(Optimizer):
    """What the optimizers and the wrappers of this package have in common."""

    _backward_hooks: BackwardHooks | None = None
    # Whether `step` needs the keyword `loss` when it has no closure.
    _takes_loss = False
    profile_hook_step = staticmethod(private.hooked_step)  # type: ignore[assignment]

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        raise NotImplementedError

    def _get_averages(self) -> Averages:
        raise NotImplementedError

    def _load(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError

    @private.untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load in place, so that wrappers, schedulers and CUDA graphs stay attached.

        A checkpoint that is damaged, or of another algorithm, raises ValueError and changes
        nothing. `state_bits`, and a `precision` that was given, stay as they are.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"a checkpoint is a dict, not {type(state_dict).__name__}")
        before, after = private.load_hooks(self)
        state_dict = dict(state_dict)
        for hook in before:
            state_dict = hook(self, state_dict) or state_dict
        self._load(state_dict)
        for hook in after:
            hook(self)

    @property
    def compiled(self) -> bool:
        """Whether steps run compiled: not after compiling has failed, nor in the background."""
        return self._engine_and_inputs()[0].compiled

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm`, the last step's gradient norm before clipping, on the device."""
        norm = self._engine_and_inputs()[0].outputs.by_name.get(GRAD_NORM)
        return None if norm is None else norm.to(torch.float32, copy=True)

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps a non-finite gradient has cancelled, on the device."""
        count = self._engine_and_inputs()[0].outputs.by_name.get(SKIPPED_STEPS)
        return torch.tensor(0) if count is None else count.long()

    @property
    def norms(self) -> dict[str | int, dict[str, Tensor]]:
        """With `track_norms`, the "grad", "update" and "weight" norms of each tensor's last update.

        They are copies on the device, which a log may keep. A tensor goes by its name, or else
        by its place among all parameters.
        """
        return norms_of(self)

    def ema_weights(self) -> AbstractContextManager[None]:
        """With `ema_decay`, a block in which the model holds the average of its weights.

        Weights, and the buffers of a model that `average_buffers` or `create` has named, are
        restored afterwards. Inside it, the optimizer refuses to step, save or load.
        """
        return self._get_averages().swapped_in(self.param_groups, self.state)

    def average_buffers(self, model: nn.Module) -> None:
        """With `ema_decay`, also average the buffers of `model`, such as BatchNorm's statistics.

        Averaged weights do not suit the latest statistics. This covers the floating-point buffers
        in the model's state dict, as `AveragedModel(use_buffers=True)` does. Call it before a step
        is captured in a CUDA graph. `create` calls it for you.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"average_buffers takes a torch.nn.Module, not {type(model).__name__}")
        if all(group.get("ema_decay") is None for group in self.param_groups):
            raise RuntimeError("an average of the buffers is kept only with ema_decay")
        self._get_averages().refuse_if_swapped_in("naming the model")
        self._name_model(model)

    def prepare(self) -> None:
        """Compile and build the buffers now, not in the first step. No value changes."""
        engine, inputs = self._engine_and_inputs()
        engine.prepare(inputs, wait=True)
        self._prepare_averages()

    def release_buffers(self) -> None:
        """Let go of weights and state, so that offloading or deleting them frees their memory.

        No value changes, and the next step builds the buffers again. Those that a CUDA graph has
        captured stay.
        """
        self._engine_and_inputs()[0].release()

    def sync_hyperparameters(self) -> None:
        """Give the CUDA graphs that you have captured the groups' present numbers, without waiting.

        Until then, each graph's replays use the numbers that the groups had at its capture.
        """
        engine, inputs = self._engine_and_inputs()
        engine.sync_user_graphs(inputs)
        self._prepare_averages()

    def rule_name(self, group: dict[str, Any]) -> str:
        """The name of what steps this one of `param_groups`, as `explain` shows it."""
        return type(self).__name__

    def explain(self) -> str:
        """Say which tensors run flat, in place or eagerly, and why. This may `prepare`."""
        return explain(*self._engine_and_inputs(), self.rule_name)

    def _check_ready(self) -> None:
        """Raise unless a step may be taken now. A graph's replay asks too."""

    def _prepare_averages(self) -> None:
        """Take up replaced buffers, outside any graph."""
        if has_average(self.param_groups):
            self._get_averages().prepare(self.param_groups)

    def _name_model(self, model: nn.Module) -> None:
        """As `average_buffers`, for an optimizer that may get no `ema_decay`, or get it later."""
        self._get_averages().buffers.follow(model)
        self._prepare_averages()

    def _anticipate(self) -> None:
        """Start building kernels, so that this overlaps whatever comes before the first step."""
        engine, inputs = self._engine_and_inputs()
        engine.anticipate(inputs)

    def _attach_backward_hooks(self) -> BackwardHooks:
        if self._backward_hooks is None or not self._backward_hooks.attached:
            self._backward_hooks = BackwardHooks(self)
        return self._backward_hooks

    def _after_backward(self, is_idle: Callable[[Tensor], bool]) -> None:
        """A backward pass has updated all but the idle parameters."""
        if has_average(self.param_groups):
            engine, inputs = self._engine_and_inputs()
            averages = self._get_averages()
            # No step in backward is skipped, so the count is still what it was.
            averages.after_step(engine, inputs, averages.skips_before_step(engine), is_idle)

    def _steps_in_backward(self) -> bool:
        return self._backward_hooks is not None and self._backward_hooks.attached


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
