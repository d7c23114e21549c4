"""One step whose gradients arrive a few at a time, as they do during a backward pass."""

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.devices import kind_of

from .engine import Engine
from .gradients import Gradients, check_layouts
from .inputs import StepInputs
from .storage.slot import is_large


class PartialStep:
    """The engine must allow partial steps, and its rule must not need all gradients at once."""

    def __init__(self, engine: Engine, inputs: StepInputs) -> None:
        self._engine = engine
        self._inputs = inputs._replace(rows_suffice=False)
        self._plan = engine.open_partial_step(self._inputs)
        # A hook of the user's may edit the groups' lists, which the plan must not see in this step.
        self.params = inputs.params()
        self._indices = {id(self.params[index]): index for index in self._plan.slots}
        self._waiting: dict[int, Tensor] = {}
        self._updated: set[int] = set()
        self._streams = {
            device: torch.accelerator.current_stream(device)
            for device in self._plan.devices
            if kind_of(device).has_streams
        }

    def includes(self, param: Tensor) -> bool:
        return id(param) in self._indices

    def name_of(self, param: Tensor) -> str:
        return self._plan.slots[self._indices[id(param)]].name

    def add(self, param: Tensor, grad: Tensor) -> None:
        """Update a large tensor at once. Small ones wait, so that one launch updates them all."""
        index = self._indices[id(param)]
        if is_large(param) and len(self._plan.cohort_of[index].slots) == 1 and not grad.is_sparse:
            self._run(Gradients({index: grad}, is_partial=True))
        else:
            self._waiting[index] = grad

    def add_to_last_launch(self, param: Tensor, grad: Tensor) -> None:
        self._waiting[self._indices[id(param)]] = grad

    def finish(self) -> None:
        self._run(check_layouts(self._engine.algorithm, self._inputs, self._waiting))

    def is_idle(self, param: Tensor) -> bool:
        """Whether this step has not updated it."""
        return self._indices.get(id(param)) not in self._updated

    @private.untraced
    def _run(self, gradients: Gradients) -> None:
        """Each hook runs on its own node's stream, but all share the numbers and the scratch."""
        with self._engine.lock:
            for device, last in self._streams.items():
                if (stream := torch.accelerator.current_stream(device)) != last:
                    stream.wait_stream(last)
                    self._streams[device] = stream
            self._engine.continue_partial_step(self._plan, self._inputs, self.params, gradients)
            self._updated.update(gradients.tensors)
