"""Says in words how each parameter is updated."""

from collections.abc import Iterator

from ..storage.slot import parameter_name
from .engine import Engine
from .job import Job

_NAMES_SHOWN = 12


def explain(engine: Engine, job: Job) -> str:
    plan = engine.plan
    if plan is None or not engine.fits(job._replace(transforms=plan.transforms)):
        del plan
        plan = engine.prepare(job)
    ways: dict[str, list[tuple[str, int]]] = {}
    for ordinal, (index, place) in enumerate(job.places()):
        param, slot = plan.params[ordinal], plan.slots.get(ordinal)
        if slot is None:
            way = "not updated: it has had no gradient, so it has no state"
        elif (reason := plan.left_in_place[ordinal]) is None:
            way = "flat: it is small, so it has moved into a buffer with others"
        else:
            way = f"in place: {reason}"
        name = parameter_name(job.groups[index], index, place).removeprefix("parameter ")
        ways.setdefault(way, []).append((f"{name} {tuple(param.shape)}", param.numel()))

    mode = "compiled by Inductor" if engine.compiled else f"eagerly: {engine.mode.eager_reason}"
    lines = [f"{engine.recipe.name} runs {mode}"]
    for way, members in ways.items():
        lines += _describe(way, members)
    return "\n".join(lines)


def _describe(way: str, members: list[tuple[str, int]]) -> Iterator[str]:
    yield f"{way} (tensors: {len(members):,}, elements: {sum(size for _, size in members):,})"
    yield from (f"  {name}" for name, _ in members[:_NAMES_SHOWN])
    if len(members) > _NAMES_SHOWN:
        yield f"  and {len(members) - _NAMES_SHOWN:,} more"
