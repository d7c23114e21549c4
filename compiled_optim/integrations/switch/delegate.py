"""The optimizer of our class that takes the steps of one of torch's, on that one's state."""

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
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage.hypers import is_zero
from compiled_optim.engine.storage.watch import Contents
from compiled_optim.integrations.convert import EQUIVALENTS

from .enabling import paused, status

_get_params = itemgetter("params")
_ENABLING = ("momentum", "weight_decay")
# Tracing a rule is most of what building takes, and the rules of torch's classes never change.
_programs: dict[object, Programs] = {}


def make_delegate(script: Optimizer, torchs: Any, options: dict[str, Any]) -> "Delegate":
    """For an optimizer whose step is that of the class `torchs`."""
    spare = status.spares.pop(_kind(torchs, options), None)
    if spare is not None and spare.uses == _numbers_in_use(script.param_groups):
        spare.serve(script)
        return spare
    delegate: Delegate = _delegate_class(torchs)(_stand_in(), **{**options, "compile": False})
    delegate.start_serving(script, options)
    return delegate


def keep_as_spare(delegate: "Delegate") -> None:
    """Its optimizer is gone. One that follows it on the same parameters then builds no tables."""
    if delegate.uses == _numbers_in_use(delegate.param_groups) and not delegate.fused_unscale:
        status.spares[delegate.kind] = delegate


def _kind(torchs: type, options: dict[str, Any]) -> tuple[object, ...]:
    return torchs, *options.items()


def _numbers_in_use(groups: Sequence[dict[str, Any]]) -> list[bool]:
    """An engine remembers which of these it has ever seen in use, and keeps state for them."""
    return [not is_zero(group.get(name, 0)) for group in groups for name in _ENABLING]


def _stand_in() -> list[Tensor]:
    return [torch.zeros(1, 1, dtype=torch.float32, device="cpu")]


@functools.cache
def _delegate_class(torchs: Any) -> type:
    ours: Any = EQUIVALENTS[torchs]
    with paused():
        usual = torchs(_stand_in()).defaults
    known = ours(_stand_in(), compile=False).defaults
    members = {
        "torchs": torchs,
        "ours": ours,
        "_options": [name for name in usual if name in known],
        "_unknown_options": {name: value for name, value in usual.items() if name not in known},
        "_is_built_in": True,
    }
    return type(ours.__name__, (Delegate, ours), members)


class Delegate(RuleOptimizer):
    """Its groups mirror the script's, but only in the options that torch's class has.

    It reaches the script's optimizer and parameters weakly. Otherwise a parameter that refers to
    its optimizer, as through a hook, would keep both alive for ever.
    """

    torchs: ClassVar[type[Optimizer]]
    ours: ClassVar[Any]
    _options: ClassVar[list[str]]
    # Those that a later torch has added, with the values at which they are off.
    _unknown_options: ClassVar[dict[str, Any]]
    _script: weakref.ref[Any] | None = None
    _state_id = 0
    # How often the script has replaced its parameters or its whole state.
    replacements = 0

    def start_serving(self, script: Optimizer, options: dict[str, Any]) -> None:
        """Let go of the constructor's stand-in."""
        self.kind, self._compile = _kind(self.torchs, options), options.get("compile")
        algorithm = self._engine.algorithm
        programs = _programs.setdefault(self.kind, algorithm.programs)
        self._engine = Engine(algorithm._replace(programs=programs), self._compile)
        self.param_groups = []
        self.serve(script)

    def serve(self, script: Optimizer) -> None:
        self._script = weakref.ref(script)
        self._members = Contents([None], keeps_alive=False)
        self.uses = _numbers_in_use(script.param_groups)
        self.follow()
        self.replacements = 0

    @property
    def script(self) -> Any:
        if self._script is None or (script := self._script()) is None:
            raise ReferenceError("the optimizer that this one steps for has been deleted")
        return script

    @property
    def state(self) -> Any:
        return vars(self)["state"] if self._script is None else self.script.state

    @state.setter
    def state(self, value: Any) -> None:
        vars(self)["state"] = value  # the constructor's, for its stand-in

    @property
    def grad_scale(self) -> Any:
        """GradScaler gives this and `found_inf` to an optimizer that has `fused=True`."""
        return getattr(self.script, "grad_scale", None)

    @property
    def found_inf(self) -> Any:
        found_inf = getattr(self.script, "found_inf", None)
        return 0.0 if found_inf is None else found_inf

    def has_no_kernels(self) -> bool:
        """Whether they could not be built, though nobody has asked to do without them."""
        return not self._engine.compiled and self._engine.planner.mode.setting is None

    def follow(self) -> None:
        """Take up the script's groups as they are now."""
        script = self.script
        groups = script.param_groups
        members = [*map(_get_params, groups)]
        if not self._members.hold(members):
            self._regroup(groups)
            self._members = Contents(members, keeps_alive=False)
        # A graph learns of a load, which replaces the state, by a change in our attributes.
        if self._state_id != id(script.state):
            self._state_id = id(script.state)
            self.replacements += 1
        for mirror, group in zip(self.param_groups, groups, strict=True):
            for name in self._options:
                mirror[name] = group[name]
            for name, off in self._unknown_options.items():
                if group.get(name, off) != off:
                    raise ValueError(f"{name}={group[name]!r} is not supported")

    def _regroup(self, groups: Sequence[dict[str, Any]]) -> None:
        assert self._script is not None
        self.replacements += 1
        mirrors = self.param_groups[: len(groups)]
        mirrors += [dict(self.defaults) for _ in groups[len(mirrors) :]]
        for index, (mirror, group) in enumerate(zip(mirrors, groups, strict=True)):
            mirror["params"] = _Params(self._script, index)
            mirror["param_names"] = group.get("param_names", ())
        self.param_groups = mirrors

    def _check_ready(self) -> None:
        self.follow()

    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]:
        if self._script is not None:
            self.follow()
        return super()._engine_and_inputs()


class _Params(Sequence[Tensor]):
    """The parameters of one of the script's groups."""

    def __init__(self, script: weakref.ref[Any], index: int) -> None:
        self._script, self._index = script, index

    def _listed(self) -> list[Tensor]:
        script: Any = self._script()
        return script.param_groups[self._index]["params"]

    def __len__(self) -> int:
        return len(self._listed())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._listed())

    def __getitem__(self, place: Any) -> Any:
        return self._listed()[place]
