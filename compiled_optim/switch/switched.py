"""An optimizer that became ours unasked, so it owes the script whatever torch's would do."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from .._torch import private
from ..optimizers.base import Closure
from ..optimizers.built_in import plain_options
from ..optimizers.convert import EQUIVALENTS, convert
from ..optimizers.rule_optimizer import Extras, RuleOptimizer
from . import notices
from .enabling import paused
from .portable import make_portable, with_counts

# How an optimizer refuses, which it does before anything is written.
_REFUSALS = (TypeError, ValueError, NotImplementedError)
_EXTRAS = Extras.__annotations__.keys()
_DEVICES = {"cpu", "cuda"}


@private.untraced
def switch(optimizer: Optimizer, options: dict[str, Any]) -> None:
    """Make an optimizer of one of torch's own classes ours, or say why not."""
    cls: Any = type(optimizer)
    if cls not in EQUIVALENTS:
        notices.stays(cls, "there is no equivalent")
        return
    before = dict(vars(optimizer), defaults=dict(optimizer.defaults))
    try:
        convert(optimizer, **options)
    except _REFUSALS as refusal:
        notices.stays(cls, refusal)
        return
    optimizer.__class__ = _switched_class(cls, *options.items())
    vars(optimizer).update(
        _torchs_scaling=before.get(private.AMP_SCALING_FLAG, False),
        _added_options=optimizer.defaults.keys() - before["defaults"].keys(),
        _added_attributes=vars(optimizer).keys() - before.keys(),
    )


def ours(optimizer: object) -> RuleOptimizer | None:
    """The optimizer of our class that takes the steps of a switched one, or None for any other."""
    return optimizer if isinstance(optimizer, Switched) else None


@functools.cache
def _switched_class(cls: type[Optimizer], *options: tuple[str, Any]) -> type:
    ours = EQUIVALENTS[cls]
    members = {"_torchs": cls, "_ours": ours, "_switch_options": dict(options)}
    return type(ours.__name__, (Switched, ours), members)


class Switched(RuleOptimizer):
    """Saves in torch's form, and becomes torch's again where ours cannot go on."""

    _torchs: ClassVar[type[Optimizer]]
    _ours: ClassVar[type[RuleOptimizer]]
    _switch_options: ClassVar[dict[str, Any]]
    _torchs_scaling: bool
    _added_options: set[str]
    _added_attributes: set[str]
    _has_stepped = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """For a script that starts afresh with `type(optimizer)(params, **optimizer.defaults)`."""
        cls, options = self._torchs, self._switch_options
        self.__class__ = cls  # type: ignore[assignment]
        with paused():
            cls.__init__(self, *args, **{k: v for k, v in kwargs.items() if k not in _EXTRAS})
        switch(self, options)

    def step(self, closure: Closure | None = None) -> Any:
        # A scheduler or a compiled function may hold this method beyond `_hand_back`.
        if torch.compiler.is_dynamo_compiling():
            return _step_to_compile(self)(self, closure)
        if isinstance(self, Switched) and not self._has_stepped:
            self._before_first_step()
        cls = self._ours if isinstance(self, Switched) else type(self)
        return cls.step(self, closure)

    # Our class's own `step` calls the hooks.
    vars(step)["hooked"] = True

    def _before_first_step(self) -> None:
        """Only now is it known where the weights are."""
        devices = {p.device.type for group in self.param_groups for p in group["params"]}
        if devices & _DEVICES or not devices or self._joined:
            notices.switched(self._torchs, self._switch_options)
        else:
            self._hand_back(f"there are no kernels for {', '.join(sorted(devices))}")

    def _update(self, **arguments: Any) -> None:
        try:
            super()._update(**arguments)
        except Exception as error:
            # A failure to compile has a cause, and is raised only where the user asked for that.
            is_unfit = type(error) is RuntimeError and not (self._has_stepped or error.__cause__)
            # A wrapper of ours that has joined this step would lose its part.
            if self._joined or not (is_unfit or isinstance(error, _REFUSALS)):
                raise
            refusal = str(error)
        else:
            self._has_stepped = True
            return
        self._hand_back(refusal)
        # The hooks and the closure have had their turn.
        type(self).step.__wrapped__(self)  # type: ignore[attr-defined]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Only torch's checks: what we refuse of the group, the next step hands back.
        Optimizer.add_param_group(self, param_group)
        param_group.update(plain_options(param_group, self.defaults))

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        make_portable(saved, self._ours, self.param_groups)
        return saved

    def _load(self, state_dict: dict[str, Any]) -> None:
        is_counted = self._switch_options.keys() & {"state_bits", "precision"}
        super()._load(
            with_counts(state_dict) if is_counted and "state" in state_dict else state_dict
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # This class has no name by which pickle could find it.
        return object.__new__, (self._ours,), self.__getstate__()

    def _hand_back(self, reason: object = None) -> None:
        """Become torch's again, with the same groups and the state in torch's form."""
        if reason is not None:
            notices.stays(self._torchs, reason)
        saved, groups = self.state_dict(), self.param_groups
        for options in (self.defaults, *groups):
            for name in self._added_options:
                options.pop(name, None)
        self.release_buffers()
        is_scaling, attributes = self._torchs_scaling, self._added_attributes
        private.change_class(self, self._torchs)
        for name in attributes:
            vars(self).pop(name, None)
        setattr(self, private.AMP_SCALING_FLAG, is_scaling)
        if saved["state"]:
            self.load_state_dict(saved)
            self.param_groups = groups  # the script may hold them, or a tensor lr in them


@private.untraced
def _step_to_compile(optimizer: Optimizer) -> Callable[..., Any]:
    """Dynamo keeps no guard on an optimizer's class, so it must not see the class change."""
    if isinstance(optimizer, Switched):
        optimizer._hand_back("the script compiles its step")
    return type(optimizer).step
