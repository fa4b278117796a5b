"""A histogram of excess risks on a logarithmic scale: an ε-net on the risk axis.

A value's bin is the top bits of its float32. A bin keeps its mass and three moments, which two
atoms reproduce (Gauss quadrature), so a smooth function errs by the fourth power of the bin's
width. Zero and +inf have bins of their own, and stay exact.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._devices import by_shard, map_shards
from jaxrer._tuning import tuning

_MANTISSA_BITS = 23
# log₂ of the bins in an octave. Weights that span hundreds in the log let exp(−excess/λ) matter at
# exponents of hundreds, which takes narrower bins.
_EQUAL_BITS, _WEIGHTED_BITS = 6, 9
# How many values share one running sum. A longer one would lose digits, or overflow its limbs.
_RUN = 2**16
_LIMB = 2.0**15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bins:
    """The histogram of one row.

    Attributes:
        sums: Σ w·δᵏ for k from 0 to 3, with δ a value's offset from its bin's centre, in widths.
        log_scale: The log mass that w = 1 stands for in each bin; None if all masses are equal.
    """

    sums: Array
    log_scale: Array | None

    @property
    def occupied(self) -> Array:
        return self.sums[..., 0] > 0

    def atoms(self, capacity: int | None = None) -> tuple[Array, Array, Array]:
        """Two atoms for each bin, or for `capacity` occupied ones: excess, log scale and w."""
        index, is_used = jnp.arange(len(self.sums)), self.occupied
        if capacity is not None:
            (index,) = jnp.nonzero(is_used, size=capacity)
            is_used = jnp.arange(capacity) < is_used.sum()
        mass = jnp.where(is_used, self.sums[index, 0], 0)
        mean, square, cube = self.sums[index, 1:].T / jnp.where(is_used, mass, 1)[None]
        variance = jnp.maximum(square - mean**2, 0)
        third = cube - mean * (3 * variance + mean**2)
        # For a bin of ties both are rounding noise.
        lean = jnp.where(variance > 0, jnp.clip(third / (2 * variance), -0.5, 0.5), 0)
        reach = jnp.sqrt(variance + lean**2)
        tilt = jnp.where(reach > 0, lean / reach, 0)
        offsets = jnp.stack([mean + lean - reach, mean + lean + reach])
        masses = jnp.stack([mass * (1 + tilt), mass * (1 - tilt)]) / 2
        excess = _value_at(index[None], jnp.clip(offsets, -0.5, 0.5), _bits(self.log_scale))
        log_scale = jnp.zeros_like(mass) if self.log_scale is None else self.log_scale[index]
        return excess.ravel(), jnp.tile(log_scale, 2), masses.ravel()

    def shifted(self, shift: Array, *, weighted: bool) -> "Bins":
        """The histogram of excess + `shift`, on the grid of a weighted sample or an equal one."""
        excess, log_scale, masses = self.atoms()
        bits = _WEIGHTED_BITS if weighted else _EQUAL_BITS
        index, offset = _locate(excess + shift, bits)
        new_scale = None
        if weighted:
            log_scale = jnp.where(masses > 0, log_scale, -jnp.inf).astype(shift.dtype)
            new_scale = _largest(index, log_scale)
            masses *= _relative(log_scale, new_scale[index])
        moved = Bins(_totals(index, _moments(masses, offset), bits, len(index)), new_scale)
        if weighted != (self.log_scale is not None):
            return moved
        # Most merges leave the minimum where it was, and need add no rounding.
        return jax.tree.map(partial(jnp.where, shift == 0), self, moved)

    def __add__(self, other: "Bins") -> "Bins":
        if self.log_scale is None or other.log_scale is None:
            return Bins(self.sums + other.sums, None)
        log_scale = jnp.maximum(self.log_scale, other.log_scale)
        ours = self.sums * _relative(self.log_scale, log_scale)[:, None]
        return Bins(ours + other.sums * _relative(other.log_scale, log_scale)[:, None], log_scale)


def usual_occupancies(*, weighted: bool) -> list[int]:
    """The bins in 16 octaves, which most samples stay within, and in 32, which few exceed."""
    return [octaves << (_WEIGHTED_BITS if weighted else _EQUAL_BITS) for octaves in (16, 32)]


def chunk_size(*, weighted: bool) -> int:
    """How many values one scatter takes."""
    return _RUN * (tuning().weighted_bin_copies if weighted else tuning().bin_copies)


def count(risks: Array, best_risk: Array, kept: Array | None, axis_name: Hashable | None) -> Bins:
    """The histogram of the kept values of a 1-D array, or of all."""

    def of_chunk(risks: Array, kept: Array | None = None) -> Array:
        index, offset = _locate(excess_over(best_risk, risks), _EQUAL_BITS)
        masses = jnp.ones_like(offset) if kept is None else kept.astype(jnp.float32)
        return _totals(index, _moments(masses, offset), _EQUAL_BITS)

    arrays = (risks,) if kept is None else (risks, kept)
    return Bins(_sum_over_chunks(of_chunk, chunk_size(weighted=False), arrays, axis_name), None)


def excess_over(best_risk: Array, risks: Array) -> Array:
    return jnp.where(risks == jnp.inf, jnp.inf, risks - best_risk)


def weigh(excess: Array, log_mass: Array, axis_name: Hashable | None) -> Bins:
    """The histogram of a 1-D array with these log masses."""

    def scale_of_shard(excess: Array, log_mass: Array) -> Array:
        return _largest(_locate(excess, _WEIGHTED_BITS)[0], log_mass)

    log_scale = map_shards(scale_of_shard, *by_shard((excess, log_mass))).max(0)
    log_scale = log_scale if axis_name is None else lax.pmax(log_scale, axis_name)

    def of_chunk(excess: Array, log_mass: Array) -> Array:
        index, offset = _locate(excess, _WEIGHTED_BITS)
        masses = _relative(log_mass, log_scale[index])
        sums = _totals(index, _moments(masses, offset), _WEIGHTED_BITS)
        # Equal masses all round the same way in a float sum, so take the total from integers.
        high = jnp.floor(masses * _LIMB)
        limbs = jnp.stack([high, jnp.round((masses * _LIMB - high) * _LIMB)], -1)
        high, low = _totals(index, limbs.astype(jnp.uint32), _WEIGHTED_BITS).T
        exact = (high + low / _LIMB) / _LIMB
        return sums * jnp.where(sums[:, 0] > 0, exact / sums[:, 0], 0)[:, None]

    chunk = chunk_size(weighted=True)
    return Bins(_sum_over_chunks(of_chunk, chunk, (excess, log_mass), axis_name), log_scale)


def _sum_over_chunks(
    of_chunk: Callable[..., Array],
    chunk: int,
    arrays: tuple[Array, ...],
    axis_name: Hashable | None,
) -> Array:
    def of_shard(*arrays: Array) -> Array:
        def add(index: Array, total: Array) -> Array:
            parts = (lax.dynamic_slice_in_dim(x, index * chunk, chunk) for x in arrays)
            # Without the barrier, XLA scatters straight into the total: one long running sum.
            return total + lax.optimization_barrier(of_chunk(*parts))

        count = len(arrays[0]) // chunk
        last = of_chunk(*(x[count * chunk :] for x in arrays))
        return lax.fori_loop(0, count, add, last) if count else last

    total = map_shards(of_shard, *by_shard(arrays)).sum(0)
    return total if axis_name is None else lax.psum(total, axis_name)


def _bits(log_scale: Array | None) -> int:
    return _EQUAL_BITS if log_scale is None else _WEIGHTED_BITS


def _num_bins(bits: int) -> int:
    return (255 << bits) + 1


def _locate(excess: Array, bits: int) -> tuple[Array, Array]:
    """Each value's bin, and its offset there. NaN lands with +inf."""
    width = 1 << _MANTISSA_BITS - bits
    pattern = lax.bitcast_convert_type(jnp.abs(excess).astype(jnp.float32), jnp.int32)
    index = jnp.minimum(pattern >> _MANTISSA_BITS - bits, _num_bins(bits) - 1)
    return index, (pattern & width - 1).astype(jnp.float32) / width - 0.5


