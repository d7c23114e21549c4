"""Clipping, bf16 precisions, the weight average, tracked norms, sparse rows and many tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from compiled_optim.tool.bench.shapes import Workload, drop_gradients
from compiled_optim.tool.bench.timing import Action, Contender, stepping
from perf import peers
from perf.case import Case, Row, Suite, speedup, timed_row

EMA_DECAY = 0.999


def clip_and_step(optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor]) -> Action:
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def clipping(case: Case) -> Iterator[Row]:
    params = case.workload.parameters()
    theirs = clip_and_step(peers.torch_fused(case.rule)(params), params)
    ours = case.contender(case.rule.contender, max_grad_norm=1.0)
    timings = case.measure({"ours": ours, "torch": stepping(theirs, params, case.workload)})
    targets = () if case.set == "small" else case.on_cpu(1.3)
    yield speedup("clip_grad_norm_ and torch's fused step", timings, ["torch"], targets=targets)


def precision(case: Case) -> Iterator[Row]:
    workload = Workload([spec.bfloat16() for spec in case.specs], case.device)
    ours = {
        name or "the default": case.rule.contender(workload.parameters(), workload, precision=name)
        for name in ("native", None, "master", "master24")
    }
    params = workload.parameters()
    fused = stepping(peers.torch_fused(case.rule)(params).step, params, workload)
    timings = case.longer(3).measure(ours | {"torch fused": fused})
    for name in ours:
        against = f"torch's fused bf16 step, as {name}"
        targets = case.on_cpu(1.15 if case.set == "gpt2" else 1) if name == "the default" else ()
        yield speedup(against, timings, ["torch fused"], name, targets=targets)


def step_and_average(optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor]) -> Action:
    model = torch.nn.ParameterList(params)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY))

    def step() -> None:
        optimizer.step()
        average.update_parameters(model)

    return step


def averaging(case: Case) -> Iterator[Row]:
    params = case.workload.parameters()
    theirs = step_and_average(peers.torch_fused(case.rule)(params), params)
    ours = case.contender(case.rule.contender, ema_decay=EMA_DECAY)
    contenders = {"ours": ours, "torch": stepping(theirs, params, case.workload)}
    against = "torch's fused step and AveragedModel's update"
    targets = case.on_cpu(1.1) if case.set == "gpt2" else ()
    yield speedup(against, case.longer(3).measure(contenders), ["torch"], targets=targets)


def norms(case: Case) -> Iterator[Row]:
    tracked = case.contender(case.rule.contender, track_norms=True)
    params = case.workload.parameters()
    fused = stepping(peers.torch_fused(case.rule)(params).step, params, case.workload)
    timings = case.measure({"ours": tracked, "torch fused": fused})
    targets = case.on_cpu(0.9) if case.set == "gpt2" else ()
    yield speedup("torch's fused step without norms", timings, ["torch fused"], targets=targets)


def sparse(case: Case) -> Iterator[Row]:
    ((rows, columns),) = (spec.shape for spec in case.specs)
    generator = torch.Generator().manual_seed(0)

    def sparse_gradient(active: int) -> torch.Tensor:
        """Unsorted and not marked as coalesced, as an embedding's backward gives it."""
        indices = torch.randperm(rows, generator=generator)[None, :active]
        values = torch.randn(active, columns, generator=generator)
        gradient = torch.sparse_coo_tensor(indices, values, (rows, columns), check_invariants=True)
        return gradient.to(case.device)

    def contender(make_gradient) -> Contender:
        params = case.workload.parameters()
        return Contender(
            case.rule.step(params, idle_rows="freeze"),
            lambda: setattr(params[0], "grad", make_gradient()),
            lambda: drop_gradients(params),
        )

    # Other rows each time, or they would stay in cache.
    timings = case.measure(
        {
            "1% active": contender(lambda: sparse_gradient(rows // 100)),
            "10% active": contender(lambda: sparse_gradient(rows // 10)),
            "dense": contender(lambda: sparse_gradient(rows // 100).to_dense()),
        }
    )
    yield speedup(
        "the dense step, 1% active", timings, ["dense"], "1% active", targets=case.on_cpu(10)
    )
    yield speedup("the dense step, 10% active", timings, ["dense"], "10% active")


def scaling(case: Case) -> Iterator[Row]:
    def construction(workload: Workload) -> Contender:
        params, built = [], []

        def before() -> None:
            params[:] = workload.parameters()
            workload.give_gradients(params)

        def build() -> None:  # buffers are made in the first step
            built.append(case.rule.step(params))
            built[0]()

        return Contender(build, before, built.clear)

    def step(workload: Workload) -> Contender:
        return case.rule.contender(workload.parameters(), workload)

    workloads = [Workload(case.specs * copies, case.device) for copies in (1, 10)]
    for what, make in (("construction and first step", construction), ("step", step)):
        timings = case.measure({f"{len(w.specs):,} tensors": make(w) for w in workloads})
        few, many = (timing.median for timing in timings.values())
        # Linear growth, with a tenth to spare for noise.
        measure = f"{what}, cost of ten times the tensors"
        yield timed_row(measure, many / few, "x", timings, targets=(11,), at_most=True)


CLIPPING = Suite("Clipping inside the step", clipping, rules=("AdamW",))
PRECISION = Suite("bf16 weights", precision, ("AdamW",), ("resnet50", "gpt2"), ("small",))
AVERAGING = Suite("With ema_decay", averaging, ("AdamW",), ("nanogpt", "gpt2"), ("resnet50",))
NORMS = Suite("With track_norms", norms, ("AdamW",), ("nanogpt", "gpt2"), ("small", "resnet50"))
SPARSE = Suite("Sparse rows, frozen when idle", sparse, ("SparseLamb",), ("1000000x64",))
SCALING = Suite("1,000 and 10,000 tensors", scaling, ("AdamW", "Lamb"), ("small",), rehearsed=False)
