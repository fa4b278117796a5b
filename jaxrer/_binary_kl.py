"""The upper inverse of kl(r‖b), the divergence between two coins."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._series import exp_remainder


@jax.custom_jvp
def upper_inverse(risk: Array, limit: Array) -> Array:
    """The largest b with kl(risk‖b) ≤ limit, never rounded down. Both have one shape."""
    return jnp.minimum((risk + _excess(risk, limit)) * (1 + 2 * jnp.finfo(risk.dtype).eps), 1)


@upper_inverse.defjvp
def _implicit_rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (risk, _), (d_risk, d_limit) = primals, tangents
    bound = upper_inverse(*primals)
    is_vacuous = bound == 1
    b, r = jnp.where(is_vacuous, 0.75, bound), jnp.where(is_vacuous, 0.25, risk)
    # The slope in the risk grows as log(1/risk). A finite one at zero keeps training alive.
    r = jnp.maximum(r, jnp.finfo(r.dtype).eps * b)
    by_limit = jnp.where(is_vacuous, 0, b * (1 - b) / (b - r))
    return bound, by_limit * (d_limit + jnp.log1p((b - r) / (r * (1 - b))) * d_risk)


def _excess(risk: Array, limit: Array) -> Array:
    """b − risk, by bisection on its bit pattern, which ends on the float just above the root."""
    limits = jnp.finfo(risk.dtype)
    integer = jnp.dtype(f"int{limits.bits}")
    limit *= 1 + 16 * limits.eps  # More than the rounding in `_kl`.

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + (high - low) // 2
        is_below = _kl(risk, lax.bitcast_convert_type(middle, risk.dtype)) <= limit
        return jnp.where(is_below, middle, low), jnp.where(is_below, high, middle)

    high = lax.bitcast_convert_type(1 - risk, integer)
    _, high = lax.fori_loop(0, limits.bits - 1, halve, (jnp.zeros_like(high), high))
    return lax.bitcast_convert_type(high, risk.dtype)


def _kl(risk: Array, excess: Array) -> Array:
    """kl(risk‖risk + excess), as one term for each outcome. Neither is negative."""

    def term(chance: Array, change: Array) -> Array:
        log_ratio = jnp.log1p(change / chance)
        close, remainder = exp_remainder(log_ratio)
        far = change - jnp.where(log_ratio == jnp.inf, 0, chance * log_ratio)
        return jnp.where(change == 0, 0, jnp.where(close, chance * remainder, far))

    return term(risk, excess) + term(1 - risk, -excess)
