"""Runs a rule that rewrites gradients and keeps no state, on whatever parameters it is given.

Its tables depend only on the tensors' forms, so they serve every model of the same shapes. It takes
only what a kernel can read where it lies, and leaves all else to its caller.
"""

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from compiled_optim._torch import private
from compiled_optim.compiler.operands import GRAD, step_input_ref
from compiled_optim.compiler.program import AnyRule, Programs

from . import native
from .cohort import run_in_lockstep
from .compile_mode import Compile, resolve
from .compiled import CompiledPasses
from .engine import Engine
from .inputs import Algorithm, StepInputs
from .storage import memory, tracker

_PLAIN_TYPES = (Tensor, Parameter)
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# So many sets of tables are kept, and may be built at first. Building one takes as long as some
# dozens of torch's calls, so a further one is allowed only after so many calls.
_KEPT, _CALLS_PER_BUILD = 32, 100
# A tensor's shape, strides, dtype and device, or None if it is frozen and has no gradient.
_Form = tuple[Any, ...] | None


class GradientRule:
    """The rule's one option, "result_dtype", is the dtype that all the gradients promote to."""

    def __init__(self, name: str, rule: AnyRule) -> None:
        self._algorithm = Algorithm(
            name,
            Programs(rule),
            check_group=lambda group: None,
            sparse_support=lambda group: "refused",
            allow_complex=False,
            target=GRAD,
            flatten=False,
        )
        # The newest come first.
        self._tables: list[GradientTables] = []
        self._calls = self._builds = 0
        # The place of the last tensor that could not be taken, which the next call looks at first.
        self._suspect = 0

    def run(
        self,
        params: list[Tensor],
        numbers: Mapping[str, Any],
        compile: Compile = None,
        accepts: Callable[["GradientTables"], bool] = lambda tables: True,
    ) -> Tensor | bool:
        """Return the rule's output "result", or else True. False if nothing was done."""
        if compile is False or (compile is None and resolve(None) is False):
            return False
        self._calls += 1
        for tables in self._tables:
            if tables.count == len(params) and tables.is_ready:
                with tables.engine.lock:
                    # The gradients' memory lasts as long as this does.
                    if (held := tables.take_natively(params)) is not None:
                        return accepts(tables) and tables.launch(numbers, held)
        native.poll()
        # Python's loop is slower than torch's. It stands in only until the native one has arrived,
        # so that the numbers do not depend on when that is.
        if native.is_unavailable():
            return False
        grads = self._readable_gradients(params)
        if grads is None or (found := self._tables_for(params, compile)) is None:
            return False
        with found.engine.lock:
            return found.take(params, grads) and accepts(found) and found.launch(numbers, grads)

    def _readable_gradients(self, params: list[Tensor]) -> list[Tensor | None] | None:
        """The gradients, if there are any and all are plain, apart and on one device."""
        if not params or type(params[0]) not in _PLAIN_TYPES:
            return None
        device = next((param for param in params if param.requires_grad), params[0]).device
        for index in (min(self._suspect, len(params) - 1), *range(len(params))):
            if not _can_take(params[index], device):
                self._suspect = index
                return None
        grads = [param.grad for param in params]
        extents = sorted((grad.data_ptr(), grad.nbytes) for grad in grads if grad is not None)
        are_apart = all(at + size <= following for (at, size), (following, _) in pairwise(extents))
        return grads if extents and are_apart else None

    def _tables_for(self, params: list[Tensor], compile: Compile) -> "GradientTables | None":
        forms = [*map(_form_of, params)]
        for tables in self._tables:
            if tables.forms == forms and tables.is_on_current_stream():
                return tables
        if self._builds >= _KEPT + self._calls // _CALLS_PER_BUILD:
            return None
        self._builds += 1
        tables = GradientTables(self._algorithm, forms, compile)
        self._tables = [tables, *self._tables[: _KEPT - 1]]
        return tables


