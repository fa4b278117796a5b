"""One process of the two-process test: prints two objectives and its first gradient entry."""

import sys

import jax
import numpy as np

import jaxrer


def main(address, rank):
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("models",)), jax.P("models"))
    risks = jax.make_array_from_process_local_data(sharding, np.float32(np.arange(4) + 4 * rank))
    objective, gradient = jax.jit(jax.value_and_grad(lambda r: jaxrer.type2(r, 0.5).objective))(
        risks
    )
    jax.block_until_ready(gradient)
    from_summary = jaxrer.path(jaxrer.summarize(risks), 0.5).objective
    print(float(objective), float(from_summary), float(gradient.addressable_data(0)[0]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
