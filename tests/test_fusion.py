"""Inputs that are computed under the same `jit` give the answers of the arrays that they equal."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer

LAMS = np.float32([1e-9, 1e-6, 1e-3, 0.1])
# Both end in a product, which a kernel that subtracts from it would leave unrounded.
LOSSES = {"square": jnp.square, "mean": lambda x: jnp.stack([x, x + 1, x * x]).mean(0)}


def residuals(shape):
    return np.float32(1 + np.random.default_rng(0).random(shape))


def assert_unchanged_by_fusion(use, compute, x):
    fused = jax.jit(lambda x, lam: (compute(x), use(compute(x), lam)))
    alone = jax.jit(use)
    for lam in LAMS:
        computed, found = fused(x, lam)
        chex.assert_trees_all_close(found, alone(computed, lam), rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize(("loss", "shape"), [("square", 20), ("mean", 9000), ("square", (50, 64))])
def test_a_solution(solver, loss, shape):
    def outputs(risks, lam):
        solution = solver(risks, lam)
        return solution.weights, solution.objective, solution.kl_pq, solution.density_ratio(risks)

    assert_unchanged_by_fusion(outputs, LOSSES[loss], residuals(shape))


def test_the_gradient_of_a_regularized_squared_loss_is_the_weights_times_its_slope():
    x = residuals(100_000)
    gradient = jax.jit(jax.grad(lambda x, lam: jaxrer.regularize(x**2, lam)[0]))
    for lam in LAMS:
        np.testing.assert_allclose(gradient(x, lam), 2 * x * jaxrer.type2(x**2, lam).weights, 1e-4)


def test_log_q_with_a_large_offset(solver):
    def outputs(log_q, lam):
        solution = solver(residuals(300)[::-1], 1 / lam, log_q=log_q)
        return solution.weights, solution.ess

    assert_unchanged_by_fusion(outputs, lambda x: (1e5 + x) * 1.7, residuals(300))


def test_an_outside_risk_that_ties_with_the_best_model():
    solve = jax.jit(lambda risks, best: jaxrer.type2(risks, 1e-9, outside_risk=best * best))
    for x in residuals((8, 30)):
        assert solve(x * x, x.min()).outside_mass == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [50, 50_000])
def test_a_path(solver, size):
    def outputs(risks, lam):
        path = jaxrer.path(risks, lam * np.float32([1, 2]), solver=solver)
        return path.objective, path.ess

    assert_unchanged_by_fusion(outputs, jnp.square, residuals(size))


@pytest.mark.slow
def test_a_calibrated_solution_under_vmap(solver):
    def weights(risks, lam):
        return jax.vmap(lambda row: jaxrer.calibrate(row, solver=solver, ess=1.01).weights)(risks)

    assert_unchanged_by_fusion(weights, jnp.square, residuals((3, 1000)))
