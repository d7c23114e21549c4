"""16-bit and 8-bit state: its size, its speed, and the peak memory of building and loading it."""

from collections.abc import Iterator

from compiled_optim.tool.bench.memory import format_bytes, peak_bytes, reset_peak
from compiled_optim.tool.bench.shapes import Workload, byte_count, element_count, parse_shapes
from compiled_optim.tool.bench.timing import Contender, stepping, time_once
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.isolated import in_process
from perf.state import state_bytes
from perf.suites.steps import peer_contender

BYTES_TARGETS = {16: 4, 8: 2.2}
SPEED_TARGETS = {16: 1.25, 8: 0.85}


def speed(case: Case) -> Iterator[Row]:
    optimizers, ours = {}, {}
    for bits in SPEED_TARGETS:
        params = case.workload.parameters()
        optimizers[bits] = case.rule.optimizer(params, state_bits=bits)
        ours[f"{bits} bits"] = stepping(optimizers[bits].step, params, case.workload)
    fused = peer_contender(case, peers.torch_fused(case.rule))
    timings = case.longer(4).measure(ours | {"torch fused": fused})
    for bits, optimizer in optimizers.items():
        size, name = state_bytes(optimizer), f"{bits} bits"
        # Rounded, since counts and the state of small tensors are meant to keep their precision.
        each, detail = round(size / element_count(case.specs), 2), f"{size:,} bytes in all"
        yield Row(f"state of a weight, {name}", each, "bytes", (BYTES_TARGETS[bits],), True, detail)
        targets = case.on_cpu(SPEED_TARGETS[bits])
        against = f"torch's fused step, {name}"
        yield speedup(against, timings, ["torch fused"], name, targets=targets)
    yield from _beside_8_bit_peers(case, ours["8 bits"])


def _beside_8_bit_peers(case: Case, ours: Contender) -> Iterator[Row]:
    rivals = {}
    for name, make in peers.adamw_8_bit(case.rule).items():
        try:
            rival = peer_contender(case, make, compiles=name == "torchao")
            time_once(rival, case.device)
        except Exception as error:  # both are written for GPUs first
            print(f"    {name} does not run on {case.device}: {type(error).__name__}: {error}")
        else:
            rivals[name] = rival
    timings = case.measure({"8 bits": ours, **rivals})
    for name in rivals:
        against = f"the 8-bit AdamW of {name}"
        yield speedup(against, timings, [name], "8 bits", targets=case.on_cpu(1.0))


def _peaks(case: Case, workload: Workload, bits: int, checkpoint: dict | None) -> dict[str, int]:
    baseline = reset_peak(case.device) - workload.recycled_bytes
    params = workload.parameters()
    optimizer = case.rule.optimizer(params, state_bits=bits)
    if checkpoint:
        optimizer.load_state_dict(checkpoint)
    for _ in range(2):
        time_once(stepping(optimizer.step, params, workload), case.device)
    peak = peak_bytes(case.device) - baseline
    return {"peak": peak, "state": state_bytes(optimizer)}


def _float32_checkpoint(case: Case, workload: Workload) -> dict:
    params = workload.parameters()
    optimizer = peers.torch_fused(case.rule)(params)
    time_once(stepping(optimizer.step, params, workload), case.device)
    return optimizer.state_dict()


def all_peaks(case: Case) -> dict[str, dict[str, int]]:
    # Another model goes first, so that the memory of loaded code is not counted.
    for workload in (Workload(parse_shapes("4*32x32,4*32,1024x1024"), case.device), case.workload):
        found = {"32": _peaks(case, workload, 32, None)}
        checkpoint = _float32_checkpoint(case, workload)
        for bits in BYTES_TARGETS:
            found[f"{bits} bits"] = _peaks(case, workload, bits, None)
            found[f"{bits} bits, from a float32 checkpoint"] = _peaks(
                case, workload, bits, checkpoint
            )
    return found


def memory(case: Case) -> Iterator[Row]:
    found = in_process(all_peaks, case)
    full = found.pop("32")
    for name, narrow in found.items():
        needed = 2 * byte_count(case.specs) + narrow["state"]
        saved, state_saved = (format_bytes(full[key] - narrow[key]) for key in ("peak", "state"))
        yield Row(
            f"peak beyond weights, gradients and state, {name}",
            100 * (narrow["peak"] - needed) / needed,
            "%",
            targets=(5,),
            at_most=True,
            detail=f"peak {format_bytes(narrow['peak'])}"
            + " besides the checkpoint" * ("checkpoint" in name)
            + f", {saved} less than at 32 bits; the state is {state_saved} smaller",
        )


NARROW = Suite(
    "16-bit and 8-bit state",
    speed,
    ("AdamW",),
    ("gpt2",),
    ("resnet50",),
    packages=("torchao", "bitsandbytes"),
)
NARROW_MEMORY = Suite(
    "Peak memory with narrow state", memory, ("AdamW",), ("gpt2",), ("resnet50",), rehearsed=False
)
