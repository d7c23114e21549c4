"""Captured steps and whole updates beside their peers on CUDA, and the Python that we add."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import compiled_optim as co
from compiled_optim.graphs.control.controller import Controller
from compiled_optim.tool.bench.graphs import replaying
from compiled_optim.tool.bench.rules import RULES
from compiled_optim.tool.bench.shapes import drop_gradients
from compiled_optim.tool.bench.timing import Contender, measure, stepping, synchronize, time_once
from perf import peers, updates
from perf.case import Case, Row, Suite, Timings, speedup, timed_row
from perf.models import resnet50
from perf.suites.extras import clip_and_step
from perf.suites.steps import peer_contender, peer_factories


def _waits_for_device(contender: Contender, device: torch.device) -> bool:
    """Asked before capturing, since a failed capture can leave CUDA unusable."""
    time_once(contender, device)
    contender.before()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            contender.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    contender.after()
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def replays(case: Case) -> Iterator[Row]:
    is_adamw, workload = case.rule_name == "AdamW", case.workload
    factories = peer_factories(case)
    plain = {name: peer_contender(case, make) for name, make in factories.items()}
    if is_adamw:
        factories = {"torch fused": peers.torch_fused(case.rule, capturable=True)}
    captured = {}
    for name, make in factories.items():
        if is_adamw or not _waits_for_device(plain[name], case.device):
            params = workload.parameters()
            captured[f"{name} captured"] = replaying(make(params).step, params, workload)

    params = workload.parameters()
    ours = {
        "ours captured": replaying(case.rule.step(params), params, workload),
        "ours": case.contender(case.rule.contender),
    }
    timings, floor_rows = case.measure_with_floor(
        ours | captured | plain, 90 if is_adamw else 80, "ours captured"
    )
    peer = "torch's fused step" if is_adamw else "timm"
    yield speedup(
        f"{peer}, both captured" if captured else f"{peer}, which cannot be captured",
        timings,
        captured or plain,
        "ours captured",
        targets=({"AdamW": 1.0, "Lamb": 5.0}.get(case.rule_name, 3.0),),
        charted=True,
    )
    yield speedup(f"{peer}, neither captured", timings, plain)
    yield from floor_rows


def clipped_replays(case: Case) -> Row:
    ours, theirs = case.workload.parameters(), case.workload.parameters()
    fused = peers.torch_fused(case.rule, capturable=True)(theirs)
    timings = case.measure(
        {
            "ours": replaying(case.rule.step(ours, max_grad_norm=1.0), ours, case.workload),
            "torch": replaying(clip_and_step(fused, theirs), theirs, case.workload),
        }
    )
    against = "clip_grad_norm_ and torch's fused step, both clipped and captured"
    return speedup(against, timings, ["torch"], targets=(1.2,))


def _host_timings(case: Case, contenders: Mapping[str, Contender]) -> Timings:
    """From an idle device until the call returns. Timing as for a CPU omits the final wait."""

    def from_idle(contender: Contender) -> Contender:
        return replace(contender, before=lambda: (contender.before(), synchronize(case.device)))

    waiting = {name: from_idle(contender) for name, contender in contenders.items()}
    return measure(waiting, torch.device("cpu"), seconds=case.seconds)


def host_time(case: Case) -> Row:
    clipped = case.rule_name == "Lamb"
    ours = case.contender(case.rule.contender, max_grad_norm=1.0 if clipped else None)
    fused = peer_contender(case, peers.torch_fused(RULES["AdamW"]))
    timings = _host_timings(case, {"ours": ours, "torch fused": fused})
    ratio = timings["ours"].median / timings["torch fused"].median
    what = f"host time of {'a clipped' if clipped else 'a'} step over that of torch's fused AdamW"
    return timed_row(what, ratio, "x", timings, targets=(1.0,), at_most=True)


def _without_replays(update: Any, batch: Sequence[torch.Tensor]) -> Callable[[], Any]:
    """A call whose replay does nothing and that is never audited: all that this package adds."""
    for _ in range(8):
        update(*batch)
    assert update.replays, update.explain()
    variant = update._controller.variants.all[0]
    variant.graph._replay, variant.audits.is_due = tuple, bool
    return partial(update, *batch)


def graphed_overhead(case: Case) -> Row:
    update, batch = updates.example("sac", case.device, co.Adam)
    run = _without_replays(co.graphed(update, rehearse=True), batch)
    statics, results = [x.clone() for x in batch], run()

    def copies() -> list[torch.Tensor]:
        """What a hand-made graph must do too. On CUDA each is a launch."""
        for static, given in zip(statics, batch, strict=True):
            static.copy_(given)
        return [result.clone() for result in results]

    timings = _host_timings(case, {"ours": Contender(run), "copies alone": Contender(copies)})
    what = "host time that graphed adds to a replay and the copies of its arguments and results"
    added = 1e6 * (timings["ours"].median - timings["copies alone"].median)
    return timed_row(what, added, "µs", timings, targets=(50,), at_most=True)


def whole_updates(case: Case) -> Iterator[Row]:
    is_example = case.set in updates.EXAMPLES
    build, ours, theirs = (
        (updates.example, co.Adam, torch.optim.Adam)
        if is_example
        else (updates.iteration, co.AdamW, torch.optim.AdamW)
    )

    def contender(optimizer: Callable, wrap: Callable = lambda update, _: update) -> Contender:
        torch.manual_seed(0)
        update, batch = build(case.set, case.device, optimizer)
        run = partial(wrap(update, batch), *batch)
        # Several in a row, as in training, where the host runs ahead of the device.
        return Contender(lambda: [run() for _ in range(20 if is_example else 4)])

    with torch.cuda.device(case.device):
        timings = case.measure(
            {
                "graphed": contender(ours, lambda update, _: co.graphed(update)),
                "by hand": contender(partial(theirs, fused=True, capturable=True), updates.by_hand),
                "plain": contender(partial(theirs, fused=True)),
                "ours, plain": contender(ours),
            }
        )
    plain, wanted = "the plain loop with torch's fused step", (3.0,) * (case.set in ("ppo", "sac"))
    yield speedup(plain, timings, ["plain"], "graphed", targets=wanted, charted=True)
    by_hand = "a hand-made graph with torch's fused step"
    yield speedup(by_hand, timings, ["by hand"], "graphed", targets=(0.95,))
    yield speedup(f"{plain}, neither captured", timings, ["plain"], "ours, plain")
    if case.set == "sac":
        yield graphed_overhead(case)


def capture_step_overhead(case: Case) -> Row:
    model = resnet50().to(case.device)
    images = torch.randn(2, 3, 32, 32, device=case.device)
    labels = torch.arange(2, device=case.device)
    optimizer = case.rule.optimizer(list(model.parameters()))
    step = co.capture_step(lambda x, y: cross_entropy(model(x), y), model, optimizer)
    step._controller = Controller("train_step", step._options._replace(rehearse=True))
    timings = _host_timings(case, {"ours": Contender(_without_replays(step, (images, labels)))})
    what, added = "host time that capture_step adds to a replay", 1e3 * timings["ours"].median
    return timed_row(what, added, "ms", timings, targets=(0.3,), at_most=True)


def odd_shapes(case: Case) -> Row:
    """Tall tables and long rows, where a sum that one thread or block takes would show."""
    ours = case.contender(case.rule.contender)
    theirs = peer_contender(case, lambda params: torch.optim.Adafactor(params, **case.rule.options))
    timings = case.measure({"ours": ours, "torch": theirs})
    return speedup("torch's Adafactor", timings, ["torch"], targets=(1.0,))


def changing_gradients(case: Case) -> Row:
    """Each step leaves out another tensor, as with experts or LayerDrop."""

    def skipping(make: Callable) -> Contender:
        params = case.workload.parameters()
        idle, contender = cycle(params[:16]), stepping(make(params).step, params, case.workload)
        return replace(contender, before=lambda: (contender.before(), drop_gradients([next(idle)])))

    fused = peers.torch_fused(case.rule)
    timings = case.measure({"ours": skipping(case.rule.optimizer), "torch": skipping(fused)})
    return speedup(
        "torch's fused step, with other gradients each time", timings, ["torch"], targets=(1.0,)
    )


def run(case: Case) -> Iterator[Row]:
    yield from replays(case)
    if case.rule_name == "AdamW":
        yield clipped_replays(case)
    if case.rule_name in ("AdamW", "Lamb") and case.set in ("resnet50", "gpt2"):
        yield host_time(case)
    if (case.rule_name, case.set) == ("AdamW", "resnet50"):
        yield capture_step_overhead(case)


# No `packages`: AdamW's cases run without timm, and the others then say what to install.
CAPTURED = Suite(
    "The step in a CUDA graph",
    run,
    rules=("AdamW", "Lamb", "SGDLARS"),
    devices=("cuda",),
)
CAPTURE_OVERHEAD = Suite(
    "The Python that capture_step adds to a replay, with a replay that does nothing",
    lambda case: [capture_step_overhead(case)],
    rules=("AdamW",),
    sets=("resnet50",),
    devices=("cpu",),
    rehearsed=False,
)
ODD_SHAPES = Suite(
    "Shapes and sets of gradients that are hard on a GPU",
    lambda case: [changing_gradients(case) if case.rule_name == "AdamW" else odd_shapes(case)],
    rules=("AdamW", "Adafactor"),
    sets=(),
    more_sets={"AdamW": ("gpt2",), "Adafactor": ("4000000x32,32x32", "2x16777216")},
    devices=("cuda",),
    rehearsed=False,
)
UPDATES = Suite(
    "Whole updates under graphed: the examples with Adam, and clipped iterations of models",
    whole_updates,
    rules=("AdamW",),
    sets=(*updates.EXAMPLES, *updates.MODELS),
    devices=("cuda",),
    rehearsed=False,
)
GRAPHED_OVERHEAD = Suite(
    "The Python that graphed adds to a replay of SAC's update, with a replay that does nothing",
    lambda case: [graphed_overhead(case)],
    rules=("Adam",),
    sets=("sac",),
    devices=("cpu",),
    rehearsed=False,
)
