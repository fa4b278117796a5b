"""Type-II: minimise E_P[L] + λ·D(Q‖P). The solution is p = q·λ/(K̄ + L), where K̄ makes Σp = 1.

K̄ itself rounds too coarsely to rebuild the weights from. With the excess x = (L − min L)/λ and the
gap s = (K̄ + min L)/λ they are p = q/(s + x), and the equation is

    E_Q[1/(s + x)] = 1,   with Q(x = 0) ≤ s ≤ 1.

At large λ the gap rounds to one, so we carry its complement too: the slack c = 1 − s.
"""

import dataclasses
import math
from collections.abc import Hashable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrer import _inputs, _passes, _quantities
from jaxrer._fusion import written
from jaxrer._linearization import Linearization, measure, response_ceiling
from jaxrer._passes import SUM, Cost
from jaxrer._problem import Models, Problem
from jaxrer._sample import Sample
from jaxrer._series import sum_of_log1p
from jaxrer._solution import Solution, solve
from jaxrer._status import Status, first_failure, one_or_nan
from jaxrer._tuning import tuning

_MAX_STEPS = 100
# The residual at which we stop, in units of machine epsilon times the slack.
_TOLERANCE = 8


def type2(
    risks: ArrayLike,
    lam: ArrayLike,
    *,
    log_q: ArrayLike | None = None,
    where: ArrayLike | None = None,
    favor: _inputs.Favor = "low",
    axis: int = -1,
    axis_name: Hashable | None = None,
    outside_risk: ArrayLike | None = None,
) -> Solution:
    """Minimises E_P[L] + λ·D(Q‖P) over P. The weights are pᵢ = qᵢ·λ/(K̄ + Lᵢ).

    Args:
        risks, lam, log_q, where, favor, axis, axis_name: As for `type1`.
        outside_risk: The risk of a model that P may use but Q does not weigh, such as the ERM
            optimum. It takes mass if it lies below −K̄. Shaped like `lam`.

    Example:
        >>> solution = jaxrer.type2(jnp.array([1.0, 2.0]), 0.5, outside_risk=0.0)
        >>> print(solution.weights, solution.outside_mass)
        [0.25  0.125] 0.625
    """
    sample = _inputs.as_sample(risks, log_q, where, favor, axis, axis_name)
    if outside_risk is not None:
        outside_risk = written(_inputs.per_row("outside_risk", outside_risk, sample))
    return solve(_find_tilt, sample, _inputs.as_lam(lam, sample), outside_risk)


def log_risk(
    risks: ArrayLike,
    lam: ArrayLike,
    *,
    log_q: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis: int = -1,
    axis_name: Hashable | None = None,
) -> Array:
    """The log risk log(K̄ + L), on which Type-I at λ = 1 gives the Type-II solution (Theorem 2).

    The arguments are those of `type2`. A removed model gets +inf.

    Example:
        >>> log_risks = jaxrer.log_risk(jnp.array([0.0, 3.0]), 2.0)
        >>> print(jaxrer.type1(log_risks, 1.0).weights)
        [0.7676 0.2324]
    """
    solution = type2(risks, lam, log_q=log_q, where=where, axis=axis, axis_name=axis_name)
    return solution._read(_quantities.log_risk)


# The equation.


class _Equation(NamedTuple):
    """The equation at one gap, with the best models, whose pole is nearest, kept apart."""

    residual: Array  # E_Q[1/(s + x)] − 1
    best_mass: Array  # Q(x = 0)
    rest: Array  # E_Q[1/(s + x); x > 0]
    decay: Array  # −d log(rest)/d log(s), between 0 and 1


