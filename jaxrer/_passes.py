"""Reductions over the sample axis, in the form that each device runs fastest.

XLA's CPU back end writes every summand to memory before it adds them up, unless the pass is a
single sum of branch-free arithmetic. It does fuse a variadic reduction, but vectorises it only
across outputs, and only if LLVM unrolls the reduced axis. So a CPU pass folds each block a few
times over with one variadic reduction, and hands what is left to the ordinary one.

XLA shares such a fold between threads. For a small sample, waking them takes longer than it does
for one thread to write every summand to its cache, so there the pass is left to XLA.
"""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrer._devices import num_devices
from jaxrer._tuning import tuning

# A running sum this short is accurate, and faster than another kernel.
_SHORT = 16
# XLA reduces fewer numbers by a tree of kernels, which several terms had better share.
_ONE_KERNEL_FROM = 2**12
# The float32 numbers in a vector register.
_VECTOR = 8
# Threads must split whole rows: an uneven split of the innermost loop stops its vectorisation.
_ROW, _ROWS_FROM = 32, 2**13
# A row this short has small temporaries without blocks.
_ONE_BLOCK_UP_TO = 2**20
_ARGMAX_ROWS_FROM = 512
# Threads share a row of this length, and most counts of them share a multiple of that one evenly.
_SHARED_FROM, _EVENLY_SHARED = 2**16, 960

Terms = Callable[[Any], Sequence[Array]]
Way = Callable[[Any], Any]


class Cost(enum.Enum):
    """How much code the terms of a pass are, with the fold and the block length that suit them.

    LLVM unrolls fewer copies of more code. Each block costs a hand-over between threads, so blocks
    are long, but for the passes of the Type-II objective: its temporaries stay under a megabyte.
    `LEAST` is one such pass of a single term, which leaves room for a longer block.
    """

    BRANCH_FREE = 1, 0  # One expression that XLA fuses into an ordinary reduction unaided.
    LEAST = 8, 2**19
    LOW = 8, 2**17
    MEDIUM = 4, 2**17
    HIGH = 4, 2**20


class Reduction(NamedTuple):
    """One way to combine values: in pairs, along an axis, and across a named axis.

    If there is a `merge`, the terms pass through it first: singly, or along a short axis.
    """

    identity: float
    pair: Callable[[Array, Array], Array]
    along: Callable[..., Array]
    across: Callable[[Any, Hashable], Any]
    merge: Callable[..., Array] | None = None


SUM = Reduction(0.0, lax.add, jnp.sum, lax.psum)
MIN = Reduction(math.inf, lax.min, jnp.min, lax.pmin)
MAX = Reduction(-math.inf, lax.max, jnp.max, lax.pmax)


def reduce(
    reduction: Reduction,
    terms: Terms,
    cost: Cost,
    arrays: Any,
    axis: int,
    axis_name: Hashable | None,
) -> list[Array]:
    """Reduces each of `terms(arrays)` over the sample axis in one pass, keeping that axis.

    Args:
        reduction: `SUM`, `MIN` or `MAX`. The pass is not meant to be differentiated.
        terms: An elementwise function of `arrays`, or of any slice of them.
        cost: The size of that function.
        arrays: A pytree of arrays that share the sample axis. The first has the full shape.
        axis: The sample axis, as a negative index.
        axis_name: A mapped axis over which the sample continues.
    """
    if set(jax.tree.leaves(arrays)[0].shape[axis:][1:]) == {1}:
        # JAX 0.10 reduces a column fifty times as slowly as a row, and would undo a bare swap.
        rows = jax.tree.map(lambda x: x.swapaxes(axis, -1), arrays)
        arrays, axis = lax.optimization_barrier(rows), -1

    def whole(arrays: Any) -> list[Array]:
        return _reduce_each(reduction, _singly(reduction, terms, arrays), axis)

    def on_cpu(arrays: Any) -> list[Array]:
        at_once = partial(_at_once, reduction, terms, axis)
        in_blocks = partial(_in_blocks, reduction, terms, cost, axis)
        return _if_small(_one_thread_share(arrays), terms(arrays), at_once, in_blocks, arrays)

    # Slicing a sharded axis would gather it.
    if cost is Cost.BRANCH_FREE or num_devices(arrays) > 1:
        results = whole(arrays)
    else:
        results = lax.platform_dependent(arrays, cpu=on_cpu, default=whole)
    return results if axis_name is None else reduction.across(results, axis_name)


