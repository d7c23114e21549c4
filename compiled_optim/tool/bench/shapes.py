"""What is optimized: named shape sets, and random weights and gradients for them.

A model is described by its *specs*: meta tensors, with shape, strides and dtype but no memory.
"""

import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from compiled_optim.kernels.tiles import Shape

from .errors import BenchError, require_known

# On a CPU, the memory of gradients with at least this many elements is reused.
_RECYCLED_FROM = 2**16


def _small() -> list[Shape]:
    return [(32, 32), (32,)] * 500


def _resnet50() -> list[Shape]:
    def conv_and_norm(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes = conv_and_norm(3, 64, 7)
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += conv_and_norm(inputs, width, 1)
            shapes += conv_and_norm(width, width, 3)
            shapes += conv_and_norm(width, 4 * width, 1)
            if block == 0:
                shapes += conv_and_norm(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def _gpt(tokens: int, context: int, width: int, layers: int) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    attention: list[Shape] = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp: list[Shape] = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    embeddings: list[Shape] = [(tokens, width), (context, width)]
    block = norm + attention + norm + mlp
    return embeddings + block * layers + norm


def _ppo() -> list[Shape]:
    network: list[Shape] = [(64, 4), (64,), (64, 64), (64,), (2, 64), (2,)]
    return network * 2


SHAPE_SETS: dict[str, Callable[[], list[Shape]]] = {
    "small": _small,
    "resnet50": _resnet50,
    "gpt2": lambda: _gpt(tokens=50257, context=1024, width=768, layers=12),
    "ppo": _ppo,
    "nanogpt": lambda: _gpt(tokens=65, context=64, width=128, layers=4),
}


def specs_from_shapes(shapes: Iterable[Shape], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def specs_from_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [torch.empty_like(tensor.detach(), device="meta") for tensor in tensors]


def shape_set(name: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    require_known("shape set", name, SHAPE_SETS)
    return specs_from_shapes(SHAPE_SETS[name](), dtype)


def parse_shapes(text: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Specs from text such as `12*768x768,768`: twelve matrices and a vector."""
    specs: list[Tensor] = []
    for item in text.split(","):
        match = re.fullmatch(r"(?:([1-9]\d{0,5})\*)?([1-9]\d*(?:x[1-9]\d*)*)", item.strip())
        if match is None:
            raise BenchError(f"cannot read the shape {item!r}; write a list like 12*768x768,768")
        try:
            spec = specs_from_shapes([tuple(map(int, match[2].split("x")))], dtype)
        except (RuntimeError, TypeError) as error:
            raise BenchError(f"the shape {item!r} has more elements than a tensor can") from error
        specs += spec * int(match[1] or 1)
    return specs


def element_count(specs: Iterable[Tensor]) -> int:
    return sum(spec.numel() for spec in specs)


def byte_count(specs: Iterable[Tensor]) -> int:
    return sum(spec.numel() * spec.element_size() for spec in specs)


class Workload:
    """Makes weights and gradients for a list of specs, the same for every contender.

    All are cloned from one random template, which is far cheaper than drawing new numbers.
    """

    def __init__(self, specs: Sequence[Tensor], device: torch.device) -> None:
        self.specs = specs
        self.device = device
        generator = torch.Generator(device).manual_seed(0)
        longest = max(spec.numel() for spec in specs)
        noise = torch.randn(longest + 1, generator=generator, device=device).mul_(0.02)
        templates = {dtype: noise.to(dtype) for dtype in {spec.dtype for spec in specs}}
        # The offset of one element keeps a gradient from being parallel to its weight.
        self._weights = [templates[s.dtype].as_strided(s.shape, s.stride(), 1) for s in specs]
        self.gradients = [templates[s.dtype].as_strided(s.shape, s.stride(), 0) for s in specs]
        # Touching new pages on a CPU costs as much as several steps.
        self._recycled = [
            gradient.clone()
            if device.type == "cpu" and gradient.numel() >= _RECYCLED_FROM
            else None
            for gradient in self.gradients
        ]
        self.recycled_bytes = byte_count(kept for kept in self._recycled if kept is not None)

    def parameters(self) -> list[nn.Parameter]:
        return [nn.Parameter(weight.clone()) for weight in self._weights]

    def give_gradients(self, params: Sequence[Tensor]) -> None:
        """New, just written tensors, as backward leaves them after `zero_grad()`."""
        for param, gradient, memory in zip(params, self.gradients, self._recycled, strict=True):
            param.grad = gradient.clone() if memory is None else memory.detach().copy_(gradient)

    def refill_gradients(self, params: Sequence[Tensor]) -> None:
        """New values at the old addresses, which is what a captured graph reads."""
        for param, gradient in zip(params, self.gradients, strict=True):
            assert param.grad is not None
            param.grad.copy_(gradient)


def drop_gradients(params: Iterable[Tensor]) -> None:
    for param in params:
        param.grad = None
