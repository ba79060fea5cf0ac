"""A clear error for an optional part whose libraries are not installed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that only an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}. Install it with: pip install 'occurrent-saga[{extra}]'",
            name=error.name,
        ) from None


def lazy_exports(
    package: str, names_by_module: Mapping[str, Iterable[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for names whose modules load when first needed."""
    modules = {name: module for module, names in names_by_module.items() for name in names}
    loaded = vars(import_module(package))

    def get(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        loaded[name] = getattr(import_module(modules[name], package), name)
        return loaded[name]

    return get, lambda: sorted({*loaded, *modules})
