"""`Solution.expect` at the sizes that choose each way of summing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from jaxrer import _expectation

SHAPES = [(50, 3), (20_001, 3, 2), (20_000, 17)]


def problem(size, *own_shape):
    """Two rows along the last axis, which share the values. Only the second keeps model 1."""
    rng = np.random.default_rng(size)
    where = np.ones((size, 2), bool)
    where[0] = where[1, 0] = False
    values = np.float32(1 + rng.normal(size=(size, *own_shape)))
    return np.float32(rng.random((size, 2))), where, values


def expect(risks, where, values):
    return jaxrer.type1(risks, 0.5, where=where, axis=0).expect(values)


@pytest.mark.parametrize("shape", SHAPES)
def test_only_models_with_weight_can_make_it_infinite_or_nan(shape):
    risks, where, values = problem(*shape)
    weights = np.asarray(jaxrer.type1(risks, 0.5, where=where, axis=0).weights, float)
    columns = values.reshape(len(values), -1)
    wanted = weights.T @ columns
    np.testing.assert_allclose(expect(risks, where, values).reshape(2, -1), wanted, rtol=1e-5)

    columns[0], columns[1, :3], columns[2, 2] = np.nan, [np.nan, -np.inf, np.inf], -np.inf
    wanted[1, :2], wanted[:, 2] = [np.nan, -np.inf], [-np.inf, np.nan]
    np.testing.assert_allclose(expect(risks, where, values).reshape(2, -1), wanted, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("removed_value", [3e38, np.nan])
@pytest.mark.parametrize("shape", SHAPES)
def test_derivatives_ignore_the_values_of_a_removed_model(shape, removed_value):
    risks, where, values = problem(*shape)

    def by_definition(risks, where, values):
        return jnp.tensordot(jax.nn.softmax(-2 * risks, 0, where), values, (0, 0))

    def derivatives(function, values):
        def loss(risks, values):
            return jnp.sum(function(risks, where, values) ** 3)

        point = risks, values
        return jax.jvp(jax.value_and_grad(loss, (0, 1)), point, (risks**2, jnp.ones_like(values)))

    wanted = jax.jit(derivatives, static_argnums=0)(by_definition, values)
    values = jnp.asarray(values).at[0].set(removed_value)
    found = jax.jit(derivatives, static_argnums=0)(expect, values)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_one_long_row_of_few_values_ignores_a_removed_model():
    risks, where, values = problem(20_000, 3)
    values[0] = np.nan
    solution = jaxrer.type1(risks[:, 1], 0.5, where=where[:, 1])
    wanted = np.asarray(solution.weights[1:], float) @ values[1:]
    np.testing.assert_allclose(solution.expect(values), wanted, rtol=1e-5)


def test_a_nan_value_with_weight_reaches_the_gradient():
    gradient = jax.grad(lambda risks: jaxrer.type1(risks, 1.0).expect(np.float32([1, np.nan])))
    assert np.isnan(gradient(jnp.zeros(2))).all()


def test_integer_values_have_a_gradient_in_the_risks():
    gradient = jax.grad(lambda risks: jaxrer.type1(risks, 1.0).expect(np.array([0, 4])))
    np.testing.assert_allclose(gradient(jnp.zeros(2)), [1, -1])


@pytest.mark.slow
@pytest.mark.parametrize("size", [_expectation._TANGENT_PRODUCT_UP_TO, 2**22])
def test_very_many_models_keep_their_digits(size):
    risks = jnp.linspace(0, 1, size)
    values = jnp.broadcast_to(1 + risks[:, None], (size, 9))

    @jax.jit
    def with_slope(risks, values):
        def both_ways(lam):
            solution = jaxrer.type1(risks, lam)
            return solution.expect(values), 1 + solution.expected_risk

        return jax.jvp(both_ways, (1.0,), (1.0,))

    value, slope = with_slope(risks, values)
    np.testing.assert_allclose(*value, rtol=1e-5)
    np.testing.assert_allclose(*slope, rtol=1e-3)


def test_float64_keeps_its_digits():
    risks = np.linspace(0, 1, 2**20)
    with jax.enable_x64():
        solution = jaxrer.type1(risks, 1.0)
        found = solution.expect(np.stack([risks, risks], 1))
        np.testing.assert_allclose(found, solution.expected_risk, rtol=1e-12)


@pytest.mark.parametrize("mapped", [False, True])
def test_rows_that_share_their_values_do_not_copy_them(mapped):
    def row(risks, values):
        return jaxrer.type1(risks, 1.0).expect(values)

    rows = jax.vmap(row, (0, None)) if mapped else row
    gradient = jax.jit(jax.grad(lambda *inputs: jnp.sum(rows(*inputs) ** 2), (0, 1)))
    square = jax.ShapeDtypeStruct((500, 500), jnp.float32)
    assert gradient.lower(square, square).compile().memory_analysis().temp_size_in_bytes < 20e6


def test_the_branch_that_mends_nan_reserves_no_copy_of_the_values():
    expect = jax.jit(lambda risks, values: jaxrer.type1(risks, 1.0).expect(values))
    risks, values = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(10_000,), (10_000, 1000)])
    assert expect.lower(risks, values).compile().memory_analysis().temp_size_in_bytes < values.size
