import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
MODELS = {"w": np.float32(RNG.normal(size=(11, 3))), "b": np.float32(RNG.normal(size=11))}
DATA = {"x": np.float32(RNG.normal(size=(23, 3))), "y": np.float32(RNG.normal(size=23))}


def loss(model, example):
    return jnp.tanh(example["x"] @ model["w"] + model["b"] - example["y"]) ** 2


def nested_vmap(loss, models, data):
    return jax.vmap(lambda model: jax.vmap(loss, (None, 0))(model, data).mean())(models)


@pytest.mark.parametrize("blocks", [{}, {"model_block": 4, "example_block": 5}])
@pytest.mark.parametrize("argnums", [0, (0, 1, 2)], ids=["models", "models, data and closure"])
def test_values_and_gradients_match_nested_vmap(blocks, argnums):
    def through(risk, **blocks):
        def total(models, data, factor):
            risks = risk(lambda *pair: factor * loss(*pair), models, data, **blocks)
            return risks @ jnp.arange(11.0)

        return jax.jit(jax.value_and_grad(total, argnums))(MODELS, DATA, 2.0)

    found, wanted = through(jaxrer.empirical_risk, **blocks), through(nested_vmap)
    chex.assert_trees_all_close(found, wanted, rtol=1e-5, atol=1e-6)


def test_second_derivatives_match_nested_vmap():
    def hessian(risk, **blocks):
        def total(bias):
            return jnp.sum(risk(loss, MODELS | {"b": bias}, DATA, **blocks) ** 2)

        return jax.jit(jax.hessian(total))(MODELS["b"])

    found = hessian(jaxrer.empirical_risk, model_block=4, example_block=5)
    np.testing.assert_allclose(found, hessian(nested_vmap), atol=1e-6)


@pytest.mark.parametrize("model_block", [None, 3])
def test_sample_risks_are_the_risks_of_the_draws(model_block):
    def streamed(reference):
        return jaxrer.sample_risks(
            KEY, loss, reference, DATA, num_samples=10, model_block=model_block
        )

    def stored(reference):
        return nested_vmap(loss, jaxrer.draw(KEY, reference, num_samples=10), DATA)

    reference = jaxrer.Gaussian({"w": jnp.ones(3), "b": 0.0}, 0.5)
    found, wanted = (
        jax.jit(lambda q, f=f: (f(q), jax.jacrev(f)(q)))(reference) for f in (streamed, stored)
    )
    chex.assert_trees_all_close(found, wanted, atol=1e-6)


def test_gradients_pass_integers_and_keys_in_the_data_the_models_and_the_closure():
    data = DATA | {"label": np.arange(23) % 3, "is_kept": np.arange(23) < 20}

    def gradient(risk, key, factor):
        def noisy(model, example):
            scores = example["x"] * model["w"] + jax.random.normal(key, (3,))
            return example["is_kept"] * model["sign"] * scores[example["label"]] * factor

        def total(w):
            return jnp.sum(risk(noisy, {"w": w, "sign": np.arange(11) - 5}, data) ** 2)

        return jax.grad(jax.jit(total))(MODELS["w"])

    found, wanted = (
        jax.vmap(functools.partial(gradient, risk))(jax.random.split(KEY), jnp.array([1, 2]))
        for risk in (jaxrer.empirical_risk, nested_vmap)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def test_a_boolean_loss_is_averaged_in_float32():
    risks = jaxrer.empirical_risk(lambda model, x: x > model, jnp.array([0, 2]), np.arange(4))
    assert risks.dtype == np.float32
    assert risks.tolist() == [0.75, 0.25]


def test_the_gradient_of_many_draws_needs_little_memory():
    def total(mean, data):
        reference = jaxrer.Gaussian(mean, 1.0)
        return jaxrer.sample_risks(
            KEY, lambda w, x: jnp.tanh(x @ w), reference, data, num_samples=2**20
        ).sum()

    compiled = jax.jit(jax.grad(total)).lower(jnp.zeros(30), jnp.zeros((2048, 30))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32e6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda model, example: example["x"]}, r"must return a scalar.*\(3,\)"),
        ({"data": DATA | {"y": np.ones(5)}}, "`data` must share a leading axis"),
        ({"data": {"x": np.ones((0, 3))}}, "`data`.*not empty"),
        ({"models": MODELS | {"b": 1.0}}, "`models` must share"),
        ({"model_block": 0}, "`model_block` must be at least 1"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jaxrer.empirical_risk(**{"loss": loss, "models": MODELS, "data": DATA} | changes)
