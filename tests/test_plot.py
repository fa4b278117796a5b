"""The figures hold the solvers' numbers."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxrer
from jaxrer import plot

RISKS = np.float32(np.random.default_rng(0).chisquare(3, 200))
LAMS = np.array([0.1, 1.0, 10.0])
SETTING = {"dim": 2, "radius": 3.0, "lipschitz": 0.5, "loss_bound": 1.0, "delta": 0.05}


def test_risk_curves_are_the_solvers_expected_risks():
    _, ax = plt.subplots()
    assert plot.risk(RISKS, LAMS[::-1], favor="high", ax=ax) is ax
    for line, solver in zip(ax.lines, (jaxrer.type1, jaxrer.type2), strict=True):
        exact = [solver(RISKS, lam, favor="high").expected_risk for lam in LAMS]
        np.testing.assert_allclose(line.get_xydata().T, [LAMS, exact], rtol=1e-5)


def test_the_gap_is_the_test_risk_less_the_training_risk():
    risks = plot.risk(RISKS, LAMS, test_risks=1.5 * RISKS, ax=plt.subplots()[1]).lines
    gaps = plot.generalization_gap(RISKS, LAMS, test_risks=1.5 * RISKS, ax=plt.subplots()[1]).lines
    for train, test, gap in zip(risks[::2], risks[1::2], gaps[:2], strict=True):
        np.testing.assert_allclose(test.get_ydata(), 1.5 * train.get_ydata(), rtol=1e-5)
        np.testing.assert_allclose(gap.get_ydata(), 0.5 * train.get_ydata(), rtol=1e-4)


def test_a_large_sample_is_thinned_but_keeps_its_heaviest_models():
    risks = np.float32(np.random.default_rng(1).chisquare(5, 50_000))
    solution = jaxrer.type2(risks, 1.0, outside_risk=0.0)
    ax = plot.weights(solution)
    shown, weights = ax.lines[0].get_data()
    assert len(shown) <= 4000
    np.testing.assert_array_equal(shown[:100], np.sort(risks)[:100])
    np.testing.assert_allclose(weights, solution.density_ratio(shown) / len(risks), rtol=1e-4)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[0, solution.outside_mass]])


@pytest.mark.parametrize("slope", [0.0, 1.0, 1000.0])
def test_the_posterior_is_coloured_by_weight(slope):
    net = jaxrer.nets.ball(2, 1.0, 0.3)
    solution = jaxrer.type1(slope * net[:, 0], 1.0)
    ax = plot.posterior(solution, net)
    ax.figure.canvas.draw()
    floor = 1e-8 * float(solution.weights.max())
    np.testing.assert_allclose(ax.collections[0].get_array(), solution.weights.clip(floor), 1e-6)


def test_theorem_22_is_drawn_only_where_it_holds():
    n, solution = np.array([8, 16, 1000]), jaxrer.type1(jnp.array([0.1, 0.5]), 0.01)
    theorem, covering, pac_bayes, _ = plot.bounds(n, **SETTING, solution=solution).lines
    assert np.isnan(theorem.get_ydata()).tolist() == [True, False, False]
    np.testing.assert_allclose(
        covering.get_ydata(), jaxrer.bounds.covering_deviation(n=n, **SETTING)
    )
    bound = jaxrer.bounds.pac_bayes_kl(0.1, np.log(2), n=n, delta=0.05)
    np.testing.assert_allclose(pac_bayes.get_ydata(), bound - 0.1, rtol=1e-4)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: plot.risk(RISKS, 1.0), "1-D"),
        (lambda: plot.risk(RISKS, LAMS, test_risks=RISKS[1:]), "test_risks"),
        (lambda: plot.weights(jaxrer.type1(RISKS.reshape(2, -1), 1.0)), "one sample"),
        (lambda: plot.weights(jaxrer.type1(RISKS * np.nan, 1.0)), "NaN"),
        (lambda: plot.posterior(jaxrer.type1(RISKS, 1.0), np.zeros((200, 2))), "line"),
    ],
)
def test_bad_input_is_named(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()
