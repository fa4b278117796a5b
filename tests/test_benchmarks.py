"""The benchmark runs, and judges answers. Nothing here asserts a time."""

import json

import pytest

from benchmarks import inputs, reference, report, solvers, timing

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("work", "shape", "option"),
    [(solvers.OBJECTIVE_2, (64,), "where"), (solvers.WEIGHTS_2, (4, 32), "log_q")],
)
def test_every_contender_is_checked_and_recorded(work, shape, option, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_PER_TURN", 1e-3)
    table = report.write({"row": solvers.run(work, shape, option)}, tmp_path)
    cases = json.loads((tmp_path / "results.json").read_text())["results"]["row"]["details"]
    assert len(cases) == 12
    assert all(case["jaxrer"]["right"] for case in cases.values())
    assert all(case["while_loop Newton"]["right"] for case in cases.values())
    assert "| row |" in table


def test_a_sample_too_large_for_the_host_is_checked_through_its_copies(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_PER_TURN", 1e-3)
    monkeypatch.setattr(solvers, "_MOST_ON_HOST", 64)
    monkeypatch.setattr(solvers, "_REPEATED", 64)
    result = solvers.run(solvers.GRADIENT_2, (256,), "log_q")
    assert all(case["jaxrer"].right for case in result.details.values())
    assert {"GB/s", "of jnp.sum"} <= result.figures.keys()


def test_a_slightly_wrong_answer_is_judged_wrong():
    answer = reference.type2(next(inputs.inputs((64,))))
    assert not answer.has_objective(answer.objective * 1.0001)
    assert not answer.has_weights(answer.weights * 1.0001)
