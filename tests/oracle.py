"""The two problems by their definitions, in 120-digit arithmetic. Shares no code with jaxrer."""

import itertools

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 120

SCALARS = ("objective", "normalizer", "expected_risk", "kl_pq", "kl_qp", "ess", "outside_mass")


def exact(solver, risks, lam, log_q=None, outside_risk=None):
    """Every output, as float64."""
    answer = _solve(solver, **_to_mp(risks=risks, lam=lam, log_q=log_q, outside_risk=outside_risk))
    return {name: np.array(value, float) for name, value in answer.items()}


def exact_derivatives(solver, **inputs):
    """Gradients and Hessians of every output by central differences.

    The inputs are flattened in sorted order of their names, along the last axes of the results.
    """
    inputs = _to_mp(**inputs)
    places = [(name, i) for name in sorted(inputs) for i in range(len(inputs[name]))]
    step = mp.mpf(10) ** -35

    def at(*moves):
        moved = {name: list(values) for name, values in inputs.items()}
        for (name, i), sign in moves:
            moved[name][i] += sign * step
        answer = _solve(solver, **moved)
        return np.array([answer[name] for name in SCALARS] + answer["weights"], object)

    centre, up, down = at(), [at((p, 1)) for p in places], [at((p, -1)) for p in places]
    first = np.array([(a - b) / (2 * step) for a, b in zip(up, down, strict=True)], float).T
    second = np.zeros((*first.shape, len(places)))
    for i, j in itertools.combinations_with_replacement(range(len(places)), 2):
        corner = at((places[i], 1), (places[j], 1)) - up[i] - up[j] + centre
        second[:, i, j] = second[:, j, i] = np.array(corner / step**2, float)
    return [
        {**dict(zip(SCALARS, order, strict=False)), "weights": order[len(SCALARS) :]}
        for order in (first, second)
    ]


def _to_mp(**inputs):
    given = {name: value for name, value in inputs.items() if value is not None}
    return {name: [mp.mpf(float(x)) for x in np.ravel(value)] for name, value in given.items()}


def _solve(solver, risks, lam, log_q=None, outside_risk=None):
    (lam,) = lam
    masses = [mp.exp(x) for x in log_q or [0] * len(risks)]
    total = mp.fsum(masses)
    q = [mass / total for mass in masses]
    atom, outside = mp.zero, mp.zero
    if solver.__name__ == "type1":
        normalizer = mp.log(mp.fdot(q, [mp.exp(-risk / lam) for risk in risks]))
        p = [w * mp.exp(-normalizer - risk / lam) for w, risk in zip(q, risks, strict=True)]
    else:
        excess = [risk - min(risks) for risk in risks]
        gap = _gap(q, excess, lam)
        has_left = outside_risk is not None and min(risks) - outside_risk[0] > gap
        if has_left:
            (outside,) = outside_risk
            gap = min(risks) - outside
        normalizer = gap - min(risks)
        p = [w * lam / (gap + d) for w, d in zip(q, excess, strict=True)]
        atom = 1 - mp.fsum(p) if has_left else atom

    kl_pq = mp.fsum(a * mp.log(a / b) for a, b in zip(p, q, strict=True) if a)
    kl_qp = mp.fsum(b * mp.log(b / a) if a else mp.inf for a, b in zip(p, q, strict=True))
    expected = mp.fsum(a * risk for a, risk in zip(p, risks, strict=True) if a) + atom * outside
    return {
        "weights": p,
        "objective": expected + lam * (kl_pq if solver.__name__ == "type1" else kl_qp),
        "normalizer": normalizer,
        "expected_risk": expected,
        "kl_pq": mp.inf if atom else kl_pq,
        "kl_qp": kl_qp,
        "ess": 1 / (mp.fdot(p, p) + atom**2),
        "outside_mass": atom,
    }


def _gap(q, excess, lam):
    """Bisects on a log scale, and then doubles the digits with plain Newton steps."""

    def moment(gap, power):
        return mp.fsum(w / (gap + d) ** power for w, d in zip(q, excess, strict=True))

    low, high = lam * min(q) / 2, 2 * lam
    while high > 1.05 * low:
        middle = mp.sqrt(low * high)
        low, high = (middle, high) if lam * moment(middle, 1) > 1 else (low, middle)
    for _ in range(7):
        low += (moment(low, 1) - 1 / lam) / moment(low, 2)
    return low
