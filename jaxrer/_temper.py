"""A weighted sample of Q that reaches the good models, from tempered sequential Monte Carlo."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxrer import _inputs
from jaxrer._extras import require_extra
from jaxrer._references import Reference, bound_to, draw
from jaxrer._risks import Loss, empirical_risk

# Particles are resampled only within their island, so islands give independent estimates.
NUM_ISLANDS = 10
# Each stage lowers λ as far as leaves this share of the effective sample size.
_KEPT_ESS = 0.7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Particles:
    """The particles of all stages of `temper`. Solve with `risks` and `log_q`.

    Attributes:
        models: A set of models, in the order of the stages.
        risks: Their empirical risks.
        log_q: Their normalised log masses as a sample of Q.
        islands: Which independent group each belongs to.
        lams: The λ of each stage, from infinity down.
        evaluations: How many empirical risks the run computed, as a float.

    Example:
        >>> loss = lambda model, example: (model - example) ** 2
        >>> problem = jax.random.key(0), loss, jaxrer.Gaussian(0.0, 1.0), jnp.ones(1)
        >>> particles = jaxrer.temper(*problem, min_lam=0.5, progress=False)
        >>> solution = jaxrer.type1(particles.risks, particles.min_lam, log_q=particles.log_q)
        >>> print(f"{solution.expect(particles.models):.1f}")
        0.8
    """

    models: Any
    risks: Array
    log_q: Array
    islands: Array
    lams: Array
    evaluations: Array

    @property
    def min_lam(self) -> Array:
        """The lowest λ that the run reached."""
        return self.lams[-1]

    def __repr__(self) -> str:
        counts = f"{self.risks.size} models, {self.lams.size} stages"
        return f"Particles({counts}, min_lam={self.min_lam!s})"


class _Stage(NamedTuple):
    positions: Array  # (islands, size, dim)
    risks: Array
    coldness: Array  # 1/λ
    step_size: Array
    evaluations: Array  # for each particle


def temper(
    key: Array,
    loss: Loss,
    reference: Reference,
    data: Any,
    *,
    min_lam: float,
    num_particles: int = 1000,
    smooth: bool = False,
    max_stages: int = 500,
    progress: bool = True,
) -> Particles:
    """Cools particles from Q to the Gibbs measure at `min_lam`, and pools all the stages.

    The result serves Type-I from `min_lam` up, and Type-II for λ well above d·`min_lam`/2 in d
    dimensions. It needs the `smc` extra, and runs outside `jit`.

    Args:
        key, loss, reference, data: As for `sample_risks`. Parameters must be real-valued.
        min_lam: The lowest λ of interest. A run that cannot reach it warns, and returns the rest.
        num_particles: The particles in each stage, rounded up to a multiple of ten.
        smooth: Whether the loss and `reference.log_prob` have useful gradients. If so, particles
            move by Hamiltonian Monte Carlo, which scales far better than the random walk.
        max_stages: When to give up.
        progress: Whether to show a progress bar.

    Example:
        >>> loss = lambda model, example: jnp.sum((model - example) ** 2)
        >>> problem = loss, jaxrer.Gaussian(jnp.zeros(5), 1.0), jnp.zeros((1, 5))
        >>> particles = jaxrer.temper(jax.random.key(0), *problem, min_lam=0.01, progress=False)
        >>> solution = jaxrer.type1(particles.risks, 0.01, log_q=particles.log_q)
        >>> print(f"{solution.objective:.2f}")
        0.13
    """
    require_extra("smc", "`temper`")
    from tqdm import tqdm

    min_lam = _inputs.positive_float("min_lam", min_lam)
    max_stages = _inputs.positive_int("max_stages", max_stages)
    if _inputs.positive_int("num_particles", num_particles) < 2 * NUM_ISLANDS:
        raise ValueError(
            f"`num_particles` must be at least {2 * NUM_ISLANDS}, got {num_particles}."
        )
    data, log_prior = jax.device_put(data), bound_to(reference, "log_prob")
    first_key, key = jax.random.split(key)
    stages, example = _first_stage(first_key, loss, reference, data, num_particles, smooth)

    goal = np.asarray(1 / min_lam, stages[0].coldness.dtype)
    with tqdm(desc=f"Tempering to λ = {min_lam:g}", unit=" stages", disable=not progress) as bar:
        while stages[-1].coldness < goal:
            if len(stages) > max_stages:
                _warn(min_lam, stages[-1], "`max_stages` was reached. Raise it")
                break
            stage_key = jax.random.fold_in(key, len(stages))
            stage = _advance(loss, smooth, stage_key, log_prior, data, example, stages[-1], goal)
            if not stage.coldness > stages[-1].coldness:
                _warn(min_lam, stages[-1], "the risks are too coarse for a lower λ. Use float64")
                break
            stages.append(stage)
            bar.set_postfix_str(f"λ = {1 / stage.coldness:.3g}", refresh=False)
            bar.update()
    return _pooled(jax.device_get(stages), ravel_pytree(example)[1])


def _warn(min_lam: float, last: _Stage, cause: str) -> None:
    warnings.warn(
        f"Tempering did not reach min_lam={min_lam:g}, so its sample holds only for λ >= "
        f"{1 / last.coldness:.3g}: {cause}, or raise `min_lam`.",
        RuntimeWarning,
        stacklevel=3,
    )


def _first_stage(
    key: Array, loss: Loss, reference: Reference, data: Any, num_particles: int, smooth: bool
) -> tuple[list[_Stage], Any]:
    """The draws from Q, and one model to show their structure."""
    from jaxrer._moves import first_step_size

    shape = NUM_ISLANDS, -(-num_particles // NUM_ISLANDS)
    models = draw(key, reference, num_samples=shape[0] * shape[1])
    if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(models)):
        raise TypeError("`temper` moves parameters continuously, so `reference` must draw floats.")
    risks = empirical_risk(loss, models, data).reshape(shape)
    if not (np.asarray(risks) > -np.inf).all():
        raise ValueError("`loss` gave NaN or -inf for a draw from Q. Return +inf to rule one out.")
    if not np.isfinite(risks).any(axis=1).all():
        raise ValueError("Too few draws from Q have a finite risk. Raise `num_particles`.")
    positions = jax.vmap(lambda model: ravel_pytree(model)[0])(models).reshape(*shape, -1)
    step_size = jnp.asarray(first_step_size(positions.shape[-1], smooth=smooth), positions.dtype)
    stage = _Stage(positions, risks, jnp.zeros((), risks.dtype), step_size, jnp.int32(1))
    return [stage], jax.tree.map(lambda leaf: leaf[0], models)


@partial(jax.jit, static_argnums=(0, 1))
def _advance(
    loss: Loss,
    smooth: bool,
    key: Array,
    log_prior: Partial,
    data: Any,
    example: Any,
    old: _Stage,
    goal: Array,
) -> _Stage:
    """Cools, resamples, and then moves at the new temperature, not at the previous one."""
    from blackjax.smc import ess, resampling, solver

    from jaxrer._moves import move

    best = old.risks.min()
    excess, unravel = old.risks - best, ravel_pytree(example)[1]
    # Colder than this, the rounding of a risk would decide which moves are accepted.
    goal = jnp.minimum(goal, 1 / (8 * jnp.finfo(best.dtype).eps * jnp.abs(best)))
    is_finite, room = excess < jnp.inf, jnp.maximum(goal - old.coldness, 0)
    finite_excess = jnp.where(is_finite, excess, excess.max(where=is_finite, initial=0))
    rise = ess.ess_solver(jnp.negative, finite_excess.ravel(), _KEPT_ESS, room, solver.dichotomy)
    coldness = jnp.where(rise >= room, goal, old.coldness + rise)

    def risk(position: Array) -> Array:
        return empirical_risk(loss, jax.tree.map(lambda x: x[None], unravel(position)), data)[0]

    def resample(key: Array, positions: Array, excess: Array) -> Array:
        return positions[resampling.systematic(key, jax.nn.softmax(-rise * excess), len(excess))]

    def log_density(position: Array) -> Array:
        return log_prior(unravel(position)) - coldness * (risk(position) - best)

    resample_key, move_key = jax.random.split(key)
    positions = jax.vmap(resample)(
        jax.random.split(resample_key, NUM_ISLANDS), old.positions, excess
    )
    moved = move(move_key, log_density, positions, old.step_size, smooth=smooth)
    risks = lax.map(jax.vmap(risk), moved.positions)
    return _Stage(moved.positions, risks, coldness, moved.step_size, moved.evaluations + 1)


def _pooled(stages: list[_Stage], unravel: Callable[[Array], Any]) -> Particles:
    """Weighs each particle as a draw from the mixture of its island's stages.

    That is log q = −logsumexp_k(−L/λ_k − log Z_k). The exponents are large, so this uses float64.
    """
    positions, risks, coldness, _, evaluations = map(np.stack, zip(*stages, strict=True))
    excess = risks.astype(float) - risks.min()
    log_z = np.zeros((NUM_ISLANDS, 1))
    log_mixture = np.zeros_like(excess)
    for before, after, stage_excess in zip(coldness[:-1], coldness[1:], excess, strict=False):
        log_weights = -(float(after) - float(before)) * stage_excess
        log_z += np.logaddexp.reduce(log_weights, axis=1, keepdims=True) - np.log(excess.shape[2])
        log_mixture = np.logaddexp(log_mixture, -float(after) * excess - log_z)
    log_q = -log_mixture.ravel()
    islands = np.broadcast_to(np.arange(NUM_ISLANDS)[:, None], excess.shape)
    return Particles(
        models=jax.vmap(unravel)(jnp.asarray(positions.reshape(excess.size, -1))),
        risks=jnp.asarray(risks.ravel()),
        log_q=jnp.asarray((log_q - np.logaddexp.reduce(log_q)).astype(risks.dtype)),
        islands=jnp.asarray(islands.ravel()),
        lams=1 / jnp.asarray(coldness),
        evaluations=jnp.asarray(float(evaluations.sum()) * excess[0].size),
    )