def _evaluate(problem: Problem, gap: Array, slack: Array, least_mass: float) -> _Equation:
    limits = jnp.finfo(gap.dtype)
    far, headroom = float(limits.eps) ** -2, float(limits.tiny) ** (-1 / 3)
    # In this unit, neither 1/(s + x) nor its square overflows or underflows.
    unit = headroom * jnp.clip(gap, headroom**-2, 1)

    def terms(models: Models) -> list[Array]:
        q, x = models.mass, models.excess
        ratio = jnp.where(x == 0, 0, unit / (gap + x))  # A removed model has x = 0 too.
        rest = ratio if problem.sample.log_q is None else q * ratio
        spent = jnp.where(x > far, q * unit, rest * x)
        return [jnp.where(x == 0, q, 0), rest, rest * ratio, spent]

    best_mass, rest, slope, spent = problem.sums(terms, Cost.LOW)
    decay = jnp.where(rest > 0, slope / (headroom * rest), 0)
    # s/(s + x) + x/(s + x) = 1, so the sums already hold the total mass.
    scale = 1 / (unit * best_mass + gap * rest + spent)
    best_mass = jnp.maximum(best_mass * (unit * scale), least_mass)
    rest, spent = rest * scale, spent * scale
    # Two forms of one residual. The first does not cancel at large λ, nor the second at small λ.
    residual = jnp.where(gap > 0.5, slack - spent, best_mass + gap * (rest - 1)) / gap
    return _Equation(residual, best_mass, rest, decay)


# The Newton step.


class _Iterate(NamedTuple):
    gap: Array
    slack: Array
    error: Array  # a bound on the residual at this gap; NaN if a risk is NaN
    best_mass: Array
    steps: Array


def _newton_step(equation: _Equation, old: _Iterate) -> _Iterate:
    """Newton's step on 1/rest, with the best models' pole kept exact.

    1/rest is concave, so every step ends at or below the root and the later ones climb to it.
    """
    residual, best_mass, rest, decay = equation
    eps = jnp.finfo(rest.dtype).eps

    # The gap grows by the factor z that solves best/z + rest/(offset + decay·z) = 1, a quadratic.
    best, offset = best_mass / old.gap, jnp.maximum(1 - decay, 0)
    linear = jnp.minimum(rest, eps**-2) + decay * best - offset
    radical = jnp.sqrt(linear**2 + 4 * decay * best * offset)
    # Three forms of its root, so that none cancels. The first gives z − 1, to refine the slack.
    refines = (old.gap > 0.5) & (jnp.abs(residual) < 0.25)
    numerator = jnp.where(linear >= 0, linear + radical, 2 * best * offset)
    denominator = jnp.where(linear >= 0, 2 * decay, radical - linear)
    root = jnp.where(refines, 2 * residual, numerator) / jnp.where(
        refines, 2 * decay - linear + radical, denominator
    )
    factor, growth = jnp.where(refines, 1 + root, root), jnp.where(refines, root, root - 1)
    gap = jnp.clip(old.gap * factor, best_mass, 1)
    slack = jnp.where(refines, jnp.maximum(old.slack - old.gap * growth, 0), 1 - gap)

    # The tangent errs most if all other poles lie at zero and at infinity. Bounding the new
    # residual by that case saves the pass that would measure it.
    bend = rest * (decay * growth) * growth / (factor * (offset + decay * factor))
    error = (offset + eps) * bend + eps * old.gap * jnp.abs(growth)
    new = _Iterate(jnp.where(refines, 1 - slack, gap), slack, error, best_mass, old.steps + 1)

    # Near λ_c a residual of pure rounding can call for a long step. Stay put then.
    settled = jnp.abs(residual) < jnp.minimum(error, _TOLERANCE * eps * old.slack)
    kept = new._replace(gap=old.gap, slack=old.slack, error=jnp.abs(residual))
    return _select(settled, kept, new)


def _is_unfinished(iterate: _Iterate, *, rough: bool) -> Array:
    """The objective is stationary at the root, so its error is at most the residual squared."""
    error = iterate.error**2 if rough else iterate.error
    return error > _TOLERANCE * jnp.finfo(error.dtype).eps * jnp.abs(iterate.slack)


def _iterate(problem: Problem, start: _Iterate, least_mass: float, *, rough: bool) -> _Iterate:
    def is_running(iterate: _Iterate) -> Array:
        return _is_unfinished(iterate, rough=rough) & (iterate.steps < _MAX_STEPS)

    def advance(state: Array) -> Array:
        iterate = _Iterate(*state)
        equation = _evaluate(problem.pinned_to(iterate.gap), iterate.gap, iterate.slack, least_mass)
        return jnp.stack(_select(is_running(iterate), _newton_step(equation, iterate), iterate))

    # The state is one array, since each part would take kernels of its own.
    state = jnp.stack(start)
    return _Iterate(*lax.while_loop(lambda s: is_running(_Iterate(*s)).any(), advance, state))


