import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrer

KEY = jax.random.key(0)
MEAN = {"w": jnp.array([[1.0, -1.0]]), "b": 3.0}


def flat(models):
    return np.column_stack([models["b"], models["w"][:, 0]])


@pytest.mark.parametrize("kind", [jaxrer.Gaussian, jaxrer.UniformBall])
def test_model_i_comes_from_fold_in(kind):
    reference = kind(MEAN, 0.5)
    models = jaxrer.draw(KEY, reference, num_samples=5)
    wanted = reference.sample(jax.random.fold_in(KEY, 3))
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[3], models), wanted, rtol=1e-6)


@pytest.mark.parametrize(("count", "shape"), [(1031, (7,)), (300_001, (7,)), (5, (1000, 500))])
def test_blocks_and_padding_leave_the_draws_alone(count, shape):
    def noise(index):
        return jax.random.normal(jax.random.fold_in(KEY, index), shape)

    def draws(scale):
        return jaxrer.draw(KEY, jaxrer.Gaussian(jnp.zeros(shape), scale), num_samples=count)

    wanted = jax.jit(jax.vmap(noise))(jnp.arange(count))
    models, pull_back = jax.vjp(draws, 1.0)
    np.testing.assert_allclose(models, wanted, rtol=1e-6)
    assert pull_back(wanted)[0] == pytest.approx(np.square(wanted, dtype=float).sum(), rel=1e-4)


def test_many_draws_need_little_more_memory_than_their_result():
    def draws(mean):
        return jaxrer.draw(KEY, jaxrer.Gaussian(mean, 1.0), num_samples=2**22)

    memory = jax.jit(draws).lower(jnp.zeros(7)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.5 * memory.output_size_in_bytes


def test_gaussian_draws_and_density():
    reference = jaxrer.Gaussian(MEAN, {"w": jnp.array([0.5, 2.0]), "b": 0.1})
    models = jaxrer.draw(KEY, reference, num_samples=20_000)
    law = scipy.stats.norm([3, 1, -1], [0.1, 0.5, 2])
    standard = (flat(models) - law.mean()) / law.std()
    np.testing.assert_allclose(standard.mean(0), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(standard.T), np.eye(3), atol=0.04)
    wanted = law.logpdf(flat(models)).sum(1)
    np.testing.assert_allclose(jax.vmap(reference.log_prob)(models), wanted, atol=1e-5)


def test_ball_draws_and_density():
    reference = jaxrer.UniformBall(MEAN, 2.0)
    offsets = flat(jaxrer.draw(KEY, reference, num_samples=20_000)) - [3, 1, -1]
    assert scipy.stats.kstest((np.linalg.norm(offsets, axis=1) / 2) ** 3, "uniform").pvalue > 0.01
    np.testing.assert_allclose(np.cov(offsets.T), 4 / 5 * np.eye(3), atol=0.03)
    assert reference.log_prob(MEAN) == pytest.approx(-np.log(32 / 3 * np.pi))
    assert reference.log_prob(MEAN | {"b": 5.01}) == -np.inf


def test_a_ball_contains_its_own_draws_in_high_dimensions():
    reference = jaxrer.UniformBall(jnp.full(100_000, 3.0), 0.1)
    models = jaxrer.draw(KEY, reference, num_samples=50)
    assert np.isfinite(jax.vmap(reference.log_prob)(models)).all()


@pytest.mark.parametrize(("kind", "variance"), [(jaxrer.Gaussian, 1), (jaxrer.UniformBall, 1 / 4)])
def test_gradients_reach_the_reference(kind, variance):
    def mean_square(reference):
        return jnp.mean(jaxrer.draw(KEY, reference, num_samples=50_000) ** 2)

    d_center, d_size = jax.tree.leaves(jax.grad(mean_square)(kind(jnp.array([1.0, -2.0]), 3.0)))
    np.testing.assert_allclose(d_center, [1, -2], atol=0.05)
    np.testing.assert_allclose(d_size, 6 * variance, rtol=0.02)


def test_a_reference_that_is_no_pytree_may_change_between_calls():
    reference = types.SimpleNamespace(value=1.0, sample=lambda key: jnp.asarray(reference.value))
    assert jaxrer.draw(KEY, reference, num_samples=2).tolist() == [1, 1]
    reference.value = 2.0
    assert jaxrer.draw(KEY, reference, num_samples=2).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxrer.Gaussian(MEAN, {"w": 1.0}).sample(KEY), ValueError, "`scale`"),
        (lambda: jaxrer.Gaussian(0.0, jnp.ones(3)).sample(KEY), ValueError, "`scale`"),
        (lambda: jaxrer.Gaussian(0.0, 1.0).log_prob(jnp.ones(3)), ValueError, "vmap"),
        (lambda: jaxrer.UniformBall(0.0, jnp.ones(3)).sample(KEY), ValueError, "`radius`"),
        (lambda: jaxrer.draw(KEY, MEAN, num_samples=3), TypeError, "`reference`"),
        (lambda: jaxrer.draw(KEY, jaxrer.Gaussian(0, 1), num_samples=0), ValueError, "at least"),
        (lambda: jaxrer.draw(KEY, jaxrer.Gaussian(0, 1), num_samples=1e6), TypeError, "integer"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
