"""The empirical risk of many models, in blocks that fit the cache, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxrer._devices import by_shard, map_shards
from jaxrer._inputs import leading_size, positive_int
from jaxrer._linearization import moves
from jaxrer._references import Reference, model_by_index
from jaxrer._tuning import tuning

Loss = Callable[[Any, Any], Array]

# A short loss fuses no better than a longer one, so its blocks must be no larger.
_LEAST_PER_PAIR = 30
# Large models gain nothing from sharing a block, so their own numbers count this many times.
_MODEL_WEIGHT = 8
# Fewer examples than this would leave a large model's matrix products bound by memory traffic.
_ENOUGH_EXAMPLES = 256
# Without a derivative no intermediate is kept, so a block can be this many times as large.
_FORWARD_FACTOR = 4


class _Blocks(NamedTuple):
    models: int
    differentiated_models: int
    examples: int


def empirical_risk(
    loss: Loss,
    models: Any,
    data: Any,
    *,
    model_block: int | None = None,
    example_block: int | None = None,
) -> Array:
    """The mean loss of each model over the data. The losses of all pairs never exist at once.

    Args:
        loss: A pure function `loss(model, example)` that returns a scalar. It is compiled once
            for each function object, so define it once.
        models: A pytree with a leading axis of models.
        data: A pytree of NumPy or JAX arrays with a leading axis of examples.
        model_block, example_block: How many of each to evaluate together on a device. By default
            they follow from the size of the loss's intermediates.

    Example:
        >>> loss = lambda model, example: (model - example) ** 2
        >>> print(jaxrer.empirical_risk(loss, jnp.array([0.0, 2.0]), jnp.array([1.0, 3.0])))
        [5. 1.]
    """
    leading_size("models", models)
    return _risks(loss, None, models, data, *_checked(data, model_block, example_block))


def sample_risks(
    key: Array,
    loss: Loss,
    reference: Reference,
    data: Any,
    *,
    num_samples: int,
    model_block: int | None = None,
    example_block: int | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> Array:
    """The empirical risks of the models of `draw(key, reference, num_samples=num_samples)`.

    Each block of models is drawn when it is needed, in the backward pass too. Gradients reach the
    reference's parameters.

    Args:
        key, reference, num_samples: As for `draw`.
        loss, data, model_block, example_block: As for `empirical_risk`.
        out_sharding: How to spread the models, and so the work and the result, over devices.

    Example:
        >>> loss = lambda model, example: (model - example) ** 2
        >>> reference, data = jaxrer.Gaussian(0.0, 1.0), jnp.array([1.0, 3.0])
        >>> jaxrer.sample_risks(jax.random.key(0), loss, reference, data, num_samples=100).shape
        (100,)
    """
    indices = jnp.arange(positive_int("num_samples", num_samples), dtype=jnp.uint32)
    if out_sharding is not None:
        indices = jax.device_put(indices, out_sharding)
    blocks = _checked(data, model_block, example_block)
    return _risks(loss, model_by_index(key, reference), indices, data, *blocks)


@partial(jax.jit, static_argnums=(0, 4, 5))
def _risks(
    loss: Loss,
    model_of: Partial | None,
    items: Any,
    data: Any,
    model_block: int | None,
    example_block: int | None,
) -> Array:
    """The risk of each item, which is a model, or else what `model_of` makes one from."""
    num_examples = leading_size("data", data)
    items, data = by_shard(items), by_shard(data)
    blocks = _block_sizes(loss, model_of, items, data, model_block, example_block)
    full_blocks, remainder = map_shards(partial(_split, size=blocks.examples), data)

    def total_loss(model: Any, examples: Any) -> Array:
        losses = jax.vmap(loss, (None, 0))(model, examples)
        return jnp.sum(losses.astype(jnp.promote_types(losses.dtype, jnp.float32)))

    def total_on_shard(model: Any, full_blocks: Any, remainder: Any) -> Array:
        total = total_loss(model, remainder)
        if full_blocks is not None:
            total += lax.map(jax.checkpoint(partial(total_loss, model)), full_blocks).sum()
        return total

    def risk_of_item(item: Any) -> Array:
        model = item if model_of is None else model_of(item)
        totals = map_shards(partial(total_on_shard, model), full_blocks, remainder)
        return totals.sum() / num_examples

    return _with_early_gradients(risk_of_item, items, blocks).reshape(-1)


def _for_each(function: Callable[[Any], Any], items: Any, block: int) -> Any:
    return map_shards(partial(lax.map, jax.checkpoint(function), batch_size=block), items)


def _with_early_gradients(risk: Callable[[Any], Array], models: Any, blocks: _Blocks) -> Array:
    """Each model's risk, taking each gradient with its value to save a forward pass."""
    one_model = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[2:]), models)
    # `jax.closure_convert` would leave traced integers and keys behind, for the rule to leak.
    traced = jax.make_jaxpr(risk)(one_model)

    def closed_risk(model: Any, captured: list[Any]) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, captured, *jax.tree.leaves(model))[0]

    def risks(block: int, models: Any, captured: Any) -> Array:
        return _for_each(lambda model: closed_risk(model, captured), models, block)

    def jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        leaves, structure = jax.tree.flatten(primals)
        moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if moves(t)}

        def with_moved(leaves: list[Array], moved: dict[int, Array]) -> Any:
            return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values())

        # A gradient in the data or the reference for every model would be far too large to keep.
        if any(map(moves, tangents[1])):
            point = {i: leaves[i] for i in moving}
            in_blocks = partial(risks, blocks.differentiated_models)
            return jax.jvp(lambda moved: in_blocks(*with_moved(leaves, moved)), (point,), (moving,))

        def value_and_gradient(model: Any) -> tuple[Array, dict[int, Array]]:
            leaves = jax.tree.leaves((model, primals[1]))

            def of_moved(moved: dict[int, Array]) -> Array:
                return closed_risk(*with_moved(leaves, moved))

            return jax.value_and_grad(of_moved)({i: leaves[i] for i in moving})

        values, gradients = _for_each(value_and_gradient, primals[0], blocks.differentiated_models)

        def change(gradient: Array, tangent: Array) -> Array:
            terms = (gradient * tangent).real.astype(values.dtype)
            return terms.sum(tuple(range(2, terms.ndim)))

        return values, jnp.asarray(sum(change(gradients[i], moving[i]) for i in moving))

    evaluate = jax.custom_jvp(partial(risks, blocks.models))
    evaluate.defjvp(jvp, symbolic_zeros=True)
    return evaluate(models, traced.consts)


