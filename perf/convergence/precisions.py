"""`python -m perf.convergence.precisions`: a long fine-tune in every precision and width."""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR

import compiled_optim as co
from compiled_optim.tool.bench.memory import format_bytes, peak_bytes, reset_peak
from compiled_optim.tool.bench.report import markdown_table
from perf.convergence.tasks import documentation

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
WORDS, BATCH, LENGTH, HELD_OUT, LR = 1000, 4, 24, 384, 2e-4
PAGE = Path(__file__).parents[1] / "results" / "precisions.md"
CPU = torch.device("cpu")


class Setting(NamedTuple):
    dtype: torch.dtype
    precision: str | None = None
    bits: int | None = None
    is_bitsandbytes: bool = False

    def optimizer(self, params: Sequence[Tensor], compile: bool) -> torch.optim.Optimizer:
        if self.is_bitsandbytes:
            from bitsandbytes.optim import AdamW8bit

            return AdamW8bit(params, LR)
        return co.AdamW(params, LR, precision=self.precision, state_bits=self.bits, compile=compile)

    def cells(self) -> list[str]:
        name = "bitsandbytes" if self.is_bitsandbytes else self.precision or "default"
        return [str(self.dtype).removeprefix("torch."), name, str(self.bits or "")]


SETTINGS = [
    *(Setting(torch.float32, bits=bits) for bits in (None, 16, 8)),
    Setting(torch.float32, bits=8, is_bitsandbytes=True),
    *(Setting(torch.bfloat16, name) for name in ("native", None, "master", "master24")),
    *(Setting(torch.bfloat16, name, 8) for name in (None, "master24")),
    Setting(torch.float16),
]


class Masked(nn.Module):
    """The pretrained model's first layer guesses every fifth token, if it is a frequent one.

    Embeddings are frozen. Weights are widened for the products, which few CPUs have in 16 bits.
    """

    def __init__(self, words: Tensor, mask: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained(
            PRETRAINED, num_hidden_layers=1, add_pooling_layer=False, dtype=torch.float32
        ).eval()
        table = self.body.embeddings.requires_grad_(False).word_embeddings.weight
        self.mask = mask
        self.head = table[words]
        self.classes = torch.full((len(table),), -100)
        self.classes[words] = torch.arange(len(words))

    def loss(self, weights: dict[str, Tensor], windows: Tensor, first: int) -> Tensor:
        hidden, inputs = slice(first % 5, None, 5), windows.clone()
        inputs[:, hidden] = self.mask
        wide = {name: weight.float() for name, weight in weights.items()}
        output = torch.func.functional_call(self.body, wide, (inputs,)).last_hidden_state
        logits = output[:, hidden] @ self.head.T
        return cross_entropy(logits.flatten(0, 1), self.classes[windows[:, hidden]].flatten())

    def weights(self, dtype: torch.dtype) -> dict[str, nn.Parameter]:
        """Every run starts from the same numbers, which bf16 holds."""
        trained = ((name, p) for name, p in self.body.named_parameters() if p.requires_grad)
        return {name: nn.Parameter(p.detach().bfloat16().to(dtype)) for name, p in trained}


def task() -> tuple[Masked, Tensor]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = torch.tensor(tokenizer(" ".join(documentation()), verbose=False).input_ids)
    windows = tokens.unfold(0, LENGTH, LENGTH)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return Masked(tokens.bincount().topk(WORDS).indices, tokenizer.mask_token_id), windows[order]


def iterations(
    model: Masked, windows: Tensor, setting: Setting, steps: int, in_backward: bool, compile: bool
) -> Iterator[dict[str, Any]]:
    weights = model.weights(setting.dtype)
    optimizer = setting.optimizer([*weights.values()], compile)
    scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / 25, 1 - step / steps))
    if in_backward:
        co.step_in_backward(optimizer)
    for step, batch in enumerate(itertools.islice(itertools.cycle(windows.split(BATCH)), steps)):
        model.loss(weights, batch, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        yield weights


def peak(model: Masked, windows: Tensor, setting: Setting, in_backward: bool, compile: bool) -> str:
    """Of the third iteration, over what the process held before there were trained weights."""
    if in_backward and setting.is_bitsandbytes:
        return ""
    before, run = reset_peak(CPU), iterations(model, windows, setting, 3, in_backward, compile)
    next(run)
    next(run)
    reset_peak(CPU)
    next(run)
    return format_bytes(peak_bytes(CPU) - before)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.convergence.precisions")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--eager", action="store_true", help="build no kernels")
    args = parser.parse_args(argv)
    (model, windows), rows, losses = task(), [], []
    held_out, training = windows[:HELD_OUT], windows[HELD_OUT:]

    @torch.no_grad()
    def evaluate(weights: dict[str, Tensor]) -> float:
        parts = held_out.split(64)
        return sum(model.loss(weights, part, 0).item() for part in parts) / len(parts)

    first = evaluate(model.weights(torch.float32))
    for setting in SETTINGS:
        *_, weights = iterations(model, training, setting, args.steps, False, not args.eager)
        losses.append(evaluate(weights))
        del weights, _
        peaks = [peak(model, training, setting, way, not args.eager) for way in (False, True)]
        rows.append(
            [*setting.cells(), f"{losses[-1]:.4f}", f"{losses[-1] / losses[0] - 1:+.2%}", *peaks]
        )
        print(*rows[-1], flush=True)

    count = sum(weight.numel() for weight in model.weights(torch.float32).values())
    headers = ("weights", "precision", "state bits", "loss", "from float32", "peak", "in backward")
    parts = [
        "# A long fine-tune in each precision",
        f"Written by `python -m perf.convergence.precisions{' --eager' * args.eager}`. AdamW "
        f"trains the first layer of {PRETRAINED} ({count:,} weights) to guess masked tokens of "
        f"Python's documentation, for {args.steps} steps of {BATCH} × {LENGTH} tokens, with one "
        f"seed. The held-out loss starts at {first:.4f}.",
        "The peak is that of the process in one whole iteration, beyond the frozen model. Products "
        "are taken in float32, so for 16-bit weights it includes a widened copy of them. At this "
        "size it varies by a few megabytes between runs.",
        markdown_table(headers, rows),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
