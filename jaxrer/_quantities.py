"""What can be read off a solution, each with its derivative.

These functions stay finite in empty rows, since the rules build on one another. `report` then
marks the failed rows and restores the caller's sign.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrer._linearization import Linearization, active_models, measure, with_tangent
from jaxrer._series import exp_remainder
from jaxrer._status import Status
from jaxrer._tilt import Solved


def _or_one_if_empty(solved: Solved, value: Array) -> Array:
    return jnp.where(solved.is_empty, 1, value)


def _unless_infinite(at: Linearization, value: Array, term: Array) -> Array:
    """Drops a term of an infinite value: inf·0 would turn every other direction into NaN."""
    return jnp.where(jnp.isinf(value) & ~at.solved.is_bad, 0, term)


def _d_objective_at_fixed_lam(at: Linearization) -> Array:
    """The envelope theorem. Only the inputs that move cost a pass."""
    tangent = jnp.zeros_like(at.lam)
    if at.problem.outside_risk is not None:
        tangent += outside_mass(at.solved) * at.d_outside_risk
    if at.moves_risks:
        tangent += at.d_risk_at_fixed_p
    if at.moves_log_q:
        by_log_q = at.lam * at.tilt.d_regularizer_at_fixed_p(at)
        tangent += _unless_infinite(at, objective(at.solved), by_log_q)
    return tangent


def _d_objective(at: Linearization) -> Array:
    tangent = _d_objective_at_fixed_lam(at)
    if at.moves_lam:
        regularizer = divergence(at.solved)
        tangent += _unless_infinite(at, regularizer, regularizer) * at.d_lam
    return tangent


@with_tangent(_d_objective)
def objective(solved: Solved) -> Array:
    return _or_one_if_empty(solved, solved.tilt.objective(solved.problem))


@with_tangent(lambda at: _d_objective_at_fixed_lam(at) - at.lam * at.d_budget)
def risk_within_budget(solved: Solved) -> Array:
    """The expected risk as the objective less λ·budget, which is stationary in λ."""
    return expected_risk(solved)


@with_tangent(lambda at: at.tilt.d_normalizer(at))
def normalizer(solved: Solved) -> Array:
    return _or_one_if_empty(solved, solved.tilt.normalizer(solved.problem))


@with_tangent(lambda at: jnp.where(at.has_left, -at.sum(at.d_p), 0))
def outside_mass(solved: Solved) -> Array:
    return _or_one_if_empty(solved, solved.tilt.outside_mass)


@with_tangent(lambda at: at.tilt.d_expected_risk(at))
def expected_risk(solved: Solved) -> Array:
    return _or_one_if_empty(solved, solved.tilt.expected_risk(solved.problem))


# Each divergence is a sum of terms that are never negative, so it cannot cancel. Near Q its
# derivative in `log_q` is taken term by term too. Far from Q, that would cancel.
_NEAR_Q = 0.01


def _pq_terms(q: Array, p: Array, log_ratio: Array) -> Array:
    """p·log(p/q) − p + q."""
    close, remainder = exp_remainder(-log_ratio)
    return jnp.where(close, p * remainder, jnp.where(p > 0, p * (log_ratio - 1), 0) + q)


def _qp_terms(q: Array, p: Array, log_ratio: Array) -> Array:
    """q·log(q/p) − q + p."""
    close, remainder = exp_remainder(log_ratio)
    far = jnp.where(log_ratio == -jnp.inf, jnp.inf, p - q * (1 + log_ratio))
    return jnp.where(close, q * remainder, far)


def _sum_terms(terms: Callable[[Array, Array, Array], Array], solved: Solved) -> Array:
    tilt = solved.tilt
    return solved.problem.shared_mean(
        lambda models: terms(models.mass, tilt.weights(models), tilt.log_ratio(models.excess))
    )


def _by_log_q_term_by_term(at: Linearization, terms: Array, slopes: Array) -> Array:
    """How `log_q` moves a sum of terms that scale with q and have these slopes in `log_ratio`."""
    return at.sum(terms * at.d_log_q) - at.sum(slopes * at.uptake) * at.reweighting


def _d_kl_pq(at: Linearization) -> Array:
    q, p, log_ratio, _ = at.measure
    value, centred = kl_pq(at.solved), at.tilt.centred_log_ratio(at)
    tangent = at.flow_by_push(centred)
    if at.moves_log_q:
        terms = jnp.where(at.active, _pq_terms(q, p, log_ratio), q)
        near = _by_log_q_term_by_term(at, terms, p * log_ratio)
        tangent += jnp.where(value < _NEAR_Q, near, at.flow_by_log_q(centred) - at.reweighting)
    return _unless_infinite(at, value, tangent)


@with_tangent(_d_kl_pq)
def kl_pq(solved: Solved) -> Array:
    has_left = solved.tilt.outside_mass > 0
    return _or_one_if_empty(solved, jnp.where(has_left, jnp.inf, _sum_terms(_pq_terms, solved)))


def _d_kl_qp(at: Linearization) -> Array:
    q, p, log_ratio, _ = at.measure
    value = kl_qp(at.solved)
    if at.tilt.reverse:
        # P is optimal, so as it moves, λ·D falls by as much as the expected risk rises.
        tangent = -at.flow_by_push(at.scaled_risks) / at.scaled_lam
    else:
        tangent = at.along_push(at.curvature.balanced(at.surplus * at.gain))
    if at.moves_log_q:
        by_log_q = _by_log_q_term_by_term(at, _qp_terms(q, p, log_ratio), at.surplus)
        if at.tilt.reverse:
            far = at.tilt.d_regularizer_at_fixed_p(at)
            far -= at.flow_by_log_q(at.scaled_risks) / at.scaled_lam
            by_log_q = jnp.where((value < _NEAR_Q) & ~at.has_left, by_log_q, far)
        tangent += by_log_q
    return _unless_infinite(at, value, tangent)


@with_tangent(_d_kl_qp)
def kl_qp(solved: Solved) -> Array:
    return _or_one_if_empty(solved, _sum_terms(_qp_terms, solved) + solved.tilt.outside_mass)


def divergence(solved: Solved) -> Array:
    return kl_qp(solved) if solved.tilt.reverse else kl_pq(solved)


def _d_ess(at: Linearization) -> Array:
    d_squares = 2 * at.flow(at.centred(weights, outside_mass(at.solved)))
    return -(ess(at.solved) ** 2) * d_squares


@with_tangent(_d_ess)
def ess(solved: Solved) -> Array:
    return _or_one_if_empty(solved, 1 / solved.tilt.sum_of_squares(solved.problem))


def _d_min_risk(at: Linearization) -> Array:
    """Follows one model with the lowest risk: the heaviest, if there are several."""
    models = lax.stop_gradient(at.problem).models()
    best = at.sample.choose(jnp.where(models.excess == 0, models.log_mass, -jnp.inf)).marks
    return at.sum(jnp.where(best | at.solved.is_bad, at.d_risks, 0))


@with_tangent(_d_min_risk)
def min_risk(solved: Solved) -> Array:
    return _or_one_if_empty(solved, solved.problem.min_risk)


# The density ratio of a new model follows from that at one point, the anchor. It lies at the lowest
# risk, but moves so that the risks leave its ratio alone. If it followed the best model, that
# model's derivative would be the difference of two sums over all new models.


@with_tangent(lambda at: at.d_mean_risk)
def anchor_risk(solved: Solved) -> Array:
    return min_risk(solved)


def _d_anchor_log_ratio(at: Linearization) -> Array:
    push = -at.curvature.compliance * at.reweighting
    if at.moves_lam:
        push += at.above_mean_risk(anchor_risk(at.solved)) * (at.d_lam / at.unit)
    return at.tilt.anchor_gain(at, anchor_log_ratio(at.solved)) * push


@with_tangent(_d_anchor_log_ratio)
def anchor_log_ratio(solved: Solved) -> Array:
    return _or_one_if_empty(solved, solved.tilt.log_ratio(jnp.zeros_like(solved.problem.lam)))


def lam(solved: Solved) -> Array:
    limit, value = solved.problem.limit, solved.problem.lam
    return value if limit is None else jnp.select([limit < 0, limit > 0], [0, jnp.inf], value)


@with_tangent(lambda at: at.d_risk_at_fixed_p + outside_mass(at.solved) * at.d_outside_risk)
def _risk_at_zero_lam(solved: Solved) -> Array:
    return expected_risk(solved)


def weights(solved: Solved) -> Array:
    return measure(solved).p


@with_tangent(lambda at: at.d_log_p)
def log_weights(solved: Solved) -> Array:
    return solved.tilt.log_probabilities(solved.problem)


@with_tangent(lambda at: -at.tilt.d_log_response(at))
def log_risk(solved: Solved) -> Array:
    """log(K̄ + L) for a Type-II solution, whose response is proportional to 1/(K̄ + L)."""
    log_lam = jnp.log(solved.problem.lam)
    return jnp.where(active_models(solved), log_lam - measure(solved).log_ratio, jnp.inf)


Quantity = Callable[[Solved], Any]

PER_ROW: tuple[Quantity, ...] = (
    objective,
    normalizer,
    expected_risk,
    kl_pq,
    kl_qp,
    ess,
    outside_mass,
    lam,
    min_risk,
    anchor_risk,
    anchor_log_ratio,
)
PER_MODEL: tuple[Quantity, ...] = (weights, log_weights, log_risk)


def report(quantity: Quantity, solved: Solved) -> Array:
    """A quantity as the caller sees it."""
    value, sample = quantity(solved), solved.problem.sample
    is_loss = quantity in (objective, expected_risk, risk_within_budget)
    if solved.problem.limit is not None and is_loss:
        value = jnp.where(solved.problem.limit < 0, _risk_at_zero_lam(solved), value)
    if is_loss or quantity in (min_risk, anchor_risk):
        value = sample.signed(value)
    status = solved.status(of_objective=quantity is objective)
    # A product makes the derivatives NaN too, and a `where` makes them zero.
    is_bad = (status != Status.OK) & ~solved.is_empty
    if quantity is not weights:  # Those are NaN already, and this would copy them.
        value *= jnp.where(is_bad, jnp.nan, 1).astype(value.dtype)
    if quantity in PER_MODEL:
        return value
    return jnp.squeeze(jnp.where(solved.is_empty, jnp.nan, value), sample.axis)
