"""The unrolled hash gives exactly the numbers of JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from jaxrer import _threefry

KEYS = {
    "typed": jax.random.key(7),
    "raw": jax.random.PRNGKey(7),
    "another generator": jax.random.key(7, impl="rbg"),
}


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 1, 5)])
def test_bits_of_every_width(shape):
    @jax.jit
    def bits(key):
        keys = jax.random.split(jax.random.fold_in(key, np.uint32(2**32 - 1)), (2, 2)).ravel()
        return [jax.random.bits(keys[i], shape, f"uint{8 << i}") for i in range(4)]

    with jax.enable_x64():
        key = jax.random.key(2**63 - 12345)
        np.testing.assert_equal(*jax.device_get((bits(_threefry.unrolled(key)), bits(key))))


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_a_gaussian_draw_from_any_kind_of_key(key, partitionable):
    with jax.threefry_partitionable(partitionable):
        (model,) = jaxrer.draw(key, jaxrer.Gaussian(jnp.zeros(3), 1.0), num_samples=1)
        wanted = jax.random.normal(jax.random.fold_in(key, 0), (3,))
    np.testing.assert_allclose(model, wanted, rtol=1e-6)


@pytest.mark.parametrize("kind", ["typed", "raw"])
def test_a_reference_gets_a_key_of_the_callers_kind(kind):
    class Poisson:
        def sample(self, key):
            assert key.dtype == KEYS[kind].dtype
            return jax.random.poisson(key, 1000)

    wanted = Poisson().sample(jax.random.fold_in(KEYS[kind], 2))
    assert jaxrer.draw(KEYS[kind], Poisson(), num_samples=3)[2] == wanted
