"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SELF_CONTAINED = {"case-study.md"}  # pages that make the files which their commands read

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(block):
    """The arguments of each `torchsysid` command."""
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(ln, comments=True)[1:] for ln in lines if ln.startswith("torchsysid ")]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    from torchsysid.cli import main
    from torchsysid.cli.parser import parse

    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            above = "\n" * text.count("\n", 0, block.start(2))  # tracebacks show the page's lines
            exec(compile(above + code, page, "exec"), namespace)
        for arguments in commands(code) if language == "sh" else []:
            if page.name in SELF_CONTAINED:
                assert main(arguments) == 0, arguments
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
