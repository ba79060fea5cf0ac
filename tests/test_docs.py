"""Every Python block of the README and the manual runs. A page's blocks make one module."""

import re
from pathlib import Path
from textwrap import dedent

import pytest

from tests.programs import run_python

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
TEST = re.compile(r"^((async )?def test_|class Test|Test\w* = |test_\w* = )", re.MULTILINE)


def module_of(page):
    """The page's code, on the lines that it has in the page, so that tracebacks point there."""
    code = ""
    for block in BLOCK.finditer(page):
        code += "\n" * (page.count("\n", 0, block.start(2)) - code.count("\n")) + dedent(block[2])
    return code


def run_page(request, tmp_path, page):
    code = module_of(page)
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    if TEST.search(code):
        options = "-q", "-p", "no:returns", "--hypothesis-profile=ci"
        run_python(request, code, "-m", "pytest", *options, "page.py")
    else:
        run_python(request, code, "-c", "import page")


PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "```python" in page])
def test_the_code_of_a_page_runs(name, request, tmp_path):
    assert len(BLOCK.findall(PAGES[name])) == PAGES[name].count("```python")
    run_page(request, tmp_path, PAGES[name])


@pytest.mark.parametrize("wrong", ["assert x == 2", "def test_x(): assert x == 2"])
def test_a_wrong_page_fails_at_its_own_line(wrong, request, tmp_path):
    page = f"# Title\n```python\nx = 1\n```\n- Item\n  ```python\n  {wrong}\n  ```\n"
    with pytest.raises(AssertionError, match=r'page\.py(:|", line )7'):
        run_page(request, tmp_path, page)
