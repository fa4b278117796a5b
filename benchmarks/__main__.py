"""Times jaxrer beside its peers, in turn, on JAX's default device."""

import argparse
import math
import re
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import guarantees, interfaces, paths, report, solvers, training, trust

SUITES = (solvers, training, paths, guarantees, trust, interfaces)
# The GPU preset starts no row later than this, and so ends within five minutes.
_GPU_SECONDS = 240


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows that match this regex")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="output folder")
    parser.add_argument("--gpu", action="store_true", help="five minutes, up to 2^30 samples")
    args = parser.parse_args()

    deadline = time.monotonic() + (_GPU_SECONDS if args.gpu else math.inf)
    suites = (
        [solvers.benchmarks(solvers.GPU_ROWS)] if args.gpu else [s.benchmarks() for s in SUITES]
    )
    available = {name: run for suite in suites for name, run in suite}
    chosen = [name for name in available if re.search(args.pattern, name)]
    if not chosen:
        parser.error("no row matches. The rows are:\n" + "\n".join(available))
    results = {}
    for name in chosen:
        results[name] = _run_or_skip(available[name], deadline)
        print(f"{name}: {' | '.join(results[name].figures.values())}", flush=True)
        table = report.write(results, args.out)
    print(f"\n{table}\nWritten to {args.out}/")


def _run_or_skip(run: Callable[[], report.Result], deadline: float) -> report.Result:
    if time.monotonic() > deadline:
        return report.Result({"skipped": "out of time"})
    try:
        return run()
    except ModuleNotFoundError as error:
        return report.Result({"skipped": f"needs {error.name}"})


if __name__ == "__main__":
    main()
