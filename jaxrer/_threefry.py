"""JAX's default random numbers, bit for bit, from a hash that the CPU runs several times as fast.

JAX keeps the rounds of Threefry-2x32 (Salmon et al., 2011) in a loop on the CPU, and has no switch
for that. Each turn then goes through memory. Written out, the rounds are one kernel.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl, threefry_prng_impl

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def unrolled(key: Array) -> Array:
    """A key that gives the same numbers. Some samplers refuse it, so it must not reach a user."""
    if jax.random.key_impl(key) != "threefry2x32" or not jax.threefry_partitionable.value:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_UNROLLED)


def fold_in(key: Array, index: Array) -> Array:
    """`jax.random.fold_in`."""
    data = jax.random.key_data(jax.random.fold_in(unrolled(key), index))
    is_raw = key.dtype == np.uint32
    return data if is_raw else jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def _hash(key: Array, counter: Array | int) -> tuple[Array, Array]:
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    x, y = schedule[0], counter + schedule[1]
    for turn in range(1, 6):
        for shift in _ROTATIONS[1 - turn % 2]:
            x += y
            y = x ^ (y << shift | y >> 32 - shift)
        x, y = x + schedule[turn % 3], y + (schedule[(turn + 1) % 3] + turn)
    return x, y


def _positions(shape: tuple[int, ...]) -> Array:
    """Each element's flat index, without a reshape, which could not be sharded."""
    positions = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        positions = positions * np.uint32(size) + lax.broadcasted_iota(np.uint32, shape, axis)
    return positions


def _random_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    if math.prod(shape) >= 2**32:
        return threefry_prng_impl.random_bits(key, width, shape)
    x, y = (half.astype(f"uint{width}") for half in _hash(key, _positions(shape)))
    return x << 32 | y if width == 64 else x ^ y


_UNROLLED = define_prng_impl(
    key_shape=threefry_prng_impl.key_shape,
    seed=threefry_prng_impl.seed,
    split=lambda key, shape: jnp.stack(_hash(key, _positions(shape)), -1),
    random_bits=_random_bits,
    fold_in=lambda key, data: jnp.stack(_hash(key, data)),
    name="unrolled_threefry2x32",
    tag="unrolled",
)
