"""Every public function, called in each way that users call it, beside its plain JAX form."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

import jaxrer
from benchmarks import plain
from benchmarks.report import Result
from benchmarks.timing import median_seconds
from jaxrer import bounds, nets

Function = Callable[[Array], Any]

LAM, DIM, ROWS = 0.2, 7, 5
LAMS = np.geomspace(1e-2, 1e2, 40)
COVERING = {"dim": 5, "radius": 3.0, "lipschitz": 0.5}


def _gradient(function: Function) -> Function:
    return jax.value_and_grad(lambda x: jnp.sum(function(x) ** 2))


MODES: dict[str, Callable[[Function], Function]] = {
    "eager": lambda function: function,
    "jit": jax.jit,
    "grad": lambda function: jax.jit(_gradient(function)),
    "vmap": lambda function: jax.jit(jax.vmap(function)),
}
EAGER, NO_GRAD = ("eager",), ("eager", "jit", "vmap")


class Job(NamedTuple):
    """A function of one array of numbers in [0, 1], whose leading axis has each of `sizes`."""

    ours: Function
    plain: Function | None
    modes: tuple[str, ...] = tuple(MODES)
    sizes: tuple[int, int, int] = (300, 300_000, 3_000_000)
    trailing: tuple[int, ...] = ()
    is_random: bool = False


def _loss(model: Array, example: Array) -> Array:
    return jnp.abs(example @ model - 1)


def _scalars(solver: Callable[..., jaxrer.Solution], risks: Array) -> Array:
    solution = solver(risks, LAM)
    return jnp.stack([solution.expected_risk, solution.kl_pq, solution.ess])


def _solver_jobs(solver: Callable[..., jaxrer.Solution]) -> dict[str, Job]:
    name = solver.__name__
    objective, weights = getattr(plain, f"{name}_objective"), getattr(plain, f"{name}_weights")
    objective_job = Job(lambda x: solver(x, LAM).objective, lambda x: objective(x, LAM))
    return {
        f"{name} objective": objective_job,
        f"{name} objective, thousands": objective_job._replace(sizes=(800, 2_500, 25_000)),
        f"{name} weights": Job(lambda x: solver(x, LAM).weights, lambda x: weights(x, LAM)),
        f"{name} risk, KL, ESS": Job(
            partial(_scalars, solver), lambda x: plain.scalars(weights, x, LAM)
        ),
        f"{name} calibrate": Job(
            lambda x: jaxrer.calibrate(x, solver=solver, ess=len(x) / 3).lam,
            lambda x: plain.lam_for_ess(weights, x, len(x) / 3),
            NO_GRAD,
        ),
        f"{name} path": Job(
            lambda x: jaxrer.path(x, LAMS, solver=solver).objective,
            lambda x: lax.map(partial(objective, x), LAMS),
            sizes=(300, 50_000, 500_000),
        ),
    }


def _jobs() -> dict[str, Job]:
    key, data = jax.random.key(0), jax.random.normal(jax.random.key(1), (150, DIM))
    models = {"sizes": (300, 50_000, 500_000), "trailing": (DIM,)}
    draws = {**models, "is_random": True}
    points = {"modes": EAGER, "sizes": (300, 30_000, 300_000), "trailing": (3,)}
    scales = jnp.linspace(0.5, 2, 32)[:, None]
    values = {"sizes": (3, 3_000, 30_000)}

    def gaussian_draws(x: Array) -> Array:
        return x[:1] + 0.5 * jax.random.normal(key, x.shape)

    def gaussian(x: Array) -> jaxrer.Gaussian:
        return jaxrer.Gaussian(x[0], 0.5)

    def solved(x: Array) -> jaxrer.Solution:
        return jaxrer.type2(x, LAM)

    def plain_certificate(x: Array) -> Array:
        risk, kl, _ = plain.scalars(plain.type2_weights, x, LAM)
        return plain.pac_bayes_kl(risk, kl, 2000, 0.05)

    return {
        **_solver_jobs(jaxrer.type1),
        **_solver_jobs(jaxrer.type2),
        "type1 weights, log_q": Job(
            lambda x: jaxrer.type1(x, LAM, log_q=x * x).weights,
            lambda x: jax.nn.softmax(x * x - x / LAM),
        ),
        "type1 objective, by log_q": Job(
            lambda x: jaxrer.type1(lax.stop_gradient(x), LAM, log_q=x * x).objective,
            lambda x: LAM * (logsumexp(x * x) - logsumexp(x * x - lax.stop_gradient(x) / LAM)),
        ),
        "type1 log_weights": Job(
            lambda x: jaxrer.type1(x, LAM).log_weights, lambda x: jax.nn.log_softmax(-x / LAM)
        ),
        "type1 weights, rows of 64": Job(
            lambda x: jaxrer.type1(x, LAM).weights,
            lambda x: jax.nn.softmax(-x / LAM),
            sizes=(5, 5_000, 50_000),
            trailing=(64,),
        ),
        "type2 weights, odd size": Job(
            lambda x: solved(x).weights,
            lambda x: plain.type2_weights(x, LAM),
            sizes=(301, 300_001, 3_000_001),
        ),
        "log_risk": Job(lambda x: jaxrer.log_risk(x, LAM), lambda x: plain.log_risk(x, LAM)),
        "Solution.expect": Job(
            lambda x: jaxrer.type2(x[:, 0], LAM).expect(x),
            lambda x: plain.type2_weights(x[:, 0], LAM) @ x,
            **models,
        ),
        "Solution.expect, 32 rows": Job(
            lambda x: jaxrer.type1(x[:, 0] * scales, LAM).expect(x),
            lambda x: plain.type1_weights(x[:, 0] * scales, LAM) @ x,
            sizes=(30, 3_000, 30_000),
            trailing=(100,),
        ),
        "Solution.density_ratio": Job(
            lambda x: solved(x).density_ratio(x), lambda x: len(x) * plain.type2_weights(x, LAM)
        ),
        "Solution.sample": Job(
            lambda x: solved(x).sample(key, 1000),
            lambda x: jax.random.choice(key, len(x), (1000,), p=plain.type2_weights(x, LAM)),
            NO_GRAD,
            is_random=True,
        ),
        "Solution.sample, n draws": Job(
            lambda x: solved(x).sample(key, len(x)),
            lambda x: jax.random.choice(key, len(x), x.shape, p=plain.type2_weights(x, LAM)),
            NO_GRAD,
            sizes=(300, 50_000, 500_000),
            is_random=True,
        ),
        "regularize": Job(
            lambda x: jaxrer.regularize(x, LAM)[0], lambda x: plain.type2_objective(x, LAM)
        ),
        "regularize, budget": Job(
            lambda x: jaxrer.regularize(x, budget=0.3)[0], lambda x: plain.within_budget(x, 0.3)
        ),
        "summarize": Job(jaxrer.summarize, None, NO_GRAD),
        "draw, Gaussian": Job(
            lambda x: jaxrer.draw(key, gaussian(x), num_samples=len(x)), gaussian_draws, **draws
        ),
        "draw, UniformBall": Job(
            lambda x: jaxrer.draw(key, jaxrer.UniformBall(x[0], 1.0), num_samples=len(x)),
            lambda x: plain.draw_ball(key, x[0], len(x)),
            **draws,
        ),
        "Gaussian.log_prob": Job(
            lambda x: jaxrer.Gaussian(x, 0.5).log_prob(2 * x),
            lambda x: jax.scipy.stats.norm.logpdf(2 * x, x, 0.5).sum(),
        ),
        "empirical_risk": Job(
            lambda x: jaxrer.empirical_risk(_loss, x, data),
            lambda x: plain.empirical_risk(_loss, x, data),
            **models,
        ),
        "sample_risks": Job(
            lambda x: jaxrer.sample_risks(key, _loss, gaussian(x), data, num_samples=len(x)),
            lambda x: plain.empirical_risk(_loss, gaussian_draws(x), data),
            **draws,
        ),
        "stream": Job(
            lambda x: jaxrer.stream(key, _loss, gaussian(x), data, num_samples=len(x)),
            None,
            EAGER,
            **models,
        ),
        "pac_bayes_kl": Job(
            lambda x: bounds.pac_bayes_kl(x, 5.0, n=2000, delta=0.05),
            lambda x: plain.pac_bayes_kl(x, 5.0, 2000, 0.05),
            **values,
        ),
        "covering_excess_risk": Job(
            lambda x: bounds.covering_excess_risk(n=1e4 / x, **COVERING, loss_bound=1.0)[0],
            lambda x: plain.covering_excess_risk(1e4 / x, **COVERING),
            **values,
        ),
        "covering_deviation": Job(
            lambda x: bounds.covering_deviation(n=1e4 / x, **COVERING, loss_bound=1.0, delta=0.05),
            lambda x: plain.covering_deviation(1e4 / x, **COVERING, delta=0.05),
            **values,
        ),
        "certify": Job(
            lambda x: (
                bounds.certify(
                    solved(x), n=2000, delta=0.05, loss_bound=1.0, data_free_prior=True
                ).bound
            ),
            plain_certificate,
            EAGER,
        ),
        "bracket": Job(lambda x: bounds.bracket(solved(x), lipschitz=1.0, eps=0.1), None, EAGER),
        "nets.box": Job(
            lambda x: nets.box([0, 0], [1, 1], 0.7072 / math.isqrt(len(x))),
            lambda x: plain.unit_square(math.isqrt(len(x))),
            EAGER,
            sizes=(300, 100_000, 1_000_000),
        ),
        "nets.ball": Job(lambda x: nets.ball(3, 1.0, len(x) ** (-1 / 3)), None, EAGER),
        "nets.greedy": Job(
            lambda x: nets.greedy(x, 0.2)[0], partial(plain.greedy, eps=0.2), **points
        ),
        "nets.covering_radius": Job(
            lambda x: nets.covering_radius(x[:100], x),
            lambda x: plain.covering_radius(x[:100], x),
            **points,
        ),
        "diagnose": Job(lambda x: jaxrer.diagnose(solved(x)), None, EAGER),
        "temper": Job(
            lambda x: jaxrer.temper(
                key, _loss, gaussian(x), data, min_lam=0.1, num_particles=len(x), progress=False
            ),
            None,
            EAGER,
            sizes=(100, 1000, 10_000),
            trailing=(DIM,),
        ),
    }


def benchmarks() -> Iterator[tuple[str, Callable[[], Result]]]:
    for dtype in ("float32", "float64"):
        for name in _jobs():
            yield f"Interface, {dtype}, {name}", partial(run, name, dtype)


def run(name: str, dtype: str) -> Result:
    jax.clear_caches()
    with jax.enable_x64(dtype == "float64"):
        job = _jobs()[name]
        timings = {mode: [_time(job, mode, size) for size in job.sizes] for mode in job.modes}

    def cell(timing: dict[str, float]) -> str:
        ours = timing["jaxrer"]
        return f"{timing['plain'] / ours:.2g}×" if job.plain else f"{ours * 1e3:.2g} ms"

    figures = {mode: ", ".join(map(cell, timings.get(mode, []))) for mode in MODES}
    first, (_, large, tenfold) = timings["eager"][0], timings.get("jit", timings["eager"])
    figures["growth"] = f"{tenfold['jaxrer'] / large['jaxrer']:.0f}×"
    figures["first call"] = ", ".join(f"{v:.1f} s" for k, v in first.items() if "first" in k)
    return Result(figures, timings)


def _time(job: Job, mode: str, size: int) -> dict[str, float]:
    shape = (ROWS, -(-size // ROWS)) if mode == "vmap" else (size,)
    x = jnp.asarray(np.random.default_rng(size).beta(2, 5, shape + job.trailing))
    functions = {"jaxrer": job.ours, "plain": job.plain}
    calls = {name: partial(MODES[mode](f), x) for name, f in functions.items() if f}
    first_calls, results = {}, []
    for name, call in calls.items():
        start = time.perf_counter()
        results.append(jax.block_until_ready(call()))
        first_calls[f"{name}, first"] = time.perf_counter() - start
    if job.plain and not job.is_random:
        ours, theirs = (jax.tree.leaves(result)[0] for result in results)
        np.testing.assert_allclose(ours, theirs, rtol=0.01, atol=0.01 * jnp.abs(theirs).max())
    return median_seconds(calls) | first_calls
