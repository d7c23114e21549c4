"""Soft actor-critic (Haarnoja et al., arXiv:1812.05905) on Gymnasium's Pendulum.

Three optimizers and the update of the target networks are one CUDA graph. A CPU rehearses it.
"""

import copy

import gymnasium as gym
import torch
from torch import nn

import compiled_optim as co


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def build(device, adam=co.Adam):
    actor = network(3, 2).to(device)
    critics = nn.ModuleList([network(4, 1), network(4, 1)]).to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=device, requires_grad=True)
    actor_optimizer = adam(actor.parameters(), lr=1e-3)
    critic_optimizer = adam(critics.parameters(), lr=1e-3)
    alpha_optimizer = adam([log_alpha], lr=1e-3)

    def act(state):
        mean, log_std = actor(state).chunk(2, -1)
        policy = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        action = (raw := policy.rsample()).tanh()
        return action, policy.log_prob(raw) - (1 - action.square() + 1e-6).log()

    def values(networks, state, action):
        return torch.stack([each(torch.cat([state, action], 1)) for each in networks])

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    def update(state, action, reward, after):
        alpha = log_alpha.detach().exp()
        with torch.no_grad():
            next_action, log_prob = act(after)
            goal = reward + 0.99 * (values(targets, after, next_action).amin(0) - alpha * log_prob)
        error = values(critics, state, action) - goal
        critic_loss = descend(critic_optimizer, error.square().mean())

        action, log_prob = act(state)
        cost = alpha * log_prob - values(critics, state, action).amin(0)
        actor_loss = descend(actor_optimizer, cost.mean())
        descend(alpha_optimizer, log_alpha * (1 - log_prob.detach()).mean())

        with torch.no_grad():
            for target, critic in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(critic, 0.005)
        return critic_loss, actor_loss

    return update, act


def main(device, steps=8000, graphed=True):
    torch.manual_seed(0)
    update, act = build(device)
    if graphed:
        update = co.graphed(update, rehearse=True)
    env, memory, losses = gym.make("Pendulum-v1"), torch.zeros(steps, 8, device=device), []
    state = torch.as_tensor(env.reset(seed=0)[0], device=device)
    for step in range(steps):
        with torch.no_grad():
            action = act(state)[0]
        after, reward, _, is_over, _ = env.step(2 * action.cpu().numpy())
        reward, after = state.new_tensor([reward]), state.new_tensor(after)
        memory[step], state = torch.cat([state, action, reward, after]), after
        if is_over:
            print(f"step {step + 1:4}  return {memory[step - 199 : step + 1, 4].sum():.0f}")
            state = state.new_tensor(env.reset()[0])
        if step >= 200:
            batch = memory[torch.randint(step + 1, (256,), device=device)]
            losses.append(update(*batch.split([3, 1, 1, 3], 1)))
    return losses


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
