"""Standard normal noise for a model, in the form that the CPU draws fastest for many models."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._devices import num_devices
from jaxrer._fusion import written
from jaxrer._threefry import unrolled

# The CPU vectorises along the last axis, unless that is short enough to unroll.
_UNROLLED_UP_TO = 2


def standard_normal(key: Array, model: Any) -> Any:
    """A pytree like `model`. A single leaf gets `jax.random.normal` of the key itself."""
    key, (leaves, structure) = unrolled(key), jax.tree.flatten(model)
    keys = [key] if len(leaves) == 1 else jax.random.split(key, len(leaves))
    return jax.tree.unflatten(structure, map(_normal_like, keys, leaves))


def _normal_like(key: Array, leaf: Any) -> Array:
    shape = jnp.shape(leaf)
    noise = jax.random.normal(key, shape, jnp.result_type(leaf, float))
    return _as_one_row(noise) if shape and shape[-1] > _UNROLLED_UP_TO else noise


@jax.custom_batching.custom_vmap
def _as_one_row(noise: Array) -> Array:
    """The same values. Under `vmap` they are computed as one long row, several times as fast."""
    return noise


@_as_one_row.def_vmap
def _as_one_row_under_vmap(size: int, is_mapped: Any, noise: Array) -> tuple[Array, bool]:
    def written_flat(noise: Array) -> Array:
        return written(noise.ravel()).reshape(noise.shape)

    if num_devices(noise) > 1:
        return noise, True
    return lax.platform_dependent(noise, cpu=written_flat, default=lambda noise: noise), True