def pinned(arrays: Any, state: Array) -> Any:
    """Keeps passes over `arrays` inside the loop that carries `state`.

    XLA writes to memory whatever it hoists, which pays only if one thread's cache holds it.
    """

    def pin(arrays: Any) -> Any:
        return lax.optimization_barrier((arrays, state))[0]

    return _if_small(_one_thread_share(arrays), state, lambda arrays: arrays, pin, arrays)


def each(terms: Terms, arrays: Any, axis: int) -> list[Array]:
    """The terms of every model. The arguments are those of `reduce`.

    The CPU computes `exp` and `log` one number at a time if its threads get unequal shares of a
    row. So a row of odd length is cut into a part that they can share evenly, and a short rest.
    """
    shape, whole = jax.tree.leaves(arrays)[0].shape, partial(_evaluate, terms)
    size = shape[axis]
    if size % 2 == 0 or size < _SHARED_FROM or size < math.prod(shape) or num_devices(arrays) > 1:
        return whole(arrays)

    def in_two_parts(arrays: Any) -> list[Array]:
        cut = size - size % _EVENLY_SHARED
        even = whole(jax.tree.map(lambda x: lax.slice_in_dim(x, 0, cut, 1, axis), arrays))
        rest = whole(jax.tree.map(lambda x: lax.slice_in_dim(x, cut, size, 1, axis), arrays))
        return [jnp.concatenate(parts, axis) for parts in zip(even, rest, strict=True)]

    return lax.platform_dependent(arrays, cpu=in_two_parts, default=whole)


