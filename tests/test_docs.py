"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import torchsysid as tsi
from torchsysid.cli import main
from torchsysid.cli.parser import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SELF_CONTAINED = {"case-study.md"}  # pages that make the files which their commands read

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(block):
    """The arguments of each `torchsysid` command, and its exit status."""
    lines = block.replace("\\\n", " ").splitlines()
    for line in (line for line in lines if line.startswith("torchsysid ")):
        yield shlex.split(line, comments=True)[1:], int(line.endswith("# fails"))


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            above = "\n" * text.count("\n", 0, block.start(2))  # tracebacks show the page's lines
            exec(compile(above + code, page, "exec"), namespace)
        for arguments, status in commands(code) if language == "sh" else []:
            if page.name in SELF_CONTAINED:
                assert main(arguments) == status, arguments
            else:
                parse(arguments)


@each_page
def test_relative_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`|\$\$.*?\$\$|\$[^$\n]*\$", "", prose(page), flags=re.DOTALL)
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_the_api_page_has_every_public_name():
    text = prose(ROOT / "docs" / "api.md")
    assert [name for name in tsi.__all__ if not re.search(rf"`{name}\b", text)] == []
    assert all(getattr(tsi, name) for name in dir(tsi))
