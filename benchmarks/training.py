"""The training layer: the cost of blocked risks and of a step, and a gain under label noise."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxrer
from benchmarks import plain
from benchmarks.report import Result
from benchmarks.timing import compiled, median_seconds

Network = list[tuple[Array, Array]]
Reduction = Callable[[Array, Network], Array]

PAIR_LOSSES = {
    "squared": lambda model, example: (example[0] @ model - example[1]) ** 2,
    "logistic": lambda model, example: jax.nn.softplus(-example[1] * (example[0] @ model)),
}
STEPS, BATCH, WARM_UP = 3000, 128, 200
# The settings below were fixed before any of these seeds was run.
SEEDS = range(100, 110)
TRAINING_ROWS = {"digits": 1000, "wine": 120, "breast_cancer": 400}


def benchmarks() -> Iterator[tuple[str, Callable[[], Result]]]:
    for name, loss in PAIR_LOSSES.items():
        yield f"Risks, 2^15 models, {name} loss", partial(linear_risks, loss, 2**15)
    yield "Risks, 2^20 models, logistic loss", partial(linear_risks, PAIR_LOSSES["logistic"], 2**20)
    yield "Risks, 256 draws of a network", network_risks
    for solver in (jaxrer.type1, jaxrer.type2):
        yield f"Training step, {solver.__name__}", partial(step_cost, solver)
    for name, (reduce, warm_up) in METHODS.items():
        yield f"Noisy digits, {name}", partial(noisy_digits, reduce, warm_up)
    for solver, lams in ((jaxrer.type1, (0.1, 0.3, 1, 3)), (jaxrer.type2, (0.001, 0.01, 0.1, 1))):
        for name in TRAINING_ROWS:
            yield f"Choice of λ, {solver.__name__}, {name}", partial(sweep, solver, lams, name)


def linear_risks(loss: Callable[..., Array], num_models: int) -> Result:
    rng = np.random.default_rng(0)
    features = jnp.asarray(rng.normal(size=(2048, 30)))
    args = jnp.asarray(rng.normal(size=(num_models, 30))), (features, jnp.sign(features[:, 0]))

    risks = {"jaxrer": partial(jaxrer.empirical_risk, loss)}
    nested_vmap = partial(plain.empirical_risk, loss)
    return _value_and_gradient(risks | ({"vmap": nested_vmap} if num_models <= 2**15 else {}), args)


def network_risks() -> Result:
    network = _network(jax.random.key(0), (784, 1024, 200, 10))
    data = jax.random.normal(jax.random.key(1), (512, 784)), jnp.arange(512) % 10

    def risks(mean: Network, data: Any) -> Array:
        reference = jaxrer.Gaussian(mean, 0.01)
        return jaxrer.sample_risks(jax.random.key(2), _loss, reference, data, num_samples=256)

    return _value_and_gradient({"jaxrer": risks}, (network, data))


def _value_and_gradient(risks: dict[str, Callable[..., Array]], args: tuple[Any, ...]) -> Result:
    def objective(function: Callable[..., Array], *args: Any) -> Array:
        return jaxrer.type2(function(*args), 1.0).objective

    built = {
        n: compiled(jax.value_and_grad(partial(objective, f)), *args) for n, f in risks.items()
    }
    seconds = median_seconds({name: partial(f.function, *args) for name, f in built.items()})
    has_peer = "vmap" in built
    return Result(
        {
            "value and gradient": f"{seconds['jaxrer']:.2f} s",
            "temporaries": f"{built['jaxrer'].temporary_bytes / 1e6:.0f} MB",
            "against nested vmap": f"{seconds['vmap'] / seconds['jaxrer']:.2f}×"
            if has_peer
            else "",
            "its temporaries": f"{built['vmap'].temporary_bytes / 1e6:.0f} MB" if has_peer else "",
        },
        seconds,
    )


def _network(key: Array, sizes: tuple[int, ...] = (64, 64, 10)) -> Network:
    keys, initial = jax.random.split(key, len(sizes) - 1), jax.nn.initializers.he_normal()
    shapes = zip(keys, sizes, sizes[1:], strict=False)
    return [
        (initial(key, (inputs, outputs)), jnp.zeros(outputs)) for key, inputs, outputs in shapes
    ]


def _logits(network: Network, x: Array) -> Array:
    for weights, bias in network[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ network[-1][0] + network[-1][1]


def _loss(network: Network, example: tuple[Array, Array]) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(_logits(network, example[0]), example[1])


def _mean(losses: Array, network: Network) -> Array:
    return losses.mean()


def _l2(losses: Array, network: Network) -> Array:
    return losses.mean() + 0.003 * sum(jnp.sum(weights**2) for weights, _ in network)


def _generalised_cross_entropy(losses: Array, network: Network) -> Array:
    return jnp.mean(-jnp.expm1(-0.7 * losses) / 0.7)


def _regularized(solver: Callable[..., jaxrer.Solution], lam: float) -> Reduction:
    return lambda losses, network: jaxrer.regularize(losses, lam, solver=solver)[0]


METHODS: dict[str, tuple[Reduction, int]] = {
    "plain": (_mean, 0),
    "L2 0.003": (_l2, 0),
    "generalised cross-entropy 0.7": (_generalised_cross_entropy, 0),
    "Type-I λ = 0.3": (_regularized(jaxrer.type1, 0.3), WARM_UP),
    "Type-II λ = 0.01": (_regularized(jaxrer.type2, 0.01), WARM_UP),
    **{
        f"Type-{name} λ = {lam}, no warm-up": (_regularized(solver, lam), 0)
        for name, solver in (("I", jaxrer.type1), ("II", jaxrer.type2))
        for lam in (1, 0.3, 0.1, 0.01)
    },
}
OPTIMIZER = optax.adam(0.01)


def _step(reduce: Reduction, state: Any, batch: tuple[Array, Array]) -> Any:
    network, moments = state
    gradient = jax.grad(lambda net: reduce(jax.vmap(_loss, (None, 0))(net, batch), net))(network)
    updates, moments = OPTIMIZER.update(gradient, moments)
    return optax.apply_updates(network, updates), moments


def _noisy(name: str, seed: int) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Training rows with 40% of their labels changed, and the clean rest."""
    from sklearn import datasets, preprocessing

    x, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = x / 16 if name == "digits" else preprocessing.minmax_scale(x)
    rng, classes = np.random.default_rng(seed), labels.max() + 1
    train, test = np.split(rng.permutation(len(labels)), [TRAINING_ROWS[name]])
    noisy, wrong = labels[train], 2 * len(train) // 5
    noisy[:wrong] = (noisy[:wrong] + rng.integers(1, classes, wrong)) % classes
    return jax.device_put(((x[train], noisy), (x[test], labels[test])))


