"""Figures, with Matplotlib (extra `plot`). Each draws on `ax`, or the current Axes, and returns it.

Type-I is always blue, and Type-II orange.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrer import _inputs
from jaxrer._extras import require_extra
from jaxrer._path import path
from jaxrer._solution import Solution, Solver, checked_solution
from jaxrer._summary import Summary
from jaxrer._type1 import type1
from jaxrer._type2 import type2
from jaxrer.bounds import covering_deviation, covering_excess_risk, pac_bayes_kl

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["bounds", "generalization_gap", "posterior", "risk", "weights"]

_STYLES: dict[Solver, tuple[str, str]] = {
    type1: ("Type-I", "tab:blue"),
    type2: ("Type-II", "tab:orange"),
}
# More points than this would slow a figure down without changing it.
_MOST_POINTS = 4000


def risk(
    risks: ArrayLike | Summary,
    lam: ArrayLike,
    *,
    test_risks: ArrayLike | None = None,
    ax: Axes | None = None,
    **solver_options: Any,
) -> Axes:
    """Both types' expected risk against λ.

    Args:
        risks: The training risks of one sample, or without `test_risks` a `Summary` of them.
        lam: A 1-D array of λ.
        test_risks: The same models' risks on other data, to draw dashed.
        **solver_options: `log_q`, `where` and `favor`, passed to both solvers.

    Example:
        >>> ax = jaxrer.plot.risk(jnp.arange(10.0), jnp.logspace(-2, 2, 20))
        >>> [line.get_label() for line in ax.lines]
        ['Type-I', 'Type-II']
    """
    ax, lams = _axes(ax), _increasing("lam", lam)
    for solver, (name, color) in _STYLES.items():
        if test_risks is None:
            found = path(risks, lams, solver=solver, **solver_options).check().expected_risk
            _require_one_sample("risks", found.shape[:-1])
            ax.plot(lams, found, color=color, label=name)
        else:
            train, test = _train_and_test(solver, risks, test_risks, lams, solver_options)
            ax.plot(lams, train, color=color, label=f"{name}, training")
            ax.plot(lams, test, "--", color=color, label=f"{name}, test")
    return _finish(ax, xlabel="λ", xscale="log", ylabel="expected risk")


def generalization_gap(
    risks: ArrayLike,
    lam: ArrayLike,
    *,
    test_risks: ArrayLike,
    ax: Axes | None = None,
    **solver_options: Any,
) -> Axes:
    """Both types' expected test risk less their expected training risk, against λ.

    The arguments are those of `risk`.

    Example:
        >>> risks, lams = jnp.arange(10.0), jnp.logspace(-2, 2, 20)
        >>> jaxrer.plot.generalization_gap(risks, lams, test_risks=risks + 1 / (1 + risks))
        <Axes: xlabel='λ', ylabel='test risk − training risk'>
    """
    ax, lams = _axes(ax), _increasing("lam", lam)
    for solver, (name, color) in _STYLES.items():
        train, test = _train_and_test(solver, risks, test_risks, lams, solver_options)
        ax.plot(lams, test - train, color=color, label=name)
    ax.axhline(0, color="gray", linewidth=0.8)
    return _finish(ax, xlabel="λ", xscale="log", ylabel="test risk − training risk")


def weights(
    solution: Solution, *, label: str | None = None, decades: float = 10, ax: Axes | None = None
) -> Axes:
    """Each model's weight against its risk. Call it again on the same Axes to compare solutions.

    A star marks the mass on the model of `outside_risk`. Of a large sample it draws the heaviest
    models, and an even selection of the others.

    Args:
        solution: The solution of one sample.
        label: For the legend. By default it gives the type and λ.
        decades: How far below the largest weight the axis reaches, in powers of ten.

    Example:
        >>> risks = jnp.linspace(0.0, 1.0, 100)
        >>> ax = jaxrer.plot.weights(jaxrer.type1(risks, 0.1))
        >>> ax = jaxrer.plot.weights(jaxrer.type2(risks, 0.1), ax=ax)
        >>> ax.get_legend_handles_labels()[1]
        ['Type-I, λ = 0.1', 'Type-II, λ = 0.1']
    """
    ax, p, sample = _axes(ax), _weights_of(solution), solution._sample
    floor = 10 ** -_inputs.positive_float("decades", decades)
    shown = np.argsort(-p)[: np.count_nonzero(p >= floor * p.max())]
    ranks = [space(1, len(shown), _MOST_POINTS // 2) for space in (np.linspace, np.geomspace)]
    shown = shown[np.unique(np.round(ranks).astype(int)) - 1]

    name, color = _style_of(solution)
    is_taken = any(line.get_color() == color for line in ax.lines)
    (points,) = ax.plot(
        np.asarray(sample.risks, float)[shown],
        p[shown],
        ".",
        markersize=3,
        color=f"C{len(ax.lines) + 1}" if is_taken else color,
        label=f"{name}, λ = {solution.lam:.3g}" if label is None else label,
    )
    if (outside_risk := solution._rows.problem.outside_risk) is not None and solution.outside_mass:
        star = sample.signed(outside_risk), solution.outside_mass
        ax.scatter(*star, s=90, color=points.get_color(), marker="*")
    _finish(ax, xlabel="risk", ylabel="weight", yscale="log")
    ax.legend(frameon=False, markerscale=3)
    return ax


def posterior(
    solution: Solution,
    net: ArrayLike,
    *,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The weights over a two-dimensional net, on a logarithmic colour scale with its bar.

    Args:
        solution: The solution of one sample, with a risk for each point of the net.
        net: An array of shape (size, 2).
        limits: The weights at the two ends of the scale. Share them to compare solutions. By
            default the scale spans the weights, down to 1e-8 of the largest.

    Example:
        >>> net = jaxrer.nets.ball(2, 1.0, 0.1)
        >>> jaxrer.plot.posterior(jaxrer.type2((net**2).sum(1), 0.1), net).get_title()
        'Type-II, λ = 0.1'
    """
    ax, p = _axes(ax), _weights_of(solution)
    points = np.asarray(_inputs.real_array("net", net), float)
    if points.shape != (len(p), 2) or np.linalg.matrix_rank(points - points[0]) < 2:
        raise ValueError(
            f"`net` must have the shape {(len(p), 2)}, one point for each risk, and not lie on a "
            f"line. Got the shape {points.shape}."
        )
    if limits is None:
        limits = np.clip(p.min(), 1e-8 * p.max(), p.max() / 2), p.max()
    low, high = (_inputs.positive_float("limits", limit) for limit in limits)
    (x, y), shades = points.T, np.clip(p, low, high)
    mesh = ax.tripcolor(x, y, shades, norm="log", vmin=low, vmax=high, shading="gouraud")
    mesh.set_rasterized(True)
    ax.figure.colorbar(mesh, ax=ax, label="weight", extend="both" if p.max() > high else "min")
    title = f"{_style_of(solution)[0]}, λ = {solution.lam:.3g}"
    ax.set(xlabel="θ₁", ylabel="θ₂", title=title, aspect="equal", xmargin=0, ymargin=0)
    return ax


