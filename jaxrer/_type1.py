"""Type-I: minimise E_P[L] + λ·D(P‖Q). The solution is the Gibbs measure p = q·exp(−K − L/λ).

With the excess x = (L − min L)/λ and Z = E_Q[exp(−x)], that is p = q·exp(−x)/Z.
"""

import dataclasses
import math
from collections.abc import Hashable
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrer import _inputs, _quantities
from jaxrer._linearization import Linearization
from jaxrer._passes import Cost
from jaxrer._problem import Models, Problem
from jaxrer._solution import Solution, solve
from jaxrer._status import Status, first_failure


def type1(
    risks: ArrayLike,
    lam: ArrayLike,
    *,
    log_q: ArrayLike | None = None,
    where: ArrayLike | None = None,
    favor: _inputs.Favor = "low",
    axis: int = -1,
    axis_name: Hashable | None = None,
) -> Solution:
    """Minimises E_P[L] + λ·D(P‖Q) over P. The weights are pᵢ = qᵢ·exp(−K − Lᵢ/λ).

    Args:
        risks: The risk Lᵢ of each model along `axis`. Other axes are batch axes.
        lam: λ > 0. A scalar, or an array of the batch's rank that broadcasts to its shape.
        log_q: Each model's unnormalised log mass in the sample, of the rank of `risks` or 1-D
            along `axis`. Leave it out for draws from Q: it is not their log density.
        where: False removes a model, whatever its risk holds. Shaped like `log_q`.
        favor: "high" maximises E_P[L] − λ·D instead, which gives the worst case.
        axis: The sample axis.
        axis_name: An axis of `shard_map` or `vmap` over which the sample continues.

    Example:
        >>> print(jaxrer.type1(jnp.array([0.0, 3.0]), 2.0).weights)
        [0.8176 0.1824]
    """
    sample = _inputs.as_sample(risks, log_q, where, favor, axis, axis_name)
    return solve(_find_tilt, sample, _inputs.as_lam(lam, sample), None)


def _find_tilt(problem: Problem) -> "GibbsTilt":
    def measure_shortfall() -> Array:
        return problem.mean(lambda models: models.mass * -jnp.expm1(-models.excess))

    shift = _shift(problem)
    tilted = partial(_tilted, shift=shift)
    shifted_sum, total_mass = problem.shared_sum_and_mass(tilted, Cost.BRANCH_FREE)
    shifted_z = shifted_sum / total_mass
    log_z = shift + jnp.log(shifted_z)
    # At large λ, Z rounds to one and only its shortfall 1 − Z keeps any digits.
    is_near_one = log_z > -0.25
    shortfall = problem.if_needed(is_near_one, measure_shortfall)
    log_z = jnp.where(is_near_one, jnp.log1p(-shortfall), log_z)
    return GibbsTilt(log_z, shift, shifted_z, shifted_sum)


def _shift(problem: Problem) -> Array:
    """The log of the largest tilted mass, if the best model may be too light to set the scale."""

    def largest_exponent() -> Array:
        return problem.largest(lambda models: models.log_mass - models.excess)

    if problem.sample.log_q is None:
        return jnp.zeros_like(problem.lam)
    is_needed = problem.min_log_q - problem.max_log_q < math.log(jnp.finfo(problem.lam.dtype).eps)
    shift = problem.if_needed(is_needed, largest_exponent)
    # It is −inf if every risk is infinite, and would then pass for a NaN risk in the sum.
    return jnp.where(is_needed & (shift > -jnp.inf), shift, 0)


def _exponent(models: Models, shift: Array) -> Array:
    # With equal masses the first part is zero. XLA drops it from a sum, but not from a difference.
    return models.log_mass - shift + -models.excess


