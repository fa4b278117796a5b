import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import jaxrer
from benchmarks import guarantees
from jaxrer import bounds, nets

SETTING = {"n": 400, "dim": 5, "radius": 3.0, "lipschitz": 0.5, "loss_bound": 1.0}
TERMS = {"n": 2000, "delta": 0.05}


def kl_inverse(risk, kl, n=2000, delta=0.05):
    def surplus(b):
        divergence = special.rel_entr(risk, b) + special.rel_entr(1 - risk, 1 - b)
        return divergence - (kl + np.log(2 * np.sqrt(n) / delta)) / n

    return optimize.brentq(surplus, risk, 1 - 1e-15, xtol=1e-18) if surplus(1 - 1e-15) > 0 else 1.0


def test_theorem_22_as_stated():
    bound, confidence = bounds.covering_excess_risk(**SETTING)
    assert bound == pytest.approx(24 * np.sqrt(5 * np.log(400) / 400))
    assert confidence == pytest.approx(1 - 2 * np.exp(-2.5))
    assert bounds.covering_excess_risk(**SETTING | {"dim": 1})[1] == 0
    with pytest.raises(ValueError, match="`n` >= 16"):
        bounds.covering_excess_risk(**SETTING | {"n": 15})


@pytest.mark.parametrize(("n", "dim"), [(400, 2), (400, 30), (10**10, 1000)])
def test_the_deviation_is_the_minimum_over_the_nets_radius(n, dim):
    eps = np.geomspace(1e-9, 1e3, 200_000)
    log_size = dim * np.log(1 + min(np.sqrt(dim), 2) * 3 / eps)
    wanted = np.min(np.sqrt((log_size + np.log(40)) / (2 * n)) + eps)
    found = bounds.covering_deviation(**SETTING | {"n": n, "dim": dim}, delta=0.05)
    assert found == pytest.approx(wanted, rel=1e-5)


def test_pac_bayes_known_answers():
    found = bounds.pac_bayes_kl(jnp.array([0.0, 0.1, 1.0]), 5.0, **TERMS)
    np.testing.assert_allclose(found, [0.0062252079, 0.13681968, 1], rtol=3e-6)
    assert bounds.pac_bayes_kl(0.1, np.inf, **TERMS) == 1
    assert (bounds.pac_bayes_kl(jnp.array([0.0, 0.5, 1.0]), 3e38, n=1, delta=0.05) == 1).all()


def test_pac_bayes_never_rounds_down():
    rng = np.random.default_rng(0)
    risk = np.float32(rng.random(1000) ** rng.choice([0.1, 1, 10], 1000))
    kl, n = np.float32(10 ** rng.uniform(-3, 3, 1000)), np.float32(10 ** rng.uniform(0, 9, 1000))
    wanted = np.vectorize(kl_inverse)(risk.astype(float), kl.astype(float), n.astype(float))
    found = np.asarray(bounds.pac_bayes_kl(risk, kl, n=n, delta=0.05), float)
    assert (found >= wanted).all()
    np.testing.assert_allclose(found, wanted, rtol=5e-6)


def test_pac_bayes_derivatives():
    gradient = jax.jit(jax.grad(lambda *point: bounds.pac_bayes_kl(*point, **TERMS), (0, 1)))
    wanted = optimize.approx_fprime([0.1, 5.0], lambda point: kl_inverse(*point), 1e-7)
    np.testing.assert_allclose(gradient(0.1, 5.0), wanted, rtol=1e-4)
    assert np.isfinite(gradient(0.0, 5.0)).all()
    assert gradient(1.0, 5.0) == gradient(0.1, np.inf) == (0, 0)
    assert np.isnan(gradient(1.5, 5.0)).all()


def test_for_one_model_the_bound_exceeds_the_exact_binomial_one():
    errors = np.arange(100)
    found = bounds.pac_bayes_kl(errors / 100, 0.0, n=100, delta=0.05)
    assert (stats.binom.cdf(errors, 100, np.asarray(found, float)) <= 0.05).all()


def test_certificates_fail_no_more_often_than_delta(solver):
    rng = np.random.default_rng(0)
    true_risks = rng.uniform(0.2, 0.3, 200)
    solution = solver(rng.binomial(100, true_risks, (1000, 200)) / 100, 0.003)
    certificate = bounds.certify(solution, n=100, delta=0.2, loss_bound=1.0, data_free_prior=True)
    population_risks = solution.expect(true_risks)
    assert np.mean(solution.expected_risk < population_risks) > 0.9
    assert np.mean(certificate.bound < population_risks) <= 0.2


def test_certify_scales_labels_and_checks():
    solution = jaxrer.type2(jnp.array([0.4, 2.0, jnp.nan]), 0.1, where=np.arange(3) < 2)
    certificate = bounds.certify(solution, **TERMS, loss_bound=4.0, data_free_prior=False)
    wanted = 4 * kl_inverse(float(solution.expected_risk) / 4, float(solution.kl_pq))
    assert wanted <= certificate.bound <= 1.0001 * wanted
    assert str(certificate).startswith("Estimate")
    with pytest.raises(ValueError, match=r"outside \[0, 1\]"):
        bounds.certify(solution, **TERMS, loss_bound=1.0, data_free_prior=True)
    with pytest.raises(ValueError, match="`delta` must be between"):
        bounds.certify(solution, n=10, delta=5.0, loss_bound=4.0, data_free_prior=True)


@pytest.mark.slow
def test_the_breast_cancer_certificate():
    found, test_errors = np.transpose(
        [guarantees.certificate(jaxrer.type1, seed) for seed in range(5)]
    )
    assert test_errors.mean() < found.mean() <= 0.11


@pytest.mark.parametrize("lam", [0.1, 1.0, 10.0])
def test_brackets_contain_the_closed_forms(lam):
    """For Q uniform on [0, 1] and L = θ."""
    gibbs = -lam * np.log(-lam * np.expm1(-1 / lam))
    normalizer = 1 / np.expm1(1 / lam)
    kl_qp = integrate.quad(lambda risk: np.log((normalizer + risk) / lam), 0, 1)[0]
    risks = nets.box(0.0, 1.0, 0.003)[:, 0]
    for solver, *values in [
        (jaxrer.type1, gibbs, -gibbs / lam, 0),
        (jaxrer.type2, lam - normalizer + lam * kl_qp, normalizer, 0),
    ]:
        found = bounds.bracket(solver(risks, lam), lipschitz=1.0, eps=0.003)
        for (low, high), value in zip(vars(found).values(), values, strict=True):
            assert low <= value <= high
        assert found.objective[1] - found.objective[0] < 0.00602


def test_a_traced_argument_out_of_its_domain_gives_no_bracket():
    solution = jaxrer.type1(jnp.array([0.1, 0.5]), 1.0)
    ends = jax.vmap(lambda slope: bounds.bracket(solution, lipschitz=slope, eps=0.1).objective)
    assert np.isnan(ends(jnp.array([1.0, -1.0]))).tolist() == [[False, True]] * 2
