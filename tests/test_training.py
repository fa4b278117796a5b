import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from jaxrer import Status
from tests.accuracy import assert_derivative
from tests.oracle import exact, exact_derivatives

RISKS = np.float32([0.5, 0.25, 2.0, 1.0])


def test_the_loss_is_the_objective_and_its_gradient_the_weights(solver):
    layer = functools.partial(jaxrer.regularize, solver=solver, favor="high")
    (loss, solution), gradient = jax.value_and_grad(layer, has_aux=True)(RISKS, 0.5)
    assert loss == pytest.approx(-exact(solver, -RISKS, 0.5)["objective"], rel=1e-6)
    np.testing.assert_allclose(gradient, solution.weights, rtol=1e-6)


@functools.cache
def within_budget(solver, favor="low"):
    def loss(risks, budget):
        return jaxrer.regularize(risks, budget=budget, solver=solver, favor=favor)

    return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))


@pytest.mark.parametrize(
    ("solver", "favor"), [(jaxrer.type1, "low"), (jaxrer.type2, "low"), (jaxrer.type2, "high")]
)
def test_a_budget_binds_and_the_gradient_is_the_weights(solver, favor):
    sign = 1 if favor == "low" else -1
    for budget in (1e-8, 1e-3, 0.3, 1.3, *([20.0] if solver is jaxrer.type2 else [])):
        (loss, solution), (d_risks, d_budget) = within_budget(solver, favor)(RISKS, budget)
        answer = exact(solver, sign * RISKS, solution.lam)
        assert answer["kl_pq" if solver is jaxrer.type1 else "kl_qp"] == pytest.approx(budget, 1e-4)
        assert loss == pytest.approx(sign * answer["expected_risk"], rel=1e-5)
        np.testing.assert_allclose(d_risks, answer["weights"], atol=1e-5)
        assert d_budget == pytest.approx(-sign * float(solution.lam), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "options"), [(jaxrer.type1, {"favor": "high"}), (jaxrer.type2, {"outside_risk": 0})]
)
def test_the_loss_within_a_budget_has_the_derivatives_of_the_expected_risk(solver, options):
    def both(flat):
        loss, solution = jaxrer.regularize(
            flat[1:5], budget=flat[0], solver=solver, log_q=flat[5:], **options
        )
        return jnp.stack([loss, solution.expected_risk])

    derivatives = jax.jit(jax.jacfwd(lambda flat: (jax.jacfwd(both)(flat),) * 2, has_aux=True))
    for budget in (0.05, 1.0):
        for found, wanted in derivatives(np.float32([budget, *RISKS, 0, -1, 0.5, 0])):
            assert_derivative(found, np.asarray(wanted))


def test_the_limits_of_a_budget(solver):
    tied = np.float32([1, 3, 1, 2])
    for risks, budget, lam, weights in [
        (tied, 1e3, 0, [0.5, 0, 0.5, 0]),
        (tied, np.inf, 0, [0.5, 0, 0.5, 0]),
        (np.float32([2, 2, 2, 2]), 0.1, 0, [0.25] * 4),
        (tied, 0.0, np.inf, [0.25] * 4),
    ]:
        (loss, solution), (d_risks, d_budget) = within_budget(solver)(risks, budget)
        assert solution.ok
        assert solution.lam == lam
        assert d_budget == 0
        np.testing.assert_allclose([loss, solution.objective], risks @ weights, rtol=1e-6)
        np.testing.assert_allclose([solution.weights, d_risks], [weights] * 2, rtol=1e-6)


def test_a_bad_batch_or_a_bad_traced_budget_gives_nan(solver):
    for risks, budget, status in [
        (np.float32([0, np.nan, 1, 2]), 0.1, Status.BAD_RISK),
        (RISKS, -1.0, Status.OUT_OF_REACH),
        (RISKS, np.nan, Status.OUT_OF_REACH),
    ]:
        (loss, solution), gradients = within_budget(solver)(risks, budget)
        assert solution.status == status
        assert np.isnan(np.hstack([loss, *gradients])).all()


@pytest.mark.parametrize(("solver", "lam"), [(jaxrer.type1, 7.1394769), (jaxrer.type2, 4.3378246)])
def test_known_answers_and_a_target_out_of_reach(solver, lam):
    risks = jnp.array([0.0, 0.0, 0.0, 9.0])
    solution = jax.vmap(lambda ess: jaxrer.calibrate(risks, solver=solver, ess=ess))(
        jnp.array([3.5, 2.0, 5.0])
    )
    assert solution.lam[0] == pytest.approx(lam, rel=1e-5)
    assert solution.status.tolist() == [Status.OK] + [Status.OUT_OF_REACH] * 2
    assert np.isnan(solution.weights[1:]).all()
    with pytest.raises(ValueError, match="no λ meets the target"):
        solution.check()


def test_a_batch_meets_its_expected_risks_at_any_scale(solver):
    rng = np.random.default_rng(0)
    scales = np.float32(10.0 ** np.arange(-12, 13, 3))[:, None]
    risks, log_q = (
        np.float32(rng.lognormal(0, 2, (9, 50))) * scales,
        np.float32(rng.normal(size=50)),
    )
    wanted = solver(risks, scales[:, 0], log_q=log_q).expected_risk
    found = jaxrer.calibrate(risks, solver=solver, expected_risk=wanted, log_q=log_q)
    np.testing.assert_allclose(found.lam, scales[:, 0], rtol=1e-4)


def test_lam_has_implicit_first_and_second_derivatives():
    """Differentiates ess(λ(x), x) = target twice, with the oracle's partial derivatives."""

    def lam(risks):
        return jaxrer.calibrate(risks, solver=jaxrer.type1, ess=3.0).lam

    def gradient(risks):
        value, first = jax.value_and_grad(lam)(risks)
        return first, (value, first)

    second, (value, first) = jax.jit(jax.jacfwd(gradient, has_aux=True))(RISKS)
    d_ess, dd_ess = (
        order["ess"] for order in exact_derivatives(jaxrer.type1, risks=RISKS, lam=value)
    )
    along = np.vstack([-d_ess[1:] / d_ess[0], np.eye(4)])
    assert_derivative(first, along[0])
    assert_derivative(second, -along.T @ dd_ess @ along / d_ess[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxrer.regularize(RISKS), TypeError, "exactly one"),
        (lambda: jaxrer.regularize(RISKS, 1.0, budget=1.0), TypeError, "exactly one"),
        (lambda: jaxrer.regularize(RISKS[:, None], 1.0), ValueError, r"1-D.*\(4, 1\)"),
        (lambda: jaxrer.regularize(RISKS, budget=-1), ValueError, "0 or more"),
        (lambda: jaxrer.calibrate(RISKS, ess=2, divergence=1), TypeError, "exactly one"),
        (lambda: jaxrer.calibrate(RISKS, ess=2, log_q=RISKS), ValueError, "not monotone"),
        (lambda: jaxrer.calibrate(RISKS, ess=2, outside_risk=0), ValueError, "not monotone"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_calibrating_and_sampling_need_no_implicit_promotion():
    risks = np.linspace(0, 1, 50, dtype=np.float32)
    with jax.numpy_dtype_promotion("strict"):
        solution = jaxrer.calibrate(risks, ess=10.0)
        indices = solution.sample(jax.random.key(0), 5)
    assert solution.ess == pytest.approx(10, rel=1e-4)
    np.testing.assert_array_equal(indices, solution.sample(jax.random.key(0), 5))
