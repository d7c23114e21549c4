"""PSGD Kron for one tensor at a time, with explicit inverses.

Its noise is worked out anew in NumPy's unsigned integers, which also holds the package to it:
a change would alter how every saved run goes on.
"""

import math

import numpy as np
import torch

from tests.oracle.base import Loop, average, count, norm


def murmur(bits):
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def key_of(first, *others):
    for other in others:
        first = (first * 1_000_000_007 + other) % 2**31
    return int(murmur(np.array([first], np.uint32))[0])


def random_bits(key, count):
    return murmur(np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B1) + np.uint32(key))


def draws(place, t, shape):
    """A normal probe, and a uniform number."""
    key = key_of(key_of(0, place), t, -1)
    high, low = np.divmod(random_bits(key_of(key, 1), math.prod(shape)) ^ np.uint32(2**31), 2**20)
    radius = np.sqrt(-2 * np.log((low + 0.5) / 2**20))
    probe = torch.from_numpy(-radius * np.cos(np.pi * (high + 0.5) / 2**12))
    return probe.view(shape), int(random_bits(key_of(key, 2), 1)[0]) % 2**24 / 2**24


def along_each(x, factors):
    """A diagonal factor is the vector of its numbers."""
    for dim, q in enumerate(factors):
        rows = x.movedim(dim, -1)
        x = (rows @ q.T if q.dim() == 2 else rows * q).movedim(-1, dim)
    return x


def fitted(factors, g, probe, rate):
    a = along_each(g, factors)
    b = along_each(probe, [q.inverse().T if q.dim() == 2 else 1 / q for q in factors])
    for dim, q in enumerate(factors):
        unfolded = [x.movedim(dim, 0).reshape(len(q), -1) for x in (a, b)]
        if q.dim() == 1:
            aa, bb = ((x * x).sum(1) for x in unfolded)
            yield q - rate * (aa - bb) * q / (aa + bb).max()
        else:
            aa, bb = (x @ x.T for x in unfolded)
            total = aa + bb
            direction = total @ total[total.norm(dim=1).argmax()]
            yield q - rate * (aa - bb).triu() @ q * norm(direction) / norm(total @ direction)


class Kron(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-3, momentum=0.9, weight_decay=0.0, precond_lr=0.1)
        defaults |= dict(preconditioner_update_probability=1.0, max_size_triangular=2048)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        t, shape = count(state), p.shape or (1,)
        m = average(state, "momentum_buffer", group["momentum"], g) / (1 - group["momentum"] ** t)
        if not p.numel():
            return p
        keys = [f"Q_{dim}" for dim in range(len(shape))]
        for key, n in zip(keys, shape, strict=True):
            if key not in state:
                is_triangle = len(shape) > 1 and 1 < n <= group["max_size_triangular"]
                state[key] = (torch.eye(n) if is_triangle else torch.ones(n)).double()
        factors = [state[key] for key in keys]
        if t % math.ceil(1 / group["preconditioner_update_probability"]) == 0:
            everyone = [id(q) for own in self.param_groups for q in own["params"]]
            probe, chance = draws(everyone.index(id(p)), t, shape)
            factors = [*fitted(factors, m.reshape(shape), probe, group["precond_lr"])]
            if chance < 0.01:
                sizes = [float((q.diag() if q.dim() == 2 else q).abs().max()) for q in factors]
                mean = math.prod(sizes) ** (1 / len(sizes))
                factors = [q * mean / size for q, size in zip(factors, sizes, strict=True)]
            state.update(zip(keys, factors, strict=True))
        squares = [q.T @ q if q.dim() == 2 else q * q for q in factors]
        u = along_each(m.reshape(shape), squares).reshape(p.shape)
        u = u * min(1.1 / (norm(u) / math.sqrt(u.numel()) + 1e-8), 1)
        return p - group["lr"] * (u + group["weight_decay"] * p)
