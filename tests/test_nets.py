import itertools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import KDTree

from jaxrer import nets


def distances(net, probes):
    return KDTree(np.asarray(net, float)).query(probes)[0]


@pytest.mark.parametrize("dim", range(1, 6))
def test_a_ball_is_covered_from_within(dim):
    rng = np.random.default_rng(dim)
    for share in (0.23, 0.5, 0.7, 0.99, 1.0, 3.0):
        radius = 10 ** rng.uniform(-2, 2)
        surface = np.vstack([rng.normal(size=(5000, dim)), np.eye(dim), np.ones(dim)])
        surface *= radius / np.linalg.norm(surface, axis=1, keepdims=True)
        probes = np.vstack([surface, surface * rng.random((len(surface), 1)) ** (1 / dim)])
        net = np.asarray(nets.ball(dim, radius, share * radius), float)
        assert distances(net, probes).max() <= share * radius * (1 + 1e-15)
        assert np.linalg.norm(net, axis=1).max() <= radius
        assert len(net) <= (np.sqrt(dim) / share + 1) ** dim


@pytest.mark.parametrize("dim", range(1, 6))
def test_a_box_is_covered_from_within(dim):
    rng = np.random.default_rng(dim)
    for eps in (0.25, 0.3, 0.77, 50.0):
        lower = np.float32(rng.normal(size=dim)).astype(float)
        upper = lower + rng.choice([0, 0.01, 1, 1.7], dim)
        corners = list(itertools.product([0, 1], repeat=dim))
        probes = lower + (upper - lower) * np.vstack([rng.random((5000, dim)), corners])
        net = np.asarray(nets.box(lower, upper, eps), float)
        assert distances(net, probes).max() <= eps
        assert ((lower <= net) & (net <= upper)).all()
        assert len(net) <= np.prod((upper - lower) * np.sqrt(dim) / (2 * eps) + 1)


def test_the_lattice_beats_the_grid_sixfold():
    assert jnp.exp(nets.log_grid_bound(4, 1.0, 0.1)) == pytest.approx(194_481, rel=1e-5)
    assert len(nets.ball(4, 1.0, 0.1)) <= 194_481 / 6
    assert nets.log_volume_bound(10**9, 1.0, 0.5) == pytest.approx(1e9 * np.log(5))


@pytest.mark.parametrize(
    "build",
    [
        lambda eps: nets.ball(6, 1.0, eps, max_bytes=10**6),
        lambda eps: nets.ball(1000, 1.0, eps),
        lambda eps: nets.box(np.zeros(30), 1.0, eps, max_bytes=10**6),
        lambda eps: nets.box(1e6, 1e6 + 1, eps),
    ],
)
def test_an_impossible_net_is_refused_with_an_eps_that_fits(build):
    with pytest.raises(ValueError, match=r"would have about \d\.\d\de\d+ points") as refusal:
        build(0.01)
    assert 0 < build(float(re.search(r"eps=(\S+) fits", str(refusal.value))[1])).nbytes < 1.1e6


def test_greedy_covers_the_cloud_and_weighs_its_cells():
    cloud = np.float32(np.random.default_rng(0).normal(size=(3000, 3)))
    models, log_q = nets.greedy({"a": cloud[:, 0], "b": cloud[:, 1:]}, 0.8)
    net = np.column_stack([models["a"], models["b"]])
    gaps, cells = KDTree(net).query(cloud)
    assert gaps.max() <= 0.8
    assert KDTree(net).query(net, 2)[0][:, 1].min() > 0.799
    np.testing.assert_allclose(np.exp(log_q), np.bincount(cells) / 3000, rtol=1e-5)
    assert nets.covering_radius(net, cloud) == pytest.approx(gaps.max(), rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nets.ball(2, 1.0, 0.0), "`eps`"),
        (lambda: nets.ball(0, 1.0, 0.1), "`dim`"),
        (lambda: nets.box(1.0, 0.0, 0.1), "`lower` <= `upper`"),
        (lambda: nets.box(np.zeros(2), np.ones(3), 0.1), "one length"),
        (lambda: nets.greedy(np.array([0, np.nan]), 0.1), "`points` holds NaN"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