def _value_at(index: Array, offset: Array, bits: int) -> Array:
    width = 1 << _MANTISSA_BITS - bits
    within = jnp.minimum(jnp.round((offset + 0.5) * width).astype(jnp.int32), width - 1)
    is_exact = (index == 0) | (index == _num_bins(bits) - 1)
    pattern = index.astype(jnp.int32) * width + jnp.where(is_exact, 0, within)
    return lax.bitcast_convert_type(pattern, jnp.float32)


def _moments(masses: Array, offset: Array) -> Array:
    """Rows of w·δᵏ. Stacked columns would be written out and then transposed."""
    rows = masses[:, None]
    for power in range(3):
        rows *= jnp.where(jnp.arange(4)[None] > power, offset[:, None], 1)
    return rows


def _totals(index: Array, rows: Array, bits: int, run: int = _RUN) -> Array:
    """Sums the rows in each bin, with a copy of the table for each `run` of them."""
    size, copies = _num_bins(bits), max(math.ceil(len(index) / run), 1)
    index += jnp.arange(len(index), dtype=index.dtype) % copies * size
    empty = jnp.zeros((copies * size, rows.shape[1]), rows.dtype)
    tables = empty.at[index].add(rows, mode="promise_in_bounds").astype(jnp.float32)
    first, *others = jnp.split(tables, copies)
    return sum(others, first)


def _largest(index: Array, log_mass: Array) -> Array:
    empty = jnp.full(_num_bins(_WEIGHTED_BITS), -math.inf, log_mass.dtype)
    return empty.at[index].max(log_mass, mode="promise_in_bounds")


def _relative(log_mass: Array, log_scale: Array) -> Array:
    return jnp.where(log_mass == -jnp.inf, 0, jnp.exp(log_mass - log_scale)).astype(jnp.float32)
