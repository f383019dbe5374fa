"""Every snippet of the manual and every example runs as a user would run it: `pytest -m manual`."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(arguments, folder):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    run(["-c", "\n".join(snippets(page))], tmp_path)


@pytest.mark.manual
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/[!_]*.py")), ids=lambda script: script.name)
def test_example_prints_a_result_and_saves_a_plot(script, tmp_path):
    assert run([script], tmp_path).strip()
    assert list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([\w./-]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_reference_matches_the_docstrings():
    assert runpy.run_path(str(ROOT / "docs/make_api.py"))["render"]() == (ROOT / "docs/api.md").read_text()
