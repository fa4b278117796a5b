"""Whether a solution on a sample can stand for the solution on Q itself."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrer._extras import require_extra
from jaxrer._solution import Solution, Solver, unpacked
from jaxrer._temper import NUM_ISLANDS, Particles
from jaxrer._type1 import type1
from jaxrer._type2 import type2

_LEAST_ESS, _LEAST_ISLANDS, _MOST_PARETO_K = 100, 3, 0.7
# Student's 97.5% point at nine degrees of freedom over the normal's, for errors from ten islands.
_FEW_ISLANDS = 2.262 / 1.96


@dataclasses.dataclass(frozen=True, eq=False)
class Diagnostics:
    """What `diagnose` found, as NumPy arrays in the batch's shape. Print it for the verdict.

    Attributes:
        reliable: Whether the estimates, with 1.96 standard errors each way, can be trusted.
        objective_se, normalizer_se, expected_risk_se: Monte-Carlo standard errors at fixed λ.
        max_weight: The largest weight.
        pareto_k: The Pareto shape k̂ of the weights' upper tail. NaN if ties prevent a fit.
        critical_lam: An estimate of λ_c, below which Type-II puts an atom on the best model.
        advice: For each row, what is wrong and what to do.

    Example:
        >>> risks = jax.random.chisquare(jax.random.key(0), 2, (10_000,))
        >>> diagnostics = jaxrer.diagnose(jaxrer.type1(risks, 1.0))
        >>> print(diagnostics.reliable, f"{diagnostics.objective_se:.3f}")
        True 0.009
    """

    reliable: np.ndarray
    objective_se: np.ndarray
    normalizer_se: np.ndarray
    expected_risk_se: np.ndarray
    max_weight: np.ndarray
    pareto_k: np.ndarray
    critical_lam: np.ndarray
    advice: np.ndarray

    def __str__(self) -> str:
        if not self.reliable.ndim:
            return str(self.advice)
        failed = np.argwhere(~self.reliable)
        if not len(failed):
            return f"Reliable in all {self.reliable.size} rows."
        first = self.advice[tuple(failed[0])]
        return f"{len(failed)} of {self.reliable.size} rows, first {failed[0].tolist()}: {first}"


class _Row(NamedTuple):
    """One problem, signed so that lower is better, with removed models at log_q = -inf."""

    risks: Any
    lam: Any
    log_q: Any
    outside_risk: Any


def diagnose(
    solution: Solution, *, source: Literal["draws"] | Particles | None = None
) -> Diagnostics:
    """Standard errors and a verdict. It needs the `smc` extra, and runs outside `jit`.

    Args:
        solution: A solution of either type. A failed row is reported as not reliable.
        source: Where the sample came from: "draws" for independent draws, weighted or not, or the
            result of `temper`. It may be left out only if there is no `log_q`.

    Example:
        >>> risks = jax.random.chisquare(jax.random.key(0), 30, (10_000,))
        >>> print(jaxrer.diagnose(jaxrer.type1(risks, 0.1)))  # doctest: +ELLIPSIS
        Not reliable: the effective sample size is 1... use `temper`.
    """
    require_extra("smc", "`diagnose`")
    particles = _checked_source(solution, source)
    solver = type2 if solution._is_type2 else type1
    rows, ok = _rows(solution), np.asarray(solution.ok)
    found = [
        _diagnose_row(solver, _Row(*(x[index] for x in rows)), particles) if ok[index] else _FAILED
        for index in np.ndindex(ok.shape)
    ]
    return Diagnostics(*(np.reshape(column, ok.shape) for column in zip(*found, strict=True)))


_FAILED = (False, *[math.nan] * 6, "Not reliable: the solver failed. `check()` says why.")


def _checked_source(solution: Solution, source: Any) -> Particles | None:
    if not isinstance(solution, Solution):
        raise TypeError(f"`solution` must be a Solution, got {type(solution).__name__}.")
    sample = solution._sample
    if isinstance(sample.risks, jax.core.Tracer):
        raise TypeError("`diagnose` needs concrete values. Return the solution first.")
    if isinstance(source, Particles):
        if sample.log_q is None or sample.risks.shape[sample.axis] != source.risks.size:
            raise ValueError(
                "The solution is not of this `source`. Solve with its `risks` and its `log_q`."
            )
        return source
    if not (
        (isinstance(source, str) and source == "draws") or (source is None and sample.log_q is None)
    ):
        raise ValueError(
            '`source` must be "draws" or the result of `temper`, and with `log_q` it cannot be '
            f"left out; got {source!r}. A net has no sampling error: use `bounds.bracket`."
        )
    return None


def _rows(solution: Solution) -> list[np.ndarray]:
    problem = unpacked(solution).problem
    sample = problem.sample
    outside_risk = problem.lam + jnp.inf if problem.outside_risk is None else problem.outside_risk
    risks, log_q = np.broadcast_arrays(sample.signed(sample.risks), sample.kept_log_q())
    risks, log_q = (np.moveaxis(x, sample.axis, -1) for x in (risks, log_q))
    lam, outside = (np.asarray(x).squeeze(sample.axis) for x in (problem.lam, outside_risk))
    return [risks, lam, log_q, outside]


def _diagnose_row(solver: Solver, row: _Row, particles: Particles | None) -> tuple[Any, ...]:
    influences, weights, pareto_k = jax.device_get(_measure(solver, row))
    kept = row.log_q > -np.inf
    errors = _standard_errors(influences.astype(float), kept, particles)
    risks, log_q = np.asarray(row.risks[kept], float), np.asarray(row.log_q[kept], float)

    likely, lowest = _lowest_risk(risks, row, particles)
    q, distances = np.exp(log_q - log_q.max()), risks - likely
    nearness = np.sum(q[distances > 0] / distances[distances > 0])
    critical_lam = q.sum() / nearness if nearness else 0.0
    bias = float(_gain_from(row, np.asarray(lowest, row.lam.dtype))) if solver is type2 else 0.0

    ess = weights.sum(dtype=float) ** 2 / np.sum(weights.astype(float) ** 2)
    if particles is None:
        fault = _fault_of_draws(solver, ess, kept.sum(), pareto_k, row.lam < critical_lam)
    else:
        fault = _fault_of_particles(solver, row, weights, particles)
    if not fault and not np.isfinite([*errors, bias]).all():
        fault = "the objective is infinite. Remove the models of infinite risk with `where`"
    if not fault and bias > errors[0] / 2:
        more = "use `temper`" if particles is None else "lower `min_lam`"
        fault = (
            f"models better than any sampled may take mass at this λ (λ_c ≈ {critical_lam:.3g}) "
            f"and move the objective by up to {bias:.2g}. Pass the best attainable risk as "
            f"`outside_risk`, or {more}"
        )
    fine = f"Reliable: the objective has a standard error of {errors[0]:.2g}."
    advice = f"Not reliable: {fault}." if fault else fine
    return not fault, *errors, float(weights.max()), float(pareto_k), critical_lam, advice


def _solve(solver: Solver, row: _Row) -> Solution:
    outside = {"outside_risk": row.outside_risk} if solver is type2 else {}
    return solver(row.risks, row.lam, log_q=row.log_q, **outside)


@partial(jax.jit, static_argnums=0)
def _measure(solver: Solver, row: _Row) -> tuple[Array, Array, Array]:
    """Each model's influence on the three estimates, the weights, and their k̂."""
    from blackjax.diagnostics import psis_weights

    def estimates(log_q: Array) -> tuple[Array, Solution]:
        solution = _solve(solver, row._replace(log_q=log_q))
        return jnp.stack(
            [solution.objective, solution.normalizer, solution.expected_risk]
        ), solution

    influences, solution = jax.jacrev(estimates, has_aux=True)(row.log_q)
    # The fit reads only the top 3√n weights, but would sort them all. `r_eff` keeps that count.
    size = len(row.risks)
    top = lax.top_k(solution.log_weights, min(16 * math.isqrt(size) + 16, size))[0]
    return influences, solution.weights, psis_weights(top, r_eff=len(top) / size)[1]


