"""Generalisation bounds, and brackets on a problem that was solved over an ε-net."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrer import _inputs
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
_THEOREM_22_DOMAINS = _DOMAINS | {
    "n": (
        "finite, and Theorem 22 needs `n` >= 16. `covering_deviation` has no such limit",
        lambda x: (x >= 16) & (x < np.inf),
    )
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
    setting = {"n": n, "dim": dim, "radius": radius, "lipschitz": lipschitz}
    return _evaluate(_theorem_22, _THEOREM_22_DOMAINS, **setting, loss_bound=loss_bound)


def _theorem_22(
    n: Array, dim: Array, radius: Array, lipschitz: Array, loss_bound: Array
) -> tuple[Array, Array]:
    scale = 2 * jnp.maximum(loss_bound, 8 * radius * lipschitz) * jnp.sqrt(dim)
    return scale * jnp.sqrt(jnp.log(n) / n), jnp.maximum(1 - 2 * jnp.exp(-dim / 2), 0)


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
    setting = {"n": n, "dim": dim, "radius": radius, "lipschitz": lipschitz}
    return _evaluate(_covering_deviation, _DOMAINS, **setting, loss_bound=loss_bound, delta=delta)


def _covering_deviation(
    n: Array, dim: Array, radius: Array, lipschitz: Array, loss_bound: Array, delta: Array
) -> Array:
    # The smaller of the grid bound and the volume bound is |N_Δ| = (1 + 1/r)^d, for r = Δ/unit.
    unit = radius * jnp.minimum(jnp.sqrt(dim), 2)
    scale, price = loss_bound / jnp.sqrt(2 * n), 2 * lipschitz * unit

    def root(r: Array) -> Array:
        return jnp.sqrt(dim * jnp.log1p(1 / r) + jnp.log(2 / delta))

    # The bound is least where r·(1 + r)·root(r) is this. Each step at least halves log r's error,
    # and every r gives a valid bound.
    balance, r = jnp.clip(scale * dim / (2 * price), 1e-30, 1e30), jnp.ones_like(scale)
    for _ in range(6):
        product = balance / root(r)
        r = lax.stop_gradient(2 * product / (1 + jnp.sqrt(1 + 4 * product)))
    return scale * root(r) + price * r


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
    return _evaluate(_pac_bayes_kl, _DOMAINS, risk=risk, kl=kl, n=n, delta=delta)


def _pac_bayes_kl(risk: Array, kl: Array, n: Array, delta: Array) -> Array:
    is_vacuous = kl == jnp.inf
    limit = (jnp.where(is_vacuous, 0, kl) + jnp.log(2 * jnp.sqrt(n)) - jnp.log(delta)) / n
    bound = jnp.where(is_vacuous, 1, upper_inverse(*jnp.broadcast_arrays(risk, limit)))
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
    return Brackets(
        *_brackets(checked_solution(solution), **_checked(_DOMAINS, lipschitz=lipschitz, eps=eps))
    )


@jax.jit
def _brackets(solution: Solution, lipschitz: Array, eps: Array) -> list[tuple[Array, Array]]:
    objective, best, lam = solution.objective, solution.min_risk, solution.lam
    rounding = jnp.finfo(best.dtype).eps

    def around(value: Array, reach: Array) -> tuple[Array, Array]:
        reach += 3 * rounding * jnp.abs(jnp.nan_to_num(value, posinf=0, neginf=0))
        return value - reach, value + reach

    # Moving the risks by L·ε moves each value by as much. The rest is the solver's accuracy.
    shift = (lipschitz * eps).astype(best.dtype)
    reach = shift + 100 * rounding * jnp.nan_to_num(jnp.abs(objective - best), posinf=0)
    normalizer_reach = shift + 100 * rounding * lam if solution._is_type2 else reach / lam
    low, high = around(best, shift)
    return [
        around(objective, reach),
        around(solution.normalizer, normalizer_reach),
        (low, best) if solution._sample.sign > 0 else (best, high),
    ]


def _checked(domains: dict[str, _Domain], **arguments: ArrayLike) -> dict[str, Any]:
    """The arguments as float arrays. A value out of its domain raises, or is NaN if traced."""
    values = {name: _inputs.real_array(name, value) for name, value in arguments.items()}
    is_wide = any(value.dtype == np.float64 for value in values.values())
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)
    return {name: _within(domains[name], name, value, dtype) for name, value in values.items()}


def _within(domain: _Domain, name: str, value: Any, dtype: np.dtype) -> Any:
    description, holds = domain
    if isinstance(value, jax.core.Tracer):
        return _guarded(holds, value.astype(dtype))
    host = np.asarray(value)
    # Comparing a Python number is ten times as fast.
    if not (holds(host).all() if host.ndim else holds(host.item())):
        raise ValueError(f"Got {host[~holds(host)][0]}, but `{name}` must be {description}.")
    return value if value.dtype == dtype else value.astype(dtype)


@partial(jax.jit, static_argnums=0)
def _guarded(holds: Callable[[Array], Array], value: Array) -> Array:
    return value * jnp.where(holds(value), 1, jnp.nan)


def _evaluate(
    formula: Callable[..., Any], domains: dict[str, _Domain], **arguments: ArrayLike
) -> Any:
    """A formula of checked arguments that broadcast."""
    return _broadcast_formula(formula, _checked(domains, **arguments))


@partial(jax.jit, static_argnums=0)
def _broadcast_formula(formula: Callable[..., Any], values: dict[str, Array]) -> Any:
    shape = jnp.broadcast_shapes(*(value.shape for value in values.values()))
    ranked = {name: lax.broadcast_to_rank(value, len(shape)) for name, value in values.items()}
    return jax.tree.map(lambda result: jnp.broadcast_to(result, shape), formula(**ranked))