def _start(problem: Problem) -> _Iterate:
    zeros = jnp.zeros_like(problem.lam)
    # Only a pass shows whether a row that seems all infinite holds a NaN.
    needs_a_pass = (problem.status == Status.OK) | (problem.status == Status.ALL_INFINITE)
    error = jnp.where(needs_a_pass, jnp.inf, zeros)
    cold = _Iterate(zeros + 1, zeros, error, zeros, zeros)
    sample = problem.sample
    if sample.risks.shape[sample.axis] < tuning().warm_start_from:
        return cold
    # The subsample will have missed the best model, so put its pole back.
    thinned = dataclasses.replace(problem, sample=sample.thinned(tuning().warm_start_size))
    guess = _iterate(thinned, cold, 1 / sample.size, rough=True)
    return _select(guess.gap > 0, cold._replace(gap=guess.gap, slack=guess.slack), cold)


def _select(condition: Array, chosen: _Iterate, otherwise: _Iterate) -> _Iterate:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def _status(iterate: _Iterate, *, rough: bool) -> Array:
    return first_failure(
        (jnp.isnan(iterate.error), Status.BAD_RISK),
        (_is_unfinished(iterate, rough=rough), Status.NO_CONVERGENCE),
    )


def _find_tilt(problem: Problem) -> "ReverseTilt":
    # A lighter best model is solved for as if it had this mass, and corrected by `_lift`.
    least_mass = float(jnp.finfo(problem.lam.dtype).tiny) ** (2 / 3)
    start, outside_mass = _start(problem), jnp.zeros_like(problem.lam)
    if problem.outside_risk is not None:
        gap, slack = _outside_gap(problem, problem.outside_risk)
        residual = _evaluate(problem, gap, slack, least_mass=0).residual
        # If the sample cannot take all the mass even there, the root lies below and is not needed.
        has_left = (gap > 0) & (residual < 0)
        outside_mass = jnp.where(has_left, -residual, 0)
        pinned = start._replace(gap=gap, slack=slack, error=jnp.zeros_like(gap))
        start = _select(has_left, pinned, start)

    # Two loops, so that `jit` drops the second when only the objective is used.
    in_stages = problem.saves_passes
    rough = _iterate(problem, start, least_mass, rough=in_stages)
    root = _iterate(problem, rough, least_mass, rough=False) if in_stages else rough
    return ReverseTilt(
        gap=root.gap,
        slack=root.slack,
        rough_slack=rough.slack,
        lift=None if problem.sample.log_q is None else _lift(problem, root, least_mass),
        outside_mass=outside_mass,
        status=_status(root, rough=False),
        objective_status=_status(rough, rough=in_stages),
        steps=root.steps.astype(jnp.int32),
    )


def _outside_gap(problem: Problem, outside_risk: Array) -> tuple[Array, Array]:
    """The gap and slack at K̄ = −`outside_risk`."""
    lam, min_risk = problem.lam, problem.min_risk
    # Subtract the two larger numbers first: if they are close, that is exact.
    slack = jnp.where(
        jnp.abs(min_risk) < lam, (lam + outside_risk) - min_risk, lam - (min_risk - outside_risk)
    )
    return (min_risk - outside_risk) / lam, slack / lam


def _lift(problem: Problem, root: _Iterate, least_mass: float) -> Array:
    """log(`gap`/true gap), where the best models' mass and the gap underflow together.

    Their weight is the ratio of the two, which raising both to `least_mass` leaves as it was.
    """

    def log_best(models: Models) -> Array:
        return jnp.where(models.excess == 0, models.log_mass, -jnp.inf)

    def measure_lift() -> Array:
        shift = problem.largest(log_best)
        (shifted,) = problem.means(lambda models: [jnp.exp(log_best(models) - shift)])
        return jnp.where(is_lifted, math.log(least_mass) - shift - jnp.log(shifted), 0)

    gap, best_mass = root.gap, root.best_mass
    is_lifted = (best_mass <= least_mass) & (best_mass > jnp.finfo(gap.dtype).eps * gap)
    return problem.if_needed(is_lifted, measure_lift)


