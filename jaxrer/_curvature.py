"""Deviations from a mean that is weighted by curvature: the core of every derivative of P.

A push v moves each weight by w·(v − v̄), where w is the model's curvature and v̄ = Σ w·v / Σ w is
what the normaliser takes back. If one model holds nearly all the curvature, its v − v̄ cancels. So
the model with the most, the pivot, is kept out of every sum, and its entry is built from the rest:

    w·(v − v̄) = (w/Σw)·(v·Σ'w − Σ'w·v),   with Σ' over the others.

The transpose of these formulas has the same form, so forward and reverse mode are equally exact.
"""

from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._sample import Sample


class Curvature:
    """The curvature of each model of a sample, and the pivot of each row.

    Args:
        sample: The sample.
        each: The curvature w, which is zero where P has no mass by construction.
        has_pivot: False where a row is empty, or its mass has left the support. The outside model
            then has infinite curvature, and values must be measured from its value.
    """

    def __init__(self, sample: Sample, each: Array, has_pivot: Array) -> None:
        self._sample, self._has_pivot = sample, has_pivot
        self._choice = sample.choose(each)
        self.pivot = self._choice.marks & has_pivot
        self._others = jnp.where(self.pivot, 0, each)
        self._of_others = sample.sum(self._others)

        of_pivot = self.at_pivot(each, otherwise=1)
        # The derivative of a quotient squares its divisor, which would overflow unscaled.
        scale = lax.stop_gradient(1 / of_pivot)
        inverse = scale / (of_pivot * scale)
        self.pivot_share = jnp.where(has_pivot, 1 / (1 + self._of_others * inverse), 0)
        # 1/Σw: how far the normaliser moves to take back one unit of mass.
        self.compliance = self.pivot_share * inverse

    def at_pivot(self, values: Array, otherwise: float = 0) -> Array:
        return jnp.where(self._has_pivot, self._sample.pick(values, self._choice), otherwise)

    @cached_property
    def shares(self) -> Array:
        """w/Σw."""
        return jnp.where(self.pivot, self.pivot_share, self._others * self.compliance)

    def flow(self, values: Array, *, is_tangent: bool = False) -> Array:
        """w·(v − v̄)."""
        return self.deviation(values, self._others, self.pivot_share, is_tangent=is_tangent)

    def deviation(
        self, values: Array, gain: Array, pivot_uptake: Array, *, is_tangent: bool = False
    ) -> Array:
        """gain·(v − v̄), given the pivot's gain/Σw. Unless v is a tangent, the pivot's must be 0.

        A pick costs no pass, and neither does a mask. A tangent gets the operations whose
        transposes they are, since reverse mode is the usual one.
        """
        sample = self._sample
        if is_tangent:
            own = sample.sum(jnp.where(self.pivot, values, 0))
        else:
            # Reading one element would stop a CPU kernel's vectorisation.
            own = _known(jnp.zeros_like(self.pivot_share), self.at_pivot(values))
        pull = sample.sum(self._others * values)
        mean = self.pivot_share * own + self.compliance * pull
        pivot = pivot_uptake * (self._of_others * own - pull)
        others = jnp.where(self.pivot, 0, gain) * (values - mean)
        if is_tangent:
            return others + sample.place(jnp.where(self._has_pivot, pivot, 0), self._choice, others)
        return jnp.where(self.pivot, pivot, others)

    def balanced(self, inflow: Array) -> Array:
        """A change in each weight, once the normaliser has taken back the total."""
        own = self._sample.sum(jnp.where(self.pivot, inflow, 0))
        rest = self._sample.sum(jnp.where(self.pivot, 0, inflow))
        pivot = self._of_others * self.compliance * own - self.pivot_share * rest
        return jnp.where(self.pivot, pivot, inflow - self.shares * (own + rest))


def deviation_among_shares(
    sample: Sample, shares: Array, values: Array, *, is_tangent: bool
) -> Array:
    """v − v̄ if the w sum to one. A pivot then shows by its size, and needs no search.

    Unless v is a tangent, the pivot's must be 0.
    """

    def total(terms: Array) -> Array:
        # Without a branch, the CPU's library for sums would take on what follows, and be slow.
        return jnp.where(lax.optimization_barrier(True), sample.sum(terms), 0)

    dominates = shares > 5 / 9
    relative = jnp.where(dominates, 0, values - total(jnp.where(dominates, values, 0)))
    values = relative if is_tangent else _known(values, relative)
    return values - total(shares * values)


@jax.custom_jvp
def _known(value: Array, expression: Array) -> Array:
    """An expression whose value is known, so that only its derivative is computed."""
    return value


_known.defjvps(None, lambda tangent, *_: tangent)
