"""Chandrupatla's bracketing root finder, for a batch of equations at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_MAX_STEPS = 200


class _State(NamedTuple):
    newest: Array
    opposite: Array
    at_newest: Array
    at_opposite: Array
    fraction: Array
    running: Array


def find_sign_change(
    function: Callable[[Array], Array], low: Array, high: Array, run: Array
) -> Array:
    """Where an elementwise function, negative at `low` and positive at `high`, crosses zero.

    It may be infinite near the ends, and returns exactly zero to accept a point early. Rows where
    `run` is false are left at `low`.
    """
    eps = jnp.finfo(low.dtype).eps

    def step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        old, count = carry
        x = old.newest + old.fraction * (old.opposite - old.newest)
        f = function(x)
        same_side = jnp.sign(f) == jnp.sign(old.at_newest)
        ends = jnp.stack([old.newest, old.at_newest]), jnp.stack([old.opposite, old.at_opposite])
        x_kept, f_kept = jnp.where(same_side[None], ends[1], ends[0])
        x_lost, f_lost = jnp.where(same_side[None], ends[0], ends[1])

        # Inverse quadratic interpolation if the three points lie on a monotone parabola.
        along, rise = (x - x_kept) / (x_lost - x_kept), (f - f_kept) / (f_lost - f_kept)
        is_monotone = (rise**2 < along) & ((1 - rise) ** 2 < 1 - along)
        interpolated = f / (f_kept - f) * f_lost / (f_kept - f_lost) + (
            (x_lost - x) / (x_kept - x) * f / (f_lost - f) * f_kept / (f_lost - f_kept)
        )
        margin = eps * jnp.maximum(jnp.abs(x), 1) / jnp.abs(x_kept - x)
        fraction = jnp.clip(jnp.where(is_monotone, interpolated, 0.5), margin, 1 - margin)

        new = _State(x, x_kept, f, f_kept, fraction, (jnp.abs(f) > 0) & (margin < 0.5))
        return jax.tree.map(lambda a, b: jnp.where(old.running, a, b), new, old), count + 1

    infinite = jnp.full_like(low, jnp.inf)
    start = _State(low, high, -infinite, infinite, jnp.full_like(low, 0.5), run)
    final, _ = lax.while_loop(
        lambda carry: carry[0].running.any() & (carry[1] < _MAX_STEPS), step, (start, jnp.int32(0))
    )
    is_closer = jnp.abs(final.at_newest) <= jnp.abs(final.at_opposite)
    return jnp.where(is_closer, final.newest, final.opposite)
