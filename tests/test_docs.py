"""The manual: its Python examples run, and its links lead somewhere."""

import linecache
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from odin.frontends.tensorflow import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def text(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCED.sub("", text(page))


def examples(page):
    """The Python blocks, each moved down to its own line so that a traceback points at the page."""
    blocks = (block for block in FENCED.finditer(text(page)) if block[1] == "python")
    return ["\n" * block.string.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([page for page in PAGES if examples(page)])
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    module = types.ModuleType("page")  # a real module, as pickle and dataclasses look theirs up
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    lines = []  # the page without its prose, for what reads the source of a function
    for code in examples(page):
        lines += code.splitlines(keepends=True)[len(lines) :]
    monkeypatch.setitem(linecache.cache, str(page), (0, None, lines, str(page)))
    # The fixture in conftest.py restores the settings, the seed and the training flag.
    with mock.patch.dict(os.environ), mock.patch.dict(registry.REGISTERED):
        for code in examples(page):
            exec(compile(code, page, "exec"), vars(module))


@each(PAGES)
def test_no_block_escapes_being_run(page):
    assert "```" not in prose(page), "a fence is indented or not closed"
    assert {"", "py", "python3", "pycon"}.isdisjoint(m[1] for m in FENCED.finditer(text(page)))


@each(PAGES)
def test_relative_links_resolve(page):
    without_code = re.sub(r"`[^`]*`", "code", prose(page))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in text(PAGES[0])] == []
