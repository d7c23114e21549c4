"""Whole iterations of a real model, so that no cost hides in backward or `zero_grad`."""

import copy
from collections.abc import Iterator

from compiled_optim.tool.bench.timing import Contender
from perf.case import Case, Row, Suite, speedup
from perf.models import SIZES, model_and_batch
from perf.suites.steps import peer_factories


def run(case: Case) -> Iterator[Row]:
    original, batch = model_and_batch(case.set, case.device)

    def contender(make_optimizer) -> Contender:
        model = copy.deepcopy(original)
        optimizer = make_optimizer(list(model.parameters()))

        def iteration() -> None:
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        return Contender(iteration)

    # A peer's foreach form is the quicker on small tensors and on CUDA, its loop on large ones.
    foreach = case.set == "small" or case.device.type == "cuda"
    rivals = {
        name: contender(make)
        for name, make in peer_factories(case).items()
        if name == "torch fused" or name.endswith("foreach") == foreach
    }
    # Forward and backward vary by more than a step takes, so five rounds would only show noise.
    timings = case.longer(40).measure({"ours": contender(case.rule.optimizer), **rivals})
    yield speedup(f"the fastest peer, {batch[:, 1:].numel()} tokens a batch", timings, rivals)


ITERATIONS = Suite(
    "Forward, backward, step and zero_grad of a GPT",
    run,
    rules=("AdamW", "Lamb"),
    sets=tuple(SIZES),
    packages=("timm", "pytorch_optimizer"),
    rehearsed=False,
)
