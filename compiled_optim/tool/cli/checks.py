"""The checks of `doctor`. Each returns what it found, or raises."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from compiled_optim.kernels.target import compiler_problem
from compiled_optim.optimizers import AdamW, Lamb

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

# A CPU keeps small tensors' state in a flat buffer and large ones' apart, so both kinds are here.
SHAPES: list[tuple[int, ...]] = [(), (7,), (33, 31), (4, 3, 5, 5), (1500, 1500)]
STEPS = 6
TOLERANCE = 1e-4


class CheckFailed(Exception):
    """The message says what is wrong with the machine."""


def checks_for(device: torch.device) -> Iterator[tuple[str, Callable[[], str]]]:
    adamw = partial(AdamW, compile=True)
    lamb = partial(Lamb, compile=True)
    yield "device", partial(check_device, device)
    compiler = "Triton" if device.type == "cuda" else "C++ compiler"
    yield compiler, partial(check_compiler, device)
    yield "AdamW against torch's", partial(check_parity, device, adamw, torch.optim.AdamW)
    yield "Lamb against eager", partial(check_parity, device, lamb, partial(Lamb, compile=False))
    if device.type == "cuda":
        yield "AdamW captured", partial(check_parity, device, adamw, adamw, capture=True)
        yield "Lamb captured", partial(check_parity, device, lamb, lamb, capture=True)


def check_device(device: torch.device) -> str:
    torch.ones(8, device=device).sum().item()
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"


def check_compiler(device: torch.device) -> str:
    if problem := compiler_problem(device):
        raise CheckFailed(problem)
    return "Inductor can use it"


def check_parity(
    device: torch.device, subject: MakeOptimizer, reference: MakeOptimizer, *, capture: bool = False
) -> str:
    found = movement(device, subject, capture)
    expected = movement(device, reference, capture=False)
    errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(found, expected, strict=True)]
    error = torch.stack(errors).max().item()
    if not error <= TOLERANCE:  # this also catches NaN
        raise CheckFailed(f"updates differ by {error:.1e} of their size; the limit is {TOLERANCE}")
    return f"{STEPS} scheduled steps, relative difference {error:.1e}"


def movement(device: torch.device, factory: MakeOptimizer, capture: bool) -> list[Tensor]:
    """How far each weight moves in a few steps, with lr and beta1 changing at every one."""
    generator = torch.Generator().manual_seed(1)

    def draw(shape: Sequence[int]) -> Tensor:
        """On the CPU, so that every device is checked with the same numbers."""
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    params = [nn.Parameter(0.02 * draw(shape)) for shape in SHAPES]
    start = [p.detach().clone() for p in params]
    gradients = [torch.empty_like(p) for p in params]
    optimizer = factory(params)
    scheduler = OneCycleLR(optimizer, max_lr=0.1, total_steps=STEPS)
    step: Callable[[], object] = optimizer.step
    for index in range(STEPS):
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient.copy_(draw(param.shape) + 1)
        step()
        if capture and index == 0:
            step = captured(optimizer, device)
        scheduler.step()
    return [p.detach() - before for p, before in zip(params, start, strict=True)]


def captured(optimizer: Optimizer, device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        optimizer.step()

    def replay() -> None:
        optimizer.sync_hyperparameters()  # type: ignore[attr-defined]
        graph.replay()

    return replay
