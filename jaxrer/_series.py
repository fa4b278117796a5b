"""Exponentials and logarithms, in forms that keep the digits of a small argument."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Beyond this, e^t − 1 − t loses no more than five bits when it is computed as written.
_RADIUS = 0.25


def exp_remainder(t: Array) -> tuple[Array, Array]:
    """Where t is close enough to zero to need the series, and e^t − 1 − t there."""
    close = jnp.abs(t) < _RADIUS
    t = jnp.where(close, t, 0)
    last_power = 12 if t.dtype == jnp.float64 else 6
    total = t / math.factorial(last_power)
    for power in range(last_power - 1, 1, -1):
        total = (total + 1 / math.factorial(power)) * t
    return close, total * t


def sum_of_log1p(u: Array, axis: int | None = None) -> Array:
    """Σ log(1 + u) along a short axis, if any, by one logarithm. The product may overflow."""
    if axis is None:
        return jnp.log1p(u)

    def multiply(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] * right[0], left[1] + right[1] + left[1] * right[1]

    # The growth is the product less one. It keeps more digits, unless a factor is small.
    factors = 1 + u, jnp.where(u > -_RADIUS, u, jnp.nan)
    identities = np.ones((), u.dtype), np.zeros((), u.dtype)
    product, growth = lax.reduce(factors, identities, multiply, [axis])
    return jnp.log(product) + jnp.where(growth < 1, (growth - (product - 1)) / product, 0)