def step_cost(solver: Callable[..., jaxrer.Solution]) -> Result:
    network = _network(jax.random.key(0))
    batch = jax.tree.map(lambda x: x[:BATCH], _noisy("digits", 0)[0])
    args = (network, OPTIMIZER.init(network)), batch
    reductions = {"mean": _mean, "regularize": _regularized(solver, 0.3)}
    calls = {name: partial(jax.jit(partial(_step, f)), *args) for name, f in reductions.items()}
    seconds = median_seconds(calls, rounds=30)
    figures = {name: f"{value * 1e6:.0f} µs" for name, value in seconds.items()}
    return Result(figures | {"cost": f"{seconds['regularize'] / seconds['mean']:.2f}×"}, seconds)


def noisy_digits(reduce: Reduction, warm_up: int) -> Result:
    scores = _accuracies(reduce, warm_up, "digits")
    figures = {"test accuracy": f"{np.mean(scores):.1f}%", "worst seed": f"{min(scores):.1f}%"}
    return Result(figures, scores)


def sweep(solver: Callable[..., jaxrer.Solution], lams: tuple[float, ...], name: str) -> Result:
    scores = {f"λ = {lam}": _accuracies(_regularized(solver, lam), WARM_UP, name) for lam in lams}
    return Result({label: f"{np.mean(values):.1f}%" for label, values in scores.items()}, scores)


def _accuracies(reduce: Reduction, warm_up: int, name: str) -> list[float]:
    x, labels = _noisy(name, 0)[0]
    sizes = x.shape[1], 64, int(labels.max()) + 1

    @jax.jit
    def test_accuracy(key: Array, train: Any, test: Any) -> Array:
        network_key, batch_key = jax.random.split(key)
        rows = jax.random.randint(batch_key, (STEPS, BATCH), 0, len(x))

        def run(reduce: Reduction, state: Any, rows: Array) -> Any:
            def step(state: Any, rows: Array) -> tuple[Any, None]:
                return _step(reduce, state, jax.tree.map(lambda x: x[rows], train)), None

            return jax.lax.scan(step, state, rows)[0]

        network = _network(network_key, sizes)
        state = run(_mean, (network, OPTIMIZER.init(network)), rows[:warm_up])
        network, _ = run(reduce, state, rows[warm_up:])
        return jnp.mean(jax.vmap(_logits, (None, 0))(network, test[0]).argmax(-1) == test[1])

    return [100 * float(test_accuracy(jax.random.key(s), *_noisy(name, s))) for s in SEEDS]
