"""Times contenders in turn, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_SECONDS_PER_TURN = 0.05


class Compiled(NamedTuple):
    """A jitted function, with what its compilation cost."""

    function: Callable[..., Any]
    seconds: float
    temporary_bytes: int


def compiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Compiled:
    jitted, start = jax.jit(function), time.perf_counter()
    executable = jitted.lower(*args, **kwargs).compile()
    seconds = time.perf_counter() - start
    return Compiled(jitted, seconds, executable.memory_analysis().temp_size_in_bytes)


def median_seconds(calls: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    """Each turn starts with an untimed call: whatever follows a peer runs up to twice as slowly."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            jax.block_until_ready(call())
            deadline = time.perf_counter() + _SECONDS_PER_TURN
            while (start := time.perf_counter()) < deadline:
                jax.block_until_ready(call())
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}
