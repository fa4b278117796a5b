"""MCMC moves for a population of particles: BlackJAX's kernels, tuned from the population."""

from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from jax import Array, lax

_LEAPFROG_STEPS = 5
# Moves end when the mean squared distance travelled is this share of that between two particles.
_DECORRELATED = 0.85
# Beyond this many parameters, a full covariance costs more than it gains.
_DENSE_UP_TO = 256


class Moved(NamedTuple):
    positions: Array
    step_size: Array
    evaluations: Array  # for each particle


def first_step_size(dim: int, *, smooth: bool) -> float:
    """The textbook scalings for a standard normal target."""
    return 0.5 * dim**-0.25 if smooth else 2.38 * dim**-0.5


def move(
    key: Array,
    log_density: Callable[[Array], Array],
    positions: Array,
    step_size: Array,
    *,
    smooth: bool,
) -> Moved:
    """Moves particles of shape (islands, size, dim) until they have forgotten where they began."""
    dim = positions.shape[-1]
    colour = _colouring(positions.reshape(-1, dim))

    # Each particle travels in whitened coordinates, from an origin of its own.
    def kernel(origin: Array, size: Array) -> Any:
        def whitened(offset: Array) -> Array:
            return log_density(origin + colour(offset))

        if smooth:
            return blackjax.hmc(whitened, size, jnp.ones_like(origin), _LEAPFROG_STEPS)
        return blackjax.additive_step_random_walk.normal_random_walk(whitened, size)

    def for_each(function: Callable[..., Any], *args: Any) -> Any:
        return lax.map(lambda island: jax.vmap(function)(*island), args)

    def sweep(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        states, step_size, count = carry

        def step(key: Array, origin: Array, state: Any) -> tuple[Any, Array]:
            size_key, step_key = jax.random.split(key)
            # A fixed trajectory length can return to where it started.
            size = step_size * jax.random.uniform(size_key, (), origin.dtype, 0.5, 1.5)
            state, info = kernel(origin, size).step(step_key, state)
            return state, info.is_accepted

        keys = jax.random.split(jax.random.fold_in(key, count), positions.shape[:2])
        states, accepted = for_each(step, keys, positions, states)
        surplus = accepted.mean(dtype=step_size.dtype) - (0.8 if smooth else 0.25)
        return states, jnp.minimum(step_size * jnp.exp(surplus), 0.5 if smooth else 3), count + 1

    def is_correlated(carry: tuple[Any, Array, Array]) -> Array:
        states, _, count = carry
        least, most = (3, 30) if smooth else (10, 50 + 10 * dim)
        return (count < least) | (jnp.mean(states.position**2) < 2 * _DECORRELATED) & (count < most)

    states = for_each(lambda x: kernel(x, step_size).init(jnp.zeros_like(x)), positions)
    states, step_size, count = lax.while_loop(
        is_correlated, sweep, (states, step_size, jnp.int32(0))
    )
    moved = positions + jax.vmap(jax.vmap(colour))(states.position)
    return Moved(moved, step_size, 1 + count * (_LEAPFROG_STEPS if smooth else 1))


def _colouring(points: Array) -> Callable[[Array], Array]:
    """The linear map from white noise to the points' covariance."""
    size, dim = points.shape
    scale = points.std(0)
    if dim > _DENSE_UP_TO:
        return lambda offset: scale * offset
    standard = (points - points.mean(0, keepdims=True)) / jnp.where(scale > 0, scale, 1)[None]
    cross = jnp.matmul(standard.T, standard, precision="highest") / size * (1 - jnp.eye(dim))
    # Schäfer–Strimmer shrinkage. Fitting the particles' own noise would bias them.
    noise = jnp.sum((1 - cross**2) ** 2 * (1 - jnp.eye(dim))) / (size / 2)
    kept = jnp.clip(1 - noise / (jnp.sum(cross**2) + 1e-30), 0, 1 - 1e-4)
    root = scale[:, None] * jnp.linalg.cholesky(jnp.eye(dim) + kept * cross).astype(points.dtype)
    return lambda offset: jnp.matmul(root, offset, precision="highest")
