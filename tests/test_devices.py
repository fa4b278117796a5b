"""Several devices give one device's answers, and gather no array of the sample's size."""

import functools
import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrer
from tests.oracle import exact

pytestmark = pytest.mark.slow

SIZE = 3 * 2**12 + 4
RISKS = np.float32(np.random.default_rng(0).chisquare(5, SIZE))
MOVES = re.compile(r"\[([\d,]*)\]\S* (?:all-gather|all-to-all|collective-permute)")


def mesh_of(kind):
    return jax.make_mesh((4,), ("i",), axis_types=(kind,))


def run_without_gathering(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    moved = [
        math.prod(map(int, filter(None, shape.split(","))))
        for shape in MOVES.findall(compiled.as_text())
    ]
    assert max(moved, default=0) <= 64
    return compiled(*args)


def assert_same(found, wanted):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


def solvers(risks, **options):
    weighted = jaxrer.type2(risks, 3.0, log_q=-0.1 * risks, **options)
    # The second depends on the first: see `Sample.is_split`.
    gibbs = jaxrer.type1(risks, weighted.objective, **options)
    return jnp.sum(gibbs.objective + weighted.normalizer)


def budget(risks, **options):
    return jaxrer.regularize(risks, budget=0.1, solver=jaxrer.type1, axis=-1, **options)[0].sum()


def path(risks, **options):
    return jaxrer.path(risks, np.float32([0.5, 3]), solver=jaxrer.type1, **options).objective.sum()


@functools.cache
def on_one_device(job):
    return jax.jit(jax.value_and_grad(job))(RISKS)


@pytest.mark.parametrize("job", [solvers, budget, path])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_sample_axis(job, kind):
    with jax.set_mesh(mesh_of(kind)):
        found = run_without_gathering(jax.value_and_grad(job), jax.device_put(RISKS, P("i")))
    assert_same(found, on_one_device(job))


@pytest.mark.parametrize("job", [solvers, budget, path])
def test_a_sharded_batch_axis(job):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        batch = jax.device_put(np.tile(RISKS, (4, 1)), P("i"))
        value, gradient = run_without_gathering(jax.value_and_grad(job), batch)
    assert_same((value / 4, np.asarray(gradient)[3]), on_one_device(job))


@pytest.mark.parametrize("job", [solvers, budget, path])
def test_a_named_axis(job):
    mesh = mesh_of(AxisType.Auto)
    mapped = jax.shard_map(
        functools.partial(job, axis_name="i"), mesh=mesh, in_specs=P("i"), out_specs=P()
    )
    risks = jax.device_put(RISKS, NamedSharding(mesh, P("i")))
    assert_same(run_without_gathering(jax.value_and_grad(mapped), risks), on_one_device(job))


def test_vmap_over_lam_on_an_explicit_mesh():
    def ess(risks, lam):
        return jaxrer.type2(risks, lam, log_q=-risks).ess

    sweep, lams = jax.vmap(ess, (None, 0)), np.float32([1, 2])
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        found = run_without_gathering(sweep, jax.device_put(RISKS, P("i")), lams)
    assert_same(found, sweep(RISKS, lams))


def test_a_solution_works_after_it_leaves_shard_map():
    def solve(risks):
        solution = jaxrer.type2(risks, 0.3, axis_name="i")
        return solution, solution.sample(jax.random.key(0), 2000)

    shapes = jax.eval_shape(jax.vmap(solve, axis_name="i"), RISKS.reshape(4, -1))[0]
    specs = jax.tree.map(lambda x: P("i") if x.ndim > 1 else P(), shapes)
    mapped = jax.shard_map(
        solve, mesh=mesh_of(AxisType.Auto), in_specs=P("i"), out_specs=(specs, P())
    )
    found, indices = jax.jit(mapped)(RISKS)
    wanted = jaxrer.type2(RISKS, 0.3)
    assert_same(*([s.check().ess, s.weights, s.density_ratio(1.0)] for s in (found, wanted)))
    assert np.mean(indices == RISKS.argmin()) == pytest.approx(
        float(wanted.weights.max()), abs=0.03
    )


def loss(model, example):
    return (example @ model - 1) ** 2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_risks_and_a_data_parallel_step(kind):
    table = RISKS[:3000].reshape(1000, 3) / 15

    def jobs(sharded, whole, sharding):
        blocks = {"model_block": 64, "example_block": 100}
        draws = functools.partial(
            jaxrer.sample_risks, num_samples=1000, out_sharding=sharding, **blocks
        )
        losses = [
            lambda: jaxrer.empirical_risk(loss, sharded, whole, **blocks).mean(),
            lambda: jaxrer.empirical_risk(loss, whole, sharded, **blocks).mean(),
            lambda: draws(jax.random.key(0), loss, jaxrer.Gaussian(whole[0], 1.0), whole).mean(),
            lambda: jaxrer.regularize(jax.vmap(loss, (None, 0))(whole[0], sharded), 0.1)[0],
        ]
        return sum(compute() for compute in losses)

    wanted = jax.jit(jax.value_and_grad(functools.partial(jobs, sharding=None), 1))(table, table)
    with jax.set_mesh(mesh_of(kind)):
        step = jax.value_and_grad(functools.partial(jobs, sharding=P("i")), 1)
        found = run_without_gathering(step, jax.device_put(table, P("i")), table)
    chex.assert_trees_all_close(found, wanted, rtol=1e-4, atol=1e-6)


def test_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # Gloo listens on the address of the host's name.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("the host name does not resolve to loopback")
    command = [sys.executable, "-m", "tests.one_of_two_hosts", address]
    root = Path(__file__).parents[1]
    hosts = [
        subprocess.Popen([*command, rank], cwd=root, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [host.communicate(timeout=120)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    answer = exact(jaxrer.type2, np.arange(8), 0.5)
    for rank, output in enumerate(outputs):
        found = np.array(output.splitlines()[-1].split(), float)
        wanted = [answer["objective"], answer["objective"], answer["weights"][4 * rank]]
        np.testing.assert_allclose(found, wanted, rtol=1e-5)
