"""The tail of the exponential series, for differences that would otherwise cancel."""

import math

import jax.numpy as jnp
from jax import Array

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
