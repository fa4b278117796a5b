"""The answers do not depend on the sizes that a device prefers."""

import jax
import numpy as np
import pytest

import jaxrer
from jaxrer import _tuning
from tests import test_accuracy, test_path

pytestmark = pytest.mark.slow


@pytest.fixture
def use(monkeypatch):
    def use_everywhere(tuning):
        monkeypatch.setattr(_tuning, "CPU", tuning)
        monkeypatch.setattr(_tuning, "ACCELERATOR", tuning)
        jax.clear_caches()

    yield use_everywhere
    jax.clear_caches()


@pytest.mark.parametrize("weighted", [False, True])
def test_hard_problems_with_the_branches_of_a_large_sample(use, solver, weighted):
    sizes = "branch_from", "unmasked_from", "long_row", "shared_up_to", "shared_logs_from"
    use(_tuning.CPU._replace(one_thread_bytes=0, **dict.fromkeys(sizes, 0)))
    test_accuracy.test_seeded_problems_against_the_oracle(solver, 37, weighted)


@pytest.mark.parametrize("last", [(1.1, 0), (np.nan, -np.inf)])
def test_type1_with_log_q_on_a_sample_beyond_the_cache(use, last):
    use(_tuning.CPU._replace(shared_up_to=0))
    test_accuracy.test_a_large_weighted_sample_with_and_without_removed_models(jaxrer.type1, last)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_path_with_the_sizes_of_an_accelerator(use, weighted):
    use(_tuning.ACCELERATOR)
    risks = np.sort(np.tile(test_path.SAMPLES["ties"], 45))
    options = {"log_q": np.float32(np.arange(len(risks)) % 3)} if weighted else {}
    wanted = test_path.direct(jaxrer.type2, risks, test_path.LAMS, **options)
    test_path.assert_agrees(jaxrer.path(risks, test_path.LAMS, **options), wanted)
