"""Reductions over the sample axis, in the form that each device runs fastest.

XLA's CPU back end writes every summand to memory before it adds them up, unless the pass is a
single sum of branch-free arithmetic. It does fuse a variadic reduction, but vectorises it only
across outputs, and only if LLVM unrolls the reduced axis. So a CPU pass folds each block eightfold
with one variadic reduction, and hands the small remainder to the ordinary one.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# LLVM does not unroll the solvers' larger summands sixteen times.
_FOLD = 8
# Large enough to share between threads; small enough to keep the folded sums in the cache.
_BLOCK = 2**18
# A running sum this short is both accurate and faster than a second kernel.
_SHORT = 32

Terms = Callable[[Any], Sequence[Array]]


class Reduction(NamedTuple):
    """One way to combine values: in pairs, along an axis, and across a named axis."""

    identity: float
    pair: Callable[[Array, Array], Array]
    along: Callable[..., Array]
    across: Callable[[Any, Hashable], Any]


SUM = Reduction(0.0, lax.add, jnp.sum, lax.psum)
MIN = Reduction(math.inf, lax.min, jnp.min, lax.pmin)


def reduce(
    reduction: Reduction,
    terms: Terms,
    arrays: Any,
    *,
    axis: int,
    axis_name: Hashable | None,
    fuses: bool = False,
) -> list[Array]:
    """Reduces each of `terms(arrays)` over the sample axis in one pass, keeping that axis.

    Args:
        reduction: `SUM` or `MIN`. It is not differentiable.
        terms: An elementwise function of `arrays`, or of any slice of them.
        arrays: A pytree of arrays that share the sample axis. The first has the full shape.
        axis: The sample axis, as a negative index.
        axis_name: A mapped axis over which the sample continues.
        fuses: Whether `terms` is one branch-free expression, which needs no help from us.
    """

    def whole(arrays: Any) -> list[Array]:
        return _reduce_each(reduction, _evaluate(terms, arrays), axis)

    # Slicing a sharded axis would gather it.
    if fuses or is_sharded(arrays):
        results = whole(arrays)
    else:
        results = lax.platform_dependent(
            arrays, cpu=lambda arrays: _in_blocks(reduction, terms, arrays, axis), default=whole
        )
    return results if axis_name is None else reduction.across(results, axis_name)


def is_sharded(arrays: Any) -> bool:
    """Whether the compiler may have spread any of the arrays over several devices."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return any(
        size > 1 and name not in mesh.manual_axes
        for mesh in meshes
        for name, size in mesh.shape.items()
    )


def _in_blocks(reduction: Reduction, terms: Terms, arrays: Any, axis: int) -> list[Array]:
    size = jax.tree.leaves(arrays)[0].shape[axis]
    if size <= _SHORT:
        return _reduce_together(reduction, _evaluate(terms, arrays), axis)

    num_blocks = math.ceil(size / _BLOCK)
    length = size // (num_blocks * _FOLD) * _FOLD
    covered = num_blocks * length

    def terms_from(start: int | Array, length: int) -> list[Array]:
        block = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length, axis), arrays)
        return _evaluate(terms, block)

    def reduce_block(start: int | Array) -> list[Array]:
        return _reduce_together(reduction, _fold(reduction, terms_from(start, length), axis), axis)

    if num_blocks == 1:
        results = reduce_block(0)
    else:
        per_block = lax.map(reduce_block, jnp.arange(0, covered, length))
        results = [reduction.along(values, axis=0) for values in per_block]
    if covered < size:
        tail = _reduce_together(reduction, terms_from(covered, size - covered), axis)
        results = list(map(reduction.pair, results, tail))
    return results


def _evaluate(terms: Terms, arrays: Any) -> list[Array]:
    return jnp.broadcast_arrays(jax.tree.leaves(arrays)[0], *terms(arrays))[1:]


def _fold(reduction: Reduction, values: list[Array], axis: int) -> list[Array]:
    """Shortens the axis by the factor `_FOLD`."""
    shape = values[0].shape
    position = len(shape) + axis
    split = (*shape[:position], _FOLD, shape[axis] // _FOLD, *shape[position + 1 :])
    return _variadic(reduction, [value.reshape(split) for value in values], position)


def _reduce_together(reduction: Reduction, values: list[Array], axis: int) -> list[Array]:
    if values[0].shape[axis] > _SHORT:
        return _reduce_each(reduction, values, axis)
    reduced = _variadic(reduction, values, values[0].ndim + axis)
    return [jnp.expand_dims(value, axis) for value in reduced]


def _reduce_each(reduction: Reduction, values: list[Array], axis: int) -> list[Array]:
    return [reduction.along(value, axis=axis, keepdims=True) for value in values]


def _variadic(reduction: Reduction, values: list[Array], position: int) -> list[Array]:
    identities = [np.array(reduction.identity, value.dtype) for value in values]
    return lax.reduce(values, identities, lambda a, b: list(map(reduction.pair, a, b)), [position])
