"""Tempering against closed forms, and how often `diagnose` is right."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrer
from benchmarks.report import Result

# In the count of evaluations, a risk with its gradient is charged as this many risks.
GRADIENT_COST = 3


def benchmarks() -> Iterator[tuple[str, Callable[[], Result]]]:
    yield "Tempering, diabetes", diabetes
    for dim in (2, 10, 30, 100):
        yield f"Tempering, d = {dim}, smooth", partial(against_draws, dim, True)
    for dim in (2, 10, 30):
        yield f"Tempering, d = {dim}, random walk", partial(against_draws, dim, False)
    for solver, settings in (
        (jaxrer.type1, ((1, 1), (2, 1), (5, 0.5), (10, 1), (10, 2), (30, 5), (30, 10))),
        (jaxrer.type2, ((1, 1), (2, 1), (2, 0.3), (5, 1), (5, 3), (5, 4), (30, 24), (30, 40))),
    ):
        for dim, lam in settings:
            name = f"Coverage, draws, {solver.__name__}, d = {dim}, λ = {lam}"
            yield name, partial(coverage, solver, dim, lam, "draws")
    for solver, lam in ((jaxrer.type1, 0.01), (jaxrer.type2, 0.1), (jaxrer.type2, 3)):
        name = f"Coverage, tempering, {solver.__name__}, d = 10, λ = {lam}"
        yield name, partial(coverage, solver, 10, lam, "tempering")


def squared_error(model: Array, example: tuple[Array, Array]) -> Array:
    return (example[0] @ model - example[1]) ** 2


def squared_norm(model: Array, example: Array) -> Array:
    return jnp.sum(model**2)


def diabetes_problem() -> tuple[Any, ...]:
    from sklearn import datasets, preprocessing

    data = tuple(map(preprocessing.scale, datasets.load_diabetes(return_X_y=True)))
    return squared_error, jaxrer.Gaussian(jnp.zeros(10), 1.0), data


def diabetes_objective(lam: float) -> float:
    """Type-I, from the Gaussian integral."""
    x, y = diabetes_problem()[2]
    precision, pull = np.eye(10) + 2 / lam * x.T @ x / len(y), 2 / lam * x.T @ y / len(y)
    log_z = pull @ np.linalg.solve(precision, pull) / 2 - np.linalg.slogdet(precision)[1] / 2
    return np.mean(y**2) - lam * log_z


def diabetes_errors(particles: jaxrer.Particles) -> list[float]:
    """Of K̄(1), K̄(10) and the Type-I objective at 0.01."""
    risks, log_q = particles.risks, particles.log_q
    return [
        float(jaxrer.type2(risks, 1.0, log_q=log_q).normalizer) + 0.48225,
        float(jaxrer.type2(risks, 10.0, log_q=log_q).normalizer) - 1.7497,
        float(jaxrer.type1(risks, 0.01, log_q=log_q).objective) - diabetes_objective(0.01),
    ]


def diabetes() -> Result:
    errors, seconds = [], []
    for seed in range(5):
        start = time.perf_counter()
        particles = jaxrer.temper(
            jax.random.key(seed), *diabetes_problem(), min_lam=1e-3, progress=False
        )
        seconds.append(time.perf_counter() - start)
        errors.append(diabetes_errors(particles))
    names = "mean error of K̄(1)", "of K̄(10)", "of the Type-I objective at 0.01"
    figures = {name: f"{error:+.2g}" for name, error in zip(names, np.mean(errors, 0), strict=True)}
    return Result(
        figures | {"first run": f"{seconds[0]:.1f} s", "later": f"{max(seconds[1:]):.1f} s"}, errors
    )


def chi_square_objective(solver: Any, dim: int, lam: float) -> float:
    """The exact objective for Q = N(0, I) and L = ‖θ‖²."""
    from scipy import optimize, stats

    if solver is jaxrer.type1:
        return lam * dim / 2 * np.log1p(2 / lam)
    expect = stats.chi2(dim).expect

    def negated_dual(normalizer: float) -> float:
        return normalizer - lam - lam * expect(lambda risk: np.log((normalizer + risk) / lam))

    return -optimize.minimize_scalar(negated_dual, bounds=(0, lam), options={"xatol": 1e-8}).fun


def _tempered(seed: int, dim: int, smooth: bool) -> jaxrer.Particles:
    problem = squared_norm, jaxrer.Gaussian(jnp.zeros(dim), 1.0), jnp.zeros(1)
    return jaxrer.temper(
        jax.random.key(seed), *problem, min_lam=0.01, smooth=smooth, progress=False
    )


def against_draws(dim: int, smooth: bool) -> Result:
    tempered, drawn, counts = [], [], []
    for seed in range(20):
        particles = _tempered(seed, dim, smooth)
        tempered.append(jaxrer.type1(particles.risks, 0.01, log_q=particles.log_q).objective)
        counts.append(float(particles.evaluations) * (GRADIENT_COST if smooth else 1))
    for seed in range(20):
        risks = np.random.default_rng(seed).chisquare(dim, round(np.mean(counts)))
        drawn.append(jaxrer.type1(risks, 0.01).objective)
    exact = chi_square_objective(jaxrer.type1, dim, 0.01)
    ours, plain = (np.sqrt(np.mean((np.array(x) - exact) ** 2)) for x in (tempered, drawn))
    figures = {"evaluations": f"{np.mean(counts):.1e}", "RMS error": f"{ours:.2g}"}
    return Result(figures | {"of plain draws": f"{plain:.2g}", "gain": f"{plain / ours:.3g}×"})


def coverage(solver: Any, dim: int, lam: float, source: str, repeats: int = 300) -> Result:
    exact, covered = chi_square_objective(solver, dim, lam), []
    for seed in range(repeats):
        if source == "draws":
            solution = solver(np.random.default_rng(seed).chisquare(dim, 10**4), lam)
            diagnostics = jaxrer.diagnose(solution)
        else:
            particles = _tempered(seed, dim, smooth=True)
            solution = solver(particles.risks, lam, log_q=particles.log_q)
            diagnostics = jaxrer.diagnose(solution, source=particles)
        if diagnostics.reliable:
            error = abs(float(solution.objective) - exact)
            covered.append(bool(error <= 1.96 * diagnostics.objective_se))
    share = f"{np.mean(covered):.1%}" if covered else ""
    return Result(
        {"judged reliable": f"{len(covered)} of {repeats}", "of those, covered": share}, covered
    )
