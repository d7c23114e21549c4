"""The delegate: an optimizer of our class that takes the steps of one of torch's.

It has no state of its own. It works on the state of the optimizer that it serves.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim.compiler.program import Programs
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.groups import is_zero
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage.watch import Contents
from compiled_optim.integrations.equivalents import EQUIVALENTS

from . import payback
from .status import paused

_get_params = itemgetter("params")
# These options add state or work only if they are not 0.
_OPTIONAL_TERMS = ("momentum", "weight_decay")
# Delegates of one kind share their traced programs, since tracing is most of the cost of a new one.
_programs: dict[object, Programs] = {}


def make_delegate(served: Optimizer, torch_class: Any, options: dict[str, Any]) -> "Delegate":
    """Return a delegate for `served`, an instance of `torch_class` or of a subclass."""
    spare = payback.take_spare(_kind(torch_class, options))
    if spare is not None and spare.terms_in_use == _terms_in_use(served.param_groups):
        spare.serve(served)
        return spare
    # With `compile=False`, the constructor orders no kernels for the placeholder.
    keywords = {**options, "compile": False}
    delegate: Delegate = _delegate_class(torch_class)(_placeholder_params(), **keywords)
    delegate.start_serving(served, options)
    return delegate


def keep_as_spare(delegate: "Delegate") -> None:
    """Keep the delegate of a deleted optimizer, so that the next one can reuse its tables."""
    has_same_terms = delegate.terms_in_use == _terms_in_use(delegate.param_groups)
    if has_same_terms and not delegate.fused_unscale:
        payback.keep_spare(delegate.kind, delegate)


def _kind(torch_class: type, options: dict[str, Any]) -> tuple[object, ...]:
    return torch_class, *options.items()


def _terms_in_use(groups: Sequence[dict[str, Any]]) -> list[bool]:
    """An engine keeps state for each term that it has ever seen in use, so a spare must match."""
    return [not is_zero(group.get(name, 0)) for group in groups for name in _OPTIONAL_TERMS]


def _placeholder_params() -> list[Tensor]:
    return [torch.zeros(1, 1, dtype=torch.float32, device="cpu")]


@functools.cache
def _delegate_class(torch_class: Any) -> type:
    """Make the subclass of `Delegate` and of our equivalent of `torch_class`."""
    our_class: Any = EQUIVALENTS[torch_class]
    with paused():
        torch_defaults = torch_class(_placeholder_params()).defaults
    our_defaults = our_class(_placeholder_params(), compile=False).defaults
    members = {
        "torch_class": torch_class,
        "our_class": our_class,
        "_mirrored_options": [name for name in torch_defaults if name in our_defaults],
        "_unknown_options": {
            name: value for name, value in torch_defaults.items() if name not in our_defaults
        },
        "_is_built_in": True,
    }
    return type(our_class.__name__, (Delegate, our_class), members)


class Delegate(RuleOptimizer):
    """Its groups mirror those of the served optimizer, but only in the options of torch's class.

    It refers to that optimizer and its parameters weakly. Otherwise a parameter that refers to its
    optimizer, as through a hook, would keep both alive for ever.
    """

    torch_class: ClassVar[type[Optimizer]]
    our_class: ClassVar[Any]
    _mirrored_options: ClassVar[list[str]]
    # The options that a later torch has added, with the values at which they are off.
    _unknown_options: ClassVar[dict[str, Any]]
    # None only during the constructor.
    _served: weakref.ref[Any] | None = None
    _state_id = 0
    # How often the script has replaced the parameters or the whole state.
    replacements = 0

    def start_serving(self, served: Optimizer, options: dict[str, Any]) -> None:
        """Drop what the constructor built for its placeholder, and serve a first optimizer."""
        self.kind = _kind(self.torch_class, options)
        self._compile = options.get("compile")
        algorithm = self._engine.algorithm
        programs = _programs.setdefault(self.kind, algorithm.programs)
        self._engine = Engine(algorithm._replace(programs=programs), self._compile)
        self.param_groups = []
        self.serve(served)

    def serve(self, served: Optimizer) -> None:
        self._served = weakref.ref(served)
        self._members = Contents([None], keeps_alive=False)
        self.terms_in_use = _terms_in_use(served.param_groups)
        self.sync_groups()
        self.replacements = 0

    @property
    def served(self) -> Any:
        if self._served is None or (served := self._served()) is None:
            raise ReferenceError("the optimizer that this one steps for has been deleted")
        return served

    @property
    def state(self) -> Any:
        return vars(self)["state"] if self._served is None else self.served.state

    @state.setter
    def state(self, value: Any) -> None:
        vars(self)["state"] = value  # only the constructor reads it back

    @property
    def grad_scale(self) -> Any:
        """GradScaler gives this and `found_inf` to an optimizer that has `fused=True`."""
        return getattr(self.served, "grad_scale", None)

    @property
    def found_inf(self) -> Any:
        found_inf = getattr(self.served, "found_inf", None)
        return 0.0 if found_inf is None else found_inf

    def has_no_kernels(self) -> bool:
        """Whether steps are eager because compiling failed, and not because the user said so."""
        return not self._engine.compiled and self._engine.mode.setting is None

    def sync_groups(self) -> None:
        """Bring our groups up to date with those of the served optimizer."""
        served = self.served
        groups = served.param_groups
        members = list(map(_get_params, groups))
        if not self._members.hold(members):
            self._regroup(groups)
            self._members = Contents(members, keeps_alive=False)
        # A load replaces the state. Graphs watch our attributes, so this also tells them of it.
        if self._state_id != id(served.state):
            self._state_id = id(served.state)
            self.replacements += 1
        for mirror, group in zip(self.param_groups, groups, strict=True):
            for name in self._mirrored_options:
                mirror[name] = group[name]
            for name, off in self._unknown_options.items():
                if group.get(name, off) != off:
                    raise ValueError(f"{name}={group[name]!r} is not supported")

    def _regroup(self, groups: Sequence[dict[str, Any]]) -> None:
        assert self._served is not None
        self.replacements += 1
        mirrors = self.param_groups[: len(groups)]
        mirrors += [dict(self.defaults) for _ in groups[len(mirrors) :]]
        for index, (mirror, group) in enumerate(zip(mirrors, groups, strict=True)):
            mirror["params"] = _WeakParams(self._served, index)
            mirror["param_names"] = group.get("param_names", ())
        self.param_groups = mirrors

    def _check_ready(self) -> None:
        self.sync_groups()

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        if self._served is not None:
            self.sync_groups()
        return super()._engine_and_inputs()


class _WeakParams(Sequence[Tensor]):
    """The parameters of one group of the served optimizer, without keeping them alive."""

    def __init__(self, served: weakref.ref[Any], group_index: int) -> None:
        self._served = served
        self._group_index = group_index

    def _listed(self) -> list[Tensor]:
        served: Any = self._served()
        return served.param_groups[self._group_index]["params"]

    def __len__(self) -> int:
        return len(self._listed())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._listed())

    def __getitem__(self, index: Any) -> Any:
        return self._listed()[index]
