"""Lamb on DTensors sharded over two gloo processes, beside timm's on the same layout."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from compiled_optim.tool.bench.rules import RULES
from compiled_optim.tool.bench.shapes import Workload, drop_gradients, specs_from_tensors
from compiled_optim.tool.bench.timing import Contender, Timing, measure
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.isolated import in_processes

RANKS, ROUNDS = 2, 7
# It makes one of Lamb's two passes and needs no collective, so no Lamb can be faster.
ONE_PASS = "torch's fused AdamW"


def rank_samples(case: Case, rank: int, store: str) -> dict[str, tuple[float, ...]]:
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    workload = Workload(specs_from_tensors(s.chunk(RANKS)[rank] for s in case.specs), case.device)

    def shard(local: Tensor, spec: Tensor) -> DTensor:
        return DTensor.from_local(local, mesh, [Shard(0)], shape=spec.shape, stride=spec.stride())

    def contender(make_optimizer) -> Contender:
        shards = workload.parameters()
        params = [
            nn.Parameter(shard(p.detach(), s)) for p, s in zip(shards, case.specs, strict=True)
        ]

        def before() -> None:
            workload.give_gradients(shards)
            for param, local, spec in zip(params, shards, case.specs, strict=True):
                param.grad, local.grad = shard(local.grad, spec), None
            dist.barrier()

        return Contender(make_optimizer(params).step, before, lambda: drop_gradients(params))

    factories = {"ours": case.rule.optimizer, ONE_PASS: peers.torch_fused(RULES["AdamW"])}
    factories |= peers.timm_peers(case.rule)
    contenders = {name: contender(make) for name, make in factories.items()}
    # A fixed number of rounds, or the ranks could disagree on when to stop.
    rounds = 1 if case.rehearsal else ROUNDS
    timings = measure(contenders, case.device, min_rounds=rounds, max_rounds=rounds, warmup=1)
    dist.destroy_process_group()
    return {name: timing.samples for name, timing in timings.items()}


def run(case: Case) -> Iterator[Row]:
    threads = max(1, torch.get_num_threads() // RANKS)
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        ranks = in_processes(rank_samples, case, [(rank, store) for rank in range(RANKS)], env)
    # A step is over when its slowest rank is.
    timings = {name: Timing(tuple(map(max, *(rank[name] for rank in ranks)))) for name in ranks[0]}
    rivals = [name for name in timings if name not in ("ours", ONE_PASS)]
    yield speedup("timm", timings, rivals, targets=(5,) if case.set == "resnet50" else ())
    yield speedup(f"timm, of {ONE_PASS}", timings, rivals, ONE_PASS)


SHARDED = Suite(
    "Sharded over two processes",
    run,
    rules=("Lamb",),
    sets=("resnet50",),
    sets_on_request=("small", "gpt2"),
    devices=("cpu",),
    packages=("timm",),
)
