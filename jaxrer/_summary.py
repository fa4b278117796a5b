"""Any number of risks, reduced to a pytree of fixed size."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike

from jaxrer import _bins, _inputs
from jaxrer._bins import Bins
from jaxrer._devices import batch_spec, on_auto_axes
from jaxrer._extras import require_extra
from jaxrer._references import Reference
from jaxrer._risks import Loss, sample_risks
from jaxrer._sample import Sample
from jaxrer._status import Status, first_failure

FORMAT_VERSION = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A sample of risks in fixed size, from which `path` solves for any λ.

    Its leaves are arrays, so any pytree tool can save and restore it.

    Example:
        >>> first, second = jaxrer.summarize(jnp.array([3.0])), jaxrer.summarize(jnp.array([0.0]))
        >>> print(jaxrer.path(first.merge(second), jnp.array([2.0])).objective)
        [1.0347]
    """

    version: Array
    # How many calls of `summarize` went into it.
    parts: Array
    # Only NaN and the like: an empty or all-infinite part is no fault in a larger sample.
    status: Array
    # Signed so that lower is better.
    best_risk: Array
    # Of the excess risks, weighted by q and by q². The second is None if the two are the same.
    bins: Bins
    square_bins: Bins | None
    sign: int = dataclasses.field(metadata={"static": True})

    def merge(self, other: "Summary") -> "Summary":
        """The summary of both samples together. Without `log_q`, every model has a mass of one."""
        if not isinstance(other, Summary):
            raise TypeError(f"`other` must be a Summary, got {type(other).__name__}. Summarize it.")
        if (self.sign, self.best_risk.shape) != (other.sign, other.best_risk.shape):
            raise ValueError(f"Summaries must agree in `favor` and batch shape: {self}, {other}.")
        return _merge(self, other)

    def __repr__(self) -> str:
        batch, weighted = getattr(self.best_risk, "shape", None), self.square_bins is not None
        favor = "low" if self.sign > 0 else "high"
        return f"Summary(batch_shape={batch}, {favor=}, {weighted=})"


def summarize(
    risks: ArrayLike,
    *,
    log_q: ArrayLike | None = None,
    where: ArrayLike | None = None,
    favor: _inputs.Favor = "low",
    axis: int = -1,
    axis_name: Hashable | None = None,
) -> Summary:
    """Reduces risks to a `Summary`. The arguments are the solvers'. It cannot be differentiated.

    Example:
        >>> jaxrer.summarize(jnp.ones((2, 1000)))
        Summary(batch_shape=(2,), favor='low', weighted=False)
    """
    return summary_of(_inputs.as_sample(risks, log_q, where, favor, axis, axis_name))


def stream(
    key: Array,
    loss: Loss,
    reference: Reference,
    data: Any,
    *,
    num_samples: int,
    summary: Summary | None = None,
    favor: _inputs.Favor = "low",
    chunk_size: int = 2**22,
    progress: bool = False,
) -> Summary:
    """Summarises the risks of any number of draws, in the memory of one chunk.

    Args:
        key, loss, reference, data, num_samples: As for `sample_risks`.
        summary: An earlier result to add to. The new draws are fresh, also with the same key.
        favor: As for the solvers.
        chunk_size: How many risks to hold at once. The draws depend on it.
        progress: Whether to show a progress bar. That needs the `progress` extra.

    Example:
        >>> loss = lambda model, example: (model - example) ** 2
        >>> problem = jax.random.key(0), loss, jaxrer.Gaussian(0.0, 1.0), jnp.zeros(1)
        >>> summary = jaxrer.stream(*problem, num_samples=1000)
        >>> summary = jaxrer.stream(*problem, num_samples=1000, summary=summary)
    """
    num_samples = _inputs.positive_int("num_samples", num_samples)
    starts: Any = range(0, num_samples, _inputs.positive_int("chunk_size", chunk_size))
    if progress:
        require_extra("progress", "A progress bar")
        from tqdm import tqdm

        starts = tqdm(starts, "Drawing", unit="draw", unit_scale=min(chunk_size, num_samples))
    data = jax.device_put(data)
    for start in starts:
        chunk_key = jax.random.fold_in(key, 0 if summary is None else summary.parts.max())
        size = min(chunk_size, num_samples - start)
        part = summarize(
            sample_risks(chunk_key, loss, reference, data, num_samples=size), favor=favor
        )
        # Waiting keeps the queue of chunks, and so the memory, from growing.
        summary = jax.block_until_ready(part if summary is None else summary.merge(part))
    assert summary is not None
    return summary


