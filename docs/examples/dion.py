"""A rule whose matrix state starts at random: Dion (Ahn et al., arXiv:2504.05295), for one process.

One power iteration a step finds the momentum's leading directions. The weight steps along them,
and what they leave out stays in the momentum. Tensors that are no matrices get Lion.
"""

import math

import torch

import compiled_optim as co


def dion(x: co.Step) -> torch.Tensor:
    lr, mu, m = x.hyper("lr"), x.hyper("momentum"), x.state("momentum_buffer")
    if x.ndim == 2:
        rows, columns = x.shape
        rank = math.ceil(x.option("rank_fraction") * min(rows, columns))
        q = x.matrix_state("Q", (columns, rank), initial=torch.randn)
        b = m + x.grad
        direction, captured = x.batched(power_iteration, b, q, results=2, into=q)
        x.store(momentum_buffer=b - (1 - mu) * captured)
        update = (x.size("column") / x.size("row")).sqrt() * direction
    else:
        x.store(momentum_buffer=0.99 * m + 0.01 * x.grad)
        update = (0.9 * m + 0.1 * x.grad).sign()
    return x.weight - lr * (update + x.hyper("weight_decay") * x.weight)


def power_iteration(b, q):
    """The orthonormal direction P·Qᵀ, the part P·Rᵀ of b that it stands for, and the new Q."""
    p = torch.linalg.qr(b @ q).Q
    r = b.mT @ p
    lengths = torch.linalg.vector_norm(r, dim=1, keepdim=True)
    unit = r / (lengths + 1e-8)
    # A column of zeros would stay one for ever, so a gradient of zeros leaves Q as it was.
    return p @ unit.mT, p @ r.mT, torch.where(lengths > 0, unit, q)


class Dion(co.RuleOptimizer):
    def __init__(
        self, params, lr=0.01, momentum=0.95, weight_decay=0.01, rank_fraction=1.0, **extras
    ):
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, dion, defaults | {"rank_fraction": rank_fraction}, **extras)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 8), torch.randn(64, 8)
    optimizer = Dion(model.parameters(), lr=0.05, rank_fraction=0.5)
    for step in range(161):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.cumsum(1)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
