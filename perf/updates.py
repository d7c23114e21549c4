"""Whole updates for the captured suites: the manual's examples, and iterations of real models."""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import compiled_optim as co
from perf.models import GPT, resnet50

EXAMPLES = ("ppo", "sac", "gan")
# The arguments of `GPT`, and the shape of its batch.
_GPTS = {
    "nanogpt": ((65, 64, 128, 4, 4), (12, 65)),
    "gpt2": ((50257, 1024, 768, 12, 12), (2, 513)),
}
MODELS = (*_GPTS, "resnet50")
Update = Callable[..., object]


def example(name: str, device: torch.device, adam: Callable) -> tuple[Update, list[Tensor]]:
    """An example's own update, and a batch for it."""
    script = Path(__file__).parents[1] / "docs" / "examples" / f"{name}.py"
    built = runpy.run_path(str(script))["build"](device, adam)
    noise = partial(torch.randn, 256, device=device)
    batches = {
        "ppo": [
            noise(4),
            (noise() > 0).long(),
            noise() / 9 - 0.7,
            noise(),
            noise(),
            noise()[0] / 99,
        ],
        "sac": [noise(3), noise(1).tanh(), noise(1), noise(3)],
        "gan": [noise(2)],
    }
    return built if callable(built) else built[0], batches[name]


def iteration(name: str, device: torch.device, adamw: Callable) -> tuple[Update, list[Tensor]]:
    """Forward in bf16, backward, clipping and the step."""
    if name == "resnet50":
        model = resnet50().to(device, memory_format=torch.channels_last)
        images = torch.randn(32, 3, 224, 224, device=device).to(memory_format=torch.channels_last)
        batch = [images, torch.randint(1000, (32,), device=device)]
    else:
        sizes, shape = _GPTS[name]
        with device:
            model, batch = GPT(*sizes), [torch.randint(sizes[0], shape)]
    params, is_ours = list(model.parameters()), adamw is co.AdamW
    optimizer = adamw(params, lr=1e-4, **({"max_grad_norm": 1.0} if is_ours else {}))

    def update(inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(inputs) if labels is None else cross_entropy(model(inputs), labels)
        loss.backward()
        if not is_ours:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        return loss.detach()

    return update, batch


def by_hand(update: Update, batch: list[Tensor]) -> Update:
    """The graph of torch's manual: static inputs, warm-up on a side stream, and no checks."""
    statics, graph, side = [x.clone() for x in batch], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            update(*statics)
    with torch.cuda.graph(graph, stream=side):
        result = update(*statics)

    # It holds `update`, whose models and optimizers the graph writes to.
    def replay(*batch: Tensor, update: Update = update) -> object:
        for static, given in zip(statics, batch, strict=True):
            static.copy_(given)
        graph.replay()
        return result

    return replay
