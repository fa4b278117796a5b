"""Keeping XLA from computing an array again in each kernel that reads it.

Every input from which we subtract an extreme needs that. Fused into a pass, a risk that ends in a
product is rounded only after the minimum is taken off, so the best model's excess is not zero.
"""

import jax
from jax import Array, lax


def written(array: Array) -> Array:
    """The same array, which `jit` computes once and writes to memory, unless it is there."""
    return _write(array) if isinstance(array, jax.core.Tracer) else array


@jax.custom_jvp
@jax.jit
def _write(array: Array) -> Array:
    def through_a_loop(array: Array) -> Array:
        # JAX 0.10 fuses across a barrier, but not across a loop that barriers hide as idle.
        return lax.while_loop(
            lambda _: lax.optimization_barrier(False), lax.optimization_barrier, array
        )

    return lax.platform_dependent(array, cpu=through_a_loop, default=lax.optimization_barrier)


_write.defjvp(lambda primals, tangents: (written(primals[0]), tangents[0]))
