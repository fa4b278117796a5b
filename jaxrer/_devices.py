"""What the code needs to know about meshes."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec


def num_devices(arrays: Any) -> int:
    """Over how many devices the compiler may have spread any of the arrays."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return max(
        math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
        for mesh in meshes
    )


def by_shard(arrays: Any) -> Any:
    """Splits the leading axis into one over shards and one within them.

    Blocks cut along the second stay on their device, where cuts along the whole axis would gather.
    """
    shards = math.gcd(num_devices(arrays), len(jax.tree.leaves(arrays)[0]))
    return jax.tree.map(lambda x: x.reshape(shards, len(x) // shards, *x.shape[1:]), arrays)


def map_shards(function: Callable[..., Any], *arrays: Any) -> Any:
    """`vmap` over the shards of `by_shard`. An axis of one shard would make XLA transpose."""
    if len(jax.tree.leaves(arrays)[0]) > 1:
        return jax.vmap(function)(*arrays)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], arrays)))


def sharded_like(model: Array, array: Array) -> Array:
    """On an Explicit mesh, lays out an array that broadcasts to `model` in the same way."""
    sharding = jax.typeof(model).sharding
    if not any(sharding.spec):
        return array
    sizes = zip(sharding.spec, array.shape, model.shape, strict=True)
    spec = PartitionSpec(*(axes if size == full else None for axes, size, full in sizes))
    return jax.sharding.reshard(array, _sharding_of(model).update(spec=spec))


def replicated(array: Array) -> Array:
    """On an Explicit mesh, gathers an array on every device."""
    if not any(jax.typeof(array).sharding.spec):
        return array
    return jax.sharding.reshard(array, _sharding_of(array).update(spec=PartitionSpec()))


def on_auto_axes(function: Callable[..., Any], batch: PartitionSpec, *args: Any) -> Any:
    """Calls a function with scatters, which Explicit axes refuse. Its results lead with `batch`."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=batch)(*args)


def batch_spec(array: Array, axis: int | None = None) -> PartitionSpec:
    """How an array is laid out on Explicit axes, leaving out its sample axis."""
    spec = list(jax.typeof(array).sharding.spec)
    if axis is not None:
        del spec[axis]
    return PartitionSpec(*spec)


def _sharding_of(array: Any) -> Any:
    """Outside `jit`, only an array's own sharding names actual devices."""
    return jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
