"""The FX graph of one step while it is recorded, and the facts that its recording has relied on."""

from collections.abc import Callable
from typing import Any, cast, get_args

import torch
from torch import Tensor, fx

from compiled_optim.rules.step import Unit

from .calls import running
from .mistakes import at
from .operands import Ref, hyper_ref
from .setting import Answers, Setting
from .tracing import Tracer

# Each can cost a pass over the weights, and a kernel to build.
MOST_SUMS = 100


class StepGraph:
    """Makes the graph's inputs and markers, and answers questions about the group and the shape.

    Args:
        setting: The group and the shape of the parameter.
        dtype: The parameter's dtype.
        widest: The widest floating-point type that the device has.
        defaults: The options of groups that leave them out.
    """

    def __init__(
        self, setting: Setting, dtype: torch.dtype, widest: torch.dtype, defaults: dict[str, Any]
    ) -> None:
        self.dtype = dtype.to_real()
        self.is_complex = dtype.is_complex
        self.widest = widest
        self.fx_graph = fx.Graph()
        # The program is valid for every setting that gives these same answers.
        self.answers: Answers = {}
        # The units below the whole tensor that the rule uses.
        self.units: set[str] = set()
        self._setting = setting
        self._defaults = defaults
        self._tracer = Tracer(self.fx_graph)
        self._leaves: dict[Ref, Tensor] = {}
        self._replaced_hypers: dict[str, Tensor] = {}
        self._marker_count = 0

    def leaf(self, ref: Ref, dtype: torch.dtype = torch.float64) -> Tensor:
        """An input of the graph.

        Only the kind of `dtype` counts, because each stage reads floats in its own precision.
        """
        if ref not in self._leaves:
            node = self.fx_graph.placeholder(f"leaf{len(self._leaves)}")
            node.meta.update(ref=ref, dtype=torch.float64 if dtype.is_floating_point else dtype)
            self._leaves[ref] = cast(Tensor, self._tracer.proxy(node))
        return self._leaves[ref]

    def mark(self, marker: Callable[..., Any], *args: Any) -> Tensor:
        """Add a node for work that is not elementwise. `marker` is a function of `markers`."""
        self._marker_count += 1
        if self._marker_count > MOST_SUMS:
            what = "sums, maxima and matrix functions"
            raise ValueError(at(f"a rule may have at most {MOST_SUMS} {what}"))
        return cast(Tensor, self._tracer.create_proxy("call_function", marker, args, {}))

    def ask(self, *question: Any) -> Any:
        """Answer one of the questions that `Setting` knows, and remember the answer."""
        # A matrix function asks during a real step, about the tensors that it is working on.
        if (function := running.get()) is not None:
            return function.answer(question)
        self.answers[question] = self._setting.answer(question)
        return self.answers[question]

    @property
    def ndim(self) -> int:
        return cast(int, self.ask("shape", "ndim"))

    def option(self, name: str, default: Any = None) -> Any:
        return self.ask("option", name, self._defaults.get(name, default))

    def has(self, name: str) -> bool:
        return cast(bool, self.ask("has", name))

    def hyper(self, name: str) -> Any:
        if (function := running.get()) is not None:
            if name in self._replaced_hypers:
                raise ValueError(f"a wrapper changes {name}: pass it as an operand of x.batched")
            return function.hyper(name)
        if name in self._replaced_hypers:
            return self._replaced_hypers[name]
        if not self.has(name):
            lack = "sets to None" if name in self._setting.group else "does not set"
            raise ValueError(at(f"the rule needs {name}, which the parameter group {lack}"))
        items_are_set = self.ask("items", name)
        if items_are_set is None:
            return self.leaf(hyper_ref(name))
        return tuple(
            self.leaf(hyper_ref(name, index)) if is_set else None
            for index, is_set in enumerate(items_are_set)
        )

    def unchecked_hyper(self, name: str) -> Tensor:
        """A number of the group, which the group need not have yet."""
        if name in self._replaced_hypers:
            return self._replaced_hypers[name]
        return self.leaf(hyper_ref(name))

    def replace_hyper(self, name: str, value: Tensor) -> None:
        self._replaced_hypers[name] = value

    def use_unit(self, per: str) -> str:
        """Note that the rule uses this unit, and return what kernels call it for this shape."""
        if per not in get_args(Unit):
            raise ValueError(at(f"a unit is one of {get_args(Unit)}, not {per!r}"))
        if per == "tensor" or self.ndim < 2 or (per == "matrix" and self.ndim == 2):
            return "tensor"
        # A unit of one element, as in a 1 × 1 convolution, needs no sum and so vectorises.
        dims = {"row": [-1], "matrix_column": [-2], "matrix": [-1, -2]}.get(per)
        if dims and all(self.ask("shape", "is one", dim) for dim in dims):
            return "element"
        if per == "matrix_column" and self.ndim == 2:
            per = "column"
        self.units.add(per)
        cuts_first_dim = self.units & {"slice", "column"}
        cuts_last_dims = self.units & {"matrix", "matrix_column"}
        if self.ndim > 3 and cuts_first_dim and cuts_last_dims:
            raise ValueError(at(f"a {self.ndim}-D tensor cannot be cut into {sorted(self.units)}"))
        return "slice" if per == "matrix" else per
