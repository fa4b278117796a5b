"""The upper inverse of kl(r‖b), the divergence between two coins."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._series import exp_remainder

# Enough for float64.
_STEPS = 6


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
    """b − risk, by Newton's method in t = log((1 − risk)/(1 − b)).

    The divergence is convex in t, so from a start above the root every step stays above it.
    """
    limits = jnp.finfo(risk.dtype)
    # The margin is more than the rounding in a step. Long before the cap, b rounds to one.
    limit = jnp.clip(limit * (1 + 16 * limits.eps), limits.tiny, 1e3)
    rest = jnp.maximum(1 - risk, limits.eps**2)

    def step(_: int, t: Array) -> Array:
        excess = -rest * jnp.expm1(-t)
        # One term for each outcome. Neither is negative, so they do not cancel.
        kl = _term(risk, excess, jnp.log1p(excess / risk)) + _term(rest, -excess, -t)
        return t - (kl - limit) * (1 + risk / excess)

    # Either term alone bounds the root, and the tighter bound is within a factor of two.
    by_risk = -jnp.log1p(-jnp.minimum((limit + jnp.sqrt(limit * (limit + 2 * risk))) / rest, 1))
    by_rest = limit / rest + jnp.sqrt(2 * limit / rest)
    t = lax.fori_loop(0, _STEPS, step, jnp.minimum(by_risk, by_rest))
    return -rest * jnp.expm1(-t)


def _term(chance: Array, change: Array, log_ratio: Array) -> Array:
    """change − chance·log_ratio, where log_ratio = log(1 + change/chance)."""
    close, remainder = exp_remainder(log_ratio)
    far = change - jnp.where(log_ratio == jnp.inf, 0, chance * log_ratio)
    return jnp.where(close, chance * remainder, far)
