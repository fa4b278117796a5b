"""Why a row of a solution succeeded or failed."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Status(enum.IntEnum):
    """The codes in `Solution.status`.

    Example:
        >>> solution = jaxrer.type2(jnp.array([0.0, jnp.nan]), 1.0)
        >>> jaxrer.Status(int(solution.status)).name
        'BAD_RISK'
    """

    OK = 0
    EMPTY = 1
    BAD_LAM = 2
    BAD_LOG_Q = 3
    BAD_RISK = 4
    BAD_OUTSIDE_RISK = 5
    ALL_INFINITE = 6
    NO_CONVERGENCE = 7
    OUT_OF_REACH = 8


_EXPLANATIONS = {
    Status.EMPTY: "every model is removed by `where` or `log_q`. Keep one, or mask the row by `ok`",
    Status.BAD_LAM: "`lam` is not finite and positive, or is too extreme for the risks' dtype",
    Status.BAD_LOG_Q: "`log_q` holds NaN or +inf. Use -inf to remove a model",
    Status.BAD_RISK: (
        "a risk is NaN, or infinite on the favoured side (-inf by default). "
        "Fix the loss, or remove the model with `where`"
    ),
    Status.BAD_OUTSIDE_RISK: "`outside_risk` is NaN, or infinite on the favoured side",
    Status.ALL_INFINITE: "every risk is infinite, so no model can take the mass",
    Status.NO_CONVERGENCE: "Newton's method did not converge. Rescale the risks or use float64",
    Status.OUT_OF_REACH: (
        "no λ meets the target. Choose one between the values at a very small and a very large λ"
    ),
}


def first_failure(*checks: tuple[Array, Status | Array]) -> Array:
    """Gives each row the status of the first check that it fails, or OK."""
    status = jnp.int32(Status.OK)
    for failed, cause in reversed(checks):
        status = jnp.where(failed, jnp.int32(cause), status)
    return status


def raise_on_failure(status: Array) -> None:
    """Raises a `ValueError` with the cause, and the first row, of each kind of failure."""
    if isinstance(status, jax.core.Tracer):
        raise TypeError("`check` needs concrete values. Return the result first, or use `ok`.")
    codes = np.asarray(status)
    causes = []
    for code in np.unique(codes[codes != Status.OK]):
        rows = np.argwhere(codes == code)
        place = f" in {len(rows)} of {codes.size} rows, first at {rows[0].tolist()}"
        causes.append(f"No solution{place if codes.ndim else ''}: {_EXPLANATIONS[Status(code)]}.")
    if causes:
        raise ValueError(" ".join(causes))


def one_or_nan(status: Array) -> Array:
    """A factor that turns each row whose status is not `OK` into NaN."""
    return jnp.where(status == Status.OK, 1.0, jnp.nan)