def argmax(values: Array, axis: int) -> Array:
    """`jnp.argmax`, keeping the axis. On the CPU that is a hundred times slower than `max`."""

    def whole(values: Array) -> Array:
        return jnp.argmax(values, axis, keepdims=True)

    def by_maxima(values: Array) -> Array:
        # Floats, since only their reductions are vectorised.
        positions = lax.broadcasted_iota(values.dtype, values.shape, values.ndim + axis)
        is_lower = values < values.max(axis, keepdims=True)
        return jnp.where(is_lower, jnp.inf, positions).min(axis, keepdims=True).astype(int)

    def by_rows(values: Array) -> Array:
        values = jnp.moveaxis(values, axis, -1)
        *batch, size = values.shape
        width = max(1 << size.bit_length() // 2, _ROW)
        # Padding would not be vectorised, so the last row overlaps the one before instead.
        rows = values[..., : size // width * width].reshape(*batch, size // width, width)
        largest = jnp.concatenate([rows.max(-1), values[..., -width:].max(-1, keepdims=True)], -1)
        start = jnp.minimum(largest.argmax(-1, keepdims=True) * width, size - width)
        positions = start + lax.broadcasted_iota(start.dtype, (*batch, width), len(batch))
        row = jnp.take_along_axis(values, positions, -1, mode="promise_in_bounds")
        return jnp.moveaxis(start + row.argmax(-1, keepdims=True), -1, axis)

    if values.shape[axis] < _ROW or num_devices(values) > 1:
        return whole(values)
    on_cpu = by_maxima if values.shape[axis] < _ARGMAX_ROWS_FROM else by_rows
    return lax.platform_dependent(values, cpu=on_cpu, default=whole)


@jax.custom_batching.custom_vmap
def max_over_batch(values: Array) -> Array:
    """The maximum, over the axes of `vmap` too. Under `vmap`, other branch indices run them all."""
    return values.max()


@max_over_batch.def_vmap
def _max_over_mapped_axis(size: int, is_mapped: Any, values: Array) -> tuple[Array, bool]:
    return max_over_batch(values), False


def _one_thread_share(arrays: Any) -> float:
    """How much these take of what one thread had best serve alone."""
    size = sum(x.size * x.itemsize for x in jax.tree.leaves(arrays))
    limit = tuning().one_thread_bytes
    return size / limit if limit and num_devices(arrays) == 1 else math.inf


def _if_small(share: float, mapped: Any, small: Way, otherwise: Way, arrays: Any) -> Any:
    """Takes the `small` way if `share` is below one, times the copies `vmap` makes of `mapped`."""
    if share >= 1:
        return otherwise(arrays)
    return lax.cond(share * _copies(mapped) < 1, small, otherwise, arrays)


@jax.custom_batching.custom_vmap
def _copies(values: Any) -> Array:
    """How many times larger `vmap` makes these values than they look. XLA sees a constant."""
    return jnp.ones(())


@_copies.def_vmap
def _copies_under_vmap(size: int, is_mapped: Any, values: Any) -> tuple[Array, bool]:
    return size * _copies(values), False


def _at_once(reduction: Reduction, terms: Terms, axis: int, arrays: Any) -> list[Array]:
    return _reduce_together(reduction, _singly(reduction, terms, arrays), axis)


def _in_blocks(
    reduction: Reduction, terms: Terms, cost: Cost, axis: int, arrays: Any
) -> list[Array]:
    size = jax.tree.leaves(arrays)[0].shape[axis]
    if size < 2 * _VECTOR:
        return _at_once(reduction, terms, axis, arrays)

    max_fold, max_length = cost.value
    num_blocks = 1 if size <= _ONE_BLOCK_UP_TO else math.ceil(size / max_length)
    block_shape = _block_shape(size // num_blocks, max_fold)
    length = math.prod(block_shape)
    covered = num_blocks * length

    def block_at(start: int | Array, length: int) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length, axis), arrays)

    def reduce_block(start: int | Array) -> list[Array]:
        folded = _fold(reduction, terms, block_at(start, length), block_shape, axis)
        return _reduce_together(reduction, folded, axis)

    if num_blocks == 1:
        results = reduce_block(0)
    else:
        per_block = lax.map(reduce_block, jnp.arange(0, covered, length))
        results = [reduction.along(values, axis=0) for values in per_block]
    if covered < size:
        tail = _in_blocks(reduction, terms, cost, axis, block_at(covered, size - covered))
        results = list(map(reduction.pair, results, tail))
    return results


def _block_shape(size: int, max_fold: int) -> tuple[int, int, int]:
    """Rows, fold and row length, whose product is close to `size` and no more."""
    if size >= _ROWS_FROM:
        return size // (max_fold * _ROW), max_fold, _ROW
    fold = min(range(max_fold, 1, -1), key=lambda fold: size % (fold * _VECTOR) + size // fold)
    return 1, fold, size // (fold * _VECTOR) * _VECTOR


def _fold(
    reduction: Reduction, terms: Terms, block: Any, shape: tuple[int, int, int], axis: int
) -> list[Array]:
    """The terms of a block, reduced over the middle axis of `shape`."""
    rows = jax.tree.leaves(block)[0].ndim + axis

    def reshape(x: Array, middle: tuple[int, ...], span: int) -> Array:
        return x.reshape(*x.shape[:rows], *middle, *x.shape[rows + span :])

    # Reshaping the terms and not the block would give each its own indexing, and break the fusion.
    evaluate = jax.vmap(jax.vmap(partial(_evaluate, terms), rows, rows), rows, rows)
    values = evaluate(jax.tree.map(lambda x: reshape(x, shape, 1), block))
    if reduction.merge is None:
        folded = _variadic(reduction, values, rows + 1)
    else:
        folded = [reduction.merge(value, axis=rows + 1) for value in values]
    return [reshape(value, (shape[0] * shape[2],), 2) for value in folded]


def _evaluate(terms: Terms, arrays: Any) -> list[Array]:
    """The terms in the block's shape. Under `shard_map` a constant must vary like the block too."""
    block = jax.tree.leaves(arrays)[0]
    return [jnp.zeros_like(block, term.dtype) + term for term in terms(arrays)]


def _singly(reduction: Reduction, terms: Terms, arrays: Any) -> list[Array]:
    values = _evaluate(terms, arrays)
    return values if reduction.merge is None else list(map(reduction.merge, values))


def _reduce_together(reduction: Reduction, values: list[Array], axis: int) -> list[Array]:
    """`_reduce_each` in as few kernels as pays."""
    if values[0].shape[axis] <= _SHORT:
        reduced = _variadic(reduction, values, values[0].ndim + axis)
        return [jnp.expand_dims(value, axis) for value in reduced]

    def stacked(values: list[Array]) -> list[Array]:
        return list(reduction.along(jnp.stack(values), axis=axis, keepdims=True))

    share = values[0].size / _ONE_KERNEL_FROM if values[1:] else math.inf
    return _if_small(share, values, stacked, partial(_reduce_each, reduction, axis=axis), values)


def _reduce_each(reduction: Reduction, values: list[Array], axis: int) -> list[Array]:
    return [reduction.along(value, axis=axis, keepdims=True) for value in values]


def _variadic(reduction: Reduction, values: list[Array], position: int) -> list[Array]:
    def combine(left: Sequence[Array], right: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(map(reduction.pair, left, right))

    identities = tuple(np.array(reduction.identity, value.dtype) for value in values)
    return list(lax.reduce(tuple(values), identities, combine, [position]))
