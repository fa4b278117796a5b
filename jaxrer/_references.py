"""Reference measures Q over pytrees of parameters, and draws from them."""

import dataclasses
import math
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrer._devices import num_devices
from jaxrer._inputs import positive_int
from jaxrer._noise import standard_normal
from jaxrer._threefry import fold_in, unrolled
from jaxrer._tuning import evenly_shared, tuning

# Fewer blocks save less than it costs to join them.
_FEWEST_BLOCKS = 4


class Reference(Protocol):
    """A measure Q over models. Any object with these two methods will do.

    Example:
        >>> class Exponential:
        ...     def sample(self, key):
        ...         return jax.random.exponential(key)
        ...
        ...     def log_prob(self, model):
        ...         return jnp.where(model >= 0, -model, -jnp.inf)
        >>> reference = Exponential()
        >>> print(reference.sample(jax.random.key(0)) > 0, reference.log_prob(2.0))
        True -2.0
        >>> jaxrer.draw(jax.random.key(0), reference, num_samples=5).shape
        (5,)
    """

    def sample(self, key: Array) -> Any:
        """One model."""

    def log_prob(self, model: Any) -> Array:
        """The log density of one model."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian:
    """Independent normal parameters. Draws are differentiable in the mean and the scale.

    Attributes:
        mean: A model: any pytree of arrays.
        scale: The standard deviation. A scalar, or a pytree like `mean` or like a prefix of it,
            whose leaves broadcast to those of `mean`.

    Example:
        >>> reference = jaxrer.Gaussian({"w": jnp.zeros(3), "b": 0.0}, {"w": 1.0, "b": 0.1})
        >>> jax.tree.map(jnp.shape, reference.sample(jax.random.key(0)))
        {'b': (), 'w': (3,)}
        >>> print(f"{reference.log_prob(reference.mean):.3f}")
        -1.373
    """

    mean: Any
    scale: Any

    def sample(self, key: Array) -> Any:
        """One model."""
        return _gaussian_draw(key, self.mean, self.scale)

    def log_prob(self, model: Any) -> Array:
        """The log density of one model."""
        return _gaussian_log_prob(model, self.mean, self.scale)


@jax.jit
def _gaussian_draw(key: Array, mean: Any, scale: Any) -> Any:
    noise = standard_normal(key, mean)
    return jax.tree.map(lambda m, s, z: m + s * z, mean, _scales_like(mean, scale), noise)


@jax.jit
def _gaussian_log_prob(model: Any, mean: Any, scale: Any) -> Array:
    _check_is_one_model(model, mean)
    return _total(jax.tree.map(norm.logpdf, model, mean, _scales_like(mean, scale)))


def _scales_like(mean: Any, scale: Any) -> Any:
    def like(mean: ArrayLike, scale: ArrayLike) -> Array:
        return jnp.broadcast_to(jnp.asarray(scale, _float_dtype(mean)), jnp.shape(mean))

    try:
        return jax.tree.map(like, mean, jax.tree.broadcast(scale, mean))
    except ValueError as error:
        raise ValueError(
            f"`scale` has the shapes {_shapes(scale)}, but `mean` has {_shapes(mean)}. "
            "Give a scalar, or a pytree that broadcasts to `mean`."
        ) from error


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UniformBall:
    """Uniform on a Euclidean ball in all parameters together. Draws are differentiable in both.

    Attributes:
        center: A model: any pytree of arrays.
        radius: A positive scalar.

    Example:
        >>> ball = jaxrer.UniformBall(jnp.zeros(2), 1.0)
        >>> print(f"{jnp.exp(-ball.log_prob(ball.sample(jax.random.key(0)))):.4f}")
        3.1416
    """

    center: Any
    radius: ArrayLike

    def sample(self, key: Array) -> Any:
        """One model."""
        direction_key, distance_key = jax.random.split(unrolled(key))
        direction = standard_normal(direction_key, self.center)
        distance = self._radius() * jax.random.uniform(distance_key) ** (1 / self._dim())
        stretch = distance / _norm(direction)
        return jax.tree.map(lambda c, z: c + (stretch * z).astype(z.dtype), self.center, direction)

    def log_prob(self, model: Any) -> Array:
        """The log density of one model: -inf outside the ball."""
        _check_is_one_model(model, self.center)
        dim, radius = self._dim(), self._radius()
        log_volume = dim * jnp.log(math.sqrt(math.pi) * radius) - math.lgamma(dim / 2 + 1)
        distance = _norm(jax.tree.map(jnp.subtract, model, self.center))
        # In high dimensions every draw lies within rounding of the surface.
        eps = max(jnp.finfo(_float_dtype(leaf)).eps for leaf in jax.tree.leaves(self.center))
        rounding = eps * (4 * radius + _norm(self.center))
        return jnp.where(distance <= radius + rounding, -log_volume, -jnp.inf)

    def _dim(self) -> int:
        return sum(map(jnp.size, jax.tree.leaves(self.center)))

    def _radius(self) -> Array:
        if jnp.ndim(self.radius):
            raise ValueError(f"`radius` must be a scalar, got shape {jnp.shape(self.radius)}.")
        return jnp.asarray(self.radius)


def draw(key: Array, reference: Reference, *, num_samples: int) -> Any:
    """Draws a set of models: a pytree with a leading axis. Model i comes from `fold_in(key, i)`.

    Example:
        >>> reference = jaxrer.Gaussian(jnp.zeros(3), 1.0)
        >>> jaxrer.draw(jax.random.key(0), reference, num_samples=1000).shape
        (1000, 3)
    """
    return _draw(model_by_index(key, reference), positive_int("num_samples", num_samples))


def model_by_index(key: Array, reference: Reference) -> Partial:
    """The function from i to model i, as a pytree that can be passed to `jit`."""
    return Partial(_model_at, bound_to(reference, "sample"), key)


def bound_to(reference: Reference, method: str) -> Partial:
    """A method of the reference, as a pytree that can be passed to `jit`."""
    if not callable(getattr(reference, method, None)):
        raise TypeError(
            f"`reference` must have a `{method}` method, got {type(reference).__name__}. "
            "Use `jaxrer.Gaussian` or `jaxrer.UniformBall`, or write your own."
        )
    leaves = jax.tree.leaves(reference)
    if all(isinstance(leaf, Array | np.ndarray | np.floating | float) for leaf in leaves):
        return Partial(_CALLS[method], reference)
    # Any other object may have changed since the last call, so it is traced anew.
    return Partial(partial(_CALLS[method], reference))


_CALLS = {
    "sample": lambda reference, key: reference.sample(key),
    "log_prob": lambda reference, model: reference.log_prob(model),
}


def _model_at(sample: Partial, key: Array, index: Array) -> Any:
    return sample(fold_in(key, index))


@partial(jax.jit, static_argnums=1)
def _draw(model_at: Partial, num_samples: int) -> Any:
    num_blocks, block = _blocks(model_at, num_samples)
    indices = jnp.arange(num_blocks * block, dtype=jnp.uint32)
    if num_blocks == 1:
        models = jax.vmap(model_at)(indices)
    else:
        models = lax.map(model_at, indices, batch_size=block)
    return jax.tree.map(lambda x: x[:num_samples], models)


def _blocks(model_at: Partial, num_samples: int) -> tuple[int, int]:
    """How many blocks of how many models cover the draws, with few to spare."""
    leaves = jax.tree.leaves(jax.eval_shape(model_at, np.uint32(0)))
    numbers, limit = sum(leaf.size for leaf in leaves), tuning().drawn_numbers
    # In a loop, every device would draw every model.
    if num_samples * numbers <= _FEWEST_BLOCKS * limit or num_devices(model_at) > 1:
        block = num_samples
    else:
        block = math.ceil(num_samples / math.ceil(num_samples * numbers / limit))
    block = evenly_shared(block)
    return math.ceil(num_samples / block), block


def _check_is_one_model(model: Any, like: Any) -> None:
    if _shapes(model) != _shapes(like):
        raise ValueError(
            f"`model` has the shapes {_shapes(model)}, but the reference's models have "
            f"{_shapes(like)}. For a set of models, use `jax.vmap(reference.log_prob)`."
        )


def _float_dtype(leaf: ArrayLike) -> np.dtype:
    return jnp.result_type(leaf, float)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)


def _total(tree: Any) -> Array:
    return jnp.asarray(sum(map(jnp.sum, jax.tree.leaves(tree))))


def _norm(tree: Any) -> Array:
    def square(leaf: ArrayLike) -> Array:
        return jnp.square(jnp.asarray(leaf, jnp.promote_types(_float_dtype(leaf), jnp.float32)))

    return jnp.sqrt(_total(jax.tree.map(square, tree)))
