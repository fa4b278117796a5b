"""The result of a solve."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrer import _inputs, _posterior, _quantities
from jaxrer._expectation import weighted_sum, with_rank_of
from jaxrer._fusion import written
from jaxrer._problem import Problem, pose
from jaxrer._quantities import Quantity, anchor_log_ratio, anchor_risk
from jaxrer._sample import Sample
from jaxrer._status import Status, raise_on_failure
from jaxrer._tilt import Solved, Tilt


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """The optimal measure P, as a frozen pytree.

    It holds the caller's arrays and a few numbers for each row. The rest is derived when it is
    read, and is differentiable in the risks, `lam`, `log_q` and `outside_risk`. Scalars have the
    shape of the batch.

    Example:
        >>> solution = jaxrer.type2(jnp.array([0.0, 3.0]), 2.0)
        >>> print(solution.weights, solution.log_weights)
        [0.7676 0.2324] [-0.2645 -1.4593]
        >>> print(jnp.array([solution.objective, solution.expected_risk, solution.normalizer]))
        [1.0347 0.6972 1.3028]
        >>> print(jnp.array([solution.divergence, solution.kl_qp, solution.kl_pq, solution.ess]))
        [0.1687 0.1687 0.151  1.5547]
        >>> print(solution.lam, solution.min_risk, solution.outside_mass)
        2.0 0.0 0.0
        >>> print(solution.ok, solution.status, solution.steps < 5)
        True 0 True
    """

    _sample: Sample
    # The solved problem without its sample, and with leaves in the shape of the batch.
    _rows: Solved
    # Every quantity, if the sample spans a named axis: it cannot be summed once the map has ended.
    _stored: dict[str, Array]

    @property
    def objective(self) -> Array:
        """E_P[L] + λ·D, or E_P[L] − λ·D with `favor="high"`. This is the loss to train on."""
        return self._read(_quantities.objective)

    @property
    def normalizer(self) -> Array:
        """K for Type-I, and K̄ for Type-II."""
        return self._read(_quantities.normalizer)

    @property
    def expected_risk(self) -> Array:
        """E_P[L]."""
        return self._read(_quantities.expected_risk)

    @property
    def kl_pq(self) -> Array:
        """D(P‖Q)."""
        return self._read(_quantities.kl_pq)

    @property
    def kl_qp(self) -> Array:
        """D(Q‖P)."""
        return self._read(_quantities.kl_qp)

    @property
    def divergence(self) -> Array:
        """The problem's own regulariser: `kl_pq` for Type-I, and `kl_qp` for Type-II."""
        return self.kl_qp if self._is_type2 else self.kl_pq

    @property
    def ess(self) -> Array:
        """The effective sample size 1/Σp², the outside atom included."""
        return self._read(_quantities.ess)

    @property
    def outside_mass(self) -> Array:
        """The mass on the model of `outside_risk`."""
        return self._read(_quantities.outside_mass)

    @property
    def lam(self) -> Array:
        """λ."""
        return self._read(_quantities.lam)

    @property
    def min_risk(self) -> Array:
        """The most favoured risk in the sample: the lowest, or with `favor="high"` the highest."""
        return self._read(_quantities.min_risk)

    @property
    def weights(self) -> Array:
        """p, in the shape of the risks. With `outside_mass` they sum to one."""
        return self._read(_quantities.weights)

    @property
    def log_weights(self) -> Array:
        """log p, finite also where `weights` underflows."""
        return self._read(_quantities.log_weights)

    @property
    def status(self) -> Array:
        """A `Status` code for each row."""
        return _status(self._rows)

    @property
    def ok(self) -> Array:
        """Whether each row was solved."""
        return self.status == Status.OK.value

    @property
    def steps(self) -> Array:
        """The number of Newton passes over the full sample."""
        return self._rows.tilt.steps

    def check(self) -> Self:
        """Returns the solution, or raises a `ValueError` that says why a row failed.

        Example:
            >>> jaxrer.type2(jnp.array([jnp.inf, jnp.inf]), 1.0).check()
            Traceback (most recent call last):
            ValueError: No solution: every risk is infinite, so no model can take the mass.
        """
        raise_on_failure(self.status)
        return self

    def density_ratio(self, risks: ArrayLike) -> Array:
        """dP/dQ for models of these risks, in the sample or not. It is NaN beyond Type-II's pole.

        Args:
            risks: Any array if there is no batch. For a batch: a scalar, a 1-D array that all
                rows share, or an array like the solved risks with any length along `axis`.

        Example:
            >>> solution = jaxrer.type2(jnp.array([0.0, 3.0]), 2.0)
            >>> print(solution.density_ratio(jnp.array([-2.0, 0.0, 1.0])))
            [   nan 1.5352 0.8685]
        """
        return _density_ratio(self, _inputs.real_array("risks", risks), as_log=False)

    def log_density_ratio(self, risks: ArrayLike) -> Array:
        """The logarithm of `density_ratio`, finite also where that overflows.

        Example:
            >>> print(jaxrer.type1(jnp.zeros(2), 1.0).log_density_ratio(-1000.0))
            1000.0
        """
        return _density_ratio(self, _inputs.real_array("risks", risks), as_log=True)

    def expect(self, values: Any, *, outside_value: Any = None) -> Any:
        """E_P[values], for an array or for each leaf of a pytree, such as a set of models.

        Args:
            values: Leaves whose shape starts with that of the risks, or else with the sample axis.
            outside_value: The same pytree for the model of `outside_risk`, if there is one.

        Example:
            >>> models = jnp.array([[1.0, 0.0], [0.0, 1.0]])
            >>> print(jaxrer.type2(jnp.array([0.0, 3.0]), 2.0).expect(models))
            [0.7676 0.2324]
        """
        if (outside_value is None) == self._has_outside:
            raise ValueError(
                "Pass `outside_value`, the value of the outside model, exactly when the problem "
                f"has an `outside_risk`. This one has {'one' if self._has_outside else 'none'}."
            )
        return _expect(self, values, outside_value)

    def sample(self, key: Array, num_samples: int) -> Array:
        """Draws indices of models from P, with replacement. A failed row gives -1.

        The result is shaped like the risks, with `num_samples` along `axis`. With `axis_name`,
        pass the same key on all devices; the indices then count through the whole sample.

        Example:
            >>> print(jaxrer.type1(jnp.array([9.0, 0.0, 9.0]), 0.1).sample(jax.random.key(0), 4))
            [1 1 1 1]
        """
        if self._has_outside:
            raise ValueError(
                "With `outside_risk`, P can hold a model that has no index. Use `expect` with "
                "`outside_value`, or draw from `weights` and `outside_mass` yourself."
            )
        num_samples, axis = _inputs.positive_int("num_samples", num_samples), self._sample.axis
        indices = _posterior.draw_indices(
            key, lax.stop_gradient(self.weights), num_samples, axis, self._sample.axis_name
        )
        return jnp.where(jnp.expand_dims(self.ok, axis), indices, -1)

    def __repr__(self) -> str:
        name = f"Solution[Type-{'II' if self._is_type2 else 'I'}]"
        if not all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(self)):
            return f"{name}(risks={self._sample.risks!r})"
        shown = ("lam", "objective", "expected_risk", "divergence", "ess", "ok")
        return f"{name}({', '.join(f'{field}={getattr(self, field)!s}' for field in shown)})"

    @property
    def _is_type2(self) -> bool:
        return self._rows.tilt.reverse

    @property
    def _has_outside(self) -> bool:
        return self._rows.problem.outside_risk is not None

    def _read(self, quantity: Quantity) -> Array:
        return self._stored[quantity.__name__] if self._stored else _report(quantity, self)


