"""Says in words how each parameter is updated."""

from collections.abc import Callable

from compiled_optim.compiler.program import Program

from .engine import Engine
from .groups import Group
from .inputs import StepInputs
from .storage.slot import parameter_name


def explain(engine: Engine, inputs: StepInputs, rule_name: Callable[[Group], str]) -> str:
    plan = engine.plan
    if plan is None or not engine.fits(inputs._replace(transforms=plan.transforms)):
        del plan
        plan = engine.prepare(inputs)
    ways: dict[str, list[tuple[str, int]]] = {}
    for param_index, (index, place) in enumerate(inputs.places()):
        group, slot = inputs.groups[index], plan.slots.get(param_index)
        if slot is None:
            way = "not updated: it has had no gradient, so it has no state"
        elif slot.is_staged:
            way = "copied in and out: its strides or flags keep the rule from reading it"
        elif reason := plan.why_not_flat[param_index]:
            way = f"in place: {reason}"
        else:
            way = "flat: it is small, so it has moved into a buffer with others"
        if slot is not None:
            way = f"{rule_name(group)} with {_width(slot.program)}, {way}"
        name, param = parameter_name(group, index, place), group["params"][place]
        line = f"  {name.removeprefix('parameter ')} {tuple(param.shape)}"
        ways.setdefault(way, []).append((line, param.numel()))

    reason = engine.mode.eager_reason
    how = f"eagerly: {reason}" if reason else "compiled by Inductor"
    lines = [f"{engine.algorithm.name} runs {how}"]
    for way, members in ways.items():
        elements = sum(size for _, size in members)
        lines += [f"{way} (tensors: {len(members):,}, elements: {elements:,})"]
        lines += [line for line, _ in members]
    return "\n".join(lines)


def _width(program: Program) -> str:
    """That of the state which takes the memory: scales and counts are left out."""
    specs = [spec for spec in program.states.values() if spec.per != "tensor" and spec.shape != ()]
    largest = [spec for spec in specs if spec.per in ("element", "shaped")] or specs
    bits = sorted({8 * spec.dtype.itemsize for spec in largest})
    return f"{'- and '.join(map(str, bits))}-bit state" if bits else "no state for its elements"
