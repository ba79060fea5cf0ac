"""Every example runs as a script, from any folder."""

from pathlib import Path

import pytest

from tests.programs import run_python

EXAMPLES = Path(__file__).parent.parent / "examples"
SOURCES = {path.name: path.read_text(encoding="utf-8") for path in sorted(EXAMPLES.glob("*.py"))}


@pytest.mark.parametrize("name", [name for name, code in SOURCES.items() if '"__main__"' in code])
def test_an_example_runs_with_no_arguments(name, request):
    run_python(request, SOURCES[name], EXAMPLES / name)
