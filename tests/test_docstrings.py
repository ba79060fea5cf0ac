"""Every public class, function, method and property has a docstring."""

import importlib
import inspect

import pytest

from occurrent_saga import Store, flow, saga, stateless, transaction
from tests.test_architecture import PUBLIC

MODULES = [*PUBLIC, ".engine", ".console.window"]
BUILDERS = [type(builder("name")) for builder in (flow, saga, stateless, transaction)]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("occurrent_saga")


def undocumented(value):
    """A method may leave its docstring to a base class of ours, and a store's to the protocol."""
    missing = [] if value.__doc__ else [value.__name__]
    if not inspect.isclass(value):
        return missing
    bases = [base for base in value.__mro__ if is_ours(base)]
    protocols = Store.__mro__ if value.__name__.endswith("Store") else ()
    for name in {name for base in bases for name in vars(base)}:
        if name.startswith(("_", "test_")):
            continue
        member = inspect.getattr_static(value, name)
        if inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod):
            declared = [vars(base)[name] for base in (*bases, *protocols) if name in vars(base)]
            if not any(method.__doc__ for method in declared):
                missing.append(f"{value.__name__}.{name}")
    return sorted(missing)


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_public_names_have_docstrings(name):
    module = importlib.import_module(f"occurrent_saga{name}")
    values = [getattr(module, name) for name in module.__all__]
    ours = [value for value in values if callable(value) and is_ours(value)]
    assert ours
    assert [name for value in ours for name in undocumented(value)] == []


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_builders_methods_have_docstrings(builder):
    assert undocumented(builder) == []


def test_a_missing_docstring_is_found():
    class Bare(list):
        __module__ = "occurrent_saga.made_up"

        def count(self): ...

        @property
        def size(self): ...

        def _private(self): ...

    assert undocumented(Bare) == ["Bare", "Bare.count", "Bare.size"]