Solver = Callable[..., Solution]


def checked_solution(solution: Any) -> Solution:
    """The caller's argument, if it is a `Solution` of which no row has failed."""
    if not isinstance(solution, Solution):
        raise TypeError(
            f"`solution` must be a Solution, got {type(solution).__name__}. "
            "From a Path, pick a λ and solve there exactly."
        )
    return solution.check()


def solve(
    find_tilt: Callable[[Problem], Tilt], sample: Sample, lam: Array, outside_risk: Array | None
) -> Solution:
    """Solves checked inputs. The sample stays outside `jit`, which would return a copy of it."""
    return Solution(sample, *_solve(find_tilt, sample, lam, outside_risk))


@partial(jax.jit, static_argnums=0)
def _solve(
    find_tilt: Callable[[Problem], Tilt], sample: Sample, lam: Array, outside_risk: Array | None
) -> tuple[Solved, dict[str, Array]]:
    problem = pose(sample, lam, outside_risk)
    return packed(Solved(problem, find_tilt(lax.stop_gradient(problem))))


def packed(solved: Solved) -> tuple[Solved, dict[str, Array]]:
    """All the fields of a `Solution` but its sample."""
    sample = solved.problem.sample
    quantities = () if sample.axis_name is None else _quantities.PER_ROW + _quantities.PER_MODEL
    stored = {quantity.__name__: _quantities.report(quantity, solved) for quantity in quantities}
    return jax.tree.map(lambda x: x.squeeze(sample.axis), solved.replace(sample=None)), stored


