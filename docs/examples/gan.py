"""A GAN (Goodfellow et al., arXiv:1406.2661) that learns to draw points on a circle.

Both players step in one CUDA graph, and share the generator's pass. A CPU rehearses the graph.
"""

import torch
from torch import nn
from torch.nn.functional import normalize, softplus

import compiled_optim as co


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def build(device, adam=co.Adam):
    generator, critic = network(8, 2).to(device), network(2, 1).to(device)
    generator_optimizer = adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    critic_optimizer = adam(critic.parameters(), lr=4e-3, betas=(0.5, 0.999))

    def update(real):
        fake = generator(torch.randn(len(real), 8, device=device))

        critic_optimizer.zero_grad()
        (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean().backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()
        return fake

    return update


def main(device, steps=1000, graphed=True):
    torch.manual_seed(0)
    update = build(device)
    if graphed:
        update = co.graphed(update, rehearse=True)
    for step in range(1, steps + 1):
        fake = update(2 * normalize(torch.randn(256, 2, device=device)))
        if step % 100 == 0:
            print(
                f"step {step:4}  distance to the circle {(fake.norm(dim=1) - 2).abs().mean():.2f}"
            )
    return fake


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
