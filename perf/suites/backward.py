"""Rules that step inside backward, timed as backward plus update."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

import compiled_optim as co
from compiled_optim.tool.bench.backward import backward_stepping
from compiled_optim.tool.bench.rules import IN_BACKWARD, BenchRule
from perf.case import Case, Row, Suite, speedup
from perf.loops import attach_loop_hooks
from perf.suites.steps import FLOOR_TARGET


def step_in_backward(rule: BenchRule, params: Sequence[Tensor]) -> Callable[[Tensor], object]:
    optimizer = rule.optimizer(params)
    if rule.name in IN_BACKWARD:
        return optimizer.step
    handle = co.step_in_backward(optimizer)
    # The hooks last only as long as their optimizer does.
    return lambda loss, keep=(optimizer, handle): loss.backward()


def run(case: Case) -> Iterator[Row]:
    ours, theirs = case.workload.parameters(), case.workload.parameters()
    attach_loop_hooks(case.rule, theirs)
    contenders = {
        "ours": backward_stepping(step_in_backward(case.rule, ours), ours, case.workload),
        "loop": backward_stepping(Tensor.backward, theirs, case.workload),
    }
    # The other rules are held to their floor in an ordinary step.
    has_target = case.rule_name in IN_BACKWARD and case.device.type == "cpu"
    timings, floor_rows = case.measure_with_floor(contenders, FLOOR_TARGET if has_target else None)
    yield speedup("a per-tensor loop in hooks", timings, ["loop"], targets=case.on_cpu(1.0))
    yield from floor_rows


BACKWARD = Suite("Stepping inside backward", run, rules=(*IN_BACKWARD, "AdamW", "Lamb", "SGDLARS"))
