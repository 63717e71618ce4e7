"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import pmt
from tests.helpers import run_python

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}


def program(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.S))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page in ("sharded.md", "serving.md")))
        for page in filter(program, PAGES)
    ],
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "sharded.md":  # it is a whole program, with a Ray of its own
        run_python(program(page))
    else:
        exec(compile(program(page), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES)
def test_no_example_escapes_by_its_fence(page):
    """An indented block, or one marked `py` or not at all, would not be run."""
    fences = re.findall(r"^( *)```(.*)", PAGES[page].read_text(), re.M)
    for indent, language in fences[::2]:
        assert language in ("sh", "text", "mermaid") or (indent, language) == ("", "python")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        headings = [] if target.is_dir() else re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, (file, anchor)


def test_the_api_page_has_every_public_name():
    modules = pmt, pmt.checkpoint, pmt.files, pmt.interop, pmt.optim, pmt.serving
    names = [name for module in modules for name in module.__all__]
    text = PAGES["api.md"].read_text()
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", text)]
