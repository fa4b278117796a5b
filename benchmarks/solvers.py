"""The solvers beside their peers."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxrer
from benchmarks import peers, reference
from benchmarks.inputs import inputs
from benchmarks.report import Result
from benchmarks.timing import compiled, median_seconds

# Shown beside the peers, but never the one that the ratio is taken against.
_FOR_SCALE = ("jaxrer", "jnp.sum", "hand-shifted")
_ON_HOST = "scipy brentq"
# A sample beyond the first size repeats one of the second, whose float64 answer it shares.
_MOST_ON_HOST, _REPEATED = 2**24, 2**22

Contenders = dict[str, Callable[..., Any]]


class Timing(NamedTuple):
    seconds: float
    right: bool
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


class Work(NamedTuple):
    """One job: how jaxrer and its peers do it, and how an answer is checked."""

    name: str
    contenders: Callable[[str | None], Contenders]
    solve: Callable[..., reference.Answer]
    is_right: Callable[[reference.Answer, Any], bool]


def _root_finders() -> dict[str, Callable[..., Any]]:
    finders = {"while_loop Newton": peers.while_loop_newton, "30 bisections": peers.bisection}
    if importlib.util.find_spec("optimistix"):
        finders["optimistix.Newton"] = peers.optimistix_newton
    return finders


def _ours(solver: Callable[..., jaxrer.Solution], output: str) -> Callable[..., Any]:
    return lambda risks, lam, **options: getattr(solver(risks, lam, **options), output)


def _objectives(tolerance: float) -> Contenders:
    rivals = {n: partial(peers.type2_objective, f, tolerance) for n, f in _root_finders().items()}
    return {"jaxrer": _ours(jaxrer.type2, "objective"), **rivals}


def _type2_objective(option: str | None) -> Contenders:
    contenders = _objectives(peers.ROUGH)
    if importlib.util.find_spec("scipy") and jax.default_backend() == "cpu":
        contenders[_ON_HOST] = partial(peers.type2_objective, peers.brentq, peers.ROUGH)
    return contenders


def _type2_gradient(option: str | None) -> Contenders:
    return {name: jax.value_and_grad(f) for name, f in _objectives(peers.FINE).items()}


def _type2_weights(option: str | None) -> Contenders:
    rivals = {name: partial(peers.type2_weights, f) for name, f in _root_finders().items()}
    return {"jaxrer": _ours(jaxrer.type2, "weights"), **rivals}


def _type1_objective(option: str | None) -> Contenders:
    functions = {"jaxrer": _ours(jaxrer.type1, "objective"), "logsumexp": peers.logsumexp_objective}
    return functions | ({} if option else {"hand-shifted": peers.hand_shifted_objective})


def _type1_weights(option: str | None) -> Contenders:
    return {"jaxrer": _ours(jaxrer.type1, "weights"), "softmax": peers.softmax_weights}


def _has_both(answer: reference.Answer, result: tuple[Any, Any]) -> bool:
    return answer.has_objective(result[0]) and answer.has_weights(result[1])


_objective, _weights = reference.Answer.has_objective, reference.Answer.has_weights
OBJECTIVE_2 = Work("Type-II objective", _type2_objective, reference.type2, _objective)
GRADIENT_2 = Work("Type-II value and gradient", _type2_gradient, reference.type2, _has_both)
WEIGHTS_2 = Work("Type-II weights", _type2_weights, reference.type2, _weights)
OBJECTIVE_1 = Work("Type-I objective", _type1_objective, reference.type1, _objective)
WEIGHTS_1 = Work("Type-I weights", _type1_weights, reference.type1, _weights)

_OPTIONS = (None, "where", "log_q")
ROWS = [
    *((OBJECTIVE_2, (size,), option) for size in (2**24, 2**20) for option in _OPTIONS),
    (GRADIENT_2, (2**24,), None),
    (WEIGHTS_2, (1024, 1024), None),
    (WEIGHTS_2, (16384, 32), None),
    *((OBJECTIVE_1, (2**24,), option) for option in _OPTIONS),
    (WEIGHTS_1, (2**24,), None),
    (OBJECTIVE_2, (10_000,), None),
    (OBJECTIVE_2, (128,), None),
    (OBJECTIVE_1, (128,), None),
]
GPU_ROWS = [
    (OBJECTIVE_2, (2**28,), None),
    (OBJECTIVE_1, (2**28,), None),
    (OBJECTIVE_2, (2**30,), None),
    (GRADIENT_2, (2**28,), None),
    *((OBJECTIVE_2, (2**28,), option) for option in _OPTIONS[1:]),
    (OBJECTIVE_2, (2**20,), None),
    (WEIGHTS_2, (1024, 1024), None),
    (OBJECTIVE_2, (128,), None),
]


def benchmarks(rows: list[Any] = ROWS) -> Iterator[tuple[str, Callable[[], Result]]]:
    for work, shape, option in rows:
        size = " × ".join(f"2^{int(math.log2(n))}" if n >= 2**20 else str(n) for n in shape)
        name = f"{work.name}, {size}" + (f", {option}" if option else "")
        yield name, partial(run, work, shape, option)


def run(work: Work, shape: tuple[int, ...], option: str | None) -> Result:
    functions = work.contenders(option) | {"jnp.sum": lambda risks, lam, **_: jnp.sum(risks)}
    copies = shape[-1] // _REPEATED if shape[-1] > _MOST_ON_HOST else 1
    if copies > 1:
        functions.pop(_ON_HOST, None)

    def merge_copies(result: Any) -> Any:
        return result.reshape(-1, copies).sum(1) if copies > 1 and result.ndim else result

    built, timings = {}, {}
    for case in inputs((*shape[:-1], shape[-1] // copies), option):
        risks, options = jax.tree.map(
            lambda x: jnp.repeat(x, copies, -1), (case.risks, case.options)
        )
        lam, calls = jax.device_put(case.lam), {}
        for name, function in functions.items():
            if name == _ON_HOST:
                calls[name] = partial(function, case.risks, case.lam, **case.options)
                continue
            if name not in built:
                built[name] = compiled(function, risks, lam, **options)
            calls[name] = partial(built[name].function, risks, lam, **options)
        answer = work.solve(case)
        timings[case.name] = {
            name: Timing(
                seconds,
                name == "jnp.sum"
                or work.is_right(answer, jax.tree.map(merge_copies, calls[name]())),
                *(built[name][1:] if name in built else ()),
            )
            for name, seconds in median_seconds(calls).items()
        }
    option_bytes = sum(x.nbytes for x in options.values())
    return Result(_figures(list(timings.values()), risks.nbytes, option_bytes), timings)


def _figures(cases: list[dict[str, Timing]], risk_bytes: int, option_bytes: int) -> dict[str, str]:
    def mean_seconds(name: str) -> float:
        return geometric_mean(case[name].seconds for case in cases)

    def fastest_right_peer(case: dict[str, Timing]) -> float | None:
        right = [t.seconds for name, t in case.items() if t.right and name not in _FOR_SCALE]
        return min(right, default=None)

    pairs = [(peer, case["jaxrer"].seconds) for case in cases if (peer := fastest_right_peer(case))]
    ratios = [peer / ours for peer, ours in pairs] or [math.nan]
    wrong = {name: sum(not case[name].right for case in cases) for name in cases[0]}
    ours = cases[0]["jaxrer"]
    return {
        "ratio": f"{geometric_mean(ratios):.2f}×",
        "worst input": f"{min(ratios):.2f}×",
        "jaxrer": f"{mean_seconds('jaxrer') * 1e3:.3g} ms",
        "sums": f"{mean_seconds('jaxrer') / mean_seconds('jnp.sum'):.1f}",
        "GB/s": f"{(risk_bytes + option_bytes) / mean_seconds('jaxrer') / 1e9:.3g}",
        "of jnp.sum": f"{risk_bytes / mean_seconds('jnp.sum') / 1e9:.3g}",
        "compile": f"{ours.compile_seconds:.2f} s",
        "temporaries": f"{ours.temporary_bytes / 1e6:.2f} MB",
        "others, ms": ", ".join(
            f"{name} {mean_seconds(name) * 1e3:.3g}" for name in wrong if name not in _FOR_SCALE[:2]
        ),
        "wrong": ", ".join(f"{name} {n}/{len(cases)}" for name, n in wrong.items() if n) or "none",
    }
