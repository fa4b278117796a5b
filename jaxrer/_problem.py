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
from jaxrer._status import Status, first_failure
from jaxrer._tuning import tuning

# Short rows are summed faster by the pass that suits any term, and longer ones too with `log_q`.
_SHORT_ROW, _UNMASKED_ROWS_FROM = 8, 128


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
        """The models of a block of the sample, or else all of them."""
        block = self.sample if block is None else block
        difference = block.risks.astype(block.dtype) - block.signed(self.min_risk)
        excess = difference * (block.sign / self.lam)
        if masks:
            excess = block.masked(excess, 0.0)
        if self.limit is not None:
            excess = jnp.where((self.limit < 0) & (excess > 0), jnp.inf, excess)
        if block.log_q is None:
            return Models(excess, block.masked(jnp.ones((), block.dtype), 0.0), block.kept_log_q())
        log_mass = block.kept_log_q() - self.max_log_q
        return Models(excess, jnp.exp(log_mass), log_mass)

    def pinned_to(self, state: Array) -> "Problem":
        """Keeps passes inside the loop that carries `state`. Hoisted parts would be written out."""
        sample, _ = lax.optimization_barrier((self.sample, state))
        return dataclasses.replace(self, sample=sample)

    def sums(self, terms: Terms, cost: Cost = Cost.HIGH) -> list[Array]:
        """Sums each term over the sample, in one pass."""
        return self.sample.reduce(_passes.SUM, lambda block: terms(self.models(block)), cost)

    def means(self, terms: Terms) -> list[Array]:
        """The sums over the total mass, so that the term `mass * f` gives E_Q[f]."""
        # Summing the mass again is nearly free, and lets `jit` drop the pass for `total_mass`.
        total_mass, *sums = self.sums(lambda models: [models.mass, *terms(models)])
        return [total / total_mass for total in sums]

    def sum_and_mass(self, term: Term) -> list[Array]:
        """The sum of a term of branch-free arithmetic, and the total mass."""
        if self.sample.is_uniform:
            return [*self.sums(lambda models: [term(models)], Cost.BRANCH_FREE), self.total_mass]
        total, total_mass = self._unmasked_if_possible(
            lambda models: [self.sample.sum(term(models)), jnp.zeros_like(self.lam)],
            lambda: self.sums(lambda models: [term(models), models.mass], Cost.BRANCH_FREE),
        )
        # Two ordinary sums in one branch would write what they share to memory.
        (total_mass,) = self._unmasked_if_possible(
            lambda models: [self.sample.sum(models.mass)], lambda: [total_mass]
        )
        return [total, total_mass]

    def mean(self, term: Term) -> Array:
        """Their quotient."""
        if self.sample.risks.shape[self.sample.axis] <= _SHORT_ROW:
            return self.means(lambda models: [term(models)])[0]
        total, total_mass = self.sum_and_mass(term)
        return total / total_mass

    def reduce(self, reduction: _passes.Reduction, term: Term) -> Array:
        """The sum or the maximum of a short term over the sample."""
        return self._unmasked_if_possible(
            lambda models: [reduction.along(term(models), axis=self.sample.axis, keepdims=True)],
            lambda: self.sample.reduce(reduction, lambda b: [term(self.models(b))], Cost.LOW),
        )[0]

    def _unmasked_if_possible(
        self, unmasked: Callable[[Models], list[Array]], masked: Callable[[], list[Array]]
    ) -> list[Array]:
        """Without a mask a pass is twice as fast, and most samples remove no model."""
        sample = self.sample
        is_large = self.saves_passes and sample.risks.size >= tuning().unmasked_from
        is_long = sample.risks.shape[sample.axis] >= _UNMASKED_ROWS_FROM
        if not (is_large and is_long and sample.has_plain_log_q):
            return masked()
        removes_any = _passes.max_over_batch(self.min_log_q == -jnp.inf)
        return lax.cond(removes_any, masked, lambda: unmasked(self.models(masks=False)))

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

    lam = per_row(lam)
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

    size = jnp.full_like(min_risk, sample.size)
    status = first_failure(*checks)
    problem = Problem(sample, lam, outside_risk, min_risk, max_log_q, min_log_q, size, status)
    if sample.is_uniform:
        return problem
    total_mass = lax.stop_gradient(problem).reduce(_passes.SUM, lambda models: models.mass)
    if sample.is_split:  # Makes the solver wait for the sum.
        problem = dataclasses.replace(problem, status=jnp.where(total_mass < 0, -1, problem.status))
    return dataclasses.replace(problem, total_mass=total_mass)
