import ast
import importlib
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ENGINE = {"model", "codec", "engine"}
CORE = ENGINE | {"dsl", "stores", "runtime", "operations", ""}
MAY_IMPORT = {
    "model": set(),
    "dsl": {"model"},
    "codec": {"model"},
    "stores": {"model"},
    "engine": ENGINE,
    "runtime": ENGINE | {"stores", "operations"},
    "operations": ENGINE | {"stores", "runtime"},
    "testing": CORE,
    "integrations": CORE,
    "integrations/django": CORE | {"integrations", "console"},
    "console": CORE | {"testing", "integrations"},
}
PUBLIC = [
    "",
    ".stores",
    ".stores.postgres",
    ".testing",
    ".integrations.cloudevents",
    ".integrations.django",
    ".integrations.faststream",
    ".integrations.opentelemetry",
    ".integrations.sqlalchemy",
]


def imports(layer):
    for path in (ROOT / "occurrent_saga" / layer).rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parent.parts)
        if layer == "integrations" and ".django" in package:  # It is a layer of its own.
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield resolve_name("." * node.level + (node.module or ""), package)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_downward(layer):
    ours = {
        f"{name}.".split(".")[1] for name in imports(layer) if name.startswith("occurrent_saga")
    }
    assert layer.partition("/")[0] in ours or layer == "dsl"
    assert ours <= MAY_IMPORT[layer] | {layer}


@pytest.mark.parametrize("layer", ["model", "dsl", "engine"])
def test_the_pure_part_imports_no_io_clock_or_randomness(layer):
    impure = {"asyncio", "io", "os", "pathlib", "random", "secrets", "socket", "threading", "time"}
    assert impure.isdisjoint(imports(layer))


def test_importing_the_package_loads_no_extra():
    code = "import sys, occurrent_saga; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "asyncio" not in loaded
    extras = "cloudevents faststream hypothesis jinja2 opentelemetry psycopg pydantic pytest typer"
    assert "occurrent_saga.runtime.runner" in loaded and set(extras.split()).isdisjoint(loaded)


def test_a_program_with_a_flow_loads_no_other_builder():
    code = "import sys; from occurrent_saga import Runner, flow; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    others = {f"occurrent_saga.dsl.{name}" for name in ("core", "stateless", "transaction")}
    assert "occurrent_saga.dsl.flow" in loaded and others.isdisjoint(loaded)


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_is_in_the_reference(module):
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    public = importlib.import_module(f"occurrent_saga{module}").__all__
    assert set(public) - set(re.findall(r"`(\w+)", reference)) == set()


def test_every_public_name_of_the_engine_is_on_its_page():
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    public = importlib.import_module("occurrent_saga.engine").__all__
    assert set(public) - set(re.findall(r"`(\w+)", page)) == set()
