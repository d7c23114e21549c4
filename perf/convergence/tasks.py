"""The two training tasks, and one run of either."""

import sysconfig
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR

import compiled_optim as co
from compiled_optim.tool.demo.model import CONTEXT, Transformer
from compiled_optim.tool.demo.recipes import MUON_OPTIONS
from compiled_optim.tool.demo.text import python_documentation, tokenize
from perf.state import state_bytes

PRETRAINED = "distilbert/distilgpt2"
OPTIONS = {"AdamW": {"weight_decay": 0.01}, "Muon": MUON_OPTIONS}
BITS, SEEDS = (32, 16, 8), (0, 1, 2)


class Run(NamedTuple):
    task: str
    optimizer: str
    seed: int
    bits: int


class Schedule(NamedTuple):
    steps: int
    lr: float


@dataclass(frozen=True)
class Task:
    title: str
    model: Callable[[], nn.Module]
    tokens: Callable[[], Tensor]
    batch: int
    length: int
    held_out: int  # windows
    schedules: Mapping[str, Schedule]

    def settings(self, optimizer: str) -> dict[str, Any]:
        sizes = {"batch": self.batch, "length": self.length, "held_out": self.held_out}
        return self.schedules[optimizer]._asdict() | sizes


def documentation() -> list[str]:
    """Each paragraph once. The topics repeat many, which would leak into the held-out text."""
    return list(dict.fromkeys(python_documentation().split("\n\n")))


@cache
def _documentation_tokens() -> Tensor:
    from transformers import AutoTokenizer

    text = "\n".join(" ".join(paragraph.split()) for paragraph in documentation())
    return torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids)


@cache
def _library_bytes() -> Tensor:
    """Some five megabytes, several times what a run reads."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    sources = [module.read_text("utf-8", "replace") for module in modules]
    return tokenize("\n\n".join(documentation() + sources))


def _pretrained() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32, use_cache=False)


TASKS = {
    "scratch": Task(
        "A byte-level transformer of 2 layers and width 128, from scratch, on Python's "
        "documentation and standard library",
        lambda: Transformer(layers=2),
        _library_bytes,
        batch=8,
        length=CONTEXT,
        held_out=1024,
        schedules={"AdamW": Schedule(2000, 3e-3), "Muon": Schedule(2000, 3e-3)},
    ),
    "finetune": Task(
        "distilgpt2, fine-tuned on Python's documentation",
        _pretrained,
        _documentation_tokens,
        batch=4,
        length=32,
        held_out=48,
        schedules={"AdamW": Schedule(30, 1e-4), "Muon": Schedule(12, 3e-4)},
    ),
}


def split(task: Task) -> tuple[Tensor, Tensor]:
    """Windows to train on and to evaluate on. None overlaps another."""
    windows = task.tokens().unfold(0, task.length + 1, task.length + 1)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order[task.held_out :]], windows[order[: task.held_out]]


def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    output = model(windows[:, :-1].long())
    logits = getattr(output, "logits", output)
    return cross_entropy(logits.flatten(0, 1), windows[:, 1:].long().flatten())


@torch.no_grad()
def evaluate(model: nn.Module, windows: Tensor) -> float:
    model.eval()
    total = sum(len(batch) * loss_on(model, batch).item() for batch in windows.split(16))
    return total / len(windows)


def train(run: Run) -> dict[str, float]:
    """The seed picks the weights, batches and dropout, so a seed's runs differ only in `bits`."""
    task = TASKS[run.task]
    (steps, lr), (training, held_out) = task.schedules[run.optimizer], split(task)
    start = time.perf_counter()
    torch.manual_seed(run.seed)
    model = task.model()
    options = OPTIONS[run.optimizer] | {"lr": lr, "state_bits": run.bits, "seed": run.seed}
    optimizer = co.create(run.optimizer.lower(), model, **options)
    warmup = max(1, steps // 20)
    scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / warmup, 1 - step / steps))
    found = {"first_loss": evaluate(model, held_out)} if run.bits == 32 else {}

    model.train()
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(run.seed))
    for batch in order[: steps * task.batch].view(steps, task.batch):  # no window comes twice
        loss_on(model, training[batch]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return found | {
        "loss": evaluate(model, held_out),
        "state_bytes": state_bytes(optimizer),
        "weights": sum(param.numel() for param in model.parameters()),
        "seconds": round(time.perf_counter() - start, 1),
    }
