"""Summaries and paths, against the direct solver."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrer
from jaxrer import Status
from tests.accuracy import assert_derivative

pytestmark = pytest.mark.slow

SIZE, RNG = 100_003, np.random.default_rng(0)
SAMPLES = {
    "light tail": RNG.chisquare(5, SIZE),
    "heavy tail": RNG.lognormal(0, 4, SIZE),
    "ties": RNG.binomial(20, 0.3, SIZE) / 20,
    "offset": 1000 + RNG.chisquare(30, SIZE),
    "infinite": np.where(RNG.random(SIZE) < 0.1, np.inf, RNG.random(SIZE)),
    "eighty octaves": 2 ** RNG.uniform(-60, 20, SIZE),
}
SAMPLES = {name: np.float32(risks) for name, risks in SAMPLES.items()}
RISKS = SAMPLES["light tail"]
LAMS = np.float32([1e-6, 1e-3, 0.03, 0.3, 2.9, 3.0, 3.1, 30, 1e6])
FIELDS = [field.name for field in dataclasses.fields(jaxrer.Path)]


@functools.partial(jax.jit, static_argnums=0, static_argnames="favor")
def direct(solver, risks, lams, **options):
    def solve(lam):
        solution = solver(risks, lam, **options)
        return {name: getattr(solution, name) for name in FIELDS}

    return jax.lax.map(solve, lams)


def assert_agrees(path, wanted, label=""):
    np.testing.assert_array_equal(path.status, wanted["status"])
    for name in FIELDS:
        value, exact = np.asarray(getattr(path, name), float), np.asarray(wanted[name], float)
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(value[~finite], exact[~finite])
        if name in ("objective", "expected_risk"):
            allowed = 1e-4 * np.abs(exact - wanted["min_risk"]) + 3e-7 * np.abs(exact)
        else:
            allowed = 1e-3 * np.abs(exact) + 1e-12
        assert (np.abs(value[finite] - exact[finite]) <= allowed[finite]).all(), (
            label,
            name,
            value,
            exact,
        )


def test_a_sorted_sample_of_several_chunks():
    risks = np.sort(np.tile(SAMPLES["ties"], 7)) + np.float32(0.01)
    assert_agrees(jaxrer.path(risks, LAMS), direct(jaxrer.type2, risks, LAMS))


def test_equal_weights(solver):
    for name, risks in SAMPLES.items():
        assert_agrees(jaxrer.path(risks, LAMS, solver=solver), direct(solver, risks, LAMS), name)


def test_log_q_that_spans_hundreds(solver):
    ties = SAMPLES["ties"]
    for name, risks, log_q in [
        ("tempered", SAMPLES["offset"], 200 * np.log(SAMPLES["offset"] - 1000)),
        ("flat posterior", np.minimum(RISKS, 10), np.minimum(RISKS, 10) / 0.03),
        ("random", RISKS, -400 * RNG.random(SIZE)),
        ("two masses", ties, np.where(np.arange(SIZE) % 30_000, -10.0, 0.0)),
    ]:
        log_q = np.float32(log_q)
        path = jaxrer.path(jaxrer.summarize(risks, log_q=log_q), LAMS, solver=solver)
        assert_agrees(path, direct(solver, risks, LAMS, log_q=log_q), name)


def test_a_batch_with_every_option_and_failed_rows():
    risks, where = np.tile(-RISKS, (3, 1)), RNG.random((3, SIZE)) < 0.8
    risks[1, where[1].argmax()], where[2] = np.nan, False
    risks[0, ~where[0]] = np.nan
    options = {"favor": "high", "outside_risk": 0.0, "axis": 0}
    path = jaxrer.path(risks.T, LAMS, where=where.T, **options)
    assert path.status[:, 0].tolist() == [Status.OK, Status.BAD_RISK, Status.EMPTY]
    del options["axis"]
    for i in range(3):
        wanted = direct(jaxrer.type2, risks[i], LAMS, where=where[i], **options)
        assert_agrees(jax.tree.map(lambda x, i=i: x[i], path), wanted)


def test_merging_in_any_order_inside_scan(solver):
    @jax.jit
    def merged(chunks):
        def add(summary, chunk):
            return summary.merge(jaxrer.summarize(chunk)), None

        return jax.lax.scan(add, jaxrer.summarize(chunks[0]), chunks[1:])[0]

    risks = RISKS[:100_000].copy()
    risks[:1000] = np.inf
    wanted = direct(solver, risks, LAMS)
    # In falling order every merge moves the minimum.
    for order in (risks, np.sort(risks), np.sort(risks)[::-1]):
        assert_agrees(jaxrer.path(merged(order.reshape(200, -1)), LAMS, solver=solver), wanted)


def test_equal_and_weighted_summaries_merge():
    log_q = np.float32(np.where(np.arange(SIZE) < 500, 0, RNG.normal(size=SIZE)))
    summary = jaxrer.summarize(RISKS[:500]).merge(jaxrer.summarize(RISKS[500:], log_q=log_q[500:]))
    assert_agrees(jaxrer.path(summary, LAMS), direct(jaxrer.type2, RISKS, LAMS, log_q=log_q))


def test_derivatives_in_lam_and_in_the_risks():
    def total(sweep, risks, lams):
        found = sweep(risks, lams)
        return jnp.sum(found["objective"] + jnp.log(found["ess"]))

    risks, lams = RISKS[:13_000], jnp.array([1.0, 10.0])
    found, wanted = (
        jax.jit(jax.grad(functools.partial(total, sweep), (0, 1)))(risks, lams)
        for sweep in (
            lambda *args: vars(jaxrer.path(*args, solver=jaxrer.type1)),
            functools.partial(direct, jaxrer.type1),
        )
    )
    np.testing.assert_allclose(found[0], wanted[0], rtol=1e-5, atol=1e-9)
    assert_derivative(found[1], wanted[1])


def square(model, example):
    return (model - example) ** 2


def test_a_stream_can_be_saved_and_carried_on(tmp_path, capsys):
    problem = jax.random.key(0), square, jaxrer.Gaussian(0.0, 1.0), np.zeros(1)
    first = jaxrer.stream(*problem, num_samples=2**17, chunk_size=2**16, progress=True)
    assert "100%" in capsys.readouterr().err
    leaves, structure = jax.tree.flatten(first)
    np.savez(tmp_path / "summary.npz", *leaves)
    with np.load(tmp_path / "summary.npz") as saved:
        restored = jax.tree.unflatten(structure, saved.values())
    both = jaxrer.stream(*problem, num_samples=2**17, chunk_size=2**16, summary=restored)

    before, after = (jaxrer.path(s, LAMS, solver=jaxrer.type1) for s in (first, both))
    assert after.ess[-1] == pytest.approx(2**18)
    assert abs(after.objective[-1] - before.objective[-1]) > 1e-5
    np.testing.assert_allclose(after.objective[3:], (LAMS / 2 * np.log1p(2 / LAMS))[3:], rtol=0.01)


@pytest.mark.parametrize("log_q", [None, np.float32([0, -2, 1, 0.5])], ids=["equal", "weighted"])
def test_summaries_of_format_1_still_open(log_q):
    risks = np.float32([0.5, 0.25, 2.0, 1.0])
    name = f"summary_1_{'equal' if log_q is None else 'weighted'}.npz"
    with np.load(Path(__file__).with_name(name)) as saved:
        structure = jax.tree.structure(jaxrer.summarize(risks, log_q=log_q))
        summary = jax.tree.unflatten(structure, saved.values())
    assert_agrees(jaxrer.path(summary, LAMS), vars(jaxrer.path(risks, LAMS, log_q=log_q)))


def test_mistakes_are_named():
    summary = jaxrer.summarize(RISKS)
    with pytest.raises(TypeError, match="no derivative in the risks"):
        jax.grad(lambda risks: jaxrer.path(jaxrer.summarize(risks), 1.0).objective)(RISKS)
    with pytest.raises(TypeError, match=r"already fixed \['favor'\]"):
        jaxrer.path(summary, LAMS, favor="high")
    with pytest.raises(ValueError, match="`lam` must be finite"):
        jaxrer.path(summary, [1.0, 0.0])
    with pytest.raises(ValueError, match="must agree"):
        summary.merge(dataclasses.replace(summary, sign=-1))
