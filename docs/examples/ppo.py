"""PPO (Schulman et al., arXiv:1707.06347) on Gymnasium's CartPole, until it balances.

Acting and the whole update are each one compiled graph, on a CPU as well as on a GPU.
"""

from functools import partial

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

import compiled_optim as co

ENVS, STEPS, ROLLOUTS = 32, 32, 100
DISCOUNT, DECAY = 0.98, 0.8
compiled = partial(co.graphed, compile=True)


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def build(device, adam=co.Adam):
    actor, critic = network(2).to(device), network(1).to(device)
    params = [*actor.parameters(), *critic.parameters()]
    optimizer = adam(params, lr=3e-3)

    @torch.no_grad()
    def act(state):
        policy = Categorical(logits=actor(state), validate_args=False)
        action = policy.sample()
        return action, policy.log_prob(action)

    def update(states, actions, old_log_probs, advantages, returns, entropy_weight):
        policy = Categorical(logits=actor(states), validate_args=False)
        log_ratio = policy.log_prob(actions) - old_log_probs
        ratio = log_ratio.exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        value_loss = (critic(states).squeeze(1) - returns).square().mean()
        optimizer.zero_grad()
        (0.5 * value_loss - gain - entropy_weight * policy.entropy().mean()).backward()
        nn.utils.clip_grad_norm_(params, 0.5)
        optimizer.step()
        return {"kl": (ratio - 1 - log_ratio).mean(), "value_loss": value_loss}

    return update, act, actor, critic, optimizer


@torch.no_grad()
def experience(act, critic, device):
    """Yield the batch of one rollout after another, with generalised advantage estimates."""
    envs = gym.make_vec("CartPole-v1", ENVS)
    state = torch.as_tensor(envs.reset(seed=0)[0], device=device)
    was_live = torch.ones(1, ENVS, dtype=torch.bool, device=device)
    while True:
        rows = []
        for _ in range(STEPS):
            action, log_prob = act(state)
            outcome = envs.step(action.cpu().numpy())[:4]
            after, reward, fell, timed_out = (torch.as_tensor(x, device=device) for x in outcome)
            rows.append((state, action, log_prob, after, reward, fell, timed_out))
            state = after
        columns = map(torch.stack, zip(*rows, strict=True))
        states, actions, log_probs, afters, rewards, fell, timed_out = columns
        # The step after an episode's end only resets it, and is left out of the batch.
        live, was_live = torch.cat([was_live, ~(fell | timed_out)]).split([STEPS, 1])
        values = critic(states).squeeze(2)
        targets = 0.1 * rewards.float() + DISCOUNT * critic(afters).squeeze(2) * ~fell
        advantages = (targets - values) * live
        for t in reversed(range(STEPS - 1)):
            advantages[t] += DISCOUNT * DECAY * advantages[t + 1] * live[t]
        yield [x[live] for x in (states, actions, log_probs, advantages, advantages + values)]


def train(device, adam, wrap, rollouts=ROLLOUTS):
    """Collect and train on one rollout after another. Yield the actor and the KL divergence."""
    update, act, actor, critic, optimizer = build(device, adam)
    update, act = wrap(update), wrap(act)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, rollouts)
    for number, batch in zip(range(rollouts), experience(act, critic, device), strict=False):
        # A number that changes this often goes in as a tensor, and needs no new capture.
        entropy_weight = torch.tensor(0.01 * (1 - number / rollouts))
        for _ in range(16):
            chosen = torch.randint(len(batch[0]), (256,), device=device)
            kl = update(*(x[chosen] for x in batch), entropy_weight)["kl"]
            if kl > 0.05:
                break
        scheduler.step()
        yield actor, kl


@torch.no_grad()
def steps_balanced(actor, device):
    """How long the best actions keep all of eight poles up, out of 500 steps."""
    envs = gym.make_vec("CartPole-v1", 8)
    state = envs.reset(seed=1)[0]
    for step in range(500):
        action = actor(torch.as_tensor(state, device=device)).argmax(1)
        state, _, fell, _, _ = envs.step(action.cpu().numpy())
        if fell.any():
            return step
    return 500


def main(device, wrap=compiled):
    torch.manual_seed(0)
    for number, (actor, kl) in enumerate(train(device, co.Adam, wrap)):
        balanced = steps_balanced(actor, device)
        print(f"rollout {number:2}  KL {kl:.4f}  balanced for {balanced} steps")
        if balanced == 500:
            break
    return balanced, actor.state_dict()


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
