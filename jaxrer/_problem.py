"""A sample and λ, brought to the scale on which the solvers work."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrer import _passes
from jaxrer._passes import Cost
from jaxrer._sample import Sample
from jaxrer._status import Status, first_failure, one_or_nan
from jaxrer._tuning import tuning

# Rows this short are summed faster by the pass that suits any term.
_SHORT_ROW = 8


class Models(NamedTuple):
    """Some models of a problem. A removed one has no mass and no excess.

    Attributes:
        excess: x = (L − min L)/λ.
        mass: The reference weight q, times the problem's `total_mass`.
        log_mass: Its logarithm, which does not underflow.
    """

    excess: Array
    mass: Array
    log_mass: Array

    @property
    def finite_excess(self) -> Array:
        """The excess with 0 for +inf, so that it can be multiplied by a weight of 0."""
        return jnp.where(self.excess == jnp.inf, 0, self.excess)


Term = Callable[[Models], Array]
Terms = Callable[[Models], Sequence[Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """What both solvers start from. Values for each row keep a sample axis of length one.

    Only `sample`, `lam`, `outside_risk` and `budget` carry derivatives. `min_risk` and
    `outside_risk` are signed so that lower is better, and `status` tells what is wrong before any
    solving.

    `limit` is -1 where `lam` stands in for λ → 0, +1 where it does for λ → ∞, and otherwise 0.
    """

    sample: Sample
    lam: Array
    outside_risk: Array | None
    min_risk: Array
    max_log_q: Array
    min_log_q: Array
    total_mass: Array
    status: Array
    limit: Array | None = None
    budget: Array | None = None

    def models(self, block: Sample | None = None, *, masks: bool = True) -> Models:
        """The models of a block, or else all. Without `masks`, a removed one has any excess."""
        block = self.sample if block is None else block
        difference = block.risks.astype(block.dtype) - block.signed(self.min_risk)
        excess = difference * (block.sign / self.lam)
        if masks:
            excess = block.masked(excess, 0.0)
        if self.limit is not None:
            excess = jnp.where((self.limit < 0) & (excess > 0), jnp.inf, excess)
        if block.log_q is None:
            mass = jnp.asarray(True if block.where is None else block.where, block.dtype)
            return Models(excess, mass, block.kept_log_q())
        # Two spellings, since XLA would write to memory what a sum shares with the total mass.
        log_q = block.kept_log_q()
        log_mass = log_q - self.max_log_q if masks else log_q + -self.max_log_q
        # A heavy model's excess must round alike in all kernels. `abs` stops a fused multiply-add.
        return Models(jnp.abs(excess), jnp.exp(log_mass), log_mass)

    def pinned_to(self, state: Array) -> "Problem":
        """The problem for passes in the loop that carries `state`. See `_passes.pinned`."""
        return dataclasses.replace(self, sample=_passes.pinned(self.sample, state))

    def sums(self, terms: Terms, cost: Cost = Cost.HIGH) -> list[Array]:
        """Sums each term over the sample, in one pass."""
        return self.sample.reduce(_passes.SUM, lambda block: terms(self.models(block)), cost)

    def means(self, terms: Terms) -> list[Array]:
        """The sums over the total mass, so that the term `mass * f` gives E_Q[f]."""
        # Summing the mass again is nearly free, and lets `jit` drop the pass for `total_mass`.
        total_mass, *sums = self.sums(lambda models: [models.mass, *terms(models)])
        return [total / total_mass for total in sums]

    def mean(self, term: Term) -> Array:
        """The same for one term of branch-free arithmetic."""
        if self.sample.risks.shape[self.sample.axis] <= _SHORT_ROW:
            return self.means(lambda models: [term(models)])[0]
        total, total_mass = self._sum_and_mass(term, Cost.BRANCH_FREE)
        return total / total_mass

    def every(self, term: Term, block: Sample | None = None) -> Array:
        """The term of each model, or zero if it is removed. Masking last makes that one kernel."""
        block = self.sample if block is None else block
        return block.masked(term(self.models(block, masks=False)), 0.0)

    def reciprocal(self, total: Array) -> Array:
        """What scales terms that sum to `total` to one: zero in an empty row, NaN in a bad one."""
        scale = one_or_nan(self.status) / total
        return scale if self.sample.is_uniform else jnp.where(self.status == Status.EMPTY, 0, scale)

    def shared_sum_and_mass(self, term: Term, cost: Cost) -> list[Array]:
        """Where it pays, `jit` computes once what such sums and the weights have in common."""
        if not self._shares_terms:
            return self._sum_and_mass(term, cost)
        return [*self.sample.plain_sums(lambda block: [self.every(term, block)]), self.total_mass]

    def shared_mean(self, term: Term) -> Array:
        total, total_mass = self.shared_sum_and_mass(term, Cost.HIGH)
        return total / total_mass

    def sum_masses(self) -> Array:
        if self._shares_terms or self._skips_masks:
            return self.sample.plain_sums(lambda block: [self.models(block).mass])[0]
        return self.sums(lambda models: [models.mass], Cost.LOW)[0]

    def largest(self, term: Term) -> Array:
        """The maximum of a short term over the sample."""
        return self.sample.reduce(_passes.MAX, lambda b: [term(self.models(b))], Cost.LOW)[0]

    def _sum_and_mass(self, term: Term, cost: Cost) -> list[Array]:
        """The sum of a term, and the total mass."""

        def masked() -> list[Array]:
            return self.sums(lambda models: [term(models), models.mass], cost)

        def unmasked() -> list[Array]:
            return self.sample.plain_sums(
                lambda block: [term(self.models(block, masks=False)), self.models(block).mass]
            )

        if self.sample.is_uniform:
            return [*self.sums(lambda models: [term(models)], cost), self.total_mass]
        if cost is not Cost.BRANCH_FREE or not self._skips_masks:
            return masked()
        return lax.cond(_passes.max_over_batch(self.min_log_q == -jnp.inf), masked, unmasked)

    @property
    def _shares_terms(self) -> bool:
        """Whether to write terms to memory, and not compute them again in each pass."""
        return not self.sample.is_split and self.sample.risks.size <= tuning().shared_up_to

    @property
    def _skips_masks(self) -> bool:
        """Without a mask a pass is twice as fast, and most samples remove no model."""
        return self.is_long(tuning().unmasked_from) and self.sample.has_plain_log_q

    def is_long(self, least_size: float) -> bool:
        """Whether there are this many risks, in rows long enough for a pass of a special form."""
        risks, axis = self.sample.risks, self.sample.axis
        is_large = self.saves_passes and risks.size >= least_size
        return is_large and risks.shape[axis] >= tuning().long_row

    @property
    def saves_passes(self) -> bool:
        """Whether to spend a branch or a loop on skipping a pass."""
        # Under `vmap`, `cond` refuses arrays on Explicit axes.
        return not self.sample.is_split and self.sample.risks.size >= tuning().branch_from

    def if_needed(self, is_needed: Array, passes: Callable[[], Array]) -> Array:
        """The value that `passes` gives each row. It may be zero if no row needs it."""
        if not self.saves_passes:
            return passes()
        return lax.cond(_passes.max_over_batch(is_needed), passes, lambda: jnp.zeros_like(self.lam))


def lam_range(dtype: np.dtype) -> tuple[float, float]:
    """The λ that a dtype can serve. Above it, (L − min L)/λ would underflow for ordinary risks."""
    limits = np.finfo(dtype)
    return float(limits.tiny), float(limits.eps / limits.tiny)


def pose(sample: Sample, lam: Array, outside_risk: Array | None) -> Problem:
    """Finds the extremes of the sample, and the rows that cannot be solved."""
    min_risk, max_log_q, min_log_q = lax.stop_gradient(sample).extremes()

    def per_row(value: Array) -> Array:
        value = jnp.expand_dims(value, sample.axis) if value.ndim else value
        return jnp.zeros_like(min_risk) + value.astype(sample.dtype)

    is_shared, lam = lam.size < min_risk.size, per_row(lam)
    if not is_shared:
        # XLA would shape the solver's λ unlike the solution's, or hoist L − min L out of a loop
        # over λ once for each, and so miss the terms that they share.
        lam, min_risk = lax.optimization_barrier((lam, min_risk))
    lowest_lam, highest_lam = lam_range(sample.dtype)
    checks = [
        (max_log_q == -jnp.inf, Status.EMPTY),
        (~((lam >= lowest_lam) & (lam <= highest_lam)), Status.BAD_LAM),
        (max_log_q == jnp.inf, Status.BAD_LOG_Q),
        (~(min_risk > -jnp.inf), Status.BAD_RISK),
        (min_risk == jnp.inf, Status.ALL_INFINITE),
    ]
    if outside_risk is not None:
        outside_risk = sample.signed(per_row(outside_risk))
        checks.append((~(outside_risk > -jnp.inf), Status.BAD_OUTSIDE_RISK))

    # A minimum can drop NaN. Without inf − inf, the solver's sums show if there was one.
    min_risk = jnp.minimum(min_risk, jnp.finfo(sample.dtype).max)
    size = jnp.full_like(min_risk, sample.size)
    status = first_failure(*checks)
    problem = Problem(sample, lam, outside_risk, min_risk, max_log_q, min_log_q, size, status)
    if sample.is_uniform:
        return problem
    total_mass = lax.stop_gradient(problem).sum_masses()
    if sample.is_split:  # Makes the solver wait for the sum.
        problem = dataclasses.replace(problem, status=jnp.where(total_mass < 0, -1, problem.status))
    return dataclasses.replace(problem, total_mass=total_mass)
