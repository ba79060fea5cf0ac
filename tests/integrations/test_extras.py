import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "extra", ["cloudevents", "django", "faststream", "opentelemetry", "sqlalchemy"]
)
def test_a_missing_extra_names_its_install_command(extra):
    code = f"import sys; sys.modules[{extra!r}] = None; import occurrent_saga.integrations.{extra}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"pip install 'occurrent-saga[{extra}]'" in error


def test_the_testing_kit_can_be_imported_whole_without_the_solver():
    code = "import sys; sys.modules['crosshair'] = None; from occurrent_saga.testing import *"
    subprocess.run([sys.executable, "-c", f"{code}; explore"], check=True)
