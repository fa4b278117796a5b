"""Expectations under P, and draws from it, given its weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._devices import replicated
from jaxrer._inputs import along_axis, broadcasts
from jaxrer._sample import Sample


def weighted_sum(sample: Sample, weights: Array, values: Array) -> Array:
    """Σ p·values over the sample, with the batch axes first and the values' own axes after."""
    values = _aligned(values, weights.shape, sample.axis)
    position = weights.ndim + sample.axis
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    # A model without weight may hold anything, NaN included.
    total = jnp.sum(weights * jnp.where(weights == 0, 0, values), axis=position)
    return total if sample.axis_name is None else lax.psum(total, sample.axis_name)


def _aligned(values: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Gives values the leading axes of the risks."""
    leading, size = values.shape[: len(shape)], shape[axis]
    if broadcasts(leading, shape) and leading[axis] == size:
        return values
    if values.shape[:1] == (size,):
        leading = along_axis(jnp.empty(size), len(shape), axis).shape
        return values.reshape(leading + values.shape[1:])
    raise ValueError(
        f"`values` has a leaf of shape {values.shape}. Start its shape with that of the risks, "
        f"{shape}, or with one axis for the {size} models."
    )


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
