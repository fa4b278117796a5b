"""Float64 answers in NumPy, and the accuracy that a contender must reach to be counted."""

from typing import NamedTuple

import numpy as np

from benchmarks.inputs import Input


class Answer(NamedTuple):
    objective: np.ndarray
    weights: np.ndarray
    min_risk: np.ndarray

    def has_objective(self, objective: np.ndarray) -> bool:
        allowed = 1e-5 * np.abs(self.objective - self.min_risk) + 3e-7 * np.abs(self.objective)
        return bool(np.all(np.abs(np.asarray(objective) - self.objective) <= allowed))

    def has_weights(self, weights: np.ndarray) -> bool:
        return bool(np.all(np.abs(np.asarray(weights) - self.weights).sum(-1) <= 1e-5))


def type1(case: Input) -> Answer:
    q, excess, min_risk = _shifted(case)
    tilted = q * np.exp(-excess)
    total = tilted.sum(-1, keepdims=True)
    return Answer(min_risk - float(case.lam) * np.log(total[..., 0]), tilted / total, min_risk)


def type2(case: Input) -> Answer:
    q, excess, min_risk = _shifted(case)
    gap = np.sum(q, -1, where=excess == 0, keepdims=True)
    while True:
        weights = q / (gap + excess)
        total = weights.sum(-1, keepdims=True)
        if np.all(total - 1 < 1e-11):
            break
        gap = gap + (total - 1) * total / np.sum(weights / (gap + excess), -1, keepdims=True)
    dual = 1 - gap[..., 0] + np.sum(q * np.log(gap + excess), -1)
    return Answer(min_risk + float(case.lam) * dual, weights, min_risk)


def _shifted(case: Input) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    risks = case.risks.astype(float)
    kept = case.options.get("where", np.ones(risks.shape, bool))
    q = kept * np.exp(case.options.get("log_q", 0.0), dtype=float)
    min_risk = np.min(risks, -1, where=kept, initial=np.inf, keepdims=True)
    excess = np.where(kept, risks - min_risk, 1) / float(case.lam)
    return q / q.sum(-1, keepdims=True), excess, min_risk[..., 0]