class GradientTables:
    """The launches for one list of forms, on one stream."""

    def __init__(self, algorithm: Algorithm, forms: list[_Form], compile: Compile) -> None:
        self.forms = forms
        self.count = len(forms)
        self.device: torch.device = next(form[3] for form in forms if form)
        dtypes = {form[2] for form in forms if form}
        self.dtype = functools.reduce(torch.promote_types, dtypes)
        self.has_fp16 = torch.float16 in dtypes
        self.engine = Engine(algorithm, compile)
        self._stream = self._current_stream()
        self.is_ready = False
        self._rows: array[int] | None = None
        self._floats: dict[str, Any] = {}

    def is_on_current_stream(self) -> bool:
        return self._stream is None or self._stream == self._current_stream()

    def take_natively(self, params: list[Tensor]) -> object:
        """Fill in the gradients' addresses in one native loop. None if it cannot take them."""
        if self._rows is None or not self.is_on_current_stream():
            return None
        return tracker.library.take_gradients(params, self._rows.buffer_info()[0])

    def take(self, params: list[Tensor], grads: Sequence[Tensor | None]) -> bool:
        """The same in Python, for gradients that fit. False while there are no kernels."""
        if not self.is_ready and not self._prepare(params):
            return False
        for cohort in self._cohorts:
            own = [grads[slot.param_index] for slot in cohort.slots]
            cohort.passes.point_at(own, own)
        torch.autograd.graph.increment_version([grad for grad in grads if grad is not None])
        if self._rows is None and tracker.library:
            self._start_tracking(params)
        return True

    def launch(self, numbers: Mapping[str, Any], held: object) -> Tensor | bool:
        for name, number in numbers.items():
            if isinstance(number, Tensor):
                self._floats[name] = None
                self._cohorts[0].vectors[step_input_ref(name)].copy_(number.detach())
            elif number != self._floats.get(name):
                self._cohorts[0].vectors[step_input_ref(name)].fill_(number)
                self._floats[name] = number
        for cohort in self._cohorts:
            cohort.passes.open(False)
        run_in_lockstep(self._cohorts)
        result = self.engine.outputs.by_name.get("result")
        return True if result is None else result.to(self.dtype, copy=True)

    def _prepare(self, params: list[Tensor]) -> bool:
        mode = self.engine.mode
        if not mode.wants_kernels:
            return False
        mode.count_step()
        inputs = StepInputs([{"result_dtype": self.dtype, "params": params}], {}, (), {}, {})
        self._cohorts = self.engine.prepare(inputs).cohorts
        self._floats = {}
        self.is_ready = self.engine.compiled
        return self.is_ready

    def _start_tracking(self, params: list[Tensor]) -> None:
        cells: dict[int, tuple[int, ...]] = {}
        for cohort in self._cohorts:
            assert isinstance(cohort.passes, CompiledPasses)
            cells.update(cohort.passes.tracked_cells())
        rows = array("Q")
        for index in range(self.count):
            _, address, status = cells.get(index, (0, 0, 0))
            rows.extend((address, status, 0))
        tracker.library.enrol_gradients(params, rows.buffer_info()[0])
        self._rows = rows

    def _current_stream(self) -> int | None:
        return private.raw_stream(self.device) if self.device.type == "cuda" else None


def _form_of(param: Tensor) -> _Form:
    if not param.requires_grad:
        return None
    return param.shape, _strides(param), param.dtype, param.device


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(
        step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _can_take(param: Tensor, device: torch.device) -> bool:
    if type(param) not in _PLAIN_TYPES or not param.is_leaf:
        return False
    grad = param.grad
    if not param.requires_grad:
        return grad is None
    return param.device == device and _is_plain(param) and (grad is None or _fits(grad, param))


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.device.type in ("cpu", "cuda")
        and tensor.dtype in _DTYPES
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and private.is_plain(tensor)
        and memory.is_dense(tensor)
        and tensor.data_ptr() % tensor.itemsize == 0
    )


def _fits(grad: Tensor, param: Tensor) -> bool:
    return (
        type(grad) is Tensor
        and _is_plain(grad)
        and not (grad.requires_grad or grad.is_inference())
        and (grad.shape, _strides(grad), grad.dtype, grad.device) == _form_of(param)
    )
