"""Empirical risk minimisation with relative-entropy regularisation, in both directions."""

from jaxrer._references import Gaussian, Reference, UniformBall, draw
from jaxrer._risks import empirical_risk, sample_risks
from jaxrer._solution import Solution
from jaxrer._status import Status
from jaxrer._type1 import type1
from jaxrer._type2 import log_risk, type2

__all__ = [
    "Gaussian",
    "Reference",
    "Solution",
    "Status",
    "UniformBall",
    "draw",
    "empirical_risk",
    "log_risk",
    "sample_risks",
    "type1",
    "type2",
]
