"""Empirical risk minimisation with relative-entropy regularisation, in both directions."""

from jaxrer._solution import Solution
from jaxrer._status import Status
from jaxrer._type1 import type1
from jaxrer._type2 import log_risk, type2

__all__ = ["Solution", "Status", "log_risk", "type1", "type2"]
