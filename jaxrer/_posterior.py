"""Draws from P, given its weights."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._devices import replicated
from jaxrer._threefry import unrolled
from jaxrer._tuning import evenly_shared

# Each level of the tree uses about one of a random number's 23 bits.
_LEVELS_PER_COIN = 6


@partial(jax.jit, static_argnames=("num_samples", "axis", "axis_name"))
def draw_indices(key: Array, weights: Array, num_samples: int, axis: int, axis_name: Any) -> Array:
    """Indices drawn in proportion to the weights, which replace them along the sample axis."""
    weights = jnp.moveaxis(replicated(weights), axis, -1)
    if axis_name is None:
        return jnp.moveaxis(_descend(key, weights, num_samples), -1, axis)
    # All devices agree on who serves each draw, since they share the key.
    device_key, model_key = jax.random.split(key)
    device_masses = lax.all_gather(weights.sum(-1), axis_name, axis=weights.ndim - 1)
    device = lax.axis_index(axis_name)
    serves = _descend(device_key, device_masses, num_samples) == device
    indices = device * weights.shape[-1] + _descend(model_key, weights, num_samples)
    return jnp.moveaxis(lax.psum(jnp.where(serves, indices, 0), axis_name), -1, axis)


def _descend(key: Array, weights: Array, num_samples: int) -> Array:
    """Walks down a tree of pairwise sums. A float32 cumulative sum would skip light models."""
    indices = jnp.zeros_like(weights, jnp.int32, shape=(*weights.shape[:-1], num_samples))
    levels: list[Array] = []
    while weights.shape[-1] > 1:
        weights = jnp.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, weights.shape[-1] % 2)])
        left, right = weights[..., ::2], weights[..., 1::2]
        weights = left + right
        levels.insert(0, jnp.where(left == 0, 1, right / weights))
    if not levels:
        return indices

    chances_of_right = jnp.concatenate(levels, -1)
    starts = jnp.cumsum(jnp.array([0] + [level.shape[-1] for level in levels], jnp.int32))
    num_coins = math.ceil(len(levels) / _LEVELS_PER_COIN)
    coins = jax.random.uniform(unrolled(key), (num_coins, *indices.shape), weights.dtype)
    spare = [(0, 0)] * (weights.ndim - 1) + [(0, evenly_shared(num_samples) - num_samples)]
    indices, coins = jnp.pad(indices, spare), jnp.pad(coins, [(0, 0), *spare])

    def step(depth: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        indices, coin = state
        coin = jnp.where(depth % _LEVELS_PER_COIN == 0, coins[depth // _LEVELS_PER_COIN], coin)
        nodes = starts[depth] + indices
        chance = jnp.take_along_axis(chances_of_right, nodes, -1, mode="clip")
        is_right = coin < chance
        # Where the coin fell within the chosen side is uniform again.
        coin = jnp.where(is_right, coin, coin - chance) / jnp.where(is_right, chance, 1 - chance)
        coin = jnp.minimum(coin, 1 - jnp.finfo(coin.dtype).epsneg)
        return 2 * indices + is_right.astype(indices.dtype), coin

    start = indices, jnp.zeros_like(indices, coins.dtype)
    return lax.fori_loop(0, len(levels), step, start)[0][..., :num_samples]
