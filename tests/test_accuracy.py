"""The accuracy table, on exact answers and on seeded problems."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from benchmarks import inputs, reference
from tests.accuracy import assert_derivative, assert_meets_table
from tests.oracle import SCALARS, exact

CASES = [
    pytest.param(getattr(jaxrer, name), case["input"], case[name], id=f"{name}, {case['name']}")
    for case in json.loads(Path(__file__).with_name("cases.json").read_text())
    for name in ("type1", "type2")
    if name in case
]


def arrays(values, dtype):
    return {name: np.array(value, dtype) for name, value in values.items() if name != "derivatives"}


def check(solver, solution, answer, risks, lam, log_q=None, outside_risk=None):
    assert_meets_table(
        solution,
        answer,
        lam=float(lam),
        min_risk=float(risks.min()),
        is_type1=solver is jaxrer.type1,
        log_q_span=0.0 if log_q is None else np.ptp(log_q),
    )


@pytest.mark.parametrize(("solver", "given", "answer"), CASES)
def test_exact_answers_in_float32(solver, given, answer):
    given, answer = arrays(given, np.float32), arrays(answer, float)
    solution = solver(**given)
    check(solver, solution, answer, **given)
    np.testing.assert_allclose(solution.weights, answer["weights"], rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize(("solver", "given", "answer"), CASES)
def test_exact_answers_in_float64(solver, given, answer):
    with jax.enable_x64():
        solution = solver(**arrays(given, float))
        for name, wanted in arrays(answer, float).items():
            value = getattr(solution, name)
            assert value.dtype == np.float64
            np.testing.assert_allclose(value, wanted, rtol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("solver", "given", "answer"), [case for case in CASES if "derivatives" in case.values[2]]
)
def test_exact_derivatives(solver, given, answer):
    given = arrays(given, np.float32)

    def outputs(lam, first_risk):
        risks = jnp.asarray(given["risks"]).at[0].set(first_risk)
        solution = solver(**given | {"risks": risks, "lam": lam})
        return solution.objective, solution.normalizer, solution.weights[0]

    point = given["lam"], given["risks"][0]
    first = jax.jit(jax.jacfwd(outputs, (0, 1)))(*point)
    second = jax.jit(jax.jacfwd(jax.jacfwd(outputs, (0, 1)), (0, 1)))(*point)
    found = {
        "d objective / d lam": first[0][0],
        "d2 objective / d lam2": second[0][0][0],
        "d normalizer / d lam": first[1][0],
        "d2 normalizer / d lam2": second[1][0][0],
        "d weights[0] / d risks[0]": first[2][1],
        "d2 weights[0] / d risks[0]2": second[2][1][1],
    }
    for name, wanted in answer["derivatives"].items():
        assert_derivative(found[name], wanted, name)


def random_problem(rng, size, weighted):
    risks = [
        rng.normal(size=size),
        np.exp(4 * rng.normal(size=size)),
        rng.permutation(np.arange(size) % 3) / 7,
        2.0 ** -rng.permutation(40)[:size],
    ][rng.integers(4)]
    risks = np.float32((risks + rng.choice([0, 0, 5])) * 10.0 ** rng.integers(-4, 5))
    lam = np.float32(max(np.ptp(risks), 1e-6) * 10 ** rng.uniform(-9, 9))
    problem = {"risks": risks, "lam": lam}
    if weighted:
        log_q = -rng.choice([3, 30, 400]) * rng.random(size)
        # As in a tempered sample, the best models are often the lightest.
        log_q = np.sort(log_q)[risks.argsort().argsort()] if rng.random() < 0.5 else log_q
        problem["log_q"] = np.float32(log_q + rng.choice([0, 300]))
    return problem


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [3, 37])
def test_seeded_problems_against_the_oracle(solver, size, weighted):
    rng = np.random.default_rng(size)
    for _ in range(60):
        problem = random_problem(rng, size, weighted)
        check(solver, solver(**problem), exact(solver, **problem), **problem)


def test_no_divergence_if_a_poor_model_holds_all_of_q_and_p():
    rng = np.random.default_rng(0)
    for _ in range(100):
        risks, lam = np.float32([0, rng.uniform(1, 2)]), np.float32(rng.uniform(0.01, 0.05))
        solution = jaxrer.type1(risks, lam, log_q=np.float32([-300, 0]))
        assert max(solution.kl_pq, solution.kl_qp) <= 1e-12


def test_seeded_problems_with_an_outside_model():
    rng = np.random.default_rng(1)
    for _ in range(150):
        problem = random_problem(rng, 3, weighted=True)
        drop = problem["lam"] * rng.choice([-1, 0, 1e-3, 0.5, 0.999, 1.5, 1e6])
        problem["outside_risk"] = np.float32(problem["risks"].min() - drop)
        check(jaxrer.type2, jaxrer.type2(**problem), exact(jaxrer.type2, **problem), **problem)


@pytest.mark.parametrize("drop", [1e-36, 1e-28, 1e-20, 1e20, 1e36])
@pytest.mark.parametrize("log_best", [-200, -64, 0])
def test_an_outside_model_at_any_distance_from_a_best_model_of_any_mass(drop, log_best):
    problem = {"risks": [0, 1, 2], "lam": 1, "log_q": [log_best, 0, 0], "outside_risk": -drop}
    problem = arrays(problem, np.float32)
    check(jaxrer.type2, jaxrer.type2(**problem), exact(jaxrer.type2, **problem), **problem)


@pytest.mark.parametrize(
    "size", [pytest.param(2**26, marks=pytest.mark.slow), 1_000_003, 9001, 999]
)
def test_large_samples_at_every_scale_of_lam(solver, size):
    """Repeated risks have an exact answer, and their rounding errors do not average out."""
    values = np.float32([0.1, 0.3, 0.7, 1.1])
    counts = np.array([1, size // 7, size // 3, size - 1 - size // 7 - size // 3])
    risks = jnp.repeat(values, counts, total_repeat_length=size)
    for lam in np.float32([1e-9, 1e-2, 0.6, 1e9]):
        answer = exact(solver, values, lam, log_q=np.log(counts))
        answer["weights"] /= counts
        answer["ess"] = 1 / np.sum(counts * answer["weights"] ** 2)
        answer["weights"] = np.repeat(answer["weights"], counts)
        check(solver, solver(risks, lam), answer, values, lam)


def test_a_large_type2_objective_where_products_overflow_underflow_or_round_to_one():
    rng, size = np.random.default_rng(0), 2**16 + 21
    values = np.float32([0, 0.3, 0.7, 900])
    objective = jax.jit(lambda x, lam: jaxrer.type2(x, lam, where=x >= 0).objective)
    for shares in ([0.001, 0.5, 0.4, 0.05], [0.9, 0.05, 0.01, 0.001], [0.01, 0.01, 0.01, 0.9]):
        counts = (size * np.array(shares)).astype(int)
        in_order = np.repeat(np.float32([*values, np.nan]), [*counts, size - counts.sum()])
        for lam in np.float32(10.0 ** np.arange(-8, 13)):
            wanted = exact(jaxrer.type2, values, lam, log_q=np.log(counts))["objective"]
            for risks in (in_order, rng.permutation(in_order)):
                assert objective(risks, lam) == pytest.approx(wanted, rel=2e-6, abs=0)
    assert objective(np.where(in_order == 0.3, np.inf, in_order), np.float32(1)) == np.inf


@pytest.mark.parametrize("option", [None, "where", "log_q"])
def test_large_samples_around_the_critical_lam(solver, option):
    for case in inputs.inputs((300_007,), option, seed=1):
        solution = solver(case.risks, case.lam, **case.options)
        answer = getattr(reference, solver.__name__)(case)
        assert answer.has_objective(solution.objective), case.name
        assert answer.has_weights(solution.weights), case.name
        assert solution.steps <= 6, case.name


@pytest.mark.parametrize("last", [(1.1, 0), (np.nan, -np.inf), (-1e30, -np.inf)])
def test_a_large_weighted_sample_with_and_without_removed_models(solver, last):
    """The best model's mass lies on either side of the one that makes Type-I shift its sum."""
    copies = 2**14 + 1
    for best_log_q in (0, -15, -17, -200):
        models = [(0.1, best_log_q), (0.3, -1), (0.7, 0), (2.0, -3), last]
        values, log_q = np.float32(models).T
        kept = log_q > -np.inf
        for lam in np.float32([1e-9, 1e-2, 0.6, 1e9]):
            answer = exact(solver, values[kept], lam, log_q=log_q[kept])
            weights = np.pad(answer["weights"], (0, np.sum(~kept)))
            answer |= {
                "weights": np.repeat(weights / copies, copies),
                "ess": answer["ess"] * copies,
            }
            solution = solver(np.repeat(values, copies), lam, log_q=np.repeat(log_q, copies))
            check(solver, solution, answer, values[kept], lam, log_q[kept])


