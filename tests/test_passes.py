"""Blocked passes: right at every size, and small in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from jaxrer import _passes, _tuning


@pytest.mark.parametrize("size", [1, 15, 16, 21, 100, 1001, 8191, 8193, 777_777, 2**20 + 77])
@pytest.mark.parametrize("one_thread_bytes", [0, 2**17])
def test_every_element_is_counted_once(size, one_thread_bytes, monkeypatch):
    monkeypatch.setattr(_tuning, "CPU", _tuning.CPU._replace(one_thread_bytes=one_thread_bytes))
    values = np.float32(np.random.default_rng(size).integers(1, 10, (2, size, 2)))

    @jax.jit
    def sums(values):
        return _passes.reduce(_passes.SUM, lambda x: [x, 2 * x], _passes.Cost.LOW, values, -2, None)

    total = values.sum(1, keepdims=True, dtype=float)
    np.testing.assert_array_equal(sums(values), [total, 2 * total])


@pytest.mark.slow
@pytest.mark.parametrize("copies", [2, 20])
def test_a_row_that_one_thread_serves_has_the_same_solution_under_vmap(solver, copies):
    rng, size = np.random.default_rng(0), 3000
    risks, where = np.float32(rng.chisquare(5, (copies, size))), rng.random(size) < 0.9

    def scalars(risks):
        solution = solver(risks, 3.0, where=where)
        return jnp.stack([solution.objective, solution.kl_pq, solution.ess])

    np.testing.assert_allclose(jax.jit(jax.vmap(scalars))(risks)[1], scalars(risks[1]), rtol=1e-5)


def test_a_column_has_the_solution_of_a_row(solver):
    risks = np.float32(np.random.default_rng(0).random(1001))
    column, row = solver(risks[:, None, None], 0.1, axis=0), solver(risks, 0.1)
    np.testing.assert_allclose(column.objective, np.full((1, 1), row.objective), rtol=1e-6)


@pytest.mark.parametrize("size", [31, 32, 511, 512, 1001, 70_001])
def test_argmax_finds_the_first_of_the_largest(size):
    values = np.float32(np.random.default_rng(size).integers(-300, -1, (size, 4)))
    values[-1, 0], values[:, 1] = 0, -np.inf
    found = jax.jit(lambda values: _passes.argmax(values, -2))(values)
    np.testing.assert_array_equal(found, values.argmax(0, keepdims=True))


def test_a_solve_that_vmap_makes_large_writes_out_no_copy_of_its_risks():
    risks = jax.ShapeDtypeStruct((64, 64, 1024), jnp.float32)
    normalizers = jax.vmap(jax.vmap(lambda risks: jaxrer.type2(risks, 1.0).normalizer))
    compiled = jax.jit(normalizers).lower(risks).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * risks.size


def test_a_branch_stays_a_branch_under_vmap():
    def branch(x):
        return jax.lax.cond(_passes.max_over_batch(x > 0), lambda: x + 1, lambda: x)

    nested, x = jax.vmap(jax.vmap(branch)), jnp.array([[0, 0], [0, 5]])
    np.testing.assert_array_equal(nested(x), x + 1)
    np.testing.assert_array_equal(nested(-x), -x)


@pytest.mark.parametrize("option", [None, "where", "log_q", "favor"])
def test_the_objective_of_a_large_sample_needs_no_large_temporary(solver, option):
    risks = jax.ShapeDtypeStruct((2**24,), jnp.float32)
    arrays = {"where": {"where": risks.update(dtype=bool)}, "log_q": {"log_q": risks}}
    favor = "high" if option == "favor" else "low"
    objective = jax.jit(lambda risks, more: solver(risks, 1.0, favor=favor, **more).objective)
    compiled = objective.lower(risks, arrays.get(option, {})).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (1e6 if solver is jaxrer.type2 else 4e6)


@pytest.mark.parametrize(
    ("solver", "shape", "copies"),
    [
        (jaxrer.type1, (3_000_000,), 2.5),
        (jaxrer.type1, (50_000, 64), 2.5),
        (jaxrer.type2, (3_000_000,), 3.5),
    ],
)
def test_a_gradient_through_the_weights_holds_few_copies_of_the_sample(solver, shape, copies):
    risks = jax.ShapeDtypeStruct(shape, jnp.float32)
    gradient = jax.jit(jax.grad(lambda risks: jnp.sum(solver(risks, 1.0).weights ** 2)))
    compiled = gradient.lower(risks).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < copies * 4 * risks.size
