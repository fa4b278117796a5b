"""Empirical risk minimisation with relative-entropy regularisation, in both directions."""

from jaxrer import bounds, nets, plot
from jaxrer._diagnose import Diagnostics, diagnose
from jaxrer._path import Path, path
from jaxrer._references import Gaussian, Reference, UniformBall, draw
from jaxrer._risks import empirical_risk, sample_risks
from jaxrer._solution import Solution
from jaxrer._status import Status
from jaxrer._summary import Summary, stream, summarize
from jaxrer._temper import Particles, temper
from jaxrer._training import calibrate, regularize
from jaxrer._type1 import type1
from jaxrer._type2 import log_risk, type2

__all__ = [
    "Diagnostics",
    "Gaussian",
    "Particles",
    "Path",
    "Reference",
    "Solution",
    "Status",
    "Summary",
    "UniformBall",
    "bounds",
    "calibrate",
    "diagnose",
    "draw",
    "empirical_risk",
    "log_risk",
    "nets",
    "path",
    "plot",
    "regularize",
    "sample_risks",
    "stream",
    "summarize",
    "temper",
    "type1",
    "type2",
]
