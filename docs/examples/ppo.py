"""PPO (Schulman et al., arXiv:1707.06347) on Gymnasium's CartPole, until it balances.

The whole update is one CUDA graph, which returns its KL divergence. A CPU rehearses the graph.
"""

import gymnasium as gym
import torch
from torch import nn

import compiled_optim as co

ENVS, STEPS, ROLLOUTS = 32, 32, 100


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def build(device, adam=co.Adam):
    actor, critic = network(2).to(device), network(1).to(device)
    params = [*actor.parameters(), *critic.parameters()]
    optimizer = adam(params, lr=3e-3)

    def update(states, actions, old_log_probs, advantages, returns, entropy_weight):
        policy = torch.distributions.Categorical(logits=actor(states), validate_args=False)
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

    return update, actor, critic, optimizer


@torch.no_grad()
def rollouts(actor, critic, device, discount=0.98, decay=0.8):
    """Yield batches of experience, with generalised advantage estimates."""
    envs = gym.make_vec("CartPole-v1", ENVS)
    state = torch.as_tensor(envs.reset(seed=0)[0], device=device)
    # The step after an episode's end only resets it, and is left out of the batch.
    is_live = torch.ones(ENVS, dtype=torch.bool, device=device)
    while True:
        rows = []
        for _ in range(STEPS):
            policy = torch.distributions.Categorical(logits=actor(state))
            action = policy.sample()
            outcome = envs.step(action.cpu().numpy())[:4]
            after, reward, fell, timed_out = (torch.as_tensor(x, device=device) for x in outcome)
            target = 0.1 * reward.float() + discount * critic(after).squeeze(1) * ~fell
            rows.append((state, action, policy.log_prob(action), target, is_live))
            state, is_live = after, ~(fell | timed_out)
        states, actions, log_probs, targets, live = map(torch.stack, zip(*rows, strict=True))
        values = critic(states).squeeze(2)
        advantages = (targets - values) * live
        for t in reversed(range(STEPS - 1)):
            advantages[t] += discount * decay * advantages[t + 1] * live[t]
        yield [x[live] for x in (states, actions, log_probs, advantages, advantages + values)]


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


def main(device, graphed=True):
    torch.manual_seed(0)
    update, actor, critic, optimizer = build(device)
    if graphed:
        update = co.graphed(update, rehearse=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, ROLLOUTS)
    for number, batch in zip(range(ROLLOUTS), rollouts(actor, critic, device), strict=False):
        # A number that changes this often goes in as a tensor, and needs no new capture.
        entropy_weight = torch.tensor(0.01 * (1 - number / ROLLOUTS))
        for _ in range(16):
            chosen = torch.randint(len(batch[0]), (256,), device=device)
            kl = update(*(x[chosen] for x in batch), entropy_weight)["kl"]
            if kl > 0.05:
                break
        scheduler.step()
        balanced = steps_balanced(actor, device)
        print(f"rollout {number:2}  KL {kl:.4f}  balanced for {balanced} steps")
        if balanced == 500:
            break
    return balanced, actor.state_dict()


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
