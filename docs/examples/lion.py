"""A rule of your own: Lion (Chen et al., arXiv:2302.06675)."""

import torch

import compiled_optim as co


def lion(x: co.Step) -> torch.Tensor:
    lr, (beta1, beta2) = x.hyper("lr"), x.hyper("betas")
    m = x.state("exp_avg")
    x.store(exp_avg=beta2 * m + (1 - beta2) * x.grad)
    direction = (beta1 * m + (1 - beta1) * x.grad).sign()
    return x.weight - lr * (direction + x.hyper("weight_decay") * x.weight)


class Lion(co.RuleOptimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, **extras):
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay)
        super().__init__(params, lion, defaults, **extras)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 1), torch.randn(64, 8)
    optimizer = Lion(model.parameters(), lr=0.01)
    for step in range(121):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
