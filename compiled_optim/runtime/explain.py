"""Says in words how each parameter is updated."""

from collections.abc import Iterator

from ..storage.slot import parameter_name
from .engine import Engine
from .inputs import StepInputs

_NAMES_SHOWN = 12


def explain(engine: Engine, inputs: StepInputs) -> str:
    plan = engine.plan
    if plan is None or not engine.fits(inputs._replace(transforms=plan.transforms)):
        del plan
        plan = engine.prepare(inputs)
    ways: dict[str, list[tuple[str, int]]] = {}
    for param_index, (index, place) in enumerate(inputs.places()):
        param, slot = plan.params[param_index], plan.slots.get(param_index)
        if slot is None:
            way = "not updated: it has had no gradient, so it has no state"
        elif (reason := plan.left_in_place[param_index]) is None:
            way = "flat: it is small, so it has moved into a buffer with others"
        else:
            way = f"in place: {reason}"
        name = parameter_name(inputs.groups[index], index, place).removeprefix("parameter ")
        ways.setdefault(way, []).append((f"{name} {tuple(param.shape)}", param.numel()))

    mode = "compiled by Inductor" if engine.compiled else f"eagerly: {engine.mode.eager_reason}"
    lines = [f"{engine.algorithm.name} runs {mode}"]
    for way, members in ways.items():
        lines += _describe(way, members)
    return "\n".join(lines)


def _describe(way: str, members: list[tuple[str, int]]) -> Iterator[str]:
    yield f"{way} (tensors: {len(members):,}, elements: {sum(size for _, size in members):,})"
    yield from (f"  {name}" for name, _ in members[:_NAMES_SHOWN])
    if len(members) > _NAMES_SHOWN:
        yield f"  and {len(members) - _NAMES_SHOWN:,} more"
