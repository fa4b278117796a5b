"""What a divergence must provide: the way it tilts Q into P, and how that tilt responds."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxrer._problem import Models, Problem
from jaxrer._status import Status

if TYPE_CHECKING:
    from jaxrer._linearization import Linearization


class Measure(NamedTuple):
    """Q and P, model by model. `log_ratio` is 0 where P has no mass by construction.

    Attributes:
        q: The reference weights.
        p: The solution's weights.
        log_ratio: log(p/q).
        response: How strongly `log_ratio` answers a change in the model's risk, up to a factor
            common to the row.
    """

    q: Array
    p: Array
    log_ratio: Array
    response: Array


class Tilt(Protocol):
    """The few numbers that fix P in each row. Risks are signed so that lower is better."""

    # Whether the regulariser is D(Q‖P) and not D(P‖Q).
    reverse: ClassVar[bool]

    @property
    def status(self) -> Array:
        """What went wrong while solving."""

    @property
    def objective_status(self) -> Array:
        """The same, for just those passes that the objective needs."""

    @property
    def steps(self) -> Array: ...

    @property
    def outside_mass(self) -> Array: ...

    def weights(self, models: Models) -> Array:
        """p, on the scale of `models.mass`."""

    def probabilities(self, problem: Problem) -> Array:
        """p of all models: zero in an empty row, and NaN in a bad one."""

    def log_probabilities(self, problem: Problem) -> Array:
        """Their logarithms, finite also where they underflow."""

    def log_ratio(self, excess: Array) -> Array: ...

    def response(self, excess: Array) -> Array: ...

    def log_ratio_from_anchor(self, log_ratio: Array, excess: Array) -> Array:
        """`log_ratio` at any excess over an anchor, differentiably, given its value there."""

    def ratio_from_anchor(self, log_ratio: Array, excess: Array) -> Array:
        """The exponential of that."""

    def objective(self, problem: Problem) -> Array: ...

    def normalizer(self, problem: Problem) -> Array: ...

    def normalizer_shift(self, offset: Array, lam: Array) -> Array:
        """What adding `offset` to every risk adds to the normaliser."""

    def expected_risk(self, problem: Problem) -> Array: ...

    def sum_of_squares(self, problem: Problem) -> Array:
        """Σp², the outside atom included."""

    def gain(self, at: Linearization) -> Array:
        """How `log_ratio` answers a push, before the normaliser restores the total."""

    def curvature(self, at: Linearization) -> Array:
        """The same for p."""

    def shares(self, at: Linearization) -> Array | None:
        """Each model's share of the curvature, or None if that could overflow."""

    def centred_log_ratio(self, at: Linearization) -> Array:
        """Each `log_ratio` less the pivot's."""

    def anchor_gain(self, at: Linearization, log_ratio: Array) -> Array:
        """`gain` at the lowest risk, moving with the `log_ratio` there."""

    def d_log_response(self, at: Linearization) -> Array: ...

    def d_normalizer(self, at: Linearization) -> Array: ...

    def d_expected_risk(self, at: Linearization) -> Array: ...

    def d_regularizer_at_fixed_p(self, at: Linearization) -> Array:
        """The change that `log_q` alone makes to the problem's own divergence."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solved:
    """A problem with its tilt. All derivatives flow through the problem."""

    problem: Problem
    tilt: Tilt

    def replace(self, **changes: Any) -> Solved:
        """The same tilt with other fields of the problem."""
        return Solved(dataclasses.replace(self.problem, **changes), self.tilt)

    def status(self, *, of_objective: bool = False) -> Array:
        posed = self.problem.status
        solving = self.tilt.objective_status if of_objective else self.tilt.status
        hid_nan = (posed == Status.ALL_INFINITE) & (solving == Status.BAD_RISK)
        return jnp.where((posed == Status.OK) | hid_nan, solving, posed)

    @property
    def is_empty(self) -> Array:
        return self.problem.status == Status.EMPTY

    @property
    def is_bad(self) -> Array:
        """Whether a row has failed for any cause but being empty."""
        return (self.status() != Status.OK) & ~self.is_empty
