"""How P moves when the inputs move: the implicit function theorem, for any tilt.

P depends on the risks and λ only through their ratio, so a change in them pushes each model by
v = L·dλ − λ·dL, and `Curvature` gives the answer. That answer is symmetric. So the change in a sum
over P is a gradient times the inputs' tangents, and reverse mode needs no further pass for it.

Every rule is written in terms of `measure`, which it differentiates, so it holds to any order.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property, reduce, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrer import _passes
from jaxrer._curvature import Curvature, deviation_among_shares
from jaxrer._problem import Problem
from jaxrer._sample import Sample
from jaxrer._series import exp_remainder
from jaxrer._tilt import Measure, Solved

Value = TypeVar("Value")


class Linearization:
    """A solution and a direction. A name that starts with `d_` is a tangent."""

    def __init__(self, solved: Solved, tangent: Solved) -> None:
        self.solved, self.problem, self.tilt = solved, solved.problem, solved.tilt
        self.sample, self.sum = solved.problem.sample, solved.problem.sample.sum
        self._tangent = tangent.problem

    # The point.

    @cached_property
    def measure(self) -> Measure:
        return measure(self.solved)

    @cached_property
    def active(self) -> Array:
        return active_models(self.solved)

    @cached_property
    def lam(self) -> Array:
        return jnp.where(self.solved.is_empty, 1, self.problem.lam)

    @cached_property
    def unit(self) -> Array:
        """λ held constant. In this unit of risk nothing overflows, whatever the caller's unit."""
        return lax.stop_gradient(self.lam)

    @cached_property
    def scaled_lam(self) -> Array:
        return self.lam / self.unit

    @cached_property
    def surplus(self) -> Array:
        """p − q, accurate also where the two nearly agree."""
        q, p, log_ratio, _ = self.measure
        close, remainder = exp_remainder(log_ratio)
        return jnp.where(self.active & close, q * (log_ratio + remainder), p - q)

    @cached_property
    def has_left(self) -> Array:
        return (self.tilt.outside_mass > 0) & ~self.solved.is_bad

    @cached_property
    def gain(self) -> Array:
        """How strongly each `log_ratio` answers a push."""
        return self.tilt.gain(self)

    @cached_property
    def has_pivot(self) -> Array:
        return ~self.has_left & ~self.solved.is_empty

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature(self.sample, self.tilt.curvature(self), self.has_pivot)

    @cached_property
    def _shares(self) -> Array | None:
        return self.tilt.shares(self)

    @cached_property
    def _pivot_uptake(self) -> Array:
        return self.curvature.pivot_share / self.curvature.at_pivot(self.measure.p, otherwise=1)

    @cached_property
    def uptake(self) -> Array:
        """The fall in each `log_ratio` as the normaliser takes back one unit of mass."""
        others = self.gain * self.curvature.compliance
        return jnp.where(self.curvature.pivot, self._pivot_uptake, others)

    def centred(self, read: Callable[[Solved], Array], outside: Array | None = None) -> Array:
        """A value of each model less the pivot's, held constant, so that ties add no rounding."""
        return jnp.where(self.active, read(self.solved) - self._origin(read, outside), 0)

    def _origin(self, read: Callable[[Solved], Array], outside: Array | None) -> Array:
        fixed = lax.stop_gradient(self.solved)
        if self.sample.log_q is None:  # Only a best model can dominate, which saves the search.
            risks = self.sample.signed(fixed.problem.min_risk)
            best = dataclasses.replace(self.sample, risks=risks, where=None)
            origin = read(fixed.replace(sample=best))
        else:
            origin = self.curvature.at_pivot(read(fixed))
        return origin if outside is None else jnp.where(self.has_left, outside, origin)

    @cached_property
    def scaled_risks(self) -> Array:
        return self._scaled(self.centred(_risks, self.problem.outside_risk))

    def above_mean_risk(self, risk: Array) -> Array:
        """A risk less the sample's mean by curvature, in the unit λ."""
        origin = self._origin(_risks, self.problem.outside_risk)
        return self._scaled(risk - origin) - self.sum(self.curvature.shares * self.scaled_risks)

    # The direction.

    @property
    def moves_risks(self) -> bool:
        return moves(self._tangent.sample.risks)

    @property
    def moves_log_q(self) -> bool:
        return moves(self._tangent.sample.log_q)

    @property
    def moves_lam(self) -> bool:
        return moves(self._tangent.lam)

    @cached_property
    def d_risks(self) -> Array:
        d_risks = self.sample.signed(self._or_zero(self._tangent.sample.risks))
        return jnp.where(self.active, d_risks, 0)

    @cached_property
    def d_lam(self) -> Array:
        return self._or_zero(self._tangent.lam)

    @cached_property
    def d_budget(self) -> Array:
        """Zero in a limit of λ, where the budget does not bind or has no derivative."""
        return jnp.where(self.problem.limit == 0, self._or_zero(self._tangent.budget), 0)

    @cached_property
    def d_outside_risk(self) -> Array:
        d_outside_risk = self._or_zero(self._tangent.outside_risk)
        return jnp.where(self.has_left | self.solved.is_bad, d_outside_risk, 0)

    @cached_property
    def d_log_q(self) -> Array:
        """The tangent of the normalised `log_q`."""
        d_log_q = self._or_zero(self._tangent.sample.log_q)
        if not self.moves_log_q:
            return d_log_q
        d_log_q = jnp.zeros_like(self.measure.q) + self.sample.masked(d_log_q, 0.0)
        d_log_q = jnp.where(self._dominates_q, 0, d_log_q - self._of_dominant(d_log_q))
        return d_log_q - self.sum(self.measure.q * d_log_q)

    @cached_property
    def _dominates_q(self) -> Array:
        """Marks a model with most of Q, whose deviation from a mean under Q would cancel."""
        problem = lax.stop_gradient(self.problem)
        return (self.sample.kept_log_q() == problem.max_log_q) & (problem.total_mass < 1.5)

    def _of_dominant(self, values: Array) -> Array:
        return self.sum(jnp.where(self._dominates_q, values, 0))

    def d_mean_under_q(self, values: Array) -> Array:
        """Σ values·dq."""
        centred = values - self._of_dominant(lax.stop_gradient(values))
        return self.sum(self.measure.q * centred * self.d_log_q)

    @cached_property
    def d_scaled_risks(self) -> Array:
        return self._scaled(jnp.where(self.active, self.d_risks - self.d_outside_risk, 0))

    def _scaled(self, risks: Array) -> Array:
        """Risks in the unit λ. In the limit λ → 0 the weights no longer follow them."""
        limit = self.problem.limit
        return (risks if limit is None else jnp.where(limit < 0, 0, risks)) / self.unit

    def _or_zero(self, tangent: Any) -> Array:
        dtype = self.sample.dtype
        return tangent.astype(dtype) if moves(tangent) else jnp.zeros((), dtype)

    # The response.

    def pushed(self, answer: Callable[..., Array], *, by_log_q: bool = False) -> Array:
        """A linear function of the push. Only the inputs that move cost a pass."""
        tangent = self.pushed_by_risks(answer, by_log_q=by_log_q)
        if self.moves_lam:
            tangent += answer(self.scaled_risks, is_tangent=False) * (self.d_lam / self.unit)
        return tangent

    def pushed_by_risks(self, answer: Callable[..., Array], *, by_log_q: bool = False) -> Array:
        """The same with λ held still."""
        pulls = []
        if self.moves_risks or moves(self._tangent.outside_risk):
            pulls.append(self.d_scaled_risks)
        if by_log_q:
            d_log_q = self._or_zero(self._tangent.sample.log_q)
            pulls.append(jnp.where(self.active, d_log_q, 0) * -self.scaled_lam)
        if not pulls:
            return jnp.zeros_like(self.lam)
        return -answer(reduce(jnp.add, pulls), is_tangent=True) * self.scaled_lam

    @property
    def log_q_pushes(self) -> bool:
        """Type-I's P answers `log_q` as it does −L/λ, so the tangent needs no normalising."""
        return self.moves_log_q and not self.tilt.reverse

    def along_push(self, gradient: Array, *, by_log_q: bool = False) -> Array:
        """Σ gradient·v."""
        return self.pushed(lambda v, is_tangent: self.sum(gradient * v), by_log_q=by_log_q)

    def answer(self, values: Array, *, is_tangent: bool) -> Array:
        """The change in each `log_ratio` if these values are the push."""
        if self._shares is None:
            return self.curvature.deviation(
                values, self.gain, self._pivot_uptake, is_tangent=is_tangent
            )
        deviation = deviation_among_shares(self.sample, self._shares, values, is_tangent=is_tangent)
        return self.gain * deviation

    def flow_of(self, values: Array, *, is_tangent: bool = False) -> Array:
        """The same for p."""
        if self._shares is None:
            return self.curvature.flow(values, is_tangent=is_tangent)
        deviation = deviation_among_shares(self.sample, self._shares, values, is_tangent=is_tangent)
        return self.tilt.curvature(self) * deviation

    @cached_property
    def reweighting(self) -> Array:
        """Σ p·d log q, the mass that P would gain from the change in Q alone."""
        return self.sum(self.surplus * self.d_log_q) if self.moves_log_q else self.d_log_q

    @cached_property
    def d_p(self) -> Array:
        d_p = self.pushed(self.flow_of, by_log_q=self.log_q_pushes)
        if self.moves_log_q and not self.log_q_pushes:
            d_p += self.curvature.balanced(self.measure.p * self.d_log_q)
        return d_p

    @cached_property
    def d_log_ratio(self) -> Array:
        return jnp.where(self.active, self.pushed(self.answer) - self.uptake * self.reweighting, 0)

    @cached_property
    def d_log_p(self) -> Array:
        if self.log_q_pushes:
            return jnp.where(self.active, self.pushed(self.answer, by_log_q=True), 0)
        return jnp.where(self.active, self.d_log_q + self.d_log_ratio, 0)

    def flow_by_push(self, centred: Array) -> Array:
        """Σ values·dp, as far as the push causes it."""
        return self.along_push(self.flow_of(centred))

    def flow_by_log_q(self, centred: Array) -> Array:
        """The rest of Σ values·dp."""
        if not self.moves_log_q:
            return jnp.zeros_like(self.lam)
        p, curvature = self.measure.p, self.curvature
        gradient = curvature.deviation(centred, p, curvature.at_pivot(p) * curvature.compliance)
        return self.sum(gradient * self.d_log_q)

    def flow(self, centred: Array) -> Array:
        """Σ values·dp, the outside model included."""
        if self.log_q_pushes:
            return self.along_push(self.flow_of(centred), by_log_q=True)
        return self.flow_by_push(centred) + self.flow_by_log_q(centred)

    @cached_property
    def d_risk_at_fixed_p(self) -> Array:
        return self.sum(self.measure.p * self.d_risks)

    @cached_property
    def d_mean_risk(self) -> Array:
        """The risks' tangent, averaged by curvature: the shift that the normaliser takes back."""
        if not self.moves_risks:
            return self.d_outside_risk
        return self.sum(self.curvature.shares * self.d_risks) + self.d_outside_risk


