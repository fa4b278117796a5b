"""The few lines of JAX that a user would write in place of each function, with no safeguards."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import rel_entr

from benchmarks import peers

Weights = Callable[[Array, Any], Array]

type1_objective, type1_weights = peers.logsumexp_objective, peers.softmax_weights
type2_objective = partial(peers.type2_objective, peers.while_loop_newton, peers.FINE)


def type2_weights(risks: Array, lam: Any) -> Array:
    """One more Newton step at the root gives the right first derivative."""
    sample = peers.shifted(jnp, risks)
    gap = peers.root(peers.while_loop_newton, sample, lam, peers.FINE)
    inverse = 1 / (gap + sample.excess)
    gap += (sample.mean(inverse) - 1 / lam) / lax.stop_gradient(sample.mean(inverse**2))
    return sample.q * lam / (gap + sample.excess)


def scalars(weights: Weights, risks: Array, lam: Any) -> Array:
    """The expected risk, D(P‖Q) and the effective sample size."""
    p = weights(risks, lam)
    return jnp.stack([jnp.sum(p * risks), rel_entr(p, 1 / len(p)).sum(), 1 / jnp.sum(p**2)])


def log_risk(risks: Array, lam: Any) -> Array:
    return jnp.log(lam / (len(risks) * type2_weights(risks, lam)))


def bisect(is_below: Callable[[Array], Array], low: Array, high: Array) -> Array:
    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = sum(bracket) / 2
        below = is_below(middle)
        return jnp.where(below, middle, bracket[0]), jnp.where(below, bracket[1], middle)

    return lax.stop_gradient(lax.fori_loop(0, jnp.finfo(low.dtype).nmant, halve, (low, high))[1])


def lam_for_ess(weights: Weights, risks: Array, ess: float) -> Array:
    def is_below(log_lam: Array) -> Array:
        return 1 / jnp.sum(weights(risks, jnp.exp(log_lam)) ** 2) < ess

    return jnp.exp(bisect(is_below, jnp.array(-10.0), jnp.array(10.0)))


def within_budget(risks: Array, budget: float) -> Array:
    """The best expected risk within a budget on D(Q‖P), by its dual."""

    def is_below(log_lam: Array) -> Array:
        p = type2_weights(lax.stop_gradient(risks), jnp.exp(log_lam))
        return -jnp.log(len(p) * p).mean() > budget

    lam = jnp.exp(bisect(is_below, jnp.array(-10.0), jnp.array(10.0)))
    return type2_objective(risks, lam) - lam * budget


def draw_ball(key: Array, center: Array, size: int) -> Array:
    direction_key, distance_key = jax.random.split(key)
    direction = jax.random.normal(direction_key, (size, len(center)))
    distance = jax.random.uniform(distance_key, (size, 1)) ** (1 / len(center))
    return center[None] + distance * direction / jnp.linalg.norm(direction, axis=1, keepdims=True)


def empirical_risk(loss: Callable[[Any, Any], Array], models: Any, data: Any) -> Array:
    return jax.vmap(lambda model: jax.vmap(loss, (None, 0))(model, data).mean())(models)


def pac_bayes_kl(risk: Array, kl: float, n: int, delta: float) -> Array:
    limit = (kl + math.log(2 * math.sqrt(n) / delta)) / n

    def slack(risk: Array, bound: Array) -> Array:
        return limit - rel_entr(risk, bound) - rel_entr(1 - risk, 1 - bound)

    fixed = lax.stop_gradient(risk)
    bound = bisect(lambda bound: slack(fixed, bound) > 0, fixed, jnp.ones_like(fixed))
    return bound + slack(risk, bound) * bound * (1 - bound) / (bound - fixed)


def covering_excess_risk(n: Array, dim: int, radius: float, lipschitz: float) -> Array:
    return 2 * max(1, 8 * radius * lipschitz) * jnp.sqrt(dim * jnp.log(n) / n)


def covering_deviation(n: Array, dim: int, radius: float, lipschitz: float, delta: float) -> Array:
    eps = radius * jnp.logspace(-8, 1, 500)[None]
    log_size = dim * jnp.log1p(min(2, math.sqrt(dim)) * radius / eps)
    spread = jnp.sqrt((log_size + math.log(2 / delta)) / (2 * n[:, None]))
    return (spread + 2 * lipschitz * eps).min(1)


def unit_square(cells: int) -> Array:
    centres = (jnp.arange(cells) + 0.5) / cells
    return jnp.stack(jnp.meshgrid(centres, centres, indexing="ij"), -1).reshape(-1, 2)


def greedy(points: Array, eps: float) -> Array:
    chosen, distances = [0], jnp.linalg.norm(points - points[:1], axis=1)
    while distances.max() > eps:
        chosen.append(int(distances.argmax()))
        to_new = jnp.linalg.norm(points - points[chosen[-1]][None], axis=1)
        distances = jnp.minimum(distances, to_new)
    return points[jnp.array(sorted(chosen))]


def covering_radius(net: Array, points: Array) -> Array:
    return jnp.linalg.norm(points[:, None] - net[None], axis=2).min(1).max()
