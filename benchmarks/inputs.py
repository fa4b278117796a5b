"""Seeded samples of risks, each with λ below, near and above its critical value."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LAM_OVER_CRITICAL = {"below": 0.1, "near": 1.0, "above": 10.0}


class Input(NamedTuple):
    name: str
    risks: np.ndarray
    lam: np.float32
    options: dict[str, np.ndarray]


def inputs(shape: tuple[int, ...], option: str | None = None, seed: int = 0) -> Iterator[Input]:
    """Four kinds of risks times three λ. `option` is None, "where" or "log_q"."""
    rng = np.random.default_rng(seed)
    kinds = {
        "light tail": lambda: rng.chisquare(5, shape),
        "heavy tail": lambda: rng.lognormal(0, 2, shape) + rng.chisquare(4, shape),
        "ties": lambda: rng.binomial(200, 0.1, shape) / 200,
        "sorted": lambda: np.sort(rng.chisquare(5, shape)),
    }
    options = {}
    if option == "where":
        options["where"] = rng.random(shape) < 0.8
    if option == "log_q":
        options["log_q"] = rng.normal(size=shape).astype(np.float32)
    for kind, make in kinds.items():
        risks = make().astype(np.float32)
        excess = risks - risks.min(-1, keepdims=True)
        critical = 1 / np.mean(1 / excess[excess > 0])
        for place, factor in LAM_OVER_CRITICAL.items():
            yield Input(f"{kind}, λ {place}", risks, np.float32(factor * critical), options)
