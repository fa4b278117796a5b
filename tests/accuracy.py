"""The accuracy table of the manual, as assertions."""

import numpy as np

from tests.oracle import SCALARS


def assert_meets_table(solution, exact, *, lam, min_risk, is_type1, log_q_span=0.0):
    fine = 1e-5 * max(1.0, log_q_span / 100)

    def like_a_risk(value):
        return fine * abs(value - min_risk) + 3e-7 * abs(value)

    normalizer = exact["normalizer"]
    allowed = {
        "objective": like_a_risk(exact["objective"]),
        "expected_risk": like_a_risk(exact["expected_risk"]),
        "normalizer": (
            like_a_risk(exact["objective"]) / lam
            if is_type1
            else fine * lam + 3e-7 * abs(normalizer)
        ),
        "outside_mass": fine,
        **{name: 1e-3 * abs(exact[name]) + 1e-12 for name in ("kl_pq", "kl_qp", "ess")},
    }
    assert solution.ok
    for name in SCALARS:
        value, wanted = float(getattr(solution, name)), float(exact[name])
        if np.isinf(wanted):
            assert value == wanted, name
        else:
            # float32 flushes anything below its smallest normal number to zero.
            assert abs(value - wanted) <= allowed[name] + 2e-38 * max(lam, 1), (name, value, wanted)
    assert solution.kl_pq >= 0
    assert solution.kl_qp >= 0
    assert np.abs(np.asarray(solution.weights, float) - exact["weights"]).sum() <= fine


def assert_derivative(value, wanted, label=""):
    error = np.abs(np.asarray(value, float) - wanted).max()
    assert error <= 1e-3 * np.abs(wanted).max() + 1e-12, (label, value, wanted)