def _mean_log_distance(problem: Problem, slack: Array) -> Array:
    """E_Q[log(s + x)]. Models of equal mass share a logarithm, which is most of the pass's cost."""
    sample = problem.sample

    def one_by_one() -> Array:
        return problem.mean(lambda models: models.mass * jnp.log1p(models.excess - slack))

    def terms(block: Sample) -> list[Array]:
        return [problem.every(lambda models: models.excess - slack, block)]

    if sample.log_q is not None or not problem.is_long(tuning().shared_logs_from):
        return one_by_one()
    (total,) = sample.reduce(SUM._replace(merge=sum_of_log1p), terms, Cost.LEAST)
    mean = total / problem.total_mass
    is_in_range = jnp.isfinite(mean)
    return jnp.where(is_in_range, mean, problem.if_needed(~is_in_range, one_by_one))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReverseTilt:
    """The root of the equation. The methods are those of `Tilt`."""

    gap: Array
    slack: Array
    rough_slack: Array
    lift: Array | None
    outside_mass: Array
    status: Array
    objective_status: Array
    steps: Array

    reverse: ClassVar[bool] = True

    def weights(self, models: Models) -> Array:
        q, x = models.mass, models.excess
        if self.lift is not None:
            q = jnp.exp(models.log_mass + jnp.where(x == 0, self.lift, 0))
        return q / (self.gap + x)

    def probabilities(self, problem: Problem) -> Array:
        scale = problem.reciprocal(problem.total_mass * one_or_nan(self.status))
        if problem.sample.log_q is not None:
            return problem.every(self.weights) * scale
        # Equal masses cannot underflow, so scaling them first saves a product for each model.
        models = problem.models()
        return self.weights(models._replace(mass=models.mass * scale))

    def log_probabilities(self, problem: Problem) -> Array:
        def term(block: Sample) -> list[Array]:
            models = problem.models(block, masks=False)
            return [block.masked(models.log_mass + self.log_ratio(models.excess), -jnp.inf)]

        (unscaled,) = _passes.each(term, problem.sample, problem.sample.axis)
        return unscaled + jnp.log(problem.reciprocal(problem.total_mass))

    def log_ratio(self, excess: Array) -> Array:
        lift = 0 if self.lift is None else jnp.where(excess == 0, self.lift, 0)
        distance = self.gap + excess
        # What rounding took from a distance near one. This costs half as much as `log1p`.
        lost = jnp.where((self.gap > 0.5) & (distance < 2), excess - self.slack - (distance - 1), 0)
        return lift - jnp.log(distance) - lost / distance

    def response(self, excess: Array) -> Array:
        return 1 / (self.gap + excess)

    def log_ratio_from_anchor(self, log_ratio: Array, excess: Array) -> Array:
        return _log_ratio_from_anchor(log_ratio, excess)

    def ratio_from_anchor(self, log_ratio: Array, excess: Array) -> Array:
        distance = jnp.exp(-log_ratio) + excess
        return jnp.where(distance >= 0, 1, jnp.nan) * lax.integer_pow(distance, -1)

    def objective(self, problem: Problem) -> Array:
        """min L + λ·(c + E_Q[log(s + x)]), the dual function at the rough root."""
        # Keeps 1 − c positive, and moves a stationary value by less than that.
        slack = jnp.minimum(self.rough_slack, 1 - jnp.finfo(self.slack.dtype).eps)
        kl_qp = _mean_log_distance(problem, slack)
        # An infinite risk gives NaN if its reference weight underflows.
        kl_qp = jnp.where(jnp.isnan(kl_qp), jnp.inf, kl_qp)
        value = problem.min_risk + problem.lam * (slack + kl_qp)
        if problem.outside_risk is None:
            return value
        return jnp.where(slack < -1, problem.outside_risk + problem.lam * (1 + kl_qp), value)

    def normalizer(self, problem: Problem) -> Array:
        root = problem.lam * self.gap - problem.min_risk
        if problem.outside_risk is None:
            return root
        return jnp.where(self.outside_mass > 0, -problem.outside_risk, root)

    def normalizer_shift(self, offset: Array, lam: Array) -> Array:
        return -offset

    def expected_risk(self, problem: Problem) -> Array:
        def terms(models: Models) -> list[Array]:
            infinite = jnp.where(models.excess == jnp.inf, models.mass, 0)
            return [self.weights(models) * models.finite_excess, infinite]

        excess, infinite_mass = problem.means(terms)
        inside = problem.min_risk + problem.lam * excess
        if problem.outside_risk is None:
            return inside
        by_lemma_6 = (problem.lam + problem.outside_risk) - problem.lam * infinite_mass
        return jnp.where(self.outside_mass > 0, by_lemma_6, inside)

    def sum_of_squares(self, problem: Problem) -> Array:
        squares = problem.shared_mean(lambda models: self.weights(models) ** 2)
        return squares / problem.total_mass + self.outside_mass**2

    # The derivative rule. With the response r = 1/(K̄ + L), the implicit function theorem gives
    #
    #     dK̄ = (dλ/λ² + Σ r dq − Σ q r² dL) / Σ q r².

    def d_normalizer(self, at: Linearization) -> Array:
        return _d_normalizer_and_risk(at)[0] - at.d_mean_risk

    def d_expected_risk(self, at: Linearization) -> Array:
        return _d_normalizer_and_risk(at)[1] + at.d_mean_risk

    def d_log_response(self, at: Linearization) -> Array:
        return jnp.where(at.active, at.pushed_by_risks(at.answer) - at.uptake * _inflow(at), 0)

    def gain(self, at: Linearization) -> Array:
        return at.measure.response / at.scaled_lam

    def curvature(self, at: Linearization) -> Array:
        # Two forms of one product. The first is free of λ, but its q may underflow.
        q, p, _, response = at.measure
        by_q = q * response * response
        if at.sample.log_q is None:
            return by_q
        return jnp.where(response < 1 / jnp.finfo(q.dtype).eps, by_q, p * at.gain)

    def shares(self, at: Linearization) -> Array | None:
        if at.sample.log_q is not None:  # A light best model can have any curvature.
            return None
        each = self.curvature(at)
        return each * (1 / jnp.where(at.has_pivot, at.sum(each), jnp.inf))

    def centred_log_ratio(self, at: Linearization) -> Array:
        return at.centred(lambda solved: measure(solved).log_ratio)

    def anchor_gain(self, at: Linearization, log_ratio: Array) -> Array:
        growth = jnp.exp(log_ratio - lax.stop_gradient(log_ratio)) / at.scaled_lam
        response = growth / jnp.where(at.solved.is_empty, 1, self.gap)
        return jnp.minimum(response, response_ceiling(response)) / at.scaled_lam

    def d_regularizer_at_fixed_p(self, at: Linearization) -> Array:
        return -at.d_mean_under_q(at.measure.log_ratio)


