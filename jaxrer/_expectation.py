"""Expectations under P, given its weights.

A model without weight may hold anything, NaN included. Masking by the weights would copy the
values once for each row that shares them. So we sum first, and mend the sum if it is NaN.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrer._devices import num_devices
from jaxrer._inputs import along_axis, broadcasts
from jaxrer._passes import max_over_batch
from jaxrer._sample import Sample

# A float32 matrix product may add its terms in one run. These many are few enough for a value, and
# for a derivative. Ten million lose all but two digits.
_PRODUCT_UP_TO, _TANGENT_PRODUCT_UP_TO = 2**14, 2**21
# The CPU vectorises a sum across the values of a model. Few are faster one by one, or if rows share
# them by short products, which suit a few more too.
_COLUMNS_UP_TO, _BLOCKS_UP_TO = 8, 16


def weighted_sum(sample: Sample, weights: Array, values: Array) -> Array:
    """Σ p·values over the sample, with the batch axes first and the values' own axes after."""
    values = _aligned(values, weights.shape, sample.axis)
    position, width = weights.ndim + sample.axis, _width(weights, values)
    if sample.is_split or num_devices(values) > 1:
        total = _masked_sum(position, weights, values)
        return total if sample.axis_name is None else lax.psum(total, sample.axis_name)
    is_long = _rounded_terms(position, weights) > _PRODUCT_UP_TO
    is_shared = values.shape[: weights.ndim] != weights.shape
    if is_long and 0 < width <= _COLUMNS_UP_TO and (width == 1 or not is_shared):
        return _sum_by_columns(position, weights, values)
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


def _masked_sum(position: int, weights: Array, values: Array) -> Array:
    return _sum(position, weights, jnp.where(with_rank_of(values, weights) == 0, 0, values))


def _sum_by_columns(position: int, weights: Array, values: Array) -> Array:
    columns = jnp.unstack(values.reshape(*values.shape[: weights.ndim], -1), axis=-1)
    sums = jnp.stack([_masked_sum(position, weights, column) for column in columns], -1)
    return sums.reshape(sums.shape[:-1] + values.shape[weights.ndim :])


def _product_in_blocks(position: int, weights: Array, values: Array) -> Array:
    def product(start: int | Array, length: int) -> Array:
        block = (lax.dynamic_slice_in_dim(x, start, length, position) for x in (weights, values))
        return _product(position, *block)

    size = weights.shape[position]
    count = math.ceil(size / _PRODUCT_UP_TO)
    length, rest = divmod(size, count)
    totals = lax.map(partial(product, length=length), jnp.arange(count) * length)
    return totals.sum(0) + product(size - rest, rest)


def _unmended_sum(position: int, weights: Array, values: Array) -> Array:
    if _rounded_terms(position, weights) <= _PRODUCT_UP_TO:
        return _product(position, weights, values)
    if _width(weights, values) > _BLOCKS_UP_TO:
        return _sum(position, weights, values)
    in_blocks, whole = partial(_product_in_blocks, position), partial(_sum, position)
    return lax.platform_dependent(weights, values, cpu=in_blocks, default=whole)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mended_sum(position: int, weights: Array, values: Array) -> Array:
    def mended() -> Array:
        total = _unmended_sum(position, weights, _finite(values))
        # NaN counts as both infinities.
        for infinity in (jnp.inf, -jnp.inf):
            reaches = (~jnp.isfinite(values) & (values != -infinity)).astype(weights.dtype)
            total += jnp.where(_product(position, weights, reaches) > 0, infinity, 0)
        return total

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