def _tilted(models: Models, shift: Array) -> Array:
    return jnp.exp(_exponent(models, shift))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GibbsTilt:
    """log Z, and Z itself as `shifted_z`·exp(`shift`). The methods are those of `Tilt`."""

    log_z: Array
    shift: Array
    shifted_z: Array
    shifted_sum: Array

    reverse: ClassVar[bool] = False

    @property
    def status(self) -> Array:
        return first_failure((jnp.isnan(self.shifted_sum), Status.BAD_RISK))

    @property
    def objective_status(self) -> Array:
        return self.status

    @property
    def steps(self) -> Array:
        return jnp.zeros_like(self.log_z, jnp.int32)

    @property
    def outside_mass(self) -> Array:
        return jnp.zeros_like(self.log_z)

    def weights(self, models: Models) -> Array:
        return _tilted(models, self.shift) / self.shifted_z

    def probabilities(self, problem: Problem) -> Array:
        # The sum spreads a NaN risk by itself. Testing it would stop XLA from fusing it in.
        scale = problem.reciprocal(self.shifted_sum)
        return problem.every(partial(_tilted, shift=self.shift)) * scale

    def log_probabilities(self, problem: Problem) -> Array:
        # These need neither the total mass nor the digits that `log_z` spends a pass on.
        exponents = _exponent(problem.models(masks=False), self.shift)
        exponents = problem.sample.masked(exponents, -jnp.inf)
        return exponents + jnp.log(problem.reciprocal(self.shifted_sum))

    def log_ratio(self, excess: Array) -> Array:
        return -self.log_z - excess

    def response(self, excess: Array) -> Array:
        return jnp.ones_like(self.log_z)

    def log_ratio_from_anchor(self, log_ratio: Array, excess: Array) -> Array:
        return log_ratio - excess

    def ratio_from_anchor(self, log_ratio: Array, excess: Array) -> Array:
        return jnp.exp(self.log_ratio_from_anchor(log_ratio, excess))

    def objective(self, problem: Problem) -> Array:
        return problem.min_risk - problem.lam * self.log_z

    def normalizer(self, problem: Problem) -> Array:
        return self.log_z + self.normalizer_shift(problem.min_risk, problem.lam)

    def normalizer_shift(self, offset: Array, lam: Array) -> Array:
        return -offset / lam

    def expected_risk(self, problem: Problem) -> Array:
        def term(models: Models) -> Array:
            # Masking the product, and not the excess, leaves XLA one array fewer to write.
            product = _tilted(models, self.shift) * models.excess
            return jnp.where(models.excess == jnp.inf, 0, product)

        # Dividing by the tilted sum here and below saves the pass for the total mass.
        total, _ = problem.shared_sum_and_mass(term, Cost.HIGH)
        return problem.min_risk + problem.lam * (total / self.shifted_sum)

    def sum_of_squares(self, problem: Problem) -> Array:
        def term(models: Models) -> Array:
            return (_tilted(models, self.shift) / self.shifted_sum) ** 2

        return problem.shared_sum_and_mass(term, Cost.HIGH)[0]

    # Derivatives.

    def gain(self, at: Linearization) -> Array:
        return at.scaled_lam**-2

    def curvature(self, at: Linearization) -> Array:
        return at.measure.p * at.gain

    def shares(self, at: Linearization) -> Array | None:
        return at.measure.p

    def centred_log_ratio(self, at: Linearization) -> Array:
        return -at.scaled_risks / at.scaled_lam

    def anchor_gain(self, at: Linearization, log_ratio: Array) -> Array:
        return at.gain

    def d_log_response(self, at: Linearization) -> Array:
        return jnp.zeros_like(at.lam)

    def d_normalizer(self, at: Linearization) -> Array:
        by_lam = _quantities.expected_risk(at.solved) / at.lam * at.d_lam
        return (by_lam - at.d_risk_at_fixed_p) / at.lam + at.reweighting

    def d_expected_risk(self, at: Linearization) -> Array:
        return at.d_risk_at_fixed_p + at.unit * at.flow(at.scaled_risks)

    def d_regularizer_at_fixed_p(self, at: Linearization) -> Array:
        return -at.reweighting
