"""Many λ at once beside solving for each, and a stream of a billion draws."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrer
from benchmarks import peers, reference
from benchmarks.inputs import inputs
from benchmarks.report import Result
from benchmarks.timing import median_seconds

PEERS = {
    jaxrer.type1: peers.logsumexp_objective,
    jaxrer.type2: partial(peers.type2_objective, peers.while_loop_newton, peers.ROUGH),
}


def benchmarks() -> Iterator[tuple[str, Callable[[], Result]]]:
    for solver in PEERS:
        yield f"Path, 256 λ, 2^20, {solver.__name__}", partial(sweep, solver)
    for power in (8, 9):
        yield f"Stream, 10^{power} draws", partial(stream_in_a_fresh_process, 10**power)


def sweep(solver: Callable[..., jaxrer.Solution]) -> Result:
    peer = PEERS[solver]
    functions = {
        "jaxrer": lambda risks, lams: jaxrer.path(risks, lams, solver=solver).objective,
        "all outputs": lambda risks, lams: jaxrer.path(risks, lams, solver=solver),
        "one by one": lambda risks, lams: jax.lax.map(partial(peer, risks), lams),
        "vmap": lambda risks, lams: jax.vmap(partial(peer, risks))(lams),
    }
    functions = {name: jax.jit(function) for name, function in functions.items()}
    timings, errors = {}, []
    for case in list(inputs((2**20,)))[1::3]:
        lams = np.float32(case.lam * np.geomspace(1e-2, 1e2, 256))
        args = jax.device_put((case.risks, lams))
        timings[case.name] = median_seconds({n: partial(f, *args) for n, f in functions.items()})
        for lam, value in zip(lams[::51], functions["jaxrer"](*args)[::51], strict=True):
            exact = getattr(reference, solver.__name__)(case._replace(lam=lam))
            errors.append(abs(float(value) - exact.objective) / (exact.objective - exact.min_risk))

    def ratio(name: str) -> str:
        ratios = (min(t["one by one"], t["vmap"]) / t[name] for t in timings.values())
        return f"{geometric_mean(ratios):.0f}×"

    figures = {
        "objective": ratio("jaxrer"),
        "all outputs, against the peer's objective": ratio("all outputs"),
        "jaxrer": f"{geometric_mean(t['jaxrer'] for t in timings.values()) * 1e3:.1f} ms",
        "largest error": f"{max(errors):.0e}",
    }
    return Result(figures, timings)


def stream_in_a_fresh_process(num_samples: int) -> Result:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # On a GPU, this process holds the most.
    # A fork server has not imported JAX, so the peak memory is the stream's alone.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_stream, num_samples).result()


def _square(model: Array, example: Array) -> Array:
    return (model - example) ** 2


def _stream(num_samples: int) -> Result:
    """For θ ~ N(0, 1) and L = θ², Z(λ) = (1 + 2/λ)^(−1/2)."""
    start, lams = time.perf_counter(), np.geomspace(1e-3, 1e3, 7)
    problem = _square, jaxrer.Gaussian(0.0, 1.0), jnp.zeros(1)
    summary = jaxrer.stream(jax.random.key(0), *problem, num_samples=num_samples)
    found = np.asarray(jaxrer.path(summary, lams, solver=jaxrer.type1).objective, float)
    seconds = time.perf_counter() - start

    exact = lams / 2 * np.log1p(2 / lams)
    standard_error = lams * np.sqrt(((1 + 2 / lams) / np.sqrt(1 + 4 / lams) - 1) / num_samples)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    figures = {
        "time": f"{seconds:.1f} s",
        "peak memory": f"{peak / 1e6:.0f} MB",
        "largest relative error": f"{np.max(np.abs(found / exact - 1)):.0e}",
        "in standard errors": f"{np.max(np.abs(found - exact) / standard_error):.1f}",
    }
    return Result(figures)