def bounds(
    n: ArrayLike,
    *,
    dim: int,
    radius: float,
    lipschitz: float,
    loss_bound: float,
    delta: float,
    solution: Solution | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The bounds of `jaxrer.bounds` against the number of examples.

    Args:
        n: A 1-D array of numbers of examples. Theorem 22 is drawn from 16 on.
        dim, radius, lipschitz, loss_bound, delta: As for `bounds.covering_deviation`.
        solution: Adds the PAC-Bayes-kl bound on its generalisation gap, as it would be if its
            expected risk and divergence stayed the same at every `n`.

    Example:
        >>> setting = dict(dim=2, radius=3.0, lipschitz=0.5, loss_bound=1.0, delta=0.05)
        >>> jaxrer.plot.bounds(jnp.logspace(1, 6, 50), **setting).get_xlabel()
        'examples n'
    """
    ax, n = _axes(ax), _increasing("n", n)
    setting = {"dim": dim, "radius": radius, "lipschitz": lipschitz, "loss_bound": loss_bound}
    excess, confidence = covering_excess_risk(n=np.maximum(n, 16), **setting)
    label = f"Theorem 22: excess risk, {np.floor(100 * confidence[0]):.0f}% sure"
    ax.plot(n, np.where(n >= 16, excess, np.nan), color="tab:red", label=label)
    sure = f"{100 * (1 - delta):g}% sure"
    deviation = covering_deviation(n=n, delta=delta, **setting)
    ax.plot(n, deviation, color="tab:purple", label=f"covering: gap of every model, {sure}")
    if solution is not None:
        _require_one_sample("solution", checked_solution(solution).status.shape)
        empirical = solution.expected_risk / loss_bound
        gap = loss_bound * (pac_bayes_kl(empirical, solution.kl_pq, n=n, delta=delta) - empirical)
        ax.plot(n, gap, color="tab:green", label=f"PAC-Bayes-kl: gap of P, {sure}")
    ax.axhline(loss_bound, color="gray", linestyle=":", label="vacuous above")
    _finish(ax, xlabel="examples n", xscale="log", ylabel="bound", yscale="log")
    ax.set_ylim(bottom=ax.get_ylim()[0] / 5)  # Room for the legend.
    return ax


def _axes(ax: Axes | None) -> Axes:
    require_extra("plot", "`jaxrer.plot`")
    from matplotlib import pyplot

    return pyplot.gca() if ax is None else ax


def _finish(ax: Axes, **settings: str) -> Axes:
    ax.set(**settings)
    ax.legend(frameon=False)
    return ax


def _style_of(solution: Solution) -> tuple[str, str]:
    return _STYLES[type2 if solution._is_type2 else type1]


def _increasing(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(_inputs.real_array(name, values), float)
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(f"`{name}` must be 1-D with two values or more, got shape {array.shape}.")
    return np.sort(array)


def _require_one_sample(name: str, batch: tuple[int, ...]) -> None:
    if batch:
        raise ValueError(f"A figure shows one sample, but `{name}` has the batch shape {batch}.")


def _weights_of(solution: Solution) -> np.ndarray:
    _require_one_sample("solution", checked_solution(solution).status.shape)
    return np.asarray(solution.weights, float)


def _train_and_test(
    solver: Solver, risks: Any, test_risks: Any, lams: np.ndarray, options: dict[str, Any]
) -> tuple[Array, Array]:
    if isinstance(risks, Summary):
        raise TypeError("A Summary cannot pair its models with `test_risks`. Pass the risks.")
    first = solver(risks, lams[0], **options).check()
    _require_one_sample("risks", first.status.shape)
    test_risks, shape = _inputs.real_array("test_risks", test_risks), first._sample.risks.shape
    if test_risks.shape != shape:
        raise ValueError(f"`test_risks` has shape {test_risks.shape}, but `risks` has {shape}.")
    _inputs.check_lam(lams, first._sample.dtype)
    static, arrays = _inputs.split_options(options)
    return _expectations(solver, static, arrays | {"risks": first._sample.risks}, test_risks, lams)


@partial(jax.jit, static_argnums=(0, 1))
def _expectations(
    solver: Solver, static: Any, arrays: dict[str, Any], test_risks: Array, lams: Array
) -> tuple[Array, Array]:
    def at(lam: Array) -> tuple[Array, Array]:
        solution = solver(lam=lam, **arrays, **dict(static))
        return solution.expected_risk, solution.expect(test_risks)

    return lax.map(at, lams)
