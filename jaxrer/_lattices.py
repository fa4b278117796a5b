"""Lattice points that cover the unit ball. All lengths here are in units of its radius."""

import math

import numpy as np


def log_size(dim: int, eps: float) -> float:
    """The logarithm of about how many points `cover` returns."""
    return 0.0 if eps >= 1 else min(_log_cubic_size(dim, eps), _log_permutohedral_size(dim, eps))


def cover(dim: int, eps: float) -> np.ndarray:
    """Points, not all inside the ball, such that every point of the ball is within `eps` of one."""
    if eps >= 1:
        return np.zeros((1, dim))
    # Cubes can win in one dimension, and when there are only a few cells.
    if _log_cubic_size(dim, eps) <= _log_permutohedral_size(dim, eps):
        cells = _cubes_across(dim, eps)
        points = product([(2 * np.arange(cells) + 1) / cells - 1] * dim)
        return points[np.linalg.norm(np.maximum(np.abs(points) - 1 / cells, 0), axis=1) < 1]
    # The lattice Aₙ*, by its Gram matrix. A point that covers any of the ball is within 1 + eps.
    basis = np.linalg.cholesky(np.eye(dim) - 1 / (dim + 1)).T * _permutohedral_scale(dim, eps)
    return _points_within(basis, 1 + eps)


def product(axes: list[np.ndarray]) -> np.ndarray:
    """Every combination of one value from each axis, as rows."""
    sizes = [len(axis) for axis in axes]
    points = np.empty((math.prod(sizes), len(axes)), axes[0].dtype)
    for i, axis in enumerate(axes):
        points.reshape(math.prod(sizes[:i]), sizes[i], -1, len(axes))[..., i] = axis[:, None]
    return points


def _cubes_across(dim: int, eps: float) -> int:
    return math.ceil(math.sqrt(dim) / eps)


def _log_cubic_size(dim: int, eps: float) -> float:
    return dim * math.log(_cubes_across(dim, eps))


def _permutohedral_scale(dim: int, eps: float) -> float:
    return eps / math.sqrt(dim * (dim + 2) / (12 * (dim + 1)))


def _log_permutohedral_size(dim: int, eps: float) -> float:
    """The volume of the ball of radius 1 + eps over that of one cell."""
    log_volume = dim * math.log(math.sqrt(math.pi) * (1 + eps)) - math.lgamma(dim / 2 + 1)
    return log_volume - dim * math.log(_permutohedral_scale(dim, eps)) + math.log(dim + 1) / 2


def _points_within(basis: np.ndarray, reach: float) -> np.ndarray:
    """Fincke–Pohst enumeration: an upper-triangular basis fixes one coordinate at a time."""
    # Coordinates are rows, which NumPy runs through fastest.
    points = np.zeros((len(basis), 1))
    for i in reversed(range(len(basis))):
        room = np.sqrt(np.maximum(reach**2 - np.sum(points[i + 1 :] ** 2, axis=0), 0))
        first = np.ceil((-room - points[i]) / basis[i, i])
        counts = (np.floor((room - points[i]) / basis[i, i]) - first + 1).astype(int)
        steps = np.repeat(first - (np.cumsum(counts) - counts), counts)
        steps += np.arange(len(steps))
        points = np.repeat(points, counts, axis=1)
        for row in range(i + 1):
            points[row] += steps * basis[row, i]
    return points.T
