"""The optional dependencies, which are imported only by the functions that use them."""

import importlib.util

_MODULES = {"plot": ["matplotlib"], "progress": ["tqdm"], "smc": ["blackjax", "tqdm"]}


def require_extra(extra: str, feature: str) -> None:
    for module in _MODULES[extra]:
        if not importlib.util.find_spec(module):
            raise ModuleNotFoundError(
                f"{feature} needs {module}. Install jaxrer's `{extra}` extra.", name=module
            )
