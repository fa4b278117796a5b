"""Draws from P, given its weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._devices import replicated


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
    levels = []
    while weights.shape[-1] > 1:
        weights = jnp.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, weights.shape[-1] % 2)])
        left, right = weights[..., ::2], weights[..., 1::2]
        weights = left + right
        levels.append(jnp.where(left == 0, 1, right / weights))

    indices = jnp.zeros((*weights.shape[:-1], num_samples), jnp.int32)
    coins = jax.random.uniform(key, (len(levels), *indices.shape), weights.dtype)
    for coin, chance_of_right in zip(coins, reversed(levels), strict=True):
        indices = 2 * indices + (coin < jnp.take_along_axis(chance_of_right, indices, -1))
    return indices
