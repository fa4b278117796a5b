"""ε-nets: finite sets of models that come within ε of every model of a set, in Euclidean norm."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrer import _inputs, _lattices, _passes

__all__ = ["ball", "box", "covering_radius", "greedy", "log_grid_bound", "log_volume_bound"]

_MAX_BYTES = 2**29
_PAIRS_AT_ONCE = 2**18


def box(lower: ArrayLike, upper: ArrayLike, eps: float, *, max_bytes: int = _MAX_BYTES) -> Array:
    """The centres of equal cells that cover a box, as rows. They stand for a uniform Q on it.

    Args:
        lower, upper: Opposite corners: scalars, or 1-D arrays.
        eps: The covering radius, which holds after rounding.
        max_bytes: A larger net is refused before it is built.

    Example:
        >>> print(jaxrer.nets.box(0.0, 1.0, 0.25).ravel())
        [0.25 0.75]
    """
    eps = _inputs.positive_float("eps", eps)
    corners = [_inputs.real_array("lower", lower), _inputs.real_array("upper", upper)]
    if len({np.shape(x) for x in corners} - {()}) > 1 or any(x.ndim > 1 for x in corners):
        raise ValueError(
            "`lower` and `upper` must be scalars or 1-D arrays of one length, "
            f"got the shapes {corners[0].shape} and {corners[1].shape}."
        )
    low, high = np.broadcast_arrays(*(np.array(x, float, ndmin=1) for x in corners))
    if not (low.size and np.all((low <= high) & np.isfinite(low) & np.isfinite(high))):
        raise ValueError(f"The box needs finite `lower` <= `upper`, got {low} and {high}.")
    rounding = _rounding(float(np.linalg.norm(np.maximum(abs(low), abs(high)))))

    def log_size(eps: float) -> float:
        return sum(map(math.log, _cells_per_side(high - low, eps)))

    def centres(eps: float) -> list[np.ndarray]:
        sides = zip(low, high, _cells_per_side(high - low, eps), strict=True)
        return [np.linspace(a, b, 2 * cells + 1)[1::2].astype(_dtype()) for a, b, cells in sides]

    _refuse_if_impossible(log_size, eps, rounding, len(low), max_bytes)
    axes = centres(eps)
    # Where ε divides the sides, rounding may or may not push the radius past it.
    if math.hypot(*map(_half_gap, axes, low, high)) > eps:
        axes = centres(eps - rounding)
    return jnp.asarray(_lattices.product(axes))


def ball(dim: int, radius: float, eps: float, *, max_bytes: int = _MAX_BYTES) -> Array:
    """An ε-net of the ball around the origin, as rows that lie in it. Its cells are not equal.

    It comes from the lattice Aₙ*, which needs far fewer points than cubes. `eps` and `max_bytes`
    are as for `box`.

    Example:
        >>> jaxrer.nets.ball(2, 1.0, 0.5).shape
        (9, 2)
    """
    dim, eps = _inputs.positive_int("dim", dim), _inputs.positive_float("eps", eps)
    radius = _inputs.positive_float("radius", radius)
    if eps >= radius:
        return jnp.zeros((1, dim))
    margin = 2 * _rounding(radius)
    _refuse_if_impossible(
        lambda eps: _lattices.log_size(dim, eps / radius), eps, 2 * margin, dim, max_bytes
    )
    points = _lattices.cover(dim, (eps - 2 * margin) / radius)
    # Projection onto the ball moves a point no further from any point of the ball.
    lengths = np.sqrt(np.einsum("ij,ij->i", points, points))
    scales = (radius - margin) / np.maximum(lengths, 1, out=lengths)
    return jnp.asarray(np.multiply(points, scales[:, None], np.empty(points.shape, _dtype())))


def greedy(points: Any, eps: float, *, log_q: ArrayLike | None = None) -> tuple[Any, Array]:
    """An ε-net of a cloud of models, chosen from it by farthest-point sampling.

    The time is proportional to the size of the cloud times that of the net.

    Args:
        points: A set of models: an array or a pytree with a leading axis.
        eps: The covering radius.
        log_q: The log masses of the cloud's models, if they are not equal.

    Returns:
        The chosen models, and as `log_q` the share of the cloud that is nearest to each.

    Example:
        >>> net, log_q = jaxrer.nets.greedy(jnp.array([0.0, 0.1, 0.2, 5.0]), 0.5)
        >>> print(net, jnp.exp(log_q))
        [0. 5.] [0.75 0.25]
    """
    coordinates = _coordinates("points", points)
    size = coordinates.shape[1]
    log_q = (
        np.zeros(size) if log_q is None else np.asarray(_inputs.real_array("log_q", log_q), float)
    )
    if log_q.shape != (size,) or not np.isfinite(log_q.max()):
        raise ValueError(f"`log_q` must hold {size} log masses: no NaN or +inf, and not all -inf.")
    owners = np.asarray(_nearest_centres(coordinates, _inputs.positive_float("eps", eps)))
    chosen, cells = np.unique(owners, return_inverse=True)
    cell_log_q = np.full(len(chosen), -np.inf)
    np.logaddexp.at(cell_log_q, cells, log_q)
    cell_log_q -= np.logaddexp.reduce(cell_log_q)
    return jax.tree.map(lambda x: jnp.asarray(x)[chosen], points), jnp.asarray(cell_log_q)


def covering_radius(net: Any, points: Any) -> Array:
    """The largest distance from any of `points` to the net. Both are sets of models.

    For probes of a continuous set this approaches the net's radius from below.

    Example:
        >>> print(jaxrer.nets.covering_radius(jnp.array([0.25, 0.75]), jnp.linspace(0, 1, 101)))
        0.25
    """
    centres, probes = _coordinates("net", net), _coordinates("points", points)
    if len(centres) != len(probes):
        raise ValueError(f"`net` has {len(centres)} coordinates, but `points` has {len(probes)}.")
    return _largest_distance(centres, probes)


def log_grid_bound(dim: ArrayLike, radius: ArrayLike, eps: ArrayLike) -> Array:
    """log (R√d/ε + 1)^d: a cubic net of the ball needs no more points than that.

    Example:
        >>> print(f"{jnp.exp(jaxrer.nets.log_grid_bound(4, 1.0, 0.1)):.4g}")
        1.945e+05
    """
    return jnp.log1p(jnp.sqrt(1.0 * dim) * radius / eps) * dim


def log_volume_bound(dim: ArrayLike, radius: ArrayLike, eps: ArrayLike) -> Array:
    """log (1 + 2R/ε)^d: the smallest net of the ball has no more points than that.

    Example:
        >>> print(f"{jaxrer.nets.log_volume_bound(10**6, 1.0, 0.1):.4g}")
        3.045e+06
    """
    return jnp.log1p(2.0 * radius / eps) * dim


def _dtype() -> np.dtype:
    return jnp.result_type(float)


def _rounding(norm: float) -> float:
    """How far storing a point of this norm can move it, with room to spare."""
    return float(jnp.finfo(_dtype()).eps) * norm


def _cells_per_side(sides: np.ndarray, eps: float) -> list[int]:
    """Shares ε² among the sides, the shortest first, so that each passes on what it leaves."""
    cells, unspent = [1] * len(sides), eps**2
    for done, i in enumerate(np.argsort(sides)):
        cells[i] = max(math.ceil(sides[i] / (2 * math.sqrt(unspent / (len(sides) - done)))), 1)
        unspent -= (sides[i] / (2 * cells[i])) ** 2
    return cells


def _half_gap(centres: np.ndarray, low: float, high: float) -> float:
    exact = centres.astype(float)
    return max(exact[0] - low, high - exact[-1], np.diff(exact).max(initial=0) / 2)


def _refuse_if_impossible(
    log_size: Callable[[float], float], eps: float, rounding: float, dim: int, max_bytes: int
) -> None:
    """Raises, with an ε that works, if the net is too large to hold or too fine to represent."""
    most = max(_inputs.positive_int("max_bytes", max_bytes) // (dim * _dtype().itemsize), 1)

    def fits(eps: float) -> bool:
        return eps > 2 * rounding and log_size(eps - rounding) <= math.log(most)

    if fits(eps):
        return
    feasible = max(eps, rounding)
    while not fits(feasible):
        feasible = float(f"{1.02 * feasible:.3g}")
    exponent, fraction = divmod(log_size(max(eps, 1e-100)) / math.log(10), 1)
    causes = [f"would have about {10**fraction:.2f}e{exponent:.0f} points"]
    if log_size(max(eps, 1e-100)) > math.log(most) or eps > 2 * rounding:
        causes.append(f"of which `max_bytes` allows {most:,}")
    if eps <= 2 * rounding:
        causes.append(f"closer together than {_dtype()} can resolve here")
    raise ValueError(f"A net with eps={eps:g} {', '.join(causes)}. eps={feasible:g} fits.")


def _coordinates(name: str, models: Any) -> Array:
    """A set of models with one row for each coordinate, the layout in which distances vectorise."""
    size = _inputs.leading_size(name, models)
    leaves = [jnp.reshape(leaf, (size, -1)) for leaf in jax.tree.leaves(models)]
    coordinates = jnp.concatenate(leaves, axis=1).T
    if not jnp.isfinite(coordinates).all():
        raise ValueError(f"`{name}` holds NaN or infinity. Remove those models.")
    return coordinates.astype(jnp.promote_types(coordinates.dtype, jnp.float32))


def _squared_distances(coordinates: Array, point: Array) -> Array:
    squares = (coordinates - point[:, None]) ** 2
    # Written out, a short sum fuses with its neighbours and needs no temporary.
    return sum(squares[1:], squares[0]) if len(squares) <= 16 else squares.sum(0)


@jax.jit
def _nearest_centres(coordinates: Array, eps: float) -> Array:
    """For each point, the index of the chosen point that is nearest to it."""

    def add_centre(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centre, squares, owners = state
        to_centre = _squared_distances(coordinates, coordinates[:, centre])
        owners = jnp.where(to_centre < squares, centre, owners)
        squares = jnp.minimum(to_centre, squares)
        return _passes.argmax(squares, -1)[0], squares, owners

    # Rounding must not let a point pass that is just out of reach.
    reach = eps**2 * (1 - 8 * jnp.finfo(coordinates.dtype).eps)
    far = jnp.full_like(coordinates[0], jnp.inf)
    start = far.argmax(), far, jnp.zeros_like(far, int)
    return lax.while_loop(lambda state: state[1][state[0]] > reach, add_centre, start)[2]


@jax.jit
def _largest_distance(centres: Array, probes: Array) -> Array:
    batch_size = max(_PAIRS_AT_ONCE // centres.shape[1], 1)
    nearest = lax.map(
        lambda x: _squared_distances(centres, x).min(), probes.T, batch_size=batch_size
    )
    return jnp.sqrt(nearest.max())
