"""Expectations under P, given its weights.

A model without weight may hold anything, NaN included. Masking by the weights would copy the
values once for each row that shares them. So we sum first, and mend the sum if it is NaN.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer import _passes
from jaxrer._devices import num_devices
from jaxrer._inputs import along_axis, broadcasts
from jaxrer._passes import SUM, Cost, max_over_batch
from jaxrer._sample import Sample

# A float32 matrix product may add its terms in one run. These many are few enough for a value, and
# for a derivative. Ten million lose all but two digits.
_PRODUCT_UP_TO, _TANGENT_PRODUCT_UP_TO = 2**14, 2**21
# The CPU vectorises a sum across the values of a model. Few are faster side by side, or if rows
# share them by short products, which suit a few more too.
_COLUMNS_UP_TO, _RUNS_UP_TO = 8, 16
_MENDED_NUMBERS = 2**18

Sum = Callable[[int, Array, Array], Array]


def weighted_sum(sample: Sample, weights: Array, values: Array) -> Array:
    """Σ p·values over the sample, with the batch axes first and the values' own axes after."""
    values = _aligned(values, weights.shape, sample.axis)
    position = weights.ndim + sample.axis
    if sample.is_split or num_devices(values) > 1:
        total = _sum(position, weights, jnp.where(with_rank_of(values, weights) == 0, 0, values))
        return total if sample.axis_name is None else lax.psum(total, sample.axis_name)
    return _mended_sum(position, weights, values.astype(jnp.result_type(weights, values)))


def with_rank_of(array: Array, leading: Array) -> Array:
    """Appends axes, so that `leading` lines up with the first axes of `array`."""
    return leading.reshape(leading.shape + (1,) * (array.ndim - leading.ndim))


def _aligned(values: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Gives values the leading axes of the risks."""
    leading, size = values.shape[: len(shape)], shape[axis]
    if broadcasts(leading, shape) and leading[axis] == size:
        return values
    if values.shape[:1] == (size,):
        leading = along_axis(jnp.empty(size), len(shape), axis).shape
        return values.reshape(leading + values.shape[1:])
    raise ValueError(
        f"`values` has a leaf of shape {values.shape}. Start its shape with that of the risks, "
        f"{shape}, or with one axis for the {size} models."
    )


def _width(weights: Array, values: Array) -> int:
    return math.prod(values.shape[weights.ndim :])


def _rounded_terms(position: int, weights: Array) -> int:
    """How many terms of the sum count against the limits. float64 has digits to spare."""
    return 0 if weights.dtype == jnp.float64 else weights.shape[position]


def _product(position: int, weights: Array, values: Array) -> Array:
    axes = list(range(values.ndim))
    kept = axes[:position] + axes[position + 1 :]

    def product(precision: str | None, weights: Array, values: Array) -> Array:
        return jnp.einsum(weights, axes[: weights.ndim], values, axes, kept, precision=precision)

    # A GPU would round to TF32. The CPU never does, but JAX 0.12 is slower there if told so.
    exact, usual = partial(product, "highest"), partial(product, None)
    return lax.platform_dependent(weights, values, cpu=usual, default=exact)


def _sum(position: int, weights: Array, values: Array) -> Array:
    return jnp.sum(with_rank_of(values, weights) * values, axis=position)


def _sum_by_columns(position: int, weights: Array, values: Array) -> Array:
    def terms(arrays: list[Array]) -> list[Array]:
        return [arrays[0] * column for column in arrays[1:]]

    columns = jnp.unstack(values.reshape(*values.shape[: weights.ndim], -1), axis=-1)
    cost = Cost.HIGH if columns[1:] else Cost.BRANCH_FREE
    sums = _passes.reduce(SUM, terms, cost, [weights, *columns], position - weights.ndim, None)
    totals = jnp.stack(sums, -1).squeeze(position)
    return totals.reshape(totals.shape[:-1] + values.shape[weights.ndim :])


def _in_runs(total: Sum, length: int, position: int, weights: Array, values: Array) -> Array:
    """Adds up the totals of runs of `length` models, and of a shorter rest."""

    def of_run(start: int | Array, length: int) -> Array:
        run = (lax.dynamic_slice_in_dim(x, start, length, position) for x in (weights, values))
        return total(position, *run)

    size = weights.shape[position]
    if size <= length:
        return total(position, weights, values)
    count, rest = divmod(size, length)
    tail = of_run(size - rest, rest)
    return lax.fori_loop(0, count, lambda i, so_far: so_far + of_run(i * length, length), tail)


def _unmended_sum(position: int, weights: Array, values: Array) -> Array:
    width, is_shared = _width(weights, values), values.shape[: weights.ndim] != weights.shape
    is_long = weights.shape[position] > _PRODUCT_UP_TO
    if is_long and 0 < width <= _COLUMNS_UP_TO and (width == 1 or not is_shared):
        return _sum_by_columns(position, weights, values)
    if _rounded_terms(position, weights) <= _PRODUCT_UP_TO:
        return _product(position, weights, values)
    if width > _RUNS_UP_TO:
        return _sum(position, weights, values)
    in_runs = partial(_in_runs, _product, _PRODUCT_UP_TO, position)
    return lax.platform_dependent(weights, values, cpu=in_runs, default=partial(_sum, position))


def _mended_product(position: int, weights: Array, values: Array) -> Array:
    total = _product(position, weights, _finite(values))
    # NaN counts as both infinities.
    for infinity in (jnp.inf, -jnp.inf):
        reaches = (~jnp.isfinite(values) & (values != -infinity)).astype(weights.dtype)
        total += jnp.where(_product(position, weights, reaches) > 0, infinity, 0)
    return total


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mended_sum(position: int, weights: Array, values: Array) -> Array:
    # Every call allocates the temporaries of this branch, taken or not. Runs keep them small.
    fitting = _MENDED_NUMBERS * weights.shape[position] // max(values.size, 1)
    length = min(max(fitting, 1), _PRODUCT_UP_TO)
    mended = partial(_in_runs, _mended_product, length, position, weights, values)
    total = _unmended_sum(position, weights, values)
    return lax.cond(_is_spoilt(total), mended, lambda: total)


@_mended_sum.defjvp
def _d_mended_sum(position: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (weights, values), (d_weights, d_values) = primals, tangents
    is_short = _rounded_terms(position, weights) <= _TANGENT_PRODUCT_UP_TO
    total, product = (
        _mended_sum(position, *primals),
        partial(_product if is_short else _sum, position),
    )
    d_weights = jnp.where(weights == 0, 0, d_weights)
    # Without checkpoints, each branch would fill an array in place of the other's residual.
    by_weights = lax.cond(
        _is_spoilt(_unmended_sum(position, *lax.stop_gradient(primals))),
        jax.checkpoint(lambda: product(d_weights, _finite(values))),
        jax.checkpoint(lambda: product(d_weights, values)),
    )
    by_values = product(weights, jnp.where(jnp.isfinite(values), d_values, 0))
    return total, by_weights * jnp.where(jnp.isfinite(total), 1, jnp.nan) + by_values


def _is_spoilt(total: Array) -> Array:
    return max_over_batch((~jnp.isfinite(total)).any())


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