def unpacked(solution: Solution) -> Solved:
    rows = jax.tree.map(lambda x: jnp.expand_dims(x, solution._sample.axis), solution._rows)
    return rows.replace(sample=solution._sample)


@partial(jax.jit, static_argnums=0)
def _report(quantity: Quantity, solution: Solution) -> Array:
    return _quantities.report(quantity, unpacked(solution))


_status = jax.jit(lambda rows: rows.status())


@partial(jax.jit, static_argnames="as_log")
def _density_ratio(solution: Solution, risks: Array, *, as_log: bool) -> Array:
    sample, tilt, risks = solution._sample, solution._rows.tilt, written(risks)
    batch, ndim = sample.batch_shape, sample.risks.ndim
    rows = [solution.lam, *map(solution._read, (anchor_risk, anchor_log_ratio))]
    is_empty = solution._rows.is_empty
    if batch and risks.ndim:
        shape = risks.shape
        risks = _inputs.along_axis(risks, ndim, sample.axis) if risks.ndim == 1 else risks
        if risks.ndim != ndim or not _inputs.broadcasts(
            dataclasses.replace(sample, risks=risks).batch_shape, batch
        ):
            raise ValueError(
                f"`risks` has shape {shape}, but the solution has the batch shape {batch}. "
                "Give a scalar, a 1-D array, or an array with those batch axes."
            )
        is_empty, *rows = (jnp.expand_dims(row, sample.axis) for row in (is_empty, *rows))
    lam, anchor, log_ratio = (jnp.where(is_empty, 1, row) for row in rows)

    is_worst = sample.signed(risks) == jnp.inf
    difference = jnp.where(is_worst | is_empty, 0, risks.astype(sample.dtype) - anchor)
    # A calibrated λ can be exactly zero.
    excess = difference * (sample.sign / jnp.maximum(lam, jnp.finfo(lam.dtype).tiny))
    excess = jnp.where(is_worst, jnp.finfo(lam.dtype).max, excess)
    if as_log:
        value = tilt.log_ratio_from_anchor(log_ratio, excess) + jnp.where(is_worst, -jnp.inf, 0)
    else:
        value = tilt.ratio_from_anchor(log_ratio, excess) * jnp.where(is_worst, 0, 1)
    return jnp.where(is_empty, jnp.nan, value)


@jax.jit
def _expect(solution: Solution, values: Any, outside_value: Any) -> Any:
    def expect_leaf(leaf: Array, outside: Array | None = None) -> Array:
        total = weighted_sum(solution._sample, solution.weights, leaf)
        if outside is not None:
            mass = with_rank_of(total, jnp.where(solution._rows.is_empty, 0, solution.outside_mass))
            total += mass * jnp.where(mass == 0, 0, jnp.broadcast_to(outside, total.shape))
        return jnp.where(with_rank_of(total, solution._rows.is_empty), jnp.nan, total)

    return jax.tree.map(expect_leaf, values, *([] if outside_value is None else [outside_value]))
