import os

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import pytest

import jaxrer

plt.switch_backend("agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Spare threads for the virtual devices, which can otherwise deadlock: see docs/scale.md.
os.environ["PJRT_NPROC"] = "16"
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _setting_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxrer=jaxrer)
    with jnp.printoptions(precision=4):
        yield
    plt.close("all")


@pytest.fixture(params=[jaxrer.type1, jaxrer.type2], ids=["type1", "type2"])
def solver(request):
    return request.param
