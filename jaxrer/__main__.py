"""The demo: both regularisers over a million linear classifiers, on the breast-cancer data."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrer

NUM_MODELS, NUM_FEATURES, NUM_CHUNKS = 2**20, 3, 16
LAMS = (1.0, 0.1, 0.01, 0.001)
COLUMNS = ("λ", "train risk", "test risk", "divergence", "ESS", "∂objective/∂λ", "time, ms")


def load_data() -> list[tuple[np.ndarray, np.ndarray]]:
    """Training and test rows, as a few whitened principal components with labels of ±1."""
    from sklearn import datasets, decomposition, model_selection, pipeline, preprocessing

    features, labels = datasets.load_breast_cancer(return_X_y=True)
    train_x, test_x, train_y, test_y = model_selection.train_test_split(
        features, 2 * labels - 1, test_size=0.3, random_state=0, stratify=labels
    )
    project = pipeline.make_pipeline(
        preprocessing.StandardScaler(), decomposition.PCA(NUM_FEATURES, whiten=True)
    ).fit(train_x)
    return [(project.transform(train_x), train_y), (project.transform(test_x), test_y)]


def zero_one_loss(model: dict[str, Array], example: tuple[Array, Array]) -> Array:
    features, label = example
    return label * (features @ model["weights"] + model["bias"]) <= 0


@partial(jax.jit, static_argnums=0)
def table_row(
    solver: Callable[..., jaxrer.Solution], lam: float, train_risks: Array, test_risks: Array
) -> tuple[Array, ...]:
    def objective(lam: Array) -> tuple[Array, jaxrer.Solution]:
        solution = solver(train_risks, lam)
        return solution.objective, solution

    slope, solution = jax.grad(objective, has_aux=True)(lam)
    test_risk = solution.expect(test_risks)
    return solution.expected_risk, test_risk, solution.divergence, solution.ess, slope


def print_table(solver: Callable[..., jaxrer.Solution], risks: list[Array]) -> None:
    def print_row(cells: Any) -> None:
        print(
            "".join(
                f"{cell:>{max(len(name), 9) + 3}}"
                for cell, name in zip(cells, COLUMNS, strict=True)
            )
        )

    print_row(COLUMNS)
    jax.block_until_ready(table_row(solver, LAMS[0], *risks))  # Compile before timing.
    for lam in LAMS:
        start = time.perf_counter()
        train, test, divergence, ess, slope = jax.device_get(table_row(solver, lam, *risks))
        milliseconds = 1e3 * (time.perf_counter() - start)
        figures = (f"{value:.4f}" for value in (train, test, divergence))
        print_row([lam, *figures, f"{ess:,.0f}", f"{slope:.4f}", f"{milliseconds:.1f}"])


def main() -> None:
    start = time.perf_counter()
    try:
        from tqdm import tqdm

        splits = load_data()
    except ModuleNotFoundError as error:
        raise SystemExit(f"The demo needs {error.name}. Install jaxrer's `demo` extra.") from None

    print(
        f"Breast-cancer data: {len(splits[0][1])} training and {len(splits[1][1])} test rows, "
        f"{NUM_FEATURES} principal components, 0-1 loss.\n"
        f"Drawing {NUM_MODELS:,} linear classifiers from Q = N(0, I) on {jax.devices()[0]}.",
        flush=True,
    )
    reference = jaxrer.Gaussian({"weights": jnp.zeros(NUM_FEATURES), "bias": 0.0}, 1.0)
    chunks = []
    for key in tqdm(jax.random.split(jax.random.key(0), NUM_CHUNKS), "Evaluating", unit="chunk"):
        models = jaxrer.draw(key, reference, num_samples=NUM_MODELS // NUM_CHUNKS)
        chunk = [jaxrer.empirical_risk(zero_one_loss, models, split) for split in splits]
        chunks.append(jax.block_until_ready(chunk))
    risks = [jnp.concatenate(parts) for parts in zip(*chunks, strict=True)]

    for title, solver in (("I: λ·D(P‖Q)", jaxrer.type1), ("II: λ·D(Q‖P)", jaxrer.type2)):
        print(f"\nType-{title}")
        print_table(solver, risks)
    print(
        "\nThe derivative comes from jax.grad, and equals the divergence. Each time covers its "
        f"whole row.\nDone in {time.perf_counter() - start:.1f} s."
    )


if __name__ == "__main__":
    main()
