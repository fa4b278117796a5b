"""Results as Markdown tables and as JSON."""

import itertools
import json
import os
import platform
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Result(NamedTuple):
    """One row of a table, and the measurements behind it."""

    figures: dict[str, str]
    details: Any = None


def write(results: dict[str, Result], folder: Path) -> str:
    """Writes `results.md` and `results.json`, and returns the former."""
    machine = (
        f"JAX {jax.__version__}, Python {platform.python_version()}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores ({platform.machine()})"
    )
    lines = [machine]
    for columns, rows in itertools.groupby(results.items(), lambda row: tuple(row[1].figures)):
        table = [["work", *columns], ["---"] * (len(columns) + 1)]
        table += [[name, *result.figures.values()] for name, result in rows]
        lines += ["", *(f"| {' | '.join(cells)} |" for cells in table)]
    text = "\n".join(lines) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text(text, encoding="utf-8")
    record = {"machine": machine, "results": _plain(results)}
    (folder / "results.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    return text


def _plain(value: Any) -> Any:
    """Named tuples as dictionaries, since JSON would drop their names."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value
