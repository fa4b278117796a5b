"""First and second derivatives of every output, against 120-digit finite differences."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from tests.accuracy import assert_derivative
from tests.oracle import SCALARS, exact_derivatives

PROBLEMS = {
    "uniform": ([0.25, 1, 2.5, 0.7], [0, 0, 0, 0]),
    "weighted": ([0.5, 0.25, 2, 1], [0, -2, 1, 0.5]),
    "tied": ([1, 1, 2.5, 1.75], [-20, -3, 0, 0]),
    "offset": ([1000.25, 1001, 1002.5, 1000.7], [0, 0, 0, 0]),
    "underflowing": ([0, 1, 2, 0.5], [-150, 0, 0, -1]),
}
# The flat inputs are in the oracle's order.
LAM, LOG_Q, RISKS, OUTSIDE = slice(0, 1), slice(1, 5), slice(-4, None), slice(5, -4)


def solve(solver, flat):
    outside = {"outside_risk": flat[5]} if len(flat) == 10 else {}
    return solver(flat[RISKS], flat[0], log_q=flat[LOG_Q], **outside)


def outputs(solver, flat):
    solution = solve(solver, flat)
    return {name: getattr(solution, name) for name in (*SCALARS, "weights")}


@functools.cache
def derivatives(solver):
    gradient = jax.jacrev(functools.partial(outputs, solver))
    return jax.jit(jax.jacfwd(lambda flat: (gradient(flat),) * 2, has_aux=True))


def check(solver, names=(*SCALARS, "weights"), **inputs):
    inputs = {name: np.float32(value).reshape(-1) for name, value in sorted(inputs.items())}
    second, first = derivatives(solver)(np.concatenate(list(inputs.values())))
    wanted_first, wanted_second = exact_derivatives(solver, **inputs)
    for name in names:
        assert np.isfinite(second[name]).all(), name
        if np.isnan(wanted_first[name]).any():  # The output is infinite.
            continue
        assert_derivative(second[name], wanted_second[name], name)
        # Each argument must be right on its own scale too.
        for part in (LAM, LOG_Q, RISKS, OUTSIDE)[: len(inputs)]:
            assert_derivative(first[name][..., part], wanted_first[name][..., part], name)
            block = (..., part, part)
            assert_derivative(second[name][block], wanted_second[name][block], name)


@pytest.mark.slow
def test_every_output_against_the_oracle(solver):
    for (risks, log_q), power in itertools.product(PROBLEMS.values(), (-3, -1, 0, 2, 3)):
        check(solver, risks=risks, log_q=log_q, lam=np.ptp(risks) * 10.0**power)
    for (risks, log_q), power in itertools.product(PROBLEMS.values(), (-9, -5, 5, 9)):
        check(solver, ["objective"], risks=risks, log_q=log_q, lam=np.ptp(risks) * 10.0**power)


@pytest.mark.slow
def test_every_output_with_an_outside_model():
    for lam in (2e-3, 0.2, 2.0, 2e3):
        check(jaxrer.type2, risks=[1, 2, 1.5, 3], log_q=[0, 1, 0, 0], lam=lam, outside_risk=0.5)
    # The best model is denser under P than under Q, and its weight is linear in λ.
    check(jaxrer.type2, risks=[0.6, 1.3, 3.5, 1.8], log_q=[0, -1, 0, 0], lam=0.3, outside_risk=0.4)


def test_every_output_when_one_model_holds_nearly_all_of_q(solver):
    rng = np.random.default_rng(0)
    for _ in range(20):
        risks, log_q = rng.chisquare(2, 4), rng.normal(0, 30, 4)
        check(solver, risks=risks, log_q=log_q, lam=np.ptp(risks) * 10 ** rng.uniform(-3, 3))


def test_a_divergence_whose_light_models_nearly_tie():
    risks, log_q = np.float32([[0, 850, 1e-5, 2e-5], [-67, 0, -66, -65]])
    gradient = jax.grad(lambda risks: jaxrer.type1(risks, 1.0, log_q=log_q).kl_pq)(risks)
    wanted = exact_derivatives(jaxrer.type1, risks=risks, lam=1.0, log_q=log_q)[0]["kl_pq"]
    assert_derivative(gradient, wanted[RISKS])


@pytest.mark.slow
def test_second_derivatives_agree_in_all_four_orders(solver):
    def combined(flat):
        solution = solver(flat[1:], flat[0])
        return solution.objective + solution.normalizer + solution.weights[1]

    risks, lam = np.float32([0.25, 1, 2.5]), np.float32([1e-3 if solver is jaxrer.type2 else 0.3])
    _, wanted = exact_derivatives(solver, risks=risks, lam=lam)
    wanted = wanted["objective"] + wanted["normalizer"] + wanted["weights"][1]
    for outer, inner in itertools.product((jax.jacfwd, jax.jacrev), repeat=2):
        assert_derivative(jax.jit(outer(inner(combined)))(np.concatenate([lam, risks])), wanted)


def test_the_envelope_theorem_holds_on_a_blocked_sample(solver):
    risks = np.float32(np.random.default_rng(0).chisquare(5, 200_003))
    solution = solver(risks, 3.0)
    d_risks, d_lam = jax.grad(lambda *inputs: solver(*inputs).objective, (0, 1))(risks, 3.0)
    np.testing.assert_allclose(d_risks, solution.weights, rtol=1e-6)
    np.testing.assert_allclose(d_lam, solution.divergence, rtol=1e-6)


@pytest.mark.slow
def test_derived_outputs_have_the_derivatives_of_their_definitions(solver):
    risks, log_q = np.float32(PROBLEMS["weighted"])

    def both_ways(flat):
        solution = solve(solver, flat)
        derived = [solution.log_weights, solution.density_ratio(flat[RISKS]), solution.min_risk]
        defined = [
            jnp.log(solution.weights),
            solution.weights / jax.nn.softmax(flat[LOG_Q]),
            flat[RISKS].min(),
        ]
        if solver is jaxrer.type2:
            derived.append(jaxrer.log_risk(flat[RISKS], flat[0], log_q=flat[LOG_Q]))
            defined.append(jnp.log(solution.normalizer + flat[RISKS]))
        return derived, defined

    flat = np.concatenate([np.float32([1.5]), log_q, risks])
    for order in (jax.jacrev, jax.hessian):
        jax.tree.map(assert_derivative, *jax.jit(order(both_ways))(flat))


@pytest.mark.slow
def test_the_density_ratio_of_new_models_has_the_derivatives_of_its_definition(solver):
    def ratios(flat, new):
        solution = solve(solver, flat)
        if flat.dtype == np.float32:
            return solution.log_density_ratio(new), solution.density_ratio(new)
        if solver is jaxrer.type1:
            log_ratio = -solution.normalizer - new / flat[0]
        else:
            log_ratio = jnp.log(flat[0] / (solution.normalizer + new))
        return log_ratio, jnp.exp(log_ratio)

    gradient = jax.jacrev(ratios)
    both_orders = jax.jit(lambda *inputs: (gradient(*inputs), jax.jacfwd(gradient)(*inputs)))
    outsides = [[], [-0.5]] if solver is jaxrer.type2 else [[]]
    for (risks, log_q), lam, outside in itertools.product(
        PROBLEMS.values(), (0.03, 2, 1e3), outsides
    ):
        flat = np.float32([lam, *log_q, *np.add(outside, min(risks)), *risks])
        new = np.float32(min(risks) + 0.4)
        with jax.enable_x64():
            wanted = jax.tree.map(np.asarray, both_orders(flat.astype(float), float(new)))
        jax.tree.map(assert_derivative, both_orders(flat, new), wanted)


def test_the_density_ratio_of_a_very_light_best_model_has_a_second_derivative():
    risks, log_q = np.float32([0, 1, 2]), np.float32([-60, 0, 0])

    def both_ways(lam):
        solution = jaxrer.type2(risks, lam, log_q=log_q)
        return solution.log_density_ratio(risks), solution.log_weights

    assert_derivative(*jax.jit(jax.jacrev(jax.jacrev(both_ways)))(0.5))


@pytest.mark.parametrize("lam", [1.0, 1e3])
def test_the_density_ratio_of_very_many_models_has_an_accurate_gradient(solver, lam):
    risks, new = np.float32(np.random.default_rng(0).chisquare(5, (2, 2**18)))
    gradient = jax.jit(jax.grad(lambda risks: solver(risks, lam).density_ratio(new + 1).sum()))
    found = gradient(risks)
    with jax.enable_x64():
        assert_derivative(found, np.asarray(gradient(risks.astype(float))))


def test_derivatives_pass_through_scan_and_vmap(solver):
    risks = jnp.array([[0.0, 1.0, 3.0], [2.0, 0.5, 0.7]])

    def scanned(lam):
        def step(total, row):
            solution = solver(row, lam)
            return total + solution.objective, solution

        total, solutions = jax.lax.scan(step, 0.0, risks)
        return total + solutions.normalizer.sum()

    def batched(lam):
        solution = solver(risks, lam)
        return jnp.sum(solution.objective + solution.normalizer)

    lams = jnp.array([0.5, 2.0])
    found, wanted = (jax.jit(jax.vmap(jax.grad(f)))(lams) for f in (scanned, batched))
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-18, 1e18])
def test_the_unit_of_risk_does_not_matter(solver, unit):
    gradient = jax.jit(jax.grad(lambda risks, lam: solver(risks, lam).ess))
    risks = np.float32([0.25, 1, 2.5])
    np.testing.assert_allclose(gradient(risks * unit, unit) * unit, gradient(risks, 1.0), rtol=1e-4)


def test_a_best_model_that_holds_nearly_all_the_weight_has_an_accurate_gradient(solver):
    risks = np.float32(1 + np.random.default_rng(0).random((1001, 2)))
    risks[700, 0] = risks[1000, 1] = 0
    lam = 0.05 if solver is jaxrer.type1 else 1e-3
    gradient = jax.jit(jax.grad(lambda risks: solver(risks, lam, axis=0).ess.sum()))
    found = gradient(risks)
    with jax.enable_x64():
        assert_derivative(found, np.asarray(gradient(risks.astype(float))))


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_the_log_weight_of_a_model_with_nearly_all_the_weight_has_an_accurate_gradient(
    solver, mode
):
    risks, lam = np.float32([1.5, 0, 1, 2]), np.float32(0.05 if solver is jaxrer.type1 else 1e-6)
    wanted = exact_derivatives(solver, risks=risks, lam=lam)[0]["weights"][1, 1:]
    assert_derivative(mode(lambda risks: solver(risks, lam).log_weights[1])(risks), wanted)


def test_the_best_of_very_many_models_has_an_accurate_gradient(solver):
    risks = np.float32(np.random.default_rng(0).chisquare(5, 2**20))

    @jax.jit
    @jax.grad
    def gradient(risks):
        solution = solver(risks, 10.0)
        return solution.expected_risk + solution.kl_pq + jnp.log(solution.ess)

    found = gradient(risks)
    with jax.enable_x64():
        assert_derivative(found, np.asarray(gradient(risks.astype(float))))


@pytest.mark.parametrize("lam", [0.05, 10.0])
def test_the_weights_of_very_many_models_have_accurate_derivatives_in_both_modes(solver, lam):
    rng = np.random.default_rng(0)
    risks, direction = np.float32([rng.chisquare(5, 2**18), 1 + rng.normal(size=2**18)])

    @jax.jit
    def both_modes(risks, direction):
        forward = jax.linearize(lambda risks: solver(risks, lam).weights, risks)[1]
        return forward(direction), *jax.linear_transpose(forward, risks)(direction)

    with jax.enable_x64():
        wanted = np.asarray(both_modes(risks.astype(float), direction.astype(float))[0])
    # The Jacobian is the objective's Hessian, and so symmetric.
    for found in both_modes(risks, direction):
        assert_derivative(found, wanted)