def _risks(solved: Solved) -> Array:
    return solved.problem.sample.signed(solved.problem.sample.risks)


def moves(tangent: Any) -> bool:
    """Whether a tangent in a rule with symbolic zeros can be anything but zero."""
    return tangent is not None and not isinstance(tangent, SymbolicZero)


def active_models(solved: Solved) -> Array:
    """The models that P can weigh. In a bad row that is all of them, to pass NaN on."""
    # One comparison for both. Kernels with more work wake a second thread even for small samples.
    return _reach(lax.stop_gradient(solved.problem)) != jnp.where(solved.is_bad, jnp.nan, jnp.inf)


def _reach(problem: Problem) -> Array:
    """The excess of all models, with the removed ones out of reach."""
    return problem.sample.masked(problem.models(masks=False).excess, jnp.inf)


def with_tangent(
    rule: Callable[[Linearization], Any],
) -> Callable[[Callable[[Solved], Value]], Callable[[Solved], Value]]:
    """Makes `rule` the derivative of a quantity, so that autodiff never enters its passes."""

    def decorate(value: Callable[[Solved], Value]) -> Callable[[Solved], Value]:
        quantity = jax.custom_jvp(value)

        def jvp(primals: tuple[Solved], tangents: tuple[Solved]) -> tuple[Value, Value]:
            result, tangent = quantity(*primals), rule(Linearization(*primals, *tangents))
            return result, jax.tree.map(lambda x, dx: jnp.zeros_like(x) + dx, result, tangent)

        quantity.defjvp(jvp, symbolic_zeros=True)
        return wraps(value)(lambda solved: quantity(solved))

    return decorate