@jax.custom_jvp
def _log_ratio_from_anchor(log_ratio: Array, excess: Array) -> Array:
    """The anchor's gap may underflow, and its square does so far sooner. The rule needs neither."""
    return jnp.where(excess == 0, log_ratio, -jnp.log(jnp.exp(-log_ratio) + excess))


_log_ratio_from_anchor.defjvps(
    lambda d_log_ratio, value, log_ratio, _: jnp.exp(value - log_ratio) * d_log_ratio,
    lambda d_excess, value, *_: (
        -jnp.exp(jnp.minimum(value, math.log(response_ceiling(value)))) * d_excess
    ),
)


def _inflow(at: Linearization) -> Array:
    """The mass that λ and Q would add to P if K̄ stood still."""
    return at.d_lam / at.lam + at.reweighting


def _d_normalizer_and_risk(at: Linearization) -> tuple[Array, Array]:
    """The parts of dK̄ and dE_P[L] that come from λ and Q.

    K̄ + E_P[L] = λ·Q(L < ∞) (Lemma 6). The one that moves less with λ gives the other.
    """
    slope = at.curvature.compliance / at.scaled_lam
    d_normalizer = at.unit * slope * _inflow(at)
    d_risk = at.unit * at.flow_by_log_q(at.scaled_risks)
    d_sum = jnp.zeros_like(at.lam)
    infinite_q = jnp.where(at.active, 0, at.measure.q)
    if at.moves_lam:
        d_risk += at.sum(at.flow_of(at.scaled_risks) * at.scaled_risks) * at.d_lam
        d_sum += at.d_lam * (1 - at.sum(infinite_q))
    if at.moves_log_q:
        d_sum -= at.lam * at.sum(infinite_q * at.d_log_q)
    return (
        jnp.where(slope < 0.5, d_normalizer, d_sum - d_risk),
        jnp.where(slope < 0.5, d_sum - d_normalizer, d_risk),
    )
