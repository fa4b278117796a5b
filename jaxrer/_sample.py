"""A weighted sample of Q with its risks: the only code that knows masks, signs and named axes."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrer import _passes
from jaxrer._devices import num_devices, sharded_like
from jaxrer._passes import Cost


class Choice(NamedTuple):
    """One model of each row, as a mask and as its index on this device."""

    marks: Array
    position: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sample:
    """The caller's arrays, unconverted so that a pass needs no copy of them.

    Attributes:
        risks: One risk for each model, in the caller's sign and dtype.
        log_q: Unnormalised log masses, of the rank of `risks`; None if they are equal.
        where: Which models to keep, of the rank of `risks`; None to keep all.
        axis: The sample axis. It is negative, so that it survives `vmap`.
        axis_name: A mapped axis over which the sample continues.
        sign: 1 to favour low risks, -1 to favour high ones.
    """

    risks: Array
    log_q: Array | None
    where: Array | None
    axis: int = dataclasses.field(metadata={"static": True})
    axis_name: Hashable | None = dataclasses.field(metadata={"static": True})
    sign: int = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        """The dtype of all arithmetic and results."""
        return np.dtype(np.float64 if self.risks.dtype == np.float64 else np.float32)

    @property
    def size(self) -> int:
        """How many models there are on all devices, removed ones included."""
        devices = 1 if self.axis_name is None else lax.axis_size(self.axis_name)
        return self.risks.shape[self.axis] * devices

    @property
    def batch_shape(self) -> tuple[int, ...]:
        position = self.risks.ndim + self.axis
        return self.risks.shape[:position] + self.risks.shape[position + 1 :]

    @property
    def is_uniform(self) -> bool:
        return self.log_q is None and self.where is None

    @property
    def has_plain_log_q(self) -> bool:
        """Whether there is a `log_q` and no `where`, and nothing to convert or broadcast."""
        if self.log_q is None or self.where is not None:
            return False
        is_alike = (self.log_q.shape, self.log_q.dtype) == (self.risks.shape, self.risks.dtype)
        return is_alike and self.risks.dtype == self.dtype

    @property
    def is_split(self) -> bool:
        """Whether a pass may end in a collective.

        Each must then depend on the one before. XLA's CPU back end runs a loop beside unrelated
        work, and can deadlock when devices reach two collectives in different orders.
        """
        return self.axis_name is not None or num_devices(self) > 1

    def signed(self, risks: Array) -> Array:
        """Converts between the caller's risks and ours, of which the lowest is always best."""
        return risks.astype(self.dtype) if self.sign > 0 else -risks.astype(self.dtype)

    def masked(self, values: Array, fill: Array | float) -> Array:
        """Puts `fill` in place of the values of removed models."""
        if self.where is not None:
            values = jnp.where(self.where, values, fill)
        if self.log_q is not None:
            values = jnp.where(self.log_q == -jnp.inf, fill, values)
        return values

    def kept_log_q(self) -> Array:
        """`log_q` in our dtype, with -inf for every removed model."""
        log_q = jnp.zeros((), self.dtype) if self.log_q is None else self.log_q.astype(self.dtype)
        return log_q if self.where is None else jnp.where(self.where, log_q, -jnp.inf)

    def reduce(self, reduction: _passes.Reduction, terms: _passes.Terms, cost: Cost) -> list[Array]:
        """Reduces `terms(block)` over the sample in one pass. See `_passes.reduce`."""
        if cost is Cost.BRANCH_FREE and not (self.is_uniform and self.risks.dtype == self.dtype):
            cost = Cost.LOW if self.log_q is None else Cost.MEDIUM
        return _passes.reduce(reduction, terms, cost, self, self.axis, self.axis_name)

    def plain_sums(self, terms: _passes.Terms) -> list[Array]:
        """The same sums without blocks. XLA writes to memory whatever it cannot fuse."""
        return _passes.reduce(_passes.SUM, terms, Cost.BRANCH_FREE, self, self.axis, self.axis_name)

    def extremes(self) -> tuple[Array, Array, Array]:
        """The lowest risk, and the largest and least `log_q`. Only the largest sees NaN, as inf."""

        # The risks keep the caller's sign: XLA would write their negation to memory.
        def terms(block: Sample) -> list[Array]:
            risks = block.masked(block.risks.astype(self.dtype), self.sign * jnp.inf)
            if block.is_uniform:
                return [risks]
            log_q = block.kept_log_q()
            negated = -self.sign * jnp.where(jnp.isnan(log_q), jnp.inf, log_q)
            return [risks, negated] if block.log_q is None else [risks, negated, self.sign * log_q]

        reduction = _passes.MIN if self.sign > 0 else _passes.MAX
        best, *others = map(self.signed, self.reduce(reduction, terms, Cost.BRANCH_FREE))
        zeros = jnp.zeros_like(best)
        return best, -others[0] if others else zeros, others[1] if others[1:] else zeros

    def has_nan_risk(self) -> Array:
        """Found through a sum, which passes NaN on. Magnitudes cannot cancel to inf − inf."""

        def terms(block: Sample) -> list[Array]:
            return [jnp.abs(block.masked(block.risks.astype(self.dtype), 0.0))]

        return jnp.isnan(self.reduce(_passes.SUM, terms, Cost.BRANCH_FREE)[0])

    def sum(self, values: Array) -> Array:
        """Sums a whole array over the sample, differentiably."""
        total = jnp.sum(values, axis=self.axis, keepdims=True)
        return total if self.axis_name is None else lax.psum(total, self.axis_name)

    def choose(self, scores: Array) -> Choice:
        """Exactly one model of each row: the one that scores highest."""
        scores = lax.stop_gradient(scores)
        index = _passes.argmax(scores, self.axis)
        positions = lax.broadcasted_iota(index.dtype, scores.shape, scores.ndim + self.axis)
        marks = sharded_like(scores, positions) == index
        if self.axis_name is not None:
            largest = jnp.max(scores, axis=self.axis, keepdims=True)
            device = lax.axis_index(self.axis_name)
            bid = jnp.where(largest == lax.pmax(largest, self.axis_name), device, -1)
            marks &= device == lax.pmax(bid, self.axis_name)
        return Choice(marks, index)

    def pick(self, values: Array, choice: Choice) -> Array:
        """The chosen model's value, without a pass if the row lies on one device."""
        if self.is_split:
            return self.sum(jnp.where(choice.marks, values, 0))
        values = jnp.broadcast_to(values, choice.marks.shape)
        return jnp.take_along_axis(values, choice.position, self.axis, mode="promise_in_bounds")

    def place(self, value: Array, choice: Choice, like: Array) -> Array:
        """The transpose of `pick`: zeros, but for the chosen model."""
        if self.is_split:
            return jnp.where(choice.marks, value, 0)
        return jax.linear_transpose(lambda values: self.pick(values, choice), like)(value)[0]

    def thinned(self, size: int) -> Self:
        """About `size` evenly spaced models, which represent sorted input as well as shuffled."""
        # An odd stride does not fall in step with a grid whose sides are powers of two.
        stride = self.risks.shape[self.axis] // size | 1
        return jax.tree.map(
            lambda x: lax.slice_in_dim(x, stride // 2, None, stride, self.axis), self
        )
