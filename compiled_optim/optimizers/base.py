"""What every optimizer of this package offers beyond torch.optim.Optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import private
from ..runtime import BackwardHooks, Engine, StepInputs, explain
from .observed import averaged, norms_of

Closure = Callable[[], Any]


class BaseOptimizer(Optimizer):
    _backward_hooks: BackwardHooks | None = None
    # Whether `step` needs the keyword `loss` when it has no closure.
    _takes_loss = False
    profile_hook_step = staticmethod(private.hooked_step)  # type: ignore[assignment]

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        raise NotImplementedError

    def _load(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError

    @private.untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load in place, so that wrappers, schedulers and CUDA graphs stay attached."""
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
        norm = self._engine_and_inputs()[0].carried.get("grad_norm")
        return None if norm is None else norm.float()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps a non-finite gradient has cancelled, on the device."""
        count = self._engine_and_inputs()[0].carried.get("skipped_steps")
        return torch.tensor(0) if count is None else count.long()

    @property
    def norms(self) -> dict[str | int, dict[str, Tensor]]:
        """With `track_norms`, the "grad", "update" and "weight" norms of each tensor's last update.

        They are on the device, and the next step overwrites them. A tensor goes by its name, or
        else by its place among all parameters.
        """
        return norms_of(self)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """With `ema_decay`, put the average into the model, and restore the weights afterwards."""
        engine, _ = self._engine_and_inputs()
        if engine.are_weights_lent:
            yield
            return
        with averaged(self):
            try:
                engine.are_weights_lent = True
                yield
            finally:
                engine.are_weights_lent = False

    def prepare(self) -> None:
        """Compile and build the buffers now, not in the first step. No value changes."""
        engine, inputs = self._engine_and_inputs()
        engine.prepare(inputs, wait=True)

    def release_buffers(self) -> None:
        """Let go of weights and state, so that offloading or deleting them frees their memory.

        No value changes, and the next step builds the buffers again. Those that a CUDA graph has
        captured stay.
        """
        self._engine_and_inputs()[0].release()

    def sync_hyperparameters(self) -> None:
        """Send changed floats to the device without waiting, for a CUDA graph's next replay."""
        engine, inputs = self._engine_and_inputs()
        engine.push_between_steps(inputs)

    def rule_name(self, group: dict[str, Any]) -> str:
        """The name of what steps this one of `param_groups`, as `explain` shows it."""
        return type(self).__name__

    def explain(self) -> str:
        """Say which tensors run flat, in place or eagerly, and why. This may `prepare`."""
        return explain(*self._engine_and_inputs(), self.rule_name)

    def _check_ready(self) -> None:
        """Raise unless a step may be taken now. A graph's replay asks too."""
        self._engine_and_inputs()[0].check_ready()

    def _anticipate(self) -> None:
        """Start building kernels, so that this overlaps whatever comes before the first step."""
        engine, inputs = self._engine_and_inputs()
        engine.anticipate(inputs)

    def _steps_in_backward(self) -> bool:
        return self._backward_hooks is not None and self._backward_hooks.attached


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
