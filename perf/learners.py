"""Four whole updates as their users write them: PPO, SAC at two widths, and a small transformer.

`compile_loss` wraps the parts that torch.compile can take, which are the forward passes.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

Wrap = Callable[[Callable], Callable]
# An update, and a function that draws a batch for it.
Learner = tuple[Callable[..., Tensor], Callable[[], list[Tensor]]]


def perceptron(inputs: int, width: int, outputs: int, activation: type = nn.ReLU) -> nn.Module:
    hidden = [nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, limit: float | None = None) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    if limit is not None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit)
    optimizer.step()
    return loss.detach()


def ppo(
    device: torch.device, adam: Callable, compile_loss: Wrap, batch: int, width: int
) -> Learner:
    actor, critic = (perceptron(4, width, outputs, nn.Tanh).to(device) for outputs in (2, 1))
    optimizer = adam([*actor.parameters(), *critic.parameters()])

    @compile_loss
    def loss(
        states: Tensor, actions: Tensor, old: Tensor, gains: Tensor, returns: Tensor
    ) -> Tensor:
        policy = Categorical(logits=actor(states), validate_args=False)
        ratio = (policy.log_prob(actions) - old).exp()
        advantages = (gains - gains.mean()) / (gains.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        error = (critic(states).squeeze(1) - returns).square().mean()
        return 0.5 * error - gain - 0.01 * policy.entropy().mean()

    def draw() -> list[Tensor]:
        noise = partial(torch.randn, batch, device=device)
        return [noise(4), (noise() > 0).long(), noise() / 9 - 0.7, noise(), noise()]

    return lambda *batch: descend(optimizer, loss(*batch), limit=0.5), draw


def sac(
    device: torch.device, adam: Callable, compile_loss: Wrap, batch: int, width: int
) -> Learner:
    actor = perceptron(17, width, 12).to(device)
    critics = nn.ModuleList(perceptron(23, width, 1) for _ in range(2)).to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=device, requires_grad=True)
    optimizers = [adam(critics.parameters()), adam(actor.parameters()), adam([log_alpha])]

    def act(state: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = actor(state).chunk(2, -1)
        policy = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        action = (raw := policy.rsample()).tanh()
        log_prob = policy.log_prob(raw) - (1 - action.square() + 1e-6).log()
        return action, log_prob.sum(1, keepdim=True)

    def values(networks: nn.ModuleList, state: Tensor, action: Tensor) -> Tensor:
        return torch.stack([network(torch.cat([state, action], 1)) for network in networks])

    @compile_loss
    def critic_loss(state: Tensor, action: Tensor, reward: Tensor, after: Tensor) -> Tensor:
        with torch.no_grad():
            chosen, log_prob = act(after)
            future = values(targets, after, chosen).amin(0) - log_alpha.exp() * log_prob
        return (values(critics, state, action) - reward - 0.99 * future).square().mean()

    @compile_loss
    def actor_loss(state: Tensor) -> tuple[Tensor, Tensor]:
        chosen, log_prob = act(state)
        cost = log_alpha.detach().exp() * log_prob - values(critics, state, chosen).amin(0)
        return cost.mean(), log_prob.detach()

    def update(state: Tensor, action: Tensor, reward: Tensor, after: Tensor) -> Tensor:
        error = descend(optimizers[0], critic_loss(state, action, reward, after))
        cost, log_prob = actor_loss(state)
        descend(optimizers[1], cost)
        descend(optimizers[2], log_alpha * (6 - log_prob).mean())
        with torch.no_grad():
            for target, critic in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(critic, 0.005)
        return error

    return update, lambda: [torch.randn(batch, size, device=device) for size in (17, 6, 1, 17)]


def transformer(
    device: torch.device, adam: Callable, compile_loss: Wrap, batch: int, width: int
) -> Learner:
    options = dict(dropout=0.0, activation="gelu", batch_first=True, norm_first=True)
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(65, width), *blocks, nn.Linear(width, 65)).to(device)
    optimizer = adam(model.parameters())

    @compile_loss
    def loss(tokens: Tensor) -> Tensor:
        logits = model(tokens[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def draw() -> list[Tensor]:
        return [torch.randint(65, (batch, 65), device=device)]

    return lambda tokens: descend(optimizer, loss(tokens), limit=1.0), draw


LEARNERS = {
    "ppo-64": partial(ppo, batch=64, width=64),
    "sac-64": partial(sac, batch=256, width=64),
    "sac-256": partial(sac, batch=256, width=256),
    "transformer": partial(transformer, batch=12, width=128),
}
