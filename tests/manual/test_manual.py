"""Every snippet of the manual and every example runs as a user would run it: `pytest -m manual`.

A comment on a `print` is checked if it starts with a number, a bracket, `about` or `equal`. Up to any colon,
its numbers must be those printed, to the most decimals that it shows. `equal` says that two numbers agree.
"""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CLAIM = re.compile(r"^( *)(print\(.*\))  # ((?:about |equal|[-−\[\d])[^:\n]*).*", re.MULTILINE)
NUMBER = re.compile(r"(?<![\w.])-?\d+\.?(\d*)(?:e[-+]?\d+)?")


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(arguments, folder):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def numbers(text):
    return [float(match[0]) for match in NUMBER.finditer(text.replace("−", "-"))]


def holds(claim, printed):
    found = numbers(printed)
    if claim == "equal":
        return len(found) == 2 and found[0] == pytest.approx(found[1], rel=1e-3)
    if decimals := max(map(len, NUMBER.findall(claim))):
        return found == pytest.approx(numbers(claim), abs=0.5 * 10**-decimals)
    return found == pytest.approx(numbers(claim), rel=1e-4, abs=1e-4)


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_print_what_their_comments_say(page, tmp_path):
    code = "\n".join(snippets(page))
    output = run(["-c", CLAIM.sub(r"\1print('<claim>'); \2; print('</claim>')", code)], tmp_path)
    printed = re.findall(r"<claim>(.*?)</claim>", output, re.DOTALL)
    claims = [match[3] for match in CLAIM.finditer(code)]
    assert [pair for pair in zip(claims, printed, strict=True) if not holds(*pair)] == []


@pytest.mark.manual
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/[!_]*.py")), ids=lambda script: script.name)
def test_example_prints_a_result_and_saves_a_plot(script, tmp_path):
    assert run([script], tmp_path).strip()
    assert list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([\w./-]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "name", ["relent", "relent.gaussian", "relent.search", "relent.bregman", "relent.online"]
)
def test_api_page_lists_every_public_name(name):
    module, page = importlib.import_module(name), (ROOT / "docs/api.md").read_text()
    listed = re.findall(r"`(\w+)`", re.search(rf"^\| `{name}` (.*)", page, re.MULTILINE)[1])
    assert sorted(listed) == sorted(x for x in module.__all__ if not inspect.ismodule(getattr(module, x)))
