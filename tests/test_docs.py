"""The manual's code runs, and its links lead somewhere.

The `python` blocks of a page make one module, which may import the README's as `orders`.
"""

import re
from pathlib import Path
from textwrap import dedent

import httpx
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
    (tmp_path / "orders.py").write_text(module_of(README), encoding="utf-8")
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
README = PAGES["README.md"]


def test_the_readme_runs_outside_the_checkout(newcomer, site):
    (newcomer.folder / "orders.py").write_text(module_of(README), encoding="utf-8")
    newcomer.follow(README)
    newcomer.expect("RequestPayment(order_id='o-1')\nShip(order_id='o-1')\n2 passed")
    assert newcomer.run("python orders.py") == ""
    assert str(site) in newcomer.run("python -c 'import occurrent_saga as it; print(it.__file__)'")
    newcomer.run("python -c 'import examples'  # fails")


@pytest.mark.parametrize("safeguard", [".on_late(Paid, refund)", "[] if is_repeat else "])
def test_the_readmes_search_finds_a_missing_safeguard(safeguard, newcomer):
    code = module_of(README).replace(safeguard, "")
    (newcomer.folder / "orders.py").write_text(code, encoding="utf-8")
    newcomer.run("python -m pytest orders.py  # fails")
    newcomer.expect("each_payment_is_answered_once does not hold")


def test_the_tutorial_leads_to_the_trace_window(newcomer):
    newcomer.follow(PAGES["docs/tutorial.md"])
    with httpx.Client(base_url=newcomer.output.strip(), trust_env=False) as browser:
        assert "collection" in browser.get("").text
        page = browser.get("instance", params={"saga": "collection", "id": "i-1"}).text
    for shown in "InvoiceIssued", "FileNotFoundError", "InvoicePaid", "reminder of step unpaid":
        assert shown in page


@pytest.mark.parametrize(
    "name", [name for name, page in PAGES.items() if "```python" in page and page != README]
)
def test_the_code_of_a_page_runs(name, request, tmp_path):
    assert len(BLOCK.findall(PAGES[name])) == PAGES[name].count("```python")
    run_page(request, tmp_path, PAGES[name])


@pytest.mark.parametrize("wrong", ["assert x == 2", "def test_x(): assert x == 2"])
def test_a_wrong_page_fails_at_its_own_line(wrong, request, tmp_path):
    page = f"# Title\n```python\nx = 1\n```\n- Item\n  ```python\n  {wrong}\n  ```\n"
    with pytest.raises(AssertionError, match=r'page\.py(:|", line )7'):
        run_page(request, tmp_path, page)


def test_the_manual_shows_the_diagram_of_the_readmes_saga(newcomer):
    (newcomer.folder / "orders.py").write_text(module_of(README), encoding="utf-8")
    drawn = newcomer.run("occurrent-saga diagram orders:orders")
    assert f"```mermaid\n{drawn}```" in PAGES["docs/writing-sagas.md"]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page, flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("name", [*PAGES, "CHANGELOG.md"])
def test_every_link_leads_somewhere(name):
    page = ROOT / name
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), link


def test_the_readme_links_every_page():
    assert [name for name in PAGES if f"]({name})" not in README] == ["README.md"]
