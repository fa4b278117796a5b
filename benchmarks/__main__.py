"""Times jaxrer beside its peers, in turn, on JAX's default device."""

import argparse
import re
from pathlib import Path

from benchmarks import guarantees, interfaces, paths, report, solvers, training, trust

SUITES = (solvers, training, paths, guarantees, trust, interfaces)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows that match this regex")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="output folder")
    args = parser.parse_args()

    available = {name: run for suite in SUITES for name, run in suite.benchmarks()}
    chosen = [name for name in available if re.search(args.pattern, name)]
    if not chosen:
        parser.error("no row matches. The rows are:\n" + "\n".join(available))
    results = {}
    for name in chosen:
        results[name] = available[name]()
        print(f"{name}: {' | '.join(results[name].figures.values())}", flush=True)
        table = report.write(results, args.out)
    print(f"\n{table}\nWritten to {args.out}/")


if __name__ == "__main__":
    main()
