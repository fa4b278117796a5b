"""Tempering and diagnostics, on problems with closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from benchmarks import trust

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
NORM_PROBLEM = trust.squared_norm, jaxrer.Gaussian(jnp.zeros(10), 1.0), jnp.zeros(1)


def test_the_diabetes_problem():
    problem = trust.diabetes_problem()
    runs = [
        jaxrer.temper(key, *problem, min_lam=1e-3, progress=False)
        for key in jax.random.split(KEY, 5)
    ]
    errors = np.mean([trust.diabetes_errors(particles) for particles in runs], 0)
    assert (np.abs(errors) < [0.002, 0.1, 0.005]).all()

    risks = jaxrer.sample_risks(KEY, *problem, num_samples=10**5)
    diagnostics = jaxrer.diagnose(jaxrer.type2(risks, 1.0))
    assert not diagnostics.reliable
    assert "`outside_risk`" in str(diagnostics)
    assert diagnostics.critical_lam == pytest.approx(6.966, rel=0.2)


def test_smooth_tempering_and_its_diagnostics(capsys):
    particles = jaxrer.temper(KEY, *NORM_PROBLEM, min_lam=0.01, smooth=True)
    assert "λ = 0.01" in capsys.readouterr().err

    def diagnosed(solver, lam, **options):
        solution = solver(particles.risks, lam, log_q=particles.log_q, **options)
        return solution, jaxrer.diagnose(solution, source=particles)

    solution, diagnostics = diagnosed(jaxrer.type1, 0.01)
    assert diagnostics.reliable
    error = solution.objective - trust.chi_square_objective(jaxrer.type1, 10, 0.01)
    assert abs(error) < 3 * diagnostics.objective_se < 0.01
    np.testing.assert_allclose(solution.expect(particles.models**2), 1 / 201, rtol=0.15)
    assert "Lower `min_lam`" in str(diagnosed(jaxrer.type1, 0.001)[1])
    assert "`outside_risk`" in str(diagnosed(jaxrer.type2, 0.1)[1])
    assert diagnosed(jaxrer.type2, 0.1, outside_risk=0.0)[1].reliable
    with pytest.raises(ValueError, match="`source` must be"):
        jaxrer.diagnose(solution)
    with pytest.warns(RuntimeWarning, match="did not reach min_lam=0.01.*`max_stages`"):
        stopped = jaxrer.temper(KEY, *NORM_PROBLEM, min_lam=0.01, smooth=True, max_stages=2)
    assert stopped.min_lam == particles.lams[2]


def test_zero_one_loss_on_a_pytree_with_ruled_out_models():
    def loss(model, index):
        return jnp.where(model["b"] < -1, jnp.inf, model["w"][index] < 0)

    reference = jaxrer.Gaussian({"w": jnp.zeros(20), "b": 0.0}, 1.0)
    particles = jaxrer.temper(KEY, loss, reference, jnp.arange(20), min_lam=1e-3, progress=False)
    for lam in (1e-3, 0.05):
        log_z = 20 * np.log((1 + np.exp(-1 / (20 * lam))) / 2) + np.log(0.8413)
        solution = jaxrer.type1(particles.risks, lam, log_q=particles.log_q)
        assert solution.normalizer == pytest.approx(log_z, abs=0.4)


@pytest.mark.parametrize("dim", [1, 2])
def test_easy_problems_are_reliable_and_their_intervals_cover(solver, dim):
    solution = solver(np.random.default_rng(dim).chisquare(dim, (200, 10**4)), 1.0)
    diagnostics = jaxrer.diagnose(solution)
    assert diagnostics.reliable.mean() >= 0.9
    errors = np.abs(solution.objective - trust.chi_square_objective(solver, dim, 1.0))
    assert 0.9 <= np.mean((errors <= 1.96 * diagnostics.objective_se)[diagnostics.reliable]) <= 0.99
    for name in ("normalizer", "expected_risk"):
        standard_error = getattr(diagnostics, f"{name}_se").mean()
        assert standard_error == pytest.approx(float(getattr(solution, name).std()), rel=0.15)


def test_type_2_is_not_trusted_where_unseen_models_would_take_mass():
    """The weights are even, yet λ is below λ_c = 28."""
    solution = jaxrer.type2(np.random.default_rng(0).chisquare(30, 10**4), 24.0)
    assert solution.ess > 5000
    assert "better than any sampled" in str(jaxrer.diagnose(solution))


def test_a_failed_row_is_not_reliable():
    risks = np.random.default_rng(0).random((2, 10**4))
    risks[1, 0] = np.nan
    diagnostics = jaxrer.diagnose(jaxrer.type1(risks, 1.0))
    assert diagnostics.reliable.tolist() == [True, False]
    assert "1 of 2 rows, first [1]" in str(diagnostics)
