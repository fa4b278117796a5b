"""The solution for many λ at once, from one pass over the sample."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrer import _inputs
from jaxrer._bins import Bins, usual_occupancies
from jaxrer._devices import batch_spec, on_auto_axes
from jaxrer._linearization import moves
from jaxrer._passes import max_over_batch
from jaxrer._solution import Solution, Solver, unpacked
from jaxrer._status import Status, raise_on_failure
from jaxrer._summary import Summary, for_each_row, summary_of
from jaxrer._tuning import tuning
from jaxrer._type2 import type2

# Up to these sizes, with equal weights and with `log_q`, the bins are no faster than the sample.
_DIRECT_UP_TO, _WEIGHTED_DIRECT_UP_TO = 12_000, 2**15

Scalars = dict[str, Array]
# From a solver's array arguments and a 1-D array of λ to the scalars, with λ along their last axis.
Sweep = Callable[[dict[str, Any], Array], Scalars]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    """The scalars of a `Solution` for each λ. Their shape is the batch's, followed by λ's.

    Example:
        >>> path = jaxrer.path(jnp.array([0.0, 3.0]), jnp.array([0.5, 2.0])).check()
        >>> print(path.lam, path.ess, path.ok)
        [0.5 2. ] [1.1644 1.5547] [ True  True]
    """

    lam: Array
    objective: Array
    normalizer: Array
    expected_risk: Array
    kl_pq: Array
    kl_qp: Array
    divergence: Array
    ess: Array
    outside_mass: Array
    min_risk: Array
    status: Array

    @property
    def ok(self) -> Array:
        """Whether each entry was solved."""
        return self.status == Status.OK.value

    def check(self) -> Self:
        """Returns the path, or raises a `ValueError` that says why an entry failed."""
        raise_on_failure(self.status)
        return self


def path(
    risks_or_summary: ArrayLike | Summary,
    lam: ArrayLike,
    *,
    solver: Solver = type2,
    **solver_options: Any,
) -> Path:
    """Solves for every λ of an array, in little more than the time of reading the risks once.

    A large sample is summarised first. The objective and expected risk then hold to 1e-4 of their
    distance from the lowest risk, and the rest to 1e-3. The result is differentiable in λ.
    Derivatives in the risks are exact, and cost a solve for each λ.

    Args:
        risks_or_summary: Risks, as for the solver, or a `Summary` of them.
        lam: The values of λ. All rows of a batch share them.
        solver: `jaxrer.type1` or `jaxrer.type2`.
        **solver_options: Passed to the solver. A `Summary` has fixed all but `outside_risk`.

    Example:
        >>> jaxrer.path(jnp.arange(100.0), jnp.logspace(-3, 3, 256)).objective.shape
        (256,)
    """
    lam = _inputs.real_array("lam", lam)
    static, arrays = _inputs.split_options(solver_options)
    if isinstance(risks_or_summary, Summary):
        if fixed := sorted(
            solver_options.keys() & {"log_q", "where", "favor", "axis", "axis_name"}
        ):
            raise TypeError(f"A Summary has already fixed {fixed}. Pass that to `summarize`.")
        _inputs.check_lam(lam, risks_or_summary.best_risk.dtype)
        return _path_of_summary(solver, risks_or_summary, arrays, lam)
    sample = _inputs.sample_of(risks_or_summary, solver_options)
    _inputs.check_lam(lam, sample.dtype)
    return _path_of_risks(solver, static, arrays | {"risks": sample.risks}, lam)


@partial(jax.jit, static_argnums=0)
def _path_of_summary(solver: Solver, summary: Summary, options: dict[str, Any], lam: Array) -> Path:
    lams = lam.astype(summary.best_risk.dtype).ravel()
    sweep, batch = partial(_sweep_summary, solver), batch_spec(summary.best_risk)
    return _as_path(on_auto_axes(sweep, batch, summary, options, lams), lam.shape)


@partial(jax.jit, static_argnums=(0, 1))
def _path_of_risks(solver: Solver, static: Any, arrays: dict[str, Any], lam: Array) -> Path:
    sample = _inputs.sample_of(arrays["risks"], arrays | dict(static))
    size = sample.risks.size
    alone = sample.log_q is None and size >= tuning().one_lam_from

    def exact(arrays: dict[str, Any], lams: Array) -> Scalars:
        solve = jax.checkpoint(lambda lam: _scalars(solver(lam=lam, **arrays, **dict(static))))
        return _over_lams(solve, lams, size, alone=alone)

    def binned(arrays: dict[str, Any], lams: Array) -> Scalars:
        summary = summary_of(_inputs.sample_of(arrays["risks"], arrays | dict(static)))
        options = {k: v for k, v in arrays.items() if k not in ("risks", "log_q", "where")}
        return _sweep_summary(solver, summary, options, lams)

    is_small = sample.size <= (_DIRECT_UP_TO if sample.log_q is None else _WEIGHTED_DIRECT_UP_TO)
    sweep = exact if is_small else _with_exact_derivatives(binned, exact)
    lams, batch = lam.astype(sample.dtype).ravel(), batch_spec(sample.risks, sample.axis)
    return _as_path(on_auto_axes(sweep, batch, arrays, lams), lam.shape)


def _with_exact_derivatives(binned: Sweep, exact: Sweep) -> Sweep:
    """`binned`, with every derivative that involves the sample taken from `exact`."""

    def slope(sweep: Sweep) -> Sweep:
        def in_lam(arrays: dict[str, Any], lams: Array) -> Scalars:
            return jax.jvp(partial(sweep, arrays), (lams,), (jnp.ones_like(lams),))[1]

        return in_lam

    def jvp(primals: Any, tangents: Any) -> tuple[Scalars, Scalars]:
        (arrays, lams), (d_arrays, d_lams) = primals, tangents
        moving = {name: tangent for name, tangent in d_arrays.items() if moves(tangent)}
        values, terms = sweep(arrays, lams), []
        if moving:
            point = {name: arrays[name] for name in moving}
            # Makes one sweep wait for the other: see `Sample.is_split`.
            lams = jnp.where((values["status"] < 0).any(), 1, lams)
            terms.append(jax.jvp(lambda moved: exact(arrays | moved, lams), (point,), (moving,))[1])
        if moves(d_lams):
            slopes = _with_exact_derivatives(slope(binned), slope(exact))(arrays, lams)
            terms.append(
                {name: x * jnp.broadcast_to(d_lams, x.shape) for name, x in slopes.items()}
            )
        return values, jax.tree.map(lambda *parts: sum(parts), *terms)

    sweep = jax.custom_jvp(binned)
    sweep.defjvp(jvp, symbolic_zeros=True)
    return sweep


def _sweep_summary(solver: Solver, summary: Summary, options: Scalars, lams: Array) -> Scalars:
    batch = summary.best_risk.shape
    for name, value in options.items():
        _inputs.check_per_row(name, value, batch)
    options = {name: jnp.broadcast_to(value, batch) for name, value in options.items()}

    def rows(capacity: int | None) -> Scalars:
        sweep_row = partial(_sweep_row, solver, capacity, lams)
        return for_each_row(sweep_row, len(batch))(summary, options)

    # Most bins are empty. Squares of the masses occupy the same ones.
    capacities = usual_occupancies(weighted=summary.square_bins is not None)
    exceeded = jnp.sum(max_over_batch(summary.bins.occupied.sum(-1)) > jnp.array(capacities))
    return lax.switch(exceeded, [partial(rows, capacity) for capacity in (*capacities, None)])


def _sweep_row(
    solver: Solver, capacity: int | None, lams: Array, summary: Summary, options: Scalars
) -> Scalars:
    """Solves on the atoms of the bins, with the best risk moved to zero."""
    sign, best_risk = summary.sign, jnp.where(jnp.isinf(summary.best_risk), 0, summary.best_risk)
    top = 0 if summary.bins.log_scale is None else jnp.nan_to_num(summary.bins.log_scale.max())

    def atoms(bins: Bins, power: int) -> tuple[Array, Array]:
        excess, log_scale, mass = (x.astype(lams.dtype) for x in bins.atoms(capacity))
        return sign * excess, jnp.where(mass > 0, log_scale - power * top + jnp.log(mass), -jnp.inf)

    risks, log_q = atoms(summary.bins, 1)
    square_risks, log_squares = atoms(summary.square_bins or summary.bins, 2)
    log_squares -= 2 * jax.nn.logsumexp(log_q)
    # Hands the solver the fault that the sample had, so that it fails in its usual way.
    risks = jnp.where(summary.status == Status.BAD_RISK, jnp.nan, risks)
    log_q = jnp.where(summary.status == Status.BAD_LOG_Q, jnp.nan, log_q)
    if "outside_risk" in options:
        options = options | {"outside_risk": options["outside_risk"] - sign * best_risk}

    def solve(lam: Array) -> Scalars:
        solution = solver(risks, lam, log_q=log_q, favor="low" if sign > 0 else "high", **options)
        scalars = _scalars(solution)
        for name in ("objective", "expected_risk", "min_risk"):
            scalars[name] += sign * best_risk
        is_empty = solution.status == Status.EMPTY
        shift = unpacked(solution).tilt.normalizer_shift(best_risk, lam)
        scalars["normalizer"] += jnp.where(is_empty, 0, shift)

        # An atom stands for many models, so its own weight does not give Σp².
        log_terms = log_squares + 2 * solution.log_density_ratio(square_risks)
        squares = jnp.exp(jnp.where(log_squares > -jnp.inf, log_terms, -jnp.inf)).sum()
        squares += jnp.where(is_empty, 1, solution.outside_mass) ** 2
        return scalars | {"ess": jnp.where(is_empty, jnp.nan, 1 / squares)}

    return _over_lams(solve, lams, risks.size)


def _over_lams(
    solve: Callable[[Array], Scalars], lams: Array, num_models: int, *, alone: bool = False
) -> Scalars:
    # Each batch waits for its slowest λ.
    batches = -(-len(lams) * num_models // tuning().pairs_at_once)
    size = 1 if alone else max(-(-len(lams) // max(batches, 1)), 1)
    # Padding to whole batches spares the compiler a second copy of the solver.
    padded = jnp.pad(lams, (0, -len(lams) % size), constant_values=1)
    scalars = lax.map(solve, padded, batch_size=size)
    return {name: jnp.moveaxis(x[: len(lams)], 0, -1) for name, x in scalars.items()}


def _scalars(solution: Solution) -> Scalars:
    """The fields of a `Path`, all as floats so that derivative rules can treat them alike."""
    scalars = {field.name: getattr(solution, field.name) for field in dataclasses.fields(Path)}
    return scalars | {"status": solution.status.astype(solution.lam.dtype)}


def _as_path(scalars: Scalars, lam_shape: tuple[int, ...]) -> Path:
    scalars = scalars | {"status": scalars["status"].astype(np.int32)}
    return Path(**{name: x.reshape(x.shape[:-1] + lam_shape) for name, x in scalars.items()})
