"""How P moves when the inputs move: the implicit function theorem, for any tilt.

A change of the inputs pushes each weight, and the normaliser takes back the net flow in proportion
to each model's curvature. Where one model holds nearly all the curvature the two nearly cancel, so
everything is measured from that model, the pivot, and the cancellation never takes place.

Every rule is written in terms of `measure`, which it differentiates, so it holds to any order.
"""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrer._sample import Choice
from jaxrer._tilt import Measure, Solved

Value = TypeVar("Value")

# A pivot is followed if it holds at least one part in this many of the curvature.
_MOST_PEERS = 256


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
    def risks(self) -> Array:
        return jnp.where(self.active, self.sample.signed(self.sample.risks), 0)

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
        close = self.active & (jnp.abs(log_ratio) < 1)
        return jnp.where(close, q * jnp.expm1(jnp.where(close, log_ratio, 0)), p - q)

    # The pivot. When mass has left the support, the outside model is the pivot.

    @cached_property
    def has_left(self) -> Array:
        return (self.tilt.outside_mass > 0) & ~self.solved.is_bad

    @cached_property
    def _choice(self) -> Choice:
        log_mass = lax.stop_gradient(self.problem).models().log_mass
        log_curvature = log_mass + self.measure.log_ratio + self.measure.log_response
        return self.sample.choose(jnp.where(self.active, log_curvature, -jnp.inf))

    @cached_property
    def _has_pivot(self) -> Array:
        return ~self.has_left & ~self.solved.is_bad

    @cached_property
    def pivot(self) -> Array:
        return self._choice.marks & self._has_pivot

    def at_pivot(self, values: Array, outside: Array | None = None) -> Array:
        inside = jnp.where(self._has_pivot, self.sample.pick(values, self._choice), 0)
        return inside if outside is None else jnp.where(self.has_left, outside, inside)

    @cached_property
    def follows_pivot(self) -> Array:
        """Whether changes are measured from the pivot's, and not only values from its value.

        That makes the pivot's derivative minus the sum of all others, which for one model among
        very many alike would itself cancel.
        """
        _, p, _, log_response = lax.stop_gradient(self.measure)
        relative = jnp.where(self.active, log_response - self.at_pivot(log_response), 0)
        return self.has_left | (_MOST_PEERS * self.at_pivot(p) > self.sum(p * jnp.exp(relative)))

    def centred(self, values: Array, outside: Array | None = None) -> Array:
        """Values less the pivot's."""
        origin = self.at_pivot(values, outside)
        return self._less(values, jnp.where(self.follows_pivot, origin, lax.stop_gradient(origin)))

    def _less(self, values: Array, origin: Array) -> Array:
        """The entry of a pivot that is followed is a true zero, in reverse mode too."""
        return jnp.where(self.pivot & self.follows_pivot | ~self.active, 0, values - origin)

    @cached_property
    def scaled_risks(self) -> Array:
        return self._scaled(self.centred(self.risks, self.problem.outside_risk))

    @cached_property
    def uptake(self) -> Array:
        """The fall in each `log_ratio` as the normaliser takes back one unit of mass."""
        response = jnp.exp(self.centred(self.measure.log_response))
        is_free = ~self.has_left & ~self.solved.is_empty
        curvature = jnp.where(is_free, self.sum(self.measure.p * response), 1)
        return jnp.where(is_free, response / curvature, 0)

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
        d_log_q = self.sample.masked(d_log_q, 0.0)
        return d_log_q - self.sum(self.measure.q * d_log_q)

    @cached_property
    def d_origin(self) -> Array:
        """The change of risk from which `d_scaled_risks` is measured."""
        # In reverse mode a masked sum costs nothing, where `at_pivot` would scatter.
        inside = self.sum(jnp.where(self.pivot & self.follows_pivot, self.d_risks, 0))
        return jnp.where(self.has_left, self.d_outside_risk, inside)

    @cached_property
    def d_scaled_risks(self) -> Array:
        return self._scaled(self._less(self.d_risks, self.d_origin))

    def _scaled(self, risks: Array) -> Array:
        """Risks in the unit λ. In the limit λ → 0 the weights no longer follow them."""
        limit = self.problem.limit
        return (risks if limit is None else jnp.where(limit < 0, 0, risks)) / self.unit

    def _or_zero(self, tangent: Any) -> Array:
        dtype = self.sample.dtype
        return tangent.astype(dtype) if moves(tangent) else jnp.zeros((), dtype)

    # The response.

    def push(self, gain: Array) -> Array:
        """gain·(L dλ − λ dL): P depends on the risks and λ only through their ratio."""
        by_lam = gain * self.scaled_risks * (self.d_lam / self.unit)
        return by_lam - gain * self.scaled_lam * self.d_scaled_risks

    @cached_property
    def reweighting(self) -> Array:
        """Σ p·d log q, the mass that P would gain from the change in Q alone."""
        return self.sum(self.surplus * self.d_log_q) if self.moves_log_q else self.d_log_q

    @cached_property
    def _pushes(self) -> tuple[Array, Array]:
        return self.tilt.pushes(self)

    @cached_property
    def d_p(self) -> Array:
        flow = self._pushes[0] + self.measure.p * self.d_log_q
        d_p = flow - self.measure.p * self.uptake * self.sum(flow)
        is_followed = self.pivot & self.follows_pivot
        return jnp.where(is_followed, -self.sum(jnp.where(is_followed, 0, d_p)), d_p)

    @cached_property
    def d_log_ratio(self) -> Array:
        flow, direct = self._pushes
        return jnp.where(self.active, direct - self.uptake * (self.sum(flow) + self.reweighting), 0)

    @cached_property
    def d_risk_at_fixed_p(self) -> Array:
        return self.sum(self.measure.p * self.d_risks)

    @cached_property
    def risk_of_flow(self) -> Array:
        """Σ L·dp: the rest of the change in the expected risk."""
        return self.unit * self.sum(self.d_p * self.scaled_risks)


def moves(tangent: Any) -> bool:
    """Whether a tangent in a rule with symbolic zeros can be anything but zero."""
    return tangent is not None and not isinstance(tangent, SymbolicZero)


def active_models(solved: Solved) -> Array:
    """The models that P can weigh. In a bad row that is all of them, to pass NaN on."""
    problem = lax.stop_gradient(solved.problem)
    return (problem.sample.masked(problem.models().excess, jnp.inf) < jnp.inf) | solved.is_bad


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
    return Measure(at.measure.q * at.d_log_q, at.d_p, at.d_log_ratio, at.tilt.d_log_response(at))


@with_tangent(_d_measure)
def measure(solved: Solved) -> Measure:
    """Q and P for all models: zero in an empty row, and NaN in a bad one."""
    problem, tilt = solved.problem, solved.tilt
    models, active = problem.models(), active_models(solved)
    scale = jnp.where(solved.is_bad, jnp.nan, 1 / problem.total_mass)
    log_ratio = jnp.where(active, tilt.log_ratio(models.excess), 0)
    return Measure(
        q=jnp.zeros_like(log_ratio) + problem.sample.masked(models.mass * scale, 0.0),
        p=jnp.where(active, tilt.weights(models) * scale, 0),
        log_ratio=log_ratio,
        log_response=tilt.log_response(log_ratio),
    )
