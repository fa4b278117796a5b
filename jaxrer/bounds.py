"""Generalisation bounds, and brackets on a problem that was solved over an ε-net."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrer import _inputs, nets
from jaxrer._binary_kl import upper_inverse
from jaxrer._solution import Solution, checked_solution

__all__ = [
    "Brackets",
    "Certificate",
    "bracket",
    "certify",
    "covering_deviation",
    "covering_excess_risk",
    "pac_bayes_kl",
]

_Domain = tuple[str, Callable[[Any], Any]]
_COUNT: _Domain = ("at least 1", lambda x: (x >= 1) & (x < np.inf))
_POSITIVE: _Domain = ("finite and positive", lambda x: (x > 0) & (x < np.inf))
_DOMAINS: dict[str, _Domain] = {
    "n": _COUNT,
    "dim": _COUNT,
    "radius": _POSITIVE,
    "loss_bound": _POSITIVE,
    "eps": _POSITIVE,
    "lipschitz": ("finite and not negative", lambda x: (x >= 0) & (x < np.inf)),
    "delta": ("between 0 and 1", lambda x: (x > 0) & (x < 1)),
    "risk": ("in [0, 1]. Divide it by the loss's bound", lambda x: (x >= 0) & (x <= 1)),
    "kl": ("0 or more", lambda x: x >= 0),
}


def covering_excess_risk(
    *, n: ArrayLike, dim: ArrayLike, radius: ArrayLike, lipschitz: ArrayLike, loss_bound: ArrayLike
) -> tuple[Array, Array]:
    """Theorem 22 of the lecture notes: a bound on the ERM's excess risk, and its confidence.

    The bound is 2·max(B, 8RL)·√(d·log n/n), and holds with probability 1 − 2e^(−d/2) or more.

    Args:
        n: The number of training examples, at least 16.
        dim, radius: The models lie in a ball of radius R in d dimensions.
        lipschitz: The loss's Lipschitz constant L in the model.
        loss_bound: The loss lies in [0, B].

    Example:
        >>> setting = dict(n=400, dim=2, radius=1.0, lipschitz=0.25, loss_bound=1.0)
        >>> print(jnp.stack(jaxrer.bounds.covering_excess_risk(**setting)))
        [0.6923 0.2642]
    """
    if not isinstance(n, jax.core.Tracer) and np.any(_inputs.real_array("n", n) < 16):
        raise ValueError(f"Theorem 22 needs `n` >= 16, got {n}. `covering_deviation` has no limit.")
    rows, d, r, slope, b = _checked(
        n=n, dim=dim, radius=radius, lipschitz=lipschitz, loss_bound=loss_bound
    )
    bound = 2 * jnp.maximum(b, 8 * r * slope) * jnp.sqrt(d * jnp.log(rows) / rows)
    return bound * jnp.where(rows >= 16, 1, jnp.nan), jnp.maximum(1 - 2 * jnp.exp(-d / 2), 0)


def covering_deviation(
    *,
    n: ArrayLike,
    dim: ArrayLike,
    radius: ArrayLike,
    lipschitz: ArrayLike,
    loss_bound: ArrayLike,
    delta: ArrayLike,
) -> Array:
    """A bound on |risk − empirical risk| for all models at once, that fails with chance `delta`.

    It is B·√((log|N_Δ| + log(2/δ))/(2n)) + 2LΔ at the best radius Δ of the net N_Δ. The ERM's
    excess risk is at most twice that. The other arguments are those of `covering_excess_risk`.

    Example:
        >>> setting = dict(n=400, dim=2, radius=1.0, lipschitz=0.25, loss_bound=1.0)
        >>> print(f"{jaxrer.bounds.covering_deviation(**setting, delta=0.05):.3f}")
        0.134
    """
    return _covering_deviation(
        *_checked(
            n=n, dim=dim, radius=radius, lipschitz=lipschitz, loss_bound=loss_bound, delta=delta
        )
    )


@jax.jit
@jnp.vectorize
def _covering_deviation(
    n: Array, dim: Array, radius: Array, lipschitz: Array, loss_bound: Array, delta: Array
) -> Array:
    def bound(log_ratio: Array) -> Array:
        ratio = jnp.exp(log_ratio)  # Δ/R
        log_size = jnp.minimum(
            nets.log_grid_bound(dim, 1, ratio), nets.log_volume_bound(dim, 1, ratio)
        )
        spread = loss_bound * jnp.sqrt((log_size + jnp.log(2 / delta)) / (2 * n))
        return spread + 2 * lipschitz * radius * ratio

    # Every Δ gives a valid bound, so two nested grids lose tightness at worst.
    best = jnp.zeros_like(n)
    for reach in (50, 0.25):
        grid = best + jnp.linspace(-reach, reach, 401, dtype=n.dtype)
        best = grid[jnp.argmin(bound(grid))]
    return bound(best)


def pac_bayes_kl(risk: ArrayLike, kl: ArrayLike, *, n: ArrayLike, delta: ArrayLike) -> Array:
    """The PAC-Bayes-kl bound on the risk of a model drawn from P. It is never rounded down.

    It is the largest b with kl(risk‖b) ≤ (kl + log(2√n/δ))/n, and holds for all P at once with
    probability 1 − δ. It broadcasts and is differentiable, so it can be a training objective.

    Args:
        risk: P's expected empirical risk, for a loss in [0, 1].
        kl: D(P‖Q), for a Q that does not depend on those examples.
        n: The number of examples.
        delta: The chance that the bound fails.

    Example:
        >>> print(f"{jaxrer.bounds.pac_bayes_kl(0.1, 5.0, n=2000, delta=0.05):.5f}")
        0.13682
    """
    return _pac_bayes_kl(*_checked(risk=risk, kl=kl, n=n, delta=delta))


@jax.jit
def _pac_bayes_kl(risk: Array, kl: Array, n: Array, delta: Array) -> Array:
    is_vacuous = kl == jnp.inf
    limit = (jnp.where(is_vacuous, 0, kl) + jnp.log(2 * jnp.sqrt(n)) - jnp.log(delta)) / n
    bound = jnp.where(is_vacuous, 1, upper_inverse(risk, limit))
    return bound * jnp.where(jnp.isnan(risk + limit), jnp.nan, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Certificate:
    """What `certify` found. Printed, it says so in a sentence.

    Attributes:
        bound: The bound on the population risk of a model drawn from P, in the loss's unit.
        empirical_risk, kl, n, delta: What it was computed from.
        is_estimate: True if the prior depended on the data, so that the bound is no guarantee.

    Example:
        >>> solution, terms = jaxrer.type1(jnp.array([0.1, 0.5]), 0.01), dict(n=2000, delta=0.05)
        >>> certificate = jaxrer.bounds.certify(
        ...     solution, **terms, loss_bound=1.0, data_free_prior=False
        ... )
        >>> print(certificate)  # doctest: +ELLIPSIS
        Estimate, since the prior saw the data: a model drawn from P has a risk of at most 0.129...
    """

    bound: Array
    empirical_risk: Array
    kl: Array
    n: int
    delta: float
    is_estimate: bool

    def __str__(self) -> str:
        label = "Estimate, since the prior saw the data" if self.is_estimate else "Certificate"
        bound = np.ceil(np.asarray(self.bound, float) * 1e4) / 1e4
        return (
            f"{label}: a model drawn from P has a risk of at most {bound}, "
            f"with probability {1 - self.delta:g} over the {self.n} examples."
        )


def certify(
    solution: Solution, *, n: int, delta: float, loss_bound: float, data_free_prior: bool
) -> Certificate:
    """The PAC-Bayes-kl certificate of a solution of either type, at any λ. Call it outside `jit`.

    Args:
        solution: Its risks must be mean losses over `n` independent examples.
        n, delta: As for `pac_bayes_kl`.
        loss_bound: The loss lies in [0, `loss_bound`].
        data_free_prior: Whether the models, `log_q` and `where` were fixed without seeing those
            examples. That includes any scaling of the features. If not, the result is an estimate.

    Example:
        >>> solution = jaxrer.type1(jnp.array([0.1, 0.5]), 0.01)
        >>> certificate = jaxrer.bounds.certify(
        ...     solution, n=2000, delta=0.05, loss_bound=1.0, data_free_prior=True
        ... )
        >>> print(f"{certificate.bound:.3f}", certificate.is_estimate)
        0.129 False
    """
    if not isinstance(data_free_prior, bool | np.bool_):
        raise TypeError(f"`data_free_prior` must be True or False, got {data_free_prior!r}.")
    n, loss_bound = _inputs.positive_int("n", n), _inputs.positive_float("loss_bound", loss_bound)
    sample = checked_solution(solution)._sample
    risks = np.asarray(sample.masked(sample.risks.astype(sample.dtype), 0.0))
    eps = np.finfo(sample.dtype).eps
    # A mean of losses at the bound may round to just above it.
    if risks.min() < 0 or risks.max() > loss_bound * (1 + 4 * eps):
        raise ValueError(
            f"The risks span [{risks.min():g}, {risks.max():g}], outside [0, {loss_bound:g}]. "
            "Bound the loss, or raise `loss_bound` to its true maximum."
        )
    # Rounds up by the solver's stated accuracy. Mass outside the sample makes the bound trivial.
    risk = jnp.clip(solution.expected_risk / loss_bound * (1 + 100 * eps), 0, 1)
    bound = pac_bayes_kl(risk, solution.kl_pq * (1 + 1e4 * eps), n=n, delta=delta) * loss_bound
    return Certificate(bound, solution.expected_risk, solution.kl_pq, n, delta, not data_free_prior)


@dataclasses.dataclass(frozen=True, eq=False)
class Brackets:
    """Pairs (lower, upper) that contain the values of the continuous problem.

    Example:
        >>> solution = jaxrer.type2(jaxrer.nets.box(0.0, 1.0, 0.125)[:, 0], 1.0)
        >>> low, high = jaxrer.bounds.bracket(solution, lipschitz=1.0, eps=0.125).normalizer
        >>> print(low < 1 / (jnp.e - 1) < high)
        True
    """

    objective: tuple[Array, Array]
    normalizer: tuple[Array, Array]
    min_risk: tuple[Array, Array]


def bracket(solution: Solution, *, lipschitz: float, eps: float) -> Brackets:
    """Deterministic brackets for a Q whose mass was moved to an ε-net, as `nets.box` does.

    Args:
        solution: The solution over the net, with each point's mass that of its cell.
        lipschitz: The empirical risk's Lipschitz constant in the model.
        eps: The net's covering radius.

    Example:
        >>> net = jaxrer.nets.box(0.0, 1.0, 0.125)
        >>> solution = jaxrer.type1(net[:, 0], 1.0)
        >>> print(jnp.stack(jaxrer.bounds.bracket(solution, lipschitz=1.0, eps=0.125).objective))
        [0.3363 0.5863]
    """
    slope, radius = _checked(lipschitz=lipschitz, eps=eps)
    solution = checked_solution(solution)
    objective, best, lam = solution.objective, solution.min_risk, solution.lam
    rounding = jnp.finfo(best.dtype).eps

    def around(value: Array, reach: Array) -> tuple[Array, Array]:
        reach += 3 * rounding * jnp.abs(jnp.nan_to_num(value, posinf=0, neginf=0))
        return value - reach, value + reach

    # Moving the risks by L·ε moves each value by as much. The rest is the solver's accuracy.
    shift = slope * radius
    reach = shift + 100 * rounding * jnp.nan_to_num(jnp.abs(objective - best), posinf=0)
    is_type2 = solution._is_type2
    low, high = around(best, shift)
    return Brackets(
        objective=around(objective, reach),
        normalizer=around(
            solution.normalizer, shift + 100 * rounding * lam if is_type2 else reach / lam
        ),
        min_risk=(low, best) if solution._sample.sign > 0 else (best, high),
    )


def _checked(**arguments: ArrayLike) -> list[Array]:
    """Float arrays of one shape. A value out of its domain raises, or becomes NaN if traced."""
    values = {name: _inputs.real_array(name, value) for name, value in arguments.items()}
    is_wide = any(value.dtype == np.float64 for value in values.values())
    dtype = jnp.result_type(float) if is_wide else np.float32
    arrays = []
    for name, value in values.items():
        description, holds = _DOMAINS[name]
        if isinstance(value, jax.core.Tracer):
            arrays.append(value.astype(dtype) * jnp.where(holds(value), 1, jnp.nan))
        elif np.all(valid := holds(np.asarray(value))):
            arrays.append(value.astype(dtype))
        else:
            raise ValueError(
                f"Got {np.asarray(value)[~valid][0]}, but `{name}` must be {description}."
            )
    return jnp.broadcast_arrays(*arrays)
