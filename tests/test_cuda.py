"""Everything that runs under `jit` lowers for CUDA. No GPU is needed."""

import jax
import jax.numpy as jnp
import pytest

import jaxrer
from jaxrer import _diagnose, _references, _temper, bounds, nets

pytestmark = pytest.mark.slow

RISKS = jax.ShapeDtypeStruct((2**30,), jnp.float32)
KEY = jax.random.key(0)
SETTING = {"dim": 3, "radius": 1.0, "lipschitz": 1.0, "loss_bound": 1.0}


def lowered(function, *args):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*args).mlir_module()


def with_gradient(function):
    def total(x):
        return sum(jnp.sum(leaf).astype(float) for leaf in jax.tree.leaves(function(x)))

    return jax.value_and_grad(total)


def loss(model, example):
    return jnp.sum((model - example) ** 2)


def test_the_solvers_lower_without_the_blocks_of_the_cpu(solver):
    def outputs(x):
        solution = solver(x, x.mean(), log_q=x, where=x > 0)
        return solution.objective, solution.ess, solution.kl_pq, solution.weights

    module = lowered(with_gradient(outputs), RISKS)
    assert "dynamic_slice" not in module
    assert "custom_call" not in module


CALLS = {
    "log_risk": lambda x: jaxrer.log_risk(x, 1.0),
    "expect": lambda x: jaxrer.type2(x, 1.0, outside_risk=0).expect(x, outside_value=0.0),
    "density_ratio": lambda x: jaxrer.type1(x, 1.0).density_ratio(x),
    "sample": lambda x: jaxrer.type1(x, 1.0).sample(KEY, 10),
    "regularize": lambda x: jaxrer.regularize(x, budget=0.1)[0],
    "calibrate": lambda x: jaxrer.calibrate(x, ess=10.0).lam,
    "path": lambda x: jaxrer.path(x, jnp.ones(3), log_q=x).objective,
    "draw": lambda x: jaxrer.draw(KEY, jaxrer.UniformBall(x, 1.0), num_samples=10),
    "log_prob": lambda x: jaxrer.Gaussian(x, 1.0).log_prob(x),
    "empirical_risk": lambda x: jaxrer.empirical_risk(loss, x, x),
    "sample_risks": lambda x: jaxrer.sample_risks(
        KEY, loss, jaxrer.Gaussian(x[:3], 1.0), x, num_samples=1000
    ),
    "pac_bayes_kl": lambda x: bounds.pac_bayes_kl(x, x, n=100, delta=0.05),
    "covering_excess_risk": lambda x: bounds.covering_excess_risk(n=x, **SETTING),
    "covering_deviation": lambda x: bounds.covering_deviation(n=x, **SETTING, delta=0.05),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_lower(name):
    assert "callback" not in lowered(with_gradient(CALLS[name]), RISKS.update(shape=(2**20,)))


def advance(x, smooth):
    stage = _temper._Stage(x.reshape(10, -1, 4), x[::4].reshape(10, -1), x[0], x[1], jnp.int32(1))
    log_prior = _references.bound_to(jaxrer.Gaussian(x[:4], 1.0), "log_prob")
    return _temper._advance(loss, smooth, KEY, log_prior, x, x[:4], stage, x[2])


# The other functions run outside `jit`, around these compiled parts.
CORES = {
    "stream": lambda x: jaxrer.summarize(x).merge(jaxrer.summarize(x, log_q=x)).bins.sums,
    "temper, smooth": lambda x: advance(x, smooth=True).risks,
    "temper, random walk": lambda x: advance(x, smooth=False).risks,
    "diagnose": lambda x: _diagnose._measure(jaxrer.type2, _diagnose._Row(x, x[0], x, x[1])),
    "bracket": lambda x: bounds._brackets(jaxrer.type2(x, 1.0), x[0], x[1]),
    "greedy": lambda x: nets._nearest_centres(x.reshape(2, -1), 0.1),
    "covering_radius": lambda x: nets._largest_distance(x.reshape(2, -1), x.reshape(2, -1)),
}


@pytest.mark.parametrize("name", CORES)
def test_the_compiled_parts_of_host_functions_lower(name):
    assert "callback" not in lowered(CORES[name], RISKS.update(shape=(4000,)))
