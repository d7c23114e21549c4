"""Peak memory and live gradients, each in a process of its own."""

import weakref
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

import compiled_optim as co
from compiled_optim.tool.bench.memory import format_bytes, peak_bytes, reset_peak
from compiled_optim.tool.bench.rules import IN_BACKWARD
from compiled_optim.tool.bench.shapes import Workload, byte_count, parse_shapes
from compiled_optim.tool.bench.timing import stepping, time_once
from perf.case import Case, Row, Suite
from perf.isolated import in_process
from perf.models import model_and_batch
from perf.state import state_bytes
from perf.suites.backward import step_in_backward

LONG_RUN = 10_000


def step_peaks(case: Case, long_run: int) -> dict[str, int]:
    device = case.device
    # Another model goes first, so that the compiler's own memory is not counted.
    other = Workload(parse_shapes("4*32x32,4*32,1024x1024"), device)
    time_once(case.rule.contender(other.parameters(), other), device)

    workload = case.workload
    baseline = reset_peak(device) - workload.recycled_bytes
    contender = case.contender(case.rule.contender)
    time_once(contender, device)
    first = peak_bytes(device) - baseline
    reset_peak(device)
    for _ in range(2):
        time_once(contender, device)
    later = peak_bytes(device) - baseline

    tiny = Workload(parse_shapes("4*32x32,4*32"), device)
    contender = case.rule.contender(tiny.parameters(), tiny)
    in_use = []
    for steps in (100, long_run):
        for _ in range(steps):
            time_once(contender, device)
        in_use.append(reset_peak(device))
    return {"first": first, "later": later, "growth": in_use[1] - in_use[0]}


def memory(case: Case) -> Iterator[Row]:
    found = in_process(step_peaks, case, LONG_RUN)
    first, later = found["first"], found["later"]
    needed = (2 + case.rule.state_tensors) * byte_count(case.specs)
    peak = max(first, later)
    yield Row(
        "peak beyond weights, gradients and state",
        100 * (peak - needed) / needed,
        "%",
        targets=(5,),
        at_most=True,
        detail=f"peak {format_bytes(peak)}; those three {format_bytes(needed)}",
    )
    # The next two should be nothing. Their targets are what the allocator's own noise allows.
    yield Row(
        "peak added by building the buffers",
        100 * (first - later) / later,
        "%",
        targets=(1,),
        at_most=True,
        detail=f"up to the first step {format_bytes(first)}; later steps {format_bytes(later)}",
    )
    yield Row(
        f"growth over {LONG_RUN:,} steps",
        found["growth"] / 1e6,
        "MB",
        targets=(1,),
        at_most=True,
        detail="on 8 small tensors",
    )


def one_step(case: Case, workload: Workload) -> dict[str, int]:
    baseline = reset_peak(case.device) - workload.recycled_bytes
    params = workload.parameters()
    if case.rule_name == "Muon":  # as in training, where a vocabulary's table is AdamW's
        hidden = [p for p in params if p.dim() > 1 and len(p) < 10_000]
        others = [p for p in params if p.dim() < 2 or len(p) >= 10_000]
        optimizer = co.Muon([{"params": hidden}, {"params": others, "use_muon": False}])
    else:
        optimizer = case.rule.optimizer(params)
    time_once(stepping(optimizer.step, params, workload), case.device)
    peak = peak_bytes(case.device) - baseline
    return {"peak": peak, "needed": 2 * byte_count(workload.specs) + state_bytes(optimizer)}


def scratch_peak(case: Case) -> dict[str, int]:
    # Another model goes first, so that the memory of loaded code is not counted.
    one_step(case, Workload(parse_shapes("4*32x32,4*32,8x8x3x3,1024x1024"), case.device))
    return one_step(case, case.workload)


def scratch(case: Case) -> Iterator[Row]:
    found = in_process(scratch_peak, case)
    extra, needed = found["peak"] - found["needed"], found["needed"]
    detail = f"{format_bytes(extra)} beside {format_bytes(needed)}"
    yield Row("peak beyond weights, gradients and state", 100 * extra / needed, "%", detail=detail)


def training_peaks(case: Case, in_backward: bool) -> dict[str, int]:
    model, batch = model_and_batch(case.set, case.device)
    params = list(model.parameters())
    # Following the storage also counts a gradient that is kept after `p.grad` is cleared.
    storages, live = weakref.WeakSet(), []

    def count(param: Tensor) -> None:
        storages.add(param.grad.untyped_storage())
        live.append(sum(storage.nbytes() for storage in storages))

    for param in params:  # before the optimizer's hooks, so these run first
        param.register_post_accumulate_grad_hook(count)
    if in_backward:
        step = step_in_backward(case.rule, params)
    else:
        optimizer = getattr(torch.optim, case.rule_name)(params, lr=1e-3, fused=True)

        def step(loss: Tensor) -> None:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(2):
        step(model(batch))
    largest = max(param.nbytes for param in params)
    return {"live": max(live), "largest": largest, "process": peak_bytes(case.device)}


@cache
def _torch_peak(rule: str, size: str, device: str) -> int:
    return in_process(training_peaks, Case(rule, size, device), False)["process"]


def gradients(case: Case) -> Iterator[Row]:
    found = in_process(training_peaks, case, True)
    yield Row(
        "live gradients over the largest tensor",
        found["live"] / found["largest"],
        "x",
        targets=(2,),
        at_most=True,
        detail=f"live {format_bytes(found['live'])}; largest {format_bytes(found['largest'])}",
    )
    detail = "; ".join(
        f"torch's fused {rule} {format_bytes(_torch_peak(rule, case.set, case.device_name))}"
        for rule in ("AdamW", "SGD")
    )
    yield Row("peak process memory", found["process"] / 1e9, "GB", detail=detail)


MEMORY = Suite(
    "Peak memory of the step", memory, ("AdamW", "Lamb"), ("gpt2",), ("resnet50",), rehearsed=False
)
SCRATCH = Suite(
    "Peak memory of rules with rows, columns or matrices",
    scratch,
    ("Adafactor", "Muon"),
    ("resnet50", "gpt2"),
    rehearsed=False,
)
GRADIENTS = Suite(
    "Memory of a GPT that steps inside backward",
    gradients,
    (*IN_BACKWARD, "AdamW"),
    ("gpt2",),
    rehearsed=False,
)