def _split(data: Any, size: int) -> tuple[Any, Any]:
    """Stacked blocks of `size` examples, or None, and a last block that is not empty."""
    count = (leading_size("data", data) - 1) // size
    blocks = jax.tree.map(lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), data)
    return blocks if count else None, jax.tree.map(lambda x: x[count * size :], data)


def _block_sizes(
    loss: Loss,
    model_of: Partial | None,
    items: Any,
    data: Any,
    model_block: int | None,
    example_block: int | None,
) -> _Blocks:
    def abstract(tree: Any, *leading: int) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading + x.shape[2:], x.dtype), tree)

    model = abstract(items) if model_of is None else jax.eval_shape(model_of, abstract(items))
    result = jax.eval_shape(loss, model, abstract(data))
    if getattr(result, "shape", None) != ():
        raise ValueError(
            "`loss(model, example)` must return a scalar for one model and one example, got the "
            f"shape {jax.tree.map(jnp.shape, result)}. Sum or average within the loss."
        )

    def numbers(examples: int) -> int:
        batched = jax.make_jaxpr(jax.vmap(loss, (None, 0)))(model, abstract(data, examples))
        return _numbers_computed(batched.jaxpr)

    growth = numbers(3) - numbers(2)
    per_model = numbers(2) - 2 * growth + sum(leaf.size for leaf in jax.tree.leaves(model))
    per_pair = max(growth, _LEAST_PER_PAIR)
    num_models, num_examples = (jax.tree.leaves(tree)[0].shape[1] for tree in (items, data))
    budget = tuning().block_numbers

    if example_block is None:
        pairs = budget // per_pair
        wanted = max(pairs // min(model_block or 64, num_models), min(_ENOUGH_EXAMPLES, 8 * pairs))
        example_block = _power_of_two_within(wanted)
    example_block = min(example_block, num_examples)
    cost = _MODEL_WEIGHT * per_model + example_block * per_pair

    def models_within(budget: int) -> int:
        fitting = (
            num_models if num_models * cost <= budget else _power_of_two_within(budget // cost)
        )
        return min(model_block or fitting, num_models)

    return _Blocks(models_within(_FORWARD_FACTOR * budget), models_within(budget), example_block)


def _numbers_computed(jaxpr: core.Jaxpr) -> int:
    outputs = (variable.aval for equation in jaxpr.eqns for variable in equation.outvars)
    nested = sum(map(_numbers_computed, core.subjaxprs(jaxpr)))
    return nested + sum(getattr(output, "size", 0) for output in outputs)


def _power_of_two_within(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _checked(data: Any, model_block: Any, example_block: Any) -> tuple[int | None, ...]:
    leading_size("data", data)
    blocks = {"model_block": model_block, "example_block": example_block}
    return tuple(None if n is None else positive_int(name, n) for name, n in blocks.items())
