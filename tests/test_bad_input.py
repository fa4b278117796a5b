"""The bad-input table."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from jaxrer import Status, _type2
from tests.accuracy import assert_derivative
from tests.oracle import SCALARS, exact, exact_derivatives

NAN, INF = np.nan, np.inf
RISKS = np.float32([0.5, 0.25, 2.0, 1.0])
OUTPUTS = (*SCALARS, "min_risk", "weights")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(({"lam": lam}, ValueError, "`lam` must be finite and") for lam in (0, -1.0, NAN, INF)),
        ({"lam": np.float64(1e-50)}, ValueError, "1e-50.*between"),
        ({"lam": 1e38}, ValueError, "between"),
        ({"lam": np.ones(4)}, ValueError, r"`lam`.*\(4,\).*path"),
        ({"risks": np.ones((2, 3, 4)), "lam": np.ones(3)}, ValueError, r"batch shape \(2, 3\)"),
        ({"lam": "one"}, TypeError, "`lam` must hold real"),
        ({"lam": None}, TypeError, "`lam` must hold real"),
        ({"risks": 1.0}, ValueError, "`risks` is a scalar"),
        ({"risks": np.ones((2, 0))}, ValueError, "empty sample axis"),
        ({"risks": RISKS * 1j}, TypeError, "`risks`.*complex"),
        ({"risks": {"a": RISKS}}, TypeError, "`risks` must hold real"),
        ({"risks": jax.random.split(jax.random.key(0))}, TypeError, "`risks` must hold real"),
        ({"risks": [[1.0], [1.0, 2.0]]}, ValueError, "`risks` must be a rectangular"),
        ({"log_q": np.ones(3)}, ValueError, r"`log_q` has shape \(3,\)"),
        ({"log_q": RISKS > 0}, TypeError, "mask as `where`"),
        ({"where": RISKS}, TypeError, "`where` must be boolean"),
        ({"where": np.ones((2, 4), bool)}, ValueError, "`where` has shape"),
        ({"favor": "best"}, ValueError, "`favor`.*'best'"),
        ({"axis": 1}, ValueError, "`axis` is 1"),
        ({"axis": (0,)}, TypeError, "`axis` must be one integer"),
    ],
)
def test_wrong_arguments_are_refused_at_once(solver, arguments, error, message):
    with pytest.raises(error, match=message):
        solver(**{"risks": RISKS, "lam": 1.0} | arguments)


def test_a_misshapen_outside_risk_is_refused():
    with pytest.raises(ValueError, match="`outside_risk` must be a scalar"):
        jaxrer.type2(RISKS, 1.0, outside_risk=RISKS)


@functools.cache
def examiner(solver):
    """For a batch: the solution, and each output with the gradients of its sum."""

    def examine(risks, lam, log_q, where):
        def output(name, *inputs):
            value = getattr(solver(*inputs[:2], log_q=inputs[2], where=where), name)
            return jnp.sum(value**2 if name == "weights" else value), value

        def by_name(name):
            return jax.grad(functools.partial(output, name), (0, 1, 2), has_aux=True)

        results = {name: by_name(name)(risks, lam, log_q) for name in OUTPUTS}
        return solver(risks, lam, log_q=log_q, where=where), results

    return jax.jit(examine)


def examine_second_row(solver, **changes):
    """Solves two rows, of which only the second is changed."""
    good = {"risks": RISKS, "lam": 0.5, "log_q": np.zeros(4), "where": np.ones(4, bool)}
    return examiner(solver)(*(jnp.array([good[k], (good | changes)[k]]) for k in good))


def row(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def test_a_bad_row_is_nan_and_leaves_the_others_alone(solver):
    good_solution, good = examine_second_row(solver)
    for changes, status, message in [
        ({"risks": [0, NAN, 1, 2]}, Status.BAD_RISK, "risk is NaN"),
        ({"risks": [0, -INF, 1, 2]}, Status.BAD_RISK, "favoured side"),
        ({"risks": [INF] * 4}, Status.ALL_INFINITE, "every risk is infinite"),
        ({"log_q": [0, NAN, 0, 0]}, Status.BAD_LOG_Q, "`log_q` holds"),
        ({"log_q": [0, INF, 0, 0]}, Status.BAD_LOG_Q, "`log_q` holds"),
        *(({"lam": lam}, Status.BAD_LAM, "`lam`") for lam in (0.0, -1.0, NAN, INF)),
    ]:
        solution, results = examine_second_row(solver, **changes)
        assert solution.status.tolist() == [Status.OK, status]
        assert solution.ok.tolist() == [True, False]
        assert solution.steps[0] == good_solution.steps[0]
        assert solution.steps[1] <= 1
        chex.assert_trees_all_equal(row(results, 0), row(good, 0))
        for name, (gradients, value) in row(results, 1).items():
            checked = gradients[:1] if name == "min_risk" else gradients
            assert np.isnan(np.hstack([value, *checked])).all(), (changes, name)
        with pytest.raises(ValueError, match=rf"1 of 2 rows, first at \[1\].*{message}"):
            solution.check()


def test_an_empty_row_can_be_masked_afterwards(solver):
    _, good = examine_second_row(solver)
    for changes in ({"where": [False] * 4}, {"log_q": [-INF] * 4, "lam": NAN}):
        solution, results = examine_second_row(solver, risks=[NAN, 0, INF, 1], **changes)
        assert solution.status.tolist() == [Status.OK, Status.EMPTY]
        assert solution.steps[1] == 0
        chex.assert_trees_all_equal(row(results, 0), row(good, 0))
        for name, (gradients, value) in row(results, 1).items():
            np.testing.assert_array_equal(value, 0 if name == "weights" else NAN, name)
            np.testing.assert_array_equal(np.hstack(gradients), 0, name)


def test_a_removed_model_changes_no_value_and_no_gradient(solver):
    for removal in ({"where": [True, True, False, True]}, {"log_q": [0, 0, -INF, 0]}):
        solution, wanted = examine_second_row(solver, **removal)
        answer = exact(solver, RISKS[[0, 1, 3]], 0.5)
        np.testing.assert_allclose(solution.weights[1], np.insert(answer["weights"], 2, 0), 1e-6)
        for name in SCALARS:
            np.testing.assert_allclose(getattr(solution, name)[1], answer[name], rtol=1e-5)
        for risk in (-1e4, INF, -INF, NAN):
            changes = {"risks": [0.5, 0.25, risk, 1.0], "log_q": [0, 0, risk, 0]} | removal
            _, results = examine_second_row(solver, **changes)
            chex.assert_trees_all_equal(results, wanted)
            assert all(gradients[0][1, 2] == 0 for gradients, _ in results.values())


def test_an_infinite_risk_gives_finite_and_right_gradients(solver):
    risks = [0.5, 0.25, INF, 1.0]
    _, results = examine_second_row(solver, risks=risks)
    wanted, _ = exact_derivatives(solver, risks=risks, lam=0.5, log_q=np.zeros(4))
    for name, ((d_risks, d_lam, d_log_q), value) in row(results, 1).items():
        gradient = np.hstack([d_lam, d_log_q, d_risks])
        assert np.isfinite(gradient).all(), name
        if name in SCALARS and np.isfinite(value):
            assert_derivative(gradient, wanted[name], name)


@pytest.mark.slow
def test_second_derivatives_survive_infinite_removed_and_empty(solver):
    risks = jnp.array([[0.0, 1.0, INF], [0.0, 1.0, NAN], [NAN, NAN, NAN], [0.0, 1.0, NAN]])
    where = ~jnp.isnan(risks).at[3].set(False)

    def loss(risks, lam):
        solution = solver(risks, lam, where=where)
        total = solution.objective + solution.ess + solution.kl_pq + solution.weights[:, 0]
        return jnp.where(solution.status != Status.EMPTY, total, 0).sum()

    for outer in (jax.jacfwd, jax.jacrev):
        blocks = jax.jit(outer(jax.grad(loss, (0, 1)), (0, 1)))(risks, jnp.ones(4))
        (by_risks, _), (_, by_lam) = blocks
        assert np.isfinite(by_risks[:3, :, :3]).all()
        assert np.isfinite(np.diag(by_lam)[:3]).all()
        np.testing.assert_array_equal(by_risks[2, :, 2], 0)
        assert np.isnan(by_risks[3, :, 3]).all()


def test_a_zero_tangent_at_an_infinite_risk_gives_no_nan(solver):
    def outputs(risks, lam):
        solution = solver(risks, lam)
        return [getattr(solution, name) for name in (*OUTPUTS, "log_weights")]

    point, direction = (jnp.array([0.0, 3.0, INF]), 2.0), (jnp.array([1.0, 0.0, 0.0]), 0.0)
    _, tangents = jax.jit(lambda: jax.jvp(outputs, point, direction))()
    assert np.isfinite(np.hstack(tangents)).all()
    assert tangents[0] == pytest.approx(solver(*point).weights[0])


def test_an_infinite_risk_counts_even_if_its_reference_weight_underflows():
    solution = jaxrer.type2(np.float32([0, 1, INF]), 1.0, log_q=np.float32([0, 0, -200]))
    assert solution.ok
    assert solution.objective == solution.kl_qp == INF


@pytest.mark.parametrize("name", ["risks", "log_q"])
def test_one_nan_among_a_million_is_reported(solver, name):
    clean = np.float32(np.random.default_rng(0).random(10**6))
    for place in (0, 123_457, 10**6 - 1):
        spoilt = clean.copy()
        spoilt[place] = NAN
        solution = solver(**{"risks": clean, "lam": 0.3, name: spoilt})
        assert solution.status == (Status.BAD_RISK if name == "risks" else Status.BAD_LOG_Q)
        assert np.isnan(solution.objective)


@pytest.mark.parametrize("option", [None, "where", "log_q"])
@pytest.mark.parametrize("size", [3000, pytest.param(70_000, marks=pytest.mark.slow)])
def test_nan_is_named_also_when_no_risk_is_finite(solver, size, option):
    risks = np.full((3, size), INF, np.float32)
    risks[0], risks[1, -1] = NAN, NAN
    options = {"where": np.arange(size) > 0, "log_q": np.linspace(-50, 0, size)}
    solution = solver(risks, 1.0, **{name: options[name] for name in options if name == option})
    assert solution.status.tolist() == [Status.BAD_RISK] * 2 + [Status.ALL_INFINITE]
    assert np.isnan(solution.weights).all()
    assert solution.steps.max() <= 1


def test_a_bad_outside_risk_fails_its_row_and_an_infinite_one_is_no_model():
    solution = jaxrer.type2(np.tile(RISKS, (3, 1)), 0.5, outside_risk=np.array([NAN, -INF, INF]))
    assert solution.status.tolist() == [Status.BAD_OUTSIDE_RISK] * 2 + [Status.OK]
    assert solution.objective[2] == pytest.approx(jaxrer.type2(RISKS, 0.5).objective)


def test_running_out_of_steps_is_reported(monkeypatch):
    monkeypatch.setattr(_type2, "_MAX_STEPS", 1)
    # No other test has this shape, so no compiled solver is shared.
    solution = jaxrer.type2(jnp.linspace(0, 1, 777).reshape(1, 1, 1, -1) ** 0.3, 0.6)
    assert solution.status == Status.NO_CONVERGENCE
    assert np.isnan(solution.objective)
    assert np.isnan(solution.weights).all()


def test_check_returns_the_solution_and_refuses_tracers(solver):
    solution = solver(RISKS, 1.0)
    assert solution.check() is solution
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(lambda risks: solver(risks, 1.0).check())(RISKS)


def test_weights_alone_mark_the_bad_rows_of_a_large_batch(solver):
    risks = np.ones((4000, 32), np.float32)
    risks[0, 7], risks[1, 7], risks[2], risks[3, :16] = NAN, -INF, INF, INF
    lam = np.where(np.arange(4000) == 4, -1.0, 1.0)
    weights = jax.jit(lambda *args: solver(*args).weights)(risks, lam)
    assert np.isnan(weights[np.array([0, 1, 2, 4])]).all()
    np.testing.assert_allclose(weights[3], np.repeat([0, 1 / 16], 16), rtol=1e-6)
    np.testing.assert_allclose(weights[5:], 1 / 32, rtol=1e-6)