def for_each_row(function: Callable[..., Any], batch_rank: int) -> Callable[..., Any]:
    for _ in range(batch_rank):
        function = jax.vmap(function)
    return function


@jax.jit
def summary_of(sample: Sample) -> Summary:
    return _summarize(sample)


@jax.custom_jvp
def _summarize(sample: Sample) -> Summary:
    def as_rows(x: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(x, sample.risks.shape), sample.axis, -1)

    def summarize_rows(sample: Sample) -> Summary:
        rows = dataclasses.replace(jax.tree.map(as_rows, sample), axis=-1)
        # A scatter over many rows is slower, so a row that fills a chunk goes alone.
        is_long = sample.size >= _bins.chunk_size(weighted=False) and not sample.is_split
        summarize_row = sequential_vmap(_summarize_row) if is_long else _summarize_row
        return for_each_row(summarize_row, len(sample.batch_shape))(rows)

    return on_auto_axes(summarize_rows, batch_spec(sample.risks, sample.axis), sample)


@_summarize.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "A Summary has no derivative in the risks or in `log_q`. Pass the risks to `jaxrer.path` "
        "for exact gradients, or apply `jax.lax.stop_gradient` before `summarize`."
    )


def _summarize_row(sample: Sample) -> Summary:
    (best_risk,), (max_log_q,), _ = sample.extremes()
    risks = sample.masked(sample.signed(sample.risks), jnp.inf)
    is_bad = sample.has_nan_risk()[0] | (best_risk == -jnp.inf)
    status = first_failure((max_log_q == jnp.inf, Status.BAD_LOG_Q), (is_bad, Status.BAD_RISK))
    if sample.log_q is None:
        bins, square_bins = _bins.count(risks, best_risk, sample.where, sample.axis_name), None
    else:
        excess = _bins.excess_over(best_risk, risks)
        bins = _bins.weigh(excess, sample.kept_log_q(), sample.axis_name)
        square_bins = _bins.weigh(excess, 2 * sample.kept_log_q(), sample.axis_name)
    ones = jnp.ones_like(status)
    return Summary(FORMAT_VERSION * ones, ones, status, best_risk, bins, square_bins, sample.sign)


@jax.jit
def _merge(first: Summary, second: Summary) -> Summary:
    merge_rows = for_each_row(_merge_rows, first.best_risk.ndim)
    return on_auto_axes(merge_rows, batch_spec(first.best_risk), first, second)


def _merge_rows(first: Summary, second: Summary) -> Summary:
    best_risk = jnp.minimum(first.best_risk, second.best_risk)
    weighted = first.square_bins is not None or second.square_bins is not None

    def aligned(summary: Summary, squares: bool) -> Bins:
        bins = summary.square_bins or summary.bins if squares else summary.bins
        shift = jnp.where(summary.best_risk == jnp.inf, 0, summary.best_risk - best_risk)
        return bins.shifted(shift, weighted=weighted)

    return dataclasses.replace(
        first,
        parts=first.parts + second.parts,
        status=jnp.maximum(first.status, second.status),
        best_risk=best_risk,
        bins=aligned(first, False) + aligned(second, False),
        square_bins=aligned(first, True) + aligned(second, True) if weighted else None,
    )
