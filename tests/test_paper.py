"""The results of Daunas, Esnaola, Perlaza and Poor (2023), and the two that do not hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer

RNG = np.random.default_rng(0)
RISKS, LOG_Q = np.float32(RNG.chisquare(3, 24)), np.float32(RNG.normal(size=24))
Q = np.exp(LOG_Q) / np.exp(LOG_Q).sum()
LAMS = np.geomspace(1e-2, 1e2, 30, dtype=np.float32)


@pytest.fixture(scope="module")
def sweep():
    return jax.vmap(lambda lam: jaxrer.type2(RISKS, lam, log_q=LOG_Q))(LAMS)


def test_lemma_1_and_theorem_1_give_the_minimisers(solver):
    def cost(p):
        a, b = (p, Q) if solver is jaxrer.type1 else (Q, p)
        return p @ RISKS + 0.7 * np.sum(a * np.log(a / b), -1)

    solution = solver(RISKS, 0.7, log_q=LOG_Q)
    p = np.asarray(solution.weights, float)
    rivals = p * np.exp(0.1 * np.random.default_rng(1).normal(size=(200, 24)))
    np.testing.assert_allclose(cost(p), solution.objective, rtol=1e-6)
    assert (cost(rivals / rivals.sum(-1, keepdims=True)) > cost(p)).all()


def test_lemma_4_the_normalizer_is_smooth_and_increasing(sweep):
    slope = jax.grad(lambda lam: jaxrer.type2(RISKS, lam, log_q=LOG_Q).normalizer)
    slopes, bends = jax.jit(jax.vmap(jax.value_and_grad(slope)))(LAMS)
    assert (np.diff(sweep.normalizer) > 0).all()
    assert (slopes > 0).all()
    assert np.isfinite(bends).all()


def test_lemma_5_the_normalizer_exceeds_minus_the_lowest_risk(sweep):
    assert (sweep.normalizer > -RISKS.min()).all()


def test_lemma_6_the_expected_risk_is_lam_less_the_normalizer(sweep):
    np.testing.assert_allclose(sweep.expected_risk + sweep.normalizer, LAMS, rtol=1e-5)


def test_corollary_7_bounds_the_expected_risk(sweep):
    assert (sweep.expected_risk < LAMS + RISKS.min()).all()


def test_theorem_2_type_2_is_type_1_on_the_log_risk(sweep):
    log_risks = jax.vmap(lambda lam: jaxrer.log_risk(RISKS, lam, log_q=LOG_Q))(LAMS)
    gibbs = jaxrer.type1(log_risks, 1.0, log_q=LOG_Q)
    np.testing.assert_allclose(gibbs.weights, sweep.weights, rtol=1e-5)
    np.testing.assert_allclose(log_risks[-1], np.log(sweep.normalizer[-1] + RISKS), rtol=1e-6)


def test_the_normalizer_is_an_eigenvalue(sweep):
    root_q = np.sqrt(Q, dtype=float)
    largest = [
        np.linalg.eigvalsh(lam * np.outer(root_q, root_q) - np.diag(RISKS))[-1] for lam in LAMS
    ]
    np.testing.assert_allclose(sweep.normalizer, largest, rtol=1e-5, atol=1e-6)


def test_lemma_3_fails_since_mass_can_leave_the_support():
    risks = jnp.array([1.0, 2.0])
    left = jaxrer.type2(risks, 0.5, outside_risk=0.0)
    assert jaxrer.type2(risks, 0.5).objective == pytest.approx(1.3113, abs=1e-4)
    assert left.objective == pytest.approx(1.0199, abs=1e-4)
    assert left.outside_mass == pytest.approx(0.625)


def test_lemma_5_fails_since_there_is_no_root_below_the_critical_lam():
    """For θ ~ N(0, I₅) and L = ‖θ‖², λ_c = 3."""
    risks = np.float32(np.random.default_rng(0).chisquare(5, 2**20))
    below, above = (jaxrer.type2(risks, lam, outside_risk=0.0) for lam in (1.0, 4.0))
    assert below.normalizer == 0
    assert below.outside_mass == pytest.approx(2 / 3, abs=2e-3)
    assert above.normalizer > 0
    assert above.outside_mass == 0
    assert jaxrer.type2(risks, 1.0).weights.max() == pytest.approx(2 / 3, abs=5e-3)
