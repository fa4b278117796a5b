"""Checks on the caller's arguments that need no look at an array on a device."""

import operator
from collections.abc import Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrer._devices import sharded_like
from jaxrer._fusion import written
from jaxrer._problem import lam_range
from jaxrer._sample import Sample

Favor = Literal["low", "high"]


def real_array(name: str, value: Any) -> Any:
    """A JAX or NumPy array of real numbers. Host values stay on the host, so we can check them."""
    if not isinstance(value, Array):
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"`{name}` must be a rectangular array: {error}") from error
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"`{name}` must hold real numbers, got dtype {value.dtype}. Pass floats.")
    return value


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be a Python integer, static under jit, got {value!r}.")
    if value < 1:
        raise ValueError(f"`{name}` must be at least 1, got {value}.")
    return int(value)


def positive_float(name: str, value: Any) -> float:
    value = real_array(name, value)
    if value.ndim or not 0 < value < np.inf:
        raise ValueError(f"`{name}` must be one finite and positive number, got {value}.")
    return float(value)


def leading_size(name: str, tree: Any) -> int:
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(tree)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError(
            f"The arrays of `{name}` must share a leading axis that is not empty, got the shapes "
            f"{jax.tree.map(jnp.shape, tree)!s:.200}. Stack them along the first axis."
        )
    return sizes.pop()[0]


def as_sample(
    risks: Any, log_q: Any, where: Any, favor: Favor, axis: int, axis_name: Hashable | None
) -> Sample:
    if favor not in ("low", "high"):
        raise ValueError(f"`favor` must be 'low' or 'high', got {favor!r}.")
    risks = _on_device(real_array("risks", risks))
    axis = _negative_axis(axis, risks.shape)
    if risks.shape[axis] == 0:
        raise ValueError(
            f"`risks` of shape {risks.shape} has an empty sample axis. Give at least one model."
        )
    if log_q is not None:
        log_q = real_array("log_q", log_q)
        if log_q.dtype == bool:
            raise TypeError("`log_q` must hold log masses, got booleans. Pass a mask as `where`.")
        log_q = sharded_like(risks, _per_model("log_q", _on_device(log_q), risks.shape, axis))
    if where is not None:
        where = real_array("where", where)
        if where.dtype != bool:
            raise TypeError(
                f"`where` must be boolean, got dtype {where.dtype}. Pass weights as `log_q`."
            )
        where = sharded_like(risks, _per_model("where", _on_device(where), risks.shape, axis))
    return Sample(risks, log_q, where, axis, axis_name, sign=1 if favor == "low" else -1)


def per_row(name: str, value: Any, sample: Sample, remedy: str = "") -> Any:
    value = real_array(name, value)
    check_per_row(name, value, sample.batch_shape, remedy)
    # One dtype for all host values, so that none of them compiles anew.
    return value if isinstance(value, Array) else value.astype(np.float64)


def check_per_row(name: str, value: Any, batch: tuple[int, ...], remedy: str = "") -> None:
    if value.ndim and not broadcasts(value.shape, batch):
        allowed = f" or have the rank of the batch shape {batch} and broadcast to it"
        raise ValueError(
            f"`{name}` must be a scalar{allowed if batch else ' for one sample'}, "
            f"got shape {value.shape}.{remedy}"
        )


def as_lam(lam: Any, sample: Sample) -> Any:
    lam = per_row("lam", lam, sample, " For many values of λ, use `jaxrer.path` or `jax.vmap`.")
    check_lam(lam, sample.dtype)
    return lam


def check_lam(lam: Any, dtype: np.dtype) -> None:
    if isinstance(lam, np.ndarray):
        lowest, highest = lam_range(dtype)
        invalid = lam[~((lam >= np.float64(lowest)) & (lam <= np.float64(highest)))]
        if invalid.size:
            raise ValueError(
                f"`lam` must be finite and positive, got {invalid[0]}. "
                f"For {dtype} risks, choose it between {lowest:.2g} and {highest:.2g}."
            )


def split_options(options: dict[str, Any]) -> tuple[tuple[tuple[str, Any], ...], dict[str, Any]]:
    """A solver's options, as those that `jit` must take as static and those that are arrays."""
    static = tuple((k, v) for k, v in options.items() if k in ("favor", "axis", "axis_name"))
    arrays = {k: v for k, v in options.items() if k not in dict(static) and v is not None}
    return static, {name: real_array(name, value) for name, value in arrays.items()}


def sample_of(risks: Any, options: dict[str, Any]) -> Sample:
    """The sample that a solver would make of these risks and options."""
    get = options.get
    return as_sample(
        risks, get("log_q"), get("where"), get("favor", "low"), get("axis", -1), get("axis_name")
    )


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without gaining an axis."""
    return len(shape) == len(target) and all(
        size in (1, wanted) for size, wanted in zip(shape, target, strict=True)
    )


def along_axis(values: Array, ndim: int, axis: int) -> Array:
    """Gives a 1-D array `ndim` axes, of which `axis` is its own."""
    shape = [1] * ndim
    shape[axis] = values.size
    return values.reshape(shape)


def _on_device(value: Any) -> Array:
    if isinstance(value, Array):
        return written(value)
    # Without x64, JAX would wrap a large int64 around.
    return jnp.asarray(value.astype(np.float32) if value.dtype.kind in "iu" else value)


def _negative_axis(axis: int, shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("`risks` is a scalar. Give an array with one risk for each model.")
    if not isinstance(axis, int | np.integer):
        raise TypeError(f"`axis` must be one integer, got {axis!r}. Reshape to merge axes.")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"`axis` is {axis}, but `risks` has shape {shape}. Name one of its axes.")
    return operator.index(axis) % len(shape) - len(shape)


def _per_model(name: str, values: Array, shape: tuple[int, ...], axis: int) -> Array:
    if values.shape == shape:
        return values
    if values.shape == (shape[axis],):
        return along_axis(values, len(shape), axis)
    if len(shape) == 1 or not broadcasts(values.shape, shape):
        raise ValueError(
            f"`{name}` has shape {values.shape}, but `risks` has shape {shape}. Give it the rank "
            f"of `risks`, or one entry for each of the {shape[axis]} models."
        )
    full = list(values.shape)
    full[axis] = shape[axis]
    return jnp.broadcast_to(values, full)
