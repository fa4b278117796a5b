"""What a careful user would write without jaxrer.

Each Type-II peer is shifted by the minimum, solves the harmonic-mean equation from the lower bound
λ·Q(best), and takes its gradient from the envelope theorem. For the objective alone, which is
stationary at the root, it stops early.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

ROUGH, FINE = 1e-3, 1e-5


class Shifted(NamedTuple):
    """L − min L, with +inf for removed models, and q: one number for each row if possible."""

    min_risk: Any
    excess: Any
    q: Any

    def mean(self, values: Any) -> Any:
        if self.q.shape[-1] == 1:
            return self.q * values.sum(-1, keepdims=True)
        return (self.q * values).sum(-1, keepdims=True)

    def lower_bound(self, lam: Any) -> Any:
        return lam * self.mean((self.excess == 0).astype(self.excess.dtype))

    def residual(self, gap: Any, lam: Any) -> Any:
        return 1 / (lam * self.mean(1 / (gap + self.excess))) - 1


def shifted(xp: ModuleType, risks: Any, log_q: Any = None, where: Any = None) -> Shifted:
    q = xp.full((*risks.shape[:-1], 1), 1 / risks.shape[-1], risks.dtype)
    if where is not None:
        risks = xp.where(where, risks, np.inf)
        q = 1 / where.sum(-1, keepdims=True).astype(risks.dtype)
    if log_q is not None:
        q = xp.exp(log_q - log_q.max(-1, keepdims=True))
        q = q / q.sum(-1, keepdims=True)
    min_risk = risks.min(-1, keepdims=True)
    min_risk = lax.stop_gradient(min_risk) if xp is jnp else min_risk
    return Shifted(min_risk, risks - min_risk, q)


def while_loop_newton(sample: Shifted, lam: Array, tolerance: float) -> Array:
    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        gap, _, count = state
        inverse = 1 / (gap + sample.excess)
        first, second = sample.mean(inverse), sample.mean(inverse * inverse)
        return gap + (lam * first - 1) * first / second, lam * first - 1, count + 1

    start = sample.lower_bound(lam)
    return lax.while_loop(
        lambda state: (state[1] > tolerance).any() & (state[2] < 100),
        step,
        (start, jnp.ones_like(start), 0),
    )[0]


def optimistix_newton(sample: Shifted, lam: Array, tolerance: float) -> Array:
    import optimistix

    if sample.excess.ndim > 1:
        return jax.vmap(lambda row: optimistix_newton(row, lam, tolerance))(sample)
    solver = optimistix.Newton(rtol=tolerance, atol=tolerance)
    return optimistix.root_find(
        lambda gap, _: sample.residual(gap, lam), solver, sample.lower_bound(lam), throw=False
    ).value


def bisection(sample: Shifted, lam: Array, tolerance: float) -> Array:
    def halve(bracket: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        low, high = bracket
        middle = (low + high) / 2
        is_low = sample.residual(middle, lam) < 0
        return (jnp.where(is_low, middle, low), jnp.where(is_low, high, middle)), None

    low = sample.lower_bound(lam)
    (low, high), _ = lax.scan(halve, (low, jnp.full_like(low, lam)), length=30)
    return (low + high) / 2


def brentq(sample: Shifted, lam: np.float32, tolerance: float) -> np.float32:
    import scipy.optimize

    def residual(gap: float) -> float:
        return sample.residual(np.float32(gap), lam).item()

    low = 0.999 * sample.lower_bound(lam).item()
    return np.float32(scipy.optimize.brentq(residual, low, lam, xtol=1e-30, rtol=tolerance))


def root(find_gap: Callable[..., Any], sample: Shifted, lam: Any, tolerance: float) -> Any:
    if find_gap is brentq:
        return brentq(sample, lam, tolerance)
    return lax.stop_gradient(find_gap(*lax.stop_gradient((sample, lam)), tolerance))


def type2_objective(
    find_gap: Callable[..., Any], tolerance: float, risks: Any, lam: Any, **options: Any
) -> Any:
    xp = np if find_gap is brentq else jnp
    sample = shifted(xp, risks, **options)
    gap = root(find_gap, sample, lam, tolerance)
    logs = xp.log((gap + sample.excess) / lam)
    logs = xp.where(options["where"], logs, 0) if "where" in options else logs
    return (sample.min_risk + (lam - gap) + lam * sample.mean(logs))[..., 0]


def type2_weights(find_gap: Callable[..., Any], risks: Any, lam: Any, **options: Any) -> Any:
    sample = shifted(jnp, risks, **options)
    return sample.q * lam / (root(find_gap, sample, lam, FINE) + sample.excess)


def logsumexp_objective(risks: Array, lam: Array, log_q: Any = None, where: Any = None) -> Array:
    if log_q is not None:
        return -lam * (jax.nn.logsumexp(log_q - risks / lam, -1) - jax.nn.logsumexp(log_q, -1))
    count = risks.shape[-1] if where is None else where.sum(-1)
    return -lam * (jax.nn.logsumexp(-risks / lam, -1, where=where) - jnp.log(count))


def hand_shifted_objective(risks: Array, lam: Array) -> Array:
    min_risk = risks.min(-1, keepdims=True)
    return min_risk[..., 0] - lam * jnp.log(jnp.mean(jnp.exp((min_risk - risks) / lam), -1))


def softmax_weights(risks: Array, lam: Array) -> Array:
    return jax.nn.softmax(-risks / lam)
