"""The PPO update of `learners.py` in JAX, with optax, as one jitted function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax


def _perceptron(key: jax.Array, sizes: list[int]) -> list[tuple[jax.Array, jax.Array]]:
    shapes = zip(jax.random.split(key, 3), sizes, sizes[1:], strict=False)
    return [(jax.random.normal(k, (n, m)) / n**0.5, jnp.zeros(m)) for k, n, m in shapes]


def _apply(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _loss(params, states, actions, old, gains, returns) -> jax.Array:
    log_probs = jax.nn.log_softmax(_apply(params[0], states))
    ratio = jnp.exp(jnp.take_along_axis(log_probs, actions[:, None], 1)[:, 0] - old)
    advantages = (gains - gains.mean()) / (gains.std(ddof=1) + 1e-8)
    gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()
    error = jnp.square(_apply(params[1], states)[:, 0] - returns).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(1).mean()
    return 0.5 * error - gain - 0.01 * entropy


def ppo(width: int) -> Callable[..., jax.Array]:
    """It takes a batch of JAX's arrays. Its result is ready only when asked for."""
    keys = jax.random.split(jax.random.key(0))
    params = [_perceptron(key, [4, width, width, n]) for key, n in zip(keys, (2, 1), strict=True)]
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3))
    state = params, optimizer.init(params)

    def step(state, *batch):
        loss, grads = jax.value_and_grad(_loss)(state[0], *batch)
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    jitted = jax.jit(step, donate_argnums=0)

    def update(*batch: jax.Array) -> jax.Array:
        nonlocal state
        state, loss = jitted(state, *batch)
        return loss

    return update
