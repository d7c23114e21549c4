"""Rules that draw random numbers in each of the ways that there are."""

import torch

SHAPE = (4, 50, 100)


def in_function(x, draw):
    return x.batched(lambda g, noise: getattr(noise, draw)(*g.shape[1:]), x.grad, x.noise())


def in_stack(x):
    return x.batched(lambda g, noise: noise.normal(*g.shape[1:]), x.grad, x.noise(), stack=True)


def between_steps(x):
    drawn = x.matrix_state("drawn", x.shape, initial=torch.randn)
    x.between_steps(lambda noise: noise.normal(*SHAPE), x.noise(), into=drawn, when=lambda n: True)
    return x.batched(lambda g, drawn: drawn, x.grad, drawn)


# Each makes the weight its noise.
RULES = {
    "normal": lambda x: x.normal(),
    "uniform": lambda x: x.uniform(),
    "two draws": lambda x: (x.normal() - x.normal()) * 0.5**0.5,
    "normal in a function": lambda x: in_function(x, "normal"),
    "uniform in a function": lambda x: in_function(x, "uniform"),
    "in a stack": in_stack,
    "between steps": between_steps,
}
