"""A rule of your own: AdEMAMix (Pagliardini et al., arXiv:2409.03137), without its warm-ups."""

import torch

import compiled_optim as co


def ademamix(x: co.Step) -> torch.Tensor:
    lr, (beta1, beta2, beta3), t, g = x.hyper("lr"), x.hyper("betas"), x.count(), x.grad
    fast = beta1 * x.state("fast") + (1 - beta1) * g
    slow = beta3 * x.state("slow") + (1 - beta3) * g
    square = beta2 * x.state("square") + (1 - beta2) * g * g
    x.store(fast=fast, slow=slow, square=square)

    mixed = fast / (1 - beta1**t) + x.hyper("alpha") * slow
    update = mixed / ((square / (1 - beta2**t)).sqrt() + x.hyper("eps"))
    return x.weight - lr * (update + x.hyper("weight_decay") * x.weight)


class AdEMAMix(co.RuleOptimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999, 0.9999), weight_decay=0.0, **extras):
        defaults = dict(lr=lr, betas=betas, alpha=5.0, eps=1e-8, weight_decay=weight_decay)
        super().__init__(params, ademamix, defaults, **extras)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 1), torch.randn(64, 8)
    optimizer = AdEMAMix(model.parameters(), lr=0.03)
    for step in range(121):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
