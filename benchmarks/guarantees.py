"""Nets, and bounds on scikit-learn's breast-cancer data."""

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
from jaxrer import bounds, nets

DELTA = 0.05
LAMS = np.geomspace(1e-4, 1, 64)


def benchmarks() -> Iterator[tuple[str, Callable[[], Result]]]:
    for dim, eps in ((2, 0.01), (4, 0.1), (5, 0.1)):
        yield f"Net of the unit ball, d = {dim}, ε = {eps}", partial(ball, dim, eps)
    for solver in (jaxrer.type1, jaxrer.type2):
        yield f"Certificate, {solver.__name__}", partial(certificates, solver)
    for dim in (2, 5, 30):
        yield f"Three bounds, d = {dim}", partial(three_bounds, dim)


def ball(dim: int, eps: float) -> Result:
    start = time.perf_counter()
    size = len(nets.ball(dim, 1.0, eps).block_until_ready())
    seconds, grid = time.perf_counter() - start, float(jnp.exp(nets.log_grid_bound(dim, 1.0, eps)))
    figures = {"points": f"{size:,}", "grid bound over that": f"{grid / size:.1f}"}
    return Result(figures | {"time": f"{seconds:.3f} s"})


def _split(seed: int) -> list[np.ndarray]:
    from sklearn import datasets, model_selection

    features, labels = datasets.load_breast_cancer(return_X_y=True)
    return model_selection.train_test_split(
        features, 2 * labels - 1, train_size=0.7, random_state=seed
    )


def _zero_one(model: Array, example: tuple[Array, Array]) -> Array:
    return example[1] * (example[0] @ model[1:] + model[0]) <= 0


def _certify(solver: Any, risks: Array, n: int) -> tuple[jaxrer.Solution, bounds.Certificate]:
    path = jaxrer.path(risks, LAMS, solver=solver)
    candidates = bounds.pac_bayes_kl(path.expected_risk, path.kl_pq, n=n, delta=DELTA)
    solution = solver(risks, path.lam[candidates.argmin()])
    return solution, bounds.certify(
        solution, n=n, delta=DELTA, loss_bound=1.0, data_free_prior=True
    )


def certificate(solver: Any, seed: int) -> tuple[float, float]:
    """The bound and the test error. The scaler and prior see only rows that the bound does not."""
    from sklearn import linear_model, preprocessing

    x, test_x, y, test_y = _split(seed)
    prior_rows, bound_rows = slice(None, len(y) // 3), slice(len(y) // 3, None)
    scaler = preprocessing.StandardScaler().fit(x[prior_rows])
    fit = linear_model.LogisticRegression().fit(scaler.transform(x[prior_rows]), y[prior_rows])
    prior = jaxrer.Gaussian(jnp.asarray(np.append(fit.intercept_, fit.coef_)), 0.25)
    models = jaxrer.draw(jax.random.key(seed), prior, num_samples=10**5)
    risks = jaxrer.empirical_risk(
        _zero_one, models, (scaler.transform(x[bound_rows]), y[bound_rows])
    )
    solution, certified = _certify(solver, risks, len(y[bound_rows]))
    test_risks = jaxrer.empirical_risk(_zero_one, models, (scaler.transform(test_x), test_y))
    return float(certified.bound), float(solution.expect(test_risks))


def certificates(solver: Any) -> Result:
    found = np.array([certificate(solver, seed) for seed in range(5)])
    figures = {
        "mean certificate": f"{found[:, 0].mean():.3f}",
        "largest": f"{found[:, 0].max():.3f}",
        "mean test error": f"{found[:, 1].mean():.3f}",
    }
    return Result(figures, found.tolist())


def _ramp(model: Array, example: tuple[Array, Array]) -> Array:
    """In [0, 1], and ½-Lipschitz in the model for features of unit norm."""
    return jnp.clip((1 - example[1] * (example[0] @ model)) / 2, 0, 1)


def three_bounds(dim: int, radius: float = 3.0) -> Result:
    """A linear model in a ball. The features are fitted on the rows that are not used."""
    from sklearn import decomposition, pipeline, preprocessing

    x, other_x, y, _ = _split(0)
    steps = preprocessing.StandardScaler(), decomposition.PCA(dim), preprocessing.Normalizer()
    data = pipeline.make_pipeline(*steps).fit(other_x).transform(x), y
    prior = jaxrer.UniformBall(jnp.zeros(dim), radius)
    risks = jaxrer.sample_risks(jax.random.key(0), _ramp, prior, data, num_samples=10**5)
    solution, certified = _certify(jaxrer.type1, risks, len(y))

    setting = {"dim": dim, "radius": radius, "lipschitz": 0.5, "loss_bound": 1.0}
    excess, confidence = bounds.covering_excess_risk(n=len(y), **setting)
    rows = np.geomspace(16, 1e9, 4000)
    needed = rows[np.argmax(bounds.covering_excess_risk(n=rows, **setting)[0] < 1)]
    deviation = bounds.covering_deviation(n=len(y), delta=DELTA, **setting)
    figures = {
        "Theorem 22": f"{excess:.1f}",
        "its confidence": f"{confidence:.0%}",
        "rows to bring it under 1": f"{float(f'{needed:.2g}'):,.0f}",
        "covering deviation": f"{deviation:.2f}",
        "PAC-Bayes-kl": f"{certified.bound:.2f}",
        "its training risk": f"{solution.expected_risk:.2f}",
    }
    return Result(figures)
