"""The solvers as a layer: a loss for a training step, and the λ that meets a target."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrer import _inputs, _quantities
from jaxrer._bracket import find_sign_change
from jaxrer._problem import lam_range, pose
from jaxrer._solution import Solution, Solver, packed, unpacked
from jaxrer._status import Status
from jaxrer._tilt import Solved
from jaxrer._type2 import type2


def regularize(
    risks: ArrayLike,
    lam: ArrayLike | None = None,
    *,
    budget: ArrayLike | None = None,
    solver: Solver = type2,
    **solver_options: Any,
) -> tuple[Array, Solution]:
    """A regularised loss to use in place of `risks.mean()`, and its solution as auxiliary output.

    The loss's gradient in the risks is the solution's weights. By default it down-weights high
    risks; with `favor="high"` it is the worst case, for distributionally robust training.

    Args:
        risks: One loss for each example or model. It must be 1-D unless `axis` is given.
        lam: λ. The loss is then the solution's objective.
        budget: In place of `lam`, a limit on the divergence. The loss is then the best expected
            risk within it, or the worst. If it does not bind, the solution is the limit λ → 0.
        solver: `jaxrer.type1` or `jaxrer.type2`.
        **solver_options: Passed to the solver.

    Example:
        >>> losses = jnp.array([0.1, 0.2, 9.0])
        >>> gradient, solution = jax.grad(jaxrer.regularize, has_aux=True)(losses, 0.5)
        >>> print(gradient)
        [0.5617 0.4201 0.0181]
    """
    if (lam is None) == (budget is None):
        raise TypeError("Give exactly one of `lam` and `budget`.")
    if "axis" not in solver_options and (shape := _inputs.real_array("risks", risks).shape)[1:]:
        raise ValueError(
            f"`risks` must be 1-D, got shape {shape}. Flatten them, or pass `axis` to get one "
            "loss for each position on the other axes."
        )
    if budget is None:
        solution = solver(risks, lam, **solver_options)
        return solution.objective, solution
    solution = _calibrated(solver, risks, solver_options, "budget", budget)
    return _risk_within_budget(solution), solution


def calibrate(
    risks: ArrayLike,
    *,
    solver: Solver = type2,
    divergence: ArrayLike | None = None,
    expected_risk: ArrayLike | None = None,
    ess: ArrayLike | None = None,
    **solver_options: Any,
) -> Solution:
    """The solution whose λ meets a target. Its derivatives follow that λ as the inputs move.

    Args:
        risks: As for the solver.
        solver: `jaxrer.type1` or `jaxrer.type2`.
        divergence, expected_risk, ess: Exactly one target, shaped like `lam`. If no λ meets it,
            the row fails with `Status.OUT_OF_REACH`.
        **solver_options: Passed to the solver.

    Example:
        >>> print(f"{jaxrer.calibrate(jnp.array([0.0, 0.0, 0.0, 9.0]), ess=3.5).lam:.3f}")
        4.338
    """
    targets = {"divergence": divergence, "expected_risk": expected_risk, "ess": ess}
    given = [name for name, target in targets.items() if target is not None]
    if len(given) != 1:
        raise TypeError(
            f"Give exactly one of `divergence`, `expected_risk` and `ess`, got {given}."
        )
    for option in ("log_q", "outside_risk"):
        if ess is not None and solver_options.get(option) is not None:
            raise ValueError(
                f"With `{option}`, ESS is not monotone in λ, so `ess` names no single solution. "
                "Calibrate to `divergence` or `expected_risk`."
            )
    return _calibrated(solver, risks, solver_options, given[0], targets[given[0]])


def _calibrated(
    solver: Solver, risks: Any, options: dict[str, Any], name: str, target: Any
) -> Solution:
    sample = _inputs.sample_of(risks, options)
    target = _inputs.per_row(name, target, sample)
    if name == "budget" and isinstance(target, np.ndarray) and not (target >= 0).all():
        raise ValueError(f"`budget` limits a divergence, so it must be 0 or more, got {target}.")
    static, arrays = _inputs.split_options(options)
    found = _find_lam(solver, name, static, arrays | {"risks": sample.risks}, target)
    solution = solver(sample.risks, found.lam, **options)
    return Solution(solution._sample, *_attach(name, solution, target, found))


@jax.jit
def _risk_within_budget(solution: Solution) -> Array:
    return _quantities.report(_quantities.risk_within_budget, unpacked(solution))


_GAUGES = {
    "budget": _quantities.divergence,
    "divergence": _quantities.divergence,
    "expected_risk": _quantities.expected_risk,
    "ess": _quantities.ess,
}


class _Found(NamedTuple):
    lam: Array
    is_met: Array
    limit: Array  # See `Problem`.


@partial(jax.jit, static_argnums=(0, 1, 2))
def _find_lam(
    solver: Solver, name: str, static: Any, arrays: dict[str, Any], target: Array
) -> _Found:
    options, (arrays, target) = dict(static), lax.stop_gradient((arrays, target))
    rises = name == "ess" or (name == "expected_risk" and options.get("favor") != "high")
    sign = 1 if rises else -1

    def gauge(lam: Array) -> Array:
        return sign * _quantities.report(
            _GAUGES[name], unpacked(solver(lam=lam, **arrays, **options))
        )

    scale = _spread(arrays, options)
    target = jnp.zeros_like(scale) + sign * target.astype(scale.dtype)
    return _search(gauge, target, scale, is_budget=name == "budget")


def _spread(arrays: dict[str, Any], options: dict[str, Any]) -> Array:
    """The range of each row's finite risks, or 1 if it has none: the scale on which λ acts."""
    sample = _inputs.sample_of(arrays["risks"], arrays | options)
    problem = pose(sample, jnp.ones(()), arrays.get("outside_risk"))
    spread = problem.largest(lambda models: models.finite_excess)
    if problem.outside_risk is not None:
        spread = jnp.maximum(spread, problem.min_risk - problem.outside_risk)
    return jnp.where((spread > 0) & (spread < jnp.inf), spread, 1).squeeze(sample.axis)