@jax.jit
def _gain_from(row: _Row, outside_risk: Array) -> Array:
    """How far a model of this risk would lower the Type-II objective."""
    return (
        _solve(type2, row).objective
        - _solve(type2, row._replace(outside_risk=outside_risk)).objective
    )


def _standard_errors(influences: np.ndarray, kept: Any, particles: Particles | None) -> np.ndarray:
    """The delta method, over units that are independent: single draws, or else whole islands."""
    if particles is None:
        units, inflation = influences[:, kept], 1.0
    else:
        units = np.array([np.bincount(np.asarray(particles.islands), x) for x in influences])
        inflation = _FEW_ISLANDS
    count = units.shape[1]
    return inflation * np.sqrt(np.sum(units**2, axis=1) * count / max(count - 1, 1))


def _lowest_risk(risks: np.ndarray, row: _Row, particles: Particles | None) -> tuple[float, float]:
    """The lowest risk that Q can reach: an estimate, and a cautious lower one."""
    best = risks.min()
    if row.outside_risk <= best:
        return float(row.outside_risk), float(row.outside_risk)
    if particles is None:
        likely, lowest = _extrapolated_minimum(np.sort(risks[risks < np.inf]))
    else:
        # Near a minimum the Gibbs measure's mean excess risk is its variance over λ.
        last = np.asarray(row.risks[-(particles.risks.size // particles.lams.size) :], float)
        last = last[np.isfinite(last)]
        excess = last.var() / float(particles.min_lam)
        likely, lowest = min(last.mean() - excess, best), best - excess
    # Risks that are never negative are taken to come from a loss that is not.
    floor = 0.0 if best >= 0 else best - 1e6 * float(row.lam)
    return max(likely, floor), max(lowest, floor)


def _extrapolated_minimum(ordered: np.ndarray) -> tuple[float, float]:
    """Pickands' estimate: if Q(L < t) is a power of t − δ*, quantiles near δ* are geometric."""
    rank = min(math.isqrt(len(ordered)), len(ordered) // 32)
    first, second, third = ordered[[rank, 4 * rank, 16 * rank]]
    if second == first:
        return ordered[0], ordered[0]

    def end_point(ratio: float) -> float:
        return min(first - (second - first) / (ratio - 1), ordered[0]) if ratio > 1 else -math.inf

    ratio = (third - second) / (second - first)
    cautious = ratio * (1 - 1.5 / math.sqrt(rank))
    # A smaller ratio means several dimensions, where the draws end too far from δ* to locate it.
    return end_point(ratio), end_point(cautious) if cautious > 2 else -math.inf


def _fault_of_draws(solver: Solver, ess: float, size: int, pareto_k: float, has_atom: bool) -> str:
    remedy = "Draw more models, or use `temper`"
    if solver is type2 and has_atom:
        remedy = (
            "λ is below λ_c, so pass the best attainable risk as `outside_risk`, or use `temper`"
        )
    if ess < _LEAST_ESS:
        return f"the effective sample size is {ess:.3g}. {remedy}"
    # With weights this even, k̂ describes only rounding or ties.
    if pareto_k > _MOST_PARETO_K and ess < size / 2:
        return f"the weights have a heavy tail (k̂ = {pareto_k:.2f}). {remedy}"
    return ""


def _fault_of_particles(
    solver: Solver, row: _Row, weights: np.ndarray, particles: Particles
) -> str:
    if row.lam < 0.999 * particles.min_lam:
        return f"tempering stopped at λ = {particles.min_lam:.3g}. Lower `min_lam`"
    if not np.array_equal(row.risks, particles.risks):
        return "tempering sought the lowest of other risks. Temper with the loss that you minimise"
    shares = np.bincount(np.asarray(particles.islands), weights)
    islands = 1 / np.sum((shares / shares.sum()) ** 2)
    if solver is type1 and islands < _LEAST_ISLANDS:
        return (
            f"the {NUM_ISLANDS} independent groups of particles disagree, and count as "
            f"{islands:.1f}. Raise `num_particles`, or pass `smooth=True` if the loss is smooth"
        )
    return ""
