"""Ways into torch's optimizers and its clipping that a script cannot see.

`enable` imports this while torch itself is still being imported.
"""

import gc
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

# It returns None unless torch.compile is at work in this thread. Dynamo does not enter a built-in.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_HOOK_CODE = Optimizer.profile_hook_step(len).__code__


def body_cell(name: str, outermost: Any) -> CellType | None:
    """Where torch's decorator keeps its function of the qualified name `name`.

    Whatever is put there is reached through every reference to the decorated function, also those
    that a script or a scheduler took earlier.
    """
    for wrapper in _functions(outermost):
        body = vars(wrapper).get("__wrapped__")
        is_body = isinstance(body, FunctionType) and body.__code__.co_qualname == name
        if is_body and is_torchs(wrapper):
            for cell in wrapper.__closure__ or ():
                if cell.cell_contents is body:
                    return cell
    return None


def _functions(outermost: Any) -> Iterator[FunctionType]:
    yield from (layer for layer in _layers(outermost) if isinstance(layer, FunctionType))
    # A script's patch need not say what it wraps.
    yield from (found for found in gc.get_objects() if type(found) is FunctionType)


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def is_torchs(function: Any) -> bool:
    """Whether it and all that it wraps were written in torch."""
    modules = (getattr(layer, "__globals__", {}).get("__name__", "") for layer in _layers(function))
    return all(module.startswith("torch.") for module in modules)


def group_initialiser(optimizer: Optimizer) -> object:
    """The method in which torch's step collects a group's tensors and starts their state."""
    return vars(optimizer).get("_init_group") or getattr(type(optimizer), "_init_group", None)


def rehook_step(cls: type, hook: Callable[[Any], Any]) -> None:
    """Put `hook` in the place of `Optimizer.profile_hook_step` around the step of `cls`."""
    owner = next(base for base in cls.__mro__ if "step" in vars(base))
    hooked = inspect.getattr_static(owner, "step")
    if getattr(hooked, "__code__", None) is _HOOK_CODE:
        step = hook(hooked.__wrapped__)
        vars(step).update(vars(hooked))
        owner.step = step  # type: ignore[attr-defined]


def run_while_tracing(function: _Callable) -> _Callable:
    """Have Dynamo call it once as it traces, and not break the graph. It must return a constant."""
    # torch.compiler.assume_constant_result, which would import Dynamo.
    vars(function)["_dynamo_marked_constant"] = True
    return function


# GradScaler's method that unscales an optimizer's gradients, and looks for infinities in them.
UNSCALE_METHOD = "_unscale_grads_"