def _search(
    gauge: Callable[[Array], Array], target: Array, scale: Array, is_budget: bool
) -> _Found:
    """The λ at which a gauge that rises with λ meets its target."""
    eps, (least, most) = jnp.finfo(scale.dtype).eps, lam_range(scale.dtype)
    # At these ends P is its limit to within rounding, and nothing overflows yet.
    lowest = jnp.maximum(jnp.minimum(scale, 1 / eps) * least**0.8, least / eps**0.5)
    highest = jnp.minimum(scale / eps**3, most)
    at_lowest, at_highest = lax.map(gauge, jnp.stack([lowest, highest]))

    def meets(value: Array) -> Array:
        return jnp.abs(value - target) <= jnp.where(target == 0, eps**5, 2 * eps * jnp.abs(target))

    # Along this coordinate the root is usually near zero, and the gauge's log odds nearly linear.
    def lam_at(position: Array) -> Array:
        return jnp.clip(scale * jnp.exp(jnp.sinh(position)), lowest, highest)

    def log_odds(value: Array) -> Array:
        above = jnp.where(at_lowest == -jnp.inf, 1, jnp.maximum(value - at_lowest, 0))
        return jnp.log(above) - jnp.log(jnp.maximum(at_highest - value, 0))

    def mismatch(position: Array) -> Array:
        value = gauge(lam_at(position))
        size = jnp.maximum(jnp.abs(log_odds(value) - log_odds(target)), eps)
        return jnp.where(meets(value), 0, jnp.sign(value - target) * size)

    is_zero = meets(at_lowest) & jnp.isfinite(target) | is_budget & (target <= at_lowest)
    is_infinite = meets(at_highest) & jnp.isfinite(target) & ~is_zero
    is_between = (at_lowest < target) & (target < at_highest) & ~is_zero & ~is_infinite
    ends = (jnp.arcsinh(jnp.log(end) - jnp.log(scale)) for end in (lowest, highest))
    position = find_sign_change(mismatch, next(ends), next(ends), is_between)

    lam = jnp.select([is_zero, is_infinite, is_between], [lowest, highest, lam_at(position)], scale)
    limit = is_infinite.astype(jnp.int32) - is_zero.astype(jnp.int32)
    return _Found(lam, is_zero | is_infinite | is_between, limit)


@partial(jax.jit, static_argnums=0)
def _attach(name: str, solution: Solution, target: Array, found: _Found) -> tuple[Solved, Any]:
    """Marks the rows that failed or are limits, and lets λ follow the inputs in the others."""
    solved, axis = unpacked(solution), solution._sample.axis
    target = jnp.zeros_like(found.lam) + target.astype(found.lam.dtype)
    target, is_met, limit = (jnp.expand_dims(x, axis) for x in (target, found.is_met, found.limit))
    is_missed = (solved.status() == Status.OK) & ~is_met
    status = jnp.where(is_missed, jnp.int32(Status.OUT_OF_REACH), solved.problem.status)
    solved = solved.replace(status=status, limit=limit, budget=target if name == "budget" else None)
    return packed(solved.replace(lam=_implicit_lam(_GAUGES[name], solved, target)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _implicit_lam(gauge: _quantities.Quantity, solved: Solved, target: Array) -> Array:
    """λ, with the derivative that keeps the gauge on its target."""
    return solved.problem.lam


@_implicit_lam.defjvp
def _implicit_rule(gauge: _quantities.Quantity, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (solved, _), (d_solved, d_target) = primals, tangents
    lam, axis = _implicit_lam(gauge, *primals), solved.problem.sample.axis

    def value(solved: Solved, lam: Array) -> Array:
        return jnp.expand_dims(_quantities.report(gauge, solved.replace(lam=lam)), axis)

    _, drift = jax.jvp(lambda solved: value(solved, lam), (solved,), (d_solved,))
    _, log_slope = jax.jvp(partial(value, solved), (lam,), (lam,))
    is_steep = (solved.problem.limit == 0) & (log_slope != 0)
    return lam, jnp.where(is_steep, lam / jnp.where(is_steep, log_slope, 1), 0) * (d_target - drift)