def test_rows_that_need_an_extra_pass_get_it_beside_rows_that_do_not(solver):
    """A very light best model needs one for Type-II, and a large λ for Type-I."""
    values, copies = np.float32([0, 1, 3]), 1024
    log_q, lams = np.float32([[0, 0, 0], [-200, 0, 0], [0, -1, 0]]), np.float32([0.1, 0.01, 1e6])
    solution = jax.vmap(
        lambda lam, log_q: solver(jnp.repeat(values, copies), lam, log_q=jnp.repeat(log_q, copies))
    )(lams, log_q)
    for row, lam in enumerate(lams):
        answer = exact(solver, values, lam, log_q=log_q[row])
        assert solution.objective[row] == pytest.approx(answer["objective"], rel=1e-5)
        assert solution.kl_pq[row] == pytest.approx(answer["kl_pq"], rel=1e-3)


def test_a_subsample_that_misleads_changes_only_the_start():
    risks = np.ones(2**17, np.float32)
    risks[16::33] = 0  # Exactly the models of the warm start.
    for flipped in (risks, 1 - risks):
        case = inputs.Input("", flipped, np.float32(0.5), {})
        assert reference.type2(case).has_weights(jaxrer.type2(flipped, 0.5).weights)
    assert jaxrer.type2(risks, 0.5, where=risks == 1).objective == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int32, np.int64])
def test_narrow_risks_with_a_shared_offset_are_solved_in_float32(solver, dtype):
    risks = np.array([512, 516, 520, 528])
    solution = solver(risks.astype(dtype), 1.0)
    assert {getattr(solution, name).dtype for name in (*SCALARS, "weights")} == {np.dtype("f4")}
    check(solver, solution, exact(solver, risks, 1.0), risks, 1.0)


def test_float32_stays_float32_under_x64(solver):
    with jax.enable_x64():
        risks, log_q = jnp.float32([0, 1, 3]), jnp.zeros(3, float)
        value, gradient = jax.value_and_grad(lambda r: solver(r, 1.0, log_q=log_q).ess)(risks)
    assert value.dtype == gradient.dtype == np.float32


def test_divergences_of_nearly_equal_measures_are_not_negative(solver):
    rng = np.random.default_rng(0)
    risks, log_q = np.float32(rng.normal(size=(2, 500, 20)))
    solution = solver(risks, np.geomspace(1e2, 1e12, 500), log_q=log_q)
    assert (solution.kl_pq > 0).all()
    assert (solution.kl_qp > 0).all()
