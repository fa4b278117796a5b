"""The API reference is built from docstrings, whose examples run as doctests."""

import inspect

import jaxrer


def test_every_public_name_has_an_example():
    modules = jaxrer, jaxrer.bounds, jaxrer.nets, jaxrer.plot
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    documented = {name: item for name, item in public.items() if not inspect.ismodule(item)}
    assert [name for name, item in documented.items() if ">>> " not in item.__doc__] == []