def _d_measure(at: Linearization) -> Measure:
    q, _, _, response = at.measure
    is_capped = response >= response_ceiling(response)
    d_response = jnp.where(is_capped, 0, response) * at.tilt.d_log_response(at)
    return Measure(q * at.d_log_q, at.d_p, at.d_log_ratio, d_response)


def response_ceiling(response: Array) -> float:
    """Only the pivot and its ties reach this response, and they get no push from λ."""
    return float(jnp.finfo(response.dtype).max) ** 0.6


@with_tangent(_d_measure)
def measure(solved: Solved) -> Measure:
    """Q and P for all models: zero in an empty row, and NaN in a bad one."""
    problem, tilt = solved.problem, solved.tilt
    nan_if_bad = jnp.where(solved.is_bad, jnp.nan, jnp.ones_like(problem.lam))

    def terms(block: Sample) -> list[Array]:
        part = solved.replace(sample=block)
        models, active = problem.models(block), active_models(part)
        return [
            block.masked(models.mass * (nan_if_bad / problem.total_mass), 0.0),
            tilt.probabilities(part.problem),
            jnp.where(active, tilt.log_ratio(models.excess), 0),
        ]

    q, p, log_ratio = _passes.each(terms, problem.sample, problem.sample.axis)
    response = tilt.response(_reach(problem))
    return Measure(q, p, log_ratio, jnp.minimum(response, response_ceiling(response)))
