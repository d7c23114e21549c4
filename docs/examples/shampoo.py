"""A rule with matrix state: Shampoo (Gupta et al., arXiv:1802.09568), grafted onto Adam's step
length as in Shi et al., arXiv:2309.06497. Dimensions are neither merged nor cut into blocks."""

import torch

import compiled_optim as co


def shampoo(x: co.Step) -> torch.Tensor:
    lr, (beta1, beta2), t, g = x.hyper("lr"), x.hyper("betas"), x.count(), x.grad
    m = beta1 * x.state("exp_avg") + (1 - beta1) * g
    v = beta2 * x.state("exp_avg_sq") + (1 - beta2) * g * g
    x.store(exp_avg=m, exp_avg_sq=v)
    m, correction = m / (1 - beta1**t), 1 - beta2**t
    update = adam = m / ((v / correction).sqrt() + 1e-10)

    def accumulate(g, factors):
        beta2 = x.hyper("betas")[1]
        unfolded = (g.movedim(dim, 1).flatten(2) for dim in range(1, g.ndim))
        return [c.lerp_(u @ u.mT, 1 - beta2) for c, u in zip(factors, unfolded, strict=True)]

    def inverse_roots(factors, correction):
        for factor in factors:
            values, vectors = torch.linalg.eigh(factor / correction)
            values = values - values.amin(-1, keepdim=True).clamp(max=0) + x.hyper("epsilon")
            yield vectors * values[:, None] ** (-1 / (2 * len(factors))) @ vectors.mT

    if x.ndim > 1:
        factors = [x.matrix_state(f"factor_{i}", (n, n)) for i, n in enumerate(x.shape)]
        roots = [x.matrix_state(f"root_{i}", (n, n)) for i, n in enumerate(x.shape)]
        period = x.option("precondition_frequency")
        x.batched(accumulate, g, factors, results=0, into=factors)
        x.batched(
            *(inverse_roots, factors, correction),
            results=0,
            into=roots,
            when=lambda step: step % period == 0,
            shared=True,
        )
        direction = x.batched(precondition, m, roots)
        # The roots are 0 until they are first computed.
        length = x.norm(direction)
        update = torch.where(length > 0, direction * (x.norm(adam) / (length + 1e-16)), adam)
    return x.weight - lr * (update + x.hyper("weight_decay") * x.weight)


def precondition(m, roots):
    for root in roots:  # each turn moves the first dimension to the end
        m = (m.flatten(2).mT @ root).unflatten(1, m.shape[2:])
    return m


class Shampoo(co.RuleOptimizer):
    def __init__(
        self,
        params,
        lr=1e-2,
        betas=(0.9, 0.99),
        epsilon=1e-12,
        weight_decay=0.0,
        precondition_frequency=10,
        **extras,
    ):
        defaults = dict(lr=lr, betas=betas, epsilon=epsilon, weight_decay=weight_decay)
        defaults["precondition_frequency"] = precondition_frequency
        super().__init__(params, shampoo, defaults, **extras)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 8), torch.randn(64, 8)
    optimizer = Shampoo(model.parameters(), lr=0.03)
    for step in range(121):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.cumsum(1)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
