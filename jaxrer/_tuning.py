"""The sizes at which one way of working overtakes another. They affect speed and rounding only.

A CPU waits on memory. An accelerator waits on the host, which launches each kernel and reads back
the condition of each loop and branch, so it wants fewer and larger steps.
"""

import math
from typing import NamedTuple

import jax


class Tuning(NamedTuple):
    """Sizes for one kind of device.

    Attributes:
        one_thread_bytes: On a smaller sample, a pass is neither folded nor held in its loop.
        branch_from: On fewer risks, a branch or a loop costs more than the passes that it skips.
        unmasked_from: From this many risks with `log_q` on, sums skip a mask that removes none.
        shared_up_to: Up to this many risks, keeping terms in memory beats computing them again.
        shared_logs_from: From this many risks on, Type-II takes the logarithm of products.
        long_row: Shorter rows gain neither from that nor from skipping a mask.
        warm_start_from: On fewer risks in a row, solving a subsample first does not pay.
        warm_start_size: The size of that subsample. A larger one more often saves a pass.
        bin_copies: Neighbours go to different copies of a histogram, so as not to wait on one sum.
        weighted_bin_copies: The same with `log_q`, whose histogram is larger.
        pairs_at_once: How many pairs of a λ and a model a path solves together.
        one_lam_from: From this many models of equal weight on, a path takes one λ at a time.
        block_numbers: What a block of losses may compute, counting every intermediate.
        drawn_numbers: The parameters in a block of draws. Temporaries take a few times that.
    """

    one_thread_bytes: int
    branch_from: int
    unmasked_from: float
    shared_up_to: int
    shared_logs_from: float
    long_row: int
    warm_start_from: int
    warm_start_size: int
    bin_copies: int
    weighted_bin_copies: int
    pairs_at_once: int
    one_lam_from: int
    block_numbers: int
    drawn_numbers: int


CPU = Tuning(
    one_thread_bytes=2**17,
    branch_from=2**10,
    unmasked_from=2**14,
    shared_up_to=2**22,
    shared_logs_from=2**15,
    long_row=2**7,
    warm_start_from=2**16,
    warm_start_size=2**12,
    bin_copies=4,
    weighted_bin_copies=1,
    pairs_at_once=2**18,
    one_lam_from=2**14,
    block_numbers=2**24,
    drawn_numbers=2**19,
)
ACCELERATOR = Tuning(
    one_thread_bytes=0,
    branch_from=2**24,
    unmasked_from=math.inf,
    shared_up_to=0,
    shared_logs_from=math.inf,
    long_row=2**7,
    warm_start_from=2**26,
    warm_start_size=2**18,
    bin_copies=64,
    weighted_bin_copies=8,
    pairs_at_once=2**24,
    one_lam_from=2**24,
    block_numbers=2**28,
    drawn_numbers=2**28,
)


def tuning() -> Tuning:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def evenly_shared(count: int) -> int:
    """At most 3% more. An uneven split of a kernel between threads stops its vectorisation."""
    return count if count < 1024 else count + -count % 32
