"""`Solution` as users hold it: batched, mapped, compiled and stored."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from tests.oracle import SCALARS

RNG = np.random.default_rng(0)
RISKS, LOG_Q = np.float32(RNG.random((3, 2, 21))), np.float32(RNG.normal(size=21))
KEY = jax.random.key(0)


def fields(solution):
    return {name: getattr(solution, name) for name in (*SCALARS, "lam", "min_risk", "weights")}


def test_a_batch_is_its_rows(solver):
    lam = np.float32([[0.1], [1.0], [10.0]])
    batch = fields(solver(RISKS, lam, log_q=LOG_Q))
    for i, j in np.ndindex(3, 2):
        single = fields(solver(RISKS[i, j], lam[i, 0], log_q=LOG_Q))
        chex.assert_trees_all_close({k: v[i, j] for k, v in batch.items()}, single, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, -2])
def test_any_axis_can_hold_the_sample(solver, axis):
    wanted = fields(solver(RISKS, 0.3, log_q=LOG_Q))
    wanted["weights"] = np.moveaxis(wanted["weights"], -1, axis)
    solution = solver(np.moveaxis(RISKS, -1, axis), 0.3, log_q=LOG_Q, axis=axis)
    chex.assert_trees_all_close(fields(solution), wanted, rtol=1e-5)


def test_a_solution_out_of_vmap_works_like_a_batched_one(solver):
    risks = RISKS.transpose(0, 2, 1)
    mapped = jax.vmap(lambda risks: solver(risks, 0.3, log_q=LOG_Q, axis=0))(risks)
    batched = solver(risks, 0.3, log_q=LOG_Q, axis=1)

    def uses(solution):
        methods = solution.expect(risks), solution.density_ratio(risks), solution.sample(KEY, 5)
        return fields(solution.check()), methods

    chex.assert_trees_all_close(uses(mapped), uses(batched), rtol=1e-5)


def test_favoring_high_risks_mirrors_the_problem(solver):
    risks = RISKS[0, 0].copy()
    risks[3] = -np.inf
    options = {"outside_risk": 1.1} if solver is jaxrer.type2 else {}
    high = solver(risks, 0.3, favor="high", **options)
    low = solver(-risks, 0.3, **{name: -value for name, value in options.items()})
    mirrored = fields(low) | {
        k: -fields(low)[k] for k in ("objective", "expected_risk", "min_risk")
    }
    chex.assert_trees_all_close(fields(high), mirrored, rtol=1e-6)
    np.testing.assert_allclose(high.density_ratio(risks), 21 * high.weights, rtol=1e-5)
    assert not solver(-risks, 0.3, favor="high").ok


def test_the_worst_case_falls_as_lam_rises(solver):
    def objective(risks, lam):
        return solver(risks, lam, log_q=LOG_Q, favor="high").objective

    d_risks, d_lam = jax.grad(objective, (0, 1))(RISKS[0, 0], 0.3)
    solution = solver(RISKS[0, 0], 0.3, log_q=LOG_Q, favor="high")
    np.testing.assert_allclose(d_risks, solution.weights, rtol=1e-6)
    np.testing.assert_allclose(d_lam, -solution.divergence, rtol=1e-6)


def test_log_weights_do_not_underflow():
    solution = jaxrer.type1([0.0, 1.0, np.inf, 0.0], 1e-3, where=np.array([1, 1, 1, 0], bool))
    np.testing.assert_allclose(solution.log_weights, [0, -1000, -np.inf, -np.inf], atol=1e-4)


def test_the_density_ratio_extends_to_new_models_up_to_the_pole():
    risks = jnp.array([0.0, 3.0])
    gibbs, reverse = jaxrer.type1(risks, 2.0), jaxrer.type2(risks, 2.0)
    new = np.float32([-2.0, -1.0, 10.0, np.inf])
    np.testing.assert_allclose(gibbs.density_ratio(new), np.exp(-gibbs.normalizer - new / 2), 1e-6)
    wanted = np.where(new > -reverse.normalizer, 2 / (reverse.normalizer + new), np.nan)
    np.testing.assert_allclose(reverse.density_ratio(new), wanted, rtol=1e-5)


def test_an_infinite_risk_has_no_density_even_if_the_best_ratio_overflows(solver):
    def ratio(lam):
        solution = solver(np.float32([0, 200]), lam, log_q=np.float32([-150, 0]))
        return solution.density_ratio(np.inf), solution.log_density_ratio(np.inf)

    np.testing.assert_array_equal(ratio(1.0), [0, -np.inf])
    assert jax.grad(lambda lam: ratio(lam)[0])(1.0) == 0


def test_the_density_ratio_of_a_batch(solver):
    solution = solver(RISKS, 0.3)
    chex.assert_shape(solution.density_ratio(0.5), (3, 2))
    chex.assert_shape(solution.density_ratio(np.ones(7)), (3, 2, 7))
    with pytest.raises(ValueError, match="batch shape"):
        solution.density_ratio(np.ones((3, 7)))


def test_expect_takes_shared_models_and_values_for_each_row(solver):
    where = np.arange(21) > 0
    solution = solver(RISKS, 0.3, where=where)
    models = np.float32(RNG.normal(size=(21, 5)))
    wanted = np.asarray(solution.weights) @ models
    models[0] = np.nan
    found = solution.expect({"models": models, "risks": RISKS})
    np.testing.assert_allclose(found["models"], wanted, atol=1e-6)
    np.testing.assert_allclose(found["risks"], solution.expected_risk, rtol=1e-6)
    with pytest.raises(ValueError, match=r"`values`.*\(20,\)"):
        solution.expect(np.ones(20))


def test_an_outside_model_needs_a_value_and_has_no_index():
    solution = jaxrer.type2(jnp.array([1.0, 2.0]), 0.5, outside_risk=0.0)
    assert solution.expect(jnp.array([4.0, 8.0]), outside_value=16.0) == pytest.approx(12)
    with pytest.raises(ValueError, match="outside_value"):
        solution.expect(jnp.ones(2))
    with pytest.raises(ValueError, match="no index"):
        solution.sample(KEY, 1)


def test_sample_follows_the_weights(solver):
    where = np.stack([np.arange(21) % 4 > 0, np.zeros(21, bool)])
    solution = solver(RISKS[0], 0.5, where=where)
    indices, of_empty_row = solution.sample(KEY, 100_000)
    shares = np.bincount(indices, minlength=21) / 100_000
    np.testing.assert_allclose(shares, solution.weights[0], atol=4 * np.sqrt(0.25 / 100_000))
    assert (shares[::4] == 0).all()
    assert (of_empty_row == -1).all()


def test_sample_reaches_models_that_a_cumulative_sum_would_skip():
    risks = jnp.ones(2**22).at[0].set(0)
    indices = np.asarray(jaxrer.type2(risks, 0.01).sample(KEY, 200_000))
    light = indices[indices > 0]
    assert len(light) == pytest.approx(2000, abs=200)
    assert len(set(light % 64)) == 64


def test_sample_follows_the_weights_through_a_deep_tree():
    risks, draws = np.float32(RNG.random(3001)), 2_000_000
    solution = jaxrer.type1(risks, 0.5, where=risks > 0.3)
    counts = np.bincount(solution.sample(KEY, draws), minlength=len(risks))
    assert not counts[risks <= 0.3].any()
    wanted = draws * np.asarray(solution.weights)[risks > 0.3]
    chi_square = np.mean((counts[risks > 0.3] - wanted) ** 2 / wanted)
    assert chi_square == pytest.approx(1, abs=4 * np.sqrt(2 / len(wanted)))


def test_sample_from_one_model():
    np.testing.assert_array_equal(jaxrer.type2(jnp.ones(1), 1.0).sample(KEY, 3), [0, 0, 0])


def test_a_new_lam_does_not_recompile(solver, caplog):
    def use(lam):
        return fields(solver(RISKS[0, 0], lam))

    use(1.0)
    with jax.log_compiles():
        for lam in (2.0, 3, np.float32(0.1), np.array(0.2)):
            use(lam)
    assert not caplog.records


def test_a_solution_is_frozen_readable_and_can_be_pickled(solver):
    solution = solver(RISKS[0, 0], 0.5)
    assert "lam=0.5, objective=0." in repr(solution)
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(lambda: solution))
    chex.assert_trees_all_equal(fields(pickle.loads(pickle.dumps(solution))), fields(solution))
    assert repr(jax.device_get(solution)) == repr(solution)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solution.lam = 1.0
